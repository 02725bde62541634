//! The two-copy path: the sender fills a ring of slots in its segment, and the receiver empties it.
//!
//! Slots are numbered for the life of the link. The receiver asks for a batch of them in one
//! message; after that each side only moves a count in its own segment and watches the other's.
//! A message for each slot costs a quarter of the speed, as its wake-ups pull both onto one core.

use std::{
    sync::atomic::{AtomicU64, Ordering, fence},
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use tokio::{sync::Mutex, task::yield_now};
use transport_core::{Buffer, CopyRegistry, DType, Error, Region, Result, Tensor};

use crate::{
    broken,
    message::{Message, Outbox},
    segment,
};

/// Whole pages, whatever their size, so that the slots can be given back without it.
const HEADER: usize = 64 << 10;
const SLOT: usize = 256 << 10;
const SLOTS: u64 = 12;
pub(crate) const SEGMENT: usize = HEADER + SLOT * SLOTS as usize;
/// Transfers take turns by the batch.
const BATCH: usize = 32 << 20;

/// The words of a segment's header: the next slot that its owner will fill, and will empty.
const FILLED: usize = 0;
const EMPTIED: usize = 128;

/// After its spin, a wait sleeps in steps of this length, for up to `SLEEP_FOR`. A step is shorter than
/// the ring takes to fill, which tokio's timer cannot do.
const SLEEP: Duration = Duration::from_micros(30);
const SLEEP_FOR: Duration = Duration::from_millis(3);

/// Asks for `len` bytes from `offset` of an exposure, in the slots from `first` on.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Batch {
    pub(crate) ticket: u64,
    pub(crate) offset: usize,
    pub(crate) len: usize,
    pub(crate) first: u64,
}

pub(crate) struct Slots {
    headers: [Buffer; 2],
    ours: Region,
    theirs: Region,
    /// The turn to receive, and the first slot that has not been asked for.
    turn: Mutex<u64>,
    spin: Duration,
}

/// Gives up what is left of a batch, however its receiver ends.
struct Skip<'a>(&'a AtomicU64, u64);

impl Drop for Skip<'_> {
    fn drop(&mut self) {
        self.0.store(self.1, Ordering::Release);
    }
}

impl Slots {
    pub(crate) fn new(ours: Buffer, theirs: Buffer, spin: Duration) -> Result<Self> {
        let whole = |it: &Buffer| {
            Tensor::from_buffer(it.clone(), DType::U8, &[SEGMENT]).map_err(Error::protocol)
        };
        Ok(Self {
            ours: Region::destination(whole(&ours)?)?,
            theirs: Region::source(whole(&theirs)?)?,
            headers: [ours, theirs],
            turn: Mutex::new(0),
            spin,
        })
    }

    fn our_word(&self, offset: usize) -> &AtomicU64 {
        segment::word(&self.headers[0], offset)
    }

    fn their_word(&self, offset: usize) -> u64 {
        let word = segment::word(&self.headers[1], offset).load(Ordering::Relaxed);
        fence(Ordering::Acquire);
        word
    }

    /// Gives back the memory of our slots, unless the peer has yet to read some. Says whether it did.
    /// It must not overlap [`fill`](Self::fill).
    pub(crate) fn release_memory(&self) -> bool {
        let drained = self.their_word(EMPTIED) >= self.our_word(FILLED).load(Ordering::Relaxed);
        if drained {
            segment::empty(&self.headers[0], HEADER);
        }
        drained
    }

    /// The sender's part. `source` gives the exposed memory for as long as it is exposed; it is not
    /// held while waiting, and if it goes, the engine tells the receiver why.
    pub(crate) async fn fill(
        &self,
        Batch { offset, len, first, .. }: Batch,
        source: impl Fn() -> Option<Region>,
        copies: &dyn CopyRegistry,
    ) -> Result<()> {
        let stray = || Error::protocol("it asked for more than was exposed");
        let end = offset.checked_add(len).filter(|_| first < u64::MAX / 2).ok_or_else(stray)?;
        for (number, at) in (first..).zip((offset..end).step_by(SLOT)) {
            let has_room = || number < self.their_word(EMPTIED).saturating_add(SLOTS);
            self.pause_until(number, || has_room() || source().is_none()).await;
            let Some(src) = source().filter(|_| self.their_word(EMPTIED) <= number) else { break };
            if end > src.len() {
                return Err(stray());
            }
            let src = src.slice(at..end.min(at + SLOT));
            let dst = slot(&self.ours, number, src.len());
            copies.copy(src, dst, Default::default()).await?;
            self.our_word(FILLED).store(number + 1, Ordering::Release);
        }
        Ok(())
    }

    /// The receiver's part: fills `dst` from `offset` bytes into what the peer exposed as `ticket`.
    pub(crate) async fn pull(
        &self,
        (ticket, offset): (u64, usize),
        dst: Region,
        outbox: &Outbox,
        copies: &dyn CopyRegistry,
    ) -> Result<()> {
        for (at, dst) in dst.chunks(BATCH) {
            let mut next = self.turn.lock().await;
            let batch = Batch { ticket, offset: offset + at, len: dst.len(), first: *next };
            *next += dst.len().div_ceil(SLOT) as u64;
            let _skip = Skip(self.our_word(EMPTIED), *next);
            outbox.send((Message::Fill(batch), None)).map_err(broken)?;
            for (number, (_, piece)) in (batch.first..).zip(dst.chunks(SLOT)) {
                self.pause_until(number, || self.their_word(FILLED) > number).await;
                copies
                    .copy(slot(&self.theirs, number, piece.len()), piece, Default::default())
                    .await?;
                self.our_word(EMPTIED).store(number + 1, Ordering::Release);
            }
        }
        Ok(())
    }

    /// Waits until `ready`, and lets other tasks run at least every few slots. The next slot is
    /// usually moments away, and a thread that sleeps for it may wake on the peer's core.
    async fn pause_until(&self, slot: u64, ready: impl Fn() -> bool) {
        transport_core::transport::offer_core();
        if slot.is_multiple_of(16) {
            yield_now().await;
        }
        let started = Instant::now();
        while !ready() {
            match started.elapsed() {
                waited if waited < self.spin.min(SLEEP_FOR / 4) => std::thread::yield_now(),
                waited if waited < SLEEP_FOR => {
                    std::thread::sleep(SLEEP);
                    yield_now().await;
                }
                _ => tokio::time::sleep(SLEEP).await,
            }
        }
    }
}

fn slot(segment: &Region, number: u64, len: usize) -> Region {
    let start = HEADER + (number % SLOTS) as usize * SLOT;
    segment.slice(start..start + len)
}
