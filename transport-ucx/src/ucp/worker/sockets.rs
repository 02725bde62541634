//! Ending a worker's TCP connections before UCX does.
//!
//! Closing an endpoint has UCX's TCP send a last packet. A peer that has closed too frees its
//! endpoint as it reads that packet, and then uses the endpoint if it has bytes left to write. The
//! send also spins for as long as the socket is full. A connection that just ends has neither fault.

use std::{
    fs,
    os::fd::{AsRawFd, BorrowedFd, RawFd},
};

/// Shuts down the sending half of each connection of the worker that has this event descriptor.
/// Nobody may use the worker meanwhile.
pub(super) fn stop_sending(epoll: BorrowedFd<'_>) {
    for socket in connections(epoll) {
        // SAFETY: this touches no memory, and the worker keeps the socket open.
        unsafe { libc::shutdown(socket, libc::SHUT_WR) };
    }
}

/// UCX does not tell its sockets, but each TCP interface has an epoll set within the worker's.
pub(super) fn connections(epoll: BorrowedFd<'_>) -> impl Iterator<Item = RawFd> + use<> {
    watched(epoll.as_raw_fd()).into_iter().flat_map(watched)
}

/// Empty for a descriptor that is no epoll set.
fn watched(epoll: RawFd) -> Vec<RawFd> {
    let info = fs::read_to_string(format!("/proc/thread-self/fdinfo/{epoll}")).unwrap_or_else(|cause| {
        tracing::warn!(target: "tensorlane", "cannot find UCX's sockets to shut them down: {cause}");
        String::new()
    });
    let parse = |line: &str| line.strip_prefix("tfd:")?.split_whitespace().next()?.parse().ok();
    info.lines().filter_map(parse).collect()
}
