//! What a worker can say about itself.

use hashbrown::HashMap;

use super::{
    Context, PeerId, catalog::Catalog, ids::Id, inbound::Inbound, operation::Operation,
    outbound::Outbound,
};
use crate::{PendingKey, PendingKind, Result, Stats, WorkerName, key};

/// A machine, for reading.
pub struct View<'a> {
    cx: &'a Context,
    outbound: &'a Outbound,
    inbound: &'a Inbound,
    catalog: &'a Catalog,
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

    /// Whether any delivery or withdrawal is pending.
    pub fn is_delivering(&self) -> bool {
        self.outbound.count() + self.catalog.count() > 0
    }

    /// Whether any operation is pending.
    pub fn is_busy(&self) -> bool {
        self.is_delivering() || self.inbound.count() > 0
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
    pub(super) fn operations(&self) -> impl Iterator<Item = &'a Operation> + use<'a> {
        let sends = self.outbound.operations().map(|(operation, _)| operation);
        sends.chain(self.inbound.operations().map(|(operation, ..)| operation))
    }

    pub fn stats(&self) -> Vec<Stats> {
        let mut pending = HashMap::<PeerId, usize>::new();
        for peer in self.operations().filter_map(Operation::peer) {
            *pending.entry(peer).or_default() += 1;
        }
        let mut all = Vec::new();
        for (id, peer) in self.cx.peers.iter() {
            let mut pending = pending.get(&id).copied().unwrap_or(0);
            for (transport, counters) in peer.counter_rows() {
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

    /// Everything that waits, oldest first.
    pub fn pending(&self) -> Vec<PendingKey> {
        let entry = |kind, peer: Option<PeerId>, step, edge: &str, nbytes| PendingKey {
            kind,
            peer: peer.and_then(|peer| self.cx.peers.get(peer)).map(|peer| peer.name().clone()),
            step,
            name: edge.rsplit_once('\n').map_or(edge, |(name, _)| name).to_owned(),
            label: key::label(edge, step),
            nbytes,
        };
        let of = |kind, it: &Operation, nbytes| {
            (it.id().number(), entry(kind, it.peer(), it.step(), it.key().edge(), nbytes))
        };
        let sends = self.outbound.operations().filter(|(operation, _)| operation.slot().is_some());
        let sends = sends.map(|(it, nbytes)| of(PendingKind::Send, it, Some(nbytes)));
        let receives =
            self.inbound.operations().filter_map(|(it, kind, nbytes)| Some(of(kind?, it, nbytes)));
        let published = self
            .catalog
            .operations()
            .map(|(it, nbytes)| of(PendingKind::Published, it, Some(nbytes)));
        let unclaimed = self.inbound.unclaimed().map(|(place, edge, nbytes)| {
            let entry =
                entry(PendingKind::Unclaimed, Some(place.peer), place.step, edge, Some(nbytes));
            (place.arrival.number(), entry)
        });
        let mut all = Vec::from_iter(sends.chain(receives).chain(published).chain(unclaimed));
        all.sort_unstable_by_key(|(age, _)| *age);
        all.into_iter().map(|(_, entry)| entry).collect()
    }
}

/// What the simulation checks, through the owners' own methods.
#[cfg(test)]
impl<'a> View<'a> {
    pub(super) fn owners(&self) -> (&'a Context, &'a Outbound, &'a Inbound, &'a Catalog) {
        (self.cx, self.outbound, self.inbound, self.catalog)
    }
}
