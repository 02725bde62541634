//! A rank's standing with the root: joining it, again after a restart, and announcing versions.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;
use transport_core::{Code, DeviceId, Error, Result, Worker, WorkerName};

use super::PublisherOptions;
use crate::{
    layout::Layout,
    root::{Call, Client},
    wire::{Contact, STALL_LIMIT, is_transient},
};

const RETRY: Duration = Duration::from_millis(100);

/// What a rank joins as.
pub struct Seat {
    pub root: WorkerName,
    pub name: String,
    pub options: PublisherOptions,
    pub contact: Contact,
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
    pub fn start(worker: &Worker, seat: Seat) -> Self {
        let (state, root) = (watch::Sender::new(State::default()), seat.root.clone());
        let task = worker.runtime().spawn(maintain(worker.clone(), seat, state.clone()));
        let connect_limit = worker.settings().connect_limit;
        Self { state, root, connect_limit, task: AbortOnDropHandle::new(task) }
    }

    pub fn leave(&self) {
        self.task.abort();
        self.state.send_modify(|it| it.standing = Standing::Out(super::closed()));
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
                root = Some(client.clone());
            }
        });
        async move {
            if let Some(root) = root {
                let _ = root.call(Call::Retire(version)).await;
            }
        }
    }
}

async fn maintain(worker: Worker, seat: Seat, state: watch::Sender<State>) {
    let set = |standing| {
        state.send_modify(|it| {
            if !matches!(it.standing, Standing::Out(_)) {
                it.standing = standing;
            }
        });
    };
    loop {
        let error = match join(&worker, &seat, || set(Standing::Early)).await {
            Ok(root) => {
                set(Standing::Joined(root.clone()));
                let mut has_contributed = false;
                let Err(error) = serve(&root, &state, &mut has_contributed).await;
                // A rank that was part of that run must not mix its versions into the next. One that
                // was not has started early, and met the root of the run before.
                state.send_modify(|it| match has_contributed {
                    true => it.held.retain(|_, it| it.verdict.is_none()),
                    false => it.held.values_mut().for_each(|it| it.verdict = None),
                });
                error
            }
            Err(error) => error,
        };
        if matches!(error.code(), Code::AlreadyExists | Code::FailedPrecondition | Code::Cancelled)
        {
            return set(Standing::Out(error));
        }
        let pause = if is_transient(&error) { RETRY } else { STALL_LIMIT };
        set(Standing::Failed(error));
        sleep(pause).await;
    }
}

async fn join(worker: &Worker, seat: &Seat, is_early: impl Fn()) -> Result<Arc<Client>> {
    let Seat { root, name, options: PublisherOptions { rank, size, delta, .. }, contact } = seat;
    worker.route(root, &DeviceId::CPU, &DeviceId::CPU).await?;
    let mut connect = std::pin::pin!(Client::connect(worker, root, name));
    let client = match timeout(STALL_LIMIT, &mut connect).await {
        Ok(client) => client?,
        Err(_) if *rank == 0 => connect.await?,
        Err(_) => {
            tracing::info!(target: "tensorlane", "rank {rank} waits for {root} to publish {name:?}");
            is_early();
            connect.await?
        }
    };
    let (rank, size, delta, contact) = (*rank, *size, *delta, contact.clone());
    client.call(Call::Join { rank, size, contact, delta }).await.map(|_| client)
}

async fn serve(
    root: &Client,
    state: &watch::Sender<State>,
    has_contributed: &mut bool,
) -> Result<Infallible> {
    let contribute = async {
        root.call(Call::Contributed).await?;
        *has_contributed = true;
        Err(root.lost().await)
    };
    tokio::select! {
        biased;
        ended = contribute => ended,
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
