//! Which ports a worker offers.

use std::{cmp::Reverse, collections::HashSet, net::Ipv6Addr, sync::Arc};

use transport_core::{Code, Error, Result};

use crate::{
    card::Card,
    interfaces::own_gids,
    options::{Number, Options},
    verbs::{Gid, Port},
};

/// More would not fit the handshake's message, and no host has them.
pub(crate) const MAX_RAILS: usize = 32;
const MAX_GIDS: usize = 16;
const MAX_PARTITIONS: usize = 8;

/// `mlx5_0` or `mlx5_0:2`.
pub(crate) fn split_name(entry: &str) -> (&str, Option<&str>) {
    entry.split_once(':').map_or((entry, None), |(device, port)| (device, Some(port)))
}

/// The ports that are up now and that the options allow, each with its usable GIDs, best first.
pub(crate) fn offer(cards: &[Arc<Card>], options: &Options) -> Result<Vec<(Arc<Card>, Port)>> {
    let (mut found, mut down, mut unsuitable) = (Vec::new(), Vec::new(), None);
    // A setting may be meant for the host's other ports.
    let mut leave_out = |why| match options.devices {
        Some(_) => Err(why),
        None => {
            unsuitable = Some(why);
            Ok(())
        }
    };
    for (card, number) in candidates(cards, options)? {
        match card.nic.port(number) {
            Ok(Some(port)) if !port.gids.is_empty() => found.push((card, port)),
            Ok(_) => down.push(format!("{}:{number}", card.nic.name)),
            Err(why) => leave_out(why)?,
        }
    }
    keep_own_gids(&mut found, &own_gids(), options);
    let mut offered = Vec::new();
    for (card, port) in found {
        match narrow(port, options) {
            Ok(port) => offered.push((card.clone(), port)),
            Err(why) => leave_out(why)?,
        }
    }
    if offered.is_empty() {
        let why = format!("no RDMA port is up and has an address (tried {})", down.join(", "));
        let error = Error::new(Code::FailedPrecondition, why);
        let error = error.with_remedy("check `rdma link`, and the cable or the subnet manager");
        return Err(unsuitable.unwrap_or(error));
    }
    offered.truncate(MAX_RAILS);
    for (card, _) in &offered {
        let ports = offered.iter().filter(|(other, _)| other.id == card.id);
        card.location.set_gigabits(ports.map(|(_, port)| port.gigabits).max().unwrap_or(0));
    }
    Ok(offered)
}

/// Leaves each Ethernet port the GIDs that are `own`, as the others are the host's or another
/// container's. A port that has none is left out, unless it was named or no port has any: a
/// container may also be given a card without an interface on it.
fn keep_own_gids<C>(ports: &mut Vec<(C, Port)>, own: &HashSet<Ipv6Addr>, options: &Options) {
    let has_own =
        |port: &Port| port.is_ethernet && port.gids.iter().any(|gid| own.contains(&gid.address));
    if options.devices.is_none() && ports.iter().any(|(_, port)| has_own(port)) {
        ports.retain(|(_, port)| !port.is_ethernet || has_own(port));
    }
    if options.given(Number::GidIndex).is_none() {
        for (_, port) in ports.iter_mut().filter(|(_, port)| has_own(port)) {
            port.gids.retain(|gid| own.contains(&gid.address));
        }
    }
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
        let mut all = cards.iter().map(ports_of).collect::<Result<Vec<_>>>()?.concat();
        let Some(filter) = &options.filter else { return Ok(all) };
        let names =
            Vec::from_iter(all.iter().map(|(card, port)| format!("{}:{port}", card.nic.name)));
        all.retain(|(card, port)| filter.value.allows(&card.nic.name, *port));
        return match all.is_empty() {
            true => Err(filter.refuse(format_args!("it leaves none of {}", names.join(", ")))),
            false => Ok(all),
        };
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

pub(crate) fn narrow(mut port: Port, options: &Options) -> Result<Port> {
    let name = format!("{}:{}", port.device, port.number);
    if let Some(mtu) = options.given(Number::Mtu) {
        if mtu.value > port.mtu {
            return Err(mtu.refuse(format_args!("the active MTU of {name} is {}", port.mtu)));
        }
        port.mtu = mtu.value;
    }
    if let Some(index) = options.given(Number::PkeyIndex) {
        let in_use = Vec::from_iter(port.partitions.iter().map(|it| it.index));
        port.partitions.retain(|it| u32::from(it.index) == index.value);
        if port.partitions.is_empty() {
            return Err(index.refuse(format_args!("the P_Keys of {name} are at {in_use:?}")));
        }
    } else if port.partitions.is_empty() {
        let error = Error::new(Code::FailedPrecondition, format!("{name} is in no partition"));
        return Err(error.with_remedy("have the subnet manager give it a P_Key"));
    }
    port.partitions.sort_by_key(|it| !it.is_full_member);
    port.partitions.truncate(MAX_PARTITIONS);
    if let Some(index) = options.given(Number::GidIndex).filter(|_| port.is_ethernet) {
        let in_use = Vec::from_iter(port.gids.iter().map(|gid| gid.index));
        port.gids.retain(|gid| u32::from(gid.index) == index.value);
        if port.gids.is_empty() {
            return Err(index.refuse(format_args!("the GIDs of {name} are {in_use:?}")));
        }
    } else if port.is_ethernet {
        for wish in &options.gid_wishes {
            if port.gids.iter().any(|gid| wish.is_met_by(gid)) {
                port.gids.retain(|gid| wish.is_met_by(gid));
            }
        }
        port.gids.sort_by_key(|gid| Reverse(preference(gid)));
    }
    port.gids.truncate(if port.is_ethernet { MAX_GIDS } else { 1 });
    Ok(port)
}

/// The index at `ours` of a partition in which the two ports can talk. Both sides find the same one:
/// that in which both are full members, and then the earliest in their tables.
pub(crate) fn shared_partition(ours: &Port, theirs: &Port) -> Option<u16> {
    let pairs = ours.partitions.iter().flat_map(|a| theirs.partitions.iter().map(move |b| (a, b)));
    let usable =
        pairs.filter(|(a, b)| a.number == b.number && (a.is_full_member || b.is_full_member));
    let best = usable.min_by_key(|(a, b)| {
        (a.is_full_member != b.is_full_member, a.index.saturating_add(b.index), a.number)
    });
    best.map(|(ours, _)| ours.index)
}

/// RoCE v2 comes before v1, which no router passes, and an address that can be routed before one
/// that cannot.
pub(crate) fn preference(gid: &Gid) -> (bool, bool, bool) {
    let ipv4 = gid.address.to_ipv4_mapped();
    let link_local = ipv4.map_or(gid.address.is_unicast_link_local(), |it| it.is_link_local());
    (gid.is_roce_v2, !link_local, ipv4.is_some())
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
pub(crate) mod tests {
    use super::*;
    use crate::{nccl::tests::set, verbs::Partition};

    /// As on a Mellanox card, each address is there for RoCE v1 and then for v2, after some holes.
    pub(crate) fn roce(addresses: &[&str]) -> Port {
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
            partitions: vec![Partition { index: 0, number: 0x7fff, is_full_member: true }],
            gids: gids.collect(),
            mtu: 4096,
            max_message: 1 << 30,
            gigabits: 100,
            max_reads: 16,
            has_windows: true,
            is_software: false,
        }
    }

    fn options(variables: &[(&str, &str)]) -> Options {
        Options::default().with_nccl(&set(variables)).unwrap()
    }

    #[test]
    fn a_container_takes_only_the_gids_and_the_ports_of_its_own_interfaces() {
        let crowded = Vec::from_iter((1..=40).map(|it| format!("::ffff:10.0.0.{it}")));
        let crowded = roce(&Vec::from_iter(crowded.iter().map(String::as_str)));
        let infiniband = Port { is_ethernet: false, ..roce(&["fe80::9"]) };
        let chosen = |own: &str, options: &Options| {
            let all = [crowded.clone(), roce(&["::ffff:10.1.0.1"]), infiniband.clone()];
            let mut ports = Vec::from_iter(all.map(|port| ((), port)));
            keep_own_gids(&mut ports, &[own.parse().unwrap()].into(), options);
            let first = |((), port)| {
                narrow(port, options).unwrap().gids[0].address.to_canonical().to_string()
            };
            Vec::from_iter(ports.into_iter().map(first)).join(" ")
        };
        let mut named = Options::default();
        named.devices = crate::Given::by_method("devices", vec!["card".into()]);
        assert_eq!(chosen("::ffff:10.0.0.33", &options(&[])), "10.0.0.33 fe80::9");
        assert_eq!(chosen("::ffff:10.0.0.33", &named), "10.0.0.33 10.1.0.1 fe80::9");
        assert_eq!(chosen("::ffff:172.17.0.2", &options(&[])), "10.0.0.1 10.1.0.1 fe80::9");
        let by_index = options(&[("NCCL_IB_GID_INDEX", "7")]);
        assert_eq!(chosen("::ffff:10.0.0.33", &by_index), "10.0.0.2 fe80::9");
    }

    #[test]
    fn nccls_range_family_and_version_choose_among_the_gids() {
        let port = roce(&["fe80::1", "fd00::1", "::ffff:10.0.0.1", "::ffff:10.8.0.1"]);
        for (variables, index) in [
            (&[][..], 9),
            (&[("NCCL_IB_GID_INDEX", "-1")], 9),
            (&[("NCCL_IB_ADDR_RANGE", "10.8.0.0/13")], 11),
            (&[("NCCL_IB_ADDR_RANGE", "192.168.0.0/16")], 9),
            (&[("NCCL_IB_ADDR_RANGE", "::/0")], 9),
            (&[("NCCL_IB_ADDR_FAMILY", "AF_INET6")], 7),
            (&[("NCCL_IB_ADDR_RANGE", "fd00::/8"), ("NCCL_IB_ROCE_VERSION_NUM", "1")], 6),
            (&[("NCCL_IB_ADDR_FAMILY", "AF_INET6"), ("NCCL_IB_GID_INDEX", "8")], 8),
        ] {
            let port = narrow(port.clone(), &options(variables)).unwrap();
            assert_eq!(port.gids[0].index, index, "{variables:?}");
        }
    }

    #[test]
    fn two_ports_agree_on_a_partition_in_which_one_is_a_full_member() {
        let with = |keys: &[u16]| {
            let entry = |(key, index): (&u16, _)| Partition {
                index,
                number: key & 0x7fff,
                is_full_member: key >> 15 == 1,
            };
            let port = Port { partitions: keys.iter().zip(0..).map(entry).collect(), ..roce(&[]) };
            narrow(port, &Options::default()).unwrap()
        };
        let agreed =
            |a, b| shared_partition(&with(a), &with(b)).zip(shared_partition(&with(b), &with(a)));
        assert_eq!(agreed(&[0xffff, 0x8001], &[0xffff, 0x8001]), Some((0, 0)));
        assert_eq!(agreed(&[0x7fff, 0x8002, 0x8001], &[0x8001, 0x7fff]), Some((2, 0)));
        assert_eq!(agreed(&[0x8001, 0x8002], &[0x8002, 0x8001]), Some((0, 1)));
        assert_eq!(agreed(&[0xffff, 0x8001], &[0x7fff, 0x8001]), Some((1, 1)));
        assert_eq!(agreed(&[0xffff], &[0x7fff]), Some((0, 0)));
        assert_eq!(agreed(&[0x7fff, 0x8001], &[0x7fff, 0x8002]), None);
        let error = narrow(with(&[0xffff]), &options(&[("NCCL_IB_PKEY", "0x8001")])).unwrap_err();
        assert_eq!(error.message(), "NCCL_IB_PKEY is wrong: the P_Keys of card:1 are at [0]");
    }
}
