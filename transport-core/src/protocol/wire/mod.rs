//! The bytes of the protocol. `docs/protocol.md` describes them, and `golden` pins them.

mod bulk;
mod frame;
mod framing;
#[cfg(test)]
mod golden;
mod marker;

pub use self::{
    bulk::{BulkMessage, parse_device_type, put_refusal, take_refusal},
    frame::{FetchPurpose, Frame, GoodbyeReason, Status, TransferMode},
    framing::{Framing, MAX_FRAME, RawFrame, mismatch},
    marker::Marker,
};
