//! The buffers that a device hands out, and the thread that reclaims them once they drop.

use std::{
    sync::{
        Arc,
        mpsc::{Receiver, RecvTimeoutError, Sender},
    },
    time::{Duration, Instant},
};

use transport_core::{Buffer, DeviceId, Error, MemoryHandle, Result};

use crate::{
    context::Context,
    driver::Failure,
    ipc::{self, Imports},
    pointer::pointer,
    pool::{Block, Kind, Pool, Reuse},
    thread::Thread,
};

const RECLAIM_EVERY: Duration = Duration::from_secs(1);

pub(crate) struct Memory {
    device: DeviceId,
    context: Arc<Context>,
    /// By [`Kind`].
    pools: Arc<[Pool; 2]>,
    imports: Imports,
    /// It is told of buffers that drop, and whether that is urgent.
    reclaimer: Thread<bool>,
}

/// The owner of a buffer from a pool.
struct Pooled {
    block: Block,
    kind: Kind,
    reuse: Reuse,
    pools: Arc<[Pool; 2]>,
    reclaimer: Sender<bool>,
}

impl Drop for Pooled {
    fn drop(&mut self) {
        let _ = self.reclaimer.send(self.pools[self.kind as usize].retire(self.block, self.reuse));
    }
}

impl Memory {
    pub(crate) fn new(device: DeviceId, context: &Arc<Context>) -> Self {
        let pools =
            Arc::new([Kind::Device, Kind::Pinned].map(|kind| Pool::new(kind, context.clone())));
        let imports = Imports::new(device.clone(), context.clone());
        Self { device, context: context.clone(), pools, imports, reclaimer: Thread::default() }
    }

    /// `len` bytes, in a block of at least `room`.
    pub(crate) fn allocate(
        &self,
        kind: Kind,
        len: usize,
        room: usize,
        reuse: Reuse,
    ) -> Result<Buffer> {
        self.allocate_by(kind, len, reuse, |pool| pool.take(len.max(room)))
    }

    /// For our own copies, where they can do without: it frees nothing to make room, and so never
    /// waits for the device. `len` is a power of two.
    pub(crate) fn allocate_if_free(&self, kind: Kind, len: usize) -> Result<Buffer> {
        self.allocate_by(kind, len, Reuse::AtOnce, |pool| pool.reuse_or_allocate(len))
    }

    fn allocate_by(
        &self,
        kind: Kind,
        len: usize,
        reuse: Reuse,
        take: impl FnOnce(&Pool) -> Result<Block, Failure>,
    ) -> Result<Buffer> {
        let (reclaimer, pinned) = (self.reclaimer()?, kind == Kind::Pinned);
        let block = take(&self.pools[kind as usize]).map_err(|failure| {
            let what = if pinned { "pinned bytes for" } else { "bytes on" };
            Error::from(failure)
                .context(format_args!("cannot allocate {len} {what} {}", self.device))
        })?;
        let device = if pinned { DeviceId::CPU } else { self.device.clone() };
        let owner = Pooled { block, kind, reuse, pools: self.pools.clone(), reclaimer };
        // SAFETY: the block is initialised, and is the owner's alone until that drops.
        Ok(unsafe { Buffer::from_raw_addressed(pointer(block.address), len, device, true, owner) })
    }

    /// An IPC handle for device memory, whoever allocated it.
    pub(crate) fn export(&self, buffer: &Buffer) -> Result<MemoryHandle> {
        ipc::export(&self.context, buffer)
            .inspect(|_| self.pools[Kind::Device as usize].note_export())
    }

    /// The buffer that another process [exported](Self::export).
    pub(crate) fn import(&self, handle: &MemoryHandle) -> Result<Buffer> {
        self.imports.open(handle)
    }

    fn reclaimer(&self) -> Result<Sender<bool>> {
        let pools = self.pools.clone();
        self.reclaimer.sender(move |dropped| {
            let reclaim = |all| pools.iter().fold(false, |left, pool| left | pool.reclaim(all));
            run_reclaimer(&dropped, || reclaim(false));
            reclaim(true);
        })
    }
}

/// Runs until the device and all its buffers are gone. `reclaim` says whether anything is left for
/// later, and with nothing left, this sleeps.
fn run_reclaimer(dropped: &Receiver<bool>, reclaim: impl Fn() -> bool) {
    let mut due = None::<Instant>;
    loop {
        let event = match due.map(|due| due.checked_duration_since(Instant::now())) {
            None => dropped.recv().map_err(RecvTimeoutError::from),
            Some(Some(left)) => dropped.recv_timeout(left),
            Some(None) => Err(RecvTimeoutError::Timeout),
        };
        match event {
            Ok(false) => _ = due.get_or_insert(Instant::now() + RECLAIM_EVERY),
            Ok(true) | Err(RecvTimeoutError::Timeout) => {
                due = reclaim().then(|| Instant::now() + RECLAIM_EVERY)
            }
            Err(RecvTimeoutError::Disconnected) => break,
        }
    }
}
