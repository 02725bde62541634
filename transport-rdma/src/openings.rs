//! Opening memory to the peer on some rails, and reading or writing what the peer has opened.

use std::{
    collections::HashMap,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use futures::future::try_join_all;
use tokio::sync::{Semaphore, oneshot};
use transport_core::{Error, Region, Result};

use crate::{
    descriptor::{Descriptor, Extent, Share},
    pins::{Held, Pinner, Pins, Purpose, addresses, hull, stripes_of},
    rail::{RELEASED, Rail},
    rails::Rails,
    registration::{Reader, Registration},
    verbs::Window,
};

/// Windows that a link has bound at once, of each [`Origin`]. More openings wait.
const MAX_WINDOWS: usize = 1 << 14;

/// An exposure keeps its own windows until its calls are over, so those must not wait for them.
#[derive(Clone, Copy)]
pub(crate) enum Origin {
    Exposure,
    Call,
}

pub(crate) struct Openings {
    pub(crate) rails: Arc<Rails>,
    pub(crate) pinner: Pinner,
    reader: Reader,
    /// By [`Origin`].
    windows: [Arc<Semaphore>; 2],
    tickets: AtomicU64,
}

/// Memory that the peer can reach. The rails hold it, until their windows are closed.
pub(crate) struct Opening {
    ticket: u32,
    /// Each with the signal that its share has been written.
    rails: Vec<(Arc<Rail>, Option<oneshot::Receiver<()>>)>,
    /// Whether the peer is known not to be using it. If not, dropping this revokes it.
    pub(crate) is_unused: bool,
}

/// The ranges on one rail that get a key each.
type Spans = Vec<(Registration, Range<usize>)>;

impl Openings {
    pub(crate) fn new(rails: Arc<Rails>, pinner: Pinner) -> Self {
        let maker = &rails.maker;
        let reader = maker.registrar.reader(maker.failure.clone(), &maker.runtime);
        let windows = [(); 2].map(|()| Arc::new(Semaphore::new(MAX_WINDOWS)));
        Self { rails, pinner, reader, windows, tickets: 0.into() }
    }

    pub(crate) fn ticket(&self) -> Result<u32> {
        let ticket = u32::try_from(self.tickets.fetch_add(1, Relaxed) + 1).ok();
        let ticket = ticket.filter(|it| *it < RELEASED);
        ticket.ok_or_else(|| Error::unavailable("the link has run out of tickets"))
    }

    /// The ports that are nearest to the start of `region`.
    pub(crate) fn nearest(&self, region: &Region) -> Vec<u8> {
        let Some(run) = region.runs().next() else { return vec![0] };
        self.rails.nearest(run.buffer, self.pinner.device_of(run.buffer))
    }

    /// Opens `region` on the rails between the ports nearest to it and `theirs`.
    pub(crate) async fn open(
        &self,
        region: Region,
        theirs: &[u8],
        origin: Origin,
    ) -> Result<(Opening, Descriptor)> {
        let (ticket, ours) = (self.ticket()?, self.nearest(&region));
        let rails = self.rails.between([&ours, theirs], region.len()).await;
        let stripes = || stripes_of(&region, rails.len()).zip(&rails);
        let on_cards = stripes().map(|(stripe, rail)| (stripe, rail.card.clone())).collect();
        let purpose = Purpose { peer_reads: !region.is_writable(), is_forced: true };
        let pins = self.pinner.pin(on_cards, purpose).await?;
        if region.is_writable() && !pins.have_windows() {
            return Err(no_write_windows());
        }
        let (mut extents, mut spans) = (Vec::new(), Vec::new());
        for (at, (stripe, rail)) in stripes().enumerate() {
            spans.push(lay_out(&stripe, (&pins, rail, at as u8), &mut extents));
        }
        for (registration, _) in spans.iter().flatten().filter(|it| !it.0.access.windows) {
            self.reader.admit(registration)?;
        }
        let windows = |spans: &Spans| spans.iter().filter(|it| it.0.access.windows).count();
        let count = spans.iter().map(windows).sum::<usize>().min(MAX_WINDOWS);
        let permit = self.windows[origin as usize].clone().acquire_many_owned(count as u32).await;
        let held = Held::new(region, pins, permit.ok());

        // The peer cannot be using keys that it has not been sent.
        let mut opening = Opening { ticket, rails: Vec::new(), is_unused: true };
        let mut binding = Vec::new();
        for (at, (rail, spans)) in rails.iter().zip(&spans).enumerate() {
            while rail.allocate_windows(windows(spans))? {
                tokio::task::yield_now().await;
            }
            let (keys, [bound, landed]) = rail.open(ticket, spans, &held)?;
            opening.rails.push((rail.clone(), Some(landed)));
            binding.push(rail.outcome(bound));
            for extent in extents.iter_mut().filter(|extent| usize::from(extent.rail) == at) {
                extent.key = keys[extent.key as usize];
            }
        }
        try_join_all(binding).await?;
        opening.is_unused = false;
        let rails = opening.rails.iter().map(|(rail, _)| rail.ends).collect();
        Ok((opening, Descriptor { ticket, rails, extents }))
    }

    /// Moves `region` to or from the bytes of `descriptor` that start at `offset`.
    pub(crate) async fn transfer(
        &self,
        descriptor: &Descriptor,
        offset: usize,
        region: Region,
    ) -> Result<()> {
        descriptor.check()?;
        let mut rails = Vec::new();
        for &[there, here] in &descriptor.rails {
            let rail = self.rails.get([here, there]).await;
            self.rails.maker.failure.check()?;
            rails.push(rail.ok_or_else(|| Error::protocol("it names no RDMA rail"))?);
        }
        let stripes = descriptor.stripes(offset, region.len()).into_iter();
        let stripes = stripes.map(|(range, rail)| (region.slice(range), rails[rail].card.clone()));
        let purpose = Purpose { peer_reads: false, is_forced: true };
        let pins = self.pinner.pin(stripes.collect(), purpose).await?;
        let runs = region.runs().map(|run| (run.buffer, addresses(&run).start, run.len));
        let (limits, writes) =
            (Vec::from_iter(rails.iter().map(|it| it.limits)), !region.is_writable());
        let shares = descriptor.requests(
            (offset, writes),
            runs,
            &limits,
            |buffer, rail, address, len| pins.of(buffer, &rails[rail].card).segment(address, len),
        )?;
        let held = Held::new(region, pins, None);
        let (ticket, held) = (descriptor.ticket, &held);
        let shares = rails.iter().zip(shares).filter(|(_, share)| share.bytes > 0);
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

pub(crate) fn no_write_windows() -> Error {
    let why = "a dma-buf cannot be opened to just one transfer's writes";
    Error::new(transport_core::Code::FailedPrecondition, why).with_remedy("use the pull mode")
}

/// Cuts a stripe into extents, each with the index of its span in place of its key. A destination's
/// spans are exactly its runs. A source's runs in one buffer share a span.
fn lay_out(
    stripe: &Region,
    (pins, rail, index): (&Pins, &Rail, u8),
    extents: &mut Vec<Extent>,
) -> Spans {
    let (mut spans, mut shared) = (Spans::new(), HashMap::new());
    for run in stripe.runs() {
        let (registration, mut rest) = (pins.of(run.buffer, &rail.card), addresses(&run));
        while !rest.is_empty() {
            let cell = rest.start / Window::MAX_LEN;
            let piece = rest.start..rest.end.min((cell + 1) * Window::MAX_LEN);
            let at = match stripe.is_writable() {
                true => spans.len(),
                false => *shared.entry((Arc::as_ptr(registration), cell)).or_insert(spans.len()),
            };
            match spans.get_mut(at) {
                Some((_, span)) => *span = hull(span, &piece),
                None => spans.push((registration.clone(), piece.clone())),
            }
            let (address, len) = (piece.start as u64, piece.len() as u32);
            extents.push(Extent { rail: index, address, key: at as u32, len });
            rest.start = piece.end;
        }
    }
    spans
}

impl Opening {
    /// For a destination: ends once the peer has written all of it.
    pub(crate) async fn landed(&mut self) -> Result<()> {
        for (rail, landed) in &mut self.rails {
            rail.outcome(landed.take().ok_or_else(|| Error::invalid("it was awaited before"))?)
                .await?;
        }
        self.is_unused = true;
        Ok(())
    }
}

impl Drop for Opening {
    fn drop(&mut self) {
        self.rails.iter().for_each(|(rail, _)| rail.close(self.ticket, self.is_unused));
    }
}
