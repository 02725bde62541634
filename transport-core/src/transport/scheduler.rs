//! Keeping bulk work from delaying other threads, without changing anyone's share of the cores.
//!
//! This takes Linux 6.12. With older kernels it does nothing.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// Asks for time slices of this length for the calling thread. One with a shorter slice gets a core
/// sooner when it wakes, and keeps it for less long. A refusal costs only latency.
pub(crate) fn request_slice(slice: Duration) {
    let size = size_of::<libc::sched_attr>();
    // SAFETY: all zeros are a valid `sched_attr`, and both calls stay within its size.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0
            && attributes.sched_policy == libc::SCHED_OTHER as u32
        {
            attributes.sched_runtime = slice.as_nanos() as u64;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

/// Has the kernel check now whether this thread's time slice is used up, so that a waiting thread
/// gets the core. Call it between steps of bulk work.
///
/// The kernel would otherwise check only at its next tick, up to 10 ms away. Unlike a yield, this
/// gives up none of the thread's share. Before Linux 6.12 it has no effect.
pub fn offer_core() {
    // Reading this clock brings the thread's CPU accounting up to date.
    let _ = clock_gettime(ClockId::ThreadCPUTime);
}
