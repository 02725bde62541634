//! A reader.

mod finder;
mod holding;
mod transfer;
mod update;

use std::{fmt, sync::Arc, time::Duration};

use parking_lot::Mutex;
use transport_core::{Code, Error, Result, ToWorkerName, Worker};

pub use self::update::is_mixed;
use self::{finder::Finder, update::Turn};
use crate::{
    Counters, Description, Progress, State, Task,
    counters::Meter,
    relay::{Peers, Relaying},
    root::{Detail, Want},
    task::Stop,
    wire::{Channels, Server},
};

/// How a [`Subscriber`] works.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct SubscriberOptions {
    relay: bool,
}

impl Default for SubscriberOptions {
    fn default() -> Self {
        Self { relay: true }
    }
}

impl SubscriberOptions {
    /// Whether it takes bytes from readers with the same boxes, and serves them. On by default.
    pub fn relay(self, relay: bool) -> Self {
        Self { relay }
    }
}

/// One reader of a trainer's weights. It follows the trainer across restarts.
///
/// While the root is away, a call waits for it for the worker's `connect_limit`, and then fails with
/// `Unavailable`. Updates take turns, and the other calls may run beside them.
pub struct Subscriber(Arc<Shared>);

struct Shared {
    worker: Worker,
    channels: Channels,
    meter: Arc<Meter>,
    finder: Finder,
    peers: Peers,
    relaying: Option<Relaying>,
    closed: Stop,
    turn: tokio::sync::Mutex<Turn>,
    progress: Mutex<Option<Progress>>,
}

impl Subscriber {
    /// A reader of the weights `name`. `root` is the worker of the trainer's rank 0, and must be a peer.
    ///
    /// # Errors
    /// `InvalidArgument` for a bad name, and `FailedPrecondition` if the worker is closed.
    pub fn new(
        worker: &Worker,
        name: &str,
        root: impl ToWorkerName,
        options: SubscriberOptions,
    ) -> Result<Self> {
        let (channels, root) = (Channels::new(worker), root.to_worker_name()?);
        let (worker, meter) = (channels.worker().clone(), Arc::new(Meter::new(worker, name)));
        let server = options.relay.then(|| Server::start(&channels, meter.clone())).transpose()?;
        let (peers, finder) = (Peers::new(&channels, &root), Finder::new(&channels, root, name));
        let (relaying, (closed, turn, progress)) = (server.map(Relaying::new), Default::default());
        Ok(Self(Arc::new(Shared {
            worker,
            channels,
            meter,
            finder,
            peers,
            relaying,
            closed,
            turn,
            progress,
        })))
    }

    /// The newest whole version, once there is one above `after`. If `after` is from before a restart
    /// of the trainer, any version since is newer.
    ///
    /// # Errors
    /// `DeadlineExceeded` after `timeout`, naming the ranks that have yet to publish.
    pub fn wait(&self, after: Option<u64>, timeout: Option<Duration>) -> Task<u64> {
        self.call(move |shared, stop| async move {
            let find = shared.finder.find(Want::Newest(after), Detail::Number, timeout);
            let (root, found) = stop.unless(find).await?;
            shared.finder.note_returned(&root, found.version, false);
            Ok(found.version)
        })
    }

    /// The tensors of `version`, or with `None` of the newest. It waits for one that is yet to come.
    ///
    /// # Errors
    /// `NotFound` if it was skipped or has been retired, and those of [`wait`](Self::wait).
    pub fn describe(&self, version: Option<u64>, timeout: Option<Duration>) -> Task<Description> {
        self.call(move |shared, stop| async move {
            let find = shared.finder.find_layout(want(version), Detail::Layout, timeout);
            let (_, found, layout) = stop.unless(find).await?;
            Ok(layout.describe(found.version))
        })
    }

    /// Fills `out` with `version`, or with `None` the newest, and returns its number. It waits for one
    /// that is yet to come. `out` may have any of the names, and any floating-point types for those
    /// that have one.
    ///
    /// A relay goes on reading `out` for others, until its next update or [`release`](Self::release).
    /// Changing `out` spoils none of them, but a borrow of it may fail meanwhile.
    ///
    /// # Errors
    /// Those of [`describe`](Self::describe); `InvalidArgument`, naming the tensor, if `out` does not
    /// fit; and `Unavailable` if a rank is lost. If anything had been written, the message says that
    /// `out` [is mixed](is_mixed), and the next update mends it.
    pub fn update(&self, out: State, version: Option<u64>, timeout: Option<Duration>) -> Task<u64> {
        let marks = self.0.worker.mark_streams(out.tensors());
        self.call(move |shared, stop| async move {
            update::run(&shared, (out, marks?), (version, timeout), &stop).await
        })
    }

    /// Stops serving the last `out`, and lets go of it. Readers that are taking it may finish within
    /// `timeout`, or else the worker's `linger` time.
    pub fn release(&self, timeout: Option<Duration>) -> Task<()> {
        let shared = self.0.clone();
        Task::spawn(&self.0.worker, |stop| async move {
            shared.release(timeout, &stop).await;
            Ok(())
        })
    }

    /// Fails all its calls, present and future, and then does as [`release`](Self::release).
    pub fn close(&self, timeout: Option<Duration>) -> Task<()> {
        let shared = self.0.clone();
        shared.closed.set(closed());
        Task::spawn(&self.0.worker, |stop| async move {
            let _no_update = shared.turn.lock().await;
            shared.release(timeout, &stop).await;
            shared.finder.disconnect().await;
            shared.channels.ended().await;
            Ok(())
        })
    }

    /// How far the latest update has come, once it has begun to fetch.
    pub fn progress(&self) -> Option<Progress> {
        *self.0.progress.lock()
    }

    /// The totals so far.
    pub fn counters(&self) -> Counters {
        self.0.meter.read()
    }

    fn call<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        call: impl FnOnce(Arc<Shared>, Stop) -> F,
    ) -> Task<T> {
        let shared = self.0.clone();
        Task::spawn(&self.0.worker, |stop| {
            let call = call(shared.clone(), stop.clone());
            async move { stop.set_on(shared.closed.wait(), call).await }
        })
    }
}

impl Shared {
    async fn release(&self, timeout: Option<Duration>, stop: &Stop) {
        if let Some(relaying) = &self.relaying {
            relaying.end(timeout.unwrap_or(self.worker.settings().linger), stop).await;
        }
    }
}

fn want(version: Option<u64>) -> Want {
    version.map_or(Want::Newest(None), Want::Exactly)
}

fn closed() -> Error {
    Error::new(Code::FailedPrecondition, "the subscriber is closed")
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        self.0.closed.set(closed());
    }
}

impl fmt::Debug for Subscriber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Subscriber({})", self.0.worker.name())
    }
}
