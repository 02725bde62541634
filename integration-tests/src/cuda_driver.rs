//! The driver's calls that [`Gpu`](crate::cuda::Gpu) makes, from the library that tensorlane uses.
//!
//! cudarc's own would prefer `libcuda.so`, which may be the toolkit's stub.

use std::{
    ffi::{c_int, c_uint, c_void},
    sync::LazyLock,
};

pub(crate) use cudarc::driver::sys::*;
use libloading::Library;

static LIBRARY: LazyLock<Library> = LazyLock::new(|| {
    // SAFETY: it is the driver, which is never unloaded.
    unsafe { Library::new("libcuda.so.1") }.expect("there is a driver")
});

macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[allow(non_snake_case)]
        pub(crate) unsafe fn $name($($argument: $type),*) -> CUresult {
            const _: unsafe fn($($type),*) -> CUresult = cudarc::driver::sys::$name;
            type Function = unsafe extern "C" fn($($type),*) -> CUresult;
            static FOUND: LazyLock<Function> = LazyLock::new(|| {
                // SAFETY: it has the type just checked.
                *unsafe { LIBRARY.get(stringify!($name).as_bytes()) }.expect("the driver has it")
            });
            // SAFETY: the caller keeps the driver's rules for it.
            unsafe { FOUND($($argument),*) }
        }
    )*};
}

functions! {
    cuCtxPopCurrent_v2(context: *mut CUcontext);
    cuCtxPushCurrent_v2(context: CUcontext);
    cuDeviceGetCount(count: *mut c_int);
    cuDevicePrimaryCtxRelease_v2(device: CUdevice);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuLaunchHostFunc(stream: CUstream, function: CUhostFn, argument: *mut c_void);
    cuMemAddressFree(address: u64, len: usize);
    cuMemAddressReserve(address: *mut u64, len: usize, alignment: usize, wish: u64, flags: u64);
    cuMemAllocAsync(address: *mut u64, len: usize, stream: CUstream);
    cuMemAlloc_v2(address: *mut u64, len: usize);
    cuMemCreate(handle: *mut u64, len: usize, kind: *const CUmemAllocationProp, flags: u64);
    cuMemFreeHost(address: *mut c_void);
    cuMemFree_v2(address: u64);
    cuMemGetAllocationGranularity(
        len: *mut usize, kind: *const CUmemAllocationProp, which: CUmemAllocationGranularity_flags
    );
    cuMemHostAlloc(address: *mut *mut c_void, len: usize, flags: c_uint);
    cuMemMap(address: u64, len: usize, offset: usize, handle: u64, flags: u64);
    cuMemRelease(handle: u64);
    cuMemSetAccess(address: u64, len: usize, access: *const CUmemAccessDesc, count: usize);
    cuMemUnmap(address: u64, len: usize);
    cuMemcpyAsync(dst: u64, src: u64, len: usize, stream: CUstream);
    cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    cuStreamDestroy_v2(stream: CUstream);
    cuStreamSynchronize(stream: CUstream);
}
