//! Moving a session off a transport that keeps failing, and back to a better one later.
//!
//! A transport that cannot connect loses its handshake anyway. This is for one that connects and
//! then does not work: it is *shunned*, and comes last in the handshakes that follow. While a link
//! misses a transport that may come back, a handshake beside it *retries* now and then.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Machine, PeerId, Phase};

/// Links in a row that fail young, with no bulk transfer between them, before it is shunned.
const STRIKES: u32 = 3;
/// The first retry comes after half the link limit. The pause then doubles this often.
const MAX_DOUBLINGS: u32 = 6;

/// How a handshake has chosen among the transports.
#[derive(Clone, Default)]
pub(crate) struct Choice {
    /// Best first; the first carries the frames.
    pub(crate) connected: Vec<Arc<str>>,
    /// Those that would have been used if they worked, each with whether its failure may pass.
    pub(crate) missed: Vec<(Arc<str>, bool)>,
}

#[derive(Default)]
pub(super) struct Failover {
    current: Option<Arc<str>>,
    strikes: u32,
    pub(super) shunned: Vec<Arc<str>>,
    /// Every transport that the session has had. Whatever fails one of these may pass.
    used: Vec<Arc<str>>,
    missed: Vec<Arc<str>>,
    retry_at: Option<Instant>,
    retries: u32,
}

impl Failover {
    pub(super) fn linked(&mut self, choice: Choice, now: Instant, link_limit: Duration) {
        let Choice { connected, missed } = choice;
        if self.current.as_ref() != connected.first() {
            (self.current, self.strikes) = (connected.first().cloned(), 0);
        }
        self.shunned.retain(|name| !connected.contains(name));
        self.used.retain(|name| !connected.contains(name));
        self.used.extend(connected);
        let missed =
            missed.into_iter().filter(|(name, passes)| *passes || self.used.contains(name));
        self.missed = missed.map(|(name, _)| name).collect();
        self.postpone(now, link_limit);
    }

    /// The link has ended at this `age`. If it was not `heard`, nothing new ever came over it.
    pub(super) fn unlinked(&mut self, age: Duration, heard: bool, link_limit: Duration) {
        self.retry_at = None;
        if age >= link_limit {
            self.strikes = 0;
            self.retries = if self.missed.is_empty() { 0 } else { self.retries };
        }
        // Finding another link mute would take the rest of the silence limit.
        let mute = !heard && age >= link_limit / 4;
        self.strikes += if mute { STRIKES } else { 1 };
        if self.strikes >= STRIKES {
            self.strikes = 0;
            self.shunned.extend(self.current.clone());
        }
    }

    /// The transport is not to blame for the links so far: it has carried a bulk transfer, or the
    /// user has ended them.
    pub(super) fn acquit(&mut self) {
        self.strikes = 0;
    }

    fn postpone(&mut self, now: Instant, link_limit: Duration) {
        let pause = link_limit / 2 * (1 << self.retries.min(MAX_DOUBLINGS));
        self.retry_at = (!self.missed.is_empty()).then(|| now + pause);
    }
}

impl<L: Clone> Machine<L> {
    /// Whether it is time to try the transports that the link to `peer` misses.
    pub(super) fn is_retry_due(&self, peer: PeerId) -> bool {
        let at = self.peers.get(&peer).and_then(|peer| peer.session.as_ref()?.failover.retry_at);
        self.phase == Phase::Open && at.is_some_and(|at| at <= (self.clock)())
    }

    /// A retry has connected these. Says whether that beats the link in use.
    pub(crate) fn retried(&mut self, peer: PeerId, connected: &[Arc<str>]) -> bool {
        let (now, link_limit) = ((self.clock)(), self.settings.link_limit());
        let Some(session) = self.session(peer) else { return false };
        let failover = &mut session.failover;
        if failover.retry_at.is_some() {
            failover.retries += 1;
            failover.postpone(now, link_limit);
        }
        connected.iter().any(|name| failover.missed.contains(name))
    }

    /// A dial for a retry is over, though it may not have reached the peer.
    pub(crate) fn end_retry(&mut self, peer: PeerId) {
        if self.is_retry_due(peer) {
            self.retried(peer, &[]);
        }
    }
}
