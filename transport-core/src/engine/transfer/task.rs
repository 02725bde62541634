//! The tasks that move one value: setting up its memory, and fencing that afterwards.

use std::{
    panic::AssertUnwindSafe,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use futures::{FutureExt, future::OptionFuture};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{Task, steps::Transfer};
use crate::{
    Buffer, Code, DeviceId, Error, Region, Result, Tensor, Value,
    engine::{Engine, connection::Connection},
    protocol::{
        Command, Destination, Job, PeerId, Placement, ReceiveJob, ServeId, ServeJob, Source,
        TaskId, TransferId, Work, mismatch,
    },
    region::Fence,
    value::{Claimed, Form, Landing, SourceId},
};

/// How long a stopped send waits for its backend to let go. Some cannot without the peer, and the
/// receiver needs our confirmation anyway, so the delivery does not have to wait for that.
const SOURCE_FENCE: Duration = Duration::from_millis(200);

/// Runs a task on the bulk threads. `connection` is that of the job's peer.
pub fn spawn(engine: &Arc<Engine>, task: Task, connection: Option<Arc<Connection>>) {
    let (Task { job, stopped, commands }, bulk, engine) = (task, &engine.bulk, engine.clone());
    match *job {
        Job::Serve(job) => bulk.spawn(serve(engine, job, connection, (stopped, commands))),
        Job::Receive(job) => bulk.spawn(receive(engine, job, connection, (stopped, commands))),
        Job::Erase(id, written) => bulk.spawn(async move {
            engine.erase(written).await;
            end_receive(&engine, id, Err(Error::unavailable("erased")), Work::default());
        }),
    };
}

/// What a task listens to.
type Inputs = (CancellationToken, mpsc::UnboundedReceiver<Command>);

fn no_connection() -> Error {
    Error::new(Code::Internal, "a transfer was started without a connection")
}

fn end_serve(engine: &Arc<Engine>, id: ServeId, result: Result<()>, work: Work) {
    engine.with_state(|state| {
        state.forget_task(TaskId::Serve(id));
        state.machine(Instant::now()).served(id, result, work);
    });
}

fn end_receive(engine: &Arc<Engine>, id: TransferId, result: Result<Value>, work: Work) {
    engine.with_state(|state| {
        state.forget_task(TaskId::Receive(id));
        state.machine(Instant::now()).received(id, result, work);
    });
}

/// The sending half.
async fn serve(
    engine: Arc<Engine>,
    job: ServeJob,
    connection: Option<Arc<Connection>>,
    (stopped, commands): Inputs,
) {
    let ServeJob { id, value, checked, span, .. } = job;
    let Some(connection) = connection else {
        drop(value);
        return end_serve(&engine, id, Err(no_connection()), Work::default());
    };
    let transfer = Transfer::new(&engine, &connection, TaskId::Serve(id), commands, &stopped);
    let mut fences = Vec::new();
    let work = async {
        let src = lend(&engine, Claimed::source(value)?, &stopped, &mut fences).await?;
        let sum = checked.then(|| Box::pin(engine.checksum(src.clone(), &stopped)));
        let sum = async { OptionFuture::from(sum).await.transpose() };
        tokio::try_join!(transfer.run(src), sum).map(|((), sum)| sum)
    };
    let result = until_stopped(&stopped, work.instrument(span)).await;
    let _ = tokio::time::timeout(SOURCE_FENCE, futures::future::join_all(fences)).await;
    if result.is_err()
        && let Some(memory) = transfer.path().memory()
    {
        memory.recall().await;
    }
    let work = Work { checksum: result.clone().unwrap_or(None), ..transfer.work() };
    end_serve(&engine, id, result.map(drop), work);
}

/// The receiving half, or a whole copy within this process.
async fn receive(
    engine: Arc<Engine>,
    job: ReceiveJob,
    connection: Option<Arc<Connection>>,
    (stopped, commands): Inputs,
) {
    let ReceiveJob { id, source, destination, checked, source_id, slot, span } = job;
    let origin = match (&source, &connection) {
        (Source::Local(value), _) => Origin::Here(value),
        (Source::Link(_), Some(connection)) => Origin::Peer(Transfer::new(
            &engine,
            connection,
            TaskId::Receive(id),
            commands,
            &stopped,
        )),
        (Source::Link(_), None) => {
            drop(destination);
            return end_receive(&engine, id, Err(no_connection()), Work::default());
        }
    };
    let (fences, writing, checksum, misfit, is_unwritable) = Default::default();
    let mut receiver = Receiver {
        engine: &engine,
        origin,
        checked,
        stopped: &stopped,
        fences,
        writing,
        checksum,
        misfit,
        is_unwritable,
    };
    let work = async {
        match &destination {
            Destination::Given(landing) => tokio::select! {
                biased;
                () = landing.preempted() => Err(Error::new(Code::Cancelled, "its memory is needed")),
                filled = receiver.fill_out(landing, source_id) => filled,
            },
            Destination::New(form, placement) if placement.mapped => receiver.map(id, form).await,
            Destination::New(form, placement) => receiver.fill_new(form, placement).await,
        }
    };
    let result = until_stopped(&stopped, work.instrument(span)).await;
    let Receiver { origin, fences, writing, checksum, misfit, is_unwritable, .. } = receiver;
    futures::future::join_all(fences).await;
    let mut work =
        if let Origin::Peer(transfer) = &origin { transfer.work() } else { Work::default() };
    (work.checksum, work.misfit) = (checksum, misfit);
    let may_leak = !is_unwritable
        && matches!((&origin, &destination), (Origin::Peer(_), Destination::Given(it)) if !it.is_source());
    for (value, fence) in writing {
        let len = fence.await.unwrap_or(0);
        work.written.extend((may_leak && len > 0).then_some((value, len)));
    }
    if let (Ok(_), Destination::Given(landing)) = (&result, &destination)
        && !slot.is_some_and(|slot| slot.is_awaited())
    {
        work.sample = Some(landing.sample());
    }
    drop(origin);
    drop((source, destination));
    end_receive(&engine, id, result, work);
}

enum Origin<'a> {
    Peer(Transfer<'a>),
    Here(&'a Value),
}

struct Receiver<'a> {
    engine: &'a Arc<Engine>,
    origin: Origin<'a>,
    checked: bool,
    stopped: &'a CancellationToken,
    /// Those of what is read, and those of what is written.
    fences: Vec<Fence>,
    writing: Vec<(Value, Fence)>,
    checksum: Option<u32>,
    misfit: Option<Error>,
    /// Whether the transport has found that it cannot write to the memory, so that we must not try.
    is_unwritable: bool,
}

impl Receiver<'_> {
    async fn read(&mut self, value: Value) -> Result<Region> {
        lend(self.engine, Claimed::source(value)?, self.stopped, &mut self.fences).await
    }

    async fn write(&mut self, value: Value) -> Result<Region> {
        let mut fence = Vec::new();
        let region =
            lend(self.engine, Claimed::destination(value.clone())?, self.stopped, &mut fence).await;
        self.writing.extend(fence.pop().map(|fence| (value, fence)));
        region
    }

    async fn fill_out(
        &mut self,
        landing: &Arc<Landing>,
        source: Option<SourceId>,
    ) -> Result<Value> {
        let (out, form) = (&landing.out, &landing.form);
        let mut staged = 0usize;
        let fitting = form.fit(out, |len| {
            staged = staged.saturating_add(len);
            self.engine.config.settings.check_allocation(staged).and_then(|()| Buffer::zeroed(len))
        })?;
        self.engine.make_way(landing, source).await?;
        match self.origin {
            Origin::Here(value) if value.is_same_view(out) => return Ok(out.clone()),
            // It is only part of what was published.
            Origin::Here(value) if landing.is_source() && value.overlaps(out) => {
                return Err(Error::invalid("`out` overlaps the source of the value"));
            }
            _ => {}
        }
        self.fill(&fitting.landing, form).await?;
        match (fitting.check(out), &self.origin) {
            // The bytes may be damaged, or their source taken back, and then `out` is not at fault.
            (Err(misfit), Origin::Peer(_)) => {
                self.misfit = Some(misfit);
                return Ok(out.clone());
            }
            (checked, _) => checked?,
        }
        for (from, to) in fitting.copies {
            let (from, to) = (self.read(from.into()).await?, self.write(to.into()).await?);
            self.engine.config.copies.copy(from, to, Default::default()).await?;
        }
        Ok(out.clone())
    }

    async fn fill_new(&mut self, form: &Arc<Form>, placement: &Placement) -> Result<Value> {
        let devices = match self.origin {
            Origin::Here(source) if placement.like_source => {
                Vec::from_iter(form.ties.distinct(source).tensors().map(|it| it.device().clone()))
            }
            _ => Vec::new(),
        };
        let on_host = devices.iter().chain(&placement.device).all(DeviceId::is_host);
        let (shared, placement) = (form.clone(), placement.clone());
        let build = move |engine: &Engine| {
            let mut devices = devices.iter();
            shared.build(&mut |tensor| {
                let device = devices.next().or(placement.device.as_ref());
                engine.allocate_result(device, tensor, &placement)
            })
        };
        let value =
            if on_host { build(self.engine) } else { self.engine.off_runtime(build).await }?;
        self.fill(&form.ties.distinct(&value), form).await.map(|()| value)
    }

    /// Moves the bytes of the value, each once.
    async fn fill(&mut self, landing: &Value, form: &Form) -> Result<()> {
        let dst = self.write(landing.clone()).await?;
        match self.origin {
            Origin::Peer(ref transfer) => {
                let moved = transfer.run(dst).await;
                self.is_unwritable =
                    moved.as_ref().is_err_and(|it| it.code() == Code::InvalidArgument);
                moved?
            }
            Origin::Here(source) => {
                let src = self.read(form.ties.distinct(source)).await?;
                self.engine.config.copies.copy(src, dst, Default::default()).await?;
            }
        }
        if self.checked { Box::pin(self.verify(landing, form)).await } else { Ok(()) }
    }

    /// Sums a value that has landed. The protocol compares that with the peer's sum, and a local
    /// copy is compared here.
    async fn verify(&mut self, landed: &Value, form: &Form) -> Result<()> {
        let landed = self.read(landed.clone()).await?;
        self.checksum = Some(self.engine.checksum(landed, self.stopped).await?);
        let Origin::Here(source) = self.origin else { return Ok(()) };
        let source = self.read(form.ties.distinct(source)).await?;
        let expected = self.engine.checksum(source, self.stopped).await?;
        if self.checksum == Some(expected) { Ok(()) } else { Err(mismatch("the value")) }
    }

    /// Read-only views of the sender's memory, under the lease `id`.
    async fn map(&mut self, id: TransferId, form: &Form) -> Result<Value> {
        let lease = |peer| Arc::new(Lease { engine: Arc::downgrade(self.engine), peer, id });
        let transfer = match &self.origin {
            Origin::Peer(transfer) => transfer,
            Origin::Here(source) => {
                wait_for_marks(source).await?;
                // The claim keeps a mutable borrow of the source from aliasing the views.
                let held = Arc::new((Claimed::source(Value::clone(source))?, lease(PeerId::LOCAL)));
                return source
                    .map_tensors(&mut |it| Ok(it.with_buffer(it.buffer().leased(held.clone()))));
            }
        };
        let (mut buffers, lease) =
            (transfer.map(&form.lens()).await?.into_iter(), lease(transfer.connection().peer()));
        let value = form.build(&mut |tensor| {
            if tensor.nbytes() == 0 {
                return Buffer::zeroed(0);
            }
            let buffer = buffers.next().filter(|it| it.len() == tensor.nbytes() && it.on_host());
            let wrong = || Error::new(Code::Internal, "the transport mapped other sizes");
            Ok(buffer.ok_or_else(wrong)?.leased(lease.clone()))
        })?;
        if self.checked {
            Box::pin(self.verify(&form.ties.distinct(&value), form)).await?;
        }
        Ok(value)
    }
}

/// Runs `work` until it ends or is stopped, drops it, and asks for all its memory back.
async fn until_stopped<T>(
    stopped: &CancellationToken,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let outcome = stopped.run_until_cancelled(AssertUnwindSafe(work).catch_unwind()).await;
    stopped.cancel();
    match outcome {
        Some(Ok(result)) => result,
        Some(Err(_)) => Err(Error::new(Code::Internal, "a backend panicked during the transfer")),
        None => Err(Error::new(Code::Cancelled, "the transfer was stopped")),
    }
}

/// The region of a value, once the work that its tensors were marked with has finished.
async fn lend(
    engine: &Engine,
    value: Claimed,
    stopped: &CancellationToken,
    fences: &mut Vec<Fence>,
) -> Result<Region> {
    if !value.on_host() {
        wait_for_marks(value.value()).await?;
        engine.check_backing(value.value().tensors().map(Tensor::buffer))?;
    }
    let (region, fence) = Region::fenced(value, stopped.clone());
    fences.push(fence);
    Ok(region)
}

async fn wait_for_marks(value: &Value) -> Result<()> {
    for mark in Vec::from_iter(value.tensors().filter_map(Tensor::mark).cloned()) {
        mark.await?;
    }
    Ok(())
}

/// Resolves the sender's delivery when the last view of a mapped value drops.
struct Lease {
    engine: Weak<Engine>,
    peer: PeerId,
    id: TransferId,
}

impl Drop for Lease {
    fn drop(&mut self) {
        // The machine never drops a value under its own lock.
        if let Some(engine) = self.engine.upgrade() {
            engine.with(|machine| machine.end_lease(self.peer, self.id));
        }
    }
}
