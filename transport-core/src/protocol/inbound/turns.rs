//! The values that wait on one key, and the order in which their senders take turns.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::{
        Bound::{Excluded, Unbounded},
        Deref,
    },
};

use super::peer_queue::PeerQueue;
use crate::protocol::{
    PeerId,
    ids::{ArrivalId, Id, Turn},
};

#[derive(Default)]
pub struct ValueQueue {
    values: PeerQueue<PeerId, ArrivalId>,
    /// Only a key with receives from any peer needs this, and only until it is empty.
    turns: Option<Box<Turns>>,
}

#[derive(Default)]
struct Turns {
    /// The turn of each sender's first value.
    heads: BTreeSet<(Turn, PeerId)>,
    /// The values that have lost the turn that they came with.
    moved: BTreeMap<ArrivalId, Turn>,
}

fn first_turn(id: ArrivalId) -> Turn {
    Turn::new(id.number())
}

impl Turns {
    fn of(values: &PeerQueue<PeerId, ArrivalId>) -> Box<Self> {
        let heads = values.heads().map(|(peer, id)| (first_turn(id), peer)).collect();
        Box::new(Self { heads, moved: BTreeMap::new() })
    }

    fn head(&self, values: &PeerQueue<PeerId, ArrivalId>, peer: PeerId) -> Option<(Turn, PeerId)> {
        let id = values.of_peer(peer).next()?;
        Some((self.moved.get(&id).copied().unwrap_or(first_turn(id)), peer))
    }
}

impl Deref for ValueQueue {
    type Target = PeerQueue<PeerId, ArrivalId>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.values
    }
}

impl ValueQueue {
    #[inline]
    pub fn insert(&mut self, entry: (PeerId, ArrivalId)) {
        match self.turns {
            None => self.values.insert(entry),
            Some(_) => self.change(entry.0, |values, _| values.insert(entry)),
        }
    }

    #[inline]
    pub fn remove(&mut self, entry @ (peer, id): (PeerId, ArrivalId)) {
        if self.turns.is_none() {
            return self.values.remove(entry);
        }
        self.change(peer, |values, turns| {
            values.remove(entry);
            turns.moved.remove(&id);
        });
        self.turns.take_if(|_| self.values.is_empty());
    }

    /// Gives a value that is in the queue its turn.
    pub fn set_turn(&mut self, (peer, id): (PeerId, ArrivalId), turn: Turn) {
        if turn != first_turn(id) {
            self.change(peer, |_, turns| _ = turns.moved.insert(id, turn));
        }
    }

    fn change(
        &mut self,
        peer: PeerId,
        change: impl FnOnce(&mut PeerQueue<PeerId, ArrivalId>, &mut Turns),
    ) {
        let turns = self.turns.get_or_insert_with(|| Turns::of(&self.values));
        turns.head(&self.values, peer).map(|head| turns.heads.remove(&head));
        change(&mut self.values, turns);
        turns.heads.extend(turns.head(&self.values, peer));
    }

    /// The sender whose turn comes next after `last`, or first.
    pub fn next_in_turn(&mut self, last: Option<(Turn, PeerId)>) -> Option<(Turn, PeerId)> {
        if self.turns.is_none() && (self.values.is_empty() || self.values.only().is_some()) {
            let only = self.values.only().map(|(peer, id)| (first_turn(id), peer));
            return only.filter(|only| Some(*only) > last);
        }
        let turns = self.turns.get_or_insert_with(|| Turns::of(&self.values));
        turns.heads.range((last.map_or(Unbounded, Excluded), Unbounded)).next().copied()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn senders_come_in_the_order_of_their_first_values_turns(
            changes in prop::collection::vec((0..4u8, 0..9u64), 0..60),
        ) {
            let (mut queue, mut model) = (ValueQueue::default(), BTreeMap::new());
            for (late, (change, id)) in (100..).map(Turn::new).zip(changes) {
                let entry = (PeerId::new(id % 3), ArrivalId::new(id));
                match (change, model.contains_key(&entry)) {
                    (0 | 1, false) => _ = (queue.insert(entry), model.insert(entry, Turn::new(id))),
                    (0, true) => _ = (queue.set_turn(entry, late), model.insert(entry, late)),
                    (1 | 2, _) => _ = (queue.remove(entry), model.remove(&entry)),
                    _ => {
                        let head = |peer| model.iter().find(|it| it.0.0 == PeerId::new(peer));
                        let heads = (0..3).filter_map(head).map(|(entry, turn)| (*turn, entry.0));
                        let first = queue.next_in_turn(None);
                        let found = std::iter::successors(first, |it| queue.next_in_turn(Some(*it)));
                        assert!(found.eq(BTreeSet::from_iter(heads)));
                    }
                }
            }
        }
    }
}
