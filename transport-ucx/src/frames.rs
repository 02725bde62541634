//! Frames, as numbered active messages on a worker of their own.
//!
//! A spinning caller makes progress itself. At other times a task does, woken by the worker's
//! event descriptor.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll},
};

use futures::task::AtomicWaker;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;
use transport_core::{
    Error, Result,
    transport::{FirstError, Link, MemoryManager},
};

use crate::{broken, bulk::Bulk, port::Port, ucp::Worker};

/// With its headers, this fits one segment of UCX's TCP.
const MAX_MESSAGE: usize = 60 << 10;
/// Bytes that UCX has not finished sending, and bytes that the engine has not read.
const MAX_UNSENT: usize = 256 << 10;
const MAX_UNREAD: usize = 1 << 20;

pub(crate) struct Frames {
    shared: Arc<Shared>,
    _driver: AbortOnDropHandle<()>,
    bulk: Arc<Bulk>,
    detail: String,
}

struct Shared {
    port: Port,
    /// These two change only under the port's lock.
    next_number: AtomicU32,
    unsent: AtomicUsize,
    /// Whether callers make progress, so that the task need not.
    spinning: AtomicBool,
    /// Has the task look again.
    nudge: Notify,
    reader: AtomicWaker,
    writer: AtomicWaker,
    failure: FirstError,
}

enum Turn {
    Worked,
    Wait { armed: bool },
    StandBy,
}

impl Frames {
    /// Call this on the control runtime.
    pub(crate) fn start(port: Port, bulk: Arc<Bulk>, detail: String) -> Self {
        let (next_number, unsent, spinning, nudge, reader, writer, failure) = Default::default();
        let shared = Shared { port, next_number, unsent, spinning, nudge, reader, writer, failure };
        let shared = Arc::new(shared);
        let driving = shared.clone();
        let driver = tokio::spawn(async move {
            let Err(error) = driving.drive().await;
            driving.fail(error);
        });
        Self { shared, _driver: AbortOnDropHandle::new(driver), bulk, detail }
    }
}

impl Shared {
    fn fail(&self, error: Error) -> Error {
        let error = self.failure.set(broken(error.message()));
        self.reader.wake();
        self.writer.wake();
        error
    }

    #[inline]
    fn check(&self, worker: &mut Worker) -> Result<()> {
        self.failure.check()?;
        worker.check().map_err(|error| self.fail(error))
    }

    /// Makes room for what has been sent, and says whether anything has.
    #[inline]
    fn reap(&self, worker: &mut Worker) -> bool {
        let mut sent = 0;
        worker.reap(|len, outcome| {
            sent += len as usize;
            outcome.unwrap_or_else(|error| drop(self.fail(error)));
        });
        if sent > 0 && self.unsent.fetch_sub(sent, Relaxed) >= MAX_UNSENT {
            self.writer.wake();
        }
        sent > 0
    }

    fn turn(&self) -> Result<Turn> {
        let worker = &mut *self.port.lock()?;
        if self.spinning.load(Relaxed) && !worker.is_busy() || worker.inbox().len() >= MAX_UNREAD {
            return Ok(Turn::StandBy);
        }
        let worked = worker.progress() | self.reap(worker);
        if worker.inbox().len() > 0 {
            self.reader.wake();
        }
        self.check(worker)?;
        Ok(if worked { Turn::Worked } else { Turn::Wait { armed: worker.arm()? } })
    }

    async fn drive(&self) -> Result<std::convert::Infallible> {
        let mut watch = self.port.watch();
        loop {
            match self.turn()? {
                Turn::Worked => {
                    watch.note_progress();
                    tokio::task::yield_now().await;
                }
                Turn::Wait { armed } => tokio::select! {
                    biased;
                    () = self.nudge.notified() => {}
                    woken = watch.wait(armed) => woken?,
                },
                Turn::StandBy => {
                    watch.ignore();
                    self.nudge.notified().await;
                }
            }
        }
    }

    /// What arrived before a failure is read first.
    #[inline]
    fn read(&self, worker: &mut Worker, buffer: &mut [u8]) -> Poll<Result<usize>> {
        let unread = worker.inbox().len();
        if unread == 0 {
            self.check(worker)?;
            return Poll::Pending;
        }
        if unread >= MAX_UNREAD {
            self.nudge.notify_one();
        }
        Poll::Ready(Ok(worker.inbox().read(buffer)))
    }
}

impl Link for Frames {
    fn poll_send(&self, cx: &mut Context<'_>, frames: &[u8]) -> Poll<Result<usize>> {
        let shared = &*self.shared;
        let worker = &mut *shared.port.lock()?;
        if shared.unsent.load(Relaxed) >= MAX_UNSENT {
            shared.writer.register(cx.waker());
            shared.check(worker)?;
            return Poll::Pending;
        }
        shared.check(worker)?;
        let (frames, number) =
            (&frames[..frames.len().min(MAX_MESSAGE)], shared.next_number.load(Relaxed));
        shared.next_number.store(number.wrapping_add(1), Relaxed);
        if !worker.send_frames(number, frames).map_err(|error| shared.fail(error))? {
            shared.unsent.fetch_add(frames.len(), Relaxed);
            shared.reap(worker);
            if worker.is_busy() {
                shared.nudge.notify_one();
            }
        }
        Poll::Ready(Ok(frames.len()))
    }

    fn poll_recv(&self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>> {
        let shared = &*self.shared;
        shared.reader.register(cx.waker());
        if shared.spinning.swap(false, Relaxed) {
            shared.nudge.notify_one();
        }
        shared.read(&mut *shared.port.lock()?, buffer)
    }

    fn spin_recv(&self, _: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>> {
        let shared = &*self.shared;
        let worker = &mut *shared.port.lock()?;
        while worker.inbox().len() == 0 && worker.progress() {}
        if worker.is_busy() {
            shared.reap(worker);
        }
        let read = shared.read(worker, buffer);
        // No event will tell of bytes that UCX has already handed over. And the engine disarms the
        // link only once its task has looked, which it never would if callers always came first.
        if worker.inbox().len() > 0 || read.is_ready() && !shared.spinning.load(Relaxed) {
            shared.reader.wake();
        }
        read
    }

    fn disarm(&self) {
        self.shared.spinning.store(true, Relaxed);
        self.shared.nudge.notify_one();
    }

    fn memory(&self) -> Option<Arc<dyn MemoryManager>> {
        Some(self.bulk.clone())
    }

    fn detail(&self) -> String {
        self.detail.clone()
    }
}
