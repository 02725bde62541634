//! The real CUDA code on the stand-in driver: which calls it makes, in which order and context, and
//! that it gives everything back. None of this is evidence about hardware.

mod casts;
mod copies;
mod framework;
mod gather;
mod handles;
mod ipc;
mod memory;
mod peer;
mod pieces;
mod short_runs;
mod streams;

use std::sync::{Mutex, MutexGuard, mpsc};

use cuda_stand_in::StandIn;
use integration_tests::{cuda::Gpu, data::eventually_within};
use tensorlane::{Cuda, DeviceId, Result, Stream, Tensor, Worker};

const GPU: DeviceId = Cuda::device(0);
const MIB: usize = 1 << 20;

/// One test's turn with the driver. Declare it first: when it drops, nothing may be left open.
struct Driver {
    stand_in: &'static StandIn,
    changed: Mutex<Vec<(String, i64)>>,
    _turn: MutexGuard<'static, ()>,
}

impl Driver {
    fn new() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        Self { stand_in: cuda_stand_in::install(), changed: Mutex::default(), _turn }
    }

    /// Sets a value until the test ends.
    fn set(&self, name: &str, value: i64) {
        self.changed.lock().unwrap().push((name.to_owned(), self.stand_in.get(name)));
        self.stand_in.set(name, value);
    }

    fn live(&self, kind: &str) -> i64 {
        self.stand_in.get(&format!("live:{kind}"))
    }

    /// How often `work` called each of `functions`.
    fn calls<const N: usize>(&self, functions: [&str; N], work: impl FnOnce()) -> [i64; N] {
        let count = || functions.map(|name| self.stand_in.get(&format!("calls:{name}")));
        let before = count();
        work();
        let after = count();
        std::array::from_fn(|at| after[at] - before[at])
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let changed = self.changed.get_mut().unwrap();
        changed.iter().rev().for_each(|(name, before)| self.stand_in.set(name, *before));
        let kinds =
            ["contexts", "streams", "events", "allocations", "pinned", "mappings", "reservations"];
        let left = || kinds.map(|kind| (kind, self.live(kind)));
        let limit = std::time::Duration::from_secs(30);
        let clean = eventually_within(limit, || left().iter().all(|(_, count)| *count == 0));
        assert!(clean || std::thread::panicking(), "left behind: {:?}", left());
    }
}

fn start(name: &str) -> Worker {
    tensorlane::worker(name).start().unwrap()
}

/// Copies through a worker's edge to itself.
fn copy(worker: &Worker, src: &Tensor, dst: &Tensor) -> Result<()> {
    let delivery = worker.send(worker.name(), "copy", src)?;
    let received = worker.recv(worker.name(), "copy").out(dst).wait();
    delivery.cancel();
    received.map(drop)
}

/// Holds up a stream until the result drops.
#[must_use]
fn hold(gpu: &Gpu, stream: Stream) -> mpsc::Sender<()> {
    let (holder, released) = mpsc::channel();
    gpu.launch(stream, move || _ = released.recv());
    holder
}
