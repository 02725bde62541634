//! Borrowing by DLPack: through a type's table of C functions if it has one, else `__dlpack__`.

use std::{
    mem::ManuallyDrop,
    ptr::{self, NonNull},
};

use pyo3::{intern, prelude::*, types::PyCapsule};
use tensorlane::{
    DType, Error, RawView,
    dlpack::{
        Dlpack, Managed,
        abi::{self, DLManagedTensor, DLManagedTensorVersioned, DLPackVersion},
    },
};

use super::{Array, Export, InCapsule, Owner, Producer, capsules::ExchangeApi, dtypes, unshared};
use crate::{
    arguments::CudaStream,
    error::{Result, invalid},
    imported,
};

/// The array of `object`, and for CUDA memory the stream that its pending work is ordered before.
pub(super) fn borrow(
    object: &Bound<'_, PyAny>,
    producer: &Producer<'_>,
    stream: Option<CudaStream>,
) -> Result<(Array, Option<CudaStream>)> {
    let py = object.py();
    let (mut array, stream) = match producer.table.as_ref().and_then(exchange_api) {
        Some(api) => by_table(api, object, stream)?,
        None => by_capsule(object, stream)?,
    };
    // PyTorch conjugates and negates lazily: the memory of such a view holds other numbers.
    if producer.is_torch
        && (object.call_method0(intern!(py, "is_neg"))?.is_truthy()?
            || dtypes::is_complex(array.view.dtype)
                && object.call_method0(intern!(py, "is_conj"))?.is_truthy()?)
    {
        let error = Error::invalid("the tensor is a lazily conjugated or negated view");
        return Err(error.with_remedy("call `resolve_conj` and `resolve_neg`").into());
    }
    // It also exports its integers of fewer bits as if they had eight.
    if producer.is_torch && matches!(array.view.dtype, DType::U8 | DType::I8) {
        let dtype = object.getattr(intern!(py, "dtype"))?.str()?;
        if !dtype.to_str()?.ends_with("int8") {
            let error = Error::invalid(format!("{dtype} would arrive as {}", array.view.dtype));
            return Err(error.with_remedy("view it as `torch.uint8`").into());
        }
    }
    array.view.writable &= !producer.is_immutable;
    let stream = stream.filter(|_| !array.view.device.is_host());
    Ok((array, stream))
}

fn exchange_api(table: &Bound<'_, PyAny>) -> Option<&'static ExchangeApi> {
    let table = table.cast::<PyCapsule>().ok()?.pointer_checked(Some(ExchangeApi::NAME)).ok()?;
    // SAFETY: a capsule of this name holds a table that lives as long as the process. Every
    // version of it starts with its number.
    unsafe {
        (table.cast::<DLPackVersion>().as_ref().major == abi::VERSION.major)
            .then(|| table.cast().as_ref())
    }
}

fn by_table(
    api: &ExchangeApi,
    object: &Bound<'_, PyAny>,
    stream: Option<CudaStream>,
) -> Result<(Array, Option<CudaStream>)> {
    let (failed, mut managed) = (|| unshared(object, PyErr::fetch(object.py())), ptr::null_mut());
    // SAFETY: the table is that of the object's type, and we are attached to the interpreter.
    let status = unsafe { (api.managed_tensor_from_object)(object.as_ptr(), &mut managed) };
    let managed = NonNull::new(managed).filter(|_| status == 0).ok_or_else(failed)?;
    // SAFETY: the managed tensor is ours, and the binding makes no references into its memory.
    let managed = unsafe { Dlpack::from_raw(managed) };
    let (view, owner) = (describe(&managed), Owner::new(Export::Managed(managed)));
    let array = Array { view: view?, owner };
    if array.view.device.is_host() || stream.is_some() {
        return Ok((array, stream));
    }
    let (ordinal, mut current) = (array.view.device.ordinal() as i32, ptr::null_mut());
    // SAFETY: as above.
    match unsafe { (api.current_work_stream)(abi::CUDA, ordinal, &mut current) } {
        0 => Ok((array, Some(CudaStream::new(current.addr() as i64)))),
        _ => Err(failed()),
    }
}

fn by_capsule(
    object: &Bound<'_, PyAny>,
    stream: Option<CudaStream>,
) -> Result<(Array, Option<CudaStream>)> {
    let export = imported!(object.py(), "_frameworks", "export")?;
    let exported =
        export.call1((object, stream.map(|it| it.0.as_raw() as i64))).and_then(|it| it.extract());
    let (capsule, stream): (Bound<'_, PyCapsule>, Option<i64>) =
        exported.map_err(|cause| unshared(object, cause))?;
    let owner = Owner::new(Export::Object(capsule.clone().into_any().unbind()));
    let view =
        peek::<DLManagedTensorVersioned>(&capsule).or_else(|| peek::<DLManagedTensor>(&capsule));
    let Some(view) = view else {
        return invalid("`__dlpack__` returned a used or unknown capsule");
    };
    Ok((Array { view: view?, owner }, stream.map(CudaStream::new)))
}

/// What `capsule` holds, if that is an `M`. It is left unconsumed.
fn peek<M: InCapsule>(capsule: &Bound<'_, PyCapsule>) -> Option<Result<RawView>> {
    capsule.is_valid_checked(Some(M::NAME)).then(|| {
        let managed = capsule.pointer_checked(Some(M::NAME))?.cast::<M>();
        // SAFETY: a capsule's name says what it holds, which lives as long as the capsule. It is
        // only described here, and not deleted.
        describe(&ManuallyDrop::new(unsafe { Dlpack::from_raw(managed) }))
    })
}

fn describe<M: Managed>(managed: &Dlpack<M>) -> Result<RawView> {
    let mut view = managed.describe()?;
    // Receiving into a copy would leave the caller's tensor as it was.
    view.writable &= managed.flags()? & abi::IS_COPIED == 0;
    Ok(view)
}
