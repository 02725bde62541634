//! Device and pinned memory, kept for reuse: the driver is slow to allocate, and slower to free.
//!
//! A tensor may be dropped while a kernel that uses it is still queued, on any stream. So a freed
//! block is only *retired*, and becomes *idle*, fit for reuse, once the device has caught up.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use cudarc::driver::sys::{CU_MEMHOSTALLOC_PORTABLE, CUresult};
use parking_lot::Mutex;

use crate::{
    barrier::Barrier,
    context::Context,
    driver::{self, Failure, clean_up, output},
};

const IDLE_FOR: Duration = Duration::from_secs(5);
/// A dropped block comes back once peers have closed it. Whoever is short of memory waits this long.
const PEERS_CLOSE_WITHIN: Duration = Duration::from_secs(1);
/// Retired memory beyond this is reclaimed at once.
const MAX_RETIRED: usize = 256 << 20;
const SMALLEST: usize = 512;
const LARGE_PAGE: usize = 2 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Device,
    Pinned,
}

/// When a block may be handed out again after its buffer has dropped.
#[derive(Clone, Copy)]
pub(crate) enum Reuse {
    /// Only our own copies used it, and they have ended.
    AtOnce,
    /// A framework may have queued work on it, on any stream.
    AfterQueuedWork,
}

/// One allocation of the driver's.
#[derive(Clone, Copy)]
pub(crate) struct Block {
    pub(crate) address: u64,
    len: usize,
}

pub(crate) struct Pool {
    kind: Kind,
    context: Arc<Context>,
    lists: Mutex<Lists>,
    /// Held while blocks are on neither list, so that whoever is short of memory waits for them.
    reclaiming: Mutex<()>,
    has_exported: AtomicBool,
    barrier: Barrier,
}

#[derive(Default)]
struct Lists {
    retired: Vec<Block>,
    retired_bytes: usize,
    /// Oldest first, each with the time since which it has been idle.
    idle: Vec<(Block, Instant)>,
}

impl Pool {
    pub(crate) fn new(kind: Kind, context: Arc<Context>) -> Self {
        let (lists, reclaiming, has_exported, barrier) = Default::default();
        Self { kind, context, lists, reclaiming, has_exported, barrier }
    }

    /// A block of at least `len` bytes that no queued work uses.
    pub(crate) fn take(&self, len: usize) -> Result<Block, Failure> {
        let len = match len < LARGE_PAGE {
            true => len.max(SMALLEST).next_power_of_two(),
            false => len.checked_next_multiple_of(LARGE_PAGE).unwrap_or(len),
        };
        let is_short = |block: &Result<Block, Failure>| {
            block.is_err_and(|failure| failure.is(CUresult::CUDA_ERROR_OUT_OF_MEMORY))
        };
        let (mut block, started) = (self.reuse_or_allocate(len), Instant::now());
        while is_short(&block) {
            self.reclaim(true);
            block = self.reuse_or_allocate(len);
            if !is_short(&block)
                || !self.has_exported.load(Relaxed)
                || started.elapsed() > PEERS_CLOSE_WITHIN
            {
                break;
            }
            std::thread::sleep(PEERS_CLOSE_WITHIN / 100);
        }
        block
    }

    pub(crate) fn reuse_or_allocate(&self, len: usize) -> Result<Block, Failure> {
        let mut lists = self.lists.lock();
        if let Some(at) = lists.idle.iter().rposition(|(block, _)| block.len == len) {
            return Ok(lists.idle.remove(at).0);
        }
        drop(lists);
        self.allocate(len)
    }

    fn allocate(&self, len: usize) -> Result<Block, Failure> {
        let _current = self.context.enter()?;
        let address = match self.kind {
            // SAFETY: it writes one address.
            Kind::Device => output(|address| unsafe { driver::cuMemAlloc_v2(address, len) })?,
            // SAFETY: it writes one address, at which `len` bytes are then ours.
            Kind::Pinned => unsafe {
                let address =
                    output(|it| driver::cuMemHostAlloc(it, len, CU_MEMHOSTALLOC_PORTABLE))?;
                address.cast::<u8>().write_bytes(0, len);
                address.expose_provenance() as u64
            },
        };
        Ok(Block { address, len })
    }

    /// Notes that peers may have some of this device's memory mapped.
    pub(crate) fn note_export(&self) {
        self.has_exported.store(true, Relaxed);
    }

    /// Takes a block back without blocking, and says whether it is time to [`reclaim`](Self::reclaim).
    pub(crate) fn retire(&self, block: Block, reuse: Reuse) -> bool {
        let mut lists = self.lists.lock();
        match reuse {
            Reuse::AtOnce => lists.idle.push((block, Instant::now())),
            Reuse::AfterQueuedWork => lists.retired.push(block),
        }
        lists.retired_bytes += block.len;
        lists.retired_bytes >= MAX_RETIRED
    }

    /// Waits for the device to catch up with the retired blocks, and frees what has been idle for
    /// too long or is too much, or else `all`. It says whether any blocks are left.
    pub(crate) fn reclaim(&self, all: bool) -> bool {
        let _alone = self.reclaiming.lock();
        let mut surplus = {
            let mut lists = self.lists.lock();
            lists.retired_bytes = 0;
            std::mem::take(&mut lists.retired)
        };
        let mut caught_up = false;
        if !surplus.is_empty() {
            clean_up(|| self.barrier.wait(&self.context).map(|()| caught_up = true));
        }
        let mut lists = self.lists.lock();
        if caught_up {
            lists.idle.extend(surplus.drain(..).map(|block| (block, Instant::now())));
        }
        let most = if self.kind == Kind::Device { 2 << 30 } else { 256 << 20 };
        let mut bytes: usize = lists.idle.iter().map(|(block, _)| block.len).sum();
        let stale = lists.idle.extract_if(.., |(block, since)| {
            let goes = all || bytes > most || since.elapsed() > IDLE_FOR;
            bytes -= if goes { block.len } else { 0 };
            goes
        });
        surplus.extend(stale.map(|(block, _)| block));
        let any_left = !lists.idle.is_empty() || !lists.retired.is_empty();
        drop(lists);
        surplus.into_iter().for_each(|block| clean_up(|| self.free(block)));
        any_left
    }

    fn free(&self, Block { address, .. }: Block) -> Result<(), Failure> {
        let _current = self.context.enter()?;
        // SAFETY: the block is ours, and no buffer has it.
        unsafe {
            match self.kind {
                Kind::Device => driver::cuMemFree_v2(address),
                Kind::Pinned => {
                    driver::cuMemFreeHost(std::ptr::with_exposed_provenance_mut(address as usize))
                }
            }
        }
    }
}
