//! Lists of memory for vectored system calls.

use std::io;

use transport_core::Region;

/// The most that one call takes, less two for what goes around a region.
const MAX_IOVECS: usize = 1022;

pub(crate) fn iovec(address: *const u8, len: usize) -> libc::iovec {
    libc::iovec { iov_base: address.cast_mut().cast(), iov_len: len }
}

/// The iovecs for the front of a host region, up to about `limit` bytes.
pub(crate) fn iovecs(region: &Region, limit: usize) -> Vec<libc::iovec> {
    let front = region.slice(0..region.len().min(limit));
    assert!(front.is_host());
    front.runs().take(MAX_IOVECS).map(|run| iovec(run.address(), run.len)).collect()
}

/// The iovecs for a host region, and if they cover all of it, one for what is `after` it.
pub(crate) fn iovecs_and(region: &Region, after: libc::iovec) -> Vec<libc::iovec> {
    let mut all = iovecs(region, usize::MAX);
    if all.iter().map(|it| it.iov_len).sum::<usize>() == region.len() {
        all.push(after);
    }
    all
}

pub(crate) fn checked(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}
