//! One receive or fetch, and the state that it is in.

use super::{
    arrivals::{Arrival, Arrivals},
    prefetch::{Handover, Prefetch},
    queues::Waiter,
    taking::{Next, Taking},
    target::{Target, Wanted},
};
use crate::{
    Error, Result, Settings, Value,
    protocol::{
        Backup, Context, PeerId, ReceiveJob, Work,
        env::Env,
        ids::{ArrivalId, ReceiveId},
        operation::{Operation, check_incarnation},
        session::Session,
        transfer::{ReceivingTransfers, TransferOutcome},
        wire::Frame,
    },
    value::Form,
};

pub struct Receive {
    id: ReceiveId,
    operation: Operation,
    wanted: Wanted,
    target: Target,
    state: State,
    /// Whether its sender has been told that it waits for a stream.
    has_told_sender: bool,
}

enum State {
    Waiting,
    /// Its session has ended while it was behind another receive. It may take only what came before
    /// this id, and fails with this error if nothing is left.
    Severed(Box<(ArrivalId, Error)>),
    /// It is still waiting, but its transfer has begun.
    Prefetching(Box<Prefetch>),
    Taking(Box<Taking>),
}

impl Receive {
    #[inline]
    pub fn new(id: ReceiveId, operation: Operation, wanted: Wanted, target: Target) -> Box<Self> {
        Box::new(Self {
            id,
            operation,
            wanted,
            target,
            state: State::Waiting,
            has_told_sender: false,
        })
    }

    pub fn operation(&self) -> &Operation {
        &self.operation
    }

    pub fn operation_mut(&mut self) -> &mut Operation {
        &mut self.operation
    }

    pub fn wanted(&self) -> &Wanted {
        &self.wanted
    }

    pub fn target(&self) -> &Target {
        &self.target
    }

    /// Its entry in the queue of its key.
    pub fn waiter(&self) -> Waiter {
        (self.operation.peer(), self.id)
    }

    /// Whether it has no value yet.
    pub fn is_waiting(&self) -> bool {
        !matches!(self.state, State::Taking(_))
    }

    /// Whether it has neither a value nor a task.
    pub fn is_idle(&self) -> bool {
        matches!(self.state, State::Waiting | State::Severed(_))
    }

    /// The peer whose value it is taking or prefetching.
    pub fn sender(&self) -> Option<PeerId> {
        match &self.state {
            State::Prefetching(prefetch) => Some(prefetch.peer()),
            State::Taking(taking) => Some(taking.peer()),
            _ => None,
        }
    }

    pub fn has_restarted(&self) -> bool {
        matches!(&self.state, State::Taking(taking) if taking.has_restarted())
    }

    /// Whether it is a fetch from `peer` that has had no answer.
    pub fn awaits_answer(&self, peer: PeerId) -> bool {
        matches!(self.wanted, Wanted::Fetch { .. })
            && self.operation.peer() == Some(peer)
            && self.is_idle()
    }

    /// Whether its key and its session allow it this value.
    pub fn may_take(&self, arrival: &Arrival) -> bool {
        let place = arrival.place();
        self.operation.key().incarnation().is_none_or(|named| place.incarnation == named)
            && !matches!(&self.state, State::Severed(severed) if place.arrival >= severed.0)
    }

    /// Checks it against the session that it is now bound to, and sends a fetch on its way.
    pub fn bind(&mut self, env: &mut Env, session: &mut Session) -> Result<()> {
        let (step, key) = (self.operation.step(), self.operation.key());
        check_incarnation(key, session.incarnation())?;
        session.dead_steps().check(step)?;
        let Wanted::Fetch { selection, latest, purpose, waits } = &mut self.wanted else {
            return Ok(());
        };
        let (name, version) = (key.name(), (!*latest).then_some(step));
        let frame =
            Frame::Fetch { fetch: self.id, name, version, purpose: *purpose, waits: *waits };
        session.send_with(env, &frame, |tail| tail.extend(std::mem::take(selection)))
    }

    /// Limits it to the values that came before `before`.
    pub fn sever(&mut self, before: ArrivalId, error: &Error) {
        if matches!(self.state, State::Waiting) {
            self.state = State::Severed(Box::new((before, error.clone())));
        }
    }

    /// The error with which it fails once nothing is left for it, if its session has ended.
    pub fn severance(&self) -> Option<&Error> {
        if let State::Severed(severed) = &self.state { Some(&severed.1) } else { None }
    }

    /// Takes a small value straight from its frame, unless anything is unusual.
    #[inline]
    pub fn fill_at_once(
        &self,
        form: &Form,
        bytes: &[u8],
        settings: &Settings,
    ) -> Option<(Value, Option<Backup>)> {
        let State::Waiting = self.state else { return None };
        self.fill(form, bytes, settings)
    }

    /// Likewise, from the frame with the bytes that it has asked for.
    pub fn fill_with_body(&self, bytes: &[u8], settings: &Settings) -> Option<Next> {
        let State::Taking(taking) = &self.state else { return None };
        taking.fill_with(|form| self.fill(form, bytes, settings))
    }

    #[inline]
    fn fill(
        &self,
        form: &Form,
        bytes: &[u8],
        settings: &Settings,
    ) -> Option<(Value, Option<Backup>)> {
        let value = self.target.fill_at_once(form, bytes, settings)?;
        let is_awaited = self.operation.slot().is_some_and(|slot| slot.is_awaited());
        let needs_backup = self.target.nbytes().is_some() && !is_awaited;
        Some((value, needs_backup.then(|| Backup::Bytes(bytes.to_vec()))))
    }

    /// Tells its sender that it waits, if it expects a stream, and says whether it does.
    pub fn tell_sender(&mut self, cx: &mut Context) -> bool {
        let edge = self.operation.key().edge();
        if let (State::Waiting, false) = (&self.state, self.has_told_sender)
            && self.operation.peer().is_some_and(|it| self.target.expects_stream(cx, it, edge))
        {
            self.has_told_sender = true;
            self.send_ready(cx, true);
        }
        self.has_told_sender
    }

    /// It ends without a value.
    pub fn stop_waiting(&self, cx: &mut Context) {
        if self.has_told_sender {
            self.send_ready(cx, false);
        }
    }

    fn send_ready(&self, cx: &mut Context, is_waiting: bool) {
        if let Some(session) = self.operation.peer().and_then(|peer| cx.peers.session(peer)) {
            let (step, edge) = (self.operation.step(), self.operation.key().edge());
            let seen = is_waiting.then(|| session.seen());
            session.send(&mut cx.env, &Frame::Ready { step, edge, seen });
        }
    }

    /// The bytes of its value have begun to come as a stream. `None` if it is not waiting for that.
    pub fn begin_stream(
        &mut self,
        cx: &mut Context,
        transfers: &mut ReceivingTransfers,
        arrival: &mut Arrival,
    ) -> Option<ReceiveJob> {
        let State::Taking(taking) = &mut self.state else { return None };
        taking.begin_stream(cx, transfers, (self.id, &self.operation, &self.target), arrival)
    }

    /// Starts its transfer ahead of its value, if that can be done.
    pub fn prefetch(&mut self, cx: &mut Context, transfers: &mut ReceivingTransfers) {
        if matches!((&self.state, &self.wanted), (State::Waiting, Wanted::Key))
            && !self.target.placement().mapped
            && let Some(prefetch) =
                Prefetch::start(cx, transfers, (self.id, &self.operation, &self.target))
        {
            self.state = State::Prefetching(prefetch);
        }
    }

    /// Gives it its value. Each of the methods from here on must be followed by
    /// [`advance`](Self::advance), unless it returns the next step itself.
    pub fn take(
        &mut self,
        cx: &mut Context,
        transfers: &mut ReceivingTransfers,
        arrival: &mut Arrival,
    ) {
        let form = arrival.form();
        let given = self.target.fit(arrival, &form, cx.env.settings());
        if let (Wanted::Any, Err(error)) = (&self.wanted, &given) {
            arrival.set_misfit(error.clone());
        }
        let failure = arrival.loss().or(given.as_ref().err().cloned());
        arrival.claim(self.id);
        let handover = match &mut self.state {
            State::Prefetching(prefetch) => {
                let source_id = arrival.source_id(self.operation.key().name());
                prefetch.hand_over(cx, transfers, (arrival, source_id))
            }
            _ => Handover::Over,
        };
        if let Handover::Running { .. } = handover {
            // Its request withdraws any stream.
            arrival.set_stream(super::stream::Stream::No);
        }
        let mut taking = Taking::new(arrival, form, given.unwrap_or(None), handover);
        failure.into_iter().for_each(|error| taking.fail(cx, transfers, error));
        self.enter(&mut cx.env, State::Taking(taking));
    }

    fn enter(&mut self, env: &mut Env, state: State) {
        match std::mem::replace(&mut self.state, state) {
            State::Prefetching(prefetch) => env.release(prefetch),
            State::Taking(taking) => env.release(taking),
            State::Waiting | State::Severed(_) => {}
        }
    }

    /// It has given its value back.
    pub fn wait_again(&mut self, env: &mut Env) {
        self.enter(env, State::Waiting);
    }

    pub fn advance(
        &mut self,
        cx: &mut Context,
        transfers: &mut ReceivingTransfers,
        arrivals: &mut Arrivals,
    ) -> Next {
        let State::Taking(taking) = &mut self.state else { return Next::Wait };
        let Some(arrival) = arrivals.get_mut(taking.arrival()) else { return Next::Wait };
        taking.advance(cx, transfers, (self.id, &self.operation, &self.target), arrival)
    }

    pub fn on_transfer_ended(
        &mut self,
        cx: &mut Context,
        outcome: TransferOutcome,
        work: Work,
    ) -> Option<Next> {
        if let State::Taking(taking) = &mut self.state {
            return taking.on_ended(cx, outcome, work);
        }
        // A prefetch that fails may have guessed wrong. If not, the value's transfer fails likewise.
        cx.env.release(Box::new((outcome, work)));
        self.end_prefetch(&mut cx.env)
    }

    fn end_prefetch(&mut self, env: &mut Env) -> Option<Next> {
        let State::Prefetching(prefetch) = &mut self.state else { return None };
        let failure = prefetch.take_failure();
        self.wait_again(env);
        failure.map(Next::Fail)
    }

    /// Stops its prefetch, if it has one. The receive fails with `failure`, or else waits on.
    pub fn stop_prefetch(
        &mut self,
        cx: &mut Context,
        transfers: &mut ReceivingTransfers,
        failure: Option<Error>,
    ) -> Option<Next> {
        let State::Prefetching(prefetch) = &mut self.state else { return None };
        prefetch.stop(cx, transfers, failure).then(|| self.end_prefetch(&mut cx.env))?
    }

    pub fn on_unlinked(
        &mut self,
        cx: &mut Context,
        transfers: &mut ReceivingTransfers,
        cause: &Error,
    ) -> Option<Next> {
        if let State::Taking(taking) = &mut self.state {
            taking.on_unlinked(cx, transfers, cause);
        }
        self.stop_prefetch(cx, transfers, None)
    }

    /// Has it fail as soon as nothing writes to its destination. The first failure wins.
    pub fn fail(
        &mut self,
        cx: &mut Context,
        transfers: &mut ReceivingTransfers,
        error: Error,
    ) -> Option<Next> {
        match &mut self.state {
            State::Waiting | State::Severed(_) => Some(Next::Fail(error)),
            State::Prefetching(_) => self.stop_prefetch(cx, transfers, Some(error)),
            State::Taking(taking) => {
                taking.fail(cx, transfers, error);
                None
            }
        }
    }

    /// Nobody will see its result. So a failure that is under way must not use up a gap.
    pub fn abandon(&mut self, error: &Error) {
        match &mut self.state {
            State::Prefetching(prefetch) => _ = prefetch.take_failure(),
            State::Taking(taking) => taking.replace_failure(error),
            _ => {}
        }
    }

    /// Has it give its value back, and wait for another. Says whether it was still after this one.
    pub fn preempt(&mut self, cx: &mut Context, transfers: &mut ReceivingTransfers) -> bool {
        match &mut self.state {
            State::Taking(taking) => taking.preempt(cx, transfers),
            _ => false,
        }
    }
}
