//! The table of inboxes: for each prefix, the values that are yet to be offered.
//!
//! An offer does not move its value, which stays in the queue of its key. It only keeps the inboxes
//! from offering that again. So an offer that is dropped has nothing to give back.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::{Arc, OnceLock},
};

use hashbrown::HashMap;

use super::arrivals::{Arrival, Arrivals};
use crate::{
    Error, key,
    protocol::{
        IdMap, PeerId,
        env::Env,
        ids::{ArrivalId, Id, ReceiveId, Turn},
        outcome::Place,
    },
};

/// Libraries on a worker name their own values so. Only an inbox that asks for them sees them.
const RESERVED: &str = "tensorlane.";
/// Inboxes that are kept up to date while nobody waits on them. Opening one reads all its values.
const MAX_IDLE: usize = 64;

/// Why a value is no longer on offer.
#[derive(Clone)]
pub enum Gone {
    Received,
    Discarded(Error),
}

/// One offer of a value.
#[derive(Clone)]
pub struct OfferId {
    arrival: ArrivalId,
    /// The wait that it answered.
    holder: ReceiveId,
    gone: Arc<OnceLock<Gone>>,
}

impl OfferId {
    pub(super) fn arrival(&self) -> ArrivalId {
        self.arrival
    }

    /// Whether its value may still be there.
    pub fn is_open(&self) -> bool {
        self.gone().is_none()
    }

    pub(super) fn gone(&self) -> Option<&Gone> {
        self.gone.get()
    }
}

/// A value's edge, sender, step and id: in this order, a prefix is a range and so is a key.
type Entry = (Box<str>, PeerId, u64, ArrivalId);

#[derive(Default)]
pub struct Inboxes {
    /// Every value that may be offered, from the first wait on.
    values: Option<BTreeSet<Entry>>,
    open: HashMap<Arc<str>, Inbox>,
    /// How many prefixes have each length, so that a name finds its inboxes in few lookups.
    lengths: BTreeMap<usize, usize>,
    waiters: IdMap<ReceiveId, Arc<str>>,
    /// Those that may have both a value and a waiter.
    ready: BTreeSet<Arc<str>>,
    /// Those that may have a waiter, and values of none but stalled senders.
    blocked: BTreeSet<Arc<str>>,
    /// Those that have no waiter, longest first.
    idle: VecDeque<Arc<str>>,
    /// The values that have been offered, or have lost their turn.
    records: IdMap<ArrivalId, Record>,
    /// When each sender's value was last offered.
    served: IdMap<PeerId, Turn>,
}

struct Inbox {
    prefix: Arc<str>,
    values: BTreeMap<PeerId, BTreeSet<(Turn, ArrivalId)>>,
    waiters: BTreeSet<ReceiveId>,
}

impl Inbox {
    /// The next value of each sender.
    fn heads(&self) -> impl Iterator<Item = (PeerId, (Turn, ArrivalId))> {
        self.values.iter().filter_map(|(peer, values)| Some((*peer, *values.first()?)))
    }
}

struct Record {
    turn: Turn,
    holder: Option<ReceiveId>,
    gone: Arc<OnceLock<Gone>>,
}

fn covers(prefix: &str, edge: &str) -> bool {
    let name = key::name_of(edge);
    name.starts_with(prefix) && (!name.starts_with(RESERVED) || prefix.starts_with(RESERVED))
}

fn entry(arrival: &Arrival) -> Option<Entry> {
    let Place { peer, step, arrival: id, .. } = arrival.place();
    Some((arrival.edge()?.into(), peer, step, id))
}

impl Inboxes {
    fn turn(&self, id: ArrivalId) -> Turn {
        self.records.get(&id).map_or(Turn::new(id.number()), |record| record.turn)
    }

    /// Whether it is there to be taken, and no offer of it is open.
    fn may_offer(&self, arrival: &Arrival) -> bool {
        let record = self.records.get(&arrival.place().arrival);
        !arrival.is_gap()
            && arrival.taker().is_none()
            && record.is_none_or(|it| it.holder.is_none())
    }

    pub fn add_waiter(&mut self, prefix: &str, id: ReceiveId, arrivals: &Arrivals) {
        if self.values.is_none() {
            self.values =
                Some(arrivals.iter().filter(|it| self.may_offer(it)).filter_map(entry).collect());
        }
        let mut inbox = self.open.remove(prefix).unwrap_or_else(|| self.new_inbox(prefix));
        self.idle.retain(|it| !Arc::ptr_eq(it, &inbox.prefix));
        inbox.waiters.insert(id);
        self.waiters.insert(id, inbox.prefix.clone());
        self.ready.insert(inbox.prefix.clone());
        self.open.insert(inbox.prefix.clone(), inbox);
    }

    fn new_inbox(&mut self, prefix: &str) -> Inbox {
        *self.lengths.entry(prefix.len()).or_default() += 1;
        let mut values = BTreeMap::<_, BTreeSet<_>>::new();
        let from = self
            .values
            .iter()
            .flat_map(|it| it.range((prefix.into(), PeerId::MIN, 0, ArrivalId::MIN)..));
        for (_, peer, _, id) in
            from.take_while(|it| it.0.starts_with(prefix)).filter(|it| covers(prefix, &it.0))
        {
            values.entry(*peer).or_default().insert((self.turn(*id), *id));
        }
        Inbox { prefix: prefix.into(), values, waiters: BTreeSet::new() }
    }

    pub fn remove_waiter(&mut self, id: ReceiveId) {
        let Some(prefix) = self.waiters.remove(&id) else { return };
        if self
            .open
            .get_mut(&prefix)
            .is_some_and(|it| it.waiters.remove(&id) && it.waiters.is_empty())
        {
            self.idle.push_back(prefix);
        }
        if self.idle.len() > MAX_IDLE
            && let Some(oldest) = self.idle.pop_front()
        {
            self.open.remove(&oldest);
            self.lengths.entry(oldest.len()).and_modify(|count| *count -= 1);
            self.lengths.retain(|_, count| *count > 0);
        }
    }

    /// Lists a value, if it may be offered.
    #[inline]
    pub fn add(&mut self, arrival: &Arrival) {
        if self.values.is_some() && self.may_offer(arrival) {
            self.list(arrival, true);
        }
    }

    #[inline]
    pub fn remove(&mut self, arrival: &Arrival) {
        if self.values.is_some() {
            self.list(arrival, false);
        }
    }

    fn list(&mut self, arrival: &Arrival, is_listed: bool) {
        let Some(entry @ (_, peer, _, id)) = &entry(arrival) else { return };
        let place = (self.turn(*id), *id);
        let prefixes = self.lengths.keys().filter_map(|len| entry.0.get(..*len));
        for prefix in prefixes.filter(|prefix| covers(prefix, &entry.0)) {
            let Some(Inbox { prefix, values, waiters }) = self.open.get_mut(prefix) else {
                continue;
            };
            if is_listed {
                values.entry(*peer).or_default().insert(place);
                self.ready.extend(waiters.first().map(|_| prefix.clone()));
            } else if values.get_mut(peer).is_some_and(|it| it.remove(&place) && it.is_empty()) {
                values.remove(peer);
            }
        }
        let values = self.values.get_or_insert_default();
        _ = if is_listed { values.insert(entry.clone()) } else { values.remove(entry) };
    }

    /// Forgets a value, and lets its offers know why.
    #[inline]
    pub fn end(&mut self, arrival: &Arrival, why: impl FnOnce() -> Gone) {
        self.remove(arrival);
        if !self.records.is_empty()
            && let Some(record) = self.records.remove(&arrival.place().arrival)
        {
            record.gone.get_or_init(why);
        }
    }

    fn record(&mut self, id: ArrivalId) -> &mut Record {
        let turn = self.turn(id);
        self.records.entry(id).or_insert_with(|| Record {
            turn,
            holder: None,
            gone: Arc::default(),
        })
    }

    /// Puts a value behind the others of its sender.
    fn move_back(&mut self, env: &mut Env, arrival: &Arrival) {
        self.remove(arrival);
        self.record(arrival.place().arrival).turn = env.new_id();
        self.add(arrival);
    }

    /// Lets a value be offered again. With `offer`, only if that is the one that is open.
    pub fn reopen(&mut self, env: &mut Env, arrival: &Arrival, offer: Option<&OfferId>) {
        match self.records.get_mut(&arrival.place().arrival) {
            Some(record) if offer.is_none_or(|it| record.holder == Some(it.holder)) => {
                record.holder = None;
                self.move_back(env, arrival);
            }
            _ => self.add(arrival),
        }
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        !self.ready.is_empty()
    }

    /// The next value of each sender, in each inbox.
    pub fn heads(&self) -> impl Iterator<Item = (PeerId, ArrivalId)> {
        self.open.values().flat_map(Inbox::heads).map(|(peer, (_, id))| (peer, id))
    }

    /// A waiter, the value whose turn it is, and whether other senders have any. Senders take turns,
    /// and those that are `stalled` have none. The longer of two prefixes has the first choice.
    pub fn next(
        &mut self,
        mut stalled: impl FnMut(PeerId) -> bool,
    ) -> Option<(ReceiveId, ArrivalId, bool)> {
        loop {
            if let Some(inbox) = self.open.get(self.ready.last()?)
                && let Some(waiter) = inbox.waiters.first()
                && !inbox.values.is_empty()
            {
                let heads = inbox.heads().filter(|(peer, _)| !stalled(*peer));
                match heads.min_by_key(|&(peer, head)| (self.served.get(&peer), head)) {
                    Some((_, (_, id))) => return Some((*waiter, id, inbox.values.len() > 1)),
                    None => _ = self.blocked.insert(inbox.prefix.clone()),
                }
            }
            self.ready.pop_last();
        }
    }

    /// Whether any may be waiting for a stalled sender, and so needs [`Self::unblock`] in a while.
    pub fn is_blocked(&self) -> bool {
        !self.blocked.is_empty()
    }

    pub fn unblock(&mut self) {
        self.ready.append(&mut self.blocked);
    }

    /// What to offer in the turn of this value: an earlier one on its key that has lost its turn, or
    /// else the value itself.
    pub fn first_on_key(&mut self, env: &mut Env, arrival: &Arrival) -> ArrivalId {
        let id = arrival.place().arrival;
        let from = entry(arrival).map(|(edge, peer, step, _)| (edge, peer, step, ArrivalId::MIN));
        let first = self
            .values
            .as_ref()
            .zip(from)
            .and_then(|(all, from)| Some(all.range(from..).next()?.3));
        let Some(first) = first.filter(|first| *first != id) else { return id };
        self.move_back(env, arrival);
        first
    }

    pub fn offer(&mut self, env: &mut Env, holder: ReceiveId, arrival: &Arrival) -> OfferId {
        self.remove_waiter(holder);
        self.remove(arrival);
        self.served.insert(arrival.peer(), env.new_id());
        let arrival = arrival.place().arrival;
        let record = self.record(arrival);
        record.holder = Some(holder);
        OfferId { arrival, holder, gone: record.gone.clone() }
    }

    pub fn forget_peer(&mut self, peer: PeerId) {
        self.served.remove(&peer);
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
            && self.waiters.is_empty()
            && self.values.iter().all(BTreeSet::is_empty)
            && self.open.values().all(|it| it.values.is_empty() && it.waiters.is_empty())
    }
}
