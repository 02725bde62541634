//! The verbs that libibverbs does not export. Its header has them inline, as calls through the
//! provider's table of operations.
//!
//! # Safety
//! Each needs what its manual page asks for: an object that is open, and valid pointers.

use std::{ffi::c_int, io, ptr::NonNull};

use libc::EOPNOTSUPP;

use super::{made, sys::*};

pub(super) unsafe fn ibv_alloc_mw(
    domain: *mut ibv_pd,
    kind: ibv_mw_type::Type,
) -> io::Result<NonNull<ibv_mw>> {
    // SAFETY: the domain is open, and so is its context.
    match unsafe { (*(*domain).context).ops.alloc_mw } {
        // SAFETY: the operation is of the domain's own provider.
        Some(allocate) => made(unsafe { allocate(domain, kind) }),
        None => Err(io::Error::from_raw_os_error(EOPNOTSUPP)),
    }
}

pub(super) unsafe fn ibv_dealloc_mw(window: *mut ibv_mw) -> c_int {
    // SAFETY: the window is open, and so is its context.
    unsafe { (*(*window).context).ops.dealloc_mw.map_or(EOPNOTSUPP, |free| free(window)) }
}

/// How many it has taken, or a negative number.
#[inline]
pub(super) unsafe fn ibv_poll_cq(queue: *mut ibv_cq, most: c_int, room: *mut ibv_wc) -> c_int {
    // SAFETY: the queue is open, and `room` holds `most` entries.
    unsafe { (*(*queue).context).ops.poll_cq.map_or(-EOPNOTSUPP, |poll| poll(queue, most, room)) }
}

#[inline]
pub(super) unsafe fn ibv_req_notify_cq(queue: *mut ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: the queue is open, and so is its context.
    unsafe {
        (*(*queue).context).ops.req_notify_cq.map_or(EOPNOTSUPP, |arm| arm(queue, solicited_only))
    }
}

#[inline]
pub(super) unsafe fn ibv_post_send(
    pair: *mut ibv_qp,
    first: *mut ibv_send_wr,
    refused: &mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the pair is open, and the caller vouches for the list.
    unsafe {
        (*(*pair).context).ops.post_send.map_or(EOPNOTSUPP, |post| post(pair, first, refused))
    }
}

#[inline]
pub(super) unsafe fn ibv_post_recv(
    pair: *mut ibv_qp,
    first: *mut ibv_recv_wr,
    refused: &mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the pair is open, and the caller vouches for the list.
    unsafe {
        (*(*pair).context).ops.post_recv.map_or(EOPNOTSUPP, |post| post(pair, first, refused))
    }
}
