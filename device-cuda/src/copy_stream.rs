//! A copy stream, and the thread that feeds it and waits for it.
//!
//! Copies go in windows, two at a time, so that the device is never idle. They take turns window by
//! window, so that neither a small copy nor a cancel waits for a large copy.

use std::{
    cell::{Cell, OnceCell},
    collections::VecDeque,
    rc::Rc,
    sync::{Arc, mpsc::Receiver},
    time::{Duration, Instant},
};

use tokio::sync::oneshot;
use transport_core::{Code, Error, Region, Result};

use crate::{
    batch::Batcher,
    context::{Context, OwnStream},
    gpu::Gpu,
    kernel::{Cast, Kernel, Loader, cannot_cast},
    memory::Memory,
    plan::{Plan, Scratch},
    thread::{Thread, lost},
    window::{Mover, Window},
};

/// How long the driver copies everything after there was no memory for the kernel.
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// Looking through a long queue for cancelled copies takes one part in this many of the time.
const SWEEP_SHARE: u32 = 8;

/// What the copy streams of a device share.
#[derive(Clone)]
pub(crate) struct Resources {
    pub(crate) context: Arc<Context>,
    pub(crate) memory: Arc<Memory>,
    /// Whether the driver takes a list of copies in one call.
    pub(crate) batches: bool,
    pub(crate) loader: Arc<Loader>,
}

pub(crate) struct Job {
    pub(crate) src: Region,
    pub(crate) dst: Region,
    /// The source's device, if that is another one.
    pub(crate) peer: Option<Arc<Gpu>>,
    pub(crate) cast: Option<Cast>,
}

type Reply = oneshot::Sender<Result<()>>;

#[derive(Default)]
pub(crate) struct CopyStream(Thread<(Job, Reply)>);

impl CopyStream {
    /// Ends once the bytes are visible. After a drop, the thread stops and lets go of the regions.
    pub(crate) async fn copy(&self, resources: &Resources, job: Job) -> Result<()> {
        let (resources, (reply, outcome)) = (resources.clone(), oneshot::channel());
        self.0.sender(move |jobs| serve(&resources, &jobs))?.send((job, reply)).map_err(lost)?;
        outcome.await.map_err(lost)?
    }
}

fn serve(resources: &Resources, jobs: &Receiver<(Job, Reply)>) {
    let mut copier = None;
    for (job, reply) in jobs {
        let copier = match &mut copier {
            Some(copier) => Ok(copier),
            None => Copier::new(resources).map(|new| copier.insert(new)),
        };
        match copier.and_then(|copier| Ok((copier, resources.context.enter()?))) {
            Ok((copier, _current)) => copier.copy_all((job, reply), jobs),
            Err(error) => {
                drop(job);
                let _ = reply.send(Err(error));
            }
        }
    }
}

/// A job, held by the queue while it has bytes left to start, and by each of its windows that is
/// under way. So it drops once the device has let go of its memory.
struct Running {
    job: Job,
    plan: Cell<Option<Plan>>,
    /// In elements, which are bytes unless it is a cast.
    started: Cell<usize>,
    // Declared last, so that it is sent after the regions have gone.
    outcome: Outcome,
}

/// Replies when it drops.
struct Outcome {
    reply: Option<Reply>,
    error: OnceCell<Error>,
}

impl Drop for Outcome {
    fn drop(&mut self) {
        if let Some(reply) = self.reply.take().filter(|_| !std::thread::panicking()) {
            let _ = reply.send(self.error.take().map_or(Ok(()), Err));
        }
    }
}

impl Running {
    fn new((job, reply): (Job, Reply)) -> Rc<Self> {
        let outcome = Outcome { reply: Some(reply), error: OnceCell::new() };
        Rc::new(Self { job, plan: Cell::new(None), started: Cell::new(0), outcome })
    }

    fn elements_left(&self) -> usize {
        self.job.src.len() / Cast::widths(self.job.cast)[0] - self.started.get()
    }

    /// The first error counts.
    fn fail(&self, error: Error) {
        let _ = self.outcome.error.set(error);
    }

    /// Whether to start more of it. One that is no longer wanted fails here.
    fn should_continue(&self) -> bool {
        let abandoned = self.outcome.reply.as_ref().is_none_or(Reply::is_closed);
        if abandoned || self.job.src.is_cancelled() || self.job.dst.is_cancelled() {
            self.fail(Error::new(Code::Cancelled, "the copy was stopped"));
        }
        self.outcome.error.get().is_none()
    }
}

struct Copier<'a> {
    resources: &'a Resources,
    batcher: Batcher,
    /// For the driver's copies. The kernel has a stream in each window.
    stream: OwnStream,
    /// Each with the job that it has under way.
    windows: [(Window, Option<Rc<Running>>); 2],
    /// When there last was no memory for the kernel.
    short_at: Option<Instant>,
}

impl<'a> Copier<'a> {
    fn new(resources: &'a Resources) -> Result<Self> {
        let context = &resources.context;
        Ok(Self {
            resources,
            batcher: Batcher::new(context, resources.batches),
            stream: OwnStream::new(context)?,
            windows: [(Window::new(context)?, None), (Window::new(context)?, None)],
            short_at: None,
        })
    }

    /// Copies `first` and all that comes meanwhile, and returns with the streams drained.
    fn copy_all(&mut self, first: (Job, Reply), more: &Receiver<(Job, Reply)>) {
        let (mut queue, mut next_sweep) = (VecDeque::from([Running::new(first)]), Instant::now());
        for turn in [0, 1].into_iter().cycle() {
            let (window, pending) = &mut self.windows[turn];
            if let Some(running) = pending.take() {
                window.finish(&self.stream).unwrap_or_else(|error| running.fail(error));
            }
            queue.extend(more.try_iter().map(Running::new));
            let now = Instant::now();
            if now >= next_sweep {
                queue.retain(|running| running.should_continue());
                next_sweep = now + now.elapsed() * SWEEP_SHARE;
            }
            match std::iter::from_fn(|| queue.pop_front()).find(|running| running.should_continue())
            {
                Some(running) => match self.start(turn, &running) {
                    Ok(()) if running.elements_left() > 0 => queue.push_back(running),
                    Ok(()) => {}
                    Err(error) => running.fail(error),
                },
                None if self.windows.iter().all(|(_, pending)| pending.is_none()) => return,
                None => {}
            }
        }
    }

    /// Starts the next part of a job in a free window.
    fn start(&mut self, turn: usize, running: &Rc<Running>) -> Result<()> {
        let (job, at, resources) = (&running.job, running.started.get(), self.resources);
        let plan = running.plan.get().map_or_else(|| Plan::new(&resources.context, job), Ok)?;
        running.plan.set(Some(plan));
        let mover = match plan.kernel.and_then(|it| Some((self.kernel(turn, it)?, it))) {
            Some((kernel, scratch)) => Mover::Kernel(kernel, scratch, job.cast),
            None if job.cast.is_some() => return Err(cannot_cast("without its kernel")),
            None => Mover::Driver(plan.method),
        };
        let widths = Cast::widths(job.cast);
        let most = plan.window_len(matches!(mover, Mover::Kernel(..))) / widths[0].max(widths[1]);
        let end = at + running.elements_left().min(most);
        let mut src = job.src.slice(at * widths[0]..end * widths[0]);
        let mut dst = job.dst.slice(at * widths[1]..end * widths[1]);
        let (window, pending) = &mut self.windows[turn];
        let mut onward = None;
        if plan.bounces && dst.is_host() {
            (dst, onward) = window.bounce_to(&resources.memory, dst).map(|(a, b)| (a, Some(b)))?;
        } else if plan.bounces {
            src = window.bounce_from(&resources.memory, src, job.peer.as_deref())?;
        }
        // SAFETY: the stream is of the current context, and the plan is for this memory. `pending`
        // holds the job and so the memory until the window is finished, and the thread holds the loader.
        let started =
            unsafe { window.start([&src, &dst], onward, mover, &self.batcher, &self.stream) }?;
        *pending = Some(running.clone());
        running.started.set(at + started);
        Ok(())
    }

    /// The kernel, if it is loaded and the window has the memory for it.
    fn kernel(&mut self, turn: usize, scratch: Scratch) -> Option<Kernel> {
        let Resources { context, memory, loader, .. } = self.resources;
        let kernel = loader.kernel(context)?;
        if self.short_at.is_some_and(|it| it.elapsed() < RETRY_AFTER) {
            return None;
        }
        let Err(error) = self.windows[turn].0.equip(context, memory, scratch) else {
            return Some(kernel);
        };
        if self.short_at.replace(Instant::now()).is_none() {
            tracing::warn!(
                target: "tensorlane", %error,
                "the CUDA kernel has no room, so small pages and strided views are slow for now"
            );
        }
        None
    }
}
