//! Values on their way in, and the receives that take them.
//!
//! [`Inbound`] joins five tables, each with private fields: the `receives`, the `arrivals`, the
//! `queues` in which the two wait for each other, the `inboxes`, and the transfers. Its inputs are in
//! `calls`, `offers`, `frames` and `events`.
//! Below those, `matching` pairs receives with values, and `ending` ends both.
//!
//! On one key, one receive at a time takes a value of each peer. Only so can a cancelled receive
//! give its value back to the head of the key while receives still complete in the order in which
//! they were posted. The bytes of the next values are asked for `ahead` all the same.

mod ahead;
mod announcement;
mod any_peer;
mod arrivals;
mod calls;
mod ending;
mod events;
mod frames;
mod inboxes;
mod inline;
mod matching;
mod offers;
mod peer_queue;
mod prefetch;
mod queues;
mod receive;
mod receives;
mod shares;
mod stream;
mod taking;
mod target;
mod turns;

use std::time::Instant;

pub use self::{
    announcement::{Announcement, check_edge},
    inboxes::OfferId,
    target::{ReceiveRequest, Wanted},
};
use self::{
    any_peer::SenderWatch,
    arrivals::{Arrival, Arrivals},
    inboxes::Inboxes,
    matching::PendingMatches,
    queues::KeyQueues,
    receives::Receives,
};
use super::{
    ids::{ArrivalId, ReceiveId},
    operation::Operation,
    outcome::Place,
    transfer::ReceivingTransfers,
};
use crate::{PendingKind, monitor::Stage};

/// A value that no receive is taking: its place, its edge, its size, and when it came.
type Unclaimed<'a> = (Place, &'a str, usize, Instant);

fn unclaimed(arrival: &Arrival) -> Option<Unclaimed<'_>> {
    let edge = arrival.edge().filter(|_| arrival.taker().is_none())?;
    Some((arrival.place(), edge, arrival.nbytes()?, arrival.since()))
}

#[derive(Default)]
pub struct Inbound {
    receives: Receives,
    arrivals: Arrivals,
    queues: KeyQueues,
    transfers: ReceivingTransfers,
    inboxes: Inboxes,
    watch: SenderWatch,
    pending_matches: PendingMatches,
}

impl Inbound {
    /// The number of receives.
    pub fn count(&self) -> usize {
        self.receives.len()
    }

    /// Each receive with what it is, unless it only waits for a link, and the size of its `out`.
    pub fn operations(
        &self,
    ) -> impl Iterator<Item = (&Operation, Option<PendingKind>, Option<usize>)> {
        self.receives.iter().map(|receive| {
            let kind = match receive.wanted() {
                Wanted::Key | Wanted::Any | Wanted::Inbox | Wanted::Offer(_) => {
                    Some(PendingKind::Recv)
                }
                Wanted::Fetch { .. } => Some(PendingKind::Fetch),
                Wanted::Link => None,
            };
            (receive.operation(), kind, receive.target().nbytes())
        })
    }

    pub fn unclaimed(&self) -> impl Iterator<Item = Unclaimed<'_>> {
        self.arrivals.iter().filter_map(unclaimed)
    }

    pub fn receive_ids(&self) -> impl Iterator<Item = ReceiveId> {
        self.receives.ids()
    }

    pub fn arrival_ids(&self) -> impl ExactSizeIterator<Item = ArrivalId> {
        self.arrivals.ids()
    }

    /// One receive, what it is after, how far it has come, and the size of its `out`.
    pub fn inspect_receive(
        &self,
        id: ReceiveId,
    ) -> Option<(&Operation, &Wanted, Stage, Option<usize>)> {
        let receive = self.receives.get(id)?;
        let stage = if receive.is_waiting() { Stage::Waiting } else { Stage::Moving };
        Some((receive.operation(), receive.wanted(), stage, receive.target().nbytes()))
    }

    pub fn inspect_unclaimed(&self, id: ArrivalId) -> Option<Unclaimed<'_>> {
        unclaimed(self.arrivals.get(id)?)
    }

    /// Whether any publisher has yet to confirm a release.
    pub fn is_releasing(&self) -> bool {
        self.receives.iter().any(|receive| receive.wanted().is_release())
    }

    /// Whether a bulk receive from `peer` has already had to start over.
    pub fn has_restarted_transfer(&self, peer: super::PeerId) -> bool {
        !self.receives.of_peer(peer, |it| it.has_restarted()).is_empty()
    }

    /// The number of receives that name `peer`.
    pub fn count_naming(&self, peer: super::PeerId) -> usize {
        self.receives.count_naming(peer)
    }

    /// Whether any receive names `peer`, or is taking its value.
    pub fn needs(&self, peer: super::PeerId) -> bool {
        self.receives.has_any_of(peer)
    }
}

/// What the simulation checks.
#[cfg(test)]
impl Inbound {
    /// The place of the value that this incarnation has announced with this id.
    pub fn place_of(&self, incarnation: u64, send: super::ids::SendId) -> Option<Place> {
        let mut announced = self.arrivals.iter().filter(|it| it.send() == Some(send));
        announced.find(|it| it.place().incarnation == incarnation).map(|it| it.place())
    }

    /// Whether a value of `peer` in `step` has failed a receive from any peer by not fitting it.
    pub fn has_misfit(&self, peer: super::PeerId, step: u64) -> bool {
        self.arrivals
            .iter()
            .any(|it| (it.peer(), it.place().step) == (peer, step) && it.misfit().is_some())
    }

    /// Whether no receive has a value, and no transfer is more than a prefetch.
    pub fn is_idle(&self) -> bool {
        self.transfers.is_idle() && self.receives.iter().all(|it| it.is_waiting())
    }

    pub fn is_empty(&self) -> bool {
        let tables = [self.arrivals.is_empty(), self.queues.is_empty(), self.transfers.is_empty()];
        self.receives.is_empty()
            && self.inboxes.is_empty()
            && self.pending_matches.is_empty()
            && tables == [true; 3]
    }
}
