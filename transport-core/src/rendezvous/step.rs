//! The real [`RemoteRendezvous`]: a worker in one step.

use std::time::Duration;

use super::{RecvFuture, RecvOptions, RemoteRendezvous};
use crate::{
    Delivery, Error, Key, Publication, Receive, Result, Select, Spec, Value, Worker, WorkerName,
};

pub(crate) struct Step(pub(crate) Worker);

fn post<T: 'static>(receive: Receive<T>, options: RecvOptions) -> RecvFuture<T> {
    let RecvOptions { out, device, attributes, mapped, in_vecs, timeout } = options;
    let receive = out.into_iter().fold(receive.attributes(attributes), Receive::out);
    let receive = device.into_iter().fold(receive, Receive::device);
    let receive = timeout.into_iter().fold(receive, Receive::timeout);
    let receive = if mapped { receive.mapped() } else { receive };
    let receive = if in_vecs { receive.in_vecs() } else { receive };
    // `into_future` starts it.
    Box::pin(receive.into_future())
}

impl RemoteRendezvous for Step {
    fn step(&self) -> u64 {
        self.0.step()
    }

    fn worker_name(&self) -> Result<WorkerName> {
        Ok(self.0.name().clone())
    }

    fn send(&self, key: &Key, value: Value) -> Result<Delivery> {
        self.0.send_key(key, value)
    }

    fn send_timeout(&self, key: &Key, value: Value, timeout: Duration) -> Result<Delivery> {
        Ok(self.0.send_key(key, value)?.timeout(timeout))
    }

    fn recv_with(&self, key: &Key, options: RecvOptions) -> RecvFuture {
        post(self.0.recv_key(key), options)
    }

    fn recv_any(&self, name: &str, options: RecvOptions) -> RecvFuture<(WorkerName, Value)> {
        post(self.0.recv_any(name), options)
    }

    fn publish(&self, name: &str, value: Value) -> Result<Publication> {
        self.0.publish(name, value)
    }

    fn fetch_with(
        &self,
        peer: &WorkerName,
        name: &str,
        select: Select,
        options: RecvOptions,
    ) -> RecvFuture {
        post(self.0.fetch(peer, name).select(select), options)
    }

    fn fetch_latest(
        &self,
        peer: &WorkerName,
        name: &str,
        select: Select,
        options: RecvOptions,
    ) -> RecvFuture<(u64, Value)> {
        post(self.0.fetch_latest(peer, name).select(select), options)
    }

    fn describe(
        &self,
        peer: &WorkerName,
        name: &str,
        timeout: Option<Duration>,
    ) -> RecvFuture<Spec> {
        post(self.0.describe(peer, name), RecvOptions { timeout, ..RecvOptions::new() })
    }

    fn describe_latest(
        &self,
        peer: &WorkerName,
        name: &str,
        timeout: Option<Duration>,
    ) -> RecvFuture<(u64, Spec)> {
        post(self.0.describe_latest(peer, name), RecvOptions { timeout, ..RecvOptions::new() })
    }

    fn abort(&self, status: Error) -> Result<()> {
        self.0.abort(self.step(), status)
    }

    fn end_step(&self) -> Result<()> {
        self.0.end_step(self.step())
    }
}
