//! Sends that follow each other closely share their writes.
//!
//! The last ones of a burst wait for its caller to spin, or else for the hurried poll timer. So none is
//! held back until the burst has lasted as long as that timer takes.

use std::time::{Duration, Instant};

use super::poll_timer::HURRIED;

/// A longer pause ends a burst, and a burst is written at least this often.
const GAP: Duration = Duration::from_micros(50);

pub struct Burst {
    began: Instant,
    sent_at: Instant,
    written_at: Instant,
}

impl Burst {
    pub fn new(now: Instant) -> Self {
        Self { began: now, sent_at: now, written_at: now }
    }

    /// Counts a send, and says whether its frame may wait for a later one.
    pub fn holds(&mut self, now: Instant) -> bool {
        if now >= self.sent_at + GAP {
            self.began = now;
        }
        self.sent_at = now;
        let holds = now >= self.began + HURRIED && now < self.written_at + GAP;
        if !holds {
            self.written_at = now;
        }
        holds
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The times of those sends, in microseconds, that are written at once.
    fn written(sends: impl IntoIterator<Item = u64>) -> Vec<u64> {
        let start = Instant::now();
        let mut burst = Burst::new(start);
        sends.into_iter().filter(|at| !burst.holds(start + Duration::from_micros(*at))).collect()
    }

    #[test]
    fn only_a_long_burst_shares_writes_and_a_pause_ends_it() {
        let sends = (0..700).step_by(10).chain([800, 801, 802]);
        let expected = (0..500).step_by(10).chain([540, 590, 640, 690, 800, 801, 802]);
        assert_eq!(written(sends), Vec::from_iter(expected));
    }

    #[test]
    fn sends_that_come_slowly_or_in_pairs_are_never_held() {
        assert_eq!(written((0..100).map(|it| 50 * it)).len(), 100);
        assert_eq!(written((0..100).flat_map(|it| [60 * it, 60 * it + 2])).len(), 200);
    }
}
