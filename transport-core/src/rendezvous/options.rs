//! The options of a receive or a fetch, as plain data that a wrapper or a mock can read.

use std::time::Duration;

use crate::{Attributes, DeviceId, Value};

/// Where a [`RemoteRendezvous`](crate::RemoteRendezvous) puts a value, and how long it waits for it.
///
/// Each option means what it does on [`Receive`](crate::Receive). By default the result is newly
/// allocated, and there is no deadline.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
#[must_use]
pub struct RecvOptions {
    /// The memory to receive into. It excludes `device` and `mapped`.
    pub out: Option<Value>,
    /// The device to allocate the result on. The default is the key's destination, or the host.
    pub device: Option<DeviceId>,
    /// What the result's allocation must be good for.
    pub attributes: Attributes,
    /// Whether the result is a read-only mapping of the sender's memory.
    pub mapped: bool,
    /// Whether each tensor of the result is allocated as a `Vec`.
    pub in_vecs: bool,
    /// How long after it is posted the operation fails with `DeadlineExceeded`.
    pub timeout: Option<Duration>,
}

impl RecvOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Receives into this memory. See [`Receive::out`](crate::Receive::out).
    pub fn out(self, out: impl Into<Value>) -> Self {
        Self { out: Some(out.into()), ..self }
    }

    /// Allocates the result on this device.
    pub fn device(self, device: DeviceId) -> Self {
        Self { device: Some(device), ..self }
    }

    /// Allocates the result with these attributes.
    pub fn attributes(self, attributes: Attributes) -> Self {
        Self { attributes, ..self }
    }

    /// Maps the sender's memory, with no copy. See [`Receive::mapped`](crate::Receive::mapped).
    pub fn mapped(self) -> Self {
        Self { mapped: true, ..self }
    }

    /// Allocates each tensor as a `Vec`. See [`Receive::in_vecs`](crate::Receive::in_vecs).
    pub fn in_vecs(self) -> Self {
        Self { in_vecs: true, ..self }
    }

    /// Fails with `DeadlineExceeded` this long after it is posted, and then has consumed nothing.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }
}
