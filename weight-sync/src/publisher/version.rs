//! A version that a rank holds, and its answers to readers.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
};

use hashbrown::HashMap;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, RwLock};
use transport_core::{Bundle, DType, Error, Result, Tensor, Value, Worker, async_trait};

use super::shards::{Shards, Snapshot, stored};
use crate::{
    bytes::{Digest, Elements, delta, digest_of, is_castable, width},
    layout::Layout,
    plan::MAX_CHUNK_BYTES,
    wire::{Answer, Ask, Kind, Scratch, Store, pack, retired},
};

/// The digests that are kept for other readers who ask for the same chunks.
const MAX_DIGESTS: usize = 1 << 16;

type Versions = Mutex<VecDeque<Arc<Version>>>;

pub struct Version {
    pub number: u64,
    pub layout: Arc<Layout>,
    worker: Worker,
    cast: Option<DType>,
    /// It is read-locked by a delta from this version, which belongs to no session of its own.
    memory: RwLock<Memory>,
    snapshot_bytes: usize,
    /// Where to find the bases of deltas, if those are on.
    bases: Option<Weak<Versions>>,
    digests: Mutex<HashMap<(Digest, DType), Digest>>,
}

enum Memory {
    Snapshot(Snapshot),
    InPlace(Vec<Tensor>),
    Released,
}

impl Memory {
    fn slots(&self) -> Result<&[Tensor]> {
        match self {
            Self::Snapshot(snapshot) => Ok(&snapshot.slots),
            Self::InPlace(slots) => Ok(slots),
            Self::Released => Err(retired()),
        }
    }
}

impl Version {
    pub fn new(
        worker: &Worker,
        number: u64,
        (shards, snapshot): (Shards, Option<Snapshot>),
        bases: Option<Weak<Versions>>,
    ) -> Self {
        Self {
            number,
            worker: worker.clone(),
            cast: shards.cast(),
            layout: Arc::new(shards.layout),
            snapshot_bytes: snapshot.as_ref().map_or(0, Snapshot::nbytes),
            memory: RwLock::new(snapshot.map_or(Memory::InPlace(shards.slots), Memory::Snapshot)),
            bases,
            digests: Mutex::default(),
        }
    }

    pub fn snapshot_bytes(&self) -> usize {
        self.snapshot_bytes
    }

    /// Whether it was published in place, in memory that `shards` has too.
    pub fn is_in(&self, shards: &Shards) -> bool {
        self.memory.try_read().is_ok_and(|memory| match &*memory {
            Memory::InPlace(slots) => {
                Value::from(Bundle::list(slots)).overlaps(&Bundle::list(&shards.slots).into())
            }
            _ => false,
        })
    }

    /// Lets go of its memory, once no delta reads that.
    pub async fn release(&self) -> Option<Snapshot> {
        match std::mem::replace(&mut *self.memory.write().await, Memory::Released) {
            Memory::Snapshot(snapshot) => Some(snapshot),
            _ => None,
        }
    }

    /// The boxes of `ask`, in a type from which one cast gives the published values as `ask.wire`.
    async fn views(&self, memory: &Memory, ask: &Ask) -> Result<(Vec<Tensor>, DType)> {
        let views = ask.pieces.views(memory.slots()?)?;
        let dtype = views.first().map_or(ask.wire, Tensor::dtype);
        let count = views.iter().map(|it| it.nbytes() / width(dtype)).sum::<usize>();
        if views.iter().any(|it| it.dtype() != dtype)
            || count * width(ask.wire) > MAX_CHUNK_BYTES
            || dtype != ask.wire && !(is_castable(dtype) && is_castable(ask.wire))
        {
            return Err(Error::protocol("it asked for a chunk that no plan has"));
        }
        // In place, the publisher's own cast is yet to be made.
        let published = stored(dtype, self.cast);
        if published == dtype || published == ask.wire {
            return Ok((views, dtype));
        }
        Ok((pack(&self.worker, views, (published, false), &Scratch::default()).await?.0, published))
    }

    async fn elements(&self, memory: &Memory, ask: &Ask) -> Result<Elements> {
        let (views, dtype) = self.views(memory, ask).await?;
        Elements::source(views, dtype)?.on_host(&self.worker).await
    }

    async fn digest(&self, memory: &Memory, ask: &Ask) -> Result<Digest> {
        let key = (digest_of(ask.pieces.as_bytes()), ask.wire);
        if let Some(known) = self.digests.lock().get(&key) {
            return Ok(*known);
        }
        let digest = self.elements(memory, ask).await?.digest(&self.worker, ask.wire).await?;
        let mut digests = self.digests.lock();
        if digests.len() < MAX_DIGESTS {
            digests.insert(key, digest);
        }
        Ok(digest)
    }

    async fn delta(&self, memory: &Memory, ask: &Ask, base: u64) -> Result<Answer> {
        let versions = self.bases.as_ref().and_then(Weak::upgrade);
        let base = versions.and_then(|all| all.lock().iter().find(|it| it.number == base).cloned());
        let Some(base) = base else { return Ok(Answer::default()) };
        let Ok(old) = base.memory.try_read() else { return Ok(Answer::default()) };
        let new = self.elements(memory, ask).await?;
        let before = base.elements(&old, ask).await.ok().filter(|it| it.count() == new.count());
        let Some((bytes, digest)) = before.and_then(|it| delta::encode(&it, &new, ask.wire)) else {
            return Ok(Answer::default());
        };
        let tensors = vec![Tensor::from_vec(&[bytes.len()], bytes)?];
        Ok(Answer { tensors, digest: Some(digest), is_miss: false })
    }
}

#[async_trait]
impl Store for Version {
    async fn answer(
        &self,
        ask: &Ask,
        scratch: &Scratch,
    ) -> Result<(Answer, Option<OwnedSemaphorePermit>)> {
        let memory = self.memory.read().await;
        Ok(match ask.kind {
            Kind::Whole => {
                let (views, _) = self.views(&memory, ask).await?;
                let (tensors, permit) =
                    pack(&self.worker, views, (ask.wire, ask.is_flat), scratch).await?;
                (Answer { tensors, ..Answer::default() }, permit)
            }
            Kind::Digest => (
                Answer { digest: Some(self.digest(&memory, ask).await?), ..Answer::default() },
                None,
            ),
            Kind::Delta(base) => (self.delta(&memory, ask, base).await?, None),
        })
    }
}
