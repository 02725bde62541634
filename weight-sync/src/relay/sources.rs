//! Whom an update takes its chunks from: a relay for as long as one serves, and else the trainers.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use hashbrown::HashSet;
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;
use transport_core::{Code, Error, PendingKey, Result, WorkerName};

use super::{Source, pace::Pace};
use crate::{
    counters::Meter,
    root::{Call, Client, Notice, Relay},
    task::Stop,
    wire::{Answer, Channels, Contact, Link, PREFIX, STALL_LIMIT},
};

const RETRY: Duration = Duration::from_millis(50);

/// The peers that a subscriber gives its worker.
#[derive(Clone)]
pub struct Peers {
    channels: Channels,
    root: WorkerName,
    added: Arc<Mutex<HashSet<String>>>,
}

impl Peers {
    pub fn new(channels: &Channels, root: &WorkerName) -> Self {
        Self { channels: channels.clone(), root: root.clone(), added: Arc::default() }
    }

    async fn open(&self, server: &Contact, topic: u64, patience: Duration) -> Result<Link> {
        // The user's way to the root may be the only one that works.
        if server.worker != self.root.to_string() && server.introduce(&self.channels)? {
            self.added.lock().insert(server.worker.clone());
        }
        Link::open(&self.channels, (server, topic), patience).await
    }

    /// Keeps the worker from dialling a relay for ever, unless the user has business with it.
    fn forget(&self, lost: &Contact) {
        let is_its = |peer: &WorkerName| peer.to_string() == lost.worker;
        let is_users =
            |it: &PendingKey| it.peer.as_ref().is_some_and(is_its) && !it.name.starts_with(PREFIX);
        let worker = self.channels.worker();
        if !worker.pending().iter().any(is_users) && self.added.lock().remove(&lost.worker) {
            let _ = worker.remove_peer(&lost.worker);
        }
    }
}

pub struct Sources {
    peers: Peers,
    root: Arc<Client>,
    meter: Arc<Meter>,
    version: u64,
    ranks: Vec<(Contact, OnceCell<Link>)>,
    /// Set when the root has lost a rank, or is lost itself.
    departed: Stop,
    relay: tokio::sync::Mutex<Current>,
}

enum Current {
    Unopened(Relay),
    Open(Arc<RelayLink>),
    /// The relay with this ticket has failed, and the root is yet to be asked for another.
    Failed(u64),
    Trainers,
}

pub struct RelayLink {
    pub link: Link,
    pub pace: Pace,
    /// Cancelled once the update has given it up.
    pub replaced: CancellationToken,
    relay: Relay,
}

impl From<Option<Relay>> for Current {
    fn from(relay: Option<Relay>) -> Self {
        relay.map_or(Self::Trainers, Self::Unopened)
    }
}

/// All its methods are safe to drop.
impl Sources {
    pub fn new(
        (peers, meter): (Peers, Arc<Meter>),
        (root, departed): (Arc<Client>, Stop),
        (version, ranks): (u64, Vec<Contact>),
        relay: Option<Relay>,
    ) -> Self {
        let ranks = ranks.into_iter().map(|contact| (contact, OnceCell::new())).collect();
        let relay = Current::from(relay).into();
        Self { peers, root, meter, version, ranks, departed, relay }
    }

    pub fn rank_count(&self) -> usize {
        self.ranks.len()
    }

    pub async fn rank(&self, rank: u32) -> Result<&Link> {
        let unknown = || Error::protocol("the layout has a rank that the root does not");
        let (contact, link) = self.ranks.get(rank as usize).ok_or_else(unknown)?;
        let settings = self.peers.channels.worker().settings();
        let open = || async {
            let began = Instant::now();
            // The root has it as live, so a failure comes from a run before, or a departure is to follow.
            loop {
                match self
                    .peers
                    .open(contact, self.version, settings.connect_limit.max(settings.silence_limit))
                    .await
                {
                    Err(error)
                        if error.code() == Code::Unavailable
                            && began.elapsed() < settings.connect_limit =>
                    {
                        tokio::time::sleep(RETRY).await;
                    }
                    opened => return opened,
                }
            }
        };
        link.get_or_try_init(|| self.departed.unless(open())).await
    }

    /// The relay to ask now. `None` is the trainers.
    pub async fn relay(&self) -> Option<Arc<RelayLink>> {
        let mut current = self.relay.lock().await;
        loop {
            *current = match &*current {
                Current::Open(open) => return Some(open.clone()),
                Current::Trainers => return None,
                &Current::Failed(ticket) => self
                    .root
                    .source(Call::Replace { ticket, is_slow: false })
                    .await
                    .ok()
                    .flatten()
                    .into(),
                Current::Unopened(relay) => match self.open(relay).await {
                    Ok(open) => Current::Open(open),
                    Err(error) => self.failed(relay, &error),
                },
            };
        }
    }

    async fn open(&self, relay: &Relay) -> Result<Arc<RelayLink>> {
        let link = self.peers.open(&relay.contact, relay.topic, STALL_LIMIT).await?;
        let (pace, replaced) = Default::default();
        Ok(Arc::new(RelayLink { link, pace, replaced, relay: relay.clone() }))
    }

    fn failed(&self, relay: &Relay, error: &Error) -> Current {
        let (name, cause) = (&relay.contact.worker, error.message());
        tracing::info!(target: "tensorlane", "the relay {name} is being replaced: {cause}");
        self.meter.count(|it| it.relays_replaced += 1);
        if error.code() == Code::Unavailable {
            self.peers.forget(&relay.contact);
        }
        Current::Failed(relay.ticket)
    }

    /// Gives up `old` for all chunks, unless that has been done.
    pub async fn replace(&self, old: &Arc<RelayLink>, error: Error) {
        let (error, mut current) = (old.link.fail(error), self.relay.lock().await);
        if matches!(&*current, Current::Open(open) if Arc::ptr_eq(open, old)) {
            *current = self.failed(&old.relay, &error);
            old.replaced.cancel();
        }
    }

    pub fn count(&self, source: Source<'_>, answer: &Answer) {
        self.meter.count(|it| match source {
            Some(_) => it.from_relays += answer.nbytes() as u64,
            None => it.from_trainers += answer.nbytes() as u64,
        });
    }

    /// Tells the root how many chunks have come, from which it sees where a chain is slow.
    pub fn report(&self, chunks: usize) {
        self.root.notify(Notice::Holds(chunks));
    }

    /// Gives up `old` for being slow, if the root agrees.
    pub async fn replace_slow(&self, old: &Arc<RelayLink>) {
        let (ticket, mut current) = (old.relay.ticket, self.relay.lock().await);
        if matches!(&*current, Current::Open(open) if Arc::ptr_eq(open, old))
            && let Ok(next) = self.root.source(Call::Replace { ticket, is_slow: true }).await
            && next.as_ref() != Some(&old.relay)
        {
            self.failed(
                &old.relay,
                &old.link.fail(Error::new(Code::DeadlineExceeded, "it is slow")),
            );
            *current = next.into();
            old.replaced.cancel();
        }
    }

    /// Some other source, to compare the relay with. `None` is the trainers.
    pub async fn alternative(&self) -> Result<Option<Arc<RelayLink>>> {
        match self.root.source(Call::Alternative).await? {
            Some(relay) => self.open(&relay).await.map(Some),
            None => Ok(None),
        }
    }
}
