//! Ids, and tables by id.

use std::{
    cmp::Ordering,
    hash::{BuildHasher, Hash, Hasher},
};

use hashbrown::{DefaultHashBuilder, HashMap};
use serde::{Deserialize, Serialize};

/// A number of one kind. A worker takes all of its own from one counter, so later ones are higher.
pub trait Id: Copy + Ord + Hash {
    const MIN: Self;
    const MAX: Self;

    fn new(number: u64) -> Self;
    fn number(self) -> u64;
}

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(u64);

        impl Id for $name {
            const MIN: Self = Self(0);
            const MAX: Self = Self(u64::MAX);

            #[inline]
            fn new(number: u64) -> Self {
                Self(number)
            }

            #[inline]
            fn number(self) -> u64 {
                self.0
            }
        }
    )*};
}

ids! {
    PeerId,
    /// A send, or the answer to a fetch. The sender chooses it, and both sides use it.
    SendId,
    /// A receive or a fetch. A publisher knows a fetch by it.
    ReceiveId,
    PublicationId,
    /// A value that a peer has announced. It is also the value's place in its queue.
    ArrivalId,
    /// A peer's fetch that waits for its version.
    RequestId,
    /// A transfer. The receiver chooses it, and both sides use it.
    TransferId,
    /// The sender's half of a transfer.
    ServeId,
    /// A value's place among those of all senders.
    Turn,
    /// Random. It tells a link from the earlier ones of its session, and both sides know it.
    Epoch,
    /// The epoch of the session's first link.
    SessionId,
}

impl PeerId {
    /// The worker itself.
    pub const LOCAL: Self = Self(0);
}

impl Epoch {
    pub fn from_random(bytes: [u8; 8]) -> Self {
        Self(u64::from_le_bytes(bytes))
    }

    /// The id of a session that begins with this link.
    pub fn first_of_session(self) -> SessionId {
        SessionId(self.0)
    }
}

/// What a caller has started. The oldest sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OperationId {
    Send(SendId),
    Receive(ReceiveId),
    Publication(PublicationId),
}

impl OperationId {
    pub fn number(self) -> u64 {
        match self {
            Self::Send(SendId(number))
            | Self::Receive(ReceiveId(number))
            | Self::Publication(PublicationId(number)) => number,
        }
    }
}

impl Ord for OperationId {
    fn cmp(&self, other: &Self) -> Ordering {
        self.number().cmp(&other.number())
    }
}

impl PartialOrd for OperationId {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// The driver's task for one half of a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TaskId {
    Serve(ServeId),
    Receive(TransferId),
}

/// The ids of a table's entries that `chosen` picks, oldest first, so that no order depends on
/// hashing.
pub fn ids_where<K: Id, T>(table: &IdMap<K, T>, mut chosen: impl FnMut(&T) -> bool) -> Vec<K> {
    let mut ids = Vec::from_iter(table.iter().filter(|(_, it)| chosen(it)).map(|(&id, _)| id));
    ids.sort_unstable();
    ids
}

/// Our id for each thing that a peer has named with an id of its own.
pub struct RemoteIds<Theirs, Ours>(IdMap<PeerId, IdMap<Theirs, Ours>>);

impl<Theirs, Ours> Default for RemoteIds<Theirs, Ours> {
    fn default() -> Self {
        Self(IdMap::default())
    }
}

impl<Theirs: Id, Ours: Id> RemoteIds<Theirs, Ours> {
    pub fn get(&self, peer: PeerId, theirs: Theirs) -> Option<Ours> {
        self.0.get(&peer)?.get(&theirs).copied()
    }

    /// Says whether the peer's id was free. If not, nothing changes.
    pub fn insert(&mut self, peer: PeerId, theirs: Theirs, ours: Ours) -> bool {
        self.0.entry(peer).or_default().try_insert(theirs, ours).is_ok()
    }

    pub fn remove(&mut self, peer: PeerId, theirs: Theirs) {
        self.0.get_mut(&peer).map(|ids| ids.remove(&theirs));
    }

    /// Forgets all of a peer's ids, and returns ours, oldest first.
    pub fn take_all(&mut self, peer: PeerId) -> Vec<Ours> {
        let mut ours = Vec::from_iter(self.0.remove(&peer).unwrap_or_default().into_values());
        ours.sort_unstable();
        ours
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.0.values().all(IdMap::is_empty)
    }
}

/// Ids that differ only in this many low bits hash to the same part of a table.
const NEAR: u32 = 3;

pub type IdMap<K, T> = HashMap<K, T, Neighbours>;

/// Operations mostly end in the order of their ids. This hash keeps neighbours on one cache line,
/// and is still random, since a peer chooses some ids.
#[derive(Clone, Default)]
pub struct Neighbours {
    random: DefaultHashBuilder,
    id: u64,
}

impl BuildHasher for Neighbours {
    type Hasher = Self;

    #[inline]
    fn build_hasher(&self) -> Self {
        self.clone()
    }
}

impl Hasher for Neighbours {
    fn write(&mut self, bytes: &[u8]) {
        self.id = self.random.hash_one((self.id, bytes));
    }

    #[inline]
    fn write_u64(&mut self, id: u64) {
        self.id = id;
    }

    #[inline]
    fn finish(&self) -> u64 {
        // The table takes its position from the lowest bits, and tells entries apart by the highest.
        let last = self.id % (1 << NEAR);
        self.random.hash_one(self.id >> NEAR) ^ last ^ last.rotate_right(NEAR)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn neighbours_lie_together_and_are_told_apart_and_others_are_scattered() {
        let hash = Neighbours::default();
        let distinct = |step: u64, count: u64, part: fn(u64) -> u64| {
            (0..count).map(|i| part(hash.hash_one(i * step))).collect::<HashSet<_>>().len()
        };
        assert_eq!(distinct(1, 8, |hash| (hash & 0xffff) >> NEAR), 1);
        assert_eq!(distinct(1, 8, |hash| hash & 0xffff), 8);
        assert_eq!(distinct(1, 8, |hash| hash >> 57), 8);
        assert!(distinct(1 << 16, 1000, |hash| hash & 0xffff) > 100);
    }
}
