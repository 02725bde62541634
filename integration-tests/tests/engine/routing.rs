//! Choosing a transport, explaining the choice, and finding peers.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, AtomicUsize, Ordering},
};

use integration_tests::data::{
    assert_pattern, assert_same, await_unclaimed, bytes, eventually, fill,
};
use tensorlane::{
    Attributes, Buffer, Builder, Bundle, Code, Completion, DType, Device, DeviceId, Error,
    PendingKind, Resolver, Result, Route, Shm, Stream, Value, Worker, WorkerName, async_trait,
    block_on,
    transport::{Link, Pairing, Transport},
    worker,
};

fn route(from: &Worker, to: &Worker) -> Result<Route> {
    block_on(from.route(to.name(), &DeviceId::CPU, &DeviceId::CPU))
}

fn pair(a: Builder, b: Builder) -> (Worker, Worker) {
    let (a, b) = (a.start().unwrap(), b.start().unwrap());
    a.add_peer(b.name(), b.address()).unwrap();
    (a, b)
}

fn reason(route: &Route, transport: &str) -> String {
    route.rejected.iter().find(|(name, _)| name == transport).unwrap().1.to_string()
}

fn move_one(from: &Worker, to: &Worker) {
    let delivery = from.send(to.name(), "k", bytes(1 << 20, 1)).unwrap();
    assert_pattern(to.recv(from.name(), "k").wait().unwrap(), 1 << 20, 1);
    delivery.wait().unwrap();
}

/// A transport that fails in one way.
#[derive(Clone, Copy, PartialEq)]
enum Faulty {
    Probe,
    Connect,
    Panic,
    Hang,
}

#[async_trait]
impl Transport for Faulty {
    fn name(&self) -> &str {
        "faulty"
    }

    fn probe(&self) -> Result<String> {
        if *self == Self::Probe {
            Err(Error::unavailable("no device").with_remedy("plug one in"))
        } else {
            Ok(String::new())
        }
    }

    async fn connect(&self, pairing: &mut Pairing<'_>) -> Result<Arc<dyn Link>> {
        match self {
            // Only one side fails; the other hears of it.
            _ if pairing.is_dialer() => Err(pairing.exchange(b"hello").await.unwrap_err()),
            Self::Panic => panic!("on purpose"),
            Self::Hang => std::future::pending().await,
            _ => Err(Error::unavailable("the cable is loose")),
        }
    }
}

#[test]
fn the_best_transport_wins_and_every_other_has_a_reason() {
    let (a, b) = pair(worker("a"), worker("b"));
    for route in [route(&a, &b).unwrap(), route(&b, &a).unwrap()] {
        assert_eq!((route.transport.as_str(), route.staged), ("shm", false));
        assert!(route.rejected.iter().map(|(name, _)| name).eq(["rdma", "ucx", "tcp", "quic"]));
        assert!(reason(&route, "tcp").contains("shm comes before it"));
    }
    assert_eq!(route(&a, &a).unwrap().transport, "local");
    let (a, b) = pair(
        worker("a"),
        worker("b").transport(Arc::new(Shm::default().cross_memory_attach(false))),
    );
    assert!(route(&a, &b).unwrap().detail.contains("two copies"));
}

#[test]
fn a_users_order_beats_the_default_and_a_restriction_binds_both_sides() {
    let (a, b) = pair(worker("a"), worker("b").transports(["quic", "tcp"]));
    let chosen = route(&a, &b).unwrap();
    assert_eq!(
        (chosen.transport.as_str(), route(&b, &a).unwrap().transport.as_str()),
        ("quic", "quic")
    );
    assert!(reason(&chosen, "shm").contains("at the peer: it is not among the chosen"));

    let (a, b) = pair(worker("a").transports(["shm"]), worker("b").transports(["tcp"]));
    let error = a.send("b", "k", Value::Dead).unwrap().wait().unwrap_err();
    assert!(
        error.message().contains("no transport works") && error.peer() == Some(b.name()),
        "{error}"
    );
}

#[test]
fn one_worker_uses_different_transports_for_different_peers_and_counts_each() {
    let hub = worker("hub").start().unwrap();
    let peers = ["quic", "shm", "tcp"].map(|transport| {
        let peer = worker(transport).start().unwrap();
        hub.set_transports(peer.name(), [transport]).unwrap();
        hub.add_peer(peer.name(), peer.address()).map(|()| peer).unwrap()
    });
    peers.iter().for_each(|peer| move_one(&hub, peer));
    let stats = hub.stats();
    assert!(stats.iter().map(|row| &*row.transport).eq(["quic", "shm", "tcp"]));
    assert!(
        stats
            .iter()
            .all(|row| row.peer.job() == row.transport && row.counters.sent_bytes == 1 << 20)
    );

    // Work that is pending moves with the route.
    let delivery = hub.send("shm", "k", bytes(1 << 20, 2)).unwrap();
    hub.set_transports("shm", ["tcp"]).unwrap();
    assert_eq!(route(&hub, &peers[1]).unwrap().transport, "tcp");
    assert_pattern(peers[1].recv("hub", "k").wait().unwrap(), 1 << 20, 2);
    delivery.wait().unwrap();
    let received = peers[1].stats().into_iter().map(|row| (row.transport, row.counters.received));
    assert_eq!(Vec::from_iter(received), [("shm".to_owned(), 1), ("tcp".to_owned(), 1)]);
}

#[test]
fn a_choice_made_during_the_handshake_is_obeyed() {
    for delay in 0..40 {
        let (a, b) = pair(worker("a"), worker("b"));
        let receive = b.recv("a", "k").start().unwrap();
        std::thread::sleep(std::time::Duration::from_micros(delay * 150));
        a.set_transports("b", ["tcp"]).unwrap();
        a.send("b", "k", Value::Dead).unwrap().wait().unwrap();
        assert!(receive.wait().unwrap().is_dead());
        assert_eq!(route(&a, &b).unwrap().transport, "tcp");
    }
}

#[test]
fn a_transport_that_probes_fine_but_cannot_connect_loses_with_its_reason() {
    for (fault, why) in [
        (Faulty::Connect, "the cable is loose"),
        (Faulty::Panic, "panicked"),
        (Faulty::Hang, "did not connect"),
    ] {
        let with_fault = |name| worker(name).transport(Arc::new(fault));
        let (a, b) = pair(with_fault("a"), with_fault("b"));
        for route in [route(&a, &b).unwrap(), route(&b, &a).unwrap()] {
            assert!(
                route.transport == "shm" && reason(&route, "faulty").contains(why),
                "{route:?}"
            );
        }
        move_one(&a, &b);
    }
}

#[test]
fn an_unknown_or_unavailable_transport_is_an_error_that_lists_the_usable_ones() {
    let builder = || worker("a").transport(Arc::new(Faulty::Probe));
    let errors = [
        (
            builder().transports(["tcp", "pigeon"]).start().unwrap_err(),
            Code::InvalidArgument,
            "pigeon",
        ),
        (
            builder().transports(["faulty"]).start().unwrap_err(),
            Code::FailedPrecondition,
            "plug one in",
        ),
        (
            builder().start().unwrap().set_transports("b", ["TCP"]).unwrap_err(),
            Code::InvalidArgument,
            "TCP",
        ),
    ];
    // Whether these two are compiled in, and have a library and a device, depends on the build.
    let works = |name: &&str| worker("a").transports([*name]).start().is_ok();
    let usable = ["shm"].into_iter().chain(["rdma", "ucx"].into_iter().filter(works));
    let usable = format!("are: {}, tcp, quic", Vec::from_iter(usable).join(", "));
    for (error, code, cause) in errors {
        let text = error.to_string();
        assert!(error.code() == code && text.contains(cause) && text.ends_with(&usable), "{text}");
    }
}

#[test]
fn a_costly_probe_runs_once_and_only_for_a_transport_that_is_named_or_a_device_that_has_started() {
    #[derive(Default)]
    struct Costly(AtomicUsize);

    #[async_trait]
    impl Transport for Costly {
        fn name(&self) -> &str {
            "costly"
        }

        fn probe(&self) -> Result<String> {
            self.0.fetch_add(1, Ordering::Relaxed);
            Err(Error::unavailable("no library"))
        }

        fn is_costly_to_probe(&self) -> bool {
            true
        }

        async fn connect(&self, _: &mut Pairing<'_>) -> Result<Arc<dyn Link>> {
            Err(Error::unavailable("no library"))
        }
    }

    let costly = Arc::new(Costly::default());
    let (a, b) = pair(worker("a").transport(costly.clone()), worker("b").transport(costly.clone()));
    assert!(reason(&route(&a, &b).unwrap(), "costly").contains("no library"));
    assert_eq!(costly.0.load(Ordering::Relaxed), 0);
    for _ in 0..2 {
        assert!(a.set_transports("b", ["costly"]).unwrap_err().message().contains("no library"));
    }
    assert_eq!(costly.0.load(Ordering::Relaxed), 1);

    /// Probing might start its driver, as loading UCX does CUDA's.
    #[derive(Default)]
    struct Late(AtomicBool);

    impl Device for Late {
        fn id(&self) -> DeviceId {
            "LATE:0".parse().unwrap()
        }

        fn is_started(&self) -> bool {
            self.0.load(Ordering::Relaxed)
        }

        fn allocate(&self, _: usize, _: Attributes) -> Result<Buffer> {
            unreachable!()
        }

        fn mark(&self, _: Option<Stream>) -> Result<Completion> {
            unreachable!()
        }
    }

    let (costly, late) = (Arc::new(Costly::default()), Arc::new(Late::default()));
    let a = worker("a").transport(costly.clone()).device(late.clone()).start().unwrap();
    for (name, is_started, probes) in [("b", false, 0), ("c", true, 1), ("d", true, 1)] {
        late.0.store(is_started, Ordering::Relaxed);
        let peer = worker(name).start().unwrap();
        a.add_peer(name, peer.address()).unwrap();
        route(&a, &peer).unwrap();
        assert_eq!(costly.0.load(Ordering::Relaxed), probes);
    }
}

#[test]
fn pending_keys_show_a_mismatch() {
    let (a, b) = pair(worker("a"), worker("b"));
    let _operations =
        (a.in_step(1).send("b", "layer/1", bytes(8, 1)), b.in_step(1).recv("a", "layer/2").start());
    await_unclaimed(&b, 1);
    let mut listed: Vec<_> = b.pending().iter().map(ToString::to_string).collect();
    listed.sort();
    assert_eq!(
        listed,
        ["Recv \"layer/2\" in step 1 with a", "Unclaimed \"layer/1\" in step 1 with a"]
    );
    assert_eq!((a.pending()[0].kind, a.stats()[0].pending), (PendingKind::Send, 1));
}

#[test]
fn the_resolver_is_asked_again_after_a_failure() {
    #[derive(Clone, Default)]
    struct Store(Arc<(Mutex<Option<String>>, AtomicUsize)>);

    #[async_trait]
    impl Resolver for Store {
        async fn resolve(&self, worker: &WorkerName) -> Result<Option<String>> {
            assert_eq!(worker.job(), "b");
            match self.0.1.fetch_add(1, Ordering::Relaxed) {
                0 => Err(Error::unavailable("the store is starting")),
                _ => Ok(self.0.0.lock().unwrap().clone()),
            }
        }
    }

    let store = Store::default();
    let a = worker("a").resolver(store.clone()).start().unwrap();
    let delivery = a.send("b", "early", Value::Dead).unwrap();
    eventually(|| store.0.1.load(Ordering::Relaxed) > 2);
    let b = worker("b").start().unwrap();
    *store.0.0.lock().unwrap() = Some(b.address().to_owned());
    assert!(b.recv("a", "early").wait().unwrap().is_dead() && delivery.wait().is_ok());

    let moved = worker("b").start().unwrap();
    block_on(b.close(None)).unwrap();
    *store.0.0.lock().unwrap() = Some(moved.address().to_owned());
    eventually(|| route(&a, &moved).is_ok() && moved.peers().len() == 1);
    move_one(&a, &moved);
}

#[test]
fn a_mapped_receive_is_a_lease_on_the_senders_memory() {
    let (a, b) = pair(worker("a"), worker("b"));
    let source = a.empty(DType::U8, &[2, 1 << 20], &DeviceId::CPU).unwrap();
    let rows = [0, 1].map(|row| source.select(&[row.into()]).unwrap());
    rows.iter().zip(1..).for_each(|(row, seed)| fill(row, seed));
    let mut delivery = a.send("b", "k", Bundle::list(&rows)).unwrap();
    let mapped = Vec::from_iter(b.recv("a", "k").mapped().wait().unwrap().tensors().cloned());
    mapped.iter().zip(1..).for_each(|(view, seed)| assert_pattern(view, 1 << 20, seed));
    assert_eq!(
        mapped[0].copy_from(&vec![0u8; 1 << 20]).unwrap_err().message(),
        "the tensor is read-only"
    );

    // It is the same memory, and no copy.
    rows[1].copy_from(&bytes(1 << 20, 3).to_vec::<u8>().unwrap()).unwrap();
    let last = mapped.into_iter().last().unwrap();
    assert_pattern(&last, 1 << 20, 3);
    assert!(delivery.wait_for(std::time::Duration::from_millis(50)).is_none());
    drop(last);
    delivery.wait().unwrap();

    // A revoked lease keeps its bytes, whatever the sender allocates next.
    let delivery = a.send("b", "k", &rows[0]).unwrap();
    let view = b.recv("a", "k").mapped().wait().unwrap();
    delivery.cancel();
    assert_eq!(delivery.wait().unwrap_err().code(), Code::Cancelled);
    drop((source, rows));
    fill(&a.empty(DType::U8, &[2, 1 << 20], &DeviceId::CPU).unwrap(), 9);
    assert_pattern(view, 1 << 20, 1);
}

#[test]
fn a_state_dict_from_empty_is_mapped_or_copied_whole_with_its_small_tensors() {
    let (a, b) = pair(worker("a"), worker("b"));
    let tensors = [1 << 20, 3072, 0, 70_000, 8]
        .map(|len| a.empty(DType::U8, &[len], &DeviceId::CPU).unwrap());
    tensors.iter().zip(1..).for_each(|(tensor, seed)| fill(tensor, seed));
    for receive in [b.recv("a", "k").mapped(), b.recv("a", "k")] {
        a.send("b", "k", Bundle::list(&tensors)).unwrap();
        assert_same(receive.wait().unwrap(), Bundle::list(&tensors));
    }
}

#[test]
fn a_value_that_cannot_be_mapped_says_why_and_stays_receivable() {
    for (transport, cause) in
        [("shm", "not in contiguous, shareable memory"), ("tcp", "cannot map")]
    {
        let (a, b) = pair(worker("a").transports([transport]), worker("b"));
        a.send("b", "k", bytes(1 << 20, 1)).unwrap();
        let error = b.recv("a", "k").mapped().wait().unwrap_err();
        assert!(
            error.code() == Code::FailedPrecondition && error.message().contains(cause),
            "{error}"
        );
        assert_pattern(b.recv("a", "k").wait().unwrap(), 1 << 20, 1);
    }
}
