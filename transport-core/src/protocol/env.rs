//! What every owner needs: the worker's identity, the time, new ids, timers, and its outputs.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Instant,
};

use smallvec::SmallVec;

use super::{
    Action, Effect, OperationId, Outcome, PeerId, PublicationId, Slot,
    completions::Completions,
    effect::DeferredDrop,
    ids::{Id, SendId},
    steps::Tombstones,
    timers::PeerTimers,
};
use crate::{Code, Error, Fate, Result, Settings, WorkerName};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Open,
    /// Refusing new work, and waiting out pending deliveries.
    Lingering,
    Closed,
}

/// What has happened in one owner and concerns those above it.
pub enum Event {
    /// A session has a link, and these operations were waiting for one.
    Linked(PeerId, Vec<OperationId>),
    /// A session has lost its link, and waits for the next.
    Unlinked(PeerId, Error),
    /// A session is over. The fate is that of the values which a receive could have taken.
    SessionEnded(PeerId, Error, Fate),
    /// These operations wait for a link that will not come in time.
    Unreachable(Vec<OperationId>, Error),
    /// The answer to a fetch no longer reads its publication. Says whether the fetch has taken it.
    AnswerEnded(PublicationId, SendId, bool),
}

pub struct Env {
    name: WorkerName,
    incarnation: u64,
    settings: Arc<Settings>,
    phase: Phase,
    dead_steps: Tombstones,
    last_id: u64,
    /// The memory for values and fetches that peers have sent, and that nothing has claimed.
    unclaimed: usize,
    /// Those with other workers.
    sessions: usize,

    started: Instant,
    /// The latest time that the driver has given.
    now: Instant,
    deadlines: BTreeSet<(Instant, OperationId)>,
    peer_timers: PeerTimers,
    next_tick: Instant,

    events: VecDeque<Event>,
    actions: Vec<Action>,
    effects: Vec<Effect>,
    completions: Completions,
    /// Peers with new frames, and whether any of them is urgent. The first few take no allocation.
    unflushed: SmallVec<[(PeerId, bool); 4]>,
    more_unflushed: BTreeMap<PeerId, bool>,
    has_own_unflushed: bool,
}

impl Env {
    pub fn new(name: WorkerName, incarnation: u64, settings: Arc<Settings>, now: Instant) -> Self {
        Self {
            name,
            incarnation,
            settings,
            phase: Phase::Open,
            dead_steps: Tombstones::default(),
            last_id: 0,
            unclaimed: 0,
            sessions: 0,
            started: now,
            now,
            deadlines: BTreeSet::new(),
            peer_timers: PeerTimers::default(),
            next_tick: now,
            events: VecDeque::new(),
            actions: Vec::new(),
            effects: Vec::new(),
            completions: Completions::default(),
            unflushed: SmallVec::new(),
            more_unflushed: BTreeMap::new(),
            has_own_unflushed: false,
        }
    }

    pub fn name(&self) -> &WorkerName {
        &self.name
    }

    pub fn incarnation(&self) -> u64 {
        self.incarnation
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn shared_settings(&self) -> Arc<Settings> {
        self.settings.clone()
    }

    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// Phases only go forward.
    pub fn enter(&mut self, phase: Phase) {
        self.phase = self.phase.max(phase);
    }

    #[inline]
    pub fn check_open(&self) -> Result<()> {
        match self.phase {
            Phase::Open => Ok(()),
            _ => Err(Error::new(Code::FailedPrecondition, format!("{} is closed", self.name))),
        }
    }

    /// The steps that this worker has aborted or ended.
    pub fn dead_steps(&self) -> &Tombstones {
        &self.dead_steps
    }

    pub fn end_step(&mut self, step: u64, status: Option<Error>) {
        self.dead_steps.insert(step..=step, status);
    }

    #[inline]
    pub fn new_id<T: Id>(&mut self) -> T {
        self.last_id += 1;
        T::new(self.last_id)
    }

    pub fn ids_used(&self) -> u64 {
        self.last_id
    }

    pub fn unclaimed(&self) -> usize {
        self.unclaimed
    }

    /// Something unclaimed took `before` bytes, and now takes `after`.
    pub fn count_unclaimed(&mut self, before: usize, after: usize) {
        self.unclaimed = self.unclaimed - before + after;
    }

    pub fn sessions(&self) -> usize {
        self.sessions
    }

    /// A peer had `before` sessions, and now has `after`.
    pub fn count_sessions(&mut self, before: usize, after: usize) {
        self.sessions = self.sessions - before + after;
    }

    pub fn started(&self) -> Instant {
        self.started
    }

    pub fn now(&self) -> Instant {
        self.now
    }

    #[inline]
    pub fn set_time(&mut self, now: Instant) {
        self.now = self.now.max(now);
    }

    pub fn add_deadline(&mut self, at: Instant, operation: OperationId) {
        self.deadlines.insert((at, operation));
        self.tick_by(at);
    }

    pub fn remove_deadline(&mut self, at: Instant, operation: OperationId) {
        self.deadlines.remove(&(at, operation));
    }

    /// Takes the next deadline that has come.
    pub fn next_expired(&mut self) -> Option<OperationId> {
        self.deadlines.first().filter(|(at, _)| *at <= self.now)?;
        self.deadlines.pop_first().map(|(_, operation)| operation)
    }

    /// Asks for a tick at this time, or sooner.
    pub fn tick_by(&mut self, at: Instant) {
        if at < self.next_tick {
            self.next_tick = at;
            self.emit(Effect::Timer);
        }
    }

    /// Asks for a tick that visits `peer` at this time, or sooner.
    pub fn tick_peer_by(&mut self, peer: PeerId, at: Instant) {
        self.peer_timers.set(peer, at);
        self.tick_by(at);
    }

    pub fn take_due_peers(&mut self) -> Vec<PeerId> {
        self.peer_timers.take_due(self.now)
    }

    /// Returns when this tick was due.
    pub fn begin_tick(&mut self) -> Instant {
        std::mem::replace(&mut self.next_tick, self.now)
    }

    /// Returns when the next tick is due: at `wanted`, or at an earlier timer or deadline.
    pub fn end_tick(&mut self, wanted: Instant) -> Instant {
        let wanted = self.peer_timers.earliest().map_or(wanted, |at| wanted.min(at));
        self.next_tick = self.deadlines.first().map_or(wanted, |&(at, _)| wanted.min(at));
        self.next_tick
    }

    pub fn raise(&mut self, event: Event) {
        self.events.push_back(event);
    }

    #[inline]
    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    pub fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    pub fn act(&mut self, action: Action) {
        self.actions.push(action);
    }

    #[inline]
    pub fn has_actions(&self) -> bool {
        !self.actions.is_empty()
    }

    pub fn take_actions(&mut self) -> impl Iterator<Item = Action> {
        self.actions.drain(..)
    }

    #[inline]
    pub fn emit(&mut self, effect: Effect) {
        self.effects.push(effect);
    }

    /// Gives a caller its result, after that of the receive before it on its key.
    #[inline]
    pub fn complete(&mut self, slot: Arc<Slot>, result: Result<Outcome>) {
        if let Some(origin) = result.as_ref().ok().and_then(Outcome::origin)
            && let Some(before) = self.completions.record(origin, &slot)
        {
            self.emit(Effect::Follow(before, slot.clone()));
        }
        self.emit(Effect::Complete(slot, result));
    }

    /// Has the driver drop this.
    #[inline]
    pub fn release(&mut self, memory: impl Into<DeferredDrop>) {
        self.emit(Effect::Release(memory.into()));
    }

    pub fn has_effects(&self) -> bool {
        !self.effects.is_empty()
    }

    /// Swaps the effects into the `empty` list.
    #[inline]
    pub fn take_effects(&mut self, empty: &mut Vec<Effect>) {
        std::mem::swap(empty, &mut self.effects);
    }

    #[inline]
    pub fn mark_unflushed(&mut self, peer: PeerId, urgent: bool) {
        if peer == PeerId::LOCAL {
            self.has_own_unflushed = true;
        } else if let Some((_, is_urgent)) = self.unflushed.iter_mut().find(|it| it.0 == peer) {
            *is_urgent |= urgent;
        } else if self.unflushed.len() < self.unflushed.inline_size() {
            self.unflushed.push((peer, urgent));
        } else {
            *self.more_unflushed.entry(peer).or_default() |= urgent;
        }
    }

    /// Says whether the worker has new frames for itself, and forgets that.
    #[inline]
    pub fn take_own_unflushed(&mut self) -> bool {
        std::mem::take(&mut self.has_own_unflushed)
    }

    /// Takes a peer with new frames, and says whether they are urgent.
    #[inline]
    pub fn next_unflushed(&mut self) -> Option<(PeerId, bool)> {
        self.more_unflushed.pop_last().or_else(|| self.unflushed.pop())
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.deadlines.is_empty() && self.unclaimed + self.sessions == 0 && self.events.is_empty()
    }
}
