//! Rates, from two looks at one worker.

use std::time::Duration;

use tensorlane::Counters;
use transport_core::monitor::{PeerStatus, Status};

/// A status, and the one before it.
pub(super) struct Sample {
    now: Status,
    /// `None` if the worker has restarted since, and so counts from zero.
    before: Option<Status>,
}

/// Each for one second.
#[derive(Clone, Copy)]
pub(super) struct Rates {
    pub(super) sent: f64,
    pub(super) sent_bytes: f64,
    pub(super) received: f64,
    pub(super) received_bytes: f64,
    pub(super) errors: f64,
}

impl Sample {
    pub(super) fn new(before: Status, now: Status) -> Self {
        Self { before: Some(before).filter(|it| it.incarnation == now.incarnation), now }
    }

    pub(super) fn status(&self) -> &Status {
        &self.now
    }

    pub(super) fn into_status(self) -> Status {
        self.now
    }

    /// By the worker's own clock, so a slow network does not skew it.
    pub(super) fn interval(&self) -> Duration {
        self.now.uptime.saturating_sub(self.before.as_ref().map_or(Duration::ZERO, |it| it.uptime))
    }

    pub(super) fn rates(&self) -> Rates {
        self.between(self.before.as_ref().map(|it| it.totals), self.now.totals)
    }

    /// `None` if the peer may have been left out before.
    pub(super) fn rates_of(&self, peer: &PeerStatus) -> Option<Rates> {
        let before = self.before.iter().flat_map(|it| &it.peers).find(|it| it.name == peer.name);
        let was_whole = self.before.as_ref().is_none_or(|it| it.peers_left_out == 0);
        (before.is_some() || was_whole)
            .then(|| self.between(before.map(|it| it.counters), peer.counters))
    }

    fn between(&self, before: Option<Counters>, now: Counters) -> Rates {
        let (before, seconds) =
            (before.unwrap_or_default(), self.interval().as_secs_f64().max(1e-6));
        // A peer that was removed has started again from zero.
        let rate = |of: fn(Counters) -> u64| {
            of(now).checked_sub(of(before)).unwrap_or(of(now)) as f64 / seconds
        };
        Rates {
            sent: rate(|it| it.sent),
            sent_bytes: rate(|it| it.sent_bytes),
            received: rate(|it| it.received),
            received_bytes: rate(|it| it.received_bytes),
            errors: rate(|it| it.errors),
        }
    }
}
