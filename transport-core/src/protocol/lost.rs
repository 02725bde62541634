//! What departed peers leave behind: values that have fully arrived, and gaps where others have not.
//!
//! A gap keeps the place of a lost value on its key, and fails the receive that comes to it. So a key
//! never skips a value in silence.

use std::collections::{BTreeMap, BTreeSet};

use hashbrown::HashMap;

use super::{Id, Machine, PeerId, arrive::Body, effect::Litter, frame::Frame, ids_where};
use crate::{Code, Error, Result};

/// Gaps that are remembered. Past that the oldest go, but never the last one before a value.
const MAX_GAPS: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Leftovers {
    /// Values whose deliveries have failed, as their session has ended. The oldest comes first.
    values: BTreeSet<Id>,
    /// Gaps, by their [turn](super::arrive::Arrival::turn).
    gaps: BTreeMap<Id, Id>,
}

impl Leftovers {
    pub(super) fn add_gap(&mut self, turn: Id, place: Id) {
        self.gaps.insert(turn, place);
    }

    #[inline]
    pub(super) fn remove(&mut self, turn: Id, place: Id) {
        self.values.remove(&place);
        self.gaps.remove(&turn);
    }

    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        self.values.is_empty() && self.gaps.is_empty()
    }
}

impl<L: Clone> Machine<L> {
    /// The session in which `places` were announced has ended. Fails the receives that were bound to it.
    pub(super) fn orphan(&mut self, peer: PeerId, mut places: Vec<Id>, error: &Error) {
        places.sort_unstable();
        let mut taken = Vec::new();
        for place in places {
            let Some(arrival) = self.arrivals.get_mut(&place) else { continue };
            arrival.remote = None;
            match (&arrival.body, arrival.taker) {
                (Body::Held(_), _) => _ = self.leftovers.values.insert(place),
                (_, None) => self.lose_arrival(place, error.clone()),
                // Last, as no receive may be handed one of the others before it is a gap.
                (_, Some(_)) => taken.push(place),
            }
        }
        taken.into_iter().for_each(|place| self.lose_arrival(place, error.clone()));
        let waiting = ids_where(&self.receives, |it| {
            it.head.peer == peer && it.is_waiting() && self.is_bound(peer, it.head.id)
        });
        for (id, gap) in self.gaps_awaited(peer, &waiting) {
            self.report_gap(id, gap);
        }
        self.fail_all(waiting, error);
    }

    /// Those of the receives `ids`, which wait for `peer`, that are in line for a gap.
    fn gaps_awaited(&mut self, peer: PeerId, ids: &[Id]) -> Vec<(Id, Id)> {
        let (mut lines, mut pairs) = (HashMap::new(), Vec::new());
        for receive in ids.iter().map(|id| &self.receives[id]) {
            let (step, edge) = (receive.head.step, receive.head.key.edge());
            if receive.wanted.is_keyed()
                && receive.taking.is_none()
                && let Some(channel) = self.channels.get(step, edge).filter(|it| it.has_gap(peer))
            {
                let line = lines.entry((step, edge));
                let next =
                    line.or_insert_with(|| Vec::from_iter(channel.queued(peer)).into_iter()).next();
                let gap = next.filter(|place| matches!(self.arrivals[place].body, Body::Lost(_)));
                pairs.extend(gap.map(|gap| (receive.head.id, gap)));
            }
        }
        pairs
    }

    /// Turns a value into a gap. A receive that is taking it fails.
    pub(super) fn lose_arrival(&mut self, place: Id, error: Error) {
        let Some(arrival) = self.arrivals.get_mut(&place) else { return };
        let Some(edge) = arrival.edge.clone().filter(|_| arrival.doom.is_none()) else {
            return self.drop_arrival(place, error);
        };
        let body = std::mem::replace(&mut arrival.body, Body::Lost(error.clone()));
        let (peer, step, taker, remote) =
            (arrival.peer, arrival.step, arrival.taker, arrival.remote.take());
        self.unclaimed -= std::mem::take(&mut arrival.cost);
        self.leftovers.values.remove(&place);
        self.leftovers.add_gap(arrival.turn, place);
        if let Body::Held(value) = body {
            self.release(Litter::Value(value));
        }
        if let Some(id) = remote {
            self.session(peer).map(|session| session.arrivals.remove(&id));
            self.tell(peer, &Frame::Dropped { id, status: (&error).into() });
        }
        match taker {
            Some(taker) => self.fail_receive(taker, error),
            None => {
                let channel = self.channels.entry(step, &edge);
                channel.dequeue(peer, place);
                channel.enqueue(peer, place, true);
            }
        }
        self.forget_old_gaps();
    }

    fn forget_old_gaps(&mut self) {
        // More than one, since some have to stay.
        for _ in 0..4 {
            if self.leftovers.gaps.len() <= MAX_GAPS {
                return;
            }
            let turn = self.new_id();
            let Some((_, place)) = self.leftovers.gaps.pop_first() else { return };
            let Some(gap) = self.arrivals.get_mut(&place) else { continue };
            let channel = gap.edge.as_ref().and_then(|edge| self.channels.get(gap.step, edge));
            if gap.taker.is_some()
                || channel.is_some_and(|it| it.is_before_a_value(gap.peer, place))
            {
                gap.turn = turn;
                self.leftovers.add_gap(turn, place);
            } else {
                self.drop_arrival(place, Error::unavailable("the gap was forgotten"));
            }
        }
    }

    /// Makes room for `cost` more unclaimed memory, at the expense of the peers that have gone.
    pub(super) fn make_room(&mut self, cost: usize) -> Result<()> {
        self.settings.check_unclaimed(cost)?;
        while let Err(full) = self.settings.check_unclaimed(self.unclaimed + cost) {
            let is_idle = |place: &&Id| self.arrivals[*place].taker.is_none();
            let &oldest = self.leftovers.values.iter().find(is_idle).ok_or(full)?;
            let arrival = &self.arrivals[&oldest];
            let key = crate::key::label(arrival.edge.as_deref().unwrap_or_default(), arrival.step);
            let peer = self.peers.get(&arrival.peer).map(|peer| peer.name.to_string());
            tracing::warn!(target: "tensorlane", key, peer, "discarded a value of a peer that has gone");
            let message =
                "the value is lost: its sender had gone, and other peers needed its memory";
            let error = Error::new(Code::Unavailable, message);
            self.lose_arrival(
                oldest,
                error.with_remedy("receive sooner, or raise `max_unclaimed_bytes`"),
            );
        }
        Ok(())
    }
}
