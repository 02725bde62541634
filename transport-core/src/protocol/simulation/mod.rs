//! Seeded histories of three workers, with delays, broken and replayed links, flipped bits, restarts,
//! cancels, deadlines and aborts. `SEED=n cargo test -p transport-core simulation` replays one.

mod world;

use std::{
    collections::HashMap,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::Duration,
};

use self::world::{WORKERS, World, name};
use super::{ANY, Greeting, Id, Machine, Outcome, ReceiveRequest, Slot, Started, Wanted};
use crate::{
    Code, DType, Error, Fate, Key, PendingKind, Tensor, WorkerName,
    value::{Claimed, Out, Outgoing},
};

const SEEDS: u64 = 15_000;

struct Operation {
    worker: usize,
    incarnation: u64,
    id: Id,
    slot: Arc<Slot>,
    /// For a send, its number; every word of its value is that.
    tag: Option<u64>,
    out: Option<Tensor>,
    ended: bool,
}

struct History {
    world: World,
    /// Whether all values go from one worker to another, most of them alike, so that their edge
    /// gets warm.
    one_edge: bool,
    operations: Vec<Operation>,
    /// By tag: the key that it was sent on, unless it was published.
    values: Vec<Option<(u64, u64, Key)>>,
    delivered: HashMap<u64, Result<(), Option<Fate>>>,
    received: Vec<u64>,
    /// The tags of values that were on offer when their sender died, by the receiver's incarnation and
    /// their place there, until a receive has failed for them. And how many have.
    lost: HashMap<(u64, Id), u64>,
    gaps: usize,
}

fn outgoing(tensor: Tensor) -> Outgoing {
    Claimed::source(tensor.into()).and_then(Outgoing::new).unwrap()
}

impl History {
    fn start(&mut self) {
        let world = &mut self.world;
        let (mut worker, mut other) = (world.pick(WORKERS), world.pick(WORKERS));
        let kind = world.pick(10);
        let (mut step, mut words) = ([0, 0, 0, 1, 2][world.pick(5)], [1, 1, 8, 9][world.pick(4)]);
        if self.one_edge {
            (worker, other) = if kind <= 4 { (0, 1) } else { (1, 0) };
            (step, words) = if world.pick(5) > 0 { (0, 8) } else { (step, words) };
        }
        let (incarnation, tag) = (world.machines[worker].incarnation, self.values.len() as u64);
        let value = || outgoing(Tensor::from_vec(&[words], vec![tag; words]).unwrap());
        let out =
            (kind > 4 && world.pick(2) == 0).then(|| Tensor::zeros(DType::U64, &[words]).unwrap());
        let started = match kind {
            0..4 => {
                let key = Key::new(name(worker), name(other), "k");
                self.values.push(Some((incarnation, step, key.clone())));
                world.with(worker, |machine| {
                    let started = machine.send(step, &key, value(), |_, _| {})?;
                    machine.mark_unflushed(started.peer, true);
                    Ok(started)
                })
            }
            4 => {
                self.values.push(None);
                world.with(worker, |machine| machine.publish(step, "k", value()))
            }
            _ => {
                let (latest, key) =
                    (step == 0 && words == 1, Key::new(name(other), name(worker), "k"));
                let wanted = match kind {
                    5 => Wanted::Fetch { selection: vec![0], latest, describe: false },
                    6 => Wanted::Any,
                    _ => Wanted::Key,
                };
                let out = out
                    .as_ref()
                    .map(|out| Claimed::destination(out.into()).and_then(Out::new).unwrap());
                let request =
                    ReceiveRequest { step, key, wanted, out, placement: Default::default() };
                world.with(worker, |machine| machine.receive(request))
            }
        };
        if let Ok(Started { id, slot, .. }) = started {
            let tag = (kind < 4).then_some(tag);
            self.operations.push(Operation {
                worker,
                incarnation,
                id,
                slot,
                tag,
                out,
                ended: false,
            });
        }
    }

    fn disturb(&mut self) {
        let world = &mut self.world;
        let (worker, hops) = (world.pick(WORKERS), 1 + world.pick(WORKERS - 1));
        let (other, chosen) = ((worker + hops) % WORKERS, world.pick(self.operations.len().max(1)));
        let alive = |it: &&Operation| world.machines[it.worker].incarnation == it.incarnation;
        let (owner, id) =
            self.operations.get(chosen).filter(alive).map_or((0, 0), |it| (it.worker, it.id));
        match world.pick(64) {
            0..20 => world.shake_hands(worker, other),
            20..32 => {
                _ = world.with(owner, |machine| machine.fail(id, Error::new(Code::Cancelled, "")))
            }
            32..36 => {
                world.with(owner, |machine| machine.set_timeout(id, Duration::from_millis(300)))
            }
            36..40 => world.with(owner, |machine| machine.withdraw(id, None)),
            40..48 => world.pass_time(Duration::from_millis([50, 250, 1000][hops])),
            48..55 => world.break_a_link(),
            55 => self.kill(worker),
            56 => world.refuse_dial(worker, other),
            57 => {
                let _ = world.with(worker, |machine| machine.remove_peer(&name(other)));
                let (incarnation, values) = (world.machines[worker].incarnation, &self.values);
                let sender = |tag: u64| values[tag as usize].as_ref().map(|it| &it.2.src().worker);
                self.lost
                    .retain(|at, tag| at.0 != incarnation || sender(*tag) != Some(&name(other)));
            }
            58 => world.with(worker, |machine| machine.abort(hops as u64, None)).unwrap(),
            59 => {
                let status = Error::new(Code::Aborted, "");
                world.with(worker, |machine| machine.abort(hops as u64, Some(status))).unwrap()
            }
            60..63 => world.flip_a_bit(),
            _ => (0..12).for_each(|_| world.pass_time(Duration::from_secs(1))),
        }
    }

    fn kill(&mut self, worker: usize) {
        let dead = &self.world.machines[worker];
        let on_offer = self.operations.iter().filter(|it| {
            it.incarnation == dead.incarnation
                && dead.sends.get(&it.id).is_some_and(|send| send.is_only_offered())
        });
        for operation in on_offer {
            for machine in
                self.world.machines.iter().filter(|it| it.incarnation != dead.incarnation)
            {
                let mut arrivals = machine.arrivals.iter();
                let place = arrivals.find(|(_, it)| {
                    (it.incarnation, it.remote, it.step)
                        == (dead.incarnation, Some(operation.id), 0)
                });
                self.lost.extend(
                    place.map(|(place, _)| (machine.incarnation, *place)).zip(operation.tag),
                );
            }
        }
        let incarnation = dead.incarnation;
        self.lost.retain(|at, _| at.0 != incarnation);
        self.world.restart(worker);
    }

    fn observe(&mut self) {
        for (slot, result) in std::mem::take(&mut self.world.completions) {
            let operation =
                self.operations.iter_mut().find(|it| Arc::ptr_eq(&it.slot, &slot)).unwrap();
            assert!(!std::mem::replace(&mut operation.ended, true), "an operation ended twice");
            assert!(
                !operation.out.iter().any(|out| self.world.is_being_written(out)),
                "it ended before its fence"
            );
            let result = result.and_then(|outcome| match outcome {
                Outcome::Lost(lost) => {
                    self.gaps +=
                        self.lost.remove(&(operation.incarnation, lost.1.place)).iter().count();
                    Err(lost.0)
                }
                outcome => Ok(outcome),
            });
            match (operation.tag, result) {
                (Some(tag), result) => {
                    _ = self.delivered.insert(tag, result.map(drop).map_err(|error| error.fate()))
                }
                (_, Ok(Outcome::Received(received))) => {
                    let words = received.value.into_tensor().unwrap().to_vec::<u64>().unwrap();
                    assert!(words.iter().all(|word| *word == words[0]), "a value was not whole");
                    let key = &self.values[words[0] as usize];
                    assert_eq!(key.is_some(), received.origin.is_some());
                    if let Some((_, step, sent_on)) = key {
                        assert_eq!(
                            (*step, &sent_on.dst().worker),
                            (received.step, &name(operation.worker))
                        );
                        let overtook = |earlier: &u64| {
                            self.values[*earlier as usize] == *key && *earlier >= words[0]
                        };
                        assert!(
                            !self.received.iter().any(overtook),
                            "a value came twice, or out of order"
                        );
                        let skipped =
                            |gap: &u64| self.values[*gap as usize] == *key && *gap < words[0];
                        assert!(!self.lost.values().any(skipped), "a key skipped a lost value");
                        self.received.push(words[0]);
                    }
                }
                (_, Err(error)) => {
                    assert!(!error.message().contains("broke the protocol"), "{error}");
                    assert!(self.world.checked || error.code() != Code::DataLoss, "{error}");
                }
                _ => {}
            }
        }
    }

    /// With every link healthy, no receive may wait beside a value that it could take.
    fn assert_nothing_is_stuck(&mut self) {
        for (a, b) in [(0, 1), (0, 2), (1, 2)] {
            self.world.settle();
            self.world.shake_hands(a, b);
        }
        self.world.settle();
        // Senders that were passed over as stalled get their turn at the next tick.
        self.world.pass_time(Duration::from_millis(100));
        self.world.settle();
        for (worker, machine) in self.world.machines.iter().enumerate() {
            assert!(machine.serves.is_empty() && machine.transfers.len() == machine.asking.len());
            for receive in machine.receives.values().filter(|receive| receive.wanted.is_keyed()) {
                let (step, any) = (receive.head.step, receive.head.peer == ANY);
                let misfits = |sender: &WorkerName| {
                    let mut theirs = machine
                        .arrivals
                        .values()
                        .filter(|it| machine.peers[&it.peer].name == *sender);
                    receive.out.is_some() && theirs.any(|it| it.step == step && it.misfit.is_some())
                };
                let senders = self.world.machines.iter().filter(|it| {
                    if any { !misfits(&it.name) } else { it.name == receive.head.key.src().worker }
                });
                let offered = senders.flat_map(Machine::pending).any(|it| {
                    (it.kind, it.step, &it.peer) == (PendingKind::Send, step, &Some(name(worker)))
                });
                assert!(receive.is_waiting() && !offered, "a receive is stuck");
            }
        }
    }

    /// Worker 1 dies without a word. Work that was bound to it ends within the silence limit, and the
    /// rest within the connect limit. Then new work reaches its next incarnation.
    fn assert_a_death_hangs_nobody_and_a_restart_heals(&mut self) {
        let world = &mut self.world;
        world.restart(1);
        for second in 1..=30 {
            world.pass_time(Duration::from_secs(1));
            world.settle();
            for machine in [&world.machines[0], &world.machines[2]] {
                let Some(&dead) = machine.peer_ids.get(&name(1)) else { continue };
                let heads = machine.sends.values().map(|it| &it.head);
                let mut heads = heads.chain(machine.receives.values().map(|it| &it.head));
                let overdue = |id| second == 30 || second >= 10 && machine.is_bound(dead, id);
                assert!(!heads.any(|it| it.peer == dead && overdue(it.id)), "an operation hangs");
            }
        }
        self.observe();
        let (world, key) = (&mut self.world, Key::new(name(0), name(1), "anew"));
        let value = outgoing(Tensor::zeros(DType::U64, &[8]).unwrap());
        world.with(0, |machine| machine.send(0, &key, value, |_, _| {})).unwrap();
        let (wanted, placement) = (Wanted::Key, Default::default());
        let request = ReceiveRequest { step: 0, key, wanted, out: None, placement };
        world.with(1, |machine| machine.receive(request)).unwrap();
        world.shake_hands(0, 1);
        world.settle();
        let ended = std::mem::take(&mut world.completions);
        assert!(
            ended.len() == 2 && ended.iter().all(|it| it.1.is_ok()),
            "the restart did not heal"
        );
    }

    fn close_and_assert_nothing_is_left(&mut self) {
        for stage in [Machine::start_closing, Machine::fail_everything, Machine::part] {
            for worker in 0..WORKERS {
                self.world.with(worker, stage);
                self.world.settle();
            }
        }
        self.observe();
        for machine in &self.world.machines {
            assert!(
                !machine.is_busy() && machine.arrivals.is_empty() && machine.requests.is_empty()
            );
            assert!(
                machine.channels.is_empty()
                    && machine.by_step.is_empty()
                    && machine.deadlines.is_empty()
            );
            assert!(
                machine.unclaimed == 0
                    && machine.leftovers.is_empty()
                    && machine.asking.is_empty()
                    && machine.transfers.is_empty()
                    && machine.peers.values().all(|peer| peer.unbound.is_empty())
            );
        }
        let survived =
            |it: &&Operation| self.world.machines[it.worker].incarnation == it.incarnation;
        assert!(
            self.operations.iter().filter(survived).all(|it| it.ended),
            "an operation never ended"
        );
        for (tag, outcome) in &self.delivered {
            let truthful = match outcome {
                Ok(()) => self.received.contains(tag),
                Err(fate) => {
                    *fate == Some(Fate::Unknown) || fate.is_some() && !self.received.contains(tag)
                }
            };
            assert!(truthful, "the delivery of {tag} wrongly says {outcome:?}");
        }
    }
}

/// Returns how many values were received, how many of those on a warm edge, and how many gaps.
fn run(seed: u64) -> [usize; 3] {
    let (operations, values, delivered, received, lost, gaps) = Default::default();
    let (world, one_edge) = (World::new(seed), seed % 3 == 2);
    let mut history =
        History { world, one_edge, operations, values, delivered, received, lost, gaps };
    for _ in 0..600 {
        match history.world.pick(if one_edge { 14 } else { 10 }) {
            0 => history.start(),
            1 => history.disturb(),
            10 => history.world.shake_hands(0, 1),
            11 => history.world.settle(),
            _ => history.world.nudge(),
        }
        history.observe();
    }
    history.assert_nothing_is_stuck();
    let rows = history.world.machines.iter().flat_map(Machine::stats);
    let warm = rows.map(|row| row.counters.received_warm as usize).sum();
    // The other histories close with their links whole.
    if seed % 5 < 2 {
        history.observe();
        history.assert_a_death_hangs_nobody_and_a_restart_heals();
    }
    history.close_and_assert_nothing_is_left();
    [history.received.len(), warm, history.gaps]
}

#[test]
fn a_replaced_worker_cannot_dial_back_in_while_its_successor_shakes_hands() {
    let mut world = World::new(0);
    world.shake_hands(0, 1);
    let old = Greeting { we_dialled: false, ..world.greeting(1) };
    world.restart(1);
    let new = world.greeting(1);
    world.with(0, |machine| machine.prepare(&new, 7));
    assert!(world.machines[0].standing(&old).is_err());
    // That handshake never ends.
    world.pass_time(Duration::from_secs(10));
    assert!(world.machines[0].standing(&old).is_ok());
}

#[test]
fn a_worker_that_waits_a_day_for_its_peer_gives_up_a_silent_link_in_half_a_minute() {
    let mut world = World::new(0);
    let silence_limit = Duration::from_secs(24 * 3600);
    world.machines[0].settings = Arc::new(crate::Settings { silence_limit, ..Default::default() });
    world.shake_hands(0, 1);
    let peer = world.machines[0].peer_id(&name(1));
    for (seconds, is_linked) in [(29, true), (2, false)] {
        (0..seconds).for_each(|_| world.pass_time(Duration::from_secs(1)));
        assert_eq!(world.machines[0].link(peer).is_some(), is_linked);
    }
    assert!(world.machines[0].session(peer).is_some());
}

#[test]
fn no_history_loses_repeats_or_reorders_a_value_or_leaves_anything_behind() {
    let seeds = std::env::var("SEED")
        .map_or(0..SEEDS, |seed| seed.parse().map(|seed| seed..seed + 1).unwrap());
    let replayable = |seed| {
        catch_unwind(AssertUnwindSafe(|| run(seed))).unwrap_or_else(|_| panic!("SEED={seed}"))
    };
    let add = |all: [usize; 3], more: [usize; 3]| [0, 1, 2].map(|at| all[at] + more[at]);
    let ([received, warm, gaps], others) =
        (seeds.clone().map(replayable).fold([0; 3], add), seeds.count() - 1);
    assert!(
        received > 3 * others && warm >= others / 4 && gaps >= others / 100,
        "only {received} values moved, {warm} on warm edges, and {gaps} were lost, which proves little"
    );
}
