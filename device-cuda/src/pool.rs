//! Device and pinned memory, kept for reuse: the driver is slow to allocate, and slower to free.
//!
//! A tensor may be dropped while a kernel that uses it is still queued, on any stream. So a freed
//! block is only *retired*, and becomes *idle*, fit for reuse, once the device has caught up.
//! A block that another process may have mapped is reused like any other, but is freed later.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use cudarc::driver::sys::{CU_MEMHOSTALLOC_PORTABLE, CUresult};
use parking_lot::Mutex;

use crate::{
    context::Context,
    driver::{self, Failure, clean_up, output},
};

/// Longer than a peer keeps an IPC mapping, so that it closes that before the block is freed.
const IDLE_FOR: Duration = Duration::from_secs(5);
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
    /// Until when a peer may have it mapped, if it was ever exported.
    mapped_until: Option<Instant>,
}

impl Block {
    fn mapped_for(&self) -> Duration {
        self.mapped_until.map_or(Duration::ZERO, |it| it.saturating_duration_since(Instant::now()))
    }
}

pub(crate) struct Pool {
    kind: Kind,
    context: Arc<Context>,
    lists: Mutex<Lists>,
    /// Held while blocks are on neither list, so that whoever is short of memory waits for them.
    reclaiming: Mutex<()>,
}

#[derive(Default)]
struct Lists {
    /// The address of each block in use, and whether it has been exported since it was taken.
    taken: HashMap<u64, bool>,
    retired: Vec<Block>,
    retired_bytes: usize,
    /// Oldest first, each with the time since which it has been idle.
    idle: Vec<(Block, Instant)>,
}

impl Pool {
    pub(crate) fn new(kind: Kind, context: Arc<Context>) -> Self {
        Self { kind, context, lists: Mutex::default(), reclaiming: Mutex::new(()) }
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
        let mut block = self.reuse_or_allocate(len);
        if is_short(&block) {
            self.reclaim(true);
            block = self.reuse_or_allocate(len);
        }
        if is_short(&block) {
            self.wait_for_peers();
            self.reclaim(true);
            block = self.reuse_or_allocate(len);
        }
        block.inspect(|block| _ = self.lists.lock().taken.insert(block.address, false))
    }

    fn reuse_or_allocate(&self, len: usize) -> Result<Block, Failure> {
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
        Ok(Block { address, len, mapped_until: None })
    }

    /// Notes that the allocation at `address` has an IPC handle, if it is one of this pool's.
    pub(crate) fn note_export(&self, address: u64) {
        self.lists.lock().taken.entry(address).and_modify(|exported| *exported = true);
    }

    /// Takes a block back without blocking, and says whether it is time to [`reclaim`](Self::reclaim).
    pub(crate) fn retire(&self, mut block: Block, reuse: Reuse) -> bool {
        let mut lists = self.lists.lock();
        if lists.taken.remove(&block.address) == Some(true) {
            block.mapped_until = Some(Instant::now() + IDLE_FOR);
        }
        match reuse {
            Reuse::AtOnce => lists.idle.push((block, Instant::now())),
            Reuse::AfterQueuedWork => lists.retired.push(block),
        }
        lists.retired_bytes += block.len;
        lists.retired_bytes >= MAX_RETIRED
    }

    /// Waits for the device to catch up with the retired blocks, and frees what has been idle for
    /// too long or is too much, or else `all`, but nothing that a peer may have mapped. It says
    /// whether any blocks are left.
    pub(crate) fn reclaim(&self, all: bool) -> bool {
        let _alone = self.reclaiming.lock();
        let retired = {
            let mut lists = self.lists.lock();
            lists.retired_bytes = 0;
            std::mem::take(&mut lists.retired)
        };
        let mut caught_up = retired.is_empty();
        if !caught_up {
            clean_up(|| {
                let _current = self.context.enter()?;
                // SAFETY: it takes no memory.
                unsafe { driver::cuCtxSynchronize() }.map(|()| caught_up = true)
            });
        }
        let mut lists = self.lists.lock();
        let mut surplus = retired;
        if caught_up {
            lists.idle.extend(surplus.drain(..).map(|block| (block, Instant::now())));
        } else {
            lists.retired.extend(surplus.extract_if(.., |block| !block.mapped_for().is_zero()));
        }
        let most = if self.kind == Kind::Device { 2 << 30 } else { 256 << 20 };
        let mut bytes: usize = lists.idle.iter().map(|(block, _)| block.len).sum();
        let stale = lists.idle.extract_if(.., |(block, since)| {
            let goes =
                (all || bytes > most || since.elapsed() > IDLE_FOR) && block.mapped_for().is_zero();
            bytes -= if goes { block.len } else { 0 };
            goes
        });
        surplus.extend(stale.map(|(block, _)| block));
        let any_left = !lists.idle.is_empty() || !lists.retired.is_empty();
        drop(lists);
        surplus.into_iter().for_each(|block| clean_up(|| self.free(block)));
        any_left
    }

    /// Sleeps until no peer has any block mapped that is out of use now.
    pub(crate) fn wait_for_peers(&self) {
        let (alone, lists) = (self.reclaiming.lock(), self.lists.lock());
        let unused = lists.idle.iter().map(|(block, _)| block).chain(&lists.retired);
        let left = unused.map(Block::mapped_for).max().unwrap_or_default();
        drop((lists, alone));
        std::thread::sleep(left);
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
