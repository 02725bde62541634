//! Spinning on the link for a moment, before a caller parks.
//!
//! A spinner may be keeping its peer off the core, so it soon yields between turns. What comes of
//! those yields tells it with whom it shares the core: nobody, its peer, or a thread with long work.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{Connection, poll_timer};
use crate::{engine::Engine, protocol::Slot};

const YIELD_AFTER: Duration = Duration::from_micros(20);
const TURNS_PER_CLOCK_READING: usize = 8;
/// Each spin in a row that finds nothing doubles the waits that skip it, up to 2^8.
const MAX_MISSES: u32 = 9;
/// A yield that takes this long has let another thread run.
const SWITCH: Duration = Duration::from_nanos(1500);
/// And one that takes this long has lost the core to long work, where parking would have won it back.
const LOST_CORE: Duration = Duration::from_micros(400);
/// Yields then stop for so many times what was lost, up to a limit.
const NO_YIELD_FACTOR: u32 = 200;
const NO_YIELD_LIMIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub enum MayBlock {
    No,
    Until(Option<Instant>),
}

/// What spinning has achieved on one link. Callers work on copies, so races only blur it.
#[derive(Clone, Copy, Default)]
pub struct SpinStats {
    misses: u32,
    skips: u32,
    /// Spins in a row that ended just after another thread had the core.
    shared: u32,
    no_yield_until: Option<Instant>,
}

impl SpinStats {
    fn cores_are_busy(&self, now: Instant) -> bool {
        self.no_yield_until.is_some_and(|until| now < until)
    }

    fn record_yield(&mut self, at: Instant, away: Duration) {
        if away >= LOST_CORE {
            self.no_yield_until = Some(at + (away * NO_YIELD_FACTOR).min(NO_YIELD_LIMIT));
        }
    }

    fn record_end(&mut self, hit: bool, switched: bool) {
        self.misses = if hit { 0 } else { MAX_MISSES.min(self.misses + 1) };
        self.skips = (1u32 << self.misses >> 1).saturating_sub(1);
        self.shared = if hit && switched { self.shared.wrapping_add(1) } else { 0 };
    }

    /// Polls until `slot` is no longer quick or `budget` is spent.
    #[inline]
    fn spin(
        &mut self,
        engine: &Arc<Engine>,
        connections: &[Arc<Connection>],
        slot: &Slot,
        budget: Duration,
    ) {
        let started = Instant::now();
        let mut now = started;
        if self.shared.is_power_of_two() {
            // Two threads that yield to each other stay together, but one that wakes gets an idle core.
            thread::sleep(Duration::from_micros(1));
            now = Instant::now();
        }
        connections.iter().for_each(|connection| connection.postpone_poll(engine, now));
        let may_yield = !self.cores_are_busy(started);
        let (mut at_once, mut switched) = (self.shared > 0, false);
        'spin: loop {
            let yields = may_yield && (at_once || now - started >= YIELD_AFTER);
            if yields {
                thread::yield_now();
                let away = now.elapsed();
                self.record_yield(now, away);
                switched = away >= SWITCH;
                at_once &= switched;
            }
            for _ in 0..if yields { 1 } else { TURNS_PER_CLOCK_READING } {
                connections.iter().for_each(|connection| connection.spin(engine, now));
                if !slot.is_quick() {
                    break 'spin;
                }
                std::hint::spin_loop();
            }
            now = Instant::now();
            if now - started >= budget {
                break;
            }
        }
        self.record_end(!slot.is_quick(), switched);
    }
}

/// A copy of the statistics, unless they say to skip this spin.
#[inline]
fn consult(stats: &Mutex<SpinStats>) -> Option<SpinStats> {
    let mut stats = stats.lock();
    let skips = stats.skips;
    stats.skips = skips.saturating_sub(1);
    (skips == 0).then_some(*stats)
}

/// Polls `connections` until `slot` is done or the budget is spent. On busy cores it then sleeps on the
/// link for a moment, if it `may_block`. If `slot` is still not done, the tasks are listening, and
/// the caller may park.
#[inline]
pub fn spin(
    engine: &Arc<Engine>,
    connections: &[Arc<Connection>],
    slot: &Slot,
    may_block: MayBlock,
) {
    let budget = engine.config.settings.spin;
    if let [first, ..] = connections
        && !budget.is_zero()
        && slot.is_quick()
        && let Some(mut stats) = consult(first.spin_stats())
    {
        stats.spin(engine, connections, slot, budget);
        *first.spin_stats().lock() = stats;
        if slot.is_done() {
            return connections.iter().for_each(|connection| connection.record_spin_hit());
        }
    }
    if let [connection] = connections
        && let MayBlock::Until(deadline) = may_block
        && let now = Instant::now()
        && connection.spin_stats().lock().cores_are_busy(now)
        // After that the task is awake anyway.
        && let limit = now + poll_timer::SHORTEST
        && connection.sleep_on_link(engine, slot, deadline.map_or(limit, |it| it.min(limit)))
    {
        return;
    }
    connections.iter().for_each(|connection| connection.arm());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn misses_double_the_skipped_spins_and_a_hit_ends_that() {
        let stats = Mutex::new(SpinStats::default());
        let skipped_after = |hit| {
            stats.lock().record_end(hit, false);
            (0..).take_while(|_| consult(&stats).is_none()).count()
        };
        let skipped = [false; 10].map(skipped_after);
        assert_eq!(skipped, [0, 1, 3, 7, 15, 31, 63, 127, 255, 255]);
        assert_eq!(skipped_after(true), 0);
    }

    #[test]
    fn only_a_yield_that_loses_the_core_stops_yielding() {
        let (mut stats, now) = (SpinStats::default(), Instant::now());
        let mut stopped_for = |micros| {
            stats.record_yield(now, Duration::from_micros(micros));
            stats.no_yield_until.map(|until| (until - now).as_millis())
        };
        assert_eq!([30, 1000, 60_000].map(&mut stopped_for), [None, Some(200), Some(1000)]);
    }
}
