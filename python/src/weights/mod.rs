//! The native half of `tensorlane.weights`.

mod state;

use std::{pin::Pin, time::Duration};

use pyo3::{prelude::*, types::PyDict};
use tensorlane::weights::{self, Counters, PublisherOptions, SubscriberOptions, Task};

use crate::{
    arguments::{CudaStream, Seconds},
    deferred::ReleaseOnDrop,
    destinations::Destinations,
    error::{Fault, Result},
    fork::Owned,
    limits::Limits,
    wait,
    worker::Worker,
};

/// How often an update reports its progress.
const REPORT_EVERY: Duration = Duration::from_millis(100);

/// Waits for `task`, and calls `report` now and then. If that or a signal handler raises, the task is
/// cancelled first. The result is then the task's own beside the exception.
fn finish<T: Send>(
    py: Python<'_>,
    mut task: Task<T>,
    report: Option<&Bound<'_, PyAny>>,
) -> (tensorlane::Result<T>, PyResult<()>) {
    let (mut result, mut raised) = (None, Ok(()));
    while result.is_none() {
        let mut poll = |cx: &mut std::task::Context<'_>| {
            Pin::new(&mut task).poll(cx).map(|it| result = Some(it))
        };
        if raised.is_err() {
            py.detach(|| wait::park(None, &mut poll));
        } else {
            let waited = wait::until(py, report.map(|_| REPORT_EVERY), poll);
            raised = waited.and_then(|_| report.map_or(Ok(()), |report| report.call0().map(drop)));
            raised.is_err().then(|| task.cancel());
        }
    }
    (result.expect("the loop ends with one"), raised)
}

fn wait_for<T: Send>(py: Python<'_>, task: Task<T>) -> Result<T> {
    let (_release, (result, raised)) = (ReleaseOnDrop, finish(py, task, None));
    raised.map_err(Fault::from).and(result.map_err(Fault::from))
}

type Stats = (u64, u64, u64, u64, u64, u64, f64, u64);

fn row(it: Counters) -> Stats {
    let Counters { from_trainers, from_relays, saved, sent, relays_replaced, plans, .. } = it;
    let planning = it.planning.as_secs_f64();
    (from_trainers, from_relays, saved, sent, relays_replaced, plans, planning, it.snapshot_bytes)
}

#[pyclass(frozen, module = "tensorlane._native")]
pub(crate) struct Publisher {
    inner: Owned<weights::Publisher>,
    limits: Limits,
}

#[pymethods]
impl Publisher {
    #[new]
    fn new(
        worker: &Worker,
        name: &str,
        root: &str,
        place: (u32, u32),
        dtype: Option<&str>,
        keep: usize,
        delta: bool,
    ) -> Result<Self> {
        let options = PublisherOptions::default().rank(place.0, place.1).keep(keep).delta(delta);
        let options =
            dtype.map(str::parse).transpose()?.into_iter().fold(options, PublisherOptions::dtype);
        let inner = weights::Publisher::new(&worker.in_step(0)?, name, root, options)?;
        Ok(Self { inner: Owned::new(inner), limits: worker.limits })
    }

    fn publish(
        &self,
        state: &Bound<'_, PyDict>,
        version: u64,
        copy: bool,
        stream: Option<CudaStream>,
    ) -> Result<()> {
        let (_release, py, inner) = (ReleaseOnDrop, state.py(), self.inner.get()?);
        let state = state::import(state, &self.limits, stream, None)?;
        let publish =
            if copy { weights::Publisher::publish } else { weights::Publisher::publish_in_place };
        wait_for(py, publish(inner, state, version))
    }

    fn retire(&self, py: Python<'_>, version: Option<u64>) -> Result<()> {
        wait_for(py, self.inner.get()?.retire(version))
    }

    fn close(&self, py: Python<'_>, timeout: Option<Seconds>) -> Result<()> {
        wait_for(py, self.inner.get()?.close(timeout.map(|it| it.0)))
    }

    fn counters(&self) -> Result<Stats> {
        Ok(row(self.inner.get()?.counters()))
    }
}

#[pyclass(frozen, module = "tensorlane._native")]
pub(crate) struct Subscriber {
    inner: Owned<weights::Subscriber>,
    limits: Limits,
}

type Described = (u64, Vec<(String, &'static str, Vec<usize>, usize)>);

#[pymethods]
impl Subscriber {
    #[new]
    fn new(worker: &Worker, name: &str, root: &str, relay: bool) -> Result<Self> {
        let options = SubscriberOptions::default().relay(relay);
        let inner = weights::Subscriber::new(&worker.in_step(0)?, name, root, options)?;
        Ok(Self { inner: Owned::new(inner), limits: worker.limits })
    }

    fn wait(&self, py: Python<'_>, after: Option<u64>, timeout: Option<Seconds>) -> Result<u64> {
        wait_for(py, self.inner.get()?.wait(after, timeout.map(|it| it.0)))
    }

    fn describe(
        &self,
        py: Python<'_>,
        version: Option<u64>,
        timeout: Option<Seconds>,
    ) -> Result<Described> {
        let found = wait_for(py, self.inner.get()?.describe(version, timeout.map(|it| it.0)))?;
        let row = |it: weights::TensorInfo| {
            let nbytes = it.dtype.size_of(&it.shape)?;
            Ok((it.name, it.dtype.name(), it.shape, nbytes))
        };
        Ok((found.version, found.tensors.into_iter().map(row).collect::<Result<_>>()?))
    }

    fn update(
        &self,
        out: &Bound<'_, PyDict>,
        version: Option<u64>,
        timeout: Option<Seconds>,
        stream: Option<CudaStream>,
        report: Option<&Bound<'_, PyAny>>,
    ) -> Result<u64> {
        let (_release, py, inner) = (ReleaseOnDrop, out.py(), self.inner.get()?);
        let mut destinations = Destinations::default();
        let out = state::import(out, &self.limits, stream, Some(&mut destinations))?;
        let (result, raised) =
            finish(py, inner.update(out, version, timeout.map(|it| it.0)), report);
        let is_mixed = result.as_ref().is_err_and(weights::is_mixed);
        if result.is_ok() || is_mixed {
            destinations.mark_changed(py)?;
        }
        if let Err(exception) = raised {
            if is_mixed {
                exception.add_note(py, "`out` is mixed; the next update mends it")?;
            }
            return Err(exception.into());
        }
        Ok(result.and_then(|version| destinations.check(py).map(|()| version))?)
    }

    fn release(&self, py: Python<'_>, timeout: Option<Seconds>) -> Result<()> {
        wait_for(py, self.inner.get()?.release(timeout.map(|it| it.0)))
    }

    fn close(&self, py: Python<'_>, timeout: Option<Seconds>) -> Result<()> {
        wait_for(py, self.inner.get()?.close(timeout.map(|it| it.0)))
    }

    fn progress(&self) -> Result<Option<(u64, u64, u64)>> {
        Ok(self.inner.get()?.progress().map(|it| (it.version, it.done, it.total)))
    }

    fn counters(&self) -> Result<Stats> {
        Ok(row(self.inner.get()?.counters()))
    }
}
