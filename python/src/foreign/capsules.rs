//! What DLPack's Python protocol adds to its C structures.

use std::ffi::{CStr, c_int, c_void};

use pyo3::ffi::PyObject;
use tensorlane::dlpack::{
    Managed,
    abi::{DLManagedTensor, DLManagedTensorVersioned, DLPackVersion},
};

/// Either kind of managed tensor.
pub(crate) trait InCapsule: Managed {
    /// The name of a capsule that holds one, until it is consumed.
    const NAME: &CStr;
}

impl InCapsule for DLManagedTensor {
    const NAME: &CStr = c"dltensor";
}

impl InCapsule for DLManagedTensorVersioned {
    const NAME: &CStr = c"dltensor_versioned";
}

/// `DLPackExchangeAPI`
#[repr(C)]
pub(super) struct ExchangeApi {
    _version: DLPackVersion,
    _previous: *const c_void,
    _allocator: *const c_void,
    pub(super) managed_tensor_from_object:
        unsafe extern "C" fn(*mut PyObject, *mut *mut DLManagedTensorVersioned) -> c_int,
    _managed_tensor_to_object: *const c_void,
    _tensor_from_object: *const c_void,
    pub(super) current_work_stream: unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> c_int,
}

impl ExchangeApi {
    pub(super) const NAME: &CStr = c"dlpack_exchange_api";
}
