//! A published version, and waiting for its end.

use std::{
    fmt,
    pin::Pin,
    sync::{Arc, OnceLock},
    task::{Context, Poll},
    time::Duration,
};

use super::{
    Handle,
    handle::{OnDrop, done},
};
use crate::{
    Code, Ending, Error, Result,
    engine::{Engine, state::Frames},
    park::block_on,
    protocol::{OperationId, PublicationId, Published, Slot, Started},
};

/// A published version. It stays published if this is dropped, until it
/// [ends by itself](crate::PublishOptions), its step ends or the worker closes.
pub struct Publication(Kind);

enum Kind {
    Worker(Arc<Engine>, PublicationId, PublicationEnd),
    Manual(Box<dyn FnOnce(Option<Duration>) -> Handle<()> + Send + Sync>),
}

impl Publication {
    /// A publication that is withdrawn by calling `withdraw`, and ends in no other way: for mocks
    /// and wrappers of [`RemoteRendezvous`](crate::RemoteRendezvous).
    pub fn new(
        withdraw: impl FnOnce(Option<Duration>) -> Handle<()> + Send + Sync + 'static,
    ) -> Self {
        Self(Kind::Manual(Box::new(withdraw)))
    }

    pub(super) fn of_worker(
        engine: Arc<Engine>,
        Published { id, slot, ending }: Published,
    ) -> Self {
        Self(Kind::Worker(engine, id, PublicationEnd { slot, ending }))
    }

    /// Makes the version `NotFound` from now on. Readers that have started may finish within
    /// `timeout`, and then fail. Once the result is there, the value may be changed.
    pub fn withdraw(self, timeout: Option<Duration>) -> Handle<()> {
        match self.0 {
            Kind::Manual(withdraw) => withdraw(timeout),
            Kind::Worker(engine, id, PublicationEnd { slot, .. }) => {
                engine.with(|machine| machine.withdraw(id, timeout));
                let started = Started { id: OperationId::Publication(id), slot };
                Handle::new(engine, started, Frames::Nowhere, OnDrop::CarryOn, done)
            }
        }
    }

    /// Has its lease run anew from now. With `lease`, that is its length from here on.
    ///
    /// # Errors
    /// `NotFound` if it is no longer published, and `Unimplemented` for one from [`new`](Self::new).
    pub fn renew(&self, lease: Option<Duration>) -> Result<()> {
        let Kind::Worker(engine, id, _) = &self.0 else { return Err(manual()) };
        engine.with(|machine| machine.renew(*id, lease))
    }

    /// Its end, to wait for. That ends nothing itself.
    ///
    /// # Errors
    /// `Unimplemented` for one from [`new`](Self::new).
    pub fn end(&self) -> Result<PublicationEnd> {
        if let Kind::Worker(.., end) = &self.0 { Ok(end.clone()) } else { Err(manual()) }
    }
}

fn manual() -> Error {
    Error::new(Code::Unimplemented, "this publication has no worker behind it")
}

impl fmt::Debug for Publication {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Publication")
    }
}

/// The moment from which a publication's value may be changed. Await it, or [`wait`](Self::wait).
///
/// # Cancel safety
/// Dropping it changes nothing.
#[derive(Clone)]
pub struct PublicationEnd {
    slot: Arc<Slot>,
    ending: Arc<OnceLock<Ending>>,
}

impl PublicationEnd {
    /// Why the publication has ended, if it has.
    pub fn get(&self) -> Option<Ending> {
        self.slot.is_done().then(|| self.ending.get().copied())?
    }

    /// Blocks this thread until it ends.
    pub fn wait(self) -> Ending {
        block_on(self)
    }
}

impl Future for PublicationEnd {
    type Output = Ending;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Ending> {
        self.slot.poll_done(cx).map(|()| self.get().unwrap_or(Ending::Withdrawn))
    }
}

impl fmt::Debug for PublicationEnd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PublicationEnd").field(&self.get()).finish()
    }
}
