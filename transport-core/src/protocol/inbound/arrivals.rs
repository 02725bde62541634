//! The table of values that peers have announced, until a receive has taken them.
//!
//! When a peer goes, the values that have fully arrived stay. Each other one leaves a *gap*, which
//! keeps its place on its key and fails the receive that comes to it. So a key never skips a value
//! in silence.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Index,
    sync::Arc,
    time::Instant,
};

use super::{shares::Shares, stream::Stream};
use crate::{
    Code, Error, Result, Spec, Value,
    protocol::{
        Context, IdMap, PeerId, TransferId,
        env::Env,
        ids::{ArrivalId, Id, ReceiveId, RemoteIds, SendId, Turn, ids_where},
        outcome::Place,
        steps::StepIndex,
        wire::{Frame, mismatch},
    },
    value::{Form, HELD, SourceId},
};

/// An estimate of the memory for an arrival, beyond its value and its edge.
const OVERHEAD: usize = 384;
/// Gaps that are remembered. Past that the oldest go, but never the last one before a value.
const MAX_GAPS: usize = 1 << 16;

pub struct Arrival {
    place: Place,
    /// When it was announced, or put back.
    since: Instant,
    /// The key that it is queued on; `None` for the answer to a fetch.
    edge: Option<Box<str>>,
    /// The sender's id for it, while the sender waits for a verdict.
    send: Option<SendId>,
    body: Body,
    stream: Stream,
    /// Whether its bytes fail their checksum. It keeps its place until a receive has reported that.
    damaged: bool,
    claim: Claim,
    /// For receives from any peer: its place among all senders' values, and why it did not fit the
    /// last of them.
    turn: Turn,
    misfit: Option<Error>,
    cost: usize,
}

pub enum Body {
    /// It is all here, and outlives its sender.
    Held(Value),
    /// It is small, and waits at the sender until it is asked for.
    Offered(Arc<Form>),
    /// It has been asked for.
    Requested(Arc<Form>),
    /// With the prefetch in which the sender is already pushing it.
    Bulk(Arc<Form>, Option<TransferId>),
    /// It will never come, and is a gap.
    Lost(Error),
}

enum Claim {
    Queued,
    Taken(ReceiveId),
    /// It is to be discarded, for this reason, as soon as the receive has let go of it.
    Discarding(ReceiveId, Error),
}

/// The memory for an arrival on `edge`, beyond its value.
pub fn overhead(edge: Option<&str>) -> usize {
    OVERHEAD + 2 * edge.map_or(0, str::len)
}

fn cost_of_held(edge: Option<&str>, value: &Value) -> usize {
    overhead(edge) + HELD.of_value(value) + value.nbytes()
}

impl Arrival {
    /// A value that has just been announced, and takes `cost` bytes.
    pub fn new(
        env: &Env,
        place: Place,
        edge: Option<&str>,
        send: Option<SendId>,
        body: Body,
        cost: usize,
    ) -> Box<Self> {
        let (edge, turn) = (edge.map(Box::from), Turn::new(place.arrival.number()));
        let (stream, damaged, claim, misfit) = (Stream::No, false, Claim::Queued, None);
        let since = env.now();
        Box::new(Self {
            place,
            since,
            edge,
            send,
            body,
            stream,
            damaged,
            claim,
            turn,
            misfit,
            cost,
        })
    }

    /// What a receive took and nobody looked at: a value, or why that is lost.
    pub fn returned(env: &Env, place: Place, edge: &str, value: Result<Value>) -> Box<Self> {
        let cost = value.as_ref().map_or(0, |value| cost_of_held(Some(edge), value));
        Self::new(env, place, Some(edge), None, value.map_or_else(Body::Lost, Body::Held), cost)
    }

    pub fn mark_damaged(&mut self) {
        self.damaged = true;
    }

    pub fn place(&self) -> Place {
        self.place
    }

    pub fn since(&self) -> Instant {
        self.since
    }

    pub fn peer(&self) -> PeerId {
        self.place.peer
    }

    pub fn edge(&self) -> Option<&str> {
        self.edge.as_deref()
    }

    pub fn send(&self) -> Option<SendId> {
        self.send
    }

    pub fn body(&self) -> &Body {
        &self.body
    }

    pub fn turn(&self) -> Turn {
        self.turn
    }

    pub fn misfit(&self) -> Option<&Error> {
        self.misfit.as_ref()
    }

    pub fn set_misfit(&mut self, error: Error) {
        self.misfit = Some(error);
    }

    pub fn form(&self) -> Arc<Form> {
        match &self.body {
            Body::Held(value) => Arc::new(Form::of(value)),
            Body::Offered(form) | Body::Requested(form) | Body::Bulk(form, _) => form.clone(),
            Body::Lost(_) => Arc::new(Form::of(&Value::Dead)),
        }
    }

    pub fn spec(&self) -> Spec {
        match &self.body {
            Body::Held(value) => value.spec(),
            _ => self.form().spec.clone(),
        }
    }

    /// `None` for a gap.
    pub fn nbytes(&self) -> Option<usize> {
        match &self.body {
            Body::Held(value) => Some(value.nbytes()),
            Body::Offered(form) | Body::Requested(form) | Body::Bulk(form, _) => {
                Some(form.nbytes())
            }
            Body::Lost(_) => None,
        }
    }

    /// The send or the publication of `name` that it comes from.
    pub fn source_id(&self, name: &str) -> Option<SourceId> {
        match self.edge {
            Some(_) => Some(SourceId::send(self.place.incarnation, self.send?.number())),
            None => Some(SourceId::publication(self.place.incarnation, name, self.place.step)),
        }
    }

    /// Whether its memory is that of a send of this same worker.
    pub fn is_borrowed(&self) -> bool {
        self.place.peer == PeerId::LOCAL && self.send.is_some()
    }

    pub fn is_held(&self) -> bool {
        matches!(self.body, Body::Held(_))
    }

    pub fn is_gap(&self) -> bool {
        matches!(self.body, Body::Lost(_))
    }

    /// Why no receive can have it, if it is lost or damaged.
    pub fn loss(&self) -> Option<Error> {
        match &self.body {
            Body::Lost(error) => Some(error.clone()),
            _ => self.damaged.then(|| mismatch("the value")),
        }
    }

    /// Whether a receive that fails with `error` reports the loss of this value.
    pub fn is_reported_by(&self, error: &Error) -> bool {
        match &self.body {
            Body::Lost(loss) => loss.code() == error.code(),
            _ => self.damaged && error.code() == Code::DataLoss,
        }
    }

    pub fn taker(&self) -> Option<ReceiveId> {
        match self.claim {
            Claim::Queued => None,
            Claim::Taken(taker) | Claim::Discarding(taker, _) => Some(taker),
        }
    }

    pub fn is_discarding(&self) -> bool {
        matches!(self.claim, Claim::Discarding(..))
    }

    pub fn claim(&mut self, taker: ReceiveId) {
        self.claim = Claim::Taken(taker);
    }

    /// If a receive is taking it, returns that, and has it discarded afterwards. The first reason wins.
    pub fn discard_later(&mut self, reason: &Error) -> Option<ReceiveId> {
        if let Claim::Taken(taker) = self.claim {
            self.claim = Claim::Discarding(taker, reason.clone());
        }
        self.taker()
    }

    /// Its taker has let go. Returns the reason to discard it, if there is one.
    pub fn unclaim(&mut self) -> Option<Error> {
        match std::mem::replace(&mut self.claim, Claim::Queued) {
            Claim::Discarding(_, reason) => Some(reason),
            _ => None,
        }
    }

    /// Sends it behind the values of all other senders.
    pub fn lose_turn(&mut self, env: &mut Env) {
        if !self.is_gap() {
            self.turn = env.new_id();
        }
    }

    /// Asks the sender for the bytes of a small value, unless that has been done.
    pub fn request_body(&mut self, cx: &mut Context) {
        if let (Body::Offered(form), Some(id)) = (&self.body, self.send) {
            self.body = Body::Requested(form.clone());
            cx.peers.send(&mut cx.env, self.place.peer, &Frame::Want { id });
        }
    }

    pub fn set_stream(&mut self, stream: Stream) {
        self.stream = stream;
    }

    /// Its bytes have begun to come, and no receive can have them.
    pub fn skip_stream(&mut self, cx: &mut Context) {
        if let (Stream::Requested(_), Some(id)) = (self.stream, self.send()) {
            self.stream = Stream::Skipped;
            cx.peers.send(&mut cx.env, self.place.peer, &Frame::Skipped { id });
        }
    }

    pub fn awaits_body(&self, len: usize) -> bool {
        matches!(&self.body, Body::Requested(form) if form.nbytes() == len)
    }

    pub fn awaits_stream(&self) -> bool {
        matches!((&self.body, self.stream), (Body::Bulk(..), Stream::Requested(_)))
    }

    /// Asks the sender for a stream, unless that has been done. Says whether one will come.
    pub fn request_stream(&mut self, cx: &mut Context) -> bool {
        let (Body::Bulk(form, _), Some(id)) = (&self.body, self.send) else { return false };
        cx.peers.session(self.place.peer).is_some_and(|session| {
            form.nbytes() <= session.streams().limit()
                && self.stream.request(&mut cx.env, session, id)
        })
    }

    /// Asks for its bytes before a receive has it.
    pub fn ask_ahead(&mut self, cx: &mut Context) {
        match self.stream {
            Stream::Offered => _ = self.request_stream(cx),
            _ => self.request_body(cx),
        }
    }

    /// Whether its bytes are here, or are on their way in or between the frames.
    pub fn comes_with_frames(&self) -> bool {
        match self.body {
            Body::Held(_) | Body::Requested(_) => true,
            Body::Bulk(..) => matches!(self.stream, Stream::Requested(_) | Stream::Begun),
            Body::Offered(_) | Body::Lost(_) => false,
        }
    }

    /// The bytes of a small value have come. The inner error says why they make no value.
    pub fn fill(&mut self, env: &mut Env, bytes: &[u8]) -> Result<Result<()>> {
        let value = match &self.body {
            Body::Requested(form) if form.nbytes() == bytes.len() => form.with_bytes(bytes),
            _ => return Err(Error::protocol("bytes that were not asked for")),
        };
        Ok(value.map(|value| {
            let cost = overhead(self.edge()) + HELD.of_value(&value) + bytes.len();
            env.count_unclaimed(std::mem::replace(&mut self.cost, cost), cost);
            self.body = Body::Held(value);
        }))
    }

    /// Releases its value, and gives its edge.
    pub fn dissolve(self, env: &mut Env) -> Option<Box<str>> {
        if let Body::Held(value) = self.body {
            env.release(value);
        }
        self.edge
    }
}

#[derive(Default)]
pub struct Arrivals {
    table: IdMap<ArrivalId, Box<Arrival>>,
    by_send: RemoteIds<SendId, ArrivalId>,
    by_step: StepIndex<ArrivalId>,
    /// Values whose deliveries have failed, as their session has ended. The oldest comes first.
    orphans: BTreeSet<ArrivalId>,
    gaps: BTreeMap<Turn, ArrivalId>,
    /// Of the values on keys whose senders wait for a verdict.
    shares: Shares,
}

impl Index<ArrivalId> for Arrivals {
    type Output = Arrival;

    fn index(&self, id: ArrivalId) -> &Arrival {
        &self.table[&id]
    }
}

impl Arrivals {
    pub fn insert(&mut self, env: &mut Env, arrival: Box<Arrival>) -> Result<()> {
        let Place { step, peer, arrival: id, .. } = arrival.place;
        if arrival.send.is_some_and(|send| !self.by_send.insert(peer, send, id)) {
            return Err(Error::protocol("it announced one value twice"));
        }
        // The version of an answer is a step of the publisher's. Here only its fetch is in one.
        if arrival.edge.is_some() {
            self.by_step.insert(step, id);
            arrival.send.iter().for_each(|_| self.shares.insert(peer, id, arrival.cost));
        }
        if arrival.is_gap() {
            self.gaps.insert(arrival.turn, id);
        }
        env.count_unclaimed(0, arrival.cost);
        self.table.insert(id, arrival);
        Ok(())
    }

    pub fn remove(&mut self, env: &mut Env, id: ArrivalId) -> Option<Box<Arrival>> {
        let arrival = self.table.remove(&id)?;
        self.by_step.remove(arrival.place.step, id);
        env.count_unclaimed(arrival.cost, 0);
        self.orphans.remove(&id);
        self.gaps.remove(&arrival.turn);
        self.shares.remove(arrival.place.peer, id);
        arrival.send.iter().for_each(|&send| self.by_send.remove(arrival.place.peer, send));
        Some(arrival)
    }

    pub fn get(&self, id: ArrivalId) -> Option<&Arrival> {
        self.table.get(&id).map(|it| &**it)
    }

    pub fn get_mut(&mut self, id: ArrivalId) -> Option<&mut Arrival> {
        self.table.get_mut(&id).map(|it| &mut **it)
    }

    pub fn of_send(&self, peer: PeerId, send: SendId) -> Option<ArrivalId> {
        self.by_send.get(peer, send)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arrival> {
        self.table.values().map(|it| &**it)
    }

    pub fn ids(&self) -> impl ExactSizeIterator<Item = ArrivalId> {
        self.table.keys().copied()
    }

    pub fn ids_where(&self, mut chosen: impl FnMut(&Arrival) -> bool) -> Vec<ArrivalId> {
        ids_where(&self.table, |it| chosen(it))
    }

    pub fn in_step(&self, step: u64) -> Vec<ArrivalId> {
        self.by_step.within(step..=step)
    }

    /// The peer's session has ended, so it waits for no verdict. Returns the values that have not
    /// fully arrived, oldest first.
    pub fn orphan(&mut self, peer: PeerId) -> Vec<ArrivalId> {
        self.shares.remove_peer(peer);
        let mut incomplete = self.by_send.take_all(peer);
        incomplete.retain(|id| {
            let Some(arrival) = self.table.get_mut(id) else { return false };
            arrival.send = None;
            self.orphans.extend(arrival.is_held().then_some(*id));
            !arrival.is_held()
        });
        incomplete
    }

    /// The oldest value of a peer that has gone, of those that no receive is taking.
    pub fn oldest_orphan(&self) -> Option<&Arrival> {
        self.orphans.iter().map(|id| &self[*id]).find(|it| it.taker().is_none())
    }

    /// Values that no receive is taking, and that can make way for one of this peer and cost. See
    /// [`Shares::excess`].
    pub fn beyond_fair_share(
        &self,
        newcomer: (PeerId, usize),
        needed: usize,
    ) -> Option<Vec<ArrivalId>> {
        self.shares.excess(newcomer, needed, |id| self[id].taker().is_none())
    }

    /// Turns a value into a gap, and tells its sender.
    pub fn lose(&mut self, cx: &mut Context, id: ArrivalId, error: &Error) {
        let Some(arrival) = self.table.get_mut(&id) else { return };
        if let Body::Held(value) = std::mem::replace(&mut arrival.body, Body::Lost(error.clone())) {
            cx.env.release(value);
        }
        cx.env.count_unclaimed(std::mem::take(&mut arrival.cost), 0);
        self.orphans.remove(&id);
        self.shares.remove(arrival.place.peer, id);
        self.gaps.insert(arrival.turn, id);
        if let Some(id) = arrival.send.take() {
            self.by_send.remove(arrival.place.peer, id);
            let dropped = Frame::Dropped { id, status: error.into() };
            cx.peers.send(&mut cx.env, arrival.place.peer, &dropped);
        }
    }

    /// The oldest gap, if there are too many. Unless it is removed, it then counts as the newest.
    pub fn excess_gap(&mut self, env: &mut Env) -> Option<&Arrival> {
        let (_, id) = (self.gaps.len() > MAX_GAPS).then(|| self.gaps.pop_first())??;
        let gap = self.table.get_mut(&id)?;
        gap.turn = env.new_id();
        self.gaps.insert(gap.turn, id);
        Some(gap)
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        let indices = [self.by_send.is_empty(), self.by_step.is_empty(), self.orphans.is_empty()];
        self.table.is_empty()
            && self.gaps.is_empty()
            && self.shares.is_empty()
            && indices == [true; 3]
    }
}
