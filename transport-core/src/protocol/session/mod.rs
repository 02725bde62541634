//! Peers, and the session that this worker shares with each.
//!
//! A *session* is what two incarnations share. It outlives any one *link*: its frames are kept in a
//! journal until they are acknowledged, and the next link resumes where the last one stopped.

mod announcements;
mod counters;
mod credit;
mod failover;
mod handshake;
mod heartbeat;
mod journal;
mod peer;
mod peers;
mod pings;
mod prefetch;
mod state;
mod streams;
mod watchers;

pub use self::{
    failover::Choice,
    handshake::{Attachment, DialFailure, DialOrder, Greeting, Preferences, Standing},
    heartbeat::Load,
    journal::Journal,
    peer::Peer,
    peers::Peers,
    prefetch::MAX_PREFETCHES,
    state::Session,
};
#[cfg(test)]
pub use self::{heartbeat::MANY_SESSIONS, watchers::MAX_WATCHED};
