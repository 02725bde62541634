//! A stand-in for the reader and the writer of a link, as far as they handle streams.
//!
//! The markers and the bytes go between the real frames. A chunk that is lent is read from the live
//! source when it is delivered, as spliced pages are.

use super::{
    fabric::{bytes_of, write},
    random::Random,
    task::Coverage,
};
use crate::{
    Code, Error, Value,
    protocol::{
        Destination, Epoch, Machine, Marker, PeerId, ReceiveJob, SendId, StreamJob, TaskId, Work,
        mismatch,
    },
};

/// What follows some frames on a link.
#[derive(Clone)]
pub enum Item {
    Copied(SendId, usize, Vec<u8>),
    Lent(SendId, std::ops::Range<usize>, Value),
    Marker(Marker),
}

/// One half of a stream.
pub enum Half {
    Source(Source),
    Sink(Sink),
}

pub struct Source {
    job: StreamJob,
    offset: usize,
    loan: Loan,
    sum: crc32fast::Hasher,
}

#[derive(PartialEq)]
enum Loan {
    None,
    Lending,
    Outstanding,
}

pub struct Sink {
    job: ReceiveJob,
    send: SendId,
    memory: Value,
    filled: usize,
}

fn stopped() -> Error {
    Error::new(Code::Cancelled, "stopped")
}

impl Half {
    pub fn id(&self) -> TaskId {
        match self {
            Self::Source(source) => TaskId::Serve(source.job.id),
            Self::Sink(sink) => TaskId::Receive(sink.job.id),
        }
    }

    pub fn touches(&self, memory: &Value) -> bool {
        match self {
            Self::Source(source) => source.job.value.overlaps(memory),
            Self::Sink(sink) => sink.memory.overlaps(memory),
        }
    }

    pub fn stop(self, machine: &mut Machine) {
        match self {
            Self::Source(source) => machine.served(source.job.id, Err(stopped()), Work::default()),
            Self::Sink(sink) => sink.end(machine, Err(stopped())),
        }
    }
}

impl Source {
    pub fn new(job: StreamJob, random: &mut Random) -> Self {
        let loan = if random.one_in(2) { Loan::Lending } else { Loan::None };
        Self { job, offset: 0, loan, sum: crc32fast::Hasher::new() }
    }

    pub fn is_waiting(&self) -> bool {
        self.loan == Loan::Outstanding
    }

    pub fn settle(&mut self) {
        assert!(self.is_waiting(), "the peer has read what was not lent");
        self.loan = Loan::None;
    }

    /// What it writes next. It is over once that is the end marker.
    pub fn next(&mut self, random: &mut Random) -> Item {
        let (bytes, id, start) = (bytes_of(&self.job.value), self.job.send, self.offset);
        if start == bytes.len() && self.loan == Loan::Lending {
            self.loan = Loan::Outstanding;
            return Item::Marker(Marker::Lent { serve: self.job.id });
        }
        if start == bytes.len() {
            return Item::Marker(Marker::End { id, checksum: self.sum.clone().finalize() });
        }
        self.offset = bytes.len().min(start + 16 + random.pick(bytes.len()));
        self.sum.update(&bytes[start..self.offset]);
        match self.loan {
            Loan::Lending => Item::Lent(id, start..self.offset, self.job.value.clone()),
            _ => Item::Copied(id, start, bytes[start..self.offset].to_vec()),
        }
    }
}

impl Sink {
    fn new(job: ReceiveJob, send: SendId) -> Self {
        let memory = match &job.destination {
            Destination::Given(landing) => landing.out.clone(),
            Destination::New(form, _) => form.zeros().unwrap(),
        };
        Self { job, send, memory, filled: 0 }
    }

    fn end(self, machine: &mut Machine, result: crate::Result<()>) {
        let mut work = Work::default();
        if let Destination::Given(_) = self.job.destination {
            work.written.push((self.memory.clone(), self.filled));
        }
        machine.received(self.job.id, result.map(|()| self.memory), work);
    }
}

/// What the reader of one end of a link works with.
pub struct Reader<'a> {
    pub machine: &'a mut Machine,
    pub link: (PeerId, Epoch),
    pub random: &'a mut Random,
    pub coverage: &'a mut Coverage,
    /// Whether it may decline a stream, or damage one.
    pub has_faults: bool,
}

impl Reader<'_> {
    /// Handles `item`, and returns the sink that is then being filled.
    pub fn read(&mut self, item: Item, mut sink: Option<Sink>) -> Option<Sink> {
        let (peer, epoch) = self.link;
        let (id, offset, mut bytes) = match item {
            Item::Copied(id, offset, bytes) => (id, offset, bytes),
            Item::Lent(id, range, source) => (id, range.start, bytes_of(&source)[range].to_vec()),
            Item::Marker(Marker::Lent { serve }) => {
                self.coverage.streams_lent += 1;
                self.machine.on_lent(peer, epoch, serve);
                return sink;
            }
            Item::Marker(Marker::End { id, checksum }) => {
                let sink = sink?;
                assert_eq!((sink.send, sink.filled), (id, sink.memory.nbytes()), "a stray end");
                let is_intact = crc32fast::hash(&bytes_of(&sink.memory)) == checksum;
                assert!(is_intact || sink.job.checked, "a stream has ended with other bytes");
                self.coverage.streamed += 1;
                sink.end(self.machine, if is_intact { Ok(()) } else { Err(mismatch("the value")) });
                return None;
            }
            Item::Marker(Marker::Chunk { .. }) => unreachable!("chunks come with their bytes"),
        };
        if offset == 0 {
            sink.into_iter().for_each(|given_up| given_up.end(self.machine, Err(stopped())));
            sink = self.machine.begin_stream(peer, epoch, id).map(|job| Sink::new(job, id));
            self.coverage.skipped += usize::from(sink.is_none());
            if let Some(declined) = sink.take_if(|_| self.has_faults && self.random.one_in(10)) {
                declined.end(self.machine, Err(stopped()));
            }
        }
        let mut sink = sink?;
        assert_eq!((sink.send, sink.filled), (id, offset), "a stray chunk");
        if self.has_faults && sink.job.checked && self.random.one_in(20) {
            bytes[0] ^= 1;
        }
        write(&sink.memory, offset, &bytes);
        sink.filled += bytes.len();
        Some(sink)
    }
}
