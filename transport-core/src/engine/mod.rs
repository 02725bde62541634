//! The driver: connects the protocol's state machine to threads, clocks and links.
//!
//! A worker has one control thread, for handshakes, timers and the frames that no caller is
//! spinning for, and a fixed pool of bulk threads. Whichever thread has an input takes the
//! machine's lock, writes the frames that result, and runs the other effects after unlocking.

mod admission;
mod audition;
mod bulk;
mod checksum;
mod config;
mod destination;
mod dial;
mod doze;
mod exit;
mod handle;
mod handshake;
mod lifecycle;
mod line;
mod note;
mod paths;
mod receive;
mod routing;
mod staging;
mod tick;
mod transfer;
mod wait;
mod worker;

use std::{
    cell::Cell,
    net::SocketAddr,
    sync::{Arc, Weak},
};

use futures::FutureExt;
use hashbrown::{HashMap, HashSet, hash_map::Entry};
use parking_lot::Mutex;
use tokio::{
    runtime,
    sync::{Notify, watch},
};
use tokio_util::task::TaskTracker;

use self::{config::Backends, lifecycle::Closing, line::Line, staging::Staging};
pub use self::{
    config::{Config, Resolver},
    handle::{Delivery, Handle, Publication},
    receive::Receive,
    worker::Worker,
};
use crate::{
    Attributes, Buffer, Device, DeviceId, Error, Result, Value, WorkerName,
    net::Joins,
    protocol::{Effect, Effects, Machine, PeerId},
    transport::blocking,
    value::Claimed,
};

type Protocol = Machine<Arc<Line>>;

thread_local! {
    /// An empty list, so that a small message allocates none.
    static SPARE: Cell<Effects<Arc<Line>>> = const { Cell::new(Vec::new()) };
}
const MAX_SPARE: usize = 64;

struct Engine {
    machine: Mutex<Protocol>,
    config: Config,
    incarnation: u64,
    listening: SocketAddr,
    address: String,
    backends: Backends,

    control: runtime::Handle,
    bulk: runtime::Handle,
    /// Rung when the machine's next tick moves forward.
    timer: Notify,
    closing: Closing,
    closed: watch::Sender<bool>,
    /// The tasks of the links, which closing waits for.
    lines: TaskTracker,
    staging: Staging,

    joins: Joins,
    /// The peers being dialled, each with a bell that cuts its back-off short.
    dialling: Mutex<HashMap<PeerId, Arc<Notify>>>,
    /// By the peer's incarnation, so that one handshake at a time agrees on a link.
    turns: Mutex<HashMap<u64, Weak<tokio::sync::Mutex<()>>>>,
    /// The fallbacks that have been logged, by peer and the transport that lost.
    fallbacks: Mutex<HashSet<(WorkerName, String)>>,
}

impl Engine {
    /// Gives the machine an input, and carries out what follows from it.
    #[inline]
    fn with<R>(self: &Arc<Self>, input: impl FnOnce(&mut Protocol) -> R) -> R {
        let (result, effects) = self.feed(input);
        self.run(effects);
        result
    }

    /// The half of [`with`](Self::with) that is under the lock.
    #[inline]
    fn feed<R>(&self, input: impl FnOnce(&mut Protocol) -> R) -> (R, Effects<Arc<Line>>) {
        let mut effects = SPARE.try_with(Cell::take).unwrap_or_default();
        let mut machine = self.machine.lock();
        let result = input(&mut machine);
        machine.drain(&mut effects, |line, journal, urgent| line.write(journal, urgent));
        (result, effects)
    }

    #[inline]
    fn run(self: &Arc<Self>, mut effects: Effects<Arc<Line>>) {
        if !effects.is_empty() {
            self.carry_out(&mut effects);
        }
        if effects.capacity() <= MAX_SPARE {
            let _ = SPARE.try_with(|spare| spare.set(effects));
        }
    }

    fn carry_out(self: &Arc<Self>, effects: &mut Effects<Arc<Line>>) {
        // Memory is released before any caller can wake.
        for effect in effects.iter_mut().filter(|effect| matches!(effect, Effect::Release(_))) {
            *effect = Effect::Nothing;
        }
        for effect in effects.drain(..) {
            match effect {
                Effect::Complete(slot, result) => slot.complete(result),
                Effect::Serve(job) => _ = self.bulk.spawn(transfer::serve(self.clone(), *job)),
                Effect::Receive(job) => _ = self.bulk.spawn(transfer::receive(self.clone(), *job)),
                Effect::Erase(task, written) => {
                    _ = self.bulk.spawn(self.clone().erase(task, written))
                }
                Effect::Unseen(landing) => self.watch_unseen(landing),
                Effect::Dial(peer) => self.dial(peer),
                Effect::Unlink(line, last_words) => line.close(last_words),
                Effect::Timer => self.timer.notify_one(),
                Effect::Release(_) | Effect::Nothing => {}
            }
        }
    }

    fn device(&self, id: &DeviceId) -> Result<&Arc<dyn Device>> {
        self.config.devices.iter().find(|device| device.id() == *id).ok_or_else(|| {
            let known = self.config.devices.iter().map(|device| format!(", {}", device.id()));
            Error::invalid(format!("{} has no device {id}", self.config.name))
                .with_remedy(format!("it has CPU:0{}", known.collect::<String>()))
        })
    }

    fn check_device(&self, id: Option<&DeviceId>) -> Result<()> {
        id.filter(|id| !id.is_host()).map_or(Ok(()), |id| self.device(id).map(drop))
    }

    /// Claims a value that the user hands over, and marks what is queued on its streams by now.
    #[inline(always)]
    fn claim(&self, value: Value, claim: impl Fn(Value) -> Result<Claimed>) -> Result<Claimed> {
        let claimed = claim(value)?;
        if claimed.on_host() { Ok(claimed) } else { claim(self.mark(claimed.value())?) }
    }

    fn mark(&self, value: &Value) -> Result<Value> {
        let mut marks = HashMap::new();
        value.map_tensors(&mut |tensor| {
            if tensor.device().is_host() {
                return Ok(tensor.clone());
            }
            let mark = match marks.entry((tensor.device().clone(), tensor.stream())) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    new.insert(self.device(tensor.device())?.mark(tensor.stream())?.shared())
                }
            };
            Ok(tensor.clone().with_mark(mark.clone()))
        })
    }

    /// Runs `work`, which may block on a device, on a thread where that holds nothing up.
    async fn off_runtime<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let engine = self.clone();
        blocking(&self.bulk, move || work(&engine)).await
    }

    fn allocate(
        &self,
        device: Option<&DeviceId>,
        len: usize,
        attributes: Attributes,
    ) -> Result<Buffer> {
        let buffer = match device.filter(|device| !device.is_host()) {
            Some(device) => self.device(device)?.allocate(len, attributes),
            // A file descriptor for each small tensor would cost more than copying it does.
            None if attributes.shareable && len > Buffer::SMALL => Buffer::shareable(len),
            None => Buffer::zeroed(len),
        };
        buffer.inspect(|buffer| buffer.set_nic_compatible(attributes.nic_compatible))
    }
}
