//! Sizes, counts and waits that are too large to run on every variant of every transport.

use std::time::{Duration, Instant};

use tensorlane::{Code, Error, Index};

use super::{
    Case, assert_fails, case,
    conduct::{cpu_time, swap},
    mutual,
};
use crate::{
    data::{assert_pattern, await_unclaimed, blank, bytes, eventually, eventually_within},
    side::Side,
    usage::Usage,
};

/// Linux moves a little less than this in one system call.
const TWO_GIB: usize = 1 << 31;
const KEYS: usize = 10_000;
const SLACK: usize = 6 << 20;

pub(super) fn cases() -> Vec<Case> {
    vec![
        Case {
            needs_gib: 6,
            ..case(
                "tensors_of_one_byte_under_and_over_2_gib_arrive",
                |side| {
                    for len in [TWO_GIB - 1, TWO_GIB + 1] {
                        assert_pattern(side.worker.recv(side.peer, "k").wait().unwrap(), len, 1);
                    }
                },
                |side| {
                    let whole = bytes(TWO_GIB + 1, 1);
                    let front = Index::Slice { start: None, stop: Some(-2), step: 1 };
                    for source in [whole.select(&[front]).unwrap(), whole] {
                        side.worker.send(side.peer, "k", source).unwrap().wait().unwrap();
                    }
                },
            )
        },
        case("a_reader_that_keeps_pausing_gets_a_gibibyte_and_its_small_values", pause, |side| {
            for _ in 0..4 {
                let receive = side.worker.recv(side.peer, "bulk").start().unwrap();
                assert_pattern(side.worker.recv(side.peer, "small").wait().unwrap(), 8, 2);
                assert_pattern(receive.wait().unwrap(), side.long(), 1);
            }
        }),
        case("keys_that_nobody_receives_take_bounded_memory_and_give_it_back", abandon, |side| {
            let start = warm_usage(side);
            await_unclaimed(&side.worker, KEYS);
            let held = Usage::now().heap.saturating_sub(start.heap);
            assert!(held < 16 << 20, "160 MiB of unclaimed values take {held} bytes here");
            side.barrier("arrived");
            assert_returns(side, &start);
            side.barrier("returned");
            side.await_death();
        }),
        Case {
            settings: |settings| settings.spin = Duration::ZERO,
            ..mutual("without_spinning_no_ping_waits_for_a_timer", |side| {
                let (ping, out) = (bytes(64, 1), blank(64));
                // After a lost wake-up, it takes the next heartbeat, a second after the last one.
                let stalls = (0..side.scaled(10_000, 100)).filter(|_| {
                    std::thread::sleep(Duration::from_micros(fastrand::u64(..150)));
                    let started = Instant::now();
                    swap(side, &ping, &out);
                    started.elapsed() > Duration::from_millis(500)
                });
                // A lost wake-up would come again and again. One stall may be the host's.
                assert!(stalls.count() <= 1);
            })
        },
        Case {
            only_waits: true,
            ..mutual("a_receive_that_waits_a_minute_costs_nothing_and_still_works", |side| {
                swap(side, &bytes(side.large(), 1), &blank(side.large()));
                let (mut receive, half) =
                    (side.worker.recv(side.peer, "k").start().unwrap(), Duration::from_secs(30));
                assert!(receive.wait_for(half).is_none());
                let before = cpu_time();
                assert!(receive.wait_for(half).is_none());
                assert!(cpu_time() - before < half / 100, "{:?} of CPU time", cpu_time() - before);
                side.barrier("waited");
                let delivery = side.worker.send(side.peer, "k", bytes(side.large(), 2)).unwrap();
                assert_pattern(receive.wait().unwrap(), side.large(), 2);
                delivery.wait().unwrap();
            })
        },
    ]
}

fn pause(side: &mut Side) {
    let source = bytes(side.long(), 1);
    for _ in 0..4 {
        let mut delivery = side.worker.send(side.peer, "bulk", &source).unwrap();
        let small = side.worker.send(side.peer, "small", bytes(8, 2)).unwrap();
        let outcome = loop {
            side.stop();
            std::thread::sleep(Duration::from_millis(20));
            side.resume();
            if let Some(outcome) = delivery.wait_for(Duration::from_millis(60)) {
                break outcome;
            }
        };
        outcome.and(small.wait()).unwrap();
    }
}

fn warm_usage(side: &mut Side) -> Usage {
    (0..3).for_each(|_| swap(side, &bytes(side.large(), 1), &blank(side.large())));
    // No value here is in shared memory, and UCX maps its peer's pools only as traffic reaches them.
    let usage = Usage { segments: usize::MAX, ..Usage::now() };
    side.barrier("measured");
    usage
}

#[track_caller]
fn assert_returns(side: &Side, start: &Usage) {
    eventually(|| side.worker.pending().is_empty());
    let back = eventually_within(Duration::from_secs(15), || Usage::now().is_back_at(start, SLACK));
    assert!(back, "from {start:?} to {:?}", Usage::now());
}

fn abandon(side: &mut Side) {
    let start = warm_usage(side);
    let send = |number: usize| {
        let step = side.worker.in_step(number as u64 % 2);
        step.send(side.peer, &number.to_string(), bytes(16 << 10, 1)).unwrap()
    };
    let deliveries = Vec::from_iter((0..KEYS).map(send));
    side.barrier("arrived");
    side.worker.abort(1, Error::new(Code::Aborted, "enough")).unwrap();
    let expiring = Vec::from_iter(deliveries.into_iter().map(|it| it.timeout(Duration::ZERO)));
    for delivery in expiring {
        let error = delivery.wait().unwrap_err();
        assert!(matches!(error.code(), Code::Aborted | Code::DeadlineExceeded), "{error}");
    }
    assert_returns(side, &start);
    side.barrier("returned");

    let step = side.worker.in_step(2);
    let receive = |number: usize| step.recv_any(&number.to_string()).out(blank(16 << 10)).start();
    let receives = Vec::from_iter((0..KEYS).map(|number| receive(number).unwrap()));
    side.kill();
    side.worker.abort(2, Error::new(Code::Aborted, "the sender is dead")).unwrap();
    receives.into_iter().for_each(|receive| _ = assert_fails(receive.wait(), Code::Aborted));
    assert_returns(side, &start);
}
