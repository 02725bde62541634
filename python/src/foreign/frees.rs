//! Allocations that we hold, and the frees that are deferred until we release them.
//!
//! A reference to an array does not keep its memory: a resize frees that under every holder. So
//! while we hold it, the framework's function that frees it is replaced by one that comes here.

use std::{
    cell::Cell,
    io,
    sync::{LazyLock, Mutex, MutexGuard, PoisonError},
};

use hashbrown::{HashMap, hash_map::Entry};

#[derive(Default)]
struct Held {
    holds: usize,
    len: usize,
    frees: Vec<Box<dyn FnOnce() + Send>>,
}

/// By the pointer that the framework passes when it frees.
type Table = HashMap<usize, Held>;

/// The capacity that an empty table keeps.
const KEPT: usize = 4096;

/// A forked child inherits the replaced functions, and so needs this table too.
static TABLE: LazyLock<Mutex<Table>> = LazyLock::new(Mutex::default);

#[inline]
fn table() -> MutexGuard<'static, Table> {
    TABLE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Has a fork wait for the table's lock, so that the child does not get it locked.
pub(crate) fn watch_forks() -> io::Result<()> {
    thread_local!(static GUARD: Cell<Option<MutexGuard<'static, Table>>> = const { Cell::new(None) });
    extern "C" fn lock() {
        let _ = GUARD.try_with(|guard| guard.set(Some(table())));
    }
    extern "C" fn unlock() {
        let _ = GUARD.try_with(Cell::take);
    }
    // SAFETY: nothing forks or waits while it holds the lock, and Python never unloads an extension.
    match unsafe { libc::pthread_atfork(Some(lock), Some(unlock), Some(unlock)) } {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(code)),
    }
}

/// Adds a hold on an allocation of `len` bytes.
#[inline]
pub(super) fn hold(key: usize, len: usize) {
    let mut table = table();
    let held = table.entry(key).or_default();
    (held.holds, held.len) = (held.holds + 1, len);
}

/// Ends a hold, and says whether it was the last. That one runs the frees that were deferred.
#[inline]
pub(super) fn release(key: usize) -> bool {
    let mut table = table();
    let Entry::Occupied(mut entry) = table.entry(key) else { return true };
    entry.get_mut().holds -= 1;
    if entry.get().holds > 0 {
        return false;
    }
    let held = entry.remove();
    if table.is_empty() && table.capacity() > 2 * KEPT {
        table.shrink_to(KEPT);
    }
    drop(table);
    held.frees.into_iter().for_each(|free| free());
    true
}

/// The size of an allocation, if it is held.
pub(super) fn held_len(key: usize) -> Option<usize> {
    table().get(&key).map(|held| held.len)
}

/// Runs `free` once the allocation is not held, which may be now. Any thread may call this.
pub(super) fn when_released(key: usize, free: impl FnOnce() + Send + 'static) {
    let mut table = table();
    if let Some(held) = table.get_mut(&key) {
        return held.frees.push(Box::new(free));
    }
    drop(table);
    free();
}
