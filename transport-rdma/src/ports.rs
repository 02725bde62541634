//! Which ports a worker offers, and how two workers' ports pair up into rails.

use std::{cmp::Reverse, sync::Arc};

use transport_core::{Code, Error, Result};

use crate::{
    card::Card,
    options::{Number, Options},
    verbs::{Gid, Path, Port},
};

/// More would not fit the handshake's message, and no host has them.
pub(crate) const MAX_RAILS: usize = 32;
const MAX_GIDS: usize = 16;

/// `mlx5_0` or `mlx5_0:2`.
pub(crate) fn split_name(entry: &str) -> (&str, Option<&str>) {
    entry.split_once(':').map_or((entry, None), |(device, port)| (device, Some(port)))
}

/// The ports that are up now and that the options allow, each with its usable GIDs, best first.
pub(crate) fn offer(cards: &[Arc<Card>], options: &Options) -> Result<Vec<(Arc<Card>, Port)>> {
    let (mut offered, mut down, mut unsuitable) = (Vec::new(), Vec::new(), None);
    for (card, number) in candidates(cards, options)? {
        match card.nic.port(number).and_then(|up| up.map(|it| narrow(it, options)).transpose()) {
            Ok(Some(port)) if !port.gids.is_empty() => offered.push((card.clone(), port)),
            Ok(_) => down.push(format!("{}:{number}", card.nic.name)),
            Err(why) if options.devices.is_some() => return Err(why),
            // A setting may be meant for the host's other ports.
            Err(why) => unsuitable = Some(why),
        }
    }
    if offered.is_empty() {
        let why = format!("no RDMA port is up and has an address (tried {})", down.join(", "));
        let error = Error::new(Code::FailedPrecondition, why);
        let error = error.with_remedy("check `rdma link`, and the cable or the subnet manager");
        return Err(unsuitable.unwrap_or(error));
    }
    offered.truncate(MAX_RAILS);
    Ok(offered)
}

fn candidates<'a>(cards: &'a [Arc<Card>], options: &Options) -> Result<Vec<(&'a Arc<Card>, u8)>> {
    let ports_of = |card: &'a Arc<Card>| {
        let (name, count) = (&card.nic.name, card.nic.attributes.phys_port_cnt);
        let numbers = match options.given(Number::Port) {
            Some(port) if port.value > count.into() => {
                return Err(port.refuse(format_args!("{name} has no port {}", port.value)));
            }
            Some(port) => port.value as u8..=port.value as u8,
            None => 1..=count,
        };
        Ok(Vec::from_iter(numbers.map(|number| (card, number))))
    };
    let Some(named) = &options.devices else {
        return Ok(cards.iter().map(ports_of).collect::<Result<Vec<_>>>()?.concat());
    };
    let entry = |entry: &String| {
        let (name, port) = split_name(entry);
        let card = cards.iter().find(|card| card.nic.name == name);
        let card = card.ok_or_else(|| named.refuse(format_args!("there is no device {name:?}")))?;
        let Some(port) = port else { return ports_of(card) };
        let exists = |number: &u8| (1..=card.nic.attributes.phys_port_cnt).contains(number);
        let number = port.parse().ok().filter(exists);
        let number =
            number.ok_or_else(|| named.refuse(format_args!("{name} has no port {port:?}")));
        Ok(vec![(card, number?)])
    };
    Ok(named.value.iter().map(entry).collect::<Result<Vec<_>>>()?.concat())
}

fn narrow(mut port: Port, options: &Options) -> Result<Port> {
    let name = format!("{}:{}", port.device, port.number);
    if let Some(mtu) = options.given(Number::Mtu) {
        if mtu.value > port.mtu {
            return Err(mtu.refuse(format_args!("the active MTU of {name} is {}", port.mtu)));
        }
        port.mtu = mtu.value;
    }
    if let Some(index) =
        options.given(Number::PkeyIndex).filter(|it| it.value >= port.partitions.into())
    {
        return Err(
            index.refuse(format_args!("the table of {name} has {} entries", port.partitions))
        );
    }
    if let Some(index) = options.given(Number::GidIndex).filter(|_| port.is_ethernet) {
        let in_use = Vec::from_iter(port.gids.iter().map(|gid| gid.index));
        port.gids.retain(|gid| u32::from(gid.index) == index.value);
        if port.gids.is_empty() {
            return Err(index.refuse(format_args!("the GIDs of {name} are {in_use:?}")));
        }
    } else if port.is_ethernet {
        port.gids.sort_by_key(|gid| Reverse(preference(gid)));
    }
    port.gids.truncate(if port.is_ethernet { MAX_GIDS } else { 1 });
    Ok(port)
}

/// RoCE v2 comes before v1, which no router passes, and an address that can be routed before one
/// that cannot.
fn preference(gid: &Gid) -> (bool, bool, bool) {
    let ipv4 = gid.address.to_ipv4_mapped();
    let link_local = ipv4.map_or(gid.address.is_unicast_link_local(), |it| it.is_link_local());
    (gid.is_roce_v2, !link_local, ipv4.is_some())
}

/// A guess, as a GID has no prefix length: /24 for IPv4, and otherwise /64.
fn share_a_subnet([a, b]: &[Gid; 2]) -> bool {
    let host_bits = if a.address.to_ipv4_mapped().is_some() { 8 } else { 64 };
    (a.address.to_bits() ^ b.address.to_bits()) >> host_bits == 0
}

/// The best two GIDs that can talk to each other.
fn best_gids(a: &Port, b: &Port) -> Option<[Gid; 2]> {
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
    Path {
        port: ours.number,
        gids: Some(gids).filter(|gids| routed || !share_a_subnet(gids)),
        remote_lid: theirs.lid,
        mtu: ours.mtu.min(theirs.mtu).max(256),
        max_reads: ours.max_reads.min(theirs.max_reads),
        pkey_index: options.get(Number::PkeyIndex) as u16,
        service_level: options.get(Number::ServiceLevel) as u8,
        traffic_class: options.get(Number::TrafficClass) as u8,
        timeout: options.get(Number::Timeout) as u8,
        retry_count: options.get(Number::RetryCount) as u8,
    }
}

/// Such as `mlx5_0:1 (RoCE v2, 10.0.0.7, MTU 4096)`.
pub(crate) fn describe(port: &Port, gid: &Gid, mtu: u32) -> String {
    let address = match (port.is_ethernet, gid.is_roce_v2) {
        (false, _) => format!("InfiniBand, LID {}", port.lid),
        (true, v2) => format!("RoCE v{}, {}", 1 + u8::from(v2), gid.address.to_canonical()),
    };
    format!("{}:{} ({address}, MTU {mtu})", port.device, port.number)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn roce(addresses: &[&str]) -> Port {
        // As on a Mellanox card, each address is there for v1 and then for v2, after some holes.
        let both = addresses.iter().flat_map(|address| [(address, false), (address, true)]);
        let gids = both.zip(4..).map(|((address, is_roce_v2), index)| Gid {
            index,
            address: address.parse().unwrap(),
            is_roce_v2,
        });
        Port {
            device: "card".into(),
            number: 1,
            is_ethernet: true,
            needs_route_header: true,
            lid: 0,
            partitions: 1,
            gids: gids.collect(),
            mtu: 4096,
            max_message: 1 << 30,
            gigabits: 100,
            max_reads: 16,
            has_windows: true,
        }
    }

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
