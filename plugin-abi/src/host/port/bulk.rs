//! The bulk path of a plugin's link.

use std::{ffi::c_void, sync::Arc};

use tokio::sync::mpsc;
use transport_core::{
    Buffer, Error, Region, Result, async_trait,
    transport::{Direction, Exposure, MemoryManager, Pushed, blocking},
};

use super::{Port, present};
use crate::{
    abi::*,
    host::region::{Lent, describe},
    marshal::{MAX_RUNS, checked, to_error},
};

/// An event's kind and bytes.
type Report = Result<(u32, Vec<u8>)>;

/// The memory that the plugin may touch, and who waits to hear of it.
pub(super) struct Running {
    _region: Lent,
    reports: mpsc::Sender<Report>,
}

impl Running {
    pub(super) fn report(&self, event: &tl_event, bytes: &[u8]) {
        let _ = self.reports.try_send(match event.status {
            TL_OK => Ok((event.kind, bytes.to_vec())),
            status => Err(to_error(status, String::from_utf8_lossy(bytes).into_owned())),
        });
    }
}

/// Dropping this releases the operation. Its memory stays in the port until the plugin lets go.
struct Operation {
    port: Arc<Port>,
    op: u64,
    reports: mpsc::Receiver<Report>,
    descriptor: Option<Vec<u8>>,
    is_source: bool,
}

impl Port {
    /// Starts an operation on `region`. `call` runs under the link's lock, and may give a descriptor.
    fn begin(
        &self,
        region: Region,
        call: impl FnOnce(*mut c_void, u64, *const tl_region, *mut tl_text) -> (tl_status, Vec<u8>),
    ) -> Result<Operation> {
        let (port, is_source) = (present(self.me.upgrade())?, !region.is_writable());
        let region = Lent::new(region, &self.functions.instance)?;
        // An operation has two events at the most, and then its release.
        let (mut state, (sender, reports), mut text) =
            (self.state.lock(), mpsc::channel(2), tl_text::EMPTY);
        state.next_op += 1;
        let op = state.next_op;
        let descriptor = match call(state.handle.clone()?, op, region.raw(), &raw mut text) {
            (TL_OK, descriptor) => Some(descriptor),
            (TL_AGAIN, _) => None,
            (status, _) => return Err(to_error(status, text.read())),
        };
        state.operations.insert(op, Running { _region: region, reports: sender });
        self.wake_poller.notify_one();
        Ok(Operation { port, op, reports, descriptor, is_source })
    }

    /// Refuses what the header promises that a plugin never gets, since any safe code can call here.
    fn check(&self, region: &Region, must_be_writable: bool, most_runs: usize) -> Result<()> {
        let may_have_more = region.len() / region.mean_run_len().max(1) > most_runs;
        if region.is_empty()
            || region.is_writable() != must_be_writable
            || may_have_more && region.runs().nth(most_runs).is_some()
        {
            let role = if must_be_writable { "destination" } else { "source" };
            return Err(Error::invalid(format!("it takes a {role} of 1 to {most_runs} runs here")));
        }
        let mut rest = region.clone();
        while !rest.is_host()
            && let Some((device, len)) = rest.first_device()
        {
            if !device.is_host() {
                self.functions.check_reach(device)?;
            }
            rest = rest.slice(len..rest.len());
        }
        Ok(())
    }

    /// A link that has closed refuses nothing: the transfer fails, and starts over on the next.
    fn refusal(&self, why: Error) -> Result<()> {
        if self.state.lock().handle.is_ok() { Err(why) } else { Ok(()) }
    }

    /// Asks about `region`, in as many parts as it takes to describe it.
    async fn ask(&self, descriptor: Option<&[u8]>, region: &Region) -> Result<()> {
        let Some(admit) = self.functions.admit else { return Ok(()) };
        let mut rest = region.clone();
        while !rest.is_empty() {
            let len = rest.runs().take(MAX_RUNS).map(|run| run.len).sum();
            let part = rest.slice(0..len);
            let mut operation = self.begin(part, |link, op, region, error| {
                let descriptor = descriptor.map(tl_bytes::of);
                let descriptor = descriptor.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
                // SAFETY: `begin` passes an open link under its lock, and keeps the region.
                (unsafe { admit(link, op, descriptor, region, error) }, Vec::new())
            })?;
            operation.next(&[TL_EVENT_DONE]).await?;
            rest = rest.slice(len..rest.len());
        }
        Ok(())
    }

    async fn transfer(
        &self,
        descriptor: &[u8],
        offset: usize,
        region: Region,
        may_lend: bool,
    ) -> Result<Pushed> {
        let transfer = present(self.functions.transfer)?;
        self.check(&region, self.direction() == Direction::Pull, self.max_runs)?;
        let mut operation = self.begin(region, |link, op, region, error| {
            let (descriptor, offset) = (tl_bytes::of(descriptor), offset as u64);
            // SAFETY: `begin` passes an open link under its lock, and keeps the region.
            (
                unsafe { transfer(link, op, descriptor, offset, region, may_lend.into(), error) },
                Vec::new(),
            )
        })?;
        let (kind, _) = operation.next(&[TL_EVENT_DONE, TL_EVENT_LENT]).await?;
        Ok(if kind == TL_EVENT_LENT { Pushed::Lent } else { Pushed::Copied })
    }
}

#[async_trait]
impl MemoryManager for Port {
    fn direction(&self) -> Direction {
        self.direction.unwrap_or(Direction::Push)
    }

    fn max_runs(&self) -> usize {
        self.max_runs
    }

    fn max_staged(&self) -> usize {
        self.max_staged
    }

    fn exposes_ahead(&self) -> bool {
        self.flags & TL_LINK_EXPOSES_AHEAD != 0
    }

    fn mixes_types(&self) -> bool {
        self.flags & TL_LINK_ONE_TYPE == 0
    }

    fn register(&self, buffer: &Buffer) -> Result<()> {
        let _open = self.registering.read();
        let link = self.state.lock().handle.clone();
        // The link that replaces a closed one copes with memory that it has not seen.
        let (Ok(link), Some(register)) = (link, self.functions.register_buffer) else {
            return Ok(());
        };
        if !buffer.device().is_host() {
            self.functions.check_reach(buffer.device())?;
        }
        let described = describe(buffer, &self.functions.instance)?;
        // SAFETY: the link is not closed while we hold `registering`, and the buffer outlives the call.
        checked(|error| unsafe { register(link, &raw const described, error) })
    }

    async fn admit(&self, region: &Region) -> Result<()> {
        self.ask(None, region).await.or_else(|why| self.refusal(why))
    }

    async fn admit_exposed(&self, descriptor: &[u8], local: &Region) -> Result<()> {
        self.ask(Some(descriptor), local).await.or_else(|why| self.refusal(why))
    }

    async fn recall(&self) {
        let Some((recall, port)) = self.functions.recall.zip(self.me.upgrade()) else { return };
        let recalled = blocking(&self.bulk, move || {
            let _open = port.registering.read();
            let link = port.state.lock().handle.clone()?;
            // SAFETY: the link is not closed while we hold `registering`.
            unsafe { recall(link) };
            Ok(())
        });
        // A link that has closed sends nothing more.
        let _ = recalled.await;
    }

    async fn failure(&self) -> Error {
        self.failure.wait().await
    }

    async fn expose(&self, region: Region) -> Result<Box<dyn Exposure>> {
        let expose = present(self.functions.expose)?;
        self.check(&region, self.direction() == Direction::Push, self.max_runs)?;
        let mut operation = self.begin(region, |link, op, region, error| {
            let mut descriptor = tl_bytes::EMPTY;
            // SAFETY: as in `transfer`. The descriptor is valid while we have the lock.
            unsafe {
                let status = expose(link, op, region, &raw mut descriptor, error);
                (status, if status == TL_OK { descriptor.get().to_vec() } else { Vec::new() })
            }
        })?;
        if operation.descriptor.is_none() {
            operation.descriptor = Some(operation.next(&[TL_EVENT_EXPOSED]).await?.1);
        }
        Ok(Box::new(operation))
    }

    async fn pull(&self, descriptor: &[u8], offset: usize, dst: Region) -> Result<()> {
        self.transfer(descriptor, offset, dst, false).await.map(drop)
    }

    async fn push(
        &self,
        descriptor: &[u8],
        offset: usize,
        src: Region,
        may_lend: bool,
    ) -> Result<Pushed> {
        self.transfer(descriptor, offset, src, may_lend).await
    }
}

fn closed() -> Error {
    Error::unavailable("the plugin's link closed")
}

impl Operation {
    async fn next(&mut self, expected: &[u32]) -> Report {
        match self.reports.recv().await.ok_or_else(closed)?? {
            (kind, _) if !expected.contains(&kind) => {
                Err(to_error(TL_INTERNAL, format!("the plugin reported event {kind} out of turn")))
            }
            report => Ok(report),
        }
    }
}

#[async_trait]
impl Exposure for Operation {
    fn descriptor(&self) -> &[u8] {
        self.descriptor.as_deref().unwrap_or_default()
    }

    fn pulled(&mut self) -> Result<()> {
        let Some(pulled) = self.port.functions.pulled.filter(|_| self.is_source) else {
            return Ok(());
        };
        let state = self.port.state.lock();
        let link = state.handle.clone()?;
        // SAFETY: the link is open, we have its lock, and the operation is not released.
        checked(|error| unsafe { pulled(link, self.op, error) })
    }

    async fn filled(&mut self) -> Result<()> {
        self.next(&[TL_EVENT_DONE]).await.map(drop)
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        let mut state = self.port.state.lock();
        let (Ok(link), Some(release)) = (&state.handle, self.port.functions.release) else {
            return;
        };
        // SAFETY: the link is open, we have its lock, and this operation is released only here.
        let status = unsafe { release(*link, self.op) };
        let released = if status == TL_OK { state.operations.remove(&self.op) } else { None };
        drop((state, released));
        match status {
            TL_OK | TL_AGAIN => self.port.wake_poller.notify_one(),
            // Closing is the one fence that is left.
            status => self.port.close(&to_error(status, String::new())),
        }
    }
}
