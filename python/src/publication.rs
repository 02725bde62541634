//! A published version.

use std::{
    mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use parking_lot::Mutex;
use pyo3::{
    PyTraverseError, PyVisit,
    prelude::*,
    types::{PyBool, PyString},
};
use tensorlane::{Code, Ending, Error, PublicationEnd, ToWorkerName};

use crate::{
    arguments::Seconds,
    deferred,
    error::{Result, in_argument, invalid},
    exit,
    fork::Owned,
    handle::{Call, Handle, Kind},
    operation::{Operation, Outcome},
    worker::Worker,
};

/// A published version. It stays published until it ends by itself, is withdrawn, its step ends or
/// its worker closes, even if this is dropped. As a context manager, it withdraws on the way out.
#[pyclass(frozen, weakref, module = "tensorlane")]
pub(crate) struct Publication {
    stage: Owned<Withdrawal>,
    end: Owned<PublicationEnd>,
    worker: Py<Worker>,
    /// The name that readers fetch.
    #[pyo3(get)]
    name: Py<PyString>,
    /// The version.
    #[pyo3(get)]
    step: u64,
}

/// Shared by all the handles that withdraw one publication.
#[derive(Clone)]
struct Withdrawal(Arc<Mutex<Stage>>);

enum Stage {
    Published(tensorlane::Publication),
    Withdrawing(tensorlane::Handle<()>),
    Changing,
}

impl Operation for Withdrawal {
    fn poll_ended(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        match &mut *self.0.lock() {
            Stage::Withdrawing(pending) => pending.poll_ended(cx),
            _ => Poll::Pending,
        }
    }

    fn is_done(&self) -> bool {
        matches!(&*self.0.lock(), Stage::Withdrawing(pending) if pending.is_done())
    }

    fn cancel(&self) {
        if let Stage::Withdrawing(pending) = &*self.0.lock() {
            pending.cancel();
        }
    }

    /// A withdrawal cannot fail: its deadline and a cancel fail the readers.
    fn take(&mut self) -> tensorlane::Result<Outcome> {
        Ok(Outcome::Done)
    }
}

/// The wait for a publication's end, and whether that wait has been cancelled.
struct EndWait(PublicationEnd, Mutex<(bool, Vec<Waker>)>);

impl Operation for EndWait {
    fn poll_ended(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let (is_cancelled, wakers) = self.1.get_mut();
        if *is_cancelled {
            return Poll::Ready(());
        }
        if !wakers.iter().any(|known| known.will_wake(cx.waker())) {
            wakers.push(cx.waker().clone());
        }
        Pin::new(&mut self.0).poll(cx).map(drop)
    }

    fn is_done(&self) -> bool {
        self.1.lock().0 || self.0.get().is_some()
    }

    fn cancel(&self) {
        mem::replace(&mut *self.1.lock(), (true, Vec::new())).1.into_iter().for_each(Waker::wake);
    }

    fn take(&mut self) -> tensorlane::Result<Outcome> {
        let cancelled = || Error::new(Code::Cancelled, "the wait was cancelled");
        self.0.get().map(Outcome::Ended).ok_or_else(cancelled)
    }
}

pub(crate) fn word_for(ending: Ending) -> &'static str {
    match ending {
        Ending::Read => "read",
        Ending::Expired => "expired",
        _ => "withdrawn",
    }
}

/// A number of workers, or their names.
pub(crate) struct Readers(pub(crate) tensorlane::Readers);

impl FromPyObject<'_, '_> for Readers {
    type Error = PyErr;

    fn extract(readers: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        exit::guard_thread();
        const USAGE: &str = "`readers` is a number of workers, or a list of their names";
        if readers.is_instance_of::<PyBool>() || readers.is_instance_of::<PyString>() {
            return Ok(invalid(format!("{USAGE}, not {readers:?}"))?);
        }
        if let Ok(count) = readers.extract() {
            return Ok(Self(tensorlane::Readers::Count(count)));
        }
        let wrong = |cause| in_argument(readers.py(), USAGE, cause);
        let name = |item: PyResult<Bound<'_, PyAny>>| {
            Ok(item
                .and_then(|it| it.extract::<String>())
                .map_err(wrong)?
                .as_str()
                .to_worker_name()?)
        };
        let names = readers.try_iter().map_err(wrong)?.map(name).collect::<Result<_>>()?;
        Ok(Self(tensorlane::Readers::Named(names)))
    }
}

impl Publication {
    pub(crate) fn new(
        publication: tensorlane::Publication,
        worker: Py<Worker>,
        name: Py<PyString>,
        step: u64,
    ) -> Result<Self> {
        let end = Owned::new(publication.end()?);
        let stage = Withdrawal(Arc::new(Mutex::new(Stage::Published(publication))));
        Ok(Self { stage: Owned::new(stage), end, worker, name, step })
    }

    fn handle(&self, py: Python<'_>, kind: Kind, operation: impl Operation) -> Handle {
        let (worker, name) = (self.worker.clone_ref(py), self.name.clone_ref(py));
        let (peer, step, out, like) = (None, Some(self.step), None, None);
        Handle::new(operation, Call { kind, worker, peer, name, step, out, like })
    }
}

#[pymethods]
impl Publication {
    /// Makes the version `NotFound` from now on, and blocks until the value may be changed.
    ///
    /// Readers that have started may finish within `timeout` seconds, and then fail. It may be
    /// called again, to wait or to shorten that time.
    #[pyo3(signature = (timeout=None))]
    fn withdraw(&self, py: Python<'_>, timeout: Option<Seconds>) -> Result<()> {
        self.start_withdraw(py, timeout)?.wait(py, None).map(drop)
    }

    /// Like `withdraw`, but returns a handle at once. Cancelling that fails the readers.
    #[pyo3(signature = (timeout=None))]
    fn start_withdraw(&self, py: Python<'_>, timeout: Option<Seconds>) -> Result<Handle> {
        let (withdrawal, timeout) = (self.stage.get()?, timeout.map(|it| it.0));
        let mut stage = withdrawal.0.lock();
        *stage = match (mem::replace(&mut *stage, Stage::Changing), timeout) {
            (Stage::Published(it), _) => Stage::Withdrawing(it.withdraw(timeout)),
            (Stage::Withdrawing(it), Some(timeout)) => Stage::Withdrawing(it.timeout(timeout)),
            (unchanged, _) => unchanged,
        };
        drop(stage);
        Ok(self.handle(py, Kind::Withdraw, withdrawal.clone()))
    }

    /// `None` until the value may be changed, and then why: "read", "expired" or "withdrawn".
    #[getter]
    fn ended(&self, py: Python<'_>) -> Result<Option<&'static str>> {
        let ending = self.end.get()?.get();
        deferred::release_queued(py);
        Ok(ending.map(word_for))
    }

    /// Blocks until it has `ended`, and says why. A `timeout` raises, and ends nothing.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<Seconds>) -> Result<Py<PyAny>> {
        self.start_wait(py)?.wait(py, timeout)
    }

    /// Like `wait`, but returns a handle at once. Cancelling that leaves the publication as it is.
    fn start_wait(&self, py: Python<'_>) -> Result<Handle> {
        Ok(self.handle(py, Kind::End, EndWait(self.end.get()?.clone(), Mutex::default())))
    }

    /// Has its lease run anew from now. With `lease`, that many seconds is its length from here on.
    ///
    /// It raises `NotFound` if that comes too late.
    #[pyo3(signature = (lease=None))]
    fn renew(&self, lease: Option<Seconds>) -> Result<()> {
        match &*self.stage.get()?.0.lock() {
            Stage::Published(publication) => Ok(publication.renew(lease.map(|it| it.0))?),
            _ => Err(Error::new(Code::NotFound, "the publication has been withdrawn").into()),
        }
    }

    fn __enter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyAny>) -> Result<()> {
        self.withdraw(py, None)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> std::result::Result<(), PyTraverseError> {
        visit.call(&self.worker)
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        let withdrawn = |it: &Withdrawal| !matches!(*it.0.lock(), Stage::Published(_));
        let ending = self.end.get().ok().and_then(PublicationEnd::get);
        let ending = ending.or(self.stage.get().is_ok_and(withdrawn).then_some(Ending::Withdrawn));
        let status = ending.map_or(String::new(), |it| format!(", {}", word_for(it)));
        let (name, step, worker) = (self.name.bind(py), self.step, self.worker.get().name());
        format!("<tensorlane.Publication {name:?} of {worker}, step {step}{status}>")
    }
}
