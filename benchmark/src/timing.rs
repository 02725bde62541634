//! Samples, and figures from them.

use std::time::Instant;

use transport_core::Result;

/// Adapters take turns this often, so that a drift in the machine's speed affects them all alike.
pub(crate) const ROUNDS: u32 = 5;

pub(crate) fn percentile(samples: &mut [f64], rank: usize) -> f64 {
    samples.sort_unstable_by(f64::total_cmp);
    samples[(samples.len() - 1) * rank / 100]
}

/// The seconds that each of `count` steps takes.
pub(crate) fn time(count: usize, mut step: impl FnMut() -> Result<()>) -> Result<Vec<f64>> {
    let (mut samples, mut last) = (Vec::with_capacity(count), Instant::now());
    for _ in 0..count {
        step()?;
        let now = Instant::now();
        samples.push((now - std::mem::replace(&mut last, now)).as_secs_f64());
    }
    Ok(samples)
}
