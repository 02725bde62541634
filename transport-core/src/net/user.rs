//! Which user of this host is at the other end of a connection. The kernel is asked, and not the peer.

use std::net::{IpAddr, SocketAddr};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

/// `TCP_ESTABLISHED`. A socket that has been closed has no owner, and shows as root's.
const ESTABLISHED: u8 = 1;

/// Who is at the other end of a TCP connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Counterpart {
    /// A process of this one's user.
    SameUser,
    /// A process of another user of this host.
    OtherUser,
    /// No socket on this host: it has closed, or addresses are being translated.
    Gone,
    /// Something on another host, or in another network namespace.
    Remote,
}

impl Counterpart {
    /// That of the connection between these two addresses.
    pub fn of(local: SocketAddr, peer: SocketAddr) -> Self {
        let [local, peer] = [local, peer].map(canonical);
        // A connection to one of the host's own addresses comes from that address too.
        if !peer.ip().is_loopback() && peer.ip() != local.ip() {
            return Self::Remote;
        }
        // The table is slow to read, but kernels without `sock_diag` and sandboxes have it too.
        match ask_kernel(peer, local).or_else(|| search_table(peer, local)) {
            Some(owner) if owner == rustix::process::geteuid().as_raw() => Self::SameUser,
            Some(_) => Self::OtherUser,
            None => Self::Gone,
        }
    }
}

fn canonical(address: SocketAddr) -> SocketAddr {
    (address.ip().to_canonical(), address.port()).into()
}

/// The owner of the connected socket from `from` to `to`, by one `inet_diag_req_v2` of sock_diag(7).
fn ask_kernel(from: SocketAddr, to: SocketAddr) -> Option<u32> {
    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    const REQUEST_LEN: u32 = 72;
    // Where `idiag_state`, `idiag_dport` and `idiag_uid` lie in the answer.
    const STATE: usize = 17;
    const PORT: usize = 22;
    const UID: usize = 80;
    let padded = |ip: IpAddr| match ip {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(ip) => ip.octets(),
    };
    let family = if from.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let request = [
        &REQUEST_LEN.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8], // sequence number and port id
        &[family as u8, libc::IPPROTO_TCP as u8, 0, 0],
        &(1u32 << ESTABLISHED).to_ne_bytes(),
        &from.port().to_be_bytes(),
        &to.port().to_be_bytes(),
        &padded(from.ip()),
        &padded(to.ip()),
        &[0; 4],    // any interface
        &[0xff; 8], // any cookie
    ];
    let (flags, protocol) = (SocketFlags::CLOEXEC, Some(netlink::SOCK_DIAG));
    let socket =
        rustix::net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, protocol)
            .ok()?;
    rustix::net::send(&socket, &request.concat(), SendFlags::empty()).ok()?;
    let mut answer = [0; 512];
    rustix::net::recv(&socket, &mut answer, RecvFlags::DONTWAIT).ok()?;
    // With no such connection, it answers with an error, or with whatever listens at `from`.
    let is_it = answer[4..6] == SOCK_DIAG_BY_FAMILY.to_ne_bytes()
        && answer[STATE] == ESTABLISHED
        && answer[PORT..PORT + 2] == to.port().to_be_bytes();
    answer[UID..].first_chunk().filter(|_| is_it).map(|uid| u32::from_ne_bytes(*uid))
}

/// The same, from the kernel's list of all sockets.
fn search_table(from: SocketAddr, to: SocketAddr) -> Option<u32> {
    let address = |text: &str| {
        let (words, port) = text.split_once(':')?;
        let word =
            |at: usize| u32::from_str_radix(words.get(at..at + 8)?, 16).ok().map(u32::to_ne_bytes);
        let ip = match words.len() {
            8 => IpAddr::from(word(0)?),
            _ => IpAddr::from(bytemuck::cast::<_, [u8; 16]>([
                word(0)?,
                word(8)?,
                word(16)?,
                word(24)?,
            ])),
        };
        Some(canonical((ip, u16::from_str_radix(port, 16).ok()?).into()))
    };
    let owner = |row: &str| match *Vec::from_iter(row.split_whitespace()) {
        [_, local, peer, state, _, _, _, uid, ..]
            if u8::from_str_radix(state, 16) == Ok(ESTABLISHED)
                && (address(local), address(peer)) == (Some(from), Some(to)) =>
        {
            uid.parse().ok()
        }
        _ => None,
    };
    ["tcp", "tcp6"].into_iter().find_map(|table| {
        std::fs::read_to_string(format!("/proc/thread-self/net/{table}"))
            .ok()?
            .lines()
            .find_map(owner)
    })
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn both_ways_find_the_owner_of_a_connection_and_of_nothing_else() {
        let us = Some(rustix::process::geteuid().as_raw());
        for listen in ["127.0.0.1:0", "[::1]:0", "[::ffff:127.0.0.1]:0"] {
            let Ok(listener) = TcpListener::bind(listen) else {
                assert!(listen.starts_with('['));
                eprintln!("skipped {listen}: this host has no IPv6");
                continue;
            };
            let dialled = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            let (accepted, _) = listener.accept().unwrap();
            let [a, b] = [&dialled, &accepted].map(|it| canonical(it.local_addr().unwrap()));
            let nobody = SocketAddr::new(a.ip(), 1);
            for find in [ask_kernel, search_table] {
                assert_eq!([find(a, b), find(b, a), find(b, nobody)], [us, us, None], "{listen}");
            }
            assert_eq!(Counterpart::of(a, b), Counterpart::SameUser);
            drop(dialled);
            assert_eq!(Counterpart::of(b, a), Counterpart::Gone);
        }
        let [here, there] = ["192.0.2.1:1", "192.0.2.2:1"].map(|it| it.parse().unwrap());
        assert_eq!(Counterpart::of(here, there), Counterpart::Remote);
    }
}
