//! A rank's standing with the root: joining it, again after a restart, and announcing versions.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;
use transport_core::{Code, DeviceId, Error, Result, WorkerName};

use super::PublisherOptions;
use crate::{
    layout::Layout,
    root::{Call, Client, Joiner, Notice},
    wire::{Channels, Contact, STALL_LIMIT, is_transient},
};

const RETRY: Duration = Duration::from_millis(100);

/// What a rank joins as.
pub struct Seat {
    pub root: WorkerName,
    pub name: String,
    pub options: PublisherOptions,
    pub contact: Contact,
    pub made: Instant,
}

pub struct Membership {
    state: watch::Sender<State>,
    root: WorkerName,
    connect_limit: Duration,
    task: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct State {
    standing: Standing,
    /// The versions that the root has, or is to be told of.
    held: BTreeMap<u64, Held>,
}

#[derive(Default)]
enum Standing {
    #[default]
    Connecting,
    /// The root's worker is up, and has no publisher of rank 0 yet.
    Early,
    Joined(Arc<Client>),
    /// The last attempt has failed, and there will be another.
    Failed(Error),
    /// There will be no more attempts.
    Out(Error),
}

struct Held {
    layout: Arc<Layout>,
    /// The root's answer to its announcement.
    verdict: Option<Result<()>>,
}

impl Membership {
    pub fn start(channels: &Channels, seat: Seat) -> Self {
        let worker = channels.worker();
        let (state, root) = (watch::Sender::new(State::default()), seat.root.clone());
        let task = worker.runtime().spawn(maintain(channels.clone(), seat, state.clone()));
        let connect_limit = worker.settings().connect_limit;
        Self { state, root, connect_limit, task: AbortOnDropHandle::new(task) }
    }

    /// Stops at once. The result tells the root that this is on purpose.
    pub fn leave(&self) -> impl Future<Output = ()> + use<> {
        self.task.abort();
        let mut last = Standing::Out(super::closed());
        self.state.send_modify(|it| std::mem::swap(&mut it.standing, &mut last));
        async move {
            if let Standing::Joined(root) = last {
                let _ = timeout(STALL_LIMIT, root.call(Call::Leave)).await;
            }
        }
    }

    pub fn check(&self) -> Result<()> {
        match &self.state.borrow().standing {
            Standing::Out(error) => Err(error.clone()),
            _ => Ok(()),
        }
    }

    /// Returns the root's verdict. If rank 0 has no publisher yet, it is told later. It is safe to drop.
    ///
    /// # Errors
    /// If the root has not been told.
    pub async fn announce(&self, version: u64, layout: Arc<Layout>) -> Result<Result<()>> {
        self.state.send_modify(|it| _ = it.held.insert(version, Held { layout, verdict: None }));
        let outcome =
            |state: &State| match (state.held.get(&version).map(|it| &it.verdict), &state.standing)
            {
                (Some(Some(verdict)), _) => Some(Ok(verdict.clone())),
                // It has gone with the run that it was announced in.
                (None, _) | (_, Standing::Early) => Some(Ok(Ok(()))),
                (_, Standing::Out(error)) => Some(Err(error.clone())),
                (_, Standing::Failed(error)) if !is_transient(error) => Some(Err(error.clone())),
                _ => None,
            };
        let (mut changes, deadline) = (self.state.subscribe(), Instant::now() + self.connect_limit);
        loop {
            let failure = {
                let state = changes.borrow_and_update();
                match (outcome(&state), &state.standing) {
                    (Some(outcome), _) => return outcome,
                    (None, Standing::Failed(error)) => Some(error.clone()),
                    _ => None,
                }
            };
            match failure {
                Some(error) if deadline <= Instant::now() => {
                    return Err(error.context(format_args!("cannot reach the root {}", self.root)));
                }
                // Each attempt ends within the worker's limits, and each failure is a change.
                _ => _ = changes.changed().await,
            }
        }
    }

    /// Hides a version at once. The result ends when no live reader is updating to it.
    pub fn retire(&self, version: u64) -> impl Future<Output = ()> + use<> {
        let mut root = None;
        self.state.send_modify(|state| {
            if let (Some(_), Standing::Joined(client)) =
                (state.held.remove(&version), &state.standing)
            {
                client.notify(Notice::Retired(version));
                root = Some(client.clone());
            }
        });
        async move {
            if let Some(root) = root {
                let _ = root.call(Call::Unread(version)).await;
            }
        }
    }
}

async fn maintain(channels: Channels, seat: Seat, state: watch::Sender<State>) {
    let set = |standing| {
        state.send_modify(|it| {
            if !matches!(it.standing, Standing::Out(_)) {
                it.standing = standing;
            }
        });
    };
    let (mut run, mut belongs) = (None, false);
    loop {
        let session = async {
            let root = connect(&channels, &seat, || set(Standing::Early)).await?;
            if run.replace(root.run()) != Some(root.run()) {
                // A rank of the last run must not mix its versions into this one. Any other has
                // started early, and met the root of the run before.
                state.send_modify(|it| match std::mem::take(&mut belongs) {
                    true => it.held.retain(|_, it| it.verdict.is_none()),
                    false => it.held.values_mut().for_each(|it| it.verdict = None),
                });
            }
            let PublisherOptions { rank, size, delta, .. } = seat.options;
            let (contact, holds) =
                (seat.contact.clone(), state.borrow().held.keys().copied().collect());
            root.call(Call::Join(Joiner {
                rank,
                size,
                contact,
                delta,
                holds,
                age: seat.made.elapsed(),
            }))
            .await?;
            set(Standing::Joined(root.clone()));
            serve(&root, &state, &mut belongs).await
        };
        let Err(error) = session.await;
        if matches!(error.code(), Code::AlreadyExists | Code::FailedPrecondition | Code::Cancelled)
        {
            return set(Standing::Out(error));
        }
        let pause = if is_transient(&error) { RETRY } else { STALL_LIMIT };
        set(Standing::Failed(error));
        sleep(pause).await;
    }
}

async fn connect(channels: &Channels, seat: &Seat, is_early: impl Fn()) -> Result<Arc<Client>> {
    let Seat { root, name, options: PublisherOptions { rank, .. }, .. } = seat;
    channels.worker().route(root, &DeviceId::CPU, &DeviceId::CPU).await?;
    let mut connect = std::pin::pin!(Client::connect(channels, root, name));
    if let Ok(client) = timeout(STALL_LIMIT, &mut connect).await {
        return client;
    }
    if *rank > 0 {
        tracing::info!(target: "tensorlane", "rank {rank} waits for {root} to publish {name:?}");
        is_early();
    }
    connect.await
}

async fn serve(
    root: &Client,
    state: &watch::Sender<State>,
    belongs: &mut bool,
) -> Result<Infallible> {
    let watch = async {
        root.call(Call::Belongs).await?;
        *belongs = true;
        Err(root.lost().await)
    };
    tokio::select! {
        biased;
        ended = watch => ended,
        ended = announce_all(root, state) => ended,
    }
}

/// Announces each version in turn, until the root is lost.
async fn announce_all(root: &Client, state: &watch::Sender<State>) -> Result<Infallible> {
    let (mut changes, mut last) = (state.subscribe(), None);
    loop {
        let next = {
            let held = &changes.borrow_and_update().held;
            held.iter().find(|it| it.1.verdict.is_none()).map(|(&version, it)| {
                (version, it.layout.clone(), held.range(..=version).map(|it| *it.0).collect())
            })
        };
        let Some((version, layout, holds)) = next else {
            let _ = changes.changed().await;
            continue;
        };
        let is_new = last.replace(layout.clone()).is_none_or(|last| last != layout);
        let layout = is_new.then(|| Layout::clone(&layout));
        let verdict = root.call(Call::Announce { holds, layout }).await.map(drop);
        if root.is_lost() {
            return Err(root.lost().await);
        }
        state.send_modify(|it| {
            _ = it.held.entry(version).and_modify(|it| it.verdict = Some(verdict))
        });
    }
}
