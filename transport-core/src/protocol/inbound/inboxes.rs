//! The table of inboxes: for each prefix, the values that are yet to be offered.
//!
//! An offer does not move its value, which stays in the queue of its key. It only keeps the inboxes
//! from offering that again. So an offer that is dropped has nothing to give back.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, OnceLock},
};

use super::arrivals::{Arrival, Arrivals};
use crate::{
    Error, key,
    protocol::{
        IdMap, PeerId,
        env::Env,
        ids::{ArrivalId, Id, ReceiveId, Turn},
    },
};

/// Libraries on a worker name their own values so. Only an inbox that asks for them sees them.
const RESERVED: &str = "tensorlane.";
/// Inboxes that are kept up to date while nobody waits on them. Opening one reads every arrival.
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

#[derive(Default)]
pub struct Inboxes {
    /// The one that was waited on last comes last.
    open: Vec<Inbox>,
    /// The values that have been offered, or have lost their turn.
    records: IdMap<ArrivalId, Record>,
    /// When each sender's value was last offered.
    served: IdMap<PeerId, Turn>,
    /// Whether an inbox may have both a value and a waiter.
    has_work: bool,
}

struct Inbox {
    prefix: Box<str>,
    values: BTreeMap<PeerId, BTreeSet<(Turn, ArrivalId)>>,
    waiters: BTreeSet<ReceiveId>,
}

struct Record {
    turn: Turn,
    holder: Option<ReceiveId>,
    gone: Arc<OnceLock<Gone>>,
}

impl Inbox {
    fn covers(&self, arrival: &Arrival) -> bool {
        arrival.edge().map(key::name_of).is_some_and(|name| {
            name.starts_with(&*self.prefix)
                && (!name.starts_with(RESERVED) || self.prefix.starts_with(RESERVED))
        })
    }

    fn insert(&mut self, arrival: &Arrival, turn: Turn) {
        if self.covers(arrival) {
            self.values.entry(arrival.peer()).or_default().insert((turn, arrival.place().arrival));
        }
    }
}

impl Inboxes {
    fn turn(&self, id: ArrivalId) -> Turn {
        self.records.get(&id).map_or(Turn::new(id.number()), |record| record.turn)
    }

    /// Whether it is there to be taken, and no offer of it is open.
    pub fn may_offer(&self, arrival: &Arrival) -> bool {
        let record = self.records.get(&arrival.place().arrival);
        !arrival.is_gap()
            && arrival.taker().is_none()
            && record.is_none_or(|it| it.holder.is_none())
    }

    pub fn add_waiter(&mut self, prefix: &str, id: ReceiveId, arrivals: &Arrivals) {
        let known = self.open.iter().position(|it| *it.prefix == *prefix);
        let mut inbox = known.map(|at| self.open.remove(at)).unwrap_or_else(|| {
            let (values, waiters) = Default::default();
            let mut inbox = Inbox { prefix: prefix.into(), values, waiters };
            for arrival in arrivals.iter().filter(|it| self.may_offer(it)) {
                inbox.insert(arrival, self.turn(arrival.place().arrival));
            }
            inbox
        });
        inbox.waiters.insert(id);
        self.open.push(inbox);
        let idle = self.open.iter().filter(|it| it.waiters.is_empty()).count();
        let mut excess = idle.saturating_sub(MAX_IDLE);
        self.open.retain(|it| {
            let goes = excess > 0 && it.waiters.is_empty();
            excess -= usize::from(goes);
            !goes
        });
        self.has_work = true;
    }

    pub fn remove_waiter(&mut self, id: ReceiveId) {
        self.open.iter_mut().for_each(|inbox| _ = inbox.waiters.remove(&id));
    }

    /// Lists a value in the inboxes that cover it, if it may be offered.
    #[inline]
    pub fn add(&mut self, arrival: &Arrival) {
        if !self.open.is_empty() && self.may_offer(arrival) {
            let turn = self.turn(arrival.place().arrival);
            self.open.iter_mut().for_each(|inbox| inbox.insert(arrival, turn));
            self.has_work = true;
        }
    }

    #[inline]
    pub fn remove(&mut self, arrival: &Arrival) {
        let (peer, id) = (arrival.peer(), arrival.place().arrival);
        for at in 0..self.open.len() {
            let (turn, values) = (self.turn(id), &mut self.open[at].values);
            if values.get_mut(&peer).is_some_and(|it| it.remove(&(turn, id)) && it.is_empty()) {
                values.remove(&peer);
            }
        }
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
    pub fn move_back(&mut self, env: &mut Env, arrival: &Arrival) {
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
        self.has_work
    }

    /// A waiter, the value whose turn it is, and whether other senders have any. Senders take turns,
    /// but for those that are `stalled`.
    pub fn next(
        &mut self,
        mut stalled: impl FnMut(PeerId) -> bool,
    ) -> Option<(ReceiveId, ArrivalId, bool)> {
        let ready = self.open.iter().filter(|it| !it.values.is_empty());
        let oldest = ready.filter_map(|it| Some((*it.waiters.first()?, it))).min_by_key(|it| it.0);
        self.has_work = oldest.is_some();
        let (waiter, inbox) = oldest?;
        let heads =
            inbox.values.iter().filter_map(|(peer, values)| Some((*peer, *values.first()?)));
        let (_, (_, id)) =
            heads.min_by_key(|&(peer, head)| (stalled(peer), self.served.get(&peer), head))?;
        Some((waiter, id, inbox.values.len() > 1))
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
            && self.open.iter().all(|it| it.values.is_empty() && it.waiters.is_empty())
    }
}
