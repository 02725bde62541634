//! Owned memory.

use std::{
    any::Any,
    fmt,
    fs::File,
    os::fd::{AsFd, BorrowedFd},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
};

use memmap2::{Advice, MmapMut, MmapOptions};
use parking_lot::Mutex;
use rustix::{
    fs::{MemfdFlags, SealFlags},
    process::{Resource, getrlimit},
};

use super::borrow::Borrows;
use crate::{Code, DeviceId, Error, Result, value::Counts};

/// From this size on, memory comes straight from the kernel: zeroed lazily, returned when freed.
const MAP_FROM: usize = 1 << 20;
pub(super) const HUGE_PAGE: usize = 2 << 20;
const ALIGNMENT: usize = 64;

/// One allocation, on the host or on a device, kept alive by its clones.
#[derive(Clone)]
pub struct Buffer(Arc<Allocation>);

struct Allocation {
    address: *mut u8,
    /// See [`Buffer::position`].
    position: usize,
    len: usize,
    device: DeviceId,
    on_host: bool,
    writable: bool,
    registered: AtomicBool,
    nic_compatible: AtomicBool,
    single_use: AtomicBool,
    volatile: bool,
    borrows: Borrows,
    counts: Counts,
    // Declared before `owner`, so that registrations end before the memory is freed.
    attachments: Mutex<Vec<Attachment>>,
    owner: Arc<dyn Any + Send + Sync>,
}

// SAFETY: `address` points into memory that `owner`, which is `Send`, keeps alive.
unsafe impl Send for Allocation {}
// SAFETY: references into the memory are only made under `borrows`; all else is raw access.
unsafe impl Sync for Allocation {}

/// Hides an owner from [`Buffer::owner`], because a reference to it would be one to the memory.
#[derive(Clone)]
struct Private<T>(T);

struct SharedFile {
    file: File,
    _map: MmapMut,
}

impl Buffer {
    /// Up to this size, a request for [shareable](crate::Attributes::shareable) memory gets ordinary
    /// memory, which saves a file descriptor, and transports copy it. The value may change.
    pub const SMALL: usize = 64 << 10;

    /// Wraps memory that something else allocated. `owner` is dropped when the last tensor and
    /// the last transfer have let go, and no peer has it mapped by IPC. That may be on the thread that sends heartbeats, so a drop
    /// that could block, as on an interpreter's lock, must hand that work to another thread.
    ///
    /// # Safety
    /// While `owner` lives, `len` initialised bytes at `address` on `device` must stay valid for
    /// reads, and for writes if `writable`. Other code must not write to them while a
    /// [guard](crate::Tensor::read) is alive, nor touch them while a mutable one is. Whoever has the
    /// buffer can get its [`owner`](Self::owner), so if a reference to that reaches the bytes, as one
    /// to a `Vec` does, wrap it in a type of your own.
    pub unsafe fn from_raw(
        address: *mut u8,
        len: usize,
        device: DeviceId,
        writable: bool,
        owner: impl Any + Send + Sync,
    ) -> Self {
        let position = if device.is_host() { address.addr() } else { unique_position(len) };
        Self::new((address, position, len, device), (writable, false), Arc::new(owner))
    }

    /// Like [`from_raw`](Self::from_raw), for a device on which one address is always the same memory,
    /// as on the host. Overlaps and tied tensors are then found across buffers, and not only within one.
    ///
    /// # Safety
    /// As for `from_raw`.
    pub unsafe fn from_raw_addressed(
        address: *mut u8,
        len: usize,
        device: DeviceId,
        writable: bool,
        owner: impl Any + Send + Sync,
    ) -> Self {
        Self::new((address, address.addr(), len, device), (writable, false), Arc::new(owner))
    }

    /// Wraps host memory that may change at any time, as when another process can write it. It is
    /// read-only, no reference into it is ever made, and [`owner`](Self::owner) does not show `owner`.
    ///
    /// # Safety
    /// While `owner` lives, `len` initialised bytes at `address` must stay valid for reads.
    pub unsafe fn from_volatile(
        address: *const u8,
        len: usize,
        owner: impl Any + Send + Sync,
    ) -> Self {
        Self::new(
            (address.cast_mut(), address.addr(), len, DeviceId::CPU),
            (false, true),
            Arc::new(Private(owner)),
        )
    }

    /// A [volatile](Self::from_volatile) view of this host memory, which keeps `lease` alive.
    pub(crate) fn leased(&self, lease: impl Any + Send + Sync) -> Self {
        assert!(self.on_host());
        // SAFETY: the view holds this buffer.
        unsafe { Self::from_volatile(self.address(), self.len(), (self.clone(), lease)) }
    }

    #[inline]
    fn new(
        (address, position, len, device): (*mut u8, usize, usize, DeviceId),
        (writable, volatile): (bool, bool),
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        Self(Arc::new(Allocation {
            // Empty tensors of other frameworks have a null address, which no slice may have.
            address: if len == 0 { std::ptr::without_provenance_mut(ALIGNMENT) } else { address },
            position,
            len,
            on_host: device.is_host(),
            device,
            writable,
            registered: AtomicBool::new(false),
            nic_compatible: AtomicBool::new(false),
            single_use: AtomicBool::new(false),
            volatile,
            borrows: Borrows::default(),
            counts: Counts::default(),
            attachments: Mutex::default(),
            owner,
        }))
    }

    /// Zeroed host memory, aligned to 64 bytes.
    ///
    /// # Errors
    /// `ResourceExhausted` when memory is short.
    pub fn zeroed(len: usize) -> Result<Self> {
        if len < MAP_FROM {
            let mut bytes = Vec::<u8>::new();
            bytes.try_reserve_exact(len + ALIGNMENT).map_err(|cause| exhausted(len, cause))?;
            bytes.resize(len + ALIGNMENT, 0);
            let start = bytes.as_mut_ptr();
            let address = start.wrapping_add(start.addr().wrapping_neg() % ALIGNMENT);
            // SAFETY: the padding keeps `len` bytes from `address` inside the vector.
            return Ok(unsafe {
                Self::from_raw(address, len, DeviceId::CPU, true, Private(bytes))
            });
        }
        let mut map = MmapMut::map_anon(len).map_err(|cause| exhausted(len, cause))?;
        prefer_huge_pages(&map);
        // SAFETY: the mapping is private, `len` bytes long, and stays where it is.
        Ok(unsafe { Self::from_raw(map.as_mut_ptr(), len, DeviceId::CPU, true, Private(map)) })
    }

    /// Zeroed host memory that a peer on this host can map, read-only. It holds one file
    /// descriptor, has no name in any file system, and is never reused for another buffer.
    ///
    /// Where this process can make no such file, as before Linux 5.1, the memory is
    /// [ordinary](Self::zeroed), and has no [`shared_file`](Self::shared_file).
    ///
    /// # Errors
    /// `ResourceExhausted` when memory or descriptors are short.
    pub fn shareable(len: usize) -> Result<Self> {
        match Self::sealed(len) {
            Err(error) if error.code() == Code::FailedPrecondition => Self::zeroed(len),
            sealed => sealed,
        }
    }

    /// As [`shareable`](Self::shareable), but never ordinary memory in its place.
    ///
    /// # Errors
    /// Those of `shareable`, and `FailedPrecondition` where the kernel refuses such files.
    pub fn sealed(len: usize) -> Result<Self> {
        if len == 0 {
            return Self::zeroed(0);
        }
        let refused = |why: String| Error::new(Code::FailedPrecondition, why);
        // The kernel would answer with a signal that ends the process.
        if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|&it| it < len as u64) {
            let why = refused(format!("a file may have only {limit} bytes, and {len} are needed"));
            return Err(why.with_remedy("run `ulimit -f unlimited`"));
        }
        let create = || -> std::io::Result<_> {
            // Shared memory is not counted against the overcommit limit until it is touched, so
            // ask for the same amount of private memory to refuse an absurd size now.
            drop(MmapMut::map_anon(len)?);
            let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
            let file = File::from(rustix::fs::memfd_create("tensorlane-tensor", flags)?);
            file.set_len(len as u64)?;
            // SAFETY: nobody else has the file yet, and the seals below fix its size and refuse
            // every later writer.
            let map = unsafe { MmapOptions::new().len(len).map_mut(&file)? };
            let seals = SealFlags::SHRINK | SealFlags::GROW | SealFlags::FUTURE_WRITE;
            rustix::fs::fcntl_add_seals(&file, seals | SealFlags::SEAL)?;
            Ok((file, map))
        };
        let (file, mut map) = create().map_err(|cause| match cause.raw_os_error() {
            Some(libc::EINVAL | libc::ENOSYS | libc::EPERM | libc::EACCES | libc::EOPNOTSUPP) => {
                refused(cause.to_string())
                    .with_remedy("use Linux 5.1 or later, and allow memfd_create")
            }
            _ => exhausted(len, cause),
        })?;
        prefer_huge_pages(&map);
        let address = map.as_mut_ptr();
        let owner = SharedFile { file, _map: map };
        // SAFETY: the mapping is `len` bytes long, stays where it is, and is the only writable one.
        Ok(unsafe { Self::from_raw(address, len, DeviceId::CPU, true, owner) })
    }

    /// The first byte. Only host memory may be dereferenced.
    pub fn address(&self) -> *mut u8 {
        self.0.address
    }

    /// Where it lies among all memory of its device. A device's addresses may mean nothing beyond
    /// their own buffer, and then this is a number that no other buffer has.
    #[inline]
    pub(crate) fn position(&self) -> usize {
        self.0.position
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.0.len == 0
    }

    /// Where the memory lives. Memory allocated `on_host` lives on the CPU.
    pub fn device(&self) -> &DeviceId {
        &self.0.device
    }

    pub(crate) fn on_host(&self) -> bool {
        self.0.on_host
    }

    /// Whether a receive may write to it.
    pub fn is_writable(&self) -> bool {
        self.0.writable
    }

    /// Whether both are the same allocation.
    pub fn ptr_eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// The same for its clones, and for no other buffer that is alive.
    pub(crate) fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// The owner given to [`from_raw`](Self::from_raw), if it is a `T`.
    pub fn owner<T: Any>(&self) -> Option<&T> {
        self.0.owner.downcast_ref()
    }

    /// The owner, if it is a `T` and nothing else holds this buffer or its memory. The attachments are
    /// then dropped, as they would be before the memory is freed.
    pub(super) fn sole_owner<T: Any>(&mut self) -> Option<&mut T> {
        let allocation = Arc::get_mut(&mut self.0)?;
        allocation.attachments.get_mut().clear();
        Arc::get_mut(&mut allocation.owner)?.downcast_mut()
    }

    /// Keeps the memory allocated while the result lives, even after the buffer and its
    /// [attachments](Self::attachment) have gone. An attachment may hold it.
    pub fn keep_allocated(&self) -> impl Any + Send + Sync + Clone + use<> {
        Private(self.0.owner.clone())
    }

    /// The sealed file behind [shareable](Self::shareable) memory. The buffer is all of it.
    pub fn shared_file(&self) -> Option<BorrowedFd<'_>> {
        self.owner::<SharedFile>().map(|shared| shared.file.as_fd())
    }

    /// Whether the user [registered](crate::Worker::register) it, so that a backend should keep
    /// its registration for as long as the buffer lives.
    pub fn is_registered(&self) -> bool {
        self.0.registered.load(Ordering::Relaxed)
    }

    /// Whether a worker allocated it to be [fit for a network card](crate::Attributes).
    pub fn is_nic_compatible(&self) -> bool {
        self.0.nic_compatible.load(Ordering::Relaxed)
    }

    /// For the engine, the plugin ABI and the Python module, which allocate on a worker's behalf.
    #[doc(hidden)]
    pub fn set_nic_compatible(&self, compatible: bool) {
        self.0.nic_compatible.store(compatible, Ordering::Relaxed);
    }

    /// For the same callers as [`set_nic_compatible`](Self::set_nic_compatible).
    #[doc(hidden)]
    pub fn mark_registered(&self) {
        self.0.registered.store(true, Ordering::Relaxed);
    }

    /// Whether it wraps a framework's memory for one call, so that no later transfer will find a
    /// registration of it. [Registering](crate::Worker::register) it ends that.
    pub fn is_single_use(&self) -> bool {
        self.0.single_use.load(Ordering::Relaxed) && !self.is_registered()
    }

    /// For a binding that makes a new buffer for each call.
    #[doc(hidden)]
    #[inline]
    pub fn mark_single_use(&self) {
        self.0.single_use.store(true, Ordering::Relaxed);
    }

    /// The `T` kept with this allocation under `slot`, made by `create` on first use and dropped
    /// just before the memory is freed.
    ///
    /// Keep registrations here and never in a table by address: the next allocation may get the
    /// same one. The `T` must not hold the buffer, or neither is ever freed.
    ///
    /// # Errors
    /// Those of `create`.
    pub fn attachment<T: Any + Send + Sync>(
        &self,
        slot: u64,
        create: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        let mut attachments = self.0.attachments.lock();
        if let Some(found) = find_attachment(&attachments, slot) {
            return Ok(found);
        }
        let created = Arc::new(create()?);
        attachments.push((slot, created.clone()));
        Ok(created)
    }

    /// Like [`attachment`](Self::attachment), but it makes none.
    pub(crate) fn existing_attachment<T: Any + Send + Sync>(&self, slot: u64) -> Option<Arc<T>> {
        find_attachment(&self.0.attachments.lock(), slot)
    }

    /// Drops the attachments of type `T` that are `obsolete`.
    pub(crate) fn prune_attachments<T: Any>(&self, obsolete: impl Fn(&T) -> bool) {
        let is_obsolete = |(_, any): &mut Attachment| any.downcast_ref().is_some_and(&obsolete);
        // Dropped after the lock is released.
        let _pruned = Vec::from_iter(self.0.attachments.lock().extract_if(.., is_obsolete));
    }

    /// Drops all attachments if its [backing](crate::Device::backing) is not what it was.
    pub(crate) fn note_backing(&self, backing: u64) {
        struct Backing(u64);
        let mut attachments = self.0.attachments.lock();
        let stale = match find_attachment::<Backing>(&attachments, 0) {
            Some(known) if known.0 == backing => return,
            Some(_) => std::mem::take(&mut *attachments),
            None => Vec::new(),
        };
        attachments.push((0, Arc::new(Backing(backing))));
        drop(attachments);
        drop(stale);
    }

    pub(super) fn is_volatile(&self) -> bool {
        self.0.volatile
    }

    #[inline]
    pub(crate) fn counts(&self) -> &Counts {
        &self.0.counts
    }

    pub(super) fn borrows(&self) -> &Borrows {
        &self.0.borrows
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes on {})", self.len(), self.device())
    }
}

/// A value and its slot.
type Attachment = (u64, Arc<dyn Any + Send + Sync>);

fn find_attachment<T: Any + Send + Sync>(all: &[Attachment], slot: u64) -> Option<Arc<T>> {
    let mut candidates = all.iter().filter(|(taken, _)| *taken == slot);
    candidates.find_map(|(_, any)| Arc::clone(any).downcast().ok())
}

/// The start of `len` positions in the upper half of the address space, which no process has.
fn unique_position(len: usize) -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    const UPPER_HALF: usize = 1 << (usize::BITS - 1);
    UPPER_HALF + NEXT.fetch_add(len, Ordering::Relaxed) % (UPPER_HALF / 2)
}

pub(super) fn exhausted(len: usize, cause: impl fmt::Display) -> Error {
    Error::new(Code::ResourceExhausted, format!("cannot allocate {len} bytes: {cause}"))
}

fn prefer_huge_pages(map: &MmapMut) {
    if map.len() >= HUGE_PAGE {
        // Only advice: a kernel without huge pages refuses it, and the memory works all the same.
        let _ = map.advise(Advice::HugePage);
    }
}
