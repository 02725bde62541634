//! Keeps several chunks of an update under way, and looks for a better source than a slow relay.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, future::OptionFuture};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};
use transport_core::{Code, Error, Result};

use super::{sources::RelayLink, transfer::Transfer};
use crate::task::{Stop, joined};

/// The chunks that are asked of a relay at a time, and at least of all trainer ranks together.
const WINDOW: usize = 8;
const WINDOW_PER_RANK: usize = 2;
const MAX_WINDOW: usize = 256;

/// The time before the first trial. Each that the relay wins doubles it, up to the most.
const FIRST_TRIAL: Duration = Duration::from_secs(1);
const MAX_TRIAL_PAUSE: Duration = Duration::from_secs(8);
/// Another source has to be this many times as fast.
const MARGIN: u32 = 4;

/// Fetches every chunk. After an error it sets `stop`, and ends once nothing is under way.
pub async fn fetch_all(transfer: &Arc<Transfer>, stop: &Stop) -> Result<()> {
    let (mut waiting, mut running) = (0..transfer.holding.plan.chunks.len(), JoinSet::new());
    let (mut pause, mut period_began, mut in_period) = (FIRST_TRIAL, Instant::now(), 0);
    let mut is_relayed = true;
    loop {
        is_relayed = is_relayed && transfer.sources.may_be_relayed();
        let for_ranks = (WINDOW_PER_RANK * transfer.sources.rank_count()).clamp(WINDOW, MAX_WINDOW);
        let room = if is_relayed { WINDOW } else { for_ranks }.saturating_sub(running.len());
        for index in waiting.by_ref().take(if stop.check().is_ok() { room } else { 0 }) {
            let (transfer, stop) = (transfer.clone(), stop.clone());
            running.spawn(async move { transfer.fetch(index, &stop).await.map(|()| false) });
        }
        tokio::select! {
            biased;
            fetched = running.join_next() => match OptionFuture::from(fetched.map(joined)).await {
                None => return stop.check(),
                Some(Ok(false)) => in_period += 1,
                Some(Ok(true)) => (pause, period_began, in_period) = (FIRST_TRIAL, Instant::now(), 0),
                Some(Err(error)) => _ = stop.set(error),
            },
            () = sleep_until(period_began + pause), if is_relayed && !waiting.is_empty() => {
                let per_chunk = period_began.elapsed() / in_period.max(1);
                if per_chunk * waiting.len() as u32 > FIRST_TRIAL && let Some(index) = waiting.next() {
                    running.spawn(trial(transfer.clone(), index, per_chunk / MARGIN, stop.clone()));
                }
                (pause, period_began, in_period) = (MAX_TRIAL_PAUSE.min(2 * pause), Instant::now(), 0);
            }
        }
    }
}

/// Fetches a chunk from another source. If that takes less than `limit`, the relay is replaced, which
/// the result says. Otherwise the relay is asked after all.
async fn trial(transfer: Arc<Transfer>, index: usize, limit: Duration, stop: Stop) -> Result<bool> {
    let sources = &transfer.sources;
    let contenders = async {
        let (Some(relay), Ok(other)) = (sources.relay().await, sources.alternative().await) else {
            return None;
        };
        if other.is_none() {
            sources.rank(transfer.holding.plan.chunks[index].owner).await.ok()?;
        }
        Some::<(Arc<RelayLink>, _)>((relay, other))
    };
    if let Some((relay, other)) = stop.unless(contenders.map(Ok)).await? {
        let lost = Stop::default();
        let ends =
            stop.unless(sleep(limit).map(Ok)).map(|_| Error::new(Code::Cancelled, "it lost"));
        if lost.set_on(ends, transfer.fetch_from(other.as_ref(), index, &lost)).await.is_ok() {
            let has_won = lost.check().is_ok();
            if has_won {
                stop.unless(sources.replace_slow(&relay).map(Ok)).await?;
            }
            return Ok(has_won);
        }
    }
    transfer.fetch(index, &stop).await.map(|()| false)
}
