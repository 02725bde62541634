//! Vectors, ndarray and candle through real workers, as a program with no `unsafe` uses them.

#![forbid(unsafe_code)]
#![cfg(all(feature = "shm", feature = "tcp"))]

#[cfg(feature = "candle")]
mod candle;
#[cfg(feature = "ndarray")]
mod ndarray;
mod vecs;

use std::time::Duration;

use tensorlane::{Receive, Tensor, Value, Worker};

const TIMEOUT: Duration = Duration::from_secs(60);
const STREAM_BYTES: usize = 256 << 10;
const COLUMNS: usize = 64;
/// Rows of four-byte elements: none, few, and on either side of each limit between two ways to move.
const ROWS: [usize; 7] = [0, 3, 256, 257, 1024, 1025, 20_000];

/// A sender and a receiver, which may be one worker.
struct Edge {
    sender: Worker,
    receiver: Worker,
}

impl Edge {
    fn over(transport: &str) -> Self {
        let start = |name| {
            let builder = tensorlane::worker(name).transports([transport]);
            builder.settings(|it| it.stream_bytes = Some(STREAM_BYTES)).start().unwrap()
        };
        let (sender, receiver) = (start("sender"), start("receiver"));
        sender.add_peer("receiver", receiver.address()).unwrap();
        Self { sender, receiver }
    }

    fn all() -> [Self; 3] {
        let alone = tensorlane::worker("alone").start().unwrap();
        [Self::over("shm"), Self::over("tcp"), Self { sender: alone.clone(), receiver: alone }]
    }

    fn send(&self, value: impl Into<Value>) -> tensorlane::Delivery {
        self.sender.send(self.receiver.name(), "x", value).unwrap().timeout(TIMEOUT)
    }

    fn recv(&self) -> Receive {
        self.receiver.recv(self.sender.name(), "x").timeout(TIMEOUT)
    }

    /// Sends, receives and waits for the delivery.
    fn pass(&self, tensor: Tensor, options: impl FnOnce(Receive) -> Receive) -> Tensor {
        let receive = options(self.recv()).start().unwrap();
        let delivery = self.send(tensor);
        let received = receive.wait().unwrap().into_tensor().unwrap();
        delivery.wait().unwrap();
        received
    }

    /// Ends once the receiver has had all that was sent before.
    fn flush(&self) {
        self.sender.send(self.receiver.name(), "flush", Value::Dead).unwrap();
        self.receiver.recv(self.sender.name(), "flush").timeout(TIMEOUT).wait().unwrap();
    }
}

fn numbers(count: usize) -> Vec<f32> {
    (0..count).map(|it| it as f32).collect()
}
