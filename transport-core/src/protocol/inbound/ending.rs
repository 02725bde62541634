//! Ending receives and values, and keeping the tables in step with that.

use std::sync::Arc;

use super::{
    Inbound, Wanted,
    inboxes::Gone,
    matching::Rematch,
    receive::Receive,
    taking::{Next, Success, Via},
};
use crate::{
    Error, Result, Value,
    protocol::{
        Backup, Context, Outcome, Received,
        ids::{ArrivalId, ReceiveId},
        outcome::{Origin, Place},
        wire::Frame,
    },
};

/// Gives a receive that has left its table its result.
#[inline]
fn finish(cx: &mut Context, mut receive: Box<Receive>, result: Result<Outcome>) {
    receive.operation_mut().finish(cx, result);
    cx.env.release(receive);
}

/// Ends a receive whose value is lost or damaged. If nobody looks, the gap is put back.
fn finish_lost(cx: &mut Context, mut receive: Box<Receive>, place: Place, error: Error) {
    let operation = receive.operation_mut();
    operation.blame(place.peer);
    let origin = Origin { key: operation.key().clone(), place };
    let error = operation.record_failure(cx, error);
    finish(cx, receive, Ok(Outcome::Lost(Box::new((error, origin)))));
}

impl Inbound {
    /// Does what a receive needs next: `next`, or else what advancing it gives.
    pub(super) fn step(&mut self, cx: &mut Context, id: ReceiveId, next: Option<Next>) {
        let next = next.or_else(|| {
            Some(self.receives.get_mut(id)?.advance(cx, &mut self.transfers, &mut self.arrivals))
        });
        match next {
            None | Some(Next::Wait) => {}
            Some(Next::Succeed(success)) => self.succeed(cx, id, success),
            Some(Next::GiveBack(arrival, failure)) => self.give_back(cx, id, arrival, failure),
            Some(Next::Lose(arrival, error)) => self.lose_arrival(cx, arrival, error),
            Some(Next::Fail(error)) => self.end_waiting(cx, id, error),
        }
    }

    /// Fails a receive as soon as nothing writes to its destination. The first failure wins.
    pub(super) fn fail_receive(&mut self, cx: &mut Context, id: ReceiveId, error: Error) {
        let next = self.receives.get_mut(id).and_then(|it| it.fail(cx, &mut self.transfers, error));
        self.step(cx, id, next);
    }

    /// Fails these receives. Those that wait go first, so that none is in a queue when another gives
    /// its value back.
    pub(super) fn fail_receives(&mut self, cx: &mut Context, ids: Vec<ReceiveId>, error: &Error) {
        let (waiting, taking): (Vec<_>, Vec<_>) =
            ids.into_iter().partition(|id| self.is_waiting(*id));
        for id in waiting.into_iter().chain(taking) {
            self.fail_receive(cx, id, error.clone());
        }
    }

    fn succeed(&mut self, cx: &mut Context, id: ReceiveId, success: Success) {
        let Success { arrival, value, backup, nbytes, via, transport } = success;
        let Some(arrival) = self.arrivals.remove(&mut cx.env, arrival) else { return };
        let place = arrival.place();
        self.inboxes.end(&arrival, || Gone::Received);
        if let Some(peer) = cx.peers.get_mut(place.peer) {
            if let Via::Bulk { warm: true } = via {
                peer.counters_mut().of(transport.as_ref()).received_warm += 1;
            }
            if let Some((send, session)) = arrival.send().zip(peer.session()) {
                let taken = Frame::Taken { id: send };
                let queue = arrival.edge().and_then(|edge| self.queues.get(place.step, edge));
                let more = queue.is_some_and(|queue| queue.has_value(place.peer));
                match via {
                    Via::Frames => session.send_taken(&mut cx.env, send, more),
                    Via::Stream if more => session.send_lazily(&mut cx.env, &taken),
                    Via::Stream | Via::Bulk { .. } => session.send(&mut cx.env, &taken),
                    Via::Lease { lease, .. } => session.begin_lease(lease, send),
                }
                if via.is_bulk() {
                    session.record_receive(!matches!(via, Via::Stream));
                }
            }
        }
        self.complete(cx, id, place, (value, backup), (nbytes, transport.as_ref()));
        if let Some(edge) = arrival.dissolve(&mut cx.env) {
            self.free_key(place, edge);
        }
    }

    /// Gives a receive its value, which had this place.
    #[inline]
    pub(super) fn complete(
        &mut self,
        cx: &mut Context,
        id: ReceiveId,
        place: Place,
        (value, backup): (Value, Option<Backup>),
        (nbytes, transport): (usize, Option<&Arc<str>>),
    ) {
        let Some(receive) = self.receives.remove(id) else { return };
        let mut sender = None;
        if let Some(from) = cx.peers.get_mut(place.peer) {
            let took = receive.operation().age(&cx.env);
            from.counters_mut().record_received(transport, nbytes, took);
            sender = matches!(receive.wanted(), Wanted::Any).then(|| from.name().clone());
        }
        let key = receive.operation().key();
        let origin = receive.wanted().takes_from_key().then(|| Origin { key: key.clone(), place });
        let (step, backup) = (place.step, backup.map(Box::new));
        finish(
            cx,
            receive,
            Ok(Outcome::Received(Received { value, step, sender, origin, backup })),
        );
    }

    /// Ends a receive that was after no value.
    pub(super) fn complete_with(&mut self, cx: &mut Context, id: ReceiveId, outcome: Outcome) {
        if let Some(receive) = self.receives.remove(id) {
            finish(cx, receive, Ok(outcome));
        }
    }

    /// No receive is taking the value that had this place any more.
    fn free_key(&mut self, Place { step, peer, arrival, .. }: Place, edge: Box<str>) {
        self.queues.entry(step, &edge).end_taking(arrival);
        self.pending_matches.push(Rematch::Edge((peer, step, edge)));
    }

    /// Fails a receive that has neither a value nor a task.
    fn end_waiting(&mut self, cx: &mut Context, id: ReceiveId, error: Error) {
        let Some(receive) = self.receives.remove(id) else { return };
        let operation = receive.operation();
        let (step, key) = (operation.step(), operation.key());
        if receive.wanted().is_keyed() {
            receive.stop_waiting(cx);
            self.queues.entry(step, key.edge()).remove_waiter(receive.waiter());
            self.queues.prune(step, key.edge());
            // It may have held up receives that could take what it could not.
            if let Some(peer) = operation.peer().filter(|_| key.incarnation().is_some()) {
                self.pending_matches.push(Rematch::Edge((peer, step, key.edge().into())));
            }
        } else if let Wanted::Inbox = receive.wanted() {
            self.inboxes.remove_waiter(id);
        } else if let Some(peer) = operation.peer()
            && !receive.wanted().takes_from_key()
            && cx.peers.is_bound(peer, operation.id())
        {
            cx.peers.send(&mut cx.env, peer, &Frame::Unfetch { fetch: id });
        }
        finish(cx, receive, Err(error));
    }

    /// Fails a waiting receive with a gap, which is then used up.
    pub(super) fn report_gap(&mut self, cx: &mut Context, id: ReceiveId, gap: ArrivalId) {
        let Some((receive, gap)) =
            self.receives.remove(id).zip(self.arrivals.remove(&mut cx.env, gap))
        else {
            return;
        };
        receive.stop_waiting(cx);
        let (place, key) = (gap.place(), receive.operation().key());
        let queue = self.queues.entry(place.step, key.edge());
        queue.remove_waiter(receive.waiter());
        queue.dequeue(place.peer, place.arrival);
        let error = gap.loss().unwrap_or_else(|| Error::unavailable("the value is lost"));
        finish_lost(cx, receive, place, error);
    }

    /// Returns a value to the head of its key, if it still has one. Its receive fails, or else waits
    /// for another.
    fn give_back(
        &mut self,
        cx: &mut Context,
        id: ReceiveId,
        arrival: ArrivalId,
        failure: Option<Error>,
    ) {
        let Some((mut receive, arrival)) =
            self.receives.remove(id).zip(self.arrivals.get_mut(arrival))
        else {
            return;
        };
        let (place, edge) = (arrival.place(), arrival.edge().map(Box::<str>::from));
        let mut discard_reason = arrival.unclaim();
        if matches!(receive.wanted(), Wanted::Any) {
            arrival.lose_turn(&mut cx.env);
        }
        if let Some(edge) = &edge {
            let queue = self.queues.entry(place.step, edge);
            queue.enqueue(place.peer, place.arrival, arrival.is_gap());
            if !arrival.is_gap() {
                queue.set_turn(place.peer, place.arrival, arrival.turn());
            }
            self.inboxes.reopen(&mut cx.env, arrival, None);
        }
        // A receive that has failed for a cause of its own leaves a loss for the next to report.
        let reports_loss = discard_reason.is_none()
            && edge.is_some()
            && failure.as_ref().is_some_and(|error| arrival.is_reported_by(error));
        if reports_loss || edge.is_none() {
            discard_reason = discard_reason.or(failure.clone());
        }
        edge.into_iter().for_each(|edge| self.free_key(place, edge));
        match failure {
            Some(error) if reports_loss => finish_lost(cx, receive, place, error),
            Some(error) => {
                receive.operation_mut().blame(place.peer);
                finish(cx, receive, Err(error));
            }
            None => {
                receive.wait_again(&mut cx.env);
                let queue = self.queues.entry(place.step, receive.operation().key().edge());
                queue.add_waiter(receive.waiter());
                self.receives.insert(id, receive);
                self.pending_matches.push(Rematch::AnySender(id));
            }
        }
        discard_reason
            .into_iter()
            .for_each(|reason| self.discard_arrival(cx, place.arrival, reason));
    }

    /// Discards a value and tells its sender why. A receive that is taking it fails.
    pub(super) fn discard_arrival(&mut self, cx: &mut Context, id: ArrivalId, error: Error) {
        if let Some(taker) = self.arrivals.get_mut(id).and_then(|it| it.discard_later(&error)) {
            return self.fail_receive(cx, taker, error);
        }
        let Some(arrival) = self.arrivals.remove(&mut cx.env, id) else { return };
        self.inboxes.end(&arrival, || Gone::Discarded(error.clone()));
        let (Place { step, peer, .. }, was_passed_over) =
            (arrival.place(), arrival.misfit().is_some());
        if let Some(id) = arrival.send() {
            cx.peers.send(&mut cx.env, peer, &Frame::Dropped { id, status: (&error).into() });
        }
        if let Some(edge) = arrival.dissolve(&mut cx.env) {
            self.queues.entry(step, &edge).dequeue(peer, id);
            self.queues.prune(step, &edge);
            // Receives that have passed it over may take what is behind it.
            if was_passed_over {
                self.pending_matches.push(Rematch::Edge((peer, step, edge)));
            }
        }
    }

    /// Turns a value into a gap. A receive that is taking it fails.
    pub(super) fn lose_arrival(&mut self, cx: &mut Context, id: ArrivalId, error: Error) {
        let Some(arrival) = self.arrivals.get(id) else { return };
        let (Place { step, peer, .. }, taker) = (arrival.place(), arrival.taker());
        let Some(edge) = arrival.edge().filter(|_| !arrival.is_discarding()) else {
            return self.discard_arrival(cx, id, error);
        };
        self.inboxes.end(arrival, || Gone::Discarded(error.clone()));
        if taker.is_none() {
            let queue = self.queues.entry(step, edge);
            queue.dequeue(peer, id);
            queue.enqueue(peer, id, true);
        }
        self.arrivals.lose(cx, id, &error);
        if let Some(taker) = taker {
            self.fail_receive(cx, taker, error);
        }
        self.forget_old_gaps(cx);
    }

    fn forget_old_gaps(&mut self, cx: &mut Context) {
        // More than one, since some have to stay.
        for _ in 0..4 {
            let Some(gap) = self.arrivals.excess_gap(&mut cx.env) else { return };
            let Place { step, peer, arrival: id, .. } = gap.place();
            let queue = gap.edge().and_then(|edge| self.queues.get(step, edge));
            if gap.taker().is_none() && !queue.is_some_and(|it| it.is_before_a_value(peer, id)) {
                self.discard_arrival(cx, id, Error::unavailable("the gap was forgotten"));
            }
        }
    }
}
