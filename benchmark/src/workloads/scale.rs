//! The workloads that put a worker under load: many pages, competing traffic, or busy cores.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use transport_core::{Error, Result, block_on};

use super::{Run, multiprocess::Setup};
use crate::{
    adapters::{Adapter, Tensorlane},
    batch::Batch,
    group::Group,
    table::Label,
    timing::{ROUNDS, percentile, time},
    usage::{KIB, MIB},
};

const PAGES: usize = 120_000;
/// Between small messages, so that each meets the bulk transfer at its full rate.
const PAUSE: Duration = Duration::from_millis(1);

impl Run<'_> {
    /// Pages that fill most of their pool, and then a quarter as many, which have few neighbours.
    pub(super) fn pages(&mut self) -> Result<()> {
        self.pages_of(PAGES, [("pages_120k", "GB/s"), ("pages_share", "%")])?;
        self.pages_of(PAGES / 4, [("sparse_30k", "GB/s"), ("sparse_share", "%")])
    }

    fn pages_of(&mut self, pages: usize, figures: [(&str, &str); 2]) -> Result<()> {
        let (control, seconds) = (self.control, self.plan.seconds);
        let scattered = Batch::paged([1 << 17, 8 * KIB], pages, control.is_sender)?;
        let contiguous = scattered.first_rows(pages)?;
        self.measure_each(figures, self.labels(), |label, workers| {
            let warm = time(1, || workers.push(&contiguous))?[0];
            let count =
                control.broadcast(((seconds / ROUNDS).as_secs_f64() / warm).ceil() as usize)?;
            let (mut whole, mut paged) = (Vec::new(), Vec::new());
            for round in 1..=ROUNDS {
                whole.extend(time(count, || workers.push(&contiguous))?);
                if round == ROUNDS && !control.is_sender {
                    scattered.clear()?;
                }
                control.barrier()?;
                paged.extend(time(count, || workers.push(&scattered))?);
            }
            scattered.verify(control, &label.text())?;
            let (whole, paged) = (percentile(&mut whole, 50), percentile(&mut paged, 50));
            Ok([scattered.nbytes() as f64 / paged / 1e9, 100.0 * whole / paged])
        })
    }

    /// Round trips between two workers that are also moving tensors of 64 MiB without a break.
    pub(super) fn mixed(&mut self) -> Result<()> {
        let (control, count) = (self.control, self.plan.seconds.div_duration_f64(PAUSE).ceil());
        let bulk = Batch::new(&[64 * MIB; 2], control.is_sender)?;
        let small = Batch::new(&[64, 64], control.is_sender)?;
        let (out, back) = (&small.tensors[0], &small.tensors[1]);
        let figures = [("mixed_p50", "us"), ("mixed_p99", "us"), ("mixed_bulk", "GB/s")];
        self.measure_each(figures, self.labels(), |label, workers| {
            if !control.is_sender {
                bulk.clear()?;
            }
            control.barrier()?;
            let (worker, stop) = (workers.worker.clone(), AtomicBool::new(false));
            let (samples, rate) = thread::scope(|scope| {
                let flow = scope.spawn(|| Tensorlane::flow(&worker, control, &bulk, &stop));
                let round_trip = |_| {
                    if control.is_sender {
                        thread::sleep(PAUSE);
                    }
                    let started = Instant::now();
                    workers.round_trip(out, back).map(|()| started.elapsed().as_secs_f64() * 1e6)
                };
                let samples = (0..count as usize).map(round_trip).collect::<Result<Vec<_>>>();
                stop.store(true, Relaxed);
                if samples.is_err() {
                    // Otherwise the bulk transfer never ends, on either side.
                    let _ = block_on(worker.close(Some(Duration::ZERO)));
                }
                Ok::<_, Error>((samples, flow.join().expect("it does not panic")?))
            })?;
            let mut samples = samples?;
            bulk.verify(control, &label.text())?;
            Ok([percentile(&mut samples, 50), percentile(&mut samples, 99), rate / 1e9])
        })
    }

    /// Round trips beside more busy processes than there are cores.
    pub(super) fn busy(&mut self) -> Result<()> {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        // Each side brings enough for its own host.
        let _busy = Group::spinning(self.context, cores + 1)?;
        self.pingpong("busy")
    }

    /// Runs a workload that leaves the receiver idle, for each of `labels`.
    pub(super) fn on_this_host<const N: usize>(
        &mut self,
        figures: [(&str, &str); N],
        labels: Vec<Label>,
        measure: impl Fn(Setup<'_>) -> Result<[f64; N]>,
    ) -> Result<()> {
        let (context, encrypt, measures) =
            (self.context, self.plan.encrypt, self.control.is_sender);
        self.measure_each(figures, labels, |label, _| match measures {
            true => measure(Setup { context, label, encrypt }),
            false => Ok([0.0; N]),
        })
    }
}
