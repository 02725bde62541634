//! The registrations behind one region, on the cards that its stripes go through.

use std::{
    collections::HashMap,
    ops::Range,
    sync::{Arc, OnceLock},
};

use tokio::{runtime::Handle, sync::OwnedSemaphorePermit};
use transport_core::{
    Buffer, Device, Region, Result, Run,
    transport::{RegistrationRequest, blocking},
};

use crate::{
    card::Card,
    registration::{Need, Registrar, Registration},
};

/// Registers memory for one link.
pub(crate) struct Pinner {
    pub(crate) registrar: Arc<Registrar>,
    pub(crate) devices: Arc<[Arc<dyn Device>]>,
    /// Why the peer can read whole registrations, once it can.
    pub(crate) lacks_windows: OnceLock<String>,
}

/// What a registration is for.
#[derive(Clone, Copy)]
pub(crate) struct Purpose {
    pub(crate) peer_reads: bool,
    /// Whether it is too late to stage the memory instead, or the memory is a staging slot.
    pub(crate) is_forced: bool,
}

/// By buffer and card.
pub(crate) struct Pins(HashMap<(BufferId, u64), Registration>);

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
        let _source = region.buffers().take_while(|_| !region.is_writable()).cloned().collect();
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

/// Cuts `region` into one stripe for each of `rails`, or fewer.
pub(crate) fn stripes_of(region: &Region, rails: usize) -> impl Iterator<Item = Region> + use<> {
    region.chunks(region.len().div_ceil(rails).next_multiple_of(4096).max(1)).map(|(_, it)| it)
}

impl Purpose {
    fn need(self, card: &Arc<Card>, buffer: &Buffer, addresses: Range<usize>) -> Need {
        let mut request = RegistrationRequest::whole(buffer);
        (request.addresses, request.domain) = (addresses, card.id);
        // Staging slots can be registered again if they are evicted.
        request.is_forced = self.is_forced;
        request.is_pool &= !self.is_forced;
        Need { card: card.clone(), request, peer_reads: self.peer_reads }
    }
}

impl Pinner {
    pub(crate) fn device_of(&self, buffer: &Buffer) -> Option<&Arc<dyn Device>> {
        let id = Some(buffer.device()).filter(|id| !id.is_host())?;
        self.devices.iter().find(|device| device.id() == *id)
    }

    /// Registers all of a pool, which blocks.
    pub(crate) fn pin_pool(&self, pool: &Buffer, card: &Arc<Card>, peer_reads: bool) -> Result<()> {
        // Transfers stage it, and their routes say why.
        if self.registrar.check_pages(pool).is_err() {
            return Ok(());
        }
        let whole = pool.address().expose_provenance()..pool.address().addr() + pool.len();
        let need = Purpose { peer_reads, is_forced: false }.need(card, pool, whole);
        self.note(&need, &self.registrar.find_or_register(&need, &self.devices)?);
        Ok(())
    }

    /// Registers each stripe with its card.
    pub(crate) async fn pin(
        &self,
        stripes: Vec<(Region, Arc<Card>)>,
        purpose: Purpose,
    ) -> Result<Pins> {
        let mut needs = HashMap::<_, Need>::new();
        for (stripe, card) in stripes {
            for run in stripe.runs() {
                let new = || purpose.need(&card, run.buffer, addresses(&run));
                let all = &mut needs.entry((id(run.buffer), card.id)).or_insert_with(new).request;
                all.addresses = hull(&all.addresses, &addresses(&run));
            }
        }
        if !purpose.is_forced {
            needs.values().try_for_each(|need| self.registrar.check_pages(&need.request.buffer))?;
        }
        let needs = Arc::new(needs);
        let found = needs.iter().map(|(key, need)| Some((*key, self.registrar.find(need)?)));
        let pins: HashMap<_, _> = match found.collect::<Option<_>>() {
            Some(found) => found,
            None => {
                // This holds the buffers but not the region, so a cancel does not wait for it.
                let (registrar, devices) = (self.registrar.clone(), self.devices.clone());
                let needs = needs.clone();
                let register = move || {
                    let each = needs
                        .iter()
                        .map(|(key, need)| Ok((*key, registrar.find_or_register(need, &devices)?)));
                    each.collect()
                };
                blocking(&Handle::current(), register).await?
            }
        };
        needs.iter().for_each(|(key, need)| self.note(need, &pins[key]));
        Ok(Pins(pins))
    }

    fn note(&self, need: &Need, registration: &Registration) {
        if need.peer_reads && !registration.access.windows {
            self.lacks_windows.get_or_init(|| need.why_no_windows());
        }
    }
}

impl Pins {
    /// For a buffer in one of that card's stripes.
    pub(crate) fn of(&self, buffer: &Buffer, card: &Card) -> &Registration {
        &self.0[&(id(buffer), card.id)]
    }

    pub(crate) fn have_windows(&self) -> bool {
        self.0.values().all(|registration| registration.access.windows)
    }
}
