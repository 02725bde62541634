//! The connection that carries frames, and the values that are streamed between them.
//!
//! A socket that is registered with a reactor wakes that thread for every packet, even when a
//! spinning caller has already read it. So this one is registered only while something waits.

use std::{
    io,
    net::TcpStream,
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use parking_lot::Mutex;
use rustix::net::{RecvFlags, SendFlags};
use tokio::{
    io::{Interest, unix::AsyncFd},
    runtime::Handle,
};
use transport_core::{
    Error, Region, Result,
    transport::{DirectLink, Link, MemoryManager, Outgoing},
};

use crate::{
    broken,
    iovecs::{checked, iovec, iovecs_and},
    lanes::Lanes,
    pipe::Pipe,
};

/// One connection that copies keeps up with the lanes to this size, and one that lends to that.
const MAX_COPIED: usize = 2 << 20;
const MAX_LENT: usize = 16 << 20;
/// Lending pays from these sizes on, of a value and of its runs.
const LEND_FROM: usize = 512 << 10;
const LEND_RUNS_FROM: usize = 4096;
/// The end of a value is copied. Reading that hides some of the round trip that confirms the rest.
const COPIED_END: usize = 16 << 10;
/// A lender is idle while its peer fetches the pages from memory and confirms that. If values are
/// waiting, or this one is too large for the caches, it does better to copy most of it meanwhile.
const LENT_ONE_IN: usize = 3;
const MAX_CACHED: usize = 4 << 20;
/// A pipe costs two descriptors and some of the user's quota, so it is closed after a rest this long.
const PIPE_REST: Duration = Duration::from_millis(500);

type Watch = Option<AsyncFd<Arc<TcpStream>>>;

struct Sending {
    /// On the bulk runtime, as one reactor cannot watch a socket twice.
    writable: Watch,
    /// What is in it has been taken, and goes before anything else.
    pipe: Pipe,
}

pub(crate) struct FrameSocket {
    socket: Arc<TcpStream>,
    readable: Mutex<Watch>,
    sending: Arc<Mutex<Sending>>,
    lends: bool,
    bulk: Handle,
    lanes: Arc<Lanes>,
    detail: String,
}

impl FrameSocket {
    /// Call this in the context of the bulk runtime.
    pub(crate) fn new(socket: TcpStream, lends: bool, lanes: Arc<Lanes>, detail: String) -> Self {
        Self {
            socket: Arc::new(socket),
            readable: Mutex::default(),
            sending: Arc::new(Mutex::new(Sending { writable: None, pipe: Pipe::new(lends) })),
            lends,
            bulk: Handle::current(),
            lanes,
            detail,
        }
    }

    fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(rustix::net::recv(&self.socket, buffer, RecvFlags::DONTWAIT)?.0)
    }

    fn write(&self, bytes: &[u8], flags: SendFlags) -> io::Result<usize> {
        Ok(rustix::net::send(
            &self.socket,
            bytes,
            flags | SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
        )?)
    }

    /// Empties the pipe, and then calls `write`. While the socket is full, it has `cx` woken.
    #[inline]
    fn poll_write(
        &self,
        mut cx: Option<&mut Context<'_>>,
        mut write: impl FnMut(&mut Pipe) -> io::Result<usize>,
    ) -> Poll<Result<usize>> {
        let Sending { writable, pipe } = &mut *self.sending.lock();
        loop {
            let emptied = self.empty(pipe);
            if let Poll::Ready(sent) = unless_blocked(emptied.and_then(|()| write(pipe))) {
                *writable = None;
                return Poll::Ready(sent);
            }
            let Some(cx) = &mut cx else { return Poll::Pending };
            let _context = self.bulk.enter();
            ready!(self.watch(writable, Interest::WRITABLE)?.poll_write_ready(cx))
                .map_err(broken)?
                .clear_ready();
        }
    }

    #[inline]
    fn empty(&self, pipe: &mut Pipe) -> io::Result<()> {
        while !pipe.is_empty() {
            pipe.splice_quietly(&self.socket)?;
        }
        Ok(())
    }

    fn lend(&self, pipe: &mut Pipe, body: &Region) -> Option<usize> {
        let (was_open, lent) = (pipe.is_open(), pipe.lend(body));
        if pipe.is_open() && !was_open {
            let sending = Arc::downgrade(&self.sending);
            let stays_open = move || {
                sending.upgrade().is_some_and(|sending| {
                    let pipe = &mut sending.lock().pipe;
                    pipe.close_if_idle();
                    pipe.is_open()
                })
            };
            self.bulk.spawn(async move {
                while stays_open() {
                    tokio::time::sleep(PIPE_REST).await;
                }
            });
        }
        lent
    }

    fn write_around(&self, head: &[u8], body: &Region, tail: &[u8]) -> io::Result<usize> {
        let mut iovecs = iovecs_and(body, iovec(tail.as_ptr(), tail.len()));
        iovecs.insert(0, iovec(head.as_ptr(), head.len()));
        let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
        // SAFETY: the iovecs cover the three parts, which are only read, and only during the call.
        checked(unsafe { libc::sendmsg(self.socket.as_raw_fd(), &message(&mut iovecs), flags) })
    }

    fn watch<'a>(
        &self,
        watch: &'a mut Watch,
        interest: Interest,
    ) -> Result<&'a AsyncFd<Arc<TcpStream>>> {
        Ok(match watch {
            Some(watch) => watch,
            None => {
                // SAFETY: the `Arc` keeps the socket open.
                let registered =
                    unsafe { AsyncFd::register_with_interest(self.socket.clone(), interest) };
                watch.insert(registered.map_err(broken)?)
            }
        })
    }
}

fn unless_blocked(result: io::Result<usize>) -> Poll<Result<usize>> {
    match result {
        Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => Poll::Pending,
        Err(cause) if cause.raw_os_error() == Some(libc::EFAULT) => {
            Poll::Ready(Err(Error::io("cannot use the tensor's memory", cause)))
        }
        result => Poll::Ready(result.map_err(broken)),
    }
}

fn message(iovecs: &mut [libc::iovec]) -> libc::msghdr {
    // SAFETY: all zeros are a valid `msghdr`.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (iovecs.as_mut_ptr(), iovecs.len() as _);
    message
}

impl DirectLink for FrameSocket {
    fn send(&self, cx: Option<&mut Context<'_>>, outgoing: Outgoing<'_>) -> Poll<Result<usize>> {
        let Outgoing { head, body, lend, tail, .. } = outgoing;
        self.poll_write(cx, |pipe| match body {
            None => self.write(head, SendFlags::empty()),
            Some(_) if lend && !head.is_empty() => self.write(head, SendFlags::MORE),
            Some(body) => match lend.then(|| self.lend(pipe, body)).flatten() {
                Some(lent) => {
                    // What stays in the pipe goes with the next call, and so does any error.
                    let _ = self.empty(pipe);
                    Ok(lent)
                }
                None => self.write_around(head, body, tail),
            },
        })
    }

    fn recv(&self, body: &Region, rest: &mut [u8]) -> Poll<Result<usize>> {
        assert!(body.is_writable());
        let mut iovecs = iovecs_and(body, iovec(rest.as_mut_ptr(), rest.len()));
        // SAFETY: the iovecs cover `body` and `rest`, which are written only during the call.
        unless_blocked(checked(unsafe {
            libc::recvmsg(self.socket.as_raw_fd(), &mut message(&mut iovecs), libc::MSG_DONTWAIT)
        }))
    }

    fn worth_lending(&self, source: &Region, is_followed: bool) -> usize {
        let pays = source.len() >= LEND_FROM && source.mean_run_len() >= LEND_RUNS_FROM;
        let lent = if self.lends && pays { source.len() - COPIED_END } else { 0 };
        if is_followed || lent > MAX_CACHED { lent / LENT_ONE_IN } else { lent }
    }
}

impl Link for FrameSocket {
    fn poll_send(&self, cx: &mut Context<'_>, frames: &[u8]) -> Poll<Result<usize>> {
        self.poll_write(Some(cx), |_| self.write(frames, SendFlags::empty()))
    }

    fn poll_recv(&self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>> {
        let mut readable = self.readable.lock();
        let watch = self.watch(&mut readable, Interest::READABLE)?;
        loop {
            let mut ready = ready!(watch.poll_read_ready(cx)).map_err(broken)?;
            if let Ok(read) = ready.try_io(|_| self.read(buffer)) {
                return Poll::Ready(read.map_err(broken));
            }
        }
    }

    fn spin_recv(&self, _: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>> {
        unless_blocked(self.read(buffer))
    }

    fn readable(&self) -> Option<BorrowedFd<'_>> {
        Some(self.socket.as_fd())
    }

    fn disarm(&self) {
        *self.readable.lock() = None;
    }

    fn max_streamed(&self) -> usize {
        if self.lends { MAX_LENT } else { MAX_COPIED }
    }

    fn direct(&self) -> Option<&dyn DirectLink> {
        Some(self)
    }

    fn memory(&self) -> Option<Arc<dyn MemoryManager>> {
        Some(self.lanes.clone())
    }

    fn detail(&self) -> String {
        self.detail.clone()
    }
}
