//! The bulk path between one port here and one of the peer's.
//!
//! It has two queue pairs. Through the *active* one we read or write what the peer has exposed. The
//! *passive* one is the other end of the peer's active one: our windows are bound to it, so taking
//! one down never waits behind data.
//!
//! Closing a window under a running request would fail both pairs, and every other transfer with
//! them. So an exposure that ends early is first *revoked*: the peer posts no more for its ticket,
//! and says *released* behind what it has posted. What has not drained in time is fenced by
//! destroying the pairs.

use std::{
    collections::{HashMap, VecDeque},
    ops::Range,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::oneshot};
use transport_core::{Error, Result, transport::FirstError};

use crate::{
    bring_up::{Maker, Plan},
    broken,
    card::Card,
    closed,
    pins::Held,
    registration::{Registration, Reserved},
    send_queue::{Job, SendQueue},
    verbs::{Capacity, CompletionQueue, Path, QueueId, QueuePair, Request, Window, refusal},
};

/// How long a stopped transfer may go on writing to a destination, whose receive waits for that.
/// Nobody waits for a source, so that has the silence limit.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(250);
/// Revoked tickets that are remembered. A request for a forgotten one only costs the link.
const MAX_REVOKED: usize = 1024;
/// In an immediate to the passive pair, this marks a ticket as released. Without, it has landed.
pub(crate) const RELEASED: u32 = 1 << 31;

/// The ids of completions: for each pair, of its batches and of the signals that come to it.
const ACTIVE: [u64; 2] = [0, 1];
const PASSIVE: [u64; 2] = [2, 3];

pub(crate) struct Rail {
    /// As in its [`Plan`].
    pub(crate) ends: [u8; 2],
    /// Of the active pair, and of the passive one.
    pub(crate) ids: [QueueId; 2],
    pub(crate) card: Arc<Card>,
    /// The most bytes, and the most segments, in one request.
    pub(crate) limits: (usize, usize),
    /// `None` once the link has ended, and the card has let go of everything.
    state: Mutex<Option<State>>,
    completions: Arc<CompletionQueue>,
    pub(crate) failure: FirstError,
    runtime: Handle,
    link_limit: Duration,
    _locked: Reserved,
}

/// Fields drop in order. A pair with bound windows cannot be destroyed, and memory is free only
/// once the pairs are.
struct State {
    windows: Vec<Window>,
    passive: SendQueue<Purpose>,
    active: SendQueue<Purpose>,
    exposed: HashMap<u32, Exposed>,
    free_windows: Vec<usize>,
    revoked: VecDeque<u32>,
    last_job: u64,
}

/// What a job is for.
enum Purpose {
    Signal,
    Awaited { ticket: u32, done: oneshot::Sender<()>, _held: Option<Arc<Held>> },
    Closing(u32),
}

struct Exposed {
    windows: Vec<usize>,
    landed: Option<oneshot::Sender<()>>,
    /// Whether the peer has been asked to release it, and has not yet.
    is_revoked: bool,
    held: Arc<Held>,
}

/// What is to be dropped outside the lock, as freeing memory runs its owner's code.
#[derive(Default)]
struct DeferredDrop {
    jobs: Vec<Job<Purpose>>,
    exposures: Vec<Exposed>,
}

impl Rail {
    /// The plan's sizes are the depth of its queues, the most bytes in flight, and the most in a request.
    pub(crate) fn new(plan: &Plan, maker: &Maker, failure: FirstError) -> Result<Self> {
        let Plan { ends, card, path, sizes: [depth, window, max_message], .. } = plan.clone();
        let failed = |cause| refusal(format_args!("no queue on {}", card.nic.name), cause);
        let (attributes, receives) = (&card.nic.attributes, depth.min(128));
        let segments = attributes.max_sge.min(attributes.max_sge_rd).clamp(1, 16) as usize;
        let capacity = |segments| Capacity { sends: depth, receives, segments, inline_bytes: 0 };
        let entries = 2 * (depth + receives);
        let queue_bytes = capacity(segments).pinned_bytes() + capacity(1).pinned_bytes();
        let _locked =
            maker.registrar.reserve(queue_bytes + CompletionQueue::pinned_bytes(entries), 0)?;
        let completions = CompletionQueue::new(&card.nic, entries).map_err(failed)?;
        let queue = |[batches, signals]: [u64; 2], segments, target_of, window| {
            let mut pair = QueuePair::new(&completions, capacity(segments), &path, target_of)
                .map_err(failed)?;
            (0..receives).try_for_each(|_| pair.post_signal_receive(signals))?;
            Ok::<_, Error>(SendQueue::new(pair, batches, window))
        };
        let active = queue(ACTIVE, segments, &[], Some(window))?;
        let passive = queue(PASSIVE, 1, maker.directions, None)?;
        let ids = [active.pair.id, passive.pair.id];
        let (windows, exposed, free_windows, revoked, last_job) = Default::default();
        let state = State { windows, passive, active, exposed, free_windows, revoked, last_job };
        Ok(Self {
            ends,
            ids,
            card: card.clone(),
            limits: (max_message.min(window / 4).max(1), segments),
            state: Mutex::new(Some(state)),
            completions,
            failure,
            runtime: maker.runtime.clone(),
            link_limit: maker.link_limit,
            _locked,
        })
    }

    pub(crate) fn connect(&self, path: &Path, [active, passive]: [QueueId; 2]) -> Result<()> {
        let connected = self.with(|state, _| {
            let connected = state.active.pair.connect(path, passive);
            Ok(connected.and_then(|()| state.passive.pair.connect(path, active)))
        });
        connected?.map_err(|cause| refusal(&self.card.nic.name, cause))
    }

    /// Changes the state and posts what that allows. Any error ends the link.
    fn with<T>(
        &self,
        change: impl FnOnce(&mut State, &mut DeferredDrop) -> Result<T>,
    ) -> Result<T> {
        let mut deferred = DeferredDrop::default();
        let outcome = self.state.lock().as_mut().map(|state| {
            self.failure.check()?;
            let changed = change(state, &mut deferred)?;
            state
                .passive
                .post_pending()
                .and_then(|()| state.active.post_pending())
                .map(|()| changed)
        });
        let outcome = outcome.unwrap_or_else(|| Err(closed()));
        let outcome = outcome.map_err(|why| self.failure.set(broken(why)));
        for job in deferred.jobs.into_iter().filter(|job| !job.is_cancelled) {
            if let Purpose::Awaited { done, _held, .. } = job.purpose {
                drop(_held);
                let _ = done.send(());
            }
        }
        outcome
    }

    /// Handles completions until the link ends, and then fences everything.
    pub(crate) async fn drive(self: Arc<Self>) {
        let handle = || async {
            self.completions.arm(true)?;
            while self.with(|state, deferred| {
                self.completions.poll(|it| state.complete(it.id, it.immediate, deferred))
            })? {
                tokio::task::consume_budget().await;
            }
            Ok(())
        };
        tokio::select! {
            why = self.completions.on_events(handle) => drop(self.failure.set(broken(why))),
            _ = self.failure.wait() => {}
        }
        let state = self.state.lock().take();
        drop(state);
    }

    /// Ends once a message has got through.
    pub(crate) async fn ping(self: &Arc<Self>) -> Result<()> {
        // SAFETY: it names no memory.
        unsafe { self.run(0, [Request::message(RELEASED)].into(), None, None) }.await
    }

    /// Runs requests on what the peer has exposed under `ticket`. WRITEs come with the total that
    /// this rail is to write there. If the ticket is revoked this never ends: the peer tells the
    /// engine why, and the engine drops this future.
    ///
    /// # Safety
    /// The requests must name only memory and registrations that `held` keeps, as it allows.
    pub(crate) async unsafe fn run(
        self: &Arc<Self>,
        ticket: u32,
        requests: VecDeque<Request>,
        written: Option<usize>,
        _held: Option<Arc<Held>>,
    ) -> Result<()> {
        let (done, finished) = oneshot::channel();
        let id = self.with(|state, _| {
            let id = state.new_job();
            if !state.revoked.contains(&ticket) {
                let purpose = Purpose::Awaited { ticket, done, _held: _held.clone() };
                // SAFETY: the caller vouches for it.
                unsafe {
                    state.active.submit(id, requests, written.map(|it| (ticket, it)), purpose)
                };
            }
            Ok(id)
        })?;
        let _running =
            Running { rail: self, id, writable: _held.is_some_and(|it| it.is_destination()) };
        self.outcome(finished).await
    }

    pub(crate) async fn outcome(&self, signal: oneshot::Receiver<()>) -> Result<()> {
        match signal.await {
            Ok(()) => self.failure.check(),
            Err(_) => Err(self.failure.wait().await),
        }
    }

    /// Allocates some of the windows that are missing for `count`, and says whether any were.
    pub(crate) fn allocate_windows(&self, count: usize) -> Result<bool> {
        let missing = self.with(|state, _| Ok(count.saturating_sub(state.free_windows.len())))?;
        let new = (0..missing.min(16)).map(|_| Window::new(&self.card.nic));
        let new = new.collect::<Result<Vec<_>, _>>().map_err(|cause| self.no_window(cause))?;
        self.with(|state, _| {
            state.free_windows.extend(state.windows.len()..state.windows.len() + new.len());
            state.windows.extend(new);
            Ok(missing > 0)
        })
    }

    fn no_window(&self, cause: std::io::Error) -> Error {
        Error::io(format_args!("no memory window on {}", self.card.nic.name), cause)
    }

    /// Opens `spans` of `held` to the peer until [`close`](Self::close). Returns their keys, and
    /// two signals: when the keys work, and when the peer's last WRITE has landed.
    pub(crate) fn open(
        &self,
        ticket: u32,
        spans: &[(Registration, Range<usize>)],
        held: &Arc<Held>,
    ) -> Result<(Vec<u32>, [oneshot::Receiver<()>; 2])> {
        let ((done, bound), (landed, has_landed)) = (oneshot::channel(), oneshot::channel());
        let (writable, mut binds) = (held.is_destination(), VecDeque::new());
        self.with(|state, _| {
            let (mut keys, mut windows) = (Vec::new(), Vec::new());
            for (registration, addresses) in spans {
                if !registration.access.windows {
                    keys.push(registration.remote_key());
                    continue;
                }
                if state.free_windows.is_empty() {
                    state
                        .windows
                        .push(Window::new(&self.card.nic).map_err(|it| self.no_window(it))?);
                }
                let window = state.free_windows.pop().unwrap_or(state.windows.len() - 1);
                let (bind, key) = state.windows[window].bind(registration, addresses, writable);
                binds.push_back(bind);
                keys.push(key);
                windows.push(window);
            }
            let (landed, held) = (Some(landed), held.clone());
            state.exposed.insert(ticket, Exposed { windows, landed, is_revoked: false, held });
            if binds.is_empty() {
                let _ = done.send(());
            } else {
                let (id, purpose) =
                    (state.new_job(), Purpose::Awaited { ticket, done, _held: None });
                // SAFETY: `exposed` keeps the memory until the windows are closed again, which this
                // queue does in order, or until the pair is gone.
                unsafe { state.passive.submit(id, binds, None, purpose) };
            }
            Ok((keys, [bound, has_landed]))
        })
    }

    /// Ends an exposure. Unless the peer is known to be `done` with it, it is revoked first.
    pub(crate) fn close(self: &Arc<Self>, ticket: u32, done: bool) {
        let revoked = self.with(|state, deferred| {
            let Some(exposed) = state.exposed.get_mut(&ticket).filter(|_| !done) else {
                state.invalidate(ticket, deferred);
                return Ok(None);
            };
            exposed.is_revoked = true;
            let writable = exposed.held.is_destination();
            state.signal(PASSIVE, Request::message(ticket));
            Ok(Some(writable))
        });
        if let Ok(Some(writable)) = revoked {
            self.fence_later(writable, move |it| {
                it.exposed.get(&ticket).is_some_and(|it| it.is_revoked)
            });
        }
    }

    /// Ends the link if `is_stuck` still holds after the drain timeout.
    fn fence_later(
        self: &Arc<Self>,
        writable: bool,
        is_stuck: impl Fn(&State) -> bool + Send + 'static,
    ) {
        let (rail, timeout) =
            (Arc::downgrade(self), if writable { DRAIN_TIMEOUT } else { self.link_limit });
        self.runtime.spawn(async move {
            tokio::time::sleep(timeout).await;
            let Some(rail) = rail.upgrade() else { return };
            let _ = rail.with(|state, deferred| {
                // It may be this process that was held up.
                while rail.completions.poll(|it| state.complete(it.id, it.immediate, deferred))? {}
                match is_stuck(state) {
                    true => Err(Error::unavailable("a stopped transfer did not drain in time")),
                    false => Ok(()),
                }
            });
        });
    }
}

/// Cancels a job if its future is dropped.
struct Running<'a> {
    rail: &'a Arc<Rail>,
    id: u64,
    writable: bool,
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let id = self.id;
        let draining = self.rail.with(|state, deferred| {
            deferred.jobs.extend(state.active.cancel(id));
            Ok(state.active.has(id))
        });
        if draining.unwrap_or(false) {
            self.rail.fence_later(self.writable, move |state| state.active.has(id));
        }
    }
}

impl State {
    fn new_job(&mut self) -> u64 {
        self.last_job += 1;
        self.last_job
    }

    fn signal(&mut self, through: [u64; 2], request: Request) {
        let id = self.new_job();
        let queue = if through == ACTIVE { &mut self.active } else { &mut self.passive };
        // SAFETY: a signal names no memory.
        unsafe { queue.submit(id, [request].into(), None, Purpose::Signal) };
    }

    fn complete(&mut self, id: u64, immediate: u32, deferred: &mut DeferredDrop) -> Result<()> {
        let ticket = immediate & !RELEASED;
        if id == ACTIVE[0] {
            deferred.jobs.extend(self.active.complete());
        } else if id == PASSIVE[0] {
            match self.passive.complete() {
                Some(Job { purpose: Purpose::Closing(ticket), .. }) => {
                    self.forget(ticket, deferred)
                }
                job => deferred.jobs.extend(job),
            }
        } else if id == ACTIVE[1] {
            self.active.pair.post_signal_receive(id)?;
            self.revoked.truncate(MAX_REVOKED - 1);
            self.revoked.push_front(ticket);
            let is_for_it = |purpose: &Purpose| matches!(purpose, Purpose::Awaited { ticket: it, .. } if *it == ticket);
            deferred.jobs.extend(self.active.cancel_ticket(ticket, is_for_it));
            self.signal(ACTIVE, Request::message(ticket | RELEASED).after_reads());
        } else {
            self.passive.pair.post_signal_receive(id)?;
            match self.exposed.get_mut(&ticket) {
                Some(exposed) if immediate == ticket => {
                    _ = exposed.landed.take().map(|it| it.send(()))
                }
                Some(Exposed { is_revoked: true, .. }) => self.invalidate(ticket, deferred),
                _ => {}
            }
        }
        Ok(())
    }

    /// Invalidates an exposure's windows, and lets go of its memory once that is done.
    fn invalidate(&mut self, ticket: u32, deferred: &mut DeferredDrop) {
        let Some(exposed) = self.exposed.get_mut(&ticket) else { return };
        exposed.is_revoked = false;
        let requests =
            VecDeque::from_iter(exposed.windows.iter().map(|&at| self.windows[at].invalidate()));
        if requests.is_empty() {
            return self.forget(ticket, deferred);
        }
        let id = self.new_job();
        // SAFETY: they name only windows, which stay until no request is left.
        unsafe { self.passive.submit(id, requests, None, Purpose::Closing(ticket)) };
    }

    fn forget(&mut self, ticket: u32, deferred: &mut DeferredDrop) {
        let exposed = self.exposed.remove(&ticket);
        self.free_windows.extend(exposed.iter().flat_map(|exposed| &exposed.windows));
        deferred.exposures.extend(exposed);
    }
}

impl Drop for State {
    fn drop(&mut self) {
        // Or a bind that is still queued could name a window that is gone.
        self.passive.pair.fail();
        self.active.pair.fail();
    }
}
