//! Waiting for the work on every stream of a device, beside a graph capture on another thread.
//!
//! `cuCtxSynchronize` and `cuCtxRecordEvent` invalidate a capture. Events on the consumers' streams
//! would miss some, since a framework does not say which ones it uses our memory on. A free waits for
//! all streams and leaves a capture intact, but NVIDIA promises only that it may wait. So that is
//! tried out first, and a driver whose frees do not wait gets `cuCtxSynchronize` after all.

use std::{
    ffi::c_void,
    sync::{Arc, OnceLock},
    time::Duration,
};

use cudarc::driver::sys::CUresult;

use crate::{
    context::{Context, OwnStream},
    driver::{self, Failure, output},
};

/// Smaller allocations share a page with others.
const PAGE: usize = 2 << 20;
/// Far longer than a free that waits for nothing.
const TRIAL: Duration = Duration::from_millis(20);
const TRIALS: usize = 3;

#[derive(Default)]
pub(crate) struct Barrier {
    frees_wait: OnceLock<bool>,
}

impl Barrier {
    /// If it fails for lack of memory, frees wait, and so the caller may still free its own.
    pub(crate) fn wait(&self, context: &Arc<Context>) -> Result<(), Failure> {
        let _current = context.enter()?;
        let frees_wait = match self.frees_wait.get() {
            Some(&known) => known,
            None => try_frees(context).is_ok_and(|found| *self.frees_wait.get_or_init(|| found)),
        };
        // SAFETY: it takes no memory.
        if frees_wait { free_a_page(|| Ok(())) } else { unsafe { driver::cuCtxSynchronize() } }
    }
}

fn free_a_page(before_the_free: impl FnOnce() -> Result<(), Failure>) -> Result<(), Failure> {
    // SAFETY: it writes one address.
    let page = output(|it| unsafe { driver::cuMemAlloc_v2(it, PAGE) })?;
    let done = before_the_free();
    // SAFETY: nothing else has the address.
    unsafe { driver::cuMemFree_v2(page) }.and(done)
}

/// Whether a free waits for a stream that has nothing to do with its memory.
fn try_frees(context: &Arc<Context>) -> Result<bool, Failure> {
    extern "C" fn linger(_: *mut c_void) {
        std::thread::sleep(TRIAL);
    }
    let stream = OwnStream::new(context)?;
    for _ in 0..TRIALS {
        // SAFETY: the stream is live, and the function ignores its argument.
        let queried = unsafe {
            free_a_page(|| {
                driver::cuLaunchHostFunc(stream.raw(), Some(linger), std::ptr::null_mut())
            })?;
            driver::cuStreamQuery(stream.raw())
        };
        if queried.is_err_and(|failure| failure.is(CUresult::CUDA_ERROR_NOT_READY)) {
            tracing::warn!(
                target: "tensorlane",
                "this CUDA driver's frees do not wait, so keep tensorlane's own GPU tensors alive around a graph capture"
            );
            return Ok(false);
        }
        queried?;
    }
    Ok(true)
}
