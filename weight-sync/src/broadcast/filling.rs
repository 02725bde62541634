//! Brings one chunk into a replica: from what that has already, a relay or the origin.

use std::sync::Arc;

use futures::FutureExt;
use transport_core::{Code, Error, Result, Tensor, async_trait};

use super::store::RelayStore;
use crate::{
    bytes::{Digest, digest_of},
    counters::Meter,
    relay::{Fault, Fetcher, Source, Sources},
    task::{Stop, blocking},
    wire::{Ask, Kind},
};

pub struct Filling {
    pub store: Arc<RelayStore>,
    pub sources: Sources,
    pub meter: Arc<Meter>,
}

impl Filling {
    async fn digest_at_origin(&self, index: usize, stop: &Stop) -> Result<Digest> {
        let link = stop.unless(self.sources.rank(0)).await?;
        let answer = link.ask(Ask::by_index(Kind::Digest, index), None, stop).await?;
        answer.digest.ok_or_else(|| Error::protocol("it sent no digest"))
    }

    /// Keeps `bytes` if they have this digest, and returns whether they do.
    async fn keep_if(&self, index: usize, bytes: Tensor, digest: Option<Digest>) -> Result<bool> {
        let store = self.store.clone();
        blocking(move || {
            let bytes = bytes.read()?;
            let Some(digest) = digest.filter(|it| *it == digest_of(&bytes)) else {
                return Ok(false);
            };
            keep(&store, (index, &bytes, digest), None).map(|()| true)
        })
        .await
    }
}

fn keep(
    store: &RelayStore,
    (index, bytes, digest): (usize, &[u8], Digest),
    guess: Option<usize>,
) -> Result<()> {
    store.replica.chunks.keep(index, bytes, guess)?;
    store.note_kept(index, digest);
    Ok(())
}

#[async_trait]
impl Fetcher for Filling {
    fn sources(&self) -> &Sources {
        &self.sources
    }

    fn chunk_count(&self) -> usize {
        self.store.replica.chunks.count()
    }

    fn held(&self) -> usize {
        self.store.held()
    }

    fn owner(&self, _: usize) -> u32 {
        0
    }

    /// Keeps the first of the replica's guesses that is right.
    async fn is_here(&self, index: usize, stop: &Stop) -> Result<bool> {
        let (store, mut right) = (&self.store, None);
        for guess in 0..store.replica.chunks.guesses(index) {
            let replica = store.replica.clone();
            let read = blocking(move || {
                let bytes = replica.buffer(index)?;
                replica.chunks.guess(index, guess, &mut bytes.write()?)?;
                let digest = digest_of(&bytes.read()?);
                Ok((bytes, digest))
            });
            let ask = async {
                match right {
                    None => self.digest_at_origin(index, stop).await,
                    Some(known) => Ok(known),
                }
            };
            let (read, asked) = futures::join!(read, ask);
            let asked = *right.insert(asked?);
            // What cannot be read is fetched.
            if let Some((bytes, _)) = read.ok().filter(|it| it.1 == asked) {
                let (store, size) = (store.clone(), bytes.nbytes() as u64);
                blocking(move || keep(&store, (index, &bytes.read()?, asked), Some(guess))).await?;
                self.meter.count(|it| it.saved += size);
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn fetch_from(&self, source: Source<'_>, index: usize, stop: &Stop) -> Result<(), Fault> {
        let link = match source {
            Some(relay) => &relay.link,
            None => stop.unless(self.sources.rank(0)).await?,
        };
        let bytes = self.store.replica.buffer(index)?;
        let answer = link.ask(Ask::by_index(Kind::Whole, index), Some(vec![bytes.clone()]), stop);
        let answer = answer.map(|it| it.map_err(|error| Fault::of(source, error, stop))).await?;
        self.sources.count(source, &answer);
        source.inspect(|relay| relay.pace.count_chunk());
        if !self.keep_if(index, bytes, answer.digest).await? {
            let damaged = Error::new(Code::DataLoss, "a chunk has arrived damaged");
            return Err(Fault::of(source, link.fail(damaged), stop));
        }
        Ok(())
    }
}
