//! The peers that a worker knows of, and the work that waits for them.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Effect, Id, LOCAL, Machine, PeerId,
    frame::{Frame, Parting},
    framing::Framing,
    ids_where,
    session::Session,
};
use crate::{Code, Counters, Error, Result, WorkerName};

/// Longer than the driver's longest pause between attempts.
const HASTY: Duration = Duration::from_secs(3);

pub(super) struct Peer<L> {
    pub(super) name: WorkerName,
    pub(super) session: Option<Session<L>>,
    /// Operations that wait for the next handshake, with when they were posted.
    pub(super) unbound: BTreeMap<Id, Instant>,
    /// Whether it is "not up yet", and so has the connect limit. A lost peer has much less.
    pub(super) awaited: bool,
    /// Why it has no link.
    pub(super) trouble: Option<Error>,

    /// The address from the user, and whether we have got through to it.
    pub(super) address: Option<String>,
    pub(super) reached: bool,
    /// Where the peer itself says that it listens, which we may be unable to reach.
    pub(super) advertised: Option<String>,
    /// Whether to keep dialling even when no work waits for it.
    pub(super) sought: bool,
    pub(super) transports: Option<Vec<String>>,
    /// What the user has done since the last handshake began.
    pub(super) rerouted: bool,
    pub(super) removed: bool,
    /// Whether the user has given a new address, so that the old incarnation may not dial back in.
    pub(super) moved: bool,
    /// The incarnation that the current one replaced, and when.
    pub(super) replaced: Option<(u64, Instant)>,

    /// When its last link was made, and how many in a row have come soon after the one before.
    pub(super) hasty_links: Option<(Instant, u32)>,

    /// By transport, the current one last.
    pub(super) counters: Vec<(Arc<str>, Counters)>,
}

impl<L> Peer<L> {
    fn new(name: WorkerName) -> Self {
        Self {
            name,
            session: None,
            unbound: BTreeMap::new(),
            awaited: true,
            trouble: None,
            address: None,
            reached: false,
            advertised: None,
            sought: false,
            transports: None,
            rerouted: false,
            removed: false,
            moved: false,
            replaced: None,
            hasty_links: None,
            counters: Vec::new(),
        }
    }

    pub(super) fn local(name: WorkerName, incarnation: u64, now: Instant) -> Self {
        let mut peer = Self {
            session: Some(Session::new(0, incarnation, Framing::Plain, now)),
            ..Self::new(name)
        };
        peer.count_under("local".into());
        peer
    }

    /// The counters of `transport`, or else of the one that carries the frames.
    #[inline]
    pub(super) fn counters(&mut self, transport: Option<&Arc<str>>) -> &mut Counters {
        if self.counters.is_empty() {
            self.count_under("none".into());
        }
        let at = transport.map_or(self.counters.len() - 1, |transport| {
            self.counters.iter().position(|(name, _)| name == transport).unwrap_or_else(|| {
                self.counters.insert(0, (transport.clone(), Counters::default()));
                0
            })
        });
        &mut self.counters[at].1
    }

    pub(super) fn count_under(&mut self, transport: Arc<str>) {
        let known = self.counters.iter().position(|(name, _)| *name == transport);
        let entry = known.map_or((transport, Counters::default()), |at| self.counters.remove(at));
        self.counters.push(entry);
    }

    pub(super) fn count_link(&mut self, now: Instant) {
        let hasty = self.hasty_links.filter(|(last, _)| now < *last + HASTY);
        self.hasty_links = Some((now, hasty.map_or(0, |(_, count)| count.saturating_add(1))));
    }

    /// Whether its links die as soon as they are made, so that dialling has to pause between them.
    pub(super) fn is_flapping(&self, now: Instant) -> bool {
        self.hasty_links.is_some_and(|(last, count)| count > 3 && now < last + HASTY)
    }

    /// Whether it has been added, has connected or has been called on, since it was last removed.
    fn has_traces(&self) -> bool {
        let is_set_up = self.address.is_some() || self.transports.is_some();
        is_set_up || self.session.is_some() || !self.counters.is_empty() || !self.unbound.is_empty()
    }

    pub(super) fn is_linked(&self) -> bool {
        self.session.as_ref().is_some_and(|session| session.link.is_some())
    }
}

pub(super) fn rerouted() -> Error {
    Error::unavailable("the peer's transports were changed")
}

impl<L: Clone> Machine<L> {
    #[inline]
    pub(crate) fn peer_id(&mut self, name: &WorkerName) -> PeerId {
        if let Some(&id) = self.peer_ids.get(name) {
            return id;
        }
        let id = self.new_id();
        self.peer_ids.insert(name.clone(), id);
        self.peers.insert(id, Peer::new(name.clone()));
        id
    }

    #[inline]
    pub(super) fn count(
        &mut self,
        peer: PeerId,
        transport: Option<&Arc<str>>,
        change: impl FnOnce(&mut Counters),
    ) {
        if let Some(peer) = self.peers.get_mut(&peer) {
            change(peer.counters(transport));
        }
    }

    /// Says whether a new operation binds to the peer's session now. If not, it waits for the next
    /// handshake.
    #[inline]
    pub(super) fn bind_or_wait(&mut self, peer: PeerId, id: Id) -> bool {
        let Some(state) = self.peers.get_mut(&peer) else { return false };
        if peer == LOCAL || state.is_linked() {
            return true;
        }
        let now = (self.clock)();
        state.unbound.insert(id, now);
        if state.unbound.len() == 1 {
            self.effects.push(Effect::Dial(peer));
            self.tick_by(now);
        }
        false
    }

    pub(super) fn is_bound(&self, peer: PeerId, id: Id) -> bool {
        self.peers.get(&peer).is_some_and(|peer| !peer.unbound.contains_key(&id))
    }

    fn other_peer(&mut self, name: &WorkerName) -> Result<PeerId> {
        self.check_open()?;
        if *name == self.name {
            return Err(Error::invalid(format!("{name} is this worker itself")));
        }
        Ok(self.peer_id(name))
    }

    pub(crate) fn add_peer(&mut self, name: &WorkerName, address: String) -> Result<()> {
        if *name == self.name {
            // Handing every worker the whole address book is natural, and does no harm.
            return self.check_open();
        }
        let id = self.other_peer(name)?;
        let Some(peer) = self.peers.get_mut(&id) else { return Ok(()) };
        let moved = peer.address.as_ref().is_some_and(|old| *old != address);
        peer.address = Some(address);
        peer.sought = true;
        if moved {
            (peer.reached, peer.moved, peer.replaced) = (false, peer.session.is_some(), None);
            self.relink(id, Error::unavailable("the peer was given a new address"));
        }
        if let Some(peer) = self.peers.get_mut(&id).filter(|peer| !peer.is_linked()) {
            peer.awaited = true;
            self.effects.push(Effect::Dial(id));
        }
        Ok(())
    }

    /// Records the address of a peer that we have just dialled without knowing its name.
    pub(crate) fn adopt_peer(&mut self, name: &WorkerName, address: String) {
        let id = self.peer_id(name);
        if let Some(peer) = self.peers.get_mut(&id) {
            (peer.address, peer.reached, peer.sought) = (Some(address), true, true);
        }
    }

    /// Sets which transports to use with one peer, and has the route chosen again.
    pub(crate) fn set_transports(
        &mut self,
        name: &WorkerName,
        transports: Vec<String>,
    ) -> Result<()> {
        let id = self.other_peer(name)?;
        if let Some(peer) =
            self.peers.get_mut(&id).filter(|it| it.transports.as_ref() != Some(&transports))
        {
            (peer.transports, peer.rerouted) = (Some(transports), true);
            self.relink(id, rerouted());
        }
        Ok(())
    }

    /// Gives up the link on the user's word, with a clean slate for every transport.
    fn relink(&mut self, id: PeerId, cause: Error) {
        self.unlink(id, cause);
        if let Some(session) = self.session(id) {
            session.failover.acquit();
            session.failover.shunned.clear();
        }
    }

    /// Fails all work with a peer, discards its unclaimed values, and forgets it.
    pub(crate) fn remove_peer(&mut self, name: &WorkerName) -> Result<()> {
        let known = self.peer_ids.get(name).filter(|id| **id != LOCAL).map(|id| &self.peers[id]);
        if !known.is_some_and(Peer::has_traces) {
            return Err(Error::new(Code::NotFound, format!("{name} is not a peer")));
        }
        let (id, error) = (self.other_peer(name)?, Error::unavailable("the peer was removed"));
        // All of this comes before the goodbye, which says that nothing more will be taken.
        self.fail_unbound(id, &error, |_| true);
        let takers = self.arrivals.values().filter(|it| it.peer == id).filter_map(|it| it.taker);
        let waiting = ids_where(&self.receives, |it| it.head.peer == id);
        let mut arrivals = ids_where(&self.arrivals, |it| it.peer == id && it.taker.is_none());
        arrivals.extend(takers.chain(waiting));
        self.fail_all(arrivals, &error);
        self.fail_all(ids_where(&self.arrivals, |it| it.peer == id), &error);
        self.say_goodbye(id, Parting::Removed);
        self.end_session(id, &error, false);
        // What is still being fenced will want to name the peer, so the entry is swept up later.
        self.peers.insert(
            id,
            Peer { awaited: false, removed: true, trouble: Some(error), ..Peer::new(name.clone()) },
        );
        Ok(())
    }

    pub(super) fn say_goodbye(&mut self, peer: PeerId, why: Parting) {
        // A value that is still mapped here has been taken, but is not free: its fate stays open.
        let settled = self.session(peer).is_some_and(|session| session.leases.is_empty());
        // After damage, values that have fully arrived are kept, and may yet be taken.
        let settled = settled && why != Parting::Damaged;
        // Held, so that it follows every other frame that is.
        self.tell_lazily(peer, &Frame::Goodbye { why, settled });
        if let Some(session) = self.session(peer)
            && let Some(link) = session.link.take()
        {
            let last_words = session.journal.take_unsent();
            self.effects.push(Effect::Unlink(link, last_words));
        }
    }

    /// Fails the operations that wait for a handshake and were posted at a time that `due` picks.
    pub(super) fn fail_unbound(
        &mut self,
        peer: PeerId,
        error: &Error,
        due: impl Fn(Instant) -> bool,
    ) {
        let Some(state) = self.peers.get(&peer) else { return };
        let ids = state.unbound.iter().take_while(|(_, posted)| due(**posted)).map(|(&id, _)| id);
        self.fail_all(ids.collect(), error);
    }
}
