//! How two workers' ports pair up into rails.

use std::cmp::Reverse;

use crate::{
    options::{Number, Options},
    ports::{preference, shared_partition},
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

/// Pairs each of the dialler's ports with at most one of the other side's: in their order, except
/// that ports in one subnet go together. Returns their indices and their GIDs, fastest first.
pub(crate) fn pair(dialler: &[Port], other: &[Port]) -> Vec<([usize; 2], [Gid; 2])> {
    let all = (0..dialler.len()).flat_map(|a| (0..other.len()).map(move |b| [a, b]));
    let mut all =
        Vec::from_iter(all.filter_map(|[a, b]| Some(([a, b], best_gids(&dialler[a], &other[b])?))));
    let gigabits = |[a, b]: [usize; 2]| dialler[a].gigabits.min(other[b].gigabits);
    all.sort_by_key(|(indices, gids)| Reverse((gigabits(*indices), pair_preference(gids))));
    let mut pairs = Vec::<([usize; 2], _)>::new();
    for ([a, b], gids) in all {
        if pairs.iter().all(|([x, y], _)| *x != a && *y != b) {
            pairs.push(([a, b], gids));
        }
    }
    pairs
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
        pair(dialler, other).into_iter().map(|(indices, _)| indices).collect()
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
