//! Receives from any peer, which no one sender may hold up.
//!
//! Senders take turns. A value that has failed such a receive goes to the back, and if it did not
//! fit, the next receive that it would fail in the same way passes it over. While other values wait,
//! a sender whose value is being taken has to answer pings, or it loses the receive to them.
//! So has one whose offer is being accepted, or the inboxes offer no more of its values.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use super::{arrivals::Arrivals, queues::KeyQueue, receives::Receives};
use crate::protocol::{Context, PeerId, env::Env, ids::ReceiveId};

const WATCH_EVERY: Duration = Duration::from_millis(100);

/// A sender on a key.
pub type Edge = (PeerId, u64, Box<str>);

/// What has to be looked at again in a while.
#[derive(Default)]
pub struct SenderWatch {
    /// Receives whose values have yet to come.
    takers: BTreeSet<ReceiveId>,
    /// Stalled senders, each with the key on which a receive has passed over its value.
    passed_over: BTreeSet<Edge>,
    due: Option<Instant>,
}

pub fn is_stalled(cx: &mut Context, peer: PeerId) -> bool {
    cx.peers.session(peer).is_some_and(|session| session.is_stalled(cx.env.now()))
}

/// Pings the sender of a value that is being taken while `others` have values waiting. Says whether
/// it has stalled.
pub fn check_sender<Others: Iterator<Item = PeerId>>(
    cx: &mut Context,
    sender: PeerId,
    others: impl FnOnce() -> Option<Others>,
) -> bool {
    // If this one is slow, the others may be, and finding that out in turn would take long.
    let is_slow = cx.peers.session(sender).is_some_and(|session| session.owes_a_ping());
    for peer in is_slow.then(others).flatten().into_iter().flatten().chain([sender]) {
        cx.peers.session(peer).into_iter().for_each(|session| session.ping(&mut cx.env));
    }
    is_stalled(cx, sender)
}

impl SenderWatch {
    /// The oldest receive from any peer that is to have what is next from `peer` on this key.
    pub fn choose_taker(
        &mut self,
        cx: &mut Context,
        (queue, receives, arrivals): (&KeyQueue, &Receives, &Arrivals),
        (peer, step, edge): (PeerId, u64, &str),
    ) -> Option<ReceiveId> {
        // Such a receive reports a gap only if it would otherwise skip that.
        let arrival = &arrivals[queue.queued(peer).next().filter(|_| queue.has_value(peer))?];
        let taker = queue.waiters(None).find(|&id| {
            arrival.misfit().is_none_or(|reported| {
                let fit = receives[id].target().fit(arrival, &arrival.form(), cx.env.settings());
                !fit.is_err_and(|error| error.message() == reported.message())
            })
        })?;
        if !arrival.is_held() && !arrival.is_gap() && is_stalled(cx, peer) {
            self.passed_over.insert((peer, step, edge.into()));
            self.schedule(&mut cx.env);
            return None;
        }
        Some(taker)
    }

    /// An accept, or a receive from any peer, is taking a value that its sender has yet to send.
    pub fn watch(&mut self, env: &mut Env, taker: ReceiveId) {
        self.takers.insert(taker);
        self.schedule(env);
    }

    /// Asks for a tick in a while.
    pub fn schedule(&mut self, env: &mut Env) {
        let due = *self.due.get_or_insert(env.now() + WATCH_EVERY);
        env.tick_by(due);
    }

    /// Takes all that is watched, if it is time. What still needs watching has to be added again.
    pub fn take_due(&mut self, now: Instant) -> (BTreeSet<ReceiveId>, BTreeSet<Edge>) {
        if self.due.take_if(|due| *due <= now).is_none() {
            return Default::default();
        }
        (std::mem::take(&mut self.takers), std::mem::take(&mut self.passed_over))
    }

    pub fn next_tick(&self) -> Option<Instant> {
        self.due
    }
}
