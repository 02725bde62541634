//! CUDA IPC: another process's allocations, mapped here.
//!
//! The driver's handle covers a whole allocation, of which a framework's tensor is some part, so
//! ours adds where. Opening one is slow, so a mapping stays for a moment after its last use.

use std::{
    ffi::c_char,
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use cudarc::driver::sys::{CUipcMem_flags, CUipcMemHandle};
use parking_lot::Mutex;
use transport_core::{Buffer, Code, Error, Result, random};

use crate::{
    context::Context,
    driver::{self, Failure, clean_up, output},
    pointer::{Allocation, address},
};

/// Short, because the exporter gets its memory back only once the mapping is closed.
const LINGER: Duration = Duration::from_secs(2);

/// Tells this process from any other, whatever their PID namespaces.
fn this_process() -> u64 {
    static SEED: LazyLock<u64> = LazyLock::new(|| random().map_or(0, u64::from_le_bytes));
    *SEED ^ u64::from(std::process::id())
}

/// An allocation, as its own process knows it.
#[derive(Clone, Copy, PartialEq)]
struct Origin {
    process: u64,
    id: u64,
    base: u64,
    len: u64,
}

impl Origin {
    /// Whether this has taken the place of `old`, which must then have been freed.
    fn replaces(&self, old: &Self) -> bool {
        let starts_in =
            |a: &Self, b: &Self| a.base.checked_sub(b.base).is_some_and(|at| at < b.len);
        self.process == old.process && (starts_in(self, old) || starts_in(old, self))
    }
}

/// A handle: the driver's 64 bytes, then an [`Origin`], and the buffer's offset and length.
/// It comes with the address of the allocation that it opens.
pub(crate) fn export(context: &Context, buffer: &Buffer) -> Result<(Vec<u8>, u64)> {
    let (_current, start) = (context.enter()?, address(buffer));
    let allocation = Allocation::at(start)?;
    if !allocation.is_plain || !allocation.covers(start, buffer.len()) {
        let why =
            "CUDA IPC takes only memory from cudaMalloc, and this is pooled, managed or mapped";
        return Err(Error::new(Code::FailedPrecondition, why).with_remedy(
            "allocate it with `empty`, or turn off the framework's expandable segments",
        ));
    }
    let (base, len) = extent(start)?;
    let mut handle = CUipcMemHandle { reserved: [0; 64] };
    // SAFETY: it writes one handle.
    unsafe { driver::cuIpcGetMemHandle(&raw mut handle, base) }?;
    let words = [this_process(), allocation.id, base, len, start - base, buffer.len() as u64];
    let driver_part = handle.reserved.into_iter().flat_map(c_char::to_le_bytes);
    Ok((driver_part.chain(words.into_iter().flat_map(u64::to_le_bytes)).collect(), base))
}

/// The start and length of the allocation around `address`, in the current context.
fn extent(address: u64) -> Result<(u64, u64), Failure> {
    let mut len = 0;
    // SAFETY: it writes two numbers.
    let base =
        output(|base| unsafe { driver::cuMemGetAddressRange_v2(base, &raw mut len, address) })?;
    Ok((base, len as u64))
}

/// An open handle. Each buffer in it holds it.
pub(crate) struct Mapping {
    origin: Origin,
    base: u64,
    len: u64,
}

pub(crate) struct Mappings {
    context: Arc<Context>,
    /// Each with when it was last asked for.
    open: Mutex<Vec<(Arc<Mapping>, Instant)>>,
}

impl Mappings {
    pub(crate) fn new(context: Arc<Context>) -> Self {
        Self { context, open: Mutex::default() }
    }

    /// The mapping for a handle from [`export`], with the buffer's address and length in it.
    pub(crate) fn open(&self, handle: &[u8]) -> Result<(Arc<Mapping>, u64, usize)> {
        let malformed = || Error::protocol("a malformed CUDA IPC handle");
        let (driver_part, words) = handle.split_first_chunk::<64>().ok_or_else(malformed)?;
        let words = <[[u8; 8]; 6]>::try_from(words.as_chunks().0).map_err(|_| malformed())?;
        let [process, id, base, whole, offset, len] = words.map(u64::from_le_bytes);
        if process == this_process() {
            let why = "CUDA IPC does not work between two workers of one process";
            return Err(Error::new(Code::FailedPrecondition, why));
        }
        let handle = CUipcMemHandle { reserved: driver_part.map(|it| c_char::from_le_bytes([it])) };
        let mapping = self.find_or_open(Origin { process, id, base, len: whole }, handle)?;
        if offset.checked_add(len).is_none_or(|end| end > mapping.len) {
            return Err(Error::protocol("a CUDA IPC handle reaches outside its allocation"));
        }
        let address = mapping.base + offset;
        Ok((mapping, address, len as usize))
    }

    fn find_or_open(&self, origin: Origin, handle: CUipcMemHandle) -> Result<Arc<Mapping>> {
        let mut open = self.open.lock();
        if let Some((mapping, used)) = open.iter_mut().find(|(it, _)| it.origin == origin) {
            *used = Instant::now();
            return Ok(mapping.clone());
        }
        // The driver refuses a new allocation while the old one at its address is mapped.
        self.close_unused(&mut open, |mapping, _| origin.replaces(&mapping.origin));
        let _current = self.context.enter()?;
        let flags = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: it writes one address. The driver checks the handle.
        let base = output(|base| unsafe { driver::cuIpcOpenMemHandle_v2(base, handle, flags) });
        let base = base.map_err(|failure| {
            Error::from(failure).with_remedy(
                "let both processes see the sender's GPU, and share the IPC and PID namespaces",
            )
        })?;
        // The length is the driver's word, and not the peer's.
        let (start, len) = extent(base).inspect_err(|_| self.close(base))?;
        let mapping = Arc::new(Mapping { origin, base, len: start + len - base });
        open.push((mapping.clone(), Instant::now()));
        Ok(mapping)
    }

    /// Closes what has not been used lately, or `all`, and says whether any mappings are left.
    pub(crate) fn reclaim(&self, all: bool) -> bool {
        let mut open = self.open.lock();
        match all {
            true => open.drain(..).for_each(|(mapping, _)| self.close(mapping.base)),
            false => self.close_unused(&mut open, |_, used| used.elapsed() > LINGER),
        }
        !open.is_empty()
    }

    fn close_unused(
        &self,
        open: &mut Vec<(Arc<Mapping>, Instant)>,
        goes: impl Fn(&Mapping, Instant) -> bool,
    ) {
        open.extract_if(.., |(mapping, used)| {
            Arc::strong_count(mapping) == 1 && goes(mapping, *used)
        })
        .for_each(|(mapping, _)| self.close(mapping.base));
    }

    fn close(&self, base: u64) {
        // SAFETY: no buffer is left in the mapping, and a copy holds its buffers until it is over.
        let release = || unsafe { driver::cuIpcCloseMemHandle(base) };
        clean_up(|| self.context.call(release));
    }
}
