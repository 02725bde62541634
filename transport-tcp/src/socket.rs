//! A lane on a bare socket: vectored system calls straight from the source and into the destination.

use std::{
    io,
    net::TcpStream,
    os::fd::AsRawFd,
    sync::Arc,
    task::{Context, Poll, ready},
};

use rustix::net::{RecvFlags, SendFlags};
use tokio::io::unix::AsyncFd;
use transport_core::Region;

use crate::{
    iovecs::{checked, iovecs},
    lanes::{LaneEnds, Sink, Source},
    pipe::Pipe,
    splice::{SpliceMode, SplicedPages},
};

/// The most that one call reads, so that other threads do not wait long for the core.
const READ_BYTES: usize = 512 << 10;

pub(crate) type Socket = Arc<AsyncFd<TcpStream>>;

/// Call this in the context of the bulk runtime.
pub(crate) fn split(socket: TcpStream, splice_mode: SpliceMode) -> io::Result<LaneEnds> {
    // SAFETY: a `TcpStream` owns its descriptor.
    let socket = Arc::new(unsafe { AsyncFd::register(socket) }?);
    let spliced = (splice_mode == SpliceMode::Recallable)
        .then(|| Arc::new(SplicedPages::new(socket.clone())));
    let pipe = Pipe::new(splice_mode != SpliceMode::Off);
    Ok((Box::new(Writer { socket: socket.clone(), spliced, pipe }), Box::new(Reader(socket))))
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
    spliced: Option<Arc<SplicedPages>>,
    pipe: Pipe,
}

fn poll_write(
    (socket, spliced): (&Socket, &Option<Arc<SplicedPages>>),
    cx: &mut Context<'_>,
    mut write: impl FnMut(&TcpStream) -> io::Result<usize>,
) -> Poll<io::Result<usize>> {
    loop {
        if let Ok(result) = ready!(socket.poll_write_ready(cx))?.try_io(|it| write(it.get_ref())) {
            let written = result?;
            spliced.iter().for_each(|spliced| spliced.record_written(written));
            return Poll::Ready(Ok(written));
        }
    }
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
        poll_write((&self.socket, &self.spliced), cx, |socket| {
            Ok(rustix::net::send(socket, bytes, flags)?)
        })
    }

    fn poll_region(
        &mut self,
        cx: &mut Context<'_>,
        src: &Region,
        lend: bool,
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_flush(cx))?;
        if lend && let Some(lent) = self.pipe.lend(src) {
            self.spliced.iter().for_each(|spliced| spliced.record_spliced(lent));
            return Poll::Ready(Ok(lent));
        }
        poll_write((&self.socket, &self.spliced), cx, |socket| {
            let iovecs = iovecs(src, usize::MAX);
            // SAFETY: the iovecs cover memory of `src`, which is only read, and only during the call.
            checked(unsafe { libc::writev(socket.as_raw_fd(), iovecs.as_ptr(), iovecs.len() as _) })
        })
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.pipe.is_empty() {
            ready!(poll_write((&self.socket, &self.spliced), cx, |socket| self
                .pipe
                .splice(socket)))?;
        }
        Poll::Ready(Ok(()))
    }

    fn can_lend(&self) -> bool {
        self.pipe.is_usable()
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
