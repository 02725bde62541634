//! Whose values an inbox offers once senders have stalled.

use super::star::{HUB, Star, name, outgoing};
use crate::{
    DType, Key, Tensor,
    protocol::{Offered, Outcome, Wanted},
};

/// Enough for a ping to be sent, and to be overdue.
const TICKS: u32 = 4;

/// Announces three values that are too large to travel unasked.
fn announce(star: &mut Star, from: usize) {
    let (hub, key) = (star.id(from, HUB), Key::new(name(from), name(HUB), "k"));
    for _ in 0..3 {
        let value = outgoing(Tensor::zeros(DType::U8, &[1 << 20]).unwrap());
        let sent = star.with(from, |machine| {
            machine.mark_unflushed(hub);
            machine.send(hub, (0, &key), value, |_| {})
        });
        sent.unwrap();
    }
}

/// The answer to the last wait on the inbox, and its sender.
fn take_offer(star: &mut Star) -> Option<(usize, Box<Offered>)> {
    let (_, Ok(Outcome::Offered(offer))) = star.ended.pop()? else { panic!("it is no offer") };
    Some(((1..).find(|at| name(*at) == offer.key.src().worker)?, offer))
}

fn next_offer(star: &mut Star) -> Option<(usize, Box<Offered>)> {
    star.receive(HUB, HUB, 0, Wanted::Inbox);
    take_offer(star)
}

/// No task runs here, so the accept goes on waiting.
fn accept(star: &mut Star, (from, offer): (usize, Box<Offered>)) {
    star.receive(HUB, from, 0, Wanted::Offer(Box::new(offer.id)));
}

/// Takes offers until a wait goes unanswered.
fn senders_on_offer(star: &mut Star) -> Vec<usize> {
    std::iter::from_fn(|| Some(next_offer(star)?.0)).collect()
}

#[test]
fn a_sender_is_passed_over_whenever_it_stalls_and_whenever_the_others_come() {
    for stalls_at in ["the start", "the offer", "the accept"] {
        for others_come_at in ["the start", "the offer", "the accept", "the end"] {
            let mut star = Star::new(2);
            let reach = |star: &mut Star, moment| {
                star.links[1].1 &= moment != stalls_at;
                if moment == others_come_at {
                    announce(star, 2);
                }
            };
            announce(&mut star, 1);
            reach(&mut star, "the start");
            let offer = next_offer(&mut star).unwrap();
            reach(&mut star, "the offer");
            accept(&mut star, offer);
            star.pass(2);
            reach(&mut star, "the accept");
            star.pass(TICKS);
            reach(&mut star, "the end");
            let case = format!("it stalls at {stalls_at}, and others come at {others_come_at}");
            assert_eq!(senders_on_offer(&mut star), [2; 3], "{case}");
        }
    }
}

#[test]
fn one_accept_finds_every_sender_that_has_stalled() {
    let mut star = Star::new(4);
    (1..=4).for_each(|sender| announce(&mut star, sender));
    (1..=3).for_each(|sender| star.links[sender].1 = false);
    let offer = next_offer(&mut star).unwrap();
    accept(&mut star, offer);
    star.pass(TICKS);
    assert_eq!(senders_on_offer(&mut star), [4; 3]);
}

#[test]
fn a_sender_keeps_its_turn_through_a_long_accept_and_has_it_back_after_a_stall() {
    for has_stalled in [false, true] {
        let mut star = Star::new(2);
        (1..=2).for_each(|sender| announce(&mut star, sender));
        let offer = next_offer(&mut star).unwrap();
        accept(&mut star, offer);
        star.links[1].1 = !has_stalled;
        star.pass(5 * TICKS);
        star.links[1].1 = true;
        star.settle();
        assert_eq!(senders_on_offer(&mut star), [2, 1, 2, 1, 2]);
    }
}

#[test]
fn a_wait_outlasts_a_stall_and_then_has_that_senders_value() {
    let mut star = Star::new(1);
    announce(&mut star, 1);
    star.links[1].1 = false;
    let offer = next_offer(&mut star).unwrap();
    accept(&mut star, offer);
    star.pass(TICKS);
    assert!(next_offer(&mut star).is_none());
    star.pass(5 * TICKS);
    assert!(take_offer(&mut star).is_none());
    star.links[1].1 = true;
    star.settle();
    star.pass(1);
    assert!(take_offer(&mut star).is_some());
}
