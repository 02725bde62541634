//! The bulk path: pieces sent by rendezvous, on a worker of their own.
//!
//! The receiver's descriptor says where its runs end, and the sender cuts the value into pieces
//! that are one run on both sides where it can. Each is offered by an active message, and the
//! receiver names the memory for it only then.
//!
//! A destination is fenced in one of two ways. If UCX is given its address, this side reads the
//! piece, and a cancel waits for those few reads, or closes the worker if they stall. Otherwise it
//! is [packed](crate::ucp::Memory::packed), and a cancel takes it back at once.

pub(crate) mod cuts;
mod driver;

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::future::OptionFuture;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{
    runtime::Handle,
    sync::{mpsc, oneshot},
};
use tokio_util::task::AbortOnDropHandle;
use transport_core::{
    Buffer, Code, Error, Region, Result, async_trait,
    transport::{Direction, Exposure, Inbound, MemoryManager, Pushed},
};

use self::{
    cuts::Cuts,
    driver::{Command, Driver, Job},
};
use crate::{broken, shared_worker::SharedWorker, ucp::Registrar};

/// A run gets a message to itself from this length on, if that saves a copy on both sides, or if
/// it saves only the sender's.
const LONG_RUN_IF_READ: usize = 16 << 10;
const LONG_RUN_IF_SENT: usize = 128 << 10;

type Ticket = [u8; 8];

#[derive(Serialize, Deserialize)]
struct Descriptor {
    ticket: Ticket,
    cuts: Cuts,
}

/// How UCX moves pieces between two workers.
#[derive(Clone, Copy)]
pub(crate) struct Protocols {
    /// Whether it never has a sender write into its receiver.
    pub(crate) fenced: bool,
    /// Whether, besides that, receivers can read the sender's host memory.
    pub(crate) reads: bool,
}

/// How the driver task fails one destination, and not the link: device memory that cannot be registered
/// cannot be packed either.
#[derive(Clone, Default)]
struct Refusals(Arc<Mutex<HashMap<Ticket, oneshot::Sender<Error>>>>);

impl Refusals {
    fn watch(&self, ticket: Ticket) -> oneshot::Receiver<Error> {
        let ((report, refusal), mut watched) = (oneshot::channel(), self.0.lock());
        watched.retain(|_, report| !report.is_closed());
        watched.insert(ticket, report);
        refusal
    }

    fn report(&self, ticket: Ticket, error: Error) {
        self.0.lock().remove(&ticket).map(|report| report.send(error));
    }
}

pub(crate) struct Bulk {
    /// Set on a fabric, where memory has to be registered.
    registrar: Option<Arc<Registrar>>,
    protocols: Protocols,
    inbound: Inbound,
    refusals: Refusals,
    commands: mpsc::UnboundedSender<Command>,
    next_job: AtomicU64,
    _driver: AbortOnDropHandle<()>,
}

impl Bulk {
    pub(crate) fn start(
        registrar: Option<Arc<Registrar>>,
        shared_worker: SharedWorker,
        protocols: Protocols,
        spin: Duration,
        runtime: &Handle,
    ) -> Self {
        let (inbound, (commands, queue)) = (Inbound::default(), mpsc::unbounded_channel());
        let refusals = Refusals::default();
        let (driver, failing) = (
            Driver::new(inbound.clone(), refusals.clone(), protocols.reads, registrar.clone()),
            inbound.clone(),
        );
        let _driver = AbortOnDropHandle::new(runtime.spawn(async move {
            let Err(error) = driver.run(shared_worker, queue, spin).await;
            failing.fail(broken(error.message()));
        }));
        Self {
            registrar,
            protocols,
            inbound,
            refusals,
            commands,
            next_job: AtomicU64::new(0),
            _driver,
        }
    }

    fn long_run(&self) -> usize {
        if self.protocols.reads { LONG_RUN_IF_READ } else { LONG_RUN_IF_SENT }
    }

    fn on_drop(&self, command: Command) -> OnDrop {
        OnDrop(Some(command), self.commands.clone())
    }
}

#[async_trait]
impl MemoryManager for Bulk {
    fn direction(&self) -> Direction {
        Direction::Push
    }

    async fn failure(&self) -> Error {
        self.inbound.failure().await
    }

    fn register(&self, buffer: &Buffer) -> Result<()> {
        self.registrar.iter().try_for_each(|registrar| registrar.register_pool(buffer))
    }

    async fn admit(&self, region: &Region) -> Result<()> {
        let refuse = |why: &str| Err(Error::new(Code::FailedPrecondition, why));
        if region.is_host() {
            Ok(())
        } else if !self.protocols.fenced {
            refuse("UCX_RNDV_SCHEME lets a sender write, which its receiver cannot stop")
        } else if region.mean_run_len() < LONG_RUN_IF_READ.min(region.len()) {
            refuse("its runs are too short for UCX to move one by one")
        } else {
            Ok(())
        }
    }

    async fn expose(&self, region: Region) -> Result<Box<dyn Exposure>> {
        let cuts = match self.protocols.reads || !region.is_host() {
            true => Cuts::of(&region, self.long_run()),
            false => Cuts::default(),
        };
        let on_device = !region.is_host();
        let inner = self.inbound.expose(region)?;
        let ticket = inner.descriptor().try_into().map_err(broken)?;
        let descriptor = postcard::to_stdvec(&Descriptor { ticket, cuts }).map_err(broken)?;
        let refusal = on_device.then(|| self.refusals.watch(ticket));
        let revoke = self.on_drop(Command::Revoke(ticket));
        Ok(Box::new(Exposed { inner, descriptor, refusal, revoke }))
    }

    async fn push(&self, descriptor: &[u8], offset: usize, src: Region, _: bool) -> Result<Pushed> {
        let Descriptor { ticket, cuts } =
            postcard::from_bytes(descriptor).map_err(Error::protocol)?;
        let (id, (done, outcome)) = (self.next_job.fetch_add(1, Relaxed), oneshot::channel());
        let cuts = [Cuts::of(&src, self.long_run()), cuts];
        let _ = self.commands.send(Command::Push(id, Job::new(ticket, offset, src, cuts, done)));
        let mut abandon = self.on_drop(Command::Abandon(id));
        match outcome.await {
            Ok(outcome) => outcome.inspect(|()| abandon.0 = None).map(|()| Pushed::Copied),
            Err(_) => Err(self.failure().await),
        }
    }
}

struct OnDrop(Option<Command>, mpsc::UnboundedSender<Command>);

impl Drop for OnDrop {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|command| _ = self.1.send(command));
    }
}

struct Exposed {
    inner: Box<dyn Exposure>,
    descriptor: Vec<u8>,
    refusal: Option<oneshot::Receiver<Error>>,
    // Declared after `inner`, so that no new piece can land once the driver task gets it.
    revoke: OnDrop,
}

#[async_trait]
impl Exposure for Exposed {
    fn descriptor(&self) -> &[u8] {
        &self.descriptor
    }

    async fn filled(&mut self) -> Result<()> {
        let refusal = self.refusal.as_mut().filter(|it| !it.is_terminated());
        tokio::select! {
            filled = self.inner.filled() => filled.inspect(|()| self.revoke.0 = None),
            Some(Ok(error)) = OptionFuture::from(refusal) => Err(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use transport_core::{DType, Tensor};

    use super::*;

    #[test]
    fn a_descriptor_keeps_its_bytes_on_the_wire() {
        let region = Region::source(Tensor::zeros(DType::U8, &[1024]).unwrap()).unwrap();
        let descriptor = Descriptor { ticket: [7; 8], cuts: Cuts::of(&region, 1) };
        assert_eq!(
            postcard::to_stdvec(&descriptor).unwrap(),
            [&[7; 8][..], &[1, 0x80, 8, 1]].concat()
        );
    }
}
