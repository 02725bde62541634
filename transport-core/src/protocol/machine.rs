//! The dispatcher: it hands each input to its owner, and each owner's events to those they concern.

use std::{
    ops::RangeInclusive,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Action, Attachment, Choice, Context, DialFailure, DialOrder, Effect, Epoch, Greeting, Journal,
    OfferId, OperationId, PeerId, Preferences, Progress, PublicationId, Published, ReceiveJob,
    ReceiveRequest, ServeId, SessionId, Standing, Started, Status, StreamJob, TaskId, TransferId,
    Urgency, Work,
    catalog::{Catalog, Request, Selected},
    env::{Env, Event, Phase},
    ids::SendId,
    inbound::{Announcement, Inbound, check_edge},
    inspect::View,
    operation::check_incarnation,
    outbound::Outbound,
    outcome::Origin,
    session::{Load, Peer, Peers},
    wire::{Frame, Framing, GoodbyeReason, RawFrame, TransferMode, parse_device_type},
};
use crate::{
    Code, DeviceType, Ending, Error, Fate, Key, PublishOptions, Result, Settings, Value,
    WorkerName, key,
    monitor::Usage,
    value::{Outgoing, codec},
};

/// Room for the acknowledgements that follow a small message.
const TRAILER: usize = 32;
const IDLE_TICK: Duration = Duration::from_secs(60);

/// One worker's whole protocol state.
///
/// The driver gives it the time with [`set_time`](Self::set_time), then any inputs, and then calls
/// [`flush`](Self::flush) and takes the actions and the effects.
pub struct Machine {
    cx: Context,
    outbound: Outbound,
    inbound: Inbound,
    catalog: Catalog,
}

/// Time and outputs.
impl Machine {
    pub fn new(name: WorkerName, incarnation: u64, settings: Arc<Settings>, now: Instant) -> Self {
        let env = Env::new(name, incarnation, settings, now);
        let (outbound, inbound, catalog) = Default::default();
        Self { cx: Context { peers: Peers::new(&env), env }, outbound, inbound, catalog }
    }

    /// Every input needs this first.
    #[inline]
    pub fn set_time(&mut self, now: Instant) {
        self.cx.env.set_time(now);
    }

    /// Ends a batch of inputs. Shows `write` the journal of each linked peer that has new frames, and
    /// how soon it wants writing.
    #[inline]
    pub fn flush(&mut self, mut write: impl FnMut(PeerId, &mut Journal, Urgency)) {
        self.dispatch();
        while self.cx.env.take_own_unflushed() {
            self.handle_own_frames();
        }
        while let Some((peer, urgent)) = self.cx.env.next_unflushed() {
            if let Some(session) = self.cx.peers.session(peer).filter(|it| it.epoch().is_some()) {
                let urgency = match (session.streams().has_requests(), urgent) {
                    (true, _) => Urgency::Streams,
                    (false, true) => Urgency::Now,
                    (false, false) => Urgency::Lazy,
                };
                write(peer, session.journal(), urgency);
            }
        }
    }

    /// Has the next [`flush`](Self::flush) show this peer's journal.
    pub fn mark_unflushed(&mut self, peer: PeerId) {
        self.cx.env.mark_unflushed(peer, true);
    }

    #[inline]
    pub fn has_actions(&self) -> bool {
        self.cx.env.has_actions()
    }

    pub fn take_actions(&mut self) -> impl Iterator<Item = Action> {
        self.cx.env.take_actions()
    }

    /// Swaps the effects into the `empty` list.
    #[inline]
    pub fn take_effects(&mut self, empty: &mut Vec<Effect>) {
        self.cx.env.take_effects(empty);
    }

    /// What can be read of its state.
    pub fn view(&self) -> View<'_> {
        View::new(&self.cx, &self.outbound, &self.inbound, &self.catalog)
    }

    /// What the counters have gained since the last call, and what is pending now.
    pub fn take_usage(&mut self) -> Vec<Usage> {
        self.cx.peers.take_usage(|peer| self.inbound.count_naming(peer))
    }

    #[inline]
    fn dispatch(&mut self) {
        if self.cx.env.has_events() {
            self.dispatch_events();
        }
    }

    fn dispatch_events(&mut self) {
        let Self { cx, outbound, inbound, catalog } = self;
        while let Some(event) = cx.env.next_event() {
            match event {
                Event::Linked(peer, waiting) => {
                    for operation in waiting {
                        match operation {
                            OperationId::Send(id) => outbound.announce(cx, id),
                            OperationId::Receive(id) => inbound.bind(cx, id),
                            OperationId::Publication(_) => {}
                        }
                    }
                    inbound.on_linked(cx, peer);
                }
                Event::Unlinked(peer, cause) => {
                    outbound.on_unlinked(&mut cx.env, peer);
                    inbound.on_unlinked(cx, peer, &cause);
                }
                Event::SessionEnded(peer, error, fate) => {
                    catalog.on_session_ended(&mut cx.env, peer);
                    inbound.on_session_ended(cx, peer, &error);
                    if cx.peers.get(peer).is_none_or(|it| it.sends() > 0) {
                        outbound.on_session_ended(cx, peer, &error, fate);
                    }
                    cx.peers.on_session_ended(peer);
                }
                Event::Unreachable(operations, error) => {
                    let mut receives = Vec::new();
                    for operation in operations {
                        match operation {
                            OperationId::Send(id) => outbound.revoke(cx, id, error.clone()),
                            OperationId::Receive(id) => receives.push(id),
                            OperationId::Publication(_) => {}
                        }
                    }
                    inbound.fail_each(cx, receives, &error);
                }
                Event::AnswerEnded(publication, send, was_taken) => {
                    catalog.on_answer_ended(cx, publication, send, was_taken)
                }
            }
        }
    }

    /// Does what is due, and says when to call again.
    pub fn tick(&mut self) -> Instant {
        let (now, due) = (self.cx.env.now(), self.cx.env.begin_tick());
        // If we are this late, we were stopped or starved ourselves, and the silence is our own.
        let we_stalled =
            now.saturating_duration_since(due) > self.cx.env.settings().silence_limit / 8;
        while let Some(operation) = self.cx.env.next_expired() {
            let passed = || Error::new(Code::DeadlineExceeded, "the deadline passed");
            match operation {
                OperationId::Send(id) => self.outbound.expire(&mut self.cx, id, passed()),
                OperationId::Receive(_) => self.fail(operation, passed()),
                OperationId::Publication(id) => {
                    self.catalog.expire(&mut self.cx, &mut self.outbound, id)
                }
            }
        }
        let next = self.inbound.tick(&mut self.cx).unwrap_or(now + IDLE_TICK);
        let due = self.cx.env.take_due_peers();
        for id in if we_stalled { self.cx.peers.ids_where(Peer::is_active) } else { due } {
            self.tick_peer(id, we_stalled);
        }
        if let Some(mut unused) = self.cx.peers.excess_unused(&mut self.cx.env) {
            self.inbound.forget_peers(&mut self.cx, &mut unused);
            unused.into_iter().for_each(|id| self.cx.peers.forget(id));
        }
        self.cx.env.end_tick(next)
    }

    fn tick_peer(&mut self, id: PeerId, we_stalled: bool) {
        let Some(peer) = self.cx.peers.get(id).filter(|peer| peer.is_active()) else { return };
        let load = if peer.sends() > 0 || self.inbound.needs(id) { Load::Busy } else { Load::Idle };
        let heartbeat = self.with_peer(id, |peer, env| peer.tick_session(env, load, we_stalled));
        let limit = self.with_peer(id, |peer, env| peer.tick_unbound(env));
        if let Some(next) = [heartbeat, limit].into_iter().flatten().flatten().min() {
            self.cx.env.tick_peer_by(id, next);
        }
    }
}

/// Callers' operations.
impl Machine {
    /// The id of the peer with this name, which need not have been added.
    #[inline]
    pub fn peer_id(&mut self, name: &WorkerName) -> PeerId {
        self.cx.peers.id(&mut self.cx.env, name)
    }

    /// Whether a caller may start an operation in `step` now.
    #[inline]
    fn admit(&self, step: u64, key: &Key) -> Result<()> {
        let (env, pending) =
            (&self.cx.env, self.outbound.count() + self.inbound.count() + self.catalog.count());
        env.check_open()?;
        env.settings().check_name(key.name())?;
        env.settings().check_pending(pending + 1)?;
        env.dead_steps().check(step)
    }

    /// Refuses a key whose `end` is not this worker.
    #[inline]
    fn check_is_us(&self, end: &str, worker: &WorkerName) -> Result<()> {
        match self.cx.env.name() {
            us if us == worker => Ok(()),
            us => Err(Error::invalid(format!("the key's {end} is {worker}, not {us}"))),
        }
    }

    /// Starts a delivery to `peer`, the key's destination. On a live link `write` gets its frame at once.
    #[inline]
    pub fn send(
        &mut self,
        peer: PeerId,
        (step, key): (u64, &Key),
        value: Outgoing,
        write: impl FnOnce(&mut Journal),
    ) -> Result<Started> {
        let admitted = self
            .admit(step, key)
            .and_then(|()| self.check_is_us("source", &key.src().worker))
            .and_then(|()| check_incarnation(key, self.cx.env.incarnation()));
        if let Err(error) = admitted {
            self.cx.env.release(value);
            let error = error.with_peer(&key.dst().worker).with_fate(Fate::NotDelivered);
            return Err(error.with_key(key::label(key.edge(), step)));
        }
        self.cx.peers.begin_send(peer, step);
        Ok(self.outbound.send(&mut self.cx, peer, (step, key), value, write))
    }

    /// Starts a receive or a fetch from `peer`, the key's source, or from any.
    #[inline]
    pub fn receive(&mut self, peer: Option<PeerId>, request: ReceiveRequest) -> Result<Started> {
        let ReceiveRequest { step, ref key, .. } = request;
        let admitted =
            self.admit(step, key).and_then(|()| self.check_is_us("destination", &key.dst().worker));
        if let Err(error) = admitted {
            let error = error.with_key(key::label(key.edge(), step));
            let error = if peer.is_some() { error.with_peer(&key.src().worker) } else { error };
            self.cx.env.release(Box::new(request.out));
            return Err(error);
        }
        Ok(self.inbound.receive(&mut self.cx, peer, request))
    }

    /// Publishes `value` as version `step`.
    pub fn publish(
        &mut self,
        step: u64,
        name: &str,
        value: Outgoing,
        options: PublishOptions,
    ) -> Result<Published> {
        let key = Key::new(self.cx.env.name().clone(), self.cx.env.name().clone(), name);
        if let Err(error) = self.admit(step, &key).and_then(|()| self.catalog.check_new(name, step))
        {
            self.cx.env.release(value);
            return Err(error.with_key(key::label(key.edge(), step)));
        }
        Ok(self.catalog.publish(&mut self.cx, (step, &key), value, options))
    }

    /// Starts a publication's lease anew.
    pub fn renew(&mut self, id: PublicationId, lease: Option<Duration>) -> Result<()> {
        self.catalog.renew(&mut self.cx.env, id, lease)
    }

    /// Discards the value of an offer, and tells its sender `reason`.
    pub fn reject(&mut self, offer: &OfferId, reason: Error) -> Result<bool> {
        self.inbound.reject(&mut self.cx, offer, reason)
    }

    /// Lets the value of an offer be offered again.
    pub fn drop_offer(&mut self, offer: &OfferId) {
        self.inbound.drop_offer(&mut self.cx, offer);
    }

    /// An [`Effect::Select`] has been run.
    pub fn selected(&mut self, selected: Selected) {
        self.catalog.on_selected(&mut self.cx, &mut self.outbound, selected);
    }

    /// Refuses new readers, lets the active ones finish, and fences those left after `timeout`.
    pub fn withdraw(&mut self, id: PublicationId, timeout: Option<Duration>) {
        timeout.into_iter().for_each(|it| self.catalog.set_timeout(&mut self.cx.env, id, it));
        self.catalog.withdraw(&mut self.cx, id, Ending::Withdrawn);
    }

    /// Fails an operation as soon as its memory is fenced. The first failure wins.
    pub fn fail(&mut self, operation: OperationId, error: Error) {
        let Self { cx, outbound, inbound, catalog } = self;
        match operation {
            OperationId::Send(id) => outbound.revoke(cx, id, error),
            OperationId::Receive(id) => _ = inbound.fail(cx, id, error),
            OperationId::Publication(id) => catalog.fence(cx, outbound, id, &error),
        }
    }

    /// Fails a receive whose result nobody will see. Says whether it had yet to end.
    pub fn abandon(&mut self, operation: OperationId, error: Error) -> bool {
        matches!(operation, OperationId::Receive(id) if self.inbound.abandon(&mut self.cx, id, error))
    }

    /// Returns what a receive took, but whose caller never looked, to its place.
    pub fn put_back(&mut self, origin: Origin, value: Result<Value>) {
        self.inbound.put_back(&mut self.cx, origin, value);
    }

    /// The last view of a mapped receive is gone.
    pub fn end_lease(&mut self, peer: PeerId, lease: TransferId) {
        self.cx
            .peers
            .session(peer)
            .into_iter()
            .for_each(|it| it.end_lease(&mut self.cx.env, lease));
    }

    /// Has an operation fail after `timeout`, unless it has an earlier deadline.
    pub fn set_timeout(&mut self, operation: OperationId, timeout: Duration) {
        let env = &mut self.cx.env;
        match operation {
            OperationId::Send(id) => self.outbound.set_timeout(env, id, timeout),
            OperationId::Receive(id) => self.inbound.set_timeout(env, id, timeout),
            OperationId::Publication(id) => self.catalog.set_timeout(env, id, timeout),
        }
    }

    /// Aborts `step` with `status`, or ends it. The first status wins.
    pub fn abort(&mut self, step: u64, status: Option<Error>) -> Result<()> {
        let Self { cx, outbound, inbound, catalog } = self;
        if step == 0 {
            return Err(Error::invalid("step 0 cannot be aborted or ended"));
        }
        if cx.env.dead_steps().check(step).is_err() {
            return Ok(());
        }
        let status = status.map(|status| {
            let secondary = matches!(status.code(), Code::Cancelled | Code::Aborted);
            Status::from(&status).into_error().with_secondary(secondary)
        });
        cx.env.end_step(step, status);
        cx.peers.report_step(&mut cx.env, step);
        if let Err(error) = cx.env.dead_steps().check(step) {
            inbound.abort_step(cx, step, &error);
            catalog.abort_step(cx, outbound, step, &error);
            outbound.abort_step(cx, step, &error);
        }
        Ok(())
    }
}

/// Frames.
impl Machine {
    /// Handles the whole frames at the front of `bytes`, which came over the link with this epoch,
    /// and says how many bytes that was. A peer that breaks the protocol loses its session.
    ///
    /// With `hurry`, it leaves the few bytes after a frame that has ended an operation for later.
    pub fn ingest(&mut self, peer: PeerId, epoch: Epoch, bytes: &[u8], hurry: bool) -> usize {
        let mut rest = bytes;
        let error = loop {
            let Some(session) = self.cx.peers.linked(peer, epoch) else { return bytes.len() };
            let frame = match session.next_frame(&mut self.cx.env, rest) {
                Ok(Some(frame)) => frame,
                Ok(None) => return bytes.len() - rest.len(),
                Err(error) if error.code() == Code::DataLoss => {
                    // Nothing says which operation the frame was for.
                    self.with_peer(peer, |it, env| {
                        it.say_goodbye(env, GoodbyeReason::Damaged, error)
                    });
                    return bytes.len();
                }
                Err(error) => break error,
            };
            rest = &rest[frame.len..];
            if let Err(error) = self.handle(peer, &frame) {
                break error;
            }
            self.dispatch();
            if rest.is_empty() || hurry && rest.len() <= TRAILER && self.cx.env.has_effects() {
                return bytes.len() - rest.len();
            }
        };
        let error = error.with_code(Code::Unavailable);
        self.with_peer(peer, |it, env| it.end_session(env, error, Fate::Unknown));
        bytes.len()
    }

    fn handle_own_frames(&mut self) {
        let frames = self.cx.peers.session(PeerId::LOCAL).map(|own| own.journal().take_unsent());
        let mut frames = frames.as_deref().unwrap_or_default();
        while let Ok(Some(frame)) = Framing::Plain.first(frames) {
            self.handle(PeerId::LOCAL, &frame).expect("our own frames are well formed");
            self.dispatch();
            frames = &frames[frame.len..];
        }
    }

    fn handle(&mut self, peer: PeerId, raw: &RawFrame<'_>) -> Result<()> {
        let Self { cx, outbound, inbound, catalog } = self;
        let (mut tail, damaged) = (raw.frame, raw.damaged);
        let frame = codec::take(&mut tail)?;
        let announcement = |id: SendId, step, mode| {
            let is_local = mode == TransferMode::Local && peer == PeerId::LOCAL;
            let local = is_local.then(|| outbound.local_value(id)).flatten();
            Announcement { peer, id, step, mode, tail, damaged, local }
        };
        match frame {
            Frame::Value { id, step, edge, mode } => {
                inbound.on_value(cx, announcement(id, step, mode), edge)?
            }
            Frame::Reply { id, fetch, version, mode } => {
                inbound.on_reply(cx, announcement(id, version, mode), fetch)?
            }
            Frame::Body { id } => inbound.on_body(cx, peer, id, (tail, damaged))?,
            Frame::Revoke { id, status } => inbound.on_revoke(cx, peer, id, status.into_error()),
            Frame::ToReceiver { transfer } => inbound.on_bulk_message(cx, peer, transfer, tail)?,
            Frame::Confirm { transfer, checksum } => {
                inbound.on_confirm(cx, peer, transfer, checksum)?
            }
            Frame::Description { fetch, version } => {
                inbound.on_description(cx, peer, fetch, (version, tail))
            }
            Frame::Refuse { fetch, status } => {
                inbound.on_refuse(cx, peer, fetch, status.into_error())
            }

            Frame::Taken { id } => outbound.on_verdict(cx, peer, id, Ok(()))?,
            Frame::Dropped { id, status } => {
                outbound.on_verdict(cx, peer, id, Err(status.into_error()))?
            }
            Frame::Want { id } => outbound.on_want(cx, peer, id)?,
            Frame::Pull { id, transfer, epoch } => outbound.on_pull(cx, peer, id, transfer, epoch),
            Frame::ToSender { transfer } => outbound.on_bulk_message(cx, peer, transfer, tail)?,
            Frame::Stream { id, epoch } => outbound.on_stream(cx, peer, id, epoch),
            Frame::Read { serve } => outbound.on_read(&mut cx.env, peer, serve),
            Frame::Skipped { id } => outbound.on_skipped(peer, id),
            Frame::Ready { step, edge, seen } => {
                _ = cx.peers.session(peer).map(|it| it.on_ready((step, edge), seen))
            }
            Frame::Stop { transfer } => outbound.on_stop(cx, peer, transfer),

            Frame::Fetch { fetch, name, version, purpose, waits } => {
                let (name, selection, since) = (name.into(), tail.into(), cx.env.now());
                let request =
                    Request { peer, fetch, name, version, purpose, waits, selection, since };
                catalog.on_fetch(cx, inbound, request);
            }
            Frame::Unfetch { fetch } => catalog.on_unfetch(&mut cx.env, peer, fetch),

            Frame::Abort { step, status } => self.on_ended(peer, step..=step, Some(status))?,
            Frame::Ended { first, last } => self.on_ended(peer, first..=last, None)?,
            Frame::Watch { step } => cx.peers.on_watch(&mut cx.env, peer, step),
            // One that is replayed from an earlier link has been given up.
            Frame::Ask { transfer, epoch, step, edge, seen } => {
                let edge = check_edge(cx.env.settings(), edge).ok().map(|()| edge);
                if let Some(session) = cx.peers.linked(peer, epoch) {
                    let edge = edge.filter(|edge| session.is_for_next((step, edge), seen));
                    session.prefetches().on_ask(transfer, (step, edge), tail)?;
                }
            }
            Frame::Admission { epoch, transport, device_type, refusal } => {
                if cx.peers.linked(peer, epoch).is_some() {
                    let (transport, device_type) =
                        (transport.into(), parse_device_type(device_type)?);
                    let refusal = refusal.map(|why| why.into_error().context("at the peer"));
                    cx.env.act(Action::Admission { peer, transport, device_type, refusal });
                }
            }
            Frame::Ack { offset } => {
                cx.peers.session(peer).map_or(Ok(()), |it| it.on_ack(&cx.env, offset, None))?
            }
            Frame::Beat { offset, idle } => {
                let load = Some(if idle { Load::Idle } else { Load::Busy });
                cx.peers.session(peer).map_or(Ok(()), |it| it.on_ack(&cx.env, offset, load))?
            }
            Frame::Ping => {
                cx.peers.session(peer).into_iter().for_each(|it| it.acknowledge(&mut cx.env))
            }
            Frame::Goodbye { why, settled } => {
                _ = self.with_peer(peer, |it, env| it.on_goodbye(env, why, settled))
            }
        }
        Ok(())
    }

    fn on_ended(
        &mut self,
        peer: PeerId,
        steps: RangeInclusive<u64>,
        status: Option<Status<'_>>,
    ) -> Result<()> {
        if steps.is_empty() || *steps.start() == 0 {
            return Err(Error::protocol("it ended step 0"));
        }
        if let Some(session) = self.cx.peers.session(peer) {
            session.dead_steps().insert(steps.clone(), status.map(Status::into_error));
            self.inbound.on_peer_ended_steps(&mut self.cx, peer, steps);
        }
        Ok(())
    }
}

/// The tasks of transfers.
impl Machine {
    pub fn progress(&mut self, task: TaskId, progress: Progress<'_>) {
        match task {
            TaskId::Serve(id) => self.outbound.on_progress(&mut self.cx, id, progress),
            TaskId::Receive(id) => self.inbound.on_progress(&mut self.cx, id, progress),
        }
    }

    /// A serving task has ended. Success means that its source will not be read again.
    pub fn served(&mut self, task: ServeId, result: Result<()>, work: Work) {
        self.outbound.served(&mut self.cx, task, result, work);
    }

    /// A receiving or erasing task has ended, and nothing writes to its destination any more.
    pub fn received(&mut self, task: TransferId, result: Result<Value>, work: Work) {
        self.inbound.received(&mut self.cx, task, result, work);
    }

    /// Tells the other end of a link whether `transport` takes our memory of a type.
    pub fn report_admission(
        &mut self,
        (peer, epoch): (PeerId, Epoch),
        (transport, device_type): (&str, &DeviceType),
        refusal: Option<&Error>,
    ) {
        let (device_type, refusal) = (device_type.as_str(), refusal.map(Status::from));
        let frame = Frame::Admission { epoch, transport, device_type, refusal };
        self.cx.peers.send(&mut self.cx.env, peer, &frame);
    }
}

/// Streams, on the link to `peer` with this epoch. Each ends as the task of a transfer does.
impl Machine {
    /// The link's frames, for a driver that writes them after it has unlocked the machine.
    pub fn journal(&mut self, peer: PeerId, epoch: Epoch) -> Option<&mut Journal> {
        self.cx.peers.linked(peer, epoch).map(|session| session.journal())
    }

    /// The next value to write. The link must have been given all frames so far.
    pub fn next_stream(&mut self, peer: PeerId, epoch: Epoch) -> Option<StreamJob> {
        self.cx.peers.linked(peer, epoch)?;
        self.outbound.next_stream(&mut self.cx, peer)
    }

    /// A value's first chunk has come. `None` if its bytes are to be skipped. A job that ends with
    /// `Cancelled` is left to a transfer.
    pub fn begin_stream(&mut self, peer: PeerId, epoch: Epoch, id: SendId) -> Option<ReceiveJob> {
        self.cx.peers.linked(peer, epoch)?.record_streamed();
        self.inbound.begin_stream(&mut self.cx, peer, id)
    }

    /// Bytes of a stream are still coming, so the peer is alive.
    pub fn record_streamed(&mut self, peer: PeerId, epoch: Epoch) {
        self.cx.peers.linked(peer, epoch).into_iter().for_each(|it| it.record_streamed());
    }

    /// A [`Marker::Lent`](super::Marker::Lent) has come, and all before it has been read.
    pub fn on_lent(&mut self, peer: PeerId, epoch: Epoch, serve: ServeId) {
        // Markers alone must not fill the journal. The peer's next frame then ends the session.
        if let Some(session) = self.cx.peers.linked(peer, epoch)
            && !session.journal().is_overfull()
        {
            session.send(&mut self.cx.env, &Frame::Read { serve });
        }
    }
}

/// Peers and their links. [`Peer`] documents each step.
impl Machine {
    fn with_peer<R>(
        &mut self,
        id: PeerId,
        change: impl FnOnce(&mut Peer, &mut Env) -> R,
    ) -> Option<R> {
        let result = change(self.cx.peers.get_mut(id)?, &mut self.cx.env);
        self.dispatch();
        Some(result)
    }

    fn with_named<R>(
        &mut self,
        name: &WorkerName,
        change: impl FnOnce(&mut Peer, &mut Env) -> R,
    ) -> R {
        let result = change(self.cx.peers.named(&mut self.cx.env, name), &mut self.cx.env);
        self.dispatch();
        result
    }

    pub fn add_peer(&mut self, name: &WorkerName, address: String) -> Result<()> {
        self.cx.env.check_open()?;
        // Handing every worker the whole address book is natural, and does no harm.
        if name != self.cx.env.name() {
            self.with_named(name, |peer, env| peer.set_address(env, address));
        }
        Ok(())
    }

    pub fn adopt_peer(&mut self, name: &WorkerName, address: String) {
        self.with_named(name, |peer, _| peer.adopt(address));
    }

    pub fn set_transports(&mut self, name: &WorkerName, transports: Vec<String>) -> Result<()> {
        self.cx.env.check_open()?;
        if name == self.cx.env.name() {
            return Err(Error::invalid(format!("{name} is this worker itself")));
        }
        self.with_named(name, |peer, env| peer.set_transports(env, transports));
        Ok(())
    }

    /// Fails all work with a peer, discards its unclaimed values, and forgets it.
    pub fn remove_peer(&mut self, name: &WorkerName) -> Result<()> {
        let is_known = |id: &PeerId| {
            *id != PeerId::LOCAL && self.cx.peers.get(*id).is_some_and(Peer::is_known)
        };
        let id = self.cx.peers.find(name).filter(is_known);
        let id = id.ok_or_else(|| Error::new(Code::NotFound, format!("{name} is not a peer")))?;
        self.cx.env.check_open()?;
        let error = Error::unavailable("the peer was removed");
        // This comes before the goodbye, which says that nothing more will be taken.
        self.inbound.remove_peer(&mut self.cx, id, &error);
        self.with_peer(id, |peer, env| {
            peer.fail_unbound(env, error.clone(), |_| true);
            peer.say_goodbye(env, GoodbyeReason::Removed, error.clone());
        });
        self.cx.peers.mark_removed(id, error);
        Ok(())
    }

    pub fn dial_order(&self, peer: PeerId) -> Option<DialOrder> {
        self.cx.peers.get(peer)?.dial_order(&self.cx.env)
    }

    pub fn dial_failed(
        &mut self,
        peer: PeerId,
        began: Instant,
        failure: DialFailure,
        error: Error,
    ) {
        self.with_peer(peer, |peer, env| peer.dial_failed(env, began, failure, error));
    }

    pub fn retried(&mut self, peer: PeerId, choice: &Choice) -> bool {
        self.with_peer(peer, |peer, env| peer.retried(env, choice)).unwrap_or(false)
    }

    pub fn end_retry(&mut self, peer: PeerId) {
        self.with_peer(peer, |peer, env| peer.end_retry(env));
    }

    pub fn standing(&mut self, greeting: &Greeting) -> Result<(Standing, Preferences)> {
        if self.cx.env.phase() == Phase::Closed {
            return Err(Error::unavailable(format!("{} is closing", self.cx.env.name())));
        }
        self.with_named(&greeting.name, |peer, env| peer.standing(env, greeting))
    }

    pub fn prepare(&mut self, greeting: &Greeting, session: SessionId) -> u64 {
        self.with_named(&greeting.name, |peer, env| peer.prepare(env, greeting, session))
    }

    pub fn attach(&mut self, greeting: &Greeting, link: Attachment) -> Result<()> {
        self.with_named(&greeting.name, |peer, env| peer.attach(env, greeting, link))
    }

    /// The link with this epoch has failed or closed.
    pub fn link_lost(&mut self, peer: PeerId, epoch: Epoch, cause: Error) {
        if self.cx.peers.linked(peer, epoch).is_some() {
            self.with_peer(peer, |peer, env| peer.unlink(env, cause));
        }
    }
}

/// Closing, in this order.
impl Machine {
    fn closed(&self) -> Error {
        Error::new(Code::Cancelled, format!("{} was closed", self.cx.env.name()))
    }

    /// Refuses new work and withdraws every publication. Work that is under way carries on.
    pub fn start_closing(&mut self) {
        self.cx.env.enter(Phase::Lingering);
        self.catalog.withdraw_all(&mut self.cx);
    }

    /// The linger is over.
    pub fn fail_everything(&mut self) {
        self.cx.env.enter(Phase::Closed);
        let (cancelled, unavailable) = (self.closed(), self.closed().with_code(Code::Unavailable));
        self.inbound.fail_everything(&mut self.cx, &cancelled, &unavailable);
        self.catalog.refuse_all(&mut self.cx, &unavailable);
        self.outbound.cut_all_short(&mut self.cx, &cancelled);
    }

    /// Says goodbye to every peer. No verdict comes after this.
    pub fn say_goodbye(&mut self) {
        let error = self.closed();
        self.outbound.give_all_up(&mut self.cx, &error);
        for id in self.cx.peers.ids_where(Peer::has_session) {
            self.with_peer(id, |peer, env| {
                peer.say_goodbye(env, GoodbyeReason::Closed, error.clone())
            });
        }
    }

    /// Ends the operations whose tasks went down with the driver.
    pub fn abandon_tasks(&mut self) {
        let error = Error::new(Code::Cancelled, "the worker was closed");
        self.outbound.abandon_tasks(&mut self.cx, &error);
        self.inbound.abandon_tasks(&mut self.cx, &error);
        self.catalog.abandon_selections(&mut self.cx);
    }
}
