//! Choosing between ordinary stores and streaming ones, which bypass the cache.
//!
//! Between cores that share a cache, ordinary stores to a ring are twice as fast. Between those that
//! do not, each line has to be taken back from the reader, and going through memory is twice as fast.
//! A virtual machine is not told which it has, and that changes. Nor is it known whether a destination
//! is in the cache. So both kinds are timed.

use std::{
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Instant,
};

use transport_core::transport::{copy_racy, copy_streaming, finish_streaming};

/// From, to, and how many bytes.
pub(crate) type Copy = unsafe fn(*const u8, *mut u8, usize);

/// Shorter pieces say too little, and take ordinary stores.
const MIN_TIMED: usize = 8 << 10;
/// One piece in so many takes the kind of store that is behind.
const TRY_OTHER_EVERY: u32 = 32;

/// One thread at a time uses it.
#[derive(Default)]
pub(crate) struct Stores {
    /// Recent nanoseconds for 64 KiB, with ordinary stores and with streaming ones.
    costs: [AtomicU32; 2],
    pieces: AtomicU32,
}

impl Stores {
    /// Calls `write`, which writes `len` bytes, with the function that it is to use.
    #[inline]
    pub(crate) fn write(&self, len: usize, write: impl FnOnce(Copy)) {
        if len < MIN_TIMED {
            return write(copy_racy);
        }
        let (streams, began) = (self.choose(), Instant::now());
        write(if streams { copy_streaming } else { copy_racy });
        if streams {
            finish_streaming();
        }
        let nanoseconds = began.elapsed().subsec_nanos() as usize * (64 << 10) / len;
        self.record(streams, nanoseconds.try_into().unwrap_or(u32::MAX));
    }

    fn choose(&self) -> bool {
        let pieces = self.pieces.load(Relaxed).wrapping_add(1);
        self.pieces.store(pieces, Relaxed);
        let [ordinary, streaming] = self.costs.each_ref().map(|it| u64::from(it.load(Relaxed)));
        // On a tie, whoever reads next is better off with the lines in a cache.
        (streaming * 5 < ordinary * 4) != pieces.is_multiple_of(TRY_OTHER_EVERY)
    }

    fn record(&self, streams: bool, cost: u32) {
        let known = &self.costs[usize::from(streams)];
        // An interrupt or a page fault only ever adds time, so a low figure is believed sooner.
        let next = match known.load(Relaxed) {
            0 => cost,
            old if cost < old => old.midpoint(cost),
            old => old.saturating_add((cost - old).min(old) / 8),
        };
        known.store(next.max(1), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_faster_kind_of_store_wins_soon_after_each_change_and_despite_outliers() {
        let stores = Stores::default();
        let streamed_of_320 = |costs: [u32; 2]| {
            let streamed = (0..320 + 256).map(|piece| {
                let streams = stores.choose();
                let outlier = if piece % 50 == 0 { 100 } else { 1 };
                stores.record(streams, costs[usize::from(streams)] * outlier);
                streams
            });
            streamed.skip(256).filter(|streams| *streams).count()
        };
        let (near, far) = ([2500, 5000], [11_000, 5000]);
        assert_eq!([near, far, near, far].map(streamed_of_320), [10, 310, 10, 310]);
    }
}
