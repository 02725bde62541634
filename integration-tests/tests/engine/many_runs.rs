//! Strided memory on a transport that takes only a few runs at a time.

use std::{
    sync::{Arc, mpsc},
    task::{Context, Poll},
};

use integration_tests::data::bulk_worker;
use integration_tests::{subprocess::alone, usage::Usage};
use tensorlane::{
    Code, DType, Region, Result, Tcp, Tensor, Worker, async_trait,
    transport::{Direction, Exposure, Link, MemoryManager, Pairing, Pushed, Transport},
};

/// A part of TCP, with a limit on runs. It reports the number of runs in each exposure.
struct Limited<T> {
    tcp: T,
    max_runs: usize,
    exposures: mpsc::Sender<usize>,
}

impl<T> Limited<T> {
    fn around<U>(&self, tcp: U) -> Arc<Limited<U>> {
        Arc::new(Limited { tcp, max_runs: self.max_runs, exposures: self.exposures.clone() })
    }
}

#[async_trait]
impl Transport for Limited<Tcp> {
    fn name(&self) -> &str {
        "limited"
    }

    fn probe(&self) -> Result<String> {
        Ok(String::new())
    }

    async fn connect(&self, pairing: &mut Pairing<'_>) -> Result<Arc<dyn Link>> {
        Ok(self.around(self.tcp.connect(pairing).await?))
    }
}

impl Link for Limited<Arc<dyn Link>> {
    fn poll_send(&self, cx: &mut Context<'_>, frames: &[u8]) -> Poll<Result<usize>> {
        self.tcp.poll_send(cx, frames)
    }

    fn poll_recv(&self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>> {
        self.tcp.poll_recv(cx, buffer)
    }

    fn memory(&self) -> Option<Arc<dyn MemoryManager>> {
        Some(self.around(self.tcp.memory()?))
    }
}

#[async_trait]
impl MemoryManager for Limited<Arc<dyn MemoryManager>> {
    fn direction(&self) -> Direction {
        Direction::Push
    }

    fn max_runs(&self) -> usize {
        self.max_runs
    }

    async fn expose(&self, region: Region) -> Result<Box<dyn Exposure>> {
        let _ = self.exposures.send(region.runs().count());
        self.tcp.expose(region).await
    }

    async fn push(&self, to: &[u8], offset: usize, src: Region, lend: bool) -> Result<Pushed> {
        self.tcp.push(to, offset, src, lend).await
    }
}

/// Sends a square of `side` by `side` numbers from `a`, and returns `b` with a transposed `out`.
fn square(side: usize, max_runs: usize) -> ([Worker; 2], Tensor, mpsc::Receiver<usize>) {
    let (exposures, exposed) = mpsc::channel();
    let limited = Arc::new(Limited { tcp: Tcp::default(), max_runs, exposures });
    let [a, b] = ["a", "b"].map(|name| {
        bulk_worker(name).transport(limited.clone()).transports(["limited"]).start().unwrap()
    });
    a.add_peer("b", b.address()).unwrap();
    let numbers = Vec::from_iter(0..(side * side) as u64);
    a.send("b", "k", Tensor::from_vec(&[side, side], numbers).unwrap()).unwrap();
    let out = Tensor::zeros(DType::U64, &[side, side]).unwrap().permute(&[1, 0]).unwrap();
    ([a, b], out, exposed)
}

#[test]
fn any_number_of_parts_arrives_and_none_has_too_many_runs() {
    const RUNS: usize = 120 * 120;
    for parts in [1, 3, 4, 5, 8, 9, 400] {
        let ([_a, b], out, exposed) = square(120, RUNS / parts);
        b.recv("a", "k").out(&out).wait().unwrap();
        assert_eq!(out.to_vec::<u64>().unwrap(), Vec::from_iter(0..RUNS as u64));
        assert_eq!(Vec::from_iter(exposed.try_iter()), vec![RUNS / parts; parts]);
    }
}

#[test]
fn millions_of_parts_are_not_listed_before_the_first_one_moves() {
    alone(&[], || {
        let ([_a, b], out, exposed) = square(2048, 1);
        let before = Usage::now().heap;
        let receive = b.recv("a", "k").out(&out).start().unwrap();
        exposed.recv().unwrap();
        let added = Usage::now().heap.saturating_sub(before);
        receive.cancel();
        assert_eq!(receive.wait().unwrap_err().code(), Code::Cancelled);
        assert!(added < 16 << 20, "the plan takes {added} bytes");
    });
}
