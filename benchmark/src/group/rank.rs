//! One process of a group. It reads one request a line, and prints one reply a line.

use std::{io::stdin, thread};

use serde::{Deserialize, Serialize};
use serde_json::json;
use transport_core::{
    Bundle, Code, DeviceId, Error, Handle, Result, Tensor, Value, Worker, block_on,
};

use crate::{
    Context, WorkerOptions,
    batch::Batch,
    table::Label,
    usage::{self, MIB, Usage},
};

/// Numbers in each tensor of a key or a member.
const WORDS: usize = 4;

/// Peers are named by their ranks.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Request {
    /// Starts the worker, and replies with its address.
    Start {
        rank: usize,
        label: Label,
        encrypt: bool,
    },
    /// Connects to these.
    Connect(Vec<(usize, String)>),
    /// Exchanges a small value and a large one with each of these.
    Exchange(Vec<usize>),
    /// Starts a send on each of this many keys.
    SendKeys {
        to: usize,
        count: usize,
    },
    /// Starts a receive on each of this many keys.
    ReceiveKeys {
        from: usize,
        count: usize,
    },
    /// Starts a send of a map with this many members.
    SendMap {
        to: usize,
        count: usize,
    },
    ReceiveMap {
        from: usize,
        count: usize,
    },
    /// Waits for all that has been started, and checks it.
    Finish,
    /// Allocates this many bytes. As a publisher, it fills and publishes them.
    Allocate {
        len: usize,
        publishes: bool,
    },
    Fetch {
        from: usize,
        times: usize,
    },
    /// Replies with the checksums of what it has allocated.
    Checksums,
    /// Keeps a core busy from now on.
    Spin,
    ResetPeak,
    Usage,
}

#[derive(Default)]
struct Rank {
    worker: Option<Worker>,
    deliveries: Vec<Handle<()>>,
    receives: Vec<Handle<Value>>,
    batch: Option<Batch>,
}

/// Plays [`Role::Rank`](crate::Role::Rank) until standard input closes.
///
/// # Errors
/// That of the first request that fails.
pub fn run_rank(context: &Context<'_>) -> Result<()> {
    let mut rank = Rank::default();
    for line in stdin().lines().map_while(std::io::Result::ok) {
        let request = serde_json::from_str(&line).map_err(Error::protocol)?;
        context.environment.print_line(&rank.handle(request, context)?)?;
    }
    Ok(())
}

fn name(rank: usize) -> String {
    format!("member:{rank}")
}

fn numbered(number: usize) -> Result<Tensor> {
    Tensor::from_vec(&[WORDS], vec![number as u64; WORDS])
}

fn check(matches: bool) -> Result<()> {
    let differs = || Error::new(Code::DataLoss, "what was received differs from what was sent");
    matches.then_some(()).ok_or_else(differs)
}

/// Checks that `values` are [`numbered`] from zero.
fn check_numbered(values: impl Iterator<Item = Result<Value>>) -> Result<()> {
    values.zip(0u64..).try_for_each(|(value, number)| {
        check(*value?.into_tensor()?.read::<u64>()? == [number; WORDS])
    })
}

impl Rank {
    fn worker(&self) -> Result<Worker> {
        self.worker.clone().ok_or_else(|| Error::protocol("the worker has not been started"))
    }

    fn batch(&self) -> Result<&Batch> {
        self.batch.as_ref().ok_or_else(|| Error::protocol("nothing has been allocated"))
    }

    fn handle(&mut self, request: Request, context: &Context<'_>) -> Result<serde_json::Value> {
        match request {
            Request::Start { rank, label, encrypt } => {
                let options = WorkerOptions::new(&name(rank), &label, encrypt);
                let worker = context.environment.start_worker(options)?;
                return Ok(json!(self.worker.insert(worker).address()));
            }
            Request::Connect(peers) => {
                let (worker, cpu) = (self.worker()?, &DeviceId::CPU);
                for (rank, address) in peers {
                    worker.add_peer(name(rank), &address)?;
                    block_on(worker.route(name(rank), cpu, cpu))?;
                }
            }
            Request::Exchange(peers) => {
                [64, MIB].into_iter().try_for_each(|len| self.exchange(&peers, len))?;
            }
            Request::SendKeys { to, count } => {
                let (worker, to) = (self.worker()?, name(to));
                for key in 0..count {
                    self.deliveries.push(worker.send(&to, &key.to_string(), numbered(key)?)?);
                }
            }
            Request::ReceiveKeys { from, count } => {
                let (worker, from) = (self.worker()?, name(from));
                for key in 0..count {
                    self.receives.push(worker.recv(&from, &key.to_string()).start()?);
                }
            }
            Request::SendMap { to, count } => {
                let members = (0..count).map(|at| Ok((at.to_string(), numbered(at)?)));
                let map = Bundle::map(members.collect::<Result<Vec<_>>>()?)?;
                self.deliveries.push(self.worker()?.send(name(to), "map", map)?);
            }
            Request::ReceiveMap { from, count } => {
                let map = self.worker()?.recv(name(from), "map").wait()?.into_bundle()?;
                check(map.members().len() == count)?;
                check_numbered(map.members().iter().cloned().map(Ok))?;
            }
            Request::Finish => {
                check_numbered(self.receives.drain(..).map(Handle::wait))?;
                self.deliveries.drain(..).try_for_each(Handle::wait)?;
            }
            Request::Allocate { len, publishes } => {
                let value = self.batch.insert(Batch::new(&[len], publishes)?).value()?;
                if publishes {
                    self.worker()?.publish("held", value)?;
                }
            }
            Request::Fetch { from, times } => {
                for _ in 0..times {
                    self.worker()?.fetch(name(from), "held").out(self.batch()?.value()?).wait()?;
                }
            }
            Request::Checksums => return Ok(json!(self.batch()?.checksums()?)),
            Request::Spin => {
                thread::spawn(|| {
                    loop {
                        std::hint::black_box(());
                    }
                });
            }
            Request::ResetPeak => return Ok(json!(usage::reset_peak()?)),
            Request::Usage => return Ok(json!(Usage::now()?)),
        }
        Ok(json!(null))
    }

    fn exchange(&self, peers: &[usize], len: usize) -> Result<()> {
        let (worker, ours, theirs) =
            (self.worker()?, Batch::new(&[len], true)?, Batch::new(&[len], false)?);
        let sends = peers.iter().map(|&peer| worker.send(name(peer), "swap", ours.value()?));
        let (sends, sums) = (sends.collect::<Result<Vec<_>>>()?, ours.checksums()?);
        for &peer in peers {
            theirs.clear()?;
            worker.recv(name(peer), "swap").out(theirs.value()?).wait()?;
            check(theirs.checksums()? == sums)?;
        }
        sends.into_iter().try_for_each(Handle::wait)
    }
}
