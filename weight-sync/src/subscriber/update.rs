//! One update: from finding its version to a whole `out`.

use std::{
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::{
    FutureExt,
    future::{OptionFuture, join},
};
use tokio::time::{Instant, sleep};
use transport_core::{Code, Completion, Error, Result};

use super::{Shared, holding::Holding, transfer::Transfer, want};
use crate::{
    Progress, State,
    bytes::{Digest, Elements},
    layout::Layout,
    plan::{Check, Plan, Wanted},
    relay::{Relaying, Sources, fetch_all},
    root::{Call, Client, Detail, Found, Group},
    task::{Stop, blocking},
};

/// How often an update to the newest version starts over because that has been retired under it.
const MAX_RESTARTS: usize = 4;

const MIXED: &str = "`out` is mixed";

/// Whether a failed [`update`](super::Subscriber::update) may have written to its `out`.
pub fn is_mixed(error: &Error) -> bool {
    error.message().starts_with(MIXED)
}

/// What lasts from one update to the next.
#[derive(Default)]
pub struct Turn {
    /// The last plan, with the run, the layout and the `out` that it is for.
    plan: Option<((u64, Digest, Digest), Arc<Plan>)>,
    /// The run, the plan and the version of the last update that succeeded.
    filled: Option<(u64, Digest, u64)>,
}

pub async fn run(
    shared: &Arc<Shared>,
    (out, marks): (State, Completion),
    (version, timeout): (Option<u64>, Option<Duration>),
    stop: &Stop,
) -> Result<u64> {
    let began = Instant::now();
    let left = || timeout.map(|it| it.saturating_sub(began.elapsed()));
    let deadline = || async {
        match left() {
            Some(left) => sleep(left).await,
            None => pending().await,
        }
        let message = format!("the update did not end within {:?}", timeout.unwrap_or_default());
        Error::new(Code::DeadlineExceeded, message)
    };
    let ready = async {
        tokio::select! {
            biased;
            (marked, turn) = join(marks, shared.turn.lock()) => marked.map(|()| turn),
            late = deadline() => Err(late),
        }
    };
    let mut turn = stop.unless(ready).await?;
    shared.progress.lock().take();
    let wanted = Arc::new(blocking(|| Wanted::new(out)).await?);
    let mut update = Update { shared, turn: &mut turn, wanted, has_written: Arc::default() };

    let mut restarts = 0;
    let outcome = loop {
        let find = shared.finder.find_layout(want(version), Detail::Update, left());
        let found = match stop.unless(find).await {
            Ok(found) => found,
            Err(error) => break Err(error),
        };
        // An attempt has a stop of its own, which its first error sets.
        let attempt = Stop::default();
        let ends = stop.unless(deadline().map(Ok)).map(|(Ok(reason) | Err(reason))| reason);
        match attempt.set_on(ends, update.attempt(found, &attempt)).await {
            Err(error) if error.code() == Code::NotFound && version.is_none() => {
                if restarts == MAX_RESTARTS {
                    break Err(
                        error.context("the trainer retires versions faster than they are read")
                    );
                }
                restarts += 1;
            }
            outcome => break outcome,
        }
    };
    outcome.map_err(|error| match update.has_written.load(Relaxed) {
        true => error.context(MIXED).with_remedy("the next update mends it"),
        false => error,
    })
}

struct Update<'a> {
    shared: &'a Arc<Shared>,
    turn: &'a mut Turn,
    wanted: Arc<Wanted>,
    has_written: Arc<AtomicBool>,
}

impl Update<'_> {
    async fn attempt(
        &mut self,
        (root, found, layout): (Arc<Client>, Found, Arc<Layout>),
        stop: &Stop,
    ) -> Result<u64> {
        let (version, departed) = (found.version, Stop::default());
        // While these two run, the trainers keep the version for us.
        let watch = root
            .call(Call::Watch(found.departures))
            .map(|it| it.map_err(|error| departed.set(error)));
        let filled = tokio::select! {
            biased;
            (_, never) = join(watch, root.send_heartbeats()) => never,
            filled = self.fill((&root, found, layout), departed.clone(), stop) => filled,
        };
        let relaying = self.shared.relaying.as_ref();
        match filled {
            Ok(plan) => self.turn.filled = Some((root.run(), plan, version)),
            Err(error) => {
                OptionFuture::from(relaying.map(Relaying::abandon)).await;
                return Err(error.context(format_args!("version {version}")));
            }
        }
        relaying.into_iter().for_each(Relaying::complete);
        self.shared.finder.note_returned(&root, version, true);
        Ok(version)
    }

    /// Returns the id of the plan.
    async fn fill(
        &mut self,
        (root, found, layout): (&Arc<Client>, Found, Arc<Layout>),
        departed: Stop,
        stop: &Stop,
    ) -> Result<Digest> {
        let (shared, Found { version, layout_id, ranks, bases, .. }) = (self.shared, found);
        let is_near = ranks.iter().all(|rank| rank.host == shared.channels.host());
        let plan = stop.unless(self.plan(root.run(), (layout_id, layout), is_near)).await?;
        let tensors = self.wanted.tensors().clone();
        let filled = self.turn.filled.filter(|it| (it.0, it.1) == (root.run(), plan.id));
        let base = filled.map(|it| it.2).filter(|it| bases.contains(it));
        let holding = Arc::new(Holding::new(&shared.worker, plan.clone(), tensors.clone(), base));

        let group = Group { version, plan: plan.id, base };
        let relay = match &shared.relaying {
            Some(relaying) => relaying.begin(root, group, holding.clone(), stop).await?,
            None => None,
        };

        let fetched = plan.chunks.iter().map(|it| it.local_bytes());
        let total =
            fetched.chain(plan.copies.iter().map(|it| tensors[it.1].nbytes())).sum::<usize>();
        *shared.progress.lock() = Some(Progress { version, done: 0, total: total as u64 });
        let own = (shared.peers.clone(), shared.meter.clone());
        let sources = Sources::new(own, (root.clone(), departed), (version, ranks), relay);
        let transfer =
            Arc::new(Transfer::new(shared.clone(), holding, sources, self.has_written.clone()));
        fetch_all(&transfer, stop).await?;

        for &(from, to) in &plan.copies {
            stop.check()?;
            let (from, to, dtype) =
                (tensors[from].clone(), tensors[to].clone(), tensors[to].dtype());
            let (nbytes, to) = (to.nbytes(), Elements::destination(vec![to], dtype)?);
            Elements::source(vec![from], dtype)?.copy_to(&shared.worker, &to).await?;
            transfer.note_filled(nbytes, 0);
        }
        for check in &plan.checks {
            check_tie(&transfer, check, stop).await?;
        }
        Ok(plan.id)
    }

    /// It is safe to drop.
    async fn plan(
        &mut self,
        run: u64,
        (layout_id, layout): (Digest, Arc<Layout>),
        is_near: bool,
    ) -> Result<Arc<Plan>> {
        let key = (run, layout_id, self.wanted.signature());
        if let Some((_, plan)) = self.turn.plan.as_ref().filter(|it| it.0 == key) {
            return Ok(plan.clone());
        }
        let (wanted, began) = (self.wanted.clone(), Instant::now());
        let plan = blocking(move || Plan::new((layout_id, &layout), &wanted, is_near));
        let plan = Arc::new(plan.await?);
        self.shared
            .meter
            .count(|it| (it.plans, it.planning) = (it.plans + 1, it.planning + began.elapsed()));
        Ok(self.turn.plan.insert((key, plan)).1.clone())
    }
}

async fn check_tie(
    transfer: &Transfer,
    Check { names, chunks }: &Check,
    stop: &Stop,
) -> Result<()> {
    for chunk in chunks {
        let ours =
            Elements::source(chunk.local.views(&transfer.holding.tensors)?, chunk.local_dtype)?;
        let ours = ours.digest(&transfer.shared.worker, chunk.wire).await?;
        if transfer.digest_at_owner(chunk, stop).await? != Some(ours) {
            let [first, second] = names;
            return Err(Error::invalid(format!(
                "the tensors {first:?} and {second:?} share memory in `out`, but differ at the trainer"
            )));
        }
    }
    Ok(())
}
