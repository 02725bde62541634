//! What the machine and the driver's task for a transfer say to each other.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;

use crate::{
    Attributes, Code, Counters, DType, DeviceId, DeviceType, Error, Result, Value,
    protocol::{PeerId, SendId, ServeId, Slot, TaskId, TransferId},
    value::{Form, Landing, Reading, SourceId},
};

pub enum Job {
    /// Ends with `Machine::served`.
    Serve(ServeJob),
    /// Ends with `Machine::received`, once nothing writes to its destination.
    Receive(ReceiveJob),
    /// Overwrite these with zeros. It is never stopped, and ends with `Machine::received`.
    Erase(TransferId, Vec<Written>),
}

impl Job {
    /// The peer whose link it uses, if it uses one.
    pub fn peer(&self) -> Option<PeerId> {
        match self {
            Self::Serve(ServeJob { peer, .. })
            | Self::Receive(ReceiveJob { source: Source::Link(peer), .. }) => Some(*peer),
            _ => None,
        }
    }

    pub fn task(&self) -> TaskId {
        match self {
            Self::Serve(job) => TaskId::Serve(job.id),
            Self::Receive(ReceiveJob { id, .. }) | Self::Erase(id, _) => TaskId::Receive(*id),
        }
    }
}

/// The sending half, over the link to `peer`.
pub struct ServeJob {
    pub id: ServeId,
    pub peer: PeerId,
    pub value: Value,
    /// Whether to compute [`Work::checksum`].
    pub checked: bool,
    pub span: tracing::Span,
}

/// A value for the link's writer to put between the frames. It ends with `Machine::served`, in
/// success once its end marker is sure to follow. Its one command is `Finish`: the peer has read what
/// it has lent.
pub struct StreamJob {
    pub id: ServeId,
    pub send: SendId,
    pub value: Value,
    pub reading: Reading,
    pub checked: bool,
    /// Whether the peer has asked for another value to follow it.
    pub is_followed: bool,
}

/// The receiving half, or a whole copy within the worker.
pub struct ReceiveJob {
    pub id: TransferId,
    pub source: Source,
    pub destination: Destination,
    /// Whether to compute [`Work::checksum`], or for a local copy to compare both ends.
    pub checked: bool,
    /// The send or publication that the value comes from, if that is known.
    pub source_id: Option<SourceId>,
    /// Where the caller waits.
    pub slot: Option<Arc<Slot>>,
    pub span: tracing::Span,
}

pub enum Source {
    /// The link to this peer.
    Link(PeerId),
    Local(Value),
}

pub enum Destination {
    Given(Arc<Landing>),
    New(Arc<Form>, Placement),
}

/// Where a receive without `out` puts its value.
#[derive(Clone, Default)]
pub struct Placement {
    /// `None` is the host, unless `like_source` is set.
    pub device: Option<DeviceId>,
    pub attributes: Attributes,
    pub mapped: bool,
    /// Whether each tensor is to be in a `Vec`.
    pub in_vecs: bool,
    /// Whether to leave a value that could be streamed to a transfer.
    pub bulk: bool,
    /// Whether each tensor goes to the device of its source, as those that a worker sends itself do.
    pub like_source: bool,
    /// The only dtypes that it takes, and the highest rank.
    pub only: Option<(&'static [DType], usize)>,
}

/// Some bytes of a value. Unless they are staged, they lie on one device.
#[derive(Clone, Debug)]
pub struct Part {
    pub range: Range<usize>,
    pub staged: bool,
}

/// A step for a task to take. Several may be under way at once. A step that fails ends the task.
pub enum Command {
    /// Use this path of the link, and not the first.
    UsePath(usize),
    /// Divide the next bytes of the value into a few parts. Report [`Progress::Planned`].
    Plan,
    /// Let the peer reach this part, and report [`Progress::Exposed`]. Once a destination is full,
    /// or `Release` comes, take it back and report [`Progress::Released`].
    Expose(Part),
    /// The peer has finished with the part at this offset.
    Release(usize, Answer),
    /// Move these bytes to or from what the peer has exposed. Report [`Progress::Moved`] or
    /// [`Progress::Refused`].
    Move { range: Range<usize>, descriptor: Bytes, device_type: DeviceType },
    /// Map the whole source, which has this descriptor. Report [`Progress::Mapped`].
    Map(Bytes),
    /// Report these bytes of the source as [`Progress::Read`].
    Read(Range<usize>),
    /// Copy these bytes to the destination at this offset. Report [`Progress::Written`].
    Write(usize, Bytes),
    /// The exchange is over. On success a source will not be read again, and a destination is full.
    Finish(Result<()>),
}

/// What the peer has done with an exposed part.
pub enum Answer {
    Pulled,
    /// With the reason, if its route should show one.
    Refused(Option<Error>),
}

pub enum Progress<'a> {
    /// The task has its memory, of `len` bytes. `reaches` says for each path of the link whether it
    /// reaches that memory. `slot` is the size of a staging slot.
    Ready {
        len: usize,
        reaches: Vec<bool>,
        slot: usize,
    },
    /// The transport takes each part that is not staged as one exposure. Staged ones are yet to be
    /// cut to `max_staged`. The value `is_light` if exposing it holds nothing that others wait for.
    Planned {
        parts: Vec<Part>,
        is_last: bool,
        max_staged: usize,
        is_light: bool,
    },
    /// `device_type` is `None` for host memory.
    Exposed {
        offset: usize,
        device_type: Option<&'a DeviceType>,
        descriptor: &'a [u8],
    },
    Released {
        offset: usize,
    },
    /// If `lent`, the transport may read the source until the bytes have arrived.
    Moved {
        range: Range<usize>,
        lent: bool,
    },
    /// The peer has to stage this part.
    Refused {
        range: Range<usize>,
        why: Option<Error>,
    },
    Mapped,
    /// Appends the bytes.
    Read(&'a dyn Fn(&mut Vec<u8>)),
    Written,
}

/// The error for a report that answers no command.
pub fn unrequested() -> Error {
    Error::new(Code::Internal, "a transfer's task reported a step that it was not given")
}

/// A destination, and how far from its start it may have been written.
pub type Written = (Value, usize);

/// What a task has done.
#[derive(Default)]
pub struct Work {
    /// The transport of the bytes, which need not be that of the frames.
    pub transport: Option<Arc<str>>,
    pub staging_copies: u64,
    pub staged_bytes: u64,
    /// The CRC-32 of this end's memory, if the job was checked.
    pub checksum: Option<u32>,
    /// Why `out` cannot hold the bytes that have landed. That counts only once they are confirmed.
    pub misfit: Option<Error>,
    /// For a receive into `out`: where its bytes went, and a sample for its [`Landing`].
    pub written: Vec<Written>,
    pub sample: Option<u32>,
}

impl Work {
    pub fn add_to(&self, counters: &mut Counters) {
        counters.staging_copies += self.staging_copies;
        counters.staged_bytes += self.staged_bytes;
    }
}
