//! What a Rust transport says of itself holds behind `export!` too.

use std::{
    os::fd::BorrowedFd,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll},
};

use integration_tests::{
    data::{assert_pattern, assert_same, blank, bulk_worker, bytes, tensor},
    device::{SIM, Simulated},
};
use tensorlane::{
    Buffer, Code, DType, Device, DeviceId, Error, Region, Result, Shm, Tcp, Tensor, Worker,
    async_trait, block_on,
    transport::{Direction, Exposure, Link, MemoryManager, Pairing, Transport},
};

use crate::load;

const LEN: usize = 1 << 20;
const MAX_RUNS: usize = 3;
const MAX_STAGED: usize = 128 << 10;
/// The length of the buffers that it does not admit.
const REFUSED: usize = LEN + 1;

/// What the transport has been given, and what it is to say.
#[derive(Default)]
struct Seen {
    most_runs: AtomicUsize,
    longest: AtomicUsize,
    registered: Mutex<Vec<usize>>,
    source_was_lost: AtomicBool,
    recalled: AtomicBool,
    kept: Mutex<Vec<Buffer>>,
}

/// `shm`, with an opinion on everything.
struct Particular<T>(T, Arc<Seen>);

#[async_trait]
impl Transport for Particular<Shm> {
    fn name(&self) -> &str {
        "particular"
    }

    fn probe(&self) -> Result<String> {
        self.0.probe()
    }

    fn is_costly_to_probe(&self) -> bool {
        true
    }

    fn reaches(&self, device: &dyn Device) -> Result<()> {
        if device.id() == SIM { Ok(()) } else { Err(Error::unavailable("it is on another bus")) }
    }

    async fn connect(&self, pairing: &mut Pairing<'_>) -> Result<Arc<dyn Link>> {
        Ok(Arc::new(Particular(self.0.connect(pairing).await?, self.1.clone())))
    }
}

impl Link for Particular<Arc<dyn Link>> {
    fn poll_send(&self, cx: &mut Context<'_>, frames: &[u8]) -> Poll<Result<usize>> {
        self.0.poll_send(cx, frames)
    }

    fn poll_recv(&self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>> {
        self.0.poll_recv(cx, buffer)
    }

    fn memory(&self) -> Option<Arc<dyn MemoryManager>> {
        Some(Arc::new(Particular(self.0.memory()?, self.1.clone())))
    }

    fn detail(&self) -> String {
        format!("{} registered", self.1.registered.lock().unwrap().len())
    }
}

impl Seen {
    fn note(&self, region: &Region) {
        self.most_runs.fetch_max(region.runs().count(), Relaxed);
        self.kept.lock().unwrap().extend(region.runs().map(|run| run.buffer.clone()));
        self.longest.fetch_max(region.len(), Relaxed);
    }
}

#[async_trait]
impl MemoryManager for Particular<Arc<dyn MemoryManager>> {
    fn direction(&self) -> Direction {
        Direction::Pull
    }

    fn max_runs(&self) -> usize {
        MAX_RUNS
    }

    fn max_staged(&self) -> usize {
        MAX_STAGED
    }

    fn exposes_ahead(&self) -> bool {
        self.1.source_was_lost.load(Relaxed)
    }

    fn mixes_types(&self) -> bool {
        false
    }

    fn register(&self, buffer: &Buffer) -> Result<()> {
        self.1.registered.lock().unwrap().push(buffer.len());
        self.admit_buffer(buffer)
    }

    async fn recall(&self) {
        tokio::task::yield_now().await;
        self.1.recalled.store(true, Relaxed);
    }

    async fn admit(&self, region: &Region) -> Result<()> {
        region.runs().try_for_each(|run| self.admit_buffer(run.buffer))
    }

    async fn admit_exposed(&self, descriptor: &[u8], local: &Region) -> Result<()> {
        Err(Error::unavailable(format!("{descriptor:?} is too far from {} bytes", local.len())))
    }

    async fn expose(&self, region: Region) -> Result<Box<dyn Exposure>> {
        self.1.note(&region);
        Ok(Box::new(Particular(self.0.expose(region).await?, self.1.clone())))
    }

    async fn pull(&self, descriptor: &[u8], offset: usize, dst: Region) -> Result<()> {
        self.1.note(&dst);
        self.0.pull(descriptor, offset, dst).await
    }
}

impl Particular<Arc<dyn MemoryManager>> {
    fn admit_buffer(&self, buffer: &Buffer) -> Result<()> {
        if buffer.len() == REFUSED { Err(Error::invalid("it cannot be pinned")) } else { Ok(()) }
    }
}

impl Exposure for Particular<Box<dyn Exposure>> {
    fn descriptor(&self) -> &[u8] {
        self.0.descriptor()
    }

    fn pulled(&mut self) -> Result<()> {
        match self.1.source_was_lost.load(Relaxed) {
            true => Err(Error::new(Code::DataLoss, "its window closed early")),
            false => self.0.pulled(),
        }
    }
}

/// Keeps the host's end of the latest link.
struct Watched(Arc<dyn Transport>, Arc<Mutex<Option<Arc<dyn Link>>>>);

#[async_trait]
impl Transport for Watched {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn probe(&self) -> Result<String> {
        self.0.probe()
    }

    async fn connect(&self, pairing: &mut Pairing<'_>) -> Result<Arc<dyn Link>> {
        let link = self.0.connect(pairing).await?;
        Ok(self.1.lock().unwrap().insert(link).clone())
    }
}

/// Two connected workers that have only an exported transport, and one end of their link.
fn pair<T: Transport>(transport: impl Fn() -> T) -> (Worker, Worker, Arc<dyn Link>) {
    let link = Arc::<Mutex<_>>::default();
    let [a, b] = ["a", "b"].map(|name| {
        let exported = Watched(load(Arc::new(transport())).unwrap(), link.clone());
        bulk_worker(name)
            .transports([exported.name()])
            .transport(Arc::new(exported))
            .start()
            .unwrap()
    });
    a.add_peer("b", b.address()).unwrap();
    block_on(a.route("b", &DeviceId::CPU, &DeviceId::CPU)).unwrap();
    let link = link.lock().unwrap().take().unwrap();
    (a, b, link)
}

fn particular(seen: &Arc<Seen>) -> (Worker, Worker, Arc<dyn Link>) {
    pair(|| Particular(Shm::default(), seen.clone()))
}

#[test]
fn no_region_has_more_runs_than_the_transport_takes() {
    let seen = Arc::default();
    let (a, b, _) = particular(&seen);
    let pages =
        |seed| tensor(DType::U8, &[32, 64 << 10], seed).pages(0, (0..32).step_by(2)).unwrap();
    let delivery = a.send("b", "k", pages(1)).unwrap();
    assert_same(b.recv("a", "k").out(pages(2)).wait().unwrap(), pages(1));
    delivery.wait().unwrap();
    assert_eq!(seen.most_runs.load(Relaxed), MAX_RUNS);
}

#[test]
fn memory_that_the_transport_refuses_is_staged_within_its_limit() {
    let seen = Arc::default();
    let (a, b, _) = particular(&seen);
    let delivery = a.send("b", "k", bytes(REFUSED, 1)).unwrap();
    assert_pattern(b.recv("a", "k").out(blank(REFUSED)).wait().unwrap(), REFUSED, 1);
    delivery.wait().unwrap();
    assert_eq!(seen.longest.load(Relaxed), MAX_STAGED);
}

#[test]
fn a_source_that_was_not_reachable_throughout_is_not_delivered() {
    let seen = Arc::default();
    let (a, b, _) = particular(&seen);
    seen.source_was_lost.store(true, Relaxed);
    let delivery = a.send("b", "k", bytes(LEN, 1)).unwrap();
    for error in [b.recv("a", "k").wait().unwrap_err(), delivery.wait().unwrap_err()] {
        assert!(error.message().contains("its window closed early"), "{error}");
    }
}

#[test]
fn a_buffer_that_the_transport_keeps_gives_no_way_to_its_bytes() {
    let seen = Arc::default();
    let (a, b, _) = particular(&seen);
    let (source, out) = (bytes(LEN, 1), blank(LEN));
    let delivery = a.send("b", "k", &source).unwrap();
    b.recv("a", "k").out(&out).wait().unwrap();
    delivery.wait().unwrap();
    let kept = seen.kept.lock().unwrap().clone();
    assert_eq!(kept.len(), 2);
    let assert_refused = || {
        for buffer in &kept {
            let all = Tensor::from_buffer(buffer.clone(), DType::U8, &[LEN]).unwrap();
            for refusal in [
                all.read::<u8>().err(),
                all.write::<u8>().err(),
                all.to_vec::<u8>().err(),
                all.copy_from(&vec![0u8; LEN]).err(),
                Region::source(&all).err(),
                Region::destination(&all).err(),
                a.send("b", "k", &all).err(),
            ] {
                assert!(refusal.unwrap().message().contains("the plugin host's"));
            }
        }
    };
    // The host uses its memory again, and then frees it.
    assert_refused();
    assert_pattern(out, LEN, 1);
    drop(source);
    assert_refused();
}

#[test]
fn a_pool_is_registered_and_the_route_tells_of_the_link_as_it_is_now() {
    let seen = Arc::default();
    let (a, _b, _) = particular(&seen);
    a.register(&blank(LEN)).unwrap();
    assert_eq!(a.register(&blank(REFUSED)).unwrap_err().message(), "it cannot be pinned");
    assert_eq!(*seen.registered.lock().unwrap(), [LEN, REFUSED]);
    let route = block_on(a.route("b", &DeviceId::CPU, &DeviceId::CPU)).unwrap();
    assert_eq!(route.detail, "2 registered");
}

#[test]
fn the_host_hears_each_answer_of_the_transport_and_its_link() {
    let seen = Arc::new(Seen { source_was_lost: true.into(), ..Seen::default() });
    let transport = load(Arc::new(Particular(Shm::default(), seen.clone()))).unwrap();
    let other = Simulated(DeviceId::new(SIM.device_type().clone(), 1));
    assert!(transport.is_costly_to_probe() && transport.reaches(&Simulated(SIM)).is_ok());
    assert_eq!(transport.reaches(&other).unwrap_err().message(), "it is on another bus");

    let (_a, _b, link) = particular(&seen);
    let memory = link.memory().unwrap();
    assert!(memory.exposes_ahead() && !memory.mixes_types() && link.readable().is_none());
    let refusal = block_on(memory.admit_exposed(&[7], &Region::source(blank(8)).unwrap()));
    assert_eq!(refusal.unwrap_err().message(), "[7] is too far from 8 bytes");
    block_on(memory.recall());
    assert!(seen.recalled.load(Relaxed));

    let (_a, _b, link) = pair(Tcp::default);
    let memory = link.memory().unwrap();
    assert!(memory.mixes_types() && memory.max_staged() == usize::MAX);
    let is_socket = |it: BorrowedFd<'_>| rustix::net::getpeername(it).is_ok();
    assert!(link.readable().is_some_and(is_socket));
}

#[test]
fn safe_code_cannot_give_a_plugin_a_region_that_the_header_rules_out() {
    let seen = Arc::<Seen>::default();
    let (_a, _b, link) = particular(&seen);
    let (memory, source) = (link.memory().unwrap(), |it| Region::source(it).unwrap());
    let scattered = tensor(DType::U8, &[8, 64], 1).pages(0, [0, 2, 4, 6]).unwrap();
    let elsewhere = integration_tests::Accelerator::blank(&Simulated("SIM:1".parse().unwrap()), 8);
    for (region, cause) in [
        (source(blank(0)), "1 to 3 runs"),
        (source(scattered), "1 to 3 runs"),
        (Region::destination(blank(8)).unwrap(), "takes a source"),
        (source(elsewhere), "another bus"),
    ] {
        let error = block_on(memory.expose(region)).err().unwrap();
        assert!(error.message().contains(cause), "{error}");
    }
    let error = block_on(memory.pull(&[], 0, source(blank(8)))).unwrap_err();
    assert!(error.message().contains("takes a destination"), "{error}");
    assert_eq!(seen.longest.load(Relaxed), 0);
}
