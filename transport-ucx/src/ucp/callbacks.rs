//! The callbacks of a worker. They only record events, so none of them calls back into UCX.

use std::{collections::VecDeque, ffi::c_void, slice};

use transport_core::Error;
use ucx_sys as sys;

use crate::reorder::ReorderBuffer;

/// A piece that the peer wants to send. Give it back to the worker that it came from.
pub(crate) struct Offer {
    pub(super) descriptor: *mut c_void,
    pub(crate) header: Vec<u8>,
    pub(crate) len: usize,
}

/// Where callbacks leave what has happened. UCX calls them only from within our calls.
#[derive(Default)]
pub(super) struct Events {
    /// Whether any message has come, which shows that the two ends have found each other.
    pub(super) has_received: bool,
    pub(super) received: ReorderBuffer,
    pub(super) offers: VecDeque<Offer>,
    pub(super) endpoint_failure: Option<sys::ucs_status_t>,
    pub(super) violation: Option<Error>,
}

/// # Safety
/// Unless `len` is zero, that many bytes must be readable at `start` for `'a`.
pub(super) unsafe fn bytes<'a>(start: *const c_void, len: usize) -> &'a [u8] {
    // SAFETY: by the contract.
    if len == 0 { &[] } else { unsafe { slice::from_raw_parts(start.cast(), len) } }
}

/// # Safety
/// `arrival` must be what UCX passed to a handler.
unsafe fn is_rendezvous(arrival: *const sys::ucp_am_recv_param_t) -> bool {
    // SAFETY: by the contract.
    unsafe { (*arrival).recv_attr & u64::from(sys::UCP_AM_RECV_ATTR_FLAG_RNDV) != 0 }
}

pub(super) unsafe extern "C" fn on_frames(
    events: *mut c_void,
    header: *const c_void,
    header_len: usize,
    data: *mut c_void,
    len: usize,
    arrival: *const sys::ucp_am_recv_param_t,
) -> sys::ucs_status_t {
    // SAFETY: the argument is the worker's `Events`, and UCX lends the header and an eager message's data.
    unsafe {
        let events = &mut *events.cast::<Events>();
        events.has_received = true;
        let inserted = match bytes(header, header_len).try_into() {
            Ok(number) if !is_rendezvous(arrival) => {
                events.received.insert(u32::from_le_bytes(number), bytes(data, len))
            }
            _ => Err(Error::protocol("a malformed active message")),
        };
        if let Err(error) = inserted {
            events.violation = Some(error);
        }
    }
    sys::UCS_OK
}

pub(super) unsafe extern "C" fn on_piece(
    events: *mut c_void,
    header: *const c_void,
    header_len: usize,
    descriptor: *mut c_void,
    len: usize,
    arrival: *const sys::ucp_am_recv_param_t,
) -> sys::ucs_status_t {
    // SAFETY: the argument is the worker's `Events`, and UCX lends the header.
    unsafe {
        let events = &mut *events.cast::<Events>();
        events.has_received = true;
        if !is_rendezvous(arrival) {
            events.violation = Some(Error::protocol("a piece came without a rendezvous"));
            return sys::UCS_OK;
        }
        events.offers.push_back(Offer {
            descriptor,
            header: bytes(header, header_len).to_vec(),
            len,
        });
    }
    sys::UCS_INPROGRESS
}

/// For the message that a worker's role leaves out, which nothing would take from its queue.
pub(super) unsafe extern "C" fn on_wrong_role(
    events: *mut c_void,
    _: *const c_void,
    _: usize,
    _: *mut c_void,
    _: usize,
    _: *const sys::ucp_am_recv_param_t,
) -> sys::ucs_status_t {
    // SAFETY: the argument is the worker's `Events`.
    let events = unsafe { &mut *events.cast::<Events>() };
    events.has_received = true;
    events.violation = Some(Error::protocol("an active message came to the wrong worker"));
    sys::UCS_OK
}

pub(super) unsafe extern "C" fn on_failure(
    events: *mut c_void,
    _: sys::ucp_ep_h,
    status: sys::ucs_status_t,
) {
    // SAFETY: the argument is the worker's `Events`.
    unsafe { (*events.cast::<Events>()).endpoint_failure = Some(status) };
}
