//! Whether written pages stay in memory.
//!
//! They should, so that the model loads from there. But where the kernel has to reclaim each fresh
//! page, or a hypervisor has to back it, that takes several times as long as all the rest of a pull.
//! Pages that have reached the disk are then given back, and the next writes get the same ones.

use std::{collections::VecDeque, time::Duration};

use rustix::time::{ClockId, clock_gettime};

use super::super::chunking::Piece;

/// A write is dear if it takes more processor time than this for each byte. A copy takes a fifth of it.
const DEAR: Duration = Duration::from_nanos(1);
/// Pages are given back once this many bytes in a row have been dear.
const PATIENCE: usize = 4 << 20;
/// At least so many bytes and pieces stay, which gives the disk and the next relay time to take them.
const LAG: usize = 8 << 20;
const LAG_PIECES: usize = 8;

#[derive(Default)]
pub(super) struct PageCache {
    /// The latest writes, and their bytes.
    recent: VecDeque<Piece>,
    bytes: usize,
    dear: usize,
}

impl PageCache {
    /// Notes that writing `piece` `took` so long, and returns the pieces whose pages are to go now.
    pub(super) fn note(&mut self, piece: &Piece, took: Duration) -> Vec<Piece> {
        let len = piece.within.len();
        if self.dear < PATIENCE {
            self.dear = if took > DEAR * len as u32 { self.dear + len } else { 0 };
        }
        self.recent.push_back(piece.clone());
        self.bytes += len;
        let mut old = Vec::new();
        while self.bytes > LAG
            && self.recent.len() > LAG_PIECES
            && let Some(oldest) = self.recent.pop_front()
        {
            self.bytes -= oldest.within.len();
            old.extend((self.dear >= PATIENCE).then_some(oldest));
        }
        old
    }
}

/// The processor time of this thread, which a wait for the disk or for a core does not add to.
pub(super) fn processor_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Which of 40 writes of 1 MiB lose their pages, if those that `is_dear` says take 4 ms.
    fn given_back(is_dear: impl Fn(u64) -> bool) -> Vec<u64> {
        let mut cache = PageCache::default();
        let write = |offset| {
            let took = Duration::from_micros(if is_dear(offset) { 4000 } else { 300 });
            cache.note(&Piece { file: 0, offset, within: 0..1 << 20 }, took)
        };
        (0..40).flat_map(write).map(|it| it.offset).collect()
    }

    #[test]
    fn pages_stay_where_fresh_ones_are_cheap_or_only_now_and_then_dear() {
        assert!(given_back(|_| false).is_empty() && given_back(|it| it % 4 > 0).is_empty());
    }

    #[test]
    fn all_but_the_latest_pages_go_once_fresh_ones_have_been_dear() {
        assert_eq!(given_back(|it| (20..24).contains(&it)), Vec::from_iter(15..32));
    }
}
