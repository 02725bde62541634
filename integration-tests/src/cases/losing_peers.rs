//! Promises 4 and 5: no hang, and a restart heals.

use std::time::Duration;

use tensorlane::{Code, Error, Fate, Key, Result, Value};

use super::{Case, assert_fails, case, within};
use crate::{
    data::{assert_pattern, await_unclaimed, blank, bytes, eventually, has_landed},
    side::Side,
};

const AFTER_DEATH: Duration = Duration::from_secs(1);
pub(super) const SILENCE: Duration = Duration::from_secs(2);
/// For waking this test's thread on a busy machine, once the worker has given up in time.
pub(super) const SLACK: Duration = Duration::from_millis(300);

#[track_caller]
pub(super) fn assert_lost<T: std::fmt::Debug>(result: Result<T>) -> Error {
    let error = assert_fails(result, Code::Unavailable);
    assert_eq!(error.peer().map(|peer| peer.job()), Some("second"), "{error}");
    error
}

pub(super) fn cases() -> Vec<Case> {
    vec![
        case("a_sender_killed_in_mid_transfer_delivers_nothing_partial", kill_sender, |side| {
            side.worker.send(side.peer, "k", bytes(side.long(), 1)).unwrap();
            side.await_death();
        }),
        case("a_key_skips_no_value_that_died_with_its_sender", lose_values, |side| {
            for name in ["posted", "later"].into_iter().filter(|_| side.life == 0) {
                for (seed, len) in (0..).zip([side.large(), side.large(), 8, side.large()]) {
                    side.worker.send(side.peer, name, bytes(len, seed)).unwrap();
                }
            }
            if side.life > 0 {
                side.worker.send(side.peer, "posted", bytes(8, 9)).unwrap().wait().unwrap();
            }
            side.await_death();
        }),
        case("a_stopped_sender_holds_up_no_receive_from_any_peer", pass_over, |side| {
            side.worker.send(side.peer, "k", bytes(side.large(), 1)).unwrap().wait().unwrap();
        }),
        case(
            "a_receiver_killed_in_mid_transfer_fails_the_delivery",
            |side| {
                let source = bytes(side.long(), 1);
                let deliveries =
                    [(); 8].map(|()| side.worker.send(side.peer, "k", &source).unwrap());
                side.recv_line();
                side.kill();
                let [.., last] = deliveries;
                let error = assert_lost(within(AFTER_DEATH, || last.wait()));
                assert_eq!(error.fate(), Some(Fate::NotDelivered));
                eventually(|| source.write::<u8>().is_ok());
            },
            |side| {
                let out = blank(side.long());
                let _receive = side.worker.recv(side.peer, "k").out(&out).start().unwrap();
                eventually(|| has_landed(&out, 0));
                side.send_line("landing");
                side.await_death();
            },
        ),
        case(
            "every_call_that_needs_a_dead_peer_fails_and_other_peers_carry_on",
            |side| {
                let third = side.extra_worker("third");
                let from_third = side.worker.recv("third", "k").start().unwrap();
                let receive = side.worker.recv(side.peer, "k").start().unwrap();
                let fetch = side.worker.fetch(side.peer, "k").start().unwrap();
                let eager = side.worker.send(side.peer, "k", bytes(8, 1)).unwrap();
                side.kill();
                within(AFTER_DEATH, || {
                    assert_lost(receive.wait());
                    assert_lost(fetch.wait());
                    assert_eq!(assert_lost(eager.wait()).fate(), Some(Fate::Unknown));
                });
                let later = within(AFTER_DEATH, || {
                    side.worker.send(side.peer, "k", Value::Dead).unwrap().wait()
                });
                assert_eq!(assert_lost(later).fate(), Some(Fate::NotDelivered));
                third.send("first", "k", bytes(side.large(), 3)).unwrap();
                assert_pattern(from_third.wait().unwrap(), side.large(), 3);
            },
            Side::await_death,
        ),
        Case {
            settings: |settings| settings.silence_limit = SILENCE,
            relinks: true,
            ..case(
                "a_stopped_peer_is_lost_within_the_silence_limit_and_can_come_back",
                |side| {
                    let receive = side.worker.recv(side.peer, "k").start().unwrap();
                    side.stop();
                    let delivery =
                        side.worker.send(side.peer, "lost", bytes(side.large(), 1)).unwrap();
                    within(side.silence_limit() + SLACK, || {
                        [assert_lost(receive.wait()), assert_lost(delivery.wait())]
                    });
                    side.resume();
                    side.worker
                        .send(side.peer, "anew", bytes(side.large(), 2))
                        .unwrap()
                        .wait()
                        .unwrap();
                },
                |side| {
                    // A receive from any peer is bound to no session, so it outlasts the old one.
                    assert_pattern(side.worker.recv_any("anew").wait().unwrap().1, side.large(), 2);
                    assert!(side.worker.pending().is_empty());
                },
            )
        },
        Case {
            settings: |settings| settings.silence_limit = SILENCE,
            ..case(
                "a_peer_that_is_only_slow_is_not_lost",
                |side| {
                    let mut receive = side.worker.recv(side.peer, "k").start().unwrap();
                    assert!(receive.wait_for(SILENCE + SLACK).is_none());
                    side.barrier("send");
                    assert_pattern(receive.wait().unwrap(), 8, 1);
                },
                |side| {
                    side.barrier("send");
                    side.worker.send(side.peer, "k", bytes(8, 1)).unwrap().wait().unwrap();
                },
            )
        },
        Case {
            settings: |settings| settings.silence_limit = 2 * SILENCE,
            relinks: true,
            ..case(
                "a_transfer_survives_a_pause_that_costs_the_link",
                |side| {
                    await_unclaimed(&side.worker, 1);
                    side.stop();
                    let mut receive = side.worker.recv(side.peer, "k").start().unwrap();
                    let delivery = side.worker.send(side.peer, "k", bytes(8, 2)).unwrap();
                    // The link is given up half way to the silence limit.
                    assert!(receive.wait_for(side.silence_limit() / 2 + SLACK).is_none());
                    side.resume();
                    assert_pattern(receive.wait().unwrap(), side.large(), 1);
                    delivery.wait().unwrap();
                },
                |side| {
                    side.worker
                        .send(side.peer, "k", bytes(side.large(), 1))
                        .unwrap()
                        .wait()
                        .unwrap();
                    assert_pattern(side.worker.recv(side.peer, "k").wait().unwrap(), 8, 2);
                    assert!(side.worker.pending().is_empty());
                },
            )
        },
        case("a_restart_fails_old_work_and_lets_new_work_through", restarts, |side| {
            let (life, incarnation) = (side.life as u64, side.worker.incarnation());
            side.send_line(&incarnation.to_string());
            assert_pattern(side.worker.recv(side.peer, "ping").wait().unwrap(), side.large(), life);
            side.worker.in_step(1).send(side.peer, "pong", bytes(8, life)).unwrap().wait().unwrap();
            side.worker.abort(1, Error::new(Code::Aborted, "of an earlier life")).unwrap();
        }),
    ]
}

fn kill_sender(side: &mut Side) {
    let caught = (0..20).any(|attempt| {
        if attempt > 0 {
            side.restart();
        }
        let out = blank(side.long());
        await_unclaimed(&side.worker, 1);
        let receive = side.worker.recv(side.peer, "k").out(&out).start().unwrap();
        eventually(|| has_landed(&out, 0));
        side.kill();
        match within(AFTER_DEATH, || receive.wait()) {
            Ok(value) => assert_pattern(value, side.long(), 1),
            lost => return assert_lost(lost).key().is_some(),
        }
        false
    });
    assert!(caught, "no transfer was caught in the middle");
}

fn lose_values(side: &mut Side) {
    await_unclaimed(&side.worker, 8);
    side.stop();
    let post = |_| side.worker.recv(side.peer, "posted").out(blank(side.large())).start().unwrap();
    let [first, second] = [(); 2].map(post);
    let [third, fourth, fifth] =
        [(); 3].map(|()| side.worker.recv(side.peer, "posted").start().unwrap());
    side.kill();
    assert_pattern(third.wait().unwrap(), 8, 2);
    [first, second, fourth, fifth].into_iter().for_each(|receive| _ = assert_lost(receive.wait()));
    let next = |side: &Side, name| side.worker.recv(side.peer, name).timeout(Duration::ZERO).wait();
    for seed in 0..4 {
        match seed {
            2 => assert_pattern(next(side, "later").unwrap(), 8, 2),
            _ => _ = assert_lost(next(side, "later")),
        }
    }
    // Each loss has been reported once, so none stands before what the next incarnation sends.
    side.restart();
    await_unclaimed(&side.worker, 1);
    assert_pattern(next(side, "posted").unwrap(), 8, 9);
    side.kill();
}

fn pass_over(side: &mut Side) {
    let third = side.extra_worker("third");
    third.send("first", "hello", Value::Dead).unwrap();
    side.worker.recv("third", "hello").wait().unwrap();
    await_unclaimed(&side.worker, 1);
    side.stop();
    for seed in 2..4 {
        let receive = side.worker.recv_any("k").start().unwrap();
        third.send("first", "k", bytes(8, seed)).unwrap();
        assert_pattern(within(2 * AFTER_DEATH, || receive.wait()).unwrap().1, 8, seed);
    }
    let receive = side.worker.recv_any("k").start().unwrap();
    side.resume();
    assert_pattern(receive.wait().unwrap().1, side.large(), 1);
}

fn restarts(side: &mut Side) {
    let (pong, mut old_incarnation) = (Key::between(side.peer, "first", "pong").unwrap(), None);
    for life in 0..side.scaled(20, 2) as u64 {
        if life > 0 {
            let old_receive = side.worker.recv(side.peer, "ping").start().unwrap();
            let old_send = side.worker.send(side.peer, "ping", bytes(8, 99)).unwrap();
            side.restart();
            within(AFTER_DEATH, || [assert_lost(old_receive.wait()), assert_lost(old_send.wait())]);
        }
        let (incarnation, step) = (side.recv_line().parse().unwrap(), side.worker.in_step(1));
        if let Some(old) = old_incarnation.replace(incarnation) {
            let stale = step.recv_key(&pong.clone().with_incarnation(old)).wait();
            assert!(assert_fails(stale, Code::Aborted).message().contains("restarted"));
        }
        side.worker.send(side.peer, "ping", bytes(side.large(), life)).unwrap().wait().unwrap();
        assert_pattern(
            step.recv_key(&pong.clone().with_incarnation(incarnation)).wait().unwrap(),
            8,
            life,
        );
        assert_fails(step.recv_key(&pong).wait(), Code::Aborted);
    }
}
