//! Holding a storage that is shared between processes, by mapping its pages a second time.
//!
//! With another deleter, PyTorch would take it for private, and copy it to share it again.

use std::{
    collections::BTreeMap,
    io,
    ops::Range,
    ptr,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use pyo3::prelude::*;
use tensorlane::{Code, Error};

use super::storage::Storage;
use crate::{error::Result, fork::PerProcess};

/// The addresses of a storage's object and of its memory.
type Key = (usize, usize);

/// All views of one storage use one mapping, so that their addresses show where they overlap.
static MAPPINGS: PerProcess<Mutex<BTreeMap<Key, Weak<Mapping>>>> = PerProcess::new();

pub(in crate::foreign) struct Mapping {
    key: Key,
    /// Held so that no other storage gets its key.
    _storage: Storage,
    theirs: usize,
    ours: usize,
    len: usize,
}

impl Mapping {
    /// `None` for a private mapping of a file, which PyTorch also calls shared.
    pub(super) fn of(
        storage: &Storage,
        py: Python<'_>,
        memory: &Range<usize>,
    ) -> Result<Option<Arc<Self>>> {
        let key = (storage.object().as_ptr().addr(), memory.start);
        let known = MAPPINGS.get().lock().get(&key).and_then(Weak::upgrade);
        if known.is_some() {
            return Ok(known);
        }
        // SAFETY: it has no preconditions.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let theirs = memory.start - memory.start % page;
        let (start, len) = (ptr::with_exposed_provenance_mut(theirs), memory.end - theirs);
        // SAFETY: with an old size of zero, this leaves the old mapping alone and picks a free place.
        let ours = unsafe { libc::mremap(start, 0, len, libc::MREMAP_MAYMOVE) };
        if ours == libc::MAP_FAILED {
            let cause = io::Error::last_os_error();
            if cause.raw_os_error() == Some(libc::EINVAL) {
                return Ok(None);
            }
            let message = format!("cannot map a shared storage: {cause}");
            return Err(Error::new(Code::ResourceExhausted, message).into());
        }
        let (_storage, ours) = (storage.clone_ref(py), ours.expose_provenance());
        let mapping = Arc::new(Self { key, _storage, theirs, ours, len });
        MAPPINGS.get().lock().insert(key, Arc::downgrade(&mapping));
        Ok(Some(mapping))
    }

    pub(super) fn translate(&self, address: *mut u8) -> *mut u8 {
        ptr::with_exposed_provenance_mut(address.addr() - self.theirs + self.ours)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        MAPPINGS.get().lock().remove(&self.key);
        // SAFETY: the mapping is ours, and its last hold has ended.
        unsafe { libc::munmap(ptr::with_exposed_provenance_mut(self.ours), self.len) };
    }
}
