//! The table of receives and fetches.

use std::ops::{Index, RangeInclusive};

use super::receive::Receive;
use crate::protocol::{
    IdMap, PeerId,
    ids::{ReceiveId, ids_where},
    steps::StepIndex,
};

#[derive(Default)]
pub struct Receives {
    table: IdMap<ReceiveId, Box<Receive>>,
    by_step: StepIndex<ReceiveId>,
    by_peer: IdMap<PeerId, OfPeer>,
    /// The peer whose value each receive from any peer is taking.
    senders: IdMap<ReceiveId, PeerId>,
}

/// It stays when it is empty, so that a loop of receives allocates nothing.
#[derive(Default)]
struct OfPeer {
    named: IdMap<ReceiveId, ()>,
    from_any: IdMap<ReceiveId, ()>,
}

impl OfPeer {
    fn is_empty(&self) -> bool {
        self.named.is_empty() && self.from_any.is_empty()
    }
}

impl Index<ReceiveId> for Receives {
    type Output = Receive;

    fn index(&self, id: ReceiveId) -> &Receive {
        &self.table[&id]
    }
}

impl Receives {
    #[inline]
    pub fn insert(&mut self, id: ReceiveId, receive: Box<Receive>) {
        self.by_step.insert(receive.operation().step(), id);
        if let Some(peer) = receive.operation().peer() {
            self.by_peer.entry(peer).or_default().named.insert(id, ());
        }
        self.table.insert(id, receive);
    }

    /// A receive from any peer has begun to take a value of `peer`.
    pub fn set_sender(&mut self, id: ReceiveId, peer: PeerId) {
        self.senders.insert(id, peer);
        self.by_peer.entry(peer).or_default().from_any.insert(id, ());
    }

    #[inline]
    pub fn remove(&mut self, id: ReceiveId) -> Option<Box<Receive>> {
        let receive = self.table.remove(&id)?;
        self.by_step.remove(receive.operation().step(), id);
        if let Some(peer) = receive.operation().peer() {
            self.by_peer.get_mut(&peer).map(|it| it.named.remove(&id));
        } else if let Some(peer) = self.senders.remove(&id) {
            self.by_peer.get_mut(&peer).map(|it| it.from_any.remove(&id));
        }
        Some(receive)
    }

    #[inline]
    pub fn get(&self, id: ReceiveId) -> Option<&Receive> {
        self.table.get(&id).map(|it| &**it)
    }

    pub fn get_mut(&mut self, id: ReceiveId) -> Option<&mut Receive> {
        self.table.get_mut(&id).map(|it| &mut **it)
    }

    pub fn len(&self) -> usize {
        self.table.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Receive> {
        self.table.values().map(|it| &**it)
    }

    pub fn ids(&self) -> impl Iterator<Item = ReceiveId> {
        self.table.keys().copied()
    }

    pub fn ids_where(&self, mut chosen: impl FnMut(&Receive) -> bool) -> Vec<ReceiveId> {
        ids_where(&self.table, |it| chosen(it))
    }

    /// Those that name `peer` or are taking its value, and that `chosen` picks, oldest first.
    pub fn of_peer(
        &self,
        peer: PeerId,
        mut chosen: impl FnMut(&Receive) -> bool,
    ) -> Vec<ReceiveId> {
        let ids = self.by_peer.get(&peer).into_iter();
        let ids = ids.flat_map(|it| it.named.keys().chain(it.from_any.keys()));
        let mut ids = Vec::from_iter(ids.copied().filter(|id| chosen(&self[*id])));
        ids.sort_unstable();
        ids
    }

    pub fn has_any_of(&self, peer: PeerId) -> bool {
        self.by_peer.get(&peer).is_some_and(|it| !it.is_empty())
    }

    pub fn count_naming(&self, peer: PeerId) -> usize {
        self.by_peer.get(&peer).map_or(0, |it| it.named.len())
    }

    /// Frees the room that is kept for a peer's receives, unless it has some.
    pub fn shrink(&mut self, peer: PeerId) {
        if !self.has_any_of(peer) {
            self.by_peer.remove(&peer);
        }
    }

    pub fn in_steps(&self, steps: RangeInclusive<u64>) -> Vec<ReceiveId> {
        self.by_step.within(steps)
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        let is_unindexed = self.senders.is_empty() && self.by_peer.values().all(OfPeer::is_empty);
        self.table.is_empty() && self.by_step.is_empty() && is_unindexed
    }
}
