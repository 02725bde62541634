//! The buffers that a device hands out, and the threads that reclaim them once they drop.

use std::{
    sync::{
        Arc,
        mpsc::{Receiver, RecvTimeoutError, Sender},
    },
    time::{Duration, Instant},
};

use transport_core::{Buffer, DeviceId, Error, Result};

use crate::{
    context::Context,
    ipc::{self, Mapping, Mappings},
    pool::{Block, Kind, Pool, Reuse},
    thread::Thread,
};

const RECLAIM_EVERY: Duration = Duration::from_secs(1);

pub(crate) struct Memory {
    device: DeviceId,
    context: Arc<Context>,
    /// By [`Kind`].
    pools: Arc<[Pool; 2]>,
    mappings: Arc<Mappings>,
    /// Each is told of its buffers that drop, and whether that is urgent. They are apart because the
    /// pools wait for the device, for any length of time, and a peer counts on mappings closing soon.
    pool_reclaimer: Thread<bool>,
    mapping_reclaimer: Thread<bool>,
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

/// The owner of a buffer of another process.
struct Mapped {
    _mapping: Arc<Mapping>,
    reclaimer: Sender<bool>,
}

impl Drop for Mapped {
    fn drop(&mut self) {
        let _ = self.reclaimer.send(false);
    }
}

impl Memory {
    pub(crate) fn new(device: DeviceId, context: &Arc<Context>) -> Self {
        let pools =
            Arc::new([Kind::Device, Kind::Pinned].map(|kind| Pool::new(kind, context.clone())));
        let mappings = Arc::new(Mappings::new(context.clone()));
        let (pool_reclaimer, mapping_reclaimer) = Default::default();
        Self {
            device,
            context: context.clone(),
            pools,
            mappings,
            pool_reclaimer,
            mapping_reclaimer,
        }
    }

    /// `len` bytes, in a block of at least `room`.
    pub(crate) fn allocate(
        &self,
        kind: Kind,
        len: usize,
        room: usize,
        reuse: Reuse,
    ) -> Result<Buffer> {
        let (reclaimer, pinned) = (self.pool_reclaimer()?, kind == Kind::Pinned);
        let block = self.pools[kind as usize].take(len.max(room)).map_err(|failure| {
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
    pub(crate) fn export(&self, buffer: &Buffer) -> Result<Vec<u8>> {
        let (handle, base) = ipc::export(&self.context, buffer)?;
        // By address, since a pool's block may have come back as a framework's tensor.
        self.pools[Kind::Device as usize].note_export(base);
        Ok(handle)
    }

    /// The buffer that another process [exported](Self::export).
    pub(crate) fn import(&self, handle: &[u8]) -> Result<Buffer> {
        let reclaimer = self.mapping_reclaimer()?;
        // Even a refused handle may have left a mapping to close.
        let opened = self.mappings.open(handle).inspect_err(|_| _ = reclaimer.send(false));
        let (_mapping, address, len) = opened?;
        let owner = Mapped { _mapping, reclaimer };
        // SAFETY: the bytes lie in the mapping, which stays open while the owner holds it.
        Ok(unsafe {
            Buffer::from_raw_addressed(pointer(address), len, self.device.clone(), false, owner)
        })
    }

    fn pool_reclaimer(&self) -> Result<Sender<bool>> {
        let pools = self.pools.clone();
        self.pool_reclaimer.sender(move |dropped| {
            let reclaim = |all| pools.iter().fold(false, |left, pool| left | pool.reclaim(all));
            run_reclaimer(&dropped, || reclaim(false));
            while reclaim(true) {
                pools.iter().for_each(Pool::wait_for_peers);
            }
        })
    }

    fn mapping_reclaimer(&self) -> Result<Sender<bool>> {
        let mappings = self.mappings.clone();
        self.mapping_reclaimer.sender(move |dropped| {
            run_reclaimer(&dropped, || mappings.reclaim(false));
            mappings.reclaim(true);
        })
    }
}

fn pointer(address: u64) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(address as usize)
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
