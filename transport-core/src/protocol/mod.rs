//! The protocol, as a state machine with no I/O and no clock of its own.
//!
//! Calls, frames and ticks go in; [`Effect`]s and the bytes of each session's [`Journal`] come out.
//! To follow one tensor: `send` announces it, `arrive` queues it at the other side, `receive`
//! matches it, and `take` moves it and answers. A worker is its own peer, over a session whose
//! frames come straight back, so same-worker edges need no logic of their own.

#![forbid(unsafe_code)]

mod ahead;
mod any;
mod arrive;
mod channel;
mod effect;
mod failover;
mod frame;
mod framing;
#[cfg(test)]
mod golden;
mod ids;
mod inline;
mod inspect;
mod journal;
mod liveness;
mod lost;
mod outcome;
mod peer;
mod publish;
mod queue;
mod receive;
mod send;
mod session;
#[cfg(test)]
mod simulation;
mod step;
mod take;

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use hashbrown::HashMap;
use smallvec::SmallVec;

use self::{
    any::Watch,
    arrive::Arrival,
    channel::Channels,
    effect::Litter,
    frame::{Frame, Parting},
    framing::{Found, Framing},
    ids::IdMap,
    lost::Leftovers,
    peer::Peer,
    publish::{Catalog, Publication, Request},
    receive::Receive,
    send::{Send, Serve},
    session::Session,
    step::Tombstones,
};
pub(crate) use self::{
    effect::{Destination, Effect, Placement, Source, Task, Work, Written},
    failover::Choice,
    frame::Status,
    framing::mismatch,
    journal::Journal,
    liveness::{DialFailure, DialOrder},
    outcome::{Backup, Origin, Outcome, Received, Slot},
    receive::{ReceiveRequest, Wanted},
    session::{Greeting, Preferences, Standing},
};
use crate::{Code, Error, Key, Result, Settings, WorkerName, key, settings::FOREVER, value::codec};

/// Names an operation, an arrival, a request or a task. Later ones have higher ids.
pub(crate) type Id = u64;
pub(crate) type PeerId = u64;
pub(crate) type Effects<L> = Vec<Effect<L>>;

/// Room for the acknowledgements that follow a small message.
const TRAILER: usize = 32;

/// The worker itself.
pub(crate) const LOCAL: PeerId = 0;
/// The peer of a receive from any peer.
pub(crate) const ANY: PeerId = PeerId::MAX;

/// One worker's whole protocol state. `L` is the driver's handle on a link.
pub(crate) struct Machine<L> {
    name: WorkerName,
    incarnation: u64,
    settings: Arc<Settings>,
    clock: Box<dyn Fn() -> Instant + std::marker::Send>,
    last_id: Id,
    phase: Phase,
    cut_short: usize,

    sends: IdMap<Box<Send>>,
    serves: IdMap<Serve>,
    receives: IdMap<Box<Receive>>,
    /// The receive that each receiving task works for.
    transfers: IdMap<Id>,
    /// The transfers that are [ahead] of their values, with the bytes allocated for each, and
    /// whether any link has ever wanted that.
    asking: IdMap<usize>,
    warm_links: bool,
    arrivals: IdMap<Box<Arrival>>,
    leftovers: Leftovers,
    channels: Channels,
    watch: Watch,
    /// Whether `pump` is on the stack.
    pumping: bool,
    publications: IdMap<Publication>,
    requests: IdMap<Request>,
    catalog: Catalog,
    /// The memory that `arrivals` and `requests` take.
    unclaimed: usize,

    peers: IdMap<Peer<L>>,
    peer_ids: HashMap<WorkerName, PeerId>,
    dead_steps: Tombstones,
    /// Everything that an abort must reach. Step 0 has none, so it is left out.
    by_step: BTreeSet<(u64, Id)>,
    deadlines: BTreeSet<(Instant, Id)>,
    next_tick: Instant,

    effects: Effects<L>,
    /// What [`ingest`](Self::ingest) has heard for its link, for the driver to take.
    pub(crate) link_notes: Vec<Vec<u8>>,
    /// Peers with new frames, and whether any of them is urgent.
    unflushed: SmallVec<[(PeerId, bool); 4]>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    Open,
    /// Refusing new work, and waiting out pending deliveries.
    Lingering,
    Closed,
}

/// An operation that a caller has started.
pub(crate) struct Started {
    pub(crate) id: Id,
    pub(crate) peer: PeerId,
    pub(crate) slot: Arc<Slot>,
}

/// What every operation has.
pub(crate) struct Head {
    id: Id,
    step: u64,
    peer: PeerId,
    key: Key,
    deadline: Option<Instant>,
    /// `None` for a reply to a fetch, on which no caller here waits.
    slot: Option<Arc<Slot>>,
    span: tracing::Span,
}

impl<L: Clone> Machine<L> {
    pub(crate) fn new(
        name: WorkerName,
        incarnation: u64,
        settings: Arc<Settings>,
        clock: Box<dyn Fn() -> Instant + std::marker::Send>,
    ) -> Self {
        Self {
            peers: [(LOCAL, Peer::local(name.clone(), incarnation, clock()))].into_iter().collect(),
            peer_ids: [(name.clone(), LOCAL)].into_iter().collect(),
            next_tick: clock(),
            name,
            incarnation,
            settings,
            clock,
            last_id: 0,
            phase: Phase::Open,
            cut_short: 0,
            sends: IdMap::default(),
            serves: IdMap::default(),
            receives: IdMap::default(),
            transfers: IdMap::default(),
            asking: IdMap::default(),
            warm_links: false,
            arrivals: IdMap::default(),
            leftovers: Leftovers::default(),
            channels: Channels::default(),
            watch: Watch::default(),
            pumping: false,
            publications: IdMap::default(),
            requests: IdMap::default(),
            catalog: Catalog::default(),
            unclaimed: 0,
            dead_steps: Tombstones::default(),
            by_step: BTreeSet::new(),
            deadlines: BTreeSet::new(),
            effects: Effects::new(),
            link_notes: Vec::new(),
            unflushed: SmallVec::new(),
        }
    }

    /// Ends a batch of inputs: shows `write` each linked journal that has new frames, with whether
    /// they are urgent, and swaps what else is to be done into the empty `effects`.
    #[inline]
    pub(crate) fn drain(
        &mut self,
        effects: &mut Effects<L>,
        mut write: impl FnMut(&L, &mut Journal, bool),
    ) {
        while let Some(at) = self.unflushed.iter().position(|&(peer, _)| peer == LOCAL) {
            self.unflushed.swap_remove(at);
            let frames = self.session(LOCAL).map(|own| own.journal.take_unsent());
            let mut frames = frames.as_deref().unwrap_or_default();
            while let Ok(Some(Found { frame, len, .. })) = Framing::Plain.first(frames) {
                self.handle(LOCAL, frame, false).expect("our own frames are well formed");
                frames = &frames[len..];
            }
        }
        while let Some((peer, urgent)) = self.unflushed.pop() {
            if let Some(Session { link: Some(link), journal, .. }) = self.session(peer) {
                write(link, journal, urgent);
            }
        }
        std::mem::swap(effects, &mut self.effects);
    }

    /// Handles the whole frames at the front of `bytes`, which came over the link with this epoch,
    /// and says how many bytes that was. A peer that breaks the protocol loses its session.
    ///
    /// With `hurry`, it leaves the few bytes after a frame that has ended an operation for later.
    pub(crate) fn ingest(&mut self, peer: PeerId, epoch: u64, bytes: &[u8], hurry: bool) -> usize {
        let mut handled = 0;
        let failure = loop {
            let Some(session) = self.linked(peer, epoch) else { return bytes.len() };
            let reached = session.journal.received() + (bytes.len() - handled) as u64;
            session.heard |= reached > session.furthest;
            session.furthest = session.furthest.max(reached);
            if session.journal.is_overfull() {
                break Error::protocol("it asks for more and more, but acknowledges nothing");
            }
            let Found { frame, len, damaged } =
                match session.journal.framing.first(&bytes[handled..]) {
                    Ok(Some(found)) => found,
                    Ok(None) => return handled,
                    Err(error) if error.code() == Code::DataLoss => {
                        // Nothing says which operation the frame was for.
                        self.say_goodbye(peer, Parting::Damaged);
                        self.end_session(peer, &error, false);
                        return bytes.len();
                    }
                    Err(error) => break error,
                };
            if session.journal.count_received(len) {
                let ack = session.journal.ack();
                self.tell_lazily(peer, &ack);
            }
            handled += len;
            match self.handle(peer, frame, damaged) {
                Ok(()) if handled == bytes.len() => return handled,
                Ok(()) if hurry && bytes.len() - handled <= TRAILER && !self.effects.is_empty() => {
                    return handled;
                }
                Ok(()) => {}
                Err(error) => break error,
            }
        };
        self.end_session(peer, &failure.with_code(Code::Unavailable), false);
        bytes.len()
    }

    /// `damaged` says that the bytes of the value at its end are wrong.
    fn handle(&mut self, peer: PeerId, mut tail: &[u8], damaged: bool) -> Result<()> {
        match codec::take(&mut tail)? {
            Frame::Value { id, step, edge, carriage } => {
                self.on_value(peer, id, step, edge, carriage, (tail, damaged))?;
            }
            Frame::Reply { id, fetch, version, carriage } => {
                self.on_reply(peer, id, fetch, version, carriage, (tail, damaged))?;
            }
            Frame::Taken { id } => self.on_verdict(peer, id, Ok(()))?,
            Frame::Dropped { id, status } => self.on_verdict(peer, id, Err(status.into_error()))?,
            Frame::Revoke { id, status } => self.on_revoke(peer, id, status.into_error()),
            Frame::Want { id } => self.on_want(peer, id)?,
            Frame::Body { id } => self.on_body(peer, id, (tail, damaged))?,
            Frame::Pull { id, transfer, epoch } => self.on_pull(peer, id, transfer, epoch),
            Frame::Ask { transfer, epoch, step, edge, seen } => {
                self.on_ask(peer, (transfer, epoch, seen), (step, edge), tail)?;
            }
            Frame::Stop { transfer } => self.on_stop(peer, transfer),
            Frame::Confirm { transfer } => self.on_confirm(peer, transfer),
            Frame::ToSender { transfer } => self.on_note_to_sender(peer, transfer, tail)?,
            Frame::ToReceiver { transfer } => self.on_note_to_receiver(peer, transfer, tail)?,
            Frame::Fetch { fetch, name, version, describe } => {
                self.on_fetch(peer, fetch, name, version, describe, tail);
            }
            Frame::Unfetch { fetch } => self.on_unfetch(peer, fetch),
            Frame::Description { fetch, version } => {
                self.on_description(peer, fetch, version, tail)
            }
            Frame::Refuse { fetch, status } => self.on_refuse(peer, fetch, status.into_error()),
            Frame::Abort { step, status } => self.on_abort(peer, step..=step, Some(status))?,
            Frame::Ended { first, last } => self.on_abort(peer, first..=last, None)?,
            Frame::ToLink { epoch } => {
                if self.linked(peer, epoch).is_some() {
                    self.link_notes.push(tail.to_vec());
                }
            }
            Frame::Ack { offset } => self.on_ack(peer, offset)?,
            Frame::Ping => self.acknowledge(peer),
            Frame::Goodbye { why, settled } => self.on_goodbye(peer, why, settled),
        }
        Ok(())
    }

    /// Fails whatever has this id, as soon as its memory is fenced. The first failure wins.
    /// Says whether it was a receive that had not ended.
    pub(crate) fn fail(&mut self, id: Id, error: Error) -> bool {
        if self.sends.contains_key(&id) {
            self.revoke(id, error);
        } else if self.receives.contains_key(&id) {
            self.fail_receive(id, error);
            return true;
        } else if self.arrivals.contains_key(&id) {
            self.drop_arrival(id, error);
        } else if self.requests.contains_key(&id) {
            self.refuse_request(id, &error);
        } else {
            self.fence_publication(id, &error);
        }
        false
    }

    /// Has an operation fail after `timeout`, unless it has an earlier deadline.
    pub(crate) fn set_timeout(&mut self, id: Id, timeout: Duration) {
        let at = (self.clock)() + timeout.min(FOREVER);
        let Some(head) = self.head_mut(id) else { return };
        if head.deadline.is_some_and(|earlier| earlier <= at) {
            return;
        }
        if let Some(later) = head.deadline.replace(at) {
            self.deadlines.remove(&(later, id));
        }
        self.deadlines.insert((at, id));
        self.tick_by(at);
    }

    fn head_mut(&mut self, id: Id) -> Option<&mut Head> {
        let send = self.sends.get_mut(&id).map(|send| &mut send.head);
        send.or_else(|| self.receives.get_mut(&id).map(|receive| &mut receive.head))
            .or_else(|| self.publications.get_mut(&id).map(|publication| &mut publication.head))
    }

    fn tick_by(&mut self, at: Instant) {
        if at < self.next_tick {
            self.next_tick = at;
            self.effects.push(Effect::Timer);
        }
    }

    fn new_id(&mut self) -> Id {
        self.last_id += 1;
        self.last_id
    }

    /// Whether a caller may start an operation in `step` now.
    #[inline]
    fn admit(&self, step: u64, key: &Key) -> Result<()> {
        self.check_open()?;
        self.settings.check_name(key.name())?;
        self.settings
            .check_pending(self.sends.len() + self.receives.len() + self.publications.len() + 1)?;
        self.dead_steps.check(step)
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        match self.phase {
            Phase::Open => Ok(()),
            _ => Err(Error::new(Code::FailedPrecondition, format!("{} is closed", self.name))),
        }
    }

    #[inline]
    fn head(
        &mut self,
        id: Id,
        kind: &str,
        step: u64,
        peer: PeerId,
        key: Key,
        slot: Option<Arc<Slot>>,
    ) -> Head {
        if step != 0 {
            self.by_step.insert((step, id));
        }
        let (src, dst) = (&key.src().worker, &key.dst().worker);
        let span = tracing::debug_span!(
            target: "tensorlane", "transfer", kind, %src, %dst, name = key.name(), step
        );
        Head { id, step, peer, key, deadline: None, slot, span }
    }

    /// Forgets an operation that has left its table, and gives its caller the result.
    #[inline]
    fn finish(&mut self, head: &mut Head, result: Result<Outcome>) {
        if head.step != 0 {
            self.by_step.remove(&(head.step, head.id));
        }
        if let Some(deadline) = head.deadline {
            self.deadlines.remove(&(deadline, head.id));
        }
        let result = result.map_err(|error| self.note_failure(head, error));
        if let Some(slot) = head.slot.take() {
            self.effects.push(Effect::Complete(slot, result));
        }
    }

    /// Counts and logs an operation's error, and gives that its key and its peer.
    fn note_failure(&mut self, head: &Head, error: Error) -> Error {
        let mut error = error.with_key(key::label(head.key.edge(), head.step));
        if let Some(peer) = self.peers.get_mut(&head.peer) {
            peer.unbound.remove(&head.id);
            if !peer.removed {
                peer.counters(None).errors += 1;
            }
            error = error.with_peer(&peer.name);
        }
        tracing::debug!(target: "tensorlane", parent: &head.span, %error, "failed");
        error
    }

    fn release(&mut self, litter: Litter) {
        self.effects.push(Effect::Release(litter));
    }

    /// Queues a frame that has no tail, if there is a session.
    fn tell(&mut self, peer: PeerId, frame: &Frame<'_>) {
        let _ = self.tell_with(peer, frame, |_| {});
    }

    /// Like [`tell`](Self::tell), for a frame that may wait a moment and follow the next one.
    #[inline]
    fn tell_lazily(&mut self, peer: PeerId, frame: &Frame<'_>) {
        let Some(session) = self.session(peer) else { return };
        session.journal.hold(frame);
        self.mark_unflushed(peer, false);
    }

    fn tell_with(
        &mut self,
        peer: PeerId,
        frame: &Frame<'_>,
        tail: impl FnOnce(&mut Vec<u8>),
    ) -> Result<()> {
        let Some(session) = self.session(peer) else { return Ok(()) };
        session.journal.push(frame, tail)?;
        self.mark_unflushed(peer, true);
        Ok(())
    }

    #[inline]
    pub(crate) fn mark_unflushed(&mut self, peer: PeerId, urgent: bool) {
        // A peer listed twice is only flushed twice, so a long list need not be searched.
        match self.unflushed.iter_mut().rev().take(4).find(|(listed, _)| *listed == peer) {
            Some((_, is_urgent)) => *is_urgent |= urgent,
            None => self.unflushed.push((peer, urgent)),
        }
    }
}

/// The ids of a table's entries that `chosen` picks, oldest first, so that order never depends on
/// hashing.
fn ids_where<T>(table: &IdMap<T>, mut chosen: impl FnMut(&T) -> bool) -> Vec<Id> {
    let mut ids: Vec<_> =
        table.iter().filter(|(_, entry)| chosen(entry)).map(|(&id, _)| id).collect();
    ids.sort_unstable();
    ids
}
