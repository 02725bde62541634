//! Which ranks there are, and which versions they hold.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use hashbrown::{HashMap, HashSet};
use transport_core::{Code, Error, Result};

use super::{Detail, Found, Joiner, Search, Want};
use crate::{
    bytes::{Digest, digest_of},
    layout::Layout,
    wire::{Contact, encode},
};

/// Ranks that an error lists by number.
const MAX_NAMED: usize = 8;
/// Allowed for the way of a [`Joiner`] to the root. No process restarts within it.
const LATENCY: Duration = Duration::from_millis(20);

pub struct Directory {
    size: u32,
    /// The last publisher to join as each rank, connected or not.
    ranks: BTreeMap<u32, Rank>,
    /// The ranks that are connected.
    by_client: HashMap<u64, u32>,
    /// The inboxes of publishers that have been replaced.
    replaced: HashSet<u64>,
    versions: BTreeMap<u64, Version>,
    /// No version up to this becomes whole any more, or a rank that has restarted could mix its shards
    /// with those of the run before.
    floor: Option<u64>,
    /// A rank that has taken versions with it since the last whole one.
    restarted: Option<u32>,
    departures: u64,
    /// The ranks' layouts at the last merge, and its result.
    merged: Option<(Vec<Arc<Layout>>, Result<Merged>)>,
}

struct Rank {
    client: Option<u64>,
    contact: Contact,
    delta: bool,
    latest: Option<(u64, Arc<Layout>)>,
    /// False while it may be an early rank of the next run: it has replaced another, and has had no
    /// part in a whole version.
    belongs: bool,
}

enum Version {
    /// With when it was begun.
    Partial(BTreeMap<u32, Arc<Layout>>, Instant),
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
        let (ranks, by_client, replaced, versions, floor, restarted, merged) = Default::default();
        Self { size, ranks, by_client, replaced, versions, floor, restarted, departures: 0, merged }
    }

    /// Returns the client that this one takes over from. A publisher that only comes back after a
    /// pause keeps its versions.
    pub fn join(&mut self, client: u64, joiner: Joiner, now: Instant) -> Result<Option<u64>> {
        let Joiner { rank: number, size, contact, delta, holds, age } = joiner;
        if size != self.size || number >= size {
            let ours = self.size;
            return Err(Error::invalid(format!(
                "rank {number} says that there are {size} ranks, and rank 0 that there are {ours}"
            )));
        }
        if self.replaced.contains(&contact.inbox) {
            return Err(taken_over(number));
        }
        let old = self.ranks.get(&number).map(|it| (it.client, it.contact.inbox));
        let old_client = old.and_then(|it| it.0);
        if old.is_some_and(|it| it.1 == contact.inbox) {
            old_client.into_iter().for_each(|it| self.disconnect(it));
            self.ranks.entry(number).and_modify(|it| it.client = Some(client));
            self.drop_parts(number, |it| !holds.contains(&it));
        } else {
            if let Some((_, inbox)) = old {
                old_client.into_iter().for_each(|it| self.leave(it));
                self.drop_parts(number, |_| true);
                self.void(|begun| now.duration_since(begun) > age.saturating_add(LATENCY));
                self.replaced.insert(inbox);
                self.restarted = Some(number);
            }
            let rank =
                Rank { client: Some(client), contact, delta, latest: None, belongs: old.is_none() };
            self.ranks.insert(number, rank);
        }
        self.by_client.insert(client, number);
        Ok(old_client)
    }

    fn rank_of(&mut self, client: u64) -> Option<(u32, &mut Rank)> {
        let number = *self.by_client.get(&client)?;
        Some((number, self.ranks.get_mut(&number)?))
    }

    /// No version can be found until this client's rank is back.
    pub fn disconnect(&mut self, client: u64) {
        if let Some(rank) = self.by_client.remove(&client).and_then(|it| self.ranks.get_mut(&it)) {
            rank.client = None;
            self.departures += 1;
        }
    }

    pub fn leave(&mut self, client: u64) {
        if self.by_client.contains_key(&client) {
            self.void(|_| true);
            self.disconnect(client);
        }
    }

    /// A new rank may be the first of a whole trainer that restarts, so it must not complete what the
    /// others had begun before it. This drops all versions up to the last of those.
    fn void(&mut self, is_before: impl Fn(Instant) -> bool) {
        let is_old =
            |it: &(&u64, &Version)| matches!(it.1, Version::Partial(_, begun) if is_before(*begun));
        self.floor = self.floor.max(self.versions.iter().rfind(is_old).map(|it| *it.0));
        self.versions.retain(|number, _| Some(*number) > self.floor);
    }

    fn drop_parts(&mut self, rank: u32, is_gone: impl Fn(u64) -> bool) {
        self.versions.retain(|&number, version| match version {
            _ if !is_gone(number) => true,
            Version::Whole(_) => false,
            Version::Partial(parts, _) => {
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
    pub fn announce(
        &mut self,
        client: u64,
        holds: &[u64],
        layout: Option<Layout>,
        now: Instant,
    ) -> Result<bool> {
        let broken = || Error::protocol("it announced a version out of turn");
        let (number, rank) = self.rank_of(client).ok_or_else(broken)?;
        let last = rank.latest.take().map(|it| it.1);
        let (&version, layout) =
            holds.last().zip(layout.map(Arc::new).or(last)).ok_or_else(broken)?;
        rank.latest = Some((version, layout.clone()));
        self.drop_parts(number, |it| !holds.contains(&it));
        if self.floor >= Some(version) {
            return Ok(false);
        }
        let is_skipped = |(&other, it): (&u64, &Version)| {
            matches!(it, Version::Partial(..)) && !self.has_part(other, number)
        };
        let is_news =
            !self.versions.contains_key(&version) || self.versions.range(..version).any(is_skipped);
        let entry = self.versions.entry(version).or_insert(Version::Partial(BTreeMap::new(), now));
        let Version::Partial(parts, _) = entry else { return Ok(false) };
        parts.insert(number, layout);
        if parts.len() < self.size as usize {
            return Ok(is_news);
        }
        let parts = Vec::from_iter(parts.values().cloned());
        let merged = self.merge(parts).map_err(|it| it.context(format_args!("version {version}")));
        self.versions.retain(|&number, it| number > version || matches!(it, Version::Whole(_)));
        self.versions.insert(version, Version::Whole(merged.clone()));
        (self.floor, self.restarted) = (Some(version), None);
        self.ranks.values_mut().for_each(|it| it.belongs = true);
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

    pub fn belongs(&mut self, client: u64) -> bool {
        self.rank_of(client).is_some_and(|it| it.1.belongs)
    }

    /// Fails if a rank has gone since a [`Found`] gave this count.
    pub fn check_departures(&self, departures: u64) -> Result<()> {
        if departures == self.departures {
            return Ok(());
        }
        Err(Error::unavailable(format!(
            "{} has gone",
            self.name_lost().as_deref().unwrap_or("a rank")
        )))
    }

    fn has_lost_a_rank(&self) -> bool {
        self.by_client.len() < self.ranks.len()
    }

    fn name_lost(&self) -> Option<String> {
        let lost = self.ranks.iter().filter(|it| it.1.client.is_none());
        self.has_lost_a_rank().then(|| name(lost.map(|it| *it.0)))?
    }

    fn whole(&self) -> impl DoubleEndedIterator<Item = (u64, &Result<Merged>)> {
        self.versions.iter().filter_map(|(number, version)| match version {
            Version::Whole(merged) if !self.has_lost_a_rank() => Some((*number, merged)),
            _ => None,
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
            match (self.name_lost(), self.restarted) {
                (Some(lost), _) if self.versions.contains_key(&version) => {
                    return Some(Error::unavailable(format!("version {version}: {lost} has gone")));
                }
                (Some(lost), _) => format!("is not there, and {lost} has gone"),
                (_, Some(rank)) => format!("is from before rank {rank} restarted"),
                _ => "was skipped or has been retired".into(),
            }
        } else {
            self.versions.range(version..).next()?;
            let has_passed = |(number, rank): &(&u32, &Rank)| {
                rank.latest.as_ref().is_some_and(|it| it.0 >= version)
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
        matches!(self.versions.get(&version), Some(Version::Partial(it, _)) if it.contains_key(&rank))
    }

    /// The version that some ranks have published, and that would satisfy `want`.
    fn partial(&self, want: Want) -> Option<u64> {
        let fits = |number: &u64| match want {
            Want::Exactly(version) => *number == version && Some(version) > self.floor,
            Want::Newest(after) => Some(*number) > after.max(self.floor),
        };
        self.versions.keys().copied().rfind(fits)
    }

    /// `None` unless a rank has gone, or only some have published what `want` waits for. Otherwise,
    /// whether any is not even connected.
    pub fn lacks_a_rank(&self, want: Want) -> Option<bool> {
        let is_lacking = self.has_lost_a_rank() || self.partial(want).is_some();
        is_lacking.then_some(self.by_client.len() < self.size as usize)
    }

    /// Why [`find`](Self::find) has nothing yet.
    pub fn explain(&self, want: Want) -> String {
        let is_absent = |it: &u32| self.ranks.get(it).is_none_or(|rank| rank.client.is_none());
        let absent = name((0..self.size).filter(is_absent));
        let absent = absent.map(|it| format!("; no publisher is connected for {it}"));
        let restarted = self.restarted.map(|it| format!("; rank {it} has restarted"));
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
        waiting + &absent.or(restarted).unwrap_or_default()
    }
}

pub fn taken_over(rank: u32) -> Error {
    Error::new(Code::AlreadyExists, format!("another publisher has taken over rank {rank}"))
}

fn name(mut ranks: impl Iterator<Item = u32>) -> Option<String> {
    let named = Vec::from_iter(ranks.by_ref().take(MAX_NAMED).map(|it| format!("rank {it}")));
    let more = ranks.next().map_or("", |_| " and more");
    (!named.is_empty()).then(|| named.join(", ") + more)
}
