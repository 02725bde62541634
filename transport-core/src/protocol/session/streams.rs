//! What a session knows of streamed values: which to write, and which keys have a receive waiting.
//!
//! That a receive waits is only a hint. A value that is streamed to no receive is skipped, and stays
//! on offer. So keys are known by their hashes, and may be forgotten.

use std::{collections::BTreeSet, hash::BuildHasher};

use hashbrown::{DefaultHashBuilder, HashSet};

use crate::protocol::ids::SendId;

const BUCKETS: usize = 32;
const MAX_KEYS: usize = 1024;

#[derive(Default)]
pub struct Streams {
    /// The largest value that the link streams.
    limit: usize,
    /// Our values that the peer has asked for. The oldest goes first, since that is how receives
    /// take them.
    requested: BTreeSet<SendId>,
    hasher: DefaultHashBuilder,
    /// The keys on which a receive of the peer's waits for our next value.
    ready: HashSet<u64>,
    /// Values that we have announced, and that the peer has.
    announced: u64,
    seen: u64,
    /// For keys by hash, the count of announcements up to their latest.
    latest: [u64; BUCKETS],
    /// The edges whose last value from the peer could be streamed, whatever its step.
    warm: HashSet<u64>,
}

fn insert_bounded(keys: &mut HashSet<u64>, key: u64) {
    if keys.len() == MAX_KEYS {
        keys.clear();
    }
    keys.insert(key);
}

impl Streams {
    /// Requests last as long as their link.
    pub fn relink(&mut self, limit: usize) {
        self.limit = limit;
        self.requested.clear();
        self.ready.clear();
    }

    #[inline]
    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn request(&mut self, send: SendId) {
        self.requested.insert(send);
    }

    pub fn withdraw(&mut self, send: SendId) {
        self.requested.remove(&send);
    }

    #[inline]
    pub fn has_requests(&self) -> bool {
        !self.requested.is_empty()
    }

    pub fn next_request(&mut self) -> Option<SendId> {
        self.requested.pop_first()
    }

    /// A receive waits on this key, or no longer does, at a peer that had `seen` this many values.
    pub fn on_ready(&mut self, (step, edge): (u64, &str), seen: Option<u64>) {
        let key = self.hasher.hash_one((step, edge));
        // Otherwise the receive may be for a value that is on its way, and then it asks for that.
        match seen.is_some_and(|seen| self.latest[key as usize % BUCKETS] <= seen) {
            true => insert_bounded(&mut self.ready, key),
            false => _ = self.ready.remove(&key),
        }
    }

    pub fn is_ready(&self, step: u64, edge: &str) -> bool {
        self.ready.contains(&self.hasher.hash_one((step, edge)))
    }

    #[inline]
    pub fn record_announced(&mut self, step: u64, edge: &str) {
        let key = self.hasher.hash_one((step, edge));
        self.announced += 1;
        self.latest[key as usize % BUCKETS] = self.announced;
        if !self.ready.is_empty() {
            self.ready.remove(&key);
        }
    }

    #[inline]
    pub fn record_seen(&mut self, edge: &str, is_streamable: bool) {
        self.seen += 1;
        if is_streamable {
            insert_bounded(&mut self.warm, self.hasher.hash_one(edge));
        } else if !self.warm.is_empty() {
            self.warm.remove(&self.hasher.hash_one(edge));
        }
    }

    pub fn seen(&self) -> u64 {
        self.seen
    }

    pub fn is_warm(&self, edge: &str) -> bool {
        !self.warm.is_empty() && self.warm.contains(&self.hasher.hash_one(edge))
    }
}
