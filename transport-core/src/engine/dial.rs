//! Making connections: the listener, and one dialling task for each peer that needs a link.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::FutureExt;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Notify,
    time::{sleep, timeout, timeout_at},
};
use tokio_util::sync::CancellationToken;

use super::{Engine, handshake::Failure};
use crate::{
    Code, Error, Result, WorkerName,
    net::{self, Admission, Caller, Channel},
    protocol::{DialFailure, DialOrder, PeerId},
};

/// Connections that have yet to prove themselves. To make room for another, the oldest is closed
/// once it has had its grace, so that silent strangers cannot keep a peer out.
const MAX_UNPROVEN: usize = 256;
const UNPROVEN_GRACE: Duration = Duration::from_millis(250);
const FIRST_PAUSE: Duration = Duration::from_millis(5);
/// The longest pause between attempts while work is waiting, and while none is.
const URGENT_PAUSE: Duration = Duration::from_millis(100);
const IDLE_PAUSE: Duration = Duration::from_secs(2);

impl Engine {
    /// The time that one stage of a handshake gets.
    pub(super) fn patience(&self) -> Duration {
        (self.config.settings.silence_limit / 2)
            .clamp(Duration::from_secs(1), Duration::from_secs(60))
    }

    fn admission(&self) -> Admission<'_> {
        let without = if self.config.insecure { Admission::Anyone } else { Admission::SameUser };
        self.config.secret.as_ref().map_or(without, Admission::Secret)
    }

    pub(super) async fn listen(self: &Arc<Self>, listener: TcpListener) {
        let mut unproven = VecDeque::<(Instant, CancellationToken)>::new();
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    unproven.retain(|(_, over)| !over.is_cancelled());
                    if unproven.len() >= MAX_UNPROVEN
                        && let Some((since, over)) = unproven.pop_front()
                    {
                        let _ = timeout_at((since + UNPROVEN_GRACE).into(), over.cancelled()).await;
                        over.cancel();
                    }
                    let over = CancellationToken::new();
                    unproven.push_back((Instant::now(), over.clone()));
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

    /// Either this or the listener cancels `over`, once the caller's time to prove itself is.
    async fn answer(self: Arc<Self>, stream: TcpStream, over: CancellationToken) {
        let from = stream.peer_addr().ok();
        let proof = timeout(self.patience(), Channel::accept(stream, self.admission()));
        let Some(caller) = over.run_until_cancelled(proof).await else { return };
        over.cancel();
        let error = match caller {
            Ok(Ok(Caller::Join(socket, token))) => return self.joins.admit(socket, &token),
            Ok(Ok(Caller::Worker(channel))) => match self.shake_hands(*channel, None).await {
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
    pub(super) fn dial(self: &Arc<Self>, peer: PeerId) {
        let bell = match self.dialling.lock().entry(peer) {
            hashbrown::hash_map::Entry::Occupied(bell) => return bell.get().notify_one(),
            hashbrown::hash_map::Entry::Vacant(entry) => entry.insert(Arc::default()).clone(),
        };
        self.control.spawn(self.clone().keep_dialling(peer, bell));
    }

    fn dial_order(&self, peer: PeerId) -> Option<DialOrder> {
        // Under both locks, so that a new need either is seen here or finds no task and starts one.
        let mut dialling = self.dialling.lock();
        let order = self.machine.lock().dial_order(peer);
        if order.is_none() {
            dialling.remove(&peer);
        }
        order
    }

    async fn keep_dialling(self: Arc<Self>, peer: PeerId, bell: Arc<Notify>) {
        // Each link that is lost starts a new task, so the pauses below do not slow that circle.
        let Some(order) = self.dial_order(peer) else { return };
        if order.flapping {
            sleep(URGENT_PAUSE).await;
            if !order.urgent {
                let _ = timeout(IDLE_PAUSE, bell.notified()).await;
            }
        }
        let mut pause = FIRST_PAUSE;
        while let Some(order) = self.dial_order(peer) {
            let began = Instant::now();
            // An attempt at an address that has since been replaced must not hold up the new one.
            let readdressed = async {
                loop {
                    bell.notified().await;
                    let now = self.machine.lock().dial_order(peer);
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
                if !order.incarnation.is_some_and(|it| self.is_shaking_hands_with(it)) {
                    self.with(|machine| machine.dial_failed(peer, began, failure, error));
                }
            }
            if order.retry {
                self.with(|machine| machine.end_retry(peer));
            }
            let Some(order) = self.dial_order(peer) else { return };
            pause = pause.min(if order.urgent { URGENT_PAUSE } else { IDLE_PAUSE });
            pause =
                if timeout(pause, bell.notified()).await.is_ok() { FIRST_PAUSE } else { pause * 2 };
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
            Err((DialFailure::Hopeless, error)) if guessed => Err((DialFailure::Refused, error)),
            outcome => outcome.map(drop),
        }
    }

    async fn resolve(&self, name: &WorkerName) -> Result<Option<String>> {
        let Some(resolver) = self.config.resolver.clone() else { return Ok(None) };
        let (name, patience) = (name.clone(), self.patience());
        match self.bulk.spawn(async move { timeout(patience, resolver.resolve(&name)).await }).await
        {
            Ok(Ok(answer)) => answer.map_err(|error| error.context("the resolver failed")),
            Ok(Err(_)) => {
                Err(Error::unavailable(format!("the resolver did not answer in {patience:?}")))
            }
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
                if let Ok(outcome) = timeout(self.patience() / 25, net::connect(address)).await {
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
            let channel = Channel::dial(stream?, self.admission()).await;
            channel.map_err(|error| match error.code() {
                Code::Unavailable => (DialFailure::Transient, error.context(address)),
                _ => (DialFailure::Hopeless, error.context(address)),
            })
        };
        let silent =
            |_| (DialFailure::Transient, Error::unavailable(format!("{address} does not answer")));
        let channel = timeout(self.patience(), authenticate).await.map_err(silent)??;
        self.shake_hands(channel, name).await
    }

    /// Dials a worker whose name is not known, until the connect limit.
    pub(super) async fn connect(self: &Arc<Self>, address: &str) -> Result<WorkerName> {
        net::check_address(address)?;
        self.machine.lock().check_open()?;
        let (engine, address, limit) =
            (self.clone(), address.to_owned(), self.config.settings.connect_limit);
        let task = self.control.spawn(async move {
            let mut trouble = Error::unavailable(format!("{address} does not answer"));
            let attempts = async {
                loop {
                    match engine.dial_address(&address, None, false).await {
                        Ok(name) => break Ok(name),
                        Err((DialFailure::Hopeless, error)) => break Err(error),
                        Err((_, error)) => trouble = error,
                    }
                    sleep(URGENT_PAUSE).await;
                }
            };
            let name = timeout(limit, attempts).await;
            let name =
                name.map_err(|_| trouble.context(format_args!("no connection within {limit:?}")))??;
            engine.with(|machine| machine.adopt_peer(&name, address));
            Ok(name)
        });
        task.await.map_err(|_| Error::new(Code::Cancelled, "the worker was closed"))?
    }
}
