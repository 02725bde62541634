//! The table of the receiving halves of transfers, and of local copies.
//!
//! A bulk transfer is complete once it has both the bytes and the sender's `Confirm`. Without that,
//! the sender may have taken its memory back while it was being read.

use bytes::Bytes;

use super::{
    Destination, Job, Progress, ReceiveJob, Source, Work, Written,
    exchange::{Exchange, Purpose},
    port::Port,
};
use crate::{
    Code, Error, Result, Value,
    protocol::{
        Action, Context, IdMap, PeerId, TaskId, TransferId,
        env::Env,
        ids::{ReceiveId, SendId, ids_where},
        session::MAX_PREFETCHES,
        wire::{Frame, mismatch},
    },
};

#[derive(Default)]
pub struct ReceivingTransfers {
    table: IdMap<TransferId, Transfer>,
    /// Those whose values have not been announced, with the bytes allocated for each.
    prefetches: IdMap<TransferId, usize>,
    can_prefetch: bool,
}

struct Transfer {
    receive: ReceiveId,
    peer: PeerId,
    state: State,
}

enum State {
    /// The task is moving the bytes. The confirmation may come first.
    Moving(Box<Exchange>, Option<Confirmation>),
    /// The task has ended with all the bytes.
    Unconfirmed(Box<(Value, Work)>),
    /// The driver is reading the bytes from between the frames.
    Streaming,
    /// The task is copying within the worker.
    Copying,
    /// The task has been told to stop, or is erasing. It may still write to the destination.
    Stopping,
}

struct Confirmation {
    checksum: Option<u32>,
}

/// A transfer that has left the table. Nothing writes to its destination any more.
pub struct Ended {
    pub receive: ReceiveId,
    pub outcome: TransferOutcome,
    pub work: Work,
}

pub enum TransferOutcome {
    Complete(Value),
    /// It has found its link broken, and has closed that.
    LinkBroke(Error),
    Failed(Error),
    Stopped,
}

impl ReceivingTransfers {
    /// Starts `job` for `receive`. If it is over a link, there must be one. `prefetch` gives the bytes
    /// that a prefetch allocates.
    pub fn start(
        &mut self,
        cx: &mut Context,
        (receive, peer): (ReceiveId, PeerId),
        job: ReceiveJob,
        prefetch: Option<usize>,
    ) {
        let purpose = match &job.destination {
            Destination::New(_, placement) if placement.mapped => Purpose::Map,
            _ if prefetch.is_some() => Purpose::Prefetch,
            _ => Purpose::Copy,
        };
        let state = match (&job.source, cx.peers.session(peer).and_then(|it| it.paths())) {
            (Source::Link(_), Some(paths)) => {
                State::Moving(Box::new(Exchange::new(paths.clone(), purpose)), None)
            }
            _ => State::Copying,
        };
        self.prefetches.extend(prefetch.map(|allocated| (job.id, allocated)));
        self.table.insert(job.id, Transfer { receive, peer, state });
        cx.env.act(Action::Start(Box::new(Job::Receive(job))));
    }

    /// The driver is about to read a value from between the frames.
    pub fn start_stream(&mut self, id: TransferId, (receive, peer): (ReceiveId, PeerId)) {
        self.table.insert(id, Transfer { receive, peer, state: State::Streaming });
    }

    /// Overwrites what a failed receive has written. That ends as [`TransferOutcome::Stopped`].
    pub fn erase(
        &mut self,
        env: &mut Env,
        (receive, peer): (ReceiveId, PeerId),
        written: Vec<Written>,
    ) {
        let id = env.new_id();
        self.table.insert(id, Transfer { receive, peer, state: State::Stopping });
        env.act(Action::Start(Box::new(Job::Erase(id, written))));
    }

    /// Asks the sender to start its half, for the value `send`.
    pub fn request(&self, cx: &mut Context, transfer: TransferId, send: SendId) {
        if let Some(session) = self.table.get(&transfer).and_then(|it| cx.peers.session(it.peer))
            && let Some(epoch) = session.epoch()
        {
            session.send(&mut cx.env, &Frame::Pull { id: send, transfer, epoch });
        }
    }

    pub fn on_linked(&mut self, cx: &mut Context, peer: PeerId) {
        let path = cx.peers.session(peer).and_then(|session| session.paths()?.first().copied());
        self.can_prefetch |= path.is_some_and(|path| path.exposes_ahead);
    }

    /// Whether any link so far has allowed a prefetch. Until one has, no receive looks for the chance.
    pub fn can_prefetch(&self) -> bool {
        self.can_prefetch
    }

    /// Whether another prefetch may allocate this many bytes.
    pub fn may_prefetch(&self, env: &Env, allocated: usize) -> bool {
        let all = self.prefetches.values().fold(allocated, |all, more| all.saturating_add(*more));
        self.prefetches.len() < MAX_PREFETCHES
            && env.settings().check_allocation(allocated).is_ok()
            && env.settings().check_unclaimed(all).is_ok()
    }

    /// The receive that `id` is for, if that is a prefetch from `peer`.
    pub fn prefetcher(&self, peer: PeerId, id: TransferId) -> Option<ReceiveId> {
        let transfer = self.table.get(&id).filter(|_| self.prefetches.contains_key(&id))?;
        (transfer.peer == peer).then_some(transfer.receive)
    }

    /// The value of a prefetch has been announced.
    pub fn on_announced(&mut self, cx: &mut Context, id: TransferId) {
        self.prefetches.remove(&id);
        if let Some((exchange, mut port)) = self.exchange(cx, id) {
            exchange.on_announced(&mut port);
        }
    }

    pub fn on_message(
        &mut self,
        cx: &mut Context,
        peer: PeerId,
        id: TransferId,
        message: &[u8],
    ) -> Result<()> {
        let is_theirs = self.table.get(&id).is_some_and(|transfer| transfer.peer == peer);
        self.exchange(cx, id).filter(|_| is_theirs).map_or(Ok(()), |(exchange, mut port)| {
            exchange.on_message(&mut port, Bytes::copy_from_slice(message))
        })
    }

    pub fn on_progress(&mut self, cx: &mut Context, id: TransferId, progress: Progress<'_>) {
        if let Some((exchange, mut port)) = self.exchange(cx, id) {
            exchange.on_progress(&mut port, progress);
        }
    }

    fn exchange<'a>(
        &mut self,
        cx: &'a mut Context,
        id: TransferId,
    ) -> Option<(&mut Exchange, Port<'a>)> {
        let Transfer { peer, state: State::Moving(exchange, _), .. } = self.table.get_mut(&id)?
        else {
            return None;
        };
        Some((exchange, Port::new(cx, *peer, id, TaskId::Receive(id))))
    }

    pub fn on_confirm(
        &mut self,
        env: &mut Env,
        peer: PeerId,
        id: TransferId,
        checksum: Option<u32>,
    ) -> Result<Option<Ended>> {
        let Some(transfer) = self.table.get_mut(&id).filter(|it| it.peer == peer) else {
            return Ok(None);
        };
        if self.prefetches.contains_key(&id) {
            return Err(Error::protocol("it confirmed a value that it has not announced"));
        }
        let (receive, confirmation) = (transfer.receive, Confirmation { checksum });
        if let State::Moving(_, early) = &mut transfer.state {
            *early = Some(confirmation);
            return Ok(None);
        }
        let landed = self.take_unconfirmed(id);
        Ok(landed.map(|(value, work)| confirmation.complete(env, receive, value, work)))
    }

    fn take_unconfirmed(&mut self, id: TransferId) -> Option<(Value, Work)> {
        self.table.get(&id).filter(|it| matches!(it.state, State::Unconfirmed(_)))?;
        let State::Unconfirmed(landed) = self.table.remove(&id)?.state else { return None };
        Some(*landed)
    }

    /// Gives up a transfer. If its task has ended, returns what that did. If not, the transfer ends
    /// later, as [`TransferOutcome::Stopped`].
    pub fn stop(&mut self, cx: &mut Context, id: TransferId) -> Option<Work> {
        let transfer = self.table.get_mut(&id)?;
        self.prefetches.remove(&id);
        if matches!(transfer.state, State::Moving(..) | State::Unconfirmed(_)) {
            cx.peers.send(&mut cx.env, transfer.peer, &Frame::Stop { transfer: id });
        }
        if matches!(transfer.state, State::Moving(..) | State::Streaming | State::Copying) {
            transfer.state = State::Stopping;
            cx.env.act(Action::Stop(TaskId::Receive(id)));
        }
        let (value, work) = self.take_unconfirmed(id)?;
        cx.env.release(value);
        Some(work)
    }

    /// The task has ended. So has the transfer, unless it has yet to be confirmed.
    pub fn on_ended(
        &mut self,
        cx: &mut Context,
        id: TransferId,
        result: Result<Value>,
        work: Work,
    ) -> Option<Ended> {
        let Some(Transfer { receive, peer, state }) = self.table.remove(&id) else {
            cx.env.release(Box::new((result, work)));
            return None;
        };
        if let Some(peer) = cx.peers.get_mut(peer) {
            work.add_to(peer.counters_mut().of(work.transport.as_ref()));
        }
        let outcome = match (state, result) {
            (State::Moving(_, Some(confirmation)), Ok(value)) => {
                return Some(confirmation.complete(&mut cx.env, receive, value, work));
            }
            (State::Moving(_, None), Ok(value)) => {
                let state = State::Unconfirmed(Box::new((value, work)));
                self.table.insert(id, Transfer { receive, peer, state });
                return None;
            }
            (State::Moving(..), Err(error)) => {
                self.prefetches.remove(&id);
                cx.peers.send(&mut cx.env, peer, &Frame::Stop { transfer: id });
                if error.code() == Code::Unavailable {
                    cx.peers.unlink(&mut cx.env, peer, error.clone());
                    TransferOutcome::LinkBroke(error)
                } else {
                    TransferOutcome::Failed(error)
                }
            }
            (State::Streaming, Err(error)) if error.code() == Code::Cancelled => {
                TransferOutcome::Stopped
            }
            (State::Streaming | State::Copying, result) => {
                result.map_or_else(TransferOutcome::Failed, TransferOutcome::Complete)
            }
            (State::Stopping | State::Unconfirmed(_), result) => {
                result.into_iter().for_each(|value| cx.env.release(value));
                TransferOutcome::Stopped
            }
        };
        Some(Ended { receive, outcome, work })
    }

    /// Those whose tasks have yet to end.
    pub fn tasks(&self) -> Vec<TransferId> {
        ids_where(&self.table, |it| !matches!(it.state, State::Unconfirmed(_)))
    }

    /// Whether every transfer is a prefetch.
    #[cfg(test)]
    pub fn is_idle(&self) -> bool {
        self.table.len() == self.prefetches.len()
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.table.is_empty() && self.prefetches.is_empty()
    }
}

impl Confirmation {
    fn complete(self, env: &mut Env, receive: ReceiveId, value: Value, mut work: Work) -> Ended {
        let damage = (self.checksum != work.checksum).then(|| mismatch("the value"));
        let outcome = match damage.or(work.misfit.take()) {
            None => TransferOutcome::Complete(value),
            Some(error) => {
                env.release(value);
                TransferOutcome::Failed(error)
            }
        };
        Ended { receive, outcome, work }
    }
}
