//! The table of peers' fetches that wait for a version.

use std::{collections::BTreeSet, time::Instant};

use hashbrown::HashMap;

use crate::{
    Result,
    protocol::{
        FetchPurpose, IdMap, PeerId,
        env::Env,
        ids::{Id, ReceiveId, RemoteIds, RequestId, ids_where},
        steps::StepIndex,
    },
};

/// An estimate of the memory for a waiting fetch, beyond its name and selection.
const OVERHEAD: usize = 256;

/// A peer's fetch, as its frame gave it.
pub struct Request {
    pub peer: PeerId,
    pub fetch: ReceiveId,
    pub name: Box<str>,
    /// `None` is the latest.
    pub version: Option<u64>,
    pub purpose: FetchPurpose,
    pub waits: bool,
    pub selection: Box<[u8]>,
    /// When it came.
    pub since: Instant,
}

impl Request {
    pub fn cost(&self) -> usize {
        OVERHEAD + 2 * self.name.len() + self.selection.len()
    }
}

#[derive(Default)]
pub struct Requests {
    table: IdMap<RequestId, Request>,
    by_fetch: RemoteIds<ReceiveId, RequestId>,
    by_name: HashMap<Box<str>, BTreeSet<(Option<u64>, RequestId)>>,
    by_step: StepIndex<RequestId>,
    bytes: usize,
    bytes_by_peer: IdMap<PeerId, usize>,
}

impl Requests {
    /// None of them makes way for a value, so together they may have only half of the memory.
    pub fn check_room(&self, env: &Env, request: &Request) -> Result<()> {
        let checked = env.settings().check_unclaimed(2 * (self.bytes + request.cost()));
        checked.map_err(|error| error.context("fetches that wait count twice"))
    }

    /// The memory that the waiting fetches of `peer` have.
    pub fn bytes_of(&self, peer: PeerId) -> usize {
        self.bytes_by_peer.get(&peer).copied().unwrap_or(0)
    }

    pub fn ids(&self) -> impl ExactSizeIterator<Item = RequestId> {
        self.table.keys().copied()
    }

    pub fn get(&self, id: RequestId) -> Option<&Request> {
        self.table.get(&id)
    }

    /// A request that is repeated is still just the one.
    pub fn insert(&mut self, env: &mut Env, request: Request) {
        let id = env.new_id();
        if self.by_fetch.insert(request.peer, request.fetch, id) {
            request.version.iter().for_each(|&step| self.by_step.insert(step, id));
            self.by_name.entry_ref(&*request.name).or_default().insert((request.version, id));
            env.count_unclaimed(0, request.cost());
            self.bytes += request.cost();
            *self.bytes_by_peer.entry(request.peer).or_default() += request.cost();
            self.table.insert(id, request);
        }
    }

    fn remove(&mut self, env: &mut Env, id: RequestId) -> Option<Request> {
        let request = self.table.remove(&id)?;
        env.count_unclaimed(request.cost(), 0);
        self.bytes -= request.cost();
        match self.bytes_of(request.peer) - request.cost() {
            0 => self.bytes_by_peer.remove(&request.peer),
            left => self.bytes_by_peer.insert(request.peer, left),
        };
        request.version.iter().for_each(|&step| self.by_step.remove(step, id));
        self.by_fetch.remove(request.peer, request.fetch);
        if let Some(waiting) = self.by_name.get_mut(&request.name) {
            waiting.remove(&(request.version, id));
            if waiting.is_empty() {
                self.by_name.remove(&request.name);
            }
        }
        Some(request)
    }

    fn take(&mut self, env: &mut Env, ids: impl IntoIterator<Item = RequestId>) -> Vec<Request> {
        ids.into_iter().filter_map(|id| self.remove(env, id)).collect()
    }

    pub fn cancel(&mut self, env: &mut Env, peer: PeerId, fetch: ReceiveId) {
        self.take(env, self.by_fetch.get(peer, fetch));
    }

    pub fn cancel_all_of(&mut self, env: &mut Env, peer: PeerId) {
        let ids = self.by_fetch.take_all(peer);
        self.take(env, ids);
    }

    /// Takes those that this new version answers.
    pub fn take_answered_by(&mut self, env: &mut Env, name: &str, version: u64) -> Vec<Request> {
        let Some(waiting) = self.by_name.get(name) else { return Vec::new() };
        let of = |version| waiting.range((version, RequestId::MIN)..=(version, RequestId::MAX));
        let ids = Vec::from_iter(of(None).chain(of(Some(version))).map(|&(_, id)| id));
        self.take(env, ids)
    }

    pub fn take_in_step(&mut self, env: &mut Env, step: u64) -> Vec<Request> {
        self.take(env, self.by_step.within(step..=step))
    }

    pub fn take_all(&mut self, env: &mut Env) -> Vec<Request> {
        self.take(env, ids_where(&self.table, |_| true))
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
            && self.by_fetch.is_empty()
            && self.by_name.is_empty()
            && self.by_step.is_empty()
            && self.bytes_by_peer.is_empty()
    }
}
