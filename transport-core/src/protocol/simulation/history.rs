//! One history: what callers and the network do, and the promises that must hold throughout.

use std::{collections::HashMap, sync::Arc, time::Duration};

use super::{
    fabric::write,
    task::Coverage,
    world::{WORKERS, World, incarnation, name},
};
use crate::{
    Code, DType, Error, Fate, Key, PendingKind, PublishOptions, Result, Tensor, Value,
    protocol::{
        FetchPurpose, Machine, Offered, OperationId, Outcome, Placement, ReceiveRequest, Slot,
        Started, Wanted, ids::ArrivalId,
    },
    value::{Claimed, Out, Outgoing},
};

struct Operation {
    worker: usize,
    incarnation: u64,
    id: OperationId,
    slot: Arc<Slot>,
    /// For a send, its number.
    tag: Option<u64>,
    /// Its source or its `out`.
    memory: Option<Value>,
    ended: bool,
}

pub struct History {
    world: World,
    /// Whether all values go from one worker to another, most of them alike, so that their edge
    /// gets warm.
    one_edge: bool,
    /// Whether callers also use inboxes, and publications that end by themselves.
    serves: bool,
    /// The offers that are open, each with its worker and that one's incarnation.
    offers: Vec<(usize, u64, Box<Offered>)>,
    /// How many offers have been accepted or rejected.
    answers: usize,
    operations: Vec<Operation>,
    /// By tag: the key that it was sent on, unless it was published.
    values: Vec<Option<(u64, u64, Key)>>,
    delivered: HashMap<u64, Result<(), Option<Fate>>>,
    received: Vec<u64>,
    /// The tags of values that were on offer when their sender died, by the receiver's incarnation and
    /// their place there, until a receive has failed for them. And how many have.
    lost: HashMap<(u64, ArrivalId), u64>,
    gaps: usize,
}

/// What callers and links do in a history.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mix {
    Bulk,
    Streams,
    /// Either of those, with inboxes, and publications that end by themselves.
    Servers,
}

/// What a history has reached.
pub struct Summary {
    pub received: usize,
    /// Of those, on a warm edge.
    pub warm: usize,
    pub gaps: usize,
    pub answers: usize,
    pub exchange: Coverage,
}

/// Word `at` of the value with this tag. Each is different, so that a misplaced byte shows.
fn word(tag: u64, at: usize) -> u64 {
    0x0101_0101_0101_0101 * (1 + at as u64) + (tag << 32)
}

/// What a caller writes over a source as soon as its operation has ended.
const OVERWRITTEN: u8 = 0xff;

fn outgoing(value: Value) -> Outgoing {
    Claimed::source(value).and_then(Outgoing::new).unwrap()
}

fn send(machine: &mut Machine, step: u64, key: &Key, value: Value) -> Result<Started> {
    let peer = machine.peer_id(&key.dst().worker);
    machine.mark_unflushed(peer);
    machine.send(peer, (step, key), outgoing(value), |_| {})
}

fn receive(machine: &mut Machine, request: ReceiveRequest) -> Result<Started> {
    let peer = request.wanted.names_peer().then(|| machine.peer_id(&request.key.src().worker));
    machine.receive(peer, request)
}

impl History {
    /// Plays and checks the history of this seed.
    pub fn run(seed: u64, mix: Mix) -> Summary {
        let streams_values = mix == Mix::Streams || mix == Mix::Servers && seed.is_multiple_of(2);
        let (operations, values, delivered, received, lost, gaps) = Default::default();
        let (mut world, one_edge) = (World::new(seed), seed % 3 == 2);
        (world.mostly_pushes, world.streams_values) = (one_edge, streams_values);
        let (serves, offers, answers) = (mix == Mix::Servers, Vec::new(), 0);
        let mut history = Self {
            world,
            one_edge,
            serves,
            offers,
            answers,
            operations,
            values,
            delivered,
            received,
            lost,
            gaps,
        };
        for _ in 0..600 {
            match history.world.pick(if one_edge { 14 } else { 10 }) {
                0 => history.start(),
                2 if !history.offers.is_empty() => history.answer_an_offer(),
                1 => history.disturb(),
                10 => history.world.handshake(0, 1),
                11 => history.world.settle(),
                _ => (0..2).for_each(|_| history.nudge()),
            }
            history.observe();
        }
        history.assert_nothing_is_stuck();
        let rows = history.world.machines.iter().flat_map(|machine| machine.view().stats());
        let warm = rows.map(|row| row.counters.received_warm as usize).sum();
        // The other histories close with their links whole.
        if seed % 5 < 2 {
            history.assert_a_death_hangs_nobody_and_a_restart_heals();
        }
        history.close_and_assert_nothing_is_left();
        let (received, gaps) = (history.received.len(), history.gaps);
        Summary { received, warm, gaps, answers: history.answers, exchange: history.world.coverage }
    }

    fn nudge(&mut self) {
        self.world.nudge();
        self.observe();
    }

    /// Runs until nothing moves, not even after the callers have seen their results.
    fn settle(&mut self) {
        self.world.settle();
        while !self.world.completions.is_empty() {
            self.observe();
            self.world.settle();
        }
    }

    fn start(&mut self) {
        let world = &mut self.world;
        let (mut worker, mut other) = (world.pick(WORKERS), world.pick(WORKERS));
        let kind = world.pick(10);
        let (mut step, mut words) = ([0, 0, 0, 1, 2][world.pick(5)], [1, 1, 8, 9][world.pick(4)]);
        if self.one_edge {
            (worker, other) = if kind <= 4 { (0, 1) } else { (1, 0) };
            (step, words) = if world.pick(5) > 0 { (0, 8) } else { (step, words) };
        }
        let (incarnation, tag) = (incarnation(&world.machines[worker]), self.values.len() as u64);
        let contents = (0..words).map(|at| if kind <= 4 { word(tag, at) } else { 0 });
        let memory = Value::from(Tensor::from_vec(&[words], contents.collect()).unwrap());
        let has_memory = kind <= 4 || world.pick(2) == 0;
        let started = match kind {
            0..4 => {
                let key = Key::new(name(worker), name(other), "k");
                self.values.push(Some((incarnation, step, key.clone())));
                world.with(worker, |machine| send(machine, step, &key, memory.clone()))
            }
            4 => {
                self.values.push(None);
                let mut options = PublishOptions::default();
                if self.serves {
                    options = options.readers(1 + world.pick(2));
                    options.lease = (world.pick(2) == 0).then_some(Duration::from_millis(500));
                }
                let published = world
                    .with(worker, |it| it.publish(step, "k", outgoing(memory.clone()), options));
                published.map(|it| Started { id: OperationId::Publication(it.id), slot: it.slot })
            }
            _ => {
                let (latest, key) =
                    (step == 0 && words == 1, Key::new(name(other), name(worker), "k"));
                let wanted = match kind {
                    5 => {
                        use FetchPurpose::{Read, Release, Renew};
                        let (purpose, waits) = match self.serves {
                            true => {
                                ([Read, Read, Release, Renew][world.pick(4)], world.pick(4) > 0)
                            }
                            false => (Read, true),
                        };
                        Wanted::Fetch { selection: vec![0], latest, purpose, waits }
                    }
                    7 | 8 if self.serves => {
                        step = 0;
                        Wanted::Inbox
                    }
                    6 => Wanted::Any,
                    _ => Wanted::Key,
                };
                let out = has_memory
                    .then(|| Claimed::destination(memory.clone()).and_then(Out::new).unwrap());
                let placement =
                    Placement { mapped: !has_memory && world.pick(6) == 0, ..Placement::default() };
                let request = ReceiveRequest { step, key, wanted, out, placement };
                world.with(worker, |machine| receive(machine, request))
            }
        };
        if let Ok(started) = started {
            self.track(worker, started, (kind < 4).then_some(tag), has_memory.then_some(memory));
        }
    }

    fn track(&mut self, worker: usize, started: Started, tag: Option<u64>, memory: Option<Value>) {
        let (Started { id, slot }, ended) = (started, false);
        let incarnation = incarnation(&self.world.machines[worker]);
        self.operations.push(Operation { worker, incarnation, id, slot, tag, memory, ended });
    }

    /// Accepts, rejects or drops an open offer. An offer may be answered more than once.
    fn answer_an_offer(&mut self) {
        let world = &mut self.world;
        let at = world.pick(self.offers.len());
        let (worker, then, offer) = &self.offers[at];
        let (worker, incarnation) = (*worker, incarnation(&world.machines[*worker]));
        match world.pick(6) {
            _ if incarnation != *then => _ = self.offers.remove(at),
            0 => {
                let _ =
                    world.with(worker, |it| it.reject(&offer.id, Error::new(Code::Aborted, "")));
                self.answers += 1;
            }
            1 | 2 => {
                world.with(worker, |it| it.drop_offer(&offer.id));
                self.offers.remove(at);
            }
            choice => {
                let words = offer.spec.nbytes() / 8;
                let memory =
                    (choice < 5).then(|| Value::from(Tensor::zeros(DType::U64, &[words]).unwrap()));
                let out =
                    memory.clone().map(|it| Claimed::destination(it).and_then(Out::new).unwrap());
                let (step, key, placement) = (offer.step, offer.key.clone(), Placement::default());
                let wanted = Wanted::Offer(Box::new(offer.id.clone()));
                let request = ReceiveRequest { step, key, wanted, out, placement };
                if let Ok(started) = world.with(worker, |it| receive(it, request)) {
                    self.answers += 1;
                    self.track(worker, started, None, memory);
                }
            }
        }
    }

    /// Drops every offer, and those that follow from that.
    fn drop_offers(&mut self) {
        while let Some((worker, then, offer)) = self.offers.pop() {
            if incarnation(&self.world.machines[worker]) == then {
                self.world.with(worker, |machine| machine.drop_offer(&offer.id));
            }
            self.settle();
        }
    }

    fn disturb(&mut self) {
        let world = &mut self.world;
        let (worker, hops) = (world.pick(WORKERS), 1 + world.pick(WORKERS - 1));
        let (other, chosen) = ((worker + hops) % WORKERS, world.pick(self.operations.len().max(1)));
        let alive = |it: &&Operation| incarnation(&world.machines[it.worker]) == it.incarnation;
        let chosen = self.operations.get(chosen).filter(alive).map(|it| (it.worker, it.id));
        match (world.pick(64), chosen) {
            (0..20, _) => world.handshake(worker, other),
            (20..32, Some((owner, id))) => {
                world.with(owner, |it| it.fail(id, Error::new(Code::Cancelled, "")))
            }
            (32..36, Some((owner, id))) => {
                world.with(owner, |it| it.set_timeout(id, Duration::from_millis(300)))
            }
            (36..40, Some((owner, OperationId::Publication(id)))) => {
                world.with(owner, |it| it.withdraw(id, None))
            }
            (20..40, _) => {}
            (40..48, _) => world.pass_time(Duration::from_millis([50, 250, 1000][hops])),
            (48..55, _) => world.break_a_link(),
            (55, _) => self.kill(worker),
            (56, _) => world.refuse_dial(worker, other),
            (57, _) => {
                let _ = world.with(worker, |machine| machine.remove_peer(&name(other)));
                let (incarnation, values) = (incarnation(&world.machines[worker]), &self.values);
                let sender = |tag: u64| values[tag as usize].as_ref().map(|it| &it.2.src().worker);
                self.lost
                    .retain(|at, tag| at.0 != incarnation || sender(*tag) != Some(&name(other)));
            }
            (58, _) => world.with(worker, |machine| machine.abort(hops as u64, None)).unwrap(),
            (59, _) => {
                let status = Error::new(Code::Aborted, "");
                world.with(worker, |machine| machine.abort(hops as u64, Some(status))).unwrap()
            }
            (60..63, _) => world.flip_a_bit(),
            _ => (0..12).for_each(|_| world.pass_time(Duration::from_secs(1))),
        }
    }

    fn kill(&mut self, worker: usize) {
        let machines = &self.world.machines;
        let (dead, outbound) = (incarnation(&machines[worker]), machines[worker].view().owners().1);
        for operation in self.operations.iter().filter(|it| it.incarnation == dead) {
            let (OperationId::Send(send), Some(tag)) = (operation.id, operation.tag) else {
                continue;
            };
            for machine in machines.iter().filter(|_| outbound.is_only_offered(send)) {
                let place =
                    machine.view().owners().2.place_of(dead, send).filter(|it| it.step == 0);
                self.lost.extend(place.map(|place| ((incarnation(machine), place.arrival), tag)));
            }
        }
        self.lost.retain(|at, _| at.0 != dead);
        self.world.restart(worker);
    }

    fn observe(&mut self) {
        while !self.world.completions.is_empty() {
            let (slot, result) = self.world.completions.remove(0);
            let operation =
                self.operations.iter_mut().find(|it| Arc::ptr_eq(&it.slot, &slot)).unwrap();
            assert!(!std::mem::replace(&mut operation.ended, true), "an operation ended twice");
            if let Some(memory) = &operation.memory {
                let is_source = !matches!(operation.id, OperationId::Receive(_));
                assert!(
                    !self.world.is_in_use(operation.worker, memory),
                    "it ended before its fence"
                );
                if is_source {
                    write(memory, 0, &vec![OVERWRITTEN; memory.nbytes()]);
                }
            }
            self.world.end_leases(operation.worker, &slot);
            let result = result.and_then(|outcome| match outcome {
                Outcome::Lost(lost) => {
                    self.gaps += self
                        .lost
                        .remove(&(operation.incarnation, lost.1.place.arrival))
                        .iter()
                        .count();
                    Err(lost.0)
                }
                outcome => Ok(outcome),
            });
            match (operation.tag, result) {
                (Some(tag), result) => {
                    _ = self.delivered.insert(tag, result.map(drop).map_err(|error| error.fate()))
                }
                (_, Ok(Outcome::Offered(offer))) => {
                    self.offers.push((operation.worker, operation.incarnation, offer))
                }
                (_, Ok(Outcome::Received(received))) => {
                    let words = received.value.into_tensor().unwrap().to_vec::<u64>().unwrap();
                    let tag = words[0].wrapping_sub(word(0, 0)) >> 32;
                    let is_whole = (0..words.len()).map(|at| word(tag, at)).eq(words);
                    assert!(is_whole && tag < self.values.len() as u64, "a value was not whole");
                    let key = &self.values[tag as usize];
                    assert_eq!(key.is_some(), received.origin.is_some());
                    if let Some((_, step, sent_on)) = key {
                        assert_eq!(
                            (*step, &sent_on.dst().worker),
                            (received.step, &name(operation.worker))
                        );
                        // Offers may be accepted in any order.
                        let overtook = |earlier: &u64| {
                            self.values[*earlier as usize] == *key
                                && (*earlier == tag || *earlier > tag && self.answers == 0)
                        };
                        assert!(
                            !self.received.iter().any(overtook),
                            "a value came twice, or out of order"
                        );
                        let skipped = |gap: &u64| self.values[*gap as usize] == *key && *gap < tag;
                        assert!(
                            self.answers > 0 || !self.lost.values().any(skipped),
                            "a key skipped a lost value"
                        );
                        self.received.push(tag);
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
            self.settle();
            self.world.handshake(a, b);
        }
        self.settle();
        // Senders that were passed over as stalled get their turn at the next tick.
        self.world.pass_time(Duration::from_millis(100));
        self.settle();
        self.drop_offers();
        assert!(!self.world.holds_a_staging_slot(), "a prefetch holds what others may need");
        for (worker, machine) in self.world.machines.iter().enumerate() {
            let (cx, outbound, inbound, _) = machine.view().owners();
            for (id, peer) in cx.peers.iter() {
                let operations = machine.view().operations().filter(|it| it.peer() == Some(id));
                assert_eq!(peer.sends() + inbound.count_naming(id), operations.count());
            }
            assert!(!outbound.is_serving() && inbound.is_idle(), "a transfer is stuck");
            for (receive, _, out) in
                inbound.operations().filter(|it| it.1 == Some(PendingKind::Recv))
            {
                let step = receive.step();
                let has_ended_it = |sender: &Machine| {
                    let env = &sender.view().owners().0.env;
                    let peer = cx.peers.find(env.name()).filter(|it| receive.peer() == Some(*it));
                    peer.and_then(|it| cx.peers.get(it)).is_some_and(|it| it.is_linked())
                        && env.dead_steps().check(step).is_err()
                };
                assert!(!self.world.machines.iter().any(has_ended_it), "it waits in a dead step");
                let may_send =
                    |sender: &usize| match (receive.peer(), cx.peers.find(&name(*sender))) {
                        (None, Some(sender)) => out.is_none() || !inbound.has_misfit(sender, step),
                        (named, sender) => named.is_none() || named == sender,
                    };
                let senders = (0..WORKERS).filter(may_send).map(|it| &self.world.machines[it]);
                let offered = senders.flat_map(|it| it.view().pending().into_keys()).any(|it| {
                    (it.kind, it.step, &it.peer) == (PendingKind::Send, step, &Some(name(worker)))
                });
                assert!(!offered, "a receive is stuck");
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
                let peers = &machine.view().owners().0.peers;
                let Some(dead) = peers.find(&name(1)) else { continue };
                let overdue = |id| second == 30 || second >= 10 && peers.is_bound(dead, id);
                let mut waiting = machine.view().operations().filter(|it| it.peer() == Some(dead));
                assert!(!waiting.any(|it| overdue(it.id())), "an operation hangs");
            }
        }
        self.settle();
        let (world, key) = (&mut self.world, Key::new(name(0), name(1), "anew"));
        let value = Tensor::zeros(DType::U64, &[8]).unwrap().into();
        world.with(0, |machine| send(machine, 0, &key, value)).unwrap();
        let (wanted, placement) = (Wanted::Key, Default::default());
        let request = ReceiveRequest { step: 0, key, wanted, out: None, placement };
        world.with(1, |machine| receive(machine, request)).unwrap();
        world.handshake(0, 1);
        world.settle();
        let ended = std::mem::take(&mut world.completions);
        assert!(
            ended.len() == 2 && ended.iter().all(|it| it.1.is_ok()),
            "the restart did not heal"
        );
    }

    fn close_and_assert_nothing_is_left(&mut self) {
        for stage in [Machine::start_closing, Machine::fail_everything, Machine::say_goodbye] {
            for worker in 0..WORKERS {
                self.world.with(worker, stage);
                self.settle();
            }
        }
        for machine in &self.world.machines {
            let (cx, outbound, inbound, catalog) = machine.view().owners();
            assert!(cx.env.is_empty() && !cx.peers.iter().any(|(_, peer)| peer.is_active()));
            assert!(outbound.is_empty() && inbound.is_empty() && catalog.is_empty());
        }
        let survived =
            |it: &&Operation| incarnation(&self.world.machines[it.worker]) == it.incarnation;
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
