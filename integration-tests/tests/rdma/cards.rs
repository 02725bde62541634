//! What the drivers of real cards, and older kernels, refuse or do in another way.

use std::{sync::Arc, time::Duration};

use integration_tests::{
    Accelerator,
    data::{
        assert_pattern, assert_same, blank, bulk_worker, bytes, eventually, eventually_within,
        fill, has_landed, tensor,
    },
    tiers::Tier,
};
use libtest_mimic::Trial;
use tensorlane::{
    Code, DType, DeviceId, Rdma, Tensor, block_on,
    transport::{Direction, LockedMemory, Transport},
};

use crate::{
    MODES,
    devices::gpu,
    memory::lock_at_most,
    pair::{MIB, Pair},
    stand_in::{fork_init, get, on_card, on_card_under, set},
};

pub fn trials() -> Vec<Trial> {
    vec![
        on_card("irdma", "a_receive_with_no_segments_has_no_list", || {
            for (_, mode) in MODES {
                let pair = Pair::new(mode);
                [8, 200, MIB].into_iter().for_each(|len| pair.check(len, 1));
            }
        }),
        on_card("efa,cards=2", "a_card_that_cannot_connect_fails_the_probe", unfit),
        on_card("rxe", "a_lasting_refusal_to_connect_is_not_retried", refused_connection),
        on_card("mlx5", "a_card_that_refuses_a_gpu_is_not_asked_again_and_again", refused_gpu),
        on_card("mlx5", "a_scattered_destination_takes_no_window_for_each_page", scattered),
        Tier::Long.require(on_card(
            "mlx5",
            "a_scattered_destination_can_be_cancelled",
            scattered_cancel,
        )),
        on_card_under(
            || lock_at_most(8 * MIB),
            "mlx5,cards=8",
            "queues_count_as_locked_memory_and_leave_room_for_staging",
            low_limit,
        ),
        on_card("mlx5,copy_on_fork=0", "a_fork_harms_neither_parent_nor_child", fork),
        on_card(
            "mlx5",
            "a_child_keeps_its_pages_after_another_librarys_fork_init",
            fork_after_init,
        ),
        on_card("mlx5", "completion_queues_are_spread_over_the_vectors", || {
            let pairs = [(); 4].map(|()| Pair::new(Direction::Pull));
            // Each worker has made at least two.
            let used = (0..8).filter(|at| get(&format!("vector:{at}")) > 0).count();
            assert!(used >= 2, "{used} vectors");
            pairs[0].check(MIB, 1);
        }),
    ]
}

fn unfit() {
    let refused = |rdma: Rdma, cause: &str| {
        let why = rdma.probe().unwrap_err();
        assert!(why.code() == Code::FailedPrecondition && why.message().contains(cause), "{why}");
    };
    refused(Rdma::default(), "has no reliable-connected queue pairs");
    assert_eq!(get("calls:ibv_create_qp"), 2);

    set("reliable:card1", 1);
    let found = Rdma::default().probe().unwrap();
    assert!(found.contains("card1") && !found.contains("card0"), "{found}");
    refused(Rdma::default().devices(["card0", "card1"]), "card0 has no reliable");
    set("iwarp", 1);
    refused(Rdma::default(), "is an iWARP device");
}

/// Forks a child that reads these bytes, and says whether it survives that.
fn child_can_read(addresses: &[*mut u8]) -> bool {
    let mut status = 0;
    // SAFETY: the child only reads memory that was valid when it was made, and exits.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            addresses.iter().for_each(|it| _ = it.read_volatile());
            libc::_exit(0);
        }
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
    }
    status == 0
}

fn fork() {
    // As when another library has registered memory first.
    set("fail:ibv_fork_init", libc::EINVAL);
    let refusal = Rdma::default().probe();
    set("fail:ibv_fork_init", 0);

    for (_, mode) in MODES {
        let (pair, source, out) = (Pair::new(mode), bytes(MIB, 1), blank(MIB));
        assert_pattern(pair.transfer(&source, &out), MIB, 1);
        assert!(child_can_read(&[]));
        fill(&source, 2);
        assert_pattern(pair.transfer(&source, &out), MIB, 2);
        assert_eq!(pair.cards().map(|it| it.registrations), [1; 2]);
        assert_eq!(pair.counters().map(|it| it.staged_bytes), [0; 2]);

        // These are on the heap, between other allocations.
        let (source, out) = (bytes(100_000, 3), blank(100_000));
        assert_pattern(pair.transfer(&source, &out), 100_000, 3);
        assert!(child_can_read(&[source.address(), out.address()]));
        assert!(pair.route().staging_reason.unwrap().message().contains("a forked child"));
    }
    let why = refusal.unwrap_err();
    assert!(why.code() == Code::FailedPrecondition, "{why}");
    assert!(why.to_string().contains("RDMAV_FORK_SAFE=1"), "{why}");
}

fn fork_after_init() {
    fork_init();
    for (_, mode) in MODES {
        let pair = Pair::new(mode);
        for len in [100_000, MIB] {
            let (source, out) = (bytes(len, 1), blank(len));
            pair.sender.register(&source).unwrap();
            assert_pattern(pair.transfer(&source, &out), len, 1);
            let ends =
                [&source, &out].map(|it| [0, len - 1].map(|at| it.address().wrapping_add(at)));
            assert!(child_can_read(ends.as_flattened()), "{len} bytes");
        }
        assert_eq!(pair.counters().map(|it| it.staged_bytes), [0; 2]);
    }
}

fn refused_connection() {
    set("fail:ibv_modify_qp:rxe1", libc::EOPNOTSUPP);
    let pair = Pair::with(
        Direction::Pull,
        |it| it,
        |builder| {
            builder
                .transports(["rdma", "tcp"])
                .settings(|it| it.silence_limit = Duration::from_secs(4))
        },
    );
    let (route, attempts) = (pair.route(), get("calls:ibv_modify_qp"));
    let (_, why) = route.rejected.iter().find(|(name, _)| name == "rdma").unwrap();
    assert!(route.transport == "tcp" && why.code() == Code::FailedPrecondition, "{route:?}");
    assert!(why.message().contains("at the peer: rxe1: Operation not supported"), "{why}");
    // A retry would come after two seconds.
    assert!(!eventually_within(Duration::from_secs(3), || get("calls:ibv_modify_qp") > attempts));
}

fn refused_gpu() {
    // The card takes its memory neither by address nor as a dma-buf.
    set("dma_buf", 0);
    let (pair, len, refused) = (Pair::new(Direction::Pull), 100_000, gpu(false));
    let attempts = |source: &Tensor| {
        let calls =
            || ["ibv_reg_mr", "ibv_reg_dmabuf_mr"].map(|it| get(&format!("calls:{it}:rxe0")));
        let failed = || [calls()[0] - get("registrations:rxe0"), calls()[1]];
        let before = failed();
        pair.transfer(source, blank(len));
        [0, 1].map(|at| failed()[at] - before[at])
    };
    let first = refused.blank(len);
    assert_eq!([(); 3].map(|()| attempts(&first)), [[1, 1], [0, 0], [0, 0]]);
    let others = [(); 5].map(|()| attempts(&refused.blank(len)));
    assert_eq!(others, [[1, 0], [1, 0], [1, 0], [0, 0], [0, 0]]);
    assert!(pair.route_from(first.device()).staging_reason.unwrap().message().contains("neither"));

    // A pool gets an attempt of its own, and a success lifts the ban. A shortage is no refusal.
    let taken = gpu(true);
    pair.sender.register(&taken.blank(len)).unwrap();
    let (source, staged) = (taken.blank(len), || pair.counters()[0].staged_bytes as usize);
    let before = staged();
    set("fail:ibv_reg_mr:rxe0", libc::ENOMEM);
    assert_eq!(pair.sender.register(&source).unwrap_err().code(), Code::ResourceExhausted);
    set("fail:ibv_reg_mr:rxe0", 0);
    assert_eq!([attempts(&source), attempts(&taken.blank(len))], [[0, 0]; 2]);
    assert_eq!(staged(), before);
}

/// Every other page of a new pool.
fn pages(count: usize, seed: Option<u64>) -> Tensor {
    let shape = [2 * count, 1024];
    let pool = seed.map_or_else(
        || Tensor::zeros(DType::U8, &shape).unwrap(),
        |it| tensor(DType::U8, &shape, it),
    );
    pool.pages(0, (0..count).map(|at| 2 * at)).unwrap()
}

fn scattered() {
    let (pair, source) = (Pair::by_default(|it| it), pages(2048, Some(1)));
    assert!(pair.route().detail.starts_with("push"));
    assert_same(pair.transfer(&source, pages(2048, None)), source);
    assert!(get("fences") <= 4, "{} fences", get("fences"));
    pair.check(MIB, 2);
    let [sender, receiver] = pair.cards();
    assert_eq!([sender.bytes_written, receiver.bytes_read].map(|it| it as usize), [MIB, 2 * MIB]);
    assert_eq!((get("live:readable"), pair.counters().map(|it| it.staged_bytes)), (0, [0, 0]));
}

fn scattered_cancel() {
    let (pair, count) = (Pair::by_default(|it| it), 4096);
    let cancelled = (0..5).any(|seed| {
        let (source, pool) = (pages(count, Some(seed)), blank(2 * count * 1024));
        let out =
            Tensor::from_buffer(pool.buffer().clone(), DType::U8, &[2 * count, 1024]).unwrap();
        let out = out.pages(0, (0..count).map(|at| 2 * at));
        let delivery = pair.sender.send("receiver", "k", &source).unwrap();
        let receive = pair.receiver.recv("sender", "k").out(out.unwrap()).start().unwrap();
        eventually(|| has_landed(&pool, 0));
        receive.cancel();
        let Err(error) = receive.wait() else { return false };
        assert_eq!(error.code(), Code::Cancelled);
        pool.write::<u8>().unwrap().fill(0);
        let again = pair.receiver.recv("sender", "k").out(pages(count, None)).wait().unwrap();
        assert_same(again, source);
        delivery.wait().unwrap();
        assert_same(pool, blank(2 * count * 1024));
        true
    });
    assert!(cancelled);
}

fn low_limit() {
    let start = |name: &str| {
        let rdma = Rdma::default();
        let builder = bulk_worker(name).transport(Arc::new(rdma.clone()));
        (builder.transports(["rdma", "tcp"]).start().unwrap(), rdma)
    };
    let ((hub, _), mut peers) = (start("hub"), Vec::new());
    let why = loop {
        let (peer, rdma) = start(&format!("peer{}", peers.len()));
        peer.add_peer("hub", hub.address()).unwrap();
        let route = block_on(peer.route("hub", &DeviceId::CPU, &DeviceId::CPU)).unwrap();
        if let Some((_, why)) = route.rejected.iter().find(|(name, _)| name == "rdma") {
            break why.clone();
        }
        peers.push((peer, rdma));
    };
    // Both ends of each link are in this process.
    assert!(peers.len() >= 7 && why.to_string().contains("ulimit -l"), "{}: {why}", peers.len());
    let frames = 2 * peers.len() * (144 << 10);
    eventually(|| LockedMemory::total() == get("live:queue_bytes") as usize + frames);

    let ((peer, rdma), len) = (&peers[0], 5 * MIB);
    hub.send("peer0", "k", bytes(len, 1)).unwrap();
    assert_pattern(peer.recv("hub", "k").wait().unwrap(), len, 1);
    let requests = rdma.stats().iter().map(|card| card.work_requests).sum::<u64>();
    assert_eq!(len / requests as usize, 128 << 10);
}
