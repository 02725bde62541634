//! Time: deadlines, heartbeats, redialling, and closing.

use std::time::{Duration, Instant};

use hashbrown::HashSet;

use super::{Effect, LOCAL, Machine, PeerId, Phase, Work, frame::Parting, ids_where};
use crate::{Code, Error, Fate, Result, WorkerName};

/// How long refusals go on before they count, where they may not mean that the peer is dead: it
/// may be restarting, or be about to dial us because we cannot reach it.
const REFUSAL_GRACE: Duration = Duration::from_millis(600);
/// Peers without a session or an address that are remembered, so that calls to them fail fast.
const MAX_STRANGERS: usize = 4096;
const IDLE_TICK: Duration = Duration::from_secs(60);

/// Whom to dial.
pub(crate) struct DialOrder {
    pub(crate) name: WorkerName,
    pub(crate) address: Option<String>,
    pub(crate) advertised: Option<String>,
    /// That of its session, if it has one.
    pub(crate) incarnation: Option<u64>,
    /// Whether any work is waiting.
    pub(crate) urgent: bool,
    /// Whether there is a link, and this is only to try for a better one.
    pub(crate) retry: bool,
    /// Whether its links keep dying at once.
    pub(crate) flapping: bool,
}

/// What a failed handshake says about the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DialFailure {
    /// Nothing, so far.
    Transient,
    /// Nobody listens at the address, or somebody else does.
    Refused,
    /// It is there, but trying again cannot help: another secret, or no transport in common.
    Hopeless,
}

impl<L: Clone> Machine<L> {
    /// Does what is due, and says when to call again.
    pub(crate) fn tick(&mut self) -> Instant {
        let now = (self.clock)();
        // If we are this late, we were stopped or starved ourselves, and the silence is our own.
        let stalled =
            now.saturating_duration_since(self.next_tick) > self.settings.silence_limit / 8;
        self.next_tick = now;
        while let Some(&(at, id)) = self.deadlines.first().filter(|(at, _)| *at <= now) {
            self.deadlines.remove(&(at, id));
            self.head_mut(id).map(|head| head.deadline.take());
            let error = match self.publications.contains_key(&id) {
                true => Error::new(Code::NotFound, "the version was withdrawn during the fetch"),
                false => Error::new(Code::DeadlineExceeded, "the deadline passed"),
            };
            match self.sends.contains_key(&id) {
                true => self.expire_send(id, error),
                false => _ = self.fail(id, error),
            }
        }
        let mut next = self.watch_senders(now).unwrap_or(now + IDLE_TICK);
        for peer in
            ids_where(&self.peers, |peer| peer.session.is_some() || !peer.unbound.is_empty())
        {
            if peer != LOCAL {
                let due = [self.watch_session(peer, now, stalled), self.watch_unbound(peer, now)];
                next = due.into_iter().flatten().fold(next, Instant::min);
            }
        }
        self.forget_strangers();
        self.next_tick = self.deadlines.first().map_or(next, |&(at, _)| next.min(at));
        self.next_tick
    }

    fn watch_session(&mut self, peer: PeerId, now: Instant, stalled: bool) -> Option<Instant> {
        let (limit, link_limit) = (self.settings.silence_limit, self.settings.link_limit());
        let session = self.session(peer)?;
        // One that is half due goes now, so that many peers share a few wake-ups.
        let is_due = now >= session.checked_at + session.heartbeat / 2;
        if is_due || session.heard && session.link.is_none() {
            // The bytes came at some time since the last check. Assuming the earliest keeps the limit.
            if std::mem::take(&mut session.heard) {
                session.heard_at = session.heard_at.max(session.checked_at);
            }
            session.checked_at = now;
            session.journal.shrink();
            if session.link.is_some() {
                self.acknowledge(peer);
            }
        }
        let session = self.session(peer)?;
        if stalled {
            session.heard_at = now;
        }
        let (next_beat, give_up) =
            (session.checked_at + session.heartbeat, session.heard_at + limit);
        if now >= give_up && !session.heard {
            let trouble = self.peers.get(&peer).and_then(|peer| peer.trouble.clone());
            let silent = format!("the peer has been silent for {limit:?}");
            let error = trouble
                .map_or(Error::unavailable(&silent), |it| it.context(&silent))
                .with_code(Code::Unavailable);
            self.end_session(peer, &error, false);
            if self.peers.get(&peer).is_some_and(|peer| !peer.awaited) {
                self.fail_unbound(peer, &error, |_| true);
            }
            return None;
        }
        // Half way, try another link: it may be the path that is dead, and not the peer.
        let tried = now >= session.linked_at + link_limit / 4;
        if now >= session.heard_at + link_limit / 2 && !session.heard && tried {
            self.unlink(peer, Error::unavailable("the link fell silent"));
        }
        if self.is_retry_due(peer) {
            self.effects.push(Effect::Dial(peer));
        }
        Some(if give_up > now { next_beat.min(give_up) } else { next_beat })
    }

    pub(super) fn acknowledge(&mut self, peer: PeerId) {
        if let Some(ack) = self.session(peer).map(|session| session.journal.ack()) {
            self.tell(peer, &ack);
        }
    }

    /// Heartbeats are timed exactly, so that an outage is not taken for longer than it is.
    pub(super) fn on_ack(&mut self, peer: PeerId, offset: u64) -> Result<()> {
        let now = (self.clock)();
        let Some(session) = self.session(peer) else { return Ok(()) };
        if session.heard {
            session.heard_at = now;
        }
        session.journal.acknowledge(offset)
    }

    fn watch_unbound(&mut self, peer: PeerId, now: Instant) -> Option<Instant> {
        let state = self.peers.get(&peer)?;
        let (limit, setting) = match state.awaited {
            true => (self.settings.connect_limit, "connect_limit"),
            false => (self.settings.silence_limit, "silence_limit"),
        };
        if *state.unbound.first_key_value()?.1 + limit <= now {
            let error = match &state.trouble {
                Some(trouble) => trouble.clone().with_code(Code::Unavailable),
                None if state.address.is_some() => Error::unavailable("the peer does not answer"),
                None => Error::unavailable("the peer has no address, and has not dialled in")
                    .with_remedy("call `add_peer`, or check the name"),
            };
            let error = error.context(format_args!("no connection within {limit:?} (`{setting}`)"));
            self.fail_unbound(peer, &error, |posted| posted + limit <= now);
        }
        Some(*self.peers.get(&peer)?.unbound.first_key_value()?.1 + limit)
    }

    fn forget_strangers(&mut self) {
        if self.peers.len() <= MAX_STRANGERS {
            return;
        }
        let mut strangers = ids_where(&self.peers, |peer| {
            let named = peer.address.is_some() || peer.transports.is_some();
            peer.session.is_none() && peer.unbound.is_empty() && !named
        });
        if strangers.len() <= MAX_STRANGERS {
            return;
        }
        let values = self.arrivals.values().filter(|it| !it.is_gap() || it.taker.is_some());
        let owed: HashSet<_> = values.map(|it| it.peer).collect();
        strangers.truncate(strangers.len() - MAX_STRANGERS / 2);
        let forgotten: HashSet<_> = strangers.into_iter().filter(|id| !owed.contains(id)).collect();
        for gap in ids_where(&self.arrivals, |it| forgotten.contains(&it.peer)) {
            self.drop_arrival(gap, Error::unavailable("the peer was forgotten"));
        }
        for id in forgotten {
            self.peers.remove(&id).map(|peer| self.peer_ids.remove(&peer.name));
        }
    }

    /// Whether to dial `peer` now, and where.
    pub(crate) fn dial_order(&self, peer: PeerId) -> Option<DialOrder> {
        let retry = self.is_retry_due(peer);
        let peer = self.peers.get(&peer).filter(|peer| retry || !peer.is_linked())?;
        let urgent = peer.session.is_some() || !peer.unbound.is_empty();
        (self.phase != Phase::Closed && (urgent || peer.sought)).then(|| DialOrder {
            name: peer.name.clone(),
            address: peer.address.clone(),
            advertised: peer.advertised.clone(),
            incarnation: peer.session.as_ref().map(|session| session.incarnation),
            urgent,
            retry,
            flapping: peer.is_flapping((self.clock)()),
        })
    }

    /// A handshake that began at `began` has failed.
    pub(crate) fn dial_failed(
        &mut self,
        id: PeerId,
        began: Instant,
        failure: DialFailure,
        error: Error,
    ) {
        let Some(peer) = self.peers.get_mut(&id).filter(|peer| !peer.is_linked()) else { return };
        let (awaited, sure) = (peer.awaited, peer.reached);
        let hopeless = failure == DialFailure::Hopeless;
        let refused = peer.session.as_ref().is_some_and(|session| {
            let grace = if sure { Duration::ZERO } else { REFUSAL_GRACE };
            failure == DialFailure::Refused && began >= session.unlinked_at + grace
        });
        let lost = error.clone().with_code(Code::Unavailable).context("the peer is lost");
        peer.trouble = Some(error.clone());
        if hopeless {
            self.end_session(id, &lost, false);
            self.fail_unbound(id, &error, |_| true);
        } else if refused {
            self.end_session(id, &lost, false);
        }
        if failure == DialFailure::Refused && !awaited {
            self.fail_unbound(id, &lost, |posted| posted + REFUSAL_GRACE <= began);
        }
    }

    /// Refuses new work and withdraws every publication. Work that is under way carries on.
    pub(crate) fn start_closing(&mut self) {
        self.phase = self.phase.max(Phase::Lingering);
        ids_where(&self.publications, |_| true).into_iter().for_each(|id| self.withdraw(id, None));
    }

    /// Whether any delivery or withdrawal is pending.
    pub(crate) fn is_delivering(&self) -> bool {
        !self.sends.is_empty() || !self.publications.is_empty()
    }

    /// Whether any operation is pending.
    pub(crate) fn is_busy(&self) -> bool {
        self.is_delivering() || !self.receives.is_empty()
    }

    /// The linger is over.
    pub(crate) fn fail_everything(&mut self) {
        self.phase = Phase::Closed;
        let cancelled = Error::new(Code::Cancelled, format!("{} was closed", self.name));
        let unavailable = cancelled.clone().with_code(Code::Unavailable);
        self.fail_all(ids_where(&self.receives, |_| true), &cancelled);
        self.fail_all(ids_where(&self.arrivals, |_| true), &unavailable);
        self.fail_all(ids_where(&self.requests, |_| true), &unavailable);
        for id in ids_where(&self.sends, |_| true) {
            self.cut_send_short(id, cancelled.clone());
        }
    }

    /// How many deliveries failed because the linger ran out.
    pub(crate) fn cut_short(&self) -> usize {
        self.cut_short
    }

    /// Ends the operations whose tasks went down with the runtime.
    pub(crate) fn abandon_tasks(&mut self) {
        let error = || Error::new(Code::Cancelled, "the worker was closed");
        ids_where(&self.serves, |_| true)
            .into_iter()
            .for_each(|id| self.served(id, Err(error()), Work::default()));
        // The end of a transfer may start a task that erases what it wrote.
        for _ in 0..2 {
            ids_where(&self.transfers, |_| true)
                .into_iter()
                .for_each(|id| self.received(id, Err(error()), Work::default()));
        }
    }

    /// Says goodbye to every peer. Nothing hears a verdict after this.
    pub(crate) fn part(&mut self) {
        let error = Error::new(Code::Cancelled, format!("{} was closed", self.name));
        for id in ids_where(&self.sends, |_| true) {
            self.give_up(id, error.clone(), Fate::Unknown);
        }
        for peer in ids_where(&self.peers, |peer| peer.session.is_some()) {
            self.say_goodbye(peer, Parting::Closed);
            self.end_session(peer, &error, false);
        }
    }
}
