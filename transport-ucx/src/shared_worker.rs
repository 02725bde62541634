//! A UCX worker that threads share, and sleeping until it has something to do.

use std::{
    os::fd::OwnedFd,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::{
    io::{Interest, unix::AsyncFd},
    runtime::Handle,
};
use transport_core::{Error, Result};

use crate::{
    broken,
    ucp::{Worker, at_exit},
};

/// UCX cannot signal that a full shared-memory queue has room again. So the worker is polled without a
/// pause for this long, and then after sleeps that grow with the wait.
const SPIN_FOR: Duration = Duration::from_micros(500);
const LONGEST_SLEEP: Duration = Duration::from_millis(50);

type Slot = Mutex<Option<Worker>>;

/// Every worker in the process, only so that `exit` can stop them.
static OPEN: Mutex<Vec<Weak<Slot>>> = Mutex::new(Vec::new());

pub(crate) struct SharedWorker {
    worker: Arc<Slot>,
    descriptor: Arc<OwnedFd>,
    /// Where it is closed, which takes too long for a thread that has other work.
    closer: Handle,
}

impl SharedWorker {
    pub(crate) fn new(mut worker: Worker, closer: Handle) -> Result<Self> {
        let descriptor = Arc::new(worker.descriptor()?);
        let (worker, mut open) = (Arc::new(Mutex::new(Some(worker))), OPEN.lock());
        open.retain(|worker| worker.strong_count() > 0);
        open.push(Arc::downgrade(&worker));
        at_exit(|| {
            let open = Vec::from_iter(OPEN.lock().iter().filter_map(Weak::upgrade));
            let locked = open.iter().filter_map(|it| it.try_lock_for(Duration::from_secs(1)));
            locked.for_each(|mut worker| *worker = None);
        });
        Ok(Self { worker, descriptor, closer })
    }

    #[inline]
    pub(crate) fn lock(&self) -> Result<MappedMutexGuard<'_, Worker>> {
        MutexGuard::try_map(self.worker.lock(), Option::as_mut)
            .map_err(|_| Error::unavailable("the process is exiting"))
    }

    pub(crate) fn watch(&self) -> Watch {
        Watch { descriptor: self.descriptor.clone(), registered: None, stuck_since: None }
    }
}

impl Drop for SharedWorker {
    fn drop(&mut self) {
        let worker = self.worker.clone();
        // A runtime that is shutting down drops this instead, which closes the worker here.
        self.closer.spawn_blocking(move || *worker.lock() = None);
    }
}

/// The event descriptor of a [`SharedWorker`], registered with the current runtime while it is needed.
pub(crate) struct Watch {
    descriptor: Arc<OwnedFd>,
    registered: Option<AsyncFd<Arc<OwnedFd>>>,
    stuck_since: Option<Instant>,
}

impl Watch {
    /// Says that the worker has made progress.
    pub(crate) fn note_progress(&mut self) {
        self.stuck_since = None;
    }

    /// Keeps events from waking the runtime's thread, until the next [`wait`](Self::wait).
    pub(crate) fn ignore(&mut self) {
        self.registered = None;
    }

    /// Ends when the worker may have something to do. `armed` is what arming it just returned.
    pub(crate) async fn wait(&mut self, armed: bool) -> Result<()> {
        // The runtime is edge-triggered, and UCX may have left a socket that is ready.
        if armed && !self.is_ready() {
            self.stuck_since = None;
            let registered = match &mut self.registered {
                Some(registered) => registered,
                vacant => {
                    let descriptor = self.descriptor.clone();
                    // SAFETY: the `Arc` keeps the descriptor open.
                    let new =
                        unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) };
                    vacant.insert(new.map_err(broken)?)
                }
            };
            registered.readable().await.map_err(broken)?.clear_ready();
            return Ok(());
        }
        match self.stuck_since.get_or_insert_with(Instant::now).elapsed() {
            stuck if stuck < SPIN_FOR => {
                std::thread::yield_now();
                tokio::task::yield_now().await;
            }
            stuck => tokio::time::sleep(LONGEST_SLEEP.min(stuck / 4)).await,
        }
        Ok(())
    }

    fn is_ready(&self) -> bool {
        let mut descriptors = [PollFd::new(&self.descriptor, PollFlags::IN)];
        poll(&mut descriptors, Some(&Timespec::default())) != Ok(0)
    }
}
