//! The side that takes the chunks, and passes them on.

use std::sync::Arc;

use bytes::Bytes;
use tokio::time::timeout;
use transport_core::{Error, Result, Worker, WorkerName};

use super::{
    Announcement, CHECK, CHUNKS, NAME, Replica,
    filling::Filling,
    store::{Digested, RelayStore},
};
use crate::{
    Counters, Task,
    counters::Meter,
    relay::{Peers, Relaying, Sources, fetch_all},
    root::{Call, Client, Group},
    task::Stop,
    wire::{Ask, Channels, Contact, Kind, Link, Server, from_value, peer_error},
};

/// One copy of what an [`Origin`](super::Origin) serves.
pub struct Download(Arc<Shared>);

struct Shared {
    channels: Channels,
    meter: Arc<Meter>,
    peers: Peers,
    root: Arc<Client>,
    origin: Contact,
    relaying: Option<Relaying>,
}

impl Download {
    /// Also returns the origin's description. Without `relay`, it neither serves other downloads nor
    /// takes from them.
    pub fn open(worker: &Worker, origin: &WorkerName, relay: bool) -> Task<(Self, Bytes)> {
        let (channels, origin) = (Channels::new(worker), origin.clone());
        let open = async move {
            let worker = channels.worker();
            let fetch = worker.fetch(&origin, &Announcement::name()).start()?.without_spin();
            let Announcement { server, description } =
                from_value(fetch.await.map_err(peer_error)?)?;
            let connect = Client::connect(&channels, &origin, NAME);
            let root =
                timeout(worker.settings().connect_limit, connect).await.map_err(|_| {
                    Error::unavailable("it has not answered within the connect limit")
                        .with_peer(&origin)
                })??;
            let meter = Arc::new(Meter::new(worker, NAME));
            let relaying = relay.then(|| Server::start(&channels, meter.clone())).transpose()?;
            let (peers, relaying) = (Peers::new(&channels, &origin), relaying.map(Relaying::new));
            let shared = Shared { channels, meter, peers, root, origin: server, relaying };
            Ok((Self(Arc::new(shared)), description))
        };
        Task::spawn(worker, |stop| async move { stop.unless(open).await })
    }

    /// Fails unless the original is still what was described.
    pub fn check(&self) -> Task<()> {
        self.call(|shared, stop| async move {
            let patience = shared.channels.worker().settings().silence_limit;
            let open = Link::open(&shared.channels, (&shared.origin, CHECK), patience);
            let link = stop.unless(open).await?;
            link.ask(Ask::by_index(Kind::Digest, 0), None, &stop).await.map(drop)
        })
    }

    /// Has `replica` keep every chunk. Other downloads read it until [`close`](Self::close).
    pub fn fill(&self, replica: Arc<dyn Replica>) -> Task<()> {
        self.call(|shared, stop| async move {
            let filled = tokio::select! {
                biased;
                never = shared.root.send_heartbeats() => never,
                filled = stop.set_on(shared.root.lost(), shared.fill(replica, &stop)) => filled,
            };
            match (&shared.relaying, &filled) {
                (Some(relaying), Ok(())) => relaying.complete(),
                (Some(relaying), Err(_)) => relaying.abandon().await,
                (None, _) => {}
            }
            filled
        })
    }

    /// Lets the downloads that take from this one finish, within the worker's `linger` time.
    pub fn close(self) -> Task<()> {
        let channels = self.0.channels.clone();
        Task::spawn(&channels.worker().clone(), |stop| async move {
            if let Some(relaying) = &self.0.relaying {
                relaying.end(channels.worker().settings().linger, &stop).await;
            }
            drop(self);
            channels.ended().await;
            Ok(())
        })
    }

    /// The totals so far. The origin counts as the trainer, and what was there already as saved.
    pub fn counters(&self) -> Counters {
        self.0.meter.read()
    }

    fn call<F>(&self, call: impl FnOnce(Arc<Shared>, Stop) -> F) -> Task<()>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        Task::spawn(self.0.channels.worker(), |stop| call(self.0.clone(), stop))
    }
}

impl Shared {
    async fn fill(&self, replica: Arc<dyn Replica>, stop: &Stop) -> Result<()> {
        let store = Arc::new(RelayStore::new(Digested::new(self.channels.worker(), replica)));
        let relay = match &self.relaying {
            Some(relaying) => {
                stop.unless(self.root.call(Call::Begin(CHUNKS))).await?;
                let group = Group { version: CHUNKS, plan: 0, base: None };
                relaying.begin(&self.root, group, store.clone(), stop).await?
            }
            None => None,
        };
        let sources = Sources::new(
            (self.peers.clone(), self.meter.clone()),
            (self.root.clone(), stop.clone()),
            (CHUNKS, vec![self.origin.clone()]),
            relay,
        );
        fetch_all(&Arc::new(Filling { store, sources, meter: self.meter.clone() }), stop).await
    }
}
