//! Device to device, for a pair of types with no function of its own.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use futures::future::join_all;
use transport_core::{
    Attributes, CopyFunction, CopyOptions, DType, Region, Result, Tensor, async_trait,
};

use crate::copier::{Devices, off_runtime};

const CHUNK: usize = 2 << 20;
/// One on its way down, one on its way up, and one so that neither leg waits for the other.
const CHUNKS_IN_FLIGHT: usize = 3;

/// Copies chunk by chunk through pinned memory from the source's allocator, both legs at once.
pub(crate) struct ThroughHost {
    pub(crate) down: Arc<dyn CopyFunction>,
    pub(crate) up: Arc<dyn CopyFunction>,
    pub(crate) devices: Devices,
}

#[async_trait]
impl CopyFunction for ThroughHost {
    async fn copy(&self, src: Region, dst: Region, options: CopyOptions) -> Result<()> {
        let (regions, next) = (self.devices.settle(src, dst, options).await?, AtomicUsize::new(0));
        let lanes = (0..CHUNKS_IN_FLIGHT.min(regions[0].len().div_ceil(CHUNK))).map(|lane| {
            let (regions, next, mut options) = (&regions, &next, options);
            options.stream_index = lane;
            // An error leaves no chunks for the others, which finish the ones that they have.
            async move {
                let copied = self.copy_chunks(regions, next, options).await;
                copied.inspect_err(|_| next.store(regions[0].len(), Relaxed))
            }
        });
        join_all(lanes).await.into_iter().collect()
    }
}

impl ThroughHost {
    async fn copy_chunks(
        &self,
        [src, dst]: &[Region; 2],
        next: &AtomicUsize,
        options: CopyOptions,
    ) -> Result<()> {
        let Some((id, _)) = src.first_device() else { return Ok(()) };
        let (device, len) = (self.devices.get(id)?.clone(), CHUNK.min(src.len()));
        let mut attributes = Attributes::default();
        (attributes.on_host, attributes.pinned, attributes.staging) = (true, true, true);
        let pinned = off_runtime(move || device.allocate(len, attributes)).await?;
        while let start = next.fetch_add(CHUNK, Relaxed)
            && start < src.len()
        {
            let range = start..src.len().min(start + CHUNK);
            let between = Tensor::strided(pinned.clone(), DType::U8, &[range.len()], None, 0)?;
            self.down
                .copy(src.slice(range.clone()), Region::destination(&between)?, options)
                .await?;
            self.up.copy(Region::source(between)?, dst.slice(range), options).await?;
        }
        Ok(())
    }
}
