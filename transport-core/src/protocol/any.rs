//! Receives from any peer, which no one sender may hold up.
//!
//! Senders take turns. A value that has failed such a receive goes to the back, and if it did not
//! fit, the next receive that it would fail in the same way passes it over. While other values wait,
//! a sender whose value is being taken has to answer pings, or it loses the receive to them.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use super::{ANY, Id, Machine, PeerId, arrive::Body, frame::Frame};

const WATCH_EVERY: Duration = Duration::from_millis(100);
/// How long a ping may go unanswered. It doubles for each receive in a row that the sender loses,
/// so that one behind a slow link gets through.
const PATIENCE: Duration = Duration::from_millis(300);

#[derive(Default)]
pub(super) struct Watch {
    /// Receives whose values have yet to come.
    takers: BTreeSet<Id>,
    /// Stalled senders, each with the key on which a receive has passed over its value.
    passed_over: BTreeSet<(PeerId, u64, Box<str>)>,
}

/// One session's part in this.
#[derive(Default)]
pub(super) struct Pings {
    /// When the last one was sent, and how far the peer's stream had come by then.
    last: Option<(Instant, u64)>,
    /// Whether it has lost a receive over that one, and over how many earlier ones.
    preempted: bool,
    doublings: u32,
}

impl Pings {
    pub(super) fn note_preempted(&mut self) {
        self.preempted = true;
    }
}

impl<L: Clone> Machine<L> {
    /// The peers with a value waiting on a key, in turn.
    pub(super) fn senders(&mut self, step: u64, edge: &str) -> Vec<PeerId> {
        let heads = self.channels.get(step, edge).into_iter().flat_map(|channel| channel.heads());
        let mut heads =
            Vec::from_iter(heads.map(|(peer, place)| (self.arrivals[&place].turn, peer)));
        heads.sort_unstable();
        heads.into_iter().map(|(_, peer)| peer).collect()
    }

    /// The oldest receive from any peer that is to have what is next from `peer`.
    pub(super) fn any_taker(&mut self, step: u64, edge: &str, peer: PeerId) -> Option<Id> {
        let stalled = self.is_stalled(peer);
        let channel = self.channels.get(step, edge)?;
        // A gap is news to such a receive only if it would otherwise skip that.
        channel.arrived.of_peer(peer).next()?;
        let arrival = &self.arrivals[&channel.queued(peer).next()?];
        let mut takers = channel.waiting.of_peer(ANY);
        let taker = match &arrival.misfit {
            None => takers.next(),
            Some(reported) => takers.find(|id| {
                let fit = self.receives[id].fit(arrival, &arrival.form(), &self.settings);
                !fit.is_err_and(|error| error.message() == reported.message())
            }),
        }?;
        drop(takers);
        if stalled && !matches!(arrival.body, Body::Held(_) | Body::Lost(_)) {
            self.watch.passed_over.insert((peer, step, edge.into()));
            self.tick_by((self.clock)() + WATCH_EVERY);
            return None;
        }
        Some(taker)
    }

    /// A receive from any peer has begun on a value that its sender has yet to send.
    pub(super) fn watch_taker(&mut self, id: Id) {
        self.watch.takers.insert(id);
        self.tick_by((self.clock)() + WATCH_EVERY);
    }

    /// When `peer` was pinged, if it has said nothing since.
    fn unanswered(&mut self, peer: PeerId) -> Option<Instant> {
        let session = self.session(peer)?;
        session.pings.last.filter(|(_, heard)| *heard == session.furthest).map(|(at, _)| at)
    }

    fn is_stalled(&mut self, peer: PeerId) -> bool {
        let Some(at) = self.unanswered(peer) else { return false };
        let doublings = self.session(peer).map_or(0, |session| session.pings.doublings);
        (self.clock)() >= at + PATIENCE * (1 << doublings.min(8))
    }

    fn ping(&mut self, peer: PeerId, now: Instant) {
        if peer != super::LOCAL
            && self.unanswered(peer).is_none()
            && let Some(session) = self.session(peer)
        {
            session.pings.doublings += u32::from(std::mem::take(&mut session.pings.preempted));
            session.pings.last = Some((now, session.furthest));
            self.tell(peer, &Frame::Ping);
        }
    }

    /// Does what is due, and says when to call again.
    pub(super) fn watch_senders(&mut self, now: Instant) -> Option<Instant> {
        let Watch { takers, passed_over } = std::mem::take(&mut self.watch);
        for id in takers {
            let Some(receive) = self.receives.get(&id) else { continue };
            let Some(sender) = receive.taking.as_ref().map(|taking| taking.sender()) else {
                continue;
            };
            let (step, key) = (receive.head.step, receive.head.key.clone());
            let mut others = self.senders(step, key.edge());
            others.retain(|other| *other != sender);
            self.watch.takers.insert(id);
            if others.is_empty() {
                continue;
            }
            // If this one is slow, the others may be, and finding that out in turn would take long.
            if self.unanswered(sender).is_some() {
                others.into_iter().for_each(|other| self.ping(other, now));
            }
            self.ping(sender, now);
            if self.is_stalled(sender) {
                self.preempt(id);
            }
        }
        for (peer, step, edge) in passed_over {
            self.pump(step, &edge, peer);
        }
        let is_idle = self.watch.takers.is_empty() && self.watch.passed_over.is_empty();
        (!is_idle).then(|| now + WATCH_EVERY)
    }
}
