//! A transport that fails in each way it can: the session moves to the next one, and back.

use std::{
    sync::{Arc, Mutex},
    task::{Context, Poll},
    time::{Duration, Instant},
};

use integration_tests::data::{assert_pattern, bulk_worker, bytes, eventually, eventually_within};
use tensorlane::{
    Code, DeviceId, Error, Region, Result, Route, Tcp, Worker, async_trait, block_on,
    transport::{Direction, Exposure, Link, MemoryManager, Pairing, Pushed, Transport},
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Refuses,
    /// It refuses, for a reason that will not pass.
    Unfit,
    /// It connects, and then loses every frame.
    Mute,
    /// Frames get through, and every bulk transfer breaks the link.
    BreaksInBulk,
    /// Connecting never ends.
    Hangs,
    /// It connects, and every link breaks at once.
    Dies,
}

/// TCP under another name. Both workers share one, which counts their calls to `connect`.
#[derive(Clone, Default)]
struct Fickle {
    name: &'static str,
    state: Arc<Mutex<(Option<Fault>, usize)>>,
    /// Pushes wait while this is held.
    gate: Arc<tokio::sync::RwLock<()>>,
}

struct FickleLink(Arc<dyn Link>, Fickle);
struct FickleMemory(Arc<dyn MemoryManager>, Fickle);

impl Fickle {
    fn named(name: &'static str) -> Self {
        Self { name, ..Self::default() }
    }

    fn fault(&self) -> Option<Fault> {
        self.state.lock().unwrap().0
    }

    fn set(&self, fault: Option<Fault>) {
        self.state.lock().unwrap().0 = fault;
    }

    fn attempts(&self) -> usize {
        self.state.lock().unwrap().1 / 2
    }
}

#[async_trait]
impl Transport for Fickle {
    fn name(&self) -> &str {
        self.name
    }

    fn probe(&self) -> Result<String> {
        Ok(String::new())
    }

    async fn connect(&self, pairing: &mut Pairing<'_>) -> Result<Arc<dyn Link>> {
        self.state.lock().unwrap().1 += 1;
        match self.fault() {
            Some(Fault::Refuses) => Err(Error::unavailable("the fabric is down")),
            Some(Fault::Unfit) => Err(Error::new(Code::FailedPrecondition, "the card cannot")),
            Some(Fault::Hangs) => std::future::pending().await,
            _ => Ok(Arc::new(FickleLink(Tcp::default().connect(pairing).await?, self.clone()))),
        }
    }
}

impl Link for FickleLink {
    fn poll_send(&self, cx: &mut Context<'_>, frames: &[u8]) -> Poll<Result<usize>> {
        match self.1.fault() {
            Some(Fault::Refuses | Fault::Dies) => {
                Poll::Ready(Err(Error::unavailable("the fabric is down")))
            }
            Some(Fault::Mute | Fault::Hangs) => Poll::Ready(Ok(frames.len())),
            _ => self.0.poll_send(cx, frames),
        }
    }

    fn poll_recv(&self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>> {
        self.0.poll_recv(cx, buffer)
    }

    fn spin_recv(&self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>> {
        self.0.spin_recv(cx, buffer)
    }

    fn memory(&self) -> Option<Arc<dyn MemoryManager>> {
        Some(Arc::new(FickleMemory(self.0.memory()?, self.1.clone())))
    }
}

#[async_trait]
impl MemoryManager for FickleMemory {
    fn direction(&self) -> Direction {
        Direction::Push
    }

    async fn expose(&self, region: Region) -> Result<Box<dyn Exposure>> {
        self.0.expose(region).await
    }

    async fn push(&self, to: &[u8], offset: usize, src: Region, lend: bool) -> Result<Pushed> {
        let _open = self.1.gate.read().await;
        match self.1.fault() {
            Some(Fault::BreaksInBulk) => Err(Error::unavailable("a write timed out")),
            _ => self.0.push(to, offset, src, lend).await,
        }
    }
}

struct Pair(Worker, Worker);

impl Pair {
    fn new(fickle: &Fickle, silence_limit: Duration) -> Self {
        Self::over(&[fickle], &["fickle", "tcp"], silence_limit)
    }

    fn over(added: &[&Fickle], order: &[&str], silence_limit: Duration) -> Self {
        let [a, b] = ["a", "b"].map(|name| {
            let builder = added
                .iter()
                .fold(bulk_worker(name), |it, &new| it.transport(Arc::new(new.clone())));
            let builder = builder.settings(|it| it.silence_limit = silence_limit);
            builder.transports(order.iter().copied()).start().unwrap()
        });
        a.add_peer("b", b.address()).unwrap();
        Self(a, b)
    }

    fn route(&self) -> Route {
        block_on(self.0.route("b", &DeviceId::CPU, &DeviceId::CPU)).unwrap()
    }

    /// Moves a few values that are all in flight together, and checks their order.
    fn move_some(&self) {
        let lens = [8, 1 << 20, 8, 200_000];
        let deliveries = lens.map(|len| self.0.send("b", "k", bytes(len, len as u64)).unwrap());
        for len in lens {
            assert_pattern(self.1.recv("a", "k").wait().unwrap(), len, len as u64);
        }
        deliveries.into_iter().for_each(|delivery| delivery.wait().unwrap());
    }
}

fn falls_back_and_returns(fault: Fault, silence_limit: u64, why: &str) {
    let fickle = Fickle::named("fickle");
    let pair = Pair::new(&fickle, Duration::from_secs(silence_limit));
    pair.move_some();
    assert_eq!(pair.route().transport, "fickle");
    let waiting = pair.1.recv("a", "throughout").start().unwrap();

    fickle.set(Some(fault));
    pair.move_some();
    let route = pair.route();
    let (_, reason) = route.rejected.iter().find(|(name, _)| name == "fickle").unwrap();
    assert!(route.transport == "tcp" && reason.message().contains(why), "{route:?}");

    fickle.set(None);
    eventually(|| {
        pair.move_some();
        std::thread::sleep(Duration::from_millis(10));
        pair.route().transport == "fickle"
    });
    pair.move_some();
    pair.0.send("b", "throughout", bytes(8, 1)).unwrap();
    assert_pattern(waiting.wait().unwrap(), 8, 1);
    assert!(pair.1.pending().is_empty());
}

#[test]
fn a_transport_that_stops_connecting_gives_way_and_comes_back() {
    falls_back_and_returns(Fault::Refuses, 4, "the fabric is down");
}

#[test]
fn a_transport_that_connects_but_is_mute_gives_way_within_the_silence_limit() {
    falls_back_and_returns(Fault::Mute, 10, "keep failing");
}

#[test]
fn a_transport_that_hangs_in_connecting_gives_way_within_the_silence_limit() {
    falls_back_and_returns(Fault::Hangs, 10, "did not connect");
}

#[test]
fn a_transport_whose_bulk_path_keeps_breaking_gives_way_before_the_receive_gives_up() {
    falls_back_and_returns(Fault::BreaksInBulk, 4, "keep failing");
}

#[test]
fn a_receive_gives_up_if_its_only_transport_keeps_breaking_under_it() {
    let fickle = Fickle::named("fickle");
    fickle.set(Some(Fault::BreaksInBulk));
    let Pair(a, b) = Pair::over(&[&fickle], &["fickle"], Duration::from_secs(30));
    let delivery = a.send("b", "k", bytes(1 << 20, 1)).unwrap();
    let error = b.recv("a", "k").wait().unwrap_err();
    assert_eq!(error.code(), Code::Unavailable, "{error}");
    assert!(fickle.attempts() >= 9, "{} links: {error}", fickle.attempts());
    drop(delivery);
}

#[test]
fn a_retry_that_hangs_holds_up_no_value_and_is_repeated() {
    let fickle = Fickle::named("fickle");
    fickle.set(Some(Fault::Refuses));
    let pair = Pair::new(&fickle, Duration::from_secs(4));
    assert_eq!(pair.route().transport, "tcp");
    fickle.set(Some(Fault::Hangs));
    eventually(|| fickle.attempts() == 2);
    // Were the link given up for the retry, `route` would wait for that, and give its reason.
    pair.move_some();
    assert!(pair.route().rejected.iter().any(|(_, why)| why.message().contains("fabric is down")));
    fickle.set(None);
    eventually(|| pair.route().transport == "fickle");
    assert_eq!(fickle.attempts(), 3);
}

#[test]
fn two_dead_transports_leave_the_third_time_within_the_silence_limit() {
    let [first, second] = ["first", "second"].map(Fickle::named);
    let pair = Pair::over(&[&first, &second], &["first", "second", "tcp"], Duration::from_secs(20));
    pair.move_some();
    [first, second].iter().for_each(|it| it.set(Some(Fault::Hangs)));
    pair.move_some();
    assert_eq!(pair.route().transport, "tcp");
}

#[test]
fn retries_let_a_transfer_that_has_failed_over_finish() {
    let [broken, slow] = ["broken", "slow"].map(Fickle::named);
    broken.set(Some(Fault::BreaksInBulk));
    let gate = block_on(slow.gate.write());
    let pair = Pair::over(&[&broken, &slow], &["broken", "slow"], Duration::from_secs(4));
    pair.0.send("b", "k", bytes(1 << 20, 1)).unwrap();
    let receive = pair.1.recv("a", "k").start().unwrap();
    // Three links that break, and two retries.
    eventually(|| broken.attempts() >= 5);
    drop(gate);
    assert_pattern(receive.wait().unwrap(), 1 << 20, 1);
    assert_eq!(slow.attempts(), 1);
}

#[test]
fn links_that_die_at_once_are_not_made_again_without_a_pause() {
    let (fickle, started) = (Fickle::named("fickle"), Instant::now());
    fickle.set(Some(Fault::Dies));
    let pair = Pair::over(&[&fickle], &["fickle"], Duration::from_secs(2));
    assert!(pair.0.send("b", "k", bytes(8, 1)).unwrap().wait().is_err());
    // Each side may dial ten times a second.
    let (attempts, most) = (fickle.attempts(), 10 + started.elapsed().as_millis() as usize / 40);
    assert!((2..most).contains(&attempts), "{attempts} links in {:?}", started.elapsed());
}

#[test]
fn a_retry_that_meets_a_lasting_refusal_is_the_last() {
    let fickle = Fickle::named("fickle");
    fickle.set(Some(Fault::Refuses));
    let pair = Pair::new(&fickle, Duration::from_secs(2));
    assert_eq!(pair.route().transport, "tcp");
    fickle.set(Some(Fault::Unfit));
    eventually(|| fickle.attempts() == 2);
    // The next one would come after two seconds.
    assert!(!eventually_within(Duration::from_secs(4), || fickle.attempts() > 2));
    pair.move_some();
}
