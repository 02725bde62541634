//! The rails of one link, and which of them a transfer takes.
//!
//! Each end wants the ports that are nearest to its own memory. A link starts with one rail for each
//! port, and one between two other ports is made when a transfer first wants it.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared, join_all},
};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use transport_core::{Buffer, Device, DeviceId, Error, Result, async_trait};

use crate::{
    bring_up::{Exchange, Maker, Plan, Status},
    card::Card,
    control::{Control, Message},
    rail::Rail,
    topology::Location,
};

/// No rail gets less of a transfer than this.
const MIN_STRIPE: usize = 128 << 10;

/// How many of `rails` a transfer of `len` bytes is worth.
pub(crate) fn stripes(len: usize, rails: usize) -> usize {
    rails.min(len / MIN_STRIPE).max(1)
}

/// The ends of the rails that `len` bytes would take between these ports here and those at the peer.
fn wanted([here, there]: [&[u8]; 2], len: usize) -> impl Iterator<Item = [u8; 2]> {
    here.iter().zip(there).map(|(a, b)| [*a, *b]).take(stripes(len, usize::MAX))
}

pub(crate) struct Rails {
    pub(crate) maker: Maker,
    pub(crate) control: Option<Arc<Control>>,
    /// By port.
    pub(crate) cards: Vec<Arc<Card>>,
    /// The rails that exist or may be made, by their ends. Both sides have the same.
    plans: BTreeMap<[u8; 2], Plan>,
    /// Where in a list of equally near ports this link starts, so that links use different ones.
    spread: usize,
    state: Mutex<State>,
    locations: Mutex<HashMap<DeviceId, Location>>,
}

struct State {
    up: Vec<Arc<Rail>>,
    /// Every rail that has been asked for since the link was made.
    asked: HashMap<[u8; 2], Asked>,
    /// Those of them that did not work.
    failed: HashSet<[u8; 2]>,
    /// The ports here that are not known to be useless. Those of the first rails are in their order,
    /// as they are at the peer, so that two lists of the same places pair up into those rails.
    ports: Vec<u8>,
}

struct Asked {
    steps: mpsc::Sender<Status>,
    outcome: Shared<BoxFuture<'static, Option<Arc<Rail>>>>,
}

impl Rails {
    /// `up` must not be empty, and without `control` there must be no other plans.
    pub(crate) fn new(
        (maker, control): (Maker, Option<Arc<Control>>),
        cards: Vec<Arc<Card>>,
        (up, plans): (Vec<Arc<Rail>>, Vec<Plan>),
        spread: usize,
    ) -> Self {
        let mut ports = Vec::new();
        for [port, _] in up.iter().map(|rail| rail.ends).chain(plans.iter().map(|it| it.ends)) {
            if !ports.contains(&port) {
                ports.push(port);
            }
        }
        let plans = plans.into_iter().map(|plan| (plan.ends, plan)).collect();
        let state = Mutex::new(State { up, asked: HashMap::new(), failed: HashSet::new(), ports });
        Self { maker, control, cards, plans, spread, state, locations: Mutex::default() }
    }

    /// The peer's ports that a rail may end at.
    pub(crate) fn peer_ports(&self) -> Vec<u8> {
        let mut ports = Vec::from_iter(self.plans.keys().map(|[_, there]| *there));
        ports.sort_unstable();
        ports.dedup();
        ports
    }

    pub(crate) fn usable_cards(&self) -> Vec<&Arc<Card>> {
        self.state.lock().ports.iter().map(|port| &self.cards[usize::from(*port)]).collect()
    }

    /// The ports for `buffer`, which is on `device` or else on the host. A transfer that takes fewer
    /// takes the first ones.
    pub(crate) fn nearest(&self, buffer: &Buffer, device: Option<&Arc<dyn Device>>) -> Vec<u8> {
        let ports = self.state.lock().ports.clone();
        if ports.len() == 1 {
            return ports;
        }
        let location = match device {
            // Kept, so that the buffer stays with the cards that it is registered with.
            None => {
                let find = || Ok(Location::of_host_memory(buffer));
                buffer.attachment(0, find).map(Arc::unwrap_or_clone).unwrap_or_default()
            }
            Some(device) => {
                let find = || Location::of_device(&**device);
                self.locations.lock().entry(device.id()).or_insert_with(find).clone()
            }
        };
        let cards = ports.iter().map(|port| &self.cards[usize::from(*port)].location);
        let mut near = Vec::from_iter(location.nearest(cards).into_iter().map(|at| ports[at]));
        let first = self.spread % near.len();
        near.rotate_left(first);
        // Each card takes a registration of its own, which counts against the limit, and takes longer
        // to make than a second card saves on one transfer.
        let is_limited = device.is_none() && self.maker.registrar.locked_memory_limit().is_some();
        if is_limited || buffer.is_single_use() {
            near.truncate(1);
        }
        near
    }

    /// The rails for `len` bytes between these ports here and those at the peer. Neither list is empty.
    pub(crate) async fn between(self: &Arc<Self>, ports: [&[u8]; 2], len: usize) -> Vec<Arc<Rail>> {
        let wanted = Vec::from_iter(wanted(ports, len));
        let found = join_all(Vec::from_iter(wanted.iter().map(|ends| self.get(*ends)))).await;
        let mut rails = Vec::<Arc<Rail>>::new();
        for (ends, rail) in wanted.into_iter().zip(found) {
            let rail = rail.unwrap_or_else(|| likest(&self.state.lock().up, ends, 0).clone());
            if rails.iter().all(|it| it.ends != rail.ends) {
                rails.push(rail);
            }
        }
        rails
    }

    /// Whether [`between`](Self::between) would make no new rail.
    pub(crate) fn has_tried(&self, ports: [&[u8]; 2], len: usize) -> bool {
        let State { up, asked, .. } = &*self.state.lock();
        wanted(ports, len)
            .all(|ends| asked.contains_key(&ends) || up.iter().any(|rail| rail.ends == ends))
    }

    /// The ports here that carry `len` bytes which the peer exposes: what [`between`](Self::between)
    /// gives there, if every rail that has not been tried works.
    pub(crate) fn chosen_by_peer(&self, ports: [&[u8]; 2], len: usize) -> Vec<u8> {
        let State { up, failed, .. } = &*self.state.lock();
        let mut rails = Vec::new();
        for mut ends in wanted(ports, len) {
            if failed.contains(&ends) || !self.plans.contains_key(&ends) {
                ends = likest(up, ends, 1).ends;
            }
            if !rails.contains(&ends) {
                rails.push(ends);
            }
        }
        rails.into_iter().map(|[port, _]| port).collect()
    }

    /// The rail with these ends, which is made if it has not been tried.
    pub(crate) async fn get(self: &Arc<Self>, ends: [u8; 2]) -> Option<Arc<Rail>> {
        let outcome = {
            let state = &mut *self.state.lock();
            if let Some(rail) = state.up.iter().find(|rail| rail.ends == ends) {
                return Some(rail.clone());
            }
            self.ask(state, ends)?.outcome.clone()
        };
        outcome.await
    }

    /// The peer has taken a step in making a rail, which may be the first that we hear of it.
    pub(crate) fn on_step(self: &Arc<Self>, ends: [u8; 2], status: Status) -> Result<()> {
        let state = &mut *self.state.lock();
        let taken = self.ask(state, ends).and_then(|it| it.steps.try_send(status).ok());
        taken.ok_or_else(|| Error::protocol("it makes an RDMA rail that cannot be"))
    }

    fn ask<'a>(self: &Arc<Self>, state: &'a mut State, ends: [u8; 2]) -> Option<&'a Asked> {
        let (plan, control) = (self.plans.get(&ends)?, self.control.as_ref()?);
        Some(state.asked.entry(ends).or_insert_with(|| {
            // The peer may be one step ahead of the one that is awaited.
            let (steps, theirs) = mpsc::channel(2);
            let peer = Steps { control: control.clone(), ends, theirs };
            let task = self.maker.runtime.spawn(self.clone().make(plan.clone(), peer));
            Asked { steps, outcome: task.map(|made| made.ok().flatten()).boxed().shared() }
        }))
    }

    async fn make(self: Arc<Self>, plan: Plan, mut peer: Steps) -> Option<Arc<Rail>> {
        let (maker, plans) = (&self.maker, std::slice::from_ref(&plan));
        let made = tokio::select! {
            made = maker.bring_up(plans, maker.ping_timeout(), &mut peer) => made.ok()?.pop()?,
            _ = maker.failure.wait() => return None,
        };
        let made = made.map(|rail| maker.join(rail)).inspect_err(|why| {
            let (rail, reason) = (&plan.text, why.message());
            tracing::warn!(target: "tensorlane", rail, reason, "using a farther RDMA card");
        });
        let (State { up, failed, ports, .. }, [port, _]) = (&mut *self.state.lock(), plan.ends);
        failed.extend(made.is_err().then_some(plan.ends));
        up.extend(made.clone());
        ports.retain(|it| *it != port || up.iter().any(|rail| rail.ends[0] == port));
        made.ok()
    }

    /// Fails if the link or any of its rails has.
    pub(crate) fn check(&self) -> Result<()> {
        self.maker.failure.check()?;
        self.state.lock().up.iter().try_for_each(|rail| rail.failure.check())
    }

    pub(crate) fn describe(&self) -> String {
        let up = &self.state.lock().up;
        Vec::from_iter(up.iter().map(|rail| self.plans[&rail.ends].text.as_str())).join(" and ")
    }
}

/// The rail that is most like one that cannot be had. The `exposing` end, 0 for here, counts for more,
/// as its memory is registered with its card already.
fn likest(up: &[Arc<Rail>], ends: [u8; 2], exposing: usize) -> &Arc<Rail> {
    let unlike = |rail: &&Arc<Rail>| [exposing, 1 - exposing].map(|at| rail.ends[at] != ends[at]);
    up.iter().min_by_key(unlike).expect("a link has a rail")
}

/// The steps of one rail, traded in control messages.
struct Steps {
    control: Arc<Control>,
    ends: [u8; 2],
    theirs: mpsc::Receiver<Status>,
}

#[async_trait]
impl Exchange for Steps {
    async fn trade(&mut self, ours: Vec<Status>) -> Result<Vec<Status>> {
        ours.into_iter().for_each(|status| self.control.send(Message::Rail(self.ends, status)));
        Ok(Vec::from_iter(self.theirs.recv().await))
    }
}
