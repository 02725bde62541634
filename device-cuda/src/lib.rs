//! The CUDA device of tensorlane. It builds with no toolkit, and loads the driver at run time.
//!
//! A worker from the `tensorlane` crate with its `cuda` feature has all this already. By hand:
//!
//! ```
//! use device_cuda::Cuda;
//! use transport_core::Code;
//!
//! match Cuda::load() {
//!     Ok(cuda) => assert_eq!(cuda.devices()[0].id(), Cuda::device(0)),
//!     Err(why) => assert_eq!(why.code(), Code::Unavailable),
//! }
//! ```
//!
//! All work happens in each device's primary context, which the CUDA runtime uses too, and which
//! is not touched before a tensor on that device is. Calls leave the thread's current context as
//! they found it.

mod barrier;
mod batch;
mod context;
mod copy_stream;
mod driver;
mod gpu;
mod gpudirect;
mod ipc;
mod kernel;
mod lazy;
mod marks;
mod memory;
mod pieces;
mod plan;
mod pointer;
mod pool;
mod reservation;
mod thread;
mod window;

use std::{any::Any, fmt, sync::Arc};

use transport_core::{
    Buffer, CopyFunction, CopyOptions, DType, Device, DeviceId, DeviceType, Error, HandleKind,
    Region, Result, Stream, async_trait, mark_for_host,
};

#[doc(hidden)]
pub use self::lazy::LazyCuda;
use self::{copy_stream::Job, gpu::Gpu, kernel::Cast, pointer::Allocation};

/// The GPUs that this process can see, with their memory pools and copy streams. Clones share them.
///
/// It is also the [`CopyFunction`] from the host to a GPU, back, and between any two.
#[derive(Clone)]
pub struct Cuda {
    gpus: Arc<[Arc<Gpu>]>,
    driver_version: i32,
}

impl Cuda {
    /// The type of its devices, which is TensorFlow's.
    pub const TYPE: DeviceType = DeviceType::new("GPU");
    /// The legacy default stream, which is that of a tensor that names none. Handle 0 is it too.
    // SAFETY: the driver always knows it.
    pub const LEGACY_STREAM: Stream = unsafe { Stream::from_raw(1) };
    /// The default stream of the thread that hands the tensor over.
    // SAFETY: the driver always knows it.
    pub const PER_THREAD_STREAM: Stream = unsafe { Stream::from_raw(2) };
    /// For a tensor that no queued work uses: nothing is waited for. It is DLPack's `-1`.
    // SAFETY: it never reaches the driver.
    pub const NO_STREAM: Stream = unsafe { Stream::from_raw(u64::MAX) };

    /// The device with this CUDA ordinal.
    pub const fn device(ordinal: u32) -> DeviceId {
        DeviceId::new(Self::TYPE, ordinal)
    }

    /// Loads and initialises the driver, and lists the GPUs. It makes no context, but it fixes
    /// `CUDA_VISIBLE_DEVICES`, and a child that is forked afterwards cannot use CUDA.
    ///
    /// # Errors
    /// `Unavailable` if there is no driver, one older than CUDA 11.7, or no GPU.
    pub fn load() -> Result<Self> {
        let driver_version = driver::start()?;
        // SAFETY: it writes one number.
        let count = driver::output(|count| unsafe { driver::cuDeviceGetCount(count) });
        let gpus = count.map_err(Error::from).and_then(|count| {
            (0..count).map(|ordinal| Gpu::new(ordinal, driver_version).map(Arc::new)).collect()
        });
        match gpus {
            Ok::<Arc<[_]>, _>(gpus) if !gpus.is_empty() => Ok(Self { gpus, driver_version }),
            Ok(_) => Err(Error::unavailable("CUDA is unavailable: there is no GPU")),
            Err(why) => Err(Error::unavailable(format!("CUDA is unavailable: {}", why.message()))),
        }
    }

    /// The GPUs, by ordinal.
    pub fn devices(&self) -> Vec<Arc<dyn Device>> {
        self.gpus.iter().map(|gpu| gpu.clone() as _).collect()
    }

    /// What a GPU is, and by which ways other processes and network cards reach it.
    ///
    /// # Errors
    /// `InvalidArgument` for an unknown device.
    #[doc(hidden)]
    pub fn describe(&self, device: &DeviceId) -> Result<String> {
        let gpu = self.gpu(device)?;
        let (name, gib) = (gpu.context().name()?, gpu.context().total_memory()? >> 30);
        let kinds = [
            ("IPC", HandleKind::Ipc),
            ("dma-buf", HandleKind::DmaBuf),
            ("peer memory", HandleKind::Address),
        ];
        let ways = kinds.map(|(method, kind)| match gpu.exports(kind) {
            Ok(()) => format!("{method}: yes"),
            Err(why) => format!("{method}: no ({})", why.message()),
        });
        let (pci, version) =
            (gpu.context().pci_address()?, driver::show_version(self.driver_version));
        Ok(format!("{name}, {gib} GiB, at {pci}, CUDA {version}; {}", ways.join("; ")))
    }

    /// Wraps a framework's memory on `device`, once the driver has confirmed that it lies there.
    /// `owner` is dropped as in [`Buffer::from_raw`]. Give each tensor in it the stream that works
    /// on it, with [`with_stream`](transport_core::Tensor::with_stream).
    ///
    /// # Errors
    /// `Unavailable` without a driver, and `InvalidArgument` unless all `len` bytes at `address`
    /// are memory of that GPU.
    ///
    /// # Safety
    /// The memory must stay allocated while `owner` lives.
    pub unsafe fn import(
        address: *mut u8,
        len: usize,
        device: DeviceId,
        writable: bool,
        owner: impl Any + Send + Sync,
    ) -> Result<Buffer> {
        driver::start()?;
        let start = address.expose_provenance() as u64;
        if len > 0 {
            let found = Allocation::at(start)?;
            let wrong =
                |why: &str| Err(Error::invalid(format!("{len} bytes at {address:p} {why}")));
            if !found.is_on_device() {
                return wrong("are not in GPU memory");
            } else if Self::device(found.ordinal) != device {
                return wrong(&format!("are on {}, not {device}", Self::device(found.ordinal)));
            } else if !found.covers(start, len) {
                return wrong("reach outside their allocation");
            }
        }
        if *device.device_type() != Self::TYPE {
            return Err(Error::invalid(format!("{device} is not a CUDA device")));
        }
        // SAFETY: the caller's promise.
        Ok(unsafe { Buffer::from_raw_addressed(address, len, device, writable, owner) })
    }

    /// Whether the host memory at `address` is pinned, so that a GPU may be copying to or from it.
    /// It never loads or starts the driver.
    #[doc(hidden)]
    pub fn is_pinned(address: *const u8) -> bool {
        pointer::is_pinned_at(address.addr() as u64)
    }

    fn gpu(&self, device: &DeviceId) -> Result<&Arc<Gpu>> {
        let gpu = self.gpus.get(device.ordinal() as usize);
        gpu.filter(|_| *device.device_type() == Self::TYPE).ok_or_else(|| {
            Error::invalid(format!("{device} is not among the {} CUDA devices", self.gpus.len()))
        })
    }

    /// The GPU that all of `region` lies on, or `None` for the host.
    fn gpu_of(&self, region: &Region) -> Result<Option<&Arc<Gpu>>> {
        match region.first_device() {
            _ if region.is_host() => Ok(None),
            Some((device, len)) if len == region.len() => self.gpu(device).map(Some),
            _ => Err(Error::invalid("each side of a CUDA copy must lie on one device")),
        }
    }

    async fn run(
        &self,
        src: Region,
        dst: Region,
        cast: Option<Cast>,
        options: CopyOptions,
    ) -> Result<()> {
        let ([from, to], count) = (Cast::widths(cast), src.len() / Cast::widths(cast)[0]);
        if (src.len(), dst.len()) != (count * from, count * to) || !dst.is_writable() {
            return Err(Error::invalid("a CUDA copy takes a source and a destination of one size"));
        }
        let (gpu, peer) = match (self.gpu_of(&src)?, self.gpu_of(&dst)?) {
            _ if src.is_empty() => return Ok(()),
            (None, None) => return Err(Error::invalid("neither side of a CUDA copy is on a GPU")),
            (Some(from), Some(to)) => (to, Some(from).filter(|from| !Arc::ptr_eq(from, to))),
            (Some(gpu), None) | (None, Some(gpu)) => (gpu, None),
        };
        // The host waits, and not the copy stream, where other copies would be stuck behind it.
        let mut streams = src.streams();
        streams.extend(dst.streams().into_iter().filter(|_| options.sync_dst_compute));
        let marks = streams.into_iter().map(|(device, stream)| self.gpu(device)?.mark(stream));
        let mut marks = marks.collect::<Result<Vec<_>>>()?;
        let sides = [Some(&src), Some(&dst).filter(|_| options.sync_dst_compute)];
        for stream in sides.into_iter().flatten().flat_map(Region::host_streams) {
            marks.extend(mark_for_host(&self.devices(), stream)?);
        }
        for mark in marks {
            mark.await?;
        }
        [&src, &dst].into_iter().filter(|it| !it.is_host()).try_for_each(pieces::check_mapped)?;
        let job = Job { src, dst, peer: peer.cloned(), cast };
        let copied = gpu.copy(job, options.stream_index).await;
        copied.map_err(|error| error.context(format_args!("a copy on {}", gpu.id())))
    }
}

#[async_trait]
impl CopyFunction for Cuda {
    async fn copy(&self, src: Region, dst: Region, options: CopyOptions) -> Result<()> {
        self.run(src, dst, None, options).await
    }

    async fn cast(
        &self,
        (src, from): (Region, DType),
        (dst, to): (Region, DType),
        options: CopyOptions,
    ) -> Result<()> {
        self.run(src, dst, Some(Cast::new(from, to)?), options).await
    }
}

impl fmt::Debug for Cuda {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Cuda({} GPUs)", self.gpus.len())
    }
}
