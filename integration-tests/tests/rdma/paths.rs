//! Which way the bytes go, and in how many requests.

use std::{
    fs,
    sync::Arc,
    time::{Duration, Instant},
};

use integration_tests::{
    data::{assert_pattern, assert_same, blank, bytes, tensor},
    tiers::Tier,
};
use libtest_mimic::Trial;
use tensorlane::{
    Bundle, Code, DType, DeviceId, Rdma, Tensor, Value, block_on, transport::Direction,
};

use crate::{
    MODES, both_ways, guest_trial,
    pair::{MIB, Pair, moved},
    trial,
};

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![
        trial("a_warm_edge_takes_one_request_and_one_write", warm_edge),
        trial("the_mode_is_what_either_side_says_or_else_push_unless_there_is_a_gpu", modes),
        trial("a_changed_form_is_asked_for_again", changed_form),
        Tier::Long
            .require(trial("a_short_queue_holds_senders_back_and_loses_nothing", short_queue)),
        trial("without_spinning_no_message_waits_for_a_timer", no_lost_wake),
    ];
    trials.extend(both_ways(
        "small_values_go_inline_and_others_straight_between_the_tensors",
        threshold,
    ));
    trials.extend(both_ways("a_value_over_the_ports_limit_is_cut_up", |mode| {
        let pair = Pair::new(mode);
        pair.check(8 * MIB + 1, 1);
        assert!(pair.mover().work_requests >= 2 && moved(&pair.mover()) == 8 * MIB + 1);
    }));
    trials.extend(both_ways("pages_go_in_batches_with_neighbours_merged", pages));
    trials.extend(MODES.map(|(label, mode)| {
        guest_trial(&format!("{label}::both_rails_carry_bytes"), move || both_rails(mode))
    }));
    trials
}

fn modes() {
    let chosen = |modes: [Option<Direction>; 2], gpus: [bool; 2]| {
        let [a, b] = [0, 1].map(|at| {
            let rdma = Rdma::default().devices([&crate::devices()[at]]);
            let rdma = modes[at].into_iter().fold(rdma, Rdma::mode);
            let builder =
                integration_tests::data::bulk_worker(["a", "b"][at]).transport(Arc::new(rdma));
            let builder = if gpus[at] { builder } else { builder.cuda(None) };
            builder.transports(["rdma"]).start().unwrap()
        });
        a.add_peer("b", b.address()).unwrap();
        let route = block_on(a.route("b", &DeviceId::CPU, &DeviceId::CPU));
        route.map_or_else(|why| why.to_string(), |route| route.detail)
    };
    let [pull, push] = [Direction::Pull, Direction::Push].map(Some);
    assert!(chosen([None, None], [false, false]).starts_with("push"));
    assert!(chosen([None, None], [false, true]).starts_with("pull"));
    assert!(chosen([None, pull], [false, false]).starts_with("pull"));
    assert!(chosen([push, None], [true, true]).starts_with("push"));
    assert!(chosen([push, pull], [false, false]).contains("one side is set to pull"));
}

fn threshold(mode: Direction) {
    let pair = Pair::with(mode, |it| it, |it| it.settings(|it| it.eager_bytes = 5000));
    assert!(pair.route().detail.starts_with(if mode == Direction::Pull { "pull" } else { "push" }));
    pair.check(5000, 1);
    pair.check(0, 2);
    assert!(pair.transfer(Value::Dead, blank(8)).is_dead());
    assert!(pair.cards()[0].frame_bytes > 5000);
    assert_eq!(pair.cards().map(|card| (moved(&card), card.registrations)), [(0, 0); 2]);

    pair.check(5001, 3);
    let [sender, receiver] = pair.cards().map(|card| [card.bytes_read, card.bytes_written]);
    let expected = if mode == Direction::Pull { [[0, 0], [5001, 0]] } else { [[0, 5001], [0, 0]] };
    assert_eq!([sender, receiver], expected);
    assert_eq!(pair.counters().map(|it| it.staged_bytes), [0, 0]);
}

fn pages(mode: Direction) {
    let (pair, shape) = (Pair::new(mode), [256, 4096]);
    let (source, target) =
        (tensor(DType::U8, &shape, 1), Tensor::zeros(DType::U8, &shape).unwrap());
    let requests = |from: Vec<usize>, to: Vec<usize>| {
        let (from, before) = (source.pages(0, from).unwrap(), pair.mover().work_requests);
        assert_same(pair.transfer(&from, target.pages(0, to).unwrap()), from);
        pair.mover().work_requests - before
    };
    let runs_of = |len: usize, start: usize| (0..32).map(|at| start + at + at / len).collect();
    assert_eq!(requests(runs_of(32, 0), runs_of(32, 100)), 1);
    assert_eq!(requests(runs_of(8, 0), runs_of(8, 50)), 4);
    assert_eq!(requests(runs_of(1, 0), runs_of(1, 150)), 32);
    // The pages of the side that posts are the segments of a request, of which 16 fit.
    let (scattered, contiguous) = (runs_of(1, 0), runs_of(32, 64));
    let gathered = match mode {
        Direction::Push => requests(scattered, contiguous),
        Direction::Pull => requests(contiguous, scattered),
    };
    assert_eq!((gathered, pair.counters().map(|it| it.staged_bytes)), (2, [0, 0]));

    let turned = tensor(DType::F32, &[200, 300], 2).permute(&[1, 0]).unwrap();
    assert_same(pair.transfer(&turned, Tensor::zeros(DType::F32, &[300, 200]).unwrap()), turned);
    assert_eq!(pair.counters().map(|it| it.staged_bytes), [240_000, 0]);
}

fn both_rails(mode: Direction) {
    let packets = || {
        crate::devices().map(|device| {
            let counter = format!("/sys/class/infiniband/{device}/ports/1/hw_counters/sent_pkts");
            // The kernel keeps its answer for 10 ms.
            std::thread::sleep(Duration::from_millis(30));
            fs::read_to_string(counter).unwrap().trim().parse::<usize>().unwrap()
        })
    };
    let pair = Pair::with(mode, |rdma| rdma.devices(crate::devices()), |it| it);
    assert!(pair.route().detail.contains(" and "), "{}", pair.route().detail);
    let before = packets();
    pair.check(4 * MIB, 1);
    let cards = pair.rdma[usize::from(mode == Direction::Pull)].stats();
    assert_eq!(Vec::from_iter(cards.iter().map(moved)), [2 * MIB; 2]);
    // Each rail joins a device to itself here, so each device has sent its half.
    let sent = packets().into_iter().zip(before).map(|(after, before)| after - before);
    sent.for_each(|sent| assert!(sent >= 2 * MIB / 4096, "{sent} packets"));
}

/// Sends `value` once the receiver's request, if it makes one, is with the sender.
fn receive_first(
    pair: &Pair,
    step: u64,
    value: impl Into<Value>,
    out: Option<&Tensor>,
) -> tensorlane::Result<Value> {
    let receiver = pair.receiver.in_step(step);
    let receive = out.into_iter().fold(receiver.recv("sender", "k"), |it, out| it.out(out));
    let receive = receive.start().unwrap();
    pair.receiver.send("sender", "posted", Value::Dead).unwrap();
    pair.sender.recv("receiver", "posted").wait().unwrap();
    pair.sender.in_step(step).send("receiver", "k", value).unwrap();
    receive.wait()
}

const LEN: usize = 100_000;

fn warm_edge() {
    let (pair, out) = (Pair::new(Direction::Push), blank(LEN));
    for step in 1..=6 {
        let out = Some(&out).filter(|_| step % 2 == 0);
        assert_pattern(receive_first(&pair, step, bytes(LEN, step), out).unwrap(), LEN, step);
        assert_eq!(
            (pair.counters()[1].received_warm, pair.mover().work_requests),
            (step - 1, step)
        );
    }
    // A request that is taken back leaves its destination alone, and takes no value.
    let abandoned = blank(LEN);
    let receive =
        pair.receiver.recv("sender", "k").out(&abandoned).timeout(Duration::from_millis(200));
    assert_eq!(receive.wait().unwrap_err().code(), Code::DeadlineExceeded);
    pair.check(LEN, 7);
    assert_same(abandoned, blank(LEN));
}

fn changed_form() {
    let pair = Pair::new(Direction::Push);
    let map = |names: [&str; 2]| {
        Bundle::map(names.into_iter().zip([bytes(LEN, 1), bytes(LEN, 2)])).unwrap()
    };
    let forms: [(Value, bool); 11] = [
        (map(["k", "v"]).into(), false),
        (map(["v", "k"]).into(), false),
        (map(["v", "k"]).into(), true),
        (bytes(LEN, 1).into(), false),
        (bytes(LEN + 1, 2).into(), false),
        (bytes(LEN + 1, 3).into(), true),
        (tensor(DType::I8, &[LEN + 1], 4).into(), false),
        (Value::Dead, false),
        (bytes(LEN, 5).into(), false),
        (bytes(8, 6).into(), false),
        (bytes(LEN, 7).into(), false),
    ];
    for ((value, is_warm), step) in forms.into_iter().zip(1..) {
        let before = pair.counters()[1].received_warm;
        assert_same(receive_first(&pair, step, &value, None).unwrap(), value);
        assert_eq!(pair.counters()[1].received_warm - before, u64::from(is_warm), "step {step}");
    }
    let out = blank(LEN);
    let refused = receive_first(&pair, 20, bytes(LEN - 1, 8), Some(&out));
    assert_eq!(refused.unwrap_err().code(), Code::InvalidArgument);
    assert_same(out, blank(LEN));
    assert_pattern(pair.receiver.in_step(20).recv("sender", "k").wait().unwrap(), LEN - 1, 8);
}

fn short_queue() {
    let pair = Pair::with(Direction::Push, |rdma| rdma.queue_depth(16), |it| it);
    let ends = [(&pair.sender, "receiver"), (&pair.receiver, "sender")];
    let len = |number: u64| if number.is_multiple_of(500) { LEN } else { 40 };
    let send = |(worker, peer): (&tensorlane::Worker, &str)| {
        Vec::from_iter((0..10_000).map(|at| worker.send(peer, "k", bytes(len(at), at)).unwrap()))
    };
    let deliveries = ends.map(send);
    for (worker, peer) in ends {
        (0..10_000)
            .for_each(|at| assert_pattern(worker.recv(peer, "k").wait().unwrap(), len(at), at));
    }
    deliveries.into_iter().flatten().for_each(|delivery| delivery.wait().unwrap());
}

fn no_lost_wake() {
    let pair =
        Pair::with(Direction::Pull, |it| it, |it| it.settings(|it| it.spin = Duration::ZERO));
    // After a lost wake-up, only the next heartbeat would get things going, a second after the last.
    let stalls = (0..1000).filter(|number| {
        std::thread::sleep(Duration::from_micros(number * 37 % 300));
        let started = Instant::now();
        pair.check(64, *number);
        started.elapsed() > Duration::from_millis(500)
    });
    assert_eq!(stalls.count(), 0);
}
