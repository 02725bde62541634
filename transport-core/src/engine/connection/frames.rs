//! Reading and writing a link's frames, from its own task or from a caller.
//!
//! Waking a thread costs more than a small message does. So while callers are spinning on a link,
//! its task leaves it disarmed and polls it only when the [`PollTimer`] expires, and
//! acknowledgements wait for a frame to share a write with. The [`PollMode`] says when.

use std::{
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    time::{Duration, Instant},
};

use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::{io::AsyncReadExt, net::TcpStream, sync::Notify, time::timeout};
use tokio_util::sync::CancellationToken;

use super::{Paths, PollTimer, fd_parker::FdParker, spin::SpinStats};
use crate::{
    Error,
    engine::Engine,
    park::PollMode,
    protocol::{Epoch, Journal, PeerId, Slot},
    transport::Link,
};

/// How long a closing link waits for the peer to read its last frames.
const GOODBYE_LIMIT: Duration = Duration::from_millis(500);
const SMALL_INBOX: usize = 16 << 10;
const LARGE_INBOX: usize = 256 << 10;
/// Reads from a failed link, at the most, for the frames that came before the failure.
const LAST_READS: usize = 1024;

pub struct Connection {
    peer: PeerId,
    epoch: Epoch,
    paths: Paths,
    spin_stats: Mutex<SpinStats>,
    poll_mode: PollMode,
    /// Cancelled once the session has let go of it.
    closed: CancellationToken,
    /// The first path's, which carries the frames.
    link: Arc<dyn Link>,
    inbox: Mutex<Inbox>,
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

struct Inbox {
    bytes: Vec<u8>,
    filled: usize,
    /// Whether whole frames may be left in it.
    unhandled: bool,
}

impl Inbox {
    /// Drops what was handled, and sizes the buffer to the traffic.
    fn consume(&mut self, handled: usize) {
        let was_full = self.filled == self.bytes.len();
        if handled > 0 {
            self.bytes.copy_within(handled..self.filled, 0);
            self.filled -= handled;
        }
        if was_full && (handled == 0 || self.bytes.len() < LARGE_INBOX) {
            self.bytes.resize(self.bytes.len() * 2, 0);
        } else if self.filled == 0 && self.bytes.len() > LARGE_INBOX {
            self.bytes = vec![0; LARGE_INBOX];
        }
    }
}

impl Connection {
    pub fn new(peer: PeerId, epoch: Epoch, paths: Paths, timer: PollTimer) -> Self {
        let (notifier, link) = (Arc::new(Notifier::default()), paths.all()[0].link().clone());
        Self {
            peer,
            epoch,
            parker: link.readable().and_then(|_| FdParker::new()).map(Mutex::new),
            link,
            paths,
            spin_stats: Mutex::default(),
            inbox: Mutex::new(Inbox { bytes: vec![0; SMALL_INBOX], filled: 0, unhandled: false }),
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

    /// Cancelled once the session has let go of it.
    pub fn closed(&self) -> CancellationToken {
        self.closed.clone()
    }

    pub fn spin_stats(&self) -> &Mutex<SpinStats> {
        &self.spin_stats
    }

    /// A caller has found its result by spinning, and will probably be back.
    #[inline]
    pub fn record_spin_hit(&self) {
        self.poll_mode.record_spin_hit();
    }

    /// Hands the link what it will take of the journal. Called under the worker's lock.
    #[inline]
    pub fn write(&self, journal: &mut Journal, urgent: bool) {
        if self.poll_mode.holds_back(urgent) {
            return;
        }
        let cx = &mut Context::from_waker(&self.waker);
        while let unsent @ [_, ..] = journal.unsent() {
            match self.link.poll_send(cx, unsent) {
                Poll::Ready(Ok(0)) => return self.fail(closed()),
                Poll::Ready(Ok(len)) => journal.mark_sent(len),
                Poll::Ready(Err(error)) => return self.fail(error),
                Poll::Pending => return,
            }
        }
        if let Poll::Ready(Err(error)) = self.link.poll_flush(cx) {
            self.fail(error);
        }
    }

    fn flush(&self, engine: &Arc<Engine>) {
        engine.with(|machine| machine.mark_unflushed(self.peer));
    }

    /// Reads once, handles what came, and says whether anything did. If not, and `arm` is set, the
    /// task is woken when something does. A caller that has just read the clock gives `now`.
    #[inline]
    fn read(
        &self,
        engine: &Arc<Engine>,
        mut guard: parking_lot::MutexGuard<'_, Inbox>,
        arm: bool,
        now: Option<Instant>,
    ) -> bool {
        let (inbox, cx) = (&mut *guard, &mut Context::from_waker(&self.waker));
        let resuming = std::mem::take(&mut inbox.unhandled);
        if !resuming {
            let room = &mut inbox.bytes[inbox.filled..];
            match if arm { self.link.poll_recv(cx, room) } else { self.link.spin_recv(cx, room) } {
                Poll::Ready(Ok(len @ 1..)) => inbox.filled += len.min(room.len()),
                Poll::Pending => return false,
                Poll::Ready(result) => {
                    self.fail(result.err().unwrap_or_else(closed));
                    return false;
                }
            }
        }
        // While the task polls periodically, somebody is sure to come back for what a hurried caller leaves.
        let (bytes, hurry) =
            (&inbox.bytes[..inbox.filled], !resuming && self.poll_mode.is_periodic());
        let now = now.unwrap_or_else(Instant::now);
        let (handled, outputs) = engine
            .state
            .feed(None, |state| state.machine(now).ingest(self.peer, self.epoch, bytes, hurry));
        inbox.unhandled = hurry && handled < bytes.len();
        inbox.consume(handled);
        drop(guard);
        engine.run(outputs);
        true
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
    pub fn spin(&self, engine: &Arc<Engine>, now: Instant) {
        if !self.inbox.try_lock().is_some_and(|inbox| self.read(engine, inbox, false, Some(now)))
            && self.poll_mode.has_held_back()
        {
            // The peer may be waiting for those frames before it sends any more.
            self.flush(engine);
        }
    }

    /// Has a caller read frames, and sleep on the link in between, while `slot` is quick and at
    /// most until `deadline`. It gives up if another thread competes. Says whether `slot` is done.
    pub fn sleep_on_link(&self, engine: &Arc<Engine>, slot: &Slot, deadline: Instant) -> bool {
        let Some(mut parker) = self.parker.as_ref().and_then(Mutex::try_lock) else { return false };
        while slot.is_quick()
            && let now = Instant::now()
            && let Some(limit) = deadline.checked_duration_since(now)
            && let Some(unhandled) = self.inbox.try_lock().map(|inbox| inbox.unhandled)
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
            if !self.inbox.try_lock().is_some_and(|inbox| self.read(engine, inbox, false, None)) {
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

    /// The link's task. `handshake_socket` is the connection of the handshake, which carries nothing more, but
    /// closes when the peer dies: most fabrics take much longer to notice that.
    pub async fn run(self: Arc<Self>, engine: Arc<Engine>, mut handshake_socket: TcpStream) {
        let mut bulk_failure = std::pin::pin!(
            async {
                let paths = self.paths.all().iter().flat_map(|path| path.memory());
                match paths
                    .map(|memory| memory.failure())
                    .collect::<FuturesUnordered<_>>()
                    .next()
                    .await
                {
                    Some(error) => self.fail(error),
                    None => std::future::pending().await,
                }
            }
            .fuse()
        );
        let end = loop {
            let (periodic, was_periodic) = self.poll_mode.begin_turn();
            if periodic && !was_periodic {
                let _reading = self.inbox.lock();
                self.link.disarm();
            }
            while self.read(&engine, self.inbox.lock(), !periodic, None)
                && self.end.lock().is_none()
            {
                tokio::task::yield_now().await;
                if periodic || self.poll_mode.has_spin_hit() {
                    self.waker.wake_by_ref();
                    break;
                }
            }
            self.flush(&engine);
            if let Some(end) = self.end.lock().take() {
                break end;
            }
            tokio::select! {
                biased;
                _ = handshake_socket.read_u8() => self.fail(closed()),
                () = &mut bulk_failure => {}
                () = self.notifier.0.notified() => {}
                () = self.timer.next(), if periodic => {}
            }
        };
        self.poll_mode.end();
        match end {
            End::Failed(error) => {
                let reads = (0..LAST_READS)
                    .take_while(|_| self.read(&engine, self.inbox.lock(), false, None));
                reads.for_each(drop);
                engine.with(|machine| machine.link_lost(self.peer, self.epoch, error));
            }
            End::Closed { last_bytes } if last_bytes.is_empty() => {}
            End::Closed { last_bytes } => {
                // Closing first could discard them, so wait for the peer to close.
                let _ = timeout(GOODBYE_LIMIT, async {
                    tokio::select! {
                        _ = handshake_socket.read_u8() => {}
                        _ = self.send_all(&last_bytes) => {}
                    }
                })
                .await;
            }
        }
    }

    /// Sends `bytes`, and ends only if that fails.
    async fn send_all(&self, mut bytes: &[u8]) -> Result<(), Error> {
        use std::future::{pending, poll_fn};
        while !bytes.is_empty() {
            let len = poll_fn(|cx| self.link.poll_send(cx, bytes)).await?;
            bytes = bytes.get(len..).filter(|_| len > 0).ok_or_else(closed)?;
        }
        poll_fn(|cx| self.link.poll_flush(cx)).await?;
        pending().await
    }
}

fn closed() -> Error {
    Error::unavailable("the connection closed")
}
