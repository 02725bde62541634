//! Calls that run on the worker's threads.

use std::{
    fmt,
    panic::AssertUnwindSafe,
    pin::Pin,
    sync::mpsc,
    task::{Context, Poll},
    time::Duration,
};

use futures::{FutureExt, channel::oneshot, future::BoxFuture};
use tokio::task::JoinError;
use transport_core::{Code, Error, Result, Worker, block_on, transport::FirstError};

/// How long a drop blocks for the call to end. After that the call keeps the memory that it uses.
const DROP_FENCE: Duration = Duration::from_secs(2);

/// A call that has started. Await it on any executor, or block on it with [`wait`](Self::wait).
///
/// It ends only once nothing touches its tensors on its behalf, and never waits for a stalled peer to
/// get there.
///
/// # Cancel safety
/// Dropping it cancels it, and blocks for the moment that it takes to end.
#[must_use = "dropping it cancels the call"]
pub struct Task<T> {
    result: BoxFuture<'static, Result<T>>,
    stop: Stop,
    /// Its sender is dropped with the call.
    fence: mpsc::Receiver<()>,
}

impl<T: Send + 'static> Task<T> {
    pub(crate) fn spawn<F>(worker: &Worker, call: impl FnOnce(Stop) -> F) -> Self
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let (stop, (running, fence)) = (Stop::default(), mpsc::channel());
        let (call, (reply, outcome)) = (call(stop.clone()), oneshot::channel());
        worker.runtime().spawn(async move {
            let panicked = |_| Err(Error::new(Code::Internal, "the call panicked"));
            let result = AssertUnwindSafe(call).catch_unwind().await.unwrap_or_else(panicked);
            drop(running);
            let _ = reply.send(result);
        });
        let worker = worker.clone();
        let result = async move {
            let Ok(result) = outcome.await else {
                // Its runtime is shutting down, where a copy may still be taking its last step.
                let _ = worker.close(None).await;
                let message = format!("{} is closed", worker.name());
                return Err(Error::new(Code::FailedPrecondition, message));
            };
            result
        };
        Self { result: result.boxed(), stop, fence }
    }
}

impl<T> Task<T> {
    /// Blocks this thread until it ends.
    ///
    /// # Errors
    /// The call's.
    pub fn wait(self) -> Result<T> {
        block_on(self)
    }

    /// Has it fail with `Cancelled`. It may succeed first; its result tells.
    pub fn cancel(&self) {
        self.stop.set(Error::new(Code::Cancelled, "the call was cancelled"));
    }
}

impl<T> Future for Task<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        self.result.poll_unpin(cx)
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.cancel();
        let _ = self.fence.recv_timeout(DROP_FENCE);
    }
}

impl<T> fmt::Debug for Task<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Task")
    }
}

/// Runs `work`, which may take long, beside the tasks of the current runtime. It is safe to drop.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    joined(tokio::task::spawn_blocking(work).await).await
}

/// The result of a task. One is cancelled only when the worker closes, which is about to drop the
/// caller too, and its [`Task`] then says so.
pub(crate) async fn joined<T>(result: Result<Result<T>, JoinError>) -> Result<T> {
    match result {
        Err(cause) if cause.is_cancelled() => std::future::pending().await,
        result => result.map_err(|cause| Error::new(Code::Internal, cause.to_string()))?,
    }
}

/// A request to stop, with its reason. Work that touches tensors is never dropped: it is told to
/// stop, and awaited.
#[derive(Clone, Default)]
pub(crate) struct Stop(FirstError);

impl Stop {
    /// Returns the first reason.
    pub(crate) fn set(&self, reason: Error) -> Error {
        self.0.set(reason)
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.0.check()
    }

    pub(crate) async fn wait(&self) -> Error {
        self.0.wait().await
    }

    /// Runs `work`, which is safe to drop, until it ends or this is set.
    pub(crate) async fn unless<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            reason = self.wait() => Err(reason),
            result = work => result,
        }
    }

    /// Runs `work` to its end, and sets this if `reason` comes first.
    pub(crate) async fn set_on<T>(
        &self,
        reason: impl Future<Output = Error>,
        work: impl Future<Output = T>,
    ) -> T {
        let mut work = std::pin::pin!(work);
        tokio::select! {
            biased;
            reason = reason => drop(self.set(reason)),
            output = &mut work => return output,
        }
        work.await
    }
}
