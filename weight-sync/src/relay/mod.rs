//! Taking chunks from other readers, and serving them to the next: what updates and downloads share.

mod pace;
mod relaying;
mod schedule;
mod sources;

use std::sync::Arc;

use futures::FutureExt;
use transport_core::{Error, Result, async_trait};

pub(crate) use self::{
    relaying::Relaying,
    schedule::fetch_all,
    sources::{Peers, RelayLink, Sources},
};
use crate::task::Stop;

/// A relay, or else the chunk's owner.
pub type Source<'a> = Option<&'a Arc<RelayLink>>;

/// Why a chunk has not come.
pub enum Fault {
    /// Another source may do better.
    Relay(Error),
    Fatal(Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

impl Fault {
    /// Whose fault it is that `source` has failed a request.
    pub fn of(source: Source<'_>, error: Error, stop: &Stop) -> Self {
        match (stop.check(), source) {
            (Err(reason), _) => Self::Fatal(reason),
            (_, Some(_)) => Self::Relay(error),
            (_, None) => Self::Fatal(error),
        }
    }

    pub fn into_error(self) -> Error {
        let (Self::Relay(error) | Self::Fatal(error)) = self;
        error
    }
}

/// Numbered chunks that are to be brought here. No future of its methods may be dropped.
#[async_trait]
pub trait Fetcher: Send + Sync + 'static {
    fn sources(&self) -> &Sources;

    fn chunk_count(&self) -> usize;

    /// How many chunks have come.
    fn held(&self) -> usize;

    /// The rank that has this chunk.
    fn owner(&self, index: usize) -> u32;

    /// Whether a chunk turns out to need no fetching. It then counts as having come.
    async fn is_here(&self, _index: usize, _: &Stop) -> Result<bool> {
        Ok(false)
    }

    async fn fetch_from(&self, source: Source<'_>, index: usize, stop: &Stop) -> Result<(), Fault>;

    /// Fetches a chunk from whichever source will give it right.
    async fn fetch(&self, index: usize, stop: &Stop) -> Result<()> {
        let is_here = self.is_here(index, stop).await?;
        loop {
            let relay = stop.unless(self.sources().relay().map(Ok)).await?;
            if is_here {
                // A relay that is not asked is not slow.
                relay.inspect(|relay| relay.pace.count_chunk());
                return Ok(());
            }
            match (self.fetch_from(relay.as_ref(), index, stop).await, relay) {
                (Ok(()), _) => return Ok(()),
                (Err(Fault::Relay(error)), Some(relay)) if stop.check().is_ok() => {
                    stop.unless(self.sources().replace(&relay, error).map(Ok)).await?;
                }
                (Err(fault), _) => return Err(fault.into_error()),
            }
        }
    }
}
