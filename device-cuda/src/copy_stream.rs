//! A copy stream, and the thread that feeds it and waits for it.
//!
//! Copies go in windows, two at a time, so that the device is never idle. They take turns window by
//! window, so that neither a small copy nor a cancel waits for a large copy. Pageable host memory
//! passes through a pinned buffer for each window.

use std::{
    cell::{Cell, OnceCell},
    collections::VecDeque,
    rc::Rc,
    sync::{Arc, mpsc::Receiver},
    time::Instant,
};

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_PITCH;
use tokio::sync::oneshot;
use transport_core::{Buffer, Code, DType, Error, Region, Result, Tensor};

use crate::{
    batch::{self, Method},
    context::{Context, Event, OwnStream},
    memory::Memory,
    pointer,
    pool::{Kind, Reuse},
    thread::{Thread, lost},
};

const WINDOW: usize = 256 << 20;
const RUNS_IN_WINDOW: usize = 1 << 16;
const BOUNCE: usize = 2 << 20;
/// Looking through a long queue for cancelled copies takes one part in this many of the time.
const SWEEP_SHARE: u32 = 8;

/// What the copy streams of a device share.
#[derive(Clone)]
pub(crate) struct Resources {
    pub(crate) context: Arc<Context>,
    pub(crate) memory: Arc<Memory>,
    /// Whether the driver takes a list of copies in one call.
    pub(crate) batches: bool,
}

pub(crate) struct Job {
    pub(crate) src: Region,
    pub(crate) dst: Region,
    /// The source's device, if that is another one.
    pub(crate) peer: Option<Arc<Context>>,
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
    started: Cell<usize>,
    // Declared last, so that it is sent after the regions have gone.
    outcome: Outcome,
}

#[derive(Clone, Copy)]
struct Plan {
    method: Method,
    bounces: bool,
    window_len: usize,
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
    stream: OwnStream,
    windows: [Window; 2],
    max_pitch: u64,
}

struct Window {
    done: Event,
    bounce: Option<Tensor>,
    /// Set while it is under way.
    pending: Option<(Onward, Rc<Running>)>,
}

/// The bytes that a window leaves in its pinned buffer, if any, and where they go from there.
type Onward = Option<(Tensor, Region)>;

impl<'a> Copier<'a> {
    fn new(resources: &'a Resources) -> Result<Self> {
        let context = &resources.context;
        let window =
            || Event::new(context).map(|done| Window { done, bounce: None, pending: None });
        let max_pitch = context.attribute(CU_DEVICE_ATTRIBUTE_MAX_PITCH).unsigned_abs().into();
        Ok(Self {
            resources,
            stream: OwnStream::new(context)?,
            windows: [window()?, window()?],
            max_pitch,
        })
    }

    /// Copies `first` and all that comes meanwhile, and returns with the stream drained.
    fn copy_all(&mut self, first: (Job, Reply), more: &Receiver<(Job, Reply)>) {
        let (mut queue, mut next_sweep) = (VecDeque::from([Running::new(first)]), Instant::now());
        for window in [0, 1].into_iter().cycle() {
            self.windows[window].finish(&self.stream);
            queue.extend(more.try_iter().map(Running::new));
            let now = Instant::now();
            if now >= next_sweep {
                queue.retain(|running| running.should_continue());
                next_sweep = now + now.elapsed() * SWEEP_SHARE;
            }
            match std::iter::from_fn(|| queue.pop_front()).find(|running| running.should_continue())
            {
                Some(running) => match self.start(window, &running) {
                    Ok(()) if running.started.get() < running.job.src.len() => {
                        queue.push_back(running)
                    }
                    Ok(()) => {}
                    Err(error) => {
                        self.stream.drain();
                        running.fail(error);
                    }
                },
                None if self.windows.iter().all(|window| window.pending.is_none()) => return,
                None => {}
            }
        }
    }

    /// Starts the next part of a job in a free window. After an error, some of it may be queued.
    fn start(&mut self, window: usize, running: &Rc<Running>) -> Result<()> {
        let (Job { src, dst, .. }, at) = (&running.job, running.started.get());
        let plan = running.plan.get().map_or_else(|| self.plan(&running.job), Ok)?;
        let (window, end) = (&mut self.windows[window], src.len().min(at + plan.window_len));
        let (src, dst) = (src.slice(at..end), dst.slice(at..end));
        let (src, dst, onward) = match plan.bounces {
            true => window.bounce(&self.resources.memory, src, dst)?,
            false => (src, dst, None),
        };
        // SAFETY: the stream is of the current context. The window holds the job and so the memory
        // until it is finished, and after an error the caller drains the stream.
        unsafe {
            batch::enqueue(&batch::pieces(&src, &dst), plan.method, self.stream.raw())?;
            window.done.record(self.stream.raw())?;
        }
        window.pending = Some((onward, running.clone()));
        running.plan.set(Some(plan));
        running.started.set(end);
        Ok(())
    }

    fn plan(&self, job @ Job { src, dst, .. }: &Job) -> Result<Plan> {
        let bounces =
            [src, dst].iter().any(|it| it.is_host() && !all_buffers(it, pointer::is_pinned));
        let run = src.mean_run_len().min(dst.mean_run_len()).max(1);
        let window_len =
            run.saturating_mul(RUNS_IN_WINDOW).min(if bounces { BOUNCE } else { WINDOW });
        Ok(Plan { method: self.method(job)?, bounces, window_len })
    }

    fn method(&self, Job { src, dst, peer }: &Job) -> Result<Method> {
        let Resources { context, batches, .. } = self.resources;
        if let Some(peer) = peer
            && !(context.enable_access_to(peer)?
                && [src, dst].iter().all(|it| all_buffers(it, pointer::is_plain)))
        {
            return Ok(Method::Peer { dst: context.raw()?, src: peer.raw()? });
        }
        Ok(Method::Direct { batches: *batches, max_pitch: self.max_pitch })
    }
}

impl Window {
    /// Puts this window's pinned buffer in the place of whichever side is on the host.
    fn bounce(
        &mut self,
        memory: &Memory,
        src: Region,
        dst: Region,
    ) -> Result<(Region, Region, Onward)> {
        let whole = match &mut self.bounce {
            Some(whole) => whole,
            None => {
                let pinned = memory.allocate(Kind::Pinned, BOUNCE, 0, Reuse::AtOnce)?;
                self.bounce.insert(Tensor::from_buffer(pinned, DType::U8, &[BOUNCE])?)
            }
        };
        let used = whole.select(&[(0..src.len() as i64).into()])?;
        if src.is_host() {
            src.copy_to(&mut used.write()?);
            Ok((Region::source(used)?, dst, None))
        } else {
            Ok((src, Region::destination(&used)?, Some((used, dst))))
        }
    }

    /// Whatever the outcome, the device has let go of this window's memory when this returns.
    fn finish(&mut self, stream: &OwnStream) {
        let Some((onward, running)) = self.pending.take() else { return };
        let landed = self.done.wait().inspect_err(|_| stream.drain()).map_err(Error::from);
        let pass_on = |(bounce, dst): (Tensor, Region)| bounce.read().map(|it| dst.copy_from(&it));
        if let Err(error) = landed.and_then(move |()| onward.map_or(Ok(()), pass_on)) {
            running.fail(error);
        }
    }
}

fn all_buffers(region: &Region, holds: impl Fn(&Buffer) -> bool) -> bool {
    let mut last = None::<&Buffer>;
    let mut buffers = region.runs().map(|run| run.buffer);
    buffers.all(|buffer| last.replace(buffer).is_some_and(|it| it.ptr_eq(buffer)) || holds(buffer))
}
