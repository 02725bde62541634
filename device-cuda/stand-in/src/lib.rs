//! A stand-in for the CUDA driver library, so that tests run the real `device-cuda` code without a
//! GPU. It is for tests only, and is no evidence about hardware.
//!
//! Its streams run late, on threads of their own, and its device addresses cannot be dereferenced.
//! It aborts the process on a call that the driver forbids, or that would race: no current context,
//! a handle of another context, a copy outside an allocation or from pageable or unmapped memory, or
//! freeing what a queued copy uses or another process has open by IPC. As with the real driver:
//!
//! - Its name is `libcuda.so.1`, and a child that is forked after `cuInit` cannot use it.
//! - A free, and closing an IPC handle, wait for all the work on the device.
//! - `cuCtxSynchronize` on any thread invalidates a graph capture. So does an allocation, a free, a
//!   query or a wait, unless its thread is in the relaxed mode.
//! - Memory from `cuMemCreate` is exported piece by piece, and an importer's mapping outlives its release.
//! - Loading a module waits for all the work on the device. A launch runs the kernel's own source,
//!   and an access that is misaligned, or that a copy could not make, is a misuse. So is a batch of
//!   more than 8,192 copies.
//!
//! ```
//! let driver = cuda_stand_in::install();
//! driver.set("devices", 1);
//! assert_eq!(driver.get("live:contexts"), 0);
//! ```
//!
//! Outside Rust, run `device-cuda/stand-in/build DIR`, and put `DIR` in `LD_LIBRARY_PATH`. Values
//! are set through `CUDA_STAND_IN=name=1,other=2` or `void stand_in_set(const char *, long)`, and
//! read through `long stand_in_get(const char *)`.
//!
//! | Value | Default | Meaning |
//! |---|---|---|
//! | `devices` | 2 | How many there are |
//! | `memory` | 4 GiB | The bytes that each has |
//! | `version` | 12080 | The driver's CUDA version |
//! | `host_backed` | 0 | While 1, new device memory can be dereferenced, and so registered with a software network card. Memory allocated while it is 0 is refused with `EFAULT` |
//! | `pooled` | 0 | While 1, new device memory is as from `cuMemAllocAsync`: no IPC, no peer access |
//! | `peer_access` | 1 | Whether the devices can reach each other |
//! | `dma_buf` | 0 | Whether it exports "dma-bufs", which are plain files that no card takes |
//! | `writes_ordering` | 0 | The attribute for a card's writes; below 100 they need a flush |
//! | `no_jit` | 0 | While 1, it has no compiler for PTX |
//! | `unmapped` | 0 | While 1, kernels cannot reach pinned memory |
//! | `hasty_frees` | 0 | While 1, a free waits for nothing, as NVIDIA's documentation allows |
//! | `few_attributes` | 0 | While 1, `cuPointerGetAttributes` takes only those that it is documented to |
//! | `same_ids` | 0 | While 1, all pieces of a reservation have one buffer id |
//! | `delay_us` | 300 | How late an idle stream starts |
//! | `one_queue` | 0 | If 1 from the start, all the streams that are made on a device are one |
//! | `copy_us` | 0 | How much longer each copy or launch takes |
//! | `fail:FUNCTION` | 0 | The status that this function returns |
//! | `fault` | 0 | While set, copies do nothing, and waiting for one gives this status |
//! | `calls:FUNCTION` | | How often it was called |
//! | `cast_elements`, `kernel_host_spans` | | The elements that kernels have cast, and the stretches of host memory that they have touched |
//! | `last_blocks`, `last_priority` | | Of the last launch, and of the last stream that was given one |
//! | `live:KIND` | | Open `contexts`, `streams`, `events`, `modules`, `allocations`, `reservations` and `mappings` of other processes' memory; `pinned` bytes; frees that are `waiting` |
//!
//! Set `TENSORLANE_CUDA_PEER_MEMORY=1` to have `device-cuda` offer its addresses to a network card.

use std::{
    ffi::{CString, c_char, c_long},
    sync::OnceLock,
};

use libloading::Library;

/// The directory that holds the library, for a child's `LD_LIBRARY_PATH`.
pub const DIRECTORY: &str = env!("OUT_DIR");

/// The loaded library.
pub struct StandIn(Library);

/// Makes it this process's CUDA driver. Call it before anything looks for one, as a worker does.
pub fn install() -> &'static StandIn {
    static LOADED: OnceLock<StandIn> = OnceLock::new();
    LOADED.get_or_init(|| {
        // SAFETY: it is our own library. Whoever asks for `libcuda.so.1` from now on gets it.
        StandIn(unsafe { Library::new(format!("{DIRECTORY}/libcuda.so.1")) }.expect("it was built"))
    })
}

impl StandIn {
    /// Sets a value.
    pub fn set(&self, name: &str, value: i64) {
        let name = CString::new(name).expect("a name has no NUL");
        type Set = unsafe extern "C" fn(*const c_char, c_long);
        // SAFETY: the function has this type.
        unsafe { self.0.get::<Set>(b"stand_in_set").expect("it is there")(name.as_ptr(), value) }
    }

    /// Reads a value.
    pub fn get(&self, name: &str) -> i64 {
        let name = CString::new(name).expect("a name has no NUL");
        type Get = unsafe extern "C" fn(*const c_char) -> c_long;
        // SAFETY: the function has this type.
        unsafe { self.0.get::<Get>(b"stand_in_get").expect("it is there")(name.as_ptr()) }
    }
}
