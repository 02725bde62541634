//! Frames and streamed values through two rings, one in each side's segment.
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
    task::{Context, Poll, ready},
};

use futures::task::AtomicWaker;
use tokio::io::{Interest, unix::AsyncFd};
use tokio_util::task::AbortOnDropHandle;
use transport_core::{
    Buffer, Error, Region, Result,
    transport::{DirectLink, Link, MemoryManager, Outgoing, copy_racy},
};

use crate::{
    broken,
    bulk::Bulk,
    stores::{Copy, Stores},
};

/// A link has two, and has to stay under 1 MiB with both of them resident.
const CAPACITY: usize = 448 << 10;
/// Each side tells the other of its progress after this much, so that both copy at once.
const PIECE: usize = 32 << 10;
/// The writer's first pieces are shorter, since the reader is idle until it has one.
const FIRST_PIECE: usize = 8 << 10;
/// Beyond this, several threads with one copy each are faster than two with two.
const MAX_STREAMED: usize = 16 << 20;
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
    /// What our `Read` says, which is up to a piece behind.
    published_read: AtomicU64,
    /// For our ring, and for the destinations of streams.
    stores: [Stores; 2],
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
            published_read: AtomicU64::new(0),
            stores: Default::default(),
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

    /// How many of `wanted` bytes our ring has room for.
    #[inline]
    fn room(&self, wanted: usize) -> Poll<Result<usize>> {
        let written = self.written.load(Relaxed);
        let mut used = written.wrapping_sub(self.peer_read.load(Relaxed));
        if used.saturating_add(wanted as u64) > CAPACITY as u64 {
            let peer_read = self.theirs.word(Word::Read).load(Relaxed);
            fence(Acquire);
            self.peer_read.store(peer_read, Relaxed);
            used = written.wrapping_sub(peer_read);
        }
        match (CAPACITY as u64).checked_sub(used) {
            None => Poll::Ready(Err(Error::protocol("it read more than was written"))),
            Some(0) => Poll::Pending,
            Some(room) => Poll::Ready(Ok(wanted.min(room as usize))),
        }
    }

    /// Writes the front of `runs`, which add up to `len` bytes.
    ///
    /// # Safety
    /// Each run must be readable.
    #[inline]
    unsafe fn write(&self, runs: impl Iterator<Item = Stretch>, len: usize) -> Poll<Result<usize>> {
        let (len, mut runs) = (ready!(self.room(len))?, Cursor::new(runs));
        let (start, mut done) = (self.written.load(Relaxed), 0);
        while done < len {
            let left = len - done;
            let piece =
                Some(done.clamp(FIRST_PIECE, PIECE)).filter(|it| it + FIRST_PIECE / 2 < left);
            let piece = piece.unwrap_or(left);
            self.stores[0].write(piece, |copy| {
                for stretch in self.ours.stretches(start + done as u64, piece) {
                    // SAFETY: the stretch lies in our own ring, and the run is the caller's promise.
                    runs.cover(stretch, |run, ring, len| unsafe { copy(run, ring, len) });
                }
            });
            done += piece;
            let written = start + done as u64;
            self.publish(Word::Written, written, Word::WaitsForBytes, &self.notified_for_bytes);
        }
        self.written.store(start + len as u64, Relaxed);
        Poll::Ready(Ok(len))
    }

    /// Fills the front of `runs`, which add up to `len` bytes.
    ///
    /// # Safety
    /// Each run must be writable.
    #[inline]
    unsafe fn read(
        &self,
        runs: impl Iterator<Item = Stretch>,
        len: usize,
        stores: Option<&Stores>,
    ) -> Poll<Result<usize>> {
        let (start, mut runs, mut done) = (self.read.load(Relaxed), Cursor::new(runs), 0);
        let len = match self.theirs.word(Word::Written).load(Relaxed).wrapping_sub(start) {
            0 => {
                self.theirs.prefetch(start);
                return Poll::Pending;
            }
            waiting if waiting <= CAPACITY as u64 => len.min(waiting as usize),
            _ => return Poll::Ready(Err(Error::protocol("it wrote more than its ring holds"))),
        };
        fence(Acquire);
        while done < len {
            let piece = PIECE.min(len - done);
            let mut fill = |copy: Copy| {
                for stretch in self.theirs.stretches(start + done as u64, piece) {
                    // SAFETY: the stretch lies in the peer's ring, and the run is the caller's promise.
                    // Frames are parsed from this copy only, so the peer cannot change them under us.
                    runs.cover(stretch, |run, ring, len| unsafe { copy(ring, run, len) });
                }
            };
            match stores {
                Some(stores) => stores.write(piece, fill),
                None => fill(copy_racy),
            }
            done += piece;
            // A writer that has no room has left us far more than a piece to read.
            let read = start + done as u64;
            if read - self.published_read.load(Relaxed) >= PIECE as u64 {
                self.published_read.store(read, Relaxed);
                self.publish(Word::Read, read, Word::WaitsForRoom, &self.notified_for_room);
            }
        }
        self.read.store(start + len as u64, Relaxed);
        Poll::Ready(Ok(len))
    }

    /// Calls `write`, and if the ring is full, has `cx` woken once it has room.
    #[inline]
    fn or_wait_for_room(
        &self,
        cx: Option<&mut Context<'_>>,
        write: impl Fn() -> Poll<Result<usize>>,
    ) -> Poll<Result<usize>> {
        match (write(), cx) {
            (Poll::Pending, Some(cx)) => {
                self.announce_wait(Word::WaitsForRoom, &self.sleepers[1], cx)
            }
            (sent, _) => return sent,
        }
        write()
    }

    #[inline]
    fn send_frames(&self, cx: Option<&mut Context<'_>>, frames: &[u8]) -> Poll<Result<usize>> {
        // SAFETY: `frames` is ours to read.
        let write = || unsafe { self.write(std::iter::once(stretch_of(frames)), frames.len()) };
        self.or_wait_for_room(cx, write)
    }

    #[inline]
    fn try_recv(&self, buffer: &mut [u8]) -> Poll<Result<usize>> {
        // SAFETY: `buffer` is ours to write.
        unsafe {
            self.read(std::iter::once((buffer.as_mut_ptr(), buffer.len())), buffer.len(), None)
        }
    }
}

/// An address and a length.
type Stretch = (*mut u8, usize);

fn stretch_of(bytes: &[u8]) -> Stretch {
    (bytes.as_ptr().cast_mut(), bytes.len())
}

fn stretches_of(region: &Region) -> impl Iterator<Item = Stretch> {
    assert!(region.is_host());
    region.runs().map(|run| (run.address(), run.len))
}

/// A place in a list of runs.
struct Cursor<I> {
    current: Stretch,
    rest: I,
}

impl<I: Iterator<Item = Stretch>> Cursor<I> {
    #[inline]
    fn new(rest: I) -> Self {
        Self { current: (std::ptr::null_mut(), 0), rest }
    }

    /// Moves on by the length of `other`. `visit` gets each piece of a run, its place in `other`, and
    /// its length.
    #[inline]
    fn cover(
        &mut self,
        (mut other, mut left): Stretch,
        mut visit: impl FnMut(*mut u8, *mut u8, usize),
    ) {
        while left > 0 {
            if self.current.1 == 0 {
                self.current = self.rest.next().expect("the runs are as long as was said");
            }
            let (run, len) = (self.current.0, left.min(self.current.1));
            visit(run, other, len);
            self.current = (run.wrapping_add(len), self.current.1 - len);
            (other, left) = (other.wrapping_add(len), left - len);
        }
    }
}

impl DirectLink for FrameRings {
    fn send(&self, cx: Option<&mut Context<'_>>, outgoing: Outgoing<'_>) -> Poll<Result<usize>> {
        let Outgoing { head, body, tail, .. } = outgoing;
        let Some(body) = body else { return self.send_frames(cx, head) };
        let len = head.len() + body.len() + tail.len();
        self.or_wait_for_room(cx, || {
            let runs =
                [stretch_of(head)].into_iter().chain(stretches_of(body)).chain([stretch_of(tail)]);
            // SAFETY: the slices and the region are ours to read.
            unsafe { self.write(runs, len) }
        })
    }

    fn recv(&self, body: &Region, rest: &mut [u8]) -> Poll<Result<usize>> {
        assert!(body.is_writable());
        let runs = stretches_of(body).chain([(rest.as_mut_ptr(), rest.len())]);
        // SAFETY: the region and the slice are ours to write.
        unsafe { self.read(runs, body.len() + rest.len(), Some(&self.stores[1])) }
    }
}

impl Link for FrameRings {
    fn poll_send(&self, cx: &mut Context<'_>, frames: &[u8]) -> Poll<Result<usize>> {
        self.send_frames(Some(cx), frames)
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

    fn max_streamed(&self) -> usize {
        MAX_STREAMED
    }

    fn direct(&self) -> Option<&dyn DirectLink> {
        Some(self)
    }

    fn memory(&self) -> Option<Arc<dyn MemoryManager>> {
        Some(self.bulk.clone())
    }

    fn detail(&self) -> String {
        self.detail.clone()
    }
}
