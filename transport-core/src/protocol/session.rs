//! Sessions: what two incarnations share, across any number of links.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Choice, Effect, Id, Journal, LOCAL, Machine, PeerId, Phase,
    ahead::Ahead,
    any::Pings,
    failover::Failover,
    frame::{Frame, Parting},
    framing::Framing,
    ids::IdMap,
    ids_where, mismatch,
    step::Tombstones,
};
use crate::{Code, Error, Fate, Result, WorkerName};

pub(super) struct Session<L> {
    id: u64,
    pub(super) incarnation: u64,
    pub(super) journal: Journal,
    /// The steps that the peer has aborted or ended.
    pub(super) dead_steps: Tombstones,

    pub(super) link: Option<L>,
    /// Tells this link from the session's earlier ones. Both sides know it.
    pub(super) epoch: u64,
    pub(super) linked_at: Instant,
    pub(super) unlinked_at: Instant,
    /// The furthest that the peer's stream has come, whole frames or not. Replays are no news.
    pub(super) furthest: u64,
    /// How far that was when this link was made.
    furthest_before: u64,
    /// Whether bytes have come since `checked_at`, and when they last had before that.
    pub(super) heard: bool,
    pub(super) checked_at: Instant,
    pub(super) heard_at: Instant,
    pub(super) heartbeat: Duration,

    /// Eager credit left, and what each value without a verdict has taken of it.
    pub(super) credit: usize,
    pub(super) borrowed: IdMap<usize>,
    /// Our ids for the peer's values, fetches and transfers.
    pub(super) arrivals: IdMap<Id>,
    pub(super) requests: IdMap<Id>,
    pub(super) serves: IdMap<Id>,
    /// The peer's id for each value that is mapped here.
    pub(super) leases: IdMap<u64>,
    pub(super) ahead: Ahead,
    pub(super) failover: Failover,
    pub(super) pings: Pings,
}

impl<L> Session<L> {
    pub(super) fn new(id: u64, incarnation: u64, framing: Framing, now: Instant) -> Self {
        Self {
            id,
            incarnation,
            journal: Journal::new(framing),
            dead_steps: Tombstones::default(),
            link: None,
            epoch: 0,
            linked_at: now,
            unlinked_at: now,
            furthest: 0,
            furthest_before: 0,
            heard: false,
            checked_at: now,
            heard_at: now,
            heartbeat: Duration::ZERO,
            credit: 0,
            borrowed: IdMap::default(),
            arrivals: IdMap::default(),
            requests: IdMap::default(),
            serves: IdMap::default(),
            leases: IdMap::default(),
            ahead: Ahead::default(),
            failover: Failover::default(),
            pings: Pings::default(),
        }
    }
}

/// What a handshake has learned of the peer.
#[derive(Clone)]
pub(crate) struct Greeting {
    pub(crate) name: WorkerName,
    pub(crate) incarnation: u64,
    pub(crate) silence_limit: Duration,
    pub(crate) eager_window: usize,
    pub(crate) checksum: bool,
    pub(crate) advertised: Option<String>,
    pub(crate) we_dialled: bool,
}

/// What one side already shares with the other. A handshake compares the two.
#[derive(Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Standing {
    pub(crate) session: Option<u64>,
    /// The epoch of the link, if there is one.
    pub(crate) epoch: Option<u64>,
}

/// What one side wants of a handshake's transports.
#[derive(Default)]
pub(crate) struct Preferences {
    /// The user's list for this peer.
    pub(crate) chosen: Option<Vec<String>>,
    /// See [`failover`](super::failover).
    pub(crate) shunned: Vec<Arc<str>>,
    pub(crate) retries: bool,
}

impl<L: Clone> Machine<L> {
    /// Whether transfers with `peer` compare checksums.
    pub(super) fn is_checked(&mut self, peer: PeerId) -> bool {
        self.settings.checksum
            || self.session(peer).is_some_and(|it| it.journal.framing == Framing::Checked)
    }

    #[inline]
    pub(super) fn session(&mut self, peer: PeerId) -> Option<&mut Session<L>> {
        self.peers.get_mut(&peer)?.session.as_mut()
    }

    /// The session, if its link has this epoch.
    #[inline]
    pub(super) fn linked(&mut self, peer: PeerId, epoch: u64) -> Option<&mut Session<L>> {
        self.session(peer).filter(|session| session.link.is_some() && session.epoch == epoch)
    }

    #[inline]
    pub(crate) fn link(&self, peer: PeerId) -> Option<&L> {
        self.peers.get(&peer)?.session.as_ref()?.link.as_ref()
    }

    pub(crate) fn links(&self) -> impl Iterator<Item = &L> {
        self.peers.values().filter_map(|peer| peer.session.as_ref()?.link.as_ref())
    }

    /// The first step of a handshake, which may turn the peer away.
    pub(crate) fn standing(&mut self, greeting: &Greeting) -> Result<(Standing, Preferences)> {
        if self.phase == Phase::Closed {
            return Err(Error::unavailable(format!("{} is closing", self.name)));
        }
        let id = self.peer_id(&greeting.name);
        let (retries, now) = (self.is_retry_due(id), (self.clock)());
        let refuse = |why: String| Err(Error::new(Code::FailedPrecondition, why));
        let Some(peer) = self.peers.get_mut(&id).filter(|_| id != LOCAL) else {
            return refuse(format!("both workers are named {}", self.name));
        };
        (peer.rerouted, peer.removed) = (false, false);
        let afresh = Preferences { chosen: peer.transports.clone(), ..Preferences::default() };
        let replaced =
            peer.replaced.filter(|it| !greeting.we_dialled && it.0 == greeting.incarnation);
        let Some(session) = &peer.session else {
            // The handshake of the one that replaces it may still be under way.
            if replaced.is_some_and(|(_, at)| now < at + self.settings.link_limit()) {
                return Err(Error::unavailable(format!("{} is meeting another worker", self.name)));
            }
            return Ok((Standing::default(), afresh));
        };
        let same = session.incarnation == greeting.incarnation;
        if !greeting.we_dialled && same && peer.moved {
            return Err(Error::unavailable(format!("{} is trying a new address", self.name)));
        }
        // Otherwise two live workers with one name would keep throwing each other out.
        if replaced.is_some() {
            return refuse(format!("{} now knows another worker as {}", self.name, peer.name));
        }
        if !same {
            return Ok((Standing::default(), afresh));
        }
        let epoch = session.link.as_ref().map(|_| session.epoch);
        let shunned = session.failover.shunned.clone();
        Ok((
            Standing { session: Some(session.id), epoch },
            Preferences { shunned, retries, ..afresh },
        ))
    }

    /// The second step: lets go of any old link, and of any session but `session`. Returns the
    /// peer's id, and how much of its stream has been handled.
    pub(crate) fn prepare(&mut self, greeting: &Greeting, session: u64) -> (PeerId, u64) {
        let id = self.peer_id(&greeting.name);
        match self.session(id).map(|old| (old.id, old.incarnation)) {
            Some(old) if old == (session, greeting.incarnation) => {
                self.unlink(id, Error::unavailable("the peer connected again"));
            }
            Some((_, old)) if old != greeting.incarnation => {
                self.end_session(id, &Error::unavailable("the peer has restarted"), false);
                let now = (self.clock)();
                self.peers.get_mut(&id).map(|peer| peer.replaced.replace((old, now)));
            }
            Some(_) => {
                self.end_session(id, &Error::unavailable("the peer gave us up as lost"), false)
            }
            None => {}
        }
        (id, self.session(id).map_or(0, |session| session.journal.received()))
    }

    /// The last step: carries on `session` over `link`, from the `offset` that the peer has handled.
    /// `ahead` says whether receives ask ahead on it.
    pub(crate) fn attach(
        &mut self,
        greeting: &Greeting,
        (session, resumed): (u64, bool),
        (link, epoch, choice, ahead): (L, u64, Choice, bool),
        offset: u64,
    ) -> Result<()> {
        let (id, now) = (self.peer_id(&greeting.name), (self.clock)());
        let current = self.session(id).map(|current| (current.id, current.link.is_some()));
        if self.phase == Phase::Closed || current != resumed.then_some((session, false)) {
            return Err(Error::unavailable("the session changed during the handshake"));
        }
        if !resumed && offset != 0 {
            return Err(Error::protocol("it resumed a session that is new"));
        }
        let peer = self.peers.get_mut(&id).filter(|peer| !peer.removed);
        let peer = peer.ok_or_else(|| Error::unavailable("the peer was removed"))?;
        let session = peer.session.get_or_insert_with(|| {
            let checked = self.settings.checksum || greeting.checksum;
            let framing = if checked { Framing::Checked } else { Framing::Plain };
            let mut new = Session::new(session, greeting.incarnation, framing, now);
            new.credit = greeting.eager_window;
            self.dead_steps.frames().for_each(|frame| _ = new.journal.push(&frame, |_| {}));
            new
        });
        session.journal.rewind(offset)?;
        (session.link, session.epoch) = (Some(link), epoch);
        session.ahead.relink(ahead);
        self.warm_links |= ahead;
        // A handshake does not count as hearing from the peer: the link may carry nothing.
        (session.linked_at, session.furthest_before) = (now, session.furthest);
        let transport = choice.connected.first().cloned();
        session.failover.linked(choice, now, self.settings.link_limit());
        let hello = session.journal.ack();
        session.journal.push(&hello, |_| {})?;
        let silence_limit = greeting.silence_limit.min(self.settings.silence_limit);
        session.heartbeat =
            (silence_limit / 20).clamp(Duration::from_millis(10), Duration::from_secs(1));
        let first_beat = now + session.heartbeat;
        (peer.awaited, peer.trouble, peer.moved) = (false, None, false);
        peer.reached |= greeting.we_dialled;
        peer.count_link(now);
        peer.sought = peer.address.is_some();
        peer.advertised.clone_from(&greeting.advertised);
        transport.into_iter().for_each(|transport| peer.count_under(transport));
        let rerouted = peer.rerouted;
        self.tick_by(first_beat);
        let Some(peer) = self.peers.get_mut(&id).filter(|_| !rerouted) else {
            // The peer has this session now, so keep it, but send nothing on this route.
            self.unlink(id, super::peer::rerouted());
            return Ok(());
        };

        for operation in std::mem::take(&mut peer.unbound).into_keys() {
            match self.sends.remove(&operation) {
                Some(send) => self.announce(send),
                None => self.bind_receive(operation),
            }
        }
        self.takers(id).into_iter().for_each(|receive| self.advance(receive));
        self.mark_unflushed(id, true);
        Ok(())
    }

    /// Carries a note to the other end of the link with this epoch.
    pub(crate) fn note_to_link(
        &mut self,
        (peer, epoch): (PeerId, u64),
        note: impl FnOnce(&mut Vec<u8>),
    ) -> Result<()> {
        self.tell_with(peer, &Frame::ToLink { epoch }, note)
    }

    fn takers(&self, peer: PeerId) -> Vec<Id> {
        ids_where(&self.receives, |it| {
            it.taking.as_ref().is_some_and(|taking| taking.sender() == peer)
        })
    }

    /// The link with this epoch has failed or closed.
    pub(crate) fn link_lost(&mut self, peer: PeerId, epoch: u64, cause: Error) {
        if self.linked(peer, epoch).is_some() {
            self.unlink(peer, cause);
        }
    }

    /// Closes the link and stops its transfers, but keeps the session for the next one.
    pub(super) fn unlink(&mut self, peer: PeerId, cause: Error) {
        let (now, link_limit) = ((self.clock)(), self.settings.link_limit());
        let Some(session) = self.session(peer) else { return };
        let Some(link) = session.link.take() else { return };
        if std::mem::take(&mut session.heard) {
            session.heard_at = session.heard_at.max(session.checked_at);
        }
        session.unlinked_at = now;
        let heard = session.furthest > session.furthest_before;
        session.failover.unlinked(now - session.linked_at, heard, link_limit);
        session.ahead.relink(false);
        let serves: Vec<_> = session.serves.values().copied().collect();
        self.effects.extend([Effect::Unlink(link, Vec::new()), Effect::Dial(peer)]);
        serves.into_iter().for_each(|task| _ = self.stop_serve(task));
        self.takers(peer).into_iter().for_each(|receive| self.restart_transfer(receive, &cause));
        if let Some(peer) = self.peers.get_mut(&peer) {
            tracing::debug!(target: "tensorlane", peer = %peer.name, %cause, "link lost");
            peer.trouble = Some(cause.with_code(Code::Unavailable));
        }
    }

    /// Fails all work that is bound to the session. `parted` says that the peer has told us of
    /// everything it took. Values that have fully arrived stay, and the others leave gaps.
    pub(super) fn end_session(&mut self, peer: PeerId, error: &Error, parted: bool) {
        self.unlink(peer, error.clone());
        let Some(state) = self.peers.get_mut(&peer) else { return };
        let Some(session) = state.session.take() else { return };
        tracing::info!(target: "tensorlane", peer = %state.name, reason = error.message(), "disconnected");
        (state.trouble, state.moved) = (Some(error.clone()), false);

        session.requests.into_values().for_each(|request| _ = self.remove_request(request));
        self.orphan(peer, session.arrivals.into_values().collect(), error);
        let fate = if parted { Fate::NotDelivered } else { Fate::Unknown };
        for id in
            ids_where(&self.sends, |it| it.head.peer == peer && self.is_bound(peer, it.head.id))
        {
            self.give_up(id, error.clone(), fate);
        }
    }

    pub(super) fn on_goodbye(&mut self, peer: PeerId, why: Parting, settled: bool) {
        let error = match why {
            Parting::Removed => Error::unavailable("the peer has removed this worker"),
            Parting::Closed => Error::unavailable("the peer has closed"),
            Parting::Damaged => mismatch("a frame").context("at the peer"),
        };
        self.end_session(peer, &error, settled);
        if let Some(peer) = self.peers.get_mut(&peer) {
            // A closed peer may come back. One that removed us would rather not hear from us.
            peer.sought &= why != Parting::Removed;
        }
    }
}
