//! Which ranks there are, and which versions they hold.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use hashbrown::HashMap;
use transport_core::{Code, Error, Result};

use super::{Detail, Found, Search, Want};
use crate::{
    bytes::{Digest, digest_of},
    layout::Layout,
    wire::{Contact, encode},
};

/// Ranks that an error lists by number.
const MAX_NAMED: usize = 8;

pub struct Directory {
    size: u32,
    ranks: BTreeMap<u32, Rank>,
    by_client: HashMap<u64, u32>,
    versions: BTreeMap<u64, Version>,
    /// The highest version that has been whole. No version up to it becomes whole again, or a rank
    /// that has restarted could mix its shards with those of the run before.
    floor: Option<u64>,
    departures: u64,
    /// The ranks' layouts at the last merge, and its result.
    merged: Option<(Vec<Arc<Layout>>, Result<Merged>)>,
}

/// A publisher that has joined.
pub struct Rank {
    /// Its connection.
    pub client: u64,
    pub contact: Contact,
    pub delta: bool,
    pub history: History,
}

#[derive(Default)]
pub struct History {
    latest: Option<(u64, Arc<Layout>)>,
    has_contributed: bool,
}

enum Version {
    Partial(BTreeMap<u32, Arc<Layout>>),
    /// It is an error if the ranks disagree.
    Whole(Result<Merged>),
}

#[derive(Clone)]
struct Merged {
    id: Digest,
    encoded: Bytes,
}

impl Directory {
    pub fn new(size: u32) -> Self {
        let (ranks, by_client, versions) = Default::default();
        Self { size, ranks, by_client, versions, floor: None, departures: 0, merged: None }
    }

    /// Returns the client that this one replaces.
    pub fn join(&mut self, (number, size): (u32, u32), rank: Rank) -> Result<Option<u64>> {
        if size != self.size || number >= size {
            let ours = self.size;
            return Err(Error::invalid(format!(
                "rank {number} says that there are {size} ranks, and rank 0 that there are {ours}"
            )));
        }
        let replaced = self.ranks.get(&number).map(|it| it.client);
        replaced.into_iter().for_each(|client| self.leave(client));
        self.by_client.insert(rank.client, number);
        self.ranks.insert(number, rank);
        Ok(replaced)
    }

    fn rank_of(&mut self, client: u64) -> Option<(u32, &mut Rank)> {
        let number = *self.by_client.get(&client)?;
        Some((number, self.ranks.get_mut(&number)?))
    }

    pub fn leave(&mut self, client: u64) {
        if let Some(number) = self.by_client.remove(&client) {
            self.ranks.remove(&number);
            self.departures += 1;
            self.drop_parts(number, |_| true);
        }
    }

    fn drop_parts(&mut self, rank: u32, is_gone: impl Fn(u64) -> bool) {
        self.versions.retain(|&number, version| match version {
            _ if !is_gone(number) => true,
            Version::Whole(_) => false,
            Version::Partial(parts) => {
                parts.remove(&rank);
                !parts.is_empty()
            }
        });
    }

    pub fn retire(&mut self, client: u64, version: u64) {
        if let Some((rank, _)) = self.rank_of(client) {
            self.drop_parts(rank, |it| it == version);
        }
    }

    /// Returns whether a search may now have another outcome. Most announcements change none.
    ///
    /// # Errors
    /// If this makes the version whole, and the ranks disagree on a tensor.
    pub fn announce(&mut self, client: u64, holds: &[u64], layout: Option<Layout>) -> Result<bool> {
        let broken = || Error::protocol("it announced a version out of turn");
        let (number, rank) = self.rank_of(client).ok_or_else(broken)?;
        let last = rank.history.latest.take().map(|it| it.1);
        let (&version, layout) =
            holds.last().zip(layout.map(Arc::new).or(last)).ok_or_else(broken)?;
        rank.history.latest = Some((version, layout.clone()));
        self.drop_parts(number, |it| !holds.contains(&it));
        if self.floor >= Some(version) {
            return Ok(false);
        }
        let is_skipped = |(&other, it): (&u64, &Version)| {
            matches!(it, Version::Partial(_)) && !self.has_part(other, number)
        };
        let is_news =
            !self.versions.contains_key(&version) || self.versions.range(..version).any(is_skipped);
        let entry = self.versions.entry(version).or_insert(Version::Partial(BTreeMap::new()));
        let Version::Partial(parts) = entry else { return Ok(false) };
        parts.insert(number, layout);
        if parts.len() < self.size as usize {
            return Ok(is_news);
        }
        let parts = Vec::from_iter(parts.values().cloned());
        let merged = self.merge(parts).map_err(|it| it.context(format_args!("version {version}")));
        self.versions.retain(|&number, it| number > version || matches!(it, Version::Whole(_)));
        self.versions.insert(version, Version::Whole(merged.clone()));
        self.floor = Some(version);
        self.ranks.values_mut().for_each(|it| it.history.has_contributed = true);
        merged.map(|_| true)
    }

    fn merge(&mut self, parts: Vec<Arc<Layout>>) -> Result<Merged> {
        if let Some((_, known)) = self.merged.as_ref().filter(|it| it.0 == parts) {
            return known.clone();
        }
        let merged = Layout::merge(&parts).map(|layout| {
            let encoded = Bytes::from(encode(&layout));
            Merged { id: digest_of(&encoded), encoded }
        });
        self.merged.insert((parts, merged)).1.clone()
    }

    pub fn has_contributed(&mut self, client: u64) -> bool {
        self.rank_of(client).is_some_and(|it| it.1.history.has_contributed)
    }

    /// Fails if a rank has gone since a [`Found`] gave this count.
    pub fn check_departures(&self, departures: u64) -> Result<()> {
        if departures == self.departures {
            return Ok(());
        }
        let absent = self.name_ranks(|it| it.is_none());
        Err(Error::unavailable(format!("{} has gone", absent.as_deref().unwrap_or("a rank"))))
    }

    fn whole(&self) -> impl DoubleEndedIterator<Item = (u64, &Result<Merged>)> {
        self.versions.iter().filter_map(|(number, version)| match version {
            Version::Whole(merged) => Some((*number, merged)),
            Version::Partial(_) => None,
        })
    }

    /// `None` while the version is yet to come.
    pub fn find(&self, search: &Search) -> Option<Result<Found>> {
        let (version, merged) = match search.want {
            Want::Newest(after) => self.whole().next_back().filter(|it| Some(it.0) > after)?,
            Want::Exactly(version) => match self.whole().find(|it| it.0 == version) {
                Some(found) => found,
                None => return self.why_never(version).map(Err),
            },
        };
        Some(merged.clone().map(|Merged { id, encoded }| {
            let wants_layout = search.detail != Detail::Number && search.known != Some(id);
            let ranks = self.ranks.values().filter(|_| search.detail == Detail::Update);
            let is_base = |it: &(u64, &Result<Merged>)| it.1.as_ref().is_ok_and(|it| it.id == id);
            let has_deltas = self.ranks.values().any(|it| it.delta);
            Found {
                version,
                layout_id: id,
                layout: wants_layout.then_some(encoded),
                ranks: ranks.map(|it| it.contact.clone()).collect(),
                bases: self.whole().filter(|it| has_deltas && is_base(it)).map(|it| it.0).collect(),
                departures: self.departures,
            }
        }))
    }

    /// Why a version that is not whole never will be.
    fn why_never(&self, version: u64) -> Option<Error> {
        let cause = if self.floor >= Some(version) {
            match self.name_ranks(|it| it.is_none()) {
                Some(absent) => format!("is not there, as {absent} has gone"),
                None => "was skipped or has been retired".into(),
            }
        } else {
            self.versions.range(version..).next()?;
            let has_passed = |(number, rank): &(&u32, &Rank)| {
                rank.history.latest.as_ref().is_some_and(|it| it.0 >= version)
                    && !self.has_part(version, **number)
            };
            format!("was skipped or retired by rank {}", self.ranks.iter().find(has_passed)?.0)
        };
        let error = Error::new(Code::NotFound, format!("version {version} {cause}"));
        Some(match self.whole().next_back() {
            Some((newest, _)) => error.with_remedy(format!("the newest is {newest}")),
            None => error,
        })
    }

    fn has_part(&self, version: u64, rank: u32) -> bool {
        matches!(self.versions.get(&version), Some(Version::Partial(it)) if it.contains_key(&rank))
    }

    /// The version that some ranks have published, and that would satisfy `want`.
    fn partial(&self, want: Want) -> Option<u64> {
        let fits = |number: &u64| match want {
            Want::Exactly(version) => *number == version,
            Want::Newest(after) => Some(*number) > after.max(self.floor),
        };
        self.versions.keys().copied().rfind(fits)
    }

    /// `None` unless only some ranks have published what `want` waits for. Otherwise, whether one of
    /// the others is not even connected.
    pub fn lacks_a_rank(&self, want: Want) -> Option<bool> {
        self.partial(want).map(|_| self.ranks.len() < self.size as usize)
    }

    /// Why [`find`](Self::find) has nothing yet.
    pub fn explain(&self, want: Want) -> String {
        let absent = self.name_ranks(|it| it.is_none());
        let absent = absent.map(|it| format!("; no publisher is connected for {it}"));
        let waiting = match (self.partial(want), want) {
            (Some(version), _) => {
                let late = name((0..self.size).filter(|&it| !self.has_part(version, it)));
                format!("version {version} has yet to be published by {}", late.unwrap_or_default())
            }
            (None, Want::Exactly(version)) => format!("no rank has published version {version}"),
            (None, Want::Newest(after)) => match after.max(self.floor) {
                Some(last) => format!("no rank has published a version above {last}"),
                None => "no rank has published a version".into(),
            },
        };
        waiting + &absent.unwrap_or_default()
    }

    fn name_ranks(&self, includes: impl Fn(Option<&Rank>) -> bool) -> Option<String> {
        name((0..self.size).filter(|number| includes(self.ranks.get(number))))
    }
}

fn name(mut ranks: impl Iterator<Item = u32>) -> Option<String> {
    let named = Vec::from_iter(ranks.by_ref().take(MAX_NAMED).map(|it| format!("rank {it}")));
    let more = ranks.next().map_or("", |_| " and more");
    (!named.is_empty()).then(|| named.join(", ") + more)
}
