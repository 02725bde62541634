//! Microbatches through a pipeline of stages: `cargo run --example pipeline`.
//!
//! Shapes travel with the activations, so a stage need not know them beforehand. Each stage keeps
//! only a few deliveries in flight, so a slow one holds back those before it. The stages are threads
//! here, with no async runtime, and would be the same in processes of their own.
//!
//! Only the setup knows `Worker`. The stages are written against `RemoteRendezvous`.

use std::{collections::VecDeque, thread, time::Duration};

use tensorlane::{Delivery, Key, RecvOptions, RemoteRendezvous, Result, Tensor, Value, block_on};

const STEP: u64 = 1;
const STAGES: usize = 3;
const MICROBATCHES: usize = 12;
const HIDDEN: usize = 1024;
const IN_FLIGHT: usize = 2;
/// How long a stage waits for its neighbour.
const TIMEOUT: Duration = Duration::from_secs(60);

fn stage_name(number: usize) -> String {
    format!("stage:{number}")
}

/// Sends to one peer, and waits whenever that peer is too far behind.
struct Sender<'a> {
    step: &'a dyn RemoteRendezvous,
    key: Key,
    in_flight: VecDeque<Delivery>,
}

impl<'a> Sender<'a> {
    fn new(step: &'a dyn RemoteRendezvous, peer: &str) -> Result<Self> {
        let key = Key::between(step.worker_name()?, peer, "activations")?;
        Ok(Self { step, key, in_flight: VecDeque::new() })
    }

    fn send(&mut self, value: impl Into<Value>) -> Result<()> {
        if self.in_flight.len() == IN_FLIGHT {
            self.in_flight.pop_front().map_or(Ok(()), Delivery::wait)?;
        }
        self.in_flight.push_back(self.step.send_timeout(&self.key, value.into(), TIMEOUT)?);
        Ok(())
    }

    /// A dead value tells the peer that no more are coming.
    fn finish(mut self) -> Result<()> {
        self.send(Value::Dead)?;
        self.in_flight.into_iter().try_for_each(Delivery::wait)
    }
}

/// Calls `work` with each tensor that `peer` sends, until a dead value comes.
fn for_each_from(
    step: &dyn RemoteRendezvous,
    peer: &str,
    mut work: impl FnMut(Tensor) -> Result<()>,
) -> Result<()> {
    let key = Key::between(peer, step.worker_name()?, "activations")?;
    let post = || step.recv_with(&key, RecvOptions::new().timeout(TIMEOUT));
    let mut next = post();
    while let Value::Tensor(tensor) = block_on(next)? {
        // Posted before the work, so that the next microbatch arrives meanwhile.
        next = post();
        work(tensor)?;
    }
    Ok(())
}

fn run_stage(step: &dyn RemoteRendezvous, previous: &str, next: &str) -> Result<()> {
    let mut sender = Sender::new(step, next)?;
    for_each_from(step, previous, |activations| {
        // The stage's layers.
        activations.write::<f32>()?.iter_mut().for_each(|it| *it = 2.0 * *it + 1.0);
        sender.send(activations)
    })?;
    sender.finish()
}

fn feed(step: &dyn RemoteRendezvous) -> Result<()> {
    let mut sender = Sender::new(step, &stage_name(0))?;
    for number in 0..MICROBATCHES {
        let tokens = 1 + 10 * number;
        sender.send(Tensor::from_vec(&[tokens, HIDDEN], vec![number as f32; tokens * HIDDEN])?)?;
    }
    sender.finish()
}

fn collect(step: &dyn RemoteRendezvous) -> Result<()> {
    let mut number = 0;
    for_each_from(step, &stage_name(STAGES - 1), |output| {
        println!("microbatch {number}: {output:?}");
        assert_eq!(output.shape(), [1 + 10 * number, HIDDEN]);
        assert!(output.read::<f32>()?.iter().all(|&it| it == 8.0 * number as f32 + 7.0));
        number += 1;
        Ok(())
    })?;
    assert_eq!(number, MICROBATCHES);
    Ok(())
}

fn main() -> Result<()> {
    // A ring: the driver, each stage, and the driver again.
    let names: Vec<_> = ["driver".into()].into_iter().chain((0..STAGES).map(stage_name)).collect();
    let workers = names.iter().map(|name| tensorlane::worker(name).start());
    let workers = workers.collect::<Result<Vec<_>>>()?;
    let after = |at: usize| (at + 1) % workers.len();
    for (at, worker) in workers.iter().enumerate() {
        worker.add_peer(&names[after(at)], workers[after(at)].address())?;
    }
    let steps: Vec<_> = workers.iter().map(|worker| worker.rendezvous(STEP)).collect();
    thread::scope(|threads| {
        let mut running = vec![threads.spawn(|| feed(&*steps[0]))];
        for at in 1..=STAGES {
            let (step, previous, next) = (&*steps[at], &names[at - 1], &names[after(at)]);
            running.push(threads.spawn(move || run_stage(step, previous, next)));
        }
        running.push(threads.spawn(|| collect(&*steps[0])));
        running.into_iter().try_for_each(|thread| thread.join().expect("a stage panicked"))
    })?;
    workers.iter().try_for_each(|worker| block_on(worker.close(None)))
}

#[test]
fn every_microbatch_passes_every_stage_in_order() -> Result<()> {
    main()
}
