//! The receiving side of a link: its frames go to the protocol, and streamed values to their memory.

use std::{
    task::{Context, Poll},
    time::{Duration, Instant},
};

use super::{Connection, link::closed};
use crate::{
    Code, Error, Result,
    engine::{
        Engine,
        state::Batch,
        transfer::{Sink, stopped},
    },
    protocol::{Marker, SendId, TransferId},
};

const SMALL_INBOX: usize = 16 << 10;
const LARGE_INBOX: usize = 256 << 10;
/// What is read at a time while a chunk is likely to come: its bytes would be copied twice.
const PEEK: usize = 1 << 10;
/// How often the protocol hears that a long stream is still coming.
const REPORT_EVERY: Duration = Duration::from_millis(5);

pub struct Reader {
    bytes: Vec<u8>,
    filled: usize,
    /// Whether whole frames may be left in `bytes`.
    unhandled: bool,
    /// The bytes of the current chunk that have yet to come. Without a sink, they are skipped.
    chunk_left: usize,
    sink: Option<Sink>,
    /// Whether only a little is read at a time.
    peeks: bool,
    reported_at: Instant,
    /// Whether the link has lost its framing. Some of `bytes` has been handled, and none may be again.
    is_lost: bool,
}

/// What one read has found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Found {
    Nothing,
    Frames,
    /// Part of a streamed value, and perhaps frames.
    Stream,
}

/// What a reader works with.
pub struct Turn<'a> {
    engine: &'a Engine,
    connection: &'a Connection,
    batch: &'a mut Batch,
}

impl<'a> Turn<'a> {
    #[inline]
    pub fn new(engine: &'a Engine, connection: &'a Connection, batch: &'a mut Batch) -> Self {
        Self { engine, connection, batch }
    }
}

impl Reader {
    pub fn new() -> Self {
        Self {
            bytes: vec![0; SMALL_INBOX],
            filled: 0,
            unhandled: false,
            chunk_left: 0,
            sink: None,
            peeks: false,
            reported_at: Instant::now(),
            is_lost: false,
        }
    }

    pub fn has_unhandled(&self) -> bool {
        self.unhandled
    }

    /// Whether it is in the middle of a streamed value.
    pub fn is_streaming(&self) -> bool {
        self.sink.is_some() || self.chunk_left > 0
    }

    /// Ends the stream with this id, if that is the one being read. The rest of its bytes are skipped.
    pub fn stop(&mut self, turn: Turn<'_>, id: TransferId) {
        let sink = self.sink.take_if(|sink| sink.id() == id);
        turn.batch.extend(sink.map(|sink| sink.end(turn.engine, Err(stopped()))));
    }

    /// Reads once, and handles what came. If nothing did, and `arm` is set, the link's task is woken
    /// when something does. With `hurry`, it may leave a few bytes for the next call.
    #[inline]
    pub fn read(
        &mut self,
        mut turn: Turn<'_>,
        (arm, hurry): (bool, bool),
        now: Option<Instant>,
    ) -> Result<Found> {
        if self.is_lost {
            return Ok(Found::Nothing);
        }
        let (resuming, was_streaming) = (std::mem::take(&mut self.unhandled), self.chunk_left > 0);
        if !(resuming || (was_streaming && self.read_into_sink(&mut turn)?)) {
            let link = turn.connection.link();
            let end = if self.peeks && !was_streaming { self.filled + PEEK } else { usize::MAX };
            let end = end.min(self.bytes.len());
            let (room, cx) = (
                &mut self.bytes[self.filled..end],
                &mut Context::from_waker(turn.connection.waker()),
            );
            // Whatever came now would be copied twice.
            let is_direct = was_streaming && self.peeks && !arm;
            let read = match (is_direct, arm) {
                (true, _) => Poll::Pending,
                (_, true) => link.poll_recv(cx, room),
                (_, false) => link.spin_recv(cx, room),
            };
            match read? {
                Poll::Ready(0) => return Err(closed()),
                Poll::Ready(len) => {
                    self.peeks &= len < room.len();
                    self.filled += len.min(room.len());
                }
                Poll::Pending => return Ok(Found::Nothing),
            }
        }
        let (now, hurry) = (now.unwrap_or_else(Instant::now), hurry && !resuming);
        let (handled, has_marker) =
            self.handle(&mut turn, hurry, now).inspect_err(|_| self.is_lost = true)?;
        self.unhandled = hurry && handled < self.filled;
        self.consume(handled);
        if !was_streaming && !has_marker {
            return Ok(Found::Frames);
        }
        self.peeks = turn.connection.direct().is_some()
            && (self.chunk_left == 0 || self.sink.as_ref().is_some_and(Sink::has_long_runs));
        if now >= self.reported_at + REPORT_EVERY {
            self.reported_at = now;
            let (peer, epoch) = (turn.connection.peer(), turn.connection.epoch());
            turn.batch.feed(turn.engine, |it| it.machine(now).record_streamed(peer, epoch));
        }
        Ok(Found::Stream)
    }

    /// Has the link write to the destination itself, if it can. Says whether anything happened.
    fn read_into_sink(&mut self, turn: &mut Turn<'_>) -> Result<bool> {
        let sink = self.sink.as_mut().filter(|sink| sink.has_long_runs());
        let Some((link, sink)) = turn.connection.direct().zip(sink) else {
            self.peeks = false;
            return Ok(false);
        };
        let read = link.recv(&sink.window(self.chunk_left), &mut self.bytes[..PEEK]);
        match read {
            Poll::Pending => return Ok(false),
            Poll::Ready(Ok(0)) => return Err(closed()),
            Poll::Ready(Ok(len)) => {
                let landed = len.min(self.chunk_left);
                sink.advance(landed);
                (self.chunk_left, self.filled) = (self.chunk_left - landed, PEEK.min(len - landed));
            }
            Poll::Ready(Err(error)) if error.code() == Code::InvalidArgument => {
                turn.batch
                    .extend(self.sink.take().map(|it| it.fail_unwritable(turn.engine, error)));
            }
            Poll::Ready(Err(error)) => return Err(error),
        }
        Ok(true)
    }

    /// Says how many of its bytes it has handled, and whether there was a marker among them.
    #[inline]
    fn handle(&mut self, turn: &mut Turn<'_>, hurry: bool, now: Instant) -> Result<(usize, bool)> {
        let (peer, epoch) = (turn.connection.peer(), turn.connection.epoch());
        let (mut at, mut has_marker) = (0, false);
        while let rest @ [_, ..] = &self.bytes[at..self.filled] {
            if self.chunk_left > 0 {
                let len = rest.len().min(self.chunk_left);
                self.sink.iter_mut().for_each(|sink| sink.write(&rest[..len]));
                (at, self.chunk_left) = (at + len, self.chunk_left - len);
            } else if Marker::starts(rest) {
                let Some(marker) = Marker::first(rest)? else { break };
                (at, has_marker) = (at + Marker::LEN, true);
                self.on_marker(turn, marker, now)?;
            } else {
                at += turn
                    .batch
                    .feed(turn.engine, |state| state.machine(now).ingest(peer, epoch, rest, hurry));
                if !Marker::starts(&self.bytes[at..self.filled]) {
                    break;
                }
            }
        }
        Ok((at, has_marker))
    }

    fn on_marker(&mut self, turn: &mut Turn<'_>, marker: Marker, now: Instant) -> Result<()> {
        let stray =
            || Error::protocol("a chunk does not fit its value").with_code(Code::Unavailable);
        match marker {
            Marker::Chunk { id, offset, len } => {
                if offset == 0 {
                    self.begin(turn, id, now);
                }
                let (offset, len) = (offset as usize, len as usize);
                if self.sink.as_ref().is_some_and(|sink| !sink.is_next(id, offset, len)) {
                    return Err(stray());
                }
                self.chunk_left = len;
            }
            Marker::Lent { serve } => {
                let (peer, epoch) = (turn.connection.peer(), turn.connection.epoch());
                turn.batch.feed(turn.engine, |it| it.machine(now).on_lent(peer, epoch, serve));
            }
            Marker::End { id, checksum } => {
                if self.sink.as_ref().is_some_and(|sink| !sink.is_whole(id)) {
                    return Err(stray());
                }
                turn.batch.extend(self.sink.take().map(|sink| sink.finish(turn.engine, checksum)));
            }
        }
        Ok(())
    }

    fn begin(
        &mut self,
        Turn { engine, connection, batch }: &mut Turn<'_>,
        id: SendId,
        now: Instant,
    ) {
        // Its sender has given the last one up.
        batch.extend(self.sink.take().map(|sink| sink.end(engine, Err(stopped()))));
        let job = batch.feed(engine, |state| state.begin_stream(connection, id, now));
        match job.map(|job| Sink::open(engine, id, job)).transpose() {
            Ok(sink) => self.sink = sink,
            Err(outputs) => batch.extend([outputs]),
        }
    }

    /// Drops what was handled, and sizes the buffer to the traffic.
    #[inline]
    fn consume(&mut self, handled: usize) {
        let was_full = self.filled == self.bytes.len();
        if handled > 0 {
            self.bytes.copy_within(handled..self.filled, 0);
            self.filled -= handled;
        }
        if was_full && (handled == 0 || self.bytes.len() < LARGE_INBOX) {
            self.bytes.resize(self.bytes.len() * 2, 0);
        } else if self.filled == 0 && self.bytes.len() > LARGE_INBOX {
            self.bytes = vec![0; LARGE_INBOX];
        }
    }
}
