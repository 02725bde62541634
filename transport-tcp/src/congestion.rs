//! QUIC's congestion control: Cubic, with a window that suits the round trip.
//!
//! On a short, fast path the slowest part is a core, and Cubic sees no loss until it has filled the
//! receiver's socket buffer. That gains nothing, and frames wait behind it for milliseconds.

use std::{
    any::Any,
    sync::Arc,
    time::{Duration, Instant},
};

use quinn_proto::{
    RttEstimator,
    congestion::{Controller, ControllerFactory, CubicConfig},
};

/// Bytes a second, well beyond what one connection can encrypt.
const TOP_RATE: f64 = 4e9;
/// Enough to keep both ends busy while either waits for a core.
const LEAST_CAP: u64 = 512 << 10;
/// The least round trip is forgotten after one or two of these, as a path may get longer.
const PERIOD: Duration = Duration::from_secs(1);

pub(crate) struct ShortQueue;

impl ControllerFactory for ShortQueue {
    fn build(self: Arc<Self>, now: Instant, mtu: u16) -> Box<dyn Controller> {
        let cubic = Arc::new(CubicConfig::default()).build(now, mtu);
        Box::new(Capped { cubic, cap: Cap::new(now) })
    }
}

#[derive(Clone, Copy)]
struct Cap {
    /// The least round trip of this period, and of the one before.
    least: [Duration; 2],
    period_began: Instant,
    /// quinn sizes its bursts anew only when the window changes, so the cap changes with each batch
    /// of acknowledgements.
    odd: bool,
}

impl Cap {
    fn new(now: Instant) -> Self {
        Self { least: [PERIOD; 2], period_began: now, odd: false }
    }

    fn record(&mut self, now: Instant, round_trip: Duration) {
        if now >= self.period_began + PERIOD {
            (self.least, self.period_began) = ([round_trip, self.least[0]], now);
        }
        self.least[0] = self.least[0].min(round_trip);
    }

    fn bytes(&self) -> u64 {
        let least = self.least[0].min(self.least[1]);
        LEAST_CAP.max((least.as_secs_f64() * TOP_RATE) as u64) + u64::from(self.odd)
    }
}

struct Capped {
    cubic: Box<dyn Controller>,
    cap: Cap,
}

impl Controller for Capped {
    fn on_ack(&mut self, now: Instant, sent: Instant, bytes: u64, idle: bool, rtt: &RttEstimator) {
        self.cap.record(now, now - sent);
        // A window that is not used must not grow, or a loss would not shrink it enough.
        self.cubic.on_ack(now, sent, bytes, idle || self.cubic.window() > self.cap.bytes(), rtt);
    }

    fn on_end_acks(&mut self, _: Instant, _: u64, _: bool, _: Option<u64>) {
        self.cap.odd ^= true;
    }

    fn on_congestion_event(&mut self, now: Instant, sent: Instant, persistent: bool, lost: u64) {
        self.cubic.on_congestion_event(now, sent, persistent, lost);
    }

    fn on_mtu_update(&mut self, mtu: u16) {
        self.cubic.on_mtu_update(mtu);
    }

    fn window(&self) -> u64 {
        self.cubic.window().min(self.cap.bytes())
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(Self { cubic: self.cubic.clone_box(), cap: self.cap })
    }

    fn initial_window(&self) -> u64 {
        self.cubic.initial_window()
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cap_is_small_on_a_short_path_and_rises_once_that_has_got_longer() {
        let start = Instant::now();
        let mut cap = Cap::new(start);
        let samples = [(0, 50), (500, 20_000), (1000, 20_000), (2000, 20_000), (2001, 50)];
        let caps = samples.map(|(ms, micros)| {
            cap.record(start + Duration::from_millis(ms), Duration::from_micros(micros));
            cap.bytes()
        });
        assert_eq!(caps, [LEAST_CAP, LEAST_CAP, LEAST_CAP, 80_000_000, LEAST_CAP]);
    }
}
