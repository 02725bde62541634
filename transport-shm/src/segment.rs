//! Shared memory: the peer's, which is mapped read-only, and scratch space of ours.

use std::{fs::File, ops::Range, os::fd::OwnedFd, sync::atomic::AtomicU64};

use memmap2::{MmapOptions, MmapRaw, UncheckedAdvice};
use rustix::fs::{MemfdFlags, SealFlags};
use transport_core::{Buffer, DeviceId, Error, Result};

/// Maps all of a file that the peer has sent.
pub(crate) fn map(file: OwnedFd) -> Result<Buffer> {
    // If it could shrink, the peer could make our reads fault.
    if !rustix::fs::fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
        return Err(Error::protocol("it shared a file that is not sealed"));
    }
    let map = MmapOptions::new()
        .map_raw_read_only(&file)
        .map_err(|cause| Error::io("cannot map the peer's memory", cause))?;
    // SAFETY: the mapping lives as long as its owner, and the seal keeps it backed. The peer can
    // still write to it, which a volatile buffer allows.
    Ok(unsafe { Buffer::from_volatile(map.as_ptr(), map.len(), map) })
}

/// A segment for the peer to read, and its file. Unlike a [shareable](Buffer::shareable)
/// one it is not sealed against writes, as the kernel would then not let it be [emptied](empty).
pub(crate) fn scratch(len: usize) -> Result<(Buffer, OwnedFd)> {
    let create = || -> std::io::Result<_> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(rustix::fs::memfd_create("tensorlane-slots", flags)?);
        file.set_len(len as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((MmapOptions::new().map_raw(&file)?, file))
    };
    let (map, file) = create().map_err(|cause| Error::io("cannot make shared memory", cause))?;
    // SAFETY: the mapping lives as long as its owner, and the seals keep it backed. The peer could
    // write to it, so it is only ever copied to, or used through atomics.
    let buffer = unsafe { Buffer::from_raw(map.as_mut_ptr(), len, DeviceId::CPU, true, map) };
    Ok((buffer, file.into()))
}

/// Gives the pages of a [`scratch`] segment back to the kernel, from `offset` on and on both sides.
pub(crate) fn empty(scratch: &Buffer, offset: usize) {
    if let Some(map) = scratch.owner::<MmapRaw>() {
        // SAFETY: the bytes turn to zeros, and only the header, before `offset`, is ever referred to.
        // A refusal only leaves them.
        let _ = unsafe {
            map.unchecked_advise_range(UncheckedAdvice::Remove, offset, map.len() - offset)
        };
    }
}

/// A word in the header of a segment. The peer's is read-only, so use only relaxed loads on that.
#[inline]
pub(crate) fn word(segment: &Buffer, offset: usize) -> &AtomicU64 {
    let address = segment.address().wrapping_add(offset).cast::<AtomicU64>();
    assert!(offset + size_of::<AtomicU64>() <= segment.len() && address.is_aligned());
    // SAFETY: it lies in the segment and is aligned, and both sides use headers only as atomics.
    unsafe { &*address }
}

/// Some bytes of `mapped`, as a buffer of their own.
pub(crate) fn part(mapped: &Buffer, range: Range<usize>) -> Result<Buffer> {
    if range.start > range.end || range.end > mapped.len() {
        return Err(Error::protocol("a run leaves its file"));
    }
    let address = mapped.address().wrapping_add(range.start);
    // SAFETY: as in `map`; the range lies within `mapped`, which the new buffer keeps alive.
    Ok(unsafe { Buffer::from_volatile(address, range.len(), mapped.clone()) })
}
