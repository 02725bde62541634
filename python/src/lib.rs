//! `tensorlane._native`: the part of the Python package that is on the path of every transfer.
//!
//! ```python
//! import numpy, tensorlane as tl
//!
//! with tl.Worker("a") as a, tl.Worker("b") as b:
//!     a.add_peer("b", b.address)
//!     a.send("b", "x", numpy.ones(3))
//!     print(numpy.from_dlpack(b.recv("a", "x")))
//! ```
//!
//! The rest is Python, in the `tensorlane` folder beside this one. Three rules hold throughout. No
//! thread of the engine waits for the interpreter: what needs it is queued in `deferred`. A forked
//! child never touches an engine that it has inherited: see `fork`. And a thread is guarded before
//! it runs Python code from here: see `exit`.

mod arguments;
mod deferred;
mod destinations;
mod device;
mod error;
mod exit;
mod export;
mod foreign;
mod fork;
mod handle;
mod import;
mod like;
mod limits;
mod live_workers;
mod logs;
mod metrics;
mod notifier;
mod offer;
mod operation;
mod plain;
mod pool;
mod publication;
mod resolver;
mod rows;
mod select;
mod setup;
mod strings;
mod tensor;
mod transfer;
mod value;
mod wait;
mod weights;
mod worker;

use std::ffi::OsString;

use pyo3::prelude::*;

/// An attribute of one of the package's Python modules, looked up once.
macro_rules! imported {
    ($py:expr, $module:literal, $name:literal) => {{
        static FOUND: pyo3::sync::PyOnceLock<Py<PyAny>> = pyo3::sync::PyOnceLock::new();
        $crate::exit::guard_thread();
        FOUND.import($py, concat!("tensorlane.", $module), $name)
    }};
}
pub(crate) use imported;

/// Runs the `tensorlane` command, and returns its exit status.
#[pyfunction]
fn run_command(py: Python<'_>, launcher: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| tensorlane::cli::main(launcher, arguments))
}

#[pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        deferred::wait_for_deferred,
        handle::Handle,
        live_workers::close_all,
        logs::take_records,
        metrics::read_metrics,
        notifier::Notifier,
        offer::Offer,
        publication::Publication,
        run_command,
        setup::derive_key,
        tensor::{PyTensor, empty, pages},
        weights::{Publisher, Subscriber},
        worker::Worker,
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::fork::watch()?;
        crate::foreign::watch_forks()?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
