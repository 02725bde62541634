//! The messages of a session.
//!
//! On the wire a frame is a [header](super::framing), a [`Frame`] in postcard's format, and
//! whatever tail its kind has. Ids belong to the side that first names them.

use serde::{Deserialize, Serialize};

use crate::{
    Code, Error,
    protocol::ids::{Epoch, ReceiveId, SendId, ServeId, TransferId},
};

/// How the bytes of an announced value will travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TransferMode {
    /// In this frame, after the form.
    Eager,
    /// In a [`Frame::Body`], once asked for: the value is small, but there is no credit.
    OnRequest,
    /// Through the bulk path, after a [`Frame::Pull`].
    Bulk,
    /// Not at all, and without a form: the worker is sending to itself.
    Local,
    /// Through the bulk path, in this transfer of a [`Frame::Ask`], which has begun.
    Asked(TransferId),
    /// Between the frames after a [`Frame::Stream`], or else as for `Bulk`.
    Streamable,
    /// Likewise, and on the link with this epoch they follow unasked.
    Streaming(Epoch),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Frame<'a> {
    /// A sent value. Tail: its form, and its bytes if eager.
    Value { id: SendId, step: u64, edge: &'a str, mode: TransferMode },
    /// A value that answers a fetch. Tail: as for `Value`.
    Reply { id: SendId, fetch: ReceiveId, version: u64, mode: TransferMode },
    /// A receive has taken the value.
    Taken { id: SendId },
    /// No receive will take the value.
    Dropped { id: SendId, status: Status<'a> },
    /// The sender takes the value back. Answered by `Dropped`, unless `Taken` is on its way.
    Revoke { id: SendId, status: Status<'a> },
    /// Asks for the bytes of an on-request value.
    Want { id: SendId },
    /// Tail: those bytes.
    Body { id: SendId },
    /// Starts a bulk transfer of the value, on the link with this epoch only.
    Pull { id: SendId, transfer: TransferId, epoch: Epoch },
    /// The receiver gives up a transfer. The value stays on offer.
    Stop { transfer: TransferId },
    /// The source was intact until the transfer's last read. If the session has checksums, this is
    /// the source's CRC-32.
    Confirm { transfer: TransferId, checksum: Option<u32> },
    /// Tail: a [bulk message](super::BulkMessage) from the receiver of a transfer to its sender.
    ToSender { transfer: TransferId },
    /// Tail: a bulk message the other way.
    ToReceiver { transfer: TransferId },
    /// Asks for a version, or the latest. Unless it `waits`, one that is not there is refused. Tail: the selection.
    Fetch {
        fetch: ReceiveId,
        name: &'a str,
        version: Option<u64>,
        purpose: FetchPurpose,
        waits: bool,
    },
    /// The reader no longer waits.
    Unfetch { fetch: ReceiveId },
    /// Answers a fetch that asked for no value. Tail: the spec, which is dead but for a description.
    Description { fetch: ReceiveId, version: u64 },
    /// Fails a fetch.
    Refuse { fetch: ReceiveId, status: Status<'a> },
    /// The worker aborted this step.
    Abort { step: u64, status: Status<'a> },
    /// The worker ended these steps.
    Ended { first: u64, last: u64 },
    /// This many bytes of frames have been handled. Also the heartbeat.
    Ack { offset: u64 },
    /// The session is over, and if `settled`, every `Taken` has been sent.
    Goodbye { why: GoodbyeReason, settled: bool },
    /// Like `Pull`, for the next value on a key, from a receiver that has seen this many `Value`s and
    /// has none of them left there. Tail: the form that the value must have.
    Ask { transfer: TransferId, epoch: Epoch, step: u64, edge: &'a str, seen: u64 },
    /// Whether a transport of the link with this epoch takes this side's memory of a type, or why
    /// not. It holds whatever becomes of any transfer.
    Admission {
        epoch: Epoch,
        transport: &'a str,
        device_type: &'a str,
        refusal: Option<Status<'a>>,
    },
    /// Asks for an `Ack` at once.
    Ping,
    /// A receive waits in this step. `Abort` or `Ended` answers, once the step is over.
    Watch { step: u64 },
    /// An `Ack` that also says whether this side has no operation with the other, and so needs few.
    Beat { offset: u64, idle: bool },
    /// Asks for the bytes of a value between the frames, on the link with this epoch only.
    Stream { id: SendId, epoch: Epoch },
    /// A receive waits on this key for a value that it can take as a stream, at a receiver that has
    /// seen this many `Value`s. `None` says that it has stopped waiting.
    Ready { step: u64, edge: &'a str, seen: Option<u64> },
    /// Answers a [`Marker::Lent`](super::Marker::Lent).
    Read { serve: ServeId },
    /// No receive was there to take the stream of this value, so its source is yet to be read.
    Skipped { id: SendId },
}

/// What a [`Frame::Fetch`] asks of a publication.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FetchPurpose {
    /// Its value. Once that is taken, the reader is done with it.
    Read,
    Describe,
    /// Its value, for a reader that will come again.
    ReadAndKeep,
    /// To count the reader as done with it.
    Release,
    /// To start its lease anew.
    Renew,
}

/// Why a worker ends a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GoodbyeReason {
    /// It has removed the peer.
    Removed,
    Closed,
    /// A frame did not match its checksum.
    Damaged,
}

/// An [`Error`] on the wire.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Status<'a> {
    code: u32,
    secondary: bool,
    message: &'a str,
    remedy: &'a str,
}

fn clip(text: &str) -> &str {
    let fits = |end: &usize| text.is_char_boundary(*end);
    &text[..(0..=text.len().min(4096)).rfind(fits).unwrap_or(0)]
}

impl<'a> From<&'a Error> for Status<'a> {
    fn from(error: &'a Error) -> Self {
        Self {
            code: error.code() as u32,
            secondary: error.is_secondary(),
            message: clip(error.message()),
            remedy: clip(error.remedy().unwrap_or("")),
        }
    }
}

impl Status<'_> {
    pub fn into_error(self) -> Error {
        let error = Error::new(Code::from_number(self.code), clip(self.message));
        let error = error.with_secondary(self.secondary);
        if self.remedy.is_empty() { error } else { error.with_remedy(clip(self.remedy)) }
    }
}
