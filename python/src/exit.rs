//! Daemon threads that are inside this module when the interpreter ends.
//!
//! Older versions of Python end a daemon thread with `pthread_exit` when it next asks for the
//! interpreter's lock. That unwinds its stack, and unwinding through Rust aborts the process. Newer
//! versions leave the thread asleep instead, and so does a thread that has called [`guard_thread`].

use std::{
    cell::{Cell, UnsafeCell},
    ffi::c_void,
    ptr,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

use pyo3::ffi;

static EXITING: AtomicBool = AtomicBool::new(false);

/// Room for the C library's record of a cleanup handler, which is four words.
type Record = [usize; 8];

unsafe extern "C" {
    /// What the macro `pthread_cleanup_push` calls, in glibc and in musl.
    fn _pthread_cleanup_push(
        record: *mut Record,
        handler: extern "C" fn(*mut c_void),
        argument: *mut c_void,
    );
}

pub(crate) fn begin() {
    EXITING.store(true, SeqCst);
}

/// Call this before anything that may run Python code. It lasts for the life of the thread.
#[inline]
pub(crate) fn guard_thread() {
    thread_local!(static GUARDED: Cell<bool> = const { Cell::new(false) });
    if !GUARDED.replace(true) {
        install();
    }
}

#[cold]
fn install() {
    // glibc runs a handler once the unwinder has left the frame that holds its record. It takes a
    // record that lies outside the stack to have been left already, and so runs the handler before
    // any frame is unwound. Hence the box: thread-local storage itself may be part of the stack.
    thread_local!(static RECORD: Box<UnsafeCell<Record>> = Box::default());
    if let Ok(record) = RECORD.try_with(|record| record.get()) {
        // SAFETY: the record lives until the thread has run its handlers, and only the C library
        // uses it.
        unsafe { _pthread_cleanup_push(record, sleep_at_exit, ptr::null_mut()) }
    }
}

extern "C" fn sleep_at_exit(_: *mut c_void) {
    // SAFETY: this only reads a flag, and may be called at any time.
    if EXITING.load(SeqCst) || unsafe { ffi::Py_IsInitialized() } == 0 {
        loop {
            // SAFETY: it has no preconditions.
            unsafe { libc::pause() };
        }
    }
}
