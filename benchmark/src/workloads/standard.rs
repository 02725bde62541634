//! The standard workloads. Each figure is a percentile of single steps.

use std::time::{Duration, Instant};

use transport_core::{Code, DType, DeviceId, Error, Result, Tensor, Value};

use super::Run;
use crate::{
    adapters::{Adapter, Socket, Tensorlane},
    batch::Batch,
    external::External,
    memcpy,
    table::Label,
    timing::{ROUNDS, percentile, time},
    usage::{self, MIB, Usage, cpu_time},
};

/// The sizes in bytes of GPT-2 small's 148 float32 tensors.
fn gpt2_sizes() -> Vec<usize> {
    const WIDTH: usize = 768;
    let linear =
        |inputs: usize, outputs: usize| [inputs * WIDTH * outputs * WIDTH, outputs * WIDTH];
    let norm = [WIDTH; 2];
    let block = [norm, linear(1, 3), linear(1, 1), norm, linear(1, 4), linear(4, 1)].concat();
    [&[50257 * WIDTH, 1024 * WIDTH][..], &block.repeat(12), &norm]
        .concat()
        .iter()
        .map(|count| 4 * count)
        .collect()
}

impl Run<'_> {
    fn adapters(&mut self) -> Result<Vec<(Label, Box<dyn Adapter>)>> {
        let mut all = Vec::<(_, Box<dyn Adapter>)>::new();
        for label in self.labels() {
            all.extend(self.connect(&label)?.map(|workers| (label, Box::new(workers) as _)));
        }
        // The baseline only carries random bytes unless there is a model, which must not go in the clear.
        if !(self.plan.encrypt && self.plan.model_sizes.is_some()) {
            all.push((Label::new("socket"), Box::new(Socket::connect(self.control)?)));
        }
        #[cfg(feature = "quic")]
        if self.transports.iter().any(|name| name == "quic") {
            all.push((
                Label::new("quinn"),
                Box::new(crate::adapters::Quinn::connect(self.control)?),
            ));
        }
        Ok(all)
    }

    /// The external benchmarks that were asked for and belong here, each with room for its samples.
    fn perftests(&self, workload: &str) -> Vec<(External, Vec<f64>)> {
        let belongs = |it: &&External| {
            it.runs_in(workload) && self.transports.contains(&it.compared_with().transport)
        };
        self.external.iter().filter(belongs).map(|it| (*it, Vec::new())).collect()
    }

    pub(super) fn check_echo(&self, label: &Label, out: &Tensor, back: &Tensor) -> Result<()> {
        if self.control.is_sender && *out.read::<u8>()? != *back.read::<u8>()? {
            return Err(Error::new(Code::DataLoss, format!("{}: the echo differs", label.text())));
        }
        Ok(())
    }

    /// Warms up with `warm` steps, and agrees on how many fill one round.
    pub(super) fn steps_per_round(
        &self,
        warm: usize,
        step: impl FnMut() -> Result<()>,
    ) -> Result<usize> {
        self.control.barrier()?;
        let typical = percentile(&mut time(warm, step)?, 50);
        let count = (self.plan.seconds / ROUNDS).as_secs_f64() / typical;
        self.control.broadcast((count as usize).clamp(1, 1 << 22))
    }

    pub(super) fn pingpong(&mut self, name: &str) -> Result<()> {
        let (control, mut adapters) = (self.control, self.adapters()?);
        let batch = Batch::new(&[64, 64], control.is_sender)?;
        let (out, back) = (&batch.tensors[0], &batch.tensors[1]);
        let (mut samples, mut perftests) = (vec![Vec::new(); adapters.len()], self.perftests(name));
        for _ in 0..ROUNDS {
            for ((label, adapter), samples) in adapters.iter_mut().zip(&mut samples) {
                let count = self.steps_per_round(500, || adapter.round_trip(out, back))?;
                back.copy_from(&[0u8; 64])?;
                // The first step of a round waits for the other side to wake up.
                samples.extend(&time(count + 1, || adapter.round_trip(out, back))?[1..]);
                self.check_echo(label, out, back)?;
                for (perftest, samples) in
                    perftests.iter_mut().filter(|it| *label == it.0.compared_with())
                {
                    samples.push(perftest.round_trip(64, count)?);
                }
            }
        }
        control.barrier()?;
        for rank in [50, 99] {
            let figures = adapters.iter().zip(&mut samples);
            let figures = figures
                .map(|((label, _), samples)| (label.clone(), percentile(samples, rank) * 1e6));
            // They report only their median.
            let external = perftests.iter_mut().filter(|_| rank == 50);
            let figures = figures
                .chain(external.map(|(it, samples)| (it.label(), percentile(samples, 50) * 1e6)));
            self.table.print(&format!("{name}_p{rank}"), "us", &Vec::from_iter(figures))?;
        }
        Ok(())
    }

    pub(super) fn stream(&mut self) -> Result<()> {
        let is_sender = self.control.is_sender;
        self.bulk("stream_1MiB", "GB/s", &Batch::new(&[MIB; 64], is_sender)?, false)?;
        self.bulk("stream_64MiB", "GB/s", &Batch::new(&[64 * MIB; 2], is_sender)?, true)
    }

    pub(super) fn weights(&mut self) -> Result<()> {
        let sizes = self.plan.model_sizes.clone().unwrap_or_else(gpt2_sizes);
        let batch = Batch::new(&sizes, self.control.is_sender)?;
        if let Some(mut model) = self.model.take() {
            batch.tensors.iter().try_for_each(|tensor| (model.read)(&mut tensor.write()?))?;
        }
        self.bulk("weights", "s", &batch, false)
    }

    pub(super) fn kvcache(&mut self) -> Result<()> {
        let batch = Batch::paged([8192, 32 << 10], 2048, self.control.is_sender)?;
        self.bulk("kvcache", "GB/s", &batch, false)
    }

    fn bulk(&mut self, name: &str, unit: &str, batch: &Batch, with_memcpy: bool) -> Result<()> {
        let (control, mut adapters) = (self.control, self.adapters()?);
        let with_memcpy =
            with_memcpy && control.is_sender && self.transports.iter().any(|name| name == "shm");
        let sizes = Vec::from_iter(batch.tensors.iter().map(|tensor| tensor.nbytes()));
        let copy = with_memcpy.then(|| Batch::new(&sizes, false)).transpose()?;
        let mut perftests = self.perftests(name);
        let counts = adapters.iter_mut().map(|(_, it)| self.steps_per_round(2, || it.push(batch)));
        let counts = counts.collect::<Result<Vec<_>>>()?;
        let (mut samples, mut copies) = (vec![Vec::new(); adapters.len()], Vec::new());
        for round in 1..=ROUNDS {
            for (((label, adapter), samples), &count) in
                adapters.iter_mut().zip(&mut samples).zip(&counts)
            {
                if round == ROUNDS && !control.is_sender {
                    // So that only this adapter's timed transfers can pass the check.
                    batch.clear()?;
                }
                control.barrier()?;
                samples.extend(time(count, || adapter.push(batch))?);
                if round == ROUNDS {
                    batch.verify(control, &label.text())?;
                }
                for (perftest, samples) in
                    perftests.iter_mut().filter(|it| *label == it.0.compared_with())
                {
                    samples.push(
                        perftest.message_time(sizes[0], count * sizes.len())? * sizes.len() as f64,
                    );
                }
            }
            if let Some(copy) = &copy {
                copies.extend(time(counts[0], || memcpy::copy_on_two_threads(batch, copy))?);
            }
        }
        control.barrier()?;
        let labels = adapters.iter().map(|(label, _)| label.clone());
        let all = labels.zip(samples).chain(copy.map(|_| (Label::new("memcpy"), copies)));
        let all = all.chain(perftests.into_iter().map(|(it, samples)| (it.label(), samples)));
        let figures = all.map(|(label, mut samples)| match (unit, percentile(&mut samples, 50)) {
            ("s", seconds) => (label, seconds),
            (_, seconds) => (label, batch.nbytes() as f64 / seconds / 1e9),
        });
        self.table.print(name, unit, &Vec::from_iter(figures))
    }

    pub(super) fn idle(&mut self) -> Result<()> {
        let (control, batch) = (self.control, Batch::new(&[64, 64], true)?);
        self.measure_each([("idle", "%cpu")], self.plain_labels(), |_, workers| {
            time(50, || workers.round_trip(&batch.tensors[0], &batch.tensors[1]))?;
            let mut waiting = workers.worker.recv_any("never").start()?;
            waiting.wait_for(Duration::from_millis(200));
            let (before, started) = (cpu_time(), Instant::now());
            waiting.wait_for(Duration::from_secs(1));
            let ours = 100.0 * (cpu_time() - before).div_duration_f64(started.elapsed());
            Ok([ours + control.exchange(&ours)?])
        })
    }

    pub(super) fn memory(&mut self) -> Result<()> {
        let (control, batch) = (self.control, Batch::new(&[1024 * MIB], self.control.is_sender)?);
        self.measure_each([("memory_1GiB", "MiB")], self.labels(), |label, workers| {
            if !control.is_sender {
                batch.clear()?;
            }
            let before = usage::reset_peak()?;
            control.barrier()?;
            workers.push(&batch)?;
            let ours = (Usage::now()?.peak - before).max(0.0) / MIB as f64;
            batch.verify(control, &label.text())?;
            Ok([ours.max(control.exchange(&ours)?)])
        })
    }

    /// From the start of the receive until the tensor can be read, for a value that is on offer.
    pub(super) fn mapped(&mut self) -> Result<()> {
        let control = self.control;
        self.measure_each([("mapped_1GiB", "ms")], vec![Label::new("shm")], |_, workers| {
            let Tensorlane { worker, forward, .. } = &*workers;
            let shared =
                control.is_sender.then(|| worker.empty(DType::U8, &[1024 * MIB], &DeviceId::CPU));
            let (mut batch, mut samples) =
                (Batch::of(Vec::from_iter(shared.transpose()?), true)?, Vec::new());
            for last in (1..=21).map(|turn| turn == 21) {
                let delivery = batch
                    .tensors
                    .first()
                    .map(|tensor| worker.send_key(forward, tensor))
                    .transpose()?;
                control.barrier()?;
                if !control.is_sender {
                    let mut value = Value::Dead;
                    samples.extend(time(1, || {
                        worker.recv_key(forward).mapped().wait().map(|it| value = it)
                    })?);
                    batch.tensors.push(value.into_tensor()?);
                }
                if last {
                    batch.verify(control, "mapped")?;
                }
                match delivery {
                    Some(delivery) => delivery.wait()?,
                    None => batch.tensors.clear(),
                }
            }
            let ours = if control.is_sender { 0.0 } else { percentile(&mut samples, 50) * 1e3 };
            Ok([control.exchange(&ours)?])
        })
    }
}
