//! Choosing the transport for a peer, and keeping why each other one lost.

use std::{
    panic::AssertUnwindSafe,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::FutureExt;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::{
    Engine,
    audition::Audition,
    config::{Backend, cannot_encrypt},
    paths::{Path, Paths, Reach, outranked_by},
};
use crate::{
    Code, Error, Result, WorkerName,
    net::Channel,
    protocol::Preferences,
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

/// One side's transports, best first.
#[derive(Serialize, Deserialize)]
pub(super) struct Menu {
    /// Whether the user chose the order.
    explicit: bool,
    entries: Vec<Entry>,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    name: String,
    /// Why it cannot be used.
    obstacle: Option<Obstacle>,
    confidential: bool,
    /// Whether its links keep failing in this session.
    shunned: bool,
    /// The types of this worker's accelerators, each with why it does not reach them all.
    device_types: Vec<(String, Option<Obstacle>)>,
}

/// A cause, and its remedy.
#[derive(Serialize, Deserialize)]
struct Obstacle(String, Option<String>);

impl Obstacle {
    fn of(why: &Error) -> Self {
        Self(why.message().to_owned(), why.remedy().map(str::to_owned))
    }

    fn error(&self, side: &str) -> Error {
        let error = Error::new(Code::FailedPrecondition, format!("{side}{}", self.0));
        self.1.iter().fold(error, Error::with_remedy)
    }
}

impl Entry {
    fn reach(&self, side: &str) -> Reach {
        let reach = self.device_types.iter().filter_map(|(name, obstacle)| {
            Some((name.parse().ok()?, obstacle.as_ref().map_or(Ok(()), |it| Err(it.error(side)))))
        });
        reach.collect()
    }
}

impl Menu {
    fn shuns(&self, name: &str) -> bool {
        self.entries.iter().any(|entry| entry.shunned && entry.name == name)
    }

    /// The entry for `name`, if this side can use it.
    fn usable(&self, name: &str, side: &str) -> Result<&Entry> {
        match self.entries.iter().find(|entry| entry.name == name) {
            None => Err(Obstacle("there is no such transport".into(), None).error(side)),
            Some(Entry { obstacle: Some(obstacle), .. }) => Err(obstacle.error(side)),
            Some(entry) => Ok(entry),
        }
    }
}

impl Engine {
    /// This side's menu for a peer.
    pub(super) fn menu(&self, preferences: &Preferences) -> Menu {
        let chosen = preferences.chosen.as_ref().or(self.config.allowed.as_ref());
        let rank =
            |name: &str| chosen.map_or(Some(0), |names| names.iter().position(|it| it == name));
        let device_types = |transport: &dyn Transport| {
            let mut types = indexmap::IndexMap::<_, Option<_>>::new();
            for device in &self.config.devices {
                let obstacle = types.entry(device.id().device_type().to_string()).or_default();
                if obstacle.is_none() {
                    *obstacle = transport.reaches(&**device).err().as_ref().map(Obstacle::of);
                }
            }
            Vec::from_iter(types)
        };
        let entry = |backend @ Backend { transport, .. }: &Backend| Entry {
            name: transport.name().to_owned(),
            obstacle: match backend.probed() {
                Some(Err(why)) => Some(Obstacle::of(why)),
                _ if rank(transport.name()).is_some() => None,
                _ => Some(Obstacle("it is not among the chosen transports".into(), None)),
            },
            confidential: transport.is_confidential(),
            shunned: preferences.shunned.iter().any(|name| **name == *transport.name()),
            device_types: match backend.probed() {
                Some(Ok(())) => device_types(&**transport),
                _ => Vec::new(),
            },
        };
        let is_named = |it: &Backend| chosen.is_some() && rank(it.transport.name()).is_some();
        let serving = self.backends.0.iter().map(|backend| backend.serving(is_named(backend)));
        let mut entries: Vec<_> = serving.map(entry).collect();
        entries.sort_by_key(|entry| rank(&entry.name).unwrap_or(usize::MAX));
        Menu { explicit: chosen.is_some(), entries }
    }

    /// Tries the transports in an order that both sides work out alike, and connects each that
    /// would be the best for some edge. The outer error means that the handshake itself broke.
    pub(super) async fn choose(
        &self,
        channel: &mut Channel,
        peer: &WorkerName,
        [ours, theirs]: [&Menu; 2],
        encrypt: bool,
        occasion: Occasion,
    ) -> Result<Result<Paths>> {
        // A user's order beats the default one. Between two, the first worker by name decides.
        let we_decide = (!ours.explicit, &self.config.name) < (!theirs.explicit, peer);
        let [first, second] = if we_decide { [ours, theirs] } else { [theirs, ours] };
        let names = first.entries.iter().chain(&second.entries).map(|entry| entry.name.as_str());
        let mut paths = Paths::new(self.staging.share());
        let shunned =
            |name: &str| occasion != Occasion::Retry && (ours.shuns(name) || theirs.shuns(name));
        let ranks = names.collect::<indexmap::IndexSet<_>>();
        let mut names = Vec::from_iter(ranks.iter().copied());
        names.sort_by_key(|name| shunned(name));
        let (started, any_shunned) = (Instant::now(), names.iter().any(|name| shunned(name)));
        for name in names {
            let (transport, devices) = match self.candidate(name, [ours, theirs], encrypt) {
                Ok(candidate) => candidate,
                Err(why) => {
                    paths.rejected.push((name.to_owned(), why));
                    continue;
                }
            };
            let covering = paths.covering(&devices);
            let is_better =
                |it: &&Path| ranks.get_index_of(&*it.transport) < ranks.get_index_of(name);
            if let Some(better) = covering.filter(|it| !shunned(name) || is_better(it)) {
                paths.rejected.push((name.to_owned(), outranked_by(better)));
                continue;
            }
            let link = if shunned(name) && !paths.all().is_empty() {
                Err(Error::unavailable("its links keep failing; it will be tried again later"))
            } else {
                let late =
                    !shunned(name) && (any_shunned || started.elapsed() > self.patience() / 5);
                let limit = self.time_to_connect(&**transport, occasion, late);
                self.pair(channel, transport, encrypt, limit).await?
            };
            match link {
                Ok(link) => paths.push(Path::new(name, link, devices)),
                Err(why) => {
                    self.log_fallback(peer, name, &why);
                    let may_pass =
                        matches!(why.code(), Code::Unavailable | Code::ResourceExhausted);
                    paths.missed.push((name.into(), may_pass));
                    paths.rejected.push((name.to_owned(), why));
                }
            }
        }
        if !paths.all().is_empty() {
            return Ok(Ok(paths));
        }
        let reasons = paths.rejected.iter().map(|(name, why)| format!("{name}: {}", why.message()));
        let reasons = reasons.collect::<Vec<_>>().join("; ");
        let error =
            Error::unavailable(format!("no transport works between the two workers ({reasons})"));
        Ok(Err(error.with_remedy("run `tensorlane doctor` on both")))
    }

    /// A transport that both sides may use, and the device types that it reaches on each.
    fn candidate(
        &self,
        name: &str,
        [ours, theirs]: [&Menu; 2],
        encrypt: bool,
    ) -> Result<(&Arc<dyn Transport>, [Reach; 2])> {
        let (here, there) = (ours.usable(name, "")?, theirs.usable(name, "at the peer: ")?);
        if encrypt && !(here.confidential && there.confidential) {
            return Err(cannot_encrypt());
        }
        let backend = self.backends.find(name).ok_or_else(|| Error::invalid("it is unknown"))?;
        // In a user's list, only what is named is usable.
        let Backend { transport, .. } = backend.serving(ours.explicit);
        Ok((transport, [here.reach(""), there.reach("at the peer: ")]))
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
            Occasion::Resumption if late => self.patience() / 5,
            // The silence limit is not running, and opening many devices takes seconds.
            Occasion::NewSession | Occasion::Retry if transport.is_costly_to_probe() => {
                self.patience() * 3
            }
            _ => self.patience() * 3 / 5,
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
        let mut audition = Audition::new(channel, &self.joins);
        let mut pairing = Pairing::new(&mut audition, terms);
        let link =
            match timeout(limit, AssertUnwindSafe(transport.connect(&mut pairing)).catch_unwind())
                .await
            {
                Ok(Ok(link)) => link,
                Ok(Err(_)) => Err(Error::new(Code::Internal, "it panicked while connecting")),
                Err(_) => Err(Error::unavailable(format!("it did not connect within {limit:?}"))),
            };
        audition.conclude(link).await
    }

    fn log_fallback(&self, peer: &WorkerName, transport: &str, why: &Error) {
        let mut logged = self.fallbacks.lock();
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
