//! Round trips of every size, to show where one size costs far more than the one before.

use transport_core::Result;

use super::Run;
use crate::{
    adapters::Adapter,
    batch::Batch,
    timing::{ROUNDS, percentile, time},
    usage::{KIB, MIB},
};

/// From 64 bytes to 64 MiB.
const POWERS: std::ops::RangeInclusive<u32> = 6..=26;

fn name(len: usize) -> String {
    match len {
        MIB.. => format!("echo_{}MiB", len / MIB),
        KIB.. => format!("echo_{}KiB", len / KIB),
        _ => format!("echo_{len}B"),
    }
}

impl Run<'_> {
    /// The median round trip of each size, and then the most that any doubling multiplies it by.
    pub(super) fn sizes(&mut self) -> Result<()> {
        let (control, mut all) = (self.control, Vec::new());
        for label in self.labels() {
            all.extend(self.connect(&label)?.map(|workers| (label, workers, f64::NAN, 0.0)));
        }
        for len in POWERS.map(|power| 1 << power) {
            let (batch, mut row) = (Batch::new(&[len, len], control.is_sender)?, Vec::new());
            let (out, back) = (&batch.tensors[0], &batch.tensors[1]);
            for (label, workers, last, worst) in &mut all {
                let count = self.steps_per_round(3, || workers.round_trip(out, back))?;
                // The first step waits for the other side to wake up.
                let count = 1 + count.max(ROUNDS as usize);
                let median =
                    percentile(&mut time(count, || workers.round_trip(out, back))?[1..], 50);
                control.barrier()?;
                self.check_echo(label, out, back)?;
                if control.is_sender {
                    back.write::<u8>()?.fill(0);
                }
                (*worst, *last) = (f64::max(*worst, median / *last), median);
                row.push((label.clone(), median * 1e6));
            }
            self.table.print(&name(len), "us", &row)?;
        }
        let worst = all.iter().map(|(label, .., worst)| (label.clone(), *worst));
        self.table.print("worst_doubling", "x", &Vec::from_iter(worst))
    }
}
