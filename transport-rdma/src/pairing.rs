//! How two workers' ports pair up into rails.

use std::cmp::Reverse;

use crate::{
    options::{Number, Options},
    ports::{preference, shared_partition},
    topology::is_fast_enough,
    verbs::{Gid, Path, Port},
};

/// A guess, as a GID has no prefix length: /24 for IPv4, and otherwise /64.
fn share_a_subnet([a, b]: &[Gid; 2]) -> bool {
    let host_bits = if a.address.to_ipv4_mapped().is_some() { 8 } else { 64 };
    (a.address.to_bits() ^ b.address.to_bits()) >> host_bits == 0
}

/// The best two GIDs that can talk to each other.
fn best_gids(a: &Port, b: &Port) -> Option<[Gid; 2]> {
    shared_partition(a, b)?;
    let all = a.gids.iter().flat_map(|a| b.gids.iter().map(|b| [*a, *b]));
    let alike = all.filter(|[x, y]| !a.is_ethernet || preference(x) == preference(y));
    alike
        .filter(|_| a.is_ethernet == b.is_ethernet)
        .min_by_key(|gids| Reverse(pair_preference(gids)))
}

fn pair_preference(gids: &[Gid; 2]) -> (bool, bool, bool) {
    let (is_roce_v2, routable, _) = preference(&gids[0]);
    (is_roce_v2, routable, share_a_subnet(gids))
}

/// Every two ports that might work together, the dialler's first, by their indices and with their
/// GIDs. The fastest come first, then those in one subnet, and otherwise they are in order.
pub(crate) fn candidates(dialler: &[Port], other: &[Port]) -> Vec<([usize; 2], [Gid; 2])> {
    let all = (0..dialler.len()).flat_map(|a| (0..other.len()).map(move |b| [a, b]));
    let mut all =
        Vec::from_iter(all.filter_map(|[a, b]| Some(([a, b], best_gids(&dialler[a], &other[b])?))));
    let gigabits = |[a, b]: [usize; 2]| dialler[a].gigabits.min(other[b].gigabits);
    all.sort_by_key(|(indices, gids)| Reverse((gigabits(*indices), pair_preference(gids))));
    all
}

/// Which [`candidates`] are tried while a link is made, and which are kept, each by its index. Both
/// sides come to the same answers.
pub(crate) struct Matching(Vec<Candidate>);

struct Candidate {
    ends: [u8; 2],
    gigabits: u32,
    works: Option<bool>,
}

impl Matching {
    pub(crate) fn new(candidates: impl Iterator<Item = ([u8; 2], u32)>) -> Self {
        Self(candidates.map(|(ends, gigabits)| Candidate { ends, gigabits, works: None }).collect())
    }

    pub(crate) fn record(&mut self, at: usize, works: bool) {
        self.0[at].works = Some(works);
    }

    fn with_outcome(&self, works: Option<bool>) -> Vec<usize> {
        (0..self.0.len()).filter(|at| self.0[*at].works == works).collect()
    }

    /// For each end of a candidate, whether one of `others` has that port.
    fn shared_ends(&self, at: usize, others: &[usize]) -> [bool; 2] {
        [0, 1].map(|end| others.iter().any(|it| self.0[*it].ends[end] == self.0[at].ends[end]))
    }

    /// Adds to `chosen` each of `from` that has at least `new_ports` which none so far has.
    fn choose(&self, chosen: &mut Vec<usize>, from: &[usize], new_ports: usize) {
        for &at in from {
            if self.shared_ends(at, chosen).iter().filter(|it| !**it).count() >= new_ports {
                chosen.push(at);
            }
        }
    }

    /// By the rule that ranks cards, so that memory has a rail at the card that it is given.
    fn is_fast(&self, at: usize) -> bool {
        let mut working = self.0.iter().filter(|it| it.works == Some(true));
        working.all(|it| is_fast_enough(self.0[at].gigabits, it.gigabits))
    }

    /// Each port with at most one of the other side's.
    pub(crate) fn first_round(&self) -> Vec<usize> {
        let mut chosen = Vec::new();
        self.choose(&mut chosen, &self.with_outcome(None), 2);
        chosen
    }

    /// After failures, new partners for the ports that have no rail: each other, in case the cables
    /// are in another order, and a port that works, in case only the old partner is dead.
    pub(crate) fn second_round(&self) -> Vec<usize> {
        let [working, mut failed, mut untried] =
            [Some(true), Some(false), None].map(|works| self.with_outcome(works));
        failed.retain(|at| self.is_fast(*at));
        untried.retain(|at| !failed.is_empty() && self.is_fast(*at));
        let (mut both_new, mut one_new): (Vec<_>, Vec<_>) =
            untried.into_iter().partition(|at| self.shared_ends(*at, &working) == [false; 2]);
        // The list may be cut short, so it starts with a rail for each port that has had no try.
        let mut chosen = [&working[..], &failed].concat();
        let tried = chosen.len();
        self.choose(&mut chosen, &both_new, 2);
        let mut chosen = chosen.split_off(tried);
        both_new.retain(|at| !chosen.contains(at));
        one_new.retain(|at| self.shared_ends(*at, &failed) != [false; 2]);
        let mut covered = working.clone();
        self.choose(&mut covered, &one_new, 1);
        chosen.extend(covered.split_off(working.len()).into_iter().chain(both_new));
        chosen
    }

    /// Enough of the fast rails that work to give each of their ports one.
    pub(crate) fn kept(&self) -> Vec<usize> {
        let (mut working, mut kept) = (self.with_outcome(Some(true)), Vec::new());
        working.retain(|at| self.is_fast(*at));
        self.choose(&mut kept, &working, 2);
        self.choose(&mut kept, &working, 1);
        kept
    }

    /// The rails that the link may have, now or later. None is at a port that has only failed.
    pub(crate) fn usable(&self) -> Vec<usize> {
        let (kept, failed) = (self.kept(), self.with_outcome(Some(false)));
        let is_usable = |at: &usize| {
            let (kept, has_failed) = (self.shared_ends(*at, &kept), self.shared_ends(*at, &failed));
            !failed.contains(at)
                && self.is_fast(*at)
                && (0..2).all(|end| kept[end] || !has_failed[end])
        };
        (0..self.0.len()).filter(is_usable).collect()
    }
}

pub(crate) fn path([ours, theirs]: [&Port; 2], gids: [Gid; 2], options: &Options) -> Path {
    let routed = ours.is_ethernet || ours.needs_route_header || theirs.needs_route_header;
    let [timeout, retry_count] = options.retries(ours.is_software);
    Path {
        port: ours.number,
        gids: Some(gids).filter(|gids| routed || !share_a_subnet(gids)),
        remote_lid: theirs.lid,
        mtu: ours.mtu.min(theirs.mtu).max(256),
        max_reads: ours.max_reads.min(theirs.max_reads),
        pkey_index: shared_partition(ours, theirs).unwrap_or(0),
        service_level: options.get(Number::ServiceLevel) as u8,
        traffic_class: options.get(Number::TrafficClass) as u8,
        timeout,
        retry_count,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ports::{narrow, tests::roce};

    fn infiniband(lid: u16, address: &str) -> Port {
        let gids = vec![Gid { index: 0, address: address.parse().unwrap(), is_roce_v2: false }];
        Port { is_ethernet: false, needs_route_header: false, lid, gids, ..roce(&[]) }
    }

    fn indices(dialler: &[Port], other: &[Port]) -> Vec<[usize; 2]> {
        let all = candidates(dialler, other);
        let matching = Matching::new(all.iter().map(|(ends, _)| (ends.map(|it| it as u8), 0)));
        matching.first_round().into_iter().map(|at| all[at].0).collect()
    }

    /// For hosts of four equal ports: the rails that are kept, and how many were tried and are usable.
    fn matched(works: impl Fn([u8; 2]) -> bool) -> (Vec<[u8; 2]>, usize, usize) {
        let all = Vec::from_iter((0..16).map(|at| [at / 4, at % 4]));
        let (mut matching, mut tried) = (Matching::new(all.iter().map(|ends| (*ends, 100))), 0);
        for round in [Matching::first_round, Matching::second_round] {
            for at in round(&matching) {
                matching.record(at, works(all[at]));
                tried += 1;
            }
        }
        (matching.kept().into_iter().map(|at| all[at]).collect(), tried, matching.usable().len())
    }

    #[test]
    fn the_ports_of_a_failed_pair_get_new_partners() {
        assert_eq!(matched(|_| true), (vec![[0, 0], [1, 1], [2, 2], [3, 3]], 4, 16));
        assert_eq!(matched(|[a, b]| a + b == 3), (vec![[0, 3], [1, 2], [2, 1], [3, 0]], 16, 4));
        // The dead port's partner is still used.
        assert_eq!(matched(|[a, _]| a != 2), (vec![[0, 0], [1, 1], [3, 3], [0, 2]], 6, 12));
        assert_eq!(matched(|_| false), (vec![], 16, 0));
    }

    #[test]
    fn the_gids_are_routable_roce_v2_ones_of_one_family() {
        let ours = roce(&["fe80::1", "::ffff:169.254.0.1", "fd00::1", "::ffff:10.0.0.1"]);
        let chosen = |theirs: &[&str]| {
            let ours = narrow(ours.clone(), &Options::default()).unwrap();
            best_gids(&ours, &roce(theirs)).map(|gids| gids.map(|gid| gid.index))
        };
        assert_eq!(chosen(&["fe80::2", "::ffff:10.9.0.2"]), Some([11, 7]));
        assert_eq!(chosen(&["fe80::2", "fd01::2"]), Some([9, 7]));
        assert_eq!(chosen(&["fe80::2"]), Some([5, 5]));
        assert_eq!(chosen(&[]), None);
    }

    #[test]
    fn rails_pair_in_order_unless_their_subnets_say_otherwise() {
        let on = |address: &str| roce(&[&format!("::ffff:{address}")]);
        let ours = [on("10.0.1.1"), on("10.0.2.1")];
        assert_eq!(indices(&ours, &[on("10.0.2.2"), on("10.0.1.2")]), [[0, 1], [1, 0]]);
        assert_eq!(indices(&ours, &[on("10.7.2.2"), on("10.7.1.2")]), [[0, 0], [1, 1]]);
        assert_eq!(indices(&ours, &[on("10.0.2.2")]), [[1, 0]]);
        let mixed = [infiniband(3, "fe80::3"), on("10.0.1.2")];
        assert_eq!(indices(&ours, &mixed), [[0, 1]]);
        assert_eq!(indices(&[infiniband(4, "fe80::4")], &mixed), [[0, 0]]);
        let unequal = [on("10.0.1.2"), Port { gigabits: 400, ..infiniband(3, "fe80::3") }];
        assert_eq!(indices(&unequal, &unequal), [[1, 1], [0, 0]]);
    }

    #[test]
    fn infiniband_needs_a_route_header_only_between_subnets() {
        let to = |theirs: Port| {
            let ours = infiniband(3, "fe80::3");
            path([&ours, &theirs], [ours.gids[0], theirs.gids[0]], &Options::default())
        };
        let near = to(Port { mtu: 2048, ..infiniband(4, "fe80::4") });
        assert_eq!((near.gids, near.remote_lid, near.mtu), (None, 4, 2048));
        assert!(to(infiniband(4, "fec0::4")).gids.is_some());
    }
}
