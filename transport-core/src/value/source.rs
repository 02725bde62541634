//! The memory of a send or a publication: whose it is, and whether it has been read or overwritten.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

/// Tells the operations of one worker apart, in a way that their receivers know too.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct SourceId {
    pub(crate) incarnation: u64,
    operation: u64,
}

impl SourceId {
    pub(crate) fn send(incarnation: u64, id: u64) -> Self {
        Self { incarnation, operation: id }
    }

    pub(crate) fn publication(incarnation: u64, name: &str, version: u64) -> Self {
        let mut hasher = DefaultHasher::new();
        (name, version).hash(&mut hasher);
        Self { incarnation, operation: hasher.finish() | 1 << 63 }
    }
}

/// It has yet to be read, and must not be written.
const UNREAD: u64 = 0;
/// One call that does not block is reading it, and may get to its end.
const FINISHING: u64 = 1;
/// It has been read, so a reply may go there. But a receive that fails gives the value back.
const READ: u64 = 2;
/// It has been written since, and cannot be read again.
const OVERWRITTEN: u64 = 3;
/// Above its stage, the state counts the readings that have begun.
const STAGES: u64 = 4;

pub(crate) struct SourceState {
    incarnation: u64,
    operation: AtomicU64,
    state: AtomicU64,
}

impl SourceState {
    pub(super) fn new(incarnation: u64) -> Self {
        Self { incarnation, operation: AtomicU64::new(0), state: AtomicU64::new(UNREAD) }
    }

    pub(super) fn name(&self, id: SourceId) {
        self.operation.store(id.operation, SeqCst);
    }

    pub(super) fn id(&self) -> SourceId {
        SourceId { incarnation: self.incarnation, operation: self.operation.load(SeqCst) }
    }

    /// A reply can come before the call that sent the last byte has returned, so this waits for that.
    fn settled(&self) -> u64 {
        loop {
            match self.state.load(SeqCst) {
                state if state % STAGES == FINISHING => std::thread::yield_now(),
                state => return state,
            }
        }
    }

    fn change(&self, from: u64, to: u64) -> bool {
        self.state.compare_exchange(from, to, SeqCst, SeqCst).is_ok()
    }

    pub(super) fn is_unread(&self) -> bool {
        self.settled() % STAGES == UNREAD
    }

    pub(super) fn record_read(&self) {
        let read = |state| (state % STAGES == UNREAD).then_some(state + READ);
        let _ = self.state.fetch_update(SeqCst, SeqCst, read);
    }

    /// Says whether it may be written, and if so, counts it as that.
    pub(super) fn overwrite(&self) -> bool {
        let state = self.settled();
        match state % STAGES {
            READ => self.change(state, state - READ + OVERWRITTEN) || self.overwrite(),
            stage => stage == OVERWRITTEN,
        }
    }

    /// Begins a reading, if it still has its bytes, and keeps those.
    pub(super) fn read_again(self: &Arc<Self>) -> Option<Reading> {
        let next = |state| (state % STAGES != OVERWRITTEN).then_some((state / STAGES + 1) * STAGES);
        let unread = next(self.state.fetch_update(SeqCst, SeqCst, next).ok()?)?;
        Some(Reading(Some((self.clone(), unread))))
    }
}

/// One pass over a source. Once a later one has begun, its end counts for nothing.
#[derive(Default)]
pub(crate) struct Reading(Option<(Arc<SourceState>, u64)>);

impl Reading {
    /// Runs `read`, which must not block, and counts the source as read if it says that it got to the end.
    pub(crate) fn finish<T>(&self, read: impl FnOnce() -> (T, bool)) -> T {
        /// Leaves the stage `FINISHING`, even if a backend panics.
        struct Settle<'a>(&'a SourceState, u64, u64);
        impl Drop for Settle<'_> {
            fn drop(&mut self) {
                self.0.change(self.1 + FINISHING, self.1 + self.2);
            }
        }
        let ours =
            self.0.as_ref().filter(|(source, unread)| source.change(*unread, unread + FINISHING));
        let mut settle = ours.map(|(source, unread)| Settle(source, *unread, UNREAD));
        let (result, is_read) = read();
        settle.iter_mut().filter(|_| is_read).for_each(|it| it.2 = READ);
        result
    }
}
