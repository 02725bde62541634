//! A trainer rank.

mod membership;
mod shards;
mod version;

use std::{collections::VecDeque, fmt, sync::Arc, time::Duration};

use futures::{FutureExt, future::join_all};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use transport_core::{Code, Completion, DType, Error, Result, ToWorkerName, Worker, WorkerName};

use self::{
    membership::{Membership, Seat},
    shards::{Shards, Snapshot},
    version::Version,
};
use crate::{
    Counters, State, Task,
    bytes::is_castable,
    counters::Meter,
    root::Root,
    task::{Stop, blocking},
    wire::{Channels, Server},
};

/// Which rank a [`Publisher`] is, and what it keeps. The default is the only rank.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct PublisherOptions {
    rank: u32,
    size: u32,
    dtype: Option<DType>,
    keep: usize,
    delta: bool,
}

impl Default for PublisherOptions {
    fn default() -> Self {
        Self { rank: 0, size: 1, dtype: None, keep: 2, delta: false }
    }
}

impl PublisherOptions {
    /// Makes it `rank` of `size` ranks.
    pub fn rank(self, rank: u32, size: u32) -> Self {
        Self { rank, size, ..self }
    }

    /// Publishes floating-point tensors as this type.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// Holds this many versions. The default is 2.
    pub fn keep(self, keep: usize) -> Self {
        Self { keep, ..self }
    }

    /// Sends a reader only the elements that differ from the version that it has, if that is still held.
    pub fn delta(self, delta: bool) -> Self {
        Self { delta, ..self }
    }

    fn check(&self, worker: &WorkerName, root: &WorkerName) -> Result<()> {
        let Self { rank, size, dtype, keep, delta } = *self;
        Err(Error::invalid(match dtype {
            Some(dtype) if !is_castable(dtype) => {
                format!("floating-point tensors are not cast to {dtype}")
            }
            _ if rank >= size => format!("there is no rank {rank} among {size}"),
            _ if rank == 0 && worker != root => {
                format!("`root` names the worker of rank 0, which is {worker} and not {root}")
            }
            _ if keep == 0 => "`keep` must be at least 1".into(),
            _ if delta && keep == 1 => {
                "a delta needs two versions, so `keep` must be at least 2".into()
            }
            _ => return Ok(()),
        }))
    }
}

/// One rank of a trainer. It publishes its own shards of each version, and serves them to readers.
///
/// Rank 0 also keeps the directory, which the others and the readers find through its worker. A new
/// publisher of rank 0 begins a new run, whose versions may start anywhere. Dropping a publisher
/// takes its versions away at once.
pub struct Publisher(Arc<Shared>);

struct Shared {
    worker: Worker,
    channels: Channels,
    options: PublisherOptions,
    meter: Arc<Meter>,
    server: Server,
    membership: Membership,
    root: Mutex<Option<Root>>,
    closed: Stop,
    /// Oldest first. Calls take turns by `turn`, and readers look for the bases of deltas.
    versions: Arc<Mutex<VecDeque<Arc<Version>>>>,
    turn: tokio::sync::Mutex<Turn>,
}

/// What only the call whose turn it is may use.
#[derive(Default)]
struct Turn {
    latest: Option<u64>,
    /// The memory of versions that have been retired.
    spare: Vec<Snapshot>,
}

impl Publisher {
    /// The publisher of the weights `name`. `root` is the worker of rank 0, and must be a peer.
    ///
    /// # Errors
    /// `InvalidArgument` for a bad name or option, and `FailedPrecondition` if the worker is closed.
    pub fn new(
        worker: &Worker,
        name: &str,
        root: impl ToWorkerName,
        options: PublisherOptions,
    ) -> Result<Self> {
        let (channels, root) = (Channels::new(worker), root.to_worker_name()?);
        let worker = channels.worker().clone();
        options.check(worker.name(), &root)?;
        let meter = Arc::new(Meter::new(&worker, name));
        let server = Server::start(&channels, meter.clone())?;
        let directory = (options.rank == 0).then(|| Root::start(&channels, name, options.size));
        let directory = Mutex::new(directory.transpose()?);
        let (contact, made) = (server.contact().clone(), Instant::now());
        let seat = Seat { root, name: name.into(), options, contact, made };
        let (membership, (closed, versions, turn)) =
            (Membership::start(&channels, seat), Default::default());
        Ok(Self(Arc::new(Shared {
            worker,
            channels,
            options,
            meter,
            server,
            membership,
            root: directory,
            closed,
            versions,
            turn,
        })))
    }

    /// Publishes a snapshot of `state` as `version`, which must be above the last. `state` may change
    /// once this has ended. Readers see the version when every rank has published it.
    ///
    /// With `keep` versions held, it first retires the oldest, and reuses its memory. Readers that are
    /// updating to that one may finish within the worker's `linger` time.
    ///
    /// # Errors
    /// `InvalidArgument`, naming the tensor, for a bad box or one that other ranks disagree with;
    /// `AlreadyExists` if the version is the last, or another publisher has taken over this rank; and
    /// `Unavailable` if the root cannot be reached within the worker's `connect_limit`.
    ///
    /// # Cancel safety
    /// A cancelled call may have retired the oldest version, and may have published this one.
    pub fn publish(&self, state: State, version: u64) -> Task<()> {
        self.start(state, version, true)
    }

    /// Like [`publish`](Self::publish), with no snapshot: readers read `state` itself. Leave it
    /// unchanged until the version has been [retired](Self::retire). A later version in the same memory
    /// retires this one.
    pub fn publish_in_place(&self, state: State, version: u64) -> Task<()> {
        self.start(state, version, false)
    }

    fn start(&self, state: State, version: u64, copy: bool) -> Task<()> {
        let (shared, marks) = (self.0.clone(), self.0.worker.mark_streams(state.tensors()));
        Task::spawn(&self.0.worker, |stop| async move {
            let publish = shared.publish((state, marks?), (version, copy), &stop);
            stop.set_on(shared.closed.wait(), publish).await
        })
    }

    /// Makes `version` `NotFound`, or with `None`, every version so far. Readers that are updating to
    /// it may finish within the worker's `linger` time. Once this has ended, nothing reads its memory.
    pub fn retire(&self, version: Option<u64>) -> Task<()> {
        let shared = self.0.clone();
        Task::spawn(&self.0.worker, |stop| async move {
            let (mut turn, linger) = (shared.turn.lock().await, shared.worker.settings().linger);
            let is_chosen = |_, it: &Version| version.is_none_or(|version| version == it.number);
            shared.retire(&mut turn, is_chosen, linger, &stop).await;
            Ok(())
        })
    }

    /// Retires every version, frees the snapshots and leaves the trainer. Readers that are updating may
    /// finish within `timeout`, or else the worker's `linger` time.
    pub fn close(&self, timeout: Option<Duration>) -> Task<()> {
        let shared = self.0.clone();
        shared.closed.set(closed());
        Task::spawn(&self.0.worker, |stop| async move {
            let linger = timeout.unwrap_or(shared.worker.settings().linger);
            let mut turn = shared.turn.lock().await;
            shared.retire(&mut turn, |_, _| true, linger, &stop).await;
            turn.spare.clear();
            shared.count_memory(&turn);
            shared.membership.leave().await;
            shared.root.lock().take();
            shared.channels.ended().await;
            Ok(())
        })
    }

    /// The totals so far.
    pub fn counters(&self) -> Counters {
        self.0.meter.read()
    }
}

fn closed() -> Error {
    Error::new(Code::FailedPrecondition, "the publisher is closed")
}

impl Drop for Publisher {
    fn drop(&mut self) {
        self.0.closed.set(closed());
        self.0.worker.runtime().spawn(self.0.membership.leave());
        self.0.root.lock().take();
    }
}

impl fmt::Debug for Publisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Publisher(rank {} of {})", self.0.options.rank, self.0.options.size)
    }
}

impl Shared {
    async fn publish(
        &self,
        (state, marks): (State, Completion),
        (number, copy): (u64, bool),
        stop: &Stop,
    ) -> Result<()> {
        let mut turn = stop.unless(self.turn.lock().map(Ok)).await?;
        check_order(turn.latest, number)?;
        self.membership.check()?;
        let (options, worker) = (self.options, &self.worker);
        let shards = blocking(move || Shards::new(&state, options)).await?;
        stop.unless(marks).await?;

        let stale = Vec::from_iter(self.versions.lock().iter().map(|it| it.is_in(&shards)));
        let mut excess = (stale.iter().filter(|it| !**it).count() + 1).saturating_sub(options.keep);
        self.retire(&mut turn, |at, _| stale[at], Duration::ZERO, stop).await;
        let is_excess = |_, _: &Version| excess.checked_sub(1).map(|left| excess = left).is_some();
        self.retire(&mut turn, is_excess, worker.settings().linger, stop).await;
        stop.check()?;

        let spare = turn.spare.pop().filter(|_| copy);
        turn.spare.truncate(options.keep.saturating_sub(self.versions.lock().len() + 1));
        let snapshot = match copy {
            true => shards.snapshot(worker, spare).await.map(Some),
            false => Ok(None),
        };
        let bases = options.delta.then(|| Arc::downgrade(&self.versions));
        let version =
            snapshot.map(|it| Arc::new(Version::new(worker, number, (shards, it), bases)));
        version.iter().for_each(|it| self.versions.lock().push_back(it.clone()));
        self.count_memory(&turn);
        let version = version?;
        self.server.offer(number, version.clone());

        let before = turn.latest.replace(number);
        let announced =
            stop.unless(self.membership.announce(number, version.layout.clone()).map(Ok)).await?;
        drop(version);
        match announced {
            Ok(verdict) => verdict,
            // The root knows nothing of it, so the caller may try the same number again.
            Err(error) => {
                self.retire(&mut turn, |_, it| it.number == number, Duration::ZERO, stop).await;
                turn.latest = before;
                Err(error)
            }
        }
    }

    /// Retires the versions that `is_chosen` picks by their place and themselves.
    async fn retire(
        &self,
        turn: &mut Turn,
        mut is_chosen: impl FnMut(usize, &Version) -> bool,
        linger: Duration,
        stop: &Stop,
    ) {
        let held = self.versions.lock().clone();
        let chosen = Vec::from_iter(
            held.into_iter().enumerate().filter(|(at, it)| is_chosen(*at, it)).map(|it| it.1),
        );
        let unread = join_all(chosen.iter().map(|it| self.membership.retire(it.number)));
        let _ = stop.unless(timeout(linger, unread).map(Ok)).await;
        for version in chosen {
            self.versions.lock().retain(|it| it.number != version.number);
            self.server.withdraw(version.number).await;
            turn.spare.extend(version.release().await);
        }
    }

    fn count_memory(&self, turn: &Turn) {
        let held: usize = self.versions.lock().iter().map(|it| it.snapshot_bytes()).sum();
        let spare: usize = turn.spare.iter().map(Snapshot::nbytes).sum();
        self.meter.count(|it| it.snapshot_bytes = (held + spare) as u64);
    }
}

fn check_order(latest: Option<u64>, number: u64) -> Result<()> {
    let error = match latest {
        Some(latest) if latest == number => {
            Error::new(Code::AlreadyExists, format!("version {number} has been published already"))
        }
        Some(latest) if latest > number => {
            Error::invalid(format!("version {number} is below version {latest}, the last one"))
        }
        _ => return Ok(()),
    };
    Err(error.with_remedy("to go back, make a new publisher on every rank"))
}
