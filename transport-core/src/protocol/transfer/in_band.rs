//! The two halves on a link that has no bulk path, where the bytes travel in the messages.

use std::ops::Range;

use bytes::Bytes;

use super::{Command, port::Port};
use crate::{Result, protocol::wire::BulkMessage};

/// The bytes in a message, and the messages in flight. A small value waits behind at most their
/// product for each transfer.
const MESSAGE_BYTES: usize = 64 << 10;
const MESSAGES_IN_FLIGHT: usize = 8;

pub struct ByteSender {
    unread: Range<usize>,
    piece: usize,
    credit: usize,
    /// One piece is read at a time, so that they go in order.
    is_reading: bool,
}

impl ByteSender {
    /// Device memory is read through a staging slot of `slot` bytes.
    pub fn new(len: usize, slot: usize) -> Self {
        let piece = slot.clamp(1, MESSAGE_BYTES);
        Self { unread: 0..len, piece, credit: MESSAGES_IN_FLIGHT, is_reading: false }
    }

    pub fn on_more(&mut self) -> Result<()> {
        self.credit += 1;
        if self.credit > MESSAGES_IN_FLIGHT { Err(BulkMessage::More.unexpected()) } else { Ok(()) }
    }

    pub fn on_read(&mut self, port: &mut Port<'_>, bytes: &dyn Fn(&mut Vec<u8>)) -> Result<()> {
        self.is_reading = false;
        port.send_with(&BulkMessage::Bytes, bytes)
    }

    /// Says whether all bytes have been sent. A piece is read only once there is credit, so no slot
    /// is held while waiting for the peer.
    pub fn advance(&mut self, port: &mut Port<'_>) -> bool {
        if !self.is_reading && self.credit > 0 && !self.unread.is_empty() {
            let start = self.unread.start;
            self.unread.start += self.piece.min(self.unread.len());
            (self.credit, self.is_reading) = (self.credit - 1, true);
            port.command(Command::Read(start..self.unread.start));
        }
        !self.is_reading && self.unread.is_empty()
    }
}

pub struct ByteReceiver {
    unwritten: Range<usize>,
    is_writing: bool,
}

impl ByteReceiver {
    pub fn new(len: usize) -> Self {
        Self { unwritten: 0..len, is_writing: false }
    }

    pub fn has_room(&self) -> bool {
        !self.is_writing
    }

    pub fn on_bytes(&mut self, port: &mut Port<'_>, bytes: Bytes) -> Result<()> {
        if !(1..=self.unwritten.len()).contains(&bytes.len()) {
            return Err(BulkMessage::Bytes.unexpected());
        }
        let offset = self.unwritten.start;
        (self.unwritten.start, self.is_writing) = (offset + bytes.len(), true);
        port.command(Command::Write(offset, bytes));
        port.send(&BulkMessage::More)
    }

    pub fn on_written(&mut self) -> Result<()> {
        self.is_writing = false;
        Ok(())
    }

    pub fn is_done(&self) -> bool {
        !self.is_writing && self.unwritten.is_empty()
    }
}
