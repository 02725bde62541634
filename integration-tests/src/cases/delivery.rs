//! Promise 1: exactly once, and in order.

use std::time::Duration;

use tensorlane::{Code, Error, Fate, Value, block_on};

use super::{Case, assert_fails, case, mutual};
use crate::{
    data::{assert_pattern, await_unclaimed, bytes, eventually},
    side::Side,
};

/// Eager, at the threshold, streamed and bulk, mixed.
fn mixed_len(side: &Side, number: u64) -> usize {
    [8, 64 << 10, 0, 70_000, 300, side.bulk(1280 << 10)][number as usize * 5 % 6]
}

pub(super) fn cases() -> Vec<Case> {
    vec![
        mutual("receives_on_a_key_complete_in_the_order_posted", |side| {
            let numbers = 0..side.scaled(120, 12) as u64;
            let receive = |_| side.worker.recv(side.peer, "k").start().unwrap();
            let receives: Vec<_> = numbers.clone().map(receive).collect();
            let send = |number| {
                side.worker.send(side.peer, "k", bytes(mixed_len(side, number), number)).unwrap()
            };
            let deliveries: Vec<_> = numbers.clone().map(send).collect();
            eventually(|| {
                // Looking from the last to the first, nothing is pending before one that is done.
                let done: Vec<_> = receives.iter().rev().map(|receive| receive.is_done()).collect();
                assert!(done.is_sorted(), "{done:?}");
                done[0]
            });
            for (number, receive) in numbers.zip(receives) {
                assert_pattern(receive.wait().unwrap(), mixed_len(side, number), number);
            }
            deliveries.into_iter().for_each(|delivery| delivery.wait().unwrap());
            assert_fails(
                side.worker.recv(side.peer, "k").timeout(Duration::from_millis(20)).wait(),
                Code::DeadlineExceeded,
            );
        }),
        Case {
            settings: |settings| settings.eager_window = 256 << 10,
            ..mutual("unclaimed_values_past_the_credit_block_no_other_key", |side| {
                let count = side.scaled(1500, 400) as u64;
                let name = |number: u64| format!("key {}", number % (count / 2));
                for number in 0..count {
                    // Dropping a delivery does not cancel it.
                    drop(side.worker.send(side.peer, &name(number), bytes(1000, number)).unwrap());
                }
                for key in (0..count / 2).rev() {
                    for number in [key, key + count / 2] {
                        assert_pattern(
                            side.worker.recv(side.peer, &name(key)).wait().unwrap(),
                            1000,
                            number,
                        );
                    }
                }
                eventually(|| side.worker.pending().is_empty());
            })
        },
        mutual("many_transfers_at_once_do_not_cross", |side| {
            let numbers = 0..side.scaled(48, 6) as u64;
            std::thread::scope(|scope| {
                let (worker, peer, len) = (&side.worker, side.peer, side.bulk(2560 << 10));
                for number in numbers {
                    scope.spawn(move || {
                        let name = number.to_string();
                        let delivery = worker.send(peer, &name, bytes(len, number)).unwrap();
                        assert_pattern(worker.recv(peer, &name).wait().unwrap(), len, number);
                        delivery.wait().unwrap();
                    });
                }
            });
        }),
        case(
            "a_delivery_succeeds_only_once_a_receive_has_taken_it",
            |side| {
                let mut deliveries = [8, side.large()]
                    .map(|len| side.worker.send(side.peer, "k", bytes(len, 1)).unwrap());
                side.barrier("arrived");
                assert!(
                    deliveries
                        .iter_mut()
                        .all(|it| it.wait_for(Duration::from_millis(50)).is_none())
                );
                side.barrier("take");
                deliveries.into_iter().for_each(|delivery| delivery.wait().unwrap());
            },
            |side| {
                await_unclaimed(&side.worker, 2);
                side.barrier("arrived");
                side.barrier("take");
                for len in [8, side.large()] {
                    assert_pattern(side.worker.recv(side.peer, "k").wait().unwrap(), len, 1);
                }
            },
        ),
        case(
            "a_value_that_has_arrived_outlives_its_sender",
            |side| {
                await_unclaimed(&side.worker, 2);
                side.kill();
                assert_fails(side.worker.recv(side.peer, "other").wait(), Code::Unavailable);
                assert_pattern(side.worker.recv(side.peer, "small").wait().unwrap(), 100, 1);
                assert_fails(side.worker.recv(side.peer, "large").wait(), Code::Unavailable);
            },
            |side| {
                side.worker.send(side.peer, "small", bytes(100, 1)).unwrap();
                side.worker.send(side.peer, "large", bytes(side.large(), 2)).unwrap();
                side.await_death();
            },
        ),
        case(
            "closing_waits_out_deliveries_and_fails_the_rest",
            |side| {
                side.barrier("closing");
                assert_pattern(
                    side.worker.recv(side.peer, "wanted").wait().unwrap(),
                    side.large(),
                    1,
                );
                side.barrier("closed");
                assert_fails(side.worker.recv(side.peer, "unwanted").wait(), Code::Unavailable);
                assert_pattern(side.worker.recv(side.peer, "arrived").wait().unwrap(), 8, 3);
            },
            |side| {
                let wanted = side.worker.send(side.peer, "wanted", bytes(side.large(), 1)).unwrap();
                let unwanted =
                    side.worker.send(side.peer, "unwanted", bytes(side.large(), 2)).unwrap();
                let arrived = side.worker.send(side.peer, "arrived", bytes(8, 3)).unwrap();
                let closed = side.worker.close(None);
                assert_fails(
                    side.worker.send(side.peer, "late", Value::Dead),
                    Code::FailedPrecondition,
                );
                side.barrier("closing");
                wanted.wait().unwrap();
                assert!(!unwanted.is_done());
                drop(side.worker.close(Some(Duration::ZERO)));
                assert_fails(block_on(closed), Code::DeadlineExceeded);
                assert_eq!(
                    assert_fails(unwanted.wait(), Code::Cancelled).fate(),
                    Some(Fate::NotDelivered)
                );
                assert_eq!(
                    assert_fails(arrived.wait(), Code::Cancelled).fate(),
                    Some(Fate::Unknown)
                );
                side.barrier("closed");
            },
        ),
        case(
            "an_abort_reaches_the_peers_operations_and_no_other_step",
            |side| {
                let step = side.worker.in_step(5);
                let receive = step.recv(side.peer, "k").start().unwrap();
                let fetch = step.fetch(side.peer, "k").start().unwrap();
                let sends =
                    [8, side.large()].map(|len| step.send(side.peer, "k", bytes(len, 1)).unwrap());
                let is_the_status = |result| {
                    assert!(assert_fails(result, Code::DataLoss).message().contains("bad shard"))
                };
                is_the_status(receive.wait().map(drop));
                is_the_status(fetch.wait().map(drop));
                sends.into_iter().for_each(|send| is_the_status(send.wait()));
                is_the_status(step.recv(side.peer, "later").wait().map(drop));
                is_the_status(step.send(side.peer, "later", Value::Dead).and_then(|it| it.wait()));
                assert_pattern(side.worker.in_step(6).recv(side.peer, "k").wait().unwrap(), 8, 6);
            },
            |side| {
                await_unclaimed(&side.worker, 2);
                side.worker.abort(5, Error::new(Code::DataLoss, "bad shard")).unwrap();
                side.worker.in_step(6).send(side.peer, "k", bytes(8, 6)).unwrap().wait().unwrap();
                assert!(side.worker.pending().is_empty());
            },
        ),
    ]
}
