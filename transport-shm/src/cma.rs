//! Cross-memory attach: reading another process's memory in one copy.

use std::{
    io,
    ops::Range,
    os::fd::{AsRawFd, OwnedFd},
    ptr::with_exposed_provenance_mut,
};

use transport_core::{Error, Region, Result, transport::spread};

use crate::pages::{self, Piece};

const STEP: usize = 1 << 20;
const MAX_IOVECS: usize = 1024;
/// A destination with shorter runs is filled from a buffer: the kernel is slow with tiny iovecs.
const PACK_BELOW: usize = 256;

/// What `doctor` can tell without a peer.
pub(crate) fn describe_support() -> String {
    let (source, mut copy) = (1u8, 0u8);
    let us = Process(std::process::id() as libc::pid_t);
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let slower = "large values from ordinary memory take two copies. Send from `empty` tensors";
    match (us.read_bytes((&raw const source).addr(), std::slice::from_mut(&mut copy)), scope.trim())
    {
        (Err(cause), _) => format!(
            "process_vm_readv is refused ({cause}), so {slower}, or allow it in the seccomp profile"
        ),
        (Ok(()), "" | "0") => "cross-memory attach is allowed between processes of one user".into(),
        (Ok(()), scope) => format!(
            "ptrace_scope is {scope}, so without CAP_SYS_PTRACE {slower}, or run `sysctl -w kernel.yama.ptrace_scope=0`"
        ),
    }
}

/// Those of the process at the other end of `socket`. If the kernel does not say, they are nobody's.
pub(crate) fn credentials(socket: &OwnedFd) -> libc::ucred {
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let (value, mut len) = ((&raw mut peer).cast(), size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: `value` and `len` describe a `ucred` that the call may write.
    unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, value, &mut len)
    };
    peer
}

/// A process whose memory we have been seen to read.
#[derive(Clone, Copy)]
pub(crate) struct Process(libc::pid_t);

impl Process {
    /// The process at the other end of `socket`, if it has the nonce at the address that its
    /// `challenge` gives. The id comes from the kernel, translated to our namespace; one that the
    /// peer told us could name any process.
    pub(crate) fn probe(socket: &OwnedFd, challenge: &[u8]) -> Result<Self, String> {
        let (nonce, address) = challenge.split_last_chunk().ok_or("it is turned off")?;
        let peer = credentials(socket);
        if peer.pid == 0 {
            return Err("the processes are in different PID namespaces".into());
        }
        let (process, mut found) = (Self(peer.pid), vec![0; nonce.len()]);
        match process.read_bytes(u64::from_le_bytes(*address) as usize, &mut found) {
            Ok(()) if found == nonce => Ok(process),
            Ok(()) => Err("the socket belongs to another process".into()),
            Err(cause) => Err(format!("{cause}; see `tensorlane doctor`")),
        }
    }

    /// # Safety
    /// `local` must cover memory that may be written.
    unsafe fn read(self, local: &[libc::iovec], remote: &[libc::iovec]) -> io::Result<usize> {
        // SAFETY: the caller's promise. The kernel checks `remote` against the other process.
        let read = unsafe {
            libc::process_vm_readv(
                self.0,
                local.as_ptr(),
                local.len() as _,
                remote.as_ptr(),
                remote.len() as _,
                0,
            )
        };
        match usize::try_from(read) {
            Ok(0) => Err(io::Error::from_raw_os_error(libc::EFAULT)),
            Ok(len) => Ok(len),
            Err(_) => Err(io::Error::last_os_error()),
        }
    }

    fn read_bytes(self, address: usize, bytes: &mut [u8]) -> io::Result<()> {
        // SAFETY: `bytes` is ours to write.
        unsafe {
            self.read(&[iovec(bytes.as_mut_ptr(), bytes.len())], &[remote(address, bytes.len())])
        }
        .map(drop)
    }

    /// Fills `dst` from `runs` of the peer's memory, starting `offset` bytes into them.
    ///
    /// # Errors
    /// `InvalidArgument` if that memory cannot be read this way, and `Unavailable` if none can.
    pub(crate) async fn pull(
        self,
        runs: Vec<(usize, usize)>,
        offset: usize,
        dst: Region,
    ) -> Result<()> {
        assert!(dst.is_host() && dst.is_writable());
        if offset == 0 && pages::suit(runs.len(), &dst) {
            let pieces = pages::sorted(&runs, &dst)?;
            let step = (STEP / (dst.len() / pieces.len())).clamp(1, MAX_IOVECS);
            return spread(pieces.len(), step, move |range| {
                let _held = &dst;
                // SAFETY: the pieces lie in `dst`, which this closure owns.
                unsafe { self.fill_pieces(&pieces[range]) }.map_err(failed)
            })
            .await;
        }
        let source = Source::new(runs)?;
        spread(dst.len(), STEP, move |range| {
            self.fill(&source, offset + range.start, &dst.slice(range)).map_err(failed)
        })
        .await
    }

    /// # Safety
    /// Our side of each piece must be memory that may be written.
    unsafe fn fill_pieces(self, pieces: &[Piece]) -> io::Result<()> {
        let local = pieces.iter().map(|it| iovec(with_exposed_provenance_mut(it.to), it.len));
        let theirs = pages::merged(pieces).map(|(address, len)| remote(address, len));
        // SAFETY: the caller's promise.
        let len = unsafe { self.read(&Vec::from_iter(local), &Vec::from_iter(theirs)) }?;
        // The kernel stops at the first page that it cannot read.
        let whole = len == pieces.iter().map(|piece| piece.len).sum::<usize>();
        if whole { Ok(()) } else { Err(io::Error::from_raw_os_error(libc::EFAULT)) }
    }

    fn fill(self, source: &Source, offset: usize, dst: &Region) -> io::Result<()> {
        let mut packed = vec![0; if dst.mean_run_len() < PACK_BELOW { 128 << 10 } else { 0 }];
        let mut done = 0;
        while done < dst.len() {
            let rest = dst.slice(done..dst.len());
            let local: Vec<_> = match packed.len().min(rest.len()) {
                0 => {
                    rest.runs().take(MAX_IOVECS).map(|run| iovec(run.address(), run.len)).collect()
                }
                len => vec![iovec(packed.as_mut_ptr(), len)],
            };
            let wanted = local.iter().map(|iovec| iovec.iov_len).sum::<usize>();
            // SAFETY: `local` covers the destination that we hold, or `packed`.
            let len = unsafe {
                self.read(&local, &source.iovecs(offset + done..offset + done + wanted))
            }?;
            if !packed.is_empty() {
                rest.slice(0..len).copy_from(&packed[..len]);
            }
            done += len;
        }
        Ok(())
    }
}

/// The peer's runs: for each, the position at which it ends, its address and its length.
pub(crate) struct Source(Vec<(usize, usize, usize)>);

impl Source {
    pub(crate) fn new(runs: Vec<(usize, usize)>) -> Result<Self> {
        let mut end = 0usize;
        let place = |(address, len): (usize, usize)| {
            end = end.checked_add(len)?;
            Some((end, address, len))
        };
        let placed = runs.into_iter().map(place).collect::<Option<_>>();
        placed.map(Self).ok_or_else(|| Error::protocol("its runs add up to more than any memory"))
    }

    pub(crate) fn iovecs(&self, range: Range<usize>) -> Vec<libc::iovec> {
        let runs = self.0[self.0.partition_point(|&(end, ..)| end <= range.start)..].iter();
        let clip = |&(end, address, len): &(usize, usize, usize)| {
            let (from, to) = (range.start.max(end - len), range.end.min(end));
            (from < to).then(|| remote(address.wrapping_add(from - (end - len)), to - from))
        };
        runs.take(MAX_IOVECS).map_while(clip).collect()
    }
}

fn failed(cause: io::Error) -> Error {
    match cause.raw_os_error() {
        Some(libc::EFAULT) => Error::invalid("the peer's memory cannot be read"),
        _ => crate::broken(format_args!("cross-memory attach failed: {cause}")),
    }
}

fn iovec(address: *mut u8, len: usize) -> libc::iovec {
    libc::iovec { iov_base: address.cast(), iov_len: len }
}

/// An address of the peer's. It only ever goes to the kernel.
fn remote(address: usize, len: usize) -> libc::iovec {
    iovec(std::ptr::without_provenance_mut(address), len)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_are_clipped_to_a_range_and_refused_if_their_lengths_overflow() {
        let iovecs = Source::new(vec![(1000, 150), (5000, 400)]).unwrap().iovecs(100..300);
        let iovecs = iovecs.iter().map(|it| (it.iov_base.addr(), it.iov_len));
        assert_eq!(Vec::from_iter(iovecs), [(1100, 50), (5000, 150)]);
        assert!(Source::new(vec![(1000, 151), (3, usize::MAX)]).is_err());
    }
}
