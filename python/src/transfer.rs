//! Receives and fetches: from a call's arguments to its result or its handle.

use pyo3::{prelude::*, types::PyString};
use tensorlane::{Code, Receive};

use crate::{
    arguments::{CudaStream, Seconds},
    deferred::ReleaseOnDrop,
    destinations::Destinations,
    device::Device,
    error::{Fault, Result},
    handle::{Call, Handle, Kind},
    import,
    operation::{Operation, Outcome, abandon},
    select, wait,
    worker::Worker,
};

/// What a receive or a fetch was called with.
pub(crate) struct Request<'a, 'py> {
    pub(crate) kind: Kind,
    pub(crate) worker: &'a Bound<'py, Worker>,
    pub(crate) peer: Option<&'a Bound<'py, PyString>>,
    pub(crate) name: &'a Bound<'py, PyString>,
    /// `None` for the latest.
    pub(crate) step: Option<u64>,
    pub(crate) timeout: Option<Seconds>,
    pub(crate) target: Target<'a, 'py>,
}

/// Where the value goes.
#[derive(Default)]
pub(crate) struct Target<'a, 'py> {
    pub(crate) select: Option<&'a Bound<'py, PyAny>>,
    pub(crate) out: Option<&'a Bound<'py, PyAny>>,
    pub(crate) device: Option<Device>,
    pub(crate) stream: Option<CudaStream>,
    pub(crate) mapped: bool,
}

/// Whether a call returns the result or a handle.
#[derive(Clone, Copy)]
pub(crate) enum Mode {
    Block,
    Start,
}

impl<'py> Request<'_, 'py> {
    #[inline]
    pub(crate) fn run(self, mode: Mode) -> Result<Bound<'py, PyAny>> {
        let (_release, name) = (ReleaseOnDrop, self.worker.get().limits.name.text(self.name)?);
        let worker = self.worker.get().in_step(self.step.unwrap_or(0))?;
        let Some(peer) = self.peer else { return self.post(worker.recv_any(name), mode) };
        let peer = peer.to_str()?;
        match (self.kind, self.step) {
            (Kind::Fetch, Some(_)) => self.post(worker.fetch(peer, name), mode),
            (Kind::Fetch, None) => self.post(worker.fetch_latest(peer, name), mode),
            (Kind::Describe, Some(_)) => self.post(worker.describe(peer, name), mode),
            (Kind::Describe, None) => self.post(worker.describe_latest(peer, name), mode),
            _ => self.post(worker.recv(peer, name), mode),
        }
    }

    #[inline]
    fn post<T: Into<Outcome> + 'static>(
        self,
        mut receive: Receive<T>,
        mode: Mode,
    ) -> Result<Bound<'py, PyAny>> {
        let Self { kind, worker, peer, name, step, timeout, target } = self;
        let (py, Target { select, out, device, stream, mapped }) = (worker.py(), target);
        let (limits, mut destinations) = (&worker.get().limits, Destinations::default());
        if let Some(select) = select {
            let select = select::parse(select, limits).map_err(|it| it.context("`select`"))?;
            receive = receive.select(select);
        }
        if let Some(out) = out {
            let out = import::out(out, limits, stream, &mut destinations);
            receive = receive.out(out.map_err(|fault| fault.context("`out`"))?);
        }
        if let Some(Device(device)) = device {
            receive = receive.device(device);
        }
        if let Some(Seconds(timeout)) = timeout {
            receive = receive.timeout(timeout);
        }
        let mut pending = if mapped { receive.mapped() } else { receive }.start()?;
        if let Mode::Start = mode {
            let (worker, name) = (worker.clone().unbind(), name.clone().unbind());
            let (peer, out) = (peer.cloned().map(Bound::unbind), out.cloned().map(Bound::unbind));
            destinations.mark_changed(py)?;
            let call = Call { kind, worker, peer, name, step, out };
            let handle = Handle::new(pending, call).writing_to(destinations);
            return Ok(Bound::new(py, handle)?.into_any());
        }
        pending.mark_awaited();
        if !pending.is_done() {
            let waited = wait::until(py, None, |cx| pending.poll_ended(cx)).map_err(Fault::from);
            if let Err(fault) = waited.and_then(|_| Ok(destinations.check(py)?)) {
                abandon(py, Box::new(pending));
                destinations.mark_changed(py)?;
                return Err(fault);
            }
        }
        let outcome = Operation::take(&mut pending);
        if may_have_written(&outcome) {
            destinations.mark_changed(py)?;
        }
        outcome?.to_python(py, step, out)
    }
}

#[inline]
fn may_have_written(outcome: &tensorlane::Result<Outcome>) -> bool {
    match outcome {
        Ok(Outcome::Value(value) | Outcome::FromPeer(_, value) | Outcome::Latest(_, value)) => {
            !value.is_dead()
        }
        Ok(_) => false,
        Err(error) => error.code() != Code::InvalidArgument,
    }
}
