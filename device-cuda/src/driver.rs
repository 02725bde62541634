//! The driver library, loaded at run time.
//!
//! cudarc supplies the types. Its own wrappers panic on a missing symbol, and return the status as
//! an enum, which a newer driver's codes would make undefined. So the calls go through this table,
//! whose signatures the compiler checks against cudarc's.

#![allow(non_snake_case, clippy::too_many_arguments, reason = "these are the driver's functions")]

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_ulonglong, c_void},
    sync::OnceLock,
    time::Duration,
};

use cudarc::driver::sys::{self, *};
use libloading::Library;
use parking_lot::RwLock;
use transport_core::{Code, Error, Result};

/// The first with dma-buf export.
const OLDEST_VERSION: c_int = 11_070;

/// Not `libcuda.so`, which many hosts lack, and which on others is the toolkit's stub for linking.
const LIBRARY: &str = "libcuda.so.1";

static TABLE: OnceLock<Result<Table, String>> = OnceLock::new();
static EXITING: RwLock<bool> = RwLock::new(false);

/// A call that did not succeed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Failure {
    call: &'static str,
    status: u32,
}

macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        struct Table { library: Library, $($name: Option<unsafe extern "C" fn($($type),*) -> u32>,)* }

        impl Table {
            /// # Safety
            /// It must be the driver, and the table must never be dropped.
            unsafe fn of(library: Library) -> Self {
                $(const _: unsafe fn($($type),*) -> CUresult = sys::$name;)*
                // SAFETY: each symbol has the type just checked.
                unsafe { Self { $($name: library.get(stringify!($name).as_bytes()).ok().map(|it| *it),)* library } }
            }
        }

        $(
            /// # Safety
            /// As the driver's documentation says.
            pub(crate) unsafe fn $name($($argument: $type),*) -> Result<(), Failure> {
                let status = match TABLE.get().and_then(|table| table.as_ref().ok()?.$name) {
                    // SAFETY: the caller's promise.
                    Some(function) => unsafe { function($($argument),*) },
                    None => CUresult::CUDA_ERROR_NOT_SUPPORTED as u32,
                };
                if status == 0 { Ok(()) } else { Err(Failure { call: stringify!($name), status }) }
            }
        )*
    };
}

functions! {
    cuInit(flags: c_uint);
    cuDriverGetVersion(version: *mut c_int);

    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice);
    cuDeviceGetPCIBusId(address: *mut c_char, len: c_int, device: CUdevice);
    cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice);
    cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice);
    cuDeviceCanAccessPeer(can: *mut c_int, device: CUdevice, peer: CUdevice);

    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuDevicePrimaryCtxRelease_v2(device: CUdevice);
    cuDevicePrimaryCtxGetState(device: CUdevice, flags: *mut c_uint, active: *mut c_int);
    cuCtxPushCurrent_v2(context: CUcontext);
    cuCtxPopCurrent_v2(context: *mut CUcontext);
    cuCtxSynchronize();
    cuCtxGetDevice(device: *mut CUdevice);
    cuCtxEnablePeerAccess(peer: CUcontext, flags: c_uint);
    cuThreadExchangeStreamCaptureMode(mode: *mut CUstreamCaptureMode);

    cuMemAlloc_v2(address: *mut CUdeviceptr, len: usize);
    cuMemFree_v2(address: CUdeviceptr);
    cuMemHostAlloc(address: *mut *mut c_void, len: usize, flags: c_uint);
    cuMemFreeHost(address: *mut c_void);
    cuMemGetAddressRange_v2(base: *mut CUdeviceptr, len: *mut usize, address: CUdeviceptr);
    cuPointerGetAttributes(
        count: c_uint, attributes: *mut CUpointer_attribute, values: *mut *mut c_void,
        address: CUdeviceptr
    );
    cuPointerGetAttribute(value: *mut c_void, attribute: CUpointer_attribute, address: CUdeviceptr);
    cuPointerSetAttribute(value: *const c_void, attribute: CUpointer_attribute, address: CUdeviceptr);

    cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    cuStreamCreateWithPriority(stream: *mut CUstream, flags: c_uint, priority: c_int);
    cuStreamDestroy_v2(stream: CUstream);
    cuStreamSynchronize(stream: CUstream);
    cuStreamQuery(stream: CUstream);
    cuLaunchHostFunc(stream: CUstream, function: CUhostFn, argument: *mut c_void);
    cuStreamGetCtx(stream: CUstream, context: *mut CUcontext);
    cuStreamIsCapturing(stream: CUstream, status: *mut CUstreamCaptureStatus);
    cuEventCreate(event: *mut CUevent, flags: c_uint);
    cuEventDestroy_v2(event: CUevent);
    cuEventRecord(event: CUevent, stream: CUstream);
    cuEventQuery(event: CUevent);
    cuEventSynchronize(event: CUevent);

    cuMemcpyAsync(dst: CUdeviceptr, src: CUdeviceptr, len: usize, stream: CUstream);
    cuMemcpyPeerAsync(
        dst: CUdeviceptr, dst_context: CUcontext, src: CUdeviceptr, src_context: CUcontext,
        len: usize, stream: CUstream
    );
    cuMemcpy2DAsync_v2(copy: *const CUDA_MEMCPY2D, stream: CUstream);
    cuMemcpyBatchAsync(
        dsts: *mut CUdeviceptr, srcs: *mut CUdeviceptr, lens: *mut usize, count: usize,
        attributes: *mut CUmemcpyAttributes, firsts: *mut usize, attribute_count: usize,
        failed: *mut usize, stream: CUstream
    );

    cuModuleLoadDataEx(
        module: *mut CUmodule, image: *const c_void, count: c_uint, options: *mut CUjit_option,
        values: *mut *mut c_void
    );
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    cuModuleUnload(module: CUmodule);
    cuLaunchKernel(
        function: CUfunction, blocks_x: c_uint, blocks_y: c_uint, blocks_z: c_uint,
        threads_x: c_uint, threads_y: c_uint, threads_z: c_uint, shared_bytes: c_uint,
        stream: CUstream, arguments: *mut *mut c_void, extra: *mut *mut c_void
    );

    cuMemRetainAllocationHandle(handle: *mut CUmemGenericAllocationHandle, address: *mut c_void);
    cuMemRelease(handle: CUmemGenericAllocationHandle);
    cuMemExportToShareableHandle(
        shared: *mut c_void, handle: CUmemGenericAllocationHandle, kind: CUmemAllocationHandleType,
        flags: c_ulonglong
    );
    cuMemImportFromShareableHandle(
        handle: *mut CUmemGenericAllocationHandle, shared: *mut c_void, kind: CUmemAllocationHandleType
    );
    cuMemAddressReserve(
        address: *mut CUdeviceptr, len: usize, alignment: usize, wish: CUdeviceptr, flags: c_ulonglong
    );
    cuMemAddressFree(address: CUdeviceptr, len: usize);
    cuMemMap(
        address: CUdeviceptr, len: usize, offset: usize, handle: CUmemGenericAllocationHandle,
        flags: c_ulonglong
    );
    cuMemUnmap(address: CUdeviceptr, len: usize);
    cuMemSetAccess(address: CUdeviceptr, len: usize, access: *const CUmemAccessDesc, count: usize);

    cuIpcGetMemHandle(handle: *mut CUipcMemHandle, base: CUdeviceptr);
    cuIpcOpenMemHandle_v2(base: *mut CUdeviceptr, handle: CUipcMemHandle, flags: c_uint);
    cuIpcCloseMemHandle(base: CUdeviceptr);
    cuMemGetHandleForAddressRange(
        handle: *mut c_void, address: CUdeviceptr, len: usize, kind: CUmemRangeHandleType,
        flags: c_ulonglong
    );
    cuFlushGPUDirectRDMAWrites(
        target: CUflushGPUDirectRDMAWritesTarget, scope: CUflushGPUDirectRDMAWritesScope
    );
}

/// Loads the library, and gives its version, as 12080 for 12.8. That is harmless to a process that
/// is yet to fork, or to set `CUDA_VISIBLE_DEVICES`.
pub(crate) fn load() -> Result<c_int> {
    // SAFETY: this runs the driver library's initialisers, which is what the caller asks for.
    let open = || unsafe { Library::new(LIBRARY).map(|library| Table::of(library)) };
    if let Err(why) = TABLE.get_or_init(|| open().map_err(|why| why.to_string())) {
        let error = Error::unavailable(format!("CUDA is unavailable: {why}"));
        return Err(error.with_remedy("install the NVIDIA driver, or give the container a GPU"));
    }
    // SAFETY: it writes one number.
    let version = output(|version| unsafe { cuDriverGetVersion(version) }).map_err(unavailable)?;
    if version < OLDEST_VERSION {
        let why = format!("CUDA is unavailable: the driver is for CUDA {}", show_version(version));
        let remedy = format!("install one for {} or later", show_version(OLDEST_VERSION));
        return Err(Error::unavailable(why).with_remedy(remedy));
    }
    Ok(version)
}

fn unavailable(failure: Failure) -> Error {
    let (cause, remedy) = match failure.is(CUresult::CUDA_ERROR_NOT_INITIALIZED) {
        true => (", as in a child that was forked after CUDA had started", "spawn the child"),
        false => ("", "check `nvidia-smi` and CUDA_VISIBLE_DEVICES"),
    };
    let why = format!("CUDA is unavailable: {}{cause}", Error::from(failure).message());
    Error::unavailable(why).with_remedy(remedy)
}

/// Whether the library is loaded, and anything in this process has initialised it.
pub(crate) fn is_running() -> bool {
    // SAFETY: it writes one number.
    output(|count| unsafe { cuDeviceGetCount(count) }).is_ok()
}

/// Like [`load`], and initialises the driver.
pub(crate) fn start() -> Result<c_int> {
    let version = load()?;
    // SAFETY: it takes no memory.
    unsafe { cuInit(0) }.map_err(unavailable)?;
    static HOOKED: std::sync::Once = std::sync::Once::new();
    // SAFETY: the hook touches only a static. Hooks run in reverse, so it comes before the driver's.
    HOOKED.call_once(|| _ = unsafe { libc::atexit(on_exit) });
    Ok(version)
}

pub(crate) fn show_version(version: c_int) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

extern "C" fn on_exit() {
    if let Some(mut exiting) = EXITING.try_write_for(Duration::from_secs(2)) {
        *exiting = true;
    }
}

/// Gives something back to the driver, unless the process is exiting: the driver takes itself apart
/// then, under any background thread that is still calling it.
pub(crate) fn clean_up(release: impl FnOnce() -> Result<(), Failure>) {
    let exiting = EXITING.read_recursive();
    if !*exiting && let Err(failure) = release() {
        tracing::debug!(target: "tensorlane", error = %Error::from(failure), "CUDA clean-up failed");
    }
}

/// What `call` writes through the pointer that it is given.
pub(crate) fn output<T: Default>(
    call: impl FnOnce(*mut T) -> Result<(), Failure>,
) -> Result<T, Failure> {
    let mut value = T::default();
    call(&raw mut value).map(|()| value)
}

impl Failure {
    pub(crate) fn is(&self, status: CUresult) -> bool {
        self.status == status as u32
    }

    /// The driver's words for the status.
    fn text(&self) -> Option<&'static CStr> {
        // Not from the table: cudarc's signature takes only the codes that it knows.
        type Describe = unsafe extern "C" fn(u32, *mut *const c_char) -> u32;
        let (table, mut text) = (TABLE.get()?.as_ref().ok()?, std::ptr::null());
        // SAFETY: the symbol has this type, and the text is static or null.
        unsafe {
            table.library.get::<Describe>(b"cuGetErrorString").ok()?(self.status, &raw mut text);
            (!text.is_null()).then(|| CStr::from_ptr(text))
        }
    }
}

/// Never `Unavailable`, which would tell the engine that a link has broken.
impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let codes = [
            (CUresult::CUDA_ERROR_OUT_OF_MEMORY, Code::ResourceExhausted),
            (CUresult::CUDA_ERROR_INVALID_VALUE, Code::InvalidArgument),
            (CUresult::CUDA_ERROR_INVALID_HANDLE, Code::InvalidArgument),
            (CUresult::CUDA_ERROR_NOT_SUPPORTED, Code::Unimplemented),
        ];
        let code = codes.iter().find(|(status, _)| failure.is(*status));
        let text = failure.text().unwrap_or(c"an unknown error").to_string_lossy();
        let message = format!("{} failed: {text} (CUDA error {})", failure.call, failure.status);
        Self::new(code.map_or(Code::Internal, |(_, code)| *code), message)
    }
}
