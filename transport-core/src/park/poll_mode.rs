//! Who is listening on a link: its callers, or its task.
//!
//! While callers spin with success, the task is *periodic*: it leaves the link disarmed, and polls
//! it on a timer. A caller that parks, or a period with no caller, has it arm the link again.

use std::sync::atomic::Ordering::Relaxed;

use super::sync::AtomicBool;

#[derive(Default)]
pub(crate) struct PollMode {
    /// Whether a caller has spun with success since the task last looked.
    spin_hit: AtomicBool,
    periodic: AtomicBool,
    /// Whether frames are held back, to share a write with later ones.
    held_back: AtomicBool,
}

impl PollMode {
    /// A caller has found its result by spinning, and will probably be back.
    #[inline]
    pub(crate) fn record_spin_hit(&self) {
        self.spin_hit.store(true, Relaxed);
    }

    pub(crate) fn has_spin_hit(&self) -> bool {
        self.spin_hit.load(Relaxed)
    }

    /// A caller is about to park. Says whether the task has to be woken to listen for it. If this
    /// misses a task that is just becoming periodic, the caller waits for one period.
    pub(crate) fn record_parking(&self) -> bool {
        self.spin_hit.store(false, Relaxed);
        self.is_periodic()
    }

    /// Starts a turn of the task, which must then flush. Says whether it is periodic in this turn, and
    /// whether it was in the last.
    pub(crate) fn begin_turn(&self) -> (bool, bool) {
        let periodic = self.spin_hit.swap(false, Relaxed);
        (periodic, self.periodic.swap(periodic, Relaxed))
    }

    /// The task has had its last turn.
    pub(crate) fn end(&self) {
        self.periodic.store(false, Relaxed);
    }

    #[inline]
    pub(crate) fn is_periodic(&self) -> bool {
        self.periodic.load(Relaxed)
    }

    /// Decides whether new frames are held back. Call it under the lock that flushing takes.
    #[inline]
    pub(crate) fn holds_back(&self, urgent: bool) -> bool {
        let hold_back = !urgent && self.is_periodic();
        self.held_back.store(hold_back, Relaxed);
        hold_back
    }

    /// The link is full. If `is_polled`, no wake-up has been arranged for that.
    pub(crate) fn hold_back_the_rest(&self, is_polled: bool) {
        self.held_back.store(is_polled, Relaxed);
    }

    #[inline]
    pub(crate) fn has_held_back(&self) -> bool {
        self.held_back.load(Relaxed)
    }
}
