//! A value on its way out: announced, perhaps served in bulk, and then taken or dropped.

use std::{sync::Arc, time::Duration};

use super::{
    Effect, Head, Id, Journal, LOCAL, Machine, Outcome, PeerId, Phase, Session, Slot, Started,
    Task, Work,
    effect::{Leash, Litter},
    frame::{Carriage, Frame},
};
use crate::{
    Code, Error, Fate, Key, Result, Value, key,
    value::{HELD, Outgoing, SourceId},
};

/// How long a revoked delivery waits to hear whether a receive had already taken its value.
const VERDICT_GRACE: Duration = Duration::from_millis(200);

pub(crate) struct Send {
    pub(super) head: Head,
    /// `None` once it has been copied into an eager frame.
    value: Option<Outgoing>,
    pub(super) nbytes: usize,
    dead: bool,
    /// For the answer to a fetch: the reader's id for that, and our publication.
    pub(super) answers: Option<(u64, Id)>,
    /// `None` until the peer has been told of the value.
    carriage: Option<Carriage>,
    /// Whether a receive could succeed with no further word from us.
    committed: bool,
    /// The serving task that the receiver is using now, and how many have yet to end.
    serve: Option<Id>,
    tasks: u32,
    transport: Option<Arc<str>>,
    failure: Option<Error>,
    verdict: Option<Result<(), Fate>>,
}

/// A serving task.
pub(super) struct Serve {
    send: Id,
    peer: PeerId,
    /// The receiver's id for the transfer.
    transfer: u64,
    /// `None` once stopped.
    leash: Option<Leash>,
}

impl Send {
    pub(super) fn new(head: Head, value: Outgoing, answers: Option<(u64, Id)>) -> Box<Self> {
        Box::new(Self {
            head,
            nbytes: value.nbytes(),
            dead: value.whole().is_dead(),
            value: Some(value),
            answers,
            carriage: None,
            committed: false,
            serve: None,
            tasks: 0,
            transport: None,
            failure: None,
            verdict: None,
        })
    }

    /// Whether the peer can have no more of it than its form, and nothing has gone wrong.
    #[cfg(test)]
    pub(super) fn is_only_offered(&self) -> bool {
        !self.committed && self.failure.is_none()
    }
}

/// What a value is announced to.
#[derive(Clone, Copy)]
enum Addressee<'a> {
    Edge(&'a str),
    Fetch(u64),
}

impl<L> Session<L> {
    /// Writes the frame that announces `value`.
    #[inline]
    fn announce(
        &mut self,
        (id, step, peer): (Id, u64, PeerId),
        value: &Outgoing,
        eager_bytes: usize,
        to: Addressee<'_>,
        write: impl FnOnce(&L, &mut Journal),
    ) -> Result<Carriage> {
        // A reader that has ended a step of its own may still ask for the latest version.
        if let Addressee::Edge(_) = to {
            self.dead_steps.check(step)?;
        }
        let small =
            value.nbytes() == 0 || value.nbytes() <= eager_bytes && value.distinct.on_host();
        // About the memory that it needs at the receiver.
        let cost = if small { HELD.of_value(value.whole()) + value.nbytes() } else { 0 };
        let carriage = match (peer, to) {
            (LOCAL, _) => Carriage::Local,
            (_, Addressee::Edge(edge)) if !small => {
                self.ahead.asked_for(step, edge, value).map_or(Carriage::Bulk, Carriage::Asked)
            }
            _ if !small => Carriage::Bulk,
            _ if cost <= self.credit => Carriage::Eager,
            _ => Carriage::OnRequest,
        };
        let frame = match to {
            Addressee::Edge(edge) => Frame::Value { id, step, edge, carriage },
            Addressee::Fetch(fetch) => Frame::Reply { id, fetch, version: step, carriage },
        };
        let payload = if carriage == Carriage::Eager { value.nbytes() } else { 0 };
        self.journal.push_value(&frame, payload, |tail| {
            if carriage != Carriage::Local {
                value.put_form(tail);
            }
            if payload > 0 {
                value.distinct.append_to(tail);
            }
        })?;
        if let Some(link) = &self.link {
            write(link, &mut self.journal);
        }
        if let Addressee::Edge(edge) = to {
            self.ahead.note_announced(step, edge);
        }
        if carriage == Carriage::Eager {
            self.credit -= cost;
            self.borrowed.insert(id, cost);
        }
        Ok(carriage)
    }
}

impl<L: Clone> Machine<L> {
    /// Starts a delivery. On a live link `write` gets its frame at once, so that the peer is at
    /// work while we keep our books.
    #[inline]
    pub(crate) fn send(
        &mut self,
        step: u64,
        key: &Key,
        value: Outgoing,
        write: impl FnOnce(&L, &mut Journal),
    ) -> Result<Started> {
        if let Err(error) = self.admit(step, key).and_then(|()| self.check_source(key)) {
            self.release(Litter::Outgoing(value));
            let error = error.with_peer(&key.dst().worker).with_fate(Fate::NotDelivered);
            return Err(error.with_key(key::label(key.edge(), step)));
        }
        let (peer, eager_bytes) = (self.peer_id(&key.dst().worker), self.settings.eager_bytes);
        let id = self.new_id();
        let (to, source) = (Addressee::Edge(key.edge()), SourceId::send(self.incarnation, id));
        value.name(source);
        let linked = self.session(peer).filter(|session| session.link.is_some());
        let announced =
            linked.map(|it| it.announce((id, step, peer), &value, eager_bytes, to, write));

        let slot = Arc::<Slot>::default();
        let mut send = Send::new(
            self.head(id, "send", step, peer, key.clone(), Some(slot.clone())),
            value,
            None,
        );
        if !matches!(announced, Some(Ok(Carriage::Eager) | Err(_))) {
            send.value.iter_mut().for_each(|value| value.keep(source));
        }
        match announced {
            Some(announced) => self.file_announced(send, announced),
            None if self.bind_or_wait(peer, id) => self.announce(send),
            None => _ = self.sends.insert(id, send),
        }
        Ok(Started { id, peer, slot })
    }

    fn check_source(&self, key: &Key) -> Result<()> {
        if key.src().worker != self.name {
            let src = &key.src().worker;
            return Err(Error::invalid(format!("the key's source is {src}, not {}", self.name)));
        }
        check_incarnation(key, self.incarnation)
    }

    /// Tells the peer of a value that is bound to its session, and files it.
    pub(super) fn announce(&mut self, send: Box<Send>) {
        let Head { id, step, peer, .. } = send.head;
        let eager_bytes = self.settings.eager_bytes;
        let to =
            send.answers.map_or(Addressee::Edge(send.head.key.edge()), |it| Addressee::Fetch(it.0));
        let announced = match self.session(peer).zip(send.value.as_ref()) {
            Some((session, value)) => {
                session.announce((id, step, peer), value, eager_bytes, to, |_, _| {})
            }
            None => Err(Error::unavailable("the peer is gone")),
        };
        self.mark_unflushed(peer, true);
        self.file_announced(send, announced);
    }

    #[inline]
    fn file_announced(&mut self, mut send: Box<Send>, announced: Result<Carriage>) {
        let (id, peer, answers) = (send.head.id, send.head.peer, send.answers);
        send.carriage = announced.as_ref().ok().copied();
        send.committed = matches!(announced, Ok(Carriage::Eager | Carriage::Local));
        match announced {
            Ok(Carriage::Eager) => {
                send.value.iter_mut().for_each(Outgoing::unreserve);
                send.value.take().into_iter().for_each(|it| self.release(Litter::Outgoing(it)))
            }
            Ok(Carriage::Bulk | Carriage::Asked(_)) => {
                send.carriage = Some(Carriage::Bulk);
                send.head.slot.iter().for_each(|slot| slot.mark_slow());
            }
            _ => {}
        }
        self.sends.insert(id, send);
        if let Ok(Carriage::Asked(transfer)) = announced
            && let Some(epoch) = self.session(peer).map(|session| session.epoch)
        {
            self.on_pull(peer, id, transfer, epoch);
        }
        if let Err(error) = announced {
            if let Some((fetch, _)) = answers {
                self.tell(peer, &Frame::Refuse { fetch, status: (&error).into() });
            }
            self.revoke(id, error);
        }
    }

    /// The send that `peer` may name by `id`, unless it has been revoked.
    fn on_offer(&mut self, peer: PeerId, id: Id, carriage: Carriage) -> Option<&mut Send> {
        let send = self.sends.get_mut(&id)?;
        let open =
            send.carriage == Some(carriage) && send.failure.is_none() && send.verdict.is_none();
        (send.head.peer == peer && open).then_some(send)
    }

    /// The value of a send from this worker to itself.
    pub(super) fn local_value(&mut self, id: Id) -> Option<Value> {
        Some(self.on_offer(LOCAL, id, Carriage::Local)?.value.as_ref()?.whole().clone())
    }

    pub(super) fn on_want(&mut self, peer: PeerId, id: Id) -> Result<()> {
        let Some(send) = self.on_offer(peer, id, Carriage::OnRequest) else { return Ok(()) };
        if std::mem::replace(&mut send.committed, true) {
            // A repeated request gets nothing more.
            return Ok(());
        }
        let mut bytes = Vec::new();
        send.value
            .iter()
            .filter(|value| value.nbytes() > 0)
            .for_each(|it| it.distinct.append_to(&mut bytes));
        send.value.iter_mut().for_each(Outgoing::unreserve);
        self.mark_unflushed(peer, true);
        self.session(peer).map_or(Ok(()), |session| {
            session.journal.push_value(&Frame::Body { id }, bytes.len(), |tail| tail.extend(&bytes))
        })
    }

    pub(super) fn on_pull(&mut self, peer: PeerId, id: Id, transfer: u64, epoch: u64) {
        // A request replayed from an earlier link is stale; the receiver asks again.
        let Some(session) = self.linked(peer, epoch) else { return };
        let (Some(link), notes) = (session.link.clone(), session.ahead.take(transfer)) else {
            return;
        };
        let (task, checked) = (self.new_id(), self.is_checked(peer));
        let Some(send) = self.on_offer(peer, id, Carriage::Bulk) else { return };
        let Some(value) = &send.value else { return };
        if let Err(error) = value.check_intact() {
            return self.revoke(id, error);
        }
        let value = value.distinct.value().clone();
        let earlier = send.serve.replace(task);
        send.tasks += 1;
        let (job, leash) = Task::new(task, checked, &send.head.span);
        // They are far fewer than the queue holds.
        notes.iter().for_each(|note| _ = leash.pass(note));
        if let Some(earlier) = earlier {
            self.stop_serve(earlier);
        }
        self.serves.insert(task, Serve { send: id, peer, transfer, leash: Some(leash) });
        self.session(peer).map(|session| session.serves.insert(transfer, task));
        self.effects.push(Effect::Serve(Box::new((job, link, value))));
    }

    pub(super) fn on_stop(&mut self, peer: PeerId, transfer: u64) {
        let Some(session) = self.session(peer) else { return };
        session.ahead.take(transfer);
        if let Some(&task) = session.serves.get(&transfer) {
            self.stop_serve(task);
        }
    }

    /// Stops a serving task, and says whether it was running.
    pub(super) fn stop_serve(&mut self, task: Id) -> bool {
        let Some(serve) = self.serves.get_mut(&task) else { return false };
        let (running, peer, transfer) = (serve.leash.take().is_some(), serve.peer, serve.transfer);
        if running {
            self.session(peer).map(|session| session.serves.remove(&transfer));
        }
        running
    }

    pub(super) fn on_note_to_sender(
        &mut self,
        peer: PeerId,
        transfer: u64,
        note: &[u8],
    ) -> Result<()> {
        let Some(session) = self.session(peer) else { return Ok(()) };
        let Some(&task) = session.serves.get(&transfer) else {
            return session.ahead.keep_note(transfer, note);
        };
        let leash = self.serves.get(&task).and_then(|serve| serve.leash.as_ref());
        leash.map_or(Ok(()), |leash| leash.pass(note))
    }

    /// Carries a note from a serving task to its other half.
    pub(crate) fn note_to_receiver(
        &mut self,
        task: Id,
        note: impl FnOnce(&mut Vec<u8>),
    ) -> Result<()> {
        match self.serves.get(&task) {
            Some(&Serve { peer, transfer, leash: Some(_), .. }) => {
                self.tell_with(peer, &Frame::ToReceiver { transfer }, note)
            }
            _ => Ok(()),
        }
    }

    /// A serving task has ended. Success means that its source will not be read again.
    pub(crate) fn served(&mut self, task: Id, result: Result<()>, work: Work) {
        let running = self.stop_serve(task);
        let Some(Serve { send: id, peer, transfer, .. }) = self.serves.remove(&task) else {
            return;
        };
        self.count(peer, work.transport.as_ref(), |it| work.add_to(it));
        let Some(send) = self.sends.get_mut(&id) else { return };
        (send.tasks, send.transport) = (send.tasks - 1, work.transport);
        match result {
            _ if !running => {}
            Ok(()) => {
                send.committed = true;
                send.value.iter().for_each(Outgoing::note_read);
                self.tell(peer, &Frame::Confirm { transfer });
                self.session(peer).into_iter().for_each(|session| session.failover.acquit());
            }
            Err(error) if error.code() == Code::Unavailable => self.unlink(peer, error),
            Err(error) => self.revoke(id, error),
        }
        self.settle(id);
    }

    /// The peer says that a receive took the value, or why none will.
    pub(super) fn on_verdict(&mut self, peer: PeerId, id: Id, verdict: Result<()>) -> Result<()> {
        if let Some(session) = self.session(peer) {
            session.credit += session.borrowed.remove(&id).unwrap_or(0);
        }
        let send = self.sends.get_mut(&id);
        let Some(send) = send.filter(|send| send.head.peer == peer && send.carriage.is_some())
        else {
            return Ok(());
        };
        match verdict {
            Ok(()) if !send.committed => return Err(Error::protocol("it took what it never had")),
            Ok(()) => {
                send.verdict = Some(Ok(()));
                self.settle(id);
            }
            Err(error) => self.give_up(id, error, Fate::NotDelivered),
        }
        Ok(())
    }

    /// Takes a value back. The delivery still succeeds if a receive turns out to have been faster.
    pub(super) fn revoke(&mut self, id: Id, error: Error) {
        self.revoke_as(id, error.clone(), &error);
    }

    /// Like [`revoke`](Self::revoke), but a receive that is taking the value fails with `theirs`.
    fn revoke_as(&mut self, id: Id, error: Error, theirs: &Error) {
        let Some(send) = self.sends.get_mut(&id) else { return };
        if send.failure.is_some() || send.verdict.is_some() {
            return;
        }
        send.failure = Some(error.clone());
        let (peer, announced, committed, serve) =
            (send.head.peer, send.carriage.is_some(), send.committed, send.serve);
        if let Some(deadline) = send.head.deadline.take() {
            self.deadlines.remove(&(deadline, id));
        }
        if announced {
            self.tell(peer, &Frame::Revoke { id, status: theirs.into() });
        }
        if !committed {
            return self.give_up(id, error, Fate::NotDelivered);
        }
        serve.map(|task| self.stop_serve(task));
        self.set_timeout(id, VERDICT_GRACE);
    }

    /// The linger is over. A value that has fully arrived stays where it is, to outlive us.
    pub(super) fn cut_send_short(&mut self, id: Id, error: Error) {
        let Some(send) = self.sends.get(&id) else { return };
        if send.committed && matches!(send.carriage, Some(Carriage::Eager | Carriage::OnRequest)) {
            return self.give_up(id, error, Fate::Unknown);
        }
        // The receiver has lost a peer, while the sender's caller has cancelled.
        self.revoke_as(id, error.clone(), &error.with_code(Code::Unavailable));
    }

    /// A send's deadline has come: its own, or the end of its grace.
    pub(super) fn expire_send(&mut self, id: Id, error: Error) {
        match self.sends.get(&id).map(|send| send.failure.is_some()) {
            Some(true) => self.give_up(id, error, Fate::Unknown),
            _ => self.revoke(id, error),
        }
    }

    /// Fails a send without waiting for the peer. `fate` holds if a receive could have succeeded.
    pub(super) fn give_up(&mut self, id: Id, error: Error, fate: Fate) {
        let Some(send) = self.sends.get_mut(&id) else { return };
        send.failure.get_or_insert(error);
        send.verdict.get_or_insert(Err(if send.committed { fate } else { Fate::NotDelivered }));
        if let Some(task) = send.serve {
            self.stop_serve(task);
        }
        self.settle(id);
    }

    /// Resolves a delivery once it has a verdict and no task reads its source.
    fn settle(&mut self, id: Id) {
        let hashbrown::hash_map::Entry::Occupied(entry) = self.sends.entry(id) else { return };
        let Some(verdict) = entry.get().verdict.filter(|_| entry.get().tasks == 0) else { return };
        let mut send = entry.remove();
        let result = match (verdict, send.failure.take()) {
            (Err(fate), Some(error)) => Err(error.with_fate(fate)),
            _ => {
                self.count(send.head.peer, send.transport.as_ref(), |counters| {
                    counters.sent += 1;
                    counters.sent_bytes += send.nbytes as u64;
                    counters.dead_sent += u64::from(send.dead);
                });
                Ok(Outcome::Done)
            }
        };
        if let (Err(error), Phase::Closed, None) = (&result, self.phase, send.answers) {
            let (key, peer) =
                (key::label(send.head.key.edge(), send.head.step), &send.head.key.dst().worker);
            tracing::warn!(target: "tensorlane", key, %peer, fate = ?error.fate(), "closed with a delivery pending");
            self.cut_short += 1;
        }
        self.finish(&mut send.head, result);
        if let Some((_, publication)) = send.answers {
            self.reader_left(publication, id);
        }
        self.release(Litter::Send(send));
    }
}

/// Refuses a key that names another incarnation of its source than `actual`.
#[inline]
pub(super) fn check_incarnation(key: &Key, actual: u64) -> Result<()> {
    match key.incarnation() {
        Some(named) if named != actual => Err(Error::new(
            Code::Aborted,
            format!(
                "the key names incarnation {named:016x} of {}, which is now {actual:016x}: \
                 it has probably restarted",
                key.src().worker
            ),
        )),
        _ => Ok(()),
    }
}
