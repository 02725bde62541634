//! Large values: exposing memory over the rails, and reading or writing what the peer exposed.

use std::{
    collections::HashMap,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use futures::future::{select_all, try_join_all};
use tokio::sync::{Semaphore, oneshot};
use transport_core::{
    Buffer, Code, Device, DeviceId, Error, Region, Result, async_trait,
    transport::{Direction, Exposure, MemoryManager, Pushed},
};

use crate::{
    card::Location,
    descriptor::{Descriptor, Extent, Share},
    pins::{Held, Pinner, Pins, addresses, hull},
    rail::{RELEASED, Rail},
    registration::Registration,
    verbs::Window,
};

/// A card takes about as long for a request as for this many bytes, so shorter runs are packed.
const MIN_RUN: usize = 1 << 10;
/// No rail gets less of an exposure than this.
const MIN_STRIPE: usize = 128 << 10;
/// Windows that a link has bound at once. More exposures wait.
pub(crate) const MAX_WINDOWS: usize = 1 << 14;

pub(crate) struct Bulk {
    pub(crate) rails: Vec<Arc<Rail>>,
    pub(crate) pinner: Pinner,
    pub(crate) windows: Arc<Semaphore>,
    pub(crate) tickets: AtomicU64,
}

/// For each rail, the ranges that get a key each.
type Spans = Vec<Vec<(Registration, Range<usize>)>>;

impl Bulk {
    fn device(&self, id: &DeviceId) -> Option<&Arc<dyn Device>> {
        self.pinner.devices.iter().find(|device| device.id() == *id)
    }

    fn device_of(&self, region: &Region) -> Option<Arc<dyn Device>> {
        self.device(region.first_device().filter(|_| !region.is_host())?.0).cloned()
    }

    /// The rails for an exposure: those nearest to its memory, as many as its size is worth.
    fn rails_for(&self, region: &Region, ticket: u32) -> Vec<usize> {
        let location = match (self.device_of(region), region.runs().next()) {
            _ if self.rails.len() == 1 => return vec![0],
            (Some(device), _) => device.pci_address().map(|it| Location::of_pci(&it)),
            (None, first) => first.map(|run| Location::of_host_memory(run.address().addr())),
        };
        let mut near =
            location.unwrap_or_default().nearest(self.rails.iter().map(|it| &it.card.location));
        let first = ticket as usize % near.len();
        near.rotate_left(first);
        near.truncate((region.len() / MIN_STRIPE).max(1));
        near
    }

    /// Cuts `region` into extents, each with the index of its span in place of its key. A
    /// destination's spans are exactly its runs. A source's runs in one buffer share a span.
    fn lay_out(&self, region: &Region, pins: &Pins, ticket: u32) -> (Vec<Extent>, Spans) {
        let (rails, mut spans) =
            (self.rails_for(region, ticket), vec![Vec::new(); self.rails.len()]);
        let stripe = region.len().div_ceil(rails.len()).next_multiple_of(4096);
        let (mut extents, mut shared) = (Vec::new(), HashMap::new());
        for ((_, part), rail) in region.chunks(stripe).zip(rails) {
            for run in part.runs() {
                let (registration, mut rest) = (&pins.of_buffer(run.buffer)[rail], addresses(&run));
                while !rest.is_empty() {
                    let cell = rest.start / Window::MAX_LEN;
                    let piece = rest.start..rest.end.min((cell + 1) * Window::MAX_LEN);
                    let spans: &mut Vec<(_, Range<usize>)> = &mut spans[rail];
                    let at = match region.is_writable() {
                        true => spans.len(),
                        false => *shared
                            .entry((Arc::as_ptr(registration), rail, cell))
                            .or_insert(spans.len()),
                    };
                    match spans.get_mut(at) {
                        Some((_, span)) => *span = hull(span, &piece),
                        None => spans.push((registration.clone(), piece.clone())),
                    }
                    let (address, len) = (piece.start as u64, piece.len() as u32);
                    extents.push(Extent { rail: rail as u8, address, key: at as u32, len });
                    rest.start = piece.end;
                }
            }
        }
        (extents, spans)
    }

    async fn transfer(&self, descriptor: &[u8], offset: usize, region: Region) -> Result<()> {
        let (descriptor, writes) =
            (Descriptor::parse(descriptor, self.rails.len())?, !region.is_writable());
        let pins = self.pinner.pin(&region, true).await?;
        let runs =
            region.runs().map(|run| (pins.of_buffer(run.buffer), addresses(&run).start, run.len));
        let limits = Vec::from_iter(self.rails.iter().map(|rail| rail.limits));
        let shares = descriptor.requests(
            (offset, writes),
            runs,
            &limits,
            |by_rail, rail, address, len| by_rail[rail].segment(address, len),
        )?;
        let held = Held::new(region, pins, None);
        let (ticket, held) = (descriptor.ticket, &held);
        let shares = self.rails.iter().zip(shares).filter(|(_, share)| share.bytes > 0);
        let run = shares.map(|(rail, Share { requests, bytes, total })| async move {
            let count = requests.len() as u64;
            // SAFETY: the segments are the region's runs, and it is read into only if writable.
            unsafe { rail.run(ticket, requests, writes.then_some(total), Some(held.clone())) }
                .await?;
            let stats = &mut *rail.card.stats.lock();
            *if writes { &mut stats.bytes_written } else { &mut stats.bytes_read } += bytes as u64;
            stats.work_requests += count;
            Ok(())
        });
        try_join_all(Vec::from_iter(run)).await.map(drop)
    }
}

#[async_trait]
impl MemoryManager for Bulk {
    fn direction(&self) -> Direction {
        self.pinner.direction
    }

    fn max_runs(&self) -> usize {
        // Each run of a destination takes a window.
        if self.direction() == Direction::Push { 256 } else { 1024 }
    }

    fn max_staged(&self) -> usize {
        // A quarter of the limit, for the sixteen slots that a worker stages through, on every rail.
        let each =
            self.pinner.registrar.locked_memory_limit().map(|limit| limit / 64 / self.rails.len());
        each.map_or(usize::MAX, |each| (each & !4095).max(4096))
    }

    fn exposes_ahead(&self) -> bool {
        self.direction() == Direction::Push
    }

    async fn failure(&self) -> Error {
        select_all(self.rails.iter().map(|rail| Box::pin(rail.failure.wait()))).await.0
    }

    fn register(&self, buffer: &Buffer) -> Result<()> {
        if buffer.is_empty() { Ok(()) } else { self.pinner.pin_pool(buffer) }
    }

    async fn admit(&self, region: &Region) -> Result<()> {
        let refuse = |why: &str| Err(Error::new(Code::FailedPrecondition, why));
        if region.mean_run_len() < MIN_RUN
            && region.runs().nth(region.len() / MIN_RUN + 16).is_some()
        {
            return refuse("its runs are so short that packing them is faster");
        }
        let pins = self.pinner.pin(region, false).await?;
        let peer_writes = self.direction() == Direction::Push && region.is_writable();
        if peer_writes && !pins.all().all(|registration| registration.access.windows) {
            return refuse("a dma-buf cannot be opened to just one transfer's writes")
                .map_err(|error: Error| error.with_remedy("use the pull mode"));
        }
        // So that nothing is evicted before the transfer is over.
        let over = region.cancelled();
        tokio::spawn(async move {
            over.await;
            drop(pins);
        });
        Ok(())
    }

    async fn expose(&self, region: Region) -> Result<Box<dyn Exposure>> {
        let ticket =
            u32::try_from(self.tickets.fetch_add(1, Relaxed) + 1).ok().filter(|it| *it < RELEASED);
        let ticket = ticket.ok_or_else(|| Error::unavailable("the link has run out of tickets"))?;
        let pins = self.pinner.pin(&region, true).await?;
        let (mut extents, spans) = self.lay_out(&region, &pins, ticket);
        let windows =
            |spans: &Vec<(Registration, _)>| spans.iter().filter(|it| it.0.access.windows).count();
        let count = spans.iter().map(windows).sum::<usize>().min(MAX_WINDOWS);
        let permit = self.windows.clone().acquire_many_owned(count as u32).await;
        let device = self.device_of(&region);
        let held = Held::new(region, pins, permit.ok());

        let mut open =
            Exposed { descriptor: Vec::new(), ticket, rails: Vec::new(), device, done: false };
        let mut binding = Vec::new();
        for (at, (rail, spans)) in
            self.rails.iter().zip(&spans).enumerate().filter(|it| !it.1.1.is_empty())
        {
            while rail.allocate_windows(windows(spans))? {
                tokio::task::yield_now().await;
            }
            let (keys, [bound, landed]) = rail.open(ticket, spans, &held)?;
            open.rails.push((rail.clone(), Some(landed)));
            binding.push(rail.outcome(bound));
            for extent in extents.iter_mut().filter(|extent| usize::from(extent.rail) == at) {
                extent.key = keys[extent.key as usize];
            }
        }
        try_join_all(binding).await?;
        open.descriptor =
            postcard::to_stdvec(&Descriptor { ticket, extents }).map_err(Error::protocol)?;
        Ok(Box::new(open))
    }

    async fn pull(&self, descriptor: &[u8], offset: usize, dst: Region) -> Result<()> {
        let device = self.device_of(&dst);
        self.transfer(descriptor, offset, dst).await?;
        flush(device.as_ref()).await
    }

    async fn push(&self, descriptor: &[u8], offset: usize, src: Region, _: bool) -> Result<Pushed> {
        self.transfer(descriptor, offset, src).await.map(|()| Pushed::Copied)
    }
}

/// A completion says that the card has sent its writes to a device, not that they are there.
async fn flush(device: Option<&Arc<dyn Device>>) -> Result<()> {
    match device {
        Some(device) => device.flush().await,
        None => Ok(()),
    }
}

/// An exposure. Its memory is held by the rails, until their windows are closed.
struct Exposed {
    descriptor: Vec<u8>,
    ticket: u32,
    /// Each with the signal that its share has been written.
    rails: Vec<(Arc<Rail>, Option<oneshot::Receiver<()>>)>,
    device: Option<Arc<dyn Device>>,
    done: bool,
}

#[async_trait]
impl Exposure for Exposed {
    fn descriptor(&self) -> &[u8] {
        &self.descriptor
    }

    async fn filled(&mut self) -> Result<()> {
        for (rail, landed) in &mut self.rails {
            rail.outcome(landed.take().ok_or_else(|| Error::invalid("it was awaited before"))?)
                .await?;
        }
        self.done = true;
        flush(self.device.as_ref()).await
    }

    fn pulled(&mut self) -> Result<()> {
        self.done = true;
        self.rails.iter().try_for_each(|(rail, _)| rail.failure.check())
    }
}

impl Drop for Exposed {
    fn drop(&mut self) {
        // The peer cannot be using keys that it was never sent.
        let done = self.done || self.descriptor.is_empty();
        self.rails.iter().for_each(|(rail, _)| rail.close(self.ticket, done));
    }
}
