//! What keeps borrowed memory alive, and gives it back.

use std::ptr::NonNull;

use pyo3::{ffi, prelude::*};

use super::{dlpack_abi, numpy, torch};
use crate::{chores, error::keeping_exception};

/// What a library has handed out for an array.
pub(super) enum Export {
    Object(Py<PyAny>),
    View(Box<ffi::Py_buffer>),
    Managed(NonNull<dlpack_abi::Versioned>),
}

impl Export {
    #[inline]
    pub(super) fn release(self, py: Python<'_>) {
        match self {
            // A DLPack capsule that is left unconsumed calls the deleter itself.
            Self::Object(object) => object.drop_ref(py),
            // SAFETY: the view was filled in, has not moved, and is released once.
            Self::View(mut view) => unsafe { ffi::PyBuffer_Release(&mut *view) },
            // SAFETY: we own the managed tensor. The deleter is in the same place in every version.
            Self::Managed(managed) => unsafe {
                (*managed.as_ptr()).deleter.into_iter().for_each(|delete| delete(managed.as_ptr()));
            },
        }
    }
}

/// What keeps the memory where an export alone would not.
pub(super) enum Hold {
    Array(numpy::Hold),
    Storage(torch::Hold),
    /// Of the object that a NumPy array is a view of.
    Export(Export),
}

/// Giving it back needs the interpreter.
#[derive(Default)]
pub(crate) struct Loan {
    pub(super) export: Option<Export>,
    pub(super) hold: Option<Hold>,
}

// SAFETY: only `repay` touches what a loan points to, and that is attached to the interpreter.
unsafe impl Send for Loan {}
// SAFETY: a shared loan offers nothing.
unsafe impl Sync for Loan {}

impl Loan {
    /// Gives `loans` back. This may run any Python code.
    #[inline]
    pub(crate) fn repay(loans: impl IntoIterator<Item = Self>, py: Python<'_>) {
        let mut any_on_gpu = false;
        for Self { export, hold } in loans {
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
pub(super) struct Owner(pub(super) Loan);

impl Owner {
    #[inline]
    pub(super) fn new(export: Export) -> Self {
        Self(Loan { export: Some(export), hold: None })
    }
}

impl Drop for Owner {
    #[inline]
    fn drop(&mut self) {
        chores::defer(std::mem::take(&mut self.0));
    }
}
