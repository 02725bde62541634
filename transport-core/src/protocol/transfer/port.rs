//! Where an exchange's outputs go: messages to the other half, and commands to its own task.

use super::Command;
use crate::{
    Result,
    protocol::{
        Action, Context, PeerId, TaskId, TransferId,
        wire::{BulkMessage, Frame},
    },
    value::codec,
};

pub struct Port<'a> {
    cx: &'a mut Context,
    peer: PeerId,
    transfer: TransferId,
    task: TaskId,
}

impl<'a> Port<'a> {
    pub fn new(cx: &'a mut Context, peer: PeerId, transfer: TransferId, task: TaskId) -> Self {
        Self { cx, peer, transfer, task }
    }

    pub fn is_sender(&self) -> bool {
        matches!(self.task, TaskId::Serve(_))
    }

    pub fn command(&mut self, command: Command) {
        self.cx.env.act(Action::Command(self.task, command));
    }

    pub fn send(&mut self, message: &BulkMessage) -> Result<()> {
        self.send_with(message, |_| {})
    }

    pub fn send_with(
        &mut self,
        message: &BulkMessage,
        tail: impl FnOnce(&mut Vec<u8>),
    ) -> Result<()> {
        let frame = match (self.is_sender(), self.transfer) {
            (true, transfer) => Frame::ToReceiver { transfer },
            (false, transfer) => Frame::ToSender { transfer },
        };
        self.cx.peers.send_with(&mut self.cx.env, self.peer, &frame, |bytes| {
            codec::put(bytes, message);
            tail(bytes);
        })
    }
}
