//! When a session sends a heartbeat, and of which kind.
//!
//! Heartbeats bound how long an operation waits for a dead peer. A worker with many peers cannot
//! afford that for each. So in its sessions both sides send `Beat`, which says whether they have an
//! operation with the other, and a side that has none is sent only a few.

use std::time::{Duration, Instant};

use crate::protocol::env::Env;

/// A worker with more sessions than this sends `Beat`.
pub const MANY_SESSIONS: usize = 32;
/// An idle side is sent one heartbeat in this many.
const IDLE_PERIODS: u32 = 8;

/// Whether a worker has an operation with one peer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Load {
    Busy,
    Idle,
}

#[derive(Default)]
pub struct Heartbeat {
    period: Duration,
    /// Our last `Beat`, unless an `Ack` has followed.
    said: Option<(Instant, Load)>,
    /// The same for the peer.
    heard: Option<(Instant, Load)>,
}

/// What to send.
pub enum Beat {
    Nothing,
    Ack,
    WithLoad,
}

fn has_many(env: &Env) -> bool {
    env.sessions() > MANY_SESSIONS
}

impl Heartbeat {
    pub fn new(silence_limit: Duration) -> Self {
        let period = (silence_limit / 20).clamp(Duration::from_millis(10), Duration::from_secs(1));
        Self { period, ..Self::default() }
    }

    /// The first beat after `last`. Waking costs more than a frame does, so all sessions of a worker
    /// beat together, and the peers of one with many keep time with it.
    pub fn after(&self, env: &Env, last: Instant) -> Instant {
        let period = self.period.as_nanos().max(1);
        let phase = |at: Instant| (at - env.started()).as_nanos() % period;
        let origin = self.heard.filter(|_| !has_many(env)).map_or(0, |(at, _)| phase(at));
        let past = (phase(last) + period - origin) % period;
        last + self.period - Duration::from_nanos(past as u64)
    }

    /// Whether we have said that we are idle and no longer are. The peer then has to answer at once.
    pub fn needs_ping(&self, load: Load) -> bool {
        load == Load::Busy && matches!(self.said, Some((_, Load::Idle)))
    }

    pub fn beat(&mut self, env: &Env, load: Load) -> Beat {
        if !has_many(env) && self.heard.is_none() {
            return Beat::Ack;
        }
        // A tick comes a little after its beat, so half a period decides which beat this is.
        let pause = self.period * IDLE_PERIODS - self.period / 2;
        let is_known = |(at, said)| said == load && env.now() < at + pause;
        if matches!(self.heard, Some((_, Load::Idle))) && self.said.is_some_and(is_known) {
            return Beat::Nothing;
        }
        self.said = Some((env.now(), load));
        Beat::WithLoad
    }

    /// Until when the peer's silence is what was agreed, and so does not count.
    pub fn excused_until(&self, load: Load) -> Option<Instant> {
        self.heard.filter(|_| load == Load::Idle).map(|(at, _)| at + self.period * IDLE_PERIODS)
    }

    pub fn record_sent_ack(&mut self) {
        self.said = None;
    }

    /// An `Ack` has no `load`.
    pub fn record_heard(&mut self, now: Instant, load: Option<Load>) {
        self.heard = load.map(|load| (now, load));
    }
}
