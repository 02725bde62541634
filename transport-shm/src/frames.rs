//! Frames through two rings, one in each side's segment.
//!
//! Each side writes only its own segment: its ring, how far it has filled that, and how far it has
//! read the other. Before it sleeps, it increments a wait counter there. The peer writes to its
//! notifier, an `eventfd`, once for each new count. So a spinning reader costs the writer no system call.

use std::{
    os::fd::OwnedFd,
    sync::{
        Arc,
        atomic::{
            AtomicU64,
            Ordering::{Acquire, Relaxed, Release, SeqCst},
            fence,
        },
    },
    task::{Context, Poll},
};

use futures::task::AtomicWaker;
use tokio::io::{Interest, unix::AsyncFd};
use tokio_util::task::AbortOnDropHandle;
use transport_core::{
    Buffer, Error, Result,
    transport::{Link, MemoryManager},
};

use crate::{broken, bulk::Bulk};

const CAPACITY: usize = 128 << 10;
const HEADER: usize = 4096;
pub(crate) const SEGMENT: usize = HEADER + CAPACITY;

/// The words of a segment's header, by offset. Each has a pair of cache lines to itself.
#[derive(Clone, Copy)]
enum Word {
    Written = 0,
    Read = 128,
    WaitsForBytes = 256,
    WaitsForRoom = 384,
}

struct Segment(Buffer);

impl Segment {
    #[inline]
    fn word(&self, word: Word) -> &AtomicU64 {
        crate::segment::word(&self.0, word as usize)
    }

    /// Asks for the lines where the next frame will be, so that they come with the word that
    /// announces it and not after.
    #[inline]
    fn prefetch(&self, at: u64) {
        #[cfg(target_arch = "x86_64")]
        for line in [0, 64, 128] {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            // SAFETY: a prefetch accesses nothing.
            unsafe { _mm_prefetch(self.stretches(at + line, 0)[0].0.cast(), _MM_HINT_T0) };
        }
        let _ = at;
    }

    /// The one or two stretches of the ring that hold `len` bytes from stream offset `at`.
    #[inline]
    fn stretches(&self, at: u64, len: usize) -> [(*mut u8, usize); 2] {
        assert!(len <= CAPACITY);
        let (ring, start) = (self.0.address().wrapping_add(HEADER), at as usize % CAPACITY);
        let first = len.min(CAPACITY - start);
        [(ring.wrapping_add(start), first), (ring, len - first)]
    }
}

pub(crate) struct FrameRings {
    ours: Segment,
    theirs: Segment,
    their_notifier: OwnedFd,
    /// Our own copies of `Written` and `Read`, and the peer's `Read` when we last looked.
    written: AtomicU64,
    read: AtomicU64,
    peer_read: AtomicU64,
    /// The peer's counts of waits that we have already notified it of.
    notified_for_bytes: AtomicU64,
    notified_for_room: AtomicU64,
    /// The reader and the writer, who are both woken by our notifier.
    sleepers: Arc<[AtomicWaker; 2]>,
    _listener: AbortOnDropHandle<()>,
    bulk: Arc<Bulk>,
    detail: String,
}

impl FrameRings {
    /// In both pairs, ours comes first.
    pub(crate) fn new(
        segments: [Buffer; 2],
        notifiers: [OwnedFd; 2],
        bulk: Arc<Bulk>,
        detail: String,
    ) -> Result<Self> {
        if segments.iter().any(|segment| segment.len() != SEGMENT) {
            return Err(Error::protocol("a ring of another size"));
        }
        let ([ours, theirs], [our_notifier, their_notifier]) = (segments.map(Segment), notifiers);
        // SAFETY: an `OwnedFd` stays open.
        let our_notifier =
            unsafe { AsyncFd::register_with_interest(our_notifier, Interest::READABLE) }
                .map_err(broken)?;
        let sleepers = Arc::<[AtomicWaker; 2]>::default();
        let to_wake = sleepers.clone();
        // The `eventfd` is never read: each write is an edge of its own, and the count cannot overflow.
        let listener = tokio::spawn(async move {
            while let Ok(mut ready) = our_notifier.readable().await {
                ready.clear_ready();
                to_wake.iter().for_each(AtomicWaker::wake);
            }
        });
        let [written, read, peer_read, notified_for_bytes, notified_for_room] = Default::default();
        let _listener = AbortOnDropHandle::new(listener);
        Ok(Self {
            ours,
            theirs,
            their_notifier,
            written,
            read,
            peer_read,
            notified_for_bytes,
            notified_for_room,
            sleepers,
            _listener,
            bulk,
            detail,
        })
    }

    /// Moves one of our words on, and wakes the peer if it sleeps for that.
    #[inline]
    fn publish(&self, word: Word, value: u64, waits: Word, notified: &AtomicU64) {
        self.ours.word(word).store(value, Release);
        // Pairs with the fence in `announce_wait`: either we see its count, or it sees our word.
        fence(SeqCst);
        let waits = self.theirs.word(waits).load(Relaxed);
        if waits != notified.load(Relaxed) {
            notified.store(waits, Relaxed);
            let _ = rustix::io::write(&self.their_notifier, &1u64.to_ne_bytes());
        }
    }

    fn announce_wait(&self, waits: Word, sleeper: &AtomicWaker, cx: &Context<'_>) {
        sleeper.register(cx.waker());
        self.ours.word(waits).fetch_add(1, Relaxed);
        fence(SeqCst);
    }

    #[inline]
    fn try_send(&self, frames: &[u8]) -> Poll<Result<usize>> {
        let written = self.written.load(Relaxed);
        let mut used = written.wrapping_sub(self.peer_read.load(Relaxed));
        if used.saturating_add(frames.len() as u64) > CAPACITY as u64 {
            let peer_read = self.theirs.word(Word::Read).load(Relaxed);
            fence(Acquire);
            self.peer_read.store(peer_read, Relaxed);
            used = written.wrapping_sub(peer_read);
        }
        let len = match (CAPACITY as u64).checked_sub(used) {
            None => return Poll::Ready(Err(Error::protocol("it read more than was written"))),
            Some(0) => return Poll::Pending,
            Some(room) => frames.len().min(room as usize),
        };
        let mut from = frames.as_ptr();
        for (to, len) in self.ours.stretches(written, len).into_iter().filter(|(_, len)| *len > 0) {
            // SAFETY: the stretches lie in our own ring, and add up to no more than `frames`.
            unsafe {
                std::ptr::copy_nonoverlapping(from, to, len);
                from = from.add(len);
            }
        }
        self.written.store(written + len as u64, Relaxed);
        self.publish(
            Word::Written,
            written + len as u64,
            Word::WaitsForBytes,
            &self.notified_for_bytes,
        );
        Poll::Ready(Ok(len))
    }

    #[inline]
    fn try_recv(&self, buffer: &mut [u8]) -> Poll<Result<usize>> {
        let read = self.read.load(Relaxed);
        let len = match self.theirs.word(Word::Written).load(Relaxed).wrapping_sub(read) {
            0 => {
                self.theirs.prefetch(read);
                return Poll::Pending;
            }
            waiting if waiting <= CAPACITY as u64 => buffer.len().min(waiting as usize),
            _ => return Poll::Ready(Err(Error::protocol("it wrote more than its ring holds"))),
        };
        fence(Acquire);
        let mut to = buffer.as_mut_ptr();
        for (from, len) in self.theirs.stretches(read, len).into_iter().filter(|(_, len)| *len > 0)
        {
            // SAFETY: the stretches lie in the peer's ring, and add up to no more than `buffer`.
            // Frames are parsed from this copy only, so the peer cannot change them under us.
            unsafe {
                std::ptr::copy_nonoverlapping(from, to, len);
                to = to.add(len);
            }
        }
        self.read.store(read + len as u64, Relaxed);
        self.publish(Word::Read, read + len as u64, Word::WaitsForRoom, &self.notified_for_room);
        Poll::Ready(Ok(len))
    }
}

impl Link for FrameRings {
    fn poll_send(&self, cx: &mut Context<'_>, frames: &[u8]) -> Poll<Result<usize>> {
        if let sent @ Poll::Ready(_) = self.try_send(frames) {
            return sent;
        }
        self.announce_wait(Word::WaitsForRoom, &self.sleepers[1], cx);
        self.try_send(frames)
    }

    fn poll_recv(&self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>> {
        if let received @ Poll::Ready(_) = self.try_recv(buffer) {
            return received;
        }
        self.announce_wait(Word::WaitsForBytes, &self.sleepers[0], cx);
        self.try_recv(buffer)
    }

    fn spin_recv(&self, _: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>> {
        self.try_recv(buffer)
    }

    fn memory(&self) -> Option<Arc<dyn MemoryManager>> {
        Some(self.bulk.clone())
    }

    fn detail(&self) -> String {
        self.detail.clone()
    }
}
