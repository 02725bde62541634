//! Routes, counters and pending keys: what a worker reports.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{Error, WorkerName};

/// How values travel on one edge, and why not otherwise.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Route {
    /// The transport in use; `local` for a worker's edges to itself.
    pub transport: String,
    /// How it is being used, in its own words.
    pub detail: String,
    /// Whether large values pass through the staging ring: the transport cannot reach one of the
    /// two devices, or it refused the memory of the latest transfer there.
    pub staged: bool,
    /// Why, if they do.
    pub staging_reason: Option<Error>,
    /// Every other transport that either worker has, and why it lost.
    pub rejected: Vec<(String, Error)>,
}

/// Totals for one peer over one transport. Values count once a receive has taken them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Counters {
    /// Values delivered, answers to fetches included.
    pub sent: u64,
    /// The bytes of their tensors.
    pub sent_bytes: u64,
    /// How many of them were dead.
    pub dead_sent: u64,
    /// Values received or fetched.
    pub received: u64,
    /// The bytes of their tensors.
    pub received_bytes: u64,
    /// Copies to or from staging memory.
    pub staging_copies: u64,
    /// The bytes of those copies.
    pub staged_bytes: u64,
    /// Received values that the sender pushed at once, as their destinations were already with it.
    pub received_warm: u64,
    /// Operations that failed, cancelled ones included.
    pub errors: u64,
}

impl Counters {
    fn combine(self, other: Self, each: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            sent: each(self.sent, other.sent),
            sent_bytes: each(self.sent_bytes, other.sent_bytes),
            dead_sent: each(self.dead_sent, other.dead_sent),
            received: each(self.received, other.received),
            received_bytes: each(self.received_bytes, other.received_bytes),
            staging_copies: each(self.staging_copies, other.staging_copies),
            staged_bytes: each(self.staged_bytes, other.staged_bytes),
            received_warm: each(self.received_warm, other.received_warm),
            errors: each(self.errors, other.errors),
        }
    }

    pub(crate) fn plus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }

    pub(crate) fn minus(self, earlier: Self) -> Self {
        self.combine(earlier, u64::saturating_sub)
    }
}

/// One row of [`Worker::stats`](crate::Worker::stats).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The peer.
    pub peer: WorkerName,
    /// The transport; `local` for the worker itself, and `none` before the first link.
    pub transport: String,
    /// The totals so far.
    pub counters: Counters,
    /// Operations that have not ended.
    pub pending: usize,
}

/// What a [`PendingKey`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PendingKind {
    /// A delivery that has not resolved.
    Send,
    /// A receive that has not ended.
    Recv,
    /// A fetch that has not ended.
    Fetch,
    /// A version that can be fetched, or is being withdrawn.
    Published,
    /// A value from a peer that no receive has asked for.
    Unclaimed,
}

/// One row of [`Worker::pending`](crate::Worker::pending). A `Recv` beside an `Unclaimed` whose
/// key is almost the same is the usual sign of a mismatch.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PendingKey {
    /// What is waiting.
    pub kind: PendingKind,
    /// The other side; `None` for a receive from any peer.
    pub peer: Option<WorkerName>,
    /// The step.
    pub step: u64,
    /// The key's name.
    pub name: String,
    /// The size of the value, where it is known.
    pub nbytes: Option<usize>,
    /// How long it has waited: since its call, or since an unclaimed value was announced.
    pub age: Duration,
    pub(crate) label: String,
}

impl fmt::Display for PendingKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.peer {
            Some(peer) => write!(f, "{:?} {} with {peer}", self.kind, self.label),
            None => write!(f, "{:?} {} with any peer", self.kind, self.label),
        }
    }
}
