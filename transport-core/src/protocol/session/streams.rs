//! What a session knows of streamed values: which to write, and which keys have a receive waiting.
//!
//! That a receive waits is only a hint. A value that is streamed to no receive is skipped, and stays
//! on offer. So keys are known by their hashes, and may be forgotten.

use std::collections::BTreeSet;

use hashbrown::HashSet;

use super::announcements::hash_key;
use crate::protocol::ids::SendId;

const MAX_KEYS: usize = 1024;

#[derive(Default)]
pub struct Streams {
    /// The largest value that the link streams.
    limit: usize,
    /// Our values that the peer has asked for. The oldest goes first, since that is how receives
    /// take them.
    requested: BTreeSet<SendId>,
    /// The keys on which a receive of the peer's waits for our next value.
    ready: HashSet<u64>,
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

    /// A receive of the peer's waits for our next value on the key with this hash, or no longer does.
    #[inline]
    pub fn set_ready(&mut self, key: u64, is_ready: bool) {
        if is_ready {
            insert_bounded(&mut self.ready, key);
        } else if !self.ready.is_empty() {
            self.ready.remove(&key);
        }
    }

    pub fn is_ready(&self, step: u64, edge: &str) -> bool {
        self.ready.contains(&hash_key(step, edge))
    }

    #[inline]
    pub fn record_seen(&mut self, edge: &str, is_streamable: bool) {
        if is_streamable {
            insert_bounded(&mut self.warm, hash_key(0, edge));
        } else if !self.warm.is_empty() {
            self.warm.remove(&hash_key(0, edge));
        }
    }

    pub fn is_warm(&self, edge: &str) -> bool {
        !self.warm.is_empty() && self.warm.contains(&hash_key(0, edge))
    }
}
