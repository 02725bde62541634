//! The queues in which receives and values wait for each other.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};
use smallvec::SmallVec;

use super::{ANY, Id, PeerId, queue::Queue};

/// One name in one step, for all peers.
pub(super) struct Channel {
    step: u64,
    /// In place if it is short: with many keys, following a pointer is a cache miss.
    edge: SmallVec<[u8; 16]>,
    /// Receives with no value yet, by the peer that they wait for, which may be [`ANY`].
    pub(super) waiting: Queue,
    /// Values that no receive is taking.
    pub(super) arrived: Queue,
    /// The places of [lost](super::lost) ones. They are apart, since most receives from any peer
    /// have no use for them.
    gaps: Option<Box<Queue>>,
    /// Peers whose head value is being taken.
    pub(super) busy: SmallVec<[PeerId; 2]>,
}

#[derive(Default)]
pub(super) struct Channels {
    table: HashTable<Channel>,
    hasher: DefaultHashBuilder,
    /// The newest channel, which stays when it is empty. A loop on one key then neither hashes nor
    /// allocates.
    newest: Option<Channel>,
}

impl Channel {
    #[inline]
    fn is(&self, step: u64, edge: &str) -> bool {
        self.step == step && *self.edge == *edge.as_bytes()
    }

    fn is_empty(&self) -> bool {
        self.waiting.is_empty() && !self.has_queued() && self.busy.is_empty()
    }

    /// The oldest receive that may take a value from `peer` now, and whom it waits for.
    #[inline]
    pub(super) fn next_waiter(&self, peer: PeerId) -> Option<(PeerId, Id)> {
        if self.busy.contains(&peer) {
            return None;
        }
        if let Some(only @ (whom, _)) = self.waiting.only() {
            return (whom == peer || whom == ANY).then_some(only);
        }
        let first = |whom| self.waiting.of_peer(whom).next().map(|id| (whom, id));
        [first(peer), first(ANY)].into_iter().flatten().min_by_key(|&(_, id)| id)
    }

    /// The first value of each peer that has one.
    pub(super) fn heads(&self) -> impl Iterator<Item = (PeerId, Id)> {
        let next = |&(peer, _): &(PeerId, Id)| self.arrived.starting_at(peer + 1).next();
        std::iter::successors(self.arrived.starting_at(0).next(), next)
    }

    #[inline]
    pub(super) fn has_queued(&self) -> bool {
        !self.arrived.is_empty() || self.gaps.is_some()
    }

    #[inline]
    pub(super) fn has_gap(&self, peer: PeerId) -> bool {
        self.gaps.as_ref().is_some_and(|gaps| gaps.of_peer(peer).next().is_some())
    }

    /// The values and gaps of `peer`, in order.
    #[inline]
    pub(super) fn queued(&self, peer: PeerId) -> impl Iterator<Item = Id> {
        let mut values = self.arrived.of_peer(peer).peekable();
        let mut gaps = self.gaps.iter().flat_map(move |gaps| gaps.of_peer(peer)).peekable();
        std::iter::from_fn(move || match values.peek() {
            Some(value) => gaps.next_if(|gap| gap < value).or_else(|| values.next()),
            None => gaps.next(),
        })
    }

    /// Whether what follows the gap at `place` is a value.
    pub(super) fn is_before_a_value(&self, peer: PeerId, place: Id) -> bool {
        let gap = self.gaps.as_ref().and_then(|gaps| gaps.after(peer, place));
        self.arrived.after(peer, place).is_some_and(|value| gap.is_none_or(|gap| value < gap))
    }

    #[inline]
    pub(super) fn enqueue(&mut self, peer: PeerId, place: Id, is_gap: bool) {
        if is_gap { self.gaps.get_or_insert_default() } else { &mut self.arrived }
            .insert((peer, place));
    }

    #[inline]
    pub(super) fn dequeue(&mut self, peer: PeerId, place: Id) {
        self.arrived.remove(&(peer, place));
        self.gaps.take_if(|gaps| {
            gaps.remove(&(peer, place));
            gaps.is_empty()
        });
    }
}

impl Channels {
    #[inline]
    pub(super) fn get(&mut self, step: u64, edge: &str) -> Option<&mut Channel> {
        match &mut self.newest {
            Some(newest) if newest.is(step, edge) => Some(newest),
            _ => self
                .table
                .find_mut(self.hasher.hash_one((step, edge.as_bytes())), |it| it.is(step, edge)),
        }
    }

    #[inline]
    pub(super) fn entry(&mut self, step: u64, edge: &str) -> &mut Channel {
        let Self { table, hasher, newest } = self;
        if !newest.as_ref().is_some_and(|newest| newest.is(step, edge)) {
            let hash = |it: &Channel| hasher.hash_one((it.step, &*it.edge));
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
            let (waiting, arrived, gaps, busy) = Default::default();
            Channel {
                step,
                edge: SmallVec::from_slice(edge.as_bytes()),
                waiting,
                arrived,
                gaps,
                busy,
            }
        })
    }

    /// Forgets the channel if nothing is left in it.
    #[inline]
    pub(super) fn prune(&mut self, step: u64, edge: &str) {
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
    pub(super) fn is_awaited(&mut self, step: u64, edge: &str, peer: PeerId) -> bool {
        self.get(step, edge).is_some_and(|channel| {
            channel.next_waiter(peer).is_some() && channel.arrived.of_peer(peer).next().is_none()
        })
    }

    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        self.table.is_empty() && self.newest.iter().all(Channel::is_empty)
    }
}
