//! What a worker tells an observer. These types are the wire format, in the order of their fields.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::clip;
use crate::{Counters, DeviceType, Error, Route};

/// A peer chooses its errors' words and its list of transports, so both are cut short.
const MAX_REASON_BYTES: usize = 1 << 10;
const MAX_REJECTED: usize = 16;

/// What an observer asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Query {
    /// The worker and its peers, which is enough for rates.
    Counters,
    /// Also what waits, and the hints.
    Everything,
}

/// One worker, as it was over a short time.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    /// The worker's name.
    pub name: String,
    /// The address that it advertises.
    pub address: String,
    /// The random number of this run.
    pub incarnation: u64,
    /// Its process's id.
    pub process: u32,
    /// How long it had run when its counters were read.
    pub uptime: Duration,
    /// Whether it refuses new work.
    pub is_closing: bool,
    /// Over all peers that it ever had.
    pub totals: Counters,
    /// Those with pending work first, then those with a session, and otherwise the oldest.
    pub peers: Vec<PeerStatus>,
    /// How many more peers it has.
    pub peers_left_out: usize,
    /// The oldest of each kind, oldest first.
    pub waiting: Vec<Waiting>,
    /// How many there are of each kind that has any, listed or not.
    pub counts: Vec<(Kind, usize)>,
    /// Pairs that nearly match.
    pub hints: Vec<Hint>,
    /// Whether the search for hints stopped at its limit of work.
    pub hints_cut_short: bool,
}

/// One peer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PeerStatus {
    /// Its name.
    pub name: String,
    /// Whether it has a link.
    pub state: PeerState,
    /// Where it is dialled.
    pub address: Option<String>,
    /// Why it has no link.
    pub error: Option<String>,
    /// In a session: how much of the silence limit has passed, to within a heartbeat.
    pub silence: Option<Duration>,
    /// Its sends and receives that have not ended.
    pub pending: usize,
    /// Over all transports.
    pub counters: Counters,
    /// The route between host memories, and then one for each type of device that both have.
    pub routes: Vec<RouteStatus>,
}

/// Whether a peer has a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PeerState {
    /// It is the worker itself.
    Local,
    /// It has been added or called on, and has yet to answer.
    Connecting,
    /// It has one.
    Connected,
    /// Its session waits for a new link.
    Reconnecting,
    /// Its session has ended.
    Gone,
}

/// A [`Route`], between two devices of one type.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RouteStatus {
    /// That type.
    pub device_type: String,
    /// The transport in use.
    pub transport: String,
    /// How it is being used.
    pub detail: String,
    /// Why large values are staged, if they are.
    pub staging_reason: Option<String>,
    /// Each other transport, and why it lost.
    pub rejected: Vec<(String, String)>,
}

/// Something that waits, or a publication.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Waiting {
    /// What it is.
    pub kind: Kind,
    /// How far it has come.
    pub stage: Stage,
    /// The other side, unless that may be any peer.
    pub peer: Option<String>,
    /// The key's name, or an inbox's prefix.
    pub name: String,
    /// `SRC;DST;FRAME:ITERATION`, or nothing if the key has none of them.
    pub devices: String,
    /// The step or version, unless any will do.
    pub step: Option<u64>,
    /// The size of the value, where it is known.
    pub nbytes: Option<usize>,
    /// How long it has waited.
    pub age: Duration,
    /// The time until its deadline, or until the end of its lease.
    pub time_left: Option<Duration>,
    /// How many more readers a publication waits for before it ends.
    pub readers_left: Option<usize>,
}

/// What a [`Waiting`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// A receive.
    Recv,
    /// A value that no receive has asked for.
    Unclaimed,
    /// A delivery.
    Send,
    /// A fetch of this worker's.
    Fetch,
    /// A peer's fetch that waits here for its version.
    Requested,
    /// The answer to a peer's fetch.
    Answer,
    /// A wait for the next offer.
    Inbox,
    /// A publication.
    Published,
}

/// How far a [`Waiting`] has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    /// It waits for a link to its peer.
    Connecting,
    /// It waits for its counterpart.
    Waiting,
    /// Its bytes are moving.
    Moving,
    /// It has been cancelled or withdrawn, and waits for its peers to let go.
    Ending,
}

/// A receive and a value, or a fetch and a publication, that nearly match.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hint {
    /// The receive or the fetch.
    pub wanted: Waiting,
    /// The value or the publication.
    pub found: Waiting,
    /// What keeps them apart.
    pub differences: Vec<Difference>,
}

/// How the two keys of a [`Hint`] differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Difference {
    /// In the case of the name's letters.
    Case,
    /// In the name's white space.
    WhiteSpace,
    /// Otherwise in the name.
    Spelling,
    /// In the step or version.
    Step,
    /// In the peer.
    Peer,
    /// In the devices, the frame or the iteration.
    Devices,
}

impl PeerStatus {
    pub(crate) fn reason(error: &Error) -> String {
        let message = clip(error.message(), MAX_REASON_BYTES);
        match error.remedy() {
            Some(remedy) => format!("{message}; fix: {}", clip(remedy, MAX_REASON_BYTES)),
            None => message,
        }
    }
}

impl RouteStatus {
    pub(crate) fn new(device_type: &DeviceType, route: Route) -> Self {
        let rejected = route.rejected.iter().take(MAX_REJECTED);
        Self {
            device_type: device_type.as_str().to_owned(),
            detail: clip(&route.detail, MAX_REASON_BYTES),
            staging_reason: route.staging_reason.as_ref().map(PeerStatus::reason),
            rejected: rejected
                .map(|(name, why)| (clip(name, MAX_REASON_BYTES), PeerStatus::reason(why)))
                .collect(),
            transport: route.transport,
        }
    }
}
