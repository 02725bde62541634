//! The object that owns an array's memory, and so can free it or move on to other memory.

use std::ops::Range;

use pyo3::{
    exceptions::PyValueError,
    ffi, intern,
    prelude::*,
    types::{PyBytes, PyMemoryView},
};
use tensorlane::{Code, Error};

use super::{Export, Hold, buffer, numpy::Ndarray, producer::Producer, torch};
use crate::{
    error::{Result, invalid},
    tensor::PyTensor,
};

/// Views of views are collapsed, so real chains are short. This ends one that is a circle.
const MAX_CHAIN: usize = 32;

/// A NumPy array or a PyTorch tensor, and where its memory was when it was borrowed.
pub(crate) struct Origin {
    object: Py<PyAny>,
    place: Place,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Array { address: usize },
    Tensor { address: usize, elements: usize },
}

impl Place {
    fn of_tensor(tensor: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (py, ask) = (tensor.py(), |name| tensor.call_method0(name)?.extract());
        let (address, elements) = (ask(intern!(py, "data_ptr"))?, ask(intern!(py, "numel"))?);
        Ok(Self::Tensor { address, elements })
    }
}

impl Origin {
    pub(super) fn of_tensor(tensor: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self { object: tensor.clone().unbind(), place: Place::of_tensor(tensor)? })
    }

    pub(crate) fn clone_ref(&self, py: Python<'_>) -> Self {
        Self { object: self.object.clone_ref(py), place: self.place }
    }

    /// The object, if it is PyTorch's.
    #[inline]
    pub(crate) fn tensor(&self) -> Option<&Py<PyAny>> {
        matches!(self.place, Place::Tensor { .. }).then_some(&self.object)
    }

    /// Fails if it has other memory now. A hold keeps the old, so its address is not used again.
    #[inline]
    pub(crate) fn check(&self, py: Python<'_>) -> tensorlane::Result<()> {
        let object = self.object.bind(py);
        let now = match self.place {
            Place::Array { .. } => {
                Ndarray::of(object).map(|array| Place::Array { address: array.address() })
            }
            Place::Tensor { .. } => Place::of_tensor(object).ok(),
        };
        if now == Some(self.place) {
            return Ok(());
        }
        let message = "the tensor's memory has been freed or replaced since it was given";
        Err(Error::new(Code::FailedPrecondition, message).with_remedy("give the tensor again"))
    }
}

/// Follows `view` to the owner of its memory, and holds `addresses` there.
#[inline]
pub(super) fn trace(
    view: &Bound<'_, PyAny>,
    addresses: &Range<usize>,
) -> Result<(Option<Hold>, Option<Origin>)> {
    let (py, mut object) = (view.py(), view.clone());
    for _ in 0..MAX_CHAIN {
        // The caller has looked at the view. The lookup also has NumPy's first array recognised.
        let is_known = object.is(view) || Ndarray::of(&object).is_some();
        let is_torch = !is_known && Producer::of(&object)?.is_torch;
        let base = if let Some(array) = Ndarray::of(&object) {
            if array.owns_memory() {
                let (hold, place) =
                    (array.hold(addresses)?, Place::Array { address: array.address() });
                return Ok((
                    Some(Hold::Array(hold)),
                    Some(Origin { object: object.unbind(), place }),
                ));
            }
            array.base()
        } else if let Ok(ours) = object.cast_exact::<PyTensor>() {
            return Ok((None, ours.get().origin().map(|it| it.clone_ref(py))));
        } else if object.is_exact_instance_of::<PyMemoryView>() {
            Some(object.getattr(intern!(py, "obj"))?)
        } else if is_torch {
            let origin = Origin::of_tensor(&object)?;
            let hold = torch::Hold::new(&object, addresses, true)?;
            return Ok((Some(Hold::Storage(hold)), Some(origin)));
        } else if object.is(view) || object.is_exact_instance_of::<PyBytes>() {
            None
        } else if buffer::is_offered(&object) {
            return Ok((hold_buffer(&object, addresses)?.map(Hold::Export), None));
        } else {
            // As in the views that `numpy.lib.stride_tricks` makes.
            object.getattr_opt(intern!(py, "base"))?
        };
        let Some(base) = base else { break };
        object = base;
    }
    Ok((None, None))
}

/// NumPy does not keep the export of a `buffer=`, so an `mmap` could be closed under its `memmap`.
fn hold_buffer(base: &Bound<'_, PyAny>, addresses: &Range<usize>) -> Result<Option<Export>> {
    const GONE: &str = "it is a view of memory that has been closed or freed";
    let view = match buffer::request(base, ffi::PyBUF_SIMPLE) {
        Ok(view) => view,
        Err(closed) if closed.is_instance_of::<PyValueError>(base.py()) => return invalid(GONE),
        Err(_) => return Ok(None),
    };
    let (start, len) = (view.buf.addr(), view.len as usize);
    if addresses.start < start || addresses.end > start + len {
        Export::View(view).release(base.py());
        return invalid(GONE);
    }
    Ok(Some(Export::View(view)))
}
