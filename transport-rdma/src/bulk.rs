//! Large values: which memory goes as it is, how it is offered, and how an offer is taken up.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use transport_core::{
    Buffer, Code, Device, Error, Region, Result, async_trait,
    transport::{Direction, Exposure, MemoryManager, Pushed},
};

use crate::{
    broken,
    control::{Action, Control, Message},
    descriptor::{Access, Offer},
    exposure::{Exposed, Listing, Table, flush},
    openings::{Openings, Origin, no_write_windows},
    pins::{Purpose, stripes_of},
    rails::stripes,
};

/// A card takes about as long for a request as for this many bytes, so shorter runs are packed.
const MIN_RUN: usize = 1 << 10;
/// Memory that is used once is copied if it comes in smaller buffers than this, and not registered.
const MIN_SINGLE_USE: usize = 256 << 10;
/// A destination with more runs than this, of a shorter mean length than that, is scattered.
const SCATTERED: (usize, usize) = (16, 256 << 10);

pub(crate) struct Bulk {
    openings: Arc<Openings>,
    direction: Direction,
    exposures: Table,
    /// The peer's ports that a rail may end at.
    peer_ports: Vec<u8>,
    /// Those that it last called for.
    wanted: Mutex<Option<Vec<u8>>>,
    /// How many ports were nearest to the peer's memory in the last transfer.
    peer_width: AtomicUsize,
    /// The ports of the last offer, if the peer chose its rails.
    offered: Mutex<Option<Vec<u8>>>,
}

impl Bulk {
    pub(crate) fn start(openings: Openings, direction: Direction) -> Arc<Self> {
        let (rails, (exposures, wanted, offered)) = (openings.rails.clone(), Default::default());
        let (openings, peer_ports) = (Arc::new(openings), rails.peer_ports());
        let peer_width = AtomicUsize::new(1);
        let this = Arc::new(Self {
            openings,
            direction,
            exposures,
            peer_ports,
            wanted,
            peer_width,
            offered,
        });
        if let Some(control) = rails.control.clone() {
            let (this, failure) = (this.clone(), rails.maker.failure.clone());
            rails.maker.runtime.spawn(async move {
                tokio::select! {
                    Err(why) = this.listen(&control) => failure.set(broken(why)),
                    why = failure.wait() => why,
                };
            });
        }
        this
    }

    async fn listen(&self, control: &Arc<Control>) -> Result<()> {
        let find = |id| self.exposures.lock().get(&id).cloned();
        loop {
            match control.recv().await? {
                Message::Rail([there, here], status) => {
                    self.openings.rails.on_step([here, there], status)?;
                }
                Message::Reply(id, reply) => control.on_reply(id, reply),
                Message::Done { id, exposure } => {
                    find(exposure).iter().for_each(|it| it.on_done(id))
                }
                Message::Call { id, exposure, range, action } => {
                    if let Action::Open(ports) = &action {
                        self.note_ports(ports)?;
                        *self.wanted.lock() = Some(ports.clone());
                    }
                    if let Some(exposure) = find(exposure) {
                        let link = (self.openings.clone(), control.clone());
                        exposure.on_call(link, (id, range, action))?;
                    }
                }
            }
        }
    }

    /// The peer says that these ports are nearest to its memory.
    fn note_ports(&self, ports: &[u8]) -> Result<()> {
        let are_known = ports.iter().all(|port| self.peer_ports.contains(port));
        if !are_known || !(1..=self.peer_ports.len()).contains(&ports.len()) {
            return Err(Error::protocol("it names RDMA ports that it has not offered"));
        }
        self.peer_width.store(ports.len(), Relaxed);
        Ok(())
    }

    fn control(&self) -> Result<&Control> {
        let control = self.openings.rails.control.as_deref();
        control.ok_or_else(|| Error::protocol("it awaits a call on a link that has none"))
    }

    /// Whether either side reads on this link.
    fn reads(&self) -> bool {
        self.openings.rails.maker.directions.contains(&Direction::Pull)
    }

    fn device_of(&self, region: &Region) -> Option<Arc<dyn Device>> {
        self.openings.pinner.device_of(region.runs().next()?.buffer).cloned()
    }

    /// The mode, the rails, and what the peer can reach here.
    pub(crate) fn describe(&self) -> String {
        let Openings { rails, pinner, .. } = &*self.openings;
        let mode = if self.direction == Direction::Push { "push" } else { "pull" };
        let without = rails.usable_cards().into_iter().find(|card| !card.nic.has_windows);
        let without = without.map(|card| format!("{} has no memory windows", card.nic.name));
        let exposed = match without.as_ref().or(pinner.lacks_windows.get()) {
            Some(why) => format!("peers can read whole registrations here, as {why}"),
            None => "the peer reaches only the range of each transfer here".into(),
        };
        format!("{mode} over {}; {exposed}", rails.describe())
    }

    /// The port of each stripe that `region` will have, if the peer's memory is where it was last time.
    fn likely_ports(&self, region: &Region) -> Vec<u8> {
        let mut ports = self.openings.nearest(region);
        let takes_up = region.is_writable() == (self.direction == Direction::Pull);
        if takes_up && let Some(theirs) = &*self.offered.lock() {
            return self.openings.rails.chosen_by_peer([&ports, theirs], region.len());
        }
        ports.truncate(stripes(region.len(), self.peer_width.load(Relaxed)));
        ports
    }

    /// Moves `region` to or from the bytes of the peer's exposure that start at `offset`.
    async fn take_up(&self, offer: &[u8], offset: usize, region: Region) -> Result<()> {
        let Offer { ports: theirs, access } = Offer::parse(offer)?;
        self.note_ports(&theirs)?;
        *self.offered.lock() = (!matches!(access, Access::Reads { .. })).then(|| theirs.clone());
        let (range, writes) = (offset..offset.saturating_add(region.len()), !region.is_writable());
        match access {
            Access::Open(descriptor) => self.openings.transfer(&descriptor, offset, region).await,
            Access::OnCall { exposure, guess } => {
                let ours = self.openings.nearest(&region);
                if let Some((ports, descriptor)) = guess
                    && ports == ours
                    && (!writes || range == (0..descriptor.len()))
                {
                    return self.openings.transfer(&descriptor, offset, region).await;
                }
                let control = self.control()?;
                let (id, descriptor) = control.call(exposure, range, Action::Open(ours)).await?;
                let descriptor = descriptor.ok_or_else(|| Error::protocol("it opened nothing"))?;
                self.openings.transfer(&descriptor, 0, region).await?;
                if !writes {
                    control.send(Message::Done { id, exposure });
                }
                Ok(())
            }
            Access::Reads { exposure } if writes && self.reads() => {
                let control = self.control()?;
                let (mut opening, source) =
                    self.openings.open(region, &theirs, Origin::Call).await?;
                control.call(exposure, range, Action::Read(source)).await?;
                opening.is_unused = true;
                self.openings.rails.check()
            }
            Access::Reads { .. } => Err(Error::protocol("it wants to read what it may not")),
        }
    }
}

/// The buffers of `region` that are `chosen`: how many there are, and their bytes.
fn buffers_of(region: &Region, chosen: impl Fn(&Buffer) -> bool) -> (usize, usize) {
    let buffers = region.buffers().filter(|buffer| chosen(buffer));
    let lens = HashMap::<_, _>::from_iter(buffers.map(|it| (it.address().addr(), it.len())));
    (lens.len(), lens.values().sum())
}

/// A card waits after each window that it binds or invalidates. A destination takes one for each
/// run, and a source one for each buffer.
fn is_scattered(destination: &Region) -> bool {
    let runs = destination.runs().count();
    runs > SCATTERED.0
        && destination.len() / runs < SCATTERED.1
        && runs > 2 * buffers_of(destination, |_| true).0
}

#[async_trait]
impl MemoryManager for Bulk {
    fn direction(&self) -> Direction {
        self.direction
    }

    fn max_runs(&self) -> usize {
        // Each run of a destination that is written takes a window.
        if self.reads() { 1024 } else { 256 }
    }

    fn max_staged(&self) -> usize {
        // A quarter of the limit, for the sixteen slots that a worker stages through.
        let limit = self.openings.pinner.registrar.locked_memory_limit();
        limit.map_or(usize::MAX, |limit| (limit / 64) & !4095)
    }

    fn exposes_ahead(&self) -> bool {
        self.direction == Direction::Push
    }

    async fn failure(&self) -> Error {
        self.openings.rails.maker.failure.wait().await
    }

    fn register(&self, pool: &Buffer) -> Result<()> {
        let Openings { rails, pinner, .. } = &*self.openings;
        if pool.is_empty() {
            return Ok(());
        }
        let ports = rails.nearest(pool, pinner.device_of(pool));
        ports.into_iter().take(stripes(pool.len(), self.peer_ports.len())).try_for_each(|port| {
            pinner.pin_pool(
                pool,
                &rails.cards[usize::from(port)],
                self.direction == Direction::Pull,
            )
        })
    }

    async fn admit(&self, region: &Region) -> Result<()> {
        let refuse = |why: &str| Error::new(Code::FailedPrecondition, why);
        if region.mean_run_len() < MIN_RUN
            && region.runs().nth(region.len() / MIN_RUN + 16).is_some()
        {
            return Err(refuse("its runs are so short that packing them is faster"));
        }
        let (single_use, bytes) = buffers_of(region, Buffer::is_single_use);
        if bytes.max(region.len()) < single_use * MIN_SINGLE_USE {
            let error =
                refuse("it is so small that a copy is faster than registering it each time");
            return Err(error.with_remedy("register its memory once, with `register`"));
        }
        let ports = self.likely_ports(region);
        let cards = ports.iter().map(|port| self.openings.rails.cards[usize::from(*port)].clone());
        let peer_reads = self.direction == Direction::Pull && !region.is_writable();
        let on_cards = stripes_of(region, ports.len()).zip(cards).collect();
        let pins =
            self.openings.pinner.pin(on_cards, Purpose { peer_reads, is_forced: false }).await?;
        if self.direction == Direction::Push && region.is_writable() && !pins.have_windows() {
            return Err(no_write_windows());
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
        let (openings, device) = (self.openings.clone(), self.device_of(&region));
        let (ports, mut opening, mut listing) = (openings.nearest(&region), None, None);
        let mut list = || {
            let id = openings.ticket()?;
            listing = Some(Listing::new(&self.exposures, id, region.clone()));
            Ok::<_, Error>(id)
        };
        let access = if region.is_writable() && self.reads() && is_scattered(&region) {
            Access::Reads { exposure: list()? }
        } else if self.peer_ports.len() == 1 {
            let (opened, descriptor) =
                openings.open(region, &self.peer_ports, Origin::Exposure).await?;
            opening = Some(opened);
            Access::Open(descriptor)
        } else {
            let (wanted, mut guess) = (self.wanted.lock().clone(), None);
            if let Some(wanted) = wanted
                && openings.rails.has_tried([&ports, &wanted], region.len())
            {
                let (opened, descriptor) =
                    openings.open(region.clone(), &wanted, Origin::Exposure).await?;
                (opening, guess) = (Some(opened), Some((wanted, descriptor)));
            }
            Access::OnCall { exposure: list()?, guess }
        };
        let descriptor = Vec::new();
        let mut exposed = Exposed { descriptor, openings, opening, listing, device, done: false };
        exposed.descriptor =
            postcard::to_stdvec(&Offer { ports, access }).map_err(Error::protocol)?;
        Ok(Box::new(exposed))
    }

    async fn pull(&self, descriptor: &[u8], offset: usize, dst: Region) -> Result<()> {
        let device = self.device_of(&dst);
        self.take_up(descriptor, offset, dst).await?;
        flush(device.as_ref()).await
    }

    async fn push(&self, descriptor: &[u8], offset: usize, src: Region, _: bool) -> Result<Pushed> {
        self.take_up(descriptor, offset, src).await.map(|()| Pushed::Copied)
    }
}
