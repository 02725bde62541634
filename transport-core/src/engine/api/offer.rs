//! A value that an inbox has shown, and that is yet to be accepted or rejected.

use std::{fmt, sync::Arc};

use super::{Receive, handle::received};
use crate::{
    Error, Key, Result, Spec, WorkerName,
    engine::Engine,
    protocol::{Offered, Outcome, Wanted},
};

/// A value that a peer has sent, from [`Worker::incoming`](super::Worker::incoming). Its tensors
/// have no memory here yet, unless they are small.
///
/// While this lives, the value is not offered again. Dropping it consumes nothing: the value is then
/// offered behind the others of its sender. An ordinary receive of its key can take it at any time.
pub struct Offer {
    engine: Arc<Engine>,
    offered: Box<Offered>,
}

impl Offer {
    pub(super) fn of(outcome: Outcome, engine: Option<&Arc<Engine>>) -> Option<Self> {
        let Outcome::Offered(offered) = outcome else { return None };
        Some(Self { engine: engine?.clone(), offered })
    }

    /// The sender.
    pub fn peer(&self) -> &WorkerName {
        &self.key().src().worker
    }

    /// The name that it was sent under.
    pub fn name(&self) -> &str {
        self.key().name()
    }

    /// The full key.
    pub fn key(&self) -> &Key {
        &self.offered.key
    }

    /// The step that it was sent in.
    pub fn step(&self) -> u64 {
        self.offered.step
    }

    /// Its structure, dtypes, shapes and plain values.
    pub fn spec(&self) -> &Spec {
        &self.offered.spec
    }

    /// A receive of just this value, with the usual options. If that fails or is cancelled it
    /// consumes nothing: the value is offered again, and this offer can still accept or reject it.
    ///
    /// The receive fails with the sender's reason if that has taken the value back, with
    /// `Unavailable` if the value or one before it on its key was lost with its sender, and with
    /// `FailedPrecondition` if another receive has the value.
    pub fn accept(&self) -> Receive {
        let (key, wanted) =
            (Ok(self.key().clone()), Wanted::Offer(Box::new(self.offered.id.clone())));
        Receive::new(&self.engine, self.step(), key, wanted, |it, _| Some(received(it)?.value))
    }

    /// Discards the value. Its delivery fails with `reason`, as not delivered.
    ///
    /// It gives `false` if the sender will not hear that: it has gone, has taken the value back, or
    /// was told of success by a receive that had ended when it was dropped.
    ///
    /// # Errors
    /// `FailedPrecondition` if a receive has the value.
    pub fn reject(&self, reason: Error) -> Result<bool> {
        let reason = reason.context(format_args!("rejected by {}", self.key().dst().worker));
        self.engine.with(|machine| machine.reject(&self.offered.id, reason))
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        if self.offered.id.is_open() {
            self.engine.with(|machine| machine.drop_offer(&self.offered.id));
        }
    }
}

impl fmt::Debug for Offer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, peer, step) = (self.name(), self.peer(), self.step());
        write!(f, "Offer({name:?} from {peer} in step {step}: {})", self.spec())
    }
}
