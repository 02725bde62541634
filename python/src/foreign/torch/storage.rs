//! A PyTorch storage, and the C++ pointer by which it owns its memory.

use std::{
    ffi::c_void,
    mem,
    ops::Range,
    ptr,
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use pyo3::{intern, prelude::*};
use tensorlane::{Code, Error};

use crate::{error::Result, imported};

/// The start of a `c10::DataPtr`. To free `data`, PyTorch calls `deleter(context)`, unless the
/// context is null. A kernel on another thread may replace all three at any time.
#[repr(C)]
pub(super) struct DataPtr {
    pub(super) data: AtomicUsize,
    pub(super) deleter: AtomicUsize,
    pub(super) context: AtomicUsize,
}

/// A `torch.UntypedStorage`.
pub(super) struct Storage {
    object: Py<PyAny>,
    /// The address of the `DataPtr` in its `c10::StorageImpl`.
    pointer: usize,
}

impl Storage {
    pub(super) fn of(tensor: &Bound<'_, PyAny>) -> Result<Self> {
        Self::new(tensor.call_method0(intern!(tensor.py(), "untyped_storage"))?)
    }

    pub(super) fn new(storage: Bound<'_, PyAny>) -> Result<Self> {
        let pointer = implementation(&storage)? + offset(storage.py())?;
        Ok(Self { object: storage.unbind(), pointer })
    }

    pub(super) fn clone_ref(&self, py: Python<'_>) -> Self {
        Self { object: self.object.clone_ref(py), pointer: self.pointer }
    }

    pub(super) fn object(&self) -> &Py<PyAny> {
        &self.object
    }

    pub(super) fn pointer(&self) -> &DataPtr {
        // SAFETY: the object keeps its `StorageImpl` alive, and `offset` has found this in one.
        unsafe { &*ptr::with_exposed_provenance(self.pointer) }
    }

    pub(super) fn context(&self) -> usize {
        self.pointer().context.load(SeqCst)
    }

    /// Its memory. Asking for that gives a copy-on-write storage memory of its own.
    pub(super) fn memory(&self, py: Python<'_>) -> Result<Range<usize>> {
        let ask = |name| self.object.bind(py).call_method0(name)?.extract::<usize>();
        let (start, len) = (ask(intern!(py, "data_ptr"))?, ask(intern!(py, "nbytes"))?);
        if start != self.pointer().data.load(SeqCst) {
            return Err(unknown_layout().into());
        }
        Ok(start..start + len)
    }
}

/// # Safety
/// `deleter` and `context` must be from one [`DataPtr`], which has given up owning them.
pub(super) unsafe fn delete(deleter: usize, context: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        let deleter = ptr::with_exposed_provenance::<c_void>(deleter);
        let deleter = mem::transmute::<*const c_void, unsafe extern "C" fn(*mut c_void)>(deleter);
        deleter(ptr::with_exposed_provenance_mut(context));
    }
}

fn implementation(storage: &Bound<'_, PyAny>) -> PyResult<usize> {
    storage.getattr(intern!(storage.py(), "_cdata"))?.extract()
}

/// Where a `StorageImpl` has its `DataPtr`. That is no stable interface, so it is looked for in a
/// new storage, whose context is known to be its data.
fn offset(py: Python<'_>) -> Result<usize> {
    static FOUND: OnceLock<Option<usize>> = OnceLock::new();
    if FOUND.get().is_none() {
        let storage = imported!(py, "_frameworks", "new_storage")?.call0()?;
        let data: usize = storage.call_method0("data_ptr")?.extract()?;
        let start = ptr::with_exposed_provenance::<[usize; 7]>(implementation(&storage)?);
        // SAFETY: a `StorageImpl` has a virtual table, a count, a `DataPtr` of four words and a size,
        // and no other thread has this one.
        let words = unsafe { start.read() };
        let found = words.windows(3).position(|it| it[0] == data && it[1] != data && it[2] == data);
        let _ = FOUND.set(found.map(|word| word * size_of::<usize>()));
    }
    Ok(FOUND.get().copied().flatten().ok_or_else(unknown_layout)?)
}

#[cold]
fn unknown_layout() -> Error {
    Error::new(Code::Unimplemented, "this build of PyTorch has storages that cannot be held")
        .with_remedy("upgrade tensorlane, or use memory from `tensorlane.empty` directly")
}
