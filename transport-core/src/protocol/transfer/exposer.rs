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
    /// `None` while the task is making it.
    plan: Option<Plan>,
    open: SmallVec<[(Range<usize>, Stage); PARTS_IN_FLIGHT]>,
}

struct Plan {
    /// The parts that have yet to be exposed.
    parts: VecDeque<Part>,
    max_staged: usize,
    is_light: bool,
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
        Self { plan: None, open: SmallVec::new() }
    }

    fn find(&self, offset: usize) -> Option<usize> {
        self.open.iter().position(|(range, _)| range.start == offset)
    }

    pub fn on_progress(&mut self, port: &mut Port<'_>, progress: Progress<'_>) -> Result<()> {
        match progress {
            Progress::Planned { parts, max_staged, is_light } => {
                let max_staged = max_staged.max(1);
                self.plan = Some(Plan { parts: parts.into(), max_staged, is_light });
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
                if let ((range, Stage::Refused), Some(plan)) =
                    (self.open.remove(at), &mut self.plan)
                {
                    plan.parts.push_back(Part { range, staged: true });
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
        let Some(plan) = self.plan.as_mut().filter(|plan| plan.is_light || !is_prefetch) else {
            return Ok(false);
        };
        while self.open.len() < PARTS_IN_FLIGHT
            && let Some(part) = plan.next()
        {
            self.open.push((part.range.clone(), Stage::Exposing));
            port.command(Command::Expose(part));
        }
        if self.open.is_empty() && !port.is_sender() {
            port.send(&BulkMessage::Arrived)?;
        }
        Ok(self.open.is_empty())
    }
}
