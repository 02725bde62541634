//! One link, and who may read and write it: a caller, or its own task.
//!
//! Waking a thread costs more than a small message does. So while callers are spinning on a link,
//! its task leaves it disarmed and polls it only when the [`PollTimer`] expires, and
//! acknowledgements wait for a frame to share a write with. The [`PollMode`] says when.
//!
//! Frames are written under the worker's lock, straight from the journal. While the [`Writer`] has
//! work, it alone writes. The locks of the reader and the writer come before the worker's, and what
//! follows from their work is carried out after all have been released.

use std::{
    cell::Cell,
    sync::{
        Arc,
        atomic::{
            AtomicBool, AtomicUsize,
            Ordering::{Relaxed, SeqCst},
        },
    },
    task::{Context, Poll, Wake, Waker},
    time::{Duration, Instant},
};

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::{
    Paths, PollTimer,
    burst::Burst,
    fd_parker::FdParker,
    reader::{Found, Reader, Turn},
    spin::SpinStats,
    writer::{Writer, Wrote},
};
use crate::{
    Error,
    engine::{Engine, state::Batch, traffic::MovingTraffic},
    park::PollMode,
    protocol::{Epoch, Journal, PeerId, ServeId, Slot, TaskId, Urgency},
    transport::{DirectLink, Link, Outgoing},
};

mod task;

/// How long a call that is not waiting writes a stream: in all, and while the link is full.
const WRITE_LIMIT: Duration = Duration::from_micros(250);
const FULL_LIMIT: Duration = Duration::from_micros(40);
/// The most frames that the writer takes under the worker's lock at a time.
const MAX_TAKEN: usize = 128 << 10;

thread_local! {
    /// Whether this thread runs the tasks of links.
    static IS_CONTROL_THREAD: Cell<bool> = const { Cell::new(false) };
}

pub struct Connection {
    peer: PeerId,
    epoch: Epoch,
    paths: Paths,
    spin_stats: Mutex<SpinStats>,
    poll_mode: PollMode,
    /// The callers that are spinning on it.
    spinners: AtomicUsize,
    /// Cancelled once the session has let go of it.
    closed: CancellationToken,
    /// The first path's, which carries the frames.
    link: Arc<dyn Link>,
    encrypts: bool,
    reader: Mutex<Reader>,
    writer: Mutex<Writer>,
    /// Whether the writer has the link, and whether frames wait for it. Both change only under the
    /// worker's lock.
    is_writing: AtomicBool,
    has_frames: AtomicBool,
    /// Bytes of streams that were written with no caller spinning, since one last began to.
    undrained: AtomicUsize,
    sends_in_a_row: AtomicUsize,
    /// Only for a link that is a socket or encrypts. Others gain nothing from fewer writes.
    burst: Option<Mutex<Burst>>,
    notifier: Arc<Notifier>,
    timer: PollTimer,
    /// Locked by the caller who sleeps on the link.
    parker: Option<Mutex<FdParker>>,
    waker: Waker,
    end: Mutex<Option<End>>,
}

enum End {
    Failed(Error),
    Closed { last_bytes: Vec<u8> },
}

/// Wakes the link's task.
#[derive(Default)]
struct Notifier(Notify);

impl Wake for Notifier {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}

/// What one turn of a spin has moved of streamed values.
#[derive(Clone, Copy, Default)]
pub struct Streamed {
    has_read: bool,
    written: Option<usize>,
}

impl Streamed {
    pub fn any(self) -> bool {
        self.has_read || self.written.is_some()
    }

    pub fn written(self) -> usize {
        self.written.unwrap_or(0)
    }
}

impl Connection {
    pub fn new(peer: PeerId, epoch: Epoch, paths: Paths, timer: PollTimer) -> Self {
        let (notifier, link) = (Arc::new(Notifier::default()), paths.all()[0].link().clone());
        Self {
            peer,
            epoch,
            parker: link.readable().and_then(|_| FdParker::new()).map(Mutex::new),
            burst: (link.readable().is_some() || link.encrypts())
                .then(|| Mutex::new(Burst::new(Instant::now()))),
            encrypts: link.encrypts(),
            link,
            paths,
            spin_stats: Mutex::default(),
            spinners: AtomicUsize::new(0),
            reader: Mutex::new(Reader::new()),
            writer: Mutex::default(),
            is_writing: AtomicBool::new(false),
            has_frames: AtomicBool::new(false),
            undrained: AtomicUsize::new(0),
            sends_in_a_row: AtomicUsize::new(0),
            waker: notifier.clone().into(),
            notifier,
            timer,
            poll_mode: PollMode::default(),
            closed: CancellationToken::new(),
            end: Mutex::new(None),
        }
    }

    pub fn peer(&self) -> PeerId {
        self.peer
    }

    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    pub fn paths(&self) -> &Paths {
        &self.paths
    }

    pub fn link(&self) -> &dyn Link {
        &*self.link
    }

    pub(super) fn direct(&self) -> Option<&dyn DirectLink> {
        self.link.direct()
    }

    pub(super) fn waker(&self) -> &Waker {
        &self.waker
    }

    /// Cancelled once the session has let go of it.
    pub fn closed(&self) -> CancellationToken {
        self.closed.clone()
    }

    pub fn spin_stats(&self) -> &Mutex<SpinStats> {
        &self.spin_stats
    }

    fn fail(&self, error: Error) {
        let mut end = self.end.lock();
        if end.is_none() {
            *end = Some(End::Failed(error));
            self.waker.wake_by_ref();
        }
    }

    pub fn close(&self, last_bytes: Vec<u8>) {
        *self.end.lock() = Some(End::Closed { last_bytes });
        self.closed.cancel();
        self.waker.wake_by_ref();
    }
}

/// Under the worker's lock.
impl Connection {
    /// Hands the link what it will take of the journal, or else says that
    /// [`start_writing`](Self::start_writing) has to follow.
    #[inline]
    pub fn write(&self, journal: &mut Journal, urgency: Urgency) -> bool {
        if self.poll_mode.holds_back(urgency != Urgency::Lazy) {
            return false;
        }
        let is_writing = self.is_writing.load(Relaxed);
        if urgency == Urgency::Streams || self.encrypts || is_writing {
            let has_work =
                urgency == Urgency::Streams && !is_writing || !journal.unsent().is_empty();
            if has_work {
                self.has_frames.store(true, SeqCst);
                self.is_writing.store(true, SeqCst);
            }
            return has_work;
        }
        let cx = &mut Context::from_waker(&self.waker);
        // Callers or the timer come back for what is left, so a full link need not wake the task.
        let is_polled = self.poll_mode.is_periodic() && !IS_CONTROL_THREAD.get();
        while let unsent @ [_, ..] = journal.unsent() {
            let sent = match self.direct().filter(|_| is_polled) {
                Some(link) => link.send(None, Outgoing::frames(unsent)),
                None => self.link.poll_send(cx, unsent),
            };
            match sent {
                Poll::Ready(Ok(len @ 1..)) => journal.mark_sent(len),
                Poll::Ready(ended) => {
                    self.fail(ended.err().unwrap_or_else(closed));
                    return false;
                }
                Poll::Pending => {
                    self.poll_mode.hold_back_the_rest(is_polled);
                    return false;
                }
            }
        }
        if let Poll::Ready(Err(error)) = self.link.poll_flush(cx) {
            self.fail(error);
        }
        false
    }

    /// Moves frames from the journal to the writer's `bytes`, and says whether that was all of them.
    pub fn take_frames(&self, journal: &mut Journal, bytes: &mut Vec<u8>) -> bool {
        let is_all = journal.send_to(bytes, MAX_TAKEN);
        self.has_frames.store(!is_all, SeqCst);
        self.poll_mode.holds_back(true);
        is_all
    }

    /// The writer has nothing left.
    pub fn end_writing(&self) {
        self.is_writing.store(false, SeqCst);
    }
}

/// Reading and writing.
impl Connection {
    #[inline]
    pub fn is_writing(&self) -> bool {
        self.is_writing.load(SeqCst)
    }

    pub(super) fn has_frames(&self) -> bool {
        self.has_frames.load(SeqCst)
    }

    fn flush(&self, engine: &Arc<Engine>) {
        engine.with(|machine| machine.mark_unflushed(self.peer));
    }

    /// Reads once, and handles what came. If nothing did, and `arm` is set, the task is woken when
    /// something does. A caller that has just read the clock gives `now`.
    #[inline]
    fn read(
        &self,
        engine: &Arc<Engine>,
        mut reader: MutexGuard<'_, Reader>,
        arm: bool,
        now: Option<Instant>,
    ) -> Found {
        let _moving = MovingTraffic::begin();
        // While the task polls periodically, somebody is sure to come back for what a hurried caller leaves.
        let (mut batch, hurry) = (Batch::default(), self.poll_mode.is_periodic());
        let found = reader.read(Turn::new(engine, self, &mut batch), (arm, hurry), now);
        drop(reader);
        batch.run(engine);
        found.unwrap_or_else(|error| {
            self.fail(error);
            Found::Nothing
        })
    }

    /// One turn of the writer.
    fn write_more(
        &self,
        engine: &Arc<Engine>,
        mut writer: MutexGuard<'_, Writer>,
        arm: bool,
    ) -> Wrote {
        if !self.is_writing() {
            return Wrote::All;
        }
        let _moving = MovingTraffic::begin();
        let mut batch = Batch::default();
        let wrote = writer.write(engine, self, arm, &mut batch);
        drop(writer);
        // Whoever is writing will be back for the frames that it has caused.
        batch.run_but_for_writing(engine, self);
        wrote.unwrap_or_else(|error| {
            self.fail(error);
            Wrote::Nothing
        })
    }

    /// The writer has new work. This does what takes only a moment, and leaves the rest to a caller
    /// that is spinning, or else to the task.
    pub fn start_writing(&self, engine: &Arc<Engine>) {
        let mut wrote = self.write_more(engine, self.writer.lock(), false);
        if wrote == Wrote::All || self.spinners.load(SeqCst) > 0 {
            return;
        }
        if IS_CONTROL_THREAD.get() {
            return self.waker.wake_by_ref();
        }
        let (began, has_moved) = (Instant::now(), wrote != Wrote::Nothing);
        let (mut now, mut moved_at) = (began, began);
        self.spinners.fetch_add(1, SeqCst);
        while has_moved && now < moved_at + FULL_LIMIT && now < began + WRITE_LIMIT {
            match wrote {
                Wrote::All => break,
                Wrote::Some(len) => _ = self.undrained.fetch_add(len, Relaxed),
                // A stream may be waiting for a frame, or the peer for room to write.
                Wrote::Nothing => self.catch_up(engine),
            }
            wrote = self.write_more(engine, self.writer.lock(), false);
            now = Instant::now();
            moved_at = if wrote == Wrote::Nothing { moved_at } else { now };
        }
        self.spinners.fetch_sub(1, SeqCst);
        if self.is_writing() {
            self.poll_soon(now);
        }
    }

    /// The peer has read what this stream has lent.
    pub fn settle(&self, engine: &Arc<Engine>, id: ServeId) {
        self.writer.lock().settle(id);
        self.start_writing(engine);
    }

    /// Ends a stream as soon as the read or write that is under way has returned.
    pub fn stop_stream(&self, engine: &Arc<Engine>, task: TaskId) {
        let _moving = MovingTraffic::begin();
        let mut batch = Batch::default();
        match task {
            TaskId::Serve(id) => self.writer.lock().stop(engine, id, &mut batch),
            TaskId::Receive(id) => self.reader.lock().stop(Turn::new(engine, self, &mut batch), id),
        }
        batch.run(engine);
        if let TaskId::Serve(_) = task {
            // It may have been waiting for the peer, with nothing to wake it.
            self.start_writing(engine);
        }
    }
}

/// Callers.
impl Connection {
    /// Has the task poll in a moment, unless a caller comes to spin first.
    pub fn poll_soon(&self, now: Instant) {
        // Only a task that polls periodically is sure to come by itself.
        if self.timer.hurry(now, self.poll_mode.is_periodic()) {
            self.poll_mode.record_parking();
        }
    }

    /// Under the worker's lock: counts a send. Says how many have come with no spin between them, and how
    /// soon its frame is to be written.
    #[inline]
    pub fn count_send(&self, now: Instant) -> (usize, Urgency) {
        let sends = self.sends_in_a_row.load(Relaxed).wrapping_add(1);
        self.sends_in_a_row.store(sends, Relaxed);
        match (sends, &self.burst) {
            (2, Some(burst)) => *burst.lock() = Burst::new(now),
            (3.., Some(burst)) if burst.lock().holds(now) => return (sends, Urgency::Lazy),
            _ => {}
        }
        (sends, Urgency::Now)
    }

    /// Reads what has come, unless another thread is doing so.
    pub fn catch_up(&self, engine: &Arc<Engine>) {
        if let Some(reader) = self.reader.try_lock() {
            self.read(engine, reader, false, None);
        }
    }

    /// How many bytes the peer may still be reading, of what was written before a spin.
    #[inline]
    pub fn take_undrained(&self) -> usize {
        if self.undrained.load(Relaxed) == 0 { 0 } else { self.undrained.swap(0, Relaxed) }
    }

    /// A caller starts to spin.
    #[inline]
    pub fn begin_spin(&self) {
        self.sends_in_a_row.store(0, Relaxed);
        self.spinners.fetch_add(1, SeqCst);
    }

    /// A caller stops spinning. If it has found its result, it will probably be back.
    #[inline]
    pub fn end_spin(&self, is_hit: bool) {
        if is_hit {
            self.poll_mode.record_spin_hit();
        }
        self.spinners.fetch_sub(1, SeqCst);
        if self.is_writing() && !self.poll_mode.is_periodic() {
            self.waker.wake_by_ref();
        }
    }

    /// A caller is spinning, so the task need not poll yet.
    #[inline]
    pub fn postpone_poll(&self, engine: &Arc<Engine>, now: Instant) {
        if self.poll_mode.is_periodic()
            && self.timer.postpone(now)
            && self.poll_mode.has_held_back()
        {
            self.flush(engine);
        }
    }

    /// One turn of a caller's spin.
    #[inline]
    pub fn spin(&self, engine: &Arc<Engine>, now: Instant) -> Streamed {
        let reader = self.reader.try_lock();
        let found = reader.map_or(Found::Nothing, |it| self.read(engine, it, false, Some(now)));
        let writer = self.is_writing().then(|| self.writer.try_lock()).flatten();
        let written = match writer.map(|writer| self.write_more(engine, writer, false)) {
            Some(Wrote::Some(len)) => Some(len),
            _ => None,
        };
        if found == Found::Nothing && self.poll_mode.has_held_back() {
            // The peer may be waiting for those frames before it sends any more.
            self.flush(engine);
        }
        Streamed { has_read: found == Found::Stream, written }
    }

    /// Has a caller read frames, and sleep on the link in between, while `slot` is quick and at
    /// most until `deadline`. It gives up if another thread competes. Says whether `slot` is done.
    pub fn sleep_on_link(&self, engine: &Arc<Engine>, slot: &Slot, deadline: Instant) -> bool {
        let Some(mut parker) = self.parker.as_ref().and_then(Mutex::try_lock) else { return false };
        while slot.is_quick()
            && !self.is_writing()
            && let now = Instant::now()
            && let Some(limit) = deadline.checked_duration_since(now)
            && let Some(unhandled) = self.reader.try_lock().map(|reader| reader.has_unhandled())
        {
            if !unhandled {
                self.postpone_poll(engine, now);
                if self.poll_mode.has_held_back() {
                    self.flush(engine);
                }
                if !self.link.readable().is_some_and(|link| parker.sleep(link, slot, limit)) {
                    break;
                }
            }
            let reader = self.reader.try_lock();
            if reader.is_none_or(|it| self.read(engine, it, false, None) == Found::Nothing) {
                break;
            }
        }
        let done = slot.is_done();
        if done {
            // The task must start to poll periodically now, even if it read this frame itself: while it listens,
            // it races us for each one, and every acknowledgement is a write of its own.
            self.poll_mode.record_spin_hit();
            if !self.poll_mode.is_periodic() {
                self.waker.wake_by_ref();
            }
        }
        done
    }

    /// A caller is about to park, and needs the task to listen for it.
    pub fn arm(&self) {
        if self.poll_mode.record_parking() {
            self.waker.wake_by_ref();
        }
    }
}

pub(super) fn closed() -> Error {
    Error::unavailable("the connection closed")
}
