//! Moving a batch between two workers, over one transport.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Instant,
};

use transport_core::{DeviceId, Error, Key, Result, Tensor, Value, Worker, block_on};

use super::Adapter;
use crate::{Context, WorkerOptions, batch::Batch, control::Control, table::Label};

pub(crate) struct Tensorlane {
    pub(crate) worker: Worker,
    is_sender: bool,
    /// From the sender to the receiver, and back.
    pub(crate) forward: Key,
    back: Key,
}

impl Tensorlane {
    /// A fresh pair of workers that use only the transport of `label`. The inner error says why
    /// that transport does not work between these two processes.
    pub(crate) fn connect(
        control: &Control,
        context: &Context<'_>,
        label: &Label,
        encrypt: bool,
    ) -> Result<Result<Self>> {
        let is_sender = control.is_sender;
        let name = if is_sender { "sender" } else { "receiver" };
        let listen = (!is_sender).then(|| control.address(0));
        let options = WorkerOptions { listen, ..WorkerOptions::new(name, label, encrypt) };
        let worker = context.environment.start_worker(options)?;
        let port =
            worker.address().rsplit(':').next().and_then(|port| port.parse().ok()).unwrap_or(0);
        let (port, mut failure) = (control.exchange(&port)?, None);
        if is_sender {
            worker.add_peer("receiver", &control.address(port))?;
            failure = block_on(worker.route("receiver", &DeviceId::CPU, &DeviceId::CPU)).err();
        }
        if let Some(failure) = control.broadcast(failure.map(|error| error.message().to_owned()))? {
            return Ok(Err(Error::unavailable(failure)));
        }
        let (forward, back) = (
            Key::between("sender", "receiver", "forth")?,
            Key::between("receiver", "sender", "back")?,
        );
        Ok(Ok(Self { worker, is_sender, forward, back }))
    }

    /// Moves `batch` again and again, on a key of its own, until `stop` is set on the sender.
    /// The sender gets the bytes per second.
    pub(crate) fn flow(
        worker: &Worker,
        control: &Control,
        batch: &Batch,
        stop: &AtomicBool,
    ) -> Result<f64> {
        if !control.is_sender {
            while !worker.recv("sender", "flow").out(batch.value()?).wait()?.is_dead() {}
            return Ok(0.0);
        }
        let (started, mut moved) = (Instant::now(), 0);
        while moved == 0 || !stop.load(Relaxed) {
            worker.send("receiver", "flow", batch.value()?)?.wait()?;
            moved += batch.nbytes();
        }
        let rate = moved as f64 / started.elapsed().as_secs_f64();
        worker.send("receiver", "flow", Value::Dead)?.wait().map(|()| rate)
    }
}

impl Adapter for Tensorlane {
    fn round_trip(&mut self, out: &Tensor, back: &Tensor) -> Result<()> {
        if self.is_sender {
            self.worker.send_key(&self.forward, out)?;
            self.worker.recv_key(&self.back).out(back).wait().map(drop)
        } else {
            self.worker.recv_key(&self.forward).out(back).wait()?;
            self.worker.send_key(&self.back, back).map(drop)
        }
    }

    fn push(&mut self, batch: &Batch) -> Result<()> {
        match self.is_sender {
            true => self.worker.send_key(&self.forward, batch.value()?)?.wait(),
            false => self.worker.recv_key(&self.forward).out(batch.value()?).wait().map(drop),
        }
    }
}

impl Drop for Tensorlane {
    fn drop(&mut self) {
        let _ = block_on(self.worker.close(None));
    }
}
