//! The ways of moving a batch that are timed in turn: tensorlane, and the baselines beside it.

#[cfg(feature = "quic")]
mod quinn;
mod socket;
mod tensorlane;

use transport_core::{Result, Tensor};

#[cfg(feature = "quic")]
pub(crate) use self::quinn::Quinn;
pub(crate) use self::{socket::Socket, tensorlane::Tensorlane};
use crate::batch::Batch;

/// One side of a connection. Both sides call the same methods in the same order.
pub(crate) trait Adapter {
    /// The sender sends `out` and receives the echo into `back`; the receiver echoes through `back`.
    fn round_trip(&mut self, out: &Tensor, back: &Tensor) -> Result<()>;

    /// Moves the batch, and lets the sender know that it has arrived.
    fn push(&mut self, batch: &Batch) -> Result<()>;
}
