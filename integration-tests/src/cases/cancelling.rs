//! Promises 2 and 3: no late access, and a cancelled receive consumes nothing.

use std::time::Duration;

use tensorlane::{Code, DeviceId, Error, Fate, Handle, Tensor, Value, block_on};

use super::{Case, case, within};
use crate::{
    data::{assert_pattern, await_unclaimed, blank, bytes, eventually, has_landed},
    side::Side,
};

/// Far below the silence limit, so that waiting for a stopped peer would show.
pub(super) const PROMPTLY: Duration = Duration::from_secs(2);
/// How often to try to catch a transfer in the middle.
const ATTEMPTS: u64 = 20;
pub(super) const POISON: u8 = 0xee;

pub(super) fn cases() -> Vec<Case> {
    vec![
        case(
            "a_cancel_in_mid_transfer_ends_all_writes_and_consumes_nothing",
            |side| {
                interrupt_in_the_middle(side, |_, receive, _| {
                    receive.cancel();
                    receive
                        .wait()
                        .map_err(|error| assert_eq!(error.code(), Code::Cancelled))
                        .is_err()
                });
            },
            send_on_request,
        ),
        case(
            "dropping_a_receive_in_mid_transfer_ends_all_writes_and_consumes_nothing",
            |side| {
                interrupt_in_the_middle(side, |_, receive, _| {
                    drop(receive);
                    true
                });
            },
            send_on_request,
        ),
        case(
            "a_deadline_does_not_wait_for_a_stopped_sender",
            |side| {
                interrupt_in_the_middle(side, |side, receive, out| {
                    side.stop();
                    let result =
                        within(PROMPTLY, || receive.timeout(Duration::from_millis(300)).wait());
                    let failed = result
                        .map_err(|error| assert_eq!(error.code(), Code::DeadlineExceeded))
                        .is_err();
                    if failed {
                        out.write::<u8>().unwrap().fill(POISON);
                    }
                    side.resume();
                    assert!(!failed || is_poisoned(out));
                    failed
                });
            },
            send_on_request,
        ),
        case(
            "an_abort_in_mid_transfer_ends_all_writes",
            |side| {
                let (step, out) = (side.worker.in_step(1), blank(side.long()));
                await_unclaimed(&side.worker, 1);
                side.stop();
                let receive = step.recv(side.peer, "k").out(&out).start().unwrap();
                side.resume();
                eventually(|| has_landed(&out, 0));
                side.worker.abort(1, Error::new(Code::Aborted, "stop")).unwrap();
                let outcome = receive.wait().map(|value| assert_pattern(value, side.long(), 1));
                out.write::<u8>().unwrap().fill(POISON);
                assert_eq!(
                    side.recv_line(),
                    format!("{:?}", outcome.map_err(|error| error.code()))
                );
                assert_pattern(
                    side.worker.recv(side.peer, "next").wait().unwrap(),
                    side.large(),
                    2,
                );
                assert!(is_poisoned(&out));
            },
            |side| {
                let outcome = side
                    .worker
                    .in_step(1)
                    .send(side.peer, "k", bytes(side.long(), 1))
                    .unwrap()
                    .wait();
                side.send_line(&format!("{:?}", outcome.map_err(|error| error.code())));
                side.worker
                    .send(side.peer, "next", bytes(side.large(), 2))
                    .unwrap()
                    .wait()
                    .unwrap();
            },
        ),
        case(
            "a_source_overwritten_after_a_cancel_never_reaches_a_stopped_receiver",
            overwrite_source,
            |side| {
                while side.recv_line() == "again" {
                    let out = blank(side.large());
                    let receive = side.worker.recv(side.peer, "k").out(&out).start().unwrap();
                    side.send_line("posted");
                    match receive.wait() {
                        Ok(value) => assert_pattern(value, side.large(), 1),
                        Err(error) => assert!(was_taken_back(&error), "{error}"),
                    }
                    let received =
                        side.worker.stats().iter().map(|row| row.counters.received).sum::<u64>();
                    side.send_line(&received.to_string());
                }
            },
        ),
        case(
            "what_a_cancelled_source_is_next_used_for_stays_out_of_the_receivers_out",
            reuse_source,
            |side| {
                while side.recv_line() == "again" {
                    let out = blank(side.long());
                    let receive = side.worker.recv(side.peer, "k").out(&out).start().unwrap();
                    eventually(|| has_landed(&out, 0));
                    side.send_line("landing");
                    let failed = receive.wait().is_err();
                    let is_foreign = |words: &[u8]| *words == [POISON; 16];
                    assert!(!out.read::<u8>().unwrap().chunks(16).any(is_foreign), "it has leaked");
                    side.send_line(&failed.to_string());
                }
            },
        ),
        case("cancels_that_race_with_arrival_lose_and_repeat_nothing", race_cancels, |side| {
            for number in 0..side.scaled(10_000, 100) as u64 {
                side.worker
                    .send(side.peer, "k", bytes(racing_len(number), number))
                    .unwrap()
                    .wait()
                    .unwrap();
            }
        }),
        case(
            "a_cancelled_send_says_truly_whether_it_was_delivered",
            |side| {
                let mut delivered = Vec::new();
                for number in 0..side.scaled(600, 60) as u64 {
                    let mut delivery = side
                        .worker
                        .send(side.peer, "k", bytes(racing_len(number) + 8, number))
                        .unwrap();
                    let result = delivery
                        .wait_for(Duration::from_micros(number % 50 * 20))
                        .unwrap_or_else(|| {
                            delivery.cancel();
                            delivery.wait()
                        });
                    delivered.push(result.map_err(|error| error.fate()));
                }
                side.worker.send(side.peer, "k", Value::Dead).unwrap().wait().unwrap();
                let heard = side.recv_line();
                let taken: Vec<_> = heard.split_whitespace().collect();
                for (number, outcome) in delivered.into_iter().enumerate() {
                    let times = taken
                        .iter()
                        .filter(|tag| **tag == tag_of(&bytes(8, number as u64)))
                        .count();
                    let truthful = match outcome {
                        Ok(()) => times == 1,
                        Err(fate) => {
                            times == 0 && fate.is_some()
                                || times == 1 && fate == Some(Fate::Unknown)
                        }
                    };
                    assert!(
                        truthful,
                        "value {number} was taken {times} times, but its delivery says {outcome:?}"
                    );
                }
            },
            |side| {
                let mut taken = Vec::new();
                loop {
                    match side.worker.recv(side.peer, "k").wait() {
                        Ok(Value::Tensor(tensor)) => taken.push(tag_of(&tensor)),
                        Ok(_) => break side.send_line(&taken.join(" ")),
                        Err(error) => assert_eq!(error.code(), Code::Cancelled, "{error}"),
                    }
                }
            },
        ),
    ]
}

fn was_taken_back(error: &Error) -> bool {
    matches!(error.code(), Code::Cancelled | Code::DeadlineExceeded)
}

fn tag_of(tensor: &Tensor) -> String {
    tensor.read::<u8>().unwrap()[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(super) fn is_poisoned(out: &Tensor) -> bool {
    out.read::<u8>().unwrap().chunks(4096).all(|page| *page == [POISON; 4096][..page.len()])
}

fn send_on_request(side: &mut Side) {
    let source = bytes(side.long(), 1);
    while side.recv_line() == "again" {
        side.worker.send(side.peer, "k", &source).unwrap().wait().unwrap();
    }
}

/// Calls `interrupt` once bytes are landing, until it says that it came in time.
fn interrupt_in_the_middle(
    side: &mut Side,
    interrupt: fn(&mut Side, Handle<Value>, &Tensor) -> bool,
) {
    let caught = (0..ATTEMPTS).any(|_| {
        let out = blank(side.long());
        let receive = side.worker.recv(side.peer, "k").out(&out).start().unwrap();
        side.send_line("again");
        eventually(|| has_landed(&out, 0));
        let early = !has_landed(&out, -1);
        if !interrupt(side, receive, &out) {
            assert_pattern(&out, side.long(), 1);
            return false;
        }
        out.write::<u8>().unwrap().fill(POISON);
        // The value is still there, and by the time it has moved again, any stray byte has too.
        assert_pattern(side.worker.recv(side.peer, "k").wait().unwrap(), side.long(), 1);
        assert!(is_poisoned(&out), "the destination was written after its receive had ended");
        early
    });
    assert!(caught, "no transfer was caught in the middle");
    side.send_line("enough");
}

/// Stops the receiver at various points of a transfer, from before it starts to after it ends. Then
/// the send is cancelled, or expires.
fn overwrite_source(side: &mut Side) {
    let (mut received, mut cancelled) = (0, 0);
    for attempt in 0..ATTEMPTS {
        let source = bytes(side.large(), 1);
        side.send_line("again");
        side.recv_line();
        // The last cancel may have cost the link, and a send that is never announced ends no receive.
        block_on(side.worker.route(side.peer, &DeviceId::CPU, &DeviceId::CPU)).unwrap();
        if attempt == 0 {
            side.stop();
        }
        let mut delivery = side.worker.send(side.peer, "k", &source).unwrap();
        let finished = delivery.wait_for(Duration::from_micros(attempt * attempt * 20));
        if attempt > 0 {
            side.stop();
        }
        // Time for this side to hand over all that it can.
        let outcome = finished
            .or_else(|| delivery.wait_for(Duration::from_millis(20)))
            .unwrap_or_else(|| {
                if attempt % 2 == 1 {
                    return within(PROMPTLY, || delivery.timeout(Duration::ZERO).wait());
                }
                delivery.cancel();
                within(PROMPTLY, || delivery.wait())
            });
        source.copy_from(&vec![POISON; side.large()]).unwrap();
        side.resume();
        let before = std::mem::replace(&mut received, side.recv_line().parse::<u64>().unwrap());
        assert!(outcome.as_ref().err().is_none_or(was_taken_back), "{outcome:?}");
        match outcome.map_err(|error| error.fate()) {
            Ok(()) => assert_eq!(received, before + 1),
            Err(Some(Fate::NotDelivered)) => {
                assert_eq!(received, before, "a value that was not delivered was received");
                cancelled += 1;
            }
            Err(fate) => assert_eq!(fate, Some(Fate::Unknown)),
        }
    }
    assert!(cancelled > 0, "no transfer was cancelled in time");
    side.send_line("enough");
}

/// Cancels a send whose receiver has been stopped in mid-transfer, and overwrites the source.
fn reuse_source(side: &mut Side) {
    let caught = (0..ATTEMPTS).any(|_| {
        let source = bytes(side.long(), 1);
        let poison = vec![POISON; side.long()];
        let mut delivery = side.worker.send(side.peer, "k", &source).unwrap();
        side.send_line("again");
        side.recv_line();
        side.stop();
        // Time for this side to hand over all that it can.
        if delivery.wait_for(Duration::from_millis(20)).is_none() {
            delivery.cancel();
            let _ = within(PROMPTLY, || delivery.wait());
        }
        source.copy_from(&poison).unwrap();
        side.resume();
        side.recv_line() == "true"
    });
    assert!(caught, "no transfer was caught in the middle");
    side.send_line("enough");
}

fn racing_len(number: u64) -> usize {
    if number.is_multiple_of(5) { 200_000 } else { 64 }
}

fn race_cancels(side: &mut Side) {
    for number in 0..side.scaled(10_000, 100) as u64 {
        let out = blank(racing_len(number));
        let mut attempts = (0..).map(|attempt: u64| {
            let receive = side.worker.recv(side.peer, "k");
            let receive =
                if number % 2 == 0 { receive.out(&out) } else { receive }.start().unwrap();
            // Patience grows, so that every value gets through in the end.
            (0..(number % 7 + 1) << attempt.min(16)).for_each(|_| std::thread::yield_now());
            if (number + attempt).is_multiple_of(3) {
                return None;
            }
            receive.cancel();
            receive
                .wait()
                .map_err(|error| assert_eq!(error.code(), Code::Cancelled, "{error}"))
                .ok()
        });
        assert_pattern(attempts.find_map(|value| value).unwrap(), racing_len(number), number);
    }
}
