//! Callers that sleep on their link, as they do when other work holds every core.

use std::{
    cell::Cell,
    os::fd::BorrowedFd,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll},
    thread,
    time::{Duration, Instant},
};

use integration_tests::{
    data::{assert_pattern, bytes},
    subprocess::alone,
};
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};
use tensorlane::{
    Code, Result, Tcp, Worker, async_trait,
    transport::{Link, MemoryManager, Pairing, Transport},
    worker,
};

const LIMIT: Duration = Duration::from_secs(60);

/// How often a caller has slept on a link and then read from it.
static SLEEPS: AtomicUsize = AtomicUsize::new(0);

thread_local!(static SLEPT: Cell<bool> = const { Cell::new(false) });

struct Counted;

struct CountedLink(Arc<dyn Link>);

#[async_trait]
impl Transport for Counted {
    fn name(&self) -> &str {
        "counted"
    }

    fn probe(&self) -> Result<String> {
        Ok(String::new())
    }

    async fn connect(&self, pairing: &mut Pairing<'_>) -> Result<Arc<dyn Link>> {
        Ok(Arc::new(CountedLink(Tcp::default().connect(pairing).await?)))
    }
}

impl Link for CountedLink {
    fn poll_send(&self, cx: &mut Context<'_>, frames: &[u8]) -> Poll<Result<usize>> {
        SLEPT.set(false);
        self.0.poll_send(cx, frames)
    }

    fn poll_recv(&self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>> {
        self.0.poll_recv(cx, buffer)
    }

    fn spin_recv(&self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>> {
        let read = self.0.spin_recv(cx, buffer);
        SLEEPS.fetch_add((SLEPT.take() && read.is_ready()).into(), Relaxed);
        read
    }

    fn readable(&self) -> Option<BorrowedFd<'_>> {
        SLEPT.set(true);
        self.0.readable()
    }

    fn disarm(&self) {
        self.0.disarm();
    }

    fn memory(&self) -> Option<Arc<dyn MemoryManager>> {
        self.0.memory()
    }
}

/// Bounces small and large values under `key`, among waits that nothing answers.
fn bounce(a: &Worker, b: &Worker, key: &str) {
    let lens = || (0..50).map(|i| (if i % 25 == 7 { 1 << 20 } else { 64 }, i));
    thread::scope(|scope| {
        scope.spawn(|| {
            for _ in lens() {
                b.send("a", key, b.recv("a", key).timeout(LIMIT).wait().unwrap()).unwrap();
            }
        });
        for (len, seed) in lens() {
            let delivery = a.send("b", key, bytes(len, seed)).unwrap();
            assert_pattern(a.recv("b", key).timeout(LIMIT).wait().unwrap(), len, seed);
            delivery.timeout(LIMIT).wait().unwrap();
        }
    });
    let moment = Duration::from_millis(1);
    let late = a.recv("b", key).timeout(moment).wait();
    assert_eq!(late.unwrap_err().code(), Code::DeadlineExceeded);
    assert!(a.recv("b", key).start().unwrap().wait_for(moment).is_none());
}

#[test]
fn callers_that_sleep_on_a_shared_link_lose_nothing_and_still_time_out() {
    alone(&[], || {
        // Every thread inherits this core, so that they compete on a host of any size.
        let mut core = CpuSet::new();
        core.set(sched_getcpu());
        sched_setaffinity(None, &core).unwrap();
        let [a, b] = ["a", "b"].map(|name| {
            let builder = worker(name).transport(Arc::new(Counted)).transports(["counted"]);
            builder.settings(|it| it.spin = Duration::from_micros(150)).start().unwrap()
        });
        a.add_peer("b", b.address()).unwrap();
        b.add_peer("a", a.address()).unwrap();
        let started = Instant::now();
        let busy = || SLEEPS.load(Relaxed) < 500 && started.elapsed() < LIMIT;
        thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| while busy() {});
            }
            for key in ["x", "y"] {
                scope.spawn(|| {
                    while busy() {
                        bounce(&a, &b, key);
                    }
                });
            }
        });
        assert!(SLEEPS.load(Relaxed) >= 500, "callers slept only {SLEEPS:?} times");
    });
}
