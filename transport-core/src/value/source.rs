//! The memory of a send or a publication: whose it is, and whether it has been read or overwritten.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::atomic::{AtomicU8, AtomicU64, Ordering::SeqCst},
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
const UNREAD: u8 = 0;
/// It has been read, so a reply may go there. But a receive that fails gives the value back.
const READ: u8 = 1;
/// It has been written since, and cannot be read again.
const OVERWRITTEN: u8 = 2;

pub(crate) struct SourceState {
    incarnation: u64,
    operation: AtomicU64,
    stage: AtomicU8,
}

impl SourceState {
    pub(super) fn new(incarnation: u64) -> Self {
        Self { incarnation, operation: AtomicU64::new(0), stage: AtomicU8::new(UNREAD) }
    }

    pub(super) fn name(&self, id: SourceId) {
        self.operation.store(id.operation, SeqCst);
    }

    pub(super) fn id(&self) -> SourceId {
        SourceId { incarnation: self.incarnation, operation: self.operation.load(SeqCst) }
    }

    pub(super) fn is_unread(&self) -> bool {
        self.stage.load(SeqCst) == UNREAD
    }

    pub(super) fn record_read(&self) {
        let _ = self.stage.compare_exchange(UNREAD, READ, SeqCst, SeqCst);
    }

    /// Says whether it may be written, and if so, counts it as that.
    pub(super) fn overwrite(&self) -> bool {
        self.stage.compare_exchange(READ, OVERWRITTEN, SeqCst, SeqCst) != Err(UNREAD)
    }

    /// Says whether it still has its bytes, and if so, keeps them.
    pub(super) fn read_again(&self) -> bool {
        self.stage.compare_exchange(READ, UNREAD, SeqCst, SeqCst) != Err(OVERWRITTEN)
    }
}
