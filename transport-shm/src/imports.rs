//! The peer's device memory that is mapped here, until the peer says to [close](crate::exports) it.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    ops::Range,
    os::fd::OwnedFd,
    sync::{Arc, mpsc},
    time::Duration,
};

use parking_lot::Mutex;
use rangemap::RangeSet;
use rustix::{
    event::{PollFd, PollFlags, poll},
    io::{Errno, retry_on_intr},
    net::{Shutdown, shutdown},
    process::{Pid, PidfdFlags, pidfd_open},
};
use transport_core::{
    Buffer, Code, Completion, Device, DeviceId, Error, MemoryHandle, PieceHandle, Pieces, Result,
    block_on,
};

use crate::{
    cma::credentials,
    exports::{Export, Exports},
    message::{Message, Outbox, PieceList},
    socket,
};

/// A peer that is silent for this long has failed its transfer anyway.
const PIECES_WITHIN: Duration = Duration::from_secs(10);

/// One export, on each device that has imported or refused it. It is locked meanwhile, and `None` once closed.
type Entry = Arc<Mutex<Option<Vec<(DeviceId, Result<Import>)>>>>;
/// A buffer, and what ends once it is closed.
type Import = (Buffer, Completion);
type Job = Box<dyn FnOnce() + Send>;

/// Those of one link.
pub(crate) struct Imports {
    outbox: Outbox,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    open: BTreeMap<u64, Entry>,
    /// A descriptor travels apart from the message that closes it, and may come second.
    closed: RangeSet<u64>,
    next_request: u64,
    requests: HashMap<u64, mpsc::Sender<Result<Vec<PieceHandle>>>>,
    /// To the thread that waits for mappings to close. That may take longer than the worker lives.
    closer: Option<mpsc::Sender<Job>>,
}

fn withdrawn() -> Error {
    Error::new(Code::FailedPrecondition, "the peer has taken the memory back")
}

impl State {
    fn closer(&mut self) -> Result<&mpsc::Sender<Job>> {
        let closer = self.closer.take().map(Ok).unwrap_or_else(|| {
            let (closer, jobs) = mpsc::channel::<Job>();
            let thread = std::thread::Builder::new().name("tensorlane-ipc".into());
            thread.spawn(move || jobs.into_iter().for_each(|job| job())).map(|_| closer)
        });
        Ok(self.closer.insert(closer.map_err(|cause| Error::io("start a thread", cause))?))
    }

    /// Closes those of `ids` that are open, and runs `then` once they and all before them are closed.
    fn close(&mut self, ids: Range<u64>, then: impl FnOnce() + Send + 'static) -> Result<()> {
        let open = Vec::from_iter(self.open.range(ids.clone()).map(|(id, _)| *id));
        let entries = Vec::from_iter(open.iter().filter_map(|id| self.open.remove(id)));
        self.closed.insert(ids);
        let job = move || {
            let imports = entries.iter().flat_map(|entry| entry.lock().take()).flatten();
            let closing = Vec::from_iter(imports.filter_map(|(_, import)| Some(import.ok()?.1)));
            closing.into_iter().for_each(|closed| _ = block_on(closed));
            then();
        };
        self.closer()?.send(Box::new(job)).map_err(crate::broken)
    }
}

impl Imports {
    pub(crate) fn new(outbox: Outbox) -> Arc<Self> {
        Arc::new(Self { outbox, state: Mutex::default() })
    }

    /// The buffer of `export` on `device`, which only the first call has to map. It blocks.
    pub(crate) fn open(self: &Arc<Self>, export: &Export, device: &dyn Device) -> Result<Buffer> {
        let Export { id, ref handle, has_pieces } = *export;
        let entry = match &mut *self.state.lock() {
            state if id == u64::MAX || state.closed.contains(&id) => return Err(withdrawn()),
            state => state.open.entry(id).or_insert_with(|| Arc::new(Some(vec![]).into())).clone(),
        };
        let mut imports = entry.lock();
        let imports = imports.as_mut().ok_or_else(withdrawn)?;
        let buffer_of =
            |import: &Result<Import>| import.as_ref().map(|it| it.0.clone()).map_err(Error::clone);
        if let Some((_, import)) = imports.iter().find(|(on, _)| *on == device.id()) {
            return buffer_of(import);
        }
        let import = device.import(match has_pieces {
            true => {
                MemoryHandle::IpcPieces(handle.to_vec(), Arc::new(PeerPieces(self.clone(), id)))
            }
            false => MemoryHandle::Ipc(handle.to_vec()),
        });
        let import = import.map(|buffer| (buffer.clone(), device.closed(&buffer)));
        let buffer = buffer_of(&import);
        let may_pass =
            |why: &Error| matches!(why.code(), Code::ResourceExhausted | Code::DeadlineExceeded);
        if !buffer.as_ref().is_err_and(may_pass) {
            imports.push((device.id(), import));
        }
        buffer
    }

    pub(crate) fn on_close(&self, ids: Range<u64>) -> Result<()> {
        if ids.is_empty() {
            return Err(Error::protocol("it closed no memory"));
        }
        let (outbox, closed) = (self.outbox.clone(), Message::Closed(ids.clone()));
        self.state.lock().close(ids, move || _ = outbox.send((closed, None)))
    }

    pub(crate) fn on_pieces(&self, request: u64, handles: PieceList, files: Vec<OwnedFd>) {
        let mut files = files.into_iter();
        let join = |bytes: Option<Vec<u8>>| {
            let handle =
                bytes.map(PieceHandle::Bytes).or_else(|| files.next().map(PieceHandle::File));
            handle.ok_or_else(|| {
                Error::new(Code::ResourceExhausted, "no descriptor is free for the peer's memory")
            })
        };
        let handles = handles.map_err(|why| Error::new(Code::FailedPrecondition, why));
        let handles = handles.and_then(|handles| handles.into_iter().map(join).collect());
        self.state.lock().requests.remove(&request).map(|reply| reply.send(handles));
    }

    /// Ends the link. Each side shuts its half of the socket once it has closed all that it had
    /// mapped, as the kernel does for one that dies. Until the peer has, our memory stays allocated.
    pub(crate) fn leave(&self, socket: Arc<OwnedFd>, exports: Arc<Exports>) {
        let mut state = self.state.lock();
        state.requests.clear();
        if state.open.is_empty() && state.closer.is_none() && exports.is_empty() {
            return state.closed.insert(0..u64::MAX);
        }
        if let Ok(leaving) = postcard::to_stdvec(&Message::Leaving) {
            let _ = socket::send(&socket, &leaving, &[]);
        }
        let _ = state.close(0..u64::MAX, move || {
            let _ = shutdown(&socket, Shutdown::Write);
            if !exports.is_empty() {
                wait_for_the_peer_to_leave(&socket);
                exports.clear();
            }
        });
        state.closer = None;
    }
}

/// Ends once the peer has shut its half of `socket`, or has died. A child that it has forked may
/// keep the socket open.
fn wait_for_the_peer_to_leave(socket: &OwnedFd) {
    let process = match Pid::from_raw(credentials(socket).pid)
        .map(|it| pidfd_open(it, PidfdFlags::empty()))
    {
        Some(Err(Errno::SRCH)) => return,
        process => process.and_then(Result::ok),
    };
    let mut either = vec![PollFd::new(socket, PollFlags::RDHUP)];
    either.extend(process.iter().map(|it| PollFd::new(it, PollFlags::IN)));
    let _ = retry_on_intr(|| poll(&mut either, None));
}

/// The pieces of the peer's export with this number.
struct PeerPieces(Arc<Imports>, u64);

impl Pieces for PeerPieces {
    fn handles(&self, first: usize) -> Result<Vec<PieceHandle>> {
        let (Self(imports, id), (reply, answer)) = (self, mpsc::channel());
        let request = match &mut *imports.state.lock() {
            state if state.closed.contains(id) => return Err(withdrawn()),
            state => {
                state.next_request += 1;
                state.requests.insert(state.next_request, reply);
                state.next_request
            }
        };
        let _ = imports.outbox.send((Message::WantPieces { request, id: *id, first }, None));
        let answer = answer.recv_timeout(PIECES_WITHIN);
        imports.state.lock().requests.remove(&request);
        answer.map_err(|_| Error::new(Code::DeadlineExceeded, "the peer sent no handles"))?
    }
}

impl fmt::Debug for PeerPieces {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the pieces of the peer's export {}", self.1)
    }
}
