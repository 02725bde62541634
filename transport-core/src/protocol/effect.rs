//! What the machine asks its driver to do.

use std::sync::{Arc, Weak};

use bytes::Bytes;
use tokio::sync::mpsc;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{Id, Outcome, PeerId, Slot, receive::Receive, send::Send, take::Taking};
use crate::{
    Attributes, Counters, DeviceId, Error, Result, Value,
    value::{Form, Landing, Out, Outgoing, SourceId},
};

/// Notes that may wait for one task. A correct peer stays far below this.
const NOTE_QUEUE: usize = 256;

/// `L` is the driver's handle on a link.
pub(crate) enum Effect<L> {
    Complete(Arc<Slot>, Result<Outcome>),
    /// To be dropped outside the lock, and before any `Complete` of the same batch: freeing
    /// memory runs its owner's code, and a caller that wakes expects its tensors to be free.
    Release(#[expect(dead_code, reason = "it is only dropped")] Litter),
    /// Run the sending half of a bulk transfer, then call `Machine::served`.
    Serve(Box<(Task, L, Value)>),
    /// Run the receiving half of a transfer, then call `Machine::received`.
    Receive(Box<(Task, Source<L>, Destination)>),
    /// Overwrite these with zeros, then call `Machine::received` with this id and any error.
    Erase(Id, Vec<Written>),
    /// This value has landed with nobody waiting, and so may be changed before it is seen.
    Unseen(Weak<Landing>),
    /// Ask `Machine::dial_order` about this peer.
    Dial(PeerId),
    /// Close this link, after sending these last bytes.
    Unlink(L, Vec<u8>),
    /// `Machine::tick` is due earlier than it last said.
    Timer,
    /// What is left of a `Release` that has been carried out.
    Nothing,
}

#[expect(dead_code, reason = "these exist only to be dropped")]
pub(crate) enum Litter {
    Send(Box<Send>),
    Receive(Box<Receive>),
    Taking(Box<Taking>),
    Outgoing(Outgoing),
    Out(Out),
    Value(Value),
}

pub(crate) enum Source<L> {
    Link(L),
    Local(Value),
}

pub(crate) enum Destination {
    Given(Arc<Landing>),
    New(Arc<Form>, Placement),
}

/// A destination, and how far from its start it may have been written.
pub(crate) type Written = (Value, usize);

/// Where a receive without `out` puts its value.
#[derive(Clone, Default)]
pub(crate) struct Placement {
    /// `None` is the host, unless `like_source` is set.
    pub(crate) device: Option<DeviceId>,
    pub(crate) attributes: Attributes,
    pub(crate) mapped: bool,
    /// Whether each tensor goes to the device of its source, as those that a worker sends itself do.
    pub(crate) like_source: bool,
}

/// What a task has done.
#[derive(Default)]
pub(crate) struct Work {
    /// The transport of the bytes, which need not be that of the frames.
    pub(crate) transport: Option<Arc<str>>,
    pub(crate) staging_copies: u64,
    pub(crate) staged_bytes: u64,
    /// For a receive into `out`: where its bytes went, and a sample for its [`Landing`].
    pub(crate) written: Vec<Written>,
    pub(crate) sample: Option<u32>,
}

impl Work {
    pub(super) fn add_to(&self, counters: &mut Counters) {
        counters.staging_copies += self.staging_copies;
        counters.staged_bytes += self.staged_bytes;
    }
}

/// One half of a transfer, as the task that runs it sees it.
pub(crate) struct Task {
    pub(crate) id: Id,
    /// Whether the two ends of the transfer compare checksums.
    pub(crate) checked: bool,
    pub(crate) stopped: CancellationToken,
    pub(crate) notes: mpsc::Receiver<Bytes>,
    /// For a receive that is ahead of its value: cancelled once that is there.
    pub(crate) matched: Option<CancellationToken>,
    /// For a receive: where its value is from, if that is known, and where its caller waits.
    pub(crate) source: Option<SourceId>,
    pub(crate) slot: Option<Arc<Slot>>,
    pub(crate) span: tracing::Span,
}

/// The machine's hold on a [`Task`]. Dropping it stops the task.
pub(super) struct Leash {
    notes: mpsc::Sender<Bytes>,
    _stop: DropGuard,
}

impl Task {
    pub(super) fn new(id: Id, checked: bool, span: &tracing::Span) -> (Self, Leash) {
        let (stopped, (sender, notes)) = (CancellationToken::new(), mpsc::channel(NOTE_QUEUE));
        let leash = Leash { notes: sender, _stop: stopped.clone().drop_guard() };
        let span = span.clone();
        (Self { id, checked, stopped, notes, matched: None, source: None, slot: None, span }, leash)
    }
}

impl Leash {
    pub(super) fn pass(&self, note: &[u8]) -> Result<()> {
        match self.notes.try_send(Bytes::copy_from_slice(note)) {
            Err(mpsc::error::TrySendError::Full(_)) => Err(Error::protocol("too many notes")),
            _ => Ok(()),
        }
    }
}
