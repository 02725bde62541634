//! Keeps several chunks of an update under way, and spends one now and then on a trial of another source.

use std::{pin::pin, sync::Arc, time::Duration};

use futures::{
    FutureExt,
    future::{FusedFuture, OptionFuture, join},
};
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinSet,
    time::{Instant, sleep},
};
use transport_core::{Code, Error, Result};

use super::{
    Fetcher,
    pace::{PERIOD, Trial},
};
use crate::{
    task::{Stop, joined},
    wire::RELAY_WINDOW,
};

/// The chunks that are asked of each trainer rank at a time, and the bounds for all together.
const WINDOW_PER_RANK: usize = 2;
const MIN_WINDOW: usize = 8;
const MAX_WINDOW: usize = 256;

/// Takes the time of a trial's chunk, and is dropped if the other source loses.
type Won = oneshot::Sender<Duration>;

/// Fetches every chunk. After an error it sets `stop`, and ends once nothing is under way.
pub async fn fetch_all(transfer: &Arc<impl Fetcher>, stop: &Stop) -> Result<()> {
    let (mut waiting, mut running) = (0..transfer.chunk_count(), JoinSet::new());
    let (trials, mut asked) = mpsc::unbounded_channel();
    let mut watch = pin!(replace_slow_relays(&**transfer, &trials).fuse());
    loop {
        let is_relayed = !watch.is_terminated();
        let for_ranks =
            (WINDOW_PER_RANK * transfer.sources().rank_count()).clamp(MIN_WINDOW, MAX_WINDOW);
        let room = if is_relayed { RELAY_WINDOW } else { for_ranks }.saturating_sub(running.len());
        for index in waiting.by_ref().take(if stop.check().is_ok() { room } else { 0 }) {
            let (transfer, stop) = (transfer.clone(), stop.clone());
            running.spawn(async move { transfer.fetch(index, &stop).await });
        }
        tokio::select! {
            biased;
            fetched = running.join_next() => match OptionFuture::from(fetched.map(joined)).await {
                None => return stop.check(),
                Some(Ok(())) => {}
                Some(Err(error)) => _ = stop.set(error),
            },
            Some((Trial { per_chunk, limit }, won)) = asked.recv() => {
                // Otherwise the update ends before the verdict.
                if per_chunk * waiting.len() as u32 > PERIOD && let Some(index) = waiting.next() {
                    running.spawn(trial(transfer.clone(), index, (limit, won), stop.clone()));
                }
            }
            () = &mut watch, if stop.check().is_ok() => {}
        }
    }
}

/// Judges each relay by its own chunks, until the update takes from the trainers. It is safe to drop.
async fn replace_slow_relays(
    transfer: &impl Fetcher,
    trials: &mpsc::UnboundedSender<(Trial, Won)>,
) {
    let sources = transfer.sources();
    let trial = |trial| {
        let (won, took) = oneshot::channel();
        let _ = trials.send((trial, won));
        took.map(Result::ok)
    };
    while let Some(relay) = sources.relay().await {
        let slow = || {
            sources.report(transfer.held());
            sources.replace_slow(&relay)
        };
        let reports = async {
            loop {
                sleep(PERIOD / 2).await;
                sources.report(transfer.held());
            }
        };
        relay.replaced.run_until_cancelled(join(relay.pace.watch(trial, slow), reports)).await;
    }
}

/// Fetches a chunk from another source. If that takes longer than `limit`, the relay is asked after all.
async fn trial(
    transfer: Arc<impl Fetcher>,
    index: usize,
    (limit, won): (Duration, Won),
    stop: Stop,
) -> Result<()> {
    if transfer.is_here(index, &stop).await? {
        return Ok(());
    }
    let sources = transfer.sources();
    let other = async {
        let other = sources.alternative().await?;
        if other.is_none() {
            sources.rank(transfer.owner(index)).await?;
        }
        Ok(other)
    };
    if let Ok(other) = stop.unless(other).await {
        let (lost, began) = (Stop::default(), Instant::now());
        let ends =
            stop.unless(sleep(limit).map(Ok)).map(|_| Error::new(Code::Cancelled, "it lost"));
        if lost.set_on(ends, transfer.fetch_from(other.as_ref(), index, &lost)).await.is_ok() {
            if lost.check().is_ok() {
                let _ = won.send(began.elapsed());
            }
            return Ok(());
        }
    }
    drop(won);
    transfer.fetch(index, &stop).await
}
