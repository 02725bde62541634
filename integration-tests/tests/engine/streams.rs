//! Mid-size values, which callers move between the frames, and bursts of small ones.

use std::{
    pin::pin,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc,
    },
    task::{Context, Poll, Wake, Waker},
    thread,
    time::Duration,
};

use integration_tests::data::{assert_pattern, assert_same, await_unclaimed, blank, bytes, tensor};
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};
use tensorlane::{
    Buffer, Builder, Code, DType, DeviceId, Fate, Index, Region, Result, Shm, Tcp, Tensor, Worker,
    async_trait,
    transport::{DirectLink, Direction, Exposure, Link, MemoryManager, Pairing, Pushed, Transport},
    worker,
};

const LIMIT: Duration = Duration::from_secs(60);
const MIB: usize = 1 << 20;
/// Around the eager limit, and where a ring wraps, a chunk ends and lending begins.
const LENS: [usize; 7] = [65_537, 131_071, 262_145, 524_288, 524_289, 1_000_003, 2 * MIB];

#[derive(Default)]
struct Seen {
    /// How often the bulk path has exposed memory.
    exposures: AtomicUsize,
    /// Whose lock each write takes, which would hang if that were held.
    locks: OnceLock<Worker>,
    locked_writes: AtomicUsize,
    /// Is shown each write, and says whether to swallow it.
    tap: OnceLock<Tap>,
}

type Tap = Box<dyn Fn(&[u8]) -> bool + Send + Sync>;

/// A built-in transport, with or without its direct path.
struct Watched<T: ?Sized> {
    seen: Arc<Seen>,
    is_direct: bool,
    inner: Arc<T>,
}

impl<T: ?Sized> Watched<T> {
    fn around<U: ?Sized>(&self, inner: Arc<U>) -> Arc<Watched<U>> {
        Arc::new(Watched { seen: self.seen.clone(), is_direct: self.is_direct, inner })
    }
}

#[async_trait]
impl Transport for Watched<dyn Transport> {
    fn name(&self) -> &str {
        "watched"
    }

    fn probe(&self) -> Result<String> {
        self.inner.probe()
    }

    async fn connect(&self, pairing: &mut Pairing<'_>) -> Result<Arc<dyn Link>> {
        Ok(self.around(self.inner.connect(pairing).await?))
    }
}

impl Link for Watched<dyn Link> {
    fn poll_send(&self, cx: &mut Context<'_>, frames: &[u8]) -> Poll<Result<usize>> {
        if let Some(worker) = self.seen.locks.get() {
            self.seen.locked_writes.fetch_add(worker.peers().len(), Relaxed);
        }
        match self.seen.tap.get().is_some_and(|swallows| swallows(frames)) {
            true => Poll::Ready(Ok(frames.len())),
            false => self.inner.poll_send(cx, frames),
        }
    }

    fn poll_recv(&self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>> {
        self.inner.poll_recv(cx, buffer)
    }

    fn spin_recv(&self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>> {
        self.inner.spin_recv(cx, buffer)
    }

    fn encrypts(&self) -> bool {
        self.seen.locks.get().is_some()
    }

    fn max_streamed(&self) -> usize {
        2 * MIB
    }

    fn direct(&self) -> Option<&dyn DirectLink> {
        self.inner.direct().filter(|_| self.is_direct)
    }

    fn memory(&self) -> Option<Arc<dyn MemoryManager>> {
        Some(self.around(self.inner.memory()?))
    }
}

#[async_trait]
impl MemoryManager for Watched<dyn MemoryManager> {
    fn direction(&self) -> Direction {
        self.inner.direction()
    }

    async fn expose(&self, region: Region) -> Result<Box<dyn Exposure>> {
        self.seen.exposures.fetch_add(1, Relaxed);
        self.inner.expose(region).await
    }

    async fn pull(&self, descriptor: &[u8], offset: usize, dst: Region) -> Result<()> {
        self.inner.pull(descriptor, offset, dst).await
    }

    async fn push(&self, descriptor: &[u8], at: usize, src: Region, lend: bool) -> Result<Pushed> {
        self.inner.push(descriptor, at, src, lend).await
    }
}

fn start(name: &str, transport: Watched<dyn Transport>, tune: fn(Builder) -> Builder) -> Worker {
    tune(worker(name).transport(Arc::new(transport)).transports(["watched"])).start().unwrap()
}

/// Runs `check` on `tcp` and `shm`, each with and without its direct path.
fn on_each_link(tune: fn(Builder) -> Builder, check: impl Fn(&Worker, &Worker, &Seen)) {
    on_links_of(|| Arc::new(Tcp::default()), tune, &check);
    on_links_of(|| Arc::new(Shm::default()), tune, &check);
}

fn on_links_of(
    transport: fn() -> Arc<dyn Transport>,
    tune: fn(Builder) -> Builder,
    check: impl Fn(&Worker, &Worker, &Seen),
) {
    for is_direct in [true, false] {
        let seen = Arc::<Seen>::default();
        let [a, b] = ["a", "b"].map(|name| {
            start(name, Watched { seen: seen.clone(), is_direct, inner: transport() }, tune)
        });
        a.add_peer("b", b.address()).unwrap();
        check(&a, &b, &seen);
    }
}

#[test]
fn up_to_its_links_limit_no_value_takes_the_bulk_path_whoever_comes_first() {
    for tune in [|it| it, |it: Builder| it.checksum(true)] {
        on_each_link(tune, |a, b, seen| {
            for (len, case) in LENS.into_iter().flat_map(|len| (0..4).map(move |case| (len, case)))
            {
                let receive = || match case % 2 {
                    0 => b.recv("a", "k").timeout(LIMIT).start().unwrap(),
                    _ => b.recv("a", "k").out(blank(len)).timeout(LIMIT).start().unwrap(),
                };
                let early = (case < 2).then(receive);
                let delivery = a.send("b", "k", bytes(len, case)).unwrap();
                assert_pattern(early.unwrap_or_else(receive).wait().unwrap(), len, case);
                delivery.wait().unwrap();
            }
            a.publish("p", bytes(MIB, 7)).unwrap();
            assert_pattern(b.fetch("a", "p").wait().unwrap(), MIB, 7);
            assert_eq!(seen.exposures.load(Relaxed), 0);

            a.send("b", "k", bytes(2 * MIB + 1, 1)).unwrap();
            assert_pattern(b.recv("a", "k").wait().unwrap(), 2 * MIB + 1, 1);
            assert_eq!(seen.exposures.load(Relaxed), 1);
        });
    }
}

#[test]
fn the_setting_overrides_a_links_limit_either_way() {
    let expect = |len: usize, exposures: usize| {
        move |a: &Worker, b: &Worker, seen: &Seen| {
            a.send("b", "k", bytes(len, 1)).unwrap();
            assert_pattern(b.recv("a", "k").wait().unwrap(), len, 1);
            assert_eq!(seen.exposures.load(Relaxed), exposures);
        }
    };
    on_each_link(|it| it.settings(|it| it.stream_bytes = Some(0)), expect(100_000, 1));
    on_each_link(|it| it.settings(|it| it.stream_bytes = Some(8 * MIB)), expect(8 * MIB, 0));
}

#[test]
fn views_with_short_and_long_runs_are_streamed_from_and_into_each_other() {
    on_each_link(
        |it| it,
        |a, b, seen| {
            let every_other = Index::Slice { start: None, stop: None, step: 2 };
            let all = || Index::from(..);
            let views = |seed| {
                let pool = |shape: [usize; 2]| tensor(DType::U8, &shape, seed);
                [
                    pool([1500, 700]),
                    pool([3000, 700]).select(std::slice::from_ref(&every_other)).unwrap(),
                    pool([1500, 1400]).select(&[all(), every_other.clone()]).unwrap(),
                ]
            };
            for (source, out) in views(1).iter().flat_map(|it| views(2).map(|out| (it, out))) {
                let delivery = a.send("b", "k", source).unwrap();
                b.recv("a", "k").out(&out).wait().unwrap();
                delivery.wait().unwrap();
                assert_same(out, source);
            }
            assert_eq!(seen.exposures.load(Relaxed), 0);
        },
    );
}

#[test]
fn an_out_that_only_claims_to_be_writable_is_left_to_a_bulk_path_that_reports_it() {
    const PAGE: usize = 64 << 10;
    on_links_of(
        || Arc::new(Tcp::default()),
        |it| it,
        |a, b, _| {
            for protected in [0, 2, 4] {
                // SAFETY: the mapping is this test's, and is never unmapped.
                let pool = unsafe {
                    let (access, none) = (ProtFlags::READ | ProtFlags::WRITE, std::ptr::null_mut());
                    let start =
                        mm::mmap_anonymous(none, 5 * PAGE, access, MapFlags::PRIVATE).unwrap();
                    mm::mprotect(start.byte_add(protected * PAGE), PAGE, MprotectFlags::READ)
                        .unwrap();
                    Buffer::from_raw(start.cast(), 5 * PAGE, DeviceId::CPU, true, ())
                };
                let pool = Tensor::from_buffer(pool, DType::U8, &[5, PAGE]).unwrap();
                let source = tensor(DType::U8, &[3, PAGE], 1);
                let delivery = a.send("b", "k", &source).unwrap();
                let out = pool.pages(0, [0, 2, 4]).unwrap();
                let error = b.recv("a", "k").out(out).timeout(LIMIT).wait().unwrap_err();
                assert_eq!(error.code(), Code::InvalidArgument, "{error}");
                assert_same(b.recv("a", "k").timeout(LIMIT).wait().unwrap(), &source);
                delivery.wait().unwrap();
            }
        },
    );
}

#[test]
fn receives_that_are_cancelled_anywhere_in_line_leave_every_value_to_the_next_in_order() {
    on_each_link(
        |it| it,
        |a, b, _| {
            let len = |number: usize| [300_000, 70_000, 100, 3 * MIB, 600_000][number % 5];
            for round in 0..6 {
                let post = |_| b.recv("a", "k").timeout(LIMIT).start().unwrap();
                let receives = Vec::from_iter((0..60).map(post));
                let send = |number| a.send("b", "k", bytes(len(number), number as u64)).unwrap();
                let deliveries = Vec::from_iter((0..40).map(send));
                receives.iter().skip(round).step_by(3).for_each(|receive| receive.cancel());
                let values = receives.into_iter().filter_map(|receive| {
                    receive.wait().inspect_err(|it| assert_eq!(it.code(), Code::Cancelled)).ok()
                });
                for (number, value) in (0..40).zip(values) {
                    assert_pattern(value, len(number), number as u64);
                }
                deliveries.into_iter().for_each(|it| it.timeout(LIMIT).wait().unwrap());
            }
        },
    );
}

#[test]
fn the_end_of_a_burst_arrives_though_its_sender_makes_no_further_call() {
    on_each_link(
        |it| it,
        |a, b, _| {
            let sources = Vec::from_iter((0..2000).map(|seed| bytes(8, seed)));
            thread::scope(|scope| {
                scope.spawn(|| {
                    // Only a link whose callers have been spinning holds frames back.
                    (0..50).for_each(|_| a.send("b", "warm", bytes(8, 0)).unwrap().wait().unwrap());
                    sources.iter().for_each(|source| drop(a.send("b", "k", source).unwrap()));
                });
                (0..50).for_each(|_| drop(b.recv("a", "warm").timeout(LIMIT).wait().unwrap()));
                for source in &sources {
                    assert_same(b.recv("a", "k").timeout(LIMIT).wait().unwrap(), source);
                }
            });
        },
    );
}

#[test]
fn a_reply_goes_where_its_request_was_however_soon_it_comes() {
    on_each_link(
        |it| it,
        |a, b, _| {
            let bounce = |worker: &Worker, peer: &str, memory| {
                for _ in 0..150 {
                    worker.recv(peer, "k").out(&memory).timeout(LIMIT).wait().unwrap();
                    worker.send(peer, "k", &memory).unwrap();
                }
                memory
            };
            for len in [70_000, 700_000] {
                let ball = bytes(len, 3);
                a.send("b", "k", &ball).unwrap();
                thread::scope(|scope| {
                    scope.spawn(|| bounce(b, "a", blank(len)));
                    assert_pattern(bounce(a, "b", ball), len, 3);
                });
                assert_pattern(b.recv("a", "k").wait().unwrap(), len, 3);
            }
        },
    );
}

#[test]
fn a_value_stays_with_its_sender_once_the_receive_that_waited_for_it_has_gone() {
    on_each_link(
        |it| it,
        |a, b, _| {
            let sync = || {
                b.send("a", "sync", blank(0)).unwrap();
                a.recv("b", "sync").wait().unwrap();
            };
            sync();
            let receive = b.recv("a", "k").out(blank(MIB)).start().unwrap();
            sync();
            drop(receive);
            sync();
            let source = bytes(MIB, 1);
            let delivery = a.send("b", "k", &source).unwrap();
            await_unclaimed(b, 1);
            // It has not been read, so nothing may be written there.
            assert_eq!(
                source.copy_from(&vec![0u8; MIB]).unwrap_err().code(),
                Code::FailedPrecondition
            );
            delivery.cancel();
            assert_eq!(delivery.wait().unwrap_err().fate(), Some(Fate::NotDelivered));
        },
    );
}

#[test]
fn a_source_is_guarded_again_once_its_stream_has_been_skipped() {
    on_each_link(
        |it| it,
        |a, b, _| {
            let sync = |from: &Worker, to: &Worker| {
                from.send(to.name(), "sync", blank(0)).unwrap();
                to.recv(from.name(), "sync").wait().unwrap();
            };
            sync(a, b);
            let len = 128 << 10;
            let misfit = b.recv("a", "k").out(tensor(DType::I8, &[len], 0)).start().unwrap();
            sync(b, a);
            let source = bytes(len, 1);
            let delivery = a.send("b", "k", &source).unwrap();
            assert_eq!(misfit.wait().unwrap_err().code(), Code::InvalidArgument);
            // Streams go in order, so the first has come when this one has.
            a.send("b", "later", bytes(len, 2)).unwrap();
            b.recv("a", "later").wait().unwrap();
            sync(b, a);
            assert_eq!(
                source.copy_from(&vec![0u8; len]).unwrap_err().code(),
                Code::FailedPrecondition
            );
            assert_pattern(b.recv("a", "k").timeout(LIMIT).wait().unwrap(), len, 1);
            delivery.wait().unwrap();
        },
    );
}

#[test]
fn no_chunk_is_written_into_a_frame_that_was_cut_short_by_the_end_of_its_link() {
    struct SlowWaker;
    impl Wake for SlowWaker {
        fn wake(self: Arc<Self>) {
            thread::sleep(Duration::from_millis(300));
        }
    }
    const SMALL: usize = 60_000;
    let filled = |len: usize, byte: u8| Tensor::from_vec(&[len], vec![byte; len]).unwrap();
    for _ in 0..2 {
        let seen = [Arc::<Seen>::default(), Arc::default()];
        let [a, b] = [("a", 0), ("b", 1)].map(|(name, at)| {
            let (seen, inner) = (seen[at].clone(), Arc::new(Tcp::default()));
            start(name, Watched { seen, is_direct: false, inner }, |it| it)
        });
        a.add_peer("b", b.address()).unwrap();
        a.send("b", "sync", blank(0)).unwrap();
        b.recv("a", "sync").wait().unwrap();
        let _receive = b.recv("a", "large").out(blank(2 * MIB)).start().unwrap();
        b.send("a", "sync", blank(0)).unwrap();
        a.recv("b", "sync").wait().unwrap();

        // This holds up whoever ends the link, before that can stop the stream.
        let mut ended = pin!(a.recv("b", "never").into_future());
        let waker = Waker::from(Arc::new(SlowWaker));
        assert!(ended.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());

        // The writer pauses in its first chunk, and again in the first piece of a backlog of frames.
        let (written, (paused, pauses)) = (Arc::new(Mutex::new(Vec::new())), mpsc::channel());
        let (record, writes) = (written.clone(), AtomicUsize::new(0));
        let tap = move |bytes: &[u8]| {
            let is_tapped = bytes.len() > 200_000 || writes.load(Relaxed) > 0;
            if is_tapped {
                record.lock().unwrap().extend_from_slice(bytes);
                if writes.fetch_add(1, Relaxed) < 2 && paused.send(()).is_ok() {
                    thread::sleep(Duration::from_millis(100));
                }
            }
            is_tapped
        };
        assert!(seen[0].tap.set(Box::new(tap)).is_ok());
        thread::scope(|scope| {
            scope.spawn(|| a.send("b", "large", filled(2 * MIB, 7)).unwrap());
            pauses.recv_timeout(LIMIT).unwrap();
            for _ in 0..8 {
                scope.spawn(|| a.send("b", "small", filled(SMALL, 1)));
            }
            pauses.recv_timeout(LIMIT).unwrap();
            a.remove_peer("b").unwrap();
        });
        let written = written.lock().unwrap();
        let runs = written.chunk_by(|a, b| a == b).collect::<Vec<_>>();
        // The last may have been cut off.
        let values = runs[..runs.len() - 1].iter().filter(|run| run[0] == 1 && run.len() > 100);
        values.for_each(|run| assert!(run.len() >= SMALL, "a value of {} bytes", run.len()));
    }
}

#[test]
fn a_link_that_encrypts_is_never_written_under_the_workers_lock() {
    let seen = [Arc::<Seen>::default(), Arc::default()];
    let [a, b] = [("a", 0), ("b", 1)].map(|(name, at)| {
        let (seen, inner) = (seen[at].clone(), Arc::new(Tcp::default()));
        let worker = start(name, Watched { seen: seen.clone(), is_direct: false, inner }, |it| it);
        seen.locks.get_or_init(|| worker).clone()
    });
    a.add_peer("b", b.address()).unwrap();
    for len in [0, 100, 60_000, MIB, 3 * MIB] {
        let delivery = a.send("b", "k", bytes(len, 1)).unwrap();
        assert_pattern(b.recv("a", "k").timeout(LIMIT).wait().unwrap(), len, 1);
        delivery.timeout(LIMIT).wait().unwrap();
    }
    assert!(seen.iter().all(|it| it.locked_writes.load(Relaxed) >= 5));
    [a, b].iter().for_each(|worker| tensorlane::block_on(worker.close(None)).unwrap());
}
