//! The allocator that an array has while we hold it: its own, except that frees are deferred.

use std::{
    ffi::{CStr, c_void},
    ptr,
    sync::OnceLock,
};

use pyo3::{ffi, prelude::*};

use crate::foreign::frees;

const CAPSULE: &CStr = c"mem_handler";

/// `PyDataMem_Handler`
#[repr(C)]
#[derive(Clone, Copy)]
struct Handler {
    name: [u8; 127],
    version: u8,
    context: *mut c_void,
    malloc: unsafe extern "C" fn(*mut c_void, usize) -> *mut c_void,
    calloc: unsafe extern "C" fn(*mut c_void, usize, usize) -> *mut c_void,
    realloc: unsafe extern "C" fn(*mut c_void, *mut c_void, usize) -> *mut c_void,
    free: unsafe extern "C" fn(*mut c_void, *mut c_void, usize),
}

/// The capsule of a handler, and that of ours around it. Both are kept for good.
struct Wrapped {
    theirs: Py<PyAny>,
    ours: Py<PyAny>,
    next: OnceLock<Box<Self>>,
}

/// A list that only grows, and so is read with no lock. Most programs have one handler.
static WRAPPED: OnceLock<Box<Wrapped>> = OnceLock::new();

#[inline]
fn find(capsule: *mut ffi::PyObject) -> Option<&'static Wrapped> {
    let mut all = std::iter::successors(WRAPPED.get(), |it| it.next.get());
    all.find(|it| it.theirs.as_ptr() == capsule || it.ours.as_ptr() == capsule).map(|it| &**it)
}

/// # Safety
/// `slot` must be null, or own a reference to the capsule of a handler.
#[inline]
pub(super) unsafe fn intercept(py: Python<'_>, slot: &mut *mut ffi::PyObject) -> PyResult<()> {
    if slot.is_null() {
        return Ok(());
    }
    // SAFETY: the caller's promise.
    unsafe {
        let wrapped = find(*slot).map_or_else(|| wrap(&Bound::from_borrowed_ptr(py, *slot)), Ok)?;
        replace(slot, wrapped.ours.bind(py));
    }
    Ok(())
}

/// # Safety
/// As for [`intercept`].
#[inline]
pub(super) unsafe fn restore(py: Python<'_>, slot: &mut *mut ffi::PyObject) {
    if let Some(wrapped) = find(*slot) {
        // SAFETY: the caller's promise.
        unsafe { replace(slot, wrapped.theirs.bind(py)) };
    }
}

/// # Safety
/// `slot` must own a reference to one of the capsules in [`WRAPPED`].
#[inline]
unsafe fn replace(slot: &mut *mut ffi::PyObject, capsule: &Bound<'_, PyAny>) {
    // SAFETY: the caller's promise. It is not the last reference, so no code runs.
    unsafe { ffi::Py_DECREF(std::mem::replace(slot, capsule.clone().into_ptr())) };
}

#[cold]
fn wrap(theirs: &Bound<'_, PyAny>) -> PyResult<&'static Wrapped> {
    let py = theirs.py();
    // SAFETY: a capsule of this name holds a handler, which lives as long as the capsule: for good.
    let ours = unsafe {
        let context = ffi::PyCapsule_GetPointer(theirs.as_ptr(), CAPSULE.as_ptr());
        let inner = context.cast::<Handler>().as_ref().ok_or_else(|| PyErr::fetch(py))?;
        let handler = Box::new(Handler { context, malloc, calloc, realloc, free, ..*inner });
        let capsule = ffi::PyCapsule_New(Box::into_raw(handler).cast(), CAPSULE.as_ptr(), None);
        Bound::from_owned_ptr_or_err(py, capsule)?.unbind()
    };
    let mut end = &WRAPPED;
    while let Some(wrapped) = end.get() {
        end = &wrapped.next;
    }
    let theirs = theirs.clone().unbind();
    Ok(end.get_or_init(|| Box::new(Wrapped { theirs, ours, next: OnceLock::new() })))
}

// NumPy calls these while attached to the interpreter, with the context that `wrap` gave it.

unsafe extern "C" fn malloc(inner: *mut c_void, len: usize) -> *mut c_void {
    // SAFETY: the context is the wrapped handler, and the call is passed on as it came.
    unsafe {
        let inner = &*inner.cast::<Handler>();
        (inner.malloc)(inner.context, len)
    }
}

unsafe extern "C" fn calloc(inner: *mut c_void, count: usize, size: usize) -> *mut c_void {
    // SAFETY: as in `malloc`.
    unsafe {
        let inner = &*inner.cast::<Handler>();
        (inner.calloc)(inner.context, count, size)
    }
}

unsafe extern "C" fn realloc(inner: *mut c_void, old: *mut c_void, len: usize) -> *mut c_void {
    // SAFETY: as in `malloc`. The copy stays within both allocations.
    unsafe {
        let Some(old_len) = frees::held_len(old.addr()) else {
            let inner = &*inner.cast::<Handler>();
            return (inner.realloc)(inner.context, old, len);
        };
        let new = malloc(inner, len);
        if !new.is_null() {
            ptr::copy_nonoverlapping(old.cast::<u8>(), new.cast(), len.min(old_len));
            free(inner, old, old_len);
        }
        new
    }
}

unsafe extern "C" fn free(inner: *mut c_void, memory: *mut c_void, len: usize) {
    let (inner, memory) = (inner.expose_provenance(), memory.expose_provenance());
    // SAFETY: as in `malloc`. A hold ends on a thread that is attached to the interpreter too.
    frees::when_released(memory, move || unsafe {
        let inner = &*ptr::with_exposed_provenance::<Handler>(inner);
        (inner.free)(inner.context, ptr::with_exposed_provenance_mut(memory), len);
    });
}
