//! The staging ring: its bound, its reuse, and what one transfer can do to another.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use integration_tests::{
    data::{assert_pattern, blank, bytes, eventually},
    device::{self, SIM, Simulated},
    subprocess::alone,
};
use tensorlane::{
    Attributes, Buffer, Code, Completion, CopyFunction, CopyOptions, Device, DeviceId, DeviceType,
    Region, Registry, Result, Stream, Tensor, Worker, async_trait, worker,
};
use tokio::sync::RwLock;

const MIB: usize = 1 << 20;
const LONG: Duration = Duration::from_secs(60);

/// The simulated device, with its slots and copies counted, and a gate before each copy.
#[derive(Default)]
struct Watched {
    slots: AtomicUsize,
    copies: AtomicUsize,
    gate: RwLock<()>,
    /// While set, each copy leaves its destination here, as if a device were still writing to it.
    stuck: Mutex<Option<Vec<Region>>>,
}

impl Device for Watched {
    fn id(&self) -> DeviceId {
        SIM
    }

    fn allocate(&self, len: usize, attributes: Attributes) -> Result<Buffer> {
        self.slots.fetch_add((attributes.on_host && attributes.pinned).into(), SeqCst);
        Simulated(SIM).allocate(len, attributes)
    }

    fn mark(&self, stream: Option<Stream>) -> Result<Completion> {
        Simulated(SIM).mark(stream)
    }
}

#[async_trait]
impl CopyFunction for Watched {
    async fn copy(&self, src: Region, dst: Region, options: CopyOptions) -> Result<()> {
        self.stuck.lock().unwrap().iter_mut().for_each(|stuck| stuck.push(dst.clone()));
        self.copies.fetch_add(1, SeqCst);
        let _open = self.gate.read().await;
        Simulated(SIM).copy(src, dst, options).await
    }
}

fn start(name: &str, transport: &str) -> (Worker, Arc<Watched>) {
    let (watched, mut registry) = (Arc::<Watched>::default(), Registry::new());
    let sim = SIM.device_type().clone();
    for (src, dst) in [(DeviceType::CPU, sim.clone()), (sim, DeviceType::CPU)] {
        registry.register(src, dst, watched.clone()).unwrap();
    }
    let builder = worker(name).device(watched.clone()).copies(registry).transports([transport]);
    (builder.start().unwrap(), watched)
}

fn on_device(len: usize, seed: u64) -> Tensor {
    let tensor = device::upload_later(device::blank(len), &bytes(len, seed), device::stream(1));
    device::synchronize(device::stream(1));
    tensor
}

fn status_bytes(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let kib = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    kib.split_whitespace().next().unwrap().parse::<usize>().unwrap() << 10
}

#[test]
fn staging_a_gibibyte_takes_under_64_mib_for_both_sides_in_slots_that_are_reused() {
    alone(&[], || {
        let len = 1 << 30;
        // The simulated device's memory is the host's, so all of it is touched beforehand.
        let (source, out) = (on_device(len, 1), on_device(len, 2));
        for transport in ["tcp", "shm"] {
            let [(a, sending), (b, receiving)] = ["a", "b"].map(|name| start(name, transport));
            a.add_peer("b", b.address()).unwrap();
            std::fs::write("/proc/self/clear_refs", "5").expect("it resets the peak");
            let before = status_bytes("VmRSS:");
            let delivery = a.send("b", "k", &source).unwrap();
            b.recv("a", "k").out(&out).wait().and(delivery.wait()).unwrap();
            let grown = status_bytes("VmHWM:").saturating_sub(before);
            println!("over {transport}, the peak was {} MiB higher", grown / MIB);
            assert!(grown < 64 * MIB, "{grown} bytes over {transport}");
            for side in [sending, receiving] {
                assert_eq!(side.copies.load(SeqCst), len / (2 * MIB));
                assert!((2..=4).contains(&side.slots.load(SeqCst)), "{:?} slots", side.slots);
            }
            assert_pattern(device::download(&out), len, 1);
            device::upload_later(out.clone(), &blank(len), device::stream(1));
            device::synchronize(device::stream(1));
        }
    });
}

#[test]
fn copies_run_ahead_of_a_peer_that_stalls_which_holds_up_no_other_peer() {
    let len = 40 * MIB;
    let [(hub, sending), (slow, receiving), (fast, _)] =
        ["hub", "slow", "fast"].map(|it| start(it, "shm"));
    [&slow, &fast].iter().for_each(|peer| hub.add_peer(peer.name(), peer.address()).unwrap());
    let (source, closed) = (on_device(len, 1), receiving.gate.blocking_write());
    let stalled = Vec::from_iter((0..4).map(|at| {
        hub.send("slow", &at.to_string(), &source).unwrap();
        slow.recv("hub", &at.to_string()).device(SIM).start().unwrap()
    }));
    // Not one byte has reached the slow peer's device, and the sender has filled all that peer's slots.
    eventually(|| sending.copies.load(SeqCst) >= 4 && receiving.copies.load(SeqCst) == 4);

    hub.send("fast", "k", &source).unwrap();
    assert_pattern(fast.recv("hub", "k").timeout(LONG).wait().unwrap(), len, 1);
    drop(closed);
    for receive in stalled {
        assert_pattern(device::download(&receive.wait().unwrap().into_tensor().unwrap()), len, 1);
    }
}

#[test]
fn a_failed_copy_on_either_side_fails_one_operation_and_loses_no_slot() {
    let len = 9 * MIB;
    for transport in ["tcp", "shm"] {
        let [(a, _), (b, _)] = ["a", "b"].map(|name| start(name, transport));
        a.add_peer("b", b.address()).unwrap();
        // More failures than there are slots.
        for _ in 0..20 {
            let receive = b.recv("a", "k").device(SIM).timeout(LONG).start().unwrap();
            let error = a.send("b", "k", device::broken(len)).unwrap().wait().unwrap_err();
            assert!(
                error.code() == Code::Internal && error.message().contains("broken"),
                "{error}"
            );
            assert_eq!(
                receive.wait().unwrap_err().message(),
                "at the sender: the memory is broken"
            );
        }
        let delivery = a.send("b", "k", on_device(len, 1)).unwrap();
        for _ in 0..20 {
            let error = b.recv("a", "k").out(device::broken(len)).wait().unwrap_err();
            assert!(
                error.code() == Code::Internal && error.message().contains("broken"),
                "{error}"
            );
        }
        assert_pattern(b.recv("a", "k").wait().unwrap(), len, 1);
        delivery.wait().unwrap();
    }
}

#[test]
fn the_slots_of_a_cancelled_transfer_count_until_they_are_let_go_and_are_not_reused() {
    let len = 8 * MIB;
    let [(a, sending), (b, _)] = ["a", "b"].map(|name| start(name, "shm"));
    a.add_peer("b", b.address()).unwrap();
    let (source, closed) = (on_device(len, 1), sending.gate.blocking_write());
    *sending.stuck.lock().unwrap() = Some(Vec::new());
    let (delivery, _receive) =
        (a.send("b", "first", &source).unwrap(), b.recv("a", "first").start().unwrap());
    // These are all the slots that one peer may have exposed to it.
    eventually(|| sending.copies.load(SeqCst) == 4);
    delivery.cancel();
    assert_eq!(delivery.wait().unwrap_err().code(), Code::Cancelled);
    let stuck = sending.stuck.lock().unwrap().take();
    drop(closed);

    a.send("b", "second", &source).unwrap();
    let mut receive = b.recv("a", "second").timeout(LONG).start().unwrap();
    assert!(receive.wait_for(Duration::from_millis(500)).is_none());
    assert_eq!(sending.slots.load(SeqCst), 4);
    drop(stuck);
    assert_pattern(receive.wait().unwrap(), len, 1);
    assert!(sending.slots.load(SeqCst) > 4);
}
