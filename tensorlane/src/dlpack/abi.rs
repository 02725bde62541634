//! The structures and numbers of `dlpack.h`, under its names.

use std::ffi::c_void;

/// The version of the tensors that are exported. It is the first with 8-bit floats.
pub const VERSION: DLPackVersion = DLPackVersion { major: 1, minor: 1 };

/// `kDLCPU`
pub const CPU: i32 = 1;
/// `kDLCUDA`
pub const CUDA: i32 = 2;
/// `kDLCUDAHost`: host memory that CUDA has pinned.
pub const CUDA_HOST: i32 = 3;
/// `kDLROCMHost`: host memory that ROCm has pinned.
pub const ROCM_HOST: i32 = 11;
/// `kDLCUDAManaged`
pub const CUDA_MANAGED: i32 = 13;

/// The flag of a tensor that must not be written.
pub const READ_ONLY: u64 = 1;
/// The flag of a tensor that its producer has copied for the consumer.
pub const IS_COPIED: u64 = 2;
/// The flag of a tensor of a sub-byte type, each of whose elements has a byte to itself.
pub const IS_PADDED: u64 = 4;

/// A version of the ABI.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DLPackVersion {
    /// Changes with the layout of the structures.
    pub major: u32,
    /// Changes when numbers are added.
    pub minor: u32,
}

/// Where memory lives.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DLDevice {
    /// [`CPU`], [`CUDA`] and so on.
    pub device_type: i32,
    /// The number among devices of that type.
    pub device_id: i32,
}

/// An element type.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DLDataType {
    /// The kind of number.
    pub code: u8,
    /// The width of one number.
    pub bits: u8,
    /// The numbers in one element.
    pub lanes: u16,
}

/// A view of memory, which it does not own.
#[repr(C)]
#[derive(Debug)]
pub struct DLTensor {
    /// With `byte_offset`, the element whose indices are all zero.
    pub data: *mut c_void,
    /// Where that lives.
    pub device: DLDevice,
    /// The number of axes.
    pub ndim: i32,
    /// The element type.
    pub dtype: DLDataType,
    /// The size along each axis.
    pub shape: *mut i64,
    /// In elements. Null means row-major.
    pub strides: *mut i64,
    /// What to add to `data`.
    pub byte_offset: u64,
}

/// A tensor and its owner, as before DLPack 1.0.
#[repr(C)]
#[derive(Debug)]
pub struct DLManagedTensor {
    /// The view.
    pub dl_tensor: DLTensor,
    /// The producer's own.
    pub manager_ctx: *mut c_void,
    /// What the consumer calls, once, when it has finished.
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

/// A tensor and its owner. Every version begins with the same three fields.
#[repr(C)]
#[derive(Debug)]
pub struct DLManagedTensorVersioned {
    /// The version of the rest.
    pub version: DLPackVersion,
    /// The producer's own.
    pub manager_ctx: *mut c_void,
    /// What the consumer calls, once, when it has finished.
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
    /// [`READ_ONLY`], [`IS_COPIED`] and [`IS_PADDED`].
    pub flags: u64,
    /// The view.
    pub dl_tensor: DLTensor,
}

#[cfg(target_pointer_width = "64")]
const _: () = {
    assert!(size_of::<DLTensor>() == 48 && size_of::<DLManagedTensor>() == 64);
    assert!(size_of::<DLManagedTensorVersioned>() == 80);
};
