//! Borrowing other libraries' memory, with no copy.

mod array;
mod buffer;
mod capsules;
mod dlpack;
pub(crate) mod dtypes;
mod frees;
mod keepalive;
mod numpy;
mod origin;
mod producer;
mod torch;

use pyo3::{intern, prelude::*};
use tensorlane::Tensor;

use self::{
    array::{Array, numbers},
    keepalive::{Export, Hold, Owner},
    numpy::Ndarray,
    producer::Producer,
};
pub(crate) use self::{
    capsules::InCapsule, frees::watch_forks, keepalive::Keepalive, origin::Origin,
    producer::refuse_by,
};
use crate::{
    arguments::CudaStream,
    error::{Fault, Result, in_argument, type_name},
    imported,
};

/// What the engine will do with the memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Source,
    Destination,
    /// Not known yet.
    Either,
}

/// A view that keeps an array's memory, even if the array lets go of it.
pub(crate) struct Borrowed {
    pub(crate) tensor: Tensor,
    /// What may let go of it.
    pub(crate) origin: Option<Origin>,
}

/// Whether `object` has DLPack or the buffer protocol.
#[inline]
pub(crate) fn is_array(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    Ok(buffer::is_offered(object)
        || object.get_type().hasattr(intern!(object.py(), "__dlpack__"))?)
}

/// Borrows the memory of `object`. `None` if it has neither protocol.
#[inline]
pub(crate) fn borrow(
    object: &Bound<'_, PyAny>,
    role: Role,
    stream: Option<CudaStream>,
) -> Result<Option<Borrowed>> {
    match Ndarray::plain(object) {
        Some(array) => from_view(object, array?, role).map(Some),
        None if is_array(object)? => borrow_any(object, role, stream).map(Some),
        None => Ok(None),
    }
}

fn borrow_any(
    object: &Bound<'_, PyAny>,
    role: Role,
    stream: Option<CudaStream>,
) -> Result<Borrowed> {
    let (py, producer) = (object.py(), Producer::of(object)?);
    if !producer.is_plain {
        refuse_by(imported!(py, "_meaning", "of_array")?, object)?;
    }
    if producer.is_torch {
        // PyTorch's own errors are stack traces, which seldom name what is wrong.
        return from_torch(object, &producer, role, stream).or_else(|fault| {
            refuse_by(imported!(py, "_meaning", "of_unshared_tensor")?, object).and(Err(fault))
        });
    }
    // The buffer protocol is the quicker, but knows no devices and few types.
    match buffer::borrow(object)? {
        Some(Ok(array)) => return from_view(object, array, role),
        Some(Err(refusal)) if !producer.has_dlpack => return Err(unshared(object, refusal)),
        _ => {}
    }
    let (mut array, stream) = dlpack::borrow(object, &producer, stream)?;
    let addresses = array.addresses()?;
    Ok(Borrowed { tensor: after(array.into_tensor(addresses, role)?, stream), origin: None })
}

#[inline]
fn from_view(view: &Bound<'_, PyAny>, mut array: Array, role: Role) -> Result<Borrowed> {
    let (addresses, mut origin) = (array.addresses()?, None);
    if !addresses.is_empty() {
        (array.owner.0.hold, origin) = origin::trace(view, &addresses)?;
    }
    Ok(Borrowed { tensor: array.into_tensor(addresses, role)?, origin })
}

fn from_torch(
    tensor: &Bound<'_, PyAny>,
    producer: &Producer<'_>,
    role: Role,
    stream: Option<CudaStream>,
) -> Result<Borrowed> {
    let py = tensor.py();
    // Asking for the address gives a copy-on-write tensor memory of its own, so this comes first.
    let origin = Origin::of_tensor(tensor).map_err(|cause| unshared(tensor, cause))?;
    let (mut array, stream) = dlpack::borrow(tensor, producer, stream)?;
    // `torch.utils.swap_tensors` refuses a tensor that is exported, and the hold is enough.
    array.owner.0.export.take().into_iter().for_each(|export| export.release(py));
    let addresses = array.addresses()?;
    if !addresses.is_empty() {
        let hold = torch::Hold::new(tensor, &addresses, array.view.device.is_host())?;
        array.owner.0.hold = Some(Hold::Storage(hold));
    }
    Ok(Borrowed {
        tensor: after(array.into_tensor(addresses, role)?, stream),
        origin: Some(origin),
    })
}

fn after(tensor: Tensor, stream: Option<CudaStream>) -> Tensor {
    match stream {
        Some(CudaStream(stream)) => tensor.with_stream(stream),
        None => tensor,
    }
}

fn unshared(object: &Bound<'_, PyAny>, cause: PyErr) -> Fault {
    in_argument(
        object.py(),
        format_args!("the {} cannot share its memory", type_name(object)),
        cause,
    )
}
