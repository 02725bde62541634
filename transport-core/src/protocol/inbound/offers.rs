//! Offering values to inboxes, and what a caller does with an offer.

use super::{
    Inbound,
    inboxes::{Gone, OfferId},
    matching::Rematch,
};
use crate::{
    Code, Error, Key, Result,
    protocol::{
        Context, Outcome,
        ids::{ArrivalId, ReceiveId},
        outcome::{Offered, Place},
    },
};

/// How many values at the head of a key are searched for one that has lost its turn. Those that are
/// passed over are gaps or have open offers, of which there may be any number.
const LOOK_AHEAD: usize = 256;

fn taken() -> Error {
    Error::new(Code::FailedPrecondition, "the offered value has been accepted or received already")
}

impl Inbound {
    /// Answers each wait on an inbox that has a value.
    pub(super) fn make_offers(&mut self, cx: &mut Context) {
        loop {
            let now = cx.env.now();
            let stalled = |peer| cx.peers.session(peer).is_some_and(|it| it.is_stalled(now));
            let Some((waiter, id, is_contested)) = self.inboxes.next(stalled) else { return };
            let id = self.first_on_key(cx, id);
            let arrival = &self.arrivals[id];
            let (Place { step, peer, .. }, edge) = (arrival.place(), arrival.edge());
            let sender = cx.peers.get(peer).map(|it| it.name().clone());
            let key = sender
                .zip(edge)
                .and_then(|(sender, edge)| Key::from_edge(sender, cx.env.name().clone(), edge));
            let Some(key) = key else {
                self.discard_arrival(cx, id, Error::invalid("no receive can have its key"));
                continue;
            };
            if let Some(session) =
                cx.peers.session(peer).filter(|_| is_contested && !arrival.is_held())
            {
                session.ping(&mut cx.env);
            }
            let (spec, id) = (arrival.spec(), self.inboxes.offer(&mut cx.env, waiter, arrival));
            let offered = Box::new(Offered { key, step, spec, id });
            self.complete_with(cx, waiter, Outcome::Offered(offered));
        }
    }

    /// A value that has lost its turn is still offered before later ones on its key, in their turns.
    fn first_on_key(&mut self, cx: &mut Context, id: ArrivalId) -> ArrivalId {
        let arrival = &self.arrivals[id];
        let queue = arrival.edge().and_then(|edge| self.queues.get(arrival.place().step, edge));
        let first = queue.and_then(|queue| {
            let mut ahead = queue.queued(arrival.peer()).take(LOOK_AHEAD);
            ahead.find(|it| self.inboxes.may_offer(&self.arrivals[*it]))
        });
        let Some(first) = first.filter(|first| *first < id) else { return id };
        self.inboxes.move_back(&mut cx.env, arrival);
        first
    }

    /// Gives a new receive the value of an offer.
    pub(super) fn accept(&mut self, cx: &mut Context, id: ReceiveId, offer: &OfferId) {
        let arrival = self.arrivals.get(offer.arrival()).filter(|it| it.taker().is_none());
        let Some((arrival, edge)) = arrival.and_then(|it| Some((it, it.edge()?))) else {
            let error = match offer.gone() {
                Some(Gone::Discarded(reason)) => reason.clone(),
                _ => taken(),
            };
            return self.fail_receive(cx, id, error);
        };
        let Place { step, peer, arrival: value, .. } = arrival.place();
        self.pending_matches.push(Rematch::Edge((peer, step, edge.into())));
        let queue = self.queues.entry(step, edge);
        // As in any receive, a key does not skip a lost value in silence.
        let earlier = queue.first_gap(peer).filter(|gap| *gap < value);
        if let Some(gap) = arrival.is_gap().then_some(value).or(earlier) {
            self.inboxes.reopen(&mut cx.env, arrival, Some(offer));
            return self.report_gap(cx, id, gap);
        }
        queue.dequeue(peer, value);
        self.start_taking(cx, id, value);
    }

    /// Discards the value of an offer, and tells its sender `reason`.
    pub fn reject(&mut self, cx: &mut Context, offer: &OfferId, reason: Error) -> Result<()> {
        match (self.arrivals.get(offer.arrival()), offer.gone()) {
            (Some(arrival), _) if arrival.taker().is_none() => {
                self.discard_arrival(cx, offer.arrival(), reason);
                self.match_pending(cx);
                Ok(())
            }
            (_, Some(Gone::Discarded(_))) => Ok(()),
            _ => Err(taken()),
        }
    }

    /// The caller has let go of an offer.
    pub fn drop_offer(&mut self, cx: &mut Context, offer: &OfferId) {
        if let Some(arrival) = self.arrivals.get(offer.arrival()) {
            self.inboxes.reopen(&mut cx.env, arrival, Some(offer));
            self.match_pending(cx);
        }
    }
}
