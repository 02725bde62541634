//! The driver: connects the protocol's state machine to threads, clocks and links.
//!
//! A worker has one control thread, for handshakes, timers and the frames that no caller is
//! spinning for, and a fixed pool of bulk threads. Whichever thread has an input takes the worker's
//! lock, writes the frames that result, and runs the other effects after unlocking.

mod api;
mod config;
mod connect;
mod connection;
mod devices;
mod exit;
mod lifecycle;
mod metrics;
mod state;
mod status;
mod traffic;
mod transfer;

use std::{net::SocketAddr, sync::Arc, time::Instant};

use tokio::{
    runtime,
    sync::{Notify, watch},
};
use tokio_util::task::TaskTracker;

pub use self::{
    api::{Delivery, Handle, Offer, Publication, PublicationEnd, Receive, Worker},
    config::{Config, Resolver},
    traffic::is_moving_traffic,
};
use self::{
    config::Backends,
    connect::{Dialers, FallbackLog, HandshakeLocks},
    lifecycle::Closing,
    metrics::Reporter,
    state::{Deferred, Outputs, SharedState, State},
    status::StatusTurn,
    traffic::MovingTraffic,
    transfer::{Staging, UnseenValues},
};
use crate::{
    net::Joins,
    protocol::{Effect, Machine, Selection},
    tensor::LazyRecycler,
};

/// One worker. What changes is in the owners of its tables, whose fields are private.
struct Engine {
    state: SharedState,
    config: Config,
    incarnation: u64,
    listening: SocketAddr,
    address: String,
    backends: Backends,

    control: runtime::Handle,
    bulk: runtime::Handle,
    /// Notified when the machine's next tick moves forward.
    timer: Notify,
    closing: Closing,
    closed: watch::Sender<bool>,
    /// Closing waits for these.
    connection_tasks: TaskTracker,
    staging: Staging,
    recycler: LazyRecycler,
    unseen: UnseenValues,

    joins: Joins,
    dialers: Dialers,
    handshakes: HandshakeLocks,
    fallbacks: FallbackLog,

    reporter: Reporter,
    status_turn: StatusTurn,
}

impl Engine {
    /// Gives the machine the time and an input, and carries out what follows from it.
    fn with<R>(self: &Arc<Self>, input: impl FnOnce(&mut Machine) -> R) -> R {
        let now = Instant::now();
        self.with_state(|state| input(state.machine(now)))
    }

    /// Like [`with`](Self::with), for inputs that also need connections or tasks.
    #[inline]
    fn with_state<R>(self: &Arc<Self>, input: impl FnOnce(&mut State) -> R) -> R {
        let (result, outputs) = self.state.feed(None, input);
        self.run(outputs);
        result
    }

    fn select(self: &Arc<Self>, selection: Selection) {
        let (engine, is_long) = (self.clone(), selection.is_for_another_thread());
        let run = move || {
            let selected = selection.run();
            engine.with(|machine| machine.selected(selected));
        };
        if is_long { drop(self.bulk.spawn(async { run() })) } else { run() }
    }

    fn run(self: &Arc<Self>, outputs: Outputs) {
        let _moving = MovingTraffic::begin();
        outputs.carry_out(
            |deferred| match deferred {
                Deferred::Spawn(task, connection) => transfer::spawn(self, task, connection),
                Deferred::Close(connection, last_bytes) => connection.close(last_bytes),
                Deferred::Write(connection) => connection.start_writing(self),
                Deferred::Settle(connection, id) => connection.settle(self, id),
                Deferred::StopStream(connection, task) => connection.stop_stream(self, task),
            },
            |effect| match effect {
                Effect::Complete(slot, result) => slot.complete(result),
                Effect::Follow(before, slot) => {
                    before.upgrade().inspect(|before| slot.follow(before));
                }
                Effect::Unseen(landing) => self.watch_unseen(landing),
                Effect::Dial(peer) => self.dial(peer),
                Effect::Select(selection) => self.select(*selection),
                Effect::Timer => self.timer.notify_one(),
                Effect::Release(_) | Effect::Nothing => {}
            },
        );
    }
}
