//! An ordered exchange of small messages between two incarnations, which either may close.
//!
//! Every receive names the peer's incarnation, so a channel fails when that is lost. A channel that
//! ends takes back what it has sent, and so leaves nothing unclaimed at its peer.

use std::{marker::PhantomData, time::Duration};

use futures::{
    StreamExt,
    future::{OptionFuture, join_all},
    stream::FuturesUnordered,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};
use transport_core::{Code, Delivery, Error, Fate, Handle, Key, Result, Value, Worker, WorkerName};

use super::{Contact, Host, PREFIX, STALL_LIMIT, Status, from_value, new_id, to_tensor};

/// The frames of a channel's keys. The side that opens it adds [`UP`] to those that it sends on.
const MESSAGES: u64 = 0;
const CLOSE: u64 = 2;
const DATA: u64 = 4;
const UP: u64 = 1;

#[derive(Serialize, Deserialize)]
struct Open {
    channel: u64,
    incarnation: u64,
    topic: u64,
}

fn name(id: u64) -> String {
    format!("{PREFIX}{id:016x}")
}

/// The keys of a channel, as one side sees them.
#[derive(Clone)]
pub struct Keys {
    incoming: Key,
    outgoing: Key,
    /// [`UP`] or zero.
    side: u64,
}

impl Keys {
    fn incoming(&self, frame: u64, number: i64) -> Key {
        self.incoming.at(frame + UP - self.side, number)
    }

    fn outgoing(&self, frame: u64, number: i64) -> Key {
        self.outgoing.at(frame + self.side, number)
    }

    /// Where the value that goes with request `number` arrives.
    pub fn data_in(&self, number: i64) -> Key {
        self.incoming(DATA, number)
    }

    pub fn data_out(&self, number: i64) -> Key {
        self.outgoing(DATA, number)
    }
}

/// The channels of one publisher or subscriber.
#[derive(Clone)]
pub struct Channels {
    worker: Worker,
    host: Host,
    live: TaskTracker,
}

impl Channels {
    pub fn new(worker: &Worker) -> Self {
        let live = TaskTracker::new();
        live.close();
        Self { worker: worker.in_step(0), host: Host::this(), live }
    }

    pub fn worker(&self) -> &Worker {
        &self.worker
    }

    pub fn host(&self) -> Host {
        self.host
    }

    /// Starts to open one. Messages may be sent at once, but it hangs if nobody listens there.
    pub fn open<In: DeserializeOwned, Out: Serialize>(
        &self,
        to: &Contact,
        topic: u64,
    ) -> Result<Channel<In, Out>> {
        let (id, peer) = (new_id()?, to.worker.parse()?);
        let open = to_tensor(&Open { channel: id, incarnation: self.worker.incarnation(), topic })?;
        let send = || self.worker.send(&peer, &name(to.inbox), open).map(Some);
        Channel::new(self, (&peer, to.incarnation), (id, UP), send)
    }

    pub fn listen(&self) -> Result<Listener> {
        let contact = Contact {
            worker: self.worker.name().to_string(),
            address: self.worker.address().into(),
            incarnation: self.worker.incarnation(),
            host: self.host,
            inbox: new_id()?,
        };
        Ok(Listener {
            channels: self.clone(),
            next: Listener::listen(&self.worker, &contact)?,
            contact,
        })
    }

    /// Gives the channels that are closing a moment to end, so that the worker finds none pending.
    pub async fn ended(&self) {
        let _ = tokio::time::timeout(STALL_LIMIT / 4, self.live.wait()).await;
    }
}

pub struct Channel<In, Out> {
    worker: Worker,
    keys: Keys,
    /// `None` once it has been dropped.
    pending: Option<Pending>,
    types: PhantomData<fn(Out) -> In>,
}

struct Pending {
    message: Handle<Value>,
    /// Always posted, so that the peer need not wait for us to take its close.
    close: Handle<Value>,
    /// Until the peer has accepted the channel.
    open: Option<Delivery>,
    deliveries: FuturesUnordered<Delivery>,
    /// What the peer is to be told, unless it has closed first.
    reason: Option<Error>,
    _counted: TaskTrackerToken,
}

impl<In: DeserializeOwned, Out: Serialize> Channel<In, Out> {
    fn new(
        Channels { worker, live, .. }: &Channels,
        (peer, incarnation): (&WorkerName, u64),
        (id, side): (u64, u64),
        open: impl FnOnce() -> Result<Option<Delivery>>,
    ) -> Result<Self> {
        let incoming = Key::between(peer, worker.name(), &name(id))?.with_incarnation(incarnation);
        let keys = Keys { incoming, outgoing: Key::between(worker.name(), peer, &name(id))?, side };
        let pending = Pending {
            message: receive(worker, &keys, MESSAGES)?,
            close: receive(worker, &keys, CLOSE)?,
            open: open()?.map(Handle::without_spin),
            deliveries: FuturesUnordered::new(),
            reason: Some(Error::unavailable(format!("{} has closed its side", worker.name()))),
            _counted: live.token(),
        };
        Ok(Self { worker: worker.clone(), keys, pending: Some(pending), types: PhantomData })
    }

    pub fn keys(&self) -> &Keys {
        &self.keys
    }

    pub fn send(&mut self, message: &Out) -> Result<()> {
        let delivery = self.worker.send_key(&self.keys.outgoing(MESSAGES, 0), to_tensor(message)?);
        let pending = self.pending.as_ref().expect("it has not been dropped");
        delivery.map(|it| pending.deliveries.push(it.without_spin())).map_err(peer_error)
    }

    /// The next message. After an error, the channel is of no more use.
    ///
    /// # Cancel safety
    /// It may be dropped at any point.
    pub async fn next(&mut self) -> Result<In> {
        let pending = self.pending.as_mut().expect("it has not been dropped");
        loop {
            tokio::select! {
                biased;
                close = &mut pending.close => {
                    pending.reason = None;
                    return Err(from_value::<Status>(close.map_err(peer_error)?)?.into());
                }
                Some(opened) = OptionFuture::from(pending.open.as_mut()) => {
                    pending.open = None;
                    opened.map_err(peer_error)?;
                }
                Some(delivered) = pending.deliveries.next() => delivered.map_err(peer_error)?,
                message = &mut pending.message => {
                    let message = message.map_err(peer_error)?;
                    pending.message = receive(&self.worker, &self.keys, MESSAGES)?;
                    return from_value(message);
                }
            }
        }
    }

    /// Has the peer's `next` fail with `reason`.
    pub fn close(mut self, reason: Error) {
        if let Some(Pending { reason: Some(told), .. }) = &mut self.pending {
            *told = reason;
        }
    }
}

impl<In, Out> Drop for Channel<In, Out> {
    fn drop(&mut self) {
        let Some(mut pending) = self.pending.take() else { return };
        let closing = pending.reason.take().and_then(|reason| {
            let reason = to_tensor(&Status::from(reason)).ok()?;
            let delivery = self.worker.send_key(&self.keys.outgoing(CLOSE, 0), reason).ok()?;
            Some(delivery.timeout(STALL_LIMIT).without_spin())
        });
        pending.open.iter().chain(&pending.deliveries).for_each(Handle::cancel);
        self.worker.runtime().spawn(pending.end(closing));
    }
}

impl Pending {
    async fn end(self, closing: Option<Delivery>) {
        let Self { message, mut close, open, deliveries, _counted, .. } = self;
        if let Some(mut closing) = closing {
            let fate = OptionFuture::from(open.map(async |open| open.await.err()?.fate()));
            // Nobody takes the close if the peer has closed too, or has never had the channel.
            let is_delivered = tokio::select! {
                _ = &mut closing => true,
                _ = &mut close => false,
                Some(Some(Fate::NotDelivered)) = fate => false,
            };
            if !is_delivered {
                closing.cancel();
                let _ = closing.await;
            }
        }
        // A receive that is only dropped would give back what it has taken.
        join_all([message, close].into_iter().inspect(Handle::cancel)).await;
        join_all(deliveries).await;
    }
}

fn receive(worker: &Worker, keys: &Keys, frame: u64) -> Result<Handle<Value>> {
    worker.recv_key(&keys.incoming(frame, 0)).start().map(Handle::without_spin).map_err(peer_error)
}

/// An error of an operation on a channel's key, which would mean nothing to a user.
pub fn peer_error(error: Error) -> Error {
    let plain = match error.code() {
        Code::Aborted => Error::unavailable("it has restarted"),
        code => Error::new(code, error.message()),
    };
    let plain = error.remedy().into_iter().fold(plain, Error::with_remedy);
    error.peer().into_iter().fold(plain, Error::with_peer)
}

/// Accepts channels.
pub struct Listener {
    channels: Channels,
    contact: Contact,
    next: Handle<(WorkerName, Value)>,
}

impl Listener {
    fn listen(worker: &Worker, contact: &Contact) -> Result<Handle<(WorkerName, Value)>> {
        worker.recv_any(&name(contact.inbox)).start().map(Handle::without_spin)
    }

    pub fn contact(&self) -> &Contact {
        &self.contact
    }

    /// The next channel, and its topic. It is safe to drop.
    ///
    /// # Errors
    /// Only once the worker is closing.
    pub async fn accept<In: DeserializeOwned, Out: Serialize>(
        &mut self,
    ) -> Result<(Channel<In, Out>, u64)> {
        loop {
            let opened = (&mut self.next).await;
            self.next = loop {
                match Self::listen(&self.channels.worker, &self.contact) {
                    Err(error) if error.code() == Code::ResourceExhausted => {
                        tokio::time::sleep(Duration::from_millis(100)).await;
                    }
                    other => break other?,
                }
            };
            let accepted = opened.and_then(|(peer, open)| {
                let Open { channel, incarnation, topic } = from_value(open)?;
                Ok((
                    Channel::new(&self.channels, (&peer, incarnation), (channel, 0), || Ok(None))?,
                    topic,
                ))
            });
            match accepted {
                Ok(accepted) => return Ok(accepted),
                Err(error) => {
                    tracing::debug!(target: "tensorlane", %error, "a channel failed to open")
                }
            }
        }
    }
}
