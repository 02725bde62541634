//! Device memory that the peer may have mapped.
//!
//! A driver leaves it undefined to free memory that another process maps, and frameworks free
//! whenever they like. So each export keeps its memory allocated until the peer has closed it:
//!
//! | Memory | The peer is told to close it |
//! |---|---|
//! | A pool: a buffer that is registered, or is sent again | When it drops, or its pieces are unmapped |
//! | Any other | When its transfer ends |
//!
//! Closing waits for all the work on the peer's device, which may be waiting for us. So a transfer
//! waits for that only for a moment.

use std::{
    any::Any,
    collections::BTreeMap,
    ops::Range,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{runtime::Handle, sync::Notify};
use transport_core::{
    Buffer, Code, Device, Error, HandleKind, MemoryHandle, PieceHandle, Pieces, Result,
    transport::blocking,
};

use crate::message::{Files, Message, Outbox};

/// How long a transfer waits for the peer to close its memory.
const PROMPT: Duration = Duration::from_millis(20);
/// While more than so many bytes have waited for so long, only registered memory is exported.
const MAX_OVERDUE: (usize, Duration) = (1 << 30, Duration::from_millis(250));
const CHECK_PIECES_EVERY: Duration = Duration::from_secs(1);

/// One buffer in a descriptor.
#[derive(Serialize, Deserialize)]
pub(crate) struct Export {
    /// Its number on this link.
    pub(crate) id: u64,
    pub(crate) handle: Bytes,
    pub(crate) has_pieces: bool,
}

/// Attached to a buffer that has a handle.
pub(crate) struct Exported {
    handle: Bytes,
    pieces: Option<Arc<dyn Pieces>>,
    was_sent: AtomicBool,
    /// For a pool: its number on each link.
    ids: Mutex<Vec<(Weak<Exports>, u64)>>,
}

impl Exported {
    pub(crate) fn of(buffer: &Buffer) -> Option<Arc<Self>> {
        buffer.attachment(0, || Err(Error::new(Code::NotFound, "no handle"))).ok()
    }

    /// It blocks.
    pub(crate) fn new(buffer: &Buffer, device: &dyn Device) -> Result<Arc<Self>> {
        let (handle, pieces) = match device.export(buffer, HandleKind::Ipc)? {
            MemoryHandle::Ipc(handle) => (handle.into(), None),
            MemoryHandle::IpcPieces(handle, pieces) => (handle.into(), Some(pieces)),
            _ => return Err(Error::new(Code::Internal, "the device gave another kind of handle")),
        };
        let (was_sent, ids) = Default::default();
        buffer.attachment(0, || Ok(Self { handle, pieces, was_sent, ids }))
    }
}

impl Drop for Exported {
    fn drop(&mut self) {
        for (link, id) in self.ids.get_mut().drain(..) {
            link.upgrade().inspect(|link| link.close(id..id + 1));
        }
    }
}

/// Those of one link.
pub(crate) struct Exports {
    outbox: Outbox,
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    next_id: u64,
    open: BTreeMap<u64, Open>,
    /// Whether the peer's last close took longer than [`PROMPT`].
    is_slow: bool,
}

struct Open {
    _memory: Box<dyn Any + Send + Sync>,
    len: usize,
    pieces: Option<Arc<dyn Pieces>>,
    is_pool: bool,
    /// When the peer was told to close it.
    closing: Option<Instant>,
}

impl State {
    fn add(&mut self, buffer: &Buffer, exported: &Exported, is_pool: bool) -> u64 {
        let (_memory, pieces) = (Box::new(buffer.keep_allocated()), exported.pieces.clone());
        self.next_id += 1;
        self.open.insert(
            self.next_id,
            Open { _memory, len: buffer.len(), pieces, is_pool, closing: None },
        );
        self.next_id
    }
}

impl Exports {
    pub(crate) fn new(outbox: Outbox) -> Arc<Self> {
        Arc::new(Self { outbox, state: Mutex::default(), changed: Notify::new() })
    }

    /// Whether memory that is not registered may be exported now.
    pub(crate) fn check_room(&self) -> Result<()> {
        let (state, (most, after)) = (self.state.lock(), MAX_OVERDUE);
        let waiting = state.open.values().take_while(|_| state.is_slow);
        let overdue = waiting.filter(|it| it.closing.is_some_and(|since| since.elapsed() > after));
        if overdue.map(|it| it.len).sum::<usize>() > most {
            let why = "the peer's device is too busy to close earlier IPC handles";
            return Err(Error::new(Code::ResourceExhausted, why).with_remedy("register the memory"));
        }
        Ok(())
    }

    /// Numbers the buffers of one exposure.
    pub(crate) fn open(
        self: &Arc<Self>,
        buffers: &[(Buffer, Arc<Exported>)],
    ) -> (Vec<Export>, Loan) {
        let mut state = self.state.lock();
        let pool_id = |(buffer, exported): &(Buffer, Arc<Exported>)| {
            let is_pool = exported.was_sent.swap(true, Relaxed) || buffer.is_registered();
            is_pool.then(|| self.pool_id(&mut state, buffer, exported))
        };
        let pool_ids = Vec::from_iter(buffers.iter().map(pool_id));
        let first = state.next_id + 1;
        let exports = buffers.iter().zip(pool_ids).map(|((buffer, exported), id)| Export {
            id: id.unwrap_or_else(|| state.add(buffer, exported, false)),
            handle: exported.handle.clone(),
            has_pieces: exported.pieces.is_some(),
        });
        (exports.collect(), Loan { exports: self.clone(), ids: first..state.next_id + 1 })
    }

    fn pool_id(self: &Arc<Self>, state: &mut State, buffer: &Buffer, exported: &Exported) -> u64 {
        let (mut ids, this) = (exported.ids.lock(), Arc::downgrade(self));
        let is_open = |id| state.open.get(id).is_some_and(|it| it.closing.is_none());
        if let Some((_, id)) = ids.iter().find(|(link, id)| link.ptr_eq(&this) && is_open(id)) {
            return *id;
        }
        let id = state.add(buffer, exported, true);
        ids.retain(|(link, _)| link.strong_count() > 0 && !link.ptr_eq(&this));
        ids.push((this, id));
        self.changed.notify_waiters();
        id
    }

    /// Tells the peer to close these, unless it has been told.
    fn close(&self, ids: Range<u64>) {
        let (mut state, mut any) = (self.state.lock(), false);
        for (_, open) in state.open.range_mut(ids.clone()).filter(|it| it.1.closing.is_none()) {
            (open.closing, any) = (Some(Instant::now()), true);
        }
        if any {
            let _ = self.outbox.send((Message::Close(ids), None));
        }
    }

    pub(crate) fn on_closed(&self, ids: Range<u64>) {
        let mut state = self.state.lock();
        let told = state.open.range(ids.start..ids.end.max(ids.start));
        let told = Vec::from_iter(told.filter_map(|(id, open)| Some((*id, open.closing?))));
        state.is_slow = told.iter().any(|(_, since)| since.elapsed() > PROMPT);
        let released = Vec::from_iter(told.iter().map(|(id, _)| state.open.remove(id)));
        // An owner's drop is the user's code, which may drop other buffers.
        drop(state);
        drop(released);
        self.changed.notify_waiters();
    }

    /// Answers the peer's [`Message::WantPieces`].
    pub(crate) fn send_pieces(&self, request: u64, id: u64, first: usize) {
        let pieces = self.state.lock().open.get(&id).and_then(|it| it.pieces.clone());
        let outbox = self.outbox.clone();
        Handle::current().spawn_blocking(move || {
            let pieces = pieces.ok_or_else(|| Error::invalid("the memory is no longer exposed"));
            let mut files = Vec::new();
            let split = |handle| match handle {
                PieceHandle::Bytes(bytes) => Some(bytes),
                PieceHandle::File(file) => {
                    files.push(file);
                    None
                }
            };
            let handles = match pieces.and_then(|it| it.handles(first)) {
                Ok(all) => Ok(all.into_iter().take(PieceHandle::BATCH).map(split).collect()),
                Err(why) => Err(why.message().chars().take(512).collect()),
            };
            let _ =
                outbox.send((Message::Pieces { request, handles }, Some(Files::Handles(files))));
        });
    }

    /// Has the peer close each pool whose pieces are unmapped here, as when a model goes to sleep,
    /// so that the device gets its memory back. It never ends.
    pub(crate) async fn watch_pieces(&self) -> Result<()> {
        let watched = || {
            let state = self.state.lock();
            let pools = state.open.iter().filter(|(_, it)| it.is_pool && it.closing.is_none());
            Vec::from_iter(pools.filter_map(|(id, it)| Some((*id, it.pieces.clone()?))))
        };
        loop {
            let changed = self.changed.notified();
            if watched().is_empty() {
                changed.await;
            }
            tokio::time::sleep(CHECK_PIECES_EVERY).await;
            let pools = watched().into_iter();
            let stale = move || Ok(Vec::from_iter(pools.filter(|(_, it)| it.are_stale())));
            for (id, _) in blocking(&Handle::current(), stale).await? {
                self.close(id..id + 1);
            }
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.state.lock().open.is_empty()
    }

    /// For when the peer has closed everything.
    pub(crate) fn clear(&self) {
        let released = std::mem::take(&mut self.state.lock().open);
        drop(released);
    }
}

/// The exports that end with one exposure.
pub(crate) struct Loan {
    exports: Arc<Exports>,
    ids: Range<u64>,
}

impl Loan {
    /// Ends once the peer has closed them, or soon, whichever comes first.
    pub(crate) async fn end(&self) {
        let Self { exports, ids } = self;
        exports.close(ids.clone());
        let closed = async {
            loop {
                let changed = exports.changed.notified();
                let is_awaited = |state: &State| {
                    !state.is_slow && state.open.range(ids.clone()).next().is_some()
                };
                if !is_awaited(&exports.state.lock()) {
                    return;
                }
                changed.await;
            }
        };
        if tokio::time::timeout(PROMPT, closed).await.is_err() {
            exports.state.lock().is_slow = true;
        }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.exports.close(self.ids.clone());
    }
}
