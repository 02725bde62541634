//! The staging ring: bounded, pinned host memory for bytes that a transport cannot reach.
//!
//! Each slot is one [`Buffer`], allocated on first use and then kept, so that a backend registers
//! it once. A slot whose transfer failed is freed instead: a peer may still have a way to it.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use crate::{
    Attributes, Buffer, CopyOptions, DType, DeviceId, DeviceType, Error, Region, Result, Tensor,
    engine::Engine, value::Claimed,
};

const MAX_SLOT: usize = 2 << 20;

/// Slots at rest, each with the type of device that it is pinned for.
type Idle = Mutex<Vec<(DeviceType, Buffer)>>;

pub struct Staging {
    slot: usize,
    slots: usize,
    quota: Quota,
    idle: Arc<Idle>,
}

/// A number of slots for each role. A side that exposes a slot holds it until the peer has moved
/// the bytes, for which the peer may need a slot too. With the roles apart, that wait cannot go
/// round in a circle.
pub struct Quota {
    exposing: Arc<Semaphore>,
    moving: Arc<Semaphore>,
}

/// A stretch of memory, and the slot that stands in for it.
pub struct Staged<'a> {
    real: Region,
    lease: Arc<Lease>,
    stopped: &'a CancellationToken,
}

/// Held by every [`Region`] of a slot, so that it counts against the bound until their fence.
struct Lease {
    slot: (DeviceType, Buffer),
    idle: Arc<Idle>,
    /// Set once the slot has done its job.
    reusable: AtomicBool,
    _permits: [OwnedSemaphorePermit; 2],
}

impl Drop for Lease {
    fn drop(&mut self) {
        if *self.reusable.get_mut() {
            self.idle.lock().push(self.slot.clone());
        }
    }
}

impl Quota {
    fn new(each: usize) -> Self {
        let role = || Arc::new(Semaphore::new(each.min(Semaphore::MAX_PERMITS)));
        Self { exposing: role(), moving: role() }
    }

    async fn take(&self, exposing: bool) -> Result<OwnedSemaphorePermit> {
        let role = if exposing { &self.exposing } else { &self.moving };
        role.clone().acquire_owned().await.map_err(|_| Error::unavailable("the worker has closed"))
    }
}

impl Staging {
    pub fn new(bytes: usize) -> Self {
        let slot = MAX_SLOT.min(bytes / 16);
        let slots = bytes / slot;
        Self { slot, slots, quota: Quota::new(slots / 2), idle: Arc::default() }
    }

    /// The size of a slot.
    pub fn slot(&self) -> usize {
        self.slot
    }

    /// What one peer may hold: half, so that one that stalls does not hold up the others.
    pub fn share(&self) -> Quota {
        Quota::new(self.slots / 4)
    }

    /// A slot at rest for this type. Failing that, one of another type makes room for a new one.
    fn reuse(&self, device_type: &DeviceType) -> Option<Buffer> {
        let mut idle = self.idle.lock();
        let at = idle.iter().rposition(|(pinned_for, _)| pinned_for == device_type);
        let taken = at.map(|at| idle.remove(at)).or_else(|| idle.pop());
        drop(idle);
        at.and(taken).map(|(_, buffer)| buffer)
    }
}

/// The engine has waited for the streams already. Neighbouring slots take different copy streams.
fn options(slot: &Buffer) -> CopyOptions {
    CopyOptions { stream_index: slot.address().addr() / slot.len(), sync_dst_compute: false }
}

impl Engine {
    /// A slot for `real`, which is no longer than one. For a source, it holds its bytes.
    pub async fn stage<'a>(
        self: &Arc<Self>,
        real: Region,
        (share, exposing): (&Quota, bool),
        stopped: &'a CancellationToken,
    ) -> Result<Staged<'a>> {
        let Staging { slot: len, quota, idle, .. } = &self.staging;
        let _permits = [share.take(exposing).await?, quota.take(exposing).await?];
        let device = real.parts().map(|(tensor, _)| tensor.device()).find(|id| !id.is_host());
        let device = device.cloned().unwrap_or(DeviceId::CPU);
        let device_type = device.device_type().clone();
        let (len, idle, reused) = (*len, idle.clone(), self.staging.reuse(&device_type));
        let lease = move |buffer| Lease {
            slot: (device_type, buffer),
            idle,
            reusable: false.into(),
            _permits,
        };
        let lease = match reused {
            Some(buffer) => lease(buffer),
            None => {
                let attributes = Attributes {
                    on_host: true,
                    pinned: true,
                    nic_compatible: true,
                    shareable: false,
                    staging: true,
                };
                // The permits go along, since a cancel does not stop the allocation.
                let allocate = move |engine: &Self| {
                    let buffer = engine.allocate(Some(&device), len, attributes)?;
                    buffer.mark_registered();
                    Ok(lease(buffer))
                };
                self.off_runtime(allocate).await?
            }
        };
        let staged = Staged { real, lease: Arc::new(lease), stopped };
        if !staged.real.is_writable() {
            let options = options(&staged.lease.slot.1);
            self.config.copies.copy(staged.real.clone(), staged.slot(true)?, options).await?;
        }
        Ok(staged)
    }

    /// Ends the use of a slot. For a destination, its bytes go on to the real memory.
    pub async fn unstage(&self, staged: Staged<'_>) -> Result<()> {
        if staged.real.is_writable() {
            let options = options(&staged.lease.slot.1);
            self.config.copies.copy(staged.slot(false)?, staged.real.clone(), options).await?;
        }
        staged.lease.reusable.store(true, Relaxed);
        Ok(())
    }
}

impl Staged<'_> {
    /// What the transport reads or writes in place of the real memory.
    pub fn host(&self) -> Result<Region> {
        self.slot(self.real.is_writable())
    }

    fn slot(&self, writable: bool) -> Result<Region> {
        let claim = if writable { Claimed::destination } else { Claimed::source };
        let used =
            Tensor::strided(self.lease.slot.1.clone(), DType::U8, &[self.real.len()], None, 0)?;
        Ok(Region::holding(claim(used.into())?, self.stopped.clone(), Some(self.lease.clone())).0)
    }
}
