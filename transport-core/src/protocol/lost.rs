//! What departed peers leave behind: values that have fully arrived, and gaps where others have not.
//!
//! A gap keeps the place of a lost value on its key, and fails the receive that comes to it. So a key
//! never skips a value in silence.

use std::collections::{BTreeMap, BTreeSet};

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
        let mut waiting = ids_where(&self.receives, |it| {
            it.head.peer == peer && it.is_waiting() && self.is_bound(peer, it.head.id)
        });
        let before = self.new_id();
        waiting.retain(|id| !self.keep_in_line(*id, before, error));
        self.fail_all(waiting, error);
        taken.into_iter().for_each(|place| self.lose_arrival(place, error.clone()));
    }

    /// A receive that is behind another which has yet to end may be in line for a value or a gap. It
    /// fails only if none is left for it, so that each is met in its order.
    fn keep_in_line(&mut self, id: Id, before: Id, error: &Error) -> bool {
        let Some(receive) = self.receives.get_mut(&id) else { return false };
        let (peer, channel) =
            (receive.head.peer, self.channels.get(receive.head.step, receive.head.key.edge()));
        let in_line =
            channel.is_some_and(|it| it.busy.contains(&peer) && it.queued(peer).next().is_some());
        if in_line && receive.wanted.is_keyed() && receive.taking.is_none() {
            receive.severed.get_or_insert_with(|| Box::new((before, error.clone())));
            return true;
        }
        false
    }

    /// Fails the receives on a key that were kept in line, once nothing is left for them. Says whether any were.
    pub(super) fn fail_severed(&mut self, step: u64, edge: &str, peer: PeerId) -> bool {
        let Some(channel) = self.channels.get(step, edge).filter(|it| !it.busy.contains(&peer))
        else {
            return false;
        };
        let severed = |id| Some((id, self.receives.get_mut(&id)?.severed.take()?.1));
        let severed = Vec::from_iter(channel.waiting.of_peer(peer).map_while(severed));
        let any = !severed.is_empty();
        severed.into_iter().rev().for_each(|(id, error)| self.fail_receive(id, error));
        any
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
