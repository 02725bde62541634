//! One half of a transfer, from its task's first report to the last byte.

use std::{collections::VecDeque, sync::Arc};

use bytes::Bytes;

use super::{
    BulkPath, Capabilities, Command, Progress,
    exposer::Exposer,
    in_band::{ByteReceiver, ByteSender},
    mover::Mover,
    port::Port,
    task::unrequested,
};
use crate::{Error, Result, protocol::wire::BulkMessage, transport::cannot_map, value::codec};

/// Messages that may wait for one exchange. A correct peer stays far below this.
const MAX_WAITING: usize = 256;

/// How a receive wants its value. A sender always copies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Copy,
    /// Like `Copy`, for a value that has not been announced and may never come.
    Prefetch,
    Map,
}

pub struct Exchange {
    paths: Arc<[Capabilities]>,
    purpose: Purpose,
    /// Messages that the state cannot take yet.
    inbox: VecDeque<Bytes>,
    state: State,
}

enum State {
    /// The task is getting its memory ready.
    Preparing,
    /// We have said which paths reach our memory, and wait for the peer's list.
    ChoosingPath {
        ours: Vec<bool>,
        len: usize,
        slot: usize,
    },
    Exposing(Exposer),
    Moving(Mover),
    SendingBytes(ByteSender),
    ReceivingBytes(ByteReceiver),
    /// A mapped receive waits for the descriptor of a source of this length.
    AwaitingSource(usize),
    Mapping,
    Finished,
}

impl Exchange {
    pub fn new(paths: Arc<[Capabilities]>, purpose: Purpose) -> Self {
        Self { paths, purpose, inbox: VecDeque::new(), state: State::Preparing }
    }

    /// A message from the other half. One that makes no sense fails only this transfer.
    ///
    /// # Errors
    /// If the peer floods us, which ends its session.
    pub fn on_message(&mut self, port: &mut Port<'_>, message: Bytes) -> Result<()> {
        if self.inbox.len() == MAX_WAITING {
            return Err(Error::protocol("too many bulk messages"));
        }
        if !matches!(self.state, State::Finished) {
            self.inbox.push_back(message);
            self.advance(port, Ok(()));
        }
        Ok(())
    }

    pub fn on_progress(&mut self, port: &mut Port<'_>, progress: Progress<'_>) {
        let result = match (&mut self.state, progress) {
            (State::Finished, _) => return,
            (State::Preparing, Progress::Ready { len, reaches, slot }) if reaches.len() > 1 => {
                self.state = State::ChoosingPath { ours: reaches.clone(), len, slot };
                port.send(&BulkMessage::Reaches(reaches))
            }
            (State::Preparing, Progress::Ready { len, slot, .. }) => self.begin(port, 0, len, slot),
            (State::Exposing(exposer), progress) => exposer.on_progress(port, progress),
            (State::Moving(mover), progress) => mover.on_progress(port, progress),
            (State::SendingBytes(sender), Progress::Read(bytes)) => sender.on_read(port, bytes),
            (State::ReceivingBytes(receiver), Progress::Written) => receiver.on_written(),
            (State::Mapping, Progress::Mapped) => {
                let sent = port.send(&BulkMessage::Pulled { offset: 0 });
                return self.finish(port, sent);
            }
            _ => Err(unrequested()),
        };
        self.advance(port, result);
    }

    /// The value of a prefetch has been announced.
    pub fn on_announced(&mut self, port: &mut Port<'_>) {
        self.purpose = Purpose::Copy;
        self.advance(port, Ok(()));
    }

    /// Takes up the role that follows from the path.
    fn begin(&mut self, port: &mut Port<'_>, path: usize, len: usize, slot: usize) -> Result<()> {
        if path != 0 {
            port.command(Command::UsePath(path));
        }
        self.state = match (self.paths[path].bulk_path, port.is_sender()) {
            (BulkPath::Pull, _) if self.purpose == Purpose::Map => State::AwaitingSource(len),
            _ if self.purpose == Purpose::Map => return Err(cannot_map()),
            (BulkPath::None, true) => State::SendingBytes(ByteSender::new(len, slot)),
            (BulkPath::None, false) => State::ReceivingBytes(ByteReceiver::new(len)),
            (BulkPath::Pull, true) | (BulkPath::Push, false) => State::Exposing(Exposer::new(port)),
            (BulkPath::Pull, false) | (BulkPath::Push, true) => State::Moving(Mover::new(len)),
        };
        Ok(())
    }

    /// Does all that has become possible, unless the last step has failed.
    fn advance(&mut self, port: &mut Port<'_>, last_step: Result<()>) {
        match last_step.and_then(|()| self.read_inbox(port)).and_then(|()| self.next_steps(port)) {
            Ok(false) => {}
            ended => self.finish(port, ended.map(drop)),
        }
    }

    fn finish(&mut self, port: &mut Port<'_>, result: Result<()>) {
        (self.state, self.inbox) = (State::Finished, VecDeque::new());
        port.command(Command::Finish(result));
    }

    fn wants_message(&self) -> bool {
        match &self.state {
            State::Preparing | State::Mapping | State::Finished => false,
            State::Moving(mover) => mover.has_room(),
            State::ReceivingBytes(receiver) => receiver.has_room(),
            _ => true,
        }
    }

    fn read_inbox(&mut self, port: &mut Port<'_>) -> Result<()> {
        while self.wants_message()
            && let Some(bytes) = self.inbox.pop_front()
        {
            let mut rest = &*bytes;
            let message = codec::take(&mut rest)?;
            self.handle(port, message, bytes.slice(bytes.len() - rest.len()..))?;
        }
        Ok(())
    }

    fn handle(&mut self, port: &mut Port<'_>, message: BulkMessage, tail: Bytes) -> Result<()> {
        match (&mut self.state, message) {
            (&mut State::ChoosingPath { ref ours, len, slot }, BulkMessage::Reaches(theirs)) => {
                // The best path that reaches both ends. Without one, the first is used, and stages.
                let both = ours.iter().zip(theirs).position(|(&here, there)| here && there);
                self.begin(port, both.unwrap_or(0), len, slot)
            }
            (State::Exposing(exposer), message) => exposer.on_message(port, &message, &tail),
            (State::Moving(mover), message) => mover.on_message(port, &message, tail),
            (State::SendingBytes(sender), BulkMessage::More) => sender.on_more(),
            (State::ReceivingBytes(receiver), BulkMessage::Bytes) => receiver.on_bytes(port, tail),
            (
                &mut State::AwaitingSource(whole),
                BulkMessage::Exposed { offset: 0, len, device_type: None },
            ) if len == whole => {
                self.state = State::Mapping;
                port.command(Command::Map(tail));
                Ok(())
            }
            (State::AwaitingSource(_), _) => Err(cannot_map()),
            (_, message) => Err(message.unexpected()),
        }
    }

    /// Says whether all bytes have moved.
    fn next_steps(&mut self, port: &mut Port<'_>) -> Result<bool> {
        match &mut self.state {
            State::Exposing(exposer) => exposer.advance(port, self.purpose == Purpose::Prefetch),
            State::Moving(mover) => Ok(mover.is_done()),
            State::SendingBytes(sender) => Ok(sender.advance(port)),
            State::ReceivingBytes(receiver) => Ok(receiver.is_done()),
            _ => Ok(false),
        }
    }
}
