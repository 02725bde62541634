//! Two workers in this process, each on its own device.

use std::{process::Command, sync::Arc};

use integration_tests::data::{assert_pattern, blank, bytes};
use tensorlane::{
    Builder, CardStats, Counters, DeviceId, Rdma, Route, Value, Worker, block_on,
    transport::Direction,
};

pub const MIB: usize = 1 << 20;

pub struct Pair {
    pub sender: Worker,
    pub receiver: Worker,
    /// The sender's, and the receiver's.
    pub rdma: [Rdma; 2],
    pub mode: Direction,
}

impl Pair {
    pub fn new(mode: Direction) -> Self {
        Self::with(mode, |rdma| rdma, |builder| builder)
    }

    pub fn with(
        mode: Direction,
        tune: impl Fn(Rdma) -> Rdma,
        build: impl Fn(Builder) -> Builder,
    ) -> Self {
        let rdma =
            crate::devices().map(|device| tune(Rdma::default().mode(mode).devices([device])));
        Self::over(rdma, mode, build)
    }

    /// Neither side is given a mode, and neither has a GPU, so they push.
    pub fn by_default(tune: impl Fn(Rdma) -> Rdma) -> Self {
        let rdma = crate::devices().map(|device| tune(Rdma::default().devices([device])));
        Self::over(rdma, Direction::Push, |builder| builder.cuda(None))
    }

    pub fn over(rdma: [Rdma; 2], mode: Direction, build: impl Fn(Builder) -> Builder) -> Self {
        let start = |name, rdma: &Rdma| {
            let builder =
                integration_tests::data::bulk_worker(name).transport(Arc::new(rdma.clone()));
            build(builder.transports(["rdma"])).start().unwrap()
        };
        let (sender, receiver) = (start("sender", &rdma[0]), start("receiver", &rdma[1]));
        sender.add_peer("receiver", receiver.address()).unwrap();
        let pair = Self { sender, receiver, rdma, mode };
        pair.route();
        block_on(pair.receiver.route("sender", &DeviceId::CPU, &DeviceId::CPU)).unwrap();
        pair
    }

    pub fn route(&self) -> Route {
        self.route_from(&DeviceId::CPU)
    }

    pub fn route_from(&self, device: &DeviceId) -> Route {
        block_on(self.sender.route("receiver", device, &DeviceId::CPU)).unwrap()
    }

    pub fn transfer(&self, value: impl Into<Value>, out: impl Into<Value>) -> Value {
        let delivery = self.sender.send("receiver", "k", value).unwrap();
        let received = self.receiver.recv("sender", "k").out(out).wait().unwrap();
        delivery.wait().map(|()| received).unwrap()
    }

    /// Moves `len` bytes between new tensors, and checks them.
    pub fn check(&self, len: usize, seed: u64) {
        assert_pattern(self.transfer(bytes(len, seed), blank(len)), len, seed);
    }

    /// The first card of the side that posts the READs or WRITEs.
    pub fn mover(&self) -> CardStats {
        self.rdma[usize::from(self.mode == Direction::Pull)].stats().remove(0)
    }

    pub fn cards(&self) -> [CardStats; 2] {
        self.rdma.each_ref().map(|rdma| rdma.stats().remove(0))
    }

    /// The sender's, and the receiver's.
    pub fn counters(&self) -> [Counters; 2] {
        let of_rdma =
            |worker: &Worker| worker.stats().into_iter().find(|it| it.transport == "rdma");
        [&self.sender, &self.receiver]
            .map(|worker| of_rdma(worker).map(|row| row.counters).unwrap_or_default())
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        for worker in [&self.sender, &self.receiver] {
            let _ = block_on(worker.close(Some(Default::default())));
        }
    }
}

pub fn moved(card: &CardStats) -> usize {
    (card.bytes_read + card.bytes_written) as usize
}

#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{command:?} failed:\n{text}");
    text
}
