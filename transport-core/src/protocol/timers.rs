//! When each peer next needs a tick, so that a tick visits no other.

use std::{collections::BTreeSet, time::Instant};

use super::{IdMap, PeerId};

#[derive(Default)]
pub struct PeerTimers {
    due: IdMap<PeerId, Instant>,
    in_order: BTreeSet<(Instant, PeerId)>,
}

impl PeerTimers {
    /// An earlier time of the peer's stays.
    pub fn set(&mut self, peer: PeerId, at: Instant) {
        let due = self.due.entry(peer).or_insert(at);
        self.in_order.remove(&(*due, peer));
        *due = at.min(*due);
        self.in_order.insert((*due, peer));
    }

    pub fn earliest(&self) -> Option<Instant> {
        self.in_order.first().map(|&(at, _)| at)
    }

    pub fn take_due(&mut self, now: Instant) -> Vec<PeerId> {
        let mut peers = Vec::new();
        while self.earliest().is_some_and(|at| at <= now)
            && let Some((_, peer)) = self.in_order.pop_first()
        {
            self.due.remove(&peer);
            peers.push(peer);
        }
        peers
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::protocol::ids::Id;

    #[test]
    fn only_peers_that_are_due_are_taken_and_each_once() {
        let (mut timers, start) = (PeerTimers::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        for (peer, seconds) in [(1, 5), (2, 2), (1, 1), (3, 9), (2, 7)] {
            timers.set(PeerId::new(peer), at(seconds));
        }
        assert_eq!(timers.take_due(at(8)), [1, 2].map(PeerId::new));
        assert_eq!((timers.earliest(), timers.due.len()), (Some(at(9)), 1));
    }
}
