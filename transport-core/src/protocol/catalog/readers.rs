//! The readers that a publication waits for before it ends by itself.

use hashbrown::HashSet;

use crate::{Readers, WorkerName};

pub enum Awaited {
    /// Any workers, until so many have had it.
    Count(usize, HashSet<WorkerName>),
    /// These are left.
    Named(HashSet<WorkerName>),
}

impl Awaited {
    pub fn new(readers: Readers) -> Self {
        match readers {
            Readers::Count(count) => Self::Count(count, HashSet::new()),
            Readers::Named(names) => Self::Named(names.into_iter().collect()),
        }
    }

    pub fn left(&self) -> usize {
        match self {
            Self::Count(count, done) => count.saturating_sub(done.len()),
            Self::Named(left) => left.len(),
        }
    }

    /// `reader` has fetched or released it. Says whether all have.
    pub fn record(&mut self, reader: &WorkerName) -> bool {
        match self {
            Self::Count(count, done) => {
                done.insert(reader.clone());
                done.len() >= *count
            }
            Self::Named(left) => {
                left.remove(reader);
                left.is_empty()
            }
        }
    }
}
