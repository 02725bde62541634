//! Registering memory with a context, through core's cache.
//!
//! UCX's own cache is turned off. It goes by address, and misses an allocator that maps memory
//! without the C library, so a fabric then reads the pages that used to be there.

use std::{
    ops::Range,
    ptr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use transport_core::{
    Buffer, Error, Result, Run,
    transport::{LockedMemory, Registered, RegistrationCache, RegistrationRequest},
};
use ucx_sys as sys;

use super::{Context, library::unless_exiting, log, memory::memory_type_of};

/// Past this, memory that is not a registered pool is registered piece by piece.
const CACHE_BYTES: usize = 4 << 30;

/// What a request holds, together with the buffer.
pub(super) type Registration = Arc<Registered<MemoryHandle>>;

/// Memory that is mapped into a context until this drops.
pub(super) struct MemoryHandle {
    context: Arc<Context>,
    raw: sys::ucp_mem_h,
}

// SAFETY: UCX only reads the handle until it is unmapped, and the context locks itself.
unsafe impl Send for MemoryHandle {}
// SAFETY: as above.
unsafe impl Sync for MemoryHandle {}

/// A context and its cached registrations. They end with their buffer or with this, whichever goes
/// first, so a pool does not keep the context open.
pub(crate) struct Registrar {
    /// Its slot among a buffer's attachments.
    id: u64,
    cache: RegistrationCache<MemoryHandle>,
    context: Arc<Context>,
}

/// A buffer's attachment: whether registering all of it has failed. Only
/// [`Registrar::register_pool`] then tries again.
#[derive(Default)]
struct HasFailed(AtomicBool);

impl Registrar {
    pub(crate) fn new(context: Context) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let cache = RegistrationCache::new(CACHE_BYTES, usize::MAX);
        Self { id: NEXT_ID.fetch_add(1, Relaxed), cache, context: Arc::new(context) }
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        &self.context
    }

    /// Keeps `buffer` registered while both live.
    pub(crate) fn register_pool(&self, buffer: &Buffer) -> Result<()> {
        // UCX registers for writing, which read-only pages refuse.
        if buffer.is_empty() || !buffer.is_writable() {
            return Ok(());
        }
        self.register_whole(buffer, true).map(drop)
    }

    /// A registration that covers `run`: its buffer's if there is one, and else its own.
    pub(super) fn registration(&self, run: &Run<'_>, transfer_len: usize) -> Result<Registration> {
        self.whole(run.buffer, transfer_len).map_or_else(|| self.register_run(run), Ok)
    }

    /// A new registration of just `run`, which is not cached.
    pub(super) fn register_run(&self, run: &Run<'_>) -> Result<Registration> {
        let start = run.address().expose_provenance();
        let map = |addresses| MemoryHandle::new(&self.context, run.buffer, addresses);
        self.cache.register_uncached(run.buffer, start..start + run.len, map).map(Arc::new)
    }

    /// The registration of all of `buffer`. One is made for a pool, or if the transfer is at least
    /// half as large as the buffer and the cache has room.
    fn whole(&self, buffer: &Buffer, transfer_len: usize) -> Option<Registration> {
        if let Some(found) = self.cache.find(&RegistrationRequest::whole(buffer), |_| true) {
            return Some(found);
        }
        // An entry is held only while a piece is in flight. If they could, concurrent transfers
        // would evict each other's buffers at every piece.
        let is_pool = buffer.is_registered();
        let is_worthwhile =
            is_pool || buffer.len() / 2 <= transfer_len && self.cache.has_room_for(buffer);
        if !is_worthwhile || !buffer.is_writable() || self.has_failed(buffer).ok()?.0.load(Relaxed)
        {
            return None;
        }
        self.register_whole(buffer, is_pool).ok()
    }

    /// Only the kernel refuses a pool, so one may take more than half of the locked-memory limit.
    fn register_whole(&self, buffer: &Buffer, is_pool: bool) -> Result<Registration> {
        let mut request = RegistrationRequest::whole(buffer);
        (request.is_pool, request.is_forced) = (is_pool, is_pool);
        // Only UCX's own refusal is remembered. The cache's passes when other memory is let go.
        let map = |addresses| {
            let mapped = MemoryHandle::new(&self.context, buffer, addresses);
            self.has_failed(buffer)?.0.store(mapped.is_err(), Relaxed);
            mapped
        };
        self.cache.find_or_register(&request, |_| true, map)
    }

    fn has_failed(&self, buffer: &Buffer) -> Result<Arc<HasFailed>> {
        buffer.attachment(self.id, || Ok(HasFailed::default()))
    }
}

impl MemoryHandle {
    pub(super) fn new(
        context: &Arc<Context>,
        buffer: &Buffer,
        addresses: Range<usize>,
    ) -> Result<Self> {
        let fields = sys::UCP_MEM_MAP_PARAM_FIELD_ADDRESS
            | sys::UCP_MEM_MAP_PARAM_FIELD_LENGTH
            | sys::UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
        let unknown =
            || Error::invalid(format!("UCX cannot register memory on {}", buffer.device()));
        let parameters = sys::ucp_mem_map_params_t {
            field_mask: fields.into(),
            address: buffer.address().with_addr(addresses.start).cast(),
            length: addresses.len(),
            memory_type: memory_type_of(buffer).ok_or_else(unknown)?,
            ..Default::default()
        };
        let _pinning = LockedMemory::may_be_limited().then(LockedMemory::pinning_lock);
        let mut raw = ptr::null_mut();
        // SAFETY: the mask names the fields that are set. The cache and every request drop the
        // result before the buffer's memory is freed.
        let mapped = context.library.call("register the memory", || unsafe {
            context.library.ucp.ucp_mem_map(context.handle, &parameters, &mut raw)
        });
        mapped.map_err(|error| error.with_remedy("run `ulimit -l unlimited`"))?;
        Ok(Self { context: context.clone(), raw })
    }

    pub(super) fn raw(&self) -> sys::ucp_mem_h {
        self.raw
    }
}

impl Drop for MemoryHandle {
    fn drop(&mut self) {
        let Self { context, raw } = self;
        // SAFETY: the handle came from this context, and no request holds it any more.
        let unmap = || unsafe { context.library.ucp.ucp_mem_unmap(context.handle, *raw) };
        unless_exiting(|| log::quietly(unmap));
    }
}
