//! Offering values to inboxes, and what a caller does with an offer.

use super::{
    Inbound,
    any_peer::is_stalled,
    inboxes::{Gone, OfferId},
    matching::Rematch,
};
use crate::{
    Code, Error, Key, Result,
    protocol::{
        Context, Outcome,
        ids::ReceiveId,
        outcome::{Offered, Place},
    },
};

fn taken() -> Error {
    Error::new(Code::FailedPrecondition, "the offered value has been accepted or received already")
}

impl Inbound {
    /// Answers each wait on an inbox that has a value.
    pub(super) fn make_offers(&mut self, cx: &mut Context) {
        loop {
            let stalled = |peer| is_stalled(cx, peer);
            let Some((waiter, id, is_contested)) = self.inboxes.next(stalled) else {
                if self.inboxes.is_blocked() {
                    self.watch.schedule(&mut cx.env);
                }
                return;
            };
            let id = self.inboxes.first_on_key(&mut cx.env, &self.arrivals[id]);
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
        // As in any receive, a key does not skip lost values in silence. One failure stands for all.
        let mut gaps = match arrival.is_gap() {
            true => vec![value],
            false => queue.gaps(peer).take_while(|gap| *gap < value).collect(),
        };
        if let Some(gap) = gaps.pop() {
            self.inboxes.reopen(&mut cx.env, arrival, Some(offer));
            gaps.into_iter().for_each(|it| self.discard_arrival(cx, it, taken()));
            return self.report_gap(cx, id, gap);
        }
        queue.dequeue(peer, value);
        self.start_taking(cx, id, value);
    }

    /// Discards the value of an offer, and tells its sender `reason`. Says whether that still waits
    /// for a verdict.
    pub fn reject(&mut self, cx: &mut Context, offer: &OfferId, reason: Error) -> Result<bool> {
        match (self.arrivals.get(offer.arrival()), offer.gone()) {
            (Some(arrival), _) if arrival.taker().is_none() => {
                let is_heard = arrival.send().is_some();
                self.discard_arrival(cx, offer.arrival(), reason);
                self.match_pending(cx);
                Ok(is_heard)
            }
            (_, Some(Gone::Discarded(_))) => Ok(false),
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
