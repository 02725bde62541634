//! A device's primary context, which frameworks use too, and the events and streams in it.

use std::{
    ffi::{CStr, c_char, c_int},
    marker::PhantomData,
    sync::{Arc, OnceLock},
};

use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdevice_attribute, CUevent, CUevent_flags, CUresult, CUstream,
    CUstream_flags, CUstreamCaptureMode,
};
use parking_lot::Mutex;

use crate::driver::{self, Failure, clean_up, output};

/// One of the driver's handles, which any thread may use.
#[derive(Clone, Copy)]
struct Handle<T>(T);

// SAFETY: the driver's objects are thread-safe, and a handle is only ever passed back to it.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

/// A device, and its primary context from the first [`enter`](Self::enter) on.
pub(crate) struct Context {
    device: CUdevice,
    raw: OnceLock<Handle<CUcontext>>,
    retaining: Mutex<()>,
}

/// While this lives, a [`Context`] is current on this thread.
pub(crate) struct Current {
    capture_mode: u32,
    _on_this_thread: PhantomData<*const ()>,
}

impl Context {
    pub(crate) fn new(ordinal: c_int) -> Result<Self, Failure> {
        // SAFETY: it writes one number.
        let device = output(|device| unsafe { driver::cuDeviceGet(device, ordinal) })?;
        Ok(Self { device, raw: OnceLock::new(), retaining: Mutex::new(()) })
    }

    /// Zero if the driver does not know the attribute.
    pub(crate) fn attribute(&self, attribute: CUdevice_attribute) -> c_int {
        // SAFETY: it writes one number.
        output(|value| unsafe { driver::cuDeviceGetAttribute(value, attribute, self.device) })
            .unwrap_or(0)
    }

    pub(crate) fn total_memory(&self) -> Result<usize, Failure> {
        // SAFETY: it writes one number.
        output(|bytes| unsafe { driver::cuDeviceTotalMem_v2(bytes, self.device) })
    }

    pub(crate) fn name(&self) -> Result<String, Failure> {
        self.text(driver::cuDeviceGetName)
    }

    /// In lower case, as in sysfs.
    pub(crate) fn pci_address(&self) -> Result<String, Failure> {
        self.text(driver::cuDeviceGetPCIBusId).map(|address| address.to_lowercase())
    }

    fn text(
        &self,
        get: unsafe fn(*mut c_char, c_int, CUdevice) -> Result<(), Failure>,
    ) -> Result<String, Failure> {
        let mut text = [0u8; 256];
        // SAFETY: both callers' functions write no more than the length that they are given.
        unsafe { get(text.as_mut_ptr().cast(), text.len() as c_int - 1, self.device) }?;
        Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned())
    }

    /// The context, which the first call may have to create.
    pub(crate) fn raw(&self) -> Result<CUcontext, Failure> {
        if let Some(raw) = self.raw.get() {
            return Ok(raw.0);
        }
        let _alone = self.retaining.lock();
        if let Some(raw) = self.raw.get() {
            return Ok(raw.0);
        }
        // SAFETY: it writes one handle.
        let raw = output(|raw| unsafe { driver::cuDevicePrimaryCtxRetain(raw, self.device) })?;
        Ok(self.raw.get_or_init(|| Handle(raw)).0)
    }

    /// The driver's name for the device.
    pub(crate) fn device(&self) -> CUdevice {
        self.device
    }

    /// Whether anything in this process has made the context.
    pub(crate) fn exists(&self) -> Result<bool, Failure> {
        let mut flags = 0;
        // SAFETY: it writes two numbers.
        output(|it| unsafe { driver::cuDevicePrimaryCtxGetState(self.device, &raw mut flags, it) })
            .map(|active| active != 0)
    }

    /// Whether `stream` is of this device. The default streams are of every one that has a context.
    ///
    /// # Safety
    /// `stream` must be a live stream, or one of the default ones.
    pub(crate) unsafe fn has_stream(&self, stream: CUstream) -> Result<bool, Failure> {
        if stream.addr() <= 2 {
            return self.exists();
        }
        // SAFETY: the caller's promise. The stream keeps its context alive, which is popped again.
        unsafe {
            driver::cuCtxPushCurrent_v2(output(|it| driver::cuStreamGetCtx(stream, it))?)?;
            let device = output(|device| driver::cuCtxGetDevice(device));
            output(|popped| driver::cuCtxPopCurrent_v2(popped))?;
            Ok(device? == self.device)
        }
    }

    /// Makes it current, and later puts back whatever the thread had. In between, calls do not
    /// invalidate a graph capture that another thread has under way.
    pub(crate) fn enter(&self) -> Result<Current, Failure> {
        let mut capture_mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as u32;
        // SAFETY: the context is retained, and the mode is one number.
        unsafe {
            driver::cuCtxPushCurrent_v2(self.raw()?)?;
            let _ = driver::cuThreadExchangeStreamCaptureMode((&raw mut capture_mode).cast());
        }
        Ok(Current { capture_mode, _on_this_thread: PhantomData })
    }

    /// Makes one call with it current.
    pub(crate) fn call(&self, call: impl FnOnce() -> Result<(), Failure>) -> Result<(), Failure> {
        let _current = self.enter()?;
        call()
    }

    /// Lets this device reach the memory of `peer` directly, and says whether it now can.
    pub(crate) fn enable_access_to(&self, peer: &Self) -> Result<bool, Failure> {
        let _current = self.enter()?;
        // SAFETY: it writes one number.
        if output(|can| unsafe { driver::cuDeviceCanAccessPeer(can, self.device, peer.device) })?
            == 0
        {
            return Ok(false);
        }
        // SAFETY: both contexts are retained.
        let enabled = unsafe { driver::cuCtxEnablePeerAccess(peer.raw()?, 0) };
        Ok(enabled.err().is_none_or(|why| why.is(CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.raw.get().is_some() {
            let device = self.device;
            // SAFETY: this gives back our one reference, and all that we made in it is gone.
            let release = move || unsafe { driver::cuDevicePrimaryCtxRelease_v2(device) };
            // The last release takes long. If there is no thread for it, the context stays.
            let _ = std::thread::Builder::new().spawn(move || clean_up(release));
        }
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: this undoes `enter` on the same thread, and the mode is one number.
        unsafe {
            let _ = driver::cuThreadExchangeStreamCaptureMode((&raw mut self.capture_mode).cast());
            let _ = output(|popped| driver::cuCtxPopCurrent_v2(popped));
        }
    }
}

/// A point in a stream.
pub(crate) struct Event {
    raw: Handle<CUevent>,
    context: Arc<Context>,
}

impl Event {
    /// One whose [`wait`](Self::wait) sleeps, where the driver's default is to spin.
    pub(crate) fn new(context: &Arc<Context>) -> Result<Self, Failure> {
        let _current = context.enter()?;
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32
            | CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32;
        // SAFETY: it writes one handle.
        let raw = output(|raw| unsafe { driver::cuEventCreate(raw, flags) })?;
        Ok(Self { raw: Handle(raw), context: context.clone() })
    }

    /// # Safety
    /// `stream` must be a live stream, or one of the default ones.
    pub(crate) unsafe fn record(&self, stream: CUstream) -> Result<(), Failure> {
        let _current = self.context.enter()?;
        // SAFETY: the caller's promise.
        unsafe { driver::cuEventRecord(self.raw.0, stream) }
    }

    /// Whether the stream has got there. It does not block.
    pub(crate) fn has_passed(&self) -> Result<bool, Failure> {
        let _current = self.context.enter()?;
        // SAFETY: the event is live.
        match unsafe { driver::cuEventQuery(self.raw.0) } {
            Err(failure) if failure.is(CUresult::CUDA_ERROR_NOT_READY) => Ok(false),
            passed => passed.map(|()| true),
        }
    }

    pub(crate) fn wait(&self) -> Result<(), Failure> {
        let _current = self.context.enter()?;
        // SAFETY: the event is live.
        unsafe { driver::cuEventSynchronize(self.raw.0) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: nothing else has the handle. The driver lets a pending event finish by itself.
        let release = || unsafe { driver::cuEventDestroy_v2(self.raw.0) };
        clean_up(|| self.context.call(release));
    }
}

/// A stream of our own, which does not wait for the legacy default stream.
pub(crate) struct OwnStream {
    raw: Handle<CUstream>,
    context: Arc<Context>,
}

impl OwnStream {
    pub(crate) fn new(context: &Arc<Context>) -> Result<Self, Failure> {
        let (_current, flags) = (context.enter()?, CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: it writes one handle.
        let raw = output(|raw| unsafe { driver::cuStreamCreate(raw, flags) })?;
        Ok(Self { raw: Handle(raw), context: context.clone() })
    }

    /// One of the highest priority, to which the driver clamps any that is higher.
    pub(crate) fn urgent(context: &Arc<Context>) -> Result<Self, Failure> {
        let (_current, flags) = (context.enter()?, CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: it writes one handle.
        let raw = output(|raw| unsafe { driver::cuStreamCreateWithPriority(raw, flags, -100) })?;
        Ok(Self { raw: Handle(raw), context: context.clone() })
    }

    pub(crate) fn raw(&self) -> CUstream {
        self.raw.0
    }

    /// Returns once nothing on it runs any more. A stream that has failed runs nothing either.
    pub(crate) fn drain(&self) {
        // SAFETY: the stream is live.
        let _ = self.context.call(|| unsafe { driver::cuStreamSynchronize(self.raw.0) });
    }
}

impl Drop for OwnStream {
    fn drop(&mut self) {
        // SAFETY: nothing else has the handle.
        let release = || unsafe { driver::cuStreamDestroy_v2(self.raw.0) };
        clean_up(|| self.context.call(release));
    }
}
