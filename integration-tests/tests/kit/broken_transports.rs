//! The kit can fail: each of these transports is TCP with one fault, and the case meant for that
//! fault must catch it. With no fault, the same cases must pass.

use std::{
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
    time::Duration,
};

use integration_tests::{Backend, Verdict, data::blank};
use libtest_mimic::Trial;
use tensorlane::{
    Error, Region, Result, Tcp, async_trait,
    transport::{Direction, Exposure, Link, MemoryManager, Pairing, Pushed, Transport},
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    None,
    ReordersFrames,
    FlipsAByte,
    WritesAfterACancel,
    CompletesEarly,
    LeaksARegistration,
    NeverReportsADeadPeer,
    IsUnavailable,
}

/// A fault, the case that is meant for it, and what that case says.
const CATCHES: [(Fault, &str, &str); 7] = [
    (Fault::ReordersFrames, "receives_on_a_key_complete_in_the_order_posted", "cases/delivery.rs"),
    (Fault::FlipsAByte, "every_dtype_arrives_bit_for_bit", "differs"),
    (
        Fault::WritesAfterACancel,
        "a_cancel_in_mid_transfer_ends_all_writes_and_consumes_nothing",
        "written after",
    ),
    (Fault::CompletesEarly, "sizes_around_every_threshold_arrive", "differs"),
    (Fault::LeaksARegistration, "memory_is_let_go_once_its_transfers_are_over", "still held"),
    (
        Fault::NeverReportsADeadPeer,
        "a_sender_killed_in_mid_transfer_delivers_nothing_partial",
        "hung",
    ),
    (Fault::IsUnavailable, "byte_strings_arrive_whole", "no device"),
];

/// Cases that have to reach the bulk path, also at the sizes of a slow machine.
const IN_BULK: [&str; 9] = [
    "every_dtype_arrives_bit_for_bit",
    "byte_strings_arrive_whole",
    "sizes_around_every_threshold_arrive",
    "bundles_keep_their_order_nesting_and_metadata",
    "strided_views_work_on_either_side",
    "pages_go_from_one_list_to_another_and_touch_nothing_else",
    "a_wrong_out_is_refused_unwritten_and_the_value_stays",
    "receives_on_a_key_complete_in_the_order_posted",
    "many_transfers_at_once_do_not_cross",
];

#[async_trait]
impl Transport for Fault {
    fn name(&self) -> &str {
        "broken"
    }

    fn probe(&self) -> Result<String> {
        if *self == Self::IsUnavailable {
            Err(Error::unavailable("no device"))
        } else {
            Ok(String::new())
        }
    }

    async fn connect(&self, pairing: &mut Pairing<'_>) -> Result<Arc<dyn Link>> {
        let tcp = Tcp::default().connect(pairing).await?;
        Ok(Arc::new(BrokenLink { fault: *self, tcp, writes: Mutex::default() }))
    }
}

struct BrokenLink {
    fault: Fault,
    tcp: Arc<dyn Link>,
    writes: Mutex<Writes>,
}

#[derive(Default)]
struct Writes {
    count: usize,
    overtaken: Vec<u8>,
    queued: Vec<u8>,
}

impl BrokenLink {
    fn report(&self, read: Poll<Result<usize>>) -> Poll<Result<usize>> {
        match read {
            Poll::Ready(Ok(0) | Err(_)) if self.fault == Fault::NeverReportsADeadPeer => {
                Poll::Pending
            }
            read => read,
        }
    }
}

impl Link for BrokenLink {
    fn poll_send(&self, _: &mut Context<'_>, frames: &[u8]) -> Poll<Result<usize>> {
        let Writes { count, overtaken, queued } = &mut *self.writes.lock().unwrap();
        // Only values change places, since with other frames it may hang instead. The fifth byte is the kind.
        let is_value = self.fault == Fault::ReordersFrames && frames.get(4) == Some(&0);
        *count += usize::from(is_value);
        if is_value && *count == 5 {
            overtaken.extend(frames);
        } else {
            queued.extend(frames);
            queued.extend(overtaken.extract_if(.., |_| is_value));
        }
        Poll::Ready(Ok(frames.len()))
    }

    fn poll_flush(&self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let queued = &mut self.writes.lock().unwrap().queued;
        while !queued.is_empty() {
            let sent = ready!(self.tcp.poll_send(cx, queued))?;
            queued.drain(..sent);
        }
        Poll::Ready(Ok(()))
    }

    fn poll_recv(&self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>> {
        self.report(self.tcp.poll_recv(cx, buffer))
    }

    fn spin_recv(&self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>> {
        self.report(self.tcp.spin_recv(cx, buffer))
    }

    fn memory(&self) -> Option<Arc<dyn MemoryManager>> {
        Some(Arc::new(BrokenMemory(self.fault, self.tcp.memory()?)))
    }
}

struct BrokenMemory(Fault, Arc<dyn MemoryManager>);

#[async_trait]
impl MemoryManager for BrokenMemory {
    fn direction(&self) -> Direction {
        Direction::Push
    }

    async fn expose(&self, region: Region) -> Result<Box<dyn Exposure>> {
        if self.0 == Fault::LeaksARegistration {
            region.runs().for_each(|run| std::mem::forget(run.buffer.clone()));
        }
        let tcp = self.1.expose(region.clone()).await?;
        Ok(Box::new(BrokenExposure { fault: self.0, tcp, unfilled: Some(region) }))
    }

    async fn push(
        &self,
        descriptor: &[u8],
        offset: usize,
        mut src: Region,
        _: bool,
    ) -> Result<Pushed> {
        if self.0 == Fault::FlipsAByte {
            let copy = blank(src.len());
            src.copy_to(&mut copy.write()?);
            copy.write::<u8>()?[src.len() / 2] ^= 1;
            src = Region::source(copy)?;
        }
        self.1.push(descriptor, offset, src, false).await
    }
}

struct BrokenExposure {
    fault: Fault,
    tcp: Box<dyn Exposure>,
    unfilled: Option<Region>,
}

#[async_trait]
impl Exposure for BrokenExposure {
    fn descriptor(&self) -> &[u8] {
        self.tcp.descriptor()
    }

    async fn filled(&mut self) -> Result<()> {
        if self.fault != Fault::CompletesEarly {
            self.tcp.filled().await?;
        }
        self.unfilled = None;
        Ok(())
    }
}

impl Drop for BrokenExposure {
    fn drop(&mut self) {
        match (self.fault, self.unfilled.take()) {
            // It goes on waiting for bytes that will never come.
            (Fault::NeverReportsADeadPeer, Some(region)) => std::mem::forget(region),
            (Fault::WritesAfterACancel, Some(region)) => {
                let buffer = region.runs().next().unwrap().buffer.clone();
                std::thread::spawn(move || {
                    for _ in 0..5000 {
                        // SAFETY: the clone keeps the memory alive. The race is the fault under test.
                        unsafe { buffer.address().write_volatile(1) };
                        std::thread::sleep(Duration::from_millis(1));
                    }
                });
            }
            _ => {}
        }
    }
}

fn labelled(label: &str, fault: Fault) -> Backend {
    let configure = move |builder: tensorlane::Builder| builder.transport(Arc::new(fault));
    Backend::new(label, "broken", configure).hang_limit(Duration::from_secs(25))
}

fn backend(fault: Fault) -> Backend {
    labelled(&format!("{fault:?}"), fault)
}

/// With the sizes that the guest has.
fn shrunk(fault: Fault) -> Backend {
    labelled(&format!("{fault:?}_shrunk"), fault).shrink(64)
}

pub fn backends() -> Vec<Backend> {
    let faults = CATCHES.iter().map(|it| it.0).chain([Fault::None]);
    faults.map(backend).chain([Fault::None, Fault::FlipsAByte].map(shrunk)).collect()
}

/// A change of a threshold can take a case off the bulk path, and it would still pass.
pub fn bulk_trials() -> Vec<Trial> {
    let trials = IN_BULK.map(|case| {
        Trial::test(format!("broken::the_bulk_path_is_checked_by::{case}"), move || {
            assert_eq!(shrunk(Fault::None).check(case), Verdict::Passed);
            let verdict = shrunk(Fault::FlipsAByte).check(case);
            assert!(matches!(verdict, Verdict::Failed(_)), "{verdict:?}");
            Ok(())
        })
    });
    trials.into()
}

pub fn trials() -> Vec<Trial> {
    let trials = CATCHES.map(|(fault, case, says)| {
        Trial::test(format!("broken::{fault:?}_is_caught"), move || {
            assert_eq!(backend(Fault::None).check(case), Verdict::Passed);
            let verdict = backend(fault).check(case);
            assert!(matches!(&verdict, Verdict::Failed(why) if why.contains(says)), "{verdict:?}");
            Ok(())
        })
    });
    trials.into()
}
