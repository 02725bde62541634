//! What a forked child may do with its parent's state: nothing.
//!
//! The child has the parent's sockets and rings but none of its threads. A frame written there would
//! corrupt the parent's link, and a lock may have been copied while it was held.

use std::{
    io,
    mem::ManuallyDrop,
    ptr,
    sync::atomic::{AtomicPtr, AtomicU32, Ordering},
};

use tensorlane::{Code, Error, Result};

use crate::exit;

/// How many forks lie between the process that imported the module and this one.
static FORKS: AtomicU32 = AtomicU32::new(0);

#[inline]
fn forks() -> u32 {
    FORKS.load(Ordering::Relaxed)
}

pub(crate) fn watch() -> io::Result<()> {
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Ordering::Relaxed);
    }
    // SAFETY: the handler only changes an atomic, and Python never unloads an extension.
    match unsafe { libc::pthread_atfork(None, None, Some(in_child)) } {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(code)),
    }
}

/// A value that belongs to the process that made it. A child leaks it.
///
/// Every method and destructor of the module's classes starts with one, so this is also where their
/// threads are [guarded](exit::guard_thread).
pub(crate) struct Owned<T> {
    value: ManuallyDrop<T>,
    forks: u32,
}

impl<T> Owned<T> {
    #[inline]
    pub(crate) fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), forks: forks() }
    }

    #[inline]
    pub(crate) fn get(&self) -> Result<&T> {
        exit::guard_thread();
        if self.forks == forks() { Ok(&self.value) } else { Err(inherited()) }
    }

    /// For what only reads memory. A clone is safe too: the leaked original outlives it.
    #[inline]
    pub(crate) fn peek(&self) -> &T {
        exit::guard_thread();
        &self.value
    }
}

#[cold]
fn inherited() -> Error {
    Error::new(Code::FailedPrecondition, "the worker belongs to the process that forked this one")
        .with_remedy("make a new Worker in this process")
}

impl<T> Drop for Owned<T> {
    #[inline]
    fn drop(&mut self) {
        exit::guard_thread();
        if self.forks == forks() {
            // SAFETY: the value is not used again.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}

/// A static that a forked child does not inherit: it gets a new default value.
pub(crate) struct PerProcess<T>(AtomicPtr<(u32, T)>);

impl<T: Default + Sync> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    #[inline]
    pub(crate) fn get(&'static self) -> &'static T {
        loop {
            let current = self.0.load(Ordering::Acquire);
            // SAFETY: it is null or a box that is never freed.
            match unsafe { current.as_ref() } {
                Some((made, value)) if *made == forks() => return value,
                _ => self.replace(current),
            }
        }
    }

    #[cold]
    fn replace(&self, stale: *mut (u32, T)) {
        // A thread that loses the race leaks one empty value.
        let fresh = Box::into_raw(Box::new((forks(), T::default())));
        let _ = self.0.compare_exchange(stale, fresh, Ordering::Release, Ordering::Relaxed);
    }
}
