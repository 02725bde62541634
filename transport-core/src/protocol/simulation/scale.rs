//! One worker with many peers: what it does for one of them must not grow with the others.

use super::star::{HUB, Star, TICK, name, outgoing};
use crate::{
    Bundle, Code, Error, Index, Select, Tensor, Value,
    protocol::{
        Action, Outcome, Wanted,
        session::{MANY_SESSIONS, MAX_WATCHED},
    },
};

const CROWD: usize = MANY_SESSIONS + 8;

#[test]
fn only_the_peers_that_take_part_in_a_step_hear_of_its_end() {
    let mut star = Star::new(8);
    let receive = star.receive(3, HUB, 7, Wanted::Key);
    star.take_receivers();
    star.with(HUB, |it| it.abort(9, None)).unwrap();
    star.abort(8);
    assert_eq!((star.take_receivers(), star.result(&receive)), (vec![], None));
    star.abort(7);
    assert_eq!(
        (star.take_receivers(), star.result(&receive)),
        (vec![3], Some(Err(Code::Internal)))
    );
}

#[test]
fn a_new_session_is_told_of_no_dead_step_until_it_waits_in_one() {
    let mut star = Star::new(1);
    (1..5000).for_each(|number| star.with(HUB, |it| it.abort(2 * number, None)).unwrap());
    star.abort(7);
    for (step, code) in [(7, Code::Internal), (20, Code::Aborted)] {
        star.writes.clear();
        star.link(1, false);
        assert!(star.writes.iter().map(|(_, len)| len).sum::<usize>() < 64);
        // Each in a session of its own, which has heard nothing yet.
        let receive = star.receive(1, HUB, step, Wanted::Key);
        star.link(1, false);
        let (send, fetch) = (star.send(1, HUB, step), star.fetch(step, &Select::All));
        assert_eq!([receive, send, fetch].map(|it| star.result(&it)), [Some(Err(code)); 3]);
    }
}

#[test]
fn an_abort_reaches_a_waiting_peer_over_the_next_link() {
    let mut star = Star::new(1);
    let told = star.receive(1, HUB, 7, Wanted::Key);
    star.links[1].1 = false;
    let untold = star.receive(1, HUB, 8, Wanted::Key);
    [7, 8].into_iter().for_each(|step| star.abort(step));
    star.link(1, true);
    assert_eq!([told, untold].map(|it| star.result(&it)), [Some(Err(Code::Internal)); 2]);
}

#[test]
fn a_worker_that_aborts_and_closes_gives_its_status_to_a_receive_that_it_has_not_heard_of() {
    let mut star = Star::new(1);
    star.links[1].1 = false;
    let receive = star.receive(1, HUB, 7, Wanted::Key);
    star.abort(7);
    star.machines[HUB].say_goodbye();
    for action in star.machines[HUB].take_actions() {
        if let Action::CloseLink(_, last_bytes) = action {
            star.in_flight = vec![(HUB, 1, last_bytes)];
        }
    }
    star.links[1].1 = true;
    star.settle();
    assert_eq!(star.result(&receive), Some(Err(Code::Internal)));
}

#[test]
fn an_abort_leaves_no_gap_whatever_its_status() {
    let mut star = Star::new(1);
    star.send(HUB, 1, 7);
    star.with(HUB, |it| it.abort(7, Some(Error::unavailable("no")))).unwrap();
    assert!(star.machines[1].view().owners().2.is_empty());
}

#[test]
fn a_peer_that_waits_in_more_steps_than_are_remembered_hears_of_each() {
    let (mut star, steps) = (Star::new(1), 1..=MAX_WATCHED as u64 + 10);
    steps.clone().for_each(|step| _ = star.receive(1, HUB, step, Wanted::Key));
    steps.clone().for_each(|step| star.abort(step));
    assert_eq!(star.ended.len(), steps.count());
}

#[test]
fn an_abort_writes_once_to_each_peer_however_its_sends_go_round() {
    let mut star = Star::new(8);
    (0..900).for_each(|number| _ = star.send(HUB, number % 9, 1));
    star.take_receivers();
    star.input(HUB, |it| it.abort(1, None)).unwrap();
    let mut receivers = star.take_receivers();
    receivers.sort_unstable();
    assert_eq!(receivers, Vec::from_iter(1..=8));
    star.settle();
    assert_eq!(star.ended.len(), 900);
}

#[test]
fn heartbeats_are_few_only_among_many_sessions_and_only_to_a_side_without_work() {
    let beats = |peers, work: fn(&mut Star)| {
        let mut star = Star::new(peers);
        star.pass(20);
        work(&mut star);
        star.pass(20);
        star.take_receivers();
        star.pass(400);
        assert_eq!(star.machines[HUB].view().peer_names().len(), peers);
        let receivers = star.take_receivers();
        [1, 2, HUB].map(|to| receivers.iter().filter(|it| **it == to).count())
    };
    assert_eq!(beats(2, |_| {}), [80, 80, 160]);
    assert_eq!(beats(CROWD, |_| {}), [10, 10, 10 * CROWD]);
    let hub_is_busy = [10, 10, 70 + 10 * CROWD];
    assert_eq!(beats(CROWD, |star| _ = star.receive(HUB, 1, 0, Wanted::Key)), hub_is_busy);
    assert_eq!(beats(CROWD, |star| _ = star.send(HUB, 1, 0)), hub_is_busy);
    assert_eq!(beats(CROWD, |star| _ = star.receive(1, HUB, 0, Wanted::Key)), [80, 10, 10 * CROWD]);
}

#[test]
fn work_on_an_idle_session_survives_an_outage_and_fails_within_the_silence_limit() {
    for (idled, cut_after) in (0..45).step_by(4).flat_map(|it| [(it, 0), (it, 3), (it, 9)]) {
        for (at, from) in [(HUB, 1), (1, HUB)] {
            let mut star = Star::new(CROWD);
            star.pass(20 + idled);
            let receive = star.receive(at, from, 0, Wanted::Key);
            star.pass(cut_after);
            star.links[1].1 = false;
            star.pass(90);
            let sessions = [HUB, 1].map(|it| star.machines[it].view().peer_names().len());
            assert_eq!((sessions, star.result(&receive)), ([CROWD, 1], None));
            star.pass(10);
            assert_eq!(star.result(&receive), Some(Err(Code::Unavailable)));
        }
    }
}

#[test]
fn a_silent_peer_is_lost_even_if_no_work_waits_for_it() {
    let mut star = Star::new(CROWD);
    star.pass(20);
    star.links[1].1 = false;
    star.pass(140);
    assert_eq!(star.machines[HUB].view().peer_names().len(), CROWD - 1);
}

#[test]
fn many_senders_take_turns_in_the_order_in_which_their_values_came() {
    let mut star = Star::new(CROWD);
    let order = Vec::from_iter((0..3 * CROWD).map(|number| 1 + number * 7 % CROWD));
    order.iter().for_each(|&sender| _ = star.send(sender, HUB, 0));
    order.iter().for_each(|_| _ = star.receive(HUB, HUB, 0, Wanted::Any));
    let senders = star.ended.iter().filter_map(|(_, result)| match result {
        Ok(Outcome::Received(received)) => received.sender.clone(),
        _ => None,
    });
    assert!(senders.eq(order.into_iter().map(name)));
}

#[test]
fn a_selection_goes_to_another_thread_by_the_size_of_its_part_and_not_of_the_publication() {
    let strings = Tensor::from_strings(&[5000], &["abc"; 5000]).unwrap();
    let members = (0..5000).map(|_| Value::Dead).chain([strings.into()]);
    let mut star = Star::new(1);
    star.with(HUB, |it| it.publish(1, "k", outgoing(Bundle::list(members)), Default::default()))
        .unwrap();
    let strings = |index: Index| Select::members([("5000", Select::index([index]))]);
    for (select, is_long) in [
        (Select::members([("7", Select::All)]), false),
        (strings((7..8).into()), false),
        (strings((..).into()), true),
        (strings(vec![0; 2000].into()), true),
        (Select::All, true),
    ] {
        star.fetch(1, &select);
        assert_eq!(star.selections.pop().unwrap().is_for_another_thread(), is_long, "{select:?}");
    }
}

#[test]
fn a_withdrawal_waits_for_a_selection_whose_fetch_fails_only_if_it_was_fenced() {
    for is_fenced in [false, true] {
        let mut star = Star::new(1);
        let crate::protocol::Published { id, slot: withdrawal, .. } = star
            .with(HUB, |it| it.publish(1, "k", outgoing(Value::Dead), Default::default()))
            .unwrap();
        let fetch = star.fetch(1, &Select::All);
        star.with(HUB, |it| it.withdraw(id, is_fenced.then_some(TICK)));
        star.pass(2);
        assert!(star.ended.is_empty());
        let selected = star.selections.pop().unwrap().run();
        star.with(HUB, |it| it.selected(selected));
        let fetched = if is_fenced { Err(Code::NotFound) } else { Ok(()) };
        assert_eq!([withdrawal, fetch].map(|it| star.result(&it)), [Some(Ok(())), Some(fetched)]);
    }
}

#[test]
fn a_selection_does_not_answer_in_a_later_session() {
    let mut star = Star::new(1);
    star.with(HUB, |it| it.publish(1, "k", outgoing(Value::Dead), Default::default())).unwrap();
    star.fetch(1, &Select::All);
    star.link(1, false);
    star.take_receivers();
    let selected = star.selections.pop().unwrap().run();
    star.with(HUB, |it| it.selected(selected));
    assert_eq!(star.take_receivers(), [0; 0]);
}
