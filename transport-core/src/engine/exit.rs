//! Closing the workers that are still open when the process exits, so that their last values arrive.

use std::{
    sync::{Arc, Once, Weak},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{Engine, lifecycle::WIND_DOWN};

/// Each with its process, since a forked child inherits the list and none of the threads.
static WORKERS: Mutex<Vec<(u32, Weak<Engine>)>> = Mutex::new(Vec::new());
/// In such a child the lock may be held for good.
const LOCK_WAIT: Duration = Duration::from_secs(1);

pub(super) fn close_at_exit(engine: &Arc<Engine>) {
    static REGISTERED: Once = Once::new();
    // SAFETY: the handler does not unwind, and the C library runs it before this code is unloaded.
    REGISTERED.call_once(|| _ = unsafe { libc::atexit(close_all) });
    if let Some(mut workers) = WORKERS.try_lock_for(LOCK_WAIT) {
        workers.retain(|(_, worker)| worker.strong_count() > 0);
        workers.push((std::process::id(), Arc::downgrade(engine)));
    }
}

/// The workers' own threads do the work: this one's thread-locals are gone, and it may hold any lock.
extern "C" fn close_all() {
    let Some(workers) = WORKERS.try_lock_for(LOCK_WAIT).map(|it| it.clone()) else { return };
    let ours = workers.iter().filter(|(process, _)| *process == std::process::id());
    let closing =
        ours.filter_map(|(_, worker)| worker.upgrade()).map(|it| (it.ask_to_close(None), it));
    for (deadline, engine) in Vec::from_iter(closing) {
        while !*engine.closed.borrow() && Instant::now() < deadline + 3 * WIND_DOWN {
            std::thread::sleep(Duration::from_millis(1));
        }
        // Dropping it would run its plugins' and drivers' code, which may have been shut down.
        std::mem::forget(engine);
    }
}
