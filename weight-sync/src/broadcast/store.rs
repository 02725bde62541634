//! Answers to downloads: from the original, and from a relay's replica.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use tokio::sync::{Notify, OwnedSemaphorePermit};
use transport_core::{DType, DeviceId, Error, Result, Tensor, Worker, async_trait};

use super::{Chunks, Original, Replica};
use crate::{
    bytes::{Digest, digest_of},
    task::blocking,
    wire::{Answer, Ask, Kind, RELAY_WINDOW, Scratch, Store},
};

type Answered = Result<(Answer, Option<OwnedSemaphorePermit>)>;

/// Chunks, and the digests of those that are known so far.
pub struct Digested<C: ?Sized> {
    worker: Worker,
    pub chunks: Arc<C>,
    digests: Vec<OnceLock<Digest>>,
}

impl<C: Chunks + ?Sized> Digested<C> {
    pub fn new(worker: &Worker, chunks: Arc<C>) -> Self {
        let digests = (0..chunks.count()).map(|_| OnceLock::new()).collect();
        Self { worker: worker.clone(), chunks, digests }
    }

    /// Recycled memory for a chunk.
    pub fn buffer(&self, index: usize) -> Result<Tensor> {
        let size = self.chunks.size(index);
        let buffer = self.worker.allocate(&DeviceId::CPU, size, Default::default())?;
        Tensor::from_buffer(buffer, DType::U8, &[size])
    }

    fn digest(&self, index: usize) -> Result<Option<Digest>> {
        let unknown = || Error::protocol("it asked for a chunk that there is not");
        Ok(self.digests.get(index).ok_or_else(unknown)?.get().copied())
    }

    fn read(&self, index: usize) -> Result<Tensor> {
        let bytes = self.buffer(index)?;
        self.chunks.read(index, &mut bytes.write()?)?;
        Ok(bytes)
    }
}

/// Makes a chunk's digest when it is first read, so that serving begins at once.
pub struct OriginStore(pub Arc<Digested<dyn Original>>);

#[async_trait]
impl Store for OriginStore {
    fn max_copies(&self) -> usize {
        RELAY_WINDOW
    }

    async fn answer(&self, ask: &Ask, scratch: &Scratch) -> Answered {
        let (original, index, is_whole) = (self.0.clone(), ask.index, ask.kind == Kind::Whole);
        if let (digest @ Some(_), false) = (original.digest(index)?, is_whole) {
            return Ok((Answer { digest, ..Answer::default() }, None));
        }
        let permit = scratch.acquire().await?;
        let read = move || {
            let bytes = original.read(index)?;
            let digest = digest_of(&bytes.read()?);
            if *original.digests[index].get_or_init(|| digest) != digest {
                return Err(original.chunks.changed(index));
            }
            let tensors = Vec::from_iter(is_whole.then_some(bytes));
            Ok(Answer { tensors, digest: Some(digest), is_miss: false })
        };
        Ok((blocking(read).await?, Some(permit)))
    }
}

/// Answers with nothing while the original is as it was.
pub struct CheckStore(pub Arc<dyn Original>);

#[async_trait]
impl Store for CheckStore {
    async fn answer(&self, _: &Ask, scratch: &Scratch) -> Answered {
        let (original, _permit) = (self.0.clone(), scratch.acquire().await?);
        blocking(move || original.check()).await?;
        Ok((Answer::default(), None))
    }
}

/// Passes on the origin's digests, so a replica that has been damaged spoils no other.
pub struct RelayStore {
    pub replica: Arc<Digested<dyn Replica>>,
    held: AtomicUsize,
    changed: Notify,
}

impl RelayStore {
    pub fn new(replica: Digested<dyn Replica>) -> Self {
        Self { replica: Arc::new(replica), held: AtomicUsize::new(0), changed: Notify::new() }
    }

    pub fn note_kept(&self, index: usize, digest: Digest) {
        let _ = self.replica.digests[index].set(digest);
        self.held.fetch_add(1, Relaxed);
        self.changed.notify_waiters();
    }

    pub fn held(&self) -> usize {
        self.held.load(Relaxed)
    }
}

#[async_trait]
impl Store for RelayStore {
    fn max_copies(&self) -> usize {
        RELAY_WINDOW
    }

    async fn ready(&self, ask: &Ask) -> Result<()> {
        loop {
            let changed = self.changed.notified();
            if self.replica.digest(ask.index)?.is_some() {
                return Ok(());
            }
            changed.await;
        }
    }

    async fn answer(&self, ask: &Ask, scratch: &Scratch) -> Answered {
        let (replica, index, permit) = (self.replica.clone(), ask.index, scratch.acquire().await?);
        let digest = replica.digest(index)?;
        let tensors = vec![blocking(move || replica.read(index)).await?];
        Ok((Answer { tensors, digest, is_miss: false }, Some(permit)))
    }
}
