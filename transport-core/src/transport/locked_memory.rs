//! The locked-memory budget: how much host memory this process may pin, and how much it has.

use std::{
    fmt::Display,
    fs,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};

use crate::{Code, Error};

/// The kernel's limit is for the process, so one count serves all workers and all transports.
static TOTAL: AtomicUsize = AtomicUsize::new(0);

/// Bytes of host memory that count against this process's limit on locked memory, until this drops.
///
/// A [`RegistrationCache`](super::RegistrationCache) keeps this count for all that it registers. A
/// plugin in a library of its own has its own copy of this crate, and so its own count.
#[derive(Debug)]
#[must_use = "the bytes stop counting when this drops"]
pub struct LockedMemory(usize);

impl LockedMemory {
    /// Counts `len` bytes that the caller has pinned. It refuses nothing.
    pub fn new(len: usize) -> Self {
        TOTAL.fetch_add(len, Relaxed);
        Self(len)
    }

    /// The bytes that count now. What a library pins for its own use is not among them.
    pub fn total() -> usize {
        TOTAL.load(Relaxed)
    }

    /// `RLIMIT_MEMLOCK` in bytes, or `None` if it is unlimited or this process is exempt from it.
    /// This reads files in `/proc`, so keep the result.
    pub fn limit() -> Option<usize> {
        getrlimit(Resource::Memlock).current.filter(|_| !is_exempt())?.try_into().ok()
    }

    /// Whether `RLIMIT_MEMLOCK` is set, even if this process is exempt. It costs one system call.
    pub fn may_be_limited() -> bool {
        getrlimit(Resource::Memlock).current.is_some()
    }

    /// Blocks until no other caller holds the result. Under a limit, hold it while you pin memory.
    /// Then a transport that unpins memory in order to pin other memory cannot lose that room.
    #[must_use = "the lock is released when this drops"]
    pub fn pinning_lock() -> impl Sized {
        static PINNING: Mutex<()> = Mutex::new(());
        PINNING.lock()
    }

    /// The `ResourceExhausted` error for `len` bytes that could not be pinned. If there is a limit,
    /// it gives that, and how to raise it.
    pub fn error(len: usize, cause: impl Display) -> Error {
        let why = format!("cannot register {len} bytes: {cause}");
        match Self::limit() {
            Some(limit) => Error::new(
                Code::ResourceExhausted,
                format!("{why} (locked memory is limited to {limit})"),
            )
            .with_remedy("run `ulimit -l unlimited`, or give the container CAP_IPC_LOCK"),
            None => Error::new(Code::ResourceExhausted, why),
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.0
    }
}

impl Drop for LockedMemory {
    fn drop(&mut self) {
        TOTAL.fetch_sub(self.0, Relaxed);
    }
}

fn is_exempt() -> bool {
    let read = |name| fs::read_to_string(format!("/proc/self/{name}")).unwrap_or_default();
    has_ipc_lock(&read("status"), &read("uid_map"))
}

/// `CAP_IPC_LOCK` lifts the limit, but not from inside a user namespace.
fn has_ipc_lock(status: &str, uid_map: &str) -> bool {
    const CAP_IPC_LOCK: u64 = 1 << 14;
    let held = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let held = held.and_then(|bits| u64::from_str_radix(bits.trim(), 16).ok()).unwrap_or(0);
    held & CAP_IPC_LOCK != 0 && uid_map.split_whitespace().eq(["0", "0", "4294967295"])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_capability_outside_a_user_namespace_lifts_the_limit() {
        let (with, without) = ("CapEff:\t0000000000004000\n", "CapEff:\t00000000a80425fb\n");
        let (host, container) = ("   0   0 4294967295\n", "   0   100000   65536\n");
        assert!(has_ipc_lock(with, host));
        assert!(!has_ipc_lock(with, container) && !has_ipc_lock(without, host));
        assert!(!has_ipc_lock("", ""));
    }
}
