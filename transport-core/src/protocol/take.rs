//! A receive that has its value: moving the bytes, and ending only behind the fence.

use std::sync::Arc;

use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    ANY, Backup, Destination, Effect, Id, Machine, PeerId, Placement, Source, Task, Work, Written,
    arrive::Body,
    effect::{Leash, Litter},
    frame::Frame,
    inline::Held,
    mismatch,
};
use crate::{
    Code, Error, Result, Value,
    value::{Form, Landing},
};

/// Links that may break under one receive before it gives up, so that it cannot loop for ever.
const MAX_BROKEN_LINKS: u32 = 8;

pub(crate) struct Taking {
    /// Means nothing while `ahead` is set.
    arrival: Id,
    /// Set while it has no value. Dropping this tells the task that it has one.
    ahead: Option<DropGuard>,
    /// Whether the sender began the transfer unasked, as that was ahead.
    warm: bool,
    peer: PeerId,
    form: Arc<Form>,
    /// `out`, arranged for this value, and once a task is to write it, its hold on that.
    given: Option<Value>,
    landing: Option<Arc<Landing>>,
    sample: Option<u32>,
    /// What bulk transfers have written to `out`. Unless the receive succeeds, that is erased: the
    /// sender may have taken its memory back while it was being read, and used it for something else.
    written: Vec<Written>,
    /// A task that was ahead of a value which never came, and so has written nothing.
    unused: Option<Id>,
    /// The task that has yet to end, and its leash unless it has been stopped.
    task: Option<(Id, Option<Leash>)>,
    /// The bulk transfer that the sender knows of.
    transfer: Option<Id>,
    /// A bulk receive succeeds once it has both: the bytes, and the sender's word that they were
    /// not revoked while they were read.
    landed: Option<Value>,
    confirmed: bool,
    broken_links: u32,
    transport: Option<Arc<str>>,
    failure: Option<Error>,
    /// Whether it is to give its value back, and wait for another.
    preempted: bool,
    /// The task that has mapped the value.
    lease: Option<Id>,
}

impl Taking {
    fn new(arrival: Id, peer: PeerId, form: Arc<Form>, given: Option<Value>) -> Box<Self> {
        Box::new(Self {
            arrival,
            ahead: None,
            warm: false,
            peer,
            form,
            given,
            landing: None,
            sample: None,
            written: Vec::new(),
            unused: None,
            task: None,
            transfer: None,
            landed: None,
            confirmed: false,
            broken_links: 0,
            transport: None,
            failure: None,
            preempted: false,
            lease: None,
        })
    }

    pub(super) fn is_ahead(&self) -> bool {
        self.ahead.is_some()
    }

    pub(super) fn sender(&self) -> PeerId {
        self.peer
    }
}

impl<L: Clone> Machine<L> {
    /// Whether a bulk receive from `peer` has already had to start over.
    pub(crate) fn has_restarted_transfer(&self, peer: PeerId) -> bool {
        let mut takings = self.receives.values().filter_map(|receive| receive.taking.as_ref());
        takings.any(|taking| taking.peer == peer && taking.broken_links > 0)
    }

    fn taking(&mut self, id: Id) -> Option<&mut Taking> {
        self.receives.get_mut(&id)?.taking.as_deref_mut()
    }

    pub(super) fn start_taking(&mut self, id: Id, place: Id) {
        let (Some(receive), Some(arrival)) =
            (self.receives.get_mut(&id), self.arrivals.get_mut(&place))
        else {
            return;
        };
        let form = arrival.form();
        let given = receive.fit(arrival, &form, &self.settings);
        let from_any = receive.head.peer == ANY;
        if from_any && let Err(error) = &given {
            arrival.misfit = Some(error.clone());
        }
        let damage = match &arrival.body {
            Body::Lost(error) => Some(error.clone()),
            _ => arrival.damaged.then(|| mismatch("the value")),
        };
        let (peer, failure) = (arrival.peer, damage.or(given.as_ref().err().cloned()));
        let (given, asked, remote) = (given.unwrap_or(None), arrival.asked, arrival.remote);
        let (is_bulk, is_here) =
            (matches!(arrival.body, Body::Bulk(_)), matches!(arrival.body, Body::Held(_)));
        arrival.taker = Some(id);
        let origin = is_bulk.then(|| arrival.source(receive.head.key.name())).flatten();
        let taking =
            receive.taking.get_or_insert_with(|| Taking::new(place, peer, form.clone(), None));
        let fits = is_bulk
            && taking.transfer.is_some()
            && taking.form == form
            && (asked == taking.transfer || asked.is_none())
            && taking.landing.as_ref().is_none_or(|landing| landing.catch_up(origin));
        let (was_ahead, transfer) = (taking.ahead.take().is_some(), taking.transfer);
        (taking.arrival, taking.form, taking.given) = (place, form, given);
        match fits {
            true => taking.unused = None,
            false => taking.landing = None,
        }
        taking.failure = taking.failure.take().or(failure);
        taking.warm = fits && asked == transfer;
        self.peers.get_mut(&peer).map(|peer| peer.unbound.remove(&id));
        match transfer.zip(remote).filter(|_| fits) {
            Some((transfer, _)) if asked == Some(transfer) => _ = self.asking.remove(&transfer),
            // The value and the request have crossed.
            Some((transfer, remote)) if asked.is_none() => {
                self.asking.remove(&transfer);
                self.start_sender(peer, remote, transfer);
            }
            _ if was_ahead => self.abandon_transfer(id),
            _ => {}
        }
        if from_any && !is_here {
            self.watch_taker(id);
        }
        self.advance(id);
    }

    /// Starts a waiting receive's transfer for a value of this form, and returns its id.
    pub(super) fn start_ahead(
        &mut self,
        id: Id,
        peer: PeerId,
        (form, given): (Arc<Form>, Option<Value>),
        link: L,
    ) -> Option<Id> {
        let (mut taking, matched) = (Taking::new(0, peer, form, given), CancellationToken::new());
        taking.ahead = Some(matched.clone().drop_guard());
        self.receives.get_mut(&id)?.taking = Some(taking);
        self.start_task(id, Source::Link(link), Some(matched))
    }

    /// The sender has used this transfer for a value that its receive did not get.
    pub(super) fn stop_if_ahead(&mut self, peer: PeerId, transfer: Id) {
        if let Some((id, taking)) = self.transferring(peer, transfer)
            && taking.is_ahead()
        {
            self.abandon_transfer(id);
            self.advance(id);
        }
    }

    /// Takes the next step of a receive, unless a task is at work for it.
    pub(super) fn advance(&mut self, id: Id) {
        let Some(receive) = self.receives.get_mut(&id) else { return };
        let Some(taking) = receive.taking.as_deref_mut().filter(|it| it.task.is_none()) else {
            return;
        };
        if taking.is_ahead() {
            if taking.transfer.is_none()
                && let Some(Some(error)) = receive.taking.take().map(|taking| taking.failure)
            {
                self.fail_waiting(id, error);
            }
            return;
        }
        if taking.failure.is_some() || taking.preempted {
            return if taking.written.is_empty() { self.give_back(id) } else { self.erase(id) };
        }
        if taking.confirmed
            && let Some(value) = taking.landed.take()
        {
            let backup = taking.landing.take().inspect(|landing| landing.end(taking.sample));
            let unseen = backup.as_ref().filter(|_| taking.sample.is_some());
            self.effects.extend(unseen.map(|landing| Effect::Unseen(Arc::downgrade(landing))));
            return self.succeed(id, value, backup.map(Backup::Landing));
        }
        let Some(arrival) = self.arrivals.get_mut(&taking.arrival) else { return };
        let (peer, remote, borrowed) =
            (arrival.peer, arrival.remote.unwrap_or(0), arrival.is_borrowed());
        let source = match &mut arrival.body {
            Body::Held(value) => {
                let held = Held { value, form: &taking.form, borrowed };
                let done = match &taking.given {
                    Some(out) => held.copy_to(out).map(|backup| (out.clone(), Some(backup))),
                    None => held
                        .hand_over(&receive.placement, self.settings.eager_bytes)
                        .map(|it| (it, None)),
                };
                if let Some((value, backup)) = done {
                    return self.succeed(id, value, backup);
                }
                taking.confirmed = true;
                Source::Local(value.clone())
            }
            Body::OnRequest { asked, .. } => {
                if !std::mem::replace(asked, true) {
                    self.tell(peer, &Frame::Want { id: remote });
                }
                return;
            }
            Body::Lost(_) => return,
            Body::Bulk(_) if taking.transfer.is_some() => return,
            Body::Bulk(_) => match self.link(peer) {
                Some(link) => Source::Link(link.clone()),
                None => return,
            },
        };
        if let Some(transfer) = self.start_task(id, source, None) {
            self.start_sender(peer, remote, transfer);
        }
    }

    fn start_sender(&mut self, peer: PeerId, remote: u64, transfer: Id) {
        if let Some(epoch) = self.session(peer).map(|session| session.epoch) {
            self.tell(peer, &Frame::Pull { id: remote, transfer, epoch });
        }
    }

    /// Returns the transfer that the sender has to be told of, unless the copy is local.
    fn start_task(
        &mut self,
        id: Id,
        source: Source<L>,
        matched: Option<CancellationToken>,
    ) -> Option<Id> {
        let (transfer, bulk) = (self.new_id(), matches!(source, Source::Link(_)));
        let peer = self.taking(id)?.peer;
        let checked = self.is_checked(peer);
        let receive = self.receives.get_mut(&id)?;
        let taking = receive.taking.as_deref_mut()?;
        let (task, leash) = Task::new(transfer, checked, &receive.head.span);
        let arrival = self.arrivals.get(&taking.arrival).filter(|_| matched.is_none());
        let origin = arrival.and_then(|it| it.source(receive.head.key.name()));
        let ahead = matched.as_ref().map(|_| task.stopped.clone());
        let borrowed = arrival.is_some_and(|arrival| arrival.is_borrowed());
        taking.unused = matched.as_ref().map(|_| transfer);
        let task = Task { matched, source: origin, slot: receive.head.slot.clone(), ..task };
        (taking.task, taking.transfer) = (Some((transfer, Some(leash))), bulk.then_some(transfer));
        let can_map = match &source {
            Source::Link(_) => true,
            Source::Local(value) => borrowed && value.tensors().all(|it| it.device().is_host()),
        };
        let mapped = receive.placement.mapped && can_map;
        taking.lease = mapped.then_some(transfer);
        let destination = match &taking.given {
            Some(out) => {
                let new = || Landing::new(out.clone(), taking.form.clone(), ahead);
                Destination::Given(taking.landing.get_or_insert_with(new).clone())
            }
            None => {
                let like_source =
                    borrowed && receive.wanted.is_keyed() && receive.placement.device.is_none();
                let placement = Placement { mapped, like_source, ..receive.placement.clone() };
                Destination::New(taking.form.clone(), placement)
            }
        };
        receive.head.slot.iter().for_each(|slot| slot.mark_slow());
        self.transfers.insert(transfer, id);
        self.effects.push(Effect::Receive(Box::new((task, source, destination))));
        bulk.then_some(transfer)
    }

    fn erase(&mut self, id: Id) {
        let task = self.new_id();
        let Some(taking) = self.taking(id) else { return };
        taking.task = Some((task, None));
        let written = std::mem::take(&mut taking.written);
        self.transfers.insert(task, id);
        self.effects.push(Effect::Erase(task, written));
    }

    /// A receiving task has ended, and nothing writes to its destination any more.
    pub(crate) fn received(&mut self, task: Id, result: Result<Value>, mut work: Work) {
        let id = self.transfers.get(&task).copied().unwrap_or(0);
        let Some(taking) = self.taking(id) else { return };
        let running = taking.task.take().is_some_and(|(_, leash)| leash.is_some());
        taking.transport.clone_from(&work.transport);
        taking.sample = work.sample;
        if taking.unused != Some(task) {
            taking.written.append(&mut work.written);
        }
        let (peer, bulk) = (taking.peer, taking.transfer == Some(task));
        match result {
            Ok(value) if running => taking.landed = Some(value),
            Ok(value) => self.release(Litter::Value(value)),
            Err(_) if !running => {}
            Err(error) if bulk && error.code() == Code::Unavailable => self.unlink(peer, error),
            // The value may be another than was guessed. If not, this happens again.
            Err(_) if taking.is_ahead() => self.abandon_transfer(id),
            Err(error) if error.code() == Code::DataLoss => {
                let place = taking.arrival;
                self.lose_arrival(place, error);
            }
            Err(error) => self.fail_receive(id, error),
        }
        if !bulk {
            self.transfers.remove(&task);
        }
        self.count(peer, work.transport.as_ref(), |it| work.add_to(it));
        work.written.into_iter().for_each(|(value, _)| self.release(Litter::Value(value)));
        self.advance(id);
    }

    /// The receive whose current bulk transfer with `peer` this is.
    fn transferring(&mut self, peer: PeerId, transfer: Id) -> Option<(Id, &mut Taking)> {
        let id = *self.transfers.get(&transfer)?;
        let taking = self.taking(id)?;
        (taking.peer == peer && taking.transfer == Some(transfer)).then_some((id, taking))
    }

    pub(super) fn on_confirm(&mut self, peer: PeerId, transfer: Id) {
        if let Some((id, taking)) = self.transferring(peer, transfer) {
            taking.confirmed = true;
            self.advance(id);
        }
    }

    pub(super) fn on_note_to_receiver(
        &mut self,
        peer: PeerId,
        transfer: Id,
        note: &[u8],
    ) -> Result<()> {
        match self.transferring(peer, transfer) {
            Some((_, Taking { task: Some((_, Some(leash))), .. })) => leash.pass(note),
            _ => Ok(()),
        }
    }

    /// Carries a note from a receiving task to its other half.
    pub(crate) fn note_to_sender(
        &mut self,
        task: Id,
        note: impl FnOnce(&mut Vec<u8>),
    ) -> Result<()> {
        let id = self.transfers.get(&task).copied().unwrap_or(0);
        match self.taking(id).map(|taking| (taking.peer, taking.transfer)) {
            Some((peer, Some(transfer))) if transfer == task => {
                self.tell_with(peer, &Frame::ToSender { transfer }, note)
            }
            _ => Ok(()),
        }
    }

    /// Stops the task and the transfer of a receive, and forgets what they had achieved.
    fn abandon_transfer(&mut self, id: Id) {
        let Some(taking) = self.taking(id) else { return };
        let running = taking.task.as_mut().map(|(_, leash)| leash.take()).is_some();
        let (peer, transfer, landed) = (taking.peer, taking.transfer.take(), taking.landed.take());
        (taking.confirmed, taking.warm) = (false, false);
        if let Some(transfer) = transfer {
            self.asking.remove(&transfer);
            self.tell(peer, &Frame::Stop { transfer });
            if !running {
                self.transfers.remove(&transfer);
            }
        }
        landed.into_iter().for_each(|value| self.release(Litter::Value(value)));
    }

    /// The link under a receive broke. Its transfer starts over on the next one.
    pub(super) fn restart_transfer(&mut self, id: Id, cause: &Error) {
        let Some(taking) = self.taking(id).filter(|it| it.transfer.is_some()) else { return };
        taking.broken_links += u32::from(!taking.is_ahead());
        if taking.broken_links > MAX_BROKEN_LINKS {
            return self.fail_receive(id, cause.clone().context("the link keeps breaking"));
        }
        self.abandon_transfer(id);
    }

    pub(super) fn fail_receive(&mut self, id: Id, error: Error) {
        let Some(taking) = self.taking(id) else { return self.fail_waiting(id, error) };
        taking.failure.get_or_insert(error);
        self.abandon_transfer(id);
        self.advance(id);
    }

    /// Like [`fail`](Self::fail), for a receive whose result nobody will see, whatever that was to be.
    pub(crate) fn abandon(&mut self, id: Id, error: Error) -> bool {
        self.taking(id).map(|taking| taking.failure.take());
        self.fail(id, error)
    }

    /// Has a receive from any peer let go of its value, and wait for another.
    pub(super) fn preempt(&mut self, id: Id) {
        let Some(taking) = self.taking(id).filter(|it| !it.preempted) else { return };
        let peer = taking.peer;
        taking.preempted = true;
        self.session(peer).into_iter().for_each(|session| session.pings.note_preempted());
        self.abandon_transfer(id);
        self.advance(id);
    }

    fn succeed(&mut self, id: Id, value: Value, backup: Option<Backup>) {
        let Some(receive) = self.receives.get_mut(&id) else { return };
        let Some(taking) = receive.taking.take() else { return };
        let Some(arrival) = self.remove_arrival(taking.arrival) else { return };
        let (peer, step) = (arrival.peer, arrival.step);
        taking.transfer.map(|transfer| self.transfers.remove(&transfer));
        match (arrival.remote, taking.lease, taking.transfer) {
            (Some(remote), Some(lease), _) => {
                self.session(peer).map(|session| session.leases.insert(lease, remote));
            }
            (Some(remote), None, Some(_)) => self.tell(peer, &Frame::Taken { id: remote }),
            (Some(remote), None, None) => self.tell_lazily(peer, &Frame::Taken { id: remote }),
            (None, ..) => {}
        }
        if let Some(session) = self.session(peer).filter(|_| taking.transfer.is_some()) {
            session.failover.acquit();
            session.pings = Default::default();
        }
        if taking.warm {
            self.count(peer, taking.transport.as_ref(), |it| it.received_warm += 1);
        }
        let origin = (peer, arrival.incarnation, step, taking.arrival);
        let counted = (taking.form.nbytes(), taking.transport.as_ref());
        self.complete_receive(id, (value, backup), counted, origin);
        self.release(Litter::Taking(taking));
        if let Body::Held(value) = arrival.body {
            self.release(Litter::Value(value));
        }
        arrival.edge.iter().for_each(|edge| self.unblock(step, edge, peer));
    }

    /// The last view of a mapped receive is gone.
    pub(crate) fn end_lease(&mut self, peer: PeerId, lease: Id) {
        if let Some(id) = self.session(peer).and_then(|session| session.leases.remove(&lease)) {
            self.tell(peer, &Frame::Taken { id });
        }
    }

    /// Fails a fenced receive, or if it was only preempted, has it wait again. Its value goes back to
    /// the head of its key, if it still has one.
    fn give_back(&mut self, id: Id) {
        self.abandon_transfer(id);
        let turn = self.new_id();
        let Some(receive) = self.receives.get_mut(&id) else { return };
        let Some(mut taking) = receive.taking.take() else { return };
        let (place, peer, failure) = (taking.arrival, taking.peer, taking.failure.take());
        let (step, key, from_any) =
            (receive.head.step, receive.head.key.clone(), receive.head.peer == ANY);
        self.release(Litter::Taking(taking));
        let Some(arrival) = self.arrivals.get_mut(&place) else { return };
        arrival.taker = None;
        if from_any && !arrival.is_gap() {
            arrival.turn = turn;
        }
        let (keyed, doom, is_gap) = (arrival.edge.is_some(), arrival.doom.take(), arrival.is_gap());
        // A receive that has failed for a cause of its own leaves the news to the next.
        let is_news = |error: &Error| match &arrival.body {
            Body::Lost(loss) => loss.code() == error.code(),
            _ => arrival.damaged && error.code() == Code::DataLoss,
        };
        let loss = failure.clone().filter(|error| is_news(error) && keyed && doom.is_none());
        let incarnation = arrival.incarnation;
        match failure.clone().and_then(|error| Some((self.receives.remove(&id)?, error))) {
            Some((mut receive, error)) => {
                receive.head.peer = peer;
                match &loss {
                    Some(loss) => {
                        self.finish_lost(&mut receive, (peer, incarnation, place), loss.clone())
                    }
                    None => self.finish(&mut receive.head, Err(error)),
                }
                self.release(Litter::Receive(receive));
            }
            None => self.channels.entry(step, key.edge()).waiting.insert((ANY, id)),
        }
        match doom.or(loss).or(failure.clone().filter(|_| !keyed)) {
            Some(error) => self.drop_arrival(place, error),
            None => self.channels.entry(step, key.edge()).enqueue(peer, place, is_gap),
        }
        if keyed {
            self.unblock(step, key.edge(), peer);
        }
        if failure.is_none() {
            self.pump_all(step, key.edge(), |it| {
                it.receives.get(&id).is_none_or(|it| it.taking.is_some())
            });
        }
    }

    fn unblock(&mut self, step: u64, edge: &str, peer: PeerId) {
        self.channels.entry(step, edge).busy.retain(|busy| *busy != peer);
        if !self.pumping {
            self.pump(step, edge, peer);
            self.ask_ahead(step, edge, peer);
        }
    }
}
