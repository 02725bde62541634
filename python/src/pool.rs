//! The memory from `empty` and `register`, by address.
//!
//! Programs hand that memory to a framework, and later send the framework's view of it. Finding the
//! allocation again keeps it shareable and registered. An entry holds its allocation, even if its
//! framework frees it, so an address that is listed cannot have been reused.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use parking_lot::Mutex;
use tensorlane::{Buffer, DeviceId};

use crate::fork::PerProcess;

#[derive(Default)]
struct Pools {
    /// By start and end, each with the number of its listings.
    buffers: Mutex<BTreeMap<(usize, usize), (Buffer, usize)>>,
    listings: AtomicUsize,
}

static POOLS: PerProcess<Pools> = PerProcess::new();

/// Keeps a buffer listed.
pub(crate) struct Listing((usize, usize));

impl Listing {
    pub(crate) fn new(buffer: &Buffer) -> Self {
        let (pools, start) = (POOLS.get(), buffer.address().addr());
        let span = (start, start + buffer.len());
        pools.buffers.lock().entry(span).or_insert_with(|| (buffer.clone(), 0)).1 += 1;
        pools.listings.fetch_add(1, Relaxed);
        Self(span)
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        let pools = POOLS.get();
        let mut buffers = pools.buffers.lock();
        let Some((_, listings)) = buffers.get_mut(&self.0) else { return };
        *listings -= 1;
        pools.listings.fetch_sub(1, Relaxed);
        let last = if *listings == 0 { buffers.remove(&self.0) } else { None };
        // Freeing may be slow.
        drop(buffers);
        drop(last);
    }
}

/// The listed buffer that holds these addresses.
#[inline]
pub(crate) fn containing(addresses: &Range<usize>, device: &DeviceId) -> Option<Buffer> {
    let pools = POOLS.get();
    if pools.listings.load(Relaxed) == 0 {
        return None;
    }
    let buffers = pools.buffers.lock();
    let ((_, end), (buffer, _)) = buffers.range(..=(addresses.start, usize::MAX)).next_back()?;
    (addresses.end <= *end && buffer.device() == device).then(|| buffer.clone())
}
