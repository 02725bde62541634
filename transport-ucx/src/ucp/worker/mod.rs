//! A UCP worker with one endpoint.
//!
//! UCX cannot cancel a request, and freeing one leaves it running. So the worker owns the memory of
//! every request until that has completed, and dropping the worker is the only other way out.

mod sockets;
#[cfg(test)]
mod tests;

use std::{
    ffi::c_void,
    os::fd::{BorrowedFd, OwnedFd},
    ptr::{self, NonNull},
    sync::Arc,
    time::{Duration, Instant},
};

use transport_core::{Code, Error, Result};
use ucx_sys as sys;

use super::{
    Context, Lane, Memory, Offer,
    callbacks::{Events, bytes, on_failure, on_frames, on_piece, on_wrong_role},
    library::unless_exiting,
    log, printed,
};
use crate::reorder::ReorderBuffer;

/// The ids of the two active messages.
const FRAMES: u32 = 0;
const PIECE: u32 = 1;
/// From this long after it began, closing no longer waits for requests that need the peer.
const DRAIN: Duration = Duration::from_millis(200);
/// The rounds of progress in a row that show a worker to have no work left. One is too few: UCX
/// passes over a callback in the round in which it removes another.
const IDLE_ROUNDS: usize = 8;

/// Which of the two active messages a worker takes. The other one breaks it.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    Frames,
    Bulk,
}

struct Request {
    /// Null if it completed at once.
    handle: *mut c_void,
    tag: u64,
    memory: Memory,
    _header: Vec<u8>,
}

pub(crate) struct Worker {
    context: Arc<Context>,
    handle: sys::ucp_worker_h,
    endpoint: Option<NonNull<sys::ucp_ep>>,
    events: NonNull<Events>,
    requests: Vec<Request>,
    /// UCX 1.13 aborts the process if an endpoint is closed while its request to connect waits on
    /// a lane that has another job. Only its keepalive, which is off by default, makes such a lane.
    aborts_on_early_close: bool,
    /// Whether messages go over TCP. If a connection breaks while UCX's TCP sends from the caller's
    /// memory, it completes that request twice, and crashes. So it gets host memory only packed.
    over_tcp: bool,
}

// SAFETY: in UCX's serialized mode, any thread may use it, one at a time.
unsafe impl Send for Worker {}

impl Worker {
    /// A new worker, with the address by which a peer connects to it. This opens UCX's listeners.
    pub(crate) fn new(context: Arc<Context>, role: Role) -> Result<(Self, Vec<u8>)> {
        let (library, mut handle) = (context.library, ptr::null_mut());
        let (ucp, thread_mode) = (&library.ucp, sys::UCS_THREAD_MODE_SERIALIZED);
        let field_mask = sys::UCP_WORKER_PARAM_FIELD_THREAD_MODE.into();
        let parameters = sys::ucp_worker_params_t { field_mask, thread_mode, ..Default::default() };
        // SAFETY: the mask names the fields that are set.
        library.call("create a worker", || unsafe {
            ucp.ucp_worker_create(context.handle, &parameters, &mut handle)
        })?;
        let events = NonNull::from(Box::leak(Box::default()));
        let worker = Self {
            context,
            handle,
            endpoint: None,
            events,
            requests: Vec::new(),
            aborts_on_early_close: false,
            over_tcp: false,
        };

        let fields = sys::UCP_AM_HANDLER_PARAM_FIELD_ID
            | sys::UCP_AM_HANDLER_PARAM_FIELD_FLAGS
            | sys::UCP_AM_HANDLER_PARAM_FIELD_CB
            | sys::UCP_AM_HANDLER_PARAM_FIELD_ARG;
        let callbacks: [sys::ucp_am_recv_callback_t; 2] = match role {
            Role::Frames => [Some(on_frames), Some(on_wrong_role)],
            Role::Bulk => [Some(on_wrong_role), Some(on_piece)],
        };
        for (id, cb) in [FRAMES, PIECE].into_iter().zip(callbacks) {
            let handler = sys::ucp_am_handler_param_t {
                field_mask: fields.into(),
                id,
                flags: sys::UCP_AM_FLAG_WHOLE_MSG,
                cb,
                arg: events.as_ptr().cast(),
            };
            // SAFETY: `events` outlives the worker.
            library.call("set a handler", || unsafe {
                ucp.ucp_worker_set_am_recv_handler(handle, &handler)
            })?;
        }

        let fields = sys::UCP_WORKER_ATTR_FIELD_THREAD_MODE | sys::UCP_WORKER_ATTR_FIELD_ADDRESS;
        let mut found = sys::ucp_worker_attr_t { field_mask: fields.into(), ..Default::default() };
        // SAFETY: it fills the fields that the mask names.
        library.call("query a worker", || unsafe { ucp.ucp_worker_query(handle, &mut found) })?;
        // SAFETY: the address is that long, and ours to release.
        let address = unsafe {
            let address = bytes(found.address.cast(), found.address_length).to_vec();
            ucp.ucp_worker_release_address(handle, found.address);
            address
        };
        if found.thread_mode == sys::UCS_THREAD_MODE_SINGLE {
            let error = Error::new(Code::FailedPrecondition, "this UCX ties workers to one thread");
            return Err(error.with_remedy("use a UCX that was built with --enable-mt"));
        }
        Ok((worker, address))
    }

    /// Creates the endpoint, in peer-failure mode. UCX trusts `address`, so it must come from an
    /// authenticated peer.
    pub(crate) fn connect(&mut self, address: &[u8]) -> Result<Vec<Lane>> {
        assert!(self.endpoint.is_none());
        if address.is_empty() {
            return Err(Error::protocol("an empty UCX address"));
        }
        let fields = sys::UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
            | sys::UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
            | sys::UCP_EP_PARAM_FIELD_ERR_HANDLER;
        let parameters = sys::ucp_ep_params_t {
            field_mask: fields.into(),
            address: address.as_ptr().cast(),
            err_mode: sys::UCP_ERR_HANDLING_MODE_PEER,
            err_handler: sys::ucp_err_handler_t {
                cb: Some(on_failure),
                arg: self.events.as_ptr().cast(),
            },
            ..Default::default()
        };
        let (ucp, mut endpoint) = (self.ucp(), ptr::null_mut());
        // SAFETY: the mask names the fields that are set, and `events` outlives the endpoint.
        self.context.library.call("reach the peer", || unsafe {
            ucp.ucp_ep_create(self.handle, &parameters, &mut endpoint)
        })?;
        self.endpoint = NonNull::new(endpoint);
        // SAFETY: the endpoint and the stream are live.
        let text = printed(|to| log::quietly(|| unsafe { ucp.ucp_ep_print_info(endpoint, to) }))?;
        let lanes = Vec::from_iter(text.lines().filter_map(Lane::parse));
        self.aborts_on_early_close = self.context.library.version < [1, 14, 0]
            && lanes.iter().any(|lane| lane.wires_up && !lane.carries_messages);
        self.over_tcp = Lane::any_over_tcp(&lanes);
        Ok(lanes)
    }

    fn ucp(&self) -> &'static sys::Ucp {
        &self.context.library.ucp
    }

    fn events(&mut self) -> &mut Events {
        // SAFETY: callbacks run only within calls that borrow `self` too.
        unsafe { self.events.as_mut() }
    }

    fn endpoint(&self) -> Result<sys::ucp_ep_h> {
        self.endpoint.map(NonNull::as_ptr).ok_or_else(|| Error::unavailable("UCX has no endpoint"))
    }

    pub(crate) fn received(&mut self) -> &mut ReorderBuffer {
        &mut self.events().received
    }

    /// Fails once the endpoint has.
    #[inline]
    pub(crate) fn check(&mut self) -> Result<()> {
        match self.events() {
            Events { violation: Some(error), .. } => Err(error.clone()),
            &mut Events { endpoint_failure: Some(status), .. } => {
                Err(self.context.library.error("keep the connection", status))
            }
            _ => Ok(()),
        }
    }

    /// Says whether anything happened.
    #[inline]
    pub(crate) fn progress(&mut self) -> bool {
        // SAFETY: the worker is live, and borrowed.
        log::quietly(|| unsafe { self.ucp().ucp_worker_progress(self.handle) }) > 0
    }

    /// Asks for the [descriptor](Self::descriptor) to signal the next event. `false` means that
    /// UCX has work left, or has just done some, so that no signal may come.
    pub(crate) fn arm(&mut self) -> Result<bool> {
        // SAFETY: as in `progress`.
        match log::quietly(|| unsafe { self.ucp().ucp_worker_arm(self.handle) }) {
            // Not every device signals a completion that came just before it was armed.
            sys::UCS_OK => Ok(!self.progress()),
            sys::UCS_ERR_BUSY => Ok(false),
            status => Err(self.context.library.error("wait for events", status)),
        }
    }

    pub(crate) fn descriptor(&mut self) -> Result<OwnedFd> {
        let descriptor = self.epoll()?.try_clone_to_owned();
        descriptor.map_err(|cause| Error::io("cannot watch UCX", cause))
    }

    fn epoll(&mut self) -> Result<BorrowedFd<'_>> {
        let mut raw = -1;
        // SAFETY: as in `progress`.
        self.context.library.call("give its event descriptor", || unsafe {
            self.ucp().ucp_worker_get_efd(self.handle, &mut raw)
        })?;
        // SAFETY: it is open for as long as the worker is.
        Ok(unsafe { BorrowedFd::borrow_raw(raw) })
    }

    /// Sends `frames` to the peer's [`ReorderBuffer`] as its message `number`. `false` means that a copy
    /// has become a request, with its length as the tag.
    #[inline]
    pub(crate) fn send_frames(&mut self, number: u32, frames: &[u8]) -> Result<bool> {
        let (header, endpoint) = (number.to_le_bytes(), self.endpoint()?);
        let parameters = sys::ucp_request_param_t {
            op_attr_mask: sys::UCP_OP_ATTR_FIELD_FLAGS | sys::UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL,
            flags: sys::UCP_AM_SEND_FLAG_EAGER,
            ..Default::default()
        };
        let (head, body) = (header.as_ptr().cast(), frames.as_ptr().cast());
        // SAFETY: with that flag, it has either finished with both buffers or refused.
        let refusal = log::quietly(|| unsafe {
            self.ucp().ucp_am_send_nbx(endpoint, FRAMES, head, 4, body, frames.len(), &parameters)
        });
        if refusal.is_null() {
            return Ok(true);
        }
        let copy = match self.over_tcp {
            true => Memory::packed_copy(frames)?,
            false => Memory::owned(frames.to_vec()),
        };
        let flags = sys::UCP_AM_SEND_FLAG_EAGER;
        self.send((FRAMES, flags), frames.len() as u64, header.to_vec(), copy).map(|()| false)
    }

    /// Makes an [`Offer`] of `memory` to the peer. If that fails, nothing reaches the peer.
    pub(crate) fn send_piece(
        &mut self,
        tag: u64,
        header: Vec<u8>,
        mut memory: Memory,
    ) -> Result<()> {
        if self.over_tcp && memory.is_direct() && !memory.is_on_device() {
            return Err(Error::new(Code::FailedPrecondition, "UCX's TCP needs packed memory"));
        }
        memory.ensure_handle(&self.context)?;
        self.send((PIECE, sys::UCP_AM_SEND_FLAG_RNDV), tag, header, memory)
    }

    fn send(&mut self, kind: (u32, u32), tag: u64, header: Vec<u8>, memory: Memory) -> Result<()> {
        let (buffer, count, mut parameters) = memory.describe(self.context.packed.unwrap_or(0));
        parameters.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_FLAGS;
        parameters.flags = kind.1;
        let (endpoint, head, len) = (self.endpoint()?, header.as_ptr().cast(), header.len());
        // SAFETY: the header and the memory are kept with the request.
        let handle = log::quietly(|| unsafe {
            self.ucp().ucp_am_send_nbx(endpoint, kind.0, head, len, buffer, count, &parameters)
        });
        self.keep("send", Request { handle, tag, memory, _header: header })
    }

    pub(crate) fn next_offer(&mut self) -> Option<Offer> {
        self.events().offers.pop_front()
    }

    /// Receives an offer into `memory`, which must be a destination of its length.
    pub(crate) fn accept(&mut self, offer: Offer, tag: u64, mut memory: Memory) -> Result<()> {
        assert!(memory.takes(offer.len));
        if let Err(error) = memory.ensure_handle(&self.context) {
            self.decline(offer);
            return Err(error);
        }
        let _pinning = memory.make_room();
        let (buffer, count, parameters) = memory.describe(self.context.packed.unwrap_or(0));
        let (ucp, descriptor) = (self.ucp(), offer.descriptor);
        // SAFETY: the offer is used up, and the memory is kept with the request.
        let handle = log::quietly(|| unsafe {
            ucp.ucp_am_recv_data_nbx(self.handle, descriptor, buffer, count, &parameters)
        });
        self.keep("receive", Request { handle, tag, memory, _header: Vec::new() })
    }

    /// Completes the peer's request without taking its bytes.
    pub(crate) fn decline(&mut self, offer: Offer) {
        // SAFETY: the offer is used up.
        log::quietly(|| unsafe { self.ucp().ucp_am_data_release(self.handle, offer.descriptor) });
    }

    fn keep(&mut self, doing: &str, request: Request) -> Result<()> {
        // The last hundred addresses stand for errors.
        let status = request.handle.addr() as isize;
        if (isize::from(sys::UCS_ERR_LAST)..0).contains(&status) {
            return Err(self.context.library.error(doing, status as sys::ucs_status_t));
        }
        self.requests.push(request);
        Ok(())
    }

    /// Whether any request has yet to be [reaped](Self::reap).
    #[inline]
    pub(crate) fn is_busy(&self) -> bool {
        !self.requests.is_empty()
    }

    /// Lets go of the memory of the requests that have completed, and reports each by its tag.
    #[inline]
    pub(crate) fn reap(&mut self, mut report: impl FnMut(u64, Result<()>)) {
        let library = self.context.library;
        self.requests.retain(|&Request { handle, tag, .. }| {
            let mut status = sys::UCS_OK;
            if !handle.is_null() {
                // SAFETY: the request is live until it is freed, and then forgotten.
                unsafe {
                    status = library.ucp.ucp_request_check_status(handle);
                    if status == sys::UCS_INPROGRESS {
                        return true;
                    }
                    library.ucp.ucp_request_free(handle);
                }
            }
            let failed = status != sys::UCS_OK;
            report(tag, if failed { Err(library.error("move data", status)) } else { Ok(()) });
            false
        });
    }

    /// Lets go of the memory of a request now, if that is [packed](Memory::packed).
    pub(crate) fn revoke(&mut self, tag: u64) {
        self.requests.iter().filter(|it| it.tag == tag).for_each(|it| it.memory.revoke());
    }

    fn close(&mut self) {
        let (ucp, started) = (self.ucp(), Instant::now());
        self.requests.iter().for_each(|request| request.memory.revoke());
        if let Ok(epoll) = self.epoll() {
            sockets::stop_sending(epoll);
        }
        if let Some(endpoint) = self.endpoint.take() {
            let force = sys::ucp_request_param_t {
                op_attr_mask: sys::UCP_OP_ATTR_FIELD_FLAGS,
                flags: sys::UCP_EP_CLOSE_FLAG_FORCE,
                ..Default::default()
            };
            // SAFETY: the endpoint is not used again.
            let handle = unsafe { ucp.ucp_ep_close_nbx(endpoint.as_ptr(), &force) };
            let memory = Memory::owned(Vec::new());
            let _ = self.keep("close", Request { handle, tag: 0, memory, _header: Vec::new() });
        }
        loop {
            let worked = (0..IDLE_ROUNDS).any(|_| self.progress());
            self.reap(|_, _| {});
            // With the endpoint closed, this sends nothing, so the peer sees no success.
            while let Some(offer) = self.next_offer() {
                self.decline(offer);
            }
            // Destroying a worker that has reads by `cma` left to do aborts the process.
            if worked {
                continue;
            }
            // A copy that a device has begun ends only by completing, which needs no peer.
            let on_device = self.requests.iter().any(|request| request.memory.is_on_device());
            if !self.is_busy() || started.elapsed() > DRAIN * if on_device { 25 } else { 1 } {
                break;
            }
            std::thread::sleep(Duration::from_micros(100));
        }
        // SAFETY: this closes the worker's queue pairs and sockets, and nobody makes progress on it
        // again. Only then are the remaining requests' memory and `events` dropped.
        unsafe {
            self.requests.iter().for_each(|request| ucp.ucp_request_free(request.handle));
            ucp.ucp_worker_destroy(self.handle);
            drop(Box::from_raw(self.events.as_ptr()));
        }
    }
}

/// Finishes the local work that UCX has begun, and never waits long for the peer.
impl Drop for Worker {
    fn drop(&mut self) {
        if self.aborts_on_early_close && !self.events().has_received {
            tracing::warn!(target: "tensorlane", "leaking a UCX worker that never reached its peer");
            std::mem::forget((self.context.clone(), std::mem::take(&mut self.requests)));
        } else if unless_exiting(|| log::quietly(|| self.close())).is_none() {
            std::mem::forget(std::mem::take(&mut self.requests));
        }
    }
}
