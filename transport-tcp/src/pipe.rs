//! The pipe through which a socket is given pages in place of bytes.

use std::{
    io,
    net::TcpStream,
    os::fd::{AsRawFd, OwnedFd},
};

use rustix::{
    io::Errno,
    pipe::{PipeFlags, SpliceFlags},
};
use transport_core::Region;

use crate::iovecs::{checked, iovecs};

const BYTES: usize = 1 << 20;
/// A user's pipes share a quota. One that came out smaller than this is slower than copying.
const MIN_BYTES: usize = 256 << 10;

pub(crate) struct Pipe {
    is_usable: bool,
    /// Made on first use: the end to read, and the end to write.
    ends: Option<(OwnedFd, OwnedFd)>,
    len: usize,
    was_used: bool,
}

impl Pipe {
    pub(crate) fn new(is_usable: bool) -> Self {
        Self { is_usable, ends: None, len: 0, was_used: false }
    }

    pub(crate) fn is_usable(&self) -> bool {
        self.is_usable
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(crate) fn is_open(&self) -> bool {
        self.ends.is_some()
    }

    /// Closes it, unless it holds pages or has been given some since the last call.
    pub(crate) fn close_if_idle(&mut self) {
        if !std::mem::take(&mut self.was_used) && self.is_empty() {
            self.ends = None;
        }
    }

    /// Puts references to the front of `src`'s pages in the empty pipe. `None` if that cannot be
    /// done, for this memory or at all.
    pub(crate) fn lend(&mut self, src: &Region) -> Option<usize> {
        if self.ends.is_none() && self.is_usable {
            // A shortage of descriptors may pass, so that is no reason to stop trying.
            let ends = rustix::pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
            let resize = |size| rustix::pipe::fcntl_setpipe_size(&ends.1, size).is_ok();
            // A seccomp profile may allow `vmsplice` alone, and the pages could then never leave.
            let nothing =
                rustix::pipe::splice(&ends.0, None, &ends.1, None, 0, SpliceFlags::NONBLOCK);
            let is_refused = matches!(nothing, Err(Errno::PERM | Errno::ACCESS | Errno::NOSYS));
            self.is_usable = !is_refused && [BYTES, MIN_BYTES].into_iter().any(resize);
            self.ends = self.is_usable.then_some(ends);
        }
        let (pipe, iovecs) = (&self.ends.as_ref()?.1, iovecs(src, BYTES));
        // SAFETY: the iovecs cover memory of `src`, which is only read. The kernel counts its own
        // references to the pages, so they may be freed while they are still in the pipe.
        let lent = unsafe {
            libc::vmsplice(pipe.as_raw_fd(), iovecs.as_ptr(), iovecs.len(), libc::SPLICE_F_NONBLOCK)
        };
        self.len = checked(lent).ok().filter(|&len| len > 0)?;
        self.was_used = true;
        Some(self.len)
    }

    /// Moves some of its pages to `socket`, and says how many bytes. That can raise `SIGPIPE`.
    pub(crate) fn splice(&mut self, socket: &TcpStream) -> io::Result<usize> {
        let (pipe, _) = self.ends.as_ref().ok_or(io::ErrorKind::NotConnected)?;
        match rustix::pipe::splice(pipe, None, socket, None, self.len, SpliceFlags::NONBLOCK)? {
            0 => Err(io::ErrorKind::WriteZero.into()),
            moved => {
                self.len -= moved;
                Ok(moved)
            }
        }
    }

    /// Like [`splice`](Self::splice), on a thread of the host program, which `SIGPIPE` could end.
    pub(crate) fn splice_quietly(&mut self, socket: &TcpStream) -> io::Result<usize> {
        // SAFETY: all zeros are a valid signal set and time, the calls write only to these locals, and
        // only this thread's mask changes, until it is restored.
        unsafe {
            let (mut pipe, mut before, at_once) = std::mem::zeroed();
            libc::sigaddset(&raw mut pipe, libc::SIGPIPE);
            libc::pthread_sigmask(libc::SIG_BLOCK, &raw const pipe, &raw mut before);
            let wanted = self.len;
            let moved = self.splice(socket);
            // A call that has moved some bytes may have raised it too.
            if moved
                .as_ref()
                .map_or_else(|it| it.kind() != io::ErrorKind::WouldBlock, |it| *it < wanted)
            {
                libc::sigtimedwait(&raw const pipe, std::ptr::null_mut(), &raw const at_once);
            }
            libc::pthread_sigmask(libc::SIG_SETMASK, &raw const before, std::ptr::null_mut());
            moved
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{
        net::{Shutdown, TcpListener},
        sync::atomic::{AtomicUsize, Ordering::SeqCst},
    };

    use transport_core::{DType, Tensor};

    use super::*;

    #[test]
    fn a_pipe_is_closed_only_when_it_is_empty_and_unused() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let source = Region::source(Tensor::zeros(DType::U8, &[8192]).unwrap()).unwrap();
        let mut pipe = Pipe::new(true);
        pipe.lend(&source).unwrap();
        (0..3).for_each(|_| pipe.close_if_idle());
        assert_eq!(pipe.splice_quietly(&socket).unwrap(), 8192);
        pipe.lend(&source).unwrap();
        assert_eq!(pipe.splice_quietly(&socket).unwrap(), 8192);
        pipe.close_if_idle();
        assert!(pipe.is_open());
        pipe.close_if_idle();
        assert!(!pipe.is_open());
        assert_eq!(pipe.lend(&source), Some(8192));
    }

    #[test]
    fn splicing_quietly_to_a_closed_socket_raises_no_signal() {
        static RAISED: AtomicUsize = AtomicUsize::new(0);
        extern "C" fn count(_: libc::c_int) {
            RAISED.fetch_add(1, SeqCst);
        }
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        socket.shutdown(Shutdown::Write).unwrap();
        let (mut pipe, source) = (Pipe::new(true), Tensor::zeros(DType::U8, &[8192]).unwrap());
        pipe.lend(&Region::source(source).unwrap()).unwrap();
        // SAFETY: the handler only adds to an atomic.
        unsafe { libc::signal(libc::SIGPIPE, count as *const () as libc::sighandler_t) };
        assert_eq!(pipe.splice_quietly(&socket).unwrap_err().kind(), io::ErrorKind::BrokenPipe);
        assert_eq!(RAISED.load(SeqCst), 0);
        pipe.splice(&socket).unwrap_err();
        assert_eq!(RAISED.load(SeqCst), 1);
    }
}
