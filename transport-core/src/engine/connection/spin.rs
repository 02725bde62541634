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
/// After this many spins in a row that find nothing in time, each further one doubles the waits that
/// skip it, up to 2^8.
const FREE_MISSES: u32 = 4;
const MAX_MISSES: u32 = FREE_MISSES + 8;
/// A wait that was shorter than this is taken for a stall, and not for a pause in the traffic. The
/// next spin may then last twice as long as it did.
const STALL: Duration = Duration::from_millis(10);
const LONGEST_RECOVERY: Duration = Duration::from_millis(2);
/// Such overtime is at most this share of all time, and no more than so much is saved up.
const OVERTIME_SHARE: u32 = 8;
const SAVED_OVERTIME: Duration = Duration::from_millis(4);
/// The longest that a caller moves streams. Its thread may have other work, or a signal to handle.
const LONGEST_STREAMING: Duration = Duration::from_millis(4);
/// What a caller has written may take the peer this long to read: for each KiB, and at the most.
const DRAIN_PER_KIB: Duration = Duration::from_nanos(400);
const LONGEST_DRAIN: Duration = Duration::from_millis(1);
/// A yield that takes this long has let another thread run.
const SWITCH: Duration = Duration::from_nanos(3500);
/// And one that takes this long has lost the core to long work, where parking would have won it back.
const LOST_CORE: Duration = Duration::from_micros(400);
/// The peer may have had it, or the host may have stalled. It takes so many such yields, each within
/// this time of the last, to show that the cores are busy.
const LOSSES: u32 = 3;
const LOSSES_WITHIN: Duration = Duration::from_millis(20);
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
    /// When the last wait began, unless its spin found the result.
    missed_at: Option<Instant>,
    /// When all the overtime so far will have been paid for.
    overtime_paid_at: Option<Instant>,
    /// Spins in a row that ended just after another thread had the core.
    shared: u32,
    /// Yields that have lost the core, and until when the next one counts with them.
    losses: Option<(u32, Instant)>,
    no_yield_until: Option<Instant>,
}

/// How a spin has ended.
#[derive(Clone, Copy)]
enum Ending {
    Hit,
    /// It has found its result, but only with overtime.
    LateHit,
    Miss,
}

impl SpinStats {
    fn cores_are_busy(&self, now: Instant) -> bool {
        self.no_yield_until.is_some_and(|until| now < until)
    }

    fn record_yield(&mut self, at: Instant, away: Duration) {
        if away < LOST_CORE {
            return;
        }
        let count = 1 + self.losses.filter(|(_, until)| at < *until).map_or(0, |(count, _)| count);
        let mut from = at + away;
        if count >= LOSSES {
            from = at + (away * NO_YIELD_FACTOR).min(NO_YIELD_LIMIT);
            self.no_yield_until = Some(from);
        }
        self.losses = Some((count.min(LOSSES), from + LOSSES_WITHIN));
    }

    /// Two threads that yield to each other stay together, but one that wakes gets an idle core. With
    /// none to be had, this is tried less and less often.
    fn leave_shared_core(&self) -> bool {
        let tries = self.shared.is_power_of_two();
        if tries {
            thread::sleep(Duration::from_micros(1));
        }
        tries
    }

    /// How much longer than usual a spin that begins now may last.
    ///
    /// A caller that has parked answers late, so its peer's spin finds nothing and parks too. Only a spin
    /// that outlasts one wake-up gets both sides out of that.
    fn overtime(&self, now: Instant) -> Duration {
        let last_wait = self.missed_at.map(|at| now - at).filter(|wait| *wait < STALL);
        last_wait.map_or(Duration::ZERO, |wait| {
            let owed = self.overtime_paid_at.map_or(Duration::ZERO, |at| at - now) / OVERTIME_SHARE;
            (wait * 2).min(LONGEST_RECOVERY).min(SAVED_OVERTIME.saturating_sub(owed))
        })
    }

    fn record_overtime(&mut self, now: Instant, used: Duration) {
        let from = self.overtime_paid_at.map_or(now, |at| at.max(now));
        self.overtime_paid_at = Some(from + used * OVERTIME_SHARE);
    }

    fn record_end(&mut self, began: Instant, ending: Ending, switched: bool) {
        self.misses = match ending {
            Ending::Hit => 0,
            Ending::LateHit | Ending::Miss => MAX_MISSES.min(self.misses + 1),
        };
        // After a late hit the peer is awake, so the next spin shows whether a usual one can succeed.
        (self.skips, self.missed_at) = match ending {
            Ending::Miss => ((1 << self.misses.saturating_sub(FREE_MISSES)) - 1, Some(began)),
            Ending::Hit | Ending::LateHit => (0, None),
        };
        self.shared =
            if self.missed_at.is_none() && switched { self.shared.wrapping_add(1) } else { 0 };
    }

    /// Polls until `slot` is no longer quick, or nothing has been streamed for `budget`.
    #[inline]
    fn spin(
        &mut self,
        engine: &Arc<Engine>,
        connections: &[Arc<Connection>],
        slot: &Slot,
        (budget, deadline): (Duration, Option<Instant>),
    ) {
        let started = Instant::now();
        let mut now = if self.leave_shared_core() { Instant::now() } else { started };
        connections.iter().for_each(|connection| connection.postpone_poll(engine, now));
        let (may_yield, overtime) = (!self.cores_are_busy(started), self.overtime(started));
        let (mut at_once, mut switched) = (self.shared > 0, false);
        let (mut quiet_since, mut written) = (started, 0);
        let mut patience =
            budget + drain_time(connections.iter().map(|it| it.take_undrained()).sum());
        loop {
            let yields = may_yield && (at_once || now - quiet_since >= YIELD_AFTER);
            let (yielded_at, mut away) = (now, Duration::ZERO);
            if yields {
                let before = Instant::now();
                thread::yield_now();
                away = before.elapsed();
                switched = away >= SWITCH;
                at_once &= switched;
            }
            let mut has_streamed = false;
            for _ in 0..if yields { 1 } else { TURNS_PER_CLOCK_READING } {
                for streamed in connections.iter().map(|connection| connection.spin(engine, now)) {
                    has_streamed |= streamed.any();
                    written += streamed.written();
                }
                if has_streamed || !slot.is_quick() {
                    break;
                }
                std::hint::spin_loop();
            }
            // A peer that shares the core takes long over its part of a stream, and is no rival.
            let was_peer = has_streamed && away >= YIELD_AFTER && away < LONGEST_DRAIN;
            if !was_peer {
                self.record_yield(yielded_at, away);
            }
            if !slot.is_quick() {
                break;
            }
            if was_peer {
                self.shared = self.shared.wrapping_add(1);
                self.leave_shared_core();
            }
            now = Instant::now();
            if has_streamed {
                (quiet_since, patience) = (now, patience.max(budget + drain_time(written)));
            }
            if now - started >= YIELD_AFTER {
                connections.iter().for_each(|connection| connection.postpone_poll(engine, now));
            }
            let is_overdue = now - started >= budget.max(LONGEST_STREAMING)
                || deadline.is_some_and(|deadline| now >= deadline && now - started >= budget);
            if is_overdue || now - quiet_since >= patience + overtime {
                break;
            }
        }
        if overtime.is_zero() && !slot.is_quick() {
            return self.record_end(started, Ending::Hit, switched);
        }
        let (is_hit, late) = (!slot.is_quick(), (now - quiet_since).saturating_sub(patience));
        if !overtime.is_zero() {
            self.record_overtime(now, late.min(overtime));
        }
        // A stall of our own may have passed since the clock was read, and is no reason to stop spinning.
        let ending = match (is_hit || late.is_zero(), late.is_zero() || overtime.is_zero()) {
            (true, true) => Ending::Hit,
            (true, false) => Ending::LateHit,
            (false, _) => Ending::Miss,
        };
        self.record_end(started, ending, switched);
    }
}

fn drain_time(bytes: usize) -> Duration {
    (DRAIN_PER_KIB * u32::try_from(bytes >> 10).unwrap_or(u32::MAX)).min(LONGEST_DRAIN)
}

/// A copy of the statistics, unless they say to skip this spin and there is nothing to write.
#[inline]
fn consult(stats: &Mutex<SpinStats>, has_work: bool) -> Option<SpinStats> {
    let mut stats = stats.lock();
    if stats.skips == 0 || has_work {
        return Some(*stats);
    }
    (stats.skips, stats.missed_at) = (stats.skips - 1, Some(Instant::now()));
    None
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
        && let Some(mut stats) = consult(first.spin_stats(), first.is_writing())
    {
        let deadline = if let MayBlock::Until(deadline) = may_block { deadline } else { None };
        connections.iter().for_each(|connection| connection.begin_spin());
        stats.spin(engine, connections, slot, (budget, deadline));
        *first.spin_stats().lock() = stats;
        let is_done = slot.is_done();
        connections.iter().for_each(|connection| connection.end_spin(is_done));
        if is_done {
            return;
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
    fn only_many_misses_skip_spins_and_a_hit_ends_that() {
        let stats = Mutex::new(SpinStats::default());
        let skipped_after = |ending| {
            stats.lock().record_end(Instant::now(), ending, false);
            (0..).take_while(|_| consult(&stats, false).is_none()).count()
        };
        let skipped = [Ending::Miss; 13].map(skipped_after);
        assert_eq!(skipped, [0, 0, 0, 0, 1, 3, 7, 15, 31, 63, 127, 255, 255]);
        // A late hit earns one more try, and no more.
        assert_eq!([Ending::LateHit, Ending::Miss].map(skipped_after), [0, 255]);
        assert_eq!([Ending::Hit, Ending::Miss].map(skipped_after), [0, 0]);
    }

    #[test]
    fn only_the_spin_after_a_short_wait_that_was_missed_gets_overtime() {
        let (mut stats, began) = (SpinStats::default(), Instant::now());
        let mut overtime = |ending, micros| {
            stats.record_end(began, ending, false);
            stats.overtime(began + Duration::from_micros(micros)).as_micros()
        };
        assert_eq!([300, 5000, 20_000].map(|it| overtime(Ending::Miss, it)), [600, 2000, 0]);
        assert_eq!([Ending::Hit, Ending::LateHit].map(|it| overtime(it, 300)), [0, 0]);
    }

    #[test]
    fn overtime_takes_an_eighth_of_the_time_at_most() {
        let (mut stats, start) = (SpinStats::default(), Instant::now());
        let mut used = Duration::ZERO;
        for began in (0..1000).map(|it| start + Duration::from_millis(3 * it)) {
            let overtime = stats.overtime(began);
            stats.record_overtime(began, overtime);
            stats.record_end(began, Ending::Miss, false);
            used += overtime;
        }
        assert!((370..=380).contains(&used.as_millis()), "{used:?} of 3 s");
    }

    #[test]
    fn only_yields_that_keep_losing_the_core_stop_yielding() {
        let (mut stats, start) = (SpinStats::default(), Instant::now());
        let mut stopped_for = |(millis, micros)| {
            let now = start + Duration::from_millis(millis);
            stats.record_yield(now, Duration::from_micros(micros));
            stats.no_yield_until.filter(|until| now < *until).map(|until| (until - now).as_millis())
        };
        let apart = [(0, 30), (1, 30), (2, 30), (3, 1000), (100, 1000), (200, 1000)];
        assert_eq!(apart.map(&mut stopped_for), [None; 6]);
        let together = [(205, 1000), (210, 1000), (411, 60_000)];
        assert_eq!(together.map(&mut stopped_for), [None, Some(200), Some(1000)]);
    }
}
