//! The sending side of a link, for what is not written under the worker's lock: streamed values,
//! the frames between their chunks, and all frames of a link that encrypts.
//!
//! A chunk that has been begun is always finished, or the link would lose its framing. If its stream
//! is stopped, the rest is zeros, and no end marker follows. So no source waits for a stalled peer.

use std::{
    task::{Context, Poll},
    time::Instant,
};

use super::{Connection, link::closed};
use crate::{
    Code, Region, Result,
    engine::{
        Engine,
        state::Batch,
        transfer::{Source, end_source, stopped},
    },
    protocol::{Marker, ServeId},
    transport::Outgoing,
};

/// Frames wait behind no more than this, and what the link has already taken.
const CHUNK: usize = 512 << 10;
/// Small enough to stay in the cache between packing and sending.
const PACKED_CHUNK: usize = 256 << 10;
const _: () = assert!(CHUNK <= Marker::MAX_CHUNK);

#[derive(Default)]
pub struct Writer {
    /// What goes before anything else, and how much of it has gone.
    bytes: Vec<u8>,
    sent: usize,
    stream: Option<Stream>,
}

struct Stream {
    source: Source,
    /// How many of its bytes have been written or packed, and where the current chunk ends.
    offset: usize,
    chunk_end: usize,
    is_direct: bool,
    /// How many of its bytes are lent, and how far that has come.
    lent: usize,
    loan: Loan,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Loan {
    Lending,
    /// The peer has been asked to say when it has read those bytes.
    Outstanding,
    Settled,
}

/// What one turn of the writer has done.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wrote {
    /// It has nothing left, and has given the link back.
    All,
    /// This many bytes of a stream, and perhaps frames. It may have more.
    Some(usize),
    /// The link is full, or a stream waits for the peer.
    Nothing,
}

impl Stream {
    fn new(source: Source, connection: &Connection, is_followed: bool) -> Self {
        let direct = connection.direct().filter(|_| source.has_long_runs());
        let lent = direct.map_or(0, |link| link.worth_lending(source.region(), is_followed));
        let (lent, is_direct) = (lent.min(source.region().len()), direct.is_some());
        let loan = if lent > 0 { Loan::Lending } else { Loan::Settled };
        Self { source, offset: 0, chunk_end: 0, is_direct, lent, loan }
    }

    fn len(&self) -> usize {
        self.source.region().len()
    }

    fn end_marker(&self) -> [u8; Marker::LEN] {
        Marker::End { id: self.source.send(), checksum: self.source.checksum() }.encode()
    }

    /// What is left of the current chunk, if anything.
    fn body(&self) -> Option<Region> {
        (self.offset < self.chunk_end)
            .then(|| self.source.region().slice(self.offset..self.chunk_end))
    }

    /// Appends what goes before the bytes of the next chunk, and those too if they are packed. Says
    /// whether that includes the end marker.
    fn next_chunk(&mut self, bytes: &mut Vec<u8>) -> bool {
        if self.loan == Loan::Lending && self.offset == self.lent {
            self.loan = Loan::Outstanding;
            bytes.extend(Marker::Lent { serve: self.source.id() }.encode());
        }
        let until = if self.offset < self.lent { self.lent } else { self.len() };
        if self.offset < until {
            let (offset, most) = (self.offset, if self.is_direct { CHUNK } else { PACKED_CHUNK });
            let len = (until - offset).div_ceil((until - offset).div_ceil(most));
            self.chunk_end = offset + len;
            let id = self.source.send();
            bytes.extend(Marker::Chunk { id, offset: offset as u32, len: len as u32 }.encode());
            let chunk = self.source.region().slice(offset..self.chunk_end);
            self.source.add_to_sum(&chunk);
            if !self.is_direct {
                chunk.append_to(bytes);
                self.offset = self.chunk_end;
            }
        }
        let is_over = self.offset == self.len() && self.loan == Loan::Settled;
        if is_over {
            self.source.reading().finish(|| ((), true));
            bytes.extend(self.end_marker());
        }
        is_over
    }
}

impl Writer {
    /// The peer has read what this stream has lent.
    pub fn settle(&mut self, id: ServeId) {
        let stream = self.stream.as_mut().filter(|it| it.source.id() == id);
        if let Some(stream) = stream.filter(|it| it.loan == Loan::Outstanding) {
            stream.loan = Loan::Settled;
        }
    }

    /// Ends the stream with this id, if that is the one being written.
    pub fn stop(&mut self, engine: &Engine, id: ServeId, batch: &mut Batch) {
        if self.stream.as_ref().is_some_and(|stream| stream.source.id() == id) {
            self.end(engine, Err(stopped()), batch);
        }
    }

    fn end(&mut self, engine: &Engine, result: Result<()>, batch: &mut Batch) {
        if let Some(Stream { source, offset, chunk_end, .. }) = self.stream.take() {
            self.bytes.resize(self.bytes.len() + chunk_end - offset, 0);
            batch.extend([source.end(engine, result)]);
        }
    }

    /// Ends any stream, and returns what the link needs before it can take another frame.
    pub fn take_rest(&mut self, engine: &Engine, batch: &mut Batch) -> Vec<u8> {
        self.end(engine, Err(stopped()), batch);
        self.bytes.drain(..std::mem::take(&mut self.sent));
        std::mem::take(&mut self.bytes)
    }

    /// Hands the link one piece. If that is full, and `arm` is set, the link's task is woken when it has room.
    pub fn write(
        &mut self,
        engine: &Engine,
        connection: &Connection,
        arm: bool,
        batch: &mut Batch,
    ) -> Result<Wrote> {
        let cx = &mut Context::from_waker(connection.waker());
        let mut packed = 0;
        if self.sent == self.bytes.len()
            && self.stream.as_ref().is_none_or(|it| it.offset == it.chunk_end)
        {
            (self.sent, _) = (0, self.bytes.clear());
            let _ = connection.link().poll_flush(cx)?;
            packed = self.refill(engine, connection, batch);
        }
        let body = self.stream.as_ref().and_then(Stream::body);
        let head = &self.bytes[self.sent..];
        if head.is_empty() && body.is_none() {
            return Ok(match (connection.is_writing(), &self.stream) {
                (false, _) => Wrote::All,
                (true, Some(_)) if !connection.has_frames() => Wrote::Nothing,
                (true, _) => Wrote::Some(0),
            });
        }
        let (Some(link), Some(stream), Some(body)) = (connection.direct(), &mut self.stream, body)
        else {
            let sent = match connection.direct() {
                Some(link) => link.send(arm.then_some(cx), Outgoing::frames(head)),
                None => connection.link().poll_send(cx, head),
            };
            let Some(len) = progress(sent)? else { return Ok(Wrote::Nothing) };
            self.sent += len.min(head.len());
            return Ok(Wrote::Some(packed));
        };
        let is_last = stream.chunk_end == stream.len() && stream.loan == Loan::Settled;
        let end = is_last.then(|| stream.end_marker());
        let tail = end.as_ref().map_or(&[][..], |end| end);
        let outgoing =
            Outgoing { head, body: Some(&body), lend: stream.offset < stream.lent, tail };
        let (head, before_tail) = (head.len(), head.len() + body.len());
        let send = || {
            let sent = progress(link.send(arm.then_some(cx), outgoing));
            let is_read = matches!(sent, Ok(Some(len)) if len >= before_tail);
            (sent, is_read)
        };
        let sent = if is_last { stream.source.reading().finish(send) } else { send().0 };
        drop(body);
        let len = match sent {
            Ok(Some(len)) => len,
            Ok(None) => return Ok(Wrote::Nothing),
            Err(error) if error.code() == Code::InvalidArgument => {
                self.end(engine, Err(error), batch);
                return Ok(Wrote::Some(0));
            }
            Err(error) => return Err(error),
        };
        let moved = len.min(before_tail).saturating_sub(head);
        self.sent += len.min(head);
        stream.offset += moved;
        if is_last && len >= before_tail {
            self.bytes.extend(tail.iter().skip(len - before_tail));
            self.end(engine, Ok(()), batch);
        }
        Ok(Wrote::Some(moved))
    }

    /// Takes the frames that are waiting, and begins the next chunk. Says how many bytes it has packed.
    fn refill(&mut self, engine: &Engine, connection: &Connection, batch: &mut Batch) -> usize {
        let mut is_drained = true;
        if self.stream.is_none() || connection.has_frames() {
            let (bytes, wants_stream, now) =
                (&mut self.bytes, self.stream.is_none(), Instant::now());
            let job;
            (is_drained, job) = batch
                .feed(engine, |state| state.take_outgoing(connection, bytes, wants_stream, now));
            if let Some(job) = job {
                let (id, is_followed) = (job.id, job.is_followed);
                match Source::open(job) {
                    Ok(source) => self.stream = Some(Stream::new(source, connection, is_followed)),
                    Err(error) => batch.extend([end_source(engine, id, Err(error))]),
                }
            }
        }
        let Some(stream) = self.stream.as_mut().filter(|_| is_drained) else { return 0 };
        let before = stream.offset;
        let (is_over, packed) = (stream.next_chunk(&mut self.bytes), stream.offset - before);
        if is_over {
            self.end(engine, Ok(()), batch);
        }
        packed
    }
}

/// `None` if the link is full.
fn progress(sent: Poll<Result<usize>>) -> Result<Option<usize>> {
    match sent? {
        Poll::Ready(0) => Err(closed()),
        Poll::Ready(len) => Ok(Some(len)),
        Poll::Pending => Ok(None),
    }
}
