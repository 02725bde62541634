//! Ids in order, for each peer.

use std::collections::BTreeSet;

use super::{Id, PeerId};

type Entry = (PeerId, Id);

/// An ordered set. Most hold one entry, which takes no allocation.
#[derive(Default)]
pub(super) struct Queue {
    /// Lower than all the `rest`, and `None` only if there are none.
    first: Option<Entry>,
    rest: BTreeSet<Entry>,
}

impl Queue {
    #[inline]
    pub(super) fn insert(&mut self, entry: Entry) {
        let first = self.first.get_or_insert(entry);
        if *first != entry {
            self.rest.insert(entry.max(*first));
            *first = entry.min(*first);
        }
    }

    #[inline]
    pub(super) fn remove(&mut self, entry: &Entry) {
        match self.first == Some(*entry) {
            true => self.first = self.rest.pop_first(),
            false => _ = self.rest.remove(entry),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    /// Its entry, if it has exactly one.
    #[inline]
    pub(super) fn only(&self) -> Option<Entry> {
        self.first.filter(|_| self.rest.is_empty())
    }

    /// The entries of `peer`, and then those of later peers.
    pub(super) fn starting_at(&self, peer: PeerId) -> impl Iterator<Item = Entry> {
        let first = self.first.filter(|&(owner, _)| owner >= peer);
        first.into_iter().chain(self.rest.range((peer, 0)..).copied())
    }

    /// The first id of `peer` that is higher than `id`.
    pub(super) fn after(&self, peer: PeerId, id: Id) -> Option<Id> {
        let first = self.first.filter(|first| *first > (peer, id));
        let next = first.or_else(|| self.rest.range((peer, id + 1)..).next().copied());
        next.filter(|(owner, _)| *owner == peer).map(|(_, id)| id)
    }

    pub(super) fn of_peer(&self, peer: PeerId) -> impl Iterator<Item = Id> {
        self.starting_at(peer).map_while(move |(owner, id)| (owner == peer).then_some(id))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_holds_what_an_ordered_set_does(
            changes in prop::collection::vec((any::<bool>(), (0..3u64, 0..3u64)), 0..40),
        ) {
            let (mut queue, mut set) = (Queue::default(), BTreeSet::new());
            for (inserts, entry) in changes {
                match inserts {
                    true => _ = (queue.insert(entry), set.insert(entry)),
                    false => _ = (queue.remove(&entry), set.remove(&entry)),
                }
                assert_eq!(queue.is_empty(), set.is_empty());
                assert_eq!(queue.only(), set.first().copied().filter(|_| set.len() == 1));
                for peer in 0..4 {
                    assert!(queue.starting_at(peer).eq(set.range((peer, 0)..).copied()));
                    let ids = set.iter().filter(|it| it.0 == peer).map(|it| it.1);
                    assert_eq!(queue.after(peer, 1), ids.clone().find(|id| *id > 1));
                    assert!(queue.of_peer(peer).eq(ids));
                }
            }
        }
    }
}
