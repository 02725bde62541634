//! Device memory, by IPC handle: the receiver imports the sender's buffers, and copies once.

use std::{
    collections::{HashMap, hash_map::Entry},
    ops::Range,
    sync::Arc,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use transport_core::{
    Buffer, Bundle, CopyOptions, CopyRegistry, Device, DeviceId, Error, Region, Result,
    transport::{StridedLayout, blocking},
};

use crate::{
    exports::{Export, Exported, Exports, Loan},
    imports::Imports,
};

/// A region on one device.
#[derive(Serialize, Deserialize)]
pub(crate) struct Handles {
    pub(crate) buffers: Vec<Export>,
    /// For each tensor: which of the buffers, and where in it.
    pub(crate) views: Vec<(usize, StridedLayout)>,
    /// The bytes of those tensors that are the region.
    pub(crate) range: Range<usize>,
}

/// The peer's memory, as each device that is to copy from it sees it.
type Imported = Vec<(DeviceId, Region)>;

pub(crate) struct Devices {
    devices: Vec<Arc<dyn Device>>,
    exports: Arc<Exports>,
    imports: Arc<Imports>,
    /// By ticket, from when it is admitted until it has been pulled, with the bytes that are left.
    imported: Arc<Mutex<HashMap<u64, (Imported, usize)>>>,
}

fn mismatch() -> Error {
    Error::protocol("its handles do not fit the value")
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
    pub(crate) fn new(
        devices: &[Arc<dyn Device>],
        exports: Arc<Exports>,
        imports: Arc<Imports>,
    ) -> Self {
        Self { devices: devices.to_vec(), exports, imports, imported: Arc::default() }
    }

    fn device(&self, id: &DeviceId) -> Result<Arc<dyn Device>> {
        let device = self.devices.iter().find(|device| device.id() == *id).cloned();
        device.ok_or_else(|| Error::invalid(format!("there is no device {id}")))
    }

    /// Checks that the peer can be given a region on one device.
    pub(crate) async fn admit(&self, region: &Region) -> Result<()> {
        if !region.buffers().all(Buffer::is_registered) {
            self.exports.check_room()?;
        }
        self.export(region).await.map(drop)
    }

    /// Describes a region on one device. It stays allocated until the peer has closed it.
    pub(crate) async fn expose(&self, region: &Region) -> Result<(Handles, Loan)> {
        let (exports, loan) = self.exports.open(&self.export(region).await?);
        Ok((Handles::of(region, exports), loan))
    }

    /// Each of the [`buffers`] with its handle, which is made if it has none.
    async fn export(&self, region: &Region) -> Result<Vec<(Buffer, Arc<Exported>)>> {
        let known = region.buffers().map(|it| Some((it.clone(), Exported::of(it)?)));
        if let Some(known) = known.collect() {
            return Ok(known);
        }
        let all = Vec::from_iter(region.buffers().cloned());
        let device = self.device(all[0].device())?;
        let export = move |buffer: Buffer| {
            let exported =
                Exported::of(&buffer).map_or_else(|| Exported::new(&buffer, &*device), Ok);
            Ok((buffer, exported?))
        };
        let done =
            blocking(&Handle::current(), move || all.into_iter().map(export).collect()).await;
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
        let imports = self.imports.clone();
        let import =
            move |device: Arc<dyn Device>| Ok((device.id(), handles.import(&imports, &*device)?));
        let imported =
            blocking(&Handle::current(), move || devices.into_iter().map(import).collect()).await;
        let imported: Imported =
            imported.map_err(|why| why.context("the IPC handle cannot be opened"))?;
        if imported.iter().any(|(_, src)| src.len() != dst.len()) {
            return Err(mismatch());
        }
        self.imported.lock().insert(ticket, (imported, dst.len()));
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
        // The peer waits for its memory to be closed, so the last pull lets go of that.
        let imported = match self.imported.lock().entry(ticket) {
            Entry::Occupied(it) if it.get().1 <= dst.len() => it.remove().0,
            Entry::Occupied(mut it) => {
                it.get_mut().1 -= dst.len();
                it.get().0.clone()
            }
            Entry::Vacant(_) => Vec::new(),
        };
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
    /// `buffers` has an export for each of the region's [buffers](Region::buffers).
    fn of(region: &Region, buffers: Vec<Export>) -> Self {
        let all = Vec::from_iter(region.views());
        let by_buffer = all.chunk_by(|a, b| a.buffer.ptr_eq(b.buffer)).enumerate();
        let views = by_buffer.flat_map(|(at, views)| views.iter().map(move |it| (at, it.layout())));
        let start = all.first().map_or(0, |first| first.range.start);
        Self { buffers, views: views.collect(), range: start..start + region.len() }
    }

    fn import(&self, imports: &Arc<Imports>, device: &dyn Device) -> Result<Region> {
        let import = |export| imports.open(export, device);
        self.region_in(&self.buffers.iter().map(import).collect::<Result<Vec<_>>>()?)
    }

    /// The region, given the memory behind each handle.
    pub(crate) fn region_in(&self, buffers: &[Buffer]) -> Result<Region> {
        let view = |(buffer, layout): &(usize, StridedLayout)| {
            layout.tensor_in(buffers.get(*buffer).ok_or_else(mismatch)?)
        };
        let views = self.views.iter().map(view).collect::<Result<Vec<_>>>()?;
        let (all, Range { start, end }) = (Region::source(Bundle::list(views))?, &self.range);
        (start <= end && *end <= all.len())
            .then(|| all.slice(*start..*end).settled())
            .ok_or_else(mismatch)
    }
}
