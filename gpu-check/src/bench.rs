//! Whole transfers, from the start of a receive to its end, beside the bare driver's copies.

use std::{
    process::{Child, Command},
    time::Instant,
};

use integration_tests::{
    cuda::Gpu,
    data::{assert_pattern, bytes, fill},
};
use tensorlane::{Attributes, Cuda, DType, Error, Result, Tensor, Worker, block_on};

/// Makes a process the sender. It holds the transport and the receiver's address.
const SENDER: &str = "TENSORLANE_GPU_CHECK_SENDER";
/// After one to warm up.
const ROUNDS: usize = 9;
const GOAL: f64 = 0.9;
const PAGE: usize = 64 << 10;

/// In the sender's process, this plays that part and exits.
pub(crate) fn serve(len: usize) {
    let Ok(task) = std::env::var(SENDER) else { return };
    let (transport, address) = task.split_once(' ').expect("the variable has two words");
    let send = || {
        let worker = tensorlane::worker("sender").transports([transport]).start()?;
        worker.add_peer("receiver", address)?;
        let source = worker.empty(DType::U8, &[len], &Cuda::device(0))?;
        copy_within(&worker, &bytes(len, 2), &source)?;
        let deliveries = (0..=ROUNDS).map(|_| worker.send("receiver", "k", &source));
        deliveries.collect::<Result<Vec<_>>>()?.into_iter().try_for_each(|it| it.wait())?;
        block_on(worker.close(None))
    };
    std::process::exit(send().inspect_err(|error| eprintln!("the sender: {error}")).is_err().into())
}

struct Sender(Child);

impl Drop for Sender {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn copy_within(worker: &Worker, src: &Tensor, dst: &Tensor) -> Result<()> {
    worker.send(worker.name(), "k", src)?;
    worker.recv(worker.name(), "k").out(dst).wait().map(drop)
}

/// The median rate, in GB/s.
fn rate(len: usize, mut round: impl FnMut() -> Result<()>) -> Result<f64> {
    round()?;
    let mut times = Vec::new();
    for _ in 0..ROUNDS {
        let started = Instant::now();
        round()?;
        times.push(started.elapsed());
    }
    times.sort();
    Ok(len as f64 / 1e9 / times[ROUNDS / 2].as_secs_f64())
}

/// Prints the table, and says whether every goal was met.
pub(crate) fn run(cuda: &Cuda, len: usize) -> Result<bool> {
    let (gpu, device) = (Gpu::new(0), Cuda::device(0));
    let worker = tensorlane::worker("receiver").cuda(Some(cuda.clone())).start()?;
    let mut attributes = Attributes::default();
    (attributes.on_host, attributes.pinned) = (true, true);
    let pinned =
        Tensor::from_buffer(cuda.devices()[0].allocate(len, attributes)?, DType::U8, &[len])?;
    fill(&pinned, 1);
    let [first, second] = [(); 2].map(|()| worker.empty(DType::U8, &[len], &device));
    let (first, second) = (first?, second?);

    println!("{} MiB, median of {ROUNDS}", len >> 20);
    println!("{:<34}{:>12}{:>12}{:>8}", "", "GB/s", "bare GB/s", "share");
    let mut met = true;
    let mut row = |name: &str, ours: f64, bare: f64, has_goal: bool| {
        let missed = has_goal && ours < GOAL * bare;
        let verdict = if missed {
            "  BELOW the goal of 90%"
        } else if has_goal {
            "  meets the goal of 90%"
        } else {
            ""
        };
        println!("{name:<34}{ours:>12.1}{bare:>12.1}{:>7.0}%{verdict}", 100.0 * ours / bare);
        met &= !missed;
    };
    let bare = |src, dst| {
        rate(len, || {
            gpu.copy(src, dst);
            Ok(())
        })
    };
    let ours = |src: &Tensor, dst: &Tensor| rate(src.nbytes(), || copy_within(&worker, src, dst));
    // Ours go first, so that it is their bytes that are checked.
    let (up, across) = (ours(&pinned, &first)?, ours(&first, &second)?);
    fill(&pinned, 0);
    let down = ours(&second, &pinned)?;
    assert_pattern(&pinned, len, 1);
    let (bare_down, bare_across) = (bare(&first, &pinned)?, bare(&first, &second)?);
    row("pinned host to GPU", up, bare(&pinned, &first)?, true);
    row("GPU to pinned host", down, bare_down, true);
    row("GPU to GPU", across, bare_across, false);

    let count = len / PAGE;
    let rows = |all: &Tensor| Tensor::from_buffer(all.buffer().clone(), DType::U8, &[count, PAGE]);
    let pages = rows(&first)?.pages(0, (0..count).rev())?;
    row("64 KiB pages to pinned host", ours(&pages, &rows(&pinned)?)?, bare_down, false);

    for (transport, name, bare, has_goal) in [
        ("shm", "two processes, by IPC", bare_across, true),
        ("tcp", "two processes, staged over TCP", bare_down, false),
    ] {
        let program = std::env::current_exe().map_err(|cause| Error::io("this program", cause))?;
        let mut command = Command::new(program);
        command.args(std::env::args_os().skip(1));
        command.env(SENDER, format!("{transport} {}", worker.address()));
        let mut sender = Sender(command.spawn().map_err(|cause| Error::io("the sender", cause))?);
        copy_within(&worker, &first, &second)?;
        let measured = rate(len, || worker.recv("sender", "k").out(&second).wait().map(drop))?;
        gpu.copy(&second, &pinned);
        assert_pattern(&pinned, len, 2);
        let staged =
            worker.stats().iter().any(|it| it.transport == "shm" && it.counters.staging_copies > 0);
        row(
            if staged && has_goal { "two processes, staged: no IPC" } else { name },
            measured,
            bare,
            has_goal,
        );
        sender.0.wait().map_err(|cause| Error::io("the sender", cause))?;
        worker.remove_peer("sender").ok();
    }
    block_on(worker.close(None)).map(|()| met)
}
