//! IPC: handles for this process's memory, and other processes' memory mapped here.
//!
//! The driver's handles cover whole allocations or [pieces](crate::pieces), of which a framework's
//! tensor is some part, so ours add where. Buffers in the same ones share a mapping.
//!
//! Closing a mapping waits for all the work on the device, and that may be a kernel which waits for
//! the very transfer that comes next. So a thread of its own closes them, under no lock.

use std::{
    collections::HashMap,
    ffi::c_char,
    sync::{Arc, LazyLock, Weak, mpsc::Sender},
};

use cudarc::driver::sys::{CUipcMem_flags, CUipcMemHandle};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use transport_core::{
    Buffer, Code, Completion, DeviceId, Error, MemoryHandle, Pieces, Result, random,
};

use crate::{
    context::Context,
    driver::{self, Failure, clean_up, output},
    pieces,
    pointer::{Allocation, address, pointer},
    reservation::Reservation,
    thread::Thread,
};

/// Tells this process from any other, whatever their PID namespaces.
fn this_process() -> u64 {
    static SEED: LazyLock<u64> = LazyLock::new(|| random().map_or(0, u64::from_le_bytes));
    *SEED ^ u64::from(std::process::id())
}

#[derive(Serialize, Deserialize)]
struct Handle {
    origin: Origin,
    memory: Memory,
    /// Where the buffer lies in that memory.
    offset: u64,
    len: u64,
}

/// Names some memory among that of all processes, for good.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Origin {
    process: u64,
    id: u64,
}

#[derive(Serialize, Deserialize)]
enum Memory {
    /// From `cuMemAlloc`, with the driver's handle.
    Whole(Vec<u8>),
    /// From `cuMemCreate`: the pieces' lengths, each with how often it repeats.
    Pieces(Vec<(u64, u32)>),
}

pub(crate) fn export(context: &Arc<Context>, buffer: &Buffer) -> Result<MemoryHandle> {
    let (_current, start) = (context.enter()?, address(buffer));
    let encode = |id, memory, base: u64| {
        let origin = Origin { process: this_process(), id };
        let handle = Handle { origin, memory, offset: start - base, len: buffer.len() as u64 };
        postcard::to_stdvec(&handle).map_err(|cause| Error::new(Code::Internal, cause.to_string()))
    };
    let allocation = Allocation::at(start)?;
    if !allocation.is_plain || !allocation.covers(start, buffer.len()) {
        let pieces = pieces::Exported::of(context, buffer)?;
        let bytes = encode(pieces.id(), Memory::Pieces(pieces.lens()), pieces.base())?;
        return Ok(MemoryHandle::IpcPieces(bytes, Arc::new(pieces)));
    }
    let ((base, _), mut handle) = (extent(start)?, CUipcMemHandle { reserved: [0; 64] });
    // SAFETY: it writes one handle.
    unsafe { driver::cuIpcGetMemHandle(&raw mut handle, base) }?;
    let handle = handle.reserved.into_iter().flat_map(c_char::to_le_bytes).collect();
    encode(allocation.id, Memory::Whole(handle), base).map(MemoryHandle::Ipc)
}

/// The start and length of the allocation around `address`, in the current context.
fn extent(address: u64) -> Result<(u64, u64), Failure> {
    let mut len = 0;
    // SAFETY: it writes two numbers.
    let base =
        output(|base| unsafe { driver::cuMemGetAddressRange_v2(base, &raw mut len, address) })?;
    Ok((base, len as u64))
}

fn malformed() -> Error {
    Error::protocol("a malformed CUDA IPC handle")
}

/// Another process's memory. Dropping it blocks.
enum Mapping {
    Whole(Opened),
    Pieces(Reservation),
}

/// An open handle of a whole allocation.
struct Opened {
    context: Arc<Context>,
    base: u64,
    len: u64,
}

impl Opened {
    fn new(context: &Arc<Context>, handle: &[u8]) -> Result<Self> {
        let handle = <[u8; 64]>::try_from(handle).map_err(|_| malformed())?;
        let handle = CUipcMemHandle { reserved: handle.map(|it| c_char::from_le_bytes([it])) };
        let _current = context.enter()?;
        let flags = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: it writes one address. The driver checks the handle, and counts how often it is open.
        let base = output(|base| unsafe { driver::cuIpcOpenMemHandle_v2(base, handle, flags) });
        let base = base.map_err(|failure| {
            Error::from(failure).with_remedy(
                "let both processes see the sender's GPU, and share the IPC and PID namespaces",
            )
        })?;
        // The length is the driver's word, and not the peer's. With none, no buffer fits.
        let len = extent(base).map_or(0, |(start, len)| start + len - base);
        Ok(Self { context: context.clone(), base, len })
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        // SAFETY: no buffer is left in the mapping, and a copy holds its buffers until it is over.
        clean_up(|| self.context.call(|| unsafe { driver::cuIpcCloseMemHandle(self.base) }));
    }
}

/// One buffer's share of a mapping. The sender drops second, and so tells that it has been given up.
struct Share {
    mapping: Arc<Mapping>,
    closed: watch::Sender<()>,
}

/// The owner of a buffer of another process.
struct Imported {
    share: Option<Share>,
    closer: Sender<Share>,
}

impl Drop for Imported {
    fn drop(&mut self) {
        self.share.take().map(|share| self.closer.send(share));
    }
}

/// Ends once an imported buffer has dropped, and its mapping is closed or serves only others.
pub(crate) fn closed(buffer: &Buffer) -> Completion {
    let share = buffer.owner::<Imported>().and_then(|it| it.share.as_ref());
    let closed = share.map(|share| share.closed.subscribe());
    Box::pin(async move {
        if let Some(mut closed) = closed {
            let _ = closed.changed().await;
        }
        Ok(())
    })
}

/// What one device has mapped.
pub(crate) struct Imports {
    device: DeviceId,
    context: Arc<Context>,
    open: Mutex<HashMap<Origin, Weak<Mapping>>>,
    closer: Thread<Share>,
}

impl Imports {
    pub(crate) fn new(device: DeviceId, context: Arc<Context>) -> Self {
        Self { device, context, open: Mutex::default(), closer: Thread::default() }
    }

    /// The buffer behind a handle from [`export`].
    pub(crate) fn open(&self, handle: &MemoryHandle) -> Result<Buffer> {
        let (bytes, pieces) = match handle {
            MemoryHandle::Ipc(bytes) => (bytes, None),
            MemoryHandle::IpcPieces(bytes, pieces) => (bytes, Some(&**pieces)),
            _ => return Err(Error::new(Code::Unimplemented, "CUDA imports only IPC handles")),
        };
        let handle: Handle = postcard::from_bytes(bytes).map_err(|_| malformed())?;
        let closer = self.closer.sender(|shares| shares.into_iter().for_each(drop))?;
        let share = Share {
            mapping: self.find_or_map(&handle, pieces, &closer)?,
            closed: watch::Sender::new(()),
        };
        let (base, whole) = match &*share.mapping {
            Mapping::Whole(opened) => (opened.base, opened.len),
            Mapping::Pieces(reservation) => reservation.extent(),
        };
        let (owner, Handle { offset, len, .. }) = (Imported { share: Some(share), closer }, handle);
        if offset.checked_add(len).is_none_or(|end| end > whole) {
            return Err(Error::protocol("a CUDA IPC handle reaches outside its allocation"));
        }
        let (address, device) = (pointer(base + offset), self.device.clone());
        // SAFETY: the bytes lie in the mapping, which stays open while the owner holds it.
        Ok(unsafe { Buffer::from_raw_addressed(address, len as usize, device, false, owner) })
    }

    /// Two callers may both map the same memory, which does no harm.
    fn find_or_map(
        &self,
        handle: &Handle,
        pieces: Option<&dyn Pieces>,
        closer: &Sender<Share>,
    ) -> Result<Arc<Mapping>> {
        if let Some(mapping) = self.open.lock().get(&handle.origin).and_then(Weak::upgrade) {
            return Ok(mapping);
        }
        let mapping = Arc::new(match (&handle.memory, pieces) {
            (Memory::Whole(_), None) if handle.origin.process == this_process() => {
                let why = "CUDA IPC does not work between two workers of one process";
                return Err(Error::new(Code::FailedPrecondition, why));
            }
            (Memory::Whole(whole), None) => Mapping::Whole(Opened::new(&self.context, whole)?),
            (Memory::Pieces(lens), Some(pieces)) => {
                let mut reservation = Reservation::new(&self.context, lens)?;
                if let Err(why) = reservation.fill(pieces) {
                    let mapping = Arc::new(Mapping::Pieces(reservation));
                    let _ = closer.send(Share { mapping, closed: watch::Sender::new(()) });
                    return Err(why);
                }
                Mapping::Pieces(reservation)
            }
            _ => return Err(malformed()),
        });
        let mut open = self.open.lock();
        // Sweeping only before the table grows keeps that linear.
        if open.len() == open.capacity() {
            open.retain(|_, mapping| mapping.strong_count() > 0);
            let live = open.len();
            open.reserve(live);
        }
        open.insert(handle.origin, Arc::downgrade(&mapping));
        Ok(mapping)
    }
}
