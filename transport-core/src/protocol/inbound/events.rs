//! What happens to transfers and sessions, and the passing of time.

use std::{collections::BTreeSet, time::Instant};

use hashbrown::HashSet;

use super::{Inbound, Wanted, any_peer::check_sender, matching::Rematch};
use crate::{
    Error, Result, Value,
    protocol::{
        Context, PeerId, Progress, TransferId, Work,
        ids::{ArrivalId, ReceiveId},
        transfer::Ended,
    },
};

/// Transfers.
impl Inbound {
    pub fn on_bulk_message(
        &mut self,
        cx: &mut Context,
        peer: PeerId,
        transfer: TransferId,
        message: &[u8],
    ) -> Result<()> {
        self.transfers.on_message(cx, peer, transfer, message)
    }

    pub fn on_progress(&mut self, cx: &mut Context, transfer: TransferId, progress: Progress<'_>) {
        self.transfers.on_progress(cx, transfer, progress);
    }

    pub fn on_confirm(
        &mut self,
        cx: &mut Context,
        peer: PeerId,
        transfer: TransferId,
        checksum: Option<u32>,
    ) -> Result<()> {
        let ended = self.transfers.on_confirm(&mut cx.env, peer, transfer, checksum)?;
        self.on_transfer_ended(cx, ended);
        Ok(())
    }

    /// The task of a transfer has ended.
    pub fn received(
        &mut self,
        cx: &mut Context,
        transfer: TransferId,
        result: Result<Value>,
        work: Work,
    ) {
        let ended = self.transfers.on_ended(cx, transfer, result, work);
        self.on_transfer_ended(cx, ended);
    }

    fn on_transfer_ended(&mut self, cx: &mut Context, ended: Option<Ended>) {
        let Some(Ended { receive: id, outcome, work }) = ended else { return };
        let next = self.receives.get_mut(id).and_then(|it| it.on_transfer_ended(cx, outcome, work));
        self.step(cx, id, next);
        self.match_pending(cx);
    }

    /// Ends the transfers whose tasks will never report.
    pub fn abandon_tasks(&mut self, cx: &mut Context, error: &Error) {
        // The end of a transfer may start a task that erases what it wrote.
        for _ in 0..2 {
            for transfer in self.transfers.tasks() {
                self.received(cx, transfer, Err(error.clone()), Work::default());
            }
        }
    }
}

/// Sessions and time.
impl Inbound {
    fn receiving_from(&self, peer: PeerId) -> Vec<ReceiveId> {
        self.receives.of_peer(peer, |it| it.sender().is_some())
    }

    /// Transfers that have waited for a link start now.
    pub fn on_linked(&mut self, cx: &mut Context, peer: PeerId) {
        self.transfers.on_linked(cx, peer);
        self.receiving_from(peer).into_iter().for_each(|id| self.step(cx, id, None));
        self.match_pending(cx);
    }

    pub fn on_unlinked(&mut self, cx: &mut Context, peer: PeerId, cause: &Error) {
        for id in self.receiving_from(peer) {
            let receive = self.receives.get_mut(id);
            let next = receive.and_then(|it| it.on_unlinked(cx, &mut self.transfers, cause));
            self.step(cx, id, next);
        }
        self.match_pending(cx);
    }

    /// Values that have fully arrived stay, the others leave gaps, and the receives that were bound
    /// to the session fail.
    pub fn on_session_ended(&mut self, cx: &mut Context, peer: PeerId, error: &Error) {
        let incomplete = self.arrivals.orphan(peer);
        let bound = self.receives.of_peer(peer, |it| {
            let operation = it.operation();
            operation.peer() == Some(peer)
                && it.is_waiting()
                && cx.peers.is_bound(peer, operation.id())
        });
        let before = cx.env.new_id();
        for id in bound {
            if !self.keep_in_queue(id, (peer, before), error) {
                self.fail_receive(cx, id, error.clone());
            }
        }
        incomplete.into_iter().for_each(|id| self.lose_arrival(cx, id, error.clone()));
        self.match_pending(cx);
        self.receives.shrink(peer);
    }

    /// A receive that is behind another may be in line for a value or a gap. It stays, and fails only
    /// if none is left for it, so that each is met in its order.
    fn keep_in_queue(
        &mut self,
        id: ReceiveId,
        (peer, before): (PeerId, ArrivalId),
        error: &Error,
    ) -> bool {
        let receive = self.receives.get_mut(id);
        let Some(receive) = receive.filter(|it| it.wanted().is_keyed() && it.is_idle()) else {
            return false;
        };
        let (step, edge) = (receive.operation().step(), receive.operation().key().edge());
        let stays = self.queues.get(step, edge).is_some_and(|it| it.queued(peer).next().is_some());
        if stays {
            self.pending_matches.push(Rematch::Edge((peer, step, edge.into())));
            receive.sever(before, error);
        }
        stays
    }

    /// Takes out of `unused` those that still have a value here, and forgets the gaps of the rest.
    pub fn forget_peers(&mut self, cx: &mut Context, unused: &mut HashSet<PeerId>) {
        for arrival in self.arrivals.iter().filter(|it| !it.is_gap() || it.taker().is_some()) {
            unused.remove(&arrival.peer());
        }
        for &peer in unused.iter() {
            self.receives.shrink(peer);
            self.inboxes.forget_peer(peer);
        }
        let gaps = self.arrivals.ids_where(|it| unused.contains(&it.peer()));
        let reason = Error::unavailable("the peer was forgotten");
        self.fail_and_discard(cx, (Vec::new(), &reason), (gaps, &reason));
    }

    /// Finds senders that have stalled, takes receives from any peer away from them, and says when to
    /// call again.
    pub fn tick(&mut self, cx: &mut Context) -> Option<Instant> {
        let (takers, passed_over) = self.watch.take_due(cx.env.now());
        let (mut pinged, mut accepted) = (HashSet::new(), BTreeSet::new());
        for id in takers {
            let Some(receive) = self.receives.get_mut(id) else { continue };
            let Some(sender) = receive.sender() else { continue };
            self.watch.watch(&mut cx.env, id);
            if let Wanted::Offer(_) = receive.wanted() {
                accepted.insert(sender);
                continue;
            }
            let (step, key) = (receive.operation().step(), receive.operation().key().clone());
            let Some(queue) = self.queues.get(step, key.edge()) else { continue };
            let others = || queue.heads().map(|(peer, _)| peer).filter(|peer| *peer != sender);
            // The senders on a key are pinged once, however many receives they hold up.
            let unpinged = || pinged.insert((step, Box::<str>::from(key.edge()))).then(others);
            if others().next().is_some()
                && check_sender(cx, sender, unpinged)
                && receive.preempt(cx, &mut self.transfers)
            {
                cx.peers.session(sender).into_iter().for_each(|it| it.record_preempted());
                self.step(cx, id, None);
            }
        }
        // An accept keeps its value. The answers only decide whose are offered next.
        let unsent = self.inboxes.heads().filter(|(_, value)| !self.arrivals[*value].is_held());
        let mut others = Some(unsent.map(|(peer, _)| peer));
        for sender in accepted {
            check_sender(cx, sender, || others.take());
        }
        drop(others);
        self.inboxes.unblock();
        passed_over.into_iter().for_each(|edge| self.pending_matches.push(Rematch::Edge(edge)));
        self.match_pending(cx);
        self.watch.next_tick()
    }
}
