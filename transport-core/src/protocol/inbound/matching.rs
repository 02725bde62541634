//! Pairing waiting receives with values.

use std::collections::VecDeque;

use super::{Inbound, Wanted, any_peer::Edge, queues::Waiter};
use crate::{
    protocol::{
        Context, PeerId,
        ids::{ArrivalId, ReceiveId, SendId},
        outcome::Place,
    },
    value::Form,
};

pub enum Rematch {
    /// This sender's next value on this key may have a receive now.
    Edge(Edge),
    /// This receive from any peer waits again.
    AnySender(ReceiveId),
}

/// Keys on which a pairing may have become possible. Whatever ends a receive can only add to this,
/// and each input empties it before it returns, so matching never calls itself.
#[derive(Default)]
pub struct PendingMatches(VecDeque<Rematch>);

impl PendingMatches {
    pub fn push(&mut self, rematch: Rematch) {
        self.0.push_back(rematch);
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Inbound {
    /// Makes every pairing that has become possible. Each input ends with this.
    #[inline]
    pub(super) fn match_pending(&mut self, cx: &mut Context) {
        while let Some(rematch) = self.pending_matches.0.pop_front() {
            match rematch {
                Rematch::Edge((peer, step, edge)) => {
                    self.match_sender(cx, peer, step, &edge);
                    self.ask_ahead(cx, peer, step, &edge);
                }
                Rematch::AnySender(id) => self.match_any_sender(cx, id),
            }
        }
        if self.inboxes.has_work() {
            self.make_offers(cx);
        }
    }

    /// Pairs waiting receives with the values from `peer`, for as long as they end at once.
    pub(super) fn match_sender(&mut self, cx: &mut Context, peer: PeerId, step: u64, edge: &str) {
        loop {
            match self.next_pair(cx, peer, step, edge) {
                Some(((_, id), gap))
                    if self.arrivals[gap].is_gap() && self.receives[id].is_idle() =>
                {
                    self.report_gap(cx, id, gap)
                }
                Some((waiter @ (_, id), arrival)) => {
                    self.queues.entry(step, edge).begin_taking(waiter, peer, arrival);
                    self.start_taking(cx, id, arrival);
                }
                None if self.fail_severed(cx, peer, step, edge) => {}
                None => return self.queues.prune(step, edge),
            }
        }
    }

    /// Tries each sender in turn, until this receive from any peer has a value.
    pub(super) fn match_any_sender(&mut self, cx: &mut Context, id: ReceiveId) {
        let Some(operation) = self.receives.get(id).map(|it| it.operation()) else { return };
        let (step, key) = (operation.step(), operation.key().clone());
        let mut last = None;
        while let Some(next @ (_, sender)) =
            self.queues.get(step, key.edge()).and_then(|queue| queue.next_in_turn(last))
        {
            last = Some(next);
            self.match_sender(cx, sender, step, key.edge());
            if !self.is_waiting(id) {
                break;
            }
        }
    }

    pub(super) fn is_waiting(&self, id: ReceiveId) -> bool {
        self.receives.get(id).is_some_and(|receive| receive.is_waiting())
    }

    /// The receive that is next for `peer`, and what it is to have.
    fn next_pair(
        &mut self,
        cx: &mut Context,
        peer: PeerId,
        step: u64,
        edge: &str,
    ) -> Option<(Waiter, ArrivalId)> {
        let queue = &*self.queues.get(step, edge).filter(|queue| queue.has_queued())?;
        let mut waiter = queue.next_waiter(peer)?;
        if waiter.0.is_none() {
            let named = queue.waiters(Some(peer)).next().map(|id| (Some(peer), id));
            let tables = (queue, &self.receives, &self.arrivals);
            let any = self.watch.choose_taker(cx, tables, (peer, step, edge)).map(|id| (None, id));
            waiter = named.into_iter().chain(any).min_by_key(|&(_, id)| id)?;
        }
        let receive = self.receives.get(waiter.1)?;
        Some((waiter, queue.queued(peer).find(|&id| receive.may_take(&self.arrivals[id]))?))
    }

    pub(super) fn start_taking(&mut self, cx: &mut Context, id: ReceiveId, arrival: ArrivalId) {
        let Some((receive, arrival)) =
            self.receives.get_mut(id).zip(self.arrivals.get_mut(arrival))
        else {
            return;
        };
        self.inboxes.remove(arrival);
        receive.take(cx, &mut self.transfers, arrival);
        if let Some(peer) = cx.peers.get_mut(arrival.peer()) {
            peer.stop_waiting(receive.operation().id());
        }
        if matches!(receive.wanted(), Wanted::Any | Wanted::Offer(_)) && !arrival.is_held() {
            self.watch.watch(&mut cx.env, id);
        }
        if matches!(receive.wanted(), Wanted::Any) {
            self.receives.set_sender(id, arrival.peer());
        }
        self.step(cx, id, None);
    }

    /// Fails the receives on a key whose session has ended, now that nothing is left for them. Says
    /// whether there were any.
    fn fail_severed(&mut self, cx: &mut Context, peer: PeerId, step: u64, edge: &str) -> bool {
        let Some(queue) = self.queues.get(step, edge).filter(|queue| !queue.is_busy(peer)) else {
            return false;
        };
        let severed = |id| Some((id, self.receives.get(id)?.severance()?.clone()));
        let severed = Vec::from_iter(queue.waiters(Some(peer)).map_while(severed));
        let any = !severed.is_empty();
        severed.into_iter().for_each(|(id, error)| self.fail_receive(cx, id, error));
        any
    }

    /// The path of a small message: from its frame into the receive that was waiting for it. If
    /// anything is unusual it changes nothing, and returns `None`.
    #[inline]
    pub(super) fn deliver_at_once(
        &mut self,
        cx: &mut Context,
        (peer, step, edge): (PeerId, u64, &str),
        send: SendId,
        (form, bytes): (&Form, &[u8]),
    ) -> Option<()> {
        let queue = self.queues.get(step, edge).filter(|queue| queue.is_clear_for(peer))?;
        let (waiter @ (_, id), session) = (queue.next_waiter(peer)?, cx.peers.session(peer)?);
        let filled = self.receives.get(id)?.fill_at_once(form, bytes, cx.env.settings())?;
        queue.remove_waiter(waiter);
        self.queues.prune(step, edge);
        session.send_taken(&mut cx.env, send, false);
        let place =
            Place { step, peer, incarnation: session.incarnation(), arrival: cx.env.new_id() };
        self.complete(cx, id, place, filled, (bytes.len(), None));
        Some(())
    }
}
