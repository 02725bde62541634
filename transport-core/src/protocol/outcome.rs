//! What operations yield.

use std::sync::Arc;

use super::{Id, PeerId};
use crate::{Error, Key, Result, Spec, Value, WorkerName, value::Landing};

/// What an operation yields, unless it fails with nothing consumed.
pub(crate) enum Outcome {
    Done,
    Received(Received),
    Described(Box<(u64, Spec)>),
    /// The receive has met a value that is lost or damaged, and the key has moved past it.
    Lost(Box<(Error, Origin)>),
}

pub(crate) struct Received {
    pub(crate) value: Value,
    /// The step, which for a fetch of the latest is news.
    pub(crate) step: u64,
    /// The sender, for a receive from any peer.
    pub(crate) sender: Option<WorkerName>,
    /// How to return the value to its key, unless it was fetched.
    pub(crate) origin: Option<Origin>,
    /// Where to get it from then, if `value` is memory that the caller may have changed.
    pub(crate) backup: Option<Box<Backup>>,
}

pub(crate) enum Backup {
    /// Those of a value that is tied as `out` is.
    Bytes(Vec<u8>),
    Copy(Value),
    Landing(Arc<Landing>),
}

pub(crate) struct Origin {
    pub(super) key: Key,
    pub(super) step: u64,
    pub(super) peer: PeerId,
    pub(super) incarnation: u64,
    /// The value's place in the order of arrival.
    pub(super) place: Id,
}

// Every message moves an outcome several times, and past this size each move is a call of `memcpy`.
const _: () = assert!(size_of::<super::Effect<Arc<()>>>() <= 128);

pub(crate) type Slot = crate::park::Slot<Result<Outcome>>;
