//! The bulk path between one port here and one of the peer's.
//!
//! It has two queue pairs. Through the *active* one we read or write what the peer has exposed. The
//! *passive* one is the other end of the peer's active one: our windows are bound to it, so taking
//! one down never waits behind data.
//!
//! Closing a window under a running request would fail both pairs, and every other transfer with
//! them. So an exposure that ends early is first *revoked*: the peer posts no more for its ticket,
//! and says *released* behind what it has posted. What is not over within its grace is fenced by
//! destroying the pairs.

use std::{
    collections::{HashMap, VecDeque},
    ops::Range,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::oneshot};
use transport_core::{
    Error, Result,
    transport::{Direction, FirstError},
};

use crate::{
    broken,
    card::Card,
    closed,
    pins::Held,
    registration::Registration,
    send_queue::{Job, SendQueue},
    verbs::{Capacity, CompletionQueue, Course, QueueId, QueuePair, Request, Window},
};

/// How long a stopped transfer may go on writing to a destination, whose receive waits for that.
/// Nobody waits for a source, so that has the silence limit.
const GRACE: Duration = Duration::from_millis(250);
/// Revoked tickets that are remembered. A request for a forgotten one only costs the link.
const MAX_REVOKED: usize = 1024;
/// In an immediate to the passive pair, this marks a ticket as released. Without, it has landed.
pub(crate) const RELEASED: u32 = 1 << 31;

/// The ids of completions: for each pair, of its batches and of the signals that come to it.
const ACTIVE: [u64; 2] = [0, 1];
const PASSIVE: [u64; 2] = [2, 3];

pub(crate) struct Rail {
    pub(crate) card: Arc<Card>,
    /// The most bytes, and the most segments, in one request.
    pub(crate) limits: (usize, usize),
    /// `None` once the link has ended, and the card has let go of everything.
    state: Mutex<Option<State>>,
    completions: Arc<CompletionQueue>,
    pub(crate) failure: FirstError,
    runtime: Handle,
    link_limit: Duration,
}

/// Fields drop in order. A pair with bound windows cannot be destroyed, and memory is free only
/// once the pairs are.
struct State {
    windows: Vec<Window>,
    passive: SendQueue<Kept>,
    active: SendQueue<Kept>,
    exposed: HashMap<u32, Exposed>,
    free_windows: Vec<usize>,
    revoked: VecDeque<u32>,
    last_job: u64,
}

/// What a job is for.
enum Kept {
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
type Litter = (Vec<Job<Kept>>, Vec<Exposed>);

impl Rail {
    /// A rail with up to `window` bytes in flight, in requests of up to `max_message`.
    pub(crate) fn new(
        card: &Arc<Card>,
        (course, direction): (&Course, Direction),
        [depth, window, max_message]: [usize; 3],
        (failure, runtime, link_limit): (FirstError, Handle, Duration),
    ) -> Result<Self> {
        let failed = |cause| Error::io(format_args!("no queue on {}", card.nic.name), cause);
        let (attributes, receives) = (&card.nic.attributes, depth.min(128));
        let segments = attributes.max_sge.min(attributes.max_sge_rd).clamp(1, 16) as usize;
        let completions =
            CompletionQueue::new(&card.nic, 2 * (depth + receives)).map_err(failed)?;
        let queue = |[batches, signals]: [u64; 2], segments, target_of, window| {
            let capacity = Capacity { sends: depth, receives, segments, inline_bytes: 0 };
            let mut pair =
                QueuePair::new(&completions, capacity, course, target_of).map_err(failed)?;
            (0..receives).try_for_each(|_| pair.expect_signal(signals))?;
            Ok::<_, Error>(SendQueue::new(pair, batches, window))
        };
        let active = queue(ACTIVE, segments, None, Some(window))?;
        let passive = queue(PASSIVE, 1, Some(direction), None)?;
        let (windows, exposed, free_windows, revoked, last_job) = Default::default();
        let state = State { windows, passive, active, exposed, free_windows, revoked, last_job };
        Ok(Self {
            card: card.clone(),
            limits: (max_message.min(window / 4).max(1), segments),
            state: Mutex::new(Some(state)),
            completions,
            failure,
            runtime,
            link_limit,
        })
    }

    /// Of the active pair, and of the passive one.
    pub(crate) fn ids(&self) -> Result<[QueueId; 2]> {
        self.with(|state, _| Ok([state.active.pair.id, state.passive.pair.id]))
    }

    pub(crate) fn connect(&self, course: &Course, [active, passive]: [QueueId; 2]) -> Result<()> {
        self.with(|state, _| {
            let connected = state.active.pair.connect(course, passive);
            let connected = connected.and_then(|()| state.passive.pair.connect(course, active));
            connected.map_err(|cause| Error::io(&self.card.nic.name, cause))
        })
    }

    /// Changes the state and posts what that allows. Any error ends the link.
    fn with<T>(&self, change: impl FnOnce(&mut State, &mut Litter) -> Result<T>) -> Result<T> {
        let mut litter = Litter::default();
        let outcome = self.state.lock().as_mut().map(|state| {
            self.failure.check()?;
            let changed = change(state, &mut litter)?;
            state.passive.pump().and_then(|()| state.active.pump()).map(|()| changed)
        });
        let outcome = outcome.unwrap_or_else(|| Err(closed()));
        let outcome = outcome.map_err(|why| self.failure.set(broken(why)));
        for job in litter.0.into_iter().filter(|job| !job.is_cut) {
            if let Kept::Awaited { done, _held, .. } = job.kept {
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
            while self.with(|state, litter| {
                self.completions.poll(|it| state.complete(it.id, it.immediate, litter))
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
    /// this rail is to write there. If the ticket is revoked this never ends: the engine hears why
    /// from the peer, and drops it.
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
                let kept = Kept::Awaited { ticket, done, _held: _held.clone() };
                // SAFETY: the caller vouches for it.
                unsafe { state.active.submit(id, requests, written.map(|it| (ticket, it)), kept) };
            }
            Ok(id)
        })?;
        let _running =
            Running { rail: self, id, writable: _held.is_some_and(|it| it.is_destination()) };
        self.outcome(finished).await
    }

    pub(crate) async fn outcome(&self, news: oneshot::Receiver<()>) -> Result<()> {
        match news.await {
            Ok(()) => self.failure.check(),
            Err(_) => Err(self.failure.wait().await),
        }
    }

    /// Allocates some of the windows that are missing for `count`, and says whether any were.
    pub(crate) fn stock_up(&self, count: usize) -> Result<bool> {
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
    /// news of when they work and of when the peer's last WRITE has landed.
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
                let (id, kept) = (state.new_job(), Kept::Awaited { ticket, done, _held: None });
                // SAFETY: `exposed` keeps the memory until the windows are closed again, which this
                // queue does in order, or until the pair is gone.
                unsafe { state.passive.submit(id, binds, None, kept) };
            }
            Ok((keys, [bound, has_landed]))
        })
    }

    /// Takes an exposure back. Unless the peer is known to be `done` with it, it is asked first.
    pub(crate) fn close(self: &Arc<Self>, ticket: u32, done: bool) {
        let revoked = self.with(|state, litter| {
            let Some(exposed) = state.exposed.get_mut(&ticket).filter(|_| !done) else {
                state.shut(ticket, litter);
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

    /// Ends the link if `lingers` holds after the grace.
    fn fence_later(
        self: &Arc<Self>,
        writable: bool,
        lingers: impl Fn(&State) -> bool + Send + 'static,
    ) {
        let (rail, grace) = (Arc::downgrade(self), if writable { GRACE } else { self.link_limit });
        self.runtime.spawn(async move {
            tokio::time::sleep(grace).await;
            let Some(rail) = rail.upgrade() else { return };
            let _ = rail.with(|state, litter| {
                // It may be this process that was held up.
                while rail.completions.poll(|it| state.complete(it.id, it.immediate, litter))? {}
                match lingers(state) {
                    true => Err(Error::unavailable("a stopped transfer did not drain in time")),
                    false => Ok(()),
                }
            });
        });
    }
}

/// Cuts a job short if its future is dropped.
struct Running<'a> {
    rail: &'a Arc<Rail>,
    id: u64,
    writable: bool,
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let id = self.id;
        let draining = self.rail.with(|state, litter| {
            litter.0.extend(state.active.cut(id));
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
        unsafe { queue.submit(id, [request].into(), None, Kept::Signal) };
    }

    fn complete(&mut self, id: u64, immediate: u32, litter: &mut Litter) -> Result<()> {
        let ticket = immediate & !RELEASED;
        if id == ACTIVE[0] {
            litter.0.extend(self.active.complete());
        } else if id == PASSIVE[0] {
            match self.passive.complete() {
                Some(Job { kept: Kept::Closing(ticket), .. }) => self.forget(ticket, litter),
                job => litter.0.extend(job),
            }
        } else if id == ACTIVE[1] {
            self.active.pair.expect_signal(id)?;
            self.revoked.truncate(MAX_REVOKED - 1);
            self.revoked.push_front(ticket);
            let is_for_it =
                |kept: &Kept| matches!(kept, Kept::Awaited { ticket: it, .. } if *it == ticket);
            litter.0.extend(self.active.give_up(ticket, is_for_it));
            self.signal(ACTIVE, Request::message(ticket | RELEASED).after_reads());
        } else {
            self.passive.pair.expect_signal(id)?;
            match self.exposed.get_mut(&ticket) {
                Some(exposed) if immediate == ticket => {
                    _ = exposed.landed.take().map(|it| it.send(()))
                }
                Some(Exposed { is_revoked: true, .. }) => self.shut(ticket, litter),
                _ => {}
            }
        }
        Ok(())
    }

    /// Invalidates an exposure's windows, and lets go of its memory once that is done.
    fn shut(&mut self, ticket: u32, litter: &mut Litter) {
        let Some(exposed) = self.exposed.get_mut(&ticket) else { return };
        exposed.is_revoked = false;
        let requests =
            VecDeque::from_iter(exposed.windows.iter().map(|&at| self.windows[at].invalidate()));
        if requests.is_empty() {
            return self.forget(ticket, litter);
        }
        let id = self.new_job();
        // SAFETY: they name only windows, which stay until no request is left.
        unsafe { self.passive.submit(id, requests, None, Kept::Closing(ticket)) };
    }

    fn forget(&mut self, ticket: u32, litter: &mut Litter) {
        let exposed = self.exposed.remove(&ticket);
        self.free_windows.extend(exposed.iter().flat_map(|exposed| &exposed.windows));
        litter.1.extend(exposed);
    }
}

impl Drop for State {
    fn drop(&mut self) {
        // Or a bind that is still queued could meet a window that is gone.
        self.passive.pair.fail();
        self.active.pair.fail();
    }
}
