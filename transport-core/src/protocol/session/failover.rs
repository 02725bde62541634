//! Moving a session off a transport that keeps failing, and back to a better one later.
//!
//! A transport that cannot connect loses its handshake anyway. This is for one that connects and
//! then does not work: it is *demoted*, and comes last in the handshakes that follow. While a link
//! misses a transport that may come back, a handshake beside it *retries* now and then. One
//! that has never worked is *given up* after a few of those.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

/// Links in a row that fail early, with no bulk transfer between them, before it is demoted.
const MAX_FAILURES: u32 = 3;
/// The first retry comes after half the link limit. The pause then doubles this often.
const MAX_DOUBLINGS: u32 = 6;
/// A transport is given up after this many strikes: retries that fail before it has ever connected,
/// and demotions with no bulk transfer between them.
const MAX_STRIKES: u32 = 4;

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
    strikes: BTreeMap<Arc<str>, u32>,
}

impl Failover {
    pub fn linked(&mut self, choice: Choice, now: Instant, link_limit: Duration) {
        let Choice { connected, missed } = choice;
        if self.current.as_ref() != connected.first() {
            (self.current, self.failures) = (connected.first().cloned(), 0);
        }
        self.demoted.retain(|name| !connected.contains(name));
        self.strikes.retain(|name, _| self.used.contains(name) || !connected.contains(name));
        self.used.retain(|name| !connected.contains(name));
        self.used.extend(connected);
        let missed =
            missed.into_iter().filter(|(name, passes)| *passes || self.used.contains(name));
        self.missed = missed.map(|(name, _)| name).collect();
        self.give_up();
        self.postpone(now, link_limit);
    }

    /// The link has ended at this `age`. Unless it `carried_data`, nothing new ever came over it.
    pub fn unlinked(&mut self, age: Duration, carried_data: bool, link_limit: Duration) {
        self.retry_at = None;
        if age >= link_limit {
            self.failures = 0;
            self.retries = if self.missed.is_empty() { 0 } else { self.retries };
        }
        // A transport that has lasted this long is of use, if only for small values.
        if age >= link_limit * (1 << MAX_DOUBLINGS) {
            self.reset_failures();
        }
        // Finding another link silent would take the rest of the silence limit.
        let silent = !carried_data && age >= link_limit / 4;
        self.failures += if silent { MAX_FAILURES } else { 1 };
        if self.failures >= MAX_FAILURES {
            self.failures = 0;
            self.demoted.extend(self.current.clone());
            if let Some(current) = &self.current {
                *self.strikes.entry(current.clone()).or_default() += 1;
            }
        }
    }

    /// The transport is not to blame for the links so far: it has carried a bulk transfer, or the
    /// user has ended them.
    pub fn reset_failures(&mut self) {
        self.failures = 0;
        if let Some(current) = &self.current {
            self.strikes.remove(current);
        }
    }

    fn give_up(&mut self) {
        self.missed.retain(|name| self.strikes.get(name).is_none_or(|it| *it < MAX_STRIKES));
    }

    fn postpone(&mut self, now: Instant, link_limit: Duration) {
        let pause = link_limit / 2 * (1 << self.retries.min(MAX_DOUBLINGS));
        self.retry_at = (!self.missed.is_empty()).then(|| now + pause);
    }

    /// The user has changed the route, so every transport starts afresh.
    pub fn reset(&mut self) {
        self.reset_failures();
        self.demoted.clear();
        self.strikes.clear();
    }

    pub fn demoted(&self) -> &[Arc<str>] {
        &self.demoted
    }

    /// Whether it is time to try the transports that the link misses.
    pub fn is_retry_due(&self, now: Instant) -> bool {
        self.retry_at.is_some_and(|at| at <= now)
    }

    /// A retry has made this choice. Says whether that beats the link in use.
    pub fn retried(&mut self, choice: &Choice, now: Instant, link_limit: Duration) -> bool {
        for (name, may_pass) in choice.missed.iter().filter(|(name, _)| !self.used.contains(name)) {
            let strikes = self.strikes.entry(name.clone()).or_default();
            *strikes = if *may_pass { strikes.saturating_add(1) } else { MAX_STRIKES };
        }
        self.give_up();
        if self.retry_at.is_some() {
            self.retries += 1;
            self.postpone(now, link_limit);
        }
        choice.connected.iter().any(|name| self.missed.contains(name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: Duration = Duration::from_secs(10);

    fn fast() -> Choice {
        Choice { connected: vec!["fast".into()], missed: Vec::new() }
    }

    fn slow(may_pass: bool) -> Choice {
        Choice { connected: vec!["slow".into()], missed: vec![("fast".into(), may_pass)] }
    }

    /// How many retries there are, up to 100, if each ends with `choice`.
    fn retries(failover: &mut Failover, choice: &Choice) -> usize {
        let retry = || failover.retry_at.inspect(|at| _ = failover.retried(choice, *at, LIMIT));
        std::iter::from_fn(retry).take(100).count()
    }

    #[test]
    fn a_transport_that_has_never_connected_is_given_up() {
        for (first, later, expected) in [(false, true, 0), (true, false, 1), (true, true, 4)] {
            let mut failover = Failover::default();
            failover.linked(slow(first), Instant::now(), LIMIT);
            assert_eq!(retries(&mut failover, &slow(later)), expected);
            failover.unlinked(LIMIT, true, LIMIT);
            failover.linked(slow(later && first), Instant::now(), LIMIT);
            assert_eq!(retries(&mut failover, &slow(true)), 0);

            failover.reset();
            failover.linked(slow(true), Instant::now(), LIMIT);
            assert_eq!(retries(&mut failover, &slow(true)), 4);
        }
    }

    #[test]
    fn a_transport_that_has_connected_is_awaited_through_any_outage() {
        let mut failover = Failover::default();
        failover.linked(fast(), Instant::now(), LIMIT);
        failover.unlinked(LIMIT, true, LIMIT);
        failover.linked(slow(false), Instant::now(), LIMIT);
        assert_eq!(retries(&mut failover, &slow(false)), 100);
    }

    #[test]
    fn a_transport_that_connects_and_breaks_is_given_up_unless_it_does_some_work() {
        let turns = |carries_bulk: bool, first_age: Duration| {
            let (mut failover, now) = (Failover::default(), Instant::now());
            let comes_back = |_: &usize| {
                failover.linked(fast(), now, LIMIT);
                if carries_bulk {
                    failover.reset_failures();
                }
                for age in [first_age, Duration::ZERO, Duration::ZERO] {
                    failover.unlinked(age, true, LIMIT);
                }
                failover.linked(slow(true), now, LIMIT);
                failover.retry_at.is_some() && failover.retried(&fast(), now, LIMIT)
            };
            (0..100).take_while(comes_back).count()
        };
        assert_eq!(turns(false, LIMIT), 3);
        assert_eq!([turns(true, LIMIT), turns(false, LIMIT * 100)], [100; 2]);
    }
}
