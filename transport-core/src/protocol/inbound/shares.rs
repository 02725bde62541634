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

    /// The newest values of the sender that has the most, with `needed` bytes together. There are none
    /// unless that has over twice what `peer` would with `cost` more, and keeps about as much.
    pub fn excess(
        &self,
        (peer, cost): (PeerId, usize),
        mut needed: usize,
        may_go: impl Fn(ArrivalId) -> bool,
    ) -> Option<Vec<ArrivalId>> {
        let own = self.0.get(&peer).map_or(0, |share| share.total) + cost;
        let (_, largest) = self.0.iter().max_by_key(|(peer, share)| (share.total, **peer))?;
        (largest.total > own + own.max(needed)).then_some(())?;
        let mut newest = largest.costs.iter().rev().filter(|(id, _)| may_go(**id));
        let mut chosen = Vec::new();
        while needed > 0 {
            let (id, cost) = newest.next()?;
            needed = needed.saturating_sub(*cost);
            chosen.push(*id);
        }
        Some(chosen)
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.0.values().all(|share| share.costs.is_empty() && share.total == 0)
    }
}
