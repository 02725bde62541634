//! Decides whether a relay is slow.
//!
//! A relay that has sent little may have been waiting for its own source, or the reader itself may
//! have been paused. So its past only earns it a trial, and the verdict rests on what it sends next.

use std::{
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use tokio::time::{Instant, sleep};

use crate::wire::STALL_LIMIT;

/// A relay is measured for at least so long on each side of a trial. One stall further up the chain,
/// which is mended in about this time, then cannot spoil both figures.
pub const PERIOD: Duration = STALL_LIMIT;
/// The time before a trial doubles with each that the relay survives, up to this.
const MAX_PAUSE: Duration = Duration::from_secs(8);
/// Another source has to be this many times as fast.
const MARGIN: u32 = 4;

/// Counts the chunks that one relay has sent.
#[derive(Default)]
pub struct Pace(AtomicU32);

/// What a trial is told of the relay.
#[derive(Clone, Copy)]
pub struct Trial {
    pub per_chunk: Duration,
    /// Another source that takes longer for a chunk has lost.
    pub limit: Duration,
}

impl Pace {
    pub fn count_chunk(&self) {
        self.0.fetch_add(1, Relaxed);
    }

    /// Calls `slow` each time that the relay is found so, and never ends. `trial` gives the time that
    /// another source took for one chunk, unless that lost or was not tried.
    pub async fn watch<T, S>(&self, trial: impl Fn(Trial) -> T, slow: impl Fn() -> S) -> !
    where
        T: Future<Output = Option<Duration>>,
        S: Future<Output = ()>,
    {
        let mut pause = PERIOD;
        loop {
            let per_chunk = self.time_per_chunk(pause).await;
            let limit = per_chunk / MARGIN;
            pause = MAX_PAUSE.min(2 * pause);
            if let Some(took) = trial(Trial { per_chunk, limit }).await {
                // One chunk over an idle link may beat a rate cap that all others obey. So a relay that
                // has sped up is kept, and its next trial finds the link busy.
                let too_slow = limit.max(MARGIN * took);
                if self.time_per_chunk(PERIOD.max(2 * too_slow)).await >= too_slow {
                    slow().await;
                    pause = PERIOD;
                }
            }
        }
    }

    /// The mean over the next `period`. The chunk that is under way counts in the relay's favour.
    async fn time_per_chunk(&self, period: Duration) -> Duration {
        let (began, before) = (Instant::now(), self.0.load(Relaxed));
        sleep(period).await;
        began.elapsed() / (self.0.load(Relaxed) - before + 1)
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use tokio::time::timeout;

    use super::*;

    /// When a relay is first found slow, if that is within a minute. It takes `relay(now)` for a chunk,
    /// and the other source takes `other`. All times are in ms.
    async fn verdict(relay: impl Fn(u64) -> u64, other: u64) -> Option<u64> {
        let (pace, began, slow) = (Pace::default(), Instant::now(), tokio::sync::Notify::new());
        let (now, other) = (|| began.elapsed().as_millis() as u64, Duration::from_millis(other));
        let send = async {
            let mut waited = 0;
            loop {
                sleep(Duration::from_millis(1)).await;
                waited += 1;
                if waited >= relay(now()) {
                    pace.count_chunk();
                    waited = 0;
                }
            }
        };
        let trial = |Trial { limit, .. }| async move {
            timeout(limit, sleep(other)).await.ok().map(|()| other)
        };
        tokio::select! {
            () = slow.notified() => Some(now()),
            () = sleep(Duration::from_secs(60)) => None,
            never = send => never,
            never = pace.watch(trial, || async { slow.notify_one() }) => never,
        }
    }

    /// A relay that takes 5 ms for a chunk, but for `slow` ms `during` some time.
    fn slowed(during: Range<u64>, slow: u64) -> impl Fn(u64) -> u64 {
        move |now| if during.contains(&now) { slow } else { 5 }
    }

    #[tokio::test(start_paused = true)]
    async fn a_relay_that_stays_slow_is_found_after_two_periods() {
        for per_chunk in [25, 100, 900, 5000, u64::MAX] {
            assert_eq!(verdict(|_| per_chunk, 5).await, Some(2005), "{per_chunk}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_relay_within_the_margin_is_kept() {
        for (per_chunk, other) in [(5, 5), (19, 5), (3000, 1000), (20_000, 6000)] {
            assert_eq!(verdict(|_| per_chunk, other).await, None, "{per_chunk} against {other}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_relay_that_turns_slow_later_is_found() {
        for start in [500, 7000, 20_000] {
            for per_chunk in [100, 5000, u64::MAX] {
                let found = verdict(slowed(start..u64::MAX, per_chunk), 5).await;
                let is_in_time = found.is_some_and(|at| (start..start + 21_000).contains(&at));
                assert!(is_in_time, "{per_chunk} from {start}: {found:?}");
            }
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_relay_that_has_recovered_by_the_trial_is_kept() {
        for end in [900, 1000, 1500] {
            assert_eq!(verdict(slowed(0..end, 250), 5).await, None, "{end}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_relay_that_has_sped_up_has_another_trial_before_it_is_found_slow() {
        assert_eq!(verdict(slowed(0..1300, 250), 1).await, Some(5002));
    }

    /// A stopped relay is given up at the first tick after the limit.
    #[tokio::test(start_paused = true)]
    async fn a_stall_further_up_the_chain_is_not_held_against_it_whenever_that_comes() {
        for start in (0..3500).step_by(100) {
            assert_eq!(verdict(slowed(start..start + 1400, u64::MAX), 5).await, None, "{start}");
        }
    }
}
