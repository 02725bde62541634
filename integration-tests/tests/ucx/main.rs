//! What is particular to UCX. `scripts/test-ucx` runs the ignored tests in the Soft-RoCE guest.

use std::{
    collections::HashSet,
    env, fs,
    io::ErrorKind,
    net::{SocketAddr, TcpStream},
    process::Command,
    sync::Arc,
    time::{Duration, Instant},
};

use integration_tests::{
    data::{
        assert_pattern, assert_same, blank, bulk_worker, bytes, eventually, fill, has_landed,
        tensor,
    },
    device,
    subprocess::{alone, alone_under},
};
use rustix::{
    mm::{self, MapFlags, MprotectFlags, ProtFlags},
    process::{Resource, Rlimit, setrlimit},
};
use tensorlane::{
    Buffer, Builder, Bundle, Code, DType, DeviceId, Error, Result, Route, Tensor, Ucx, Worker,
    async_trait, block_on,
    transport::{Link, Pairing, Transport},
    worker,
};

fn over(name: &str, ucx: Ucx) -> Builder {
    bulk_worker(name).transport(Arc::new(ucx)).transports(["ucx"])
}

fn connect(a: Builder, b: Builder) -> (Worker, Worker, Route) {
    let (a, b) = (a.start().unwrap(), b.start().unwrap());
    a.add_peer(b.name(), b.address()).unwrap();
    let route = block_on(a.route(b.name(), &DeviceId::CPU, &DeviceId::CPU)).unwrap();
    (a, b, route)
}

fn pair(tls: &str) -> (Worker, Worker, Route) {
    connect(over("a", Ucx::default().transports(tls)), over("b", Ucx::default().transports(tls)))
}

fn move_one(a: &Worker, b: &Worker, source: &Tensor, seed: u64) {
    let delivery = a.send(b.name(), "k", source).unwrap();
    assert_pattern(b.recv(a.name(), "k").wait().unwrap(), source.nbytes(), seed);
    delivery.wait().unwrap();
}

#[test]
fn the_route_names_what_ucx_has_picked() {
    for (tls, detail) in [
        ("posix,cma", "messages over posix/memory; zero-copy reads over cma/memory"),
        ("sysv", "messages over sysv/memory; bulk in messages too"),
        ("tcp", "messages over tcp/lo; bulk in messages too"),
        ("tcp,cma", "messages over tcp/lo; bulk from host memory in messages too"),
    ] {
        assert_eq!(pair(tls).2.detail, detail);
    }
}

#[test]
fn sides_with_different_settings_use_what_they_share_or_say_that_there_is_nothing() {
    let side = |name, tls| over(name, Ucx::default().transports(tls)).transports(["ucx", "tcp"]);
    let (a, b, route) = connect(side("a", "sm,tcp"), side("b", "tcp"));
    assert!(route.transport == "ucx" && route.detail.contains("tcp/lo"), "{route:?}");
    move_one(&a, &b, &bytes(5 << 20, 1), 1);

    let (a, b, route) = connect(side("a", "sm"), side("b", "tcp"));
    let (_, why) = route.rejected.iter().find(|(name, _)| name == "ucx").unwrap();
    assert!(route.transport == "tcp" && why.message().contains("unreachable"), "{route:?}");
    move_one(&a, &b, &bytes(5 << 20, 1), 1);
}

#[test]
fn a_user_who_lets_senders_write_gets_a_destination_that_they_cannot_reach() {
    alone(&[("UCX_RNDV_SCHEME", "put_zcopy")], || {
        let (a, b, route) = pair("sm");
        assert!(route.detail.contains("bulk in messages too, as UCX_RNDV_SCHEME"), "{route:?}");
        move_one(&a, &b, &bytes(5 << 20, 1), 1);
    });
}

#[test]
fn pages_and_strides_of_unlike_sizes_meet() {
    const LEN: usize = 3 << 20;
    // Every other row of a pool, backwards: runs that are read, runs that are packed, and one run.
    let layout = |row: usize, seed| {
        let pool = tensor(DType::U8, &[2 * LEN / row, row], seed);
        pool.pages(0, (0..LEN / row).rev().map(|page| 2 * page)).unwrap()
    };
    for tls in ["sm", "tcp"] {
        let (a, b, _) = pair(tls);
        for row in [24, 3 << 10, 24 << 10, 384 << 10, LEN] {
            let (pages, small) = (layout(row, 1), bytes(100, 2));
            let whole = Tensor::from_vec(pages.shape(), pages.to_vec::<u8>().unwrap()).unwrap();
            let outs = || [layout(row, 3), tensor(DType::U8, pages.shape(), 3)];
            for (source, out) in
                [&pages, &whole].into_iter().flat_map(|it| outs().map(|out| (it, out)))
            {
                let value = Bundle::list([&small, source, &small]);
                let out = Bundle::list([blank(100), out, blank(100)]);
                let delivery = a.send("b", "k", value.clone()).unwrap();
                assert_same(b.recv("a", "k").out(out).wait().unwrap(), value);
                delivery.wait().unwrap();
            }
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn tasks_that_change_threads_share_one_link() {
    let (a, b, _) = pair("sm");
    let tasks = (0..8u64).map(|task| {
        let (a, b) = (a.clone(), b.clone());
        tokio::spawn(async move {
            for turn in 0..200 {
                let (key, len) = (task.to_string(), [64, 20_000, 200_000][turn % 3]);
                let delivery = a.send("b", &key, bytes(len, task)).unwrap();
                tokio::task::yield_now().await;
                assert_pattern(b.recv("a", &key).await.unwrap(), len, task);
                delivery.await.unwrap();
            }
        })
    });
    futures::future::try_join_all(tasks).await.unwrap();
}

#[test]
fn a_worker_that_uses_shm_never_loads_ucx() {
    alone(&[], || {
        let is_loaded = || fs::read_to_string("/proc/self/maps").unwrap().contains("libucp");
        let (a, b, route) = connect(worker("a"), worker("b"));
        move_one(&a, &b, &bytes(1 << 20, 1), 1);
        assert!(route.transport == "shm" && !is_loaded());
        a.set_transports("b", ["ucx"]).unwrap();
        assert!(is_loaded());
        move_one(&a, &b, &bytes(1 << 20, 2), 2);
        assert!(b.stats().iter().any(|row| row.transport == "ucx" && row.counters.received == 1));
    });
}

fn descriptors() -> Vec<String> {
    let links = fs::read_dir("/proc/self/fd").unwrap().flat_map(|it| fs::read_link(it?.path()));
    links.map(|link| link.to_string_lossy().into_owned()).collect()
}

/// Where this process listens.
fn listeners() -> Vec<SocketAddr> {
    let ours = HashSet::<_>::from_iter(descriptors());
    let table = fs::read_to_string("/proc/net/tcp").unwrap();
    let rows = table.lines().map(|row| Vec::from_iter(row.split_whitespace()));
    let rows = rows.filter(|row| row[3] == "0A" && ours.contains(&format!("socket:[{}]", row[9])));
    let address = |row: Vec<&str>| {
        let (ip, port) = row[1].split_once(':').unwrap();
        let ip = u32::from_str_radix(ip, 16).unwrap().to_ne_bytes();
        SocketAddr::from((ip, u16::from_str_radix(port, 16).unwrap()))
    };
    rows.map(address).collect()
}

#[test]
fn ucx_listens_only_on_loopback_and_takes_no_connection_once_the_link_stands() {
    alone(&[], || {
        let (inherited, (a, b, _)) = (listeners(), pair("tcp"));
        move_one(&b, &a, &bytes(8, 1), 1);
        let is_a_workers = |it: &SocketAddr| [a.address(), b.address()].contains(&&*it.to_string());
        let (workers, ucx): (Vec<_>, Vec<_>) =
            listeners().into_iter().filter(|it| !inherited.contains(it)).partition(is_a_workers);
        assert!(ucx.len() == 4 && ucx.iter().all(|it| it.ip().is_loopback()), "{ucx:?}");
        let dial = |to| TcpStream::connect_timeout(to, Duration::from_millis(300));
        assert!(workers.len() == 2 && workers.iter().all(|it| dial(it).is_ok()));
        ucx.iter().for_each(|it| assert_eq!(dial(it).unwrap_err().kind(), ErrorKind::TimedOut));
        move_one(&a, &b, &bytes(5 << 20, 1), 1);
    });
}

/// Runs `body` alone, with the library that is built from `name`.c preloaded.
fn preloading(name: &str, variables: &[(&str, &str)], body: impl FnOnce()) {
    let folder = tempfile::tempdir().unwrap();
    let library = format!("{}/{name}.so", folder.path().display());
    let source = format!("{}/tests/ucx/{name}.c", env!("CARGO_MANIFEST_DIR"));
    if !env::var("LD_PRELOAD").is_ok_and(|it| it.ends_with(&format!("/{name}.so"))) {
        let built = Command::new("cc").args(["-shared", "-fPIC", &source, "-o", &library]).status();
        assert!(built.unwrap().success());
    }
    alone(&[&[("LD_PRELOAD", &*library)], variables].concat(), body);
}

#[test]
fn a_lane_that_cannot_wake_a_worker_is_not_chosen() {
    preloading("no_events", &[], || {
        let (a, b, route) = pair("posix,tcp");
        assert_eq!(route.detail, "messages over tcp/lo; bulk in messages too");
        move_one(&a, &b, &bytes(5 << 20, 1), 1);

        let side = |name| over(name, Ucx::default().transports("posix")).transports(["ucx", "tcp"]);
        let (_a, _b, route) = connect(side("a"), side("b"));
        let (_, why) = route.rejected.iter().find(|(name, _)| name == "ucx").unwrap();
        assert!(route.transport == "tcp" && why.message().contains("event"), "{route:?}");
    });
}

/// Runs `body` alone, as where Yama restricts `ptrace`. Its argument says whether the policy has
/// been loosened.
fn under_yama(body: impl FnOnce(&dyn Fn() -> bool)) {
    const MARK: &str = "TENSORLANE_TEST_LOOSENED";
    let folder = tempfile::tempdir().unwrap();
    preloading("yama", &[(MARK, &format!("{}/mark", folder.path().display()))], || {
        body(&|| fs::exists(env::var(MARK).unwrap()).unwrap());
    });
}

#[test]
fn ucx_that_is_not_named_does_not_listen_or_loosen_the_ptrace_policy() {
    under_yama(|is_loosened| {
        let inherited = listeners().len();
        // Listing the usable transports probes them all, and so does having a device.
        let error = worker("a").transports(["pigeon"]).start().unwrap_err();
        assert!(error.to_string().contains("ucx"), "{error}");
        let side = |name| device::add_to(worker(name)).transport(Arc::new(NoShm));
        let (a, b, route) = connect(side("a"), side("b"));
        assert_eq!(route.detail, "messages over posix/memory; bulk in messages too");
        move_one(&a, &b, &bytes(5 << 20, 1), 1);
        assert!(listeners().len() == inherited + 2 && !is_loosened());
        assert!(!fs::read_to_string("/proc/self/maps").unwrap().contains("SYSV"));

        // Naming it later gets all of it.
        [(&a, "b"), (&b, "a")]
            .iter()
            .for_each(|(it, peer)| it.set_transports(*peer, ["ucx"]).unwrap());
        eventually(|| {
            let route = block_on(a.route("b", &DeviceId::CPU, &DeviceId::CPU)).unwrap();
            route.detail.contains("cma/memory")
        });
        assert!(is_loosened());
    });
}

/// Takes the place of `shm`, as when that has failed.
struct NoShm;

#[async_trait]
impl Transport for NoShm {
    fn name(&self) -> &str {
        "shm"
    }

    fn probe(&self) -> Result<String> {
        Ok(String::new())
    }

    async fn connect(&self, _: &mut Pairing<'_>) -> Result<Arc<dyn Link>> {
        Err(Error::unavailable("it broke"))
    }
}

#[test]
fn neither_a_peer_nor_naming_ucx_for_another_peer_opens_its_tcp() {
    alone(&[("UCX_TLS", "tcp")], || {
        let (a, b, _) = connect(worker("a").transport(Arc::new(NoShm)), worker("b"));
        a.set_transports("c", ["ucx"]).unwrap();
        let asking = worker("d").transports(["ucx", "tcp"]).start().unwrap();
        for peer in [&b, &asking] {
            peer.add_peer("a", a.address()).unwrap();
            let route = block_on(peer.route("a", &DeviceId::CPU, &DeviceId::CPU)).unwrap();
            let (_, why) = route.rejected.iter().find(|(name, _)| name == "ucx").unwrap();
            let says_why = why.message().contains("only where `ucx` is named");
            assert!(route.transport == "tcp" && says_why, "{route:?}");
        }
        let named = worker("c").transports(["ucx"]).start().unwrap();
        a.add_peer("c", named.address()).unwrap();
        let route = block_on(a.route("c", &DeviceId::CPU, &DeviceId::CPU)).unwrap();
        assert!(route.detail.contains("tcp/lo"), "{route:?}");
    });
}

#[test]
fn a_child_process_inherits_no_connection_of_ucx() {
    alone(&[], || {
        let (a, b, _) = pair("tcp");
        move_one(&b, &a, &bytes(1 << 20, 1), 1);
        let table = fs::read_to_string("/proc/net/tcp").unwrap();
        let sockets = table.lines().map(|row| row.split_whitespace().nth(9).unwrap());
        let child = Command::new("ls").args(["-l", "/proc/self/fd"]).output().unwrap();
        let held = String::from_utf8(child.stdout).unwrap();
        let mut inherited = sockets.filter(|it| held.contains(&format!("socket:[{it}]")));
        assert!(held.contains("pipe:") && inherited.next().is_none(), "{held}");
    });
}

#[test]
fn a_child_process_inherits_no_socket_from_ucx_that_is_not_named() {
    alone(&[], || {
        let inherited = || {
            let child = Command::new("ls").args(["-l", "/proc/self/fd"]).output().unwrap();
            String::from_utf8(child.stdout).unwrap()
        };
        let before = inherited();
        let (a, b, _) = connect(over("a", Ucx::restricted()), over("b", Ucx::restricted()));
        move_one(&b, &a, &bytes(1 << 20, 1), 1);
        let after = inherited();
        assert_eq!(after.matches("socket:").count(), before.matches("socket:").count(), "{after}");
    });
}

#[test]
fn ucx_does_not_listen_while_the_peer_opens_its_devices() {
    /// Greets as UCX does, and then takes a second over its devices.
    struct Slow;

    #[async_trait]
    impl Transport for Slow {
        fn name(&self) -> &str {
            "ucx"
        }

        fn probe(&self) -> Result<String> {
            Ok(String::new())
        }

        async fn connect(&self, pairing: &mut Pairing<'_>) -> Result<Arc<dyn Link>> {
            let before = listeners().len();
            pairing.exchange(&[0; 18]).await?;
            tokio::time::sleep(Duration::from_secs(1)).await;
            let early = listeners().len() - before;
            pairing.exchange(&[]).await?;
            while listeners().len() < before + 2 {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            Err(Error::unavailable(format!("{early} listeners came early")))
        }
    }

    alone(&[], || {
        let sides =
            [over("a", Ucx::default().transports("tcp")), worker("b").transport(Arc::new(Slow))];
        let [a, b] = sides.map(|side| side.transports(["ucx", "tcp"]));
        let (_a, _b, route) = connect(a, b);
        let (_, why) = route.rejected.iter().find(|(name, _)| name == "ucx").unwrap();
        assert!(why.message().contains("0 listeners came early"), "{route:?}");
    });
}

#[test]
fn closed_links_leave_no_descriptors_and_no_segments() {
    alone(&[], || {
        let segments = || fs::read_to_string("/proc/self/maps").unwrap().matches("SYSV").count();
        let cycle = || {
            let (a, b, _) = pair("sm,tcp");
            move_one(&a, &b, &bytes(1 << 20, 1), 1);
            assert!(segments() > 0);
            [a, b].iter().for_each(|it| block_on(it.close(None)).unwrap());
        };
        cycle();
        eventually(|| segments() == 0);
        let before = descriptors().len();
        (0..10).for_each(|_| cycle());
        eventually(|| descriptors().len() <= before && segments() == 0);
    });
}

fn exit_in_mid_transfer(variables: &[(&str, &str)]) {
    let output = alone(variables, || {
        let (a, b, _) = connect(over("a", Ucx::default()), over("b", Ucx::default()));
        let (source, out) = (bytes(64 << 20, 1), blank(64 << 20));
        for _ in 0..16 {
            a.send("b", "k", &source).unwrap();
            std::mem::forget(b.recv("a", "k").out(&out).start().unwrap());
        }
        eventually(|| has_landed(&out, 0));
        eprintln!("ran alone");
        std::process::exit(0);
    });
    assert!(!String::from_utf8_lossy(&output.unwrap().stdout).contains("UCX"));
}

#[test]
fn a_process_may_exit_in_mid_transfer_and_ucx_prints_nothing() {
    for tls in ["sm", "tcp"].repeat(3) {
        exit_in_mid_transfer(&[("UCX_TLS", tls)]);
    }
}

#[test]
fn closing_finishes_the_reads_that_ucx_has_begun_however_slow_they_are() {
    exit_in_mid_transfer(&[("UCX_TLS", "sm"), ("UCX_CMA_SEG_SIZE", "32")]);
}

/// Two workers over `rc`, each on one of the guest's devices.
fn across() -> (Worker, Worker) {
    // An emulated guest on a busy host takes long to make a link anew.
    let on = |name, device| {
        over(name, Ucx::default().transports("rc").devices(device))
            .settings(|it| it.silence_limit = Duration::from_secs(60))
    };
    let (a, b, route) = connect(on("a", "rxe0:1"), on("b", "rxe1:1"));
    assert_eq!(route.detail, "messages over rc_verbs/rxe0:1; zero-copy reads over rc_verbs/rxe0:1");
    (a, b)
}

#[test]
#[ignore = "needs the Soft-RoCE guest; scripts/test-ucx runs it"]
fn ucx_that_is_not_named_still_serves_a_fabric() {
    alone(&[("UCX_TLS", "rc,tcp")], || {
        let on = |name, devices| {
            over(name, Ucx::restricted().devices(devices))
                .settings(|it| it.silence_limit = Duration::from_secs(60))
        };
        let inherited = listeners().len();
        let (a, b, route) = connect(on("a", "rxe0:1,lo"), on("b", "rxe1:1,lo"));
        assert!(route.detail.contains("zero-copy reads over rc_verbs/rxe0:1"), "{route:?}");
        assert_eq!(listeners().len(), inherited + 2);
        move_one(&a, &b, &bytes(1 << 20, 1), 1);
    });
}

/// The guest's veth pair loses every packet while this lives.
struct Outage;

impl Outage {
    fn set(accept: &str) {
        let files =
            ["roce0", "roce1"].map(|it| format!("/proc/sys/net/ipv4/conf/{it}/accept_local"));
        files.iter().for_each(|file| fs::write(file, accept).unwrap());
        fs::write("/proc/sys/net/ipv4/route/flush", "1").unwrap();
    }

    fn begin() -> Self {
        Self::set("0");
        Self
    }
}

impl Drop for Outage {
    fn drop(&mut self) {
        Self::set("1");
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest; scripts/test-ucx runs it"]
fn a_cancel_ends_reads_that_have_stalled_and_nothing_lands_later() {
    const LEN: usize = 8 << 20;
    let ((a, b), out) = (across(), blank(LEN));
    let delivery = a.send("b", "k", bytes(LEN, 1)).unwrap();
    let receive = b.recv("a", "k").out(&out).start().unwrap();
    eventually(|| has_landed(&out, 0));
    let (outage, started) = (Outage::begin(), Instant::now());
    receive.cancel();
    assert_eq!(receive.wait().unwrap_err().code(), Code::Cancelled);
    assert!(started.elapsed() < Duration::from_secs(2) && !has_landed(&out, -1));
    fill(&out, 7);
    drop(outage);
    assert_pattern(b.recv("a", "k").wait().unwrap(), LEN, 1);
    delivery.wait().unwrap();
    assert_pattern(out, LEN, 7);
}

#[test]
#[ignore = "needs the Soft-RoCE guest; scripts/test-ucx runs it"]
fn a_fabric_that_never_answers_loses_to_the_next_transport() {
    for variables in [&[][..], &[("UCX_KEEPALIVE_INTERVAL", "20s")]] {
        alone(variables, || {
            // So that the two ends know each other's Ethernet address.
            let (a, b) = across();
            [a, b].iter().for_each(|it| block_on(it.close(None)).unwrap());
            let _outage = Outage::begin();
            let on = |name, device| {
                over(name, Ucx::default().transports("rc").devices(device))
                    .transports(["ucx", "tcp"])
            };
            let (a, b, route) = connect(on("a", "rxe0:1"), on("b", "rxe1:1"));
            let (_, why) = route.rejected.iter().find(|(name, _)| name == "ucx").unwrap();
            assert!(
                route.transport == "tcp" && why.message().contains("did not reach"),
                "{route:?}"
            );
            move_one(&a, &b, &bytes(1 << 20, 1), 1);
            [a, b].iter().for_each(|it| block_on(it.close(None)).unwrap());
        });
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest; scripts/test-ucx runs it"]
fn new_pages_at_an_old_address_and_read_only_pages_send_what_they_hold() {
    const LEN: usize = 1 << 20;
    let ((a, b), mut address) = (across(), std::ptr::null_mut());
    for seed in 1..=4 {
        let place = if seed == 1 { MapFlags::empty() } else { MapFlags::FIXED };
        // rustix makes the system call itself, so UCX's hooks do not see it.
        // SAFETY: the mapping is this test's, is never unmapped, and its last tensor is gone.
        let source = unsafe {
            let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | place);
            address = mm::mmap_anonymous(address, LEN, access, flags).unwrap();
            address.cast::<u8>().copy_from(bytes(LEN, seed).address(), LEN);
            if seed == 4 {
                mm::mprotect(address, LEN, MprotectFlags::READ).unwrap();
            }
            Buffer::from_raw(address.cast(), LEN, DeviceId::CPU, seed < 4, ())
        };
        let source = Tensor::from_buffer(source, DType::U8, &[LEN]).unwrap();
        if seed % 2 == 0 {
            a.register(&source).unwrap();
        }
        move_one(&a, &b, &source, seed);
    }
}

/// The bytes that this process has registered with RDMA devices.
fn pinned() -> usize {
    integration_tests::usage::status("VmPin") << 10
}

#[test]
#[ignore = "needs the Soft-RoCE guest; scripts/test-ucx runs it"]
fn a_pool_that_outlives_its_workers_keeps_nothing_pinned_or_open() {
    alone(&[], || {
        // Connecting pins a few small buffers, which may or may not be gone when it returns.
        const CONNECTING: usize = 512 << 10;
        let pool = bytes(4 << 20, 1);
        let devices = || descriptors().iter().filter(|it| it.contains("infiniband")).count();
        for _ in 0..2 {
            let (a, b) = across();
            let before = pinned();
            a.register(&pool).unwrap();
            assert!(pinned() + CONNECTING >= before + pool.nbytes() && devices() > 0);
            move_one(&a, &b, &pool, 1);
            [a, b].iter().for_each(|it| block_on(it.close(None)).unwrap());
            eventually(|| pinned() == 0 && devices() == 0);
        }
    });
}

/// Root's capability would lift the limit.
const OBEYING_LIMITS: &[&str] = &["setpriv", "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock"];

/// Lets this process pin only `room` more bytes.
fn leave_room(room: usize) {
    let current = Some((pinned() + room) as u64);
    setrlimit(Resource::Memlock, Rlimit { current, maximum: None }).unwrap();
}

#[test]
#[ignore = "needs the Soft-RoCE guest; scripts/test-ucx runs it"]
fn a_value_that_is_larger_than_the_limit_on_locked_memory_arrives() {
    alone_under(OBEYING_LIMITS, &[], || {
        const LEN: usize = 10 << 20;
        let ((a, b), pool) = (across(), bytes(LEN, 1));
        a.register(&pool).unwrap();
        move_one(&a, &b, &pool, 1);
        // Room for no piece, for one that is registered once, and for one that is registered twice.
        for room in [1 << 20, 3 << 20, 5 << 20] {
            leave_room(room);
            assert!(b.register(&blank(LEN)).unwrap_err().to_string().contains("ulimit -l"));
            move_one(&a, &b, &pool, 1);
        }
        move_one(&a, &b, &bytes(LEN, 2), 2);
    });
}

#[test]
#[ignore = "needs the Soft-RoCE guest; scripts/test-ucx runs it"]
fn a_source_that_cannot_be_pinned_is_sent_where_receivers_do_not_read() {
    const LEN: usize = 1 << 20;
    for variables in [
        [("UCX_TLS", "ud"), ("UCX_RNDV_SCHEME", "get_zcopy")],
        [("UCX_TLS", "rc"), ("UCX_RNDV_SCHEME", "put_zcopy")],
    ] {
        alone_under(OBEYING_LIMITS, &variables, || {
            let on = |name, device| {
                over(name, Ucx::default().devices(device))
                    .settings(|it| it.silence_limit = Duration::from_secs(60))
            };
            let (a, b, route) = connect(on("a", "rxe0:1"), on("b", "rxe1:1"));
            assert!(route.detail.contains("bulk in messages too"), "{route:?}");
            // SAFETY: the mapping is this test's, and is never unmapped.
            let source = unsafe {
                let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE);
                let address = mm::mmap_anonymous(std::ptr::null_mut(), LEN, access, flags).unwrap();
                address.cast::<u8>().copy_from(bytes(LEN, 1).address(), LEN);
                mm::mprotect(address, LEN, MprotectFlags::READ).unwrap();
                Buffer::from_raw(address.cast(), LEN, DeviceId::CPU, false, ())
            };
            move_one(&a, &b, &Tensor::from_buffer(source, DType::U8, &[LEN]).unwrap(), 1);
            leave_room(LEN * 3 / 2);
            move_one(&a, &b, &bytes(LEN, 2), 2);
        });
    }
}
