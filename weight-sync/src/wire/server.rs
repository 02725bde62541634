//! Serves chunks, from a trainer's snapshots or a relay's tensors.

use std::{sync::Arc, time::Duration};

use hashbrown::HashMap;
use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    task::JoinSet,
    time::{Instant, timeout_at},
};
use tokio_util::task::{AbortOnDropHandle, TaskTracker};
use transport_core::{Code, Error, Key, Result, Worker, async_trait};

use super::{
    Answer, Ask, Channel, Channels, Contact, STALL_LIMIT,
    chunk::{Alive, Request},
};
use crate::{
    counters::Meter,
    task::{Stop, joined},
};

/// The chunks that may be packed for one reader at a time.
const PACKED: usize = 3;
const MAX_ASKS: usize = 1024;

/// One version's bytes.
#[async_trait]
pub trait Store: Send + Sync + 'static {
    /// The answers that may hold memory for one reader at a time.
    fn max_copies(&self) -> usize {
        PACKED
    }

    /// Ends once it can answer. It is safe to drop.
    async fn ready(&self, _: &Ask) -> Result<()> {
        Ok(())
    }

    /// The answer, and any permit from `scratch` that it needs.
    async fn answer(
        &self,
        ask: &Ask,
        scratch: &Scratch,
    ) -> Result<(Answer, Option<OwnedSemaphorePermit>)>;
}

/// Bounds the copies that are made for one reader. Each has its own, so a stalled one holds up no other.
#[derive(Clone)]
pub struct Scratch(Arc<Semaphore>);

impl Default for Scratch {
    fn default() -> Self {
        Self::new(PACKED)
    }
}

impl Scratch {
    fn new(copies: usize) -> Self {
        Self(Arc::new(Semaphore::new(copies)))
    }

    pub async fn acquire(&self) -> Result<OwnedSemaphorePermit> {
        self.0.clone().acquire_owned().await.map_err(|_| Error::unavailable("the reader has left"))
    }
}

pub struct Server {
    contact: Contact,
    offers: Offers,
    _accepting: AbortOnDropHandle<()>,
}

type Offers = Arc<Mutex<HashMap<u64, Arc<Offer>>>>;

struct Offer {
    store: Arc<dyn Store>,
    stop: Stop,
    sessions: TaskTracker,
    /// When a reader last came, or took an answer.
    active: Mutex<Instant>,
}

impl Server {
    pub fn start(channels: &Channels, meter: Arc<Meter>) -> Result<Self> {
        let (worker, mut listener, offers) =
            (channels.worker(), channels.listen()?, Offers::default());
        let (contact, table, runtime) =
            (listener.contact().clone(), offers.clone(), worker.runtime());
        let worker = worker.clone();
        let accepting = runtime.spawn(async move {
            while let Ok((channel, topic)) = listener.accept().await {
                // The lock is held until the session counts, so that a withdrawal waits for it.
                match table.lock().get(&topic) {
                    Some(offer) => {
                        let (worker, meter) = (worker.clone(), meter.clone());
                        let session = Session { worker, meter, offer: offer.clone() };
                        offer.sessions.spawn(session.run(channel));
                    }
                    None => channel.close(retired()),
                }
            }
        });
        Ok(Self { contact, offers, _accepting: AbortOnDropHandle::new(accepting) })
    }

    pub fn contact(&self) -> &Contact {
        &self.contact
    }

    /// Answers the channels with this topic from `store`.
    pub fn offer(&self, topic: u64, store: Arc<dyn Store>) {
        let (stop, sessions, active) = (Stop::default(), TaskTracker::new(), Instant::now().into());
        self.offers.lock().insert(topic, Arc::new(Offer { store, stop, sessions, active }));
    }

    /// Ends once the topic has no readers, or none that takes anything, or after `limit`. It is
    /// safe to drop.
    pub async fn drain(&self, topic: u64, limit: Duration) {
        let Some(offer) = self.offers.lock().get(&topic).cloned() else { return };
        let end = Instant::now().checked_add(limit);
        offer.sessions.close();
        loop {
            let idle = *offer.active.lock() + STALL_LIMIT;
            let deadline = end.map_or(idle, |end| end.min(idle));
            if deadline <= Instant::now()
                || timeout_at(deadline, offer.sessions.wait()).await.is_ok()
            {
                return;
            }
        }
    }

    /// Fails the topic's readers, and ends once nothing reads its store.
    pub async fn withdraw(&self, topic: u64) {
        let Some(offer) = self.offers.lock().remove(&topic) else { return };
        offer.stop.set(retired());
        offer.sessions.close();
        offer.sessions.wait().await;
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let closed = Error::unavailable(format!("{} has stopped serving", self.contact.worker));
        self.offers.lock().drain().for_each(|(_, offer)| _ = offer.stop.set(closed.clone()));
    }
}

pub fn retired() -> Error {
    Error::new(Code::NotFound, "the version has been retired")
}

#[derive(Clone)]
struct Session {
    worker: Worker,
    meter: Arc<Meter>,
    offer: Arc<Offer>,
}

impl Session {
    async fn run(self, mut channel: Channel<Request, Alive>) {
        let scratch = Scratch::new(self.offer.store.max_copies());
        let (stop, mut answers) = (Stop::default(), JoinSet::new());
        *self.offer.active.lock() = Instant::now();
        let mut outcome = channel.send(&Alive);
        while outcome.is_ok() {
            outcome = tokio::select! {
                biased;
                reason = self.offer.stop.wait() => Err(reason),
                Some(answered) = answers.join_next() => joined(answered).await,
                request = channel.next() => request.and_then(|request| match request {
                    Request::Ping => channel.send(&Alive),
                    Request::Ask(..) if answers.len() >= MAX_ASKS => {
                        Err(Error::protocol("it asked for too much at once"))
                    }
                    Request::Ask(number, ask) => {
                        let asked = (channel.keys().data_out(number), ask);
                        answers.spawn(self.clone().answer(asked, stop.clone(), scratch.clone()));
                        Ok(())
                    }
                }),
            };
        }
        if let Err(reason) = outcome {
            channel.close(stop.set(reason));
        }
        scratch.0.close();
        while answers.join_next().await.is_some() {}
    }

    async fn answer(self, (key, ask): (Key, Ask), stop: Stop, scratch: Scratch) -> Result<()> {
        stop.unless(self.offer.store.ready(&ask)).await?;
        let (answer, _permit) = self.offer.store.answer(&ask, &scratch).await?;
        stop.check()?;
        let nbytes = answer.nbytes() as u64;
        let mut delivery = self.worker.send_key(&key, answer.into_value())?.without_spin();
        tokio::select! {
            delivered = &mut delivery => delivered?,
            _ = stop.wait() => {
                delivery.cancel();
                delivery.await?;
            }
        }
        *self.offer.active.lock() = Instant::now();
        self.meter.count(|it| it.sent += nbytes);
        Ok(())
    }
}
