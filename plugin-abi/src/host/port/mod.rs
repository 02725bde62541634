//! A plugin's link. One lock keeps its calls apart, and a task turns its events into wake-ups.

mod bulk;

use std::{
    collections::{HashMap, VecDeque},
    ffi::c_void,
    io::Read,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Arc, Weak},
    task::{Context, Poll, Waker},
};

use parking_lot::{Mutex, MutexGuard, RwLock};
use tokio::{
    io::{Interest, unix::AsyncFd},
    runtime::Handle,
    sync::Notify,
};
use tokio_util::sync::{CancellationToken, DropGuard};
use transport_core::{
    Error, Result,
    transport::{Direction, FirstError, Link, MemoryManager},
};

use self::bulk::Running;
use super::{connect::Functions, malformed};
use crate::{
    abi::*,
    marshal::{MAX_RUNS, to_error},
};

const EVENTS: usize = 32;
const LAST_FRAMES: usize = 16 << 20;

pub(super) struct Port {
    me: Weak<Self>,
    functions: Functions,
    direction: Option<Direction>,
    max_runs: usize,
    max_staged: usize,
    /// `TL_LINK_*`.
    flags: u32,
    /// A copy of the link's `readable_fd`.
    readable: Option<OwnedFd>,
    detail: String,
    bulk: Handle,
    state: Mutex<State>,
    /// Held by each `register_buffer` and `recall`, which run outside `state`, so that `close` waits.
    registering: Arc<RwLock<()>>,
    /// Has the task poll, after a call that may have given the plugin work.
    wake_poller: Arc<Notify>,
    failure: FirstError,
    _stop_polling: DropGuard,
}

struct State {
    /// The plugin's link, until it is closed for the reason given.
    handle: Result<*mut c_void>,
    next_op: u64,
    operations: HashMap<u64, Running>,
    /// What was read from a link just before it was closed.
    last_frames: VecDeque<u8>,
    /// The reader and the writer of frames.
    wakers: [Option<Waker>; 2],
}

// SAFETY: the header lets calls on a link come from any thread, as long as they do not overlap.
unsafe impl Send for State {}

impl Port {
    /// Call this in the context of the bulk runtime.
    ///
    /// # Safety
    /// `link` must have come from the `connect` of `functions`. It is closed even on an error.
    pub(super) unsafe fn open(functions: Functions, link: &tl_link) -> Result<Arc<dyn Link>> {
        let (wake_poller, stop) = (Arc::<Notify>::default(), CancellationToken::new());
        let state = State {
            handle: Ok(link.handle),
            next_op: 0,
            operations: HashMap::new(),
            last_frames: VecDeque::new(),
            wakers: [None, None],
        };
        let limit = |given: u64, most: usize| {
            usize::try_from(given).ok().filter(|&it| it > 0).map_or(most, |it| it.min(most))
        };
        // Without it, callers only wait in another way.
        let readable = (link.flags & TL_LINK_READABLE != 0 && link.readable_fd >= 0)
            // SAFETY: the descriptor is open now.
            .then(|| unsafe { BorrowedFd::borrow_raw(link.readable_fd) }.try_clone_to_owned());
        let port = Arc::new_cyclic(|me| Self {
            me: me.clone(),
            functions,
            direction: [None, Some(Direction::Pull), Some(Direction::Push)]
                .get(link.bulk as usize)
                .copied()
                .flatten(),
            max_runs: limit(link.max_runs, MAX_RUNS),
            max_staged: limit(link.max_staged, usize::MAX),
            flags: link.flags,
            readable: readable.and_then(Result::ok),
            detail: link.detail.read(),
            bulk: Handle::current(),
            state: Mutex::new(state),
            registering: Arc::default(),
            wake_poller: wake_poller.clone(),
            failure: FirstError::default(),
            _stop_polling: stop.clone().drop_guard(),
        });
        let tl_transport { expose, transfer, release, .. } = *port.functions;
        let has_bulk =
            port.direction.is_some() && expose.is_some() && transfer.is_some() && release.is_some();
        if link.event_fd < 0 || link.bulk != TL_BULK_NONE && !has_bulk {
            return Err(malformed(
                "its link lacks an `event_fd`, or functions for its kind of `bulk`",
            ));
        }
        // SAFETY: the descriptor is open now. We watch a copy, which we own.
        let events = unsafe {
            let copy = BorrowedFd::borrow_raw(link.event_fd).try_clone_to_owned();
            copy.and_then(|copy| Ok(AsyncFd::register_with_interest(copy, Interest::READABLE)?))
        };
        let events = events.map_err(|cause| Error::io("cannot watch its `event_fd`", cause))?;
        tokio::spawn(stop.run_until_cancelled_owned(keep_polling(
            port.me.clone(),
            events,
            wake_poller,
        )));
        Ok(port)
    }

    /// Polls once, and says whether to do so again at once.
    fn poll(&self) -> Result<bool> {
        let mut events =
            [tl_event { kind: 0, status: TL_OK, op: 0, bytes: tl_bytes::EMPTY }; EVENTS];
        let (mut count, mut text, mut released) = (0, tl_text::EMPTY, Vec::new());
        let mut state = self.state.lock();
        let (handle, poll) = (state.handle.clone()?, present(self.functions.poll)?);
        // SAFETY: the link is open, we have its lock, and the rest is ours to be written.
        let status = unsafe {
            poll(handle, events.as_mut_ptr(), EVENTS as u32, &raw mut count, &raw mut text)
        };
        for event in &events[..EVENTS.min(count as usize)] {
            match event.kind {
                TL_EVENT_FRAMES => state.wake(),
                TL_EVENT_RELEASED => released.extend(state.operations.remove(&event.op)),
                TL_EVENT_DONE | TL_EVENT_LENT | TL_EVENT_EXPOSED => {
                    let Some(running) = state.operations.get(&event.op) else { continue };
                    // SAFETY: the bytes are valid until the next call, and we have the lock.
                    running.report(event, unsafe { event.bytes.get() });
                }
                _ => {}
            }
        }
        // Fairly, or a busy link would keep frames waiting. Memory is freed outside the lock.
        MutexGuard::unlock_fair(state);
        match status {
            TL_OK | TL_AGAIN => Ok(status == TL_AGAIN || count as usize >= EVENTS),
            status => Err(to_error(status, text.read())),
        }
    }

    /// Ends all use of the link now, and has the plugin close it on a thread that may block.
    fn close(&self, why: &Error) {
        let mut state = self.state.lock();
        let Ok(handle) = state.handle else { return };
        // Frames that came before the failure still count.
        let mut room = vec![0; 64 << 10];
        while let Some(recv) = self.functions.recv.filter(|_| state.last_frames.len() < LAST_FRAMES)
        {
            let (mut len, mut text) = (0, tl_text::EMPTY);
            // SAFETY: the link is open, we have its lock, and the rest is ours to be written.
            let status = unsafe {
                recv(handle, room.as_mut_ptr(), room.len() as u64, 1, &raw mut len, &raw mut text)
            };
            let Some(bytes @ [_, ..]) = room.get(..len as usize).filter(|_| status == TL_OK) else {
                break;
            };
            state.last_frames.extend(bytes);
        }
        let why = Error::unavailable(why.message());
        state.handle = Err(why.clone());
        state.wake();
        let operations = std::mem::take(&mut state.operations);
        drop(state);
        // If the runtime is gone, this is dropped on the spot.
        let (functions, registering) = (self.functions.clone(), self.registering.clone());
        let closer = Closer { functions, handle, registering, _operations: operations };
        self.bulk.spawn_blocking(move || drop(closer));
        self.failure.set(why);
    }

    /// A `send` or a `recv`, of up to `most` bytes.
    fn frames(
        &self,
        (cx, side): (&Context<'_>, usize),
        most: usize,
        call: impl FnOnce(*mut c_void, *mut u64, *mut tl_text) -> Option<tl_status>,
    ) -> Poll<Result<usize>> {
        let (mut state, mut len, mut text) = (self.state.lock(), 0, tl_text::EMPTY);
        match present(call(state.handle.clone()?, &raw mut len, &raw mut text))? {
            TL_OK if len <= most as u64 => Poll::Ready(Ok(len as usize)),
            TL_OK => Poll::Ready(Err(malformed(format!("the plugin moved {len} of {most} bytes")))),
            TL_AGAIN => {
                state.wakers[side].get_or_insert_with(|| cx.waker().clone()).clone_from(cx.waker());
                Poll::Pending
            }
            status => Poll::Ready(Err(to_error(status, text.read()))),
        }
    }

    fn recv(&self, cx: &Context<'_>, buffer: &mut [u8], spinning: bool) -> Poll<Result<usize>> {
        let (to, capacity) = (buffer.as_mut_ptr(), buffer.len() as u64);
        let received = self.frames((cx, 0), buffer.len(), |link, len, error| {
            // SAFETY: `frames` passes an open link under its lock, and `buffer` is ours to write.
            Some(unsafe { self.functions.recv?(link, to, capacity, spinning.into(), len, error) })
        });
        received.map(|received| {
            received.or_else(|error| {
                self.state.lock().last_frames.read(buffer).ok().filter(|&len| len > 0).ok_or(error)
            })
        })
    }
}

/// Dropping this closes a link, and only then lets go of its operations' memory.
struct Closer {
    functions: Functions,
    handle: *mut c_void,
    registering: Arc<RwLock<()>>,
    _operations: HashMap<u64, Running>,
}

// SAFETY: as for `State`.
unsafe impl Send for Closer {}

impl Drop for Closer {
    fn drop(&mut self) {
        drop(self.registering.write());
        if let Some(close) = self.functions.close {
            // SAFETY: the link is open, and nothing else has its handle any more.
            unsafe { close(self.handle) };
        }
    }
}

impl State {
    fn wake(&mut self) {
        self.wakers.iter_mut().filter_map(Option::take).for_each(Waker::wake);
    }
}

/// Loading and connecting have checked that these are there.
fn present<T>(function: Option<T>) -> Result<T> {
    function.ok_or_else(|| malformed("a function of the plugin is missing"))
}

async fn keep_polling(port: Weak<Port>, events: AsyncFd<OwnedFd>, wake_poller: Arc<Notify>) {
    while let Some(again) =
        port.upgrade().and_then(|port| port.poll().inspect_err(|why| port.close(why)).ok())
    {
        if again {
            tokio::task::yield_now().await;
            continue;
        }
        tokio::select! {
            Ok(mut ready) = events.readable() => ready.clear_ready(),
            () = wake_poller.notified() => {}
        }
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        self.close(&Error::unavailable("the link closed"));
    }
}

impl Link for Port {
    fn poll_send(&self, cx: &mut Context<'_>, frames: &[u8]) -> Poll<Result<usize>> {
        self.frames((cx, 1), frames.len(), |link, taken, error| {
            // SAFETY: `frames` passes an open link under its lock.
            Some(unsafe { self.functions.send?(link, tl_bytes::of(frames), taken, error) })
        })
    }

    fn poll_recv(&self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>> {
        self.recv(cx, buffer, false)
    }

    fn spin_recv(&self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>> {
        self.recv(cx, buffer, true)
    }

    fn readable(&self) -> Option<BorrowedFd<'_>> {
        self.readable.as_ref().map(AsFd::as_fd)
    }

    fn disarm(&self) {
        if let (Ok(link), Some(disarm)) = (&self.state.lock().handle, self.functions.disarm) {
            // SAFETY: the link is open, and we have its lock.
            unsafe { disarm(*link) };
        }
    }

    fn memory(&self) -> Option<Arc<dyn MemoryManager>> {
        self.direction.and(Some(self.me.upgrade()?))
    }

    fn detail(&self) -> String {
        let (state, mut text) = (self.state.lock(), tl_text::EMPTY);
        let (Ok(link), Some(describe)) = (&state.handle, self.functions.describe) else {
            return self.detail.clone();
        };
        // SAFETY: the link is open, we have its lock, and `text` is ours.
        unsafe { describe(*link, &raw mut text) };
        text.read()
    }
}
