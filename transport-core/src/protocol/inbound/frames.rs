//! Peers' frames about values and fetches.

use std::ops::RangeInclusive;

use super::{
    Announcement, Inbound,
    announcement::{Contents, check_edge},
    arrivals::{Arrival, overhead},
    stream::Stream,
};
use crate::{
    Code, Error, Result, key,
    protocol::{
        Context, Outcome, PeerId, ReceiveJob,
        ids::{ReceiveId, SendId},
        outcome::Place,
        wire::{Frame, mismatch},
    },
    value::codec,
};

impl Inbound {
    #[inline]
    pub fn on_value(
        &mut self,
        cx: &mut Context,
        mut value: Announcement<'_>,
        edge: &str,
    ) -> Result<()> {
        let Announcement { peer, id, step, .. } = value;
        let contents = cx.env.dead_steps().check(step).and_then(|()| value.read(&cx.env));
        let contents = contents.and_then(|it| check_edge(cx.env.settings(), edge).map(|()| it));
        if let Some(session) = cx.peers.session(peer) {
            let is_streamable = value.stream(None) != Stream::No;
            let is_bulk = matches!(contents, Ok(Contents::Bulk(_))) && !is_streamable;
            session.record_seen(edge, is_streamable, if is_bulk { value.tail } else { &[] });
        }
        if let Ok(Contents::Eager(form, bytes)) = &contents
            && !value.damaged
            && self.deliver_at_once(cx, (peer, step, edge), id, (form, bytes)).is_some()
        {
            return Ok(());
        }
        match contents.and_then(|it| self.new_arrival(cx, &mut value, it, Some(edge))) {
            Ok(arrival) => {
                let id = arrival.place().arrival;
                self.arrivals.insert(&mut cx.env, arrival)?;
                self.queues.entry(step, edge).enqueue(peer, id, false);
                self.inboxes.add(&self.arrivals[id]);
                self.match_sender(cx, peer, step, edge);
                self.ask_ahead(cx, peer, step, edge);
            }
            Err(error) => {
                cx.peers.send(&mut cx.env, peer, &Frame::Dropped { id, status: (&error).into() })
            }
        }
        // The sender has used this prefetch for a value that its receive did not get.
        if let Some(id) = value.prefetch().and_then(|it| self.transfers.prefetcher(peer, it)) {
            let receive = self.receives.get_mut(id);
            let next = receive.and_then(|it| it.stop_prefetch(cx, &mut self.transfers, None));
            self.step(cx, id, next);
        }
        self.match_pending(cx);
        Ok(())
    }

    /// A value that answers a fetch.
    pub fn on_reply(
        &mut self,
        cx: &mut Context,
        mut value: Announcement<'_>,
        fetch: ReceiveId,
    ) -> Result<()> {
        let Announcement { peer, id, .. } = value;
        let arrival =
            value.read(&cx.env).and_then(|contents| match self.awaits_answer(peer, fetch) {
                true => self.new_arrival(cx, &mut value, contents, None),
                false => Err(Error::new(Code::Cancelled, "the fetch is over")),
            });
        match arrival {
            Ok(arrival) => {
                let id = arrival.place().arrival;
                self.arrivals.insert(&mut cx.env, arrival)?;
                self.start_taking(cx, fetch, id);
            }
            Err(error) => {
                cx.peers.send(&mut cx.env, peer, &Frame::Dropped { id, status: (&error).into() });
                self.on_refuse(cx, peer, fetch, error);
            }
        }
        Ok(())
    }

    fn new_arrival(
        &mut self,
        cx: &mut Context,
        value: &mut Announcement<'_>,
        contents: Contents<'_>,
        edge: Option<&str>,
    ) -> Result<Box<Arrival>> {
        let (peer, step, cost) = (value.peer, value.step, overhead(edge) + contents.cost());
        if edge.is_some_and(|edge| !self.queues.is_awaited(step, edge, peer)) {
            self.make_room(cx, (peer, 0), cost)
                .map_err(|error| error.context("at the receiver"))?;
        }
        let session =
            cx.peers.session(peer).ok_or_else(|| Error::unavailable("the session has ended"))?;
        let (incarnation, stream) = (session.incarnation(), value.stream(session.epoch()));
        let place = Place { step, peer, incarnation, arrival: cx.env.new_id() };
        let mut arrival =
            Arrival::new(&cx.env, place, edge, Some(value.id), value.body(contents)?, cost);
        arrival.set_stream(stream);
        if value.damaged {
            arrival.mark_damaged();
        }
        Ok(arrival)
    }

    /// The bytes of a value have begun to come as a stream. `None` if they are to be skipped.
    pub fn begin_stream(
        &mut self,
        cx: &mut Context,
        peer: PeerId,
        send: SendId,
    ) -> Option<ReceiveJob> {
        let arrival = self.arrivals.get_mut(self.arrivals.of_send(peer, send)?)?;
        let taker = arrival.taker().and_then(|taker| self.receives.get_mut(taker));
        let job = taker.and_then(|it| it.begin_stream(cx, &mut self.transfers, arrival));
        arrival.skip_stream(cx);
        job
    }

    /// Makes room for `cost` more unclaimed memory for `peer`, at the expense of the peers that have
    /// gone, and then of one that has far more. Its `fetches` that wait have so many bytes already.
    pub fn make_room(
        &mut self,
        cx: &mut Context,
        (peer, fetches): (PeerId, usize),
        cost: usize,
    ) -> Result<()> {
        cx.env.settings().check_unclaimed(cost)?;
        while let Err(full) = cx.env.settings().check_unclaimed(cx.env.unclaimed() + cost) {
            let Some(oldest) = self.arrivals.oldest_orphan() else {
                let needed = cx.env.unclaimed() + cost - cx.env.settings().max_unclaimed_bytes;
                let excess = self
                    .arrivals
                    .beyond_fair_share((peer, fetches + cost), needed)
                    .ok_or(full.clone())?;
                // Their sender hears what it would have, had the memory been full before.
                let reason = full.context("at the receiver");
                excess.into_iter().for_each(|id| self.discard_arrival(cx, id, reason.clone()));
                break;
            };
            let key = key::label(oldest.edge().unwrap_or_default(), oldest.place().step);
            let peer = cx.peers.get(oldest.peer()).map(|peer| peer.name().to_string());
            tracing::warn!(target: "tensorlane", key, peer, "discarded a value of a peer that has gone");
            let error = Error::unavailable(
                "the value is lost: its sender had gone, and other peers needed its memory",
            );
            let error = error.with_remedy("receive sooner, or raise `max_unclaimed_bytes`");
            self.lose_arrival(cx, oldest.place().arrival, error);
        }
        self.match_pending(cx);
        Ok(())
    }

    /// The bytes of a small value that was asked for.
    pub fn on_body(
        &mut self,
        cx: &mut Context,
        peer: PeerId,
        send: SendId,
        (bytes, damaged): (&[u8], bool),
    ) -> Result<()> {
        let Some(id) = self.arrivals.of_send(peer, send) else { return Ok(()) };
        let Some(arrival) = self.arrivals.get_mut(id) else { return Ok(()) };
        if damaged {
            arrival.mark_damaged();
        }
        if let Some(taker) =
            arrival.taker().filter(|_| !damaged && arrival.awaits_body(bytes.len()))
            && let Some(next) =
                self.receives.get(taker).and_then(|it| it.fill_with_body(bytes, cx.env.settings()))
        {
            self.step(cx, taker, Some(next));
            self.match_pending(cx);
            return Ok(());
        }
        match (arrival.fill(&mut cx.env, bytes)?, arrival.taker()) {
            (Err(error), _) => self.lose_arrival(cx, id, error),
            (Ok(()), Some(taker)) if damaged => self.fail_receive(cx, taker, mismatch("the value")),
            (Ok(()), Some(taker)) => self.step(cx, taker, None),
            (Ok(()), None) => {}
        }
        self.match_pending(cx);
        Ok(())
    }

    pub fn on_revoke(&mut self, cx: &mut Context, peer: PeerId, send: SendId, error: Error) {
        let Some(id) = self.arrivals.of_send(peer, send) else { return };
        let error = if error.is_secondary() { error } else { error.context("at the sender") };
        let step = self.arrivals[id].place().step;
        let is_live = cx.peers.session(peer).is_some_and(|it| it.dead_steps().check(step).is_ok());
        // A sender that closes or loses the bytes still meant the value to arrive. One that cancels
        // or aborts did not, and leaves no gap.
        match is_live && matches!(error.code(), Code::Unavailable | Code::DataLoss) {
            true => self.lose_arrival(cx, id, error),
            false => self.discard_arrival(cx, id, error),
        }
        self.match_pending(cx);
    }

    fn awaits_answer(&self, peer: PeerId, fetch: ReceiveId) -> bool {
        self.receives.get(fetch).is_some_and(|receive| receive.awaits_answer(peer))
    }

    pub fn on_refuse(&mut self, cx: &mut Context, peer: PeerId, fetch: ReceiveId, error: Error) {
        if self.awaits_answer(peer, fetch) {
            self.fail(cx, fetch, error);
        }
    }

    pub fn on_description(
        &mut self,
        cx: &mut Context,
        peer: PeerId,
        fetch: ReceiveId,
        (version, mut spec): (u64, &[u8]),
    ) {
        match codec::take_spec(&mut spec, cx.env.settings()) {
            Ok(spec) if self.awaits_answer(peer, fetch) => {
                self.complete_with(cx, fetch, Outcome::Described(Box::new((version, spec))));
            }
            Ok(_) => {}
            Err(error) => self.on_refuse(cx, peer, fetch, error),
        }
    }

    /// The peer has aborted or ended these steps. It revokes and drops its values itself, so what is
    /// left is the receives that wait for it.
    pub fn on_peer_ended_steps(
        &mut self,
        cx: &mut Context,
        peer: PeerId,
        steps: RangeInclusive<u64>,
    ) {
        for id in self.receives.in_steps(steps) {
            if let Some(receive) = self.receives.get(id).filter(|it| it.is_waiting())
                && receive.operation().peer() == Some(peer)
                && let Some(session) = cx.peers.session(peer)
                && let Err(error) = session.dead_steps().check(receive.operation().step())
            {
                self.fail_receive(cx, id, error);
            }
        }
        self.match_pending(cx);
    }
}
