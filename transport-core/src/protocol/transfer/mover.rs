//! The half that moves the bytes: the receiver if the transport pulls, and the sender if it pushes.

use bytes::Bytes;
use rangemap::RangeSet;

use super::{Command, PARTS_IN_FLIGHT, Progress, port::Port, task::unrequested};
use crate::{
    DeviceType, Result,
    protocol::wire::{BulkMessage, parse_device_type, put_refusal},
};

pub struct Mover {
    len: usize,
    /// The bytes that have moved or are moving. The peer may expose none of them again.
    covered: RangeSet<usize>,
    moving: usize,
    source: SourceUse,
}

/// Whether the transport may still read a source that has been pushed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum SourceUse {
    Copied,
    /// It may, until the receiver says that the bytes have arrived.
    Lent,
    Arrived,
}

impl Mover {
    pub fn new(len: usize) -> Self {
        Self { len, covered: RangeSet::new(), moving: 0, source: SourceUse::Copied }
    }

    pub fn has_room(&self) -> bool {
        self.moving < PARTS_IN_FLIGHT
    }

    fn is_covered(&self) -> bool {
        self.covered.gaps(&(0..self.len)).next().is_none()
    }

    pub fn is_done(&self) -> bool {
        self.moving == 0 && self.source != SourceUse::Lent && self.is_covered()
    }

    pub fn on_message(
        &mut self,
        port: &mut Port<'_>,
        message: &BulkMessage,
        tail: Bytes,
    ) -> Result<()> {
        match *message {
            BulkMessage::Exposed { offset, len: len @ 1.., ref device_type } => {
                let range = offset..offset.saturating_add(len);
                if range.end > self.len || self.covered.overlaps(&range) {
                    return Err(message.unexpected());
                }
                let device_type =
                    device_type.as_deref().map_or(Ok(DeviceType::CPU), parse_device_type)?;
                self.covered.insert(range.clone());
                self.moving += 1;
                port.command(Command::Move { range, descriptor: tail, device_type });
            }
            BulkMessage::Arrived if port.is_sender() && self.is_covered() => {
                self.source = SourceUse::Arrived;
            }
            _ => return Err(message.unexpected()),
        }
        Ok(())
    }

    pub fn on_progress(&mut self, port: &mut Port<'_>, progress: Progress<'_>) -> Result<()> {
        self.moving = self.moving.checked_sub(1).ok_or_else(unrequested)?;
        match progress {
            Progress::Moved { range, .. } if !port.is_sender() => {
                port.send(&BulkMessage::Pulled { offset: range.start })
            }
            Progress::Moved { lent, .. } => {
                if lent && self.source == SourceUse::Copied {
                    self.source = SourceUse::Lent;
                }
                Ok(())
            }
            Progress::Refused { range, why } => {
                let message = BulkMessage::Refused { offset: range.start };
                self.covered.remove(range);
                port.send_with(&message, |tail| put_refusal(tail, why.as_ref()))
            }
            _ => Err(unrequested()),
        }
    }
}
