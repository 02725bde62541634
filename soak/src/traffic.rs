//! The two ends of an edge. Each has a thread, and reports every value.

use std::{
    collections::VecDeque,
    hash::{DefaultHasher, Hash, Hasher},
    ops::RangeInclusive,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use integration_tests::data::{blank, bytes};
use tensorlane::{Code, DType, DeviceId, Fate, Handle, Result, Tensor, Value, Worker};

use crate::messages::{Edge, Event, Id, Outcome, name, now, report};

const FIXED_LEN: usize = 256 << 10;
/// A value starts with its life and its serial number.
const HEADER: usize = 16;
/// More than the connect limit, which is the longest that anything may take.
const HANG: Duration = Duration::from_secs(40);
/// A receive that times out starts its value over. On a slow machine a large value would never get
/// through, so each such receive gives the next twice the time.
const PATIENCE: RangeInclusive<Duration> = Duration::from_millis(500)..=Duration::from_secs(8);
const POISON: u8 = 0xee;

pub struct End<'a> {
    pub worker: &'a Worker,
    pub edge: Edge,
    pub largest: usize,
    pub stop: &'a AtomicBool,
}

fn moment() -> Duration {
    Duration::from_micros(1 << fastrand::u32(4..16))
}

impl End<'_> {
    fn key(&self) -> &'static str {
        if self.edge.fixed { "fixed" } else { "mixed" }
    }

    fn value(&self, id: Id) -> Tensor {
        let mut hasher = DefaultHasher::new();
        id.hash(&mut hasher);
        let mut random = fastrand::Rng::with_seed(hasher.finish());
        let len = match random.u8(..100) {
            _ if self.edge.fixed => FIXED_LEN,
            0..60 => random.usize(HEADER..1 << 10),
            60..85 => random.usize(HEADER..128 << 10),
            85..98 => random.usize(HEADER..1 << 20),
            _ => random.usize(HEADER..=self.largest),
        };
        let value = bytes(len, random.u64(..1 << 24));
        let header = [id.life, id.serial].map(u64::to_le_bytes);
        value.write().unwrap()[..HEADER].copy_from_slice(header.as_flattened());
        value
    }

    fn end_of<T>(&self, mut pending: Handle<T>) -> Result<T> {
        let outcome = pending.wait_for(HANG);
        outcome.unwrap_or_else(|| panic!("{:?} hangs among {:?}", self.edge, self.worker.pending()))
    }

    pub fn send(&self, life: u64) {
        let mut in_flight = VecDeque::new();
        for serial in (0..).take_while(|_| !self.stop.load(Relaxed)) {
            let id = Id { edge: self.edge, life, serial };
            let mut source = self.value(id);
            if fastrand::u8(..8) == 0 {
                let registered = self.worker.empty(DType::U8, source.shape(), &DeviceId::CPU);
                let plain = std::mem::replace(&mut source, registered.unwrap());
                source.copy_from(&plain.read::<u8>().unwrap()).unwrap();
            }
            let began = now();
            let mut delivery = self.worker.send(name(self.edge.to), self.key(), &source).unwrap();
            let cancelled = fastrand::u8(..10) == 0;
            if cancelled && fastrand::bool() {
                delivery = delivery.timeout(moment());
            } else if cancelled {
                std::thread::sleep(moment());
                delivery.cancel();
            }
            in_flight.push_back((id, source, delivery, cancelled, began));
            if cancelled || in_flight.len() == 3 {
                in_flight.drain(..).for_each(|sent| self.settle(sent));
                std::thread::sleep(Duration::from_millis(fastrand::u64(..300)));
            }
        }
        in_flight.into_iter().for_each(|sent| self.settle(sent));
    }

    fn settle(&self, sent: (Id, Tensor, Handle<()>, bool, Duration)) {
        let (id, source, delivery, cancelled, began) = sent;
        let outcome = match self.end_of(delivery) {
            Ok(()) => Outcome::Delivered,
            Err(error) if error.fate() == Some(Fate::Unknown) => {
                Outcome::Unknown(error.to_string())
            }
            Err(error) => Outcome::NotDelivered(error.to_string()),
        };
        // The source is ours again. If this reaches the receiver, it finds a wrong value.
        source.copy_from(&vec![POISON; source.nbytes()]).unwrap();
        report(&Event::Sent { id, outcome, cancelled, during: (began, now()) });
    }

    pub fn receive(&self) {
        let (peer, mut given_up) = (name(self.edge.from), None::<Tensor>);
        let mut patience = *PATIENCE.start();
        loop {
            let (draining, began) = (self.stop.load(Relaxed), now());
            let out = self.edge.fixed.then(|| blank(FIXED_LEN));
            let receive = self.worker.recv(&peer, self.key());
            let receive =
                out.iter().fold(receive, |receive, out| receive.out(out)).start().unwrap();
            let outcome = match fastrand::u8(..8) {
                _ if draining => Some(self.end_of(receive.timeout(*PATIENCE.start()))),
                0..5 => {
                    let outcome = self.end_of(receive.timeout(patience));
                    patience = (2 * patience).min(*PATIENCE.end());
                    Some(outcome)
                }
                5 => Some(self.end_of(receive.timeout(moment()))),
                how => {
                    std::thread::sleep(moment());
                    (how == 6).then(move || (receive.cancel(), self.end_of(receive)).1)
                }
            };
            match outcome.map(|it| it.map_err(|error| (error.code(), error))) {
                Some(Ok(value)) => {
                    self.check(value);
                    patience = *PATIENCE.start();
                    if let Some(out) = given_up.take() {
                        let intact = out.read::<u8>().unwrap().iter().all(|&it| it == POISON);
                        assert!(intact, "{:?} wrote to an `out` after its receive", self.edge);
                    }
                    continue;
                }
                Some(Err((Code::DeadlineExceeded, _))) if draining => return,
                Some(Err((Code::Cancelled | Code::DeadlineExceeded, _))) | None => {}
                Some(Err((_, error))) => {
                    let (peer, error) = (self.edge.from, error.to_string());
                    report(&Event::Lost { peer, error, during: (began, now()) });
                }
            }
            out.iter().for_each(|out| out.write::<u8>().unwrap().fill(POISON));
            given_up = given_up.or(out);
        }
    }

    fn check(&self, value: Value) {
        let received = value.into_tensor().unwrap();
        let received = received.read::<u8>().unwrap();
        let [life, serial] = [0, 1].map(|at| u64::from_le_bytes(received.as_chunks().0[at]));
        let id = Id { edge: self.edge, life, serial };
        report(&Event::Received { id, len: received.len() });
        assert!(*received == *self.value(id).read::<u8>().unwrap(), "{id:?} has wrong bytes");
    }
}
