//! The workers that have not finished closing, so that the process can wait for them at its exit.

use std::{pin::pin, thread};

use parking_lot::Mutex;
use pyo3::prelude::*;
use tensorlane::Worker;

use crate::{arguments::Seconds, deferred::ReleaseOnDrop, exit, fork::PerProcess, wait};

static WORKERS: PerProcess<Mutex<Vec<Worker>>> = PerProcess::new();

pub(crate) fn add(worker: &Worker) {
    WORKERS.get().lock().push(worker.clone());
}

pub(crate) fn all() -> Vec<Worker> {
    WORKERS.get().lock().clone()
}

fn is_listed(worker: &Worker) -> bool {
    WORKERS.get().lock().iter().any(|it| it.incarnation() == worker.incarnation())
}

fn remove(worker: &Worker) {
    WORKERS.get().lock().retain(|it| it.incarnation() != worker.incarnation());
}

/// Closes it. Deliveries that have to be failed say so in their handles and in the log.
pub(crate) fn close(py: Python<'_>, worker: &Worker, linger: Option<Seconds>) -> PyResult<()> {
    let _ = wait::finish(py, pin!(worker.close(linger.map(|it| it.0))))?;
    remove(worker);
    Ok(())
}

/// Closes a worker that the program has dropped, without making it wait.
pub(crate) fn close_later(worker: &Worker) {
    if is_listed(worker) {
        let (closed, worker) = (worker.close(None), worker.clone());
        // Without a thread it closes all the same, and only stays listed.
        let _ = thread::Builder::new().name("tensorlane-close".into()).spawn(move || {
            let _ = tensorlane::block_on(closed);
            remove(&worker);
        });
    }
}

/// Closes every worker of this process, which is ending. They linger concurrently.
#[pyfunction]
#[pyo3(signature = (timeout=None))]
pub(crate) fn close_all(py: Python<'_>, timeout: Option<Seconds>) -> PyResult<()> {
    exit::begin();
    let (_release, workers) = (ReleaseOnDrop, all());
    workers.iter().for_each(|worker| drop(worker.close(timeout.map(|it| it.0))));
    workers.iter().try_for_each(|worker| close(py, worker, timeout))
}
