//! The peers that take part in each step, and so have to hear of its end.
//!
//! A peer takes part once it says that it waits in the step, or is sent a value in it.

use std::collections::BTreeSet;

use crate::protocol::{IdMap, PeerId, steps::StepIndex};

/// Steps that are remembered for one peer. Steps need never end, so past that it hears of every end.
pub const MAX_WATCHED: usize = 1 << 10;

#[derive(Default)]
pub struct Watchers {
    by_step: StepIndex<PeerId>,
    by_peer: IdMap<PeerId, BTreeSet<u64>>,
    of_every_step: BTreeSet<PeerId>,
}

impl Watchers {
    /// `step` must not be over.
    #[inline]
    pub fn insert(&mut self, step: u64, peer: PeerId) {
        if step == 0 || peer == PeerId::LOCAL || self.of_every_step.contains(&peer) {
            return;
        }
        let steps = self.by_peer.entry(peer).or_default();
        if !steps.insert(step) {
            return;
        }
        self.by_step.insert(step, peer);
        if steps.len() > MAX_WATCHED {
            self.forget(peer);
            self.of_every_step.insert(peer);
        }
    }

    /// The step is over. Returns whom to tell.
    pub fn take(&mut self, step: u64) -> Vec<PeerId> {
        let mut peers = self.by_step.within(step..=step);
        for peer in &peers {
            self.by_step.remove(step, *peer);
            self.by_peer.get_mut(peer).map(|steps| steps.remove(&step));
        }
        peers.extend(&self.of_every_step);
        peers
    }

    pub fn forget(&mut self, peer: PeerId) {
        self.of_every_step.remove(&peer);
        for step in self.by_peer.remove(&peer).unwrap_or_default() {
            self.by_step.remove(step, peer);
        }
    }
}
