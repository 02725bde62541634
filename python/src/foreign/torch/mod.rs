//! Owning a share of the memory of a PyTorch tensor.
//!
//! DLPack keeps a tensor alive, but not its memory. `.data =` gives the tensor another storage, and
//! a resize or `share_memory_` gives the storage other memory, from Python or from C++. So a hold
//! takes a share of the allocation itself, in whichever way PyTorch cannot tell from the outside:
//!
//! | Memory | PyTorch knows it by | So a hold |
//! |---|---|---|
//! | Shared between processes | its deleter and its context | maps it again: [`shared`] |
//! | From the CUDA allocator | its deleter | takes its context: [`cuda`] |
//! | Any other, pinned included | its context | replaces its deleter: [`deleter`] |

pub(super) mod cuda;
mod deleter;
mod shared;
mod storage;

use std::{ops::Range, sync::Arc};

use pyo3::{intern, prelude::*};
use tensorlane::Error;

use self::storage::Storage;
use crate::error::Result;

/// Keeps a storage's memory, whatever becomes of the storage.
pub(super) enum Hold {
    Deleter(deleter::Hold),
    Shared(Arc<shared::Mapping>),
    Cuda(cuda::Hold),
}

impl Hold {
    /// Holds the memory of `tensor`, of which `addresses` is about to be used.
    pub(super) fn new(
        tensor: &Bound<'_, PyAny>,
        addresses: &Range<usize>,
        on_host: bool,
    ) -> Result<Self> {
        let (py, storage) = (tensor.py(), Storage::of(tensor)?);
        let memory = storage.memory(py)?;
        if addresses.start < memory.start || addresses.end > memory.end {
            return Err(Error::invalid("the tensor lies outside its storage").into());
        }
        let is_simple = storage.context() == memory.start;
        if !on_host && (is_simple || cuda::is_held(memory.start)) {
            return Ok(Self::Cuda(cuda::Hold::new(storage)));
        }
        if on_host
            && !is_simple
            && storage.object().call_method0(py, intern!(py, "is_shared"))?.is_truthy(py)?
            && let Some(mapping) = shared::Mapping::of(&storage, py, &memory)?
        {
            return Ok(Self::Shared(mapping));
        }
        deleter::Hold::new(storage, memory.len()).map(Self::Deleter)
    }

    /// Where the byte that PyTorch has at `address` stays while it is held.
    pub(super) fn kept_at(&self, address: *mut u8) -> *mut u8 {
        match self {
            Self::Shared(mapping) => mapping.translate(address),
            _ => address,
        }
    }

    pub(super) fn release(self, py: Python<'_>) {
        match self {
            Self::Deleter(hold) => hold.release(),
            Self::Shared(mapping) => drop(mapping),
            Self::Cuda(hold) => hold.release(py),
        }
    }
}
