//! The registration cache: which memory to register, and when to refuse.

mod table;
#[cfg(test)]
mod tests;

use std::{
    ops::{Deref, Range},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

use self::table::{Table, Tag};
use super::LockedMemory;
use crate::{Buffer, Code, Error, Result};

/// A buffer up to this size is registered whole. Of a larger one, only what transfers have used is.
const WHOLE_UP_TO: usize = 256 << 20;

/// Keeps memory registered with a network card from one transfer to the next.
///
/// `R` is the transport's registration. It deregisters when it drops, and must hold no [`Buffer`].
///
/// - An entry belongs to one buffer, and is dropped before that buffer's memory is freed. Nothing is
///   found by address, so a new allocation at an old address never gets a stale registration.
/// - To make room, the least recently used entries are evicted, but never one that a caller holds,
///   nor a [pool](RegistrationRequest::is_pool)'s.
/// - Host memory counts as [`LockedMemory`], together with that of every other cache. A request
///   that would take the total past half of the process's limit is refused. The other half is left
///   for [forced](RegistrationRequest::is_forced) requests and for message buffers.
///
/// ```
/// use transport_core::{Buffer, transport::{RegistrationCache, RegistrationRequest}};
///
/// struct Key(u32); // A real one would deregister in `Drop`.
///
/// let cache = RegistrationCache::new(1 << 30, 4096);
/// let buffer = Buffer::zeroed(4096)?;
/// let request = RegistrationRequest::whole(&buffer);
/// let key = cache.find_or_register(&request, |_| true, |_addresses| Ok(Key(7)))?;
/// assert_eq!(key.0, 7);
/// assert!(cache.find(&request, |_| true).is_some());
/// # Ok::<(), transport_core::Error>(())
/// ```
pub struct RegistrationCache<R> {
    /// Its slot among a buffer's attachments.
    id: u64,
    table: Arc<Mutex<Table<R>>>,
    max_bytes: usize,
    max_entries: usize,
    locked_memory_limit: Option<usize>,
    remedy: &'static str,
}

/// Memory that a transport needs registered. Start from [`whole`](Self::whole).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RegistrationRequest {
    /// The allocation.
    pub buffer: Buffer,
    /// The part of it that the registration must cover.
    pub addresses: Range<usize>,
    /// Where the registration is valid, such as the number of a card. A buffer has at most one
    /// entry for each domain.
    pub domain: u64,
    /// Whether to register all of the buffer, and keep it outside the cache's bounds for as long as
    /// it lives. A pool over half the locked-memory limit is taken as other memory, unless forced.
    pub is_pool: bool,
    /// Whether to register it even if no room can be made, as for staging memory, which has no
    /// fallback. The kernel may still refuse.
    pub is_forced: bool,
}

/// A registration, and its share of [`LockedMemory`]. It does not keep the memory alive: hold the
/// [`Region`](crate::Region) or the [`Buffer`] for longer than this.
#[derive(Debug)]
pub struct Registered<R> {
    // Declared first, so that the bytes count until they are unpinned.
    registration: R,
    addresses: Range<usize>,
    locked: LockedMemory,
}

/// What a new registration adds to the cache, and to the process's locked memory, in bytes.
#[derive(Clone, Copy)]
struct Cost {
    cached: usize,
    locked: usize,
}

impl RegistrationRequest {
    /// All of `buffer`, in domain 0 and not forced. It is a pool if the user
    /// [registered](Buffer::is_registered) it.
    pub fn whole(buffer: &Buffer) -> Self {
        let (addresses, is_pool) = (addresses_of(buffer), buffer.is_registered());
        Self { buffer: buffer.clone(), addresses, domain: 0, is_pool, is_forced: false }
    }
}

impl<R> Registered<R> {
    /// What it covers, which may be more than was requested.
    pub fn addresses(&self) -> Range<usize> {
        self.addresses.clone()
    }
}

impl<R> Deref for Registered<R> {
    type Target = R;

    fn deref(&self) -> &R {
        &self.registration
    }
}

impl<R: Send + Sync + 'static> RegistrationCache<R> {
    /// A cache that keeps up to `max_bytes` in up to `max_entries`, not counting pools. Entries that
    /// are in use may exceed `max_entries`. The locked-memory limit is read now.
    pub fn new(max_bytes: usize, max_entries: usize) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            table: Arc::new(Mutex::new(Table::new())),
            max_bytes,
            max_entries,
            locked_memory_limit: LockedMemory::limit(),
            remedy: "register the pool",
        }
    }

    /// Sets the [remedy](Error::with_remedy) for a request that does not fit `max_bytes`, which
    /// should name the transport's setting.
    pub fn with_remedy(self, remedy: &'static str) -> Self {
        Self { remedy, ..self }
    }

    /// [`LockedMemory::limit`], as it was when this cache was made.
    pub fn locked_memory_limit(&self) -> Option<usize> {
        self.locked_memory_limit
    }

    /// The entry that covers `request`, if there is one and it `is_usable`. This does not block.
    /// `is_usable` runs under the cache's lock, so it should only look at access flags and the like.
    pub fn find(
        &self,
        request: &RegistrationRequest,
        is_usable: impl Fn(&R) -> bool,
    ) -> Option<Arc<Registered<R>>> {
        let (buffer, is_pool) = (&request.buffer, self.is_pool(request));
        let key = buffer.existing_attachment::<Tag<R>>(self.id)?.key(request.domain);
        let Range { start, end } =
            if is_pool { addresses_of(buffer) } else { request.addresses.clone() };
        self.table.lock().touch(key, is_pool, |entry| {
            entry.addresses.start <= start && end <= entry.addresses.end && is_usable(entry)
        })
    }

    /// Like [`find`](Self::find), but on a miss it calls `register` and keeps the result. This
    /// blocks. Callers that miss on one buffer at the same time register it once.
    ///
    /// `register` gets the addresses to cover. That is all of a pool or of a small buffer. For a
    /// large buffer, the range at least doubles with each miss. If `register` fails with
    /// `ResourceExhausted`, every idle entry is evicted and it is called once more.
    ///
    /// # Errors
    /// `ResourceExhausted` if no room can be made, and those of `register`.
    pub fn find_or_register(
        &self,
        request: &RegistrationRequest,
        is_usable: impl Fn(&R) -> bool,
        register: impl Fn(Range<usize>) -> Result<R>,
    ) -> Result<Arc<Registered<R>>> {
        let (buffer, tag) = (&request.buffer, self.tag(&request.buffer)?);
        let _registering = tag.lock();
        if let Some(found) = self.find(request, is_usable) {
            return Ok(found);
        }
        let (budget, is_pool) = (self.budget_for(buffer), self.is_pool(request));
        let addresses = match is_pool {
            true => addresses_of(buffer),
            false => {
                let earlier = self.table.lock().addresses(tag.key(request.domain));
                range_to_register(request, earlier, budget.min(self.max_bytes))
            }
        };
        let cached = if is_pool { 0 } else { addresses.len() };
        let room = self.make_room(Cost { cached, locked: locked_bytes(buffer, addresses.len()) });
        if !request.is_forced {
            room?;
        }
        let registered = Arc::new(self.register_uncached(buffer, addresses, register)?);
        let replaced = self.table.lock().insert(&tag, request.domain, registered.clone(), is_pool);
        drop(replaced);
        Ok(registered)
    }

    /// Registers `addresses` of `buffer` for the caller alone, as for message buffers or for one
    /// request. The result counts as locked memory, but is not kept, and no bound refuses it.
    ///
    /// # Errors
    /// Those of `register`, which is retried as in [`find_or_register`](Self::find_or_register).
    pub fn register_uncached<T>(
        &self,
        buffer: &Buffer,
        addresses: Range<usize>,
        register: impl Fn(Range<usize>) -> Result<T>,
    ) -> Result<Registered<T>> {
        let registration = match register(addresses.clone()) {
            Err(error) if error.code() == Code::ResourceExhausted => {
                self.evict_idle();
                register(addresses.clone())
            }
            outcome => outcome,
        }?;
        let locked = LockedMemory::new(locked_bytes(buffer, addresses.len()));
        Ok(Registered { registration, addresses, locked })
    }

    /// Evicts every entry that no caller holds, but those of pools. This blocks.
    pub fn evict_idle(&self) {
        let evicted = self.table.lock().evict_until(|_, _| false);
        drop(evicted);
    }

    /// Removes the `chosen` entries, those of pools too, as when their keys must stop working. One
    /// that callers hold is found no more, and ends when they let go. `chosen` runs under the
    /// cache's lock. This blocks.
    pub fn remove(&self, chosen: impl Fn(&R) -> bool) {
        let removed = self.table.lock().remove_where(chosen);
        drop(removed);
    }

    /// Whether all of `buffer` could be cached now without evicting anything. A transport that can
    /// also register piece by piece asks this first, so that large buffers do not evict each other.
    pub fn has_room_for(&self, buffer: &Buffer) -> bool {
        let cost = Cost { cached: buffer.len(), locked: locked_bytes(buffer, buffer.len()) };
        self.has_room(&self.table.lock(), cost, 0)
    }

    fn tag(&self, buffer: &Buffer) -> Result<Arc<Tag<R>>> {
        buffer.prune_attachments(Tag::<R>::has_outlived_its_cache);
        buffer.attachment(self.id, || Ok(Tag::new(&self.table)))
    }

    fn is_pool(&self, request: &RegistrationRequest) -> bool {
        let RegistrationRequest { buffer, is_pool, is_forced, .. } = request;
        *is_pool && (*is_forced || buffer.len() <= self.budget_for(buffer))
    }

    fn budget_for(&self, buffer: &Buffer) -> usize {
        if buffer.device().is_host() { self.locked_budget() } else { usize::MAX }
    }

    fn locked_budget(&self) -> usize {
        self.locked_memory_limit.map_or(usize::MAX, |limit| limit / 2)
    }

    fn fits_cache(&self, table: &Table<R>, cost: Cost) -> bool {
        cost.cached == 0 || table.evictable_bytes().saturating_add(cost.cached) <= self.max_bytes
    }

    /// `unlocking` is the locked bytes of entries that are evicted but not yet dropped.
    fn fits_budget(&self, cost: Cost, unlocking: usize) -> bool {
        let total = LockedMemory::total().saturating_sub(unlocking);
        cost.locked == 0 || total.saturating_add(cost.locked) <= self.locked_budget()
    }

    fn has_room(&self, table: &Table<R>, cost: Cost, unlocking: usize) -> bool {
        self.fits_cache(table, cost)
            && self.fits_budget(cost, unlocking)
            && table.evictable_entries() < self.max_entries
    }

    /// Evicts until `cost` fits. If it never could, nothing is evicted.
    fn make_room(&self, cost: Cost) -> Result<()> {
        let never_fits = cost.cached > self.max_bytes || cost.locked > self.locked_budget();
        let mut table = self.table.lock();
        let evicted = table
            .evict_until(|table, unlocking| never_fits || self.has_room(table, cost, unlocking));
        let fits_cache = self.fits_cache(&table, cost);
        drop(table);
        drop(evicted);
        if !self.fits_budget(cost, 0) {
            return Err(LockedMemory::error(cost.locked, "too little may be locked"));
        }
        if !fits_cache {
            let (len, limit) = (cost.cached, self.max_bytes);
            let why = format!("cannot register {len} bytes in a cache of {limit}");
            return Err(Error::new(Code::ResourceExhausted, why).with_remedy(self.remedy));
        }
        Ok(())
    }
}

fn addresses_of(buffer: &Buffer) -> Range<usize> {
    let start = buffer.address().expose_provenance();
    start..start + buffer.len()
}

/// Only host memory is locked.
fn locked_bytes(buffer: &Buffer, len: usize) -> usize {
    if buffer.device().is_host() { len } else { 0 }
}

/// For memory that is not a pool, whose entry covers `earlier`, and where at most `room` bytes fit.
fn range_to_register(
    request: &RegistrationRequest,
    earlier: Option<Range<usize>>,
    room: usize,
) -> Range<usize> {
    let (whole, wanted) = (addresses_of(&request.buffer), &request.addresses);
    if whole.len() <= WHOLE_UP_TO.min(room / 16) {
        return whole;
    }
    // A range that grows ends up covering all that is ever used, and is then found every time. As it
    // at least doubles, getting there costs no more than registering that twice.
    let grown = earlier.map(|old| {
        let below = if wanted.start < old.start { old.len() } else { 0 };
        let above = if wanted.end > old.end { old.len() } else { 0 };
        let start = old.start.saturating_sub(below).max(whole.start);
        start.min(wanted.start)..whole.end.min(old.end + above).max(wanted.end)
    });
    grown.filter(|grown| grown.len() <= room).unwrap_or(wanted.clone())
}
