//! Messages between the two bulk paths of a link, on a queue pair of their own.
//!
//! A link has this only if an end has several ports, or if it may both push and pull.

use std::{collections::HashMap, future::poll_fn, ops::Range, sync::Arc};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{
    runtime::Handle,
    sync::{mpsc, oneshot},
};
use transport_core::{Code, Error, Result, transport::FirstError};

use crate::{bring_up::Status, broken, descriptor::Descriptor, frames::Frames};

/// A descriptor of the most runs takes under 32 KiB.
const MAX_MESSAGE: usize = 1 << 20;
/// Messages that may wait for a peer that does not read.
const MAX_WAITING: usize = 1 << 16;

#[derive(Serialize, Deserialize)]
pub(crate) enum Message {
    /// The next step in making the rail between these ports: the sender's, and the receiver's.
    Rail([u8; 2], Status),
    /// Asks for something to be done with these bytes of an exposure.
    Call {
        id: u64,
        exposure: u32,
        range: Range<usize>,
        action: Action,
    },
    Reply(u64, Result<Option<Descriptor>, WireError>),
    /// The caller has read all that a call opened.
    Done {
        id: u64,
        exposure: u32,
    },
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Action {
    /// Open them on rails that end at these ports of the caller's, and reply with the descriptor.
    Open(Vec<u8>),
    /// Fill them from this source, and reply once that is over.
    Read(Descriptor),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct WireError(u32, String);

impl WireError {
    pub(crate) fn of(why: &Error) -> Self {
        Self(why.code() as u32, why.message().to_owned())
    }

    pub(crate) fn into_error(self) -> Error {
        Error::new(Code::from_number(self.0), self.1).context("at the peer")
    }
}

pub(crate) struct Control {
    frames: Arc<Frames>,
    outbox: mpsc::Sender<Message>,
    calls: Mutex<Calls>,
    failure: FirstError,
}

#[derive(Default)]
struct Calls {
    last: u64,
    waiting: HashMap<u64, oneshot::Sender<Result<Option<Descriptor>>>>,
}

/// Forgets a call when its future is dropped.
struct Waiting<'a>(&'a Control, u64);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.calls.lock().waiting.remove(&self.1);
    }
}

impl Control {
    /// `failure` is the link's, and that of `frames`.
    pub(crate) fn new(frames: Arc<Frames>, failure: FirstError, runtime: &Handle) -> Arc<Self> {
        let (outbox, mut queued) = mpsc::channel(MAX_WAITING);
        let (writer, failed) = (frames.clone(), failure.clone());
        runtime.spawn(frames.clone().watch());
        runtime.spawn(async move {
            let write_all = async {
                while let Some(message) = queued.recv().await {
                    write(&writer, &message).await?;
                }
                Ok(())
            };
            tokio::select! {
                Err(why) = write_all => drop(failed.set(broken(why))),
                _ = failed.wait() => {}
            }
        });
        Arc::new(Self { frames, outbox, calls: Mutex::default(), failure })
    }

    pub(crate) fn send(&self, message: Message) {
        if self.outbox.try_send(message).is_err() {
            self.failure.set(Error::unavailable("the peer reads no control messages"));
        }
    }

    /// Returns the call's id, and its reply. If the exposure has ended this never does: the peer
    /// tells the engine why, and the engine drops this future.
    pub(crate) async fn call(
        &self,
        exposure: u32,
        range: Range<usize>,
        action: Action,
    ) -> Result<(u64, Option<Descriptor>)> {
        let (replied, reply) = oneshot::channel();
        let id = {
            let calls = &mut *self.calls.lock();
            calls.last += 1;
            calls.waiting.insert(calls.last, replied);
            calls.last
        };
        let _waiting = Waiting(self, id);
        self.send(Message::Call { id, exposure, range, action });
        tokio::select! {
            Ok(reply) = reply => reply.map(|descriptor| (id, descriptor)),
            why = self.failure.wait() => Err(why),
        }
    }

    pub(crate) fn on_reply(&self, id: u64, reply: Result<Option<Descriptor>, WireError>) {
        if let Some(waiting) = self.calls.lock().waiting.remove(&id) {
            let _ = waiting.send(reply.map_err(WireError::into_error));
        }
    }

    /// Only one task may call this, and it must end the link if it drops the future.
    pub(crate) async fn recv(&self) -> Result<Message> {
        let mut len = [0; 4];
        self.read_exact(&mut len).await?;
        let len = u32::from_le_bytes(len) as usize;
        if len > MAX_MESSAGE {
            return Err(Error::protocol("an RDMA control message is too long"));
        }
        let mut bytes = vec![0; len];
        self.read_exact(&mut bytes).await?;
        postcard::from_bytes(&bytes).map_err(Error::protocol)
    }

    async fn read_exact(&self, buffer: &mut [u8]) -> Result<()> {
        let mut filled = 0;
        while filled < buffer.len() {
            filled += poll_fn(|cx| self.frames.poll_recv(cx, &mut buffer[filled..], true)).await?;
            tokio::task::consume_budget().await;
        }
        Ok(())
    }
}

async fn write(frames: &Frames, message: &Message) -> Result<()> {
    let mut bytes = postcard::to_extend(message, vec![0; 4]).map_err(Error::protocol)?;
    let (len, mut sent) = (bytes.len() as u32 - 4, 0);
    bytes[..4].copy_from_slice(&len.to_le_bytes());
    while sent < bytes.len() {
        sent += poll_fn(|cx| frames.poll_send(cx, &bytes[sent..])).await?;
    }
    Ok(())
}
