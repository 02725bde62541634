//! The bulk path: choosing among the three ways, and the Unix socket that two of them talk over.

use std::{
    collections::HashMap,
    os::fd::OwnedFd,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use futures::future::try_join_all;
use parking_lot::Mutex;
use tokio::{
    io::{Interest, unix::AsyncFd},
    sync::{mpsc, watch},
    time::sleep,
};
use tokio_util::task::AbortOnDropHandle;
use transport_core::{
    Buffer, Code, CopyRegistry, Device, Error, Region, Result, async_trait,
    transport::{Direction, Exposure, FirstError, MemoryManager},
};

use crate::{
    broken,
    cma::{Process, credentials},
    devices::Devices,
    exports::{Exports, Loan},
    files::{self, FileRun, Mapped, Sent},
    imports::Imports,
    message::{Descriptor, Direct, Files, MAX_MESSAGE, Message, Outbox, Outgoing},
    segment,
    slots::{Batch, Slots},
    socket,
};

/// With shorter runs, or more of them, listing them costs more than the second copy does.
const MIN_FILE_RUN: usize = 256;
const MIN_ATTACH_RUN: usize = 2048;
const MAX_RUNS: usize = 1 << 22;
/// Slots that have been idle for this long give their memory back.
const RELEASE_AFTER: Duration = Duration::from_secs(2);

pub(crate) struct Bulk {
    shared: Arc<Shared>,
    /// The peer, if we can read its memory, and whether it can read ours.
    peer: Option<Process>,
    peer_attaches: bool,
    /// A file or an IPC handle shows its whole allocation, and for good. No other user gets one.
    is_same_user: bool,
    devices: Devices,
    next_ticket: AtomicU64,
    _service: AbortOnDropHandle<()>,
}

struct Shared {
    outbox: Outbox,
    exposed: Mutex<HashMap<u64, Region>>,
    sent: Sent,
    mapped: Mapped,
    exports: Arc<Exports>,
    imports: Arc<Imports>,
    slots: Slots,
    copies: Arc<dyn CopyRegistry>,
    failure: FirstError,
}

type Socket = AsyncFd<Arc<OwnedFd>>;

/// Held by the task that serves the socket, however that ends.
struct Leave(Arc<Shared>, Arc<OwnedFd>);

impl Drop for Leave {
    fn drop(&mut self) {
        self.0.imports.leave(self.1.clone(), self.0.exports.clone());
    }
}

impl Bulk {
    /// Call this in the context of the bulk runtime.
    pub(crate) fn start(
        socket: OwnedFd,
        slots: Slots,
        peer: Option<Process>,
        peer_attaches: bool,
        copies: Arc<dyn CopyRegistry>,
        devices: &[Arc<dyn Device>],
    ) -> Result<Arc<Self>> {
        let is_same_user = credentials(&socket).uid == rustix::process::geteuid().as_raw();
        // SAFETY: an `OwnedFd` stays open.
        let socket = unsafe { AsyncFd::register(Arc::new(socket)) }.map_err(broken)?;
        let (outbox, outgoing) = mpsc::unbounded_channel();
        let (exposed, sent, mapped, failure) = Default::default();
        let (exports, imports) = (Exports::new(outbox.clone()), Imports::new(outbox.clone()));
        let devices = Devices::new(devices, exports.clone(), imports.clone());
        let shared = Arc::new(Shared {
            outbox,
            exposed,
            sent,
            mapped,
            exports,
            imports,
            slots,
            copies,
            failure,
        });
        let leave = Leave(shared.clone(), socket.get_ref().clone());
        let _service = AbortOnDropHandle::new(tokio::spawn(async move {
            let Leave(serving, _) = &leave;
            let (asked, batches) = watch::channel(None);
            let (reading, filling) = (serving.read(&socket, asked), serving.fill(batches));
            let writing = write(&socket, outgoing, &serving.sent);
            let ended = tokio::try_join!(reading, filling, writing, serving.exports.watch_pieces());
            serving.failure.set(broken(ended.as_ref().err().map_or("it closed", Error::message)));
        }));
        Ok(Arc::new(Self {
            shared,
            peer,
            peer_attaches,
            is_same_user,
            devices,
            next_ticket: AtomicU64::new(0),
            _service,
        }))
    }

    /// Runs `work`, unless the socket that it may be waiting on fails.
    async fn while_linked<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.shared.failure.check()?;
        tokio::select! {
            biased;
            outcome = work => outcome,
            error = self.shared.failure.wait() => Err(error),
        }
    }

    async fn fetch(&self, descriptor: &[u8], offset: usize, dst: Region) -> Result<()> {
        let Descriptor { ticket, direct } =
            postcard::from_bytes(descriptor).map_err(Error::protocol)?;
        let Shared { outbox, mapped, slots, copies, .. } = &*self.shared;
        let fallback_reason = match (direct, self.peer) {
            (Direct::Device(_), _) => {
                return self.devices.pull((ticket, offset), dst, &**copies).await;
            }
            _ if !dst.is_host() => {
                return Err(Error::protocol("it exposed other memory than it said"));
            }
            (Direct::Files(runs), _) => match mapped.region(&runs).await {
                Ok(src) if src.len() >= offset + dst.len() => {
                    return copies
                        .copy(src.slice(offset..offset + dst.len()), dst, Default::default())
                        .await;
                }
                Ok(_) => return Err(Error::protocol("a descriptor is too short")),
                Err(error) => Some(error),
            },
            (Direct::Addresses(runs), Some(peer)) => {
                match peer.pull(runs, offset, dst.clone()).await {
                    Err(error) if error.code() == Code::InvalidArgument => Some(error),
                    pulled => return pulled,
                }
            }
            _ => None,
        };
        slots.pull((ticket, offset), dst, outbox, &**copies).await?;
        if let Some(error) = fallback_reason {
            static LOGGED: std::sync::Once = std::sync::Once::new();
            LOGGED.call_once(|| tracing::warn!(target: "tensorlane", %error, "shm took two copies in place of one"));
        }
        Ok(())
    }
}

impl Shared {
    async fn read(&self, socket: &Socket, asked: watch::Sender<Option<Batch>>) -> Result<()> {
        let mut bytes = vec![0; MAX_MESSAGE];
        loop {
            let received = socket
                .async_io(Interest::READABLE, |socket| socket::recv(socket, &mut bytes))
                .await;
            let (len, mut files) = received.map_err(|cause| Error::io("receive", cause))?;
            let message = match len {
                0 => Message::Leaving,
                _ => postcard::from_bytes(&bytes[..len]).map_err(Error::protocol)?,
            };
            match message {
                Message::Leaving => return Err(Error::unavailable("the peer closed it")),
                Message::File { file } => {
                    let lost = || {
                        Error::new(
                            Code::ResourceExhausted,
                            "no descriptor is free for the peer's file",
                        )
                    };
                    let mapped = files.pop().ok_or_else(lost).and_then(segment::map);
                    if mapped.is_err() {
                        let _ = self.outbox.send((Message::Lost { file }, None));
                    }
                    self.mapped.insert(file, mapped);
                }
                Message::Lost { file } => self.sent.forget(file),
                Message::Forget { file } => self.mapped.remove(file),
                // Batches come one at a time, so a new one means that any before it is over.
                Message::Fill(batch) => _ = asked.send_replace(Some(batch)),
                Message::Close(ids) => self.imports.on_close(ids)?,
                Message::Closed(ids) => self.exports.on_closed(ids),
                Message::WantPieces { request, id, first } => {
                    self.exports.send_pieces(request, id, first)
                }
                Message::Pieces { request, handles } => {
                    self.imports.on_pieces(request, handles, files)
                }
            }
        }
    }

    async fn fill(&self, mut asked: watch::Receiver<Option<Batch>>) -> Result<()> {
        let mut is_released = true;
        loop {
            tokio::select! {
                changed = asked.changed() => if changed.is_err() { return Ok(()) },
                () = sleep(RELEASE_AFTER), if !is_released => {
                    is_released = self.slots.release_memory();
                    continue;
                }
            }
            is_released = false;
            let Some(batch) = *asked.borrow_and_update() else { continue };
            let source = || self.exposed.lock().get(&batch.ticket).cloned();
            self.slots.fill(batch, source, &*self.copies).await?;
        }
    }
}

async fn write(
    socket: &Socket,
    mut outgoing: mpsc::UnboundedReceiver<Outgoing>,
    files: &Sent,
) -> Result<()> {
    while let Some((message, attached)) = outgoing.recv().await {
        if let Message::Forget { file } = message {
            files.forget(file);
        }
        let bytes = postcard::to_stdvec(&message).map_err(broken)?;
        let attached = attached.as_ref().map_or(Vec::new(), Files::borrow);
        let sent = socket
            .async_io(Interest::WRITABLE, |socket| socket::send(socket, &bytes, &attached))
            .await;
        sent.map_err(|cause| Error::io("send", cause))?;
    }
    Ok(())
}

#[async_trait]
impl MemoryManager for Bulk {
    fn direction(&self) -> Direction {
        Direction::Pull
    }

    async fn failure(&self) -> Error {
        self.shared.failure.wait().await
    }

    fn mixes_types(&self) -> bool {
        false
    }

    async fn admit(&self, region: &Region) -> Result<()> {
        if region.is_writable() || region.is_host() {
            return Ok(());
        }
        if !self.is_same_user {
            let why = "the peer is another user, to whom an IPC handle would open too much";
            return Err(Error::new(Code::FailedPrecondition, why));
        }
        if !is_describable(region) {
            let why = "it has too many pages or small tensors to list them";
            return Err(Error::new(Code::FailedPrecondition, why).with_remedy("make it contiguous"));
        }
        self.devices.admit(region).await
    }

    async fn admit_exposed(&self, descriptor: &[u8], local: &Region) -> Result<()> {
        match postcard::from_bytes(descriptor).map_err(Error::protocol)? {
            Descriptor { ticket, direct: Direct::Device(handles) } => {
                self.devices.import(ticket, handles, local).await
            }
            _ => Err(Error::protocol("it exposed device memory with no handles")),
        }
    }

    async fn expose(&self, region: Region) -> Result<Box<dyn Exposure>> {
        let listable = |shortest| is_listable(&region, shortest);
        let mut loan = None;
        let direct = if !region.is_host() {
            let (handles, lent) = self.devices.expose(&region).await?;
            loan = Some(lent);
            Direct::Device(handles)
        } else if self.is_same_user && listable(MIN_FILE_RUN) && files::are_shareable(&region) {
            Direct::Files(self.shared.sent.share(&region, &self.shared.outbox)?)
        } else if listable(MIN_ATTACH_RUN) && self.peer_attaches {
            Direct::Addresses(region.runs().map(|run| (run.address().addr(), run.len)).collect())
        } else {
            Direct::None
        };
        let ticket = self.next_ticket.fetch_add(1, Ordering::Relaxed);
        let descriptor = postcard::to_stdvec(&Descriptor { ticket, direct }).map_err(broken)?;
        self.shared.exposed.lock().insert(ticket, region);
        Ok(Box::new(Exposed { shared: self.shared.clone(), ticket, descriptor, loan }))
    }

    async fn pull(&self, descriptor: &[u8], offset: usize, dst: Region) -> Result<()> {
        self.while_linked(self.fetch(descriptor, offset, dst)).await
    }

    async fn map(&self, descriptor: &[u8], lens: &[usize]) -> Result<Vec<Buffer>> {
        match postcard::from_bytes(descriptor).map_err(Error::protocol)? {
            Descriptor { direct: Direct::Files(runs), .. }
                if runs.iter().map(FileRun::len).eq(lens.iter().copied()) =>
            {
                self.while_linked(try_join_all(
                    runs.iter().map(|run| self.shared.mapped.buffer(run)),
                ))
                .await
            }
            _ if !self.is_same_user => {
                let error =
                    Error::new(Code::FailedPrecondition, "another user's memory cannot be mapped");
                Err(error.with_remedy("receive without `mapped`"))
            }
            _ => Err(Error::new(
                Code::FailedPrecondition,
                "the value is not in contiguous, shareable memory",
            )
            .with_remedy("have the sender allocate it with `empty`, or receive without `mapped`")),
        }
    }
}

fn is_listable(region: &Region, shortest_run: usize) -> bool {
    let mean = region.mean_run_len().max(1);
    region.len() / mean <= MAX_RUNS && (mean >= shortest_run || region.runs().nth(1024).is_none())
}

/// Device memory goes by its strides, so only its tensors and pages count, and not its runs.
fn is_describable(region: &Region) -> bool {
    let tensors = region.views().count();
    let pages = region.views().flat_map(|view| view.axes()).filter_map(|axis| axis.pages);
    tensors + pages.map(<[_]>::len).sum::<usize>() <= MAX_RUNS
        && tensors <= (region.len() / MIN_FILE_RUN).max(1024)
}

struct Exposed {
    shared: Arc<Shared>,
    ticket: u64,
    descriptor: Vec<u8>,
    loan: Option<Loan>,
}

#[async_trait]
impl Exposure for Exposed {
    fn descriptor(&self) -> &[u8] {
        &self.descriptor
    }

    async fn release(&mut self) {
        if let Some(loan) = &self.loan {
            loan.end().await;
        }
    }
}

impl Drop for Exposed {
    fn drop(&mut self) {
        let released = self.shared.exposed.lock().remove(&self.ticket);
        drop(released);
    }
}
