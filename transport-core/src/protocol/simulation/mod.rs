//! Seeded histories of three workers, with delays, broken and replayed links, flipped bits, restarts,
//! cancels, deadlines and aborts. The machines are the real ones, bulk exchange included. Only the
//! driver is replaced.
//!
//! `SEED=n cargo test -p transport-core simulation` replays one history, and `SEEDS=n` plays that many.

mod fabric;
mod history;
mod random;
mod scale;
mod stalls;
mod star;
mod stream;
mod task;
mod verdicts;
mod world;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use self::{
    history::{History, Mix, Summary},
    world::{World, name},
};
use super::{Greeting, SessionId, ids::Id};

const SEEDS: u64 = 15_000;

#[test]
fn a_replaced_worker_cannot_dial_back_in_during_its_successors_handshake() {
    let mut world = World::new(0);
    world.handshake(0, 1);
    let old = Greeting { we_dialled: false, ..world.greeting(1) };
    world.restart(1);
    let new = world.greeting(1);
    world.with(0, |machine| machine.prepare(&new, SessionId::new(7)));
    assert!(world.machines[0].standing(&old).is_err());
    // That handshake never ends.
    world.pass_time(Duration::from_secs(10));
    assert!(world.machines[0].standing(&old).is_ok());
}

#[test]
fn a_worker_that_waits_a_day_for_its_peer_gives_up_a_silent_link_in_half_a_minute() {
    let mut world = World::new(0);
    world.machines[0] =
        world.new_machine(0, |it| it.silence_limit = Duration::from_secs(24 * 3600));
    world.handshake(0, 1);
    let id = world.machines[0].peer_id(&name(1));
    for (seconds, is_linked) in [(29, true), (2, false)] {
        (0..seconds).for_each(|_| world.pass_time(Duration::from_secs(1)));
        let peer = world.machines[0].view().owners().0.peers.get(id).unwrap();
        assert_eq!((peer.is_linked(), peer.has_session()), (is_linked, true));
    }
}

type Count = fn(&Summary) -> usize;

/// Plays `share` of the histories. Those that reach nothing prove nothing, so `least` says what a
/// hundred of them must reach.
fn play(mix: Mix, share: f64, least: &[(&str, Count, usize)]) {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let count = (number("SEEDS").unwrap_or(SEEDS) as f64 * share) as u64;
    let seeds = number("SEED").map_or(0..count, |seed| seed..seed + 1);
    let replayable = |seed| {
        catch_unwind(AssertUnwindSafe(|| History::run(seed, mix)))
            .unwrap_or_else(|_| panic!("SEED={seed}"))
    };
    let all = Vec::from_iter(seeds.map(replayable));
    for (what, count, least) in least {
        let reached = all.iter().map(count).sum::<usize>();
        println!("{reached} {what}");
        assert!(reached >= all.len() / 100 * least, "only {reached} {what}, which proves little");
    }
}

#[test]
fn no_history_loses_repeats_or_reorders_a_value_or_leaves_anything_behind() {
    let least: [(_, Count, _); _] = [
        ("values received", |it| it.received, 300),
        ("values on warm edges", |it| it.warm, 25),
        ("gaps", |it| it.gaps, 1),
        ("parts pulled", |it| it.exchange.pulled, 25),
        ("parts pushed", |it| it.exchange.pushed, 25),
        ("parts lent", |it| it.exchange.lent, 25),
        ("parts refused", |it| it.exchange.refused, 10),
        ("parts damaged", |it| it.exchange.damaged, 1),
        ("values in messages", |it| it.exchange.in_band, 10),
        ("values mapped", |it| it.exchange.mapped, 1),
        ("halves on a second path", |it| it.exchange.on_second_path, 5),
    ];
    play(Mix::Bulk, 1.0, &least);
}

#[test]
fn nor_does_a_history_in_which_values_are_streamed() {
    let least: [(_, Count, _); _] = [
        ("values received", |it| it.received, 300),
        ("gaps", |it| it.gaps, 1),
        ("values streamed", |it| it.exchange.streamed, 200),
        ("streams lent", |it| it.exchange.streams_lent, 100),
        ("streams skipped", |it| it.exchange.skipped, 2),
        ("parts moved in place of a stream", |it| it.exchange.pulled + it.exchange.pushed, 50),
    ];
    play(Mix::Streams, 0.6, &least);
}

#[test]
fn nor_does_one_with_inboxes_and_publications_that_end_by_themselves() {
    let least: [(_, Count, _); _] = [
        ("values received", |it| it.received, 300),
        ("offers answered", |it| it.answers, 100),
        ("values streamed", |it| it.exchange.streamed, 50),
    ];
    play(Mix::Servers, 0.4, &least);
}
