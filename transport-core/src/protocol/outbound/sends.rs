//! The table of sends.

use std::{sync::Arc, time::Duration};

use hashbrown::hash_map::Entry;

use super::{
    announce::{Addressee, Announcement},
    delivery::Delivery,
};
use crate::{
    Code, Error, Fate, Key, Result, Value, key,
    monitor::Stage,
    protocol::{
        Context, Epoch, IdMap, Journal, OperationId, Outcome, PeerId, Progress, PublicationId,
        ServeId, Slot, Started, StreamJob, TransferId, Work,
        env::{Env, Event, Phase},
        ids::{Id, ReceiveId, SendId, ids_where},
        operation::Operation,
        steps::StepIndex,
        transfer::{SendingTransfers, Served},
        wire::{Frame, TransferMode},
    },
    value::{Outgoing, SourceId},
};

/// How long a revoked delivery waits to hear whether a receive had already taken its value.
const VERDICT_GRACE: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Outbound {
    sends: IdMap<SendId, Box<Send>>,
    by_step: StepIndex<SendId>,
    transfers: SendingTransfers,
    /// Deliveries that failed because the linger ran out.
    cut_short: usize,
}

struct Send {
    operation: Operation,
    peer: PeerId,
    /// `None` once it has been copied into an eager frame.
    value: Option<Outgoing>,
    nbytes: usize,
    dead: bool,
    /// For the answer to a fetch: that, and the publication that it reads.
    answers: Option<(ReceiveId, PublicationId)>,
    delivery: Delivery,
    /// The latest transfer, and how many tasks may still read the source.
    serve: Option<ServeId>,
    tasks: u32,
    transport: Option<Arc<str>>,
}

impl Send {
    #[inline]
    fn new(operation: Operation, peer: PeerId, value: Outgoing) -> Box<Self> {
        Box::new(Self {
            operation,
            peer,
            nbytes: value.nbytes(),
            dead: value.whole().is_dead(),
            value: Some(value),
            answers: None,
            delivery: Delivery::default(),
            serve: None,
            tasks: 0,
            transport: None,
        })
    }
}

/// A large value that `peer` may ask for.
fn on_offer(sends: &mut IdMap<SendId, Box<Send>>, peer: PeerId, id: SendId) -> Option<&mut Send> {
    let send = sends.get_mut(&id).map(|it| &mut **it);
    send.filter(|send| send.peer == peer && send.delivery.is_on_offer(TransferMode::Bulk))
}

impl Outbound {
    /// Starts a delivery. On a live link `write` gets its frame at once, so that the peer is at work
    /// while the send is being filed.
    #[inline]
    pub fn send(
        &mut self,
        cx: &mut Context,
        peer: PeerId,
        (step, key): (u64, &Key),
        mut value: Outgoing,
        write: impl FnOnce(&mut Journal),
    ) -> Started {
        let id: SendId = cx.env.new_id();
        let source = SourceId::send(cx.env.incarnation(), id.number());
        value.name(source);
        let linked = cx.peers.session(peer).filter(|session| session.epoch().is_some());
        let announced = linked.map(|session| {
            let to = Addressee::Edge(key.edge());
            Announcement { id, step, peer, to, value: &value }
                .write(session, &cx.env, |session| write(session.journal()))
        });
        if !matches!(announced, Some(Ok(TransferMode::Eager) | Err(_))) {
            value.keep(source);
        }
        let started = Started { id: OperationId::Send(id), slot: Arc::<Slot>::default() };
        let slot = Some(started.slot.clone());
        let operation =
            Operation::new(&cx.env, started.id, "send", (step, key.clone()), Some(peer), slot);
        let send = Send::new(operation, peer, value);
        self.by_step.insert(step, id);
        match announced {
            Some(announced) => self.file(cx, id, send, announced),
            None => {
                self.sends.insert(id, send);
                if cx.peers.get_mut(peer).is_some_and(|it| it.bind_or_wait(&mut cx.env, started.id))
                {
                    self.announce(cx, id);
                }
            }
        }
        started
    }

    /// Sends part of a publication in answer to a fetch. Its end raises [`Event::AnswerEnded`].
    pub fn answer(
        &mut self,
        cx: &mut Context,
        (peer, fetch): (PeerId, ReceiveId),
        (publication, version, key): (PublicationId, u64, Key),
        value: Outgoing,
    ) -> SendId {
        let id = cx.env.new_id();
        let operation = Operation::new(
            &cx.env,
            OperationId::Send(id),
            "answer",
            (version, key),
            Some(peer),
            None,
        );
        let mut send = Send::new(operation, peer, value);
        send.answers = Some((fetch, publication));
        self.by_step.insert(version, id);
        self.sends.insert(id, send);
        self.announce(cx, id);
        id
    }

    /// Tells the peer of a value that is now bound to its session.
    pub fn announce(&mut self, cx: &mut Context, id: SendId) {
        let Some(send) = self.sends.remove(&id) else { return };
        let (step, peer, edge) = (send.operation.step(), send.peer, send.operation.key().edge());
        let to = send.answers.map_or(Addressee::Edge(edge), |(fetch, _)| Addressee::Fetch(fetch));
        let announced = match cx.peers.session(peer).zip(send.value.as_ref()) {
            Some((session, value)) => {
                Announcement { id, step, peer, to, value }.write(session, &cx.env, |_| {})
            }
            None => Err(Error::unavailable("the peer is gone")),
        };
        cx.env.mark_unflushed(peer, true);
        self.file(cx, id, send, announced);
    }

    #[inline]
    fn file(
        &mut self,
        cx: &mut Context,
        id: SendId,
        mut send: Box<Send>,
        announced: Result<TransferMode>,
    ) {
        let (peer, answers) = (send.peer, send.answers);
        announced.iter().for_each(|mode| send.delivery.announced(*mode));
        match announced {
            Ok(TransferMode::Eager) => {
                send.value.iter_mut().for_each(Outgoing::unreserve);
                send.value.take().into_iter().for_each(|value| cx.env.release(value));
            }
            Ok(TransferMode::Bulk | TransferMode::Asked(_)) => send.operation.mark_slow(),
            Ok(TransferMode::Streaming(_)) => {
                send.operation.slot().iter().for_each(|slot| slot.mark_under_way());
                cx.env.mark_unflushed(peer, true);
            }
            _ => {}
        }
        self.sends.insert(id, send);
        match announced {
            Ok(TransferMode::Asked(transfer)) => self.serve(cx, peer, id, transfer),
            Ok(_) => {}
            Err(error) => {
                if let Some((fetch, _)) = answers {
                    let refusal = Frame::Refuse { fetch, status: (&error).into() };
                    cx.peers.send(&mut cx.env, peer, &refusal);
                }
                self.revoke(cx, id, error);
            }
        }
    }

    /// The value of a send from this worker to itself, unless it has been revoked.
    pub fn local_value(&self, id: SendId) -> Option<Value> {
        let send = self.sends.get(&id).filter(|it| it.delivery.is_on_offer(TransferMode::Local))?;
        Some(send.value.as_ref()?.whole().clone())
    }

    /// The peer asks for the bytes of a small value. A repeated request gets nothing more.
    pub fn on_want(&mut self, cx: &mut Context, peer: PeerId, id: SendId) -> Result<()> {
        if let Some(send) = self.sends.get_mut(&id).filter(|send| send.peer == peer)
            && send.delivery.is_on_offer(TransferMode::OnRequest)
            && !send.delivery.is_committed()
            && let Some((value, session)) = send.value.as_mut().zip(cx.peers.session(peer))
        {
            send.delivery.commit();
            session.journal().push_value(&Frame::Body { id }, value.nbytes(), |tail| {
                if value.nbytes() > 0 {
                    value.distinct.append_to(tail);
                }
            })?;
            value.unreserve();
            cx.env.mark_unflushed(peer, true);
        }
        Ok(())
    }

    pub fn on_pull(
        &mut self,
        cx: &mut Context,
        peer: PeerId,
        id: SendId,
        transfer: TransferId,
        epoch: Epoch,
    ) {
        // A request that is replayed from an earlier link is stale. The receiver asks again.
        if let Some(session) = cx.peers.linked(peer, epoch) {
            session.streams().withdraw(id);
            self.serve(cx, peer, id, transfer);
        }
    }

    /// The peer asks for a value as a stream.
    pub fn on_stream(&mut self, cx: &mut Context, peer: PeerId, id: SendId, epoch: Epoch) {
        if let Some(Send { value: Some(value), .. }) = on_offer(&mut self.sends, peer, id)
            && let Some(session) = cx.peers.linked(peer, epoch)
            && value.distinct.on_host()
            && u32::try_from(value.nbytes()).is_ok()
        {
            session.streams().request(id);
            cx.env.mark_unflushed(peer, true);
        }
    }

    /// Starts the oldest stream that `peer` has asked for.
    pub fn next_stream(&mut self, cx: &mut Context, peer: PeerId) -> Option<StreamJob> {
        loop {
            let session = cx.peers.session(peer)?;
            let (send, checked) = (session.streams().next_request()?, session.is_checked());
            let is_followed = session.streams().has_requests();
            let Some(Send { value: Some(value), delivery, serve, tasks, .. }) =
                on_offer(&mut self.sends, peer, send)
            else {
                continue;
            };
            match value.read_again() {
                Ok(reading) => {
                    serve.iter().for_each(|&earlier| self.transfers.stop(&mut cx.env, earlier));
                    let id = self.transfers.start_stream(&mut cx.env, peer, send);
                    (*serve, *tasks) = (Some(id), *tasks + 1);
                    delivery.begin_stream();
                    let value = value.distinct.value().clone();
                    return Some(StreamJob { id, send, value, reading, checked, is_followed });
                }
                Err(error) => self.revoke(cx, send, error),
            }
        }
    }

    /// Guards the source again. If that has been overwritten meanwhile, the next request finds out.
    pub fn on_skipped(&mut self, peer: PeerId, id: SendId) {
        if let Some(Send { value: Some(value), .. }) = on_offer(&mut self.sends, peer, id) {
            let _ = value.read_again();
        }
    }

    pub fn on_read(&mut self, env: &mut Env, peer: PeerId, serve: ServeId) {
        self.transfers.on_read(env, peer, serve);
    }

    fn serve(&mut self, cx: &mut Context, peer: PeerId, id: SendId, transfer: TransferId) {
        let Some(Send { value: Some(value), operation, serve, tasks, .. }) =
            on_offer(&mut self.sends, peer, id)
        else {
            return self.transfers.on_stop(cx, peer, transfer);
        };
        if let Err(error) = value.read_again() {
            self.transfers.on_stop(cx, peer, transfer);
            return self.revoke(cx, id, error);
        }
        serve.iter().for_each(|&earlier| self.transfers.stop(&mut cx.env, earlier));
        operation.mark_slow();
        let source = (id, value.distinct.value());
        *serve = self.transfers.start(cx, (peer, transfer), source, operation.span());
        *tasks += u32::from(serve.is_some());
    }

    pub fn on_stop(&mut self, cx: &mut Context, peer: PeerId, transfer: TransferId) {
        self.transfers.on_stop(cx, peer, transfer);
    }

    pub fn on_bulk_message(
        &mut self,
        cx: &mut Context,
        peer: PeerId,
        transfer: TransferId,
        message: &[u8],
    ) -> Result<()> {
        self.transfers.on_message(cx, peer, transfer, message)
    }

    pub fn on_progress(&mut self, cx: &mut Context, serve: ServeId, progress: Progress<'_>) {
        self.transfers.on_progress(cx, serve, progress);
    }

    /// The task of a transfer has ended.
    pub fn served(&mut self, cx: &mut Context, serve: ServeId, result: Result<()>, work: Work) {
        let is_stream = self.transfers.is_stream(serve);
        let Some((id, served)) = self.transfers.on_ended(cx, serve, result, &work) else { return };
        let Some(send) = self.sends.get_mut(&id) else { return };
        (send.tasks, send.transport) = (send.tasks - 1, work.transport);
        if is_stream {
            send.delivery.end_stream();
        }
        match served {
            Served::Confirmed if is_stream => send.delivery.commit(),
            Served::Confirmed => {
                send.delivery.commit();
                send.value.iter().for_each(Outgoing::record_read);
            }
            Served::Interrupted => {}
            Served::Failed(error) => self.revoke(cx, id, error),
        }
        match self.sends.get(&id).and_then(|send| send.delivery.revoked_in_time()) {
            Some(error) => self.give_up(cx, id, error, Fate::NotDelivered),
            None => self.resolve(cx, id),
        }
    }

    /// The peer says that a receive has taken the value, or why none will.
    #[inline]
    pub fn on_verdict(
        &mut self,
        cx: &mut Context,
        peer: PeerId,
        id: SendId,
        verdict: Result<()>,
    ) -> Result<()> {
        cx.peers.session(peer).into_iter().for_each(|session| session.credit().give_back(id));
        let send = self.sends.get_mut(&id);
        let Some(send) = send.filter(|send| send.peer == peer && send.delivery.is_announced())
        else {
            return Ok(());
        };
        match verdict {
            Ok(()) => {
                send.delivery.taken()?;
                send.serve.iter().for_each(|&serve| self.transfers.stop(&mut cx.env, serve));
                self.resolve(cx, id);
                Ok(())
            }
            Err(error) => {
                self.give_up(cx, id, error, Fate::NotDelivered);
                Ok(())
            }
        }
    }

    /// Takes a value back. The delivery still succeeds if a receive turns out to have been faster.
    pub fn revoke(&mut self, cx: &mut Context, id: SendId, error: Error) {
        self.revoke_as(cx, id, error.clone(), &error);
    }

    /// Like [`revoke`](Self::revoke), but a receive that is taking the value fails with `theirs`.
    fn revoke_as(&mut self, cx: &mut Context, id: SendId, error: Error, theirs: &Error) {
        let Some(send) = self.sends.get_mut(&id) else { return };
        if !send.delivery.revoke(&error) {
            return;
        }
        if send.delivery.is_announced() {
            cx.peers.send(&mut cx.env, send.peer, &Frame::Revoke { id, status: theirs.into() });
        }
        if !send.delivery.may_be_taken() {
            return self.give_up(cx, id, error, Fate::NotDelivered);
        }
        send.serve.iter().for_each(|&serve| self.transfers.stop(&mut cx.env, serve));
        send.operation.clear_deadline(&mut cx.env);
        send.operation.set_timeout(&mut cx.env, VERDICT_GRACE);
    }

    pub fn set_timeout(&mut self, env: &mut Env, id: SendId, timeout: Duration) {
        if let Some(send) = self.sends.get_mut(&id) {
            send.operation.set_timeout(env, timeout);
        }
    }

    /// A send's deadline has come: its own, or the end of its grace.
    pub fn expire(&mut self, cx: &mut Context, id: SendId, error: Error) {
        match self.sends.get(&id).is_some_and(|send| send.delivery.is_open()) {
            true => self.revoke(cx, id, error),
            false => self.give_up(cx, id, error, Fate::Unknown),
        }
    }

    pub fn abort_step(&mut self, cx: &mut Context, step: u64, error: &Error) {
        for id in self.by_step.within(step..=step) {
            self.revoke(cx, id, error.clone());
        }
    }

    /// The link is gone. The values stay on offer, and their receivers ask again on the next one.
    pub fn on_unlinked(&mut self, env: &mut Env, peer: PeerId) {
        self.transfers.stop_all(env, peer);
    }

    pub fn on_session_ended(&mut self, cx: &mut Context, peer: PeerId, error: &Error, fate: Fate) {
        self.transfers.stop_all(&mut cx.env, peer);
        let is_bound = |it: &Send| it.peer == peer && cx.peers.is_bound(peer, it.operation.id());
        for id in ids_where(&self.sends, |it| is_bound(it)) {
            self.give_up(cx, id, error.clone(), fate);
        }
    }

    /// The linger is over. A value that has fully arrived stays where it is, to outlive us.
    pub fn cut_all_short(&mut self, cx: &mut Context, error: &Error) {
        // The receiver has lost a peer, while the sender's caller has cancelled.
        let theirs = error.clone().with_code(Code::Unavailable);
        for id in ids_where(&self.sends, |_| true) {
            match self.sends.get(&id).is_some_and(|send| send.delivery.is_in_frames()) {
                true => self.give_up(cx, id, error.clone(), Fate::Unknown),
                false => self.revoke_as(cx, id, error.clone(), &theirs),
            }
        }
    }

    /// No verdict will come any more.
    pub fn give_all_up(&mut self, cx: &mut Context, error: &Error) {
        for id in ids_where(&self.sends, |_| true) {
            self.give_up(cx, id, error.clone(), Fate::Unknown);
        }
    }

    /// Ends the transfers whose tasks will never report.
    pub fn abandon_tasks(&mut self, cx: &mut Context, error: &Error) {
        for serve in self.transfers.tasks() {
            self.served(cx, serve, Err(error.clone()), Work::default());
        }
    }

    /// Fails a send without waiting for the peer.
    fn give_up(&mut self, cx: &mut Context, id: SendId, error: Error, fate: Fate) {
        let Some(send) = self.sends.get_mut(&id) else { return };
        send.delivery.fail(error, fate);
        send.serve.iter().for_each(|&serve| self.transfers.stop(&mut cx.env, serve));
        self.resolve(cx, id);
    }

    /// Ends a send once its delivery is decided and no task reads its source.
    #[inline]
    fn resolve(&mut self, cx: &mut Context, id: SendId) {
        let Entry::Occupied(entry) = self.sends.entry(id) else { return };
        let Some(result) = entry.get().delivery.result().filter(|_| entry.get().tasks == 0) else {
            return;
        };
        let mut send = entry.remove();
        self.by_step.remove(send.operation.step(), id);
        match (&result, cx.peers.get_mut(send.peer)) {
            (Ok(()), Some(peer)) => {
                let (transport, took) = (send.transport.as_ref(), send.operation.age(&cx.env));
                peer.counters_mut().record_sent(transport, (send.nbytes, send.dead), took);
            }
            (Err(error), _) if cx.env.phase() == Phase::Closed && send.answers.is_none() => {
                let (step, key) = (send.operation.step(), send.operation.key());
                let (key, peer) = (key::label(key.edge(), step), &key.dst().worker);
                tracing::warn!(target: "tensorlane", key, %peer, fate = ?error.fate(), "closed with a delivery pending");
                self.cut_short += 1;
            }
            _ => {}
        }
        if let Some((_, publication)) = send.answers {
            cx.env.raise(Event::AnswerEnded(publication, id, result.is_ok()));
        }
        send.operation.finish(cx, result.map(|()| Outcome::Done));
        cx.env.release(send);
    }

    pub fn count(&self) -> usize {
        self.sends.len()
    }

    pub fn cut_short(&self) -> usize {
        self.cut_short
    }

    /// Each send with its size. Those that answer fetches have no slot.
    pub fn operations(&self) -> impl Iterator<Item = (&Operation, usize)> {
        self.sends.values().map(|send| (&send.operation, send.nbytes))
    }

    pub fn ids(&self) -> impl Iterator<Item = SendId> {
        self.sends.keys().copied()
    }

    /// One send, how far it has come, and its size.
    pub fn inspect(&self, id: SendId) -> Option<(&Operation, Stage, usize)> {
        let send = self.sends.get(&id)?;
        let stage = match &send.delivery {
            delivery if !delivery.is_open() => Stage::Ending,
            delivery if !delivery.is_announced() => Stage::Connecting,
            _ if send.tasks > 0 => Stage::Moving,
            _ => Stage::Waiting,
        };
        Some((&send.operation, stage, send.nbytes))
    }

    /// Whether the peer can have no more of it than its form, and nothing has gone wrong.
    #[cfg(test)]
    pub fn is_only_offered(&self, id: SendId) -> bool {
        self.sends.get(&id).is_some_and(|it| !it.delivery.may_be_taken() && it.delivery.is_open())
    }

    #[cfg(test)]
    pub fn is_serving(&self) -> bool {
        !self.transfers.is_empty()
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.sends.is_empty() && self.by_step.is_empty() && self.transfers.is_empty()
    }
}
