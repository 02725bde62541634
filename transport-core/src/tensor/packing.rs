//! Copying the bytes of host tensors, in row-major order, to and from other memory.

use std::ops::Range;

use super::{Tensor, copy_racy, strided::StridedCopy};

/// Views with unlike axes are copied through a buffer that fits the second-level cache.
const BOUNCE: usize = 256 << 10;

impl Tensor {
    /// Copies bytes of the view, from `offset` on, to `bytes`.
    ///
    /// # Safety
    /// The tensor must be on the host, and no mutable reference to those bytes may exist.
    #[inline]
    pub(crate) unsafe fn gather(&self, offset: usize, bytes: &mut [u8]) {
        // SAFETY: the caller's promise, by which `bytes` is other memory.
        unsafe { self.pack(offset..offset + bytes.len(), bytes.as_mut_ptr()) }
    }

    /// Like [`gather`](Self::gather), onto the end of `bytes`.
    ///
    /// # Safety
    /// As for that.
    #[inline]
    pub(crate) unsafe fn append_to(&self, range: Range<usize>, bytes: &mut Vec<u8>) {
        let (start, len) = (bytes.len(), range.len());
        bytes.reserve(len);
        // SAFETY: the caller's promise. There is room for the range, and packing writes all of it.
        unsafe {
            self.pack(range, bytes.as_mut_ptr().add(start));
            bytes.set_len(start + len);
        }
    }

    /// Copies `bytes` into the view, from `offset` on.
    ///
    /// # Safety
    /// The tensor must be on the host, and its buffer in use for writing.
    #[inline]
    pub(crate) unsafe fn scatter(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: the caller's promise. The use excludes every borrow of the buffer.
        unsafe { self.unpack(offset..offset + bytes.len(), bytes.as_ptr()) }
    }

    /// Copies bytes `range` of the view into `target`, from its byte `offset` on. `bounce` is room
    /// that calls may share; only its capacity is used.
    ///
    /// # Safety
    /// As for [`gather`](Self::gather), and for [`scatter`](Self::scatter) on `target`.
    pub(crate) unsafe fn copy_into(
        &self,
        range: Range<usize>,
        (target, offset): (&Self, usize),
        bounce: &mut Vec<u8>,
    ) {
        let theirs = offset..offset + range.len();
        self.check_range(&range);
        target.check_range(&theirs);
        let from = (&self.0.plan, self.buffer().address().cast_const());
        let to = (&target.0.plan, target.buffer().address());
        // SAFETY: the caller's promise, and both ranges lie within their views. The bounce buffer
        // has room for each piece, which is written before it is read.
        unsafe {
            if let Some(to) = target.dense_address() {
                self.pack(range, to.add(offset));
            } else if let Some(from) = self.dense_address() {
                target.unpack(theirs, from.add(range.start));
            } else if let Some(copy) = StridedCopy::between(from, to).filter(|_| range == theirs) {
                copy.copy(range);
            } else {
                bounce.reserve(range.len().min(BOUNCE));
                for at in (0..range.len()).step_by(BOUNCE) {
                    let end = range.len().min(at + BOUNCE);
                    self.pack(range.start + at..range.start + end, bounce.as_mut_ptr());
                    target.unpack(offset + at..offset + end, bounce.as_ptr());
                }
            }
        }
    }

    /// The first byte, if the others follow it.
    #[inline]
    pub(crate) fn dense_address(&self) -> Option<*mut u8> {
        self.is_contiguous().then(|| self.buffer().address().wrapping_offset(self.0.plan.start()))
    }

    /// # Safety
    /// As for [`gather`](Self::gather), and `to` must be valid for writes of the range's length.
    #[inline]
    unsafe fn pack(&self, range: Range<usize>, to: *mut u8) {
        self.check_range(&range);
        // SAFETY: the caller's promise, and a plan's runs lie inside its buffer.
        unsafe {
            match self.dense_address() {
                Some(from) => copy_racy(from.add(range.start), to, range.len()),
                None => StridedCopy::pack(&self.0.plan, self.buffer().address(), to, range.start)
                    .copy(range),
            }
        }
    }

    /// # Safety
    /// As for [`scatter`](Self::scatter), and `from` must be valid for reads of the range's length.
    #[inline]
    unsafe fn unpack(&self, range: Range<usize>, from: *const u8) {
        self.check_range(&range);
        // SAFETY: the caller's promise, and a plan's runs lie inside its buffer.
        unsafe {
            match self.dense_address() {
                Some(to) => copy_racy(from, to.add(range.start), range.len()),
                None => {
                    StridedCopy::unpack(&self.0.plan, self.buffer().address(), from, range.start)
                        .copy(range)
                }
            }
        }
    }
}
