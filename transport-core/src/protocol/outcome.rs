//! What operations yield.

use std::sync::Arc;

use super::{
    OfferId,
    ids::{ArrivalId, PeerId},
};
use crate::{Error, Key, Result, Spec, Value, WorkerName, value::Landing};

/// What an operation yields, unless it fails with nothing consumed.
pub enum Outcome {
    Done,
    Received(Received),
    Described(Box<(u64, Spec)>),
    Offered(Box<Offered>),
    /// The receive has met a value that is lost or damaged, and the key has moved past it.
    Lost(Box<(Error, Origin)>),
}

impl Outcome {
    /// Where on its key the value or the gap was, if it has taken one.
    #[inline]
    pub fn origin(&self) -> Option<&Origin> {
        match self {
            Self::Received(received) => received.origin.as_ref(),
            Self::Lost(lost) => Some(&lost.1),
            _ => None,
        }
    }
}

pub struct Received {
    pub value: Value,
    /// The step, which a fetch of the latest version did not know.
    pub step: u64,
    /// The sender, for a receive from any peer.
    pub sender: Option<WorkerName>,
    /// How to return the value to its key, unless it was fetched.
    pub origin: Option<Origin>,
    /// Where to get it from then, if `value` is memory that the caller may have changed.
    pub backup: Option<Box<Backup>>,
}

/// A value that an inbox shows.
pub struct Offered {
    pub key: Key,
    pub step: u64,
    pub spec: Spec,
    pub id: OfferId,
}

pub enum Backup {
    /// The bytes of a value that is tied as `out` is.
    Bytes(Vec<u8>),
    Copy(Value),
    Landing(Arc<Landing>),
}

/// The key that a received value came from, and its place there.
pub struct Origin {
    pub key: Key,
    pub place: Place,
}

#[derive(Clone, Copy)]
pub struct Place {
    pub step: u64,
    pub peer: PeerId,
    pub incarnation: u64,
    pub arrival: ArrivalId,
}

// Every message moves an outcome several times, and past this size each move is a call of `memcpy`.
const _: () = assert!(size_of::<super::Effect>() <= 128);

pub type Slot = crate::park::Slot<Result<Outcome>>;
