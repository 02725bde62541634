//! Borrowing from NumPy, through the fields that its C API publishes.

mod allocator;

use std::{ffi::c_int, ops::Range, sync::OnceLock};

use pyo3::{ffi, intern, prelude::*, types::PyType};
use tensorlane::{DType, Error};

use super::{Array, Export, Owner, frees, numbers};
use crate::{error::Result, imported};

/// `PyArrayObject_fields`, from NumPy 1.22 on.
#[repr(C)]
struct Fields {
    _object: ffi::PyObject,
    data: *mut u8,
    rank: c_int,
    shape: *const isize,
    strides: *const isize,
    base: *mut ffi::PyObject,
    dtype: *mut ffi::PyObject,
    flags: c_int,
    _weak_references: *mut ffi::PyObject,
    _buffer_info: *mut u8,
    /// The capsule of the allocator that `data` came from.
    handler: *mut ffi::PyObject,
}

const OWNS_DATA: c_int = 0x4;
const WRITABLE: c_int = 0x400;
const WARNS_ON_WRITE: c_int = 1 << 31;

struct Types {
    ndarray: Py<PyType>,
    /// NumPy's own instances of the plain dtypes, which have no fields, metadata or byte order.
    dtypes: Vec<(Py<PyAny>, DType)>,
}

static TYPES: OnceLock<Types> = OnceLock::new();

/// Has arrays recognised from now on. NumPy must have been imported.
pub(super) fn recognise(py: Python<'_>) -> Result<()> {
    if TYPES.get().is_some() {
        return Ok(());
    }
    let found = imported!(py, "_frameworks", "numpy_types")?.call1((size_of::<Fields>(),))?;
    if let Some((ndarray, dtypes)) = found.extract::<Option<(_, Vec<(_, String)>)>>()? {
        let dtypes = dtypes.into_iter().filter_map(|(it, name)| Some((it, name.parse().ok()?)));
        let _ = TYPES.set(Types { ndarray, dtypes: dtypes.collect() });
    }
    Ok(())
}

/// An `ndarray`, or an instance of a subclass.
#[derive(Clone, Copy)]
pub(super) struct Ndarray<'a, 'py>(&'a Bound<'py, PyAny>);

impl<'a, 'py> Ndarray<'a, 'py> {
    #[inline]
    pub(super) fn of(object: &'a Bound<'py, PyAny>) -> Option<Self> {
        let ndarray = TYPES.get()?.ndarray.as_ptr().cast();
        // SAFETY: both objects are alive.
        (unsafe { ffi::PyObject_TypeCheck(object.as_ptr(), ndarray) } != 0).then_some(Self(object))
    }

    /// A reference made from this must end before any Python code runs.
    #[inline]
    fn fields(self) -> *mut Fields {
        self.0.as_ptr().cast()
    }

    #[inline]
    fn plain_dtype(self) -> Option<DType> {
        // SAFETY: it is an array, and we are attached to the interpreter.
        let dtype = unsafe { (*self.fields()).dtype };
        TYPES.get()?.dtypes.iter().find(|(it, _)| it.as_ptr() == dtype).map(|it| it.1)
    }

    /// Its description, unless its class or its dtype needs a closer look.
    #[inline]
    pub(super) fn plain(object: &Bound<'py, PyAny>) -> Option<Result<Array>> {
        if object.get_type_ptr().cast() != TYPES.get()?.ndarray.as_ptr() {
            return None;
        }
        let (array, dtype) = (Ndarray(object), Ndarray(object).plain_dtype()?);
        // SAFETY: as above. Its shape and strides have an entry for each dimension.
        let (fields, shape, strides) = unsafe {
            let (fields, rank) = (&*array.fields(), (*array.fields()).rank as usize);
            (fields, numbers(fields.shape, rank)?, numbers(fields.strides, rank))
        };
        let writable = fields.flags & (WRITABLE | WARNS_ON_WRITE) == WRITABLE;
        let owner = Owner::new(Export::Object(object.clone().unbind()));
        Some(Array::on_host(fields.data, dtype, (shape, strides), writable, owner))
    }

    #[inline]
    pub(super) fn address(self) -> usize {
        // SAFETY: as above.
        unsafe { (*self.fields()).data.addr() }
    }

    #[inline]
    pub(super) fn owns_memory(self) -> bool {
        // SAFETY: as above.
        unsafe { (*self.fields()).flags & OWNS_DATA != 0 }
    }

    /// What it is a view of.
    #[inline]
    pub(super) fn base(self) -> Option<Bound<'py, PyAny>> {
        // SAFETY: as above. The base is null, or an object that the array keeps alive.
        unsafe { Bound::from_borrowed_ptr_or_opt(self.0.py(), (*self.fields()).base) }
    }

    #[inline]
    fn nbytes(self) -> PyResult<usize> {
        // SAFETY: as in `plain`.
        let shape = unsafe { numbers((*self.fields()).shape, (*self.fields()).rank as usize) };
        match shape.zip(self.plain_dtype().and_then(DType::bits)) {
            Some((shape, bits)) => Ok(shape.iter().product::<isize>() as usize * (bits / 8)),
            None => self.0.getattr(intern!(self.0.py(), "nbytes"))?.extract(),
        }
    }

    /// Keeps the memory that it owns, of which `addresses` is about to be used.
    #[inline]
    pub(super) fn hold(self, addresses: &Range<usize>) -> Result<Hold> {
        let (len, start) = (self.nbytes()?, self.address());
        if addresses.start < start || addresses.end > start + len {
            return Err(Error::invalid("it is a view of memory that a resize has freed").into());
        }
        // SAFETY: as above. An array's handler is null or a capsule that it has a reference to.
        unsafe { allocator::intercept(self.0.py(), &mut (*self.fields()).handler)? };
        frees::hold(start, len);
        Ok(Hold { array: self.0.clone().unbind(), start })
    }
}

/// Keeps an array's memory, even through `resize(refcheck=False)`.
pub(super) struct Hold {
    array: Py<PyAny>,
    start: usize,
}

impl Hold {
    #[inline]
    pub(super) fn release(self, py: Python<'_>) {
        let array = self.array.into_bound(py);
        let now = Ndarray(&array);
        // After a resize, the array's new memory may have holds of its own.
        if frees::release(self.start)
            && (now.address() == self.start || frees::held_len(now.address()).is_none())
        {
            // SAFETY: as in `hold`.
            unsafe { allocator::restore(py, &mut (*now.fields()).handler) };
        }
    }
}
