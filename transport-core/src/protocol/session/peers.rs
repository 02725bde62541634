//! The table of peers.

use hashbrown::{HashMap, HashSet};

use super::{Peer, Session};
use crate::{
    Error, Result, WorkerName,
    protocol::{Epoch, IdMap, OperationId, PeerId, env::Env, ids::ids_where, wire::Frame},
};

/// Peers without a session or an address that are remembered, so that calls to them fail fast.
const MAX_UNUSED: usize = 4096;

pub struct Peers {
    table: IdMap<PeerId, Peer>,
    by_name: HashMap<WorkerName, PeerId>,
    /// The last answer of [`Peers::id`]. Comparing a name costs less than hashing it.
    recent: PeerId,
}

impl Peers {
    pub fn new(env: &Env) -> Self {
        Self {
            table: [(PeerId::LOCAL, Peer::local(env))].into_iter().collect(),
            by_name: [(env.name().clone(), PeerId::LOCAL)].into_iter().collect(),
            recent: PeerId::LOCAL,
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

    /// See [`Peer::unlink`].
    pub fn unlink(&mut self, env: &mut Env, id: PeerId, cause: Error) {
        if let Some(peer) = self.get_mut(id) {
            peer.unlink(env, cause);
        }
    }

    /// The oldest unused peers, once there are too many.
    pub fn excess_unused(&self) -> Option<HashSet<PeerId>> {
        let unused = (self.table.len() > MAX_UNUSED).then(|| self.ids_where(Peer::is_unused));
        let unused = unused.filter(|unused| unused.len() > MAX_UNUSED)?;
        Some(unused[..unused.len() - MAX_UNUSED / 2].iter().copied().collect())
    }

    pub fn forget(&mut self, id: PeerId) {
        self.table.remove(&id).map(|peer| self.by_name.remove(peer.name()));
    }
}
