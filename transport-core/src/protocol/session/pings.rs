//! Telling whether a sender has stalled, for inboxes and receives from any peer.

use std::time::{Duration, Instant};

/// How long a ping may go unanswered. It doubles for each receive in a row that the sender loses,
/// so that one behind a slow link gets through.
const STALL_LIMIT: Duration = Duration::from_millis(300);

/// Each method takes `position`: how far the peer's stream has come.
#[derive(Default)]
pub struct Pings {
    /// When the last one was sent, and the position then.
    last: Option<(Instant, u64)>,
    /// Whether it has lost a receive over that one, and over how many earlier ones.
    preempted: bool,
    doublings: u32,
}

impl Pings {
    /// When the peer was pinged, if it has sent nothing since.
    pub fn unanswered(&self, position: u64) -> Option<Instant> {
        self.last.filter(|(_, then)| *then == position).map(|(at, _)| at)
    }

    pub fn is_stalled(&self, position: u64, now: Instant) -> bool {
        let limit = STALL_LIMIT * (1 << self.doublings.min(8));
        self.unanswered(position).is_some_and(|at| now >= at + limit)
    }

    pub fn record_sent(&mut self, position: u64, now: Instant) {
        self.doublings += u32::from(std::mem::take(&mut self.preempted));
        self.last = Some((now, position));
    }

    pub fn record_preempted(&mut self) {
        self.preempted = true;
    }
}
