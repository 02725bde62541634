//! A group of child processes on this host, each driven by requests on its standard input.

mod rank;

use serde::de::DeserializeOwned;
use transport_core::{Error, Result};

pub(crate) use self::rank::Request;
pub use self::rank::run_rank;
use crate::{Context, Role, process::Subprocess};

/// The processes, by rank. Dropping it kills them.
pub(crate) struct Group(Vec<Subprocess>);

impl Group {
    pub(crate) fn start(context: &Context<'_>, count: usize) -> Result<Self> {
        (0..count).map(|_| Subprocess::start(context, Role::Rank)).collect::<Result<_>>().map(Self)
    }

    /// Processes that each keep a core busy, until this is dropped.
    pub(crate) fn spinning(context: &Context<'_>, count: usize) -> Result<Self> {
        let mut group = Self::start(context, count)?;
        group.run((0..count).map(|rank| (rank, Request::Spin))).map(|()| group)
    }

    /// Sends all these requests at once, each to its rank, and gathers the replies.
    pub(crate) fn call<T: DeserializeOwned>(
        &mut self,
        requests: impl IntoIterator<Item = (usize, Request)>,
    ) -> Result<Vec<T>> {
        let mut ranks = Vec::new();
        for (rank, request) in requests {
            self.0[rank].write_line(&serde_json::to_string(&request).map_err(Error::protocol)?)?;
            ranks.push(rank);
        }
        let reply =
            |rank: usize| serde_json::from_str(&self.0[rank].read_line()?).map_err(Error::protocol);
        ranks.into_iter().map(reply).collect()
    }

    /// Like [`call`](Self::call), for requests whose reply is empty.
    pub(crate) fn run(
        &mut self,
        requests: impl IntoIterator<Item = (usize, Request)>,
    ) -> Result<()> {
        self.call::<()>(requests).map(drop)
    }

    pub(crate) fn call_all<T: DeserializeOwned>(&mut self, request: &Request) -> Result<Vec<T>> {
        self.call((0..self.0.len()).map(|rank| (rank, request.clone())))
    }
}
