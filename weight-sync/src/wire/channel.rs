//! An ordered exchange of small messages between two incarnations, which either may close.
//!
//! Every receive names the peer's incarnation, so a channel fails when that is lost. A channel that
//! ends takes back what it has sent, and so leaves nothing unclaimed at its peer.

use std::{marker::PhantomData, time::Duration};

use futures::{StreamExt, future::join_all, stream::FuturesUnordered};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use transport_core::{Code, Delivery, Error, Handle, Key, Result, Value, Worker, WorkerName};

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
    deliveries: FuturesUnordered<Delivery>,
    /// What the peer is to be told, unless it has closed first.
    reason: Option<Error>,
}

impl<In: DeserializeOwned, Out: Serialize> Channel<In, Out> {
    /// Starts to open one. Messages may be sent at once, but it hangs if nobody listens there.
    pub fn open(worker: &Worker, to: &Contact, topic: u64) -> Result<Self> {
        let (id, peer) = (new_id()?, to.worker.parse()?);
        let mut channel = Self::new(worker, (&peer, to.incarnation), id, UP)?;
        let open = Open { channel: id, incarnation: worker.incarnation(), topic };
        channel.track(worker.send(peer, &name(to.inbox), to_tensor(&open)?)?);
        Ok(channel)
    }

    fn new(
        worker: &Worker,
        (peer, incarnation): (&WorkerName, u64),
        id: u64,
        side: u64,
    ) -> Result<Self> {
        let incoming = Key::between(peer, worker.name(), &name(id))?.with_incarnation(incarnation);
        let keys = Keys { incoming, outgoing: Key::between(worker.name(), peer, &name(id))?, side };
        let pending = Pending {
            message: receive(worker, &keys, MESSAGES)?,
            close: receive(worker, &keys, CLOSE)?,
            deliveries: FuturesUnordered::new(),
            reason: Some(Error::unavailable(format!("{} has closed its side", worker.name()))),
        };
        Ok(Self { worker: worker.clone(), keys, pending: Some(pending), types: PhantomData })
    }

    pub fn keys(&self) -> &Keys {
        &self.keys
    }

    fn track(&mut self, delivery: Delivery) {
        if let Some(pending) = &self.pending {
            pending.deliveries.push(delivery.without_spin());
        }
    }

    pub fn send(&mut self, message: &Out) -> Result<()> {
        let delivery = self.worker.send_key(&self.keys.outgoing(MESSAGES, 0), to_tensor(message)?);
        delivery.map(|it| self.track(it)).map_err(peer_error)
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
        let Some(Pending { message, close, deliveries, reason }) = self.pending.take() else {
            return;
        };
        let closing = reason.and_then(|reason| {
            let reason = to_tensor(&Status::from(reason)).ok()?;
            let delivery = self.worker.send_key(&self.keys.outgoing(CLOSE, 0), reason).ok()?;
            Some(delivery.timeout(STALL_LIMIT).without_spin())
        });
        deliveries.iter().for_each(Handle::cancel);
        self.worker.runtime().spawn(async move {
            join_all(closing).await;
            // A receive that is only dropped would give back what it has taken.
            join_all([message, close].into_iter().inspect(Handle::cancel)).await;
        });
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
    worker: Worker,
    contact: Contact,
    next: Handle<(WorkerName, Value)>,
}

impl Listener {
    pub fn new(worker: &Worker) -> Result<Self> {
        let contact = Contact {
            worker: worker.name().to_string(),
            address: worker.address().into(),
            incarnation: worker.incarnation(),
            host: Host::this(),
            inbox: new_id()?,
        };
        Ok(Self { worker: worker.clone(), next: Self::listen(worker, &contact)?, contact })
    }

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
                match Self::listen(&self.worker, &self.contact) {
                    Err(error) if error.code() == Code::ResourceExhausted => {
                        tokio::time::sleep(Duration::from_millis(100)).await;
                    }
                    other => break other?,
                }
            };
            let accepted = opened.and_then(|(peer, open)| {
                let Open { channel, incarnation, topic } = from_value(open)?;
                Ok((Channel::new(&self.worker, (&peer, incarnation), channel, 0)?, topic))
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
