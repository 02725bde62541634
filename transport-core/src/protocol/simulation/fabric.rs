//! A stand-in for the bulk path, as unforgiving as real ones.
//!
//! A source is read live, even after its exposure has ended, as cross-memory attach does. A push may
//! lend its source and copy it later, as `vmsplice` does. A write to a destination that is no longer
//! exposed is dropped.

use std::ops::Range;

use crate::{Value, value::Claimed};

pub fn bytes_of(value: &Value) -> Vec<u8> {
    let mut bytes = Vec::new();
    Claimed::source(value.clone()).unwrap().append_to(&mut bytes);
    bytes
}

pub fn write(value: &Value, offset: usize, new: &[u8]) {
    let mut bytes = bytes_of(value);
    bytes[offset..][..new.len()].copy_from_slice(new);
    Claimed::destination(value.clone()).unwrap().fill(&bytes);
}

/// An exposure's number, which is also its descriptor.
pub type Ticket = usize;

pub struct Exposure {
    pub memory: Value,
    pub range: Range<usize>,
    /// The path of the link that it was made for.
    pub path: usize,
    pub is_open: bool,
    pub is_filled: bool,
}

#[derive(Default)]
pub struct Fabric {
    pub exposures: Vec<Exposure>,
    /// Pushes that have yet to read their source.
    lent: Vec<(Value, Ticket)>,
}

impl Fabric {
    pub fn expose(&mut self, memory: &Value, range: Range<usize>, path: usize) -> Ticket {
        let memory = memory.clone();
        self.exposures.push(Exposure { memory, range, path, is_open: true, is_filled: false });
        self.exposures.len() - 1
    }

    pub fn pull(&self, ticket: Ticket) -> Vec<u8> {
        let Exposure { memory, range, .. } = &self.exposures[ticket];
        bytes_of(memory)[range.clone()].to_vec()
    }

    pub fn push(&mut self, ticket: Ticket, bytes: &[u8]) {
        let exposure = &mut self.exposures[ticket];
        if exposure.is_open {
            write(&exposure.memory, exposure.range.start, bytes);
            exposure.is_filled = true;
        }
    }

    pub fn lend(&mut self, source: &Value, ticket: Ticket) {
        self.lent.push((source.clone(), ticket));
    }

    pub fn is_lent(&self, ticket: Ticket) -> bool {
        self.lent.iter().any(|(_, lent)| *lent == ticket)
    }

    pub fn lent_count(&self) -> usize {
        self.lent.len()
    }

    /// Lets one of the lent pushes read its source.
    pub fn finish_push(&mut self, at: usize) {
        let (source, ticket) = self.lent.swap_remove(at);
        self.push(ticket, &bytes_of(&source)[self.exposures[ticket].range.clone()]);
    }
}
