//! The stream and the memory with which one window at a time goes through the kernel.
//!
//! Long runs of host memory cross the bus by plain copies, to or from scratch memory on the device,
//! and the kernel works between that and the view. The copy engines are faster on the bus than
//! multiprocessors are, and leave those to the framework for most of the time.

use std::sync::Arc;

use transport_core::{DType, Region, Result, Tensor};

use super::{Cast, Kernel, table::Table};
use crate::{
    batch::{Batcher, Method},
    context::{Context, OwnStream},
    driver,
    memory::Memory,
    pointer::address,
    pool::Kind,
};

/// It holds 131,072 pages. A window ends where its table is full.
const TABLE: usize = 1 << 20;
const SCRATCH: usize = 4 << 20;
/// They keep 256 KiB in flight, twice what PCIe 5 holds. More would only take multiprocessors.
const BLOCKS_ON_THE_BUS: u32 = 16;
const MOST_BLOCKS: u32 = 1 << 20;

pub(crate) struct Workspace {
    /// Its blocks go ahead of those that a framework has queued.
    pub(crate) stream: OwnStream,
    table: Tensor,
    table_on_device: Tensor,
    scratch: Option<Region>,
}

fn allocate(memory: &Memory, kind: Kind, len: usize) -> Result<Tensor> {
    Tensor::from_buffer(memory.allocate_if_free(kind, len)?, DType::U8, &[len])
}

impl Workspace {
    pub(crate) fn new(context: &Arc<Context>, memory: &Memory) -> Result<Self> {
        Ok(Self {
            table_on_device: allocate(memory, Kind::Device, TABLE)?,
            table: allocate(memory, Kind::Pinned, TABLE)?,
            stream: OwnStream::urgent(context)?,
            scratch: None,
        })
    }

    pub(crate) fn add_scratch(&mut self, memory: &Memory) -> Result<()> {
        if self.scratch.is_none() {
            self.scratch = Some(Region::destination(allocate(memory, Kind::Device, SCRATCH)?)?);
        }
        Ok(())
    }

    /// Queues a copy of some of the first elements, and says how many. With a `batcher`, that takes
    /// the host's side to or from the [scratch memory](Self::add_scratch).
    ///
    /// # Safety
    /// The stream must be drained, and its context current. That must reach the memory, and without
    /// a `batcher`, its kernels must. The memory and the kernel must stay valid until the stream has
    /// drained again, also after an error.
    pub(crate) unsafe fn enqueue(
        &mut self,
        kernel: Kernel,
        regions: [&Region; 2],
        cast: Option<Cast>,
        batcher: Option<&Batcher>,
    ) -> Result<usize> {
        let (widths, stream) = (Cast::widths(cast), self.stream.raw());
        let (count, host) =
            (regions[0].len() / widths[0], regions.iter().position(|it| it.is_host()));
        let detour = host.zip(self.scratch.as_ref()).zip(batcher);
        let step = detour.map_or(count, |((host, _), _)| SCRATCH / widths[host]);

        let (mut bytes, on_device) = (self.table.write()?, address(self.table_on_device.buffer()));
        let (mut table, mut launches, mut at) = (Table::new(&mut bytes, on_device), vec![], 0);
        while at < count {
            let len = step.min(count - at);
            let mut sides =
                [0, 1].map(|it| regions[it].slice(at * widths[it]..(at + len) * widths[it]));
            if let Some(((host, scratch), _)) = detour {
                sides[host] = scratch.slice(0..len * widths[host]);
            }
            let launch = table.push(sides.each_ref(), cast)?;
            let (start, is_full) = (at, launch.elements < len);
            at += launch.elements;
            launches.extend((at > start).then_some((start..at, launch)));
            if is_full {
                break;
            }
        }

        let crosses_bus = host.is_some() && detour.is_none();
        let blocks = if crosses_bus { BLOCKS_ON_THE_BUS } else { MOST_BLOCKS };
        // SAFETY: the caller's promise. The stream's order keeps the uses of the scratch memory apart.
        unsafe {
            driver::cuMemcpyAsync(on_device, address(self.table.buffer()), table.len(), stream)?;
            for (range, launch) in launches {
                let Some(((host, scratch), batcher)) = detour else {
                    kernel.launch(&launch, cast, blocks, stream)?;
                    continue;
                };
                let part =
                    regions[host].slice(range.start * widths[host]..range.end * widths[host]);
                let scratch = scratch.slice(0..part.len());
                if host == 0 {
                    batcher.enqueue([&part, &scratch], Method::Direct, stream)?;
                }
                kernel.launch(&launch, cast, blocks, stream)?;
                if host == 1 {
                    batcher.enqueue([&scratch, &part], Method::Direct, stream)?;
                }
            }
        }
        Ok(at)
    }
}
