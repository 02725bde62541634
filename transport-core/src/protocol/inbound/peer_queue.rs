//! Ids in order, for each peer.

use std::{
    collections::BTreeSet,
    ops::Bound::{Excluded, Unbounded},
};

use crate::protocol::ids::Id;

/// An ordered set of a peer `P` and an id. Most hold one entry, which takes no allocation.
pub struct PeerQueue<P, K> {
    /// Lower than all the `rest`, and `None` only if there are none.
    first: Option<(P, K)>,
    rest: BTreeSet<(P, K)>,
}

impl<P, K> Default for PeerQueue<P, K> {
    fn default() -> Self {
        Self { first: None, rest: BTreeSet::new() }
    }
}

impl<P: Copy + Ord, K: Id> PeerQueue<P, K> {
    #[inline]
    pub fn insert(&mut self, entry: (P, K)) {
        let first = self.first.get_or_insert(entry);
        if *first != entry {
            self.rest.insert(entry.max(*first));
            *first = entry.min(*first);
        }
    }

    #[inline]
    pub fn remove(&mut self, entry: (P, K)) {
        match self.first == Some(entry) {
            true => self.first = self.rest.pop_first(),
            false => _ = self.rest.remove(&entry),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    /// Its entry, if it has exactly one.
    #[inline]
    pub fn only(&self) -> Option<(P, K)> {
        self.first.filter(|_| self.rest.is_empty())
    }

    fn next(&self, entry: (P, K)) -> Option<(P, K)> {
        let first = self.first.filter(|first| *first > entry);
        first.or_else(|| self.rest.range((Excluded(entry), Unbounded)).next().copied())
    }

    /// The first entry of each peer.
    pub fn heads(&self) -> impl Iterator<Item = (P, K)> {
        std::iter::successors(self.first, |&(peer, _)| self.next((peer, K::MAX)))
    }

    /// The first id of `peer` that is higher than `id`.
    pub fn after(&self, peer: P, id: K) -> Option<K> {
        self.next((peer, id)).filter(|(owner, _)| *owner == peer).map(|(_, id)| id)
    }

    pub fn of_peer(&self, peer: P) -> impl Iterator<Item = K> {
        let first = self.first.filter(|&(owner, _)| owner >= peer);
        let entries = first.into_iter().chain(self.rest.range((peer, K::MIN)..).copied());
        entries.map_while(move |(owner, id)| (owner == peer).then_some(id))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::protocol::ids::ArrivalId;

    proptest! {
        #[test]
        fn it_holds_what_an_ordered_set_does(
            changes in prop::collection::vec((any::<bool>(), (0..3u64, 0..3u64)), 0..40),
        ) {
            let (mut queue, mut set) = (PeerQueue::default(), BTreeSet::new());
            for (inserts, (peer, id)) in changes {
                let (entry, one) = ((peer, ArrivalId::new(id)), ArrivalId::new(1));
                match inserts {
                    true => _ = (queue.insert(entry), set.insert(entry)),
                    false => _ = (queue.remove(entry), set.remove(&entry)),
                }
                assert_eq!(queue.is_empty(), set.is_empty());
                assert_eq!(queue.only(), set.first().copied().filter(|_| set.len() == 1));
                let heads = (0..4).filter_map(|peer| set.iter().find(|it| it.0 == peer).copied());
                assert!(queue.heads().eq(heads));
                for peer in 0..4 {
                    let ids = set.iter().filter(|it| it.0 == peer).map(|it| it.1);
                    assert_eq!(queue.after(peer, one), ids.clone().find(|id| *id > one));
                    assert!(queue.of_peer(peer).eq(ids));
                }
            }
        }
    }
}
