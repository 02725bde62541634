//! A resolver that is written in Python.

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use tensorlane::{Error, Resolver, Result, WorkerName, async_trait};
use tokio::{sync::oneshot, task::spawn_blocking};

use crate::imported;

/// Runs on a daemon thread of Python's own. It may block for good, and at the exit the interpreter
/// ends such a thread by unwinding it, which a thread of ours would not survive.
pub(crate) struct Callback(Arc<Py<PyAny>>);

impl Callback {
    pub(crate) fn new(callable: Py<PyAny>) -> Self {
        Self(Arc::new(callable))
    }
}

/// Called with an address, `None`, or the exception that the resolver raised.
#[pyclass(frozen)]
struct Reply(Mutex<Option<oneshot::Sender<Result<Option<String>>>>>);

#[pymethods]
impl Reply {
    fn __call__(&self, answer: &Bound<'_, PyAny>) {
        let invalid =
            |_| Error::unavailable(format!("the resolver gave no address, but {answer:?}"));
        let address = answer.extract().map_err(invalid);
        self.0.lock().take().map(|sender| sender.send(address));
    }
}

#[async_trait]
impl Resolver for Callback {
    async fn resolve(&self, worker: &WorkerName) -> Result<Option<String>> {
        let (callable, worker) = (self.0.clone(), worker.to_string());
        let (sender, answer) = oneshot::channel();
        let ask = move |py: Python<'_>| {
            let arguments = (callable.bind(py), worker, Reply(Mutex::new(Some(sender))));
            // If this fails, the reply is dropped.
            let _ = imported!(py, "_process", "resolve").and_then(|it| it.call1(arguments));
        };
        spawn_blocking(move || Python::try_attach(ask));
        answer.await.unwrap_or_else(|_| Err(Error::unavailable("the resolver could not be run")))
    }
}
