//! Addresses: listening on them, advertising them and dialling them.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs},
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpSocket, TcpStream};

use crate::{Error, Result, protocol::DialFailure};

/// The head start that each of a name's addresses has on the next.
const STAGGER: Duration = Duration::from_millis(20);

/// Refuses what is not `HOST:PORT`, without asking a name server.
pub(crate) fn check_address(address: &str) -> Result<()> {
    let well_formed = address.rsplit_once(':').is_some_and(|(host, port)| {
        let host_ok = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            Some(host) => host.split('%').next().is_some_and(|ip| ip.parse::<Ipv6Addr>().is_ok()),
            None => {
                !host.is_empty() && host.chars().all(|c| c.is_alphanumeric() || "-._".contains(c))
            }
        };
        host_ok && port.parse::<u16>().is_ok() && !port.starts_with('+')
    });
    if !well_formed {
        let error = Error::invalid(format!("{address:?} is not an address"));
        return Err(error.with_remedy("write HOST:PORT, with an IPv6 address in brackets"));
    }
    Ok(())
}

/// The system's resolver takes a zone such as `%eth0`, but no brackets.
fn host_and_port(address: &str) -> Result<(String, u16)> {
    check_address(address)?;
    let (host, port) = address.rsplit_once(':').unwrap_or_default();
    Ok((host.trim_matches(['[', ']']).to_owned(), port.parse().unwrap_or_default()))
}

/// Listens on `address`, which must be loopback unless `may_be_public`.
pub(crate) fn bind(address: &str, may_be_public: bool) -> Result<TcpListener> {
    let doing = || format!("cannot listen on {address}");
    let found = host_and_port(address)?.to_socket_addrs();
    let mut failure = io::Error::from(io::ErrorKind::AddrNotAvailable);
    for candidate in found.map_err(|cause| Error::invalid(cause.to_string()).context(doing()))? {
        if !candidate.ip().to_canonical().is_loopback() && !may_be_public {
            let error = Error::invalid(format!("{address} can be reached from other hosts"));
            return Err(
                error.with_remedy("set a secret of 16 bytes or more, or ask for `insecure`")
            );
        }
        match listen(candidate) {
            Ok(listener) => return Ok(listener),
            // Moving on would split one host name between two listeners.
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => {
                return Err(Error::io(doing(), cause).with_remedy("choose another port, or port 0"));
            }
            Err(cause) => failure = cause,
        }
    }
    Err(Error::io(doing(), failure))
}

/// A socket to listen on `address`, or to dial it.
fn socket_for(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.ip().to_canonical().is_loopback() {
        // Pacing only costs timer interrupts here. A connection that starts out with BBR stays paced,
        // whatever it is given later.
        let _ = socket.set_tcp_congestion(b"reno");
    }
    socket.set_nonblocking(true)?;
    Ok(socket)
}

pub(super) async fn dial(address: SocketAddr) -> io::Result<TcpStream> {
    TcpSocket::from_std_stream(socket_for(address)?.into()).connect(address).await
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = socket_for(address)?;
    // So that a worker can restart on its port at once.
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    socket.listen(4096)?;
    Ok(socket.into())
}

/// The address to tell others. For a wildcard that is one of this host's own: on the interface of
/// the default route if there is one, and never from the host name, which often maps to loopback.
pub(crate) fn advertise(mut bound: SocketAddr) -> SocketAddr {
    if !bound.ip().is_unspecified() {
        return bound;
    }
    let routes = std::fs::read_to_string("/proc/net/route").unwrap_or_default();
    let is_default = |name: &str| {
        routes.lines().any(|route| route.split_whitespace().take(2).eq([name, "00000000"]))
    };
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let usable = interfaces.iter().filter(|it| {
        !it.is_loopback() && !it.is_link_local() && (bound.is_ipv6() || it.ip().is_ipv4())
    });
    let best = usable.min_by_key(|it| {
        (!it.is_oper_up(), !is_default(&it.name), it.ip().is_ipv6() != bound.is_ipv6())
    });
    let loopback: IpAddr =
        if bound.is_ipv6() { Ipv6Addr::LOCALHOST.into() } else { Ipv4Addr::LOCALHOST.into() };
    bound.set_ip(best.map_or(loopback, |it| it.ip()));
    bound
}

/// Where to dial a peer that listens on `bound` and was seen coming from `seen`, if anywhere.
pub(crate) fn reachable_as(
    bound: SocketAddr,
    mut seen: SocketAddr,
    ours: IpAddr,
) -> Option<SocketAddr> {
    let is_loopback = |ip: IpAddr| ip.to_canonical().is_loopback();
    seen.set_port(bound.port());
    match bound.ip() {
        ip if ip.is_unspecified() || ip == seen.ip() => Some(seen),
        // Its loopback is only ours if it is on this host.
        ip if is_loopback(ip) && !is_loopback(seen.ip()) && seen.ip() != ours => None,
        _ => Some(bound),
    }
}

/// Connects to whichever of the name's addresses answers first.
pub(crate) async fn connect(address: &str) -> Result<TcpStream, (DialFailure, Error)> {
    let target = host_and_port(address).map_err(|error| (DialFailure::Permanent, error))?;
    let found = tokio::net::lookup_host(target).await.map_err(|cause| {
        (DialFailure::Transient, Error::unavailable(format!("cannot resolve {address}: {cause}")))
    })?;
    let attempt = |(rank, candidate): (u32, SocketAddr)| async move {
        if rank > 0 {
            tokio::time::sleep(STAGGER * rank).await;
        }
        let stream = dial(candidate).await.map_err(|cause| (candidate, cause))?;
        // Dialling a free port of this host can, rarely, connect the socket to itself.
        match stream.local_addr() {
            Ok(local) if local != candidate => Ok(stream),
            _ => Err((candidate, io::ErrorKind::ConnectionRefused.into())),
        }
    };
    let mut attempts: FuturesUnordered<_> = (0..).zip(found).map(attempt).collect();
    let (mut failure, mut tried) = (DialFailure::Transient, Vec::new());
    while let Some(attempt) = attempts.next().await {
        let (candidate, cause) = match attempt {
            Ok(stream) => return Ok(stream),
            Err(failed) => failed,
        };
        if cause.kind() == io::ErrorKind::ConnectionRefused {
            failure = DialFailure::Refused;
        }
        let literal = candidate.to_string() == address;
        tried.push(if literal { cause.to_string() } else { format!("{candidate}: {cause}") });
    }
    Err((failure, Error::unavailable(format!("cannot connect to {address}: {}", tried.join("; ")))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_host_and_port() {
        for good in ["127.0.0.1:0", "localhost:80", "a-b.c:65535", "[::1]:1", "[fe80::1%eth0]:9"] {
            check_address(good).unwrap();
        }
        for bad in ["", "host", ":80", "::1:80", "h:65536", "h:+1", "tcp://h:1", "[h]:1", " h:1"] {
            assert_eq!(
                check_address(bad).unwrap_err().code(),
                crate::Code::InvalidArgument,
                "{bad}"
            );
        }
    }

    #[tokio::test]
    async fn both_ends_of_a_loopback_connection_start_out_with_reno() {
        let listener = listen("127.0.0.1:0".parse().unwrap()).unwrap();
        let listener = tokio::net::TcpListener::from_std(listener).unwrap();
        let dialled = dial(listener.local_addr().unwrap()).await.unwrap();
        for end in [dialled, listener.accept().await.unwrap().0] {
            let name = socket2::SockRef::from(&end).tcp_congestion().unwrap();
            assert!(name.starts_with(b"reno\0"), "{}", name.escape_ascii());
        }
    }

    #[test]
    fn another_hosts_loopback_is_never_dialled() {
        let at = |bound: &str, seen: &str| {
            let ours = "192.0.2.1".parse().unwrap();
            reachable_as(bound.parse().unwrap(), seen.parse().unwrap(), ours).map(|a| a.to_string())
        };
        assert_eq!(at("127.0.0.1:7", "192.0.2.2:999"), None);
        assert_eq!(at("127.0.0.1:7", "127.0.0.1:999").unwrap(), "127.0.0.1:7");
        assert_eq!(at("0.0.0.0:7", "192.0.2.2:999").unwrap(), "192.0.2.2:7");
    }
}
