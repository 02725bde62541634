//! Which ports a worker offers.

use std::{cmp::Reverse, sync::Arc};

use transport_core::{Code, Error, Result};

use crate::{
    card::Card,
    options::{Number, Options},
    verbs::{Gid, Port},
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

pub(crate) fn narrow(mut port: Port, options: &Options) -> Result<Port> {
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
