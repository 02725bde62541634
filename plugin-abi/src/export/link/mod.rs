//! The plugin's side of a link: wakers and futures in, events out.

mod bulk;

use std::{
    collections::{HashMap, VecDeque},
    ffi::c_void,
    os::fd::{AsRawFd, OwnedFd},
    panic::AssertUnwindSafe,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Wake, Waker},
};

use futures::FutureExt;
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};
use tokio::runtime::Handle;
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::TaskTracker,
};
use transport_core::{
    Code, Error, Result, block_on,
    transport::{Direction, FirstError, Link, MemoryManager},
};

use self::bulk::Operation;
use super::Instance;
use crate::{
    abi::*,
    marshal::{self, MAX_RUNS, answer, catching, panicked},
};

pub(super) const FUNCTIONS: tl_transport = tl_transport {
    size: size_of::<tl_transport>() as u32,
    confidential: 0,
    name: tl_bytes::EMPTY,
    device_types: tl_bytes::EMPTY,
    probe: None,
    connect: None,
    close: Some(close),
    send: Some(send),
    recv: Some(recv),
    poll: Some(poll),
    disarm: Some(disarm),
    expose: Some(bulk::expose),
    transfer: Some(bulk::transfer),
    release: Some(bulk::release),
    flags: 0,
    reaches: None,
    describe: Some(describe),
    register_buffer: Some(bulk::register_buffer),
    admit: Some(bulk::admit),
    pulled: Some(bulk::pulled),
    recall: Some(bulk::recall),
};

struct Exported {
    instance: &'static Instance,
    link: Arc<dyn Link>,
    memory: Option<Arc<dyn MemoryManager>>,
    control: Handle,
    bulk: Handle,
    queue: Arc<EventQueue>,
    waker: Waker,
    operations: Mutex<HashMap<u64, Operation>>,
    /// Dropping this ends the watch on the bulk path.
    watch: DropGuard,
    tasks: TaskTracker,
    /// What the host may read until its next call.
    lent: Mutex<Vec<Vec<u8>>>,
}

/// A kind, an operation, and a descriptor or an error.
type Event = (u32, u64, Result<Vec<u8>>);

/// Events that wait for `poll`. As a waker, it says that frames may move.
struct EventQueue {
    notifier: OwnedFd,
    frames: AtomicBool,
    events: Mutex<VecDeque<Event>>,
    failure: FirstError,
}

impl EventQueue {
    /// The `eventfd` is never read: each write is an edge of its own.
    fn notify(&self) {
        let _ = rustix::io::write(&self.notifier, &1u64.to_ne_bytes());
    }

    fn post(&self, kind: u32, op: u64, outcome: Result<Vec<u8>>) {
        self.events.lock().push_back((kind, op, outcome));
        self.notify();
    }

    fn fail(&self, error: Error) {
        self.failure.set(error);
        self.notify();
    }
}

impl Wake for EventQueue {
    fn wake(self: Arc<Self>) {
        if !self.frames.swap(true, Ordering::AcqRel) {
            self.notify();
        }
    }
}

/// # Safety
/// `filled` must be the host's, from the call of `connect` that is running.
pub(super) unsafe fn open(
    instance: &'static Instance,
    link: Arc<dyn Link>,
    [control, bulk]: [Handle; 2],
    filled: *mut tl_link,
) -> Result<()> {
    let notifier = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
        .map_err(|cause| Error::io("eventfd", cause))?;
    let (frames, events, failure) = Default::default();
    let (queue, memory, watch) = (
        Arc::new(EventQueue { notifier, frames, events, failure }),
        link.memory(),
        CancellationToken::new(),
    );
    // SAFETY: in every release, it starts with its size.
    let size = unsafe { filled.cast::<u32>().read() };
    let mut terms = terms(size, &*link, memory.as_deref())?;
    terms.event_fd = queue.notifier.as_raw_fd();
    if let Some(memory) = memory.clone() {
        let queue = queue.clone();
        control.spawn(watch.clone().run_until_cancelled_owned(async move {
            let failure = AssertUnwindSafe(async { memory.failure().await }).catch_unwind().await;
            queue.fail(failure.unwrap_or_else(panicked));
        }));
    }
    let (waker, watch, (operations, tasks, lent)) =
        (queue.clone().into(), watch.drop_guard(), Default::default());
    let exported = Exported {
        instance,
        link,
        memory,
        control,
        bulk,
        queue,
        waker,
        operations,
        watch,
        tasks,
        lent,
    };
    terms.handle = Box::into_raw(Box::new(exported)).cast();
    let len = size_of::<tl_link>().min(size as usize);
    // SAFETY: both are that long.
    unsafe { filled.cast::<u8>().copy_from_nonoverlapping((&raw const terms).cast(), len) };
    Ok(())
}

/// What the link says of itself, to a host whose `tl_link` has this `size`.
fn terms(size: u32, link: &dyn Link, memory: Option<&dyn MemoryManager>) -> Result<tl_link> {
    let mut terms = tl_link { size, detail: tl_text::of(&link.detail()), ..tl_link::EMPTY };
    if let Some(readable) = link.readable() {
        (terms.flags, terms.readable_fd) = (TL_LINK_READABLE, readable.as_raw_fd());
    }
    let Some(memory) = memory else { return Ok(terms) };
    terms.bulk = match memory.direction() {
        Direction::Pull => TL_BULK_PULL,
        Direction::Push => TL_BULK_PUSH,
    };
    let (max_runs, max_staged) = (memory.max_runs().max(1), memory.max_staged().max(1));
    (terms.max_runs, terms.max_staged) = (max_runs as u64, max_staged as u64);
    terms.flags |= if memory.mixes_types() { 0 } else { TL_LINK_ONE_TYPE };
    terms.flags |= if memory.exposes_ahead() { TL_LINK_EXPOSES_AHEAD } else { 0 };
    let has_limits = max_runs < MAX_RUNS || max_staged < usize::MAX || !memory.mixes_types();
    // Such a host never calls `pulled` either.
    if (size as usize) < size_of::<tl_link>() && (has_limits || terms.bulk == TL_BULK_PULL) {
        let why = "this release of tensorlane cannot keep to the terms of the plugin's bulk path";
        return Err(Error::new(Code::FailedPrecondition, why).with_remedy("upgrade it"));
    }
    Ok(terms)
}

/// # Safety
/// `link` must be from [`open`], and not closed during `'a`.
unsafe fn exported<'a>(link: *mut c_void) -> &'a Exported {
    // SAFETY: the caller's promise.
    unsafe { &*link.cast() }
}

/// Runs the body of a call on a link.
///
/// # Safety
/// `link` must be open, and `error` valid for writes.
unsafe fn on(
    link: *mut c_void,
    error: *mut tl_text,
    body: impl FnOnce(&Exported) -> Result<tl_status>,
) -> tl_status {
    // SAFETY: the caller's promise.
    unsafe { answer(error, || body(exported(link))) }
}

impl Exported {
    /// Calls the link in the context that it was connected in.
    fn frames<T>(
        &self,
        call: impl FnOnce(&dyn Link, &mut Context<'_>) -> Poll<Result<T>>,
    ) -> Result<Option<T>> {
        let _context = self.control.enter();
        match call(&*self.link, &mut Context::from_waker(&self.waker)) {
            Poll::Ready(result) => result.map(Some),
            Poll::Pending => Ok(None),
        }
    }
}

unsafe extern "C" fn close(link: *mut c_void) {
    // SAFETY: the link is the box from `open`, and is never used again.
    let Exported { link, memory, operations, watch, tasks, .. } =
        *unsafe { Box::from_raw(link.cast::<Exported>()) };
    let _ = catching(|| drop((operations, watch, link, memory)));
    tasks.close();
    block_on(tasks.wait());
}

unsafe extern "C" fn send(
    link: *mut c_void,
    frames: tl_bytes,
    taken: *mut u64,
    error: *mut tl_text,
) -> tl_status {
    // SAFETY: the host passes an open link and valid pointers, and makes one call on it at a time.
    unsafe {
        on(link, error, |it| {
            let Some(len) = it.frames(|link, cx| link.poll_send(cx, frames.get()))? else {
                return Ok(TL_AGAIN);
            };
            taken.write(len as u64);
            // If this is pending, `poll` carries on with it.
            it.frames(|link, cx| link.poll_flush(cx)).map(|_| TL_OK)
        })
    }
}

unsafe extern "C" fn recv(
    link: *mut c_void,
    buffer: *mut u8,
    capacity: u64,
    spinning: u32,
    len: *mut u64,
    error: *mut tl_text,
) -> tl_status {
    // SAFETY: as in `send`; the buffer is initialised.
    unsafe {
        let buffer = std::slice::from_raw_parts_mut(buffer, capacity as usize);
        on(link, error, |it| {
            let read = it.frames(|link, cx| {
                if spinning != 0 { link.spin_recv(cx, buffer) } else { link.poll_recv(cx, buffer) }
            })?;
            Ok(read.inspect(|&read| len.write(read as u64)).map_or(TL_AGAIN, |_| TL_OK))
        })
    }
}

unsafe extern "C" fn disarm(link: *mut c_void) {
    // SAFETY: as in `send`.
    let it = unsafe { exported(link) };
    catching(|| it.link.disarm()).unwrap_or_else(|error| it.queue.fail(error));
}

unsafe extern "C" fn describe(link: *mut c_void, detail: *mut tl_text) {
    // SAFETY: as in `send`.
    unsafe {
        let text = catching(|| exported(link).link.detail());
        detail.write(tl_text::of(&text.unwrap_or_else(|panic| panic.message().to_owned())));
    }
}

unsafe extern "C" fn poll(
    link: *mut c_void,
    events: *mut tl_event,
    capacity: u32,
    count: *mut u32,
    error: *mut tl_text,
) -> tl_status {
    // SAFETY: as in `send`; `events` has room for `capacity`.
    unsafe {
        on(link, error, |it| {
            it.queue.failure.check()?;
            if it.queue.frames.swap(false, Ordering::AcqRel) {
                it.frames(|link, cx| link.poll_flush(cx))?;
                it.queue.events.lock().push_front((TL_EVENT_FRAMES, 0, Ok(Vec::new())));
            }
            let mut waiting = it.queue.events.lock();
            let taken = waiting.len().min(capacity as usize);
            let mut lent = it.lent.lock();
            lent.clear();
            for (at, (kind, op, outcome)) in waiting.drain(..taken).enumerate() {
                let status =
                    outcome.as_ref().err().map_or(TL_OK, |error| error.code() as tl_status);
                lent.push(outcome.unwrap_or_else(|error| marshal::describe(&error).into_bytes()));
                events.add(at).write(tl_event { kind, status, op, bytes: tl_bytes::of(&lent[at]) });
            }
            count.write(taken as u32);
            Ok(if waiting.is_empty() { TL_OK } else { TL_AGAIN })
        })
    }
}
