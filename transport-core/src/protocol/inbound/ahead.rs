//! Asking for bytes before their turn, so that a key's values follow each other without a pause.
//!
//! A receive that waits alone tells its sender, who then streams the next value unasked. Behind a
//! receive that is taking a value, those that are next in line ask for theirs. Neither pairs a receive
//! with a value: if another takes that, or none, bytes that nothing wants are skipped.

use super::{Inbound, Wanted, arrivals::Arrival};
use crate::protocol::{Context, PeerId};

/// The values of one key that are asked for ahead.
const WINDOW: usize = 16;

impl Inbound {
    /// Asks `peer` for whatever the receives that wait on this key are likely to take.
    pub(super) fn ask_ahead(&mut self, cx: &mut Context, peer: PeerId, step: u64, edge: &str) {
        let Some(queue) = self.queues.get(step, edge) else { return };
        if let Some(current) = queue.taken_from(peer) {
            // Behind a transfer, bytes would come before anything could take them.
            if !self.arrivals.get(current).is_some_and(Arrival::comes_with_frames) {
                return;
            }
            let in_line = queue.waiters(Some(peer)).zip(queue.queued(peer)).take(WINDOW);
            for (receive, arrival) in in_line {
                let Some(arrival) = self.arrivals.get_mut(arrival) else { break };
                if !arrival.comes_with_frames() && self.receives[receive].target().can_stream() {
                    arrival.ask_ahead(cx);
                }
                if !arrival.comes_with_frames() {
                    break;
                }
            }
        } else if let Some((Some(_), id)) = queue.next_waiter(peer)
            && queue.queued(peer).next().is_none()
            && let Some(receive) = self.receives.get_mut(id)
            && matches!(receive.wanted(), Wanted::Key)
            && !receive.tell_sender(cx)
            && self.transfers.can_prefetch()
        {
            receive.prefetch(cx, &mut self.transfers);
        }
    }
}
