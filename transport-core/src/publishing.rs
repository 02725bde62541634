//! When a publication ends by itself, and how one has ended.

use std::time::Duration;

use crate::{Error, Result, WorkerName};

/// The options of [`Worker::publish_with`](crate::Worker::publish_with). With none, a publication
/// lasts until it is withdrawn.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PublishOptions {
    /// It ends once each of these has fetched any part of it, or has
    /// [released](crate::Worker::release) it.
    pub readers: Option<Readers>,
    /// It ends this long after it was published or last renewed, and fails the fetches that are
    /// under way then.
    pub lease: Option<Duration>,
}

/// The readers that a publication waits for. Others may fetch it meanwhile.
#[derive(Clone, Debug)]
pub enum Readers {
    /// So many different workers.
    Count(usize),
    /// These workers.
    Named(Vec<WorkerName>),
}

/// Why a publication has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// Its readers have fetched or released it.
    Read,
    /// Its lease ran out.
    Expired,
    /// It was withdrawn, its step ended, or its worker closed.
    Withdrawn,
}

impl PublishOptions {
    /// Sets [`readers`](Self::readers) to so many different workers.
    pub fn readers(self, count: usize) -> Self {
        Self { readers: Some(Readers::Count(count)), ..self }
    }

    /// Sets [`readers`](Self::readers) to these workers.
    pub fn named_readers(self, names: impl IntoIterator<Item = WorkerName>) -> Self {
        Self { readers: Some(Readers::Named(names.into_iter().collect())), ..self }
    }

    /// Sets [`lease`](Self::lease).
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease: Some(lease), ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let count = match &self.readers {
            Some(Readers::Count(count)) => *count,
            Some(Readers::Named(names)) => names.len(),
            None => return Ok(()),
        };
        if count == 0 {
            return Err(Error::invalid("`readers` must be one worker or more"));
        }
        Ok(())
    }
}
