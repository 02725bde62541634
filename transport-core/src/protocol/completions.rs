//! The receive that has ended last on each key.
//!
//! The machine ends the receives of a key in order, but their slots are filled after the lock is
//! released, and one thread may overtake another there. So each is told which to follow.

use std::{
    hash::BuildHasher,
    sync::{Arc, Weak},
};

use foldhash::fast::FixedState;
use hashbrown::HashMap;

use super::{Slot, outcome::Origin};

const MIN_SWEEP: usize = 64;

#[derive(Default)]
pub struct Completions {
    /// By the hash of a key. Weak, since a slot may hold a user's memory.
    latest: HashMap<u64, Weak<Slot>>,
    /// The size at which slots that nobody holds are forgotten.
    sweep_at: usize,
}

impl Completions {
    /// Records the slot of a receive that has ended, and returns the one before it if that is still held.
    #[inline]
    pub fn record(
        &mut self,
        Origin { key, place }: &Origin,
        slot: &Arc<Slot>,
    ) -> Option<Weak<Slot>> {
        let is_held = |it: &Weak<Slot>| it.strong_count() > 0;
        if self.latest.len() > self.sweep_at {
            self.latest.retain(|_, it| is_held(it));
            self.sweep_at = MIN_SWEEP.max(2 * self.latest.len());
            self.latest.shrink_to(2 * self.sweep_at);
        }
        let hash = FixedState::default().hash_one((place.peer, place.step, key.edge()));
        self.latest.insert(hash, Arc::downgrade(slot)).filter(is_held)
    }
}
