//! One step's operations, as the trait that frameworks program against.

mod options;
mod step;

use std::{future::ready, pin::Pin, time::Duration};

use async_trait::async_trait;

pub use self::options::RecvOptions;
pub(crate) use self::step::Step;
use crate::{Code, Delivery, Error, Key, Publication, Result, Select, Spec, Value, WorkerName};

/// A receive, fetch or describe that has been posted. Await it, or pass it to
/// [`block_on`](crate::block_on). It borrows nothing, so it can be stored or moved to another task.
///
/// A failure to post it, such as a bad key, is its result too.
///
/// # Cancel safety
/// Dropping it before it has returned its result cancels it and consumes nothing. If it has an
/// `out`, the drop blocks until nothing writes there, as for a [`Handle`](crate::Handle).
pub type RecvFuture<T = Value> = Pin<Box<dyn Future<Output = Result<T>> + Send>>;

/// The operations of one worker in one step. [`Worker::rendezvous`] gives the real one, and a
/// framework can wrap or mock it.
///
/// # Order
/// A method that returns a [`RecvFuture`] posts its operation before it returns, and its timeout
/// starts then. So receives on a key take their values in the order of the calls, in whichever
/// order they are awaited. The `async` shorthands [`recv`], [`recv_into`] and [`fetch`] post theirs
/// when they are first polled.
///
/// # Cancel safety
/// Dropping the future of a receive cancels it, and consumes nothing. Dropping a [`Delivery`] or a
/// [`Publication`] changes nothing.
///
/// # Implementing it
/// Only `step`, `send`, `publish` and `abort` are required. The three shorthands call [`recv_with`]
/// and [`fetch_with`]. Every other method fails with `Unimplemented` by default, and does nothing.
///
/// - Fail with `Unimplemented` for an option that you cannot honour. Never ignore one.
/// - A wrapper should call the inner method at once, outside any `async` block, to keep the order.
/// - A wrapper should not await anything else once the inner receive has returned its value: if it
///   were dropped there, the value would be lost.
/// - A mock makes its results with [`Delivery::manual`] and [`Publication::new`].
///
/// [`Worker::rendezvous`]: crate::Worker::rendezvous
/// [`recv`]: Self::recv
/// [`recv_into`]: Self::recv_into
/// [`fetch`]: Self::fetch
/// [`recv_with`]: Self::recv_with
/// [`fetch_with`]: Self::fetch_with
#[async_trait]
#[allow(unused_variables, reason = "the defaults' argument names are part of the documentation")]
pub trait RemoteRendezvous: Send + Sync {
    /// The step.
    fn step(&self) -> u64;

    /// This worker's name: the source of the keys that it sends on, and the destination of those
    /// that it receives on.
    ///
    /// # Errors
    /// Only `Unimplemented`.
    fn worker_name(&self) -> Result<WorkerName> {
        unimplemented("worker_name")
    }

    /// Starts to deliver `value` on `key`, whose source is this worker.
    ///
    /// # Errors
    /// As [`Worker::send_key`](crate::Worker::send_key).
    fn send(&self, key: &Key, value: Value) -> Result<Delivery>;

    /// Like [`send`](Self::send), but the delivery fails with `DeadlineExceeded` unless a receive
    /// has taken the value within `timeout`. A mapped receive must also have dropped its views by then.
    ///
    /// Prefer this to [`Delivery::timeout`], which a wrapper cannot see and a
    /// [manual](Delivery::manual) delivery does not enforce.
    ///
    /// # Errors
    /// As [`send`](Self::send).
    fn send_timeout(&self, key: &Key, value: Value, timeout: Duration) -> Result<Delivery> {
        unimplemented("send_timeout")
    }

    /// Posts a receive of the next value on `key`, whose destination is this worker.
    fn recv_with(&self, key: &Key, options: RecvOptions) -> RecvFuture {
        Box::pin(ready(unimplemented("recv_with")))
    }

    /// Takes the next value on `key`, with no deadline.
    async fn recv(&self, key: &Key) -> Result<Value> {
        self.recv_with(key, RecvOptions::new()).await
    }

    /// Takes the next value on `key` into `out`, with no deadline.
    async fn recv_into(&self, key: &Key, out: Value) -> Result<Value> {
        self.recv_with(key, RecvOptions::new().out(out)).await
    }

    /// Posts a receive of the next value that any peer sends as `name`, on a key with no devices,
    /// frame or iteration. The result names the sender. See
    /// [`Worker::recv_any`](crate::Worker::recv_any).
    fn recv_any(&self, name: &str, options: RecvOptions) -> RecvFuture<(WorkerName, Value)> {
        Box::pin(ready(unimplemented("recv_any")))
    }

    /// Offers `value` to any number of readers, with this step as its version.
    ///
    /// # Errors
    /// As [`Worker::publish`](crate::Worker::publish).
    fn publish(&self, name: &str, value: Value) -> Result<Publication>;

    /// Posts a fetch of part of what `peer` publishes as `name` in this step. It waits for a version
    /// that is yet to come, and a withdrawn one is `NotFound`.
    fn fetch_with(
        &self,
        peer: &WorkerName,
        name: &str,
        select: Select,
        options: RecvOptions,
    ) -> RecvFuture {
        Box::pin(ready(unimplemented("fetch_with")))
    }

    /// Takes part of what `peer` publishes in this step, into `out` if there is one, with no
    /// deadline.
    async fn fetch(
        &self,
        peer: &WorkerName,
        name: &str,
        select: Select,
        out: Option<Value>,
    ) -> Result<Value> {
        self.fetch_with(peer, name, select, RecvOptions { out, ..RecvOptions::new() }).await
    }

    /// Like [`fetch_with`](Self::fetch_with), for the highest version that is published, or else
    /// the next. The result has that version's number.
    ///
    /// It runs in step 0, so aborting or ending this step here does not fail it.
    fn fetch_latest(
        &self,
        peer: &WorkerName,
        name: &str,
        select: Select,
        options: RecvOptions,
    ) -> RecvFuture<(u64, Value)> {
        Box::pin(ready(unimplemented("fetch_latest")))
    }

    /// Asks for the structure, dtypes and shapes of what `peer` publishes as `name` in this step.
    /// It waits as a fetch does, and fails with `DeadlineExceeded` after `timeout`.
    fn describe(
        &self,
        peer: &WorkerName,
        name: &str,
        timeout: Option<Duration>,
    ) -> RecvFuture<Spec> {
        Box::pin(ready(unimplemented("describe")))
    }

    /// Like [`describe`](Self::describe), for the version that [`fetch_latest`](Self::fetch_latest)
    /// would take. It too runs in step 0.
    fn describe_latest(
        &self,
        peer: &WorkerName,
        name: &str,
        timeout: Option<Duration>,
    ) -> RecvFuture<(u64, Spec)> {
        Box::pin(ready(unimplemented("describe_latest")))
    }

    /// Fails this step's operations, present and future, with `status`.
    ///
    /// # Errors
    /// As [`Worker::abort`](crate::Worker::abort).
    fn abort(&self, status: Error) -> Result<()>;

    /// Frees all state of this step, and fails what is left in it with `Aborted`.
    ///
    /// # Errors
    /// As [`Worker::end_step`](crate::Worker::end_step).
    fn end_step(&self) -> Result<()> {
        unimplemented("end_step")
    }
}

fn unimplemented<T>(method: &str) -> Result<T> {
    let error = Error::new(Code::Unimplemented, format!("this rendezvous has no `{method}`"));
    Err(error.with_remedy(format!("implement or forward `RemoteRendezvous::{method}`")))
}
