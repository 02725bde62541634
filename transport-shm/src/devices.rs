//! Device memory, by IPC handle: the receiver imports the sender's buffers, and copies once.

use std::{collections::HashMap, sync::Arc};

use bytes::Bytes;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use transport_core::{
    Buffer, Bundle, Code, CopyOptions, CopyRegistry, Device, DeviceId, Error, HandleKind,
    MemoryHandle, Region, Result,
    transport::{blocking, views_of_runs},
};

/// A region on one device.
#[derive(Serialize, Deserialize)]
pub(crate) struct Handles {
    pub(crate) buffers: Vec<Bytes>,
    /// For each run: which of the buffers, the offset there, and the length.
    pub(crate) runs: Vec<(usize, usize, usize)>,
}

/// Attached to a buffer that has been exported.
struct Exported(Bytes);

/// The peer's memory, as each device that is to copy from it sees it.
type Imported = Vec<(DeviceId, Region)>;

pub(crate) struct Devices {
    devices: Vec<Arc<dyn Device>>,
    /// By ticket, from when it is admitted until its transfer ends.
    imported: Arc<Mutex<HashMap<u64, Imported>>>,
}

fn exported(buffer: &Buffer) -> Result<Arc<Exported>> {
    buffer.attachment(0, || Err(Error::new(Code::Internal, "the buffer has not been exported")))
}

fn mismatch() -> Error {
    Error::protocol("its handles do not fit the value")
}

/// The buffers of `region`. One may repeat, but not right after itself.
fn buffers(region: &Region) -> impl Iterator<Item = &Buffer> {
    let mut last = None::<&Buffer>;
    let buffers = region.runs().map(|run| run.buffer);
    buffers.filter(move |buffer| last.replace(buffer).is_none_or(|last| !last.ptr_eq(buffer)))
}

/// The stretches of `region` that each lie on one device, with their offsets.
fn stretches(region: &Region) -> impl Iterator<Item = (usize, DeviceId, Region)> + Send + use<> {
    let (all, mut at) = (region.clone(), 0);
    std::iter::from_fn(move || {
        let rest = all.slice(at..all.len());
        let (device, len) = rest.first_device()?;
        at += len;
        Some((at - len, device.clone(), rest.slice(0..len)))
    })
}

impl Devices {
    pub(crate) fn new(devices: &[Arc<dyn Device>]) -> Self {
        Self { devices: devices.to_vec(), imported: Arc::default() }
    }

    fn device(&self, id: &DeviceId) -> Result<Arc<dyn Device>> {
        let device = self.devices.iter().find(|device| device.id() == *id).cloned();
        device.ok_or_else(|| Error::invalid(format!("there is no device {id}")))
    }

    /// Gives each buffer of a region on one device its handle, unless it has one.
    pub(crate) async fn export(&self, region: &Region) -> Result<()> {
        let new = Vec::from_iter(buffers(region).filter(|it| exported(it).is_err()).cloned());
        let Some(first) = new.first() else { return Ok(()) };
        let device = self.device(first.device())?;
        let export = move |buffer: &Buffer| match device.export(buffer, HandleKind::Ipc)? {
            MemoryHandle::Ipc(handle) => {
                buffer.attachment(0, || Ok(Exported(handle.into()))).map(drop)
            }
            _ => Err(Error::new(Code::Internal, "the device gave another kind of handle")),
        };
        let done = blocking(&Handle::current(), move || new.iter().try_for_each(export)).await;
        done.map_err(|why| why.context("the memory has no IPC handle"))
    }

    /// Opens what the peer exposed as `ticket` on the devices of `dst`, for [`pull`](Self::pull).
    pub(crate) async fn import(&self, ticket: u64, handles: Handles, dst: &Region) -> Result<()> {
        let mut devices = Vec::<Arc<dyn Device>>::new();
        for (_, id, _) in stretches(dst) {
            if devices.iter().all(|known| known.id() != id) {
                devices.push(self.device(&id)?);
            }
        }
        let import = move |device: Arc<dyn Device>| Ok((device.id(), handles.import(&*device)?));
        let imported =
            blocking(&Handle::current(), move || devices.into_iter().map(import).collect()).await;
        let imported: Imported =
            imported.map_err(|why| why.context("the IPC handle cannot be opened"))?;
        if imported.iter().any(|(_, src)| src.len() != dst.len()) {
            return Err(mismatch());
        }
        self.imported.lock().insert(ticket, imported);
        // The transfer pulls once for each device, or never.
        let (waiting, ended) = (Arc::downgrade(&self.imported), dst.cancelled());
        tokio::spawn(async move {
            ended.await;
            waiting.upgrade().map(|waiting| waiting.lock().remove(&ticket))
        });
        Ok(())
    }

    /// Fills `dst` with what was [imported](Self::import) for it, from `offset` on.
    pub(crate) async fn pull(
        &self,
        (ticket, offset): (u64, usize),
        dst: Region,
        copies: &dyn CopyRegistry,
    ) -> Result<()> {
        let imported = self.imported.lock().get(&ticket).cloned().unwrap_or_default();
        // The sender has waited for its stream, and the engine for ours.
        let mut options = CopyOptions::default();
        (options.stream_index, options.sync_dst_compute) = (ticket as usize, false);
        for (at, device, stretch) in stretches(&dst) {
            let src =
                imported.iter().find(|(on, src)| *on == device && offset + dst.len() <= src.len());
            let (_, src) = src.ok_or_else(mismatch)?;
            let start = offset + at;
            copies.copy(src.slice(start..start + stretch.len()), stretch, options).await?;
        }
        Ok(())
    }
}

impl Handles {
    /// Those of a region that has been [exported](Devices::export).
    pub(crate) fn of(region: &Region) -> Result<Self> {
        let (mut handles, mut last) = (Self { buffers: Vec::new(), runs: Vec::new() }, None);
        for run in region.runs() {
            if last.replace(run.buffer).is_none_or(|last: &Buffer| !last.ptr_eq(run.buffer)) {
                handles.buffers.push(exported(run.buffer)?.0.clone());
            }
            handles.runs.push((handles.buffers.len() - 1, run.offset, run.len));
        }
        Ok(handles)
    }

    fn import(&self, device: &dyn Device) -> Result<Region> {
        let import = |handle: &Bytes| device.import(MemoryHandle::Ipc(handle.to_vec()));
        let (buffers, mut views) =
            (self.buffers.iter().map(import).collect::<Result<Vec<_>>>()?, Vec::new());
        for alike in self.runs.chunk_by(|a, b| (a.0, a.2) == (b.0, b.2)) {
            let (buffer, _, len) = alike[0];
            let buffer =
                buffers.get(buffer).ok_or_else(|| Error::protocol("a run has no buffer"))?;
            views.extend(views_of_runs(buffer, len, alike.iter().map(|run| run.1))?);
        }
        Region::source(Bundle::list(views)).map(Region::settled)
    }
}
