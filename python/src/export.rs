//! Exporting a tensor's memory to other libraries, by DLPack and by the buffer protocol.

use std::{
    ffi::{CStr, c_int},
    ptr,
};

use pyo3::{exceptions::PyBufferError, ffi, prelude::*, types::PyCapsule};
use tensorlane::{DType, DeviceId, Tensor};

use crate::{
    device,
    error::{Result, invalid},
    foreign::{dlpack_abi as dl, dtypes},
    fork::Owned,
    limits,
    tensor::{PyTensor, View},
};

fn refuse<T>(tensor: &Tensor, why: &str) -> PyResult<T> {
    Err(PyBufferError::new_err(format!("{tensor:?} {why}")))
}

fn strides(tensor: &Tensor) -> PyResult<Vec<isize>> {
    tensor.strides().map_or_else(|| refuse(tensor, "is pages, which no strides describe"), Ok)
}

/// A dense copy of a host tensor.
pub(crate) fn copy(py: Python<'_>, tensor: &Tensor) -> Result<Tensor> {
    if !tensor.device().is_host() {
        return Ok(refuse(tensor, "is not in host memory, and only that is copied")?);
    }
    limits::room_for::<u8>(tensor.nbytes())?;
    Ok(py.detach(|| {
        let copy = Tensor::zeros(tensor.dtype(), tensor.shape())?;
        copy.copy_from(&tensor.to_vec::<u8>()?).map(|()| copy)
    })?)
}

/// The same memory, as a type of the same width that NumPy has.
pub(crate) fn as_bits(tensor: &Tensor) -> Result<Tensor> {
    let dtype = match tensor.dtype().bits() {
        _ if !tensor.device().is_host() => {
            return invalid(format!("{tensor:?} is not on the host"));
        }
        _ if dtypes::format(tensor.dtype()).is_some() => return Ok(tensor.clone()),
        Some(8) => DType::U8,
        Some(16) => DType::U16,
        _ => return invalid(format!("NumPy has no type for {tensor:?}")),
    };
    let (buffer, strides) = (tensor.buffer().clone(), strides(tensor)?);
    let offset = tensor.address().addr() - buffer.address().addr();
    Ok(Tensor::strided(buffer, dtype, tensor.shape(), Some(&strides), offset)?)
}

pub(crate) fn dl_device(device: &DeviceId) -> PyResult<(i32, i32)> {
    match device {
        _ if device.is_host() => Ok((dl::CPU, 0)),
        _ if device::is_cuda(device) => Ok((dl::CUDA, device.ordinal() as i32)),
        _ => Err(PyBufferError::new_err(format!("DLPack has no number for {device}"))),
    }
}

/// What a consumer holds. The managed tensor comes first, so that one pointer is to both.
#[repr(C)]
struct Exported<M> {
    managed: M,
    _numbers: [Vec<i64>; 2],
    _view: Owned<View>,
}

/// Needs no interpreter, so a consumer may call it on any thread at any time.
unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: `wrap` made the box, and DLPack has the deleter called once.
    drop(unsafe { Box::from_raw(managed.cast::<Exported<M>>()) });
}

unsafe extern "C" fn delete_unless_consumed<M: dl::Managed>(capsule: *mut ffi::PyObject) {
    // SAFETY: a capsule that still has its first name still owns what `wrap` put in it.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) == 1 {
            delete::<M>(ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr()).cast());
        }
    }
}

fn wrap<M: dl::Managed>(py: Python<'_>, exported: Exported<M>) -> PyResult<Bound<'_, PyCapsule>> {
    let exported = Box::into_raw(Box::new(exported));
    // SAFETY: the name is static, and the box is freed once: by the capsule or else here.
    unsafe {
        let capsule = ffi::PyCapsule_New(
            exported.cast(),
            M::NAME.as_ptr(),
            Some(delete_unless_consumed::<M>),
        );
        let capsule = Bound::from_owned_ptr_or_err(py, capsule);
        Ok(capsule.inspect_err(|_| delete::<M>(exported.cast()))?.cast_into_unchecked())
    }
}

/// The capsule that `__dlpack__` returns.
pub(crate) fn capsule(
    py: Python<'_>,
    view: View,
    versioned: bool,
    wanted: Option<(i32, i32)>,
    copied: bool,
) -> PyResult<Bound<'_, PyCapsule>> {
    let tensor = &view.tensor;
    let (kind, id) = dl_device(tensor.device())?;
    if wanted.is_some_and(|wanted| wanted != (kind, id)) {
        return refuse(tensor, "is on another device: receive it with `device=`");
    }
    let Some((mut dtype, padded)) = dtypes::to_dlpack(tensor.dtype()) else {
        return refuse(tensor, "has a type that DLPack lacks");
    };
    let mut shape: Vec<_> = tensor.shape().iter().map(|&len| len as i64).collect();
    let mut strides: Vec<_> = strides(tensor)?.into_iter().map(|it| it as i64).collect();
    // PyTorch counts packed 4-bit floats in pairs.
    if let (DType::PackedF4E2M1, Some(len), [outer @ .., 1]) =
        (tensor.dtype(), shape.last_mut(), &mut strides[..])
        && *len % 2 == 0
        && outer.iter().all(|stride| stride % 2 == 0)
    {
        (dtype.lanes, *len) = (2, *len / 2);
        outer.iter_mut().for_each(|stride| *stride /= 2);
    }
    let described = dl::Tensor {
        data: tensor.address().cast(),
        device: dl::Device { kind, id },
        ndim: shape.len() as i32,
        dtype,
        shape: shape.as_mut_ptr(),
        strides: strides.as_mut_ptr(),
        byte_offset: 0,
    };
    let read_only = !tensor.buffer().is_writable();
    if !versioned && (read_only || padded) {
        return refuse(tensor, "is read-only or padded, which only DLPack 1.0 and later can say");
    }
    let (context, _numbers, _view) = (ptr::null_mut(), [shape, strides], Owned::new(view));
    if !versioned {
        let managed = dl::Legacy { tensor: described, context, deleter: Some(delete) };
        return wrap(py, Exported { managed, _numbers, _view });
    }
    let flags = [(read_only, dl::READ_ONLY), (copied, dl::IS_COPIED), (padded, dl::IS_PADDED)];
    let flags = flags.iter().filter(|(set, _)| *set).map(|(_, flag)| flag).sum();
    let (version, deleter) = (dl::VERSION, Some(delete as _));
    let managed = dl::Versioned { version, context, deleter, flags, tensor: described };
    wrap(py, Exported { managed, _numbers, _view })
}

/// The shape and the strides that a `Py_buffer` points to.
type Numbers = [Vec<isize>; 2];

/// # Safety
/// `view` must be valid for writes.
pub(crate) unsafe fn fill_view(
    owner: Bound<'_, PyTensor>,
    view: *mut ffi::Py_buffer,
    flags: c_int,
) -> PyResult<()> {
    // SAFETY: the caller's promise. A view that is refused must hold no object.
    unsafe { view.write(ffi::Py_buffer::new()) };
    let (tensor, asked) = (owner.get().tensor(), |flag| flags & flag == flag);
    let (format, bits) = (dtypes::format(tensor.dtype()), tensor.dtype().bits());
    let Some(itemsize) = bits.filter(|bits| bits % 8 == 0).map(|bits| bits as isize / 8) else {
        return refuse(tensor, "has a type that the buffer protocol lacks");
    };
    let dense = tensor.is_contiguous();
    let needs_dense = !asked(ffi::PyBUF_STRIDES)
        || asked(ffi::PyBUF_C_CONTIGUOUS)
        || asked(ffi::PyBUF_ANY_CONTIGUOUS);
    let has_one_order = dense && tensor.shape().iter().filter(|&&len| len > 1).count() <= 1;
    if !tensor.device().is_host() {
        return refuse(tensor, "is not in host memory");
    } else if asked(ffi::PyBUF_WRITABLE) && !tensor.buffer().is_writable() {
        return refuse(tensor, "is read-only");
    } else if asked(ffi::PyBUF_FORMAT) && format.is_none() {
        return refuse(tensor, "has a type that the buffer protocol lacks: use DLPack");
    } else if needs_dense && !dense || asked(ffi::PyBUF_F_CONTIGUOUS) && !has_one_order {
        return refuse(tensor, "is not contiguous");
    }
    let mut numbers: Box<Numbers> = Box::new([
        tensor.shape().iter().map(|&len| len as isize).collect(),
        strides(tensor)?.into_iter().map(|stride| stride.wrapping_mul(itemsize)).collect(),
    ]);
    let [shape, strides] = [(0, ffi::PyBUF_ND), (1, ffi::PyBUF_STRIDES)].map(|(at, flag)| {
        let given = asked(flag) && !numbers[at].is_empty();
        if given { numbers[at].as_mut_ptr() } else { ptr::null_mut() }
    });
    let format = format.filter(|_| asked(ffi::PyBUF_FORMAT)).map_or(ptr::null(), CStr::as_ptr);
    let filled = ffi::Py_buffer {
        buf: tensor.address().cast(),
        len: tensor.nbytes() as isize,
        itemsize,
        readonly: c_int::from(!tensor.buffer().is_writable()),
        ndim: if asked(ffi::PyBUF_ND) { tensor.shape().len() as c_int } else { 1 },
        format: format.cast_mut(),
        shape,
        strides,
        suboffsets: ptr::null_mut(),
        internal: Box::into_raw(numbers).cast(),
        obj: owner.into_ptr(),
    };
    // SAFETY: the caller's promise.
    unsafe { view.write(filled) };
    Ok(())
}

/// # Safety
/// [`fill_view`] must have filled `view` in, and it must not be used again.
pub(crate) unsafe fn release_view(view: *mut ffi::Py_buffer) {
    // SAFETY: the caller's promise.
    drop(unsafe { Box::from_raw((*view).internal.cast::<Numbers>()) });
}
