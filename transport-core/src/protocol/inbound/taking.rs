//! A receive that has its value: moving the bytes, and ending only when nothing writes any more.

use std::sync::Arc;

use super::{
    arrivals::{Arrival, Body},
    inline::Held,
    prefetch::Handover,
    stream::Stream,
    target::Target,
};
use crate::{
    Code, Error, Value,
    protocol::{
        Backup, Context, Effect, PeerId, ReceiveJob, Source, TransferId, Work, Written,
        ids::{ArrivalId, ReceiveId},
        operation::Operation,
        transfer::{ReceivingTransfers, TransferOutcome},
    },
    value::{Form, Landing},
};

/// Links that may break under one receive before it gives up, so that it cannot loop for ever.
const MAX_BROKEN_LINKS: u32 = 8;

pub struct Taking {
    arrival: ArrivalId,
    peer: PeerId,
    form: Arc<Form>,
    /// `out`, arranged for this value, and once a task is to write it, the hold on that.
    given: Option<Value>,
    landing: Option<Arc<Landing>>,
    /// What bulk transfers have written to `out`. Unless the receive succeeds, that is erased: the
    /// sender may have taken its memory back while it was being read, and used it for something else.
    written: Vec<Written>,
    broken_links: u32,
    stage: Stage,
    goal: Goal,
}

#[derive(Clone, Copy)]
enum Stage {
    /// It has no transfer. It waits for a link or for bytes that it has asked for, if for anything.
    Idle,
    Moving(TransferId, Via),
    /// A task that was stopped, or that is erasing, has yet to end.
    Stopping,
    /// Likewise, for a prefetch that was not for this value, and so has written nothing.
    StoppingPrefetch,
}

/// How a value has come, which decides how its sender hears of that.
#[derive(Clone, Copy)]
pub enum Via {
    /// In frames, or by a copy within the worker.
    Frames,
    /// Between the frames.
    Stream,
    /// It is `warm` if the sender began the transfer unasked.
    Bulk { warm: bool },
    /// It is mapped under this lease, through a link or not. The sender hears when that ends.
    Lease { lease: TransferId, is_bulk: bool },
}

enum Goal {
    Succeed,
    Fail(Error),
    /// To give its value back, and wait for another.
    Yield,
}

/// What the owner of the tables has to do for a receive.
pub enum Next {
    Wait,
    Succeed(Success),
    /// Nothing writes to its destination any more. Its value goes back to its key, and it fails with
    /// this error, or else waits for another.
    GiveBack(ArrivalId, Option<Error>),
    /// Its value turned out to be lost or damaged.
    Lose(ArrivalId, Error),
    /// It has no value, and fails.
    Fail(Error),
}

pub struct Success {
    pub arrival: ArrivalId,
    pub value: Value,
    pub backup: Option<Backup>,
    pub nbytes: usize,
    pub via: Via,
    pub transport: Option<Arc<str>>,
}

impl Via {
    pub fn is_bulk(self) -> bool {
        matches!(self, Self::Stream | Self::Bulk { .. } | Self::Lease { is_bulk: true, .. })
    }
}

impl Taking {
    pub fn new(
        arrival: &Arrival,
        form: Arc<Form>,
        given: Option<Value>,
        prefetch: Handover,
    ) -> Box<Self> {
        let (stage, landing, goal) = match prefetch {
            Handover::Running { transfer, landing, warm } => {
                (Stage::Moving(transfer, Via::Bulk { warm }), landing, Goal::Succeed)
            }
            Handover::Stopping(failure) => {
                (Stage::StoppingPrefetch, None, failure.map_or(Goal::Succeed, Goal::Fail))
            }
            Handover::Over => (Stage::Idle, None, Goal::Succeed),
        };
        Box::new(Self {
            arrival: arrival.place().arrival,
            peer: arrival.peer(),
            form,
            given,
            landing,
            written: Vec::new(),
            broken_links: 0,
            stage,
            goal,
        })
    }

    pub fn arrival(&self) -> ArrivalId {
        self.arrival
    }

    pub fn peer(&self) -> PeerId {
        self.peer
    }

    /// Whether its transfer has had to start over.
    pub fn has_restarted(&self) -> bool {
        self.broken_links > 0
    }

    /// Takes its next step, unless a task is at work for it.
    pub fn advance(
        &mut self,
        cx: &mut Context,
        transfers: &mut ReceivingTransfers,
        (id, operation, target): (ReceiveId, &Operation, &Target),
        arrival: &mut Arrival,
    ) -> Next {
        match (self.stage, &self.goal) {
            (Stage::Idle, Goal::Succeed) => {}
            (Stage::Idle, _) if !self.written.is_empty() => {
                transfers.erase(&mut cx.env, (id, self.peer), std::mem::take(&mut self.written));
                self.stage = Stage::Stopping;
                return Next::Wait;
            }
            (Stage::Idle, Goal::Fail(error)) => {
                return Next::GiveBack(self.arrival, Some(error.clone()));
            }
            (Stage::Idle, Goal::Yield) => return Next::GiveBack(self.arrival, None),
            _ => return Next::Wait,
        }
        let is_linked = |cx: &Context| cx.peers.get(self.peer).is_some_and(|peer| peer.is_linked());
        let source = match arrival.body() {
            Body::Held(value) => {
                let held = Held::new(value, &self.form, arrival.is_borrowed());
                let eager_bytes = cx.env.settings().eager_bytes;
                let done = match &self.given {
                    Some(out) => held.copy_to(out).map(|backup| (out.clone(), Some(backup))),
                    None => held.hand_over(target.placement(), eager_bytes).map(|it| (it, None)),
                };
                if let Some((value, backup)) = done {
                    return self.succeed(value, backup, Via::Frames, None);
                }
                Source::Local(value.clone())
            }
            Body::Bulk(..) if is_linked(cx) => {
                if target.can_stream() && arrival.request_stream(cx) {
                    return Next::Wait;
                }
                arrival.set_stream(Stream::No);
                Source::Link(self.peer)
            }
            _ => {
                arrival.request_body(cx);
                return Next::Wait;
            }
        };
        self.start(cx, transfers, (id, operation, target), arrival, source);
        Next::Wait
    }

    fn start(
        &mut self,
        cx: &mut Context,
        transfers: &mut ReceivingTransfers,
        (id, operation, target): (ReceiveId, &Operation, &Target),
        arrival: &Arrival,
        source: Source,
    ) {
        let (is_bulk, can_map) = match &source {
            Source::Link(_) => (true, true),
            Source::Local(value) => {
                (false, arrival.is_borrowed() && value.tensors().all(|it| it.device().is_host()))
            }
        };
        let mapped = target.placement().mapped && can_map;
        let job = self.job(cx, (operation, target), arrival, source, mapped);
        let transfer = job.id;
        operation.mark_slow();
        transfers.start(cx, (id, self.peer), job, None);
        if let Some(send) = arrival.send().filter(|_| is_bulk) {
            transfers.request(cx, transfer, send);
        }
        let via = match (mapped, is_bulk) {
            (true, _) => Via::Lease { lease: transfer, is_bulk },
            (false, true) => Via::Bulk { warm: false },
            (false, false) => Via::Frames,
        };
        self.stage = Stage::Moving(transfer, via);
    }

    /// The bytes of its value have begun to come as a stream. `None` if it is not waiting for that.
    pub fn begin_stream(
        &mut self,
        cx: &mut Context,
        transfers: &mut ReceivingTransfers,
        (id, operation, target): (ReceiveId, &Operation, &Target),
        arrival: &mut Arrival,
    ) -> Option<ReceiveJob> {
        (self.awaits_bytes() && arrival.awaits_stream()).then_some(())?;
        arrival.set_stream(Stream::Begun);
        let job = self.job(cx, (operation, target), arrival, Source::Link(self.peer), false);
        transfers.start_stream(job.id, (id, self.peer));
        self.stage = Stage::Moving(job.id, Via::Stream);
        Some(job)
    }

    fn job(
        &mut self,
        cx: &mut Context,
        (operation, target): (&Operation, &Target),
        arrival: &Arrival,
        source: Source,
        mapped: bool,
    ) -> ReceiveJob {
        let like_source = arrival.is_borrowed()
            && arrival.edge().is_some()
            && target.placement().device.is_none();
        if let (Some(out), None) = (&self.given, &self.landing) {
            self.landing = Some(Landing::new(out.clone(), self.form.clone()));
        }
        ReceiveJob {
            id: cx.env.new_id(),
            source,
            destination: target.destination(
                self.landing.as_ref(),
                &self.form,
                (mapped, like_source),
            ),
            checked: cx.env.settings().checksum
                || cx.peers.session(self.peer).is_some_and(|session| session.is_checked()),
            source_id: arrival.source_id(operation.key().name()),
            slot: operation.slot().cloned(),
            span: operation.span().clone(),
        }
    }

    /// Succeeds with what `fill` gives, if it is only waiting for the bytes of a small value.
    pub fn fill_with(
        &self,
        fill: impl FnOnce(&Form) -> Option<(Value, Option<Backup>)>,
    ) -> Option<Next> {
        let (value, backup) = self.awaits_bytes().then(|| fill(&self.form))??;
        Some(self.succeed(value, backup, Via::Frames, None))
    }

    fn awaits_bytes(&self) -> bool {
        matches!((self.stage, &self.goal), (Stage::Idle, Goal::Succeed))
    }

    fn succeed(
        &self,
        value: Value,
        backup: Option<Backup>,
        via: Via,
        transport: Option<Arc<str>>,
    ) -> Next {
        let (arrival, nbytes) = (self.arrival, self.form.nbytes());
        Next::Succeed(Success { arrival, value, backup, nbytes, via, transport })
    }

    /// Its transfer has ended. If that gives `None`, [`advance`](Self::advance) it.
    pub fn on_ended(
        &mut self,
        cx: &mut Context,
        outcome: TransferOutcome,
        mut work: Work,
    ) -> Option<Next> {
        let stage = std::mem::replace(&mut self.stage, Stage::Idle);
        match stage {
            Stage::StoppingPrefetch => cx.env.release(Box::new(std::mem::take(&mut work.written))),
            _ => self.written.append(&mut work.written),
        }
        match (stage, outcome) {
            (Stage::Moving(_, via), TransferOutcome::Complete(value)) => {
                let landing = self.landing.take().inspect(|landing| landing.end(work.sample));
                if let Some(landing) = landing.as_ref().filter(|_| work.sample.is_some()) {
                    cx.env.emit(Effect::Unseen(Arc::downgrade(landing)));
                }
                return Some(self.succeed(
                    value,
                    landing.map(Backup::Landing),
                    via,
                    work.transport,
                ));
            }
            (_, TransferOutcome::Complete(value)) => cx.env.release(value),
            (_, TransferOutcome::LinkBroke(cause)) => self.count_broken_link(&cause),
            (_, TransferOutcome::Failed(error)) if error.code() == Code::DataLoss => {
                return Some(Next::Lose(self.arrival, error));
            }
            (_, TransferOutcome::Failed(error)) => self.goal = Goal::Fail(error),
            (_, TransferOutcome::Stopped) => {}
        }
        None
    }

    fn count_broken_link(&mut self, cause: &Error) {
        self.broken_links += 1;
        if self.broken_links > MAX_BROKEN_LINKS {
            self.goal = Goal::Fail(cause.clone().context("the link keeps breaking"));
        }
    }

    fn stop(&mut self, cx: &mut Context, transfers: &mut ReceivingTransfers) {
        if let Stage::Moving(transfer, _) = self.stage {
            let work = transfers.stop(cx, transfer);
            self.stage = if work.is_some() { Stage::Idle } else { Stage::Stopping };
            self.written.extend(work.into_iter().flat_map(|work| work.written));
        }
    }

    /// The link has broken. A bulk transfer starts over on the next one.
    pub fn on_unlinked(
        &mut self,
        cx: &mut Context,
        transfers: &mut ReceivingTransfers,
        cause: &Error,
    ) {
        if matches!(self.stage, Stage::Moving(_, via) if via.is_bulk()) {
            self.count_broken_link(cause);
            self.stop(cx, transfers);
        }
    }

    /// The first failure wins.
    pub fn fail(&mut self, cx: &mut Context, transfers: &mut ReceivingTransfers, error: Error) {
        if !matches!(self.goal, Goal::Fail(_)) {
            self.goal = Goal::Fail(error);
        }
        self.stop(cx, transfers);
    }

    /// Has a failure that is under way be this one.
    pub fn replace_failure(&mut self, error: &Error) {
        if let Goal::Fail(first) = &mut self.goal {
            *first = error.clone();
        }
    }

    /// Has it give its value back, and wait for another. Says whether it was still after this one.
    pub fn preempt(&mut self, cx: &mut Context, transfers: &mut ReceivingTransfers) -> bool {
        let is_taking = matches!(self.goal, Goal::Succeed);
        if is_taking {
            self.goal = Goal::Yield;
            self.stop(cx, transfers);
        }
        is_taking
    }
}
