//! Carrying out the commands of one half of a transfer, and reporting each to the protocol.

use std::{
    collections::VecDeque,
    future::poll_fn,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    task::Poll,
    time::Instant,
};

use futures::{
    FutureExt, StreamExt, TryStreamExt,
    future::BoxFuture,
    stream::{self, FuturesUnordered},
};
use hashbrown::HashMap;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::{
    admission::{Planner, cut},
    staging::Staged,
};
use crate::{
    Buffer, Code, DeviceType, Error, Region, Result,
    engine::{
        Engine,
        connection::{Connection, Path, Side},
    },
    protocol::{Answer, Command, PARTS_IN_FLIGHT, Part, Progress, TaskId, Work},
    transport::{MemoryManager, Pushed},
};

/// The driver's side of one half of a transfer.
pub struct Transfer<'a> {
    engine: &'a Arc<Engine>,
    connection: &'a Connection,
    task: TaskId,
    stopped: &'a CancellationToken,
    /// Commands that follow from the peer's messages, and those that follow from our own reports.
    commands: Mutex<mpsc::UnboundedReceiver<Command>>,
    own_commands: Mutex<VecDeque<Command>>,
    /// What the backend last said of each type of memory.
    admitted: Mutex<HashMap<DeviceType, bool>>,
    path: AtomicUsize,
    /// Copies, and their bytes.
    staged: [AtomicU64; 2],
}

/// What a transfer works on.
#[derive(Clone, Copy)]
enum Memory<'a> {
    /// With what is left of its plan, once that has been begun.
    Region(&'a Region, &'a Mutex<Option<Planner>>),
    /// The lengths of the buffers that are to be mapped, and where those go.
    Mapped(&'a [usize], &'a Mutex<Vec<Buffer>>),
}

fn unfit() -> Error {
    Error::new(Code::Internal, "a transfer was given a step that does not fit it")
}

impl<'a> Transfer<'a> {
    pub(super) fn new(
        engine: &'a Arc<Engine>,
        connection: &'a Connection,
        task: TaskId,
        commands: mpsc::UnboundedReceiver<Command>,
        stopped: &'a CancellationToken,
    ) -> Self {
        // Nobody spins for a transfer's messages.
        connection.arm();
        let (commands, (own_commands, admitted, path, staged)) =
            (commands.into(), Default::default());
        Self { engine, connection, task, stopped, commands, own_commands, admitted, path, staged }
    }

    pub(super) fn engine(&self) -> &'a Arc<Engine> {
        self.engine
    }

    pub(super) fn connection(&self) -> &'a Connection {
        self.connection
    }

    pub(super) fn path(&self) -> &'a Path {
        &self.connection.paths().all()[self.path.load(Relaxed)]
    }

    pub(super) fn admitted(&self) -> MutexGuard<'_, HashMap<DeviceType, bool>> {
        self.admitted.lock()
    }

    pub(super) fn work(&self) -> Work {
        Work {
            transport: Some(self.path().transport().clone()),
            staging_copies: self.staged[0].load(Relaxed),
            staged_bytes: self.staged[1].load(Relaxed),
            ..Work::default()
        }
    }

    fn is_sender(&self) -> bool {
        matches!(self.task, TaskId::Serve(_))
    }

    /// For a source, ends once it will not be read again; for a destination, once it is full.
    pub(super) async fn run(&self, region: Region) -> Result<()> {
        self.follow_commands(region.len(), Memory::Region(&region, &Mutex::default())).await
    }

    /// The receiving half of a mapped receive: one buffer for each of `lens`.
    pub(super) async fn map(&self, lens: &[usize]) -> Result<Vec<Buffer>> {
        let (len, buffers) =
            (lens.iter().fold(0usize, |sum, len| sum.saturating_add(*len)), Mutex::default());
        self.follow_commands(len, Memory::Mapped(lens, &buffers)).await?;
        Ok(buffers.into_inner())
    }

    fn report(&self, progress: Progress<'_>) {
        let now = Instant::now();
        let ((), outputs) =
            self.engine.state.feed(Some((self.task, &mut self.own_commands.lock())), |state| {
                state.machine(now).progress(self.task, progress)
            });
        self.engine.run(outputs);
    }

    async fn follow_commands(&self, len: usize, memory: Memory<'_>) -> Result<()> {
        let reaches = |path: &Path| match memory {
            Memory::Region(region, _) => path.reaches(region),
            Memory::Mapped(..) => true,
        };
        let reaches = self.connection.paths().all().iter().map(reaches).collect();
        self.report(Progress::Ready { len, reaches, slot: self.engine.staging.slot() });
        let mut steps = FuturesUnordered::new();
        // For each exposed part by its offset: where the peer's answer goes.
        let mut exposed = Vec::<(usize, oneshot::Sender<Answer>)>::new();
        poll_fn(|cx| {
            loop {
                let own = self.own_commands.lock().pop_front();
                let command = match own
                    .map(Some)
                    .map_or_else(|| self.commands.lock().poll_recv(cx), Poll::Ready)
                {
                    Poll::Ready(Some(command)) => command,
                    Poll::Ready(None) => {
                        return Poll::Ready(Err(Error::new(
                            Code::Cancelled,
                            "the transfer was stopped",
                        )));
                    }
                    Poll::Pending => match steps.poll_next_unpin(cx) {
                        Poll::Ready(Some(Err(error))) => return Poll::Ready(Err(error)),
                        Poll::Ready(Some(Ok(()))) => continue,
                        _ if self.own_commands.lock().is_empty() => return Poll::Pending,
                        _ => continue,
                    },
                };
                match command {
                    Command::Finish(result) => return Poll::Ready(result),
                    Command::UsePath(path) => self.path.store(path, Relaxed),
                    Command::Release(offset, answer) => {
                        let at = exposed.iter().position(|(it, _)| *it == offset);
                        at.map(|at| exposed.swap_remove(at).1.send(answer));
                    }
                    command => steps.push(self.step(command, memory, &mut exposed)?),
                }
            }
        })
        .await
    }

    fn step<'s>(
        &'s self,
        command: Command,
        memory: Memory<'s>,
        exposed: &mut Vec<(usize, oneshot::Sender<Answer>)>,
    ) -> Result<BoxFuture<'s, Result<()>>> {
        Ok(
            match (command, memory, self.path().memory()) {
                (Command::Plan, Memory::Region(region, planner), Some(bulk)) => {
                    self.plan_next(bulk, region, planner).boxed()
                }
                (Command::Expose(part), Memory::Region(region, _), Some(bulk)) => {
                    let (sender, answer) = oneshot::channel();
                    exposed.retain(|(_, it)| !it.is_closed());
                    exposed.push((part.range.start, sender));
                    self.expose(bulk, region, part, answer).boxed()
                }
                (
                    Command::Move { range, descriptor, device_type },
                    Memory::Region(region, _),
                    Some(bulk),
                ) => async move {
                    self.move_part(bulk, region, range, (&descriptor, &device_type)).await
                }
                .boxed(),
                (Command::Map(descriptor), Memory::Mapped(lens, buffers), Some(bulk)) => {
                    async move {
                        let mapped = bulk.map(&descriptor, lens).await?;
                        *buffers.lock() = mapped;
                        self.report(Progress::Mapped);
                        Ok(())
                    }
                    .boxed()
                }
                (Command::Read(range), Memory::Region(region, _), _) => {
                    self.read(region.slice(range)).boxed()
                }
                (Command::Write(offset, bytes), Memory::Region(region, _), _) => async move {
                    self.write(region.slice(offset..offset + bytes.len()), &bytes).await
                }
                .boxed(),
                _ => return Err(unfit()),
            },
        )
    }

    /// The memory that the transport is to use for `part`: itself, or a staging slot.
    async fn stage_if(
        &self,
        staged: bool,
        part: Region,
        exposing: bool,
    ) -> Result<(Region, Option<Staged<'a>>)> {
        if !staged {
            return Ok((part, None));
        }
        self.staged[0].fetch_add(1, Relaxed);
        self.staged[1].fetch_add(part.len() as u64, Relaxed);
        let share = self.connection.paths().share();
        let staged = self.engine.stage(part, (share, exposing), self.stopped).await?;
        Ok((staged.host()?, Some(staged)))
    }

    async fn unstage(&self, staged: Option<Staged<'_>>) -> Result<()> {
        match staged {
            Some(staged) => self.engine.unstage(staged).await,
            None => Ok(()),
        }
    }

    async fn plan_next(
        &self,
        bulk: &dyn MemoryManager,
        region: &Region,
        planner: &Mutex<Option<Planner>>,
    ) -> Result<()> {
        let begun = planner.lock().take();
        let mut rest = match begun {
            Some(rest) => rest,
            None => Planner::new(region, self.plan(bulk, region, None).await, bulk.max_runs()),
        };
        let progress = rest.next_parts(self.max_staged(bulk));
        *planner.lock() = Some(rest);
        self.report(progress);
        Ok(())
    }

    async fn expose(
        &self,
        bulk: &dyn MemoryManager,
        region: &Region,
        Part { range, staged }: Part,
        answer: oneshot::Receiver<Answer>,
    ) -> Result<()> {
        let offset = range.start;
        let (part, staged) = self.stage_if(staged, region.slice(range), true).await?;
        let device = if part.is_host() { None } else { part.first_device() };
        let on = device.map(|(device, _)| device.device_type().clone());
        let mut exposure = bulk.expose(part).await?;
        let (device_type, descriptor) = (on.as_ref(), exposure.descriptor());
        self.report(Progress::Exposed { offset, device_type, descriptor });
        let answer = tokio::select! {
            biased;
            answer = answer => Some(answer.map_err(|_| unfit())?),
            filled = async { exposure.filled().await }, if !self.is_sender() => filled.map(|()| None)?,
        };
        match (answer, on) {
            (Some(Answer::Pulled), on) => {
                exposure.pulled()?;
                if on.is_some() {
                    exposure.release().await;
                }
            }
            (Some(Answer::Refused(why @ Some(_))), Some(on)) => {
                _ = self.path().record(Side::Here, &on, why)
            }
            _ => {}
        }
        drop(exposure);
        self.unstage(staged).await?;
        self.report(Progress::Released { offset });
        Ok(())
    }

    async fn move_part(
        &self,
        bulk: &dyn MemoryManager,
        region: &Region,
        range: Range<usize>,
        theirs @ (descriptor, _): (&[u8], &DeviceType),
    ) -> Result<()> {
        let local = region.slice(range.clone());
        let plan = match self.plan_against(bulk, theirs, &local).await {
            Ok(plan) => plan,
            Err(why) => {
                self.report(Progress::Refused { range, why });
                return Ok(());
            }
        };
        let move_piece = |(part, piece): (Part, Region)| async move {
            let (piece, staged) = self.stage_if(part.staged, piece, false).await?;
            let lent = match self.is_sender() {
                true => {
                    bulk.push(descriptor, part.range.start, piece, !part.staged).await?
                        == Pushed::Lent
                }
                false => bulk.pull(descriptor, part.range.start, piece).await.map(|()| false)?,
            };
            self.unstage(staged).await.map(|()| lent)
        };
        let pieces = stream::iter(cut(&local, plan, (bulk.max_runs(), self.max_staged(bulk))));
        let moved = pieces.map(move_piece).buffer_unordered(PARTS_IN_FLIGHT);
        let lent = moved.try_fold(false, |any, lent| std::future::ready(Ok(any || lent))).await?;
        self.report(Progress::Moved { range, lent });
        Ok(())
    }

    /// On a link with no bulk path: has the protocol put these bytes in a message.
    async fn read(&self, piece: Region) -> Result<()> {
        let (piece, staged) = self.stage_if(!piece.is_host(), piece, false).await?;
        self.report(Progress::Read(&|tail| piece.append_to(tail)));
        self.unstage(staged).await
    }

    async fn write(&self, part: Region, bytes: &[u8]) -> Result<()> {
        for (at, piece) in part.chunks(self.engine.staging.slot()) {
            let (piece, staged) = self.stage_if(!piece.is_host(), piece, false).await?;
            piece.copy_from(&bytes[at..at + piece.len()]);
            self.unstage(staged).await?;
        }
        self.report(Progress::Written);
        Ok(())
    }
}
