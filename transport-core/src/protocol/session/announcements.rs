//! Counts of announced values, which show whether a receive's request has crossed one on its way.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;

const BUCKETS: usize = 64;

/// The same in every run, so that a simulated history can be replayed.
#[inline]
pub fn hash_key(step: u64, edge: &str) -> u64 {
    FixedState::default().hash_one((step, edge))
}

pub struct Announcements {
    /// Values that we have announced, and that the peer has.
    ours: u64,
    theirs: u64,
    /// For keys by hash, the count of ours up to their latest.
    latest: [u64; BUCKETS],
}

impl Default for Announcements {
    fn default() -> Self {
        Self { ours: 0, theirs: 0, latest: [0; BUCKETS] }
    }
}

impl Announcements {
    #[inline]
    pub fn record_ours(&mut self, key: u64) {
        self.ours += 1;
        self.latest[key as usize % BUCKETS] = self.ours;
    }

    #[inline]
    pub fn record_theirs(&mut self) {
        self.theirs += 1;
    }

    /// How many of the peer's we have seen.
    pub fn seen(&self) -> u64 {
        self.theirs
    }

    /// Whether a peer that had `seen` this many of ours knew of every value on this key. Keys share
    /// their counts, so it may say no when it did.
    pub fn were_seen(&self, key: u64, seen: u64) -> bool {
        self.latest[key as usize % BUCKETS] <= seen
    }
}
