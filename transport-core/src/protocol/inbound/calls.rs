//! Callers' receives: starting, failing and returning them.

use std::{sync::Arc, time::Duration};

use super::{Inbound, ReceiveRequest, Wanted, arrivals::Arrival, receive::Receive, target::Target};
use crate::{
    Error, Result, Value, key,
    protocol::{
        Context, OperationId, Outcome, PeerId, Slot, Started,
        env::{Env, Phase},
        ids::{ArrivalId, ReceiveId},
        operation::Operation,
        outcome::{Origin, Place},
    },
};

impl Inbound {
    /// Starts a receive or a fetch from `peer`, or from any.
    #[inline]
    pub fn receive(
        &mut self,
        cx: &mut Context,
        peer: Option<PeerId>,
        request: ReceiveRequest,
    ) -> Started {
        let ReceiveRequest { step, key, wanted, out, placement } = request;
        let (id, keyed) = (cx.env.new_id(), wanted.is_keyed());
        let started = Started { id: OperationId::Receive(id), slot: Arc::<Slot>::default() };
        let has_queued = keyed && {
            let queue = self.queues.entry(step, key.edge());
            queue.add_waiter((peer, id));
            queue.has_queued()
        };
        // Most receives have nothing to check when they bind, and nothing to do but wait.
        let is_plain = keyed && step == 0 && key.incarnation().is_none();
        let target = Target::new(out, placement);
        let is_small = target.nbytes().is_some_and(|it| it <= cx.env.settings().eager_bytes);
        let may_ask = self.transfers.can_prefetch()
            || !is_small && peer.is_some_and(|peer| target.expects_stream(cx, peer, key.edge()));
        let busy_key = (has_queued || keyed && may_ask).then(|| key.clone());
        let kind =
            if matches!(wanted, Wanted::Fetch { .. } | Wanted::Link) { "fetch" } else { "recv" };
        if let Wanted::Inbox = wanted {
            self.inboxes.add_waiter(key.name(), id, &self.arrivals);
        }
        let offer = if let Wanted::Offer(offer) = &wanted { Some(offer.clone()) } else { None };
        let operation = Operation::new(
            &cx.env,
            started.id,
            kind,
            (step, key),
            peer,
            Some(started.slot.clone()),
        );
        self.receives.insert(id, Receive::new(id, operation, wanted, target));
        if let Some(offer) = offer {
            self.accept(cx, id, &offer);
            self.match_pending(cx);
            return started;
        }
        match (peer, &busy_key) {
            (Some(peer), Some(key)) if has_queued => self.match_sender(cx, peer, step, key.edge()),
            (None, _) if has_queued => self.match_any_sender(cx, id),
            _ => {}
        }
        if let Some(peer) = peer.filter(|_| !has_queued || self.is_waiting(id)) {
            let is_bound =
                cx.peers.get_mut(peer).is_some_and(|it| it.bind_or_wait(&mut cx.env, started.id));
            if is_bound && !is_plain {
                self.bind(cx, id);
            }
        }
        if let Some((peer, key)) = peer.zip(busy_key) {
            self.ask_ahead(cx, peer, step, key.edge());
        }
        self.match_pending(cx);
        started
    }

    /// Does what a receive could not do before its peer had a session.
    pub fn bind(&mut self, cx: &mut Context, id: ReceiveId) {
        let Some(receive) = self.receives.get_mut(id) else { return };
        let Some(session) = receive.operation().peer().and_then(|peer| cx.peers.session(peer))
        else {
            return;
        };
        if matches!(receive.wanted(), Wanted::Link) {
            self.complete_with(cx, id, Outcome::Done);
        } else if let Err(error) = receive.bind(&mut cx.env, session) {
            self.fail(cx, id, error);
        } else if receive.wanted().is_keyed() {
            // A fetch needs no watch: it waits at the peer, which refuses it when its step ends.
            session.watch(&mut cx.env, receive.operation().step());
        }
    }

    /// Fails a receive as soon as nothing writes to its destination. Says whether it had yet to end.
    pub fn fail(&mut self, cx: &mut Context, id: ReceiveId, error: Error) -> bool {
        let is_pending = self.receives.get(id).is_some();
        self.fail_receive(cx, id, error);
        self.match_pending(cx);
        is_pending
    }

    pub fn fail_each(&mut self, cx: &mut Context, ids: Vec<ReceiveId>, error: &Error) {
        self.fail_receives(cx, ids, error);
        self.match_pending(cx);
    }

    /// Like [`fail`](Self::fail), for a receive whose result nobody will see, whatever that was to be.
    pub fn abandon(&mut self, cx: &mut Context, id: ReceiveId, error: Error) -> bool {
        self.receives.get_mut(id).into_iter().for_each(|receive| receive.abandon(&error));
        self.fail(cx, id, error)
    }

    pub fn set_timeout(&mut self, env: &mut Env, id: ReceiveId, timeout: Duration) {
        if let Some(receive) = self.receives.get_mut(id) {
            receive.operation_mut().set_timeout(env, timeout);
        }
    }

    /// Returns what a receive took, but whose caller never looked, to its place: a value, or why that
    /// is lost.
    pub fn put_back(&mut self, cx: &mut Context, origin: Origin, value: Result<Value>) {
        let (Place { step, peer, arrival: id, .. }, edge) = (origin.place, origin.key.edge());
        let is_known = cx.peers.get(peer).is_some_and(|peer| !peer.is_removed());
        if !is_known || cx.env.phase() == Phase::Closed || cx.env.dead_steps().check(step).is_err()
        {
            return value.into_iter().for_each(|value| cx.env.release(value));
        }
        let is_gap = value.is_err();
        let arrival = Arrival::returned(&cx.env, origin.place, edge, value);
        if self.arrivals.insert(&mut cx.env, arrival).is_ok() {
            self.queues.entry(step, edge).enqueue(peer, id, is_gap);
            self.inboxes.add(&self.arrivals[id]);
            self.match_sender(cx, peer, step, edge);
            self.match_pending(cx);
        }
    }

    pub(super) fn fail_and_discard(
        &mut self,
        cx: &mut Context,
        (receives, failure): (Vec<ReceiveId>, &Error),
        (arrivals, reason): (Vec<ArrivalId>, &Error),
    ) {
        self.fail_receives(cx, receives, failure);
        arrivals.into_iter().for_each(|id| self.discard_arrival(cx, id, reason.clone()));
        self.match_pending(cx);
    }

    pub fn abort_step(&mut self, cx: &mut Context, step: u64, error: &Error) {
        let (receives, arrivals) =
            (self.receives.in_steps(step..=step), self.arrivals.in_step(step));
        self.fail_and_discard(cx, (receives, error), (arrivals, error));
    }

    /// Fails all receives from `peer`, and discards its values.
    pub fn remove_peer(&mut self, cx: &mut Context, peer: PeerId, error: &Error) {
        let (receives, arrivals) = (
            self.receives.of_peer(peer, |_| true),
            self.arrivals.ids_where(|it| it.peer() == peer),
        );
        self.fail_and_discard(cx, (receives, error), (arrivals, error));
    }

    /// The worker is closing. Its callers hear `failure`, and the senders `reason`.
    pub fn fail_everything(&mut self, cx: &mut Context, failure: &Error, reason: &Error) {
        for release in self.receives.iter().filter(|it| it.wanted().is_release()) {
            let (step, key) = (release.operation().step(), release.operation().key());
            let (key, peer) = (key::label(key.edge(), step), &key.src().worker);
            tracing::warn!(target: "tensorlane", key, %peer, "closed with a release pending");
        }
        let (receives, arrivals) =
            (self.receives.ids_where(|_| true), self.arrivals.ids_where(|_| true));
        self.fail_and_discard(cx, (receives, failure), (arrivals, reason));
    }
}
