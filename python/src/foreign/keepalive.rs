//! Keeping borrowed memory alive, and releasing it.

use pyo3::{ffi, prelude::*};
use tensorlane::dlpack::Dlpack;

use super::{numpy, torch};
use crate::{deferred, error::keeping_exception};

/// What a library has handed out for an array.
pub(super) enum Export {
    Object(Py<PyAny>),
    View(Box<ffi::Py_buffer>),
    Managed(Dlpack),
}

impl Export {
    #[inline]
    pub(super) fn release(self, py: Python<'_>) {
        match self {
            // A DLPack capsule that is left unconsumed calls the deleter itself.
            Self::Object(object) => object.drop_ref(py),
            // SAFETY: the view was filled in, has not moved, and is released once.
            Self::View(mut view) => unsafe { ffi::PyBuffer_Release(&mut *view) },
            Self::Managed(managed) => drop(managed),
        }
    }
}

/// A share of the allocation, for memory that its library could free despite the export.
pub(super) enum Hold {
    Array(numpy::Hold),
    Storage(torch::Hold),
    /// Of the object that a NumPy array is a view of.
    Export(Export),
}

/// Keeps one borrowed array's memory alive. Releasing it needs the GIL.
#[derive(Default)]
pub(crate) struct Keepalive {
    pub(super) export: Option<Export>,
    pub(super) hold: Option<Hold>,
}

// SAFETY: only `release` touches what a keepalive points to, and that holds the GIL.
unsafe impl Send for Keepalive {}
// SAFETY: a shared keepalive offers nothing.
unsafe impl Sync for Keepalive {}

impl Keepalive {
    /// Releases `keepalives`. This may run any Python code.
    #[inline]
    pub(crate) fn release(keepalives: impl IntoIterator<Item = Self>, py: Python<'_>) {
        let mut any_on_gpu = false;
        for Self { export, hold } in keepalives {
            match hold {
                Some(Hold::Array(hold)) => hold.release(py),
                Some(Hold::Storage(hold)) => {
                    any_on_gpu |= matches!(hold, torch::Hold::Cuda(_));
                    keeping_exception(py, || hold.release(py));
                }
                Some(Hold::Export(export)) => export.release(py),
                None => {}
            }
            export.into_iter().for_each(|export| export.release(py));
        }
        if any_on_gpu && torch::cuda::has_orphans() {
            keeping_exception(py, || torch::cuda::free_orphans(py));
        }
    }
}

/// The owner of a borrowed [`Buffer`](tensorlane::Buffer), which any thread may drop.
pub(super) struct Owner(pub(super) Keepalive);

impl Owner {
    #[inline]
    pub(super) fn new(export: Export) -> Self {
        Self(Keepalive { export: Some(export), hold: None })
    }
}

impl Drop for Owner {
    #[inline]
    fn drop(&mut self) {
        deferred::defer(std::mem::take(&mut self.0));
    }
}
