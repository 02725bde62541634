//! Loading and launching.
//!
//! The driver compiles the PTX, and may then wait for all work on the device. So that happens only
//! once a copy needs the kernel, on a thread of its own, and copies wait for it only briefly.

use std::{
    ffi::{CStr, c_void},
    ptr::{null_mut, without_provenance_mut},
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use cudarc::driver::sys::{CUfunction, CUjit_option, CUmodule, CUstream};
use parking_lot::{Condvar, Mutex};
use transport_core::{Error, Result};

use super::{Cast, table::Launch};
use crate::{
    context::Context,
    driver::{self, Failure, clean_up, output},
    thread::Thread,
};

const PTX: &str = concat!(include_str!("../../kernel/gather.ptx"), "\0");
/// As in the source. Each warp takes a tile at a time.
const THREADS: u32 = 256;
const WARPS: u64 = THREADS as u64 / 32;
/// After this, copies go on without the kernel until it is there.
const PATIENCE: Duration = Duration::from_secs(1);

/// The module's functions. They are valid while their [`Loader`] lives.
#[derive(Clone, Copy)]
pub(crate) struct Kernel {
    copy: CUfunction,
    cast: CUfunction,
}

// SAFETY: any thread may use the handles, and they are only ever passed back to the driver.
unsafe impl Send for Kernel {}

/// A device's copy of the module.
#[derive(Default)]
pub(crate) struct Loader {
    /// It unloads the module when this drops.
    thread: Thread<()>,
    patient_until: OnceLock<Instant>,
    outcome: Arc<Outcome>,
}

#[derive(Default)]
struct Outcome {
    loaded: Mutex<Option<Result<Kernel>>>,
    changed: Condvar,
}

impl Loader {
    /// `None` if it is not loaded yet, or cannot be. The first call starts to load it.
    pub(crate) fn kernel(&self, context: &Arc<Context>) -> Option<Kernel> {
        let mut loaded = self.outcome.loaded.lock();
        if loaded.is_none() {
            let (context, outcome) = (context.clone(), self.outcome.clone());
            let serve = move |dropped: std::sync::mpsc::Receiver<()>| {
                let module = Module::load(context);
                outcome.set(module.as_ref().map_err(Error::clone).and_then(Module::kernel));
                let _ = dropped.recv();
            };
            self.thread.sender(serve).ok()?;
            let deadline = *self.patient_until.get_or_init(|| Instant::now() + PATIENCE);
            self.outcome.changed.wait_while_until(&mut loaded, |it| it.is_none(), deadline);
        }
        loaded.as_ref()?.as_ref().ok().copied()
    }
}

impl Outcome {
    fn set(&self, loaded: Result<Kernel>) {
        if let Err(error) = &loaded {
            tracing::warn!(
                target: "tensorlane", %error,
                "the CUDA kernel does not load, so small pages and strided views will be slow"
            );
        }
        *self.loaded.lock() = Some(loaded);
        self.changed.notify_all();
    }
}

struct Module {
    raw: CUmodule,
    context: Arc<Context>,
}

impl Module {
    fn load(context: Arc<Context>) -> Result<Self> {
        let (_current, mut log) = (context.enter()?, [0u8; 1024]);
        let mut options = [
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER,
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
        ];
        let mut values = [log.as_mut_ptr().cast(), without_provenance_mut(log.len() - 1)];
        let (options, values) = (options.as_mut_ptr(), values.as_mut_ptr());
        // SAFETY: the text ends with a NUL, and the log has the room that the options state.
        let raw = output(|raw| unsafe {
            driver::cuModuleLoadDataEx(raw, PTX.as_ptr().cast(), 2, options, values)
        });
        let raw = raw.map_err(|failure| {
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
            let error = Error::from(failure).with_remedy(
                "install the driver's libnvidia-ptxjitcompiler, and unset CUDA_DISABLE_PTX_JIT",
            );
            if log.is_empty() { error } else { error.context(log.trim()) }
        })?;
        Ok(Self { raw, context })
    }

    /// A driver that loads lazily does so here, and not at the first launch.
    fn kernel(&self) -> Result<Kernel> {
        let _current = self.context.enter()?;
        let find = |name: &CStr| {
            // SAFETY: the module is live, and it writes one handle.
            output(|it| unsafe { driver::cuModuleGetFunction(it, self.raw, name.as_ptr()) })
        };
        Ok(Kernel { copy: find(c"tensorlane_copy")?, cast: find(c"tensorlane_cast")? })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: whoever launches holds the loader until the launch is over, and that is gone.
        let release = || unsafe { driver::cuModuleUnload(self.raw) };
        clean_up(|| self.context.call(release));
    }
}

impl Kernel {
    /// Queues `launch`, in at most `most_blocks` blocks.
    ///
    /// # Safety
    /// `stream` must be of the module's context, which must be current. The launch's table must be on
    /// the device by its turn. That, all the memory it describes and the [`Loader`] must stay valid
    /// until the stream has drained.
    pub(super) unsafe fn launch(
        self,
        launch: &Launch,
        cast: Option<Cast>,
        most_blocks: u32,
        stream: CUstream,
    ) -> Result<(), Failure> {
        fn argument<T>(value: &T) -> *mut c_void {
            std::ptr::from_ref(value).cast_mut().cast()
        }
        let mut arguments =
            vec![argument(&launch.segments), argument(&launch.count), argument(&launch.tiles)];
        arguments.extend(cast.iter().flat_map(|cast| &cast.0).map(argument));
        let function = if cast.is_some() { self.cast } else { self.copy };
        let blocks = launch.tiles.div_ceil(WARPS).min(most_blocks.into()) as u32;
        let (arguments, extra) = (arguments.as_mut_ptr(), null_mut());
        // SAFETY: the arguments are the function's, and are only read. The rest is the caller's promise.
        unsafe {
            driver::cuLaunchKernel(
                function, blocks, 1, 1, THREADS, 1, 1, 0, stream, arguments, extra,
            )
        }
    }
}
