//! What the driver's dialling and handshakes exchange with the machine.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::Choice;
use crate::{
    WorkerName,
    protocol::{Capabilities, Epoch, SessionId},
};

/// Whom to dial.
pub struct DialOrder {
    pub name: WorkerName,
    pub address: Option<String>,
    pub advertised: Option<String>,
    /// That of its session, if it has one.
    pub incarnation: Option<u64>,
    /// Whether any work is waiting.
    pub urgent: bool,
    /// Whether there is a link, and this is only to try for a better one.
    pub retry: bool,
    /// Whether its links keep failing at once.
    pub flapping: bool,
}

/// What a failed handshake says about the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DialFailure {
    /// Nothing, so far.
    Transient,
    /// Nobody listens at the address, or somebody else does.
    Refused,
    /// It is there, but trying again cannot help: another secret, or no transport in common.
    Permanent,
}

/// What a handshake has learned of the peer.
#[derive(Clone)]
pub struct Greeting {
    pub name: WorkerName,
    pub incarnation: u64,
    pub silence_limit: Duration,
    pub eager_window: usize,
    pub checksum: bool,
    pub advertised: Option<String>,
    pub we_dialled: bool,
}

/// What one side already shares with the other. A handshake compares the two.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standing {
    pub session: Option<SessionId>,
    /// The epoch of the link, if there is one.
    pub epoch: Option<Epoch>,
}

/// What one side wants of a handshake's transports.
#[derive(Default)]
pub struct Preferences {
    /// The user's list for this peer.
    pub chosen: Option<Vec<String>>,
    /// See [`failover`](super::failover).
    pub demoted: Vec<Arc<str>>,
    pub retries: bool,
}

/// The link that a handshake has made.
pub struct Attachment {
    pub session: SessionId,
    /// Whether both sides had that session before.
    pub resumed: bool,
    pub epoch: Epoch,
    /// How much of our stream the peer has handled.
    pub offset: u64,
    pub choice: Choice,
    /// Those of each connected transport, in the order of the choice.
    pub paths: Arc<[Capabilities]>,
    /// The largest value that the link streams.
    pub max_streamed: usize,
}
