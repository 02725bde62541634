//! The GIDs that stand for this network namespace's interfaces.
//!
//! A card that containers share has one GID table, which lists the addresses of them all.

use std::{
    collections::HashSet,
    net::{Ipv4Addr, Ipv6Addr},
    ptr::null_mut,
};

/// Empty if the interfaces cannot be listed.
pub(crate) fn own_gids() -> HashSet<Ipv6Addr> {
    let (mut list, mut gids) = (null_mut(), HashSet::new());
    // SAFETY: the list is valid until it is freed, and each address is of the type that its family says.
    unsafe {
        if libc::getifaddrs(&mut list) != 0 {
            return gids;
        }
        for entry in std::iter::successors(list.as_ref(), |it| it.ifa_next.as_ref()) {
            let address = entry.ifa_addr;
            gids.extend(match address.as_ref().map(|it| it.sa_family.into()) {
                Some(libc::AF_INET) => {
                    let address = address.cast::<libc::sockaddr_in>().read_unaligned().sin_addr;
                    Some(Ipv4Addr::from(address.s_addr.to_ne_bytes()).to_ipv6_mapped())
                }
                Some(libc::AF_INET6) => Some(
                    address.cast::<libc::sockaddr_in6>().read_unaligned().sin6_addr.s6_addr.into(),
                ),
                Some(libc::AF_PACKET) => {
                    let link = address.cast::<libc::sockaddr_ll>().read_unaligned();
                    (link.sll_halen == 6).then(|| default_gid(link.sll_addr))
                }
                _ => None,
            });
        }
        libc::freeifaddrs(list);
    }
    gids
}

/// The link-local GID that a port makes from its Ethernet address, with or without IPv6.
fn default_gid([a, b, c, d, e, f, ..]: [u8; 8]) -> Ipv6Addr {
    [0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f].into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_listed_in_the_form_of_gids() {
        assert!(own_gids().contains(&Ipv4Addr::LOCALHOST.to_ipv6_mapped()));
        let gid = default_gid([0xa6, 0xed, 0xcc, 0x8b, 0x19, 0x94, 0, 0]);
        assert_eq!(gid.to_string(), "fe80::a4ed:ccff:fe8b:1994");
    }
}
