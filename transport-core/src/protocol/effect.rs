//! What the machine asks its driver to do.

use std::sync::{Arc, Weak};

use super::{Command, Job, Outcome, PeerId, Selection, Slot, TaskId};
use crate::{
    DeviceType, Error, Result, Value,
    value::{Landing, Outgoing},
};

/// A change to the driver's links and tasks. The driver takes these in order, before it lets
/// another input in.
pub enum Action {
    /// Run this task, and report its end.
    Start(Box<Job>),
    Command(TaskId, Command),
    /// Have this task drop its work, fence its memory, and report its end.
    Stop(TaskId),
    /// Close the link to this peer, after sending these last bytes.
    CloseLink(PeerId, Vec<u8>),
    /// Show in the peer's routes whether a transport takes its memory of a type.
    Admission {
        peer: PeerId,
        transport: Box<str>,
        device_type: DeviceType,
        refusal: Option<Error>,
    },
}

/// How soon a link is to write what its session has for it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    /// The frames may wait a moment to share a write with later ones.
    Lazy,
    Now,
    /// Now, and `Machine::next_stream` has more.
    Streams,
}

/// What the driver does after it has unlocked the machine.
pub enum Effect {
    Complete(Arc<Slot>, Result<Outcome>),
    /// The second slot, whose `Complete` comes next, is not to be seen done before the first.
    Follow(Weak<Slot>, Arc<Slot>),
    /// To be dropped before any `Complete` of the same batch: freeing memory runs its owner's code,
    /// and a caller that wakes expects its tensors to be free.
    Release(#[expect(dead_code, reason = "it is only dropped")] DeferredDrop),
    /// This value has landed with nobody waiting, and so may be changed before it is seen.
    Unseen(Weak<Landing>),
    /// Ask `Machine::dial_order` about this peer.
    Dial(PeerId),
    /// Run this, and give its result to `Machine::selected`.
    Select(Box<Selection>),
    /// `Machine::tick` is due earlier than it last said.
    Timer,
    /// What is left of a `Release` that has been carried out.
    Nothing,
}

/// Something that may hold a user's memory, and so is never dropped inside the machine.
#[expect(dead_code, reason = "these exist only to be dropped")]
pub enum DeferredDrop {
    Boxed(Box<dyn Send>),
    Outgoing(Outgoing),
    Value(Value),
}

impl<T: Send + 'static> From<Box<T>> for DeferredDrop {
    #[inline]
    fn from(boxed: Box<T>) -> Self {
        Self::Boxed(boxed)
    }
}

impl From<Outgoing> for DeferredDrop {
    #[inline]
    fn from(value: Outgoing) -> Self {
        Self::Outgoing(value)
    }
}

impl From<Value> for DeferredDrop {
    #[inline]
    fn from(value: Value) -> Self {
        Self::Value(value)
    }
}
