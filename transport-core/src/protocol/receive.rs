//! Receives, and how they meet values.
//!
//! On one key, one receive at a time takes a value. Only so can a cancelled receive give its value
//! back to the head of the key while receives still complete in the order they were posted.

use std::sync::Arc;

use super::{
    ANY, Backup, Head, Id, Machine, Origin, Outcome, PeerId, Placement, Received, Slot, Started,
    arrive::{Arrival, Body},
    effect::Litter,
    frame::Frame,
    send::check_incarnation,
    take::Taking,
};
use crate::{
    Error, Key, Result, Settings, Spec, Value, key,
    value::{Claimed, Form, Landing, Out, Ties, codec},
};

/// What a receive is after.
pub(crate) enum Wanted {
    /// The next value on its key.
    Key,
    /// The next value on its key from any peer; the key's source means nothing.
    Any,
    /// Part of a publication, or only its description.
    Fetch { selection: Vec<u8>, latest: bool, describe: bool },
    /// Only a link to the peer.
    Link,
}

impl Wanted {
    /// Whether it waits in line on a key.
    pub(super) fn is_keyed(&self) -> bool {
        matches!(self, Self::Key | Self::Any)
    }
}

pub(crate) struct ReceiveRequest {
    pub(crate) step: u64,
    pub(crate) key: Key,
    pub(crate) wanted: Wanted,
    pub(crate) out: Option<Out>,
    pub(crate) placement: Placement,
}

pub(crate) struct Receive {
    pub(super) head: Head,
    pub(super) wanted: Wanted,
    pub(super) out: Option<Out>,
    pub(super) placement: Placement,
    pub(super) taking: Option<Box<Taking>>,
    /// Set once its session has ended: it may take only what came before this id, and else fails so.
    pub(super) severed: Option<Box<(Id, Error)>>,
}

impl Receive {
    /// Whether it has no value yet, though its transfer may be [ahead](super::ahead) of one.
    pub(super) fn is_waiting(&self) -> bool {
        self.taking.as_ref().is_none_or(|taking| taking.is_ahead())
    }

    /// Whether it can take a value of this form. If it has an `out`, gives that as arranged for it.
    pub(super) fn fit(
        &self,
        arrival: &Arrival,
        form: &Form,
        settings: &Settings,
    ) -> Result<Option<Value>> {
        match &self.out {
            Some(out) => form.spec.arrange(out.value()).map(Some),
            // A value that has been put back has its memory already.
            None if self.placement.mapped || arrival.remote.is_none() => Ok(None),
            None => settings.check_allocation(form.nbytes()).map(|()| None),
        }
    }
}

impl<L: Clone> Machine<L> {
    /// Starts a receive or a fetch.
    pub(crate) fn receive(&mut self, request: ReceiveRequest) -> Result<Started> {
        let ReceiveRequest { step, key, wanted, out, placement } = request;
        let any = matches!(wanted, Wanted::Any);
        if let Err(error) = self.admit(step, &key).and_then(|()| self.check_destination(&key)) {
            out.into_iter().for_each(|out| self.release(Litter::Out(out)));
            let error = error.with_key(key::label(key.edge(), step));
            return Err(if any { error } else { error.with_peer(&key.src().worker) });
        }
        let peer = if any { ANY } else { self.peer_id(&key.src().worker) };
        let (keyed, slot) = (wanted.is_keyed(), Arc::<Slot>::default());
        let id = self.new_id();
        let head = self.head(
            id,
            if keyed { "recv" } else { "fetch" },
            step,
            peer,
            key,
            Some(slot.clone()),
        );
        let mut queued = None;
        if keyed {
            let channel = self.channels.entry(step, head.key.edge());
            channel.waiting.insert((peer, id));
            queued = channel.has_queued().then(|| head.key.clone());
        }
        // Most receives have nothing to check when they bind.
        let plain = keyed && step == 0 && head.key.incarnation().is_none();
        let warm = (self.warm_links && keyed).then(|| head.key.clone());
        self.receives.insert(
            id,
            Box::new(Receive { head, wanted, out, placement, taking: None, severed: None }),
        );
        if let Some(key) = queued {
            let is_served = |it: &Self| it.receives.get(&id).is_none_or(|it| it.taking.is_some());
            match any {
                true => self.pump_all(step, key.edge(), is_served),
                false => self.pump(step, key.edge(), peer),
            }
            if is_served(self) {
                return Ok(Started { id, peer, slot });
            }
        }
        if !any && self.bind_or_wait(peer, id) && !plain {
            self.bind_receive(id);
        }
        warm.into_iter().for_each(|key| self.ask_ahead(step, key.edge(), peer));
        Ok(Started { id, peer, slot })
    }

    fn check_destination(&self, key: &Key) -> Result<()> {
        let dst = &key.dst().worker;
        if *dst != self.name {
            return Err(Error::invalid(format!(
                "the key's destination is {dst}, not {}",
                self.name
            )));
        }
        Ok(())
    }

    /// Does what a receive could not do before its peer had a session.
    pub(super) fn bind_receive(&mut self, id: Id) {
        let Some(receive) = self.receives.get_mut(&id) else { return };
        let Head { step, peer, ref key, .. } = receive.head;
        let Some(session) = self.peers.get_mut(&peer).and_then(|peer| peer.session.as_mut()) else {
            return;
        };
        let bound = check_incarnation(key, session.incarnation).and(session.dead_steps.check(step));
        if matches!(receive.wanted, Wanted::Link) {
            return self.complete_with(id, Outcome::Done);
        }
        let bound = bound.and_then(|()| match &mut receive.wanted {
            Wanted::Fetch { selection, latest, describe } => {
                let (name, version) = (key.name(), (!*latest).then_some(step));
                let frame = Frame::Fetch { fetch: id, name, version, describe: *describe };
                session.journal.push(&frame, |tail| tail.extend(std::mem::take(selection)))
            }
            _ => Ok(()),
        });
        match bound {
            Ok(()) => self.mark_unflushed(peer, true),
            Err(error) => self.fail_receive(id, error),
        }
    }

    /// Pairs waiting receives with the values from `peer`, for as long as they complete at once.
    pub(super) fn pump(&mut self, step: u64, edge: &str, peer: PeerId) {
        while let Some((waiter @ (_, id), place)) = self.next_pair(step, edge, peer) {
            if self.arrivals[&place].is_gap() && self.receives[&id].taking.is_none() {
                self.report_gap(id, place);
                continue;
            }
            let channel = self.channels.entry(step, edge);
            channel.waiting.remove(&waiter);
            channel.dequeue(peer, place);
            channel.busy.push(peer);
            // Whatever ends in there leaves the next pairing to this loop, so the stack stays flat.
            let nested = std::mem::replace(&mut self.pumping, true);
            self.start_taking(id, place);
            self.pumping = nested;
        }
        if self.fail_severed(step, edge, peer) {
            return self.pump(step, edge, peer);
        }
        self.channels.prune(step, edge);
    }

    /// Like [`pump`](Self::pump), for each sender in turn until `enough`.
    pub(super) fn pump_all(&mut self, step: u64, edge: &str, enough: impl Fn(&Self) -> bool) {
        for sender in self.senders(step, edge) {
            self.pump(step, edge, sender);
            if enough(self) {
                break;
            }
        }
    }

    /// The receive that is next for `peer`, with whom it waits for, and what it is to have.
    fn next_pair(&mut self, step: u64, edge: &str, peer: PeerId) -> Option<((PeerId, Id), Id)> {
        let channel = self.channels.get(step, edge).filter(|channel| channel.has_queued())?;
        let mut waiter = channel.next_waiter(peer)?;
        if waiter.0 == ANY {
            let named = channel.waiting.of_peer(peer).next().map(|id| (peer, id));
            let any = self.any_taker(step, edge, peer).map(|id| (ANY, id));
            waiter = named.into_iter().chain(any).min_by_key(|&(_, id)| id)?;
        }
        let receive = self.receives.get(&waiter.1)?;
        let named = receive.head.key.incarnation();
        let fits = |place: &Id| {
            named.is_none_or(|named| self.arrivals[place].incarnation == named)
                && receive.severed.as_ref().is_none_or(|severed| *place < severed.0)
        };
        Some((waiter, self.channels.get(step, edge)?.queued(peer).find(fits)?))
    }

    /// Fails a waiting receive with the gap at `place`, which is then used up.
    fn report_gap(&mut self, id: Id, place: Id) {
        let Some((mut receive, gap)) = self.receives.remove(&id).zip(self.remove_arrival(place))
        else {
            return;
        };
        let (step, edge) = (receive.head.step, receive.head.key.edge());
        let channel = self.channels.entry(step, edge);
        channel.waiting.remove(&(receive.head.peer, id));
        channel.dequeue(gap.peer, place);
        self.channels.prune(step, edge);
        if let Body::Lost(error) = &gap.body {
            self.finish_lost(&mut receive, (gap.peer, gap.incarnation, place), error.clone());
        }
        self.release(Litter::Receive(receive));
    }

    /// Ends a receive whose value is lost or damaged. If nobody looks, the gap is put back.
    pub(super) fn finish_lost(
        &mut self,
        receive: &mut Receive,
        (peer, incarnation, place): (PeerId, u64, Id),
        error: Error,
    ) {
        let (step, head) = (receive.head.step, &mut receive.head);
        head.peer = peer;
        let origin = Origin { key: head.key.clone(), step, peer, incarnation, place };
        let lost = Outcome::Lost(Box::new((self.note_failure(head, error), origin)));
        self.finish(head, Ok(lost));
    }

    /// The path of a small message: from its frame into the receive that was waiting for it. If
    /// anything is unusual it changes nothing, and returns false.
    #[inline]
    pub(super) fn deliver_at_once(
        &mut self,
        peer: PeerId,
        remote: u64,
        step: u64,
        edge: &str,
        form: &Form,
        bytes: &[u8],
    ) -> bool {
        let Some(channel) = self.channels.get(step, edge) else { return false };
        let Some(waiter @ (_, id)) = channel.next_waiter(peer) else { return false };
        let Some(receive) = self.receives.get(&id) else { return false };
        if !channel.arrived.is_empty()
            || channel.has_gap(peer)
            || !receive.placement.is_plain()
            || receive.taking.is_some()
        {
            return false;
        }
        let is_free = |out: &Out| out.claimed.on_host() && Landing::is_clear(out.value());
        let filled = match (&receive.out, &form.spec) {
            (None, _) => {
                self.settings.check_allocation(bytes.len()).and_then(|()| form.with_bytes(bytes))
            }
            (Some(out), spec @ Spec::Tensor(_)) if is_free(out) => {
                spec.arrange(out.value()).inspect(|_| out.claimed.fill(bytes))
            }
            (Some(out), spec)
                if is_free(out) && form.ties.is_empty() && Ties::of(out.value()).is_empty() =>
            {
                spec.arrange(out.value()).and_then(|value| {
                    Claimed::destination(value.clone())?.fill(bytes);
                    Ok(value)
                })
            }
            _ => return false,
        };
        let Ok(value) = filled else { return false };
        let is_awaited = receive.head.slot.as_ref().is_some_and(|slot| slot.is_awaited());
        let backup = (receive.out.is_some() && !is_awaited).then(|| Backup::Bytes(bytes.to_vec()));
        channel.waiting.remove(&waiter);
        self.channels.prune(step, edge);
        let incarnation = self.session(peer).map_or(0, |session| session.incarnation);
        let place = self.new_id();
        self.tell_lazily(peer, &Frame::Taken { id: remote });
        self.complete_receive(
            id,
            (value, backup),
            (bytes.len(), None),
            (peer, incarnation, step, place),
        );
        true
    }

    /// Gives a receive its value, which came from `peer` and had this place in line.
    #[inline]
    pub(super) fn complete_receive(
        &mut self,
        id: Id,
        (value, backup): (Value, Option<Backup>),
        (nbytes, transport): (usize, Option<&Arc<str>>),
        (peer, incarnation, step, place): (PeerId, u64, u64, Id),
    ) {
        let Some(mut receive) = self.receives.remove(&id) else { return };
        let mut sender = None;
        if let Some(from) = self.peers.get_mut(&peer) {
            let counters = from.counters(transport);
            counters.received += 1;
            counters.received_bytes += nbytes as u64;
            sender = matches!(receive.wanted, Wanted::Any).then(|| from.name.clone());
        }
        let origin = receive.wanted.is_keyed().then(|| Origin {
            key: receive.head.key.clone(),
            step,
            peer,
            incarnation,
            place,
        });
        let backup = backup.map(Box::new);
        self.finish(
            &mut receive.head,
            Ok(Outcome::Received(Received { value, step, sender, origin, backup })),
        );
        self.release(Litter::Receive(receive));
    }

    fn complete_with(&mut self, id: Id, outcome: Outcome) {
        let Some(mut receive) = self.receives.remove(&id) else { return };
        self.finish(&mut receive.head, Ok(outcome));
        self.release(Litter::Receive(receive));
    }

    /// Fails a receive that has no value.
    pub(super) fn fail_waiting(&mut self, id: Id, error: Error) {
        let Some(mut receive) = self.receives.remove(&id) else { return };
        let Head { step, peer, .. } = receive.head;
        let bound = self.is_bound(peer, id);
        self.finish(&mut receive.head, Err(error));
        if !receive.wanted.is_keyed() {
            if bound {
                self.tell(peer, &Frame::Unfetch { fetch: id });
            }
        } else {
            let edge = receive.head.key.edge();
            self.channels.entry(step, edge).waiting.remove(&(peer, id));
            match receive.head.key.incarnation() {
                // It may have held up receives that could take what it could not.
                Some(_) => self.pump(step, edge, peer),
                None => self.channels.prune(step, edge),
            }
        }
        self.release(Litter::Receive(receive));
    }

    pub(super) fn awaits_answer(&self, peer: PeerId, fetch: Id) -> bool {
        self.receives.get(&fetch).is_some_and(|receive| {
            let fetching = matches!(receive.wanted, Wanted::Fetch { .. });
            fetching && receive.head.peer == peer && receive.taking.is_none()
        })
    }

    pub(super) fn on_refuse(&mut self, peer: PeerId, fetch: Id, error: Error) {
        if self.awaits_answer(peer, fetch) {
            self.fail_waiting(fetch, error);
        }
    }

    pub(super) fn on_description(
        &mut self,
        peer: PeerId,
        fetch: Id,
        version: u64,
        mut tail: &[u8],
    ) {
        match codec::take_spec(&mut tail, &self.settings) {
            Ok(spec) if self.awaits_answer(peer, fetch) => {
                self.complete_with(fetch, Outcome::Described(Box::new((version, spec))));
            }
            Ok(_) => {}
            Err(error) => self.on_refuse(peer, fetch, error),
        }
    }
}
