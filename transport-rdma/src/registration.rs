//! Registering host and device memory with a card, through core's cache.

use std::{
    io,
    ops::{Deref, Range},
    os::fd::AsFd,
    sync::Arc,
};

use transport_core::{
    Buffer, Code, Device, Error, HandleKind, MemoryHandle, Result,
    transport::{LockedMemory, Registered, RegistrationCache, RegistrationRequest},
};

use crate::{
    card::Card,
    verbs::{Access, ForkSafety, MemoryRegion, Nic},
};

pub(crate) const DEFAULT_CACHE_BYTES: usize = 32 << 30;
/// Registrations that the cache keeps, besides those of pools and of running transfers.
const MAX_ENTRIES: usize = 4096;

/// From this size on, `malloc` gives an allocation pages of its own.
const ALWAYS_MAPPED: usize = 32 << 20;

/// An entry of the cache. It is not evicted while it is held.
pub(crate) type Registration = Arc<Registered<Counted>>;

/// A memory region that counts in its card's statistics while it lives.
pub(crate) struct Counted {
    region: MemoryRegion,
    card: Arc<Card>,
}

impl Counted {
    fn new(region: MemoryRegion, card: &Arc<Card>) -> Self {
        let mut stats = card.stats.lock();
        stats.registrations += 1;
        stats.registered_bytes += region.addresses.len() as u64;
        Self { region, card: card.clone() }
    }
}

impl Deref for Counted {
    type Target = MemoryRegion;

    fn deref(&self) -> &MemoryRegion {
        &self.region
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.card.stats.lock().registered_bytes -= self.region.addresses.len() as u64;
    }
}

/// Memory that one card has to reach, and what the peer may be going to do with it.
pub(crate) struct Need {
    pub(crate) card: Arc<Card>,
    pub(crate) request: RegistrationRequest,
    pub(crate) peer_reads: bool,
    pub(crate) peer_writes: bool,
}

impl Need {
    fn is_met_by(&self, region: &MemoryRegion) -> bool {
        !self.peer_reads || region.access.windows || region.access.remote_read
    }

    /// Where no window can be bound, the peer reads by the key of the whole region.
    fn access(&self, can_have_windows: bool) -> Access {
        // A window needs its region to be writable.
        let local_write = self.request.buffer.is_writable();
        let windows = can_have_windows && local_write && self.card.nic.has_windows;
        Access { local_write, windows, remote_read: self.peer_reads && !windows }
    }
}

/// The registrations of all the cards of one [`Rdma`](crate::Rdma).
pub(crate) struct Registrar(RegistrationCache<Counted>, ForkSafety);

impl Registrar {
    pub(crate) fn new(cache_bytes: usize, forks: ForkSafety) -> Self {
        let cache = RegistrationCache::new(cache_bytes, MAX_ENTRIES);
        Self(cache.with_remedy("register the pool, or raise `Rdma::cache_bytes`"), forks)
    }

    pub(crate) fn locked_memory_limit(&self) -> Option<usize> {
        self.0.locked_memory_limit()
    }

    /// Refuses host memory whose registration would take its neighbours on the heap from a forked
    /// child, which would then crash.
    pub(crate) fn check_pages(&self, buffer: &Buffer) -> Result<()> {
        let is_aligned = (buffer.address().addr() | buffer.len()).is_multiple_of(page_size());
        let has_own_pages = is_aligned || buffer.len() >= ALWAYS_MAPPED;
        if self.1 == ForkSafety::ChildGetsCopies || has_own_pages || !buffer.device().is_host() {
            return Ok(());
        }
        let why = "it may share a page with other data, which a forked child would lose";
        Err(Error::new(Code::FailedPrecondition, why)
            .with_remedy("allocate whole pages, or use Linux 5.13 or later"))
    }

    pub(crate) fn find(&self, need: &Need) -> Option<Registration> {
        self.0.find(&need.request, |region| need.is_met_by(region))
    }

    /// This blocks.
    pub(crate) fn find_or_register(
        &self,
        need: &Need,
        devices: &[Arc<dyn Device>],
    ) -> Result<Registration> {
        let register = |addresses| {
            let region = match need.request.buffer.device().is_host() {
                true => self.register_host(&need.card.nic, addresses, need.access(true)),
                false => register_device(need, addresses, devices),
            };
            region.map(|region| Counted::new(region, &need.card))
        };
        self.0.find_or_register(&need.request, |region| need.is_met_by(region), register)
    }

    /// Registers host memory that a link sends from and receives into, and no peer can reach.
    pub(crate) fn register_local(
        &self,
        nic: &Arc<Nic>,
        memory: &Buffer,
    ) -> Result<Registered<MemoryRegion>> {
        let access = Access { local_write: true, windows: false, remote_read: false };
        let whole = RegistrationRequest::whole(memory).addresses;
        self.0.register_uncached(memory, whole, |whole| self.register_host(nic, whole, access))
    }

    fn register_host(
        &self,
        nic: &Arc<Nic>,
        addresses: Range<usize>,
        access: Access,
    ) -> Result<MemoryRegion> {
        let _pinning = self.locked_memory_limit().map(|_| LockedMemory::pinning_lock());
        let len = addresses.len();
        MemoryRegion::new(nic, addresses, access).map_err(|cause| match cause.kind() {
            // With a limit of zero, the kernel says `EPERM`.
            io::ErrorKind::OutOfMemory | io::ErrorKind::PermissionDenied => {
                LockedMemory::error(len, cause)
            }
            // Evicting other registrations would not help.
            _ => Error::new(
                Code::FailedPrecondition,
                format!("cannot register {len} bytes: {cause}"),
            ),
        })
    }
}

/// GPUDirect: through a dma-buf, or else through a peer-memory module.
fn register_device(
    need: &Need,
    addresses: Range<usize>,
    devices: &[Arc<dyn Device>],
) -> Result<MemoryRegion> {
    let (nic, buffer) = (&need.card.nic, &need.request.buffer);
    let device = devices.iter().find(|device| device.id() == *buffer.device());
    let device = device.ok_or_else(|| Error::invalid(format!("{} is unknown", buffer.device())))?;
    let register = |kind| {
        let access = need.access(kind == HandleKind::Address);
        let region = match device.exports(kind).and_then(|()| device.export(buffer, kind))? {
            MemoryHandle::DmaBuf(file, offset) => {
                let offset = offset + (addresses.start - buffer.address().addr()) as u64;
                MemoryRegion::of_dma_buf(nic, (file.as_fd(), offset), addresses.clone(), access)
            }
            MemoryHandle::Address(_) => MemoryRegion::new(nic, addresses.clone(), access),
            _ => Err(io::ErrorKind::Unsupported.into()),
        };
        region.map_err(|cause| Error::new(Code::FailedPrecondition, cause.to_string()))
    };
    // Only a registration by address can have the windows that a peer writes through.
    let mut kinds = [(HandleKind::DmaBuf, "as a dma-buf"), (HandleKind::Address, "by address")];
    kinds.rotate_left(need.peer_writes.into());
    let [(one, this), (other, that)] = kinds;
    register(one).or_else(|first| {
        register(other).map_err(|second| {
            let (first, second, name) = (first.message(), second.message(), &nic.name);
            let why = format!("{name} takes it neither {this} ({first}) nor {that} ({second})");
            Error::new(Code::FailedPrecondition, why)
        })
    })
}

pub(crate) fn page_size() -> usize {
    // SAFETY: it only returns a number, and knows this one on every system.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}
