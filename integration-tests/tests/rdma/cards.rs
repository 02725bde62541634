//! What the drivers of real cards, and older kernels, refuse or do in another way.

use integration_tests::data::{assert_pattern, blank, bytes, fill};
use libtest_mimic::Trial;
use tensorlane::{
    Code, Rdma,
    transport::{Direction, Transport},
};

use crate::{
    MODES,
    pair::{MIB, Pair},
    stand_in::{get, on_card, set},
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
        on_card("mlx5,copy_on_fork=0", "a_fork_harms_neither_parent_nor_child", fork),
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
