//! Brings one chunk into `out`, from whichever source will give it right.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use futures::TryFutureExt;
use tokio::sync::{Semaphore, SemaphorePermit};
use transport_core::{Code, Error, Result, Tensor, async_trait};

use super::{Shared, holding::Holding};
use crate::{
    bytes::{Digest, Elements, delta},
    plan::Chunk,
    relay::{Fault, Fetcher, Source, Sources},
    task::Stop,
    wire::{Answer, Ask, Kind, Link},
};

/// The memory for chunks that do not go straight into `out`, in KiB.
const SCRATCH: usize = 32 << 10;

/// What the chunks of one update share.
pub struct Transfer {
    pub shared: Arc<Shared>,
    pub holding: Arc<Holding>,
    sources: Sources,
    /// Whether anything may have been written to `out`.
    pub has_written: Arc<AtomicBool>,
    scratch: Semaphore,
}

#[async_trait]
impl Fetcher for Transfer {
    fn sources(&self) -> &Sources {
        &self.sources
    }

    fn chunk_count(&self) -> usize {
        self.holding.plan.chunks.len()
    }

    fn held(&self) -> usize {
        self.holding.count()
    }

    fn owner(&self, index: usize) -> u32 {
        self.holding.plan.chunks[index].owner
    }

    async fn fetch_from(&self, source: Source<'_>, index: usize, stop: &Stop) -> Result<(), Fault> {
        let chunk = &self.holding.plan.chunks[index];
        let views = chunk.local.views(&self.holding.tensors)?;
        let _scratch = stop.unless(self.reserve(chunk, &views)).await?;
        let (mut digest, mut travelled, mut is_filled) = (None, 0, false);
        if let Some(base) = self.holding.base {
            let mut answer =
                self.ask(source, (index, chunk), Kind::Delta(base), None, stop).await?;
            if answer.is_miss {
                answer = self.ask(None, (index, chunk), Kind::Delta(base), None, stop).await?;
            }
            self.holding.keep_delta(index, answer.clone());
            (digest, travelled) = (answer.digest, answer.nbytes());
            if let [delta] = &answer.tensors[..] {
                is_filled = Some(self.apply(delta, chunk, views.clone()).await?) == digest;
            }
        }
        if !is_filled {
            digest = self.fetch_whole(source, (index, chunk), (views, digest), stop).await?;
            travelled += chunk.wire_bytes;
        }
        source.inspect(|relay| relay.pace.count_chunk());
        self.holding.note_arrived(index, digest);
        self.note_filled(chunk.local_bytes(), travelled);
        Ok(())
    }
}

/// No future of its methods may be dropped.
impl Transfer {
    pub fn new(
        shared: Arc<Shared>,
        holding: Arc<Holding>,
        sources: Sources,
        has_written: Arc<AtomicBool>,
    ) -> Self {
        Self { shared, holding, sources, has_written, scratch: Semaphore::new(SCRATCH) }
    }

    pub fn note_filled(&self, bytes: usize, travelled: usize) {
        self.shared.meter.count(|it| it.saved += bytes.saturating_sub(travelled) as u64);
        self.shared.progress.lock().iter_mut().for_each(|it| it.done += bytes as u64);
    }

    /// Room for the copies of it that may be alive at once.
    async fn reserve(&self, chunk: &Chunk, views: &[Tensor]) -> Result<SemaphorePermit<'_>> {
        let is_copied = chunk.is_flat || self.holding.base.is_some();
        let is_staged = views.iter().any(|it| !it.device().is_host());
        let bytes = usize::from(is_copied) * chunk.wire_bytes
            + usize::from(is_staged) * chunk.local_bytes();
        let permit = self.scratch.acquire_many((bytes >> 10).min(SCRATCH) as u32).await;
        Ok(permit.expect("it is never closed"))
    }

    /// Returns the digest of the result.
    async fn apply(&self, delta: &Tensor, chunk: &Chunk, views: Vec<Tensor>) -> Result<Digest> {
        let (worker, target) =
            (&self.shared.worker, Elements::destination(views, chunk.local_dtype)?);
        let on_host = target.on_host(worker).await?;
        self.has_written.store(true, Relaxed);
        let digest = delta::apply(&delta.read()?, &on_host, chunk.wire)?;
        if !target.is_on_host() {
            on_host.copy_to(worker, &target).await?;
        }
        Ok(digest)
    }

    /// Returns the chunk's digest, if that has come to be known.
    async fn fetch_whole(
        &self,
        source: Source<'_>,
        (index, chunk): (usize, &Chunk),
        (views, known): (Vec<Tensor>, Option<Digest>),
        stop: &Stop,
    ) -> Result<Option<Digest>, Fault> {
        let (worker, out) = (&self.shared.worker, (!chunk.is_flat).then(|| views.clone()));
        let answer = self.ask(source, (index, chunk), Kind::Whole, out, stop).await?;
        if answer.nbytes() != chunk.wire_bytes || answer.is_miss {
            return Err(Fault::Relay(Error::protocol("it sent a chunk of another size")));
        }
        let mut digest = known.or(answer.digest);
        let arrived = || Elements::source(answer.tensors.clone(), chunk.wire);
        if source.is_some() {
            let ours = arrived()?.digest(worker, chunk.wire).await?;
            if digest.is_none() {
                digest = self.digest_at_owner(chunk, stop).await?;
            }
            if digest != Some(ours) {
                return Err(Fault::Relay(Error::new(Code::DataLoss, "it has changed its tensors")));
            }
        }
        if chunk.is_flat {
            self.has_written.store(true, Relaxed);
            arrived()?.copy_to(worker, &Elements::destination(views, chunk.local_dtype)?).await?;
        }
        Ok(digest)
    }

    pub async fn digest_at_owner(&self, chunk: &Chunk, stop: &Stop) -> Result<Option<Digest>> {
        let answer = self.ask(None, (0, chunk), Kind::Digest, None, stop).await;
        answer.map(|it| it.digest).map_err(Fault::into_error)
    }

    async fn ask(
        &self,
        source: Source<'_>,
        (index, chunk): (usize, &Chunk),
        kind: Kind,
        out: Option<Vec<Tensor>>,
        stop: &Stop,
    ) -> Result<Answer, Fault> {
        let in_rank = |error: Error| error.context(format_args!("rank {}", chunk.owner));
        let (link, pieces): (&Link, _) = match source {
            Some(relay) => (&relay.link, Default::default()),
            None => (
                stop.unless(self.sources.rank(chunk.owner).map_err(in_rank)).await?,
                chunk.remote.clone(),
            ),
        };
        self.has_written.fetch_or(out.is_some(), Relaxed);
        let ask = Ask { kind, index, pieces, wire: chunk.wire, is_flat: chunk.is_flat };
        let answer = link.ask(ask, out, stop).await.map_err(|error| {
            Fault::of(source, if source.is_none() { in_rank(error) } else { error }, stop)
        })?;
        self.sources.count(source, &answer);
        Ok(answer)
    }
}
