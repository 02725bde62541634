//! Where a publisher or a relay is to be found.

use std::{fs, net::SocketAddr};

use serde::{Deserialize, Serialize};
use transport_core::{Code, Error, Result};

use super::Channels;
use crate::bytes::digest_of;

/// The same for two processes just if they share a loopback interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Host(pub u64);

impl Host {
    pub fn this() -> Self {
        let boot = fs::read("/proc/sys/kernel/random/boot_id").ok();
        let network = fs::read_link("/proc/thread-self/ns/net").ok();
        Self(digest_of(&super::encode(&(boot, network))) as u64)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contact {
    pub worker: String,
    pub address: String,
    pub incarnation: u64,
    pub host: Host,
    /// Which listener of that worker.
    pub inbox: u64,
}

impl Contact {
    pub fn is_reachable_from(&self, host: Host) -> bool {
        self.host == host || !self.is_on_loopback()
    }

    fn is_on_loopback(&self) -> bool {
        self.address.parse().is_ok_and(|it: SocketAddr| it.ip().to_canonical().is_loopback())
    }

    /// Gives our worker the address. Returns whether that made a new peer.
    ///
    /// # Errors
    /// `FailedPrecondition` if the address would lead to some other process.
    pub fn introduce(&self, ours: &Channels) -> Result<bool> {
        let (worker, name) = (ours.worker(), self.worker.parse()?);
        let is_new = !worker.peers().contains(&name);
        if self.is_reachable_from(ours.host()) {
            worker.add_peer(name, &self.address)?;
        } else if is_new {
            let message = format!("{name} listens on the loopback address of another host");
            let error = Error::new(Code::FailedPrecondition, message);
            return Err(error.with_remedy("give its worker `listen` and a secret"));
        }
        Ok(is_new)
    }
}
