//! Holding a block of PyTorch's CUDA allocator, by taking the context out of its storage.
//!
//! `record_stream` silently skips a storage whose deleter is not the allocator's, so that must stay.
//! With a null context PyTorch frees nothing, and the block is ours until it is put back.

use std::{collections::BTreeMap, mem, sync::atomic::Ordering::SeqCst};

use parking_lot::Mutex;
use pyo3::prelude::*;

use super::storage::{self, Storage};
use crate::{error::Result, fork::PerProcess, imported};

#[derive(Default)]
struct Blocks {
    /// By address, each with the number of its holds.
    held: BTreeMap<usize, (Block, usize)>,
    /// Those whose storages had let go of them when their holds ended.
    orphans: Vec<Block>,
}

static BLOCKS: PerProcess<Mutex<Blocks>> = PerProcess::new();

/// An allocation, whose context is its address. Dropping it frees it.
#[pyclass(frozen, module = "tensorlane._native")]
struct Block {
    address: usize,
    deleter: usize,
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: `Hold::new` took both out of one storage, and they were not put back.
        unsafe { storage::delete(self.deleter, self.address) }
    }
}

impl Block {
    /// Gives it to `storage` if that uses it, and else returns it.
    fn give_to(self, storage: &Storage, py: Python<'_>) -> Option<Self> {
        let pointer = storage.pointer();
        if pointer.data.load(SeqCst) != self.address {
            return Some(self);
        }
        if storage.context() != 0 {
            // Sharing it with another process has wrapped the pointer, out of our reach.
            let kept = Py::new(py, self).map(|it| it.into_bound(py));
            let _ = kept.and_then(|it| storage.object().setattr(py, "_tensorlane_block", it));
            return None;
        }
        // With another deleter, a CUDA graph has claimed the block and frees it by address.
        if pointer.deleter.load(SeqCst) == self.deleter {
            let _ = pointer.context.compare_exchange(0, self.address, SeqCst, SeqCst);
        }
        mem::forget(self);
        None
    }
}

pub(super) fn is_held(address: usize) -> bool {
    BLOCKS.get().lock().held.contains_key(&address)
}

pub(in crate::foreign) struct Hold {
    storage: Storage,
    address: usize,
}

impl Hold {
    /// The storage's context must be its data, unless that [is held](is_held).
    pub(super) fn new(storage: Storage) -> Self {
        let (pointer, mut blocks) = (storage.pointer(), BLOCKS.get().lock());
        let address = pointer.data.load(SeqCst);
        let take = || {
            pointer.context.store(0, SeqCst);
            (Block { address, deleter: pointer.deleter.load(SeqCst) }, 0)
        };
        blocks.held.entry(address).or_insert_with(take).1 += 1;
        Self { storage, address }
    }

    pub(super) fn release(self, py: Python<'_>) {
        let mut blocks = BLOCKS.get().lock();
        let Some((block, holds)) = blocks.held.remove(&self.address) else { return };
        if holds > 1 {
            blocks.held.insert(self.address, (block, holds - 1));
            return;
        }
        drop(blocks);
        if let Some(orphan) = block.give_to(&self.storage, py) {
            BLOCKS.get().lock().orphans.push(orphan);
        }
    }
}

pub(in crate::foreign) fn has_orphans() -> bool {
    !BLOCKS.get().lock().orphans.is_empty()
}

/// Frees the blocks that a resize has left, but not those that `_swap_data_ptr_` has passed to
/// another storage. Telling them apart takes a look at all storages, so they share one.
pub(in crate::foreign) fn free_orphans(py: Python<'_>) {
    let all = || -> Result<Vec<Storage>> {
        let storages = imported!(py, "_frameworks", "all_storages")?.call0()?;
        storages.try_iter()?.map(|it| Storage::new(it?)).collect()
    };
    let Ok(mut storages) = all() else { return };
    // An owner comes before a storage that only wraps the same memory.
    storages.sort_by_cached_key(|it| it.context() != 0);
    let orphans = mem::take(&mut BLOCKS.get().lock().orphans);
    for orphan in orphans {
        drop(storages.iter().try_fold(orphan, |orphan, storage| orphan.give_to(storage, py)));
    }
}
