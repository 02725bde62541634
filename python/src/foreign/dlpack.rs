//! Borrowing by DLPack: through a type's table of C functions if it has one, else `__dlpack__`.

use std::ptr::{self, NonNull};

use pyo3::{intern, prelude::*, types::PyCapsule};
use smallvec::SmallVec;
use tensorlane::{Cuda, DType, DeviceId, Error};

use super::{
    Array, Export, Owner, Producer,
    dlpack_abi::{self as dl, Managed},
    dtypes, numbers, unshared,
};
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
            || dtypes::is_complex(array.dtype)
                && object.call_method0(intern!(py, "is_conj"))?.is_truthy()?)
    {
        let error = Error::invalid("the tensor is a lazily conjugated or negated view");
        return Err(error.with_remedy("call `resolve_conj` and `resolve_neg`").into());
    }
    // It also exports its integers of fewer bits as if they had eight.
    if producer.is_torch && matches!(array.dtype, DType::U8 | DType::I8) {
        let dtype = object.getattr(intern!(py, "dtype"))?.str()?;
        if !dtype.to_str()?.ends_with("int8") {
            let error = Error::invalid(format!("{dtype} would arrive as {}", array.dtype));
            return Err(error.with_remedy("view it as `torch.uint8`").into());
        }
    }
    array.writable &= !producer.is_immutable;
    let stream = stream.filter(|_| !array.device.is_host());
    Ok((array, stream))
}

fn exchange_api(table: &Bound<'_, PyAny>) -> Option<&'static dl::ExchangeApi> {
    let table =
        table.cast::<PyCapsule>().ok()?.pointer_checked(Some(dl::ExchangeApi::NAME)).ok()?;
    // SAFETY: a capsule of this name holds a table that lives as long as the process. Every
    // version of it starts with its number.
    unsafe {
        (table.cast::<dl::Version>().as_ref().major == dl::VERSION.major)
            .then(|| table.cast().as_ref())
    }
}

fn by_table(
    api: &dl::ExchangeApi,
    object: &Bound<'_, PyAny>,
    stream: Option<CudaStream>,
) -> Result<(Array, Option<CudaStream>)> {
    let (failed, mut managed) = (|| unshared(object, PyErr::fetch(object.py())), ptr::null_mut());
    // SAFETY: the table is that of the object's type, and we are attached to the interpreter.
    let status = unsafe { (api.managed_tensor_from_object)(object.as_ptr(), &mut managed) };
    let managed = NonNull::new(managed).filter(|_| status == 0).ok_or_else(failed)?;
    // SAFETY: the managed tensor is ours, and lives until its keepalive is released.
    let array = unsafe { versioned(managed, Owner::new(Export::Managed(managed)))? };
    if array.device.is_host() || stream.is_some() {
        return Ok((array, stream));
    }
    let (ordinal, mut current) = (array.device.ordinal() as i32, ptr::null_mut());
    // SAFETY: as above.
    match unsafe { (api.current_work_stream)(dl::CUDA, ordinal, &mut current) } {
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
    // SAFETY: a capsule's name says what it holds, which lives as long as the capsule.
    let array = unsafe {
        if capsule.is_valid_checked(Some(dl::Versioned::NAME)) {
            versioned(capsule.pointer_checked(Some(dl::Versioned::NAME))?.cast(), owner)?
        } else if let Ok(legacy) = capsule.pointer_checked(Some(dl::Legacy::NAME)) {
            array(&legacy.cast::<dl::Legacy>().as_ref().tensor, 0, owner)?
        } else {
            return invalid("`__dlpack__` returned a used or unknown capsule");
        }
    };
    Ok((array, stream.map(CudaStream::new)))
}

/// # Safety
/// `managed` must be a managed tensor, of any version, that `owner` keeps alive.
unsafe fn versioned(managed: NonNull<dl::Versioned>, owner: Owner) -> Result<Array> {
    // SAFETY: the caller's promise. Nothing but the version is read unless it is known.
    unsafe {
        match managed.cast::<dl::Version>().read().major {
            1 => array(&managed.as_ref().tensor, managed.as_ref().flags, owner),
            major => invalid(format!("DLPack {major} is not supported")),
        }
    }
}

/// # Safety
/// `tensor` must be valid, and `owner` must keep its memory alive.
unsafe fn array(tensor: &dl::Tensor, flags: u64, owner: Owner) -> Result<Array> {
    let device = match (tensor.device.kind, u32::try_from(tensor.device.id)) {
        (dl::CPU | dl::CUDA_HOST | dl::ROCM_HOST, _) => DeviceId::CPU,
        (dl::CUDA | dl::CUDA_MANAGED, Ok(ordinal)) => Cuda::device(ordinal),
        (kind, _) => return invalid(format!("DLPack's device type {kind} is not supported")),
    };
    let Ok(rank) = usize::try_from(tensor.ndim) else { return invalid("the rank is negative") };
    // SAFETY: a valid tensor's shape and strides are null, or have an entry for each dimension.
    let (shape, strides) = unsafe { (numbers(tensor.shape, rank), numbers(tensor.strides, rank)) };
    let Some(shape) = shape else { return invalid("the tensor gives no shape") };
    let mut shape: SmallVec<[usize; 4]> = shape.iter().map(|&len| len as usize).collect();
    let mut strides: Option<SmallVec<[isize; 4]>> =
        strides.map(|strides| strides.iter().map(|&stride| stride as isize).collect());
    let Some(dtype) = dtypes::from_dlpack(tensor.dtype, flags & dl::IS_PADDED != 0) else {
        return invalid(format!("there is no dtype for DLPack's {:?}", tensor.dtype));
    };
    // PyTorch counts packed 4-bit floats in pairs.
    if tensor.dtype.lanes == 2 {
        let (Some(len), None | Some([.., 1])) = (shape.last_mut(), strides.as_deref()) else {
            return invalid("pairs of 4-bit floats must be contiguous along a last axis");
        };
        *len = len.saturating_mul(2);
        let outer = strides.iter_mut().flat_map(|strides| &mut strides[..rank - 1]);
        outer.for_each(|stride| *stride = stride.saturating_mul(2));
    }
    let data = tensor.data.cast::<u8>();
    let first = if data.is_null() { data } else { data.wrapping_add(tensor.byte_offset as usize) };
    // Receiving into a copy would leave the caller's tensor as it was.
    let writable = flags & (dl::READ_ONLY | dl::IS_COPIED) == 0;
    Ok(Array { first, device, dtype, shape, strides, writable, owner })
}
