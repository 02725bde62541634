//! Keeping UCX's sockets to the interface of the handshake, and to the two workers.
//!
//! Left alone, each UCX worker listens on every interface for as long as it lives, and takes
//! writes to any address from whoever connects.

use std::{
    collections::HashSet,
    fmt, fs,
    net::{IpAddr, SocketAddr},
    os::{
        fd::{BorrowedFd, OwnedFd, RawFd},
        unix::fs::MetadataExt,
    },
};

use parking_lot::Mutex;
use socket2::{SockAddr, SockFilter, SockRef};
use transport_core::{Error, Result};

use crate::{
    settings::{Options, unless_set},
    ucp::Resource,
};

/// What the links of one UCX context may use.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Scope {
    interface: String,
    prefers_ipv6: bool,
    shares_memory: bool,
}

/// Equal for processes that can share UCX's queues. Their wake-ups go through abstract sockets,
/// which do not cross network namespaces, and UCX does not check for that.
pub(crate) fn namespace_id() -> Option<(String, u64)> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some((boot, fs::metadata("/proc/thread-self/ns/net").ok()?.ino()))
}

impl Scope {
    /// For a handshake whose local end is at `ip`.
    pub(crate) fn new(ip: IpAddr, shares_memory: bool) -> Result<Self> {
        let ip = ip.to_canonical();
        let all = if_addrs::get_if_addrs().map_err(|cause| Error::io("list interfaces", cause))?;
        let exact = all.iter().find(|it| it.ip() == ip);
        let found = exact.or_else(|| all.iter().find(|it| it.is_loopback() && ip.is_loopback()));
        let found = found.ok_or_else(|| Error::unavailable(format!("no interface has {ip}")))?;
        // An alias is listed as `eth0:1`.
        let interface = found.name.split(':').next().unwrap_or_default().to_owned();
        // UCX passes over `::1`, so loopback is always IPv4.
        Ok(Self { interface, prefers_ipv6: ip.is_ipv6() && !ip.is_loopback(), shares_memory })
    }

    /// Whether `found` has TCP on its interface.
    pub(crate) fn is_among(&self, found: &[Resource]) -> bool {
        found.iter().any(|it| it.transport == "tcp" && self.allows(it))
    }

    pub(crate) fn allows(&self, resource: &Resource) -> bool {
        match resource.transport.as_str() {
            "tcp" => resource.device == self.interface,
            "sysv" | "posix" => self.shares_memory,
            _ => true,
        }
    }

    /// The options that narrow `found`, which is what the user's settings leave, to this scope.
    pub(crate) fn options(&self, found: &[Resource]) -> Options {
        let networks = found.iter().filter(|it| it.transport == "tcp" || it.is_fabric());
        let mut devices =
            Vec::from_iter(networks.filter(|it| self.allows(it)).map(|it| &*it.device));
        devices.sort_unstable();
        devices.dedup();
        let mut options: Options = vec![(&["NET_DEVICES"], devices.join(","))];
        if !self.shares_memory {
            options.push((&["SHM_DEVICES"], String::new()));
        }
        if self.prefers_ipv6 {
            let names = &["AF_PRIO", "TCP_AF_PRIO"];
            options.extend(unless_set(names, "inet6,inet", &["TCP_AF_PRIO"]));
        }
        options
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "with TCP confined to {}", self.interface)?;
        match self.shares_memory {
            true => Ok(()),
            false => f.write_str(", and the peer on another host or network namespace"),
        }
    }
}

/// The listening sockets of one worker.
pub(crate) struct Listeners(Vec<OwnedFd>);

impl Listeners {
    /// Runs `create`, which returns a worker and its address, and finds what that listens on. UCX
    /// does not tell, so those are the listeners that are new and whose port is in the address.
    pub(crate) fn of<W>(
        create: impl FnOnce() -> Result<(W, Vec<u8>)>,
    ) -> Result<(W, Vec<u8>, Self)> {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let _turn = ONE_AT_A_TIME.lock();
        let before = HashSet::<_>::from_iter(listening()?);
        let (worker, address) = create()?;
        let ours = listening()?.into_iter().filter(|found @ (_, port)| {
            !before.contains(found) && address.windows(2).any(|it| it == port.to_be_bytes())
        });
        let ours = ours.map(|(raw, _)| {
            // SAFETY: the worker keeps its listeners open.
            let listener = unsafe { BorrowedFd::borrow_raw(raw) };
            SockRef::from(&listener).set_cloexec(true).and_then(|()| listener.try_clone_to_owned())
        });
        let ours = ours.collect::<Result<Vec<_>, _>>().map_err(cannot_find)?;
        if ours.is_empty() {
            return Err(cannot_find(std::io::ErrorKind::NotFound.into()));
        }
        Ok((worker, address, Self(ours)))
    }

    pub(crate) fn none() -> Self {
        Self(Vec::new())
    }

    pub(crate) fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.0.iter().filter_map(|it| SockRef::from(it).local_addr().ok()?.as_socket())
    }

    /// Has the kernel drop every new connection. Those that are established carry on.
    pub(crate) fn seal(&self) -> Result<()> {
        let drop_all = [SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, 0)];
        let sealed = self.0.iter().try_for_each(|it| SockRef::from(it).attach_filter(&drop_all));
        sealed.map_err(|cause| Error::io("cannot seal UCX's listener", cause))
    }
}

/// A worker may take a while to close.
impl Drop for Listeners {
    fn drop(&mut self) {
        let _ = self.seal();
    }
}

fn cannot_find(cause: std::io::Error) -> Error {
    Error::io("cannot find UCX's listener", cause)
}

/// The descriptor and port of each IP socket of this process that listens.
fn listening() -> Result<Vec<(RawFd, u16)>> {
    let port = |raw: RawFd| {
        let mut accepts = 0;
        let mut address = std::mem::MaybeUninit::<libc::sockaddr_in6>::zeroed();
        let [mut flag_len, mut address_len] =
            [size_of::<i32>(), size_of_val(&address)].map(|it| it as _);
        // SAFETY: both calls only look, and fail if another thread has closed the descriptor. An
        // IPv4 address has its family and port where an IPv6 one does.
        let address = unsafe {
            let flag = (&raw mut accepts).cast();
            libc::getsockopt(raw, libc::SOL_SOCKET, libc::SO_ACCEPTCONN, flag, &mut flag_len);
            if accepts == 0i32 {
                return None;
            }
            libc::getsockname(raw, address.as_mut_ptr().cast(), &mut address_len);
            address.assume_init()
        };
        let is_ip = [libc::AF_INET, libc::AF_INET6].contains(&address.sin6_family.into());
        is_ip.then_some((raw, u16::from_be(address.sin6_port)))
    };
    Ok(descriptors()?.filter_map(port).collect())
}

/// Keeps child processes from inheriting the connections to and from these listeners, through
/// which they could write to the peer's memory. UCX opens them without `SOCK_CLOEXEC`.
pub(crate) fn close_on_exec(listeners: &[SocketAddr]) -> Result<()> {
    let is_listed =
        |end: SocketAddr| listeners.iter().any(|it| (it.ip(), it.port()) == (end.ip(), end.port()));
    for raw in descriptors()? {
        let ends = [libc::getsockname, libc::getpeername].map(|name| {
            // SAFETY: the call writes an address that fits the storage, and its length. It fails
            // if another thread has closed the descriptor.
            let end = unsafe {
                SockAddr::try_init(|address, len| match name(raw, address.cast(), len) {
                    0 => Ok(()),
                    _ => Err(std::io::Error::last_os_error()),
                })
            };
            end.ok()?.1.as_socket()
        });
        if ends.into_iter().flatten().any(is_listed) {
            // SAFETY: this sets a flag, and touches no memory.
            unsafe { libc::fcntl(raw, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
    }
    Ok(())
}

/// Runs `create`, which makes a worker, and keeps child processes from inheriting the sockets by
/// which its shared memory wakes it. Those are the new Unix datagram sockets that the kernel named.
pub(crate) fn close_wakeups_on_exec<W>(create: impl FnOnce() -> Result<W>) -> Result<W> {
    let name = |raw: RawFd| {
        // SAFETY: it is only looked at, which fails if another thread has closed it.
        let socket = unsafe { BorrowedFd::borrow_raw(raw) };
        let socket = SockRef::from(&socket);
        socket.r#type().ok().filter(|it| *it == socket2::Type::DGRAM)?;
        let name = socket.local_addr().ok()?.as_abstract_namespace()?.to_vec();
        (name.len() == 5 && name.iter().all(u8::is_ascii_hexdigit)).then_some((raw, name))
    };
    // Without `/proc` they stay open, which gives a child nothing but wake-ups.
    let wakeups = || HashSet::<_>::from_iter(descriptors().into_iter().flatten().filter_map(name));
    let (before, worker) = (wakeups(), create()?);
    for (raw, _) in wakeups().difference(&before) {
        // SAFETY: this sets a flag, and touches no memory.
        unsafe { libc::fcntl(*raw, libc::F_SETFD, libc::FD_CLOEXEC) };
    }
    Ok(worker)
}

fn descriptors() -> Result<impl Iterator<Item = RawFd>> {
    let entries = fs::read_dir("/proc/self/fd").map_err(cannot_find)?;
    Ok(entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()))
}
