//! Owning types over libibverbs. Each holds what it was made from, so teardown orders itself.
//!
//! The types are committed in `sys`, and the exported functions are looked up at run time. So a
//! program with this transport builds without the headers, and starts without the library.

mod completions;
mod inline;
mod memory;
mod nic;
mod queue_pair;
mod request;
mod sys;

use std::{
    ffi::{c_char, c_int, c_uint, c_void},
    io,
    ptr::NonNull,
    sync::LazyLock,
};

use libloading::Library;
use parking_lot::Mutex;
use transport_core::{Code, Error, Result};

#[cfg(test)]
pub(crate) use self::nic::Partition;
use self::sys::*;
pub(crate) use self::{
    completions::CompletionQueue,
    memory::{Access, MemoryRegion, Window},
    nic::{Gid, Nic, Port},
    queue_pair::{Capacity, Path, QueueId, QueuePair},
    request::{Request, Segment},
};

macro_rules! functions {
    ($($name:ident: $type:ty,)*) => {
        struct Verbs {
            $($name: $type,)*
            library: Library,
        }

        impl Verbs {
            fn load() -> Result<Self, libloading::Error> {
                // SAFETY: this is the system's verbs library, and the types are its header's.
                unsafe {
                    let library = Library::new("libibverbs.so.1")?;
                    Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)* library })
                }
            }
        }
    };
}

functions! {
    ibv_fork_init: unsafe extern "C" fn() -> c_int,
    ibv_get_device_list: unsafe extern "C" fn(*mut c_int) -> *mut *mut ibv_device,
    ibv_free_device_list: unsafe extern "C" fn(*mut *mut ibv_device),
    ibv_get_device_name: unsafe extern "C" fn(*mut ibv_device) -> *const c_char,
    ibv_open_device: unsafe extern "C" fn(*mut ibv_device) -> *mut ibv_context,
    ibv_close_device: unsafe extern "C" fn(*mut ibv_context) -> c_int,
    ibv_query_device: unsafe extern "C" fn(*mut ibv_context, *mut ibv_device_attr) -> c_int,
    ibv_query_port: unsafe extern "C" fn(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int,
    ibv_query_pkey: unsafe extern "C" fn(*mut ibv_context, u8, c_int, *mut u16) -> c_int,
    _ibv_query_gid_table:
        unsafe extern "C" fn(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize,
    ibv_alloc_pd: unsafe extern "C" fn(*mut ibv_context) -> *mut ibv_pd,
    ibv_dealloc_pd: unsafe extern "C" fn(*mut ibv_pd) -> c_int,
    ibv_reg_mr_iova2:
        unsafe extern "C" fn(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr,
    ibv_dereg_mr: unsafe extern "C" fn(*mut ibv_mr) -> c_int,
    ibv_create_comp_channel: unsafe extern "C" fn(*mut ibv_context) -> *mut ibv_comp_channel,
    ibv_destroy_comp_channel: unsafe extern "C" fn(*mut ibv_comp_channel) -> c_int,
    ibv_create_cq: unsafe extern "C" fn(
        *mut ibv_context,
        c_int,
        *mut c_void,
        *mut ibv_comp_channel,
        c_int,
    ) -> *mut ibv_cq,
    ibv_destroy_cq: unsafe extern "C" fn(*mut ibv_cq) -> c_int,
    ibv_get_cq_event:
        unsafe extern "C" fn(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int,
    ibv_ack_cq_events: unsafe extern "C" fn(*mut ibv_cq, c_uint),
    ibv_create_qp: unsafe extern "C" fn(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp,
    ibv_modify_qp: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int,
    ibv_destroy_qp: unsafe extern "C" fn(*mut ibv_qp) -> c_int,
    ibv_wc_status_str: unsafe extern "C" fn(ibv_wc_status::Type) -> *const c_char,
}

/// The library, which is never unloaded.
fn verbs() -> Result<&'static Verbs> {
    static VERBS: LazyLock<Result<Verbs>> = LazyLock::new(|| {
        Verbs::load().map_err(|cause| {
            Error::new(Code::FailedPrecondition, format!("cannot load libibverbs: {cause}"))
                .with_remedy("install rdma-core 32 or later (Debian: ibverbs-providers)")
        })
    });
    VERBS.as_ref().map_err(Clone::clone)
}

/// What keeps a `fork` from moving this process to new pages while a card goes on with the old.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ForkSafety {
    /// The kernel gives the child copies of pinned pages, as Linux does since 5.13.
    ChildGetsCopies,
    /// libibverbs unmaps from the child every page that a registration touches.
    ChildLosesPages,
}

/// Call this before anything is registered.
pub(crate) fn prepare_for_forks() -> Result<ForkSafety> {
    const IBV_FORK_UNNEEDED: c_int = 2;
    let verbs = verbs()?;
    // SAFETY: that is the function's type. It came with rdma-core 35.
    let status = unsafe {
        let status =
            verbs.library.get::<unsafe extern "C" fn() -> c_int>(b"ibv_is_fork_initialized");
        status.ok().map(|status| status())
    };
    if status == Some(IBV_FORK_UNNEEDED) {
        return Ok(ForkSafety::ChildGetsCopies);
    }
    // It has no lock of its own.
    static CALLING: Mutex<()> = Mutex::new(());
    let _alone = CALLING.lock();
    // SAFETY: it takes no arguments, and may be called again.
    done(unsafe { (verbs.ibv_fork_init)() }).map(|()| ForkSafety::ChildLosesPages).map_err(
        |cause| {
            let why =
                format!("a fork would leave the card with stale pages (ibv_fork_init: {cause})");
            Error::new(Code::FailedPrecondition, why)
                .with_remedy("start the process with RDMAV_FORK_SAFE=1, or use Linux 5.13 or later")
        },
    )
}

/// Whether a card or its driver would refuse the same call again.
pub(crate) fn is_lasting(cause: &io::Error) -> bool {
    use libc::{EACCES, EINVAL, ENOSYS, EOPNOTSUPP, EPROTONOSUPPORT};
    matches!(cause.raw_os_error(), Some(EACCES | EINVAL | ENOSYS | EOPNOTSUPP | EPROTONOSUPPORT))
}

/// Like [`Error::io`], but a lasting refusal is `FailedPrecondition`, which routing does not retry.
pub(crate) fn refusal(doing: impl std::fmt::Display, cause: io::Error) -> Error {
    match is_lasting(&cause) {
        true => Error::new(Code::FailedPrecondition, format!("{doing}: {cause}")),
        false => Error::io(doing, cause),
    }
}

/// The outcome of a verb that returns a new object, or null with `errno` set.
fn made<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

/// The outcome of a verb that returns an error number. Some providers return -1 instead.
fn done(status: c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        number => Err(io::Error::from_raw_os_error(number.abs())),
    }
}
