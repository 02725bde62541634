//! Times and sizes of transfers, counted in buckets that double.

use std::time::Duration;

/// The last has no upper bound.
const BUCKETS: usize = 29;

/// The upper bound of the first bucket, and how many of what is recorded make the metric's unit.
#[derive(Clone, Copy)]
pub struct Scale {
    first: u64,
    per_unit: f64,
}

/// Nanoseconds: from 1 µs to 134 s.
const TIME: Scale = Scale { first: 1000, per_unit: 1e9 };
/// From 64 bytes to 8 GiB.
const SIZE: Scale = Scale { first: 64, per_unit: 1.0 };

/// Each bucket's count and sum.
#[derive(Clone, Default)]
pub struct Histogram([(u64, f64); BUCKETS]);

/// One bucket, in the metric's unit.
pub struct Bucket {
    pub bound: f64,
    pub count: u64,
    pub sum: f64,
}

impl Histogram {
    #[inline]
    fn record(&mut self, scale: Scale, value: u64) {
        let at = u64::BITS - (value.saturating_sub(1) / scale.first).leading_zeros();
        let (count, sum) = &mut self.0[(at as usize).min(BUCKETS - 1)];
        (*count, *sum) = (*count + 1, *sum + value as f64);
    }

    fn add(&mut self, other: &Self) {
        for (ours, theirs) in self.0.iter_mut().zip(other.0) {
            *ours = (ours.0 + theirs.0, ours.1 + theirs.1);
        }
    }

    fn buckets(&self, scale: Scale) -> impl Iterator<Item = Bucket> {
        self.0.iter().enumerate().map(move |(at, &(count, sum))| {
            let bound = if at + 1 < BUCKETS { (scale.first << at) as f64 } else { f64::INFINITY };
            Bucket { bound: bound / scale.per_unit, count, sum: sum / scale.per_unit }
        })
    }
}

/// The transfers that have succeeded in one direction.
#[derive(Clone, Default)]
pub struct Samples {
    time: Histogram,
    size: Histogram,
}

impl Samples {
    #[inline]
    pub fn record(&mut self, took: Duration, nbytes: usize) {
        self.time.record(TIME, took.as_nanos() as u64);
        self.size.record(SIZE, nbytes as u64);
    }

    pub fn add(&mut self, other: &Self) {
        self.time.add(&other.time);
        self.size.add(&other.size);
    }

    /// Those of seconds, and those of bytes.
    pub fn buckets(&self) -> [impl Iterator<Item = Bucket>; 2] {
        [self.time.buckets(TIME), self.size.buckets(SIZE)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_holds_its_bound_and_the_last_holds_everything_larger() {
        let mut samples = Samples::default();
        for (nanos, nbytes) in [(0, 0), (1000, 64), (1001, 65), (2000, 128), (1 << 50, 1 << 50)] {
            samples.record(Duration::from_nanos(nanos), nbytes);
        }
        let [time, size] = samples.buckets().map(|all| {
            Vec::from_iter(all.filter(|it| it.count > 0).map(|it| (it.bound, it.count)))
        });
        assert_eq!(time, [(1e-6, 2), (2e-6, 2), (f64::INFINITY, 1)]);
        assert_eq!(size, [(64.0, 2), (128.0, 2), (f64::INFINITY, 1)]);
    }
}
