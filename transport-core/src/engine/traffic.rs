//! Whether a thread is at work for every user of a worker, and so must not block.

use std::{cell::Cell, thread};

thread_local! {
    static IS_MOVING: Cell<bool> = const { Cell::new(false) };
}

/// Marks a caller's thread while it reads or writes a link, or carries out effects. The last
/// reference to anybody's memory may be dropped there.
pub(super) struct MovingTraffic {
    was_moving: bool,
}

impl MovingTraffic {
    #[inline]
    pub(super) fn begin() -> Self {
        Self { was_moving: IS_MOVING.replace(true) }
    }
}

impl Drop for MovingTraffic {
    #[inline]
    fn drop(&mut self) {
        IS_MOVING.set(self.was_moving);
    }
}

/// For an owner of memory whose drop may block: whether that would hold up a worker. It would on the
/// threads of a worker and its backends, and on a caller's while that drives a link.
#[doc(hidden)]
pub fn is_moving_traffic() -> bool {
    IS_MOVING.get() || thread::current().name().is_some_and(|name| name.starts_with("tensorlane"))
}
