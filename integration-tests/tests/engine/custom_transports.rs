//! Transports from outside: one that reaches a device, and one that goes silent.

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use integration_tests::{
    data::{assert_pattern, blank, bulk_worker, bytes},
    device::{self, SIM},
};
use tensorlane::{
    Bundle, Code, CopyRegistry, DeviceId, DeviceType, Error, Region, Result, Tcp, Tensor, Value,
    async_trait, block_on,
    transport::{Direction, Exposure, Link, MemoryManager, Pairing, Pushed, Transport},
    worker,
};

/// TCP under another name, which takes the simulated device's memory itself, or loses all frames.
struct Custom {
    mute: bool,
}

struct CustomLink {
    tcp: Arc<dyn Link>,
    memory: Arc<DeviceAware>,
    mute: bool,
}

/// The sizes of the device buffers that it refuses on their own side, and from the other.
const UNREGISTRABLE: usize = (5 << 20) + 1;
const UNREACHABLE: usize = (5 << 20) + 2;

struct DeviceAware(Arc<dyn MemoryManager>, Arc<dyn CopyRegistry>);

struct Landing(Box<dyn Exposure>, Tensor, Region, Arc<dyn CopyRegistry>);

#[async_trait]
impl Transport for Custom {
    fn name(&self) -> &str {
        "custom"
    }

    fn probe(&self) -> Result<String> {
        Ok(String::new())
    }

    fn device_types(&self) -> Vec<DeviceType> {
        vec![DeviceType::CPU, SIM.device_type().clone()]
    }

    async fn connect(&self, pairing: &mut Pairing<'_>) -> Result<Arc<dyn Link>> {
        let tcp = Tcp::default().connect(pairing).await?;
        let memory = Arc::new(DeviceAware(tcp.memory().unwrap(), pairing.copies().clone()));
        Ok(Arc::new(CustomLink { tcp, memory, mute: self.mute }))
    }
}

impl Link for CustomLink {
    fn poll_send(&self, cx: &mut Context<'_>, frames: &[u8]) -> Poll<Result<usize>> {
        if self.mute { Poll::Ready(Ok(frames.len())) } else { self.tcp.poll_send(cx, frames) }
    }

    fn poll_recv(&self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>> {
        self.tcp.poll_recv(cx, buffer)
    }

    fn spin_recv(&self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>> {
        self.tcp.spin_recv(cx, buffer)
    }

    fn memory(&self) -> Option<Arc<dyn MemoryManager>> {
        Some(self.memory.clone())
    }
}

#[async_trait]
impl MemoryManager for DeviceAware {
    fn direction(&self) -> Direction {
        Direction::Push
    }

    async fn admit(&self, region: &Region) -> Result<()> {
        let refused = !region.is_host() && region.runs().any(|it| it.buffer.len() == UNREGISTRABLE);
        if refused { Err(Error::unavailable("it cannot be registered")) } else { Ok(()) }
    }

    async fn admit_exposed(&self, _: &[u8], local: &Region) -> Result<()> {
        if local.len() == UNREACHABLE { Err(Error::unavailable("it is too far")) } else { Ok(()) }
    }

    async fn expose(&self, region: Region) -> Result<Box<dyn Exposure>> {
        let host = blank(region.len());
        Ok(Box::new(Landing(
            self.0.expose(Region::destination(&host)?).await?,
            host,
            region,
            self.1.clone(),
        )))
    }

    async fn push(&self, descriptor: &[u8], offset: usize, src: Region, _: bool) -> Result<Pushed> {
        let host = blank(src.len());
        self.1.copy(src, Region::destination(&host)?, Default::default()).await?;
        self.0.push(descriptor, offset, Region::source(host)?, false).await
    }
}

#[async_trait]
impl Exposure for Landing {
    fn descriptor(&self) -> &[u8] {
        self.0.descriptor()
    }

    async fn filled(&mut self) -> Result<()> {
        self.0.filled().await?;
        self.3.copy(Region::source(&self.1)?, self.2.clone(), Default::default()).await
    }
}

#[test]
fn each_pair_of_devices_gets_the_best_transport_that_reaches_both() {
    let [a, b] = ["a", "b"].map(|name| {
        let builder = device::add_to(bulk_worker(name)).transport(Arc::new(Custom { mute: false }));
        builder.transports(["shm", "custom", "tcp"]).start().unwrap()
    });
    a.add_peer("b", b.address()).unwrap();
    const CPU: DeviceId = DeviceId::CPU;
    const LEN: usize = 1 << 20;
    for (src, dst, transport, loser, why) in [
        (CPU, CPU, "shm", "custom", "shm comes before it"),
        (SIM, CPU, "custom", "shm", "it cannot reach SIM memory"),
        (CPU, SIM, "custom", "shm", "at the peer: it cannot reach SIM memory"),
    ] {
        let route = block_on(a.route("b", &src, &dst)).unwrap();
        assert_eq!((route.transport.as_str(), route.staged), (transport, false));
        assert!(
            route
                .rejected
                .iter()
                .any(|(name, reason)| name == loser && reason.message().starts_with(why)),
            "{route:?}"
        );

        let on_device =
            || device::upload_later(device::blank(LEN), &bytes(LEN, 1), device::stream(1));
        let delivery =
            a.send("b", "k", if src == SIM { on_device() } else { bytes(LEN, 1) }).unwrap();
        let received = b.recv("a", "k").device(dst.clone()).wait().unwrap().into_tensor().unwrap();
        assert_pattern(if dst == SIM { device::download(&received) } else { received }, LEN, 1);
        delivery.wait().unwrap();
    }
    for worker in [a, b] {
        let rows = worker.stats().into_iter();
        let rows = rows.map(|it| {
            (it.transport, it.counters.sent + it.counters.received, it.counters.staging_copies)
        });
        assert_eq!(Vec::from_iter(rows), [("custom".to_owned(), 2, 0), ("shm".to_owned(), 1, 0)]);
    }
}

#[test]
fn memory_that_either_side_refuses_is_staged_and_both_routes_say_why() {
    let [a, b] = ["a", "b"].map(|name| {
        let builder = device::add_to(bulk_worker(name)).transport(Arc::new(Custom { mute: false }));
        builder.transports(["custom"]).start().unwrap()
    });
    a.add_peer("b", b.address()).unwrap();
    const CPU: DeviceId = DeviceId::CPU;
    let copies = || [&a, &b].map(|it| it.stats().iter().map(|it| it.counters.staging_copies).sum());
    for (len, src, dst, why, staged) in [
        (UNREGISTRABLE, SIM, CPU, Some("it cannot be registered"), [3, 0]),
        (1 << 20, SIM, CPU, None, [0, 0]),
        (UNREGISTRABLE, CPU, SIM, Some("at the peer: it cannot be registered"), [0, 3]),
        (UNREACHABLE, SIM, SIM, Some("it is too far"), [0, 3]),
        (1 << 20, SIM, SIM, None, [0, 0]),
    ] {
        let before: [u64; 2] = copies();
        let on_device =
            || device::upload_later(device::blank(len), &bytes(len, 1), device::stream(1));
        let value = if src == SIM { on_device() } else { bytes(len, 1) };
        let delivery = a.send("b", "k", Bundle::list([bytes(9, 2), value])).unwrap();
        let out = if dst == SIM { device::blank(len) } else { blank(len) };
        let received = b.recv("a", "k").out(Bundle::list([&blank(9), &out])).wait().unwrap();
        delivery.wait().unwrap();
        assert_pattern(received.tensors().next().unwrap(), 9, 2);
        assert_pattern(if dst == SIM { device::download(&out) } else { out }, len, 1);

        assert_eq!(copies(), [before[0] + staged[0], before[1] + staged[1]], "{why:?}");
        let route = block_on(a.route("b", &src, &dst)).unwrap();
        assert_eq!(route.staging_reason.as_ref().map(Error::message), why);
        assert_eq!(block_on(b.route("a", &dst, &src)).unwrap().staged, why.is_some());
        assert!(!block_on(a.route("b", &CPU, &CPU)).unwrap().staged);
    }
}

#[test]
fn links_that_connect_but_carry_nothing_do_not_put_off_the_silence_limit() {
    let [a, b] = ["a", "b"].map(|name| {
        let builder =
            worker(name).transport(Arc::new(Custom { mute: true })).transports(["custom"]);
        builder.settings(|it| it.silence_limit = Duration::from_secs(1)).start().unwrap()
    });
    a.add_peer("b", b.address()).unwrap();
    let started = Instant::now();
    let outcome = a.send("b", "k", Value::Dead).unwrap().wait_for(Duration::from_secs(20));
    assert_eq!(outcome.expect("it hung").unwrap_err().code(), Code::Unavailable);
    assert!(started.elapsed() < Duration::from_secs(3));
}
