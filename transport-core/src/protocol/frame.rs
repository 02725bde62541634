//! The messages of a session.
//!
//! On the wire a frame is a [header](super::framing), a [`Frame`] in postcard's format, and
//! whatever tail its kind has. Ids belong to the side that first names them.

use serde::{Deserialize, Serialize};

use crate::{Code, Error};

/// How the bytes of an announced value will travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Carriage {
    /// In this frame, after the form.
    Eager,
    /// In a [`Frame::Body`], once asked for: the value is small, but there is no credit.
    OnRequest,
    /// Through the bulk path, after a [`Frame::Pull`].
    Bulk,
    /// Not at all, and without a form: the worker is sending to itself.
    Local,
    /// Through the bulk path, in this transfer of a [`Frame::Ask`], which has begun.
    Asked(u64),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Frame<'a> {
    /// A sent value. Tail: its form, and its bytes if eager.
    Value { id: u64, step: u64, edge: &'a str, carriage: Carriage },
    /// A value that answers a fetch. Tail: as for `Value`.
    Reply { id: u64, fetch: u64, version: u64, carriage: Carriage },
    /// A receive has taken the value.
    Taken { id: u64 },
    /// No receive will take the value.
    Dropped { id: u64, status: Status<'a> },
    /// The sender takes the value back. Answered by `Dropped`, unless `Taken` is on its way.
    Revoke { id: u64, status: Status<'a> },
    /// Asks for the bytes of an on-request value.
    Want { id: u64 },
    /// Tail: those bytes.
    Body { id: u64 },
    /// Starts a bulk transfer of the value, on the link with this epoch only.
    Pull { id: u64, transfer: u64, epoch: u64 },
    /// The receiver gives up a transfer. The value stays on offer.
    Stop { transfer: u64 },
    /// The source was intact until the transfer's last read.
    Confirm { transfer: u64 },
    /// Tail: a note from the receiving task of a transfer to the sending one.
    ToSender { transfer: u64 },
    /// Tail: a note the other way.
    ToReceiver { transfer: u64 },
    /// Asks for a version, or the latest. Tail: the selection.
    Fetch { fetch: u64, name: &'a str, version: Option<u64>, describe: bool },
    /// The reader no longer waits.
    Unfetch { fetch: u64 },
    /// Answers a fetch that only asked for a description. Tail: the spec.
    Description { fetch: u64, version: u64 },
    /// Fails a fetch.
    Refuse { fetch: u64, status: Status<'a> },
    /// The worker aborted this step.
    Abort { step: u64, status: Status<'a> },
    /// The worker ended these steps.
    Ended { first: u64, last: u64 },
    /// This many bytes of frames have been handled. Also the heartbeat.
    Ack { offset: u64 },
    /// The session is over, and if `settled`, every `Taken` has been said.
    Goodbye { why: Parting, settled: bool },
    /// Like `Pull`, for the next value on a key, from a receiver that has seen this many `Value`s and
    /// has none of them left there. Tail: the form that the value must have.
    Ask { transfer: u64, epoch: u64, step: u64, edge: &'a str, seen: u64 },
    /// Tail: a note about the link with this epoch, which holds whatever becomes of any transfer.
    ToLink { epoch: u64 },
    /// Asks for an `Ack` at once.
    Ping,
}

/// Why a worker ends a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Parting {
    /// It has removed the peer.
    Removed,
    Closed,
    /// A frame did not match its checksum.
    Damaged,
}

/// An [`Error`] on the wire.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Status<'a> {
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
    pub(crate) fn into_error(self) -> Error {
        let error = Error::new(Code::from_number(self.code), clip(self.message));
        let error = error.with_secondary(self.secondary);
        if self.remedy.is_empty() { error } else { error.with_remedy(clip(self.remedy)) }
    }
}
