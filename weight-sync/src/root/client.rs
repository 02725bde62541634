//! A connection to the root.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use hashbrown::HashMap;
use tokio::{
    sync::{mpsc, oneshot},
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;
use transport_core::{Error, Result, WorkerName};

use super::{
    Call, Notice, Relay, Reply,
    protocol::{Down, Up, beacon},
};
use crate::{
    task::Stop,
    wire::{Channel, Channels, Contact, STALL_LIMIT, from_value, peer_error},
};

type Replier = oneshot::Sender<Result<Reply>>;

/// All its methods are safe to drop.
pub struct Client {
    root: WorkerName,
    run: u64,
    messages: mpsc::UnboundedSender<(Up, Option<Replier>)>,
    next: AtomicU64,
    failure: Stop,
    _driver: AbortOnDropHandle<()>,
}

impl Client {
    /// Waits until the worker `root` has the root of the weights `name`.
    pub async fn connect(channels: &Channels, root: &WorkerName, name: &str) -> Result<Arc<Self>> {
        loop {
            let fetch = channels.worker().fetch_latest(root, &beacon(name)).start()?.without_spin();
            let contact: Contact = from_value(fetch.await.map_err(peer_error)?.1)?;
            let (channel, failure) = (channels.open(&contact, 0)?, Stop::default());
            let ((messages, queued), failed) = (mpsc::unbounded_channel(), failure.clone());
            let driver = tokio::spawn(async move {
                let mut repliers = HashMap::new();
                let Err(error) = drive(channel, queued, &mut repliers).await;
                failed.set(error);
            });
            let client = Self {
                root: root.clone(),
                run: contact.inbox,
                messages,
                next: AtomicU64::new(0),
                failure,
                _driver: AbortOnDropHandle::new(driver),
            };
            // A root that has closed since its beacon was read never answers.
            if let Ok(greeted) = timeout(2 * STALL_LIMIT, client.call(Call::Hello)).await {
                return greeted.map(|_| Arc::new(client));
            }
        }
    }

    /// Tells this root from any that comes after it.
    pub fn run(&self) -> u64 {
        self.run
    }

    pub fn is_lost(&self) -> bool {
        self.failure.check().is_err()
    }

    /// Ends with why the connection has ended.
    pub async fn lost(&self) -> Error {
        self.failure.wait().await.with_peer(&self.root)
    }

    pub fn notify(&self, notice: Notice) {
        let _ = self.messages.send((Up::Notice(notice), None));
    }

    /// Tells the root that the caller's update goes on, until this is dropped.
    pub async fn send_heartbeats(&self) -> ! {
        loop {
            sleep(STALL_LIMIT / 4).await;
            self.notify(Notice::Alive);
        }
    }

    pub async fn call(&self, call: Call) -> Result<Reply> {
        /// Cancels the call, unless it is forgotten.
        struct Unanswered<'a>(&'a Client, u64);
        impl Drop for Unanswered<'_> {
            fn drop(&mut self) {
                let _ = self.0.messages.send((Up::Cancel(self.1), None));
            }
        }
        let (number, (replier, reply)) = (self.next.fetch_add(1, Relaxed), oneshot::channel());
        let _ = self.messages.send((Up::Call(number, call), Some(replier)));
        let unanswered = Unanswered(self, number);
        let reply = reply.await;
        std::mem::forget(unanswered);
        match reply {
            Ok(reply) => reply,
            Err(_) => Err(self.lost().await),
        }
    }

    /// Makes a call whose reply is a source.
    pub async fn source(&self, call: Call) -> Result<Option<Relay>> {
        match self.call(call).await? {
            Reply::Source(relay) => Ok(relay),
            _ => Err(Error::protocol("the root answered another question")),
        }
    }
}

async fn drive(
    mut channel: Channel<Down, Up>,
    mut queued: mpsc::UnboundedReceiver<(Up, Option<Replier>)>,
    repliers: &mut HashMap<u64, Replier>,
) -> Result<Infallible> {
    loop {
        tokio::select! {
            biased;
            down = channel.next() => {
                let (number, reply) = down?;
                repliers.remove(&number).map(|it| it.send(reply.map_err(Into::into)));
            }
            Some((up, replier)) = queued.recv() => {
                match (&up, replier) {
                    (Up::Call(number, _), Some(replier)) => _ = repliers.insert(*number, replier),
                    (Up::Cancel(number), _) => _ = repliers.remove(number),
                    _ => {}
                }
                channel.send(&up)?;
            }
        }
    }
}
