//! What the supervisor and its members say to each other, a line of JSON at a time.

use std::{io::Write, time::Duration};

use integration_tests::usage::Usage;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// Each order but `Peer` and `Start` is answered with [`Event::Done`].
#[derive(Serialize, Deserialize)]
pub enum Order {
    Peer(usize, String),
    Start,
    StopSending,
    StopReceiving,
    /// Swap values with every peer, so that each link has all that it makes on first use.
    Greet,
    /// Give it time to get back to this level, and then say what is in use.
    Measure(Option<Usage>),
    /// Check that nothing is pending, and close the worker.
    Close,
}

#[derive(Serialize, Deserialize)]
pub enum Event {
    Listening(String),
    Sent {
        id: Id,
        outcome: Outcome,
        cancelled: bool,
        during: Span,
    },
    Received {
        id: Id,
        len: usize,
    },
    /// A receive has lost this peer.
    Lost {
        peer: usize,
        error: String,
        during: Span,
    },
    Wrong(String),
    Done(Option<Usage>),
}

/// Names a value, and decides its size and its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Id {
    pub edge: Edge,
    /// The sender's; no two processes have the same.
    pub life: u64,
    pub serial: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Edge {
    pub from: usize,
    pub to: usize,
    /// Whether its values have one size, and are received into an `out`.
    pub fixed: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Delivered,
    NotDelivered(String),
    Unknown(String),
}

/// From and to, by [`now`].
pub type Span = (Duration, Duration);

/// A clock that all processes share.
pub fn now() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).expect("it is not negative")
}

/// One write, so that a kill leaves no half line.
pub fn say(to: &mut impl Write, message: &impl Serialize) {
    let line = serde_json::to_string(message).expect("it serialises") + "\n";
    // A side that has gone is noticed by its silence.
    let _ = to.write_all(line.as_bytes());
}

pub fn report(event: &Event) {
    say(&mut std::io::stdout(), event);
}

pub fn name(worker: usize) -> String {
    format!("soak:{worker}")
}
