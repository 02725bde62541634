//! A reader's channel to one trainer rank or relay.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicI64, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    sync::mpsc,
    time::{Instant, MissedTickBehavior, interval_at},
};
use tokio_util::task::AbortOnDropHandle;
use transport_core::{
    Attributes, Bundle, Code, Error, Handle, Receive, Result, Tensor, Value, Worker, WorkerName,
};

use super::{
    Answer, Ask, Channel, Channels, Contact, Kind, STALL_LIMIT,
    channel::{Keys, peer_error},
    chunk::{Alive, Request},
};
use crate::task::Stop;

/// How often a link that has heard nothing sends a ping. Silence is counted in ticks, so that a
/// pause of our own is not held against the peer.
const TICK: Duration = Duration::from_millis(STALL_LIMIT.as_millis() as u64 / 5);
/// How long a failed receive waits for the close that says why.
const REASON_LIMIT: Duration = Duration::from_millis(200);
const RETRY: Duration = Duration::from_millis(5);

pub struct Link {
    worker: Worker,
    peer: WorkerName,
    keys: Keys,
    is_on_this_host: bool,
    requests: mpsc::UnboundedSender<Request>,
    next: AtomicI64,
    state: Arc<State>,
    _driver: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct State {
    failure: Stop,
    /// Whether an answer has come since the last tick.
    heard: AtomicBool,
}

impl Link {
    /// Ends once the server has accepted. It is safe to drop. A server that gives no sign of life
    /// for `patience` fails the link with `DeadlineExceeded`.
    pub async fn open(
        channels: &Channels,
        (server, topic): (&Contact, u64),
        patience: Duration,
    ) -> Result<Self> {
        let peer: WorkerName = server.worker.parse()?;
        let mut channel = channels.open(server, topic)?;
        let mut watchdog = Watchdog::new(patience);
        loop {
            tokio::select! {
                biased;
                alive = channel.next() => break alive.map(|Alive| ()),
                silent = watchdog.tick() => if let Err(error) = silent { break Err(error) },
            }
        }
        .map_err(|error| error.with_peer(&peer))?;
        let (keys, state) = (channel.keys().clone(), Arc::<State>::default());
        let (requests, queued) = mpsc::unbounded_channel();
        let driven = state.clone();
        let driver = tokio::spawn(async move {
            let Err(error) = drive(channel, queued, Watchdog::new(patience), &driven.heard).await;
            driven.failure.set(error);
        });
        Ok(Self {
            worker: channels.worker().clone(),
            peer,
            keys,
            is_on_this_host: server.host == channels.host(),
            requests,
            next: AtomicI64::new(0),
            state,
            _driver: AbortOnDropHandle::new(driver),
        })
    }

    /// Fails what is being asked, and all later requests.
    pub fn fail(&self, reason: Error) -> Error {
        self.state.failure.set(reason).with_peer(&self.peer)
    }

    /// Has `ask` answered, into `out` if there is one. It ends only once nothing writes there, so
    /// it must not be dropped.
    pub async fn ask(&self, ask: Ask, out: Option<Vec<Tensor>>, stop: &Stop) -> Result<Answer> {
        let (number, kind) = (self.next.fetch_add(1, Relaxed), ask.kind);
        let (mut request, out) = (Some(Request::Ask(number, ask)), out.map(Bundle::list));
        let mut refused_at = None;
        loop {
            stop.check()?;
            self.state.failure.check().map_err(|error| self.fail(error))?;
            let receive = self.receive(number, kind, out.clone()).start().map_err(peer_error)?;
            request.take().map(|request| self.requests.send(request));
            match self.answer(receive.without_spin(), stop).await {
                // Another subscriber of this process may be sending from the same memory just now.
                Err(error)
                    if error.code() == Code::InvalidArgument
                        && refused_at.get_or_insert_with(Instant::now).elapsed() < STALL_LIMIT =>
                {
                    tokio::time::sleep(RETRY).await;
                }
                answer => return answer,
            }
        }
    }

    fn receive(&self, number: i64, kind: Kind, out: Option<Bundle>) -> Receive {
        let mut receive =
            out.into_iter().fold(self.worker.recv_key(&self.keys.data_in(number)), Receive::out);
        if let Kind::Delta(_) = kind {
            // They have all sizes, and the worker would keep freed memory of each.
            let mut unrecycled = Attributes::default();
            unrecycled.staging = true;
            receive = receive.attributes(unrecycled);
        }
        if self.is_on_this_host { receive.bulk() } else { receive }
    }

    async fn answer(&self, mut receive: Handle<Value>, stop: &Stop) -> Result<Answer> {
        let failure = &self.state.failure;
        receive.mark_awaited();
        let reason = tokio::select! {
            biased;
            received = &mut receive => return match received {
                Ok(value) => {
                    self.state.heard.store(true, Relaxed);
                    Answer::from_value(value)
                }
                // The fault of `out`, and not of the server.
                Err(error) if error.code() == Code::InvalidArgument => Err(peer_error(error)),
                Err(error) => {
                    let _ = tokio::time::timeout(REASON_LIMIT, failure.wait()).await;
                    Err(self.fail(peer_error(error)))
                }
            },
            reason = stop.wait() => reason,
            reason = failure.wait() => self.fail(reason),
        };
        receive.cancel();
        receive.await.map_err(|_| reason).and_then(Answer::from_value)
    }
}

async fn drive(
    mut channel: Channel<Alive, Request>,
    mut requests: mpsc::UnboundedReceiver<Request>,
    mut watchdog: Watchdog,
    heard: &AtomicBool,
) -> Result<Infallible> {
    loop {
        tokio::select! {
            biased;
            alive = channel.next() => alive.map(|Alive| watchdog.reset())?,
            Some(request) = requests.recv() => channel.send(&request)?,
            silent = watchdog.tick() => match heard.swap(false, Relaxed) {
                true => watchdog.reset(),
                false if silent? == 1 => channel.send(&Request::Ping)?,
                false => {}
            },
        }
    }
}

struct Watchdog {
    ticks: tokio::time::Interval,
    silent: u32,
    patience: Duration,
}

impl Watchdog {
    fn new(patience: Duration) -> Self {
        let mut ticks = interval_at(Instant::now() + TICK, TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self { ticks, silent: 0, patience }
    }

    fn reset(&mut self) {
        self.silent = 0;
    }

    /// The ticks since the last reset. The first only starts the count.
    async fn tick(&mut self) -> Result<u32> {
        self.ticks.tick().await;
        self.silent += 1;
        if TICK * (self.silent - 1) < self.patience {
            return Ok(self.silent);
        }
        let message = format!("it has given no sign of life for {:?}", self.patience);
        Err(Error::new(Code::DeadlineExceeded, message))
    }
}
