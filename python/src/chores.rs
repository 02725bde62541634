//! Work that the engine's threads leave for one that is attached to the interpreter.
//!
//! Every call into the module gives back what the engine has let go of, so a busy program needs no
//! other thread for it. A daemon thread of the package does it for a program that makes no call.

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

use crate::{exit, foreign::Loan, fork::PerProcess, logs};

/// How long the daemon thread leaves a chore to the program's own next call.
const PATIENCE: Duration = Duration::from_millis(20);

#[derive(Default)]
struct Chores {
    ended: Mutex<SmallVec<[Loan; 4]>>,
    any_ended: AtomicBool,
    rung: AtomicBool,
    daemon: OnceLock<Thread>,
}

static CHORES: PerProcess<Chores> = PerProcess::new();

/// Has `loan` returned to its lender soon. Any thread may call this, under any lock.
#[inline]
pub(crate) fn defer(loan: Loan) {
    let chores = CHORES.get();
    chores.ended.lock().push(loan);
    chores.any_ended.store(true, SeqCst);
    ring();
}

/// Has the daemon thread look for chores.
#[inline]
pub(crate) fn ring() {
    let chores = CHORES.get();
    if !chores.rung.load(SeqCst) && !chores.rung.swap(true, SeqCst) {
        chores.daemon.get().into_iter().for_each(Thread::unpark);
    }
}

/// Returns the loans that have ended. This may run any Python code.
#[inline]
pub(crate) fn settle(py: Python<'_>) {
    let chores = CHORES.get();
    while chores.any_ended.load(SeqCst) && chores.any_ended.swap(false, SeqCst) {
        let ended = mem::take(&mut *chores.ended.lock());
        exit::guard_thread();
        Loan::repay(ended, py);
    }
}

/// Settles when dropped: the last field of a Python object, or the first variable of a call.
pub(crate) struct Settle;

impl Drop for Settle {
    #[inline]
    fn drop(&mut self) {
        if CHORES.get().any_ended.load(SeqCst) {
            Python::try_attach(settle);
        }
    }
}

/// Sleeps until there are loans to return or records to log, and returns the loans.
#[pyfunction]
pub(crate) fn await_chores(py: Python<'_>) {
    let chores = CHORES.get();
    chores.daemon.get_or_init(thread::current);
    py.detach(|| {
        loop {
            while !chores.rung.load(SeqCst) {
                thread::park();
            }
            thread::sleep(PATIENCE);
            chores.rung.store(false, SeqCst);
            if chores.any_ended.load(SeqCst) || logs::any_records() {
                break;
            }
        }
    });
    settle(py);
}
