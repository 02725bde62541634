//! The worker's totals and its peers, for an observer.

use std::time::Duration;

use super::View;
use crate::{
    Counters,
    monitor::PeerStatus,
    protocol::{PeerId, session::Peer},
};

/// The lowest is shown first: whether a peer has no work, whether it has no session, and its age.
pub type PeerRank = (bool, bool, PeerId);

impl View<'_> {
    pub fn uptime(&self) -> Duration {
        self.cx.env.now() - self.cx.env.started()
    }

    /// Over all peers that it ever had.
    pub fn totals(&self) -> Counters {
        self.cx.peers.totals()
    }

    fn pending_with(&self, id: PeerId, peer: &Peer) -> usize {
        peer.sends() + self.inbound.count_naming(id)
    }

    /// The peers that are worth showing. The worker is one if it has work with itself, or has had.
    pub fn rank_peers(&self) -> Vec<PeerRank> {
        let ranked = self.cx.peers.iter().filter_map(|(id, peer)| {
            let is_idle = self.pending_with(id, peer) == 0;
            let is_known = match id {
                PeerId::LOCAL => peer.counters().total() != Counters::default(),
                _ => peer.is_known(),
            };
            (is_known || !is_idle).then(|| (is_idle, !peer.has_session(), id))
        });
        ranked.collect()
    }

    /// All but its routes, which its connection has.
    pub fn describe_peer(&self, id: PeerId) -> Option<PeerStatus> {
        let peer = self.cx.peers.get(id)?;
        Some(peer.status(&self.cx.env, self.pending_with(id, peer)))
    }
}
