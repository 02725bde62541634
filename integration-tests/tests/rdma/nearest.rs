//! Hosts with eight GPUs and eight cards: a card beside each GPU, and four of each on a socket.

use std::{fs, os::unix::fs::symlink, process::Command};

use integration_tests::{
    Accelerator,
    cuda::Gpu,
    data::{assert_pattern, assert_same, blank, bytes, eventually, has_landed},
    tiers::Tier,
};
use libtest_mimic::Trial;
use tensorlane::{Bundle, Code, DType, Rdma, Tensor, transport::Direction};

use crate::{
    MODES,
    pair::{MIB, Pair, moved, run},
    stand_in::{get, on_card_under, set},
};

const LEN: usize = 512 << 10;

pub fn trials() -> Vec<Trial> {
    let on_host = |name: &str, test: Box<dyn FnOnce() + Send>| {
        let own_mounts = || {
            let mut command = Command::new("unshare");
            command.arg("--mount");
            command
        };
        on_card_under(own_mounts, "mlx5,cards=8", name, || {
            describe_host();
            test();
        })
    };
    let mut trials = vec![
        on_host("each_end_uses_the_card_beside_its_gpu", Box::new(|| gpus(Direction::Pull))),
        Tier::Long.require(on_host(
            "each_end_of_a_push_uses_the_card_beside_its_gpu",
            Box::new(|| gpus(Direction::Push)),
        )),
        on_host("host_memory_is_registered_only_with_the_cards_that_carry_it", Box::new(host)),
        on_host(
            "where_cards_reach_only_their_own_rail_a_cross_pair_is_tried_once",
            Box::new(|| isolated(Direction::Pull)),
        ),
        Tier::Long.require(on_host(
            "where_cards_reach_only_their_own_rail_a_push_registers_on_that_rail",
            Box::new(|| isolated(Direction::Push)),
        )),
        on_host(
            "a_faster_card_takes_only_the_gpus_whose_own_is_under_half_as_fast",
            Box::new(speeds),
        ),
        on_host("the_ports_of_a_failed_pair_are_matched_anew", Box::new(rematched)),
    ];
    trials.extend(MODES.map(|(label, mode)| {
        let name = format!("a_{label}_over_a_cross_pair_can_be_staged_cancelled_and_crossed");
        Tier::Long.require(on_host(&name, Box::new(move || disturbed(mode))))
    }));
    trials
}

/// Puts the stand-ins' cards and GPUs into this process's view of sysfs.
fn describe_host() {
    let hide = "for at in devices/platform class/infiniband bus/pci/devices; do mount -t tmpfs none /sys/$at; done";
    run(Command::new("sh").args(["-ec", hide]).env_remove("LD_PRELOAD"));
    for at in 0..8 {
        let (root, switch) = (0x10 + at, 0x20 + at);
        let switch = format!(
            "/sys/devices/platform/pci0000:{root:02x}/0000:{root:02x}:01.0/0000:{switch:02x}:00.0"
        );
        let [_, card] = [(0, 0x3b + at), (1, 0x60 + at)].map(|(slot, bus)| {
            let address = format!("0000:{bus:02x}:00.0");
            let path = format!("{switch}/0000:{:02x}:0{slot}.0/{address}", 0x30 + at);
            fs::create_dir_all(&path).unwrap();
            fs::write(format!("{path}/numa_node"), format!("{}\n", at / 4)).unwrap();
            symlink(&path, format!("/sys/bus/pci/devices/{address}")).unwrap();
            path
        });
        fs::create_dir(format!("/sys/class/infiniband/card{at}")).unwrap();
        symlink(card, format!("/sys/class/infiniband/card{at}/device")).unwrap();
    }
    let driver = cuda_stand_in::install();
    driver.set("devices", 8);
    driver.set("host_backed", 1);
}

fn hosts(mode: Direction) -> Pair {
    Pair::over([(); 2].map(|()| Rdma::default().mode(mode)), mode, |it| it)
}

/// What `work` adds for each card: the sender's registrations, the receiver's, and the bytes moved.
fn added(pair: &Pair, work: impl FnOnce()) -> [Vec<usize>; 3] {
    let counts = || {
        let [sender, receiver] = pair.rdma.each_ref().map(Rdma::stats);
        let bytes = sender.iter().zip(&receiver).map(|(a, b)| moved(a) + moved(b)).collect();
        let [sender, receiver] = [sender, receiver]
            .map(|cards| Vec::from_iter(cards.iter().map(|it| it.registrations as usize)));
        [sender, receiver, bytes]
    };
    let before = counts();
    work();
    let after = counts();
    [0, 1, 2].map(|at| after[at].iter().zip(&before[at]).map(|(a, b)| a - b).collect())
}

fn on(cards: &[usize], count: usize) -> Vec<usize> {
    (0..8).map(|card| if cards.contains(&card) { count } else { 0 }).collect()
}

fn on_gpu(gpu: &Gpu, len: usize, seed: u64) -> Tensor {
    gpu.upload_later(gpu.blank(len), &bytes(len, seed), 1)
}

fn gpus(mode: Direction) {
    let pair = hosts(mode);
    for (from, to) in [(0, 5), (0, 6), (7, 6), (2, 2), (0, 5)] {
        let [here, there] = [from, to].map(|at| Gpu::new(at as i32));
        let (source, out) = (on_gpu(&here, LEN, to as u64), there.blank(LEN));
        let mover = if mode == Direction::Pull { to } else { from };
        let thrice = added(&pair, || (0..3).for_each(|_| drop(pair.transfer(&source, &out))));
        assert_eq!(thrice, [on(&[from], 1), on(&[to], 1), on(&[mover], 3 * LEN)], "{from} to {to}");
        assert_pattern(there.download(&out), LEN, to as u64);
    }
    // A rail has two queue pairs, and none was made that no transfer took.
    let crossed = [(0, 5), (0, 6), (7, 6), (7, 5), (2, 6), (0, 2)];
    let crossed = crossed.map(|(a, b)| get(&format!("connected:card{a}:card{b}")));
    assert_eq!(crossed, [2, 2, 2, 0, 0, 0]);
    assert!(pair.route().detail.contains("card0:1 (RoCE v2, 192.0.2.1, MTU 4096) to card5:1"));

    // One value, with its members on several GPUs at each end.
    let gpus = [1, 3, 4].map(Gpu::new);
    let sources = [0, 0, 1].map(|at| on_gpu(&gpus[at], LEN, at as u64));
    let outs = [1, 2, 2].map(|at| gpus[at].blank(LEN));
    let [source, out] = [&sources, &outs].map(|all| Bundle::list(all.clone()));
    let [here, there, _] = added(&pair, || drop(pair.transfer(source, out)));
    assert_eq!([here, there], [[0, 2, 0, 1, 0, 0, 0, 0], [0, 0, 0, 1, 2, 0, 0, 0]]);
    for (out, (at, seed)) in outs.iter().zip([(1, 0), (2, 0), (2, 1)]) {
        assert_pattern(gpus[at].download(out), LEN, seed);
    }
    assert_eq!(pair.counters().map(|it| it.staged_bytes), [0, 0]);
}

fn host() {
    let (pair, socket) = (hosts(Direction::Pull), [0, 1, 2, 3]);
    let total = |counts: [Vec<usize>; 3]| counts.map(|cards| cards.iter().sum::<usize>());
    let (source, out) = (bytes(65 << 10, 1), blank(65 << 10));
    let small = added(&pair, || (0..8).for_each(|_| drop(pair.transfer(&source, &out))));
    assert_eq!(total(small), [1, 1, 8 * (65 << 10)]);
    assert_eq!(added(&pair, || pair.check(LEN, 2)), [1, 1, LEN / 4].map(|it| on(&socket, it)));

    // Each member is in one stripe.
    let sources = Vec::from_iter((0..8).map(|seed| bytes(128 << 10, seed)));
    let [source, out] = [sources, (0..8).map(|_| blank(128 << 10)).collect()];
    let [source, out] = [source, out].map(Bundle::list);
    let bundle = added(&pair, || assert_same(pair.transfer(source.clone(), out), source));
    assert_eq!(bundle, [2, 2, MIB / 4].map(|it| on(&socket, it)));

    let (source, out) = (bytes(LEN, 3), blank(LEN));
    [&source, &out].iter().for_each(|it| it.buffer().mark_single_use());
    assert_eq!(
        total(added(&pair, || assert_pattern(pair.transfer(source, out), LEN, 3))),
        [1, 1, LEN]
    );

    let pool = Gpu::new(6).blank(LEN);
    assert_eq!(added(&pair, || pair.sender.register(&pool).unwrap())[0], on(&[6], 1));
}

fn isolated(mode: Direction) {
    (0..8).for_each(|a| (0..a).for_each(|b| set(&format!("cut:card{a}:card{b}"), 1)));
    let (pair, [here, there]) = (hosts(mode), [0, 5].map(Gpu::new));
    let exposer = if mode == Direction::Pull { 0 } else { 5 };
    for seed in 0..3 {
        let (source, out) = (on_gpu(&here, LEN, seed), there.blank(LEN));
        let [sender, receiver, moved] = added(&pair, || drop(pair.transfer(source, &out)));
        assert_eq!(moved, on(&[exposer], LEN));
        // The first transfer is the one that finds out.
        if seed > 0 {
            assert_eq!([sender, receiver], [(); 2].map(|()| on(&[exposer], 1)));
        }
        assert_pattern(there.download(&out), LEN, seed);
    }
    assert_eq!(get("connected:card0:card5"), 2);
}

fn speeds() {
    // 25, 50 and 10 Gb/s for each lane.
    [("speed", 32), ("speed:card7", 64), ("speed:card6", 4)]
        .into_iter()
        .for_each(|(a, b)| set(a, b));
    let pair = hosts(Direction::Pull);
    for (at, card) in [(0, 0), (4, 4), (6, 7), (7, 7)] {
        let gpu = Gpu::new(at);
        let (source, out) = (on_gpu(&gpu, LEN, 1), gpu.blank(LEN));
        assert_eq!(
            added(&pair, || drop(pair.transfer(source, &out)))[2],
            on(&[card], LEN),
            "GPU {at}"
        );
    }
}

fn rematched() {
    // The cables of two cards are swapped, and the route has only those.
    set("cut:card0:card2", 1);
    set("cut:card1:card3", 1);
    let rdma = [["card0", "card1"], ["card2", "card3"]].map(|cards| Rdma::default().devices(cards));
    let pair = Pair::over(rdma, Direction::Pull, |it| it);
    pair.check(LEN, 1);
    assert_eq!(Vec::from_iter(pair.rdma[1].stats().iter().map(moved)), [LEN / 2; 2]);
    let detail = pair.route().detail;
    assert!(detail.find("to card3:1").unwrap() < detail.find("to card2:1").unwrap(), "{detail}");
}

fn disturbed(mode: Direction) {
    // Host memory takes any of the first four cards, so only these two GPUs join cards 5 and 6.
    let (pair, [near, far]) = (hosts(mode), [5, 6].map(Gpu::new));
    // The side that moves the bytes stages them, in several pieces.
    let (shape, whole) = ([5 * MIB / 512, 512], |it: Tensor| it.buffer().clone());
    let short_rows =
        |pool| Tensor::strided(whole(pool), DType::U8, &shape, Some(&[1024, 1]), 0).unwrap();
    let (turned, back) = (short_rows(bytes(10 * MIB, 1)), short_rows(blank(10 * MIB)));
    let flat = far.blank(5 * MIB);
    let offset = flat.address().addr() - flat.buffer().address().addr();
    let flat = Tensor::strided(whole(flat), DType::U8, &shape, None, offset).unwrap();
    pair.transfer(&turned, &flat);
    assert_same(pair.transfer(&flat, &back), turned);
    assert_eq!(pair.counters().map(|it| it.staged_bytes as usize), [5 * MIB; 2]);

    // Both sides want one new rail at the same time.
    let ends = [(&pair.sender, "receiver", &near), (&pair.receiver, "sender", &far)];
    let sent = ends.map(|(worker, peer, gpu)| worker.send(peer, "x", on_gpu(gpu, LEN, 2)).unwrap());
    let outs = ends.map(|(worker, peer, gpu)| {
        let out = gpu.blank(LEN);
        (worker.recv(peer, "x").out(&out).start().unwrap(), out, gpu)
    });
    for (receive, out, gpu) in outs {
        receive.wait().unwrap();
        assert_pattern(gpu.download(&out), LEN, 2);
    }
    sent.into_iter().for_each(|delivery| delivery.wait().unwrap());
    assert_eq!(get("connected:card5:card6"), 2);

    // Each of these is opened on a call, since the last value went to other cards.
    let cancelled = (0..5).any(|seed| {
        pair.transfer(on_gpu(&near, LEN, 3), near.blank(LEN));
        let (len, out) = (4 * MIB, blank(4 * MIB));
        let delivery = pair.sender.send("receiver", "k", on_gpu(&far, len, seed)).unwrap();
        let receive = pair.receiver.recv("sender", "k").out(&out).start().unwrap();
        eventually(|| has_landed(&out, 0));
        receive.cancel();
        let Err(error) = receive.wait() else { return false };
        assert_eq!(error.code(), Code::Cancelled);
        out.write::<u8>().unwrap().fill(0);
        assert_pattern(
            pair.receiver.recv("sender", "k").out(blank(len)).wait().unwrap(),
            len,
            seed,
        );
        delivery.wait().unwrap();
        assert_same(out, blank(len));
        true
    });
    assert!(cancelled);
}
