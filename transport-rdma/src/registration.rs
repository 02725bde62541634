//! Registering host and device memory with a card, through core's cache.

use std::{
    io,
    ops::{Deref, Range},
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use transport_core::{
    Buffer, Code, Device, Error, Result,
    transport::{FirstError, LockedMemory, Registered, RegistrationCache, RegistrationRequest},
};

use crate::{
    card::Card,
    gpudirect::History,
    verbs::{Access, ForkSafety, MemoryRegion, Nic},
};

pub(crate) const DEFAULT_CACHE_BYTES: usize = 32 << 30;
/// Registrations that the cache keeps, besides those of pools and of running transfers.
const MAX_ENTRIES: usize = 4096;

/// From this size on, `malloc` gives an allocation pages of its own.
const ALWAYS_MAPPED: usize = 32 << 20;

/// Under a lower limit on locked memory, staging would move less than 64 KiB at a time.
const MIN_LIMIT: usize = 4 << 20;
/// Under a lower one, every link is frugal.
const LOW_LIMIT: usize = 64 << 20;

/// The locked memory of this process's links: their queues, and their buffers for frames.
static LINK_BYTES: AtomicUsize = AtomicUsize::new(0);

/// An entry of the cache. It is not evicted while it is held.
pub(crate) type Registration = Arc<Registered<Counted>>;

/// A memory region that counts in its card's statistics while it lives.
pub(crate) struct Counted {
    region: MemoryRegion,
    card: Arc<Card>,
    /// Each [`Reader`] that has its key.
    readers: Mutex<Vec<u64>>,
}

impl Counted {
    fn new(region: MemoryRegion, card: &Arc<Card>) -> Self {
        let mut stats = card.stats.lock();
        stats.registrations += 1;
        stats.registered_bytes += region.addresses.len() as u64;
        Self { region, card: card.clone(), readers: Mutex::default() }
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

/// Memory that one card has to reach, and whether the peer may be going to read it.
pub(crate) struct Need {
    pub(crate) card: Arc<Card>,
    pub(crate) request: RegistrationRequest,
    pub(crate) peer_reads: bool,
}

impl Need {
    fn is_met_by(&self, region: &MemoryRegion) -> bool {
        !self.peer_reads || region.access.windows || region.access.remote_read
    }

    /// Why its registration has no windows, if it has none.
    pub(crate) fn why_no_windows(&self) -> String {
        match (self.card.nic.has_windows, self.request.buffer.is_writable()) {
            (false, _) => format!("{} has no memory windows", self.card.nic.name),
            (true, false) => "read-only memory can have no memory windows".into(),
            (true, true) => "a dma-buf can have no memory windows".into(),
        }
    }

    /// Where no window can be bound, the peer reads by the key of the whole region.
    pub(crate) fn access(&self, can_have_windows: bool) -> Access {
        // A window needs its region to be writable.
        let local_write = self.request.buffer.is_writable();
        let windows = can_have_windows && local_write && self.card.nic.has_windows;
        Access { local_write, windows, remote_read: self.peer_reads && !windows }
    }
}

/// The registrations of all the cards of one [`Rdma`](crate::Rdma).
pub(crate) struct Registrar {
    cache: RegistrationCache<Counted>,
    forks: ForkSafety,
    history: History,
}

impl Registrar {
    pub(crate) fn new(cache_bytes: usize, forks: ForkSafety) -> Self {
        let cache = RegistrationCache::new(cache_bytes, MAX_ENTRIES);
        let cache = cache.with_remedy("register the pool, or raise `Rdma::cache_bytes`");
        Self { cache, forks, history: History::default() }
    }

    pub(crate) fn locked_memory_limit(&self) -> Option<usize> {
        self.cache.locked_memory_limit()
    }

    /// Fails if the limit on locked memory makes any link useless, however little of it is in use.
    pub(crate) fn check_limit(&self) -> Result<()> {
        match self.locked_memory_limit() {
            Some(limit @ ..MIN_LIMIT) => {
                let why =
                    format!("locked memory is limited to {limit}, and a link needs {MIN_LIMIT}");
                Err(Error::new(Code::PermissionDenied, why)
                    .with_remedy("run `ulimit -l unlimited`, or give the container CAP_IPC_LOCK"))
            }
            _ => Ok(()),
        }
    }

    /// Whether a new link should take as little as it can.
    pub(crate) fn is_short_of_locked_memory(&self) -> bool {
        let is_short = |limit| limit < LOW_LIMIT || LINK_BYTES.load(Relaxed) > limit / 8;
        self.locked_memory_limit().is_some_and(is_short)
    }

    /// Makes room for a link's `queues`, which the driver pins, and for the `buffers` that it is about
    /// to register. Links get up to half of the limit. This blocks.
    pub(crate) fn reserve(&self, queues: usize, buffers: usize) -> Result<Reserved> {
        let (bytes, limit) = (queues + buffers, self.locked_memory_limit().unwrap_or(usize::MAX));
        let all = LINK_BYTES.fetch_add(bytes, Relaxed) + bytes;
        let reserved = Reserved { bytes, _queues: LockedMemory::new(queues) };
        if all > limit / 2 {
            return Err(LockedMemory::error(
                bytes,
                "the links to other peers have taken their half",
            ));
        }
        // The last quarter is for staging.
        if LockedMemory::total() + buffers > limit / 4 * 3 {
            self.cache.evict_idle();
        }
        Ok(reserved)
    }

    /// The peer of the link that ends with `link`.
    pub(crate) fn reader(self: &Arc<Self>, link: FirstError, runtime: &Handle) -> Reader {
        static IDS: AtomicU64 = AtomicU64::new(0);
        let (id, ended) = (IDS.fetch_add(1, Relaxed), link.clone());
        let revocation = Revocation(self.clone(), id);
        runtime.spawn(async move {
            ended.wait().await;
            tokio::task::spawn_blocking(move || drop(revocation));
        });
        Reader { id, link }
    }

    /// Refuses host memory whose registration would take its neighbours on the heap from a forked
    /// child, which would then crash.
    pub(crate) fn check_pages(&self, buffer: &Buffer) -> Result<()> {
        let is_aligned = (buffer.address().addr() | buffer.len()).is_multiple_of(page_size());
        let has_own_pages = is_aligned || buffer.len() >= ALWAYS_MAPPED;
        if self.forks == ForkSafety::ChildGetsCopies || has_own_pages || !buffer.device().is_host()
        {
            return Ok(());
        }
        let why = "it may share a page with other data, which a forked child would lose";
        Err(Error::new(Code::FailedPrecondition, why)
            .with_remedy("allocate whole pages, or use Linux 5.13 or later"))
    }

    pub(crate) fn find(&self, need: &Need) -> Option<Registration> {
        self.cache.find(&need.request, |region| need.is_met_by(region))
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
                false => self.history.register(need, addresses, devices),
            };
            region.map(|region| Counted::new(region, &need.card))
        };
        self.cache.find_or_register(&need.request, |region| need.is_met_by(region), register)
    }

    /// Registers host memory that a link sends from and receives into, and no peer can reach.
    pub(crate) fn register_local(
        &self,
        nic: &Arc<Nic>,
        memory: &Buffer,
    ) -> Result<Registered<MemoryRegion>> {
        let access = Access { local_write: true, windows: false, remote_read: false };
        let whole = RegistrationRequest::whole(memory).addresses;
        self.cache.register_uncached(memory, whole, |whole| self.register_host(nic, whole, access))
    }

    fn register_host(
        &self,
        nic: &Arc<Nic>,
        addresses: Range<usize>,
        access: Access,
    ) -> Result<MemoryRegion> {
        let _pinning = self.locked_memory_limit().map(|_| LockedMemory::pinning_lock());
        let len = addresses.len();
        let region = MemoryRegion::new(nic, addresses, access).inspect(|region| {
            if self.forks == ForkSafety::ChildGetsCopies {
                leave_to_children(&region.addresses);
            }
        });
        region.map_err(|cause| match cause.kind() {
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

/// Locked memory of a link's own, which counts until this drops.
pub(crate) struct Reserved {
    bytes: usize,
    _queues: LockedMemory,
}

impl Drop for Reserved {
    fn drop(&mut self) {
        LINK_BYTES.fetch_sub(self.bytes, Relaxed);
    }
}

/// The peer of one link, as a holder of keys to whole registrations.
pub(crate) struct Reader {
    id: u64,
    link: FirstError,
}

impl Reader {
    /// Call this before the peer is sent the key, which then stops working when the link ends.
    pub(crate) fn admit(&self, registration: &Registration) -> Result<()> {
        let readers = &mut *registration.readers.lock();
        if !readers.contains(&self.id) {
            readers.push(self.id);
        }
        self.link.check()
    }
}

/// When dropped, removes the registrations whose keys a [`Reader`] has.
struct Revocation(Arc<Registrar>, u64);

impl Drop for Revocation {
    fn drop(&mut self) {
        self.0.cache.remove(|registration| registration.readers.lock().contains(&self.1));
    }
}

/// Once any library has called `ibv_fork_init`, libibverbs before 51 keeps registered pages from a
/// forked child, even while it says that the kernel has no need of that. This undoes it.
fn leave_to_children(addresses: &Range<usize>) {
    let start = addresses.start & !(page_size() - 1);
    // SAFETY: the advice changes only what a child inherits. If it is refused, nothing changes.
    unsafe { libc::madvise(start as _, addresses.end - start, libc::MADV_DOFORK) };
}

pub(crate) fn page_size() -> usize {
    // SAFETY: it only returns a number, and knows this one on every system.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}
