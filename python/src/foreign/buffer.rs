//! Borrowing by the buffer protocol.

use std::ffi::{CStr, c_int};

use pyo3::{exceptions::PyException, ffi, prelude::*};
use tensorlane::{DType, Error};

use super::{Array, Export, Owner, dtypes, numbers};
use crate::error::{Result, invalid};

#[inline]
pub(super) fn is_offered(object: &Bound<'_, PyAny>) -> bool {
    // SAFETY: the object is alive.
    unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) != 0 }
}

/// `None` if `object` lacks the protocol, and else its array or why it will not give it.
#[inline]
pub(super) fn borrow(object: &Bound<'_, PyAny>) -> Result<Option<PyResult<Array>>> {
    if !is_offered(object) {
        return Ok(None);
    }
    let refusal = match request(object, ffi::PyBUF_RECORDS_RO) {
        Ok(view) => return array(view, None).map(|array| Some(Ok(array))),
        Err(refusal) if refusal.is_instance_of::<PyException>(object.py()) => refusal,
        Err(interrupt) => return Err(interrupt.into()),
    };
    // The protocol has no format for the types of `ml_dtypes`, but NumPy gives a view without one.
    if let Some(dtype) = named_dtype(object)
        && let Ok(view) = request(object, ffi::PyBUF_STRIDES)
    {
        return array(view, Some(dtype)).map(|array| Some(Ok(array)));
    }
    Ok(Some(Err(refusal)))
}

#[inline]
pub(super) fn request(object: &Bound<'_, PyAny>, flags: c_int) -> PyResult<Box<ffi::Py_buffer>> {
    // Boxed, because some exporters point a view into itself.
    let mut view = Box::new(ffi::Py_buffer::new());
    // SAFETY: the object is alive, and the view is there to be filled in.
    match unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &mut *view, flags) } {
        0 => Ok(view),
        _ => Err(PyErr::fetch(object.py())),
    }
}

fn named_dtype(object: &Bound<'_, PyAny>) -> Option<DType> {
    let dtype = object.getattr("dtype").ok()?;
    dtype.getattr("isnative").ok()?.is_truthy().ok().filter(|&native| native)?;
    dtype.getattr("name").ok()?.to_string().parse().ok()
}

#[inline]
fn array(view: Box<ffi::Py_buffer>, named: Option<DType>) -> Result<Array> {
    let (rank, itemsize, writable) = (view.ndim as usize, view.itemsize, view.readonly == 0);
    let first = view.buf.cast();
    // SAFETY: a view's format is null or a string, and its shape and strides are null or have an
    // entry for each dimension. All live as long as the view, which is boxed and is released
    // only after this call, from the deferred queue.
    let (format, shape, strides) = unsafe {
        let format = if view.format.is_null() { c"B" } else { CStr::from_ptr(view.format) };
        (format, numbers(view.shape, rank), numbers(view.strides, rank))
    };
    let owner = Owner::new(Export::View(view));
    let dtype = named.or_else(|| dtypes::from_format(format.to_bytes(), itemsize));
    let Some(dtype) = dtype.filter(|dtype| dtype.bits() == Some(itemsize as usize * 8)) else {
        return Err(unsupported(format).into());
    };
    let Some(shape) = shape else { return invalid("the buffer gives no shape") };
    Array::on_host(first, dtype, (shape, strides), writable, owner)
}

#[cold]
fn unsupported(format: &CStr) -> Error {
    match format.to_bytes() {
        b"O" => Error::invalid("an object array holds pointers, which mean nothing to a peer")
            .with_remedy("convert it to a numeric type, or use `Tensor.from_strings`"),
        [b'>' | b'!', ..] => Error::invalid("the array is big-endian")
            .with_remedy("convert it to the native byte order"),
        [b'T', ..] => Error::invalid("there is no dtype for structured elements")
            .with_remedy("give a dict of its fields"),
        _ => Error::invalid(format!("there is no dtype for elements of format {format:?}")),
    }
}
