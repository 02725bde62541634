//! What a worker can say about itself.

mod peers;
mod waiting;

use std::time::{Duration, Instant};

pub use self::waiting::Table;
use super::{
    Context, PeerId, catalog::Catalog, ids::Id, inbound::Inbound, operation::Operation,
    outbound::Outbound,
};
use crate::{Key, PendingKey, PendingKind, Result, Stats, WorkerName, key};

/// A machine, for reading.
pub struct View<'a> {
    cx: &'a Context,
    outbound: &'a Outbound,
    inbound: &'a Inbound,
    catalog: &'a Catalog,
}

/// What waits, in a form that is quick to take. Sorting and naming it needs no machine.
pub struct Pending(Vec<Entry>);

struct Entry {
    id: u64,
    age: Duration,
    kind: PendingKind,
    peer: Option<WorkerName>,
    step: u64,
    edge: Edge,
    nbytes: Option<usize>,
}

enum Edge {
    Of(Key),
    Copied(Box<str>),
}

impl Pending {
    /// Oldest first.
    pub fn into_keys(mut self) -> Vec<PendingKey> {
        self.0.sort_unstable_by_key(|entry| entry.id);
        let named = |Entry { kind, peer, step, edge, nbytes, age, .. }| {
            let edge = match &edge {
                Edge::Of(key) => key.edge(),
                Edge::Copied(edge) => edge,
            };
            let name = key::name_of(edge).to_owned();
            PendingKey { kind, peer, step, name, label: key::label(edge, step), nbytes, age }
        };
        self.0.into_iter().map(named).collect()
    }
}

impl<'a> View<'a> {
    pub(super) fn new(
        cx: &'a Context,
        outbound: &'a Outbound,
        inbound: &'a Inbound,
        catalog: &'a Catalog,
    ) -> Self {
        Self { cx, outbound, inbound, catalog }
    }

    pub fn check_open(&self) -> Result<()> {
        self.cx.env.check_open()
    }

    /// Whether any delivery, withdrawal or release is pending.
    pub fn is_delivering(&self) -> bool {
        self.outbound.count() + self.catalog.count() > 0 || self.inbound.is_releasing()
    }

    /// Whether any operation is pending.
    pub fn is_busy(&self) -> bool {
        self.outbound.count() + self.catalog.count() + self.inbound.count() > 0
    }

    /// How many deliveries failed because the linger ran out.
    pub fn cut_short(&self) -> usize {
        self.outbound.cut_short()
    }

    /// Whether a bulk receive from `peer` has already had to start over.
    pub fn has_restarted_transfer(&self, peer: PeerId) -> bool {
        self.inbound.has_restarted_transfer(peer)
    }

    /// Peers that have been added, or have a session.
    pub fn peer_names(&self) -> Vec<WorkerName> {
        let listed = self.cx.peers.iter().filter(|(_, peer)| peer.is_listed());
        let mut names = Vec::from_iter(listed.map(|(_, peer)| peer.name().clone()));
        names.sort_unstable();
        names
    }

    /// Differs from its last value if [`stats`](Self::stats) may.
    pub fn activity(&self) -> (u64, usize) {
        (self.cx.env.ids_used(), self.outbound.count() + self.inbound.count())
    }

    /// The sends and the receives.
    #[cfg(test)]
    pub(super) fn operations(&self) -> impl Iterator<Item = &'a Operation> + use<'a> {
        let sends = self.outbound.operations().map(|(operation, _)| operation);
        sends.chain(self.inbound.operations().map(|(operation, ..)| operation))
    }

    pub fn stats(&self) -> Vec<Stats> {
        let mut all = Vec::new();
        for (id, peer) in self.cx.peers.iter() {
            let mut pending = peer.sends() + self.inbound.count_naming(id);
            for (transport, counters) in peer.counters().rows() {
                let pending = std::mem::take(&mut pending);
                if pending > 0 || counters != Default::default() {
                    let (peer, transport) = (peer.name().clone(), transport.to_owned());
                    all.push(Stats { peer, transport, counters, pending });
                }
            }
        }
        all.sort_unstable_by(|a, b| (&a.peer, &a.transport).cmp(&(&b.peer, &b.transport)));
        all
    }

    /// Everything that waits.
    pub fn pending(&self) -> Pending {
        let name = |peer: Option<PeerId>| Some(self.cx.peers.get(peer?)?.name().clone());
        let age = |since: Instant| self.cx.env.now().saturating_duration_since(since);
        let of = |kind, it: &Operation, nbytes| {
            let (id, age, edge) = (it.id().number(), age(it.since()), Edge::Of(it.key().clone()));
            Entry { id, age, kind, peer: name(it.peer()), step: it.step(), edge, nbytes }
        };
        let sends = self.outbound.operations().filter(|(operation, _)| operation.slot().is_some());
        let sends = sends.map(|(it, nbytes)| of(PendingKind::Send, it, Some(nbytes)));
        let receives =
            self.inbound.operations().filter_map(|(it, kind, nbytes)| Some(of(kind?, it, nbytes)));
        let published = self
            .catalog
            .operations()
            .map(|(it, nbytes)| of(PendingKind::Published, it, Some(nbytes)));
        let unclaimed = self.inbound.unclaimed().map(|(place, edge, nbytes, since)| Entry {
            id: place.arrival.number(),
            age: age(since),
            kind: PendingKind::Unclaimed,
            peer: name(Some(place.peer)),
            step: place.step,
            edge: Edge::Copied(edge.into()),
            nbytes: Some(nbytes),
        });
        Pending(sends.chain(receives).chain(published).chain(unclaimed).collect())
    }
}

/// What the simulation checks, through the owners' own methods.
#[cfg(test)]
impl<'a> View<'a> {
    pub(super) fn owners(&self) -> (&'a Context, &'a Outbound, &'a Inbound, &'a Catalog) {
        (self.cx, self.outbound, self.inbound, self.catalog)
    }
}
