//! Work that needs the GIL, which the engine's threads never take: releasing Python objects, and
//! logging.
//!
//! Every call into the module releases the objects that the engine has dropped, so a busy program
//! needs no other thread for it. If the program makes no call, the package's daemon thread does it.

use std::{
    mem,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread::{self, Thread},
    time::Duration,
};

use parking_lot::Mutex;
use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::{exit, foreign::Keepalive, fork::PerProcess, logs};

/// How long the daemon thread waits, in case the program's next call does the work.
const DAEMON_DELAY: Duration = Duration::from_millis(20);

#[derive(Default)]
struct State {
    queue: Mutex<SmallVec<[Keepalive; 4]>>,
    any_queued: AtomicBool,
    notified: AtomicBool,
    daemon: OnceLock<Thread>,
}

static STATE: PerProcess<State> = PerProcess::new();

/// Queues `keepalive` to be released. Any thread may call this, under any lock.
#[inline]
pub(crate) fn defer(keepalive: Keepalive) {
    let state = STATE.get();
    state.queue.lock().push(keepalive);
    state.any_queued.store(true, SeqCst);
    wake_daemon();
}

/// Tells the daemon thread that there is work.
#[inline]
pub(crate) fn wake_daemon() {
    let state = STATE.get();
    if !state.notified.load(SeqCst) && !state.notified.swap(true, SeqCst) {
        state.daemon.get().into_iter().for_each(Thread::unpark);
    }
}

/// Releases all that is queued. This may run any Python code.
#[inline]
pub(crate) fn release_queued(py: Python<'_>) {
    let state = STATE.get();
    while state.any_queued.load(SeqCst) && state.any_queued.swap(false, SeqCst) {
        let queue = mem::take(&mut *state.queue.lock());
        exit::guard_thread();
        Keepalive::release(queue, py);
    }
}

/// Calls [`release_queued`] when dropped. Make it the last field of a Python object, or the first
/// variable of a call, so that it drops last.
pub(crate) struct ReleaseOnDrop;

impl Drop for ReleaseOnDrop {
    #[inline]
    fn drop(&mut self) {
        if STATE.get().any_queued.load(SeqCst) {
            Python::try_attach(release_queued);
        }
    }
}

/// Sleeps until there are objects to release or records to log, and releases the objects.
#[pyfunction]
pub(crate) fn wait_for_deferred(py: Python<'_>) {
    let state = STATE.get();
    state.daemon.get_or_init(thread::current);
    py.detach(|| {
        loop {
            while !state.notified.load(SeqCst) {
                thread::park();
            }
            thread::sleep(DAEMON_DELAY);
            state.notified.store(false, SeqCst);
            if state.any_queued.load(SeqCst) || logs::any_records() {
                break;
            }
        }
    });
    release_queued(py);
}
