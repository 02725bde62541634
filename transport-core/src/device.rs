//! Devices: where memory lives, and how work on it is ordered.

use std::{borrow::Cow, fmt, os::fd::OwnedFd, pin::Pin, str::FromStr, sync::Arc};

use async_trait::async_trait;

use crate::{Buffer, Code, Error, Result, name};

/// A kind of device, such as `CPU` or `GPU`. The set is open, and case matters.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct DeviceType(Cow<'static, str>);

impl DeviceType {
    /// Host memory.
    pub const CPU: Self = Self::new("CPU");

    /// The type with this name: a letter, then letters, digits and `_`.
    pub const fn new(name: &'static str) -> Self {
        Self(Cow::Borrowed(name))
    }

    /// The name.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for DeviceType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if !name::is_identifier(text, b"_") {
            return Err(Error::invalid(format!("{text:?} is not a device type")));
        }
        Ok(Self(Cow::Owned(text.to_owned())))
    }
}

impl fmt::Display for DeviceType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// One device of a worker: `TYPE:N`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct DeviceId {
    device_type: DeviceType,
    ordinal: u32,
}

impl DeviceId {
    /// The host.
    pub const CPU: Self = Self::new(DeviceType::CPU, 0);

    /// Device number `ordinal` of its type.
    pub const fn new(device_type: DeviceType, ordinal: u32) -> Self {
        Self { device_type, ordinal }
    }

    /// The type.
    pub fn device_type(&self) -> &DeviceType {
        &self.device_type
    }

    /// The number among devices of its type.
    pub fn ordinal(&self) -> u32 {
        self.ordinal
    }

    /// Whether this is a CPU. All of them share the host's memory.
    pub fn is_host(&self) -> bool {
        self.device_type.as_str() == "CPU"
    }
}

impl FromStr for DeviceId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.split_once(':')
            .and_then(|(kind, ordinal)| Some(Self::new(kind.parse().ok()?, name::number(ordinal)?)))
            .ok_or_else(|| Error::invalid(format!("{text:?} is not a device: write TYPE:N")))
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.device_type, self.ordinal)
    }
}

/// What an allocation must be good for. Start from `default()`, which asks for nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attributes {
    /// In host memory, although it is for this device. It then counts as CPU memory.
    pub on_host: bool,
    /// Page-locked, so that the device can copy to and from it asynchronously.
    pub pinned: bool,
    /// Fit to be registered with a network card.
    pub nic_compatible: bool,
    /// Fit to be mapped by another process on this host.
    pub shareable: bool,
    /// Only copy functions and transports will touch it, and never a framework's stream. Its device
    /// may then reuse it as soon as it is dropped, without waiting for queued work. A worker does not
    /// recycle such host memory.
    pub staging: bool,
}

/// A queue of work on a device, by the handle that its driver knows it under.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stream(u64);

impl Stream {
    /// The stream with this handle.
    ///
    /// # Safety
    /// The handle goes to the driver of a tensor's device. It must name a live stream of that
    /// driver whenever a tensor with this stream is handed to a worker or copied.
    pub const unsafe fn from_raw(handle: u64) -> Self {
        Self(handle)
    }

    /// The handle.
    pub const fn as_raw(self) -> u64 {
        self.0
    }
}

/// Ends when some work on a device has finished. The work was fixed when this was made.
pub type Completion = Pin<Box<dyn Future<Output = Result<()>> + Send>>;

/// Device memory in a form that another process or a network card can reach.
#[derive(Debug)]
#[non_exhaustive]
pub enum MemoryHandle {
    /// Opaque bytes that the same device type imports in another process on this host.
    Ipc(Vec<u8>),
    /// The same, for memory that is made of pieces which each have a handle of their own.
    IpcPieces(Vec<u8>, Arc<dyn Pieces>),
    /// A dma-buf, and where the buffer starts in it. That offset and the buffer's address lie
    /// equally far into a page, so the address can serve as the registration's own.
    DmaBuf(OwnedFd, u64),
    /// The buffer's address, which may now be registered as if it were host memory: a kernel
    /// module translates it. The registration may still fail.
    Address(u64),
}

/// The pieces of a [`MemoryHandle::IpcPieces`]. There may be thousands, more than a process may
/// have open files, so their handles are made a few at a time, as the importer asks for them.
pub trait Pieces: fmt::Debug + Send + Sync {
    /// The handles of the pieces from number `first` on: at least one, and at most
    /// [`PieceHandle::BATCH`]. It blocks.
    ///
    /// # Errors
    /// If there is no such piece, or its owner has unmapped it.
    fn handles(&self, first: usize) -> Result<Vec<PieceHandle>>;

    /// Whether their owner has unmapped any of them. An importer that still maps a piece keeps it
    /// from being freed. It blocks.
    fn are_stale(&self) -> bool {
        false
    }
}

/// What opens one of the [`Pieces`] in another process.
#[derive(Debug)]
pub enum PieceHandle {
    /// A file descriptor.
    File(OwnedFd),
    /// Up to 128 opaque bytes.
    Bytes(Vec<u8>),
}

impl PieceHandle {
    /// The most that are made at a time.
    pub const BATCH: usize = 32;
}

/// Which [`MemoryHandle`] to export.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum HandleKind {
    /// [`MemoryHandle::Ipc`] or [`MemoryHandle::IpcPieces`]
    Ipc,
    /// [`MemoryHandle::DmaBuf`]
    DmaBuf,
    /// [`MemoryHandle::Address`]
    Address,
}

/// An accelerator. Copies to and from it are [`CopyFunction`](crate::CopyFunction)s.
///
/// [`allocate`](Self::allocate), [`export`](Self::export) and [`import`](Self::import) may block, so
/// async code calls them through `spawn_blocking`. Nothing else may, nor may dropping a buffer.
#[async_trait]
pub trait Device: Send + Sync + 'static {
    /// Which device this is.
    fn id(&self) -> DeviceId;

    /// Starts its driver, if it has put that off until now. The engine calls it whenever a tensor
    /// or a call names this device, and before that only [`exports`](Self::exports) and
    /// [`mark_for_host`](Self::mark_for_host). The first call may block.
    ///
    /// # Errors
    /// Why there turns out to be no such device.
    fn start(&self) -> Result<()> {
        Ok(())
    }

    /// Whether its driver is running in this process, so that [`start`](Self::start) has no side effects.
    fn is_started(&self) -> bool {
        true
    }

    /// Allocates `len` bytes, aligned to at least 64, that no queued work uses. Pinned memory must
    /// serve every device of this type.
    ///
    /// # Errors
    /// `ResourceExhausted` when memory is short.
    fn allocate(&self, len: usize, attributes: Attributes) -> Result<Buffer>;

    /// Marks the work that is queued on `stream` now. `None` is for a tensor that
    /// [names no stream](crate::Tensor::with_stream), and means the default one, if there is one.
    ///
    /// The engine calls it on the thread that hands a tensor over, and awaits the result before it
    /// reads or writes that tensor.
    ///
    /// # Errors
    /// If the device does not know the stream, or has failed.
    fn mark(&self, stream: Option<Stream>) -> Result<Completion>;

    /// Like [`mark`](Self::mark), for a host tensor that names a stream, as pinned memory does that
    /// the device copies to or from. Every device is asked. It gives `None` if the stream is not
    /// one of its own, or has no work queued.
    ///
    /// # Errors
    /// If the device has failed.
    fn mark_for_host(&self, stream: Stream) -> Result<Option<Completion>> {
        let _ = stream;
        Ok(None)
    }

    /// A number that changes when other memory is mapped at the addresses of `buffer`, as by an
    /// allocator that gives its memory back while a model sleeps. The engine asks before each
    /// transfer, and on a change drops the buffer's [attachments](Buffer::attachment), whose
    /// handles and registrations would reach the old memory.
    ///
    /// # Errors
    /// If nothing is mapped there now.
    fn backing(&self, buffer: &Buffer) -> Result<u64> {
        let _ = buffer;
        Ok(0)
    }

    /// Whether [`export`](Self::export) can make such handles here at all. It is asked while workers
    /// connect, so it must be cheap, and take none of the device's memory.
    ///
    /// # Errors
    /// Why not, with a [remedy](Error::with_remedy).
    fn exports(&self, kind: HandleKind) -> Result<()> {
        Err(no_handles(&self.id(), kind))
    }

    /// A handle through which something outside this process reaches `buffer`.
    ///
    /// # Errors
    /// Why the device, or this memory, has no such handle.
    fn export(&self, buffer: &Buffer, kind: HandleKind) -> Result<MemoryHandle> {
        let _ = buffer;
        Err(no_handles(&self.id(), kind))
    }

    /// The buffer behind a handle that another process exported, for reading. It counts as memory
    /// of this device, whichever one of the type it lies on.
    ///
    /// # Errors
    /// Why this device cannot reach it.
    fn import(&self, handle: MemoryHandle) -> Result<Buffer> {
        drop(handle);
        Err(Error::new(Code::Unimplemented, format!("{} imports no handles", self.id())))
    }

    /// Ends once the [imported](Self::import) `buffer` has been dropped, and the driver no longer
    /// maps the exporter's memory for it. Until then the exporter keeps that memory allocated.
    fn closed(&self, buffer: &Buffer) -> Completion {
        let _ = buffer;
        Box::pin(std::future::ready(Ok(())))
    }

    /// Its name under `/sys/bus/pci/devices`, such as `0000:3b:00.0`, for finding the nearest card.
    fn pci_address(&self) -> Option<String> {
        None
    }

    /// Makes what a network card has written visible to the device's own work. A backend awaits it
    /// after its last completion, and before it says that a destination is full.
    ///
    /// # Errors
    /// If the device has failed.
    async fn flush(&self) -> Result<()> {
        Ok(())
    }
}

/// Marks `stream`, which a host tensor names, on whichever of `devices` have work queued on it.
///
/// # Errors
/// Those of [`Device::mark_for_host`].
pub fn mark_for_host(devices: &[Arc<dyn Device>], stream: Stream) -> Result<Vec<Completion>> {
    devices.iter().filter_map(|device| device.mark_for_host(stream).transpose()).collect()
}

fn no_handles(device: &DeviceId, kind: HandleKind) -> Error {
    Error::new(Code::Unimplemented, format!("{device} exports no {kind:?} handles"))
}
