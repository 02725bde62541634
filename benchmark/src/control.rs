//! The control channel, by which the sender and the receiver stay in lockstep. It is never timed.

use serde::{Serialize, de::DeserializeOwned};
use transport_core::{Error, Result, Tensor, Value, Worker};

use crate::plan::Plan;

/// The name of the worker that carries the sender's end of the control channel.
pub const SENDER: &str = "bench-sender";
/// The name of the worker that carries the receiver's end of the control channel.
pub const RECEIVER: &str = "bench-receiver";
const STEP: u64 = 1;

pub(crate) struct Control {
    pub(crate) worker: Worker,
    pub(crate) is_sender: bool,
    /// The receiver's host, as this side names it.
    host: String,
}

fn host_of(address: &str) -> String {
    address.rsplit_once(':').map_or(address, |(host, _)| host).to_owned()
}

fn encode(message: &impl Serialize) -> Result<Tensor> {
    let bytes = serde_json::to_vec(message).map_err(Error::protocol)?;
    Tensor::from_vec(&[bytes.len()], bytes)
}

fn decode<T: DeserializeOwned>(value: Value) -> Result<T> {
    serde_json::from_slice(&value.into_tensor()?.to_vec()?).map_err(Error::protocol)
}

impl Control {
    pub(crate) fn sender(worker: Worker, address: &str, plan: &Plan) -> Result<Self> {
        if worker.peers().iter().all(|peer| peer.job() != RECEIVER) {
            return Err(Error::unavailable(format!(
                "{address} is not a `tensorlane bench --listen`"
            )));
        }
        worker.in_step(STEP).send(RECEIVER, "plan", encode(plan)?)?.wait()?;
        Ok(Self { worker: worker.in_step(STEP), is_sender: true, host: host_of(address) })
    }

    pub(crate) fn receiver(worker: Worker, listen: &str) -> Result<(Self, Plan)> {
        let plan = decode(worker.in_step(STEP).recv_any("plan").wait()?.1)?;
        Ok((Self { worker: worker.in_step(STEP), is_sender: false, host: host_of(listen) }, plan))
    }

    /// The receiver's address with another port.
    pub(crate) fn address(&self, port: u16) -> String {
        format!("{}:{port}", self.host)
    }

    /// Sends `ours`, and returns what the other side sent.
    pub(crate) fn exchange<T: Serialize + DeserializeOwned>(&self, ours: &T) -> Result<T> {
        let other = if self.is_sender { RECEIVER } else { SENDER };
        self.worker.send(other, "exchange", encode(ours)?)?;
        decode(self.worker.recv(other, "exchange").wait()?)
    }

    /// Both sides get the sender's message.
    pub(crate) fn broadcast<T: Serialize + DeserializeOwned>(&self, ours: T) -> Result<T> {
        self.exchange(&ours).map(|theirs| if self.is_sender { ours } else { theirs })
    }

    pub(crate) fn barrier(&self) -> Result<()> {
        self.exchange(&())
    }

    /// Makes the other side's next exchange fail with this.
    pub(crate) fn abort(&self, error: &Error) {
        let _ = self.worker.abort(STEP, error.clone());
    }
}
