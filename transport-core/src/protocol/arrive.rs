//! Values that peers have announced, until a receive takes them.

use std::sync::Arc;

use super::{
    Id, Machine, Origin, PeerId,
    effect::Litter,
    frame::{Carriage, Frame},
    mismatch,
};
use crate::{
    Code, Error, Result, Value,
    value::{DESCRIBED, Form, HELD, SourceId, codec},
};

/// An estimate of the memory for an arrival, beyond its value.
const OFFER: usize = 384;

pub(super) struct Arrival {
    pub(super) peer: PeerId,
    pub(super) incarnation: u64,
    pub(super) step: u64,
    /// The key that it is queued on; `None` for the answer to a fetch.
    pub(super) edge: Option<Box<str>>,
    /// The sender's id for it, while the sender waits for a verdict.
    pub(super) remote: Option<u64>,
    pub(super) body: Body,
    /// The transfer in which the sender is already pushing it.
    pub(super) asked: Option<Id>,
    pub(super) taker: Option<Id>,
    /// Why it is to be dropped as soon as its taker has let go.
    pub(super) doom: Option<Error>,
    /// Whether its bytes fail their checksum. It keeps its place, until a receive has heard of that.
    pub(super) damaged: bool,
    /// For receives from [any](super::any) peer: its place among all senders' values, and why it
    /// did not fit the last of them.
    pub(super) turn: Id,
    pub(super) misfit: Option<Error>,
    pub(super) cost: usize,
}

pub(super) enum Body {
    /// It is all here, and outlives its sender.
    Held(Value),
    OnRequest {
        form: Arc<Form>,
        asked: bool,
    },
    Bulk(Arc<Form>),
    /// It will never come, and is a [gap](super::lost).
    Lost(Error),
}

impl Arrival {
    fn new(origin: (PeerId, u64, u64), edge: Option<&str>, body: Body, cost: usize) -> Box<Self> {
        let ((peer, incarnation, step), edge) = (origin, edge.map(Box::from));
        let (remote, asked, taker, doom, damaged, turn, misfit) = Default::default();
        Box::new(Self {
            peer,
            incarnation,
            step,
            edge,
            remote,
            body,
            asked,
            taker,
            doom,
            damaged,
            turn,
            misfit,
            cost,
        })
    }

    pub(super) fn form(&self) -> Arc<Form> {
        match &self.body {
            Body::Held(value) => Arc::new(Form::of(value)),
            Body::OnRequest { form, .. } | Body::Bulk(form) => form.clone(),
            Body::Lost(_) => Arc::new(Form::of(&Value::Dead)),
        }
    }

    /// The send or the publication of `name` that it comes from.
    pub(super) fn source(&self, name: &str) -> Option<SourceId> {
        match self.edge {
            Some(_) => Some(SourceId::send(self.incarnation, self.remote?)),
            None => Some(SourceId::publication(self.incarnation, name, self.step)),
        }
    }

    /// Whether its memory is that of a send of this same worker.
    pub(super) fn is_borrowed(&self) -> bool {
        self.peer == super::LOCAL && self.remote.is_some()
    }

    pub(super) fn is_gap(&self) -> bool {
        matches!(self.body, Body::Lost(_))
    }
}

/// The memory for an arrival on `edge`, beyond its value.
fn overhead(edge: Option<&str>) -> usize {
    OFFER + 2 * edge.map_or(0, str::len)
}

/// The tail of a `Value` or a `Reply`.
struct Announcement<'a> {
    /// `None` if local.
    form: Option<Form>,
    bytes: &'a [u8],
}

impl<L: Clone> Machine<L> {
    pub(super) fn on_value(
        &mut self,
        peer: PeerId,
        id: u64,
        step: u64,
        edge: &str,
        carriage: Carriage,
        (tail, damaged): (&[u8], bool),
    ) -> Result<()> {
        let announced = self.dead_steps.check(step);
        let announced = announced.and_then(|()| self.read_announcement(peer, carriage, tail));
        let announced = announced.and_then(|announced| self.check_edge(edge).map(|()| announced));
        let is_bulk = announced.is_ok() && matches!(carriage, Carriage::Bulk | Carriage::Asked(_));
        if let Some(session) = self.session(peer) {
            session.ahead.note_seen(edge, if is_bulk { tail } else { &[] });
        }
        if let Ok(Announcement { form: Some(form), bytes }) = &announced
            && carriage == Carriage::Eager
            && !damaged
            && self.deliver_at_once(peer, id, step, edge, form, bytes)
        {
            return Ok(());
        }
        let awaited = self.channels.is_awaited(step, edge, peer);
        let arrival = announced.and_then(|announced| {
            self.new_arrival(peer, id, step, Some(edge), carriage, announced, awaited)
        });
        match arrival {
            Ok(mut arrival) => {
                arrival.damaged = damaged;
                let place = self.file_arrival(None, arrival)?;
                self.channels.entry(step, edge).enqueue(peer, place, false);
                self.pump(step, edge, peer);
            }
            Err(error) => self.tell(peer, &Frame::Dropped { id, status: (&error).into() }),
        }
        if let Carriage::Asked(transfer) = carriage {
            self.stop_if_ahead(peer, transfer);
        }
        Ok(())
    }

    /// An edge is a name and one short line.
    #[inline]
    pub(super) fn check_edge(&self, edge: &str) -> Result<()> {
        if edge.len() > self.settings.max_name_bytes {
            self.settings.check_name(edge.rsplit_once('\n').map_or(edge, |(name, _)| name))?;
            self.settings.check_name(&edge[edge.rfind('\n').unwrap_or(0)..])?;
        }
        Ok(())
    }

    pub(super) fn on_reply(
        &mut self,
        peer: PeerId,
        id: u64,
        fetch: Id,
        version: u64,
        carriage: Carriage,
        (tail, damaged): (&[u8], bool),
    ) -> Result<()> {
        let waiting = self.awaits_answer(peer, fetch);
        let arrival = self.read_announcement(peer, carriage, tail).and_then(|announced| {
            if !waiting {
                return Err(Error::new(Code::Cancelled, "the fetch is over"));
            }
            self.new_arrival(peer, id, version, None, carriage, announced, true)
        });
        match arrival {
            Ok(mut arrival) => {
                arrival.damaged = damaged;
                let place = self.file_arrival(None, arrival)?;
                self.start_taking(fetch, place);
            }
            Err(error) => {
                self.tell(peer, &Frame::Dropped { id, status: (&error).into() });
                self.on_refuse(peer, fetch, error);
            }
        }
        Ok(())
    }

    #[inline]
    fn read_announcement<'a>(
        &self,
        peer: PeerId,
        carriage: Carriage,
        mut tail: &'a [u8],
    ) -> Result<Announcement<'a>> {
        if self.phase == super::Phase::Closed {
            return Err(Error::unavailable("the peer has closed"));
        }
        if carriage == Carriage::Local && peer == super::LOCAL {
            return Ok(Announcement { form: None, bytes: tail });
        }
        let form = codec::take_form(&mut tail, &self.settings)?;
        let sound = match carriage {
            Carriage::Eager => tail.len() == form.nbytes(),
            Carriage::OnRequest => tail.is_empty(),
            Carriage::Bulk | Carriage::Asked(_) => tail.is_empty() && form.nbytes() > 0,
            Carriage::Local => false,
        };
        if !sound {
            return Err(Error::protocol("a value's bytes do not fit its description"));
        }
        Ok(Announcement { form: Some(form), bytes: tail })
    }

    #[expect(clippy::too_many_arguments, reason = "these are the fields of one frame")]
    fn new_arrival(
        &mut self,
        peer: PeerId,
        id: u64,
        step: u64,
        edge: Option<&str>,
        carriage: Carriage,
        announced: Announcement<'_>,
        awaited: bool,
    ) -> Result<Box<Arrival>> {
        let prices = if carriage == Carriage::Eager { HELD } else { DESCRIBED };
        let described = announced.form.as_ref().map_or(0, |form| prices.of_spec(&form.spec));
        let cost = overhead(edge) + described + announced.bytes.len();
        if !awaited {
            self.make_room(cost).map_err(|error| error.context("at the receiver"))?;
        }
        let revoked = || Error::new(Code::Cancelled, "the value was revoked");
        let body = match (announced.form, carriage) {
            (None, _) => Body::Held(self.local_value(id).ok_or_else(revoked)?),
            (Some(form), Carriage::Eager) => Body::Held(form.with_bytes(announced.bytes)?),
            (Some(form), Carriage::OnRequest) => {
                Body::OnRequest { form: form.into(), asked: false }
            }
            (Some(form), _) => Body::Bulk(form.into()),
        };
        let incarnation = self.session(peer).map_or(0, |session| session.incarnation);
        let mut arrival = Arrival::new((peer, incarnation, step), edge, body, cost);
        arrival.remote = Some(id);
        arrival.asked =
            if let Carriage::Asked(transfer) = carriage { Some(transfer) } else { None };
        Ok(arrival)
    }

    fn file_arrival(&mut self, place: Option<Id>, mut arrival: Box<Arrival>) -> Result<Id> {
        let place = place.unwrap_or_else(|| self.new_id());
        if let Some((remote, session)) = arrival.remote.zip(self.session(arrival.peer))
            && session.arrivals.try_insert(remote, place).is_err()
        {
            return Err(Error::protocol("it announced one value twice"));
        }
        // The version of an answer is a step of the publisher's. Here only its fetch is in one.
        if arrival.step != 0 && arrival.edge.is_some() {
            self.by_step.insert((arrival.step, place));
        }
        arrival.turn = place;
        if arrival.is_gap() {
            self.leftovers.add_gap(place, place);
        }
        self.unclaimed += arrival.cost;
        self.arrivals.insert(place, arrival);
        Ok(place)
    }

    /// Returns what a receive took, but whose caller never looked, to its place in line: a value, or
    /// why that is lost.
    pub(crate) fn put_back(&mut self, origin: Origin, value: Result<Value>) {
        let Origin { key, step, peer, incarnation, place } = origin;
        let known = self.peers.get(&peer).is_some_and(|peer| !peer.removed);
        if !known || self.phase == super::Phase::Closed || self.dead_steps.check(step).is_err() {
            return value.into_iter().for_each(|value| self.release(Litter::Value(value)));
        }
        let edge = Some(key.edge());
        let cost = value.as_ref().map_or(0, |it| overhead(edge) + HELD.of_value(it) + it.nbytes());
        let (is_gap, body) = (value.is_err(), value.map_or_else(Body::Lost, Body::Held));
        let arrival = Arrival::new((peer, incarnation, step), edge, body, cost);
        if self.file_arrival(Some(place), arrival).is_ok() {
            self.channels.entry(step, key.edge()).enqueue(peer, place, is_gap);
            self.pump(step, key.edge(), peer);
        }
    }

    fn arrival_of(&mut self, peer: PeerId, remote: u64) -> Option<Id> {
        self.session(peer)?.arrivals.get(&remote).copied()
    }

    pub(super) fn on_body(
        &mut self,
        peer: PeerId,
        remote: u64,
        (bytes, damaged): (&[u8], bool),
    ) -> Result<()> {
        let Some(place) = self.arrival_of(peer, remote) else { return Ok(()) };
        let Some(arrival) = self.arrivals.get_mut(&place) else { return Ok(()) };
        let value = match &arrival.body {
            Body::OnRequest { form, asked: true } if form.nbytes() == bytes.len() => {
                form.with_bytes(bytes)
            }
            _ => return Err(Error::protocol("bytes that were not asked for")),
        };
        match value {
            Ok(value) => {
                let cost = overhead(arrival.edge.as_deref()) + HELD.of_value(&value) + bytes.len();
                self.unclaimed = self.unclaimed - std::mem::replace(&mut arrival.cost, cost) + cost;
                arrival.body = Body::Held(value);
                arrival.damaged = damaged;
                match arrival.taker {
                    Some(taker) if damaged => self.fail_receive(taker, mismatch("the value")),
                    Some(taker) => self.advance(taker),
                    None => {}
                }
            }
            Err(error) => self.lose_arrival(place, error),
        }
        Ok(())
    }

    pub(super) fn on_revoke(&mut self, peer: PeerId, remote: u64, error: Error) {
        if let Some(place) = self.arrival_of(peer, remote) {
            let error = if error.is_secondary() { error } else { error.context("at the sender") };
            // A sender that closes or loses the bytes has not changed its mind, as one that cancels or aborts has.
            let step = self.arrivals[&place].step;
            let is_live = self.session(peer).is_some_and(|it| it.dead_steps.check(step).is_ok());
            match is_live && matches!(error.code(), Code::Unavailable | Code::DataLoss) {
                true => self.lose_arrival(place, error),
                false => self.drop_arrival(place, error),
            }
        }
    }

    /// Discards a value and tells its sender why. A receive that is taking it fails.
    pub(super) fn drop_arrival(&mut self, place: Id, error: Error) {
        let Some(arrival) = self.arrivals.get_mut(&place) else { return };
        if let Some(taker) = arrival.taker {
            arrival.doom.get_or_insert(error.clone());
            return self.fail_receive(taker, error);
        }
        let Some(arrival) = self.remove_arrival(place) else { return };
        if let Some(id) = arrival.remote {
            self.tell(arrival.peer, &Frame::Dropped { id, status: (&error).into() });
        }
        if let Some(edge) = &arrival.edge {
            self.channels.entry(arrival.step, edge).dequeue(arrival.peer, place);
            match arrival.misfit {
                // Receives that have passed it over may take what is behind it.
                Some(_) if !self.pumping => self.pump(arrival.step, edge, arrival.peer),
                _ => self.channels.prune(arrival.step, edge),
            }
        }
        if let Body::Held(value) = arrival.body {
            self.release(Litter::Value(value));
        }
    }

    pub(super) fn remove_arrival(&mut self, place: Id) -> Option<Box<Arrival>> {
        let arrival = self.arrivals.remove(&place)?;
        self.by_step.remove(&(arrival.step, place));
        self.unclaimed -= arrival.cost;
        self.leftovers.remove(arrival.turn, place);
        if let Some((remote, session)) = arrival.remote.zip(self.session(arrival.peer)) {
            session.arrivals.remove(&remote);
        }
        Some(arrival)
    }
}
