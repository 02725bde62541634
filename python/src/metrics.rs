//! The process's metrics, for `tensorlane.prometheus`.

use pyo3::prelude::*;
use tensorlane::monitor;

use crate::{exit, live_workers};

type Series = ([String; 3], f64, Vec<(f64, u64)>);
type Family = (String, &'static str, &'static str, [&'static str; 3], Vec<Series>);

/// Each metric's type, name, description, labels and series, as of now.
#[pyfunction]
pub(crate) fn read_metrics(py: Python<'_>) -> Vec<Family> {
    exit::guard_thread();
    let families = py.detach(|| {
        live_workers::all().iter().for_each(tensorlane::Worker::report_metrics);
        monitor::metrics()
    });
    let family = |monitor::Family { name, help, kind, labels, series }| {
        let series = series.into_iter().map(|it| (it.labels, it.value, it.buckets));
        (format!("{kind:?}").to_lowercase(), name, help, labels, series.collect())
    };
    families.into_iter().map(family).collect()
}
