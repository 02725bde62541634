//! A caller's `out`: making way for a value, getting that back out, and erasing one that failed.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::{
    DType, Error, Region, Result, Tensor, Value,
    engine::Engine,
    park::block_on,
    protocol::{Backup, Written},
    transport::offer_core,
    value::{Claimed, Conflict, Form, Landing, SourceId},
};

const UNSEEN_AFTER: Duration = Duration::from_millis(20);
const ERASE_STEP: usize = 256 << 10;

/// Values that have landed with nobody waiting, each with when it is to be summed. One task sees to
/// all of them, since starting one wakes a thread.
#[derive(Clone, Default)]
pub struct UnseenValues(Arc<Mutex<VecDeque<TimedLanding>>>);

type TimedLanding = (Instant, Weak<Landing>);

impl UnseenValues {
    /// Runs until none is left.
    async fn watch(self) {
        let mut next = self.0.lock().front().cloned();
        while let Some((due, landing)) = next {
            if landing.strong_count() > 0 {
                tokio::time::sleep_until(due.into()).await;
            }
            if landing.strong_count() > 0 {
                tokio::spawn(Landing::watch(landing, tokio::task::yield_now));
            }
            // While values keep coming, this stays asleep for most of the time.
            if self.0.lock().len() == 1 {
                tokio::time::sleep_until(due.into()).await;
            }
            let mut waiting = self.0.lock();
            waiting.pop_front();
            next = waiting.front().cloned();
        }
    }
}

impl Engine {
    /// Ends once `landing` may write to its `out`. See [`Landing::begin`].
    pub(in crate::engine) async fn make_way(
        &self,
        landing: &Arc<Landing>,
        origin: Option<SourceId>,
    ) -> Result<()> {
        while let Some(conflict) = landing.begin(origin)? {
            match conflict {
                Conflict::Writer(written) => written.done().await,
                Conflict::Unseen(other) if other.has_room() => {
                    let copy = self.duplicate(&other.out, &other.form).await;
                    other.save(|| copy.ok());
                }
                Conflict::Unseen(other) => other.save(|| None),
            }
        }
        Ok(())
    }

    /// Has the value of a receive that has ended summed, unless its result is soon taken.
    pub(in crate::engine) fn watch_unseen(&self, landing: Weak<Landing>) {
        let mut waiting = self.unseen.0.lock();
        waiting.push_back((Instant::now() + UNSEEN_AFTER, landing));
        if waiting.len() == 1 {
            self.bulk.spawn(self.unseen.clone().watch());
        }
    }

    /// A copy of `value` in host memory.
    async fn duplicate(&self, value: &Value, form: &Form) -> Result<Value> {
        let copy = form.zeros()?;
        let src = Region::fenced(Claimed::source(form.ties.distinct(value))?, Default::default()).0;
        let dst = Claimed::destination(form.ties.distinct(&copy))?;
        let (dst, fence) = Region::fenced(dst, Default::default());
        self.config.copies.copy(src, dst, Default::default()).await?;
        let _ = fence.await;
        Ok(copy)
    }

    /// The value of a dropped receive, in memory of its own. It blocks while that is copied.
    pub(in crate::engine) fn recover(
        self: &Arc<Self>,
        value: Value,
        backup: Option<Backup>,
    ) -> Result<Value> {
        let duplicate = |form: Arc<Form>| {
            let (engine, value) = (self.clone(), value.clone());
            let (source, copy) = (Claimed::source(form.ties.distinct(&value))?, form.zeros()?);
            // A bulk thread may be the one that drops the receive, and must not wait for another.
            if source.on_host() {
                Claimed::destination(form.ties.distinct(&copy))?.copy_from(&source);
                return Ok(copy);
            }
            let copied = self.bulk.spawn(async move { engine.duplicate(&value, &form).await });
            block_on(copied).map_err(|_| Error::unavailable("the worker has closed"))?
        };
        match backup {
            Some(Backup::Copy(copy)) => Ok(copy),
            Some(Backup::Bytes(bytes)) => Form::of(&value).with_bytes(&bytes),
            Some(Backup::Landing(landing)) => {
                let on_device =
                    landing.is_unsaved() && value.tensors().any(|it| !it.device().is_host());
                let copy = on_device.then(|| duplicate(landing.form.clone())).transpose()?;
                landing.save(|| copy.or_else(|| landing.copy_on_host()));
                landing.saved()
            }
            None => duplicate(Arc::new(Form::of(&value))),
        }
    }

    /// Carries out [`Job::Erase`](crate::protocol::Job::Erase).
    pub(in crate::engine) async fn erase(&self, written: Vec<Written>) {
        for (value, len) in written {
            if let Err(error) = self.fill_with_zeros(value, len).await {
                tracing::warn!(target: "tensorlane", %error, "cannot erase what a failed receive wrote");
            }
        }
    }

    async fn fill_with_zeros(&self, value: Value, len: usize) -> Result<()> {
        static ZEROS: [u8; ERASE_STEP] = [0; ERASE_STEP];
        let zeros = Claimed::source(Tensor::zeros(DType::U8, &[ERASE_STEP])?.into())?;
        let zeros = Region::fenced(zeros, Default::default()).0;
        let (all, fence) = Region::fenced(Claimed::destination(value)?, Default::default());
        let mut filled = Ok(());
        for (_, piece) in { all }.slice(0..len).chunks(ERASE_STEP) {
            if piece.is_host() {
                piece.copy_from(&ZEROS[..piece.len()]);
            } else {
                filled = self
                    .config
                    .copies
                    .copy(zeros.slice(0..piece.len()), piece, Default::default())
                    .await;
            }
            if filled.is_err() {
                break;
            }
            offer_core();
            tokio::task::yield_now().await;
        }
        let _ = fence.await;
        filled
    }
}
