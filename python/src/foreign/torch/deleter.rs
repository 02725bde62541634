//! Holding a storage's memory by giving it a deleter that defers the free.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tensorlane::{Code, Error};

use super::storage::{self, Storage};
use crate::{error::Result, foreign::frees};

/// A program has a handful of deleters: one for each allocator, and a few for foreign memory.
const SLOTS: usize = 24;

/// PyTorch's deleters, in the order that they were first seen. Each has a trampoline of its own,
/// which works even if PyTorch has moved it to where it cannot be taken back.
static ORIGINALS: [AtomicUsize; SLOTS] = [const { AtomicUsize::new(0) }; SLOTS];

macro_rules! trampolines {
    ($($slot:literal)*) => { [$(trampoline::<$slot>),*] };
}

static TRAMPOLINES: [unsafe extern "C" fn(usize); SLOTS] =
    trampolines!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23);

unsafe extern "C" fn trampoline<const SLOT: usize>(context: usize) {
    let original = ORIGINALS[SLOT].load(SeqCst);
    // SAFETY: PyTorch has just given up the context, whose deleter was `original`.
    frees::when_released(context, move || unsafe { storage::delete(original, context) });
}

/// The slot that `deleter` is the trampoline of.
fn slot_of(deleter: usize) -> Option<usize> {
    TRAMPOLINES.iter().position(|&it| it as usize == deleter)
}

fn slot_for(original: usize) -> Option<usize> {
    ORIGINALS.iter().position(|slot| {
        slot.load(SeqCst) == original || slot.compare_exchange(0, original, SeqCst, SeqCst).is_ok()
    })
}

pub(in crate::foreign) struct Hold {
    storage: Storage,
    context: usize,
}

impl Hold {
    pub(super) fn new(storage: Storage, len: usize) -> Result<Self> {
        let (context, deleter) = (storage.context(), storage.pointer().deleter.load(SeqCst));
        let slot = slot_of(deleter).or_else(|| slot_for(deleter)).ok_or_else(|| {
            Error::new(Code::ResourceExhausted, "the program has too many kinds of storage")
        })?;
        frees::hold(context, len);
        let trampoline = TRAMPOLINES[slot] as usize;
        let _ = storage.pointer().deleter.compare_exchange(deleter, trampoline, SeqCst, SeqCst);
        Ok(Self { storage, context })
    }

    pub(super) fn release(self) {
        frees::release(self.context);
        // By now the storage may have other memory, with holds of its own.
        let deleter = &self.storage.pointer().deleter;
        let current = deleter.load(SeqCst);
        if let Some(slot) = slot_of(current)
            && frees::held_len(self.storage.context()).is_none()
        {
            let _ = deleter.compare_exchange(current, ORIGINALS[slot].load(SeqCst), SeqCst, SeqCst);
        }
    }
}
