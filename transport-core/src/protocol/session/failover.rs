//! Moving a session off a transport that keeps failing, and back to a better one later.
//!
//! A transport that cannot connect loses its handshake anyway. This is for one that connects and
//! then does not work: it is *demoted*, and comes last in the handshakes that follow. While a link
//! misses a transport that may come back, a handshake beside it *retries* now and then.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

/// Links in a row that fail early, with no bulk transfer between them, before it is demoted.
const MAX_FAILURES: u32 = 3;
/// The first retry comes after half the link limit. The pause then doubles this often.
const MAX_DOUBLINGS: u32 = 6;

/// How a handshake has chosen among the transports.
#[derive(Clone, Default)]
pub struct Choice {
    /// Best first; the first carries the frames.
    pub connected: Vec<Arc<str>>,
    /// Those that would have been used if they worked, each with whether its failure may pass.
    pub missed: Vec<(Arc<str>, bool)>,
}

#[derive(Default)]
pub struct Failover {
    current: Option<Arc<str>>,
    failures: u32,
    demoted: Vec<Arc<str>>,
    /// Every transport that the session has had. Whatever fails one of these may pass.
    used: Vec<Arc<str>>,
    missed: Vec<Arc<str>>,
    retry_at: Option<Instant>,
    retries: u32,
}

impl Failover {
    pub fn linked(&mut self, choice: Choice, now: Instant, link_limit: Duration) {
        let Choice { connected, missed } = choice;
        if self.current.as_ref() != connected.first() {
            (self.current, self.failures) = (connected.first().cloned(), 0);
        }
        self.demoted.retain(|name| !connected.contains(name));
        self.used.retain(|name| !connected.contains(name));
        self.used.extend(connected);
        let missed =
            missed.into_iter().filter(|(name, passes)| *passes || self.used.contains(name));
        self.missed = missed.map(|(name, _)| name).collect();
        self.postpone(now, link_limit);
    }

    /// The link has ended at this `age`. Unless it `carried_data`, nothing new ever came over it.
    pub fn unlinked(&mut self, age: Duration, carried_data: bool, link_limit: Duration) {
        self.retry_at = None;
        if age >= link_limit {
            self.failures = 0;
            self.retries = if self.missed.is_empty() { 0 } else { self.retries };
        }
        // Finding another link silent would take the rest of the silence limit.
        let silent = !carried_data && age >= link_limit / 4;
        self.failures += if silent { MAX_FAILURES } else { 1 };
        if self.failures >= MAX_FAILURES {
            self.failures = 0;
            self.demoted.extend(self.current.clone());
        }
    }

    /// The transport is not to blame for the links so far: it has carried a bulk transfer, or the
    /// user has ended them.
    pub fn reset_failures(&mut self) {
        self.failures = 0;
    }

    fn postpone(&mut self, now: Instant, link_limit: Duration) {
        let pause = link_limit / 2 * (1 << self.retries.min(MAX_DOUBLINGS));
        self.retry_at = (!self.missed.is_empty()).then(|| now + pause);
    }

    /// The user has changed the route, so every transport starts afresh.
    pub fn reset(&mut self) {
        self.reset_failures();
        self.demoted.clear();
    }

    pub fn demoted(&self) -> &[Arc<str>] {
        &self.demoted
    }

    /// Whether it is time to try the transports that the link misses.
    pub fn is_retry_due(&self, now: Instant) -> bool {
        self.retry_at.is_some_and(|at| at <= now)
    }

    /// A retry has connected these. Says whether that beats the link in use.
    pub fn retried(&mut self, connected: &[Arc<str>], now: Instant, link_limit: Duration) -> bool {
        if self.retry_at.is_some() {
            self.retries += 1;
            self.postpone(now, link_limit);
        }
        connected.iter().any(|name| self.missed.contains(name))
    }
}
