//! A session's frames as one stream of bytes that outlives any link.
//!
//! Frames are kept until the peer acknowledges them. A new link starts where the peer says it
//! stopped, so no frame is lost or handled twice, and the rest of the protocol can forget that
//! links fail.

use std::collections::VecDeque;

use crate::{
    Code, Error, Result,
    protocol::wire::{Frame, Framing, MAX_FRAME},
};

/// Handled bytes that earn an acknowledgement without waiting for the heartbeat.
const ACK_EVERY: u64 = 16 << 10;
/// A peer that lets this much pile up loses its session.
const MAX_UNACKNOWLEDGED: usize = 4 * MAX_FRAME;
const IDLE_CAPACITY: usize = 256 << 10;
/// A backlog is kept in segments of about this size, so that freeing its front moves no bytes.
const SEGMENT: usize = 128 << 10;
const MAX_SPARE: usize = 32;

pub struct Journal {
    framing: Framing,
    /// The frames that are kept: in full segments, which have `full_len` bytes, and then in `log`.
    full: VecDeque<Vec<u8>>,
    full_len: usize,
    log: Vec<u8>,
    spare: Vec<Vec<u8>>,
    held: Vec<u8>,
    /// The stream offset of the first byte that is kept.
    base: u64,
    /// How much of what is kept the link has taken.
    written: usize,
    received: u64,
    reported: u64,
}

impl Journal {
    pub fn new(framing: Framing) -> Self {
        let (full, log, spare, held) = Default::default();
        Self {
            framing,
            full,
            full_len: 0,
            log,
            spare,
            held,
            base: 0,
            written: 0,
            received: 0,
            reported: 0,
        }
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
        if self.log.len() >= SEGMENT {
            self.full_len += self.log.len();
            let next = self.spare.pop().unwrap_or_else(|| Vec::with_capacity(SEGMENT));
            self.full.push_back(std::mem::replace(&mut self.log, next));
        }
        self.framing.append(&mut self.log, frame, payload, tail)
    }

    fn len(&self) -> usize {
        self.full_len + self.log.len()
    }

    /// Keeps a frame that has no tail until the next write, where it goes last.
    #[inline]
    pub fn hold(&mut self, frame: &Frame<'_>) {
        let _ = self.framing.append(&mut self.held, frame, 0, |_| {});
    }

    /// The front of what the link has yet to take. Held frames get their place in the stream now.
    #[inline]
    pub fn unsent(&mut self) -> &[u8] {
        if !self.held.is_empty() {
            self.log.append(&mut self.held);
        }
        let mut at = self.written;
        if at >= self.full_len {
            return &self.log[at - self.full_len..];
        }
        for segment in &self.full {
            match at.checked_sub(segment.len()) {
                Some(after) => at = after,
                None => return &segment[at..],
            }
        }
        &[]
    }

    #[inline]
    pub fn mark_sent(&mut self, len: usize) {
        self.written = self.len().min(self.written.saturating_add(len));
    }

    /// Appends what is unsent to `bytes`, up to about `limit`, and says whether that was all.
    pub fn send_to(&mut self, bytes: &mut Vec<u8>, limit: usize) -> bool {
        let end = bytes.len().saturating_add(limit);
        while let unsent @ [_, ..] = self.unsent() {
            let len = unsent.len().min(end - bytes.len());
            if len == 0 {
                return false;
            }
            bytes.extend_from_slice(&unsent[..len]);
            self.mark_sent(len);
        }
        true
    }

    /// Removes what is unsent, for a session that is never resumed.
    pub fn take_unsent(&mut self) -> Vec<u8> {
        let mut unsent = Vec::new();
        self.base += self.written as u64;
        self.send_to(&mut unsent, usize::MAX);
        self.full.clear();
        self.log.clear();
        (self.full_len, self.written) = (0, 0);
        unsent
    }

    fn position(&self, offset: u64, limit: usize) -> Result<usize> {
        let position = offset.checked_sub(self.base).filter(|&at| at <= limit as u64);
        position.map(|at| at as usize).ok_or_else(|| Error::protocol("a stray acknowledgement"))
    }

    pub fn acknowledge(&mut self, offset: u64) -> Result<()> {
        // A replayed acknowledgement may be older than the point of resumption.
        let done = self.position(offset.max(self.base), self.written)?;
        let mut freed = 0;
        while self.full.front().is_some_and(|first| freed + first.len() <= done)
            && let Some(mut segment) = self.full.pop_front()
        {
            freed += segment.len();
            segment.clear();
            if self.spare.len() < MAX_SPARE && segment.capacity() <= 4 * SEGMENT {
                self.spare.push(segment);
            }
        }
        self.full_len -= freed;
        // Moving the rest costs no more than writing what is freed did.
        if self.full.is_empty() && done - freed >= self.log.len() / 2 {
            self.log.drain(..done - freed);
            freed = done;
        }
        (self.base, self.written) = (self.base + freed as u64, self.written - freed);
        Ok(())
    }

    /// Sends everything again from where the peer stopped.
    pub fn rewind(&mut self, offset: u64) -> Result<()> {
        self.position(offset, self.len()).map(|position| self.written = position)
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

    /// Refuses another value or description well before the backlog would end the session.
    #[inline]
    pub fn check_room(&self) -> Result<()> {
        if self.len() <= MAX_UNACKNOWLEDGED / 2 {
            return Ok(());
        }
        let message =
            format!("the peer has yet to read {} MiB of names and plain values", self.len() >> 20);
        Err(Error::new(Code::ResourceExhausted, message)
            .with_remedy("have fewer under way at once"))
    }

    pub fn is_overfull(&self) -> bool {
        self.len() > MAX_UNACKNOWLEDGED
    }

    pub fn shrink(&mut self) {
        if self.len() < IDLE_CAPACITY / 2 {
            self.spare = Vec::new();
            self.log.shrink_to(IDLE_CAPACITY);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::ids::Id;

    #[test]
    fn a_long_backlog_is_replayed_from_any_point_that_is_not_acknowledged() {
        let (mut journal, mut all) = (Journal::new(Framing::Plain), Vec::new());
        for number in 0..40u8 {
            let frame = Frame::Body { id: Id::new(number.into()) };
            let tail = |bytes: &mut Vec<u8>| bytes.extend(vec![number; 7001 * usize::from(number)]);
            journal.push(&frame, tail).unwrap();
            Framing::Plain.append(&mut all, &frame, 0, tail).unwrap();
        }
        for offset in (0..all.len()).step_by(333_333).chain([all.len()]) {
            let mut sent = Vec::new();
            journal.rewind(offset as u64).unwrap();
            while !journal.send_to(&mut sent, 50_000) {}
            assert!(sent == all[offset..], "from {offset}");
            journal.acknowledge(offset as u64).unwrap();
            assert!(journal.len() <= sent.len() + 3 * SEGMENT);
        }
        assert_eq!(journal.len(), 0);
        assert!(journal.rewind(0).is_err());
    }
}
