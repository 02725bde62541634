//! An operation that has started.

use std::{
    mem,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker},
};

use parking_lot::Mutex;
use pyo3::{
    PyTraverseError, PyVisit,
    prelude::*,
    types::{PyString, PyTuple},
};
use tensorlane::{Code, Error};

use crate::{
    arguments::Seconds,
    deferred::{self, ReleaseOnDrop},
    destinations::Destinations,
    error::{Result, keeping_exception},
    fork::Owned,
    imported,
    like::Like,
    notifier::Notifier,
    operation::{Operation, Outcome, abandon},
    wait,
    worker::Worker,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Send,
    Recv,
    Fetch,
    Describe,
    Withdraw,
    Offer,
    Release,
    Renew,
    /// The wait for a publication's end.
    End,
}

/// The call that a handle stands for.
pub(crate) struct Call {
    pub(crate) kind: Kind,
    /// Held so that the worker is not closed under the operation.
    pub(crate) worker: Py<Worker>,
    pub(crate) peer: Option<Py<PyString>>,
    pub(crate) name: Py<PyString>,
    pub(crate) step: Option<u64>,
    pub(crate) out: Option<Py<PyAny>>,
    pub(crate) like: Option<Like>,
}

enum State {
    Running(Box<dyn Operation>),
    Ended(tensorlane::Result<Outcome>),
    /// Converted, so that the engine's views of `out` are gone.
    Returned(Py<PyAny>),
}

/// An operation that has started. Block on it with `wait`, or `await` it.
///
/// It is done only once nothing touches its memory any more. Any thread may use it. Dropping the
/// handle of a send or a withdrawal changes nothing. Dropping that of a receive cancels it, and it
/// consumes nothing. Cancelling a task that awaits a handle cancels the operation.
#[pyclass(frozen, generic, weakref, module = "tensorlane")]
pub(crate) struct Handle {
    // No thread waits for the interpreter, or runs Python code, while it holds this lock.
    state: Owned<Mutex<State>>,
    call: Call,
    destinations: Destinations,
    found_step: OnceLock<u64>,
    peeked: AtomicBool,
    _release: ReleaseOnDrop,
}

impl Handle {
    #[inline]
    pub(crate) fn new(operation: impl Operation, call: Call) -> Self {
        let state = Owned::new(Mutex::new(State::Running(Box::new(operation))));
        let (found_step, peeked) = (OnceLock::new(), AtomicBool::new(false));
        let destinations = Destinations::default();
        Self { state, call, destinations, found_step, peeked, _release: ReleaseOnDrop }
    }

    #[inline]
    pub(crate) fn writing_to(mut self, destinations: Destinations) -> Self {
        self.destinations = destinations;
        self
    }

    /// Gives up a receive whose result nobody has taken, so that it consumes nothing.
    fn give_up(&self, py: Python<'_>, why: impl FnOnce() -> Error) {
        let Ok(state) = self.state.get() else { return };
        let mut state = state.lock();
        if self.is_receive()
            && matches!(*state, State::Running(_))
            && let State::Running(receive) = mem::replace(&mut *state, State::Ended(Err(why())))
        {
            drop(state);
            abandon(py, receive);
            // It fails only if the interpreter is ending, and then no graph is left to protect.
            keeping_exception(py, || drop(self.destinations.mark_changed(py)));
        }
    }

    /// Whether it has ended. If so, its result is the handle's from now on, and its value does not
    /// go back. A receive whose `out` has left the memory that was written fails instead.
    #[inline]
    fn take_if_done(&self, py: Python<'_>, state: &Mutex<State>) -> PyResult<bool> {
        match &*state.lock() {
            State::Running(operation) if !operation.is_done() => return Ok(false),
            State::Running(_) => {}
            _ => return Ok(true),
        }
        match self.destinations.check(py) {
            Ok(()) => self.destinations.mark_changed(py)?,
            Err(error) => self.give_up(py, || error),
        }
        let mut state = state.lock();
        if let State::Running(operation) = &mut *state {
            *state = State::Ended(operation.take());
        }
        Ok(true)
    }

    #[inline]
    fn is_receive(&self) -> bool {
        matches!(self.call.kind, Kind::Recv | Kind::Fetch | Kind::Offer)
    }

    /// Whether it has ended. Unlike `take_if_done`, this leaves a receive able to consume nothing.
    fn peek(&self, py: Python<'_>, state: &Mutex<State>) -> bool {
        let ended = || poll_ended(state, &mut Context::from_waker(Waker::noop())).is_ready();
        // Only an operation's first poll spins.
        if self.peeked.swap(true, Relaxed) { ended() } else { py.detach(ended) }
    }

    /// The result, once it has been taken.
    fn result(&self, py: Python<'_>) -> Result<Py<PyAny>> {
        let (shared, Call { worker, step, out, like, .. }) = (self.state.get()?, &self.call);
        let state = shared.lock();
        let outcome = match &*state {
            State::Ended(result) => result.clone()?,
            State::Returned(result) => return Ok(result.clone_ref(py)),
            State::Running(_) => unreachable!("its result has been taken"),
        };
        drop(state);
        outcome.step().map(|step| self.found_step.set(step));
        let out = out.as_ref().map(|out| out.bind(py));
        let ours = outcome.to_python(worker.bind(py), *step, (out, *like))?.unbind();
        let mut state = shared.lock();
        if let State::Returned(first) = &*state {
            return Ok(first.clone_ref(py));
        }
        *state = State::Returned(ours.clone_ref(py));
        Ok(ours)
    }

    fn title(&self, py: Python<'_>) -> String {
        let Call { kind, peer, name, step, .. } = &self.call;
        let (verb, preposition) = match kind {
            Kind::Send => ("send", "to"),
            Kind::Recv => ("recv", "from"),
            Kind::Fetch => ("fetch", "from"),
            Kind::Describe => ("describe", "at"),
            Kind::Withdraw => ("withdraw", "at"),
            Kind::Offer => return format!("an offer of {:?} from any peer", name.bind(py)),
            Kind::Release => ("release", "at"),
            Kind::Renew => ("renew", "at"),
            Kind::End => ("the end of", "at"),
        };
        let peer = match peer {
            Some(peer) => peer.bind(py).to_string(),
            None if *kind == Kind::Recv => "any peer".into(),
            None => self.call.worker.get().name(),
        };
        let step = step.map_or("the latest step".into(), |step| format!("step {step}"));
        format!("{verb} {:?} {preposition} {peer} in {step}", name.bind(py))
    }
}

fn poll_ended(state: &Mutex<State>, cx: &mut Context<'_>) -> Poll<()> {
    match &mut *state.lock() {
        State::Running(operation) => operation.poll_ended(cx),
        _ => Poll::Ready(()),
    }
}

fn cancelled() -> Error {
    Error::new(Code::Cancelled, "the operation was cancelled")
}

#[pymethods]
impl Handle {
    /// Whether it has ended, so that `wait` returns or raises at once.
    ///
    /// Once it has said so, a receive with an `out` has consumed its value, which is there.
    fn done(&self, py: Python<'_>) -> Result<bool> {
        let state = self.state.get()?;
        // The caller may now read and change `out`. Without one, it has yet to get the value.
        let unseen = self.is_receive() && self.call.out.is_none();
        let done = if unseen { self.peek(py, state) } else { self.take_if_done(py, state)? };
        deferred::release_queued(py);
        Ok(done)
    }

    /// Blocks until it ends, and returns its result or raises its error, as often as it is asked.
    ///
    /// After `timeout` seconds it raises `DeadlineExceeded`. That cancels nothing, and neither does
    /// Ctrl-C.
    #[pyo3(signature = (timeout=None))]
    pub(crate) fn wait(&self, py: Python<'_>, timeout: Option<Seconds>) -> Result<Py<PyAny>> {
        let (_release, state) = (ReleaseOnDrop, self.state.get()?);
        let limit = timeout.map(|it| it.0);
        while !self.take_if_done(py, state)? {
            if !wait::until(py, limit, |cx| poll_ended(state, cx))? {
                let (title, waited) = (self.title(py), limit.unwrap_or_default());
                let message = format!("{title} is still pending after {waited:?}");
                let error = Error::new(Code::DeadlineExceeded, message);
                return Err(error.with_remedy("wait again, or cancel it").into());
            }
        }
        self.result(py)
    }

    /// Has it fail with `Cancelled`. It may succeed first; `wait` tells.
    fn cancel(&self) -> Result<()> {
        if let State::Running(operation) = &*self.state.get()?.lock() {
            operation.cancel();
        }
        Ok(())
    }

    /// The step. For `LATEST` it is `None` until the result has been returned.
    #[getter]
    fn step(&self) -> Option<u64> {
        self.call.step.or(self.found_step.get().copied())
    }

    fn __await__<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        imported!(slf.py(), "_asyncio", "result")?.call1((slf,))?.call_method0("__await__")
    }

    /// For asyncio, whose tasks run a handle as a coroutine.
    #[pyo3(signature = (_value, /))]
    fn send<'py>(
        slf: &Bound<'py, Self>,
        _value: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        imported!(slf.py(), "_asyncio", "step")?.call1((slf,))
    }

    /// For asyncio, which cancels a task this way, even one that has yet to start.
    #[pyo3(signature = (*exception))]
    fn throw<'py>(
        slf: &Bound<'py, Self>,
        exception: &Bound<'py, PyTuple>,
    ) -> PyResult<Bound<'py, PyAny>> {
        imported!(slf.py(), "_asyncio", "step")?.call1((slf, exception))
    }

    /// Does what dropping it does: cancels a receive whose result nobody has taken.
    fn close(&self, py: Python<'_>) {
        self.give_up(py, cancelled);
        deferred::release_queued(py);
    }

    /// Whether it has ended. If not, `notifier` reports `token` once it has.
    fn _watch(&self, py: Python<'_>, notifier: &Notifier, token: u64) -> Result<bool> {
        let (state, waker) = (self.state.get()?, notifier.waker(token));
        Ok(py.detach(|| poll_ended(state, &mut Context::from_waker(&waker)).is_ready()))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> std::result::Result<(), PyTraverseError> {
        visit.call(&self.call.worker)
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        let status = match self.state.get() {
            Err(_) => "inherited".into(),
            Ok(state) if !self.peek(py, state) => "pending".into(),
            Ok(state) => match &*state.lock() {
                State::Ended(Err(error)) => format!("{:?}", error.code()),
                _ => "done".to_owned(),
            },
        };
        format!("<tensorlane.Handle {}: {status}>", self.title(py))
    }
}

impl Drop for Handle {
    #[inline]
    fn drop(&mut self) {
        if self.is_receive() {
            Python::try_attach(|py| self.give_up(py, cancelled));
        }
    }
}
