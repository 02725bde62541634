//! Pages that a lane has spliced, and that the kernel still reads from the sender's memory.
//!
//! Once the caller has that memory back, what it writes there must not travel. So a transfer that
//! fails waits for its pages to be acknowledged, or else resets the connection, which drops them.

use std::{
    net::SocketAddr,
    os::fd::AsRawFd,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    time::{Duration, Instant},
};

use transport_core::transport::Counterpart;

use crate::socket::Socket;

/// How long a recall waits with nothing acknowledged, and in all.
const STALL: Duration = Duration::from_millis(200);
const LIMIT: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(2);

/// Whether a link may splice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SpliceMode {
    Off,
    /// The pages go straight to a worker of the same user, which erases what a failed receive got.
    Trusted,
    /// They leave by a network device, so they stay in our queue until they are acknowledged.
    Recallable,
}

impl SpliceMode {
    /// For a connection from `local` to `peer`, where the peer says that its end is at `claimed`.
    ///
    /// On one host, pages pass into the queue of the receiving socket, and cannot be called back from
    /// there. A relay would forward whatever they hold by the time that it reads them.
    pub(crate) fn over(local: SocketAddr, peer: SocketAddr, claimed: [SocketAddr; 2]) -> Self {
        let plain = |address: SocketAddr| (address.ip().to_canonical(), address.port());
        match Counterpart::of(local, peer) {
            Counterpart::Remote => Self::Recallable,
            Counterpart::SameUser if claimed.map(plain) == [peer, local].map(plain) => {
                Self::Trusted
            }
            _ => Self::Off,
        }
    }
}

/// How far the spliced pages of one lane reach, in bytes of its stream.
pub(crate) struct SplicedPages {
    socket: Socket,
    /// What the socket has taken, and where the last spliced page ends.
    written: AtomicU64,
    spliced_until: AtomicU64,
}

impl SplicedPages {
    pub(crate) fn new(socket: Socket) -> Self {
        Self { socket, written: AtomicU64::new(0), spliced_until: AtomicU64::new(0) }
    }

    pub(crate) fn record_written(&self, len: usize) {
        self.written.fetch_add(len as u64, SeqCst);
    }

    /// The next `len` bytes that the socket takes are spliced.
    pub(crate) fn record_spliced(&self, len: usize) {
        self.spliced_until.store(self.written.load(SeqCst) + len as u64, SeqCst);
    }

    /// A lower bound on what the peer has acknowledged.
    fn acknowledged(&self) -> u64 {
        let (written, mut queued) = (self.written.load(SeqCst), libc::c_int::MAX);
        // SAFETY: the request writes one `int`. If it fails, that is left as it is.
        unsafe { libc::ioctl(self.socket.as_raw_fd(), libc::TIOCOUTQ, &mut queued) };
        written.saturating_sub(queued as u64)
    }

    /// This works at once, though other tasks hold the descriptor, and they see the lane break.
    fn reset(&self) {
        let _ = rustix::net::connect_unspec(self.socket.get_ref());
        self.spliced_until.store(0, SeqCst);
    }

    /// Ends once nothing that has been spliced by now can still be sent.
    pub(crate) async fn recall(&self) {
        let (until, began) = (self.spliced_until.load(SeqCst), Instant::now());
        let (mut furthest, mut moved_at) = (0, began);
        while let acknowledged = self.acknowledged()
            && acknowledged < until
        {
            if acknowledged > furthest {
                (furthest, moved_at) = (acknowledged, Instant::now());
            }
            if moved_at.elapsed() > STALL || began.elapsed() > LIMIT {
                return self.reset();
            }
            tokio::time::sleep(POLL).await;
        }
    }
}

impl Drop for SplicedPages {
    /// A socket that is only closed goes on sending what it has queued.
    fn drop(&mut self) {
        if self.acknowledged() < *self.spliced_until.get_mut() {
            self.reset();
        }
    }
}
