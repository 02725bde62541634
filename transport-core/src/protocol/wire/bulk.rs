//! The messages between the two halves of a transfer.

use serde::{Deserialize, Serialize};

use super::Status;
use crate::{DeviceType, Error, Result, value::codec};

#[derive(Debug, Serialize, Deserialize)]
pub enum BulkMessage {
    /// For each path of the link, whether it reaches this side's memory.
    Reaches(Vec<bool>),
    /// These bytes are exposed, on a device of that type or on the host. Tail: the descriptor.
    Exposed { offset: usize, len: usize, device_type: Option<String> },
    /// The part that was exposed at `offset` cannot be reached, and is to be staged. Tail: why.
    Refused { offset: usize },
    /// The part that was exposed at `offset` has been read.
    Pulled { offset: usize },
    /// Every pushed byte has arrived.
    Arrived,
    /// Tail: the next bytes, on a link that has no bulk path.
    Bytes,
    /// There is room for one more `Bytes`.
    More,
}

impl BulkMessage {
    /// The error for a message that does not fit the state of its transfer.
    pub fn unexpected(&self) -> Error {
        Error::protocol(format_args!("an unexpected bulk message, {self:?}"))
    }
}

/// Writes the tail of a [`BulkMessage::Refused`].
pub fn put_refusal(tail: &mut Vec<u8>, why: Option<&Error>) {
    codec::put(tail, &why.map(Status::from));
}

pub fn take_refusal(mut tail: &[u8]) -> Result<Option<Error>> {
    let why: Option<Status<'_>> = codec::take(&mut tail)?;
    Ok(why.map(|why| why.into_error().context("at the peer")))
}

pub fn parse_device_type(name: &str) -> Result<DeviceType> {
    name.parse().map_err(|_| Error::protocol("a bulk message names no device type"))
}
