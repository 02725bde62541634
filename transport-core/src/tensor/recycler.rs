//! Host memory that is kept between receives, because fresh pages must be faulted in and zeroed.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use tokio::runtime::Handle;

use super::Buffer;
use crate::{DeviceId, Result};

/// The heap is as quick for less.
const MIN_LEN: usize = 32 << 10;
/// The most free memory that one recycler keeps.
const MAX_KEPT: usize = 256 << 20;
/// A block is freed once it has been unused from one sweep to the next.
const SWEEP_EVERY: Duration = Duration::from_secs(1);

/// Hands out host buffers, and keeps their memory for a moment after they are dropped.
///
/// Locks are only tried here, and a miss costs an allocation. So nothing waits, not even in a
/// forked child that has inherited a held lock.
struct Recycler {
    free: Mutex<FreeBlocks>,
    max_kept: usize,
}

#[derive(Default)]
struct FreeBlocks {
    /// By size, and then by a serial number that counts the blocks that have come back.
    by_size: BTreeMap<(usize, u64), Buffer>,
    /// The size of each, by serial number.
    by_age: BTreeMap<u64, usize>,
    next_serial: u64,
    bytes: usize,
    /// The serial number at the last sweep, and whether a block has been asked for since.
    swept_at: u64,
    was_asked: bool,
}

impl FreeBlocks {
    fn remove(&mut self, (size, serial): (usize, u64)) -> Option<Buffer> {
        self.by_age.remove(&serial);
        self.by_size.remove(&(size, serial)).inspect(|_| self.bytes -= size)
    }

    /// The newest is the likeliest to be in the cache.
    fn take_newest(&mut self, size: usize) -> Option<Buffer> {
        self.was_asked = true;
        let (&key, _) = self.by_size.range((size, 0)..=(size, u64::MAX)).next_back()?;
        self.remove(key)
    }

    fn take_oldest_while(&mut self, must_go: impl Fn(&Self, u64) -> bool) -> Vec<Buffer> {
        let oldest = || {
            let (&serial, &size) = self.by_age.first_key_value()?;
            must_go(self, serial).then(|| self.remove((size, serial)))?
        };
        std::iter::from_fn(oldest).collect()
    }
}

/// The owner of a recycled buffer's memory.
struct Loan {
    block: Option<Buffer>,
    home: Weak<Recycler>,
}

impl Drop for Loan {
    fn drop(&mut self) {
        if let Some((home, block)) = self.home.upgrade().zip(self.block.take()) {
            home.keep(block);
        }
    }
}

/// A worker's recycler. Workers share none, so that no value's bytes reach another worker.
#[derive(Default)]
pub(crate) struct LazyRecycler(Mutex<Weak<Recycler>>);

impl LazyRecycler {
    /// See [`Recycler::allocate`]. It takes any length.
    pub(crate) fn allocate(&self, len: usize, runtime: &Handle) -> Result<Buffer> {
        let recycler = (MIN_LEN..=MAX_KEPT / 2).contains(&len).then(|| self.get(runtime));
        recycler.flatten().map_or_else(|| Buffer::zeroed(len), |it| it.allocate(len))
    }

    /// A task on `runtime` holds it, until it is idle or the runtime ends.
    fn get(&self, runtime: &Handle) -> Option<Arc<Recycler>> {
        let mut live = self.0.try_lock().ok()?;
        if let Some(found) = live.upgrade() {
            return Some(found);
        }
        let created = Recycler::new(MAX_KEPT);
        *live = Arc::downgrade(&created);
        drop(live);
        let held = created.clone();
        runtime.spawn(async move {
            tokio::time::sleep(SWEEP_EVERY).await;
            while held.sweep() {
                tokio::time::sleep(SWEEP_EVERY).await;
            }
        });
        Some(created)
    }
}

impl Recycler {
    fn new(max_kept: usize) -> Arc<Self> {
        Arc::new(Self { free: Mutex::default(), max_kept })
    }

    /// A buffer that is aligned to 64 bytes. It may hold the bytes
    /// of an earlier one, so all of it must be overwritten before a user sees it.
    ///
    /// # Errors
    /// `ResourceExhausted` when memory is short.
    fn allocate(self: &Arc<Self>, len: usize) -> Result<Buffer> {
        // Eight sizes to each doubling, so that values of nearly one length share blocks.
        let size = len.next_multiple_of(1 << len.ilog2().saturating_sub(3));
        let kept = self.free.try_lock().ok().and_then(|mut free| free.take_newest(size));
        let block = kept.map_or_else(|| Buffer::zeroed(size), Ok).or_else(|_| {
            drop(self.free.try_lock().map(|mut free| free.take_oldest_while(|_, _| true)));
            Buffer::zeroed(size)
        })?;
        let address = block.address();
        let loan = Loan { block: Some(block), home: Arc::downgrade(self) };
        // SAFETY: the block has at least `len` initialised bytes, and only the loan holds it.
        Ok(unsafe { Buffer::from_raw(address, len, DeviceId::CPU, true, loan) })
    }

    fn keep(&self, block: Buffer) {
        let Ok(mut free) = self.free.try_lock() else { return };
        let (size, serial) = (block.len(), free.next_serial);
        free.by_size.insert((size, serial), block);
        free.by_age.insert(serial, size);
        free.next_serial += 1;
        free.bytes += size;
        let _freed_unlocked = free.take_oldest_while(|free, _| free.bytes > self.max_kept);
        drop(free);
    }

    /// Frees what has been unused since the last sweep, and says whether the recycler is in use.
    fn sweep(&self) -> bool {
        let Ok(mut free) = self.free.try_lock() else { return true };
        let _freed_unlocked = free.take_oldest_while(|free, serial| serial < free.swept_at);
        free.swept_at = free.next_serial;
        let is_in_use = std::mem::take(&mut free.was_asked) || free.bytes > 0;
        drop(free);
        is_in_use
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DType, Tensor};

    const LEN: usize = 1 << 20;

    fn kept(recycler: &Recycler) -> usize {
        recycler.free.lock().unwrap().bytes
    }

    #[test]
    fn memory_is_used_again_only_after_its_last_holder_has_gone() {
        let recycler = Recycler::new(MAX_KEPT);
        let first = recycler.allocate(LEN).unwrap();
        let (address, clone) = (first.address(), first.clone());
        drop(first);
        let second = recycler.allocate(LEN).unwrap();
        assert_ne!(second.address(), address);
        drop(clone);
        let third = recycler.allocate(LEN - 8).unwrap();
        assert_eq!((third.address(), third.len()), (address, LEN - 8));
    }

    #[test]
    fn zeros_never_come_from_used_memory() {
        let recycler = Recycler::new(MAX_KEPT);
        let used = Tensor::from_buffer(recycler.allocate(LEN).unwrap(), DType::U8, &[LEN]).unwrap();
        used.copy_from(&vec![7u8; LEN]).unwrap();
        drop(used);
        assert!(Tensor::zeros(DType::U8, &[LEN]).unwrap().to_vec::<u8>().unwrap() == vec![0; LEN]);
    }

    #[test]
    fn the_oldest_blocks_go_when_too_much_is_kept() {
        let recycler = Recycler::new(3 * LEN);
        drop([LEN; 5].map(|len| recycler.allocate(len).unwrap()));
        assert_eq!(kept(&recycler), 3 * LEN);
        let address = recycler.allocate(2 * LEN).unwrap().address();
        assert_eq!(kept(&recycler), 3 * LEN);
        assert_eq!(recycler.allocate(2 * LEN).unwrap().address(), address);
    }

    #[test]
    fn unused_memory_is_freed_by_the_second_sweep() {
        let recycler = Recycler::new(MAX_KEPT);
        drop(recycler.allocate(LEN).unwrap());
        assert_eq!((recycler.sweep(), kept(&recycler)), (true, LEN));
        assert_eq!((recycler.sweep(), kept(&recycler)), (false, 0));
    }

    #[test]
    fn each_worker_has_its_own_and_it_ends_with_the_runtime() {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let workers = [LazyRecycler::default(), LazyRecycler::default()];
        let [a, again, b] =
            [0, 0, 1].map(|at| Arc::downgrade(&workers[at].get(runtime.handle()).unwrap()));
        assert!(a.ptr_eq(&again) && !a.ptr_eq(&b));
        let _outlives_it = a.upgrade().unwrap().allocate(LEN).unwrap();
        drop(runtime);
        assert!(a.upgrade().is_none());
    }
}
