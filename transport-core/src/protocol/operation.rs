//! What sends, receives and publications have in common: a key, a deadline and a caller.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Context, OperationId, Outcome, PeerId, Slot, env::Env};
use crate::{Code, Error, Key, Result, key, settings::FOREVER};

/// An operation that a caller has started.
pub struct Started {
    pub id: OperationId,
    pub slot: Arc<Slot>,
}

pub struct Operation {
    id: OperationId,
    step: u64,
    /// `None` for a receive from any peer.
    peer: Option<PeerId>,
    key: Key,
    since: Instant,
    deadline: Option<Instant>,
    /// `None` for the answer to a fetch, on which no caller here waits.
    slot: Option<Arc<Slot>>,
    span: tracing::Span,
}

impl Operation {
    /// `kind` is for the log.
    #[inline]
    pub fn new(
        env: &Env,
        id: OperationId,
        kind: &str,
        (step, key): (u64, Key),
        peer: Option<PeerId>,
        slot: Option<Arc<Slot>>,
    ) -> Self {
        let (src, dst) = (&key.src().worker, &key.dst().worker);
        let span = tracing::debug_span!(
            target: "tensorlane", "transfer", kind, %src, %dst, name = key.name(), step
        );
        Self { id, step, peer, key, since: env.now(), deadline: None, slot, span }
    }

    pub fn id(&self) -> OperationId {
        self.id
    }

    pub fn step(&self) -> u64 {
        self.step
    }

    pub fn peer(&self) -> Option<PeerId> {
        self.peer
    }

    /// A receive from any peer is about to fail over this one's value.
    pub fn blame(&mut self, peer: PeerId) {
        self.peer = Some(peer);
    }

    pub fn key(&self) -> &Key {
        &self.key
    }

    /// When it was started.
    pub fn since(&self) -> Instant {
        self.since
    }

    /// It reads no clock: the driver has given the time for the input at hand.
    #[inline]
    pub fn age(&self, env: &Env) -> Duration {
        env.now().saturating_duration_since(self.since)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub fn slot(&self) -> Option<&Arc<Slot>> {
        self.slot.as_ref()
    }

    pub fn span(&self) -> &tracing::Span {
        &self.span
    }

    /// Tells a spinning caller that this will take more than one frame.
    pub fn mark_slow(&self) {
        self.slot.iter().for_each(|slot| slot.mark_slow());
    }

    /// Has it expire after `timeout`, unless it has an earlier deadline.
    pub fn set_timeout(&mut self, env: &mut Env, timeout: Duration) {
        let at = env.now() + timeout.min(FOREVER);
        if self.deadline.is_none_or(|earlier| at < earlier) {
            self.clear_deadline(env);
            self.deadline = Some(at);
            env.add_deadline(at, self.id);
        }
    }

    #[inline]
    pub fn clear_deadline(&mut self, env: &mut Env) {
        if let Some(deadline) = self.deadline.take() {
            env.remove_deadline(deadline, self.id);
        }
    }

    /// Gives the caller its result. The operation must have left its table.
    #[inline]
    pub fn finish(&mut self, cx: &mut Context, result: Result<Outcome>) {
        self.clear_deadline(&mut cx.env);
        if let (OperationId::Send(_), Some(peer)) = (self.id, self.peer) {
            cx.peers.get_mut(peer).into_iter().for_each(|peer| peer.end_send());
        }
        let result = result.map_err(|error| self.record_failure(cx, error));
        if let Some(slot) = self.slot.take() {
            cx.env.complete(slot, result);
        }
    }

    /// Counts and logs its error, and gives that its key and its peer.
    pub fn record_failure(&self, cx: &mut Context, error: Error) -> Error {
        let mut error = error.with_key(key::label(self.key.edge(), self.step));
        if let Some(peer) = self.peer.and_then(|peer| cx.peers.get_mut(peer)) {
            peer.record_failure(self.id);
            error = error.with_peer(peer.name());
        }
        tracing::debug!(target: "tensorlane", parent: &self.span, %error, "failed");
        error
    }
}

/// Refuses a key that names another incarnation of its source than `actual`.
#[inline]
pub fn check_incarnation(key: &Key, actual: u64) -> Result<()> {
    match key.incarnation() {
        Some(named) if named != actual => Err(Error::new(
            Code::Aborted,
            format!(
                "the key names incarnation {named:016x} of {}, which is now {actual:016x}: \
                 it has probably restarted",
                key.src().worker
            ),
        )),
        _ => Ok(()),
    }
}
