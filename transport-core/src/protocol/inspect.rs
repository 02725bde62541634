//! What a worker can say about itself.

use hashbrown::HashMap;

use super::{Head, LOCAL, Machine, PeerId, Wanted, arrive::Body};
use crate::{PendingKey, PendingKind, Stats, WorkerName, key};

impl<L: Clone> Machine<L> {
    /// Peers that have been added, or have a session.
    pub(crate) fn peer_names(&self) -> Vec<WorkerName> {
        let known = self.peers.iter().filter(|&(&id, peer)| {
            id != LOCAL && (peer.address.is_some() || peer.session.is_some())
        });
        let mut names: Vec<_> = known.map(|(_, peer)| peer.name.clone()).collect();
        names.sort_unstable();
        names
    }

    /// Differs from its last value if [`stats`](Self::stats) may.
    pub(crate) fn activity(&self) -> (u64, usize) {
        (self.last_id, self.sends.len() + self.receives.len())
    }

    pub(crate) fn stats(&self) -> Vec<Stats> {
        let mut pending = HashMap::<PeerId, usize>::new();
        let sends = self.sends.values().map(|send| send.head.peer);
        for peer in sends.chain(self.receives.values().map(|receive| receive.head.peer)) {
            *pending.entry(peer).or_default() += 1;
        }
        let mut all = Vec::new();
        for (id, peer) in &self.peers {
            let mut pending = pending.get(id).copied().unwrap_or(0);
            let never_linked = [("none".into(), Default::default())];
            let counters =
                if peer.counters.is_empty() { &never_linked[..] } else { &peer.counters };
            for (transport, counters) in counters.iter().rev() {
                let (peer, transport, counters) =
                    (peer.name.clone(), transport.to_string(), *counters);
                let pending = std::mem::take(&mut pending);
                if pending > 0 || counters != Default::default() {
                    all.push(Stats { peer, transport, counters, pending });
                }
            }
        }
        all.sort_unstable_by(|a, b| (&a.peer, &a.transport).cmp(&(&b.peer, &b.transport)));
        all
    }

    /// Everything that waits, oldest first.
    pub(crate) fn pending(&self) -> Vec<PendingKey> {
        let entry = |kind, peer: PeerId, step, edge: &str, nbytes| PendingKey {
            kind,
            peer: self.peers.get(&peer).map(|peer| peer.name.clone()),
            step,
            name: edge.rsplit_once('\n').map_or(edge, |(name, _)| name).to_owned(),
            label: key::label(edge, step),
            nbytes,
        };
        let of = |kind, head: &Head, nbytes| {
            (head.id, entry(kind, head.peer, head.step, head.key.edge(), nbytes))
        };
        let sends = self.sends.values().filter(|send| send.answers.is_none());
        let mut all: Vec<_> =
            sends.map(|send| of(PendingKind::Send, &send.head, Some(send.nbytes))).collect();
        let receives = self.receives.values().filter(|it| !matches!(it.wanted, Wanted::Link));
        all.extend(receives.map(|receive| {
            let kind =
                if receive.wanted.is_keyed() { PendingKind::Recv } else { PendingKind::Fetch };
            of(kind, &receive.head, receive.out.as_ref().map(|out| out.claimed.nbytes()))
        }));
        all.extend(self.publications.values().map(|publication| {
            of(PendingKind::Published, &publication.head, Some(publication.value.nbytes()))
        }));
        all.extend(self.arrivals.iter().filter_map(|(&place, arrival)| {
            let edge = arrival.edge.as_ref().filter(|_| arrival.taker.is_none())?;
            let nbytes = match &arrival.body {
                Body::Held(value) => value.nbytes(),
                Body::OnRequest { form, .. } | Body::Bulk(form) => form.nbytes(),
                Body::Lost(_) => return None,
            };
            Some((
                place,
                entry(PendingKind::Unclaimed, arrival.peer, arrival.step, edge, Some(nbytes)),
            ))
        }));
        all.sort_unstable_by_key(|(id, _)| *id);
        all.into_iter().map(|(_, entry)| entry).collect()
    }
}
