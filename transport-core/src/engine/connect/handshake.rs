//! From an authenticated channel to a link in a session.
//!
//! Both sides may dial at once. The one with the higher incarnation leads: it takes its lock before
//! it sends its proposal, and the other takes its own on receiving that, so both see handshakes in one
//! order and agree on which is redundant. One that would be redundant may instead be a retry: it
//! connects its transports while the link in use carries on, and replaces that only if it is better.

use std::{
    net::SocketAddr,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use hashbrown::HashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{sync::OwnedMutexGuard, time::timeout};

use super::{routing::Occasion, transport_list::TransportList};
use crate::{
    Code, Error, Result, WorkerName,
    engine::{
        Engine,
        connection::{Connection, Path, Paths, PollTimer},
    },
    net::{self, Channel},
    protocol::{Attachment, DialFailure, Epoch, Greeting, Standing, Status},
};

pub(super) type Failure = (DialFailure, Error);

#[derive(Serialize, Deserialize)]
struct Hello {
    name: String,
    /// Whom the dialler is looking for, if it knows.
    expects: Option<String>,
    incarnation: u64,
    listening: SocketAddr,
    silence_limit: Duration,
    eager_window: usize,
    encrypt: bool,
    checksum: bool,
}

#[derive(Serialize, Deserialize)]
struct Proposal {
    standing: Standing,
    /// Random. The leader's names the link, and the session if that is new.
    fresh: Epoch,
    transports: TransportList,
    /// Whether it is time to try for a better link than the one in use.
    retries: bool,
}

/// A lock for each incarnation of a peer, so that one handshake at a time agrees on a link.
#[derive(Default)]
pub struct HandshakeLocks(Mutex<HashMap<u64, Weak<tokio::sync::Mutex<()>>>>);

impl HandshakeLocks {
    pub(super) fn is_held(&self, incarnation: u64) -> bool {
        self.0.lock().get(&incarnation).is_some_and(|lock| lock.strong_count() > 0)
    }

    async fn lock(&self, incarnation: u64) -> OwnedMutexGuard<()> {
        let lock = {
            let mut locks = self.0.lock();
            locks.retain(|_, lock| lock.strong_count() > 0);
            let lock = locks.get(&incarnation).and_then(Weak::upgrade).unwrap_or_default();
            locks.insert(incarnation, Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }
}

fn transient(error: Error) -> Failure {
    (DialFailure::Transient, error)
}

/// A refusal that has a cause other than timing will be repeated.
fn refusal(error: Error) -> Failure {
    (
        if error.code() == Code::Unavailable {
            DialFailure::Transient
        } else {
            DialFailure::Permanent
        },
        error,
    )
}

impl Engine {
    /// Returns the peer's name once there is a link to it, this one or another.
    pub(super) async fn handshake(
        self: &Arc<Self>,
        channel: Channel,
        expected: Option<&WorkerName>,
    ) -> Result<WorkerName, Failure> {
        // It outlasts each transport's own limit, or it would hide why that one failed.
        let shares =
            self.backends.iter().map(|it| if it.transport().is_costly_to_probe() { 3 } else { 1 });
        let limit = self.handshake_limit() * (2 + shares.sum::<u32>());
        let stalled =
            |_| transient(Error::unavailable("the peer stopped answering during the handshake"));
        timeout(limit, self.negotiate(channel, expected)).await.map_err(stalled)?
    }

    async fn negotiate(
        self: &Arc<Self>,
        mut channel: Channel,
        expected: Option<&WorkerName>,
    ) -> Result<WorkerName, Failure> {
        let (greeting, encrypt) = self.greet(&mut channel, expected).await?;
        let leads =
            (self.incarnation, channel.is_dialer) > (greeting.incarnation, !channel.is_dialer);
        let early = if leads { None } else { Some(recv_proposal(&mut channel).await?) };
        let _lock = self.handshakes.lock(greeting.incarnation).await;
        let ours = self.send_proposal(&mut channel, &greeting).await?;
        let theirs = match early {
            Some(theirs) => theirs,
            None => recv_proposal(&mut channel).await?,
        };
        let (lists, mut better) = ([&ours.transports, &theirs.transports], None);
        if ours.standing == theirs.standing && ours.standing.epoch.is_some() {
            if ours.retries || theirs.retries {
                let retry = self.retry(&mut channel, &greeting.name, lists, encrypt);
                better = Box::pin(retry).await.map_err(transient)?;
            }
            if better.is_none() {
                return Ok(greeting.name);
            }
        }

        let epoch = if leads { ours.fresh } else { theirs.fresh };
        let resumed =
            ours.standing.session.filter(|_| ours.standing.session == theirs.standing.session);
        let session = resumed.unwrap_or(epoch.first_of_session());
        let (peer, handled) =
            self.with(|it| (it.peer_id(&greeting.name), it.prepare(&greeting, session)));
        channel.send(&handled).await.map_err(transient)?;
        let offset = channel.recv().await.map_err(transient)?;

        let occasion = if resumed.is_some() { Occasion::Resumption } else { Occasion::NewSession };
        let chosen = match better {
            Some(paths) => Ok(Ok(paths)),
            None => self.choose(&mut channel, &greeting.name, lists, encrypt, occasion).await,
        };
        let paths = chosen.map_err(transient)?.map_err(|error| {
            // A session that is under way has worked before, and has until the silence limit.
            let failure =
                if resumed.is_some() { DialFailure::Transient } else { DialFailure::Permanent };
            self.with(|machine| machine.dial_failed(peer, Instant::now(), failure, error.clone()));
            (failure, error)
        })?;
        let (transport, choice) = (paths.all()[0].transport().clone(), paths.choice());
        let capabilities = paths.all().iter().map(Path::capabilities).collect();
        let timer = PollTimer::new().map_err(transient)?;
        let connection = Arc::new(Connection::new(peer, epoch, paths, timer));
        let (resumed, max_streamed) =
            (resumed.is_some(), connection.link().max_streamed().min(1 << 30));
        let link = Attachment {
            session,
            resumed,
            epoch,
            offset,
            choice,
            paths: capabilities,
            max_streamed,
        };
        self.with_state(|state| state.attach(&greeting, link, &connection)).map_err(transient)?;
        tracing::info!(target: "tensorlane", peer = %greeting.name, %transport, "connected");
        self.connection_tasks.spawn(connection.run(self.clone(), channel.into_stream()));
        Ok(greeting.name)
    }

    /// Connects transports beside the link in use, and returns them if either side finds them better.
    async fn retry(
        self: &Arc<Self>,
        channel: &mut Channel,
        name: &WorkerName,
        lists: [&TransportList; 2],
        encrypt: bool,
    ) -> Result<Option<Paths>> {
        let peer = self.with(|machine| machine.peer_id(name));
        let closed = self.state.connection(peer).map(|connection| connection.closed());
        // Replacing a lost link is urgent, and has to wait for this handshake's lock.
        let lost = || Error::unavailable("the link was lost during a retry");
        let choosing = self.choose(channel, name, lists, encrypt, Occasion::Retry);
        let chosen = closed.ok_or_else(lost)?.run_until_cancelled_owned(choosing).await;
        let paths = chosen.ok_or_else(lost)??.ok();
        let choice = paths.as_ref().map(Paths::choice).unwrap_or_default();
        // A transfer that has failed over may finish first. Otherwise retries of a transport that only
        // looks mended could restart it for ever.
        let (better, busy) =
            self.with(|it| (it.retried(peer, &choice), it.view().has_restarted_transfer(peer)));
        channel.send(&(better, busy)).await?;
        let (better_there, busy_there): (bool, bool) = channel.recv().await?;
        Ok(paths.filter(|_| (better || better_there) && !busy && !busy_there))
    }

    /// Learns who the peer is, and whether either side demands encryption.
    async fn greet(
        &self,
        channel: &mut Channel,
        expected: Option<&WorkerName>,
    ) -> Result<(Greeting, bool), Failure> {
        let ours = Hello {
            name: self.config.name.to_string(),
            expects: expected.map(WorkerName::to_string),
            incarnation: self.incarnation,
            listening: self.listening,
            silence_limit: self.config.settings.silence_limit,
            eager_window: self.config.settings.eager_window,
            encrypt: self.config.encrypt,
            checksum: self.config.settings.checksum,
        };
        channel.send(&ours).await.map_err(transient)?;
        let theirs: Hello = channel.recv().await.map_err(transient)?;
        for (expected, actual) in [(&ours.expects, &theirs.name), (&theirs.expects, &ours.name)] {
            if let Some(expected) = expected.as_ref().filter(|expected| *expected != actual) {
                let at = if channel.is_dialer { channel.peer_addr } else { channel.local_addr };
                let error = Error::new(
                    Code::FailedPrecondition,
                    format!("the worker at {at} is {actual}, not {expected}"),
                );
                return Err((
                    DialFailure::Permanent,
                    error.with_remedy("check the name and the address"),
                ));
            }
        }
        let advertised =
            net::reachable_as(theirs.listening, channel.peer_addr, channel.local_addr.ip());
        let greeting = Greeting {
            name: theirs.name.parse().map_err(refusal)?,
            incarnation: theirs.incarnation,
            silence_limit: theirs.silence_limit,
            eager_window: theirs.eager_window,
            checksum: theirs.checksum,
            advertised: advertised.map(|address| address.to_string()),
            we_dialled: channel.is_dialer,
        };
        Ok((greeting, ours.encrypt || theirs.encrypt))
    }

    async fn send_proposal(
        self: &Arc<Self>,
        channel: &mut Channel,
        greeting: &Greeting,
    ) -> Result<Proposal, Failure> {
        if self.backends.are_due(&self.config) {
            let probe = |engine: &Engine| {
                engine.backends.probe_rest();
                Ok(())
            };
            self.off_runtime(probe).await.map_err(transient)?;
        }
        let proposal = net::random().and_then(|fresh| {
            let (standing, preferences) = self.with(|machine| machine.standing(greeting))?;
            let (transports, retries) =
                (TransportList::new(self, &preferences), preferences.retries);
            Ok(Proposal { standing, fresh: Epoch::from_random(fresh), transports, retries })
        });
        channel.send(&proposal.as_ref().map_err(Status::from)).await.map_err(transient)?;
        proposal.map_err(refusal)
    }
}

async fn recv_proposal(channel: &mut Channel) -> Result<Proposal, Failure> {
    let proposal: Result<Proposal, Status<'_>> = channel.recv().await.map_err(transient)?;
    proposal.map_err(|status| refusal(status.into_error()))
}
