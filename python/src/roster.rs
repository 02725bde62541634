//! The workers that have not finished closing, so that the process can wait for them at its exit.

use std::{pin::pin, thread};

use parking_lot::Mutex;
use pyo3::prelude::*;
use tensorlane::Worker;

use crate::{arguments::Seconds, chores::Settle, exit, fork::PerProcess, wait};

static ROSTER: PerProcess<Mutex<Vec<Worker>>> = PerProcess::new();

pub(crate) fn enter(worker: &Worker) {
    ROSTER.get().lock().push(worker.clone());
}

fn is_listed(worker: &Worker) -> bool {
    ROSTER.get().lock().iter().any(|it| it.incarnation() == worker.incarnation())
}

fn strike(worker: &Worker) {
    ROSTER.get().lock().retain(|it| it.incarnation() != worker.incarnation());
}

/// Closes it. Deliveries that have to be failed say so in their handles and in the log.
pub(crate) fn close(py: Python<'_>, worker: &Worker, linger: Option<Seconds>) -> PyResult<()> {
    let _ = wait::finish(py, pin!(worker.close(linger.map(|it| it.0))))?;
    strike(worker);
    Ok(())
}

/// Closes a worker that the program has let go of, without making it wait.
pub(crate) fn close_later(worker: &Worker) {
    if is_listed(worker) {
        let (closed, worker) = (worker.close(None), worker.clone());
        // Without a thread it closes all the same, and only stays listed.
        let _ = thread::Builder::new().name("tensorlane-close".into()).spawn(move || {
            let _ = tensorlane::block_on(closed);
            strike(&worker);
        });
    }
}

/// Closes every worker of this process, which is ending. They linger side by side.
#[pyfunction]
#[pyo3(signature = (timeout=None))]
pub(crate) fn close_all(py: Python<'_>, timeout: Option<Seconds>) -> PyResult<()> {
    exit::begin();
    let (_settle, workers) = (Settle, ROSTER.get().lock().clone());
    workers.iter().for_each(|worker| drop(worker.close(timeout.map(|it| it.0))));
    workers.iter().try_for_each(|worker| close(py, worker, timeout))
}
