//! What a reader has of one version, and its answers to other readers.
//!
//! Whole chunks are served from the user's own tensors, which may change at any time. So whoever
//! takes one checks it against a digest that a trainer has made.

use std::{
    collections::VecDeque,
    sync::{Arc, OnceLock},
};

use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit};
use transport_core::{Error, Result, Tensor, Worker, async_trait};

use crate::{
    bytes::Digest,
    plan::Plan,
    wire::{Answer, Ask, Kind, Scratch, Store, pack},
};

/// The latest deltas are kept for other readers, up to this many bytes.
const MAX_KEPT_DELTAS: usize = 32 << 20;

pub struct Holding {
    worker: Worker,
    pub plan: Arc<Plan>,
    pub tensors: Arc<[Tensor]>,
    /// The version that its deltas start from.
    pub base: Option<u64>,
    /// Set for each chunk once it is in `tensors`, with its digest if that is known.
    arrived: Vec<OnceLock<Option<Digest>>>,
    changed: Notify,
    deltas: Mutex<Deltas>,
}

#[derive(Default)]
struct Deltas {
    /// By chunk, oldest first.
    kept: VecDeque<(usize, Answer)>,
    bytes: usize,
}

impl Holding {
    pub fn new(
        worker: &Worker,
        plan: Arc<Plan>,
        tensors: Arc<[Tensor]>,
        base: Option<u64>,
    ) -> Self {
        let arrived = plan.chunks.iter().map(|_| OnceLock::new()).collect();
        let (changed, deltas) = Default::default();
        Self { worker: worker.clone(), plan, tensors, base, arrived, changed, deltas }
    }

    pub fn note_arrived(&self, index: usize, digest: Option<Digest>) {
        let _ = self.arrived[index].set(digest);
        self.changed.notify_waiters();
    }

    /// How many chunks have arrived.
    pub fn count(&self) -> usize {
        self.arrived.iter().filter_map(OnceLock::get).count()
    }

    /// Keeps the answer to a request for a delta, even one that says that there is none.
    pub fn keep_delta(&self, index: usize, answer: Answer) {
        let mut deltas = self.deltas.lock();
        deltas.bytes += answer.nbytes();
        deltas.kept.push_back((index, answer));
        while deltas.bytes > MAX_KEPT_DELTAS {
            deltas.bytes -= deltas.kept.pop_front().map_or(0, |it| it.1.nbytes());
        }
        drop(deltas);
        self.changed.notify_waiters();
    }

    fn delta(&self, index: usize) -> Option<Answer> {
        self.deltas.lock().kept.iter().rfind(|it| it.0 == index).map(|it| it.1.clone())
    }
}

#[async_trait]
impl Store for Holding {
    async fn ready(&self, ask: &Ask) -> Result<()> {
        let unknown = || Error::protocol("it asked for a chunk that the plan does not have");
        let arrived = self.arrived.get(ask.index).ok_or_else(unknown)?;
        loop {
            let changed = self.changed.notified();
            // A delta goes on before it has been applied here.
            if arrived.get().is_some() || ask.kind != Kind::Whole && self.delta(ask.index).is_some()
            {
                return Ok(());
            }
            changed.await;
        }
    }

    async fn answer(
        &self,
        ask: &Ask,
        scratch: &Scratch,
    ) -> Result<(Answer, Option<OwnedSemaphorePermit>)> {
        let chunk = &self.plan.chunks[ask.index];
        if ask.kind != Kind::Whole {
            let delta =
                self.delta(ask.index).filter(|_| self.base.map(Kind::Delta) == Some(ask.kind));
            return Ok((delta.unwrap_or(Answer { is_miss: true, ..Answer::default() }), None));
        }
        let views = chunk.local.views(&self.tensors)?;
        let (tensors, permit) =
            pack(&self.worker, views, (chunk.wire, ask.is_flat), scratch).await?;
        let digest = self.arrived[ask.index].get().copied().flatten();
        Ok((Answer { tensors, digest, is_miss: false }, permit))
    }
}
