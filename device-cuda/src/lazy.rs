//! GPUs whose driver starts at their first use.
//!
//! Starting it fixes `CUDA_VISIBLE_DEVICES`, and leaves CUDA useless to any child that is forked
//! later. Frameworks such as vLLM fork unless they have started it themselves, so a worker must not
//! start it behind their backs.

use std::sync::{Arc, OnceLock};

use transport_core::{
    Attributes, Buffer, Completion, CopyFunction, CopyOptions, DType, Device, DeviceId, HandleKind,
    MemoryHandle, Region, Result, Stream, async_trait,
};

use crate::{Cuda, driver, gpu::Gpu, gpudirect};

/// Only a started driver can count its GPUs, so there is a place for more than any host has.
const ORDINALS: u32 = 64;

/// A [`Cuda`] that is loaded when one of its devices is first used. Clones share it.
#[derive(Clone)]
pub struct LazyCuda(Arc<OnceLock<Result<Cuda>>>);

impl LazyCuda {
    /// Finds the driver, and does not start it.
    ///
    /// # Errors
    /// `Unavailable` if there is none, or it is too old.
    pub fn new() -> Result<Self> {
        driver::load().map(|_| Self(Arc::default()))
    }

    /// The GPUs. Only the first call starts the driver, whether or not that works.
    ///
    /// # Errors
    /// Those of [`Cuda::load`].
    pub fn get(&self) -> Result<&Cuda> {
        self.0.get_or_init(Cuda::load).as_ref().map_err(Clone::clone)
    }

    /// A device for each ordinal that there may be. One that is not there fails to [start](Device::start).
    pub fn devices(&self) -> Vec<Arc<dyn Device>> {
        (0..ORDINALS).map(|ordinal| Arc::new(LazyGpu(self.clone(), ordinal)) as _).collect()
    }
}

#[async_trait]
impl CopyFunction for LazyCuda {
    async fn copy(&self, src: Region, dst: Region, options: CopyOptions) -> Result<()> {
        self.get()?.copy(src, dst, options).await
    }

    async fn cast(
        &self,
        src: (Region, DType),
        dst: (Region, DType),
        options: CopyOptions,
    ) -> Result<()> {
        self.get()?.cast(src, dst, options).await
    }
}

struct LazyGpu(LazyCuda, u32);

impl LazyGpu {
    fn gpu(&self) -> Result<&Gpu> {
        Ok(self.0.get()?.gpu(&self.id())?)
    }

    /// The GPU, if it is there and the driver is running already.
    fn running(&self) -> Option<&Gpu> {
        let cuda = self.is_started().then(|| self.0.get().ok())??;
        cuda.gpus.get(self.1 as usize).map(|gpu| &**gpu)
    }
}

#[async_trait]
impl Device for LazyGpu {
    fn id(&self) -> DeviceId {
        Cuda::device(self.1)
    }

    fn start(&self) -> Result<()> {
        self.gpu().map(drop)
    }

    fn is_started(&self) -> bool {
        self.0.0.get().is_some() || driver::is_running()
    }

    fn allocate(&self, len: usize, attributes: Attributes) -> Result<Buffer> {
        self.gpu()?.allocate(len, attributes)
    }

    fn mark(&self, stream: Option<Stream>) -> Result<Completion> {
        self.gpu()?.mark(stream)
    }

    fn mark_for_host(&self, stream: Stream) -> Result<Option<Completion>> {
        self.running().map_or(Ok(None), |gpu| gpu.mark_for_host(stream))
    }

    fn backing(&self, buffer: &Buffer) -> Result<u64> {
        self.gpu()?.backing(buffer)
    }

    /// Until the driver runs, only the kernel's modules can rule a kind out. If the GPU turns out to
    /// lack it, its memory is refused and staged, and the route says why.
    fn exports(&self, kind: HandleKind) -> Result<()> {
        match (self.running(), kind) {
            (Some(gpu), _) => gpu.exports(kind),
            // The first speaks for all that are unknown or absent.
            (None, _) if self.1 > 0 => Ok(()),
            (None, HandleKind::DmaBuf) => gpudirect::check_kernel_module(),
            (None, HandleKind::Address) => gpudirect::check_peer_memory_module(),
            (None, _) => Ok(()),
        }
    }

    fn export(&self, buffer: &Buffer, kind: HandleKind) -> Result<MemoryHandle> {
        self.gpu()?.export(buffer, kind)
    }

    fn import(&self, handle: MemoryHandle) -> Result<Buffer> {
        self.gpu()?.import(handle)
    }

    fn closed(&self, buffer: &Buffer) -> Completion {
        crate::ipc::closed(buffer)
    }

    fn pci_address(&self) -> Option<String> {
        self.running()?.pci_address()
    }

    async fn flush(&self) -> Result<()> {
        self.gpu()?.flush().await
    }
}
