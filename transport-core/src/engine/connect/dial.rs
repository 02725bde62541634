//! Making connections: the listener, and one dialling task for each peer that needs a link.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::FutureExt;
use hashbrown::{HashMap, hash_map::Entry};
use parking_lot::Mutex;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{Notify, Semaphore},
    time::{sleep, sleep_until, timeout, timeout_at},
};
use tokio_util::sync::CancellationToken;

use super::handshake::Failure;
use crate::{
    Code, Error, Result, WorkerName,
    engine::Engine,
    net::{self, Admission, Caller, Channel, Purpose},
    protocol::{DialFailure, DialOrder, PeerId},
};

/// Connections that have yet to authenticate. To make room for another, the oldest is closed
/// once it has had its grace, so that silent strangers cannot keep a peer out.
const MAX_UNAUTHENTICATED: usize = 256;
const UNAUTHENTICATED_GRACE: Duration = Duration::from_millis(250);
const FIRST_PAUSE: Duration = Duration::from_millis(5);
/// The longest pause between attempts while work is waiting, and while none is.
const URGENT_PAUSE: Duration = Duration::from_millis(100);
const IDLE_PAUSE: Duration = Duration::from_secs(2);
/// A peer that comes back may not know our address, so it is dialled even without work. Past their
/// longest pause such attempts go in rounds of this many, so that their cost is bounded.
const IDLE_ROUND: usize = 64;

/// The peers being dialled, each with what cuts its back-off short.
pub struct Dialers {
    tasks: Mutex<HashMap<PeerId, Arc<Notify>>>,
    /// The places in the next round. They are given out in order.
    places: Semaphore,
    first_round: Instant,
}

impl Default for Dialers {
    fn default() -> Self {
        let (places, first_round) = (Semaphore::new(IDLE_ROUND), Instant::now());
        Self { tasks: Mutex::default(), places, first_round }
    }
}

impl Dialers {
    /// Wakes the peer's task. If it has none, returns what a new one is to listen to.
    fn wake_or_add(&self, peer: PeerId) -> Option<Arc<Notify>> {
        match self.tasks.lock().entry(peer) {
            Entry::Occupied(known) => {
                known.get().notify_one();
                None
            }
            Entry::Vacant(new) => Some(new.insert(Arc::default()).clone()),
        }
    }

    /// Waits until the next attempt is due, after a back-off that has reached `pause`.
    async fn back_off(&self, pause: Duration) {
        if pause < IDLE_PAUSE {
            return sleep(pause).await;
        }
        let _place = self.places.acquire().await;
        let rounds = self.first_round.elapsed().as_nanos() / IDLE_PAUSE.as_nanos();
        sleep_until((self.first_round + IDLE_PAUSE * (rounds as u32 + 1)).into()).await;
    }

    /// `order` is asked under this lock, so that a new need either is seen by it, or finds no task
    /// and starts one.
    fn remove_unless(
        &self,
        peer: PeerId,
        order: impl FnOnce() -> Option<DialOrder>,
    ) -> Option<DialOrder> {
        let (mut dialers, order) = (self.tasks.lock(), order());
        if order.is_none() {
            dialers.remove(&peer);
        }
        order
    }
}

impl Engine {
    /// The time that one stage of a handshake gets.
    pub(in crate::engine) fn handshake_limit(&self) -> Duration {
        (self.config.settings.silence_limit / 2)
            .clamp(Duration::from_secs(1), Duration::from_secs(60))
    }

    fn admission(&self) -> Admission<'_> {
        let without = if self.config.insecure { Admission::Anyone } else { Admission::SameUser };
        self.config.secret.as_ref().map_or(without, Admission::Secret)
    }

    pub(in crate::engine) async fn listen(self: &Arc<Self>, listener: TcpListener) {
        let mut unauthenticated = VecDeque::<(Instant, CancellationToken)>::new();
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    unauthenticated.retain(|(_, over)| !over.is_cancelled());
                    if unauthenticated.len() >= MAX_UNAUTHENTICATED
                        && let Some((since, over)) = unauthenticated.pop_front()
                    {
                        let _ =
                            timeout_at((since + UNAUTHENTICATED_GRACE).into(), over.cancelled())
                                .await;
                        over.cancel();
                    }
                    let over = CancellationToken::new();
                    unauthenticated.push_back((Instant::now(), over.clone()));
                    tokio::spawn(self.clone().answer(stream, over));
                }
                Err(error) => {
                    // Most likely we are out of file descriptors, which may pass.
                    tracing::warn!(target: "tensorlane", %error, "cannot accept a connection");
                    sleep(URGENT_PAUSE).await;
                }
            }
        }
    }

    /// Either this or the listener cancels `over`, once the caller's time to authenticate is up.
    async fn answer(self: Arc<Self>, stream: TcpStream, over: CancellationToken) {
        let from = stream.peer_addr().ok();
        let proof = timeout(self.handshake_limit(), Channel::accept(stream, self.admission()));
        let Some(caller) = over.run_until_cancelled(proof).await else { return };
        over.cancel();
        let error = match caller {
            Ok(Ok(Caller::Join(socket, token))) => return self.joins.admit(socket, &token),
            Ok(Ok(Caller::Observer(channel))) => return self.answer_observer(*channel).await,
            Ok(Ok(Caller::Worker(channel))) => match self.handshake(*channel, None).await {
                Ok(_) => return,
                Err((_, error)) => error,
            },
            Ok(Err(error)) => error,
            Err(_) => return,
        };
        match error.code() {
            Code::Unavailable => {
                tracing::debug!(target: "tensorlane", ?from, %error, "a handshake failed")
            }
            _ => tracing::warn!(target: "tensorlane", ?from, %error, "refused a connection"),
        }
    }

    /// Makes sure that a task is dialling `peer`, and that it tries now.
    pub(in crate::engine) fn dial(self: &Arc<Self>, peer: PeerId) {
        if let Some(notifier) = self.dialers.wake_or_add(peer) {
            self.control.spawn(self.clone().keep_dialling(peer, notifier));
        }
    }

    fn dial_order(&self, peer: PeerId) -> Option<DialOrder> {
        self.dialers.remove_unless(peer, || self.state.read(|machine| machine.dial_order(peer)))
    }

    async fn keep_dialling(self: Arc<Self>, peer: PeerId, notifier: Arc<Notify>) {
        // Each link that is lost starts a new task, so the pauses below do not slow a flapping one.
        let Some(order) = self.dial_order(peer) else { return };
        if order.flapping {
            sleep(URGENT_PAUSE).await;
            if !order.urgent {
                let _ = timeout(IDLE_PAUSE, notifier.notified()).await;
            }
        }
        let mut pause = FIRST_PAUSE;
        while let Some(order) = self.dial_order(peer) {
            let began = Instant::now();
            // An attempt at an address that has since been replaced must not hold up the new one.
            let readdressed = async {
                loop {
                    notifier.notified().await;
                    let now = self.state.read(|machine| machine.dial_order(peer));
                    if now.is_some_and(|now| now.address != order.address) {
                        break;
                    }
                }
            };
            let outcome = tokio::select! {
                biased;
                () = readdressed => continue,
                outcome = self.attempt(&order) => outcome,
            };
            if let Err((failure, error)) = outcome {
                tracing::debug!(target: "tensorlane", peer = %order.name, %error, "cannot reach the peer");
                // Not being able to reach a peer means nothing while it is reaching us.
                if !order.incarnation.is_some_and(|it| self.handshakes.is_held(it)) {
                    self.with(|machine| machine.dial_failed(peer, began, failure, error));
                }
            }
            if order.retry {
                self.with(|machine| machine.end_retry(peer));
            }
            let Some(order) = self.dial_order(peer) else { return };
            pause = pause.min(if order.urgent { URGENT_PAUSE } else { IDLE_PAUSE });
            pause = tokio::select! {
                biased;
                () = notifier.notified() => FIRST_PAUSE,
                () = self.dialers.back_off(pause) => pause * 2,
            };
        }
    }

    async fn attempt(self: &Arc<Self>, order: &DialOrder) -> Result<(), Failure> {
        let resolved = self.resolve(&order.name).await;
        let known = order.address.as_ref().or(order.advertised.as_ref());
        let address = match (&resolved, known) {
            (Ok(Some(address)), _) | (_, Some(address)) => address,
            (Err(error), None) => return Err((DialFailure::Transient, error.clone())),
            // All that we can do is wait for it to dial us.
            (Ok(None), None) => return Ok(()),
        };
        let guessed = order.address.is_none() && !matches!(resolved, Ok(Some(_)));
        match self.dial_address(address, Some(&order.name), order.incarnation.is_some()).await {
            // Behind address translation, what the peer advertises may lead anywhere.
            Err((DialFailure::Permanent, error)) if guessed => Err((DialFailure::Refused, error)),
            outcome => outcome.map(drop),
        }
    }

    async fn resolve(&self, name: &WorkerName) -> Result<Option<String>> {
        let Some(resolver) = self.config.resolver.clone() else { return Ok(None) };
        let (name, handshake_limit) = (name.clone(), self.handshake_limit());
        match self
            .bulk
            .spawn(async move { timeout(handshake_limit, resolver.resolve(&name)).await })
            .await
        {
            Ok(Ok(answer)) => answer.map_err(|error| error.context("the resolver failed")),
            Ok(Err(_)) => Err(Error::unavailable(format!(
                "the resolver did not answer in {handshake_limit:?}"
            ))),
            Err(_) => Err(Error::unavailable("the resolver panicked")),
        }
    }

    async fn dial_address(
        self: &Arc<Self>,
        address: &str,
        name: Option<&WorkerName>,
        has_session: bool,
    ) -> Result<WorkerName, Failure> {
        // The kernel repeats a lost SYN only after seconds, and a session may not have those left.
        let afresh = async {
            loop {
                if let Ok(outcome) =
                    timeout(self.handshake_limit() / 25, net::connect(address)).await
                {
                    break outcome;
                }
            }
        };
        let authenticate = async {
            let stream = tokio::select! {
                biased;
                outcome = net::connect(address) => outcome,
                outcome = sleep(URGENT_PAUSE).then(|()| afresh), if has_session => outcome,
            };
            let channel = Channel::dial(stream?, self.admission(), Purpose::Peer).await;
            channel.map_err(|error| match error.code() {
                Code::Unavailable => (DialFailure::Transient, error.context(address)),
                _ => (DialFailure::Permanent, error.context(address)),
            })
        };
        let silent =
            |_| (DialFailure::Transient, Error::unavailable(format!("{address} does not answer")));
        let channel = timeout(self.handshake_limit(), authenticate).await.map_err(silent)??;
        self.handshake(channel, name).await
    }

    /// Dials a worker whose name is not known, until the connect limit.
    pub(in crate::engine) async fn connect(self: &Arc<Self>, address: &str) -> Result<WorkerName> {
        net::check_address(address)?;
        self.state.read(|machine| machine.view().check_open())?;
        let (engine, address, limit) =
            (self.clone(), address.to_owned(), self.config.settings.connect_limit);
        let task = self.control.spawn(async move {
            let mut last_error = Error::unavailable(format!("{address} does not answer"));
            let attempts = async {
                loop {
                    match engine.dial_address(&address, None, false).await {
                        Ok(name) => break Ok(name),
                        Err((DialFailure::Permanent, error)) => break Err(error),
                        Err((_, error)) => last_error = error,
                    }
                    sleep(URGENT_PAUSE).await;
                }
            };
            let name = timeout(limit, attempts).await;
            let name = name.map_err(|_| {
                last_error.context(format_args!("no connection within {limit:?}"))
            })??;
            engine.with(|machine| machine.adopt_peer(&name, address));
            Ok(name)
        });
        task.await.map_err(|_| Error::new(Code::Cancelled, "the worker was closed"))?
    }
}

#[cfg(test)]
mod tests {
    use futures::{StreamExt, stream::FuturesUnordered};

    use super::*;

    #[tokio::test]
    async fn attempts_without_work_go_in_rounds_and_hold_up_no_other() {
        let dialers = Dialers::default();
        let attempt = async |pause| {
            dialers.back_off(pause).await;
            (dialers.first_round.elapsed(), pause)
        };
        let pauses = [IDLE_PAUSE; IDLE_ROUND + 1].into_iter().chain([URGENT_PAUSE]);
        let attempts: Vec<_> = pauses.map(attempt).collect::<FuturesUnordered<_>>().collect().await;
        let (last, earlier) = attempts.split_last().unwrap();
        assert!(earlier.iter().any(|(_, pause)| *pause == URGENT_PAUSE));
        assert!(last.0 >= 2 * IDLE_PAUSE);
    }
}
