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

use crate::{broken, bulk::Bulk, shared_worker::SharedWorker, ucp::Worker};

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
    shared_worker: SharedWorker,
    /// These two change only under the worker's lock.
    next_number: AtomicU32,
    unsent: AtomicUsize,
    /// Whether callers make progress, so that the task need not.
    spinning: AtomicBool,
    /// Has the driver task poll again.
    wake_driver: Notify,
    reader: AtomicWaker,
    writer: AtomicWaker,
    failure: FirstError,
}

enum Step {
    Worked,
    Wait { armed: bool },
    StandBy,
}

impl Frames {
    /// Call this on the control runtime.
    pub(crate) fn start(shared_worker: SharedWorker, bulk: Arc<Bulk>, detail: String) -> Self {
        let (next_number, unsent, spinning, wake_driver, reader, writer, failure) =
            Default::default();
        let shared = Shared {
            shared_worker,
            next_number,
            unsent,
            spinning,
            wake_driver,
            reader,
            writer,
            failure,
        };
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

    fn step(&self) -> Result<Step> {
        let worker = &mut *self.shared_worker.lock()?;
        if self.spinning.load(Relaxed) && !worker.is_busy() || worker.received().len() >= MAX_UNREAD
        {
            return Ok(Step::StandBy);
        }
        let worked = worker.progress() | self.reap(worker);
        if worker.received().len() > 0 {
            self.reader.wake();
        }
        self.check(worker)?;
        Ok(if worked { Step::Worked } else { Step::Wait { armed: worker.arm()? } })
    }

    async fn drive(&self) -> Result<std::convert::Infallible> {
        let mut watch = self.shared_worker.watch();
        loop {
            match self.step()? {
                Step::Worked => {
                    watch.note_progress();
                    tokio::task::yield_now().await;
                }
                Step::Wait { armed } => tokio::select! {
                    biased;
                    () = self.wake_driver.notified() => {}
                    woken = watch.wait(armed) => woken?,
                },
                Step::StandBy => {
                    watch.ignore();
                    self.wake_driver.notified().await;
                }
            }
        }
    }

    /// What arrived before a failure is read first.
    #[inline]
    fn read(&self, worker: &mut Worker, buffer: &mut [u8]) -> Poll<Result<usize>> {
        let unread = worker.received().len();
        if unread == 0 {
            self.check(worker)?;
            return Poll::Pending;
        }
        if unread >= MAX_UNREAD {
            self.wake_driver.notify_one();
        }
        Poll::Ready(Ok(worker.received().read(buffer)))
    }
}

impl Link for Frames {
    fn poll_send(&self, cx: &mut Context<'_>, frames: &[u8]) -> Poll<Result<usize>> {
        let shared = &*self.shared;
        let worker = &mut *shared.shared_worker.lock()?;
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
                shared.wake_driver.notify_one();
            }
        }
        Poll::Ready(Ok(frames.len()))
    }

    fn poll_recv(&self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>> {
        let shared = &*self.shared;
        shared.reader.register(cx.waker());
        if shared.spinning.swap(false, Relaxed) {
            shared.wake_driver.notify_one();
        }
        shared.read(&mut *shared.shared_worker.lock()?, buffer)
    }

    fn spin_recv(&self, _: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>> {
        let shared = &*self.shared;
        let worker = &mut *shared.shared_worker.lock()?;
        while worker.received().len() == 0 && worker.progress() {}
        if worker.is_busy() {
            shared.reap(worker);
        }
        let read = shared.read(worker, buffer);
        // No event reports bytes that UCX has already handed over. Also, the engine disarms the link
        // only once its own task has polled, which never happens if callers always read first.
        if worker.received().len() > 0 || read.is_ready() && !shared.spinning.load(Relaxed) {
            shared.reader.wake();
        }
        read
    }

    fn disarm(&self) {
        self.shared.spinning.store(true, Relaxed);
        self.shared.wake_driver.notify_one();
    }

    fn memory(&self) -> Option<Arc<dyn MemoryManager>> {
        Some(self.bulk.clone())
    }

    fn detail(&self) -> String {
        self.detail.clone()
    }
}
