//! Flow control for eager values: how much of the peer's `eager_window` is free.

use crate::protocol::ids::{IdMap, SendId};

pub struct Credit {
    free: usize,
    /// What each value without a verdict has taken.
    taken: IdMap<SendId, usize>,
}

impl Credit {
    pub fn new(window: usize) -> Self {
        Self { free: window, taken: IdMap::default() }
    }

    pub fn covers(&self, cost: usize) -> bool {
        cost <= self.free
    }

    #[inline]
    pub fn take(&mut self, send: SendId, cost: usize) {
        self.free -= cost;
        self.taken.insert(send, cost);
    }

    #[inline]
    pub fn give_back(&mut self, send: SendId) {
        self.free += self.taken.remove(&send).unwrap_or(0);
    }
}
