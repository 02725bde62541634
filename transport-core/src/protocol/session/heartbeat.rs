//! When a session sends a heartbeat, and of which kind.
//!
//! Heartbeats bound how long an operation waits for a dead peer. A worker with many peers cannot
//! afford that for each, so its sessions *rest* while neither side has an operation with the other:
//! both say `Idle`, and from then on skip most heartbeats. The side that gets work ends the rest.

use std::time::{Duration, Instant};

use crate::protocol::env::Env;

/// A worker with more sessions than this offers to rest.
pub const MANY_SESSIONS: usize = 32;
/// A resting session sends one heartbeat in this many.
const RESTING_PERIODS: u32 = 8;

/// What a worker has to do with one peer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Load {
    /// It has an operation with the peer.
    Busy,
    Idle,
    /// It is idle, and has [`MANY_SESSIONS`].
    IdleAmongMany,
}

pub enum Beat {
    Ack,
    /// The peer may be resting, and has to answer at once.
    AckAndPing,
    Idle,
}

#[derive(Default)]
pub struct Heartbeat {
    period: Duration,
    /// When we said `Idle`, unless an `Ack` has followed.
    said_idle: Option<Instant>,
    /// The same for the peer.
    heard_idle: Option<Instant>,
}

impl Heartbeat {
    pub fn new(silence_limit: Duration) -> Self {
        let period = (silence_limit / 20).clamp(Duration::from_millis(10), Duration::from_secs(1));
        Self { period, ..Self::default() }
    }

    /// The first beat after `last`. Sessions with one period beat together, and share a wake-up.
    pub fn after(&self, env: &Env, last: Instant) -> Instant {
        let past = (last - env.started()).as_nanos().checked_rem(self.period.as_nanos());
        last + self.period - Duration::from_nanos(past.unwrap_or(0) as u64)
    }

    /// What to send at this beat.
    pub fn beat(&mut self, now: Instant, load: Load) -> Option<Beat> {
        let rests = load == Load::IdleAmongMany || load == Load::Idle && self.heard_idle.is_some();
        if !rests {
            return Some(if self.said_idle.is_some() { Beat::AckAndPing } else { Beat::Ack });
        }
        // A tick comes a little after its beat, so half a period decides which beat this is.
        let pause = self.period * RESTING_PERIODS - self.period / 2;
        if self.heard_idle.is_some() && self.said_idle.is_some_and(|at| now < at + pause) {
            return None;
        }
        self.said_idle = Some(now);
        Some(Beat::Idle)
    }

    /// Until when the peer's silence is what was agreed, and so does not count.
    pub fn excused_until(&self, load: Load) -> Option<Instant> {
        self.heard_idle.filter(|_| load != Load::Busy).map(|at| at + self.period * RESTING_PERIODS)
    }

    pub fn record_sent_ack(&mut self) {
        self.said_idle = None;
    }

    pub fn record_heard(&mut self, now: Instant, is_idle: bool) {
        self.heard_idle = is_idle.then_some(now);
    }
}
