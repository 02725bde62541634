//! The registrations behind one region, on each rail of a link.

use std::{collections::HashMap, ops::Range, sync::Arc};

use tokio::{runtime::Handle, sync::OwnedSemaphorePermit};
use transport_core::{
    Buffer, Device, Region, Result, Run,
    transport::{Direction, RegistrationRequest, blocking},
};

use crate::{
    card::Card,
    registration::{Need, Registrar, Registration},
};

/// Registers memory with the cards of one link.
#[derive(Clone)]
pub(crate) struct Pinner {
    pub(crate) registrar: Arc<Registrar>,
    /// By rail.
    pub(crate) cards: Arc<[Arc<Card>]>,
    pub(crate) devices: Arc<[Arc<dyn Device>]>,
    pub(crate) direction: Direction,
}

/// By buffer, and then by rail.
pub(crate) struct Pins(HashMap<BufferId, Vec<Registration>>);

/// Memory that a card may be using. Fields drop in order.
pub(crate) struct Held {
    _pins: Pins,
    _windows: Option<OwnedSemaphorePermit>,
    /// A source is only kept alive, and so is its owner's again as soon as its transfer stops. What
    /// the card reads after that reaches no successful receive, as the engine confirms none of it.
    _source: Vec<Buffer>,
    destination: Option<Region>,
}

impl Held {
    pub(crate) fn new(
        region: Region,
        _pins: Pins,
        _windows: Option<OwnedSemaphorePermit>,
    ) -> Arc<Self> {
        let mut _source = Vec::<Buffer>::new();
        for run in region.runs().take_while(|_| !region.is_writable()) {
            if !_source.last().is_some_and(|last| last.ptr_eq(run.buffer)) {
                _source.push(run.buffer.clone());
            }
        }
        Arc::new(Self {
            _pins,
            _windows,
            _source,
            destination: Some(region).filter(Region::is_writable),
        })
    }

    pub(crate) fn is_destination(&self) -> bool {
        self.destination.is_some()
    }
}

/// Two buffers that agree in these can stand for each other while both live.
type BufferId = (usize, usize, bool);

fn id(buffer: &Buffer) -> BufferId {
    (buffer.address().addr(), buffer.len(), buffer.is_writable())
}

pub(crate) fn addresses(run: &Run<'_>) -> Range<usize> {
    run.address().expose_provenance()..run.address().addr() + run.len
}

/// The smallest range that covers both.
pub(crate) fn hull(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.min(b.start)..a.end.max(b.end)
}

impl Pinner {
    /// `is_source` is for memory that is, or may come to be, the source of a transfer.
    fn needs(
        &self,
        buffer: &Buffer,
        addresses: Range<usize>,
        [is_source, is_staging]: [bool; 2],
    ) -> Vec<Need> {
        let peer_reads = self.direction == Direction::Pull && is_source;
        let peer_writes = self.direction == Direction::Push && buffer.is_writable();
        let need = |card: &Arc<Card>| {
            let mut request = RegistrationRequest::whole(buffer);
            (request.addresses, request.domain) = (addresses.clone(), card.id);
            // Staging has no fallback, and its slots can be registered again if they are evicted.
            request.is_forced = is_staging;
            request.is_pool &= !is_staging;
            Need { card: card.clone(), request, peer_reads, peer_writes }
        };
        self.cards.iter().map(need).collect()
    }

    /// Registers all of a pool, which blocks.
    pub(crate) fn pin_pool(&self, pool: &Buffer) -> Result<()> {
        // Transfers stage it, and their routes say why.
        if self.registrar.check_pages(pool).is_err() {
            return Ok(());
        }
        let whole = pool.address().expose_provenance()..pool.address().addr() + pool.len();
        let needs = self.needs(pool, whole, [true, false]);
        needs
            .iter()
            .try_for_each(|need| self.registrar.find_or_register(need, &self.devices).map(drop))
    }

    /// `is_staging` is for memory that did not go through `admit`: only the engine's staging skips it.
    pub(crate) async fn pin(&self, region: &Region, is_staging: bool) -> Result<Pins> {
        let mut used = HashMap::<_, (&Buffer, Range<usize>)>::new();
        for run in region.runs() {
            let (_, all) = used.entry(id(run.buffer)).or_insert((run.buffer, addresses(&run)));
            *all = hull(all, &addresses(&run));
        }
        if !is_staging {
            used.values().try_for_each(|(buffer, _)| self.registrar.check_pages(buffer))?;
        }
        let is_source = !region.is_writable();
        let needs = used
            .into_values()
            .map(|(buffer, all)| self.needs(buffer, all, [is_source, is_staging]));
        let needs = Vec::from_iter(needs.flatten());
        if let Ok(found) = Pins::of(&needs, |need| self.registrar.find(need).ok_or(())) {
            return Ok(found);
        }
        // This holds the buffers but not the region, so a cancel does not wait for it.
        let Self { registrar, devices, .. } = self.clone();
        let register = move || Pins::of(&needs, |need| registrar.find_or_register(need, &devices));
        blocking(&Handle::current(), register).await
    }
}

impl Pins {
    fn of<E>(needs: &[Need], get: impl Fn(&Need) -> Result<Registration, E>) -> Result<Self, E> {
        let mut pins = HashMap::<_, Vec<_>>::new();
        for need in needs {
            pins.entry(id(&need.request.buffer)).or_default().push(get(need)?);
        }
        Ok(Self(pins))
    }

    /// By rail, for one of the region's buffers.
    pub(crate) fn of_buffer(&self, buffer: &Buffer) -> &[Registration] {
        &self.0[&id(buffer)]
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Registration> {
        self.0.values().flatten()
    }
}
