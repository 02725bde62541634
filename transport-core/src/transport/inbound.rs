//! The receiving half of a bulk path that pushes chunks over byte streams.

use std::sync::Arc;

use async_trait::async_trait;
use hashbrown::HashMap;
use parking_lot::Mutex;
use rangemap::RangeSet;
use tokio::sync::oneshot;

use super::{Exposure, FirstError};
use crate::{Error, Region, Result};

/// What goes before the bytes of a chunk: the destination, and the place in it. It has a checksum,
/// because a chunk that went astray would leave its receiver waiting for ever.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chunk {
    ticket: u64,
    offset: u64,
    len: u32,
}

impl Chunk {
    /// The size of an encoded header.
    pub const HEADER: usize = 24;

    /// The header for `len` bytes at `offset` of what an [`Inbound`] exposed as `descriptor`.
    ///
    /// # Errors
    /// If `descriptor` is not one of those, or `len` is 4 GiB or more.
    pub fn new(descriptor: &[u8], offset: usize, len: usize) -> Result<Self> {
        let ticket = descriptor.try_into().map_err(|_| Error::protocol("a malformed ticket"))?;
        let len = len.try_into().map_err(|_| Error::invalid("a chunk must be under 4 GiB"))?;
        Ok(Self { ticket: u64::from_le_bytes(ticket), offset: offset as u64, len })
    }

    /// The number of bytes that follow the header.
    pub fn size(&self) -> usize {
        self.len as usize
    }

    /// The header as bytes.
    pub fn encode(&self) -> [u8; Self::HEADER] {
        let mut header: [u8; Self::HEADER] =
            bytemuck::cast([self.ticket, self.offset, self.len.into()].map(u64::to_le_bytes));
        let (fields, sum) = header.split_at_mut(Self::HEADER - size_of::<u32>());
        sum.copy_from_slice(&crc32fast::hash(fields).to_le_bytes());
        header
    }

    /// Reads a header. [`Inbound::land`] checks what it says.
    ///
    /// # Errors
    /// `Unavailable` if it is damaged: the stream has lost its framing.
    pub fn decode(header: [u8; Self::HEADER]) -> Result<Self> {
        let [ticket, offset, len] =
            bytemuck::cast::<_, [[u8; 8]; 3]>(header).map(u64::from_le_bytes);
        let chunk =
            Some(Self { ticket, offset, len: len as u32 }).filter(|it| it.encode() == header);
        chunk.ok_or_else(|| Error::unavailable("a chunk's header is damaged"))
    }
}

/// The destinations that one link has exposed, into which its readers land chunks.
#[derive(Clone, Default)]
pub struct Inbound(Arc<Mutex<Table>>);

#[derive(Default)]
struct Table {
    next_ticket: u64,
    open: HashMap<u64, Destination>,
    failure: FirstError,
}

struct Destination {
    region: Region,
    started: RangeSet<usize>,
    missing: usize,
    filled: oneshot::Sender<Result<()>>,
}

impl Inbound {
    /// Implements [`MemoryManager::expose`](super::MemoryManager::expose).
    ///
    /// # Errors
    /// The one given to [`fail`](Self::fail), if any.
    pub fn expose(&self, region: Region) -> Result<Box<dyn Exposure>> {
        let mut table = self.0.lock();
        table.failure.check()?;
        table.next_ticket += 1;
        let (ticket, missing, (filled, done)) =
            (table.next_ticket, region.len(), oneshot::channel());
        table
            .open
            .insert(ticket, Destination { region, started: RangeSet::new(), missing, filled });
        Ok(Box::new(Ticket { inbound: self.clone(), ticket: ticket.to_le_bytes(), done }))
    }

    /// Where a chunk's bytes go. `None` if its transfer is over, and they are to be skipped.
    ///
    /// # Errors
    /// If the chunk leaves its destination, or repeats bytes.
    pub fn land(&self, chunk: Chunk) -> Result<Option<Landing>> {
        let mut table = self.0.lock();
        let Some(destination) = table.open.get_mut(&chunk.ticket) else { return Ok(None) };
        let range = chunk.offset as usize..chunk.offset.saturating_add(chunk.len.into()) as usize;
        if range.is_empty()
            || range.end > destination.region.len()
            || destination.started.overlaps(&range)
        {
            return Err(Error::protocol("a chunk does not fit its destination"));
        }
        destination.started.insert(range.clone());
        let region = destination.region.slice(range);
        Ok(Some(Landing { inbound: self.clone(), ticket: chunk.ticket, region }))
    }

    /// Implements [`MemoryManager::failure`](super::MemoryManager::failure).
    pub async fn failure(&self) -> Error {
        let failure = self.0.lock().failure.clone();
        failure.wait().await
    }

    /// Fails every exposure, present and future, because a stream broke.
    pub fn fail(&self, error: Error) {
        let open = {
            let mut table = self.0.lock();
            table.failure.set(error.clone());
            std::mem::take(&mut table.open)
        };
        for destination in open.into_values() {
            let _ = destination.filled.send(Err(error.clone()));
        }
    }
}

/// The place of one chunk. Drop it as soon as its region is [cancelled](Region::cancelled).
pub struct Landing {
    inbound: Inbound,
    ticket: u64,
    region: Region,
}

impl Landing {
    /// The memory to fill.
    pub fn region(&self) -> &Region {
        &self.region
    }

    /// Fails this one exposure, because its memory cannot be written.
    pub fn fail(self, error: Error) {
        let destination = self.inbound.0.lock().open.remove(&self.ticket);
        destination
            .into_iter()
            .for_each(|destination| _ = destination.filled.send(Err(error.clone())));
    }

    /// Says that all of it has been filled.
    pub fn finish(self) {
        let len = self.region.len();
        drop(self.region);
        let mut table = self.inbound.0.lock();
        let Some(destination) = table.open.get_mut(&self.ticket) else { return };
        destination.missing -= len;
        if destination.missing == 0
            && let Some(destination) = table.open.remove(&self.ticket)
        {
            drop(table);
            let _ = destination.filled.send(Ok(()));
        }
    }
}

struct Ticket {
    inbound: Inbound,
    ticket: [u8; 8],
    done: oneshot::Receiver<Result<()>>,
}

#[async_trait]
impl Exposure for Ticket {
    fn descriptor(&self) -> &[u8] {
        &self.ticket
    }

    async fn filled(&mut self) -> Result<()> {
        (&mut self.done).await.unwrap_or_else(|_| Err(Error::unavailable("the link closed")))
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let released = self.inbound.0.lock().open.remove(&u64::from_le_bytes(self.ticket));
        drop(released);
    }
}
