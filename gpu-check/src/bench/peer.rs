//! From another process's pool to one of ours, on one GPU.

use std::{
    io::{self, BufRead, BufReader, Write},
    process::Stdio,
};

use tensorlane::{Cuda, Error, Result, Tensor, block_on};

use super::{
    Row,
    pool::{Pools, Shape},
    rate, timed,
};
use crate::process;

/// Makes a process the sender. It holds the receiver's address.
const RECEIVER: &str = "TENSORLANE_GPU_CHECK_RECEIVER";
/// The lines that the sender takes. It answers each with the last, and begins with that too.
const SEND: &str = "send";
const REGISTER: &str = "register";
const READY: &str = "ready";
const SOURCE_ORDER: u64 = 1;

fn piped(cause: io::Error) -> Error {
    Error::io("the other process", cause)
}

pub(super) fn measure(transport: &str, shape: Shape) -> Result<()> {
    if let Ok(address) = std::env::var(RECEIVER) {
        return send(transport, shape, &address);
    }
    let worker = tensorlane::worker("receiver").transports([transport]).start()?;
    let mut command = process::this_program();
    command.env(RECEIVER, worker.address()).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut sender = process::bound_to_this(&mut command).spawn().map_err(piped)?;
    let mut orders = sender.stdin.take().expect("it is piped");
    let mut answers = BufReader::new(sender.stdout.take().expect("it is piped")).lines();
    let mut ready = || match answers.find(|line| line.as_ref().is_ok_and(|it| it == READY)) {
        Some(_) => Ok(()),
        None => Err(Error::unavailable("the sender has ended")),
    };
    let mut ask = |line: &str| orders.write_all(format!("{line}\n").as_bytes()).map_err(piped);

    let (pools, is_ipc, len) = (Pools::new()?, transport == "shm", shape.len());
    let pool = pools.gpu.empty(len);
    let other = if is_ipc { pools.gpu.empty(len) } else { pools.pinned(len)? };
    worker.register(&pool)?;
    // The sender has to be done with the GPU before anything is timed.
    ready()?;
    let bare = pools.bare_rate(&pool, &other)?;
    let (from, to) = (shape.shuffled(SOURCE_ORDER), shape.shuffled(2));
    let out = shape.view(&pool, &to)?;
    let ways: &[_] = match is_ipc {
        true => &[("IPC, source not registered", None), ("IPC", Some(80))],
        false => &[("Staged over TCP", None)],
    };
    for &(way, goal) in ways {
        pools.clear(&pool)?;
        let ours = rate(len, || {
            let took = timed(|| {
                ask(SEND)?;
                worker.recv("sender", "k").out(&out).wait().map(drop)
            })?;
            ready().map(|()| took)
        })?;
        pools.verify(&pool, shape, &from, &to)?;
        let staged = worker.stats().iter().any(|it| it.counters.staging_copies > 0);
        if is_ipc && staged {
            let route = block_on(worker.route("sender", pool.device(), pool.device()))?;
            panic!("it was staged, and did not go by IPC: {route:?}");
        }
        Row::print(way, shape, ours, bare, goal);
        ask(REGISTER)?;
        ready()?;
    }
    drop(orders);
    let status = sender.wait().map_err(piped)?;
    assert!(status.success(), "the sender has ended with {status}");
    block_on(worker.close(None))
}

/// Another buffer over the same memory.
fn borrowed(pool: &Tensor) -> Result<Tensor> {
    let (len, device) = (pool.nbytes(), pool.device().clone());
    // SAFETY: the pool is the owner, and holds its memory.
    let buffer = unsafe { Cuda::import(pool.address(), len, device, false, pool.clone()) }?;
    Tensor::from_buffer(buffer, pool.dtype(), pool.shape())
}

fn send(transport: &str, shape: Shape, receiver: &str) -> Result<()> {
    let (pools, worker) = (Pools::new()?, tensorlane::worker("sender").transports([transport]));
    let (pool, worker) = (pools.gpu.empty(shape.len()), worker.start()?);
    worker.add_peer("receiver", receiver)?;
    pools.fill(&pool)?;
    let order = shape.shuffled(SOURCE_ORDER);
    // Until it is registered, each send has a buffer of its own, as from Python.
    let next = || match pool.buffer().is_registered() {
        true => shape.view(&pool, &order),
        false => shape.view(&borrowed(&pool)?, &order),
    };
    let mut source = next()?;
    println!("{READY}");
    for line in io::stdin().lines() {
        match &*line.map_err(piped)? {
            SEND => worker.send("receiver", "k", &source)?.wait()?,
            _ => worker.register(&pool)?,
        }
        source = next()?;
        println!("{READY}");
    }
    block_on(worker.close(None))
}
