//! A value that an inbox has shown.
#![expect(clippy::too_many_arguments, reason = "they are keyword arguments")]

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::{PyTraverseError, PyVisit, prelude::*, sync::PyOnceLock, types::PyString};
use tensorlane::{Code, Error, Spec};

use crate::{
    arguments::{CudaStream, Seconds},
    deferred::ReleaseOnDrop,
    device::Device,
    error::Result,
    fork::Owned,
    handle::Kind,
    like::Like,
    transfer::{Mode, Request, Target},
    value,
    worker::Worker,
};

/// A value that a peer has sent, from `Worker.incoming`: `accept` or `reject` it.
///
/// Dropping it, or `close`, consumes nothing, and the value is then offered again.
#[pyclass(frozen, weakref, module = "tensorlane")]
pub(crate) struct Offer {
    /// `None` once it is closed.
    open: Owned<Mutex<Option<Arc<tensorlane::Offer>>>>,
    worker: Py<Worker>,
    /// The sender.
    #[pyo3(get)]
    peer: Py<PyString>,
    /// The name that it was sent under.
    #[pyo3(get)]
    name: Py<PyString>,
    /// The step that it was sent in.
    #[pyo3(get)]
    step: u64,
    spec: Spec,
    structure: PyOnceLock<Py<PyAny>>,
    _release: ReleaseOnDrop,
}

impl Offer {
    pub(crate) fn new(offer: Arc<tensorlane::Offer>, worker: &Bound<'_, Worker>) -> Self {
        let text = |text: &str| PyString::new(worker.py(), text).unbind();
        Self {
            worker: worker.clone().unbind(),
            peer: text(&offer.peer().to_string()),
            name: text(offer.name()),
            step: offer.step(),
            spec: offer.spec().clone(),
            structure: PyOnceLock::new(),
            open: Owned::new(Mutex::new(Some(offer))),
            _release: ReleaseOnDrop,
        }
    }

    fn open(&self) -> tensorlane::Result<Arc<tensorlane::Offer>> {
        let closed = || Error::new(Code::FailedPrecondition, "the offer has been closed");
        self.open.get()?.lock().clone().ok_or_else(closed)
    }
}

#[pymethods]
impl Offer {
    /// The value's lists, dicts, metadata and plain values, with a `TensorSpec` for each tensor.
    #[getter]
    fn structure(&self, py: Python<'_>) -> Result<&Py<PyAny>> {
        crate::exit::guard_thread();
        self.structure
            .get_or_try_init(py, || value::spec_to_python(py, &self.spec).map(Bound::unbind))
    }

    /// The bytes of all its tensors.
    #[getter]
    fn nbytes(&self) -> usize {
        self.spec.nbytes()
    }

    /// Starts to receive this value, as `start_recv` does. Keep the handle: dropping it cancels.
    ///
    /// If that fails it consumes nothing: the value is offered again, and this offer can still accept
    /// or reject it.
    #[pyo3(signature = (out=None, device=None, timeout=None, *, like=None, stream=None, mapped=false))]
    fn accept<'py>(
        &self,
        py: Python<'py>,
        out: Option<&Bound<'py, PyAny>>,
        device: Option<Device>,
        timeout: Option<Seconds>,
        like: Option<Like>,
        stream: Option<CudaStream>,
        mapped: bool,
    ) -> Result<Bound<'py, PyAny>> {
        let (_release, offer) = (ReleaseOnDrop, self.open()?);
        let target = Target { out, device, like, stream, mapped, ..Target::default() };
        let (worker, peer, name) = (self.worker.bind(py), self.peer.bind(py), self.name.bind(py));
        let (kind, peer, step) = (Kind::Recv, Some(peer), Some(self.step));
        Request { kind, worker, peer, name, step, timeout, target }
            .post(offer.accept(), Mode::Start)
    }

    /// Discards the value. Its delivery fails with `Aborted` and this reason, as not delivered.
    ///
    /// It returns False if the sender will not hear that: it has gone, has taken the value back, or
    /// was told of success by an accept that had ended when it was dropped.
    #[pyo3(signature = (reason="no reason was given"))]
    fn reject(&self, reason: &str) -> Result<bool> {
        let _release = ReleaseOnDrop;
        Ok(self.open()?.reject(Error::new(Code::Aborted, reason))?)
    }

    /// Does what dropping it does: unless it has been accepted or rejected, it is offered again.
    fn close(&self) {
        let _release = ReleaseOnDrop;
        drop(self.open.get().map(|open| open.lock().take()));
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> std::result::Result<(), PyTraverseError> {
        visit.call(&self.worker)
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        let Self { name, peer, step, spec, .. } = self;
        format!(
            "<tensorlane.Offer {:?} from {} in step {step}: {spec}>",
            name.bind(py),
            peer.bind(py)
        )
    }
}
