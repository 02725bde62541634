//! The transports that one side of a handshake offers, and why it cannot use the others.

use serde::{Deserialize, Serialize};

use crate::{
    Code, Error, Result,
    engine::{
        Engine,
        config::{Backend, cannot_encrypt},
        connection::Reach,
    },
    protocol::Preferences,
    transport::Transport,
};

/// One side's transports, best first.
#[derive(Serialize, Deserialize)]
pub struct TransportList {
    /// Whether the user chose the order.
    explicit: bool,
    entries: Vec<Entry>,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    name: String,
    /// Why it cannot be used.
    unavailable: Option<Unavailable>,
    confidential: bool,
    /// Whether its links keep failing in this session.
    demoted: bool,
    /// The types of this worker's accelerators, each with why it does not reach them all.
    device_types: Vec<(String, Option<Unavailable>)>,
}

/// A cause, and its remedy.
#[derive(Serialize, Deserialize)]
struct Unavailable(String, Option<String>);

impl Unavailable {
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
        let reach = self.device_types.iter().filter_map(|(name, unavailable)| {
            Some((
                name.parse().ok()?,
                unavailable.as_ref().map_or(Ok(()), |it| Err(it.error(side))),
            ))
        });
        reach.collect()
    }
}

impl TransportList {
    /// This side's list for a peer.
    pub fn new(engine: &Engine, preferences: &Preferences) -> Self {
        let chosen = preferences.chosen.as_ref().or(engine.config.allowed.as_ref());
        let rank =
            |name: &str| chosen.map_or(Some(0), |names| names.iter().position(|it| it == name));
        let device_types = |transport: &dyn Transport| {
            let mut types = indexmap::IndexMap::<_, Option<_>>::new();
            for device in &engine.config.devices {
                let unavailable = types.entry(device.id().device_type().to_string()).or_default();
                if unavailable.is_none() {
                    *unavailable = transport.reaches(&**device).err().as_ref().map(Unavailable::of);
                }
            }
            Vec::from_iter(types)
        };
        let entry = |backend: &Backend| Entry {
            name: backend.transport().name().to_owned(),
            unavailable: match backend.probed() {
                Some(Err(why)) => Some(Unavailable::of(why)),
                _ if rank(backend.transport().name()).is_some() => None,
                _ => Some(Unavailable("it is not among the chosen transports".into(), None)),
            },
            confidential: backend.transport().is_confidential(),
            demoted: preferences.demoted.iter().any(|name| **name == *backend.transport().name()),
            device_types: match backend.probed() {
                Some(Ok(())) => device_types(&**backend.transport()),
                _ => Vec::new(),
            },
        };
        let is_named = |it: &Backend| chosen.is_some() && rank(it.transport().name()).is_some();
        let serving = engine.backends.iter().map(|backend| backend.serving(is_named(backend)));
        let mut entries: Vec<_> = serving.map(entry).collect();
        entries.sort_by_key(|entry| rank(&entry.name).unwrap_or(usize::MAX));
        Self { explicit: chosen.is_some(), entries }
    }

    pub fn is_explicit(&self) -> bool {
        self.explicit
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().map(|entry| entry.name.as_str())
    }

    /// If both sides may use the transport `name`: the device types that it reaches on each.
    pub fn reach_with(&self, theirs: &Self, name: &str, encrypt: bool) -> Result<[Reach; 2]> {
        let (here, there) = (self.usable(name, "")?, theirs.usable(name, "at the peer: ")?);
        if encrypt && !(here.confidential && there.confidential) {
            return Err(cannot_encrypt());
        }
        Ok([here.reach(""), there.reach("at the peer: ")])
    }

    pub fn demotes(&self, name: &str) -> bool {
        self.entries.iter().any(|entry| entry.demoted && entry.name == name)
    }

    /// The entry for `name`, if this side can use it.
    fn usable(&self, name: &str, side: &str) -> Result<&Entry> {
        match self.entries.iter().find(|entry| entry.name == name) {
            None => Err(Unavailable("there is no such transport".into(), None).error(side)),
            Some(Entry { unavailable: Some(unavailable), .. }) => Err(unavailable.error(side)),
            Some(entry) => Ok(entry),
        }
    }
}
