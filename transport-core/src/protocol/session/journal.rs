//! A session's frames as one stream of bytes that outlives any link.
//!
//! Frames are kept until the peer acknowledges them. A new link starts where the peer says it
//! stopped, so no frame is lost or handled twice, and the rest of the protocol can forget that
//! links fail.

use crate::{
    Error, Result,
    protocol::wire::{Frame, Framing, MAX_FRAME},
};

/// Handled bytes that earn an acknowledgement without waiting for the heartbeat.
const ACK_EVERY: u64 = 16 << 10;
/// A peer that lets this much pile up loses its session.
const MAX_UNACKNOWLEDGED: usize = 4 * MAX_FRAME;
const IDLE_CAPACITY: usize = 256 << 10;

pub struct Journal {
    framing: Framing,
    log: Vec<u8>,
    held: Vec<u8>,
    /// The stream offset of `log[0]`.
    base: u64,
    /// How much of `log` the link has taken.
    written: usize,
    received: u64,
    reported: u64,
}

impl Journal {
    pub fn new(framing: Framing) -> Self {
        let (log, held) = Default::default();
        Self { framing, log, held, base: 0, written: 0, received: 0, reported: 0 }
    }

    #[inline]
    pub fn framing(&self) -> Framing {
        self.framing
    }

    /// Appends `frame` and whatever `tail` writes, or nothing if that is too large.
    #[inline]
    pub fn push(&mut self, frame: &Frame<'_>, tail: impl FnOnce(&mut Vec<u8>)) -> Result<()> {
        self.push_value(frame, 0, tail)
    }

    /// Like [`push`](Self::push), for a tail that ends with the `payload` bytes of a value.
    #[inline]
    pub fn push_value(
        &mut self,
        frame: &Frame<'_>,
        payload: usize,
        tail: impl FnOnce(&mut Vec<u8>),
    ) -> Result<()> {
        self.framing.append(&mut self.log, frame, payload, tail)
    }

    /// Keeps a frame that has no tail until the next write, where it goes last.
    #[inline]
    pub fn hold(&mut self, frame: &Frame<'_>) {
        let _ = self.framing.append(&mut self.held, frame, 0, |_| {});
    }

    /// What the link has yet to take. Held frames get their place in the stream now.
    #[inline]
    pub fn unsent(&mut self) -> &[u8] {
        if !self.held.is_empty() {
            self.log.append(&mut self.held);
        }
        &self.log[self.written..]
    }

    pub fn mark_sent(&mut self, len: usize) {
        self.written = self.log.len().min(self.written.saturating_add(len));
    }

    /// Removes what is unsent, for a session that is never resumed.
    pub fn take_unsent(&mut self) -> Vec<u8> {
        let unsent = self.unsent().to_vec();
        self.base += self.written as u64;
        self.log.clear();
        self.written = 0;
        unsent
    }

    fn position(&self, offset: u64, limit: usize) -> Result<usize> {
        let position = offset.checked_sub(self.base).filter(|&at| at <= limit as u64);
        position.map(|at| at as usize).ok_or_else(|| Error::protocol("a stray acknowledgement"))
    }

    pub fn acknowledge(&mut self, offset: u64) -> Result<()> {
        // A replayed acknowledgement may be older than the point of resumption.
        let done = self.position(offset.max(self.base), self.written)?;
        // Moving the rest costs no more than writing what is freed did.
        if done >= self.log.len() / 2 {
            self.log.drain(..done);
            (self.base, self.written) = (self.base + done as u64, self.written - done);
        }
        Ok(())
    }

    /// Sends everything again from where the peer stopped.
    pub fn rewind(&mut self, offset: u64) -> Result<()> {
        self.position(offset, self.log.len()).map(|position| self.written = position)
    }

    pub fn received(&self) -> u64 {
        self.received
    }

    /// Counts a handled frame, and says whether to acknowledge now.
    #[inline]
    pub fn count_received(&mut self, len: usize) -> bool {
        self.received += len as u64;
        self.received - self.reported >= ACK_EVERY
    }

    pub fn ack(&mut self) -> Frame<'static> {
        self.reported = self.received;
        Frame::Ack { offset: self.received }
    }

    pub fn is_overfull(&self) -> bool {
        self.log.len() > MAX_UNACKNOWLEDGED
    }

    pub fn shrink(&mut self) {
        if self.log.len() < IDLE_CAPACITY / 2 {
            self.log.shrink_to(IDLE_CAPACITY);
        }
    }
}
