//! A lane on a bare socket: vectored system calls straight from the source and into the destination.

use std::{
    io,
    net::TcpStream,
    os::fd::{AsRawFd, OwnedFd},
    sync::Arc,
    task::{Context, Poll, ready},
};

use rustix::{
    net::{RecvFlags, SendFlags},
    pipe::{PipeFlags, SpliceFlags},
};
use tokio::io::unix::AsyncFd;
use transport_core::Region;

use crate::{
    lanes::{LaneEnds, Sink, Source},
    splice::{SpliceMode, SplicedPages},
};

/// The most iovecs that one call takes.
const MAX_IOVECS: usize = 1024;
/// The most that one call reads, so that other threads do not wait long for the core.
const READ_BYTES: usize = 512 << 10;
const PIPE_BYTES: usize = 1 << 20;
/// A user's pipes share a quota. One that came out smaller than this is slower than copying.
const MIN_PIPE_BYTES: usize = 256 << 10;

pub(crate) type Socket = Arc<AsyncFd<TcpStream>>;

/// Call this in the context of the bulk runtime.
pub(crate) fn split(socket: TcpStream, splice_mode: SpliceMode) -> io::Result<LaneEnds> {
    // SAFETY: a `TcpStream` owns its descriptor.
    let socket = Arc::new(unsafe { AsyncFd::register(socket) }?);
    let spliced = (splice_mode == SpliceMode::Recallable)
        .then(|| Arc::new(SplicedPages::new(socket.clone())));
    let splice = splice_mode != SpliceMode::Off;
    Ok((
        Box::new(Writer { socket: socket.clone(), splice, spliced, pipe: None, in_pipe: 0 }),
        Box::new(Reader(socket)),
    ))
}

/// The iovecs for the front of a host region, up to about `limit` bytes.
fn iovecs(region: &Region, limit: usize) -> Vec<libc::iovec> {
    let front = region.slice(0..region.len().min(limit));
    assert!(front.is_host());
    let runs = front.runs().take(MAX_IOVECS);
    runs.map(|run| libc::iovec { iov_base: run.address().cast(), iov_len: run.len }).collect()
}

fn checked(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

fn poll_read(
    socket: &Socket,
    cx: &mut Context<'_>,
    mut read: impl FnMut(&TcpStream) -> io::Result<usize>,
) -> Poll<io::Result<usize>> {
    loop {
        if let Ok(result) = ready!(socket.poll_read_ready(cx))?.try_io(|it| read(it.get_ref())) {
            return Poll::Ready(result);
        }
    }
}

struct Writer {
    socket: Socket,
    splice: bool,
    spliced: Option<Arc<SplicedPages>>,
    /// Made on first use: the end to read, and the end to write.
    pipe: Option<(OwnedFd, OwnedFd)>,
    in_pipe: usize,
}

impl Writer {
    fn poll_write(
        &self,
        cx: &mut Context<'_>,
        mut write: impl FnMut(&TcpStream) -> io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        loop {
            let mut ready = ready!(self.socket.poll_write_ready(cx))?;
            if let Ok(result) = ready.try_io(|it| write(it.get_ref())) {
                let written = result?;
                self.spliced.iter().for_each(|spliced| spliced.record_written(written));
                return Poll::Ready(Ok(written));
            }
        }
    }

    /// Puts references to the front of `src`'s pages in the empty pipe. `None` if that cannot be
    /// done, for this memory or at all.
    fn lend(&mut self, src: &Region) -> Option<usize> {
        if self.pipe.is_none() && self.splice {
            // A shortage of descriptors may pass, so that is no reason to stop trying.
            let pipe = rustix::pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
            self.splice = enlarge(&pipe.1);
            self.pipe = self.splice.then_some(pipe);
        }
        let (pipe, iovecs) = (&self.pipe.as_ref()?.1, iovecs(src, PIPE_BYTES));
        // SAFETY: the iovecs cover memory of `src`, which is only read. The kernel counts its own
        // references to the pages, so they may be freed while they are still in the pipe.
        let lent = unsafe {
            libc::vmsplice(pipe.as_raw_fd(), iovecs.as_ptr(), iovecs.len(), libc::SPLICE_F_NONBLOCK)
        };
        self.in_pipe = checked(lent).ok().filter(|&len| len > 0)?;
        self.spliced.iter().for_each(|spliced| spliced.record_spliced(self.in_pipe));
        Some(self.in_pipe)
    }
}

fn enlarge(pipe: &OwnedFd) -> bool {
    let mut sizes = [PIPE_BYTES, MIN_PIPE_BYTES].into_iter();
    sizes.any(|size| rustix::pipe::fcntl_setpipe_size(pipe, size).is_ok())
}

impl Sink for Writer {
    fn poll_bytes(
        &mut self,
        cx: &mut Context<'_>,
        bytes: &[u8],
        more: bool,
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_flush(cx))?;
        let flags = if more { SendFlags::NOSIGNAL | SendFlags::MORE } else { SendFlags::NOSIGNAL };
        self.poll_write(cx, |socket| Ok(rustix::net::send(socket, bytes, flags)?))
    }

    fn poll_region(
        &mut self,
        cx: &mut Context<'_>,
        src: &Region,
        lend: bool,
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_flush(cx))?;
        if lend && let Some(lent) = self.lend(src) {
            return Poll::Ready(Ok(lent));
        }
        self.poll_write(cx, |socket| {
            let iovecs = iovecs(src, usize::MAX);
            // SAFETY: the iovecs cover memory of `src`, which is only read, and only during the call.
            checked(unsafe { libc::writev(socket.as_raw_fd(), iovecs.as_ptr(), iovecs.len() as _) })
        })
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while let Some((pipe, _)) = self.pipe.as_ref().filter(|_| self.in_pipe > 0) {
            let splice = |socket: &TcpStream| {
                Ok(rustix::pipe::splice(
                    pipe,
                    None,
                    socket,
                    None,
                    self.in_pipe,
                    SpliceFlags::NONBLOCK,
                )?)
            };
            match ready!(self.poll_write(cx, splice))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                moved => self.in_pipe -= moved,
            }
        }
        Poll::Ready(Ok(()))
    }

    fn can_lend(&self) -> bool {
        self.splice
    }

    fn spliced(&self) -> Option<Arc<SplicedPages>> {
        self.spliced.clone()
    }
}

struct Reader(Socket);

impl Source for Reader {
    fn poll_bytes(&mut self, cx: &mut Context<'_>, bytes: &mut [u8]) -> Poll<io::Result<usize>> {
        poll_read(&self.0, cx, |socket| {
            Ok(rustix::net::recv(socket, &mut *bytes, RecvFlags::empty())?.0)
        })
    }

    fn poll_region(&mut self, cx: &mut Context<'_>, dst: &Region) -> Poll<io::Result<usize>> {
        assert!(dst.is_writable());
        poll_read(&self.0, cx, |socket| {
            let iovecs = iovecs(dst, READ_BYTES);
            // SAFETY: the iovecs cover memory of `dst`, which is written only during the call.
            checked(unsafe { libc::readv(socket.as_raw_fd(), iovecs.as_ptr(), iovecs.len() as _) })
        })
    }
}
