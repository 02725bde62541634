//! The table of peers.

use std::time::{Duration, Instant};

use hashbrown::{HashMap, HashSet};

use super::{Peer, Session, watchers::Watchers};
use crate::{
    Counters, Error, Result, WorkerName,
    monitor::Usage,
    protocol::{Epoch, IdMap, OperationId, PeerId, env::Env, ids::ids_where, wire::Frame},
};

/// Peers without a session or an address that are remembered, so that calls to them fail fast.
const MAX_UNUSED: usize = 4096;
/// Counting them takes a pass over the table.
const COUNT_UNUSED_EVERY: Duration = Duration::from_millis(100);

pub struct Peers {
    table: IdMap<PeerId, Peer>,
    by_name: HashMap<WorkerName, PeerId>,
    /// The last answer of [`Peers::id`]. Comparing a name costs less than hashing it.
    recent: PeerId,
    watchers: Watchers,
    next_count: Instant,
    /// The totals of the peers that were removed or forgotten, and what they had yet to report.
    departed: Counters,
    unreported: Vec<Usage>,
}

impl Peers {
    pub fn new(env: &Env) -> Self {
        Self {
            table: [(PeerId::LOCAL, Peer::local(env))].into_iter().collect(),
            by_name: [(env.name().clone(), PeerId::LOCAL)].into_iter().collect(),
            recent: PeerId::LOCAL,
            watchers: Watchers::default(),
            next_count: env.now(),
            departed: Counters::default(),
            unreported: Vec::new(),
        }
    }

    pub fn find(&self, name: &WorkerName) -> Option<PeerId> {
        self.by_name.get(name).copied()
    }

    /// The id of the peer with this name, which is entered if it is new.
    #[inline]
    pub fn id(&mut self, env: &mut Env, name: &WorkerName) -> PeerId {
        if self.get(self.recent).is_none_or(|peer| peer.name() != name) {
            self.recent = self.find(name).unwrap_or_else(|| self.enter(env, name));
        }
        self.recent
    }

    #[cold]
    fn enter(&mut self, env: &mut Env, name: &WorkerName) -> PeerId {
        let id = env.new_id();
        self.by_name.insert(name.clone(), id);
        self.table.insert(id, Peer::new(id, name.clone()));
        id
    }

    pub fn named(&mut self, env: &mut Env, name: &WorkerName) -> &mut Peer {
        let id = self.id(env, name);
        self.table.entry(id).or_insert_with(|| Peer::new(id, name.clone()))
    }

    pub fn get(&self, id: PeerId) -> Option<&Peer> {
        self.table.get(&id)
    }

    #[inline]
    pub fn get_mut(&mut self, id: PeerId) -> Option<&mut Peer> {
        self.table.get_mut(&id)
    }

    pub fn iter(&self) -> impl Iterator<Item = (PeerId, &Peer)> {
        self.table.iter().map(|(&id, peer)| (id, peer))
    }

    pub fn ids_where(&self, chosen: impl FnMut(&Peer) -> bool) -> Vec<PeerId> {
        ids_where(&self.table, chosen)
    }

    #[inline]
    pub fn session(&mut self, id: PeerId) -> Option<&mut Session> {
        self.get_mut(id)?.session()
    }

    /// The session, if its link has this epoch.
    #[inline]
    pub fn linked(&mut self, id: PeerId, epoch: Epoch) -> Option<&mut Session> {
        self.session(id).filter(|session| session.epoch() == Some(epoch))
    }

    pub fn is_bound(&self, id: PeerId, operation: OperationId) -> bool {
        self.get(id).is_some_and(|peer| peer.is_bound(operation))
    }

    /// Queues a frame that has no tail, if there is a session.
    pub fn send(&mut self, env: &mut Env, id: PeerId, frame: &Frame<'_>) {
        self.session(id).into_iter().for_each(|session| session.send(env, frame));
    }

    /// Queues a frame with a tail, if there is a session.
    pub fn send_with(
        &mut self,
        env: &mut Env,
        id: PeerId,
        frame: &Frame<'_>,
        tail: impl FnOnce(&mut Vec<u8>),
    ) -> Result<()> {
        self.session(id).map_or(Ok(()), |session| session.send_with(env, frame, tail))
    }

    /// A send to `id` begins. The peer has to hear of the step's end before the value is revoked,
    /// or it may take the value for lost.
    #[inline]
    pub fn begin_send(&mut self, id: PeerId, step: u64) {
        self.get_mut(id).into_iter().for_each(Peer::begin_send);
        self.watchers.insert(step, id);
    }

    /// The peer waits in `step`.
    pub fn on_watch(&mut self, env: &mut Env, id: PeerId, step: u64) {
        if self.session(id).is_some_and(|session| !session.report_step(env, step)) {
            self.watchers.insert(step, id);
        }
    }

    /// Tells those that take part in `step` that it is over.
    pub fn report_step(&mut self, env: &mut Env, step: u64) {
        for id in self.watchers.take(step) {
            self.session(id).map(|session| session.report_step(env, step));
        }
    }

    pub fn on_session_ended(&mut self, id: PeerId) {
        // Sends that wait for the next session will be part of that.
        if !self.get(id).is_some_and(Peer::is_active) {
            self.watchers.forget(id);
        }
    }

    /// See [`Peer::unlink`].
    pub fn unlink(&mut self, env: &mut Env, id: PeerId, cause: Error) {
        if let Some(peer) = self.get_mut(id) {
            peer.unlink(env, cause);
        }
    }

    /// The oldest unused peers, once there are too many.
    pub fn excess_unused(&mut self, env: &mut Env) -> Option<HashSet<PeerId>> {
        if self.table.len() <= MAX_UNUSED {
            return None;
        }
        if env.now() < self.next_count {
            env.tick_peer_by(PeerId::LOCAL, self.next_count);
            return None;
        }
        self.next_count = env.now() + COUNT_UNUSED_EVERY;
        let unused = Some(self.ids_where(Peer::is_unused)).filter(|it| it.len() > MAX_UNUSED)?;
        Some(unused[..unused.len() - MAX_UNUSED / 2].iter().copied().collect())
    }

    /// Over all peers that there ever were.
    pub fn totals(&self) -> Counters {
        self.table.values().fold(self.departed, |total, peer| total.plus(peer.counters().total()))
    }

    /// What the counters have gained since the last call. `receives` counts those that name a peer.
    pub fn take_usage(&mut self, receives: impl Fn(PeerId) -> usize) -> Vec<Usage> {
        let mut report = std::mem::take(&mut self.unreported);
        for (&id, peer) in &mut self.table {
            peer.report(peer.sends() + receives(id), &mut report);
        }
        report
    }

    /// The peer's counters are about to go.
    fn keep_totals(&mut self, id: PeerId) {
        if let Some(peer) = self.table.get_mut(&id) {
            self.departed = self.departed.plus(peer.counters().total());
            peer.report(0, &mut self.unreported);
        }
    }

    /// See [`Peer::mark_removed`].
    pub fn mark_removed(&mut self, id: PeerId, error: Error) {
        self.keep_totals(id);
        if let Some(peer) = self.get_mut(id) {
            peer.mark_removed(error);
        }
    }

    pub fn forget(&mut self, id: PeerId) {
        self.keep_totals(id);
        self.watchers.forget(id);
        self.table.remove(&id).map(|peer| self.by_name.remove(peer.name()));
    }
}
