//! Registration, its cache, and staging what cannot be registered.

use std::process::Command;

use integration_tests::data::{assert_pattern, assert_same, blank, bytes, eventually, fill};
use libtest_mimic::Trial;
use tensorlane::{Buffer, Bundle, Code, DType, DeviceId, Tensor, transport::Direction};

use crate::{
    MODES, both_ways, in_copy,
    pair::{MIB, Pair, moved},
    trial,
};

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![
        trial("a_new_allocation_at_an_old_address_is_registered_anew", same_address),
        limited(
            "with_64_kib_of_locked_memory_the_route_falls_back_and_names_the_limit",
            64 << 10,
            || {
                let pair =
                    Pair::with(Direction::Pull, |it| it, |it| it.transports(["rdma", "tcp"]));
                let route = pair.route();
                let (_, why) = route.rejected.iter().find(|(name, _)| name == "rdma").unwrap();
                assert!(
                    route.transport == "tcp" && why.to_string().contains("limited to 65536"),
                    "{why}"
                );
                pair.check(MIB, 1);
            },
        ),
    ];
    let name = "with_2_mib_of_locked_memory_it_yields_to_tcp";
    trials.push(limited(name, 2 * MIB, || {
        let route =
            Pair::with(Direction::Pull, |it| it, |it| it.transports(["rdma", "tcp"])).route();
        let (_, why) = route.rejected.iter().find(|(name, _)| name == "rdma").unwrap();
        assert!(why.code() == Code::PermissionDenied && why.message().contains("2097152"), "{why}");
    }));
    trials.push(trial("small_single_use_buffers_are_staged_and_not_registered", single_use));
    trials.extend(both_ways("a_pool_is_registered_once_and_the_cache_stays_bounded", cache));
    trials.extend(both_ways("read_only_memory_is_sent_without_a_copy", |mode| {
        let (pair, owner) = (Pair::new(mode), bytes(MIB, 1));
        // SAFETY: the owner keeps the memory, and nothing writes to it.
        let buffer = unsafe { Buffer::from_raw(owner.address(), MIB, DeviceId::CPU, false, owner) };
        let source = Tensor::from_buffer(buffer, DType::U8, &[MIB]).unwrap();
        pair.sender.register(&source).unwrap();
        assert_pattern(pair.transfer(source, blank(MIB)), MIB, 1);
        assert_eq!(pair.counters().map(|it| it.staged_bytes), [0, 0]);
    }));
    trials.extend(MODES.map(|(label, mode)| {
        let name = format!("{label}::with_8_mib_of_locked_memory_a_larger_value_is_staged");
        limited(&name, 8 * MIB, move || low_limit(mode))
    }));
    trials
}

/// A test that runs in a copy of this program, which may lock only `limit` bytes.
fn limited(name: &str, limit: usize, test: impl FnOnce() + Send + 'static) -> Trial {
    trial(name, in_copy(name, move || lock_at_most(limit), test))
}

/// A command that runs its arguments under this limit on locked memory.
pub fn lock_at_most(limit: usize) -> Command {
    let mut command = Command::new("prlimit");
    command.arg(format!("--memlock={limit}"));
    if rustix::process::geteuid().is_root() {
        command.args(["setpriv", "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock"]);
    }
    command
}

fn low_limit(mode: Direction) {
    let (pair, len) = (Pair::new(mode), 9 * MIB + 1);
    pair.check(len, 1);
    // The side that posts the requests meets the value in parts, and registers those that fit.
    let staged = pair.counters().map(|it| it.staged_bytes as usize);
    assert!(staged.contains(&len) && staged.iter().all(|it| *it > len - 4 * MIB), "{staged:?}");
    assert_eq!(moved(&pair.mover()), len);
    let why = pair.route().staging_reason.unwrap().to_string();
    assert!(why.contains("limited to 8388608") && why.contains("ulimit -l"), "{why}");
    assert!(pair.sender.register(&blank(len)).is_err());

    pair.check(MIB / 2, 2);
    assert_eq!(pair.counters().map(|it| it.staged_bytes as usize), staged);
    assert!(!pair.route().staged);
}

fn cache(mode: Direction) {
    const LEN: usize = 128 << 10;
    let pair = Pair::with(mode, |rdma| rdma.cache_bytes(4 * LEN), |it| it);
    let pools = [&pair.sender, &pair.receiver].map(|worker| {
        let pool = Tensor::zeros(DType::U8, &[8, LEN]).unwrap();
        worker.register(&pool).map(|()| pool).unwrap()
    });
    let use_pools = |page: usize| {
        let [source, out] = pools.each_ref().map(|pool| pool.pages(0, [page]).unwrap());
        pair.transfer(source, out);
    };
    let registered = || pair.cards().map(|it| (it.registrations, it.registered_bytes as usize));
    (0..8).for_each(use_pools);
    assert_eq!(registered(), [(1, 8 * LEN); 2]);

    let others = Vec::from_iter((0..8).map(|seed| (bytes(LEN, seed), blank(LEN))));
    for ((source, out), seed) in others.iter().zip(0..) {
        (0..2).for_each(|_| assert_pattern(pair.transfer(source, out), LEN, seed));
    }
    use_pools(0);
    assert_eq!(registered(), [(9, 12 * LEN); 2]);
    assert_eq!(pair.counters().map(|it| it.staged_bytes), [0, 0]);

    drop((others, pools));
    eventually(|| registered() == [(9, 0); 2]);
    pair.check(5 * LEN, 9);
    assert_eq!(pair.counters().map(|it| it.staged_bytes as usize), [5 * LEN; 2]);
    assert!(pair.route().staging_reason.unwrap().to_string().contains("cache_bytes"));
}

fn same_address() {
    let (pair, place) = (Pair::new(Direction::Pull), Buffer::zeroed(MIB).unwrap());
    for seed in 0..4 {
        let (address, owner) = (place.address(), place.clone());
        // SAFETY: the mapping is ours and private, and no earlier buffer over it is left. The advice
        // puts new pages at its addresses.
        let buffer = unsafe {
            assert_eq!(libc::madvise(address.cast(), MIB, libc::MADV_DONTNEED), 0);
            Buffer::from_raw(address, MIB, DeviceId::CPU, true, owner)
        };
        let source = Tensor::from_buffer(buffer, DType::U8, &[MIB]).unwrap();
        fill(&source, seed);
        assert_pattern(pair.transfer(source, blank(MIB)), MIB, seed);
        eventually(|| pair.cards()[0].registered_bytes == 0);
    }
}

/// As Python makes them, for each call.
fn single_use() {
    let once = |tensor: Tensor| {
        tensor.buffer().mark_single_use();
        tensor
    };
    let (pair, len) = (Pair::new(Direction::Pull), 65 << 10);
    let send = |members: u64, len| {
        let before = pair.cards().map(|it| it.registrations);
        let source = Bundle::list((0..members).map(|seed| once(bytes(len, seed))));
        let out = Bundle::list((0..members).map(|_| once(blank(len))));
        assert_same(pair.transfer(source.clone(), out), source);
        [0, 1].map(|at| pair.cards()[at].registrations - before[at])
    };
    // The first is of a staging slot.
    assert_eq!([1, 1, 1, 8].map(|members| send(members, len)), [[1; 2], [0; 2], [0; 2], [0; 2]]);
    assert!(pair.route().staging_reason.unwrap().to_string().contains("`register`"));

    assert_eq!(send(1, 256 << 10), [1; 2]);
    let pool = once(bytes(len, 1));
    pair.sender.register(&pool).unwrap();
    assert_pattern(pair.transfer(pool, blank(len)), len, 1);
    assert_eq!(pair.counters().map(|it| it.staged_bytes as usize), [11 * len; 2]);
}
