//! Frames, as SENDs into posted receives, on a queue pair of their own.
//!
//! A side sends only while it has credit for a receive of the peer's. Credit comes back in the
//! immediate of each message, or in a message of its own once half of it is owed.

use std::{
    collections::VecDeque,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use parking_lot::Mutex;
use transport_core::{
    Buffer, DeviceId, Result,
    transport::{FirstError, Registered},
};

use crate::{
    broken,
    card::Card,
    registration::{Registrar, Reserved, page_size},
    verbs::{
        Capacity, CompletionQueue, MemoryRegion, Path, QueueId, QueuePair, Request, Segment,
        refusal,
    },
};

const SLOT: usize = 8 << 10;
pub(crate) const MAX_SLOTS: usize = 32;
/// Each message of credit alone returns half of it, so no more than two are on their way.
const SPARE: usize = 2;
/// Ids of sends. A receive's is its slot.
const SENT_FRAMES: u64 = u64::MAX;
const SENT_CREDIT: u64 = u64::MAX - 1;

pub(crate) struct Frames {
    state: Mutex<State>,
    completions: Arc<CompletionQueue>,
    card: Arc<Card>,
    failure: FirstError,
    _locked: Reserved,
}

struct State {
    // Declared first, so that the card has let go before the memory does.
    pair: QueuePair,
    registration: Registered<MemoryRegion>,
    /// `slots` to send from, and then those to receive in.
    memory: Buffer,
    slots: usize,
    credit: usize,
    owed: usize,
    next_slot: usize,
    /// Sends that have not completed: of frames, and of credit alone.
    sending: [usize; 2],
    /// Each slot that has unread bytes, with where they start and end.
    inbox: VecDeque<(usize, usize, usize)>,
    reader: Option<Waker>,
    writer: Option<Waker>,
    /// Whether an event is asked for, and if so whether for sends too.
    armed: Option<bool>,
}

impl Frames {
    pub(crate) fn new(
        card: &Arc<Card>,
        path: &Path,
        slots: usize,
        (registrar, failure): (&Registrar, &FirstError),
    ) -> Result<Self> {
        let failed = |cause| refusal(format_args!("no queue on {}", card.nic.name), cause);
        let (len, depth) = ((2 * slots + SPARE) * SLOT, slots + SPARE);
        let capacity = Capacity { sends: depth, receives: depth, segments: 1, inline_bytes: 220 };
        let queue_bytes = capacity.pinned_bytes() + CompletionQueue::pinned_bytes(2 * depth);
        let (_locked, memory) = (registrar.reserve(queue_bytes, len)?, whole_pages(len)?);
        let registration = registrar.register_local(&card.nic, &memory)?;
        let completions = CompletionQueue::new(&card.nic, 2 * depth).map_err(failed)?;
        let mut state = State {
            pair: QueuePair::new(&completions, capacity, path, &[]).map_err(failed)?,
            registration,
            memory,
            slots,
            credit: slots,
            owed: 0,
            next_slot: 0,
            sending: [0; 2],
            inbox: VecDeque::new(),
            reader: None,
            writer: None,
            armed: None,
        };
        (slots..slots + depth).try_for_each(|slot| state.post_receive(slot))?;
        Ok(Self {
            state: state.into(),
            completions,
            card: card.clone(),
            failure: failure.clone(),
            _locked,
        })
    }

    pub(crate) fn id(&self) -> QueueId {
        self.state.lock().pair.id
    }

    pub(crate) fn connect(&self, path: &Path, peer: QueueId) -> std::io::Result<()> {
        self.state.lock().pair.connect(path, peer)
    }

    /// Wakes whoever waits at each event, until the link ends.
    pub(crate) async fn watch(self: Arc<Self>) {
        let wake = || {
            let mut state = self.state.lock();
            state.armed = None;
            let waiting = [state.reader.take(), state.writer.take()];
            drop(state);
            waiting.into_iter().flatten().for_each(Waker::wake);
        };
        let handle = || async {
            wake();
            Ok(())
        };
        tokio::select! {
            why = self.completions.on_events(handle) => drop(self.failure.set(broken(why))),
            _ = self.failure.wait() => {}
        }
        wake();
    }

    pub(crate) fn poll_send(&self, cx: &mut Context<'_>, frames: &[u8]) -> Poll<Result<usize>> {
        let state = &mut *self.state.lock();
        let can_send = |state: &State| state.credit > 0 && state.sending[0] < state.slots;
        if !can_send(state) && !self.advance(state, can_send, true)? {
            state.writer = Some(cx.waker().clone());
            return Poll::Pending;
        }
        self.failure.check()?;
        let len = frames.len().min(SLOT);
        state.send(&frames[..len]).map_err(|why| self.failure.set(broken(why)))?;
        self.card.stats.lock().frame_bytes += len as u64;
        Poll::Ready(Ok(len))
    }

    pub(crate) fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        buffer: &mut [u8],
        arm: bool,
    ) -> Poll<Result<usize>> {
        let state = &mut *self.state.lock();
        let has_bytes = |state: &State| !state.inbox.is_empty();
        if !has_bytes(state) && !self.advance(state, has_bytes, arm)? {
            if arm {
                state.reader = Some(cx.waker().clone());
            }
            return Poll::Pending;
        }
        let (len, outcome) = state.read(buffer);
        // These bytes are good all the same, and the next call reports the failure.
        outcome.map_err(|why| self.failure.set(broken(why))).ok();
        Poll::Ready(Ok(len))
    }

    /// Takes in completions, and says whether `done` holds then. If not, and `arm` is set, an event
    /// follows when it might.
    fn advance(&self, state: &mut State, done: fn(&State) -> bool, arm: bool) -> Result<bool> {
        let mut attempt = || loop {
            while self.completions.poll(|it| state.complete(it.id, it.len, it.immediate))? {}
            state.return_credit()?;
            if done(state) {
                return Ok(true);
            }
            let sends_too = state.sending[0] == state.slots || state.sending[1] == SPARE;
            if !arm || state.armed >= Some(sends_too) {
                return self.failure.check().map(|()| false);
            }
            self.completions.arm(sends_too)?;
            state.armed = Some(sends_too);
        };
        let outcome = attempt().map_err(|why| self.failure.set(broken(why)));
        // One side may have taken in what the other waits for.
        if state.credit > 0 && state.sending[0] < state.slots {
            state.writer.take().into_iter().for_each(Waker::wake);
        }
        outcome.or_else(|why| if done(state) { Ok(true) } else { Err(why) })
    }
}

/// Memory that shares no page with other data, which a forked child may need.
fn whole_pages(len: usize) -> Result<Buffer> {
    let page = page_size();
    let padded = Buffer::zeroed(len.next_multiple_of(page) + page)?;
    let start = padded.address().map_addr(|it| it.next_multiple_of(page));
    // SAFETY: the padding keeps `len` bytes from `start` inside the owner, which nothing else uses.
    Ok(unsafe { Buffer::from_raw(start, len, DeviceId::CPU, true, padded) })
}

impl State {
    fn address(&self, slot: usize) -> *mut u8 {
        self.memory.address().wrapping_add(slot * SLOT)
    }

    fn segment(&self, slot: usize, len: usize) -> Segment {
        self.registration.segment(self.address(slot).expose_provenance(), len as u32)
    }

    fn post_receive(&mut self, slot: usize) -> Result<()> {
        let room = self.segment(slot, SLOT);
        // SAFETY: the slot outlives the pair, and is not read before this has completed.
        unsafe { self.pair.post_receive(&mut [room], slot as u64) }
    }

    fn complete(&mut self, id: u64, len: usize, credit: u32) -> Result<()> {
        match id {
            SENT_FRAMES => self.sending[0] -= 1,
            SENT_CREDIT => self.sending[1] -= 1,
            slot if len == 0 => self.post_receive(slot as usize)?,
            slot => self.inbox.push_back((slot as usize, 0, len.min(SLOT))),
        }
        self.credit = self.slots.min(self.credit + credit as usize);
        Ok(())
    }

    fn send(&mut self, frames: &[u8]) -> Result<()> {
        let (slot, len) = (self.next_slot, frames.len());
        let mut request = Request::message(std::mem::take(&mut self.owed) as u32);
        request.segments.push(self.segment(slot, len));
        if len <= self.pair.capacity.inline_bytes {
            request.inline();
        }
        (self.next_slot, self.credit) = ((slot + 1) % self.slots, self.credit - 1);
        self.sending[0] += 1;
        // SAFETY: sends complete in order and there are fewer than slots, so this slot's last one
        // has. It outlives the pair, and `frames` fits it.
        unsafe {
            self.address(slot).copy_from_nonoverlapping(frames.as_ptr(), len);
            self.pair.post(&mut [request], SENT_FRAMES)
        }
    }

    fn read(&mut self, buffer: &mut [u8]) -> (usize, Result<()>) {
        let mut filled = 0;
        while filled < buffer.len()
            && let Some((slot, start, end)) = self.inbox.pop_front()
        {
            let len = (end - start).min(buffer.len() - filled);
            // SAFETY: the receive has completed, so the card is done with the slot.
            let bytes = unsafe { std::slice::from_raw_parts(self.address(slot).add(start), len) };
            buffer[filled..][..len].copy_from_slice(bytes);
            filled += len;
            if start + len < end {
                self.inbox.push_front((slot, start + len, end));
            } else if let Err(why) = self.post_receive(slot) {
                return (filled, Err(why));
            } else {
                self.owed += 1;
            }
        }
        (filled, self.return_credit())
    }

    fn return_credit(&mut self) -> Result<()> {
        if self.owed < self.slots.div_ceil(2) || self.sending[1] == SPARE {
            return Ok(());
        }
        self.sending[1] += 1;
        let request = Request::message(std::mem::take(&mut self.owed) as u32);
        // SAFETY: it names no memory.
        unsafe { self.pair.post(&mut [request], SENT_CREDIT) }
    }
}
