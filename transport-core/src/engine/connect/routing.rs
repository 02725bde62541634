//! Choosing the transport for a peer, and keeping why each other one lost.

use std::{
    panic::AssertUnwindSafe,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::FutureExt;
use hashbrown::HashSet;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::{negotiation::Negotiation, transport_list::TransportList};
use crate::{
    Code, Error, Result, WorkerName,
    engine::{
        Engine,
        connection::{Path, Paths, Reach, outranked_by},
    },
    net::Channel,
    transport::{Link, Pairing, Terms, Transport},
};

/// Fallbacks that are remembered as logged.
const MAX_LOGGED: usize = 1 << 14;

/// What a handshake is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Occasion {
    NewSession,
    /// A session has lost its link, and the silence limit is running.
    Resumption,
    /// A session has a link, but misses a better transport.
    Retry,
}

impl Engine {
    /// Tries the transports in an order that both sides work out alike, and connects each that
    /// would be the best for some edge. The outer error means that the handshake itself broke.
    pub(super) async fn choose(
        &self,
        channel: &mut Channel,
        peer: &WorkerName,
        [ours, theirs]: [&TransportList; 2],
        encrypt: bool,
        occasion: Occasion,
    ) -> Result<Result<Paths>> {
        // A user's order beats the default one. Between two, the first worker by name decides.
        let we_decide = (!ours.is_explicit(), &self.config.name) < (!theirs.is_explicit(), peer);
        let [first, second] = if we_decide { [ours, theirs] } else { [theirs, ours] };
        let names = first.names().chain(second.names());
        let mut paths = Paths::new(self.staging.share());
        let demoted = |name: &str| {
            occasion != Occasion::Retry && (ours.demotes(name) || theirs.demotes(name))
        };
        let ranks = names.collect::<indexmap::IndexSet<_>>();
        let mut names = Vec::from_iter(ranks.iter().copied());
        names.sort_by_key(|name| demoted(name));
        let (started, any_demoted) = (Instant::now(), names.iter().any(|name| demoted(name)));
        for name in names {
            let (transport, devices) = match self.candidate(name, [ours, theirs], encrypt) {
                Ok(candidate) => candidate,
                Err(why) => {
                    paths.reject(name, why);
                    continue;
                }
            };
            let covering = paths.covering(&devices);
            let is_better =
                |it: &&Path| ranks.get_index_of(&**it.transport()) < ranks.get_index_of(name);
            if let Some(better) = covering.filter(|it| !demoted(name) || is_better(it)) {
                paths.reject(name, outranked_by(better));
                continue;
            }
            let link = if demoted(name) && !paths.all().is_empty() {
                Err(Error::unavailable("its links keep failing"))
            } else {
                let late = !demoted(name)
                    && (any_demoted || started.elapsed() > self.handshake_limit() / 5);
                let limit = self.time_to_connect(&**transport, occasion, late);
                self.pair(channel, transport, encrypt, limit).await?
            };
            match link {
                Ok(link) => paths.push(Path::new(name, link, devices)),
                Err(why) => {
                    self.fallbacks.log(peer, name, &why);
                    paths.miss(name, why.may_pass());
                    paths.reject(name, why);
                }
            }
        }
        if !paths.all().is_empty() {
            return Ok(Ok(paths));
        }
        let reasons =
            paths.rejected().iter().map(|(name, why)| format!("{name}: {}", why.message()));
        let reasons = reasons.collect::<Vec<_>>().join("; ");
        let error =
            Error::unavailable(format!("no transport works between the two workers ({reasons})"));
        Ok(Err(error.with_remedy("run `tensorlane doctor` on both")))
    }

    /// A transport that both sides may use, and the device types that it reaches on each.
    fn candidate(
        &self,
        name: &str,
        [ours, theirs]: [&TransportList; 2],
        encrypt: bool,
    ) -> Result<(&Arc<dyn Transport>, [Reach; 2])> {
        let reach = ours.reach_with(theirs, name, encrypt)?;
        let backend = self.backends.find(name).ok_or_else(|| Error::invalid("it is unknown"))?;
        // In a user's list, only what is named is usable.
        Ok((backend.serving(ours.is_explicit()).transport(), reach))
    }

    /// Short enough that the next transport still has time within the silence limit. It is `late` once
    /// another has used up much of that.
    fn time_to_connect(
        &self,
        transport: &dyn Transport,
        occasion: Occasion,
        late: bool,
    ) -> Duration {
        match occasion {
            Occasion::Resumption if late => self.handshake_limit() / 5,
            // The silence limit is not running, and opening many devices takes seconds.
            Occasion::NewSession | Occasion::Retry if transport.is_costly_to_probe() => {
                self.handshake_limit() * 3
            }
            _ => self.handshake_limit() * 3 / 5,
        }
    }

    async fn pair(
        &self,
        channel: &mut Channel,
        transport: &Arc<dyn Transport>,
        encrypt: bool,
        limit: Duration,
    ) -> Result<Result<Arc<dyn Link>>> {
        let terms = Terms {
            is_dialer: channel.is_dialer,
            local_addr: channel.local_addr,
            peer_addr: channel.peer_addr,
            listening_port: self.listening.port(),
            encrypt,
            bulk: self.bulk.clone(),
            settings: self.config.settings.clone(),
            copies: self.config.copies.clone(),
            devices: self.config.devices.clone(),
        };
        let mut negotiation = Negotiation::new(channel, &self.joins);
        let mut pairing = Pairing::new(&mut negotiation, terms);
        let link =
            match timeout(limit, AssertUnwindSafe(transport.connect(&mut pairing)).catch_unwind())
                .await
            {
                Ok(Ok(link)) => link,
                Ok(Err(_)) => Err(Error::new(Code::Internal, "it panicked while connecting")),
                Err(_) => Err(Error::unavailable(format!("it did not connect within {limit:?}"))),
            };
        negotiation.conclude(link).await
    }
}

/// The fallbacks that have been logged, by peer and the transport that lost.
#[derive(Default)]
pub struct FallbackLog(Mutex<HashSet<(WorkerName, String)>>);

impl FallbackLog {
    fn log(&self, peer: &WorkerName, transport: &str, why: &Error) {
        let mut logged = self.0.lock();
        if logged.len() >= MAX_LOGGED {
            logged.clear();
        }
        if !logged.insert((peer.clone(), transport.to_owned())) {
            return;
        }
        drop(logged);
        let (reason, remedy) = (why.message(), why.remedy());
        // That a transport does not apply, as shared memory between hosts, is no cause for alarm.
        if why.code() == Code::FailedPrecondition {
            tracing::info!(target: "tensorlane", %peer, transport, reason, remedy, "falling back");
        } else {
            tracing::warn!(target: "tensorlane", %peer, transport, reason, remedy, "falling back");
        }
    }
}
