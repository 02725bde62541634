//! The queues in which receives and values wait for each other: one for each name in each step.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};
use smallvec::SmallVec;

use super::{peer_queue::PeerQueue, turns::ValueQueue};
use crate::protocol::{
    PeerId,
    ids::{ArrivalId, ReceiveId, Turn},
};

/// A receive that has no value yet, with the peer that it waits for. `None` is any peer.
pub type Waiter = (Option<PeerId>, ReceiveId);

/// One name in one step, for all peers.
pub struct KeyQueue {
    step: u64,
    /// In place if it is short: with many keys, following a pointer is a cache miss.
    edge: SmallVec<[u8; 16]>,
    waiting: PeerQueue<Option<PeerId>, ReceiveId>,
    /// Values that no receive is taking.
    values: ValueQueue,
    /// The places of lost values. They are apart, since most receives from any peer have no use for
    /// them.
    gaps: Option<Box<PeerQueue<PeerId, ArrivalId>>>,
    /// Peers whose head value is being taken, and that value.
    busy: SmallVec<[(PeerId, ArrivalId); 1]>,
}

#[derive(Default)]
pub struct KeyQueues {
    table: HashTable<KeyQueue>,
    hasher: DefaultHashBuilder,
    /// The newest queue, which stays when it is empty. A loop on one key then neither hashes nor
    /// allocates.
    newest: Option<KeyQueue>,
}

impl KeyQueue {
    #[inline]
    fn is(&self, step: u64, edge: &str) -> bool {
        self.step == step && *self.edge == *edge.as_bytes()
    }

    fn is_empty(&self) -> bool {
        self.waiting.is_empty() && !self.has_queued() && self.busy.is_empty()
    }

    #[inline]
    pub fn add_waiter(&mut self, waiter: Waiter) {
        self.waiting.insert(waiter);
    }

    #[inline]
    pub fn remove_waiter(&mut self, waiter: Waiter) {
        self.waiting.remove(waiter);
    }

    /// The receives that wait for just this peer, or for any, oldest first.
    pub fn waiters(&self, peer: Option<PeerId>) -> impl Iterator<Item = ReceiveId> {
        self.waiting.of_peer(peer)
    }

    /// The oldest receive that may take a value from `peer` now.
    #[inline]
    pub fn next_waiter(&self, peer: PeerId) -> Option<Waiter> {
        if self.is_busy(peer) {
            return None;
        }
        if let Some(only @ (whom, _)) = self.waiting.only() {
            return whom.is_none_or(|whom| whom == peer).then_some(only);
        }
        let first = |whom| self.waiters(whom).next().map(|id| (whom, id));
        [first(Some(peer)), first(None)].into_iter().flatten().min_by_key(|&(_, id)| id)
    }

    /// The first value of each peer that has one.
    pub fn heads(&self) -> impl Iterator<Item = (PeerId, ArrivalId)> {
        self.values.heads()
    }

    /// See [`ValueQueue::next_in_turn`].
    pub fn next_in_turn(&mut self, last: Option<(Turn, PeerId)>) -> Option<(Turn, PeerId)> {
        self.values.next_in_turn(last)
    }

    /// See [`ValueQueue::set_turn`].
    pub fn set_turn(&mut self, peer: PeerId, id: ArrivalId, turn: Turn) {
        self.values.set_turn((peer, id), turn);
    }

    /// Whether any peer has a value or a gap here.
    #[inline]
    pub fn has_queued(&self) -> bool {
        !self.values.is_empty() || self.gaps.is_some()
    }

    pub fn has_value(&self, peer: PeerId) -> bool {
        self.values.of_peer(peer).next().is_some()
    }

    /// Whether a new value from `peer` would overtake neither a value of any peer nor a gap of its own.
    #[inline]
    pub fn is_clear_for(&self, peer: PeerId) -> bool {
        self.values.is_empty()
            && self.gaps.as_ref().is_none_or(|gaps| gaps.of_peer(peer).next().is_none())
    }

    /// The values and gaps of `peer`, in order.
    #[inline]
    pub fn queued(&self, peer: PeerId) -> impl Iterator<Item = ArrivalId> {
        let mut values = self.values.of_peer(peer).peekable();
        let mut gaps = self.gaps.iter().flat_map(move |gaps| gaps.of_peer(peer)).peekable();
        std::iter::from_fn(move || match values.peek() {
            Some(value) => gaps.next_if(|gap| gap < value).or_else(|| values.next()),
            None => gaps.next(),
        })
    }

    pub fn gaps(&self, peer: PeerId) -> impl Iterator<Item = ArrivalId> {
        self.gaps.iter().flat_map(move |gaps| gaps.of_peer(peer))
    }

    /// Whether what follows this gap is a value.
    pub fn is_before_a_value(&self, peer: PeerId, gap: ArrivalId) -> bool {
        let next_gap = self.gaps.as_ref().and_then(|gaps| gaps.after(peer, gap));
        self.values.after(peer, gap).is_some_and(|value| next_gap.is_none_or(|gap| value < gap))
    }

    #[inline]
    pub fn enqueue(&mut self, peer: PeerId, id: ArrivalId, is_gap: bool) {
        match is_gap {
            true => self.gaps.get_or_insert_default().insert((peer, id)),
            false => self.values.insert((peer, id)),
        }
    }

    #[inline]
    pub fn dequeue(&mut self, peer: PeerId, id: ArrivalId) {
        self.values.remove((peer, id));
        self.gaps.take_if(|gaps| {
            gaps.remove((peer, id));
            gaps.is_empty()
        });
    }

    /// Takes both out of the queue. Until [`end_taking`](Self::end_taking), no other receive gets a
    /// value of this peer.
    pub fn begin_taking(&mut self, waiter: Waiter, peer: PeerId, id: ArrivalId) {
        self.remove_waiter(waiter);
        self.dequeue(peer, id);
        self.busy.push((peer, id));
    }

    pub fn end_taking(&mut self, id: ArrivalId) {
        self.busy.retain(|(_, taken)| *taken != id);
    }

    #[inline]
    pub fn is_busy(&self, peer: PeerId) -> bool {
        self.taken_from(peer).is_some()
    }

    /// The value of `peer` that a receive is taking.
    #[inline]
    pub fn taken_from(&self, peer: PeerId) -> Option<ArrivalId> {
        self.busy.iter().find(|(busy, _)| *busy == peer).map(|&(_, id)| id)
    }
}

impl KeyQueues {
    #[inline]
    pub fn get(&mut self, step: u64, edge: &str) -> Option<&mut KeyQueue> {
        match &mut self.newest {
            Some(newest) if newest.is(step, edge) => Some(newest),
            _ => self
                .table
                .find_mut(self.hasher.hash_one((step, edge.as_bytes())), |it| it.is(step, edge)),
        }
    }

    #[inline]
    pub fn entry(&mut self, step: u64, edge: &str) -> &mut KeyQueue {
        let Self { table, hasher, newest } = self;
        if !newest.as_ref().is_some_and(|newest| newest.is(step, edge)) {
            let hash = |it: &KeyQueue| hasher.hash_one((it.step, &*it.edge));
            let table = match table
                .find_entry(hasher.hash_one((step, edge.as_bytes())), |it| it.is(step, edge))
            {
                Ok(found) => return found.into_mut(),
                Err(absent) => absent.into_table(),
            };
            if let Some(older) = newest.take().filter(|older| !older.is_empty()) {
                table.insert_unique(hash(&older), older, hash);
            }
        }
        newest.get_or_insert_with(|| {
            let (waiting, values, gaps, busy) = Default::default();
            let edge = SmallVec::from_slice(edge.as_bytes());
            KeyQueue { step, edge, waiting, values, gaps, busy }
        })
    }

    /// Forgets the queue if nothing is left in it.
    #[inline]
    pub fn prune(&mut self, step: u64, edge: &str) {
        if !self.table.is_empty()
            && let Ok(entry) = self
                .table
                .find_entry(self.hasher.hash_one((step, edge.as_bytes())), |it| it.is(step, edge))
            && entry.get().is_empty()
        {
            entry.remove();
        }
    }

    /// Whether a receive is waiting for just the next value that `peer` announces.
    pub fn is_awaited(&mut self, step: u64, edge: &str, peer: PeerId) -> bool {
        self.get(step, edge).is_some_and(|it| it.next_waiter(peer).is_some() && !it.has_value(peer))
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.table.is_empty() && self.newest.iter().all(KeyQueue::is_empty)
    }
}
