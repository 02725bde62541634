//! How much unclaimed memory each live sender has, so that one cannot crowd the others out.

use std::collections::BTreeMap;

use crate::protocol::{IdMap, PeerId, ids::ArrivalId};

#[derive(Default)]
pub struct Shares(IdMap<PeerId, Share>);

#[derive(Default)]
struct Share {
    total: usize,
    /// What each value took when it was announced.
    costs: BTreeMap<ArrivalId, usize>,
}

impl Shares {
    pub fn insert(&mut self, peer: PeerId, id: ArrivalId, cost: usize) {
        let share = self.0.entry(peer).or_default();
        share.total += cost;
        share.costs.insert(id, cost);
    }

    pub fn remove(&mut self, peer: PeerId, id: ArrivalId) {
        if let Some(share) = self.0.get_mut(&peer) {
            share.total -= share.costs.remove(&id).unwrap_or(0);
        }
    }

    pub fn remove_peer(&mut self, peer: PeerId) {
        self.0.remove(&peer);
    }

    /// The values of the sender that has the most, newest first, if that is more than twice what
    /// `peer` would have with `cost` more. Senders with like shares thus leave each other alone.
    pub fn beyond_fair(&self, peer: PeerId, cost: usize) -> impl Iterator<Item = ArrivalId> {
        let own = self.0.get(&peer).map_or(0, |share| share.total) + cost;
        let largest = self.0.iter().max_by_key(|(peer, share)| (share.total, **peer));
        let larger = largest.filter(|(_, share)| share.total > 2 * own);
        larger.into_iter().flat_map(|(_, share)| share.costs.keys().rev().copied())
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.0.values().all(|share| share.costs.is_empty() && share.total == 0)
    }
}
