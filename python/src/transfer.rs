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
    like::Like,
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

/// What is wanted, and where it goes.
#[derive(Default)]
pub(crate) struct Target<'a, 'py> {
    pub(crate) select: Option<&'a Bound<'py, PyAny>>,
    pub(crate) out: Option<&'a Bound<'py, PyAny>>,
    pub(crate) device: Option<Device>,
    pub(crate) like: Option<Like>,
    pub(crate) stream: Option<CudaStream>,
    pub(crate) mapped: bool,
    /// What a fetch is not to do.
    pub(crate) no_wait: bool,
    pub(crate) no_release: bool,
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
        let peer = match (self.peer, self.kind) {
            (Some(peer), _) => peer.to_str()?,
            (None, Kind::Offer) => return self.post(worker.incoming(name), mode),
            (None, _) => return self.post(worker.recv_any(name), mode),
        };
        match (self.kind, self.step) {
            (Kind::Fetch, Some(_)) => self.post(worker.fetch(peer, name), mode),
            (Kind::Fetch, None) => self.post(worker.fetch_latest(peer, name), mode),
            (Kind::Describe, Some(_)) => self.post(worker.describe(peer, name), mode),
            (Kind::Describe, None) => self.post(worker.describe_latest(peer, name), mode),
            (Kind::Release, _) => self.post(worker.release(peer, name), mode),
            (Kind::Renew, _) => self.post(worker.renew(peer, name), mode),
            _ => self.post(worker.recv(peer, name), mode),
        }
    }

    #[inline]
    pub(crate) fn post<T: Into<Outcome> + 'static>(
        self,
        mut receive: Receive<T>,
        mode: Mode,
    ) -> Result<Bound<'py, PyAny>> {
        let Self { kind, worker, peer, name, step, timeout, target } = self;
        let Target { select, out, device, like, stream, mapped, no_wait, no_release } = target;
        let py = worker.py();
        let (limits, mut destinations) = (&worker.get().limits, Destinations::default());
        if let Some(select) = select {
            let select = select::parse(select, limits).map_err(|it| it.context("`select`"))?;
            receive = receive.select(select);
        }
        if let Some(out) = out {
            let out = import::out(out, limits, stream, &mut destinations);
            receive = receive.out(out.map_err(|fault| fault.context("`out`"))?);
        }
        if let (Some(like), None) = (like, out) {
            receive = like.restrict(py, receive, (device.as_ref().map(|it| &it.0), mapped))?;
        }
        if no_wait {
            receive = receive.without_waiting();
        }
        if no_release {
            receive = receive.without_release();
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
            let call = Call { kind, worker, peer, name, step, out, like };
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
        outcome?.to_python(worker, step, (out, like))
    }
}

#[inline]
fn may_have_written(outcome: &tensorlane::Result<Outcome>) -> bool {
    match outcome {
        Ok(Outcome::Value(value) | Outcome::FromPeer(_, value) | Outcome::Latest(_, value)) => {
            value.tensors().next().is_some()
        }
        Ok(_) => false,
        Err(error) => error.code() != Code::InvalidArgument,
    }
}
