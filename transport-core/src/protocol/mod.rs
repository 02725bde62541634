//! The protocol: a state machine with no runtime, clock, I/O or unsafe code.
//!
//! Calls, frames, the time and the progress of tasks go into the [`Machine`]. Out come the bytes of
//! each session's [`Journal`], [`Action`]s and [`Effect`]s.
//!
//! Each table has one owner, whose fields are private. An owner calls only those below it. It
//! reaches the others by raising an event, which the machine dispatches.
//!
//! ```text
//! machine               dispatches calls, frames, deadlines and events
//! catalog               publications, and the fetches that wait for them
//! outbound   inbound    sends; arrivals, queues by key, and receives
//! transfer              the bulk exchange
//! session               peers, their sessions, and the frames to them
//! env        wire       ids, time, timers and outputs; the bytes of each message
//! ```
//!
//! A worker is its own peer, over a session whose frames come straight back. So an edge within one
//! worker needs no logic of its own.

#![forbid(unsafe_code)]

mod catalog;
mod completions;
mod effect;
mod env;
mod ids;
mod inbound;
mod inspect;
mod machine;
mod operation;
mod outbound;
mod outcome;
#[cfg(test)]
mod rules;
mod session;
#[cfg(test)]
mod simulation;
mod steps;
mod timers;
mod transfer;
mod wire;

pub(crate) use self::{
    catalog::{Published, Selection},
    effect::{Action, Effect, Urgency},
    ids::{
        Epoch, IdMap, OperationId, PeerId, PublicationId, SendId, ServeId, SessionId, TaskId,
        TransferId,
    },
    inbound::{OfferId, ReceiveRequest, Wanted},
    inspect::Table,
    machine::Machine,
    operation::Started,
    outcome::{Backup, Offered, Outcome, Received, Slot},
    session::{
        Attachment, Choice, DialFailure, DialOrder, Greeting, Journal, Preferences, Standing,
    },
    transfer::{
        Answer, BulkPath, Capabilities, Command, Destination, Job, PARTS_IN_FLIGHT, Part,
        Placement, Progress, ReceiveJob, ServeJob, Source, StreamJob, Work, Written,
    },
    wire::{FetchPurpose, Marker, Status, mismatch},
};

/// What the owners above `session` work with.
struct Context {
    env: env::Env,
    peers: session::Peers,
}
