//! One peer: where it listens, how it gets a session and loses it, and the work that waits for one.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::{
    Attachment, Choice, DialFailure, DialOrder, Greeting, Load, Preferences, Session, Standing,
    counters::PeerCounters, state::Liveness,
};
use crate::{
    Code, Error, Fate, Result, WorkerName,
    monitor::{PeerState, PeerStatus, Usage},
    protocol::{
        Effect, OperationId, PeerId, SessionId,
        env::{Env, Event, Phase},
        wire::{GoodbyeReason, mismatch},
    },
};

/// Links that follow each other within this time are flapping. It is longer than the driver's
/// longest pause between attempts.
const FLAP_WINDOW: Duration = Duration::from_secs(3);
/// How long refusals go on before they count, where they may not mean that the peer is dead: it
/// may be restarting, or be about to dial us because we cannot reach it.
const REFUSAL_GRACE: Duration = Duration::from_millis(600);

pub struct Peer {
    id: PeerId,
    name: WorkerName,
    session: Option<Session>,
    /// Operations that wait for the next handshake, with when they were posted.
    unbound: BTreeMap<OperationId, Instant>,
    /// The sends to it that have yet to end, answers to fetches included.
    sends: usize,
    absence: Absence,
    /// Why it has no link.
    last_error: Option<Error>,

    /// The address from the user, and whether a dial of ours has got through since that changed.
    address: Option<String>,
    reached: bool,
    /// Where the peer itself says that it listens, which we may be unable to reach.
    advertised: Option<String>,
    /// Whether to keep dialling even when no work waits for it.
    keeps_dialling: bool,
    transports: Option<Vec<String>>,
    /// What the user has done since the last handshake began.
    rerouted: bool,
    removed: bool,
    /// Whether the user has given a new address, so that the old incarnation may not dial back in.
    moved: bool,
    /// The incarnation that the current one replaced, and when.
    replaced: Option<(u64, Instant)>,
    /// When its last link was made, and how many in a row have come soon after the one before.
    recent_links: Option<(Instant, u32)>,
    counters: PeerCounters,
}

/// What it means that a peer has no link, and so how long work waits for one.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Absence {
    /// Work waits for the connect limit.
    NotUpYet,
    /// Work waits for the silence limit, or until a dial is refused.
    Lost,
}

fn rerouted() -> Error {
    Error::unavailable("the peer's transports were changed")
}

impl Peer {
    pub fn new(id: PeerId, name: WorkerName) -> Self {
        Self {
            id,
            name,
            session: None,
            unbound: BTreeMap::new(),
            sends: 0,
            absence: Absence::NotUpYet,
            last_error: None,
            address: None,
            reached: false,
            advertised: None,
            keeps_dialling: false,
            transports: None,
            rerouted: false,
            removed: false,
            moved: false,
            replaced: None,
            recent_links: None,
            counters: PeerCounters::default(),
        }
    }

    pub fn local(env: &Env) -> Self {
        let mut peer = Self::new(PeerId::LOCAL, env.name().clone());
        peer.session = Some(Session::local(env));
        peer.counters.set_current("local".into());
        peer
    }

    pub fn name(&self) -> &WorkerName {
        &self.name
    }

    #[inline]
    pub fn session(&mut self) -> Option<&mut Session> {
        self.session.as_mut()
    }

    pub fn has_session(&self) -> bool {
        self.session.is_some()
    }

    #[inline]
    pub fn is_linked(&self) -> bool {
        self.session.as_ref().is_some_and(|session| session.epoch().is_some())
    }

    pub fn is_removed(&self) -> bool {
        self.removed
    }

    /// Whether it has been added, or has a session.
    pub fn is_listed(&self) -> bool {
        self.id != PeerId::LOCAL && (self.address.is_some() || self.has_session())
    }

    /// Whether a tick has anything to do for it.
    pub fn is_active(&self) -> bool {
        self.id != PeerId::LOCAL && (self.has_session() || !self.unbound.is_empty())
    }

    /// Whether it is remembered only so that calls to it fail fast.
    pub fn is_unused(&self) -> bool {
        let is_set_up = self.address.is_some() || self.transports.is_some();
        !is_set_up && !self.has_session() && self.unbound.is_empty()
    }

    /// Whether it has been added, has connected or has been called on, since it was last removed.
    pub fn is_known(&self) -> bool {
        !self.is_unused() || !self.counters.is_empty()
    }

    pub fn counters(&self) -> &PeerCounters {
        &self.counters
    }

    #[inline]
    pub fn counters_mut(&mut self) -> &mut PeerCounters {
        &mut self.counters
    }

    /// See [`PeerCounters::report`].
    pub fn report(&mut self, pending: usize, report: &mut Vec<Usage>) {
        self.counters.report(&self.name, pending, report);
    }

    /// What an observer is told, but for the routes.
    pub fn status(&self, env: &Env, pending: usize) -> PeerStatus {
        let state = match self.absence {
            _ if self.id == PeerId::LOCAL => PeerState::Local,
            _ if self.is_linked() => PeerState::Connected,
            _ if self.has_session() => PeerState::Reconnecting,
            Absence::NotUpYet => PeerState::Connecting,
            Absence::Lost => PeerState::Gone,
        };
        let session = self.session.as_ref().filter(|_| self.id != PeerId::LOCAL);
        PeerStatus {
            name: self.name.to_string(),
            state,
            address: self.address.as_ref().or(self.advertised.as_ref()).cloned(),
            error: self.last_error.as_ref().map(PeerStatus::reason),
            silence: session.map(|session| session.silence(env.now())),
            pending,
            counters: self.counters.total(),
            routes: Vec::new(),
        }
    }

    pub fn sends(&self) -> usize {
        self.sends
    }

    #[inline]
    pub fn begin_send(&mut self) {
        self.sends += 1;
    }

    #[inline]
    pub fn end_send(&mut self) {
        self.sends -= 1;
    }

    pub fn record_failure(&mut self, operation: OperationId) {
        self.stop_waiting(operation);
        if !self.removed {
            self.counters.of(None).errors += 1;
        }
    }

    /// Says whether a new operation binds to the session now. If not, it waits for the next
    /// handshake.
    #[inline]
    pub fn bind_or_wait(&mut self, env: &mut Env, operation: OperationId) -> bool {
        if self.id == PeerId::LOCAL || self.is_linked() {
            return true;
        }
        self.unbound.insert(operation, env.now());
        if self.unbound.len() == 1 {
            env.emit(Effect::Dial(self.id));
            env.tick_peer_by(self.id, env.now());
        }
        false
    }

    pub fn is_bound(&self, operation: OperationId) -> bool {
        !self.unbound.contains_key(&operation)
    }

    /// The operation no longer needs a handshake.
    pub fn stop_waiting(&mut self, operation: OperationId) {
        self.unbound.remove(&operation);
    }

    /// Fails the operations that wait for a handshake and were posted at a time that `due` picks.
    pub fn fail_unbound(&self, env: &mut Env, error: Error, due: impl Fn(Instant) -> bool) {
        let due = self.unbound.iter().take_while(|(_, posted)| due(**posted));
        env.raise(Event::Unreachable(due.map(|(&id, _)| id).collect(), error));
    }

    pub fn set_address(&mut self, env: &mut Env, address: String) {
        let moved = self.address.as_ref().is_some_and(|old| *old != address);
        (self.address, self.keeps_dialling) = (Some(address), true);
        if moved {
            (self.reached, self.moved, self.replaced) = (false, self.has_session(), None);
            self.relink(env, Error::unavailable("the peer was given a new address"));
        }
        if !self.is_linked() {
            self.absence = Absence::NotUpYet;
            env.emit(Effect::Dial(self.id));
        }
    }

    /// Records the address at which we have just dialled it, without knowing its name.
    pub fn adopt(&mut self, address: String) {
        (self.address, self.reached, self.keeps_dialling) = (Some(address), true, true);
    }

    /// Sets which transports to use, and has the route chosen again.
    pub fn set_transports(&mut self, env: &mut Env, transports: Vec<String>) {
        if self.transports.as_ref() != Some(&transports) {
            (self.transports, self.rerouted) = (Some(transports), true);
            self.relink(env, rerouted());
        }
    }

    /// Gives up the link because the user has changed the route. No transport is to blame.
    fn relink(&mut self, env: &mut Env, cause: Error) {
        self.unlink(env, cause);
        self.session.iter_mut().for_each(|session| session.failover().reset());
    }

    /// Forgets all but the name and the count of sends, which operations that are still being fenced will want.
    pub fn mark_removed(&mut self, error: Error) {
        let blank = Self { sends: self.sends, ..Self::new(self.id, self.name.clone()) };
        *self = Self { absence: Absence::Lost, removed: true, last_error: Some(error), ..blank };
    }

    fn is_retry_due(&self, env: &Env) -> bool {
        env.phase() == Phase::Open
            && self.session.as_ref().is_some_and(|session| session.is_retry_due(env.now()))
    }

    /// Whether to dial it now, and where.
    pub fn dial_order(&self, env: &Env) -> Option<DialOrder> {
        let (retry, urgent) = (self.is_retry_due(env), self.has_session() || self.is_active());
        let is_wanted = (retry || !self.is_linked()) && (urgent || self.keeps_dialling);
        let is_flapping = |(last, count)| count > 3 && env.now() < last + FLAP_WINDOW;
        (is_wanted && env.phase() != Phase::Closed).then(|| DialOrder {
            name: self.name.clone(),
            address: self.address.clone(),
            advertised: self.advertised.clone(),
            incarnation: self.session.as_ref().map(Session::incarnation),
            urgent,
            retry,
            flapping: self.recent_links.is_some_and(is_flapping),
        })
    }

    /// A handshake that began at `began` has failed.
    pub fn dial_failed(
        &mut self,
        env: &mut Env,
        began: Instant,
        failure: DialFailure,
        error: Error,
    ) {
        if self.is_linked() {
            return;
        }
        let lost = error.clone().with_code(Code::Unavailable).context("the peer is lost");
        self.last_error = Some(error.clone());
        match failure {
            DialFailure::Transient => {}
            DialFailure::Permanent => {
                self.end_session(env, lost, Fate::Unknown);
                self.fail_unbound(env, error, |_| true);
            }
            DialFailure::Refused => {
                let grace = if self.reached { Duration::ZERO } else { REFUSAL_GRACE };
                let unlinked = self.session.as_ref().and_then(Session::unlinked_since);
                if unlinked.is_some_and(|since| began >= since + grace) {
                    self.end_session(env, lost.clone(), Fate::Unknown);
                }
                if self.absence == Absence::Lost {
                    self.fail_unbound(env, lost, |posted| posted + REFUSAL_GRACE <= began);
                }
            }
        }
    }

    /// A retry has made this choice. Says whether that beats the link in use.
    pub fn retried(&mut self, env: &Env, choice: &Choice) -> bool {
        let (now, link_limit) = (env.now(), env.settings().link_limit());
        self.session().is_some_and(|it| it.failover().retried(choice, now, link_limit))
    }

    /// A dial for a retry is over, though it may not have reached the peer.
    pub fn end_retry(&mut self, env: &Env) {
        if self.is_retry_due(env) {
            self.retried(env, &Choice::default());
        }
    }

    /// The first step of a handshake, which may turn the peer away.
    pub fn standing(&mut self, env: &Env, greeting: &Greeting) -> Result<(Standing, Preferences)> {
        let (us, retries) = (env.name(), self.is_retry_due(env));
        let refuse = |why: String| Err(Error::new(Code::FailedPrecondition, why));
        if self.id == PeerId::LOCAL {
            return refuse(format!("both workers are named {us}"));
        }
        (self.rerouted, self.removed) = (false, false);
        let afresh = Preferences { chosen: self.transports.clone(), ..Preferences::default() };
        let replaced =
            self.replaced.filter(|it| !greeting.we_dialled && it.0 == greeting.incarnation);
        let Some(session) = &mut self.session else {
            // The handshake of the one that replaces it may still be under way.
            if replaced.is_some_and(|(_, at)| env.now() < at + env.settings().link_limit()) {
                return Err(Error::unavailable(format!("{us} is meeting another worker")));
            }
            return Ok((Standing::default(), afresh));
        };
        let same = session.incarnation() == greeting.incarnation;
        if !greeting.we_dialled && same && self.moved {
            return Err(Error::unavailable(format!("{us} is trying a new address")));
        }
        // Otherwise two live workers with one name would keep throwing each other out.
        if replaced.is_some() {
            return refuse(format!("{us} now knows another worker as {}", self.name));
        }
        if !same {
            return Ok((Standing::default(), afresh));
        }
        let demoted = session.failover().demoted().to_vec();
        Ok((session.standing(), Preferences { demoted, retries, ..afresh }))
    }

    /// The second step: lets go of any old link, and of any session but `session`. Returns how much
    /// of the peer's stream has been handled.
    pub fn prepare(&mut self, env: &mut Env, greeting: &Greeting, session: SessionId) -> u64 {
        match self.session.as_ref().map(|old| (old.id(), old.incarnation())) {
            Some(old) if old == (session, greeting.incarnation) => {
                self.unlink(env, Error::unavailable("the peer connected again"));
            }
            Some((_, old)) if old != greeting.incarnation => {
                self.end_session(env, Error::unavailable("the peer has restarted"), Fate::Unknown);
                self.replaced = Some((old, env.now()));
            }
            Some(_) => {
                let error = Error::unavailable("the peer gave us up as lost");
                self.end_session(env, error, Fate::Unknown);
            }
            None => {}
        }
        self.session().map_or(0, |session| session.journal().received())
    }

    /// The last step: begins or resumes the session over the new link.
    pub fn attach(&mut self, env: &mut Env, greeting: &Greeting, link: Attachment) -> Result<()> {
        let expected = link.resumed.then_some((link.session, None));
        let current = self.session.as_ref().map(|session| (session.id(), session.epoch()));
        if env.phase() == Phase::Closed || current != expected {
            return Err(Error::unavailable("the session changed during the handshake"));
        }
        if !link.resumed && link.offset != 0 {
            return Err(Error::protocol("it resumed a session that is new"));
        }
        if self.removed {
            return Err(Error::unavailable("the peer was removed"));
        }
        let (transport, now) = (link.choice.connected.first().cloned(), env.now());
        env.count_sessions(usize::from(self.has_session()), 1);
        let new = || Session::new(env, link.session, self.id, greeting);
        self.session.get_or_insert_with(new).attach(env, greeting, link)?;
        (self.absence, self.last_error, self.moved) = (Absence::Lost, None, false);
        self.reached |= greeting.we_dialled;
        let recent = self.recent_links.filter(|(last, _)| now < *last + FLAP_WINDOW);
        self.recent_links = Some((now, recent.map_or(0, |(_, count)| count.saturating_add(1))));
        self.keeps_dialling = self.address.is_some();
        self.advertised.clone_from(&greeting.advertised);
        transport.into_iter().for_each(|transport| self.counters.set_current(transport));
        if self.rerouted {
            // The peer has this session now, so keep it, but send nothing on this route.
            self.unlink(env, rerouted());
        } else {
            let waiting = std::mem::take(&mut self.unbound).into_keys().collect();
            env.raise(Event::Linked(self.id, waiting));
        }
        Ok(())
    }

    /// Closes the link, which stops its transfers, but keeps the session for the next one.
    pub fn unlink(&mut self, env: &mut Env, cause: Error) {
        if self.session().is_some_and(|session| session.detach(env)) {
            tracing::debug!(target: "tensorlane", peer = %self.name, %cause, "link lost");
            env.emit(Effect::Dial(self.id));
            env.raise(Event::Unlinked(self.id, cause.clone()));
            self.last_error = Some(cause.with_code(Code::Unavailable));
        }
    }

    /// Fails all work that is bound to the session. `fate` is `NotDelivered` only if the peer has
    /// told us of everything that it took.
    pub fn end_session(&mut self, env: &mut Env, error: Error, fate: Fate) {
        self.unlink(env, error.clone());
        if self.session.take().is_some() {
            tracing::info!(target: "tensorlane", peer = %self.name, reason = error.message(), "disconnected");
            (self.last_error, self.moved) = (Some(error.clone()), false);
            env.count_sessions(usize::from(self.id != PeerId::LOCAL), 0);
            env.raise(Event::SessionEnded(self.id, error, fate));
        }
    }

    /// Ends the session, and tells the peer so.
    pub fn say_goodbye(&mut self, env: &mut Env, why: GoodbyeReason, error: Error) {
        self.session.iter_mut().for_each(|session| session.say_goodbye(env, why));
        self.end_session(env, error, Fate::Unknown);
    }

    pub fn on_goodbye(&mut self, env: &mut Env, why: GoodbyeReason, settled: bool) {
        let error = match why {
            GoodbyeReason::Removed => Error::unavailable("the peer has removed this worker"),
            GoodbyeReason::Closed => Error::unavailable("the peer has closed"),
            GoodbyeReason::Damaged => mismatch("a frame").context("at the peer"),
        };
        self.end_session(env, error, if settled { Fate::NotDelivered } else { Fate::Unknown });
        // A closed peer may come back. One that has removed us does not want to be dialled.
        self.keeps_dialling &= why != GoodbyeReason::Removed;
    }

    /// Sends a heartbeat or gives the peer up, and says when to call again.
    pub fn tick_session(&mut self, env: &mut Env, load: Load, we_stalled: bool) -> Option<Instant> {
        let next = match self.session()?.tick(env, load, we_stalled) {
            Liveness::Alive(next) => next,
            Liveness::LinkSilent(next) => {
                self.unlink(env, Error::unavailable("the link fell silent"));
                next
            }
            Liveness::Dead => {
                let silent =
                    format!("the peer has been silent for {:?}", env.settings().silence_limit);
                let error = self.last_error.clone().map(|it| it.context(&silent));
                let error =
                    error.unwrap_or(Error::unavailable(&silent)).with_code(Code::Unavailable);
                self.end_session(env, error.clone(), Fate::Unknown);
                if self.absence == Absence::Lost {
                    self.fail_unbound(env, error, |_| true);
                }
                return None;
            }
        };
        if self.is_retry_due(env) {
            env.emit(Effect::Dial(self.id));
        }
        Some(next)
    }

    /// Fails the operations that have waited too long for a link, and says when the next one has.
    pub fn tick_unbound(&self, env: &mut Env) -> Option<Instant> {
        let (now, (limit, setting)) = (
            env.now(),
            match self.absence {
                Absence::NotUpYet => (env.settings().connect_limit, "connect_limit"),
                Absence::Lost => (env.settings().silence_limit, "silence_limit"),
            },
        );
        if *self.unbound.first_key_value()?.1 + limit <= now {
            let error = match &self.last_error {
                Some(error) => error.clone().with_code(Code::Unavailable),
                None if self.address.is_some() => Error::unavailable("the peer does not answer"),
                None => Error::unavailable("the peer has no address, and has not dialled in")
                    .with_remedy("call `add_peer`, or check the name"),
            };
            let error = error.context(format_args!("no connection within {limit:?} (`{setting}`)"));
            self.fail_unbound(env, error, |posted| posted + limit <= now);
        }
        self.unbound.values().map(|posted| *posted + limit).find(|due| *due > now)
    }
}
