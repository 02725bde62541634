//! The timer at which a link's task polls the link, in case its callers have stopped spinning.
//!
//! Waking the task takes a core from a caller, and the scheduler then tends to put that caller on
//! its peer's core. So callers push the timer back for as long as they keep coming. The runtime's
//! own timers cannot do that without waking its thread.

use std::{
    os::fd::OwnedFd,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use tokio::io::{Interest, unix::AsyncFd};

use crate::{Error, Result};

/// How long a frame may wait for a caller who has stopped spinning. Setting a timer that is near
/// costs several round trips, so the wait grows to a small share of the time that callers have been spinning.
pub const SHORTEST: Duration = Duration::from_millis(2);
const LONGEST: Duration = Duration::from_millis(8);
/// How long a stream, an offer or the end of a burst waits for a caller.
pub const HURRIED: Duration = Duration::from_micros(500);
const SHARE_OF_STREAK: u32 = 32;

pub struct PollTimer {
    timer: AsyncFd<OwnedFd>,
    streak: Mutex<Streak>,
}

/// A stretch of time in which the timer has always been set again before it was due.
struct Streak {
    began: Instant,
    set_at: Instant,
    length: Duration,
    /// Whether it has been hurried while it still was from before.
    is_hurried_again: bool,
    /// When a caller last asked for hurry, until one spins, and whether that came soon after.
    asked_at: Option<Instant>,
    came_back: bool,
}

impl Streak {
    fn new(now: Instant) -> Self {
        Self {
            began: now,
            set_at: now,
            length: Duration::ZERO,
            is_hurried_again: false,
            asked_at: None,
            came_back: false,
        }
    }

    fn is_hurried(&self, now: Instant) -> bool {
        self.length == HURRIED && now < self.set_at + HURRIED
    }

    /// The timer is being set. Returns for how long.
    fn renew(&mut self, now: Instant) -> Duration {
        if now >= self.set_at + self.length {
            self.began = now;
        }
        self.set_at = now;
        self.length = ((now - self.began) / SHARE_OF_STREAK).clamp(SHORTEST, LONGEST);
        self.length
    }
}

impl PollTimer {
    /// Call this in the context of the control runtime.
    pub fn new() -> Result<Self> {
        let register = || {
            let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
            let timer = timerfd_create(TimerfdClockId::Monotonic, flags)?;
            // SAFETY: an `OwnedFd` stays open.
            std::io::Result::Ok(unsafe {
                AsyncFd::register_with_interest(timer, Interest::READABLE)
            }?)
        };
        let timer = register().map_err(|cause| Error::io("cannot make a timer", cause))?;
        Ok(Self { timer, streak: Mutex::new(Streak::new(Instant::now())) })
    }

    /// Has it expire once callers have stayed away for one period, unless it has been hurried.
    pub fn renew(&self) {
        let (mut streak, now) = (self.streak.lock(), Instant::now());
        if !streak.is_hurried(now) {
            self.set(streak.renew(now));
        }
    }

    /// Has it expire in a moment, unless a caller pushes it back, and says whether it did. If it `may_skip`,
    /// it leaves that where the last caller who asked came straight back to spin.
    pub fn hurry(&self, now: Instant, may_skip: bool) -> bool {
        let mut streak = self.streak.lock();
        streak.asked_at = Some(now);
        if std::mem::take(&mut streak.came_back) && may_skip {
            return false;
        }
        streak.is_hurried_again = streak.is_hurried(now);
        if !streak.is_hurried(now + HURRIED / 2) {
            (streak.set_at, streak.length) = (now, HURRIED);
            self.set(HURRIED);
        }
        true
    }

    /// Whether a caller keeps hurrying it, and so keeps it from expiring.
    pub fn is_hurried_again(&self, now: Instant) -> bool {
        let streak = self.streak.lock();
        streak.is_hurried_again && streak.is_hurried(now)
    }

    pub async fn expired(&self) {
        // The timer is never read: each expiry is an edge of its own.
        if let Ok(mut expired) = self.timer.readable().await {
            expired.clear_ready();
        }
    }

    /// Pushes the timer back if it is half due or hurried, and says so. The caller must then flush in its place.
    #[inline]
    pub fn postpone(&self, now: Instant) -> bool {
        let Some(mut streak) = self.streak.try_lock() else { return false };
        if let Some(asked_at) = streak.asked_at.take() {
            streak.came_back = now < asked_at + HURRIED;
        }
        let is_due = now >= streak.set_at + streak.length / 2 || streak.length == HURRIED;
        if is_due {
            self.set(streak.renew(now));
        }
        is_due
    }

    fn set(&self, length: Duration) {
        let it_value = Timespec { tv_sec: 0, tv_nsec: length.subsec_nanos() as _ };
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        // It fails only for arguments that are out of range.
        let _ = timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_period_grows_only_within_an_unbroken_streak() {
        let start = Instant::now();
        let mut streak = Streak::new(start);
        let mut renew = |ms| streak.renew(start + Duration::from_millis(ms)).as_millis();
        let lengths = Vec::from_iter((0..=1000).map(&mut renew));
        assert_eq!([0, 64, 128, 256, 1000].map(|ms| lengths[ms]), [2, 2, 4, 8, 8]);
        assert_eq!(renew(1008), 2);
    }
}
