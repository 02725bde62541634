//! What publishers and subscribers ask the root.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    bytes::Digest,
    layout::Layout,
    wire::{Contact, PREFIX, Status},
};

/// The publication whose latest version has the [`Contact`] of the root for these weights.
pub(super) fn beacon(name: &str) -> String {
    format!("{PREFIX}root/{name}")
}

#[derive(Serialize, Deserialize)]
pub(super) enum Up {
    Call(u64, Call),
    /// Nobody waits for this call any more.
    Cancel(u64),
    Notice(Notice),
}

/// The reply to the call with this number.
pub(super) type Down = (u64, Result<Reply, Status>);

/// Each has the reply [`Reply::Done`], unless it says otherwise.
#[derive(Serialize, Deserialize)]
pub enum Call {
    Hello,
    Join(Joiner),
    /// This rank goes for good.
    Leave,
    /// This rank now holds just the versions `holds`, of which the last is new. No layout means
    /// that of the last call.
    Announce {
        holds: Vec<u64>,
        layout: Option<Layout>,
    },
    /// Waits while a live reader is updating to this version.
    Unread(u64),
    /// Waits until it is certain that this rank is part of the root's run.
    Belongs,
    /// Replies [`Reply::Found`].
    Find(Search),
    /// Counts the caller as updating to this version, which is in no directory, until it disconnects.
    Begin(u64),
    /// Fails once a rank has gone, and until then counts the caller as updating. It takes
    /// [`Found::departures`].
    Watch(u64),
    /// Has the caller count as a holder under this topic, and replies [`Reply::Source`].
    Enter {
        group: Group,
        contact: Contact,
        topic: u64,
    },
    /// The relay with this ticket has failed the caller, or is slow. Replies [`Reply::Source`].
    Replace {
        ticket: u64,
        is_slow: bool,
    },
    /// Replies [`Reply::Source`] with any other source that the caller could have.
    Alternative,
}

#[derive(Serialize, Deserialize)]
pub struct Joiner {
    pub rank: u32,
    pub size: u32,
    pub contact: Contact,
    pub delta: bool,
    /// Its versions, in case it has been connected before.
    pub holds: Vec<u64>,
    /// The time since the publisher was made.
    pub age: Duration,
}

#[derive(Serialize, Deserialize)]
pub enum Notice {
    /// This rank no longer has this version.
    Retired(u64),
    /// The caller's update goes on.
    Alive,
    /// The caller, which takes from a relay, holds so many chunks.
    Holds(usize),
    /// The caller holds all of its group's chunks.
    Complete,
    /// The caller holds nothing.
    Released,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Done,
    Found(Found),
    /// `None` is the trainers.
    Source(Option<Relay>),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Search {
    pub want: Want,
    pub detail: Detail,
    /// A layout that need not be sent again.
    pub known: Option<Digest>,
    pub timeout: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Want {
    Exactly(u64),
    /// The newest, if it is above this one.
    Newest(Option<u64>),
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Detail {
    Number,
    Layout,
    /// The layout and the ranks, for a caller that is about to update.
    Update,
}

#[derive(Serialize, Deserialize)]
pub struct Found {
    pub version: u64,
    pub layout_id: Digest,
    /// An encoded [`Layout`].
    pub layout: Option<Bytes>,
    pub ranks: Vec<Contact>,
    /// The versions that deltas can start from.
    pub bases: Vec<u64>,
    /// How many ranks have gone so far.
    pub departures: u64,
}

/// Readers that can serve each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Group {
    pub version: u64,
    pub plan: Digest,
    /// Where this reader's deltas start. It needs a relay with the same.
    pub base: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Relay {
    pub ticket: u64,
    pub contact: Contact,
    pub topic: u64,
}
