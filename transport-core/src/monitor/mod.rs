//! Looking at workers from outside: the status that the command shows, and the process's metrics.
//! For the command and the Python package, and no part of the API.

mod hints;
mod histogram;
mod ledger;
mod observer;
mod status;
mod text;

pub(crate) use self::{
    hints::{Matcher, merge_hints},
    histogram::Samples,
    ledger::{Backlog, Contribution, Usage},
    observer::{ANSWER_LIMIT, answer},
    text::clip,
};
pub use self::{
    ledger::{Family, MetricKind, Series, metrics},
    observer::Observer,
    status::{
        Difference, Hint, Kind, PeerState, PeerStatus, Query, RouteStatus, Stage, Status, Waiting,
    },
    text::Escaped,
};
