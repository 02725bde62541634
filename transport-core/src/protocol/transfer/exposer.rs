//! The half that exposes its memory: the sender if the transport pulls, and the receiver if it pushes.

use std::{collections::VecDeque, ops::Range};

use smallvec::SmallVec;

use super::{Answer, Command, Part, Progress, port::Port, task::unrequested};
use crate::{
    Result,
    protocol::wire::{BulkMessage, take_refusal},
};

/// Parts of one transfer in flight, so that staging copies overlap the wire.
pub const PARTS_IN_FLIGHT: usize = 4;

pub struct Exposer {
    plan: Plan,
    open: SmallVec<[(Range<usize>, Stage); PARTS_IN_FLIGHT]>,
}

/// A value can have millions of parts, so the task plans only a few at a time.
struct Plan {
    /// The parts that have yet to be exposed.
    parts: VecDeque<Part>,
    rest: Rest,
    max_staged: usize,
    is_light: bool,
}

/// The bytes after those that have been planned.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Rest {
    Unplanned,
    /// The task is planning some of them.
    Planning,
    None,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// The task is staging or registering it.
    Exposing,
    /// The peer has its descriptor.
    Exposed { on_device: bool },
    /// The peer has read it, and the task is taking it back.
    Pulled,
    /// The peer cannot reach it. Once the task has taken it back, it is staged.
    Refused,
}

impl Plan {
    fn next(&mut self) -> Option<Part> {
        let first = self.parts.front_mut()?;
        if !first.staged || first.range.len() <= self.max_staged {
            return self.parts.pop_front();
        }
        let range = first.range.start..first.range.start + self.max_staged;
        first.range.start = range.end;
        Some(Part { range, staged: true })
    }
}

impl Exposer {
    pub fn new(port: &mut Port<'_>) -> Self {
        port.command(Command::Plan);
        let (parts, rest) = (VecDeque::new(), Rest::Planning);
        Self { plan: Plan { parts, rest, max_staged: 1, is_light: false }, open: SmallVec::new() }
    }

    fn find(&self, offset: usize) -> Option<usize> {
        self.open.iter().position(|(range, _)| range.start == offset)
    }

    pub fn on_progress(&mut self, port: &mut Port<'_>, progress: Progress<'_>) -> Result<()> {
        match progress {
            Progress::Planned { parts, is_last, max_staged, is_light }
                if self.plan.rest == Rest::Planning =>
            {
                let plan = &mut self.plan;
                plan.parts.extend(parts);
                plan.rest = if is_last { Rest::None } else { Rest::Unplanned };
                (plan.max_staged, plan.is_light) = (max_staged.max(1), is_light);
                Ok(())
            }
            Progress::Exposed { offset, device_type, descriptor } => {
                let at = self.find(offset).ok_or_else(unrequested)?;
                let (range, stage) = &mut self.open[at];
                *stage = Stage::Exposed { on_device: device_type.is_some() };
                let (len, device_type) = (range.len(), device_type.map(|it| it.to_string()));
                let message = BulkMessage::Exposed { offset, len, device_type };
                port.send_with(&message, |tail| tail.extend_from_slice(descriptor))
            }
            Progress::Released { offset } => {
                let at = self.find(offset).ok_or_else(unrequested)?;
                if let (range, Stage::Refused) = self.open.remove(at) {
                    self.plan.parts.push_back(Part { range, staged: true });
                }
                Ok(())
            }
            _ => Err(unrequested()),
        }
    }

    pub fn on_message(
        &mut self,
        port: &mut Port<'_>,
        message: &BulkMessage,
        tail: &[u8],
    ) -> Result<()> {
        let (&BulkMessage::Pulled { offset } | &BulkMessage::Refused { offset }) = message else {
            return Err(message.unexpected());
        };
        let at = self.find(offset).ok_or_else(|| message.unexpected())?;
        let (stage, answer) = match (message, self.open[at].1) {
            (BulkMessage::Pulled { .. }, Stage::Exposed { .. }) if port.is_sender() => {
                (Stage::Pulled, Answer::Pulled)
            }
            // Host memory cannot be refused, so no part is exposed more than twice.
            (BulkMessage::Refused { .. }, Stage::Exposed { on_device: true }) => {
                (Stage::Refused, Answer::Refused(take_refusal(tail)?))
            }
            _ => return Err(message.unexpected()),
        };
        self.open[at].1 = stage;
        port.command(Command::Release(offset, answer));
        Ok(())
    }

    /// Exposes what there is room for, and says whether all bytes have moved.
    pub fn advance(&mut self, port: &mut Port<'_>, is_prefetch: bool) -> Result<bool> {
        // The value of a prefetch may never come, so it holds nothing that others could wait for.
        if is_prefetch && !self.plan.is_light {
            return Ok(false);
        }
        while self.open.len() < PARTS_IN_FLIGHT
            && let Some(part) = self.plan.next()
        {
            self.open.push((part.range.clone(), Stage::Exposing));
            port.command(Command::Expose(part));
        }
        if self.plan.parts.is_empty() && self.plan.rest == Rest::Unplanned {
            self.plan.rest = Rest::Planning;
            port.command(Command::Plan);
        }
        let is_done = self.open.is_empty() && self.plan.rest == Rest::None;
        if is_done && !port.is_sender() {
            port.send(&BulkMessage::Arrived)?;
        }
        Ok(is_done)
    }
}
