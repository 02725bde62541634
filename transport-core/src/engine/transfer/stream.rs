//! The two ends of a streamed value: the memory that a link's writer reads, and that its reader fills.
//!
//! Neither has a task. Whichever thread is polling the link moves the bytes.

use std::{sync::Arc, time::Instant};

use tokio_util::sync::CancellationToken;

use super::checksum::HostSum;
use crate::{
    Code, Error, Region, Result, Value,
    engine::{Engine, state::Outputs},
    protocol::{
        Destination, ReceiveJob, SendId, ServeId, Slot, StreamJob, TaskId, TransferId, Work,
        mismatch,
    },
    value::{Claimed, Landing, Reading, Ties},
};

/// Shorter runs are packed and unpacked by the engine: a link spends more on each than a copy does.
const MIN_DIRECT_RUN: usize = 2048;
/// Each costs a system call.
const PROBED_RUNS: usize = 16;

/// The error with which a stream ends if it is stopped, or is better left to a transfer.
pub fn stopped() -> Error {
    Error::new(Code::Cancelled, "the stream was stopped")
}

fn region_of(claimed: Claimed) -> Region {
    Region::fenced(claimed, CancellationToken::new()).0
}

/// Whether the kernel can write where a destination's first runs start. A framework may call memory
/// writable that is not, such as a file that is mapped read-only.
fn starts_writable(region: &Region) -> bool {
    let runs = region.list_runs().take(PROBED_RUNS);
    runs.filter(|run| run.len >= 8).all(|run| is_writable(run.address()))
}

fn is_writable(start: *mut u8) -> bool {
    let word = start.wrapping_add(start.align_offset(4));
    let operation = libc::FUTEX_OP(libc::FUTEX_OP_ADD, 0, libc::FUTEX_OP_CMP_EQ, 0);
    let call = libc::FUTEX_WAKE_OP | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: this adds zero, atomically, to a word of a destination that we hold. Nobody waits on that.
    let result = unsafe { libc::syscall(libc::SYS_futex, word, call, 0, 0usize, word, operation) };
    result >= 0 || std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
}

pub struct Source {
    id: ServeId,
    send: SendId,
    region: Region,
    reading: Reading,
    /// That of the bytes that have been cut into chunks, if the session has checksums.
    sum: Option<HostSum>,
}

impl Source {
    pub fn open(job: StreamJob) -> Result<Self> {
        let StreamJob { id, send, value, reading, checked, .. } = job;
        let region = region_of(Claimed::source(value)?);
        Ok(Self { id, send, region, reading, sum: checked.then(HostSum::default) })
    }

    pub fn id(&self) -> ServeId {
        self.id
    }

    pub fn send(&self) -> SendId {
        self.send
    }

    pub fn region(&self) -> &Region {
        &self.region
    }

    pub fn reading(&self) -> &Reading {
        &self.reading
    }

    pub fn has_long_runs(&self) -> bool {
        self.region.mean_run_len() >= MIN_DIRECT_RUN
    }

    /// This is the next chunk.
    pub fn add_to_sum(&mut self, chunk: &Region) {
        self.sum.iter_mut().for_each(|sum| sum.add(chunk));
    }

    pub fn checksum(&self) -> u32 {
        self.sum.as_ref().map_or(0, HostSum::value)
    }

    /// Lets go of the memory, and tells the protocol.
    pub fn end(self, engine: &Engine, result: Result<()>) -> Outputs {
        let id = self.id;
        drop(self);
        end_source(engine, id, result)
    }
}

pub fn end_source(engine: &Engine, id: ServeId, result: Result<()>) -> Outputs {
    let now = Instant::now();
    let ((), outputs) = engine.state.feed(None, |state| {
        state.forget_task(TaskId::Serve(id));
        state.machine(now).served(id, result, Work::default());
    });
    outputs
}

pub struct Sink {
    id: TransferId,
    send: SendId,
    /// What the receive yields, and the tensors of that which take bytes.
    value: Value,
    distinct: Value,
    region: Region,
    filled: usize,
    has_long_runs: bool,
    landing: Option<Arc<Landing>>,
    slot: Option<Arc<Slot>>,
    checked: bool,
}

impl Sink {
    /// Ends the job at once if its memory cannot be had without waiting, or needs more than a plain write.
    pub fn open(engine: &Engine, send: SendId, job: ReceiveJob) -> Result<Self, Outputs> {
        let id = job.id;
        Self::try_open(engine, send, job)
            .ok_or_else(|| end_sink(engine, id, Err(stopped()), Work::default()))
    }

    fn try_open(engine: &Engine, send: SendId, job: ReceiveJob) -> Option<Self> {
        let ReceiveJob { id, destination, checked, source_id, slot, .. } = job;
        let (value, form, landing) = match destination {
            Destination::Given(landing) => {
                let is_free = Ties::of(&landing.out) == landing.form.ties
                    && matches!(landing.begin(source_id), Ok(None))
                    && !landing.is_source();
                is_free.then(|| (landing.out.clone(), landing.form.clone(), Some(landing)))?
            }
            Destination::New(form, placement) => {
                let value = form.build(&mut |it| engine.allocate_result(None, it, &placement));
                (value.ok()?, form, None)
            }
        };
        let distinct = form.ties.distinct(&value);
        let region = region_of(Claimed::destination(distinct.clone()).ok()?);
        // A bulk path may report such memory, where a copy here would end the process.
        (landing.is_none() || starts_writable(&region)).then_some(())?;
        let (filled, has_long_runs) = (0, region.mean_run_len() >= MIN_DIRECT_RUN);
        Some(Self {
            id,
            send,
            value,
            distinct,
            region,
            filled,
            has_long_runs,
            landing,
            slot,
            checked,
        })
    }

    pub fn id(&self) -> TransferId {
        self.id
    }

    /// Whether this chunk is the next one.
    pub fn is_next(&self, send: SendId, offset: usize, len: usize) -> bool {
        (send, offset) == (self.send, self.filled) && len <= self.region.len() - offset
    }

    /// Whether a link should write to it itself.
    pub fn has_long_runs(&self) -> bool {
        self.has_long_runs
    }

    /// The memory for the next `len` bytes.
    pub fn window(&self, len: usize) -> Region {
        self.region.slice(self.filled..self.filled + len)
    }

    /// A link has written this many bytes.
    pub fn advance(&mut self, len: usize) {
        self.filled += len;
    }

    pub fn write(&mut self, bytes: &[u8]) {
        self.window(bytes.len()).copy_from(bytes);
        self.advance(bytes.len());
    }

    pub fn is_whole(&self, send: SendId) -> bool {
        self.is_next(send, self.region.len(), 0)
    }

    /// All its bytes have come, from a source with this checksum.
    pub fn finish(self, engine: &Engine, checksum: u32) -> Outputs {
        let is_intact = !self.checked || {
            let mut sum = HostSum::default();
            sum.add(&self.region);
            sum.value() == checksum
        };
        self.end(engine, if is_intact { Ok(()) } else { Err(mismatch("the value")) })
    }

    /// The link has found that it cannot write to the memory, so erasing must not try.
    pub fn fail_unwritable(self, engine: &Engine, error: Error) -> Outputs {
        Self { filled: 0, ..self }.end(engine, Err(error))
    }

    /// Lets go of the memory, and tells the protocol.
    pub fn end(self, engine: &Engine, result: Result<()>) -> Outputs {
        let Self { id, value, distinct, region, filled, landing, slot, .. } = self;
        drop(region);
        let mut work = Work::default();
        // Even if it is whole: it may have been stopped meanwhile, and then has to be erased.
        work.written.extend((landing.is_some() && filled > 0).then_some((distinct, filled)));
        let is_unseen = result.is_ok() && !slot.is_some_and(|slot| slot.is_awaited());
        work.sample = landing.filter(|_| is_unseen).map(|landing| landing.sample());
        end_sink(engine, id, result.map(|()| value), work)
    }
}

fn end_sink(engine: &Engine, id: TransferId, result: Result<Value>, work: Work) -> Outputs {
    let now = Instant::now();
    let ((), outputs) = engine.state.feed(None, |state| {
        state.forget_task(TaskId::Receive(id));
        state.machine(now).received(id, result, work);
    });
    outputs
}
