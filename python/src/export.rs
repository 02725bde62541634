//! Exporting a tensor's memory to other libraries, by DLPack and by the buffer protocol.

use std::{
    ffi::{CStr, c_int},
    ptr::{self, NonNull},
};

use pyo3::{exceptions::PyBufferError, ffi, prelude::*, types::PyCapsule};
use tensorlane::{
    DType, DeviceId, Error, Tensor,
    dlpack::{
        Dlpack,
        abi::{DLDevice, DLManagedTensor, DLManagedTensorVersioned},
    },
};

use crate::{
    error::{Result, invalid},
    foreign::{InCapsule, dtypes},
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
    Ok(tensor.bitcast(dtype)?)
}

fn buffer_error(error: Error) -> PyErr {
    PyBufferError::new_err(error.message().to_owned())
}

pub(crate) fn dl_device(device: &DeviceId) -> PyResult<(i32, i32)> {
    DLDevice::try_from(device).map(|it| (it.device_type, it.device_id)).map_err(buffer_error)
}

unsafe extern "C" fn delete_unless_consumed<M: InCapsule>(capsule: *mut ffi::PyObject) {
    // SAFETY: a capsule that still has its first name still owns what `wrap` put in it.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) == 1 {
            let managed = ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr());
            drop(NonNull::new(managed.cast::<M>()).map(|it| Dlpack::from_raw(it)));
        }
    }
}

/// The deleter needs no interpreter, so a consumer may call it on any thread at any time.
fn wrap<M: InCapsule>(py: Python<'_>, view: View, copied: bool) -> PyResult<Bound<'_, PyCapsule>> {
    let exported = Dlpack::<M>::export(view.tensor.clone(), copied, Owned::new(view));
    let managed = exported.map_err(buffer_error)?.into_raw();
    // SAFETY: the name is static, and the export is deleted once: by the capsule or else here.
    unsafe {
        let capsule = ffi::PyCapsule_New(
            managed.as_ptr().cast(),
            M::NAME.as_ptr(),
            Some(delete_unless_consumed::<M>),
        );
        let capsule = Bound::from_owned_ptr_or_err(py, capsule);
        Ok(capsule.inspect_err(|_| drop(Dlpack::from_raw(managed)))?.cast_into_unchecked())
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
    let device = dl_device(view.tensor.device())?;
    if wanted.is_some_and(|wanted| wanted != device) {
        return refuse(&view.tensor, "is on another device: receive it with `device=`");
    }
    match versioned {
        true => wrap::<DLManagedTensorVersioned>(py, view, copied),
        false => wrap::<DLManagedTensor>(py, view, copied),
    }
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
