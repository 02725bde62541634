//! Which readers hold which chunks, and whom each takes them from.
//!
//! A reader gets the holder that has the least to do, so those that start together form a chain, and
//! every link carries one copy. It only gets one that is complete or that came before it, so no
//! readers wait for each other in a circle.

use std::{cmp::Reverse, iter::successors, time::Instant};

use hashbrown::HashMap;

use super::{Group, Relay};
use crate::wire::{Contact, Host, RELAY_WINDOW, STALL_LIMIT};

/// Readers of a group that may leave a relay for the trainers only because it is slow.
const MAX_ESCAPES: usize = 1;

#[derive(Default)]
pub struct Holders {
    /// By client: the version that it is updating to, and when it was last heard.
    updating: HashMap<u64, (u64, Instant)>,
    holders: HashMap<u64, Holder>,
    last_ticket: u64,
}

struct Holder {
    group: Group,
    relay: Relay,
    /// The ticket and host of its own relay, while it has one.
    source: Option<(u64, Host)>,
    /// How often it has found that relay slow, and was told to stay.
    complaints: usize,
    /// What it held when it last said.
    chunks: usize,
    is_complete: bool,
    /// It has failed a reader since it entered or completed.
    is_suspect: bool,
    has_escaped: bool,
}

impl Holders {
    pub fn begin_update(&mut self, client: u64, version: u64, now: Instant) {
        self.updating.insert(client, (version, now));
    }

    pub fn heard(&mut self, client: u64, now: Instant) {
        self.updating.entry(client).and_modify(|it| it.1 = now);
    }

    pub fn end_update(&mut self, client: u64) {
        self.updating.remove(&client);
    }

    /// Until when `version` has a reader that counts as live, if it has one now.
    pub fn read_until(&self, version: u64, now: Instant) -> Option<Instant> {
        let readers = self.updating.values().filter(|it| it.0 == version);
        readers.map(|it| it.1 + STALL_LIMIT).max().filter(|until| *until > now)
    }

    pub fn enter(
        &mut self,
        client: u64,
        group: Group,
        (contact, topic): (Contact, u64),
        now: Instant,
    ) -> Option<Relay> {
        self.last_ticket += 1;
        let relay = Relay { ticket: self.last_ticket, contact, topic };
        let holder = Holder {
            group,
            relay,
            source: None,
            complaints: 0,
            chunks: 0,
            is_complete: false,
            is_suspect: false,
            has_escaped: false,
        };
        self.holders.insert(client, holder);
        self.assign(client, now)
    }

    pub fn holds(&mut self, client: u64, chunks: usize) {
        self.holders.entry(client).and_modify(|it| it.chunks = chunks);
    }

    pub fn complete(&mut self, client: u64) {
        if let Some(holder) = self.holders.get_mut(&client) {
            (holder.is_complete, holder.is_suspect, holder.source) = (true, false, None);
        }
    }

    pub fn leave(&mut self, client: u64) {
        self.holders.remove(&client);
    }

    /// Gives `client` another source than the relay with this ticket, which nobody gets any more.
    /// If that is only slow it may have to stay.
    pub fn replace(
        &mut self,
        client: u64,
        ticket: u64,
        is_slow: bool,
        now: Instant,
    ) -> Option<Relay> {
        let reader = self.holders.get(&client)?;
        let needs_trainers = self.candidates(client, now).all(|it| it.relay.ticket == ticket);
        let escapes = self.holders.values().filter(|it| it.group == reader.group && it.has_escaped);
        let stays = is_slow
            && (needs_trainers && escapes.count() >= MAX_ESCAPES || self.is_not_its_turn(reader));
        if let Some(old) = self.holders.values_mut().find(|it| it.relay.ticket == ticket) {
            if stays {
                let old = old.relay.clone();
                self.holders.get_mut(&client)?.complaints += 1;
                return Some(old);
            }
            old.is_suspect = true;
        }
        self.holders.get_mut(&client)?.has_escaped |= is_slow && needs_trainers;
        self.assign(client, now)
    }

    /// One slow link starves the whole chain behind it, and if every reader there left its relay, they
    /// would crowd on the few others. So the first leaves, which mends it for all. Each later one
    /// is put off once for every starved reader before it, since that may have a slow link itself.
    fn is_not_its_turn(&self, reader: &Holder) -> bool {
        let relay_of = |holder: &&Holder| {
            let (ticket, _) = holder.source?;
            self.holders.values().find(|it| it.relay.ticket == ticket)
        };
        let is_starved = |(hops, it): &(usize, &Holder)| {
            it.source.is_some() && it.chunks <= reader.chunks.saturating_add(hops * RELAY_WINDOW)
        };
        let before = successors(Some(reader), relay_of).enumerate().skip(1);
        before.take_while(is_starved).nth(reader.complaints).is_some()
    }

    /// Any source that `client` could have in place of its own. `None` is the trainers.
    pub fn alternative(&self, client: u64, now: Instant) -> Option<Relay> {
        let own = self.holders.get(&client)?.source.map(|it| it.0);
        let others = self.candidates(client, now).filter(|it| Some(it.relay.ticket) != own);
        let others = Vec::from_iter(others);
        others.get(fastrand::usize(..=others.len())).map(|it| it.relay.clone())
    }

    fn candidates(&self, client: u64, now: Instant) -> impl Iterator<Item = &Holder> {
        let reader = self.holders.get(&client);
        let serves = move |(other, it): &(&u64, &Holder)| {
            let Some(Holder { group, relay, .. }) = reader else { return false };
            let is_live = || self.updating.get(*other).is_some_and(|it| now < it.1 + STALL_LIMIT);
            (it.group.version, it.group.plan) == (group.version, group.plan)
                && group.base.is_none_or(|base| it.group.base == Some(base))
                && (it.is_complete || it.relay.ticket < relay.ticket && is_live())
                && !it.is_suspect
                && it.relay.contact.is_reachable_from(relay.contact.host)
        };
        self.holders.iter().filter(serves).map(|it| it.1)
    }

    /// Prefers the reader's own host, and then a host with few readers elsewhere.
    fn assign(&mut self, client: u64, now: Instant) -> Option<Relay> {
        let host = self.holders.get(&client)?.relay.contact.host;
        let (mut near, mut far) = (HashMap::<u64, usize>::new(), HashMap::<Host, usize>::new());
        for (_, it) in self.holders.iter().filter(|it| *it.0 != client && !it.1.is_suspect) {
            match it.source {
                Some((ticket, at)) if at == it.relay.contact.host => {
                    *near.entry(ticket).or_default() += 1
                }
                Some((_, at)) => *far.entry(at).or_default() += 1,
                None => {}
            }
        }
        let cost = |it: &&Holder| {
            let Relay { ticket, contact, .. } = &it.relay;
            let load = if contact.host == host { near.get(ticket) } else { far.get(&contact.host) };
            (contact.host != host, load.copied(), !it.is_complete, Reverse(*ticket))
        };
        let best = self.candidates(client, now).min_by_key(cost).map(|it| it.relay.clone());
        let reader = self.holders.get_mut(&client)?;
        reader.source = best.as_ref().map(|it| (it.ticket, it.contact.host));
        reader.complaints = 0;
        best
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GROUP: Group = Group { version: 1, plan: 9, base: None };

    /// Clients enter in the order of their numbers, from 1, so those are their tickets too.
    fn enter(
        holders: &mut Holders,
        client: u64,
        group: Group,
        (host, ip): (u64, &str),
    ) -> Option<u64> {
        let (worker, address) = (format!("reader:{client}"), format!("{ip}:1"));
        let contact = Contact { worker, address, incarnation: 1, host: Host(host), inbox: 0 };
        holders.begin_update(client, group.version, Instant::now());
        holders.enter(client, group, (contact, 0), Instant::now()).map(|it| it.ticket)
    }

    fn on_hosts(hosts: &[u64], ip: &str) -> (Holders, Vec<Option<u64>>) {
        let mut holders = Holders::default();
        let sources =
            (1..).zip(hosts).map(|(it, &host)| enter(&mut holders, it, GROUP, (host, ip)));
        let sources = sources.collect();
        (holders, sources)
    }

    #[test]
    fn each_host_takes_in_one_copy_and_sends_out_at_most_one() {
        let (_, sources) = on_hosts(&[1, 2, 1, 2, 3, 1, 3], "192.0.2.1");
        assert_eq!(sources, [None, Some(1), Some(1), Some(2), Some(4), Some(3), Some(5)]);
    }

    #[test]
    fn a_loopback_address_is_given_to_no_other_host() {
        assert_eq!(on_hosts(&[1, 2, 1], "127.0.0.1").1, [None, None, Some(1)]);
    }

    #[test]
    fn a_failed_relay_is_replaced_by_one_before_it_and_never_by_one_behind() {
        let (mut holders, _) = on_hosts(&[1, 2, 3, 4], "192.0.2.1");
        let mut replace =
            |ticket| holders.replace(3, ticket, false, Instant::now()).map(|it| it.ticket);
        assert_eq!([replace(2), replace(1)], [Some(1), None]);
    }

    #[test]
    fn only_one_reader_leaves_a_slow_relay_for_the_trainers() {
        let (mut holders, _) = on_hosts(&[1, 2, 3], "192.0.2.1");
        let mut leave = |it| holders.replace(it, it - 1, true, Instant::now()).map(|it| it.ticket);
        assert_eq!([leave(2), leave(3)], [None, Some(2)]);
    }

    /// A chain in which each holds so many `chunks`. The readers `complain` of their relays in this
    /// order, and the result is whom each has then.
    fn after_complaints(chunks: &[usize], complain: &[u64]) -> Vec<Option<u64>> {
        let (mut holders, _) = on_hosts(&Vec::from_iter(1..=chunks.len() as u64), "192.0.2.1");
        (1..).zip(chunks).for_each(|(client, &chunks)| holders.holds(client, chunks));
        let ask = |&it: &u64| holders.replace(it, it - 1, true, Instant::now());
        complain.iter().map(ask).map(|it| it.map(|it| it.ticket)).collect()
    }

    #[test]
    fn only_the_first_reader_behind_a_slow_link_leaves_whoever_complains_first() {
        let (middle, head) = ([0, 90, 12, 11, 10], [0, 12, 11, 10]);
        assert_eq!(after_complaints(&middle, &[5, 4, 3]), [Some(4), Some(3), Some(1)]);
        assert_eq!(after_complaints(&middle, &[3, 4, 5]), [Some(1), Some(3), Some(4)]);
        assert_eq!(after_complaints(&head, &[4, 3, 2]), [Some(3), Some(2), None]);
    }

    #[test]
    fn a_reader_leaves_a_starved_relay_that_stays_slow() {
        let sources = after_complaints(&[0, 12, 11, 10], &[3, 4, 3]);
        assert_eq!(sources, [Some(2), Some(3), Some(1)]);
    }

    #[test]
    fn a_reader_of_deltas_needs_a_relay_with_its_base_and_any_other_takes_any() {
        let (mut holders, at) = (Holders::default(), (1, "127.0.0.1"));
        let bases = [None, Some(0), Some(0), None];
        let enter = |(client, base)| enter(&mut holders, client, Group { base, ..GROUP }, at);
        assert_eq!(Vec::from_iter((1..).zip(bases).map(enter)), [None, None, Some(2), Some(3)]);
    }

    #[test]
    fn a_reader_that_has_stalled_is_not_offered_and_keeps_no_version() {
        let (mut holders, _) = on_hosts(&[1, 1], "127.0.0.1");
        let later = Instant::now() + STALL_LIMIT;
        assert!(holders.read_until(1, Instant::now()).is_some());
        assert_eq!((holders.read_until(1, later), holders.assign(2, later)), (None, None));
    }
}
