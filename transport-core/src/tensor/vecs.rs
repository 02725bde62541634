//! Tensors whose memory is a `Vec`, and getting that back out.

use std::{mem::take, sync::Arc};

use bytemuck::{Pod, allocation::try_zeroed_vec, cast_vec, try_cast_vec};

use super::{
    Buffer, DType, Scalar, Tensor,
    buffer::{HUGE_PAGE, exhausted},
};
use crate::{DeviceId, Result};

/// The owner of such memory. A vector must be freed with the alignment that it was allocated with,
/// so that is all that is kept of its type.
enum Words {
    U8(Vec<u8>),
    U16(Vec<u16>),
    U32(Vec<u32>),
    U64(Vec<u64>),
}

impl Words {
    /// Gives the vector back if no word has its alignment.
    fn new<T: Pod>(elements: Vec<T>) -> Result<Self, Vec<T>> {
        let words = match align_of::<T>() {
            1 => try_cast_vec(elements).map(Self::U8),
            2 => try_cast_vec(elements).map(Self::U16),
            4 => try_cast_vec(elements).map(Self::U32),
            _ => try_cast_vec(elements).map(Self::U64),
        };
        words.map_err(|(_, elements)| elements)
    }

    fn bytes(&mut self) -> (*mut u8, usize) {
        fn of<W>(words: &mut Vec<W>) -> (*mut u8, usize) {
            (words.as_mut_ptr().cast(), words.len() * size_of::<W>())
        }
        match self {
            Self::U8(words) => of(words),
            Self::U16(words) => of(words),
            Self::U32(words) => of(words),
            Self::U64(words) => of(words),
        }
    }

    /// Leaves it empty, if it can be a vector of `T`.
    fn take<T: Pod>(&mut self) -> Option<Vec<T>> {
        fn cast<W: Pod, T: Pod>(words: &mut Vec<W>) -> Option<Vec<T>> {
            let fits = |count: usize| (count * size_of::<W>()).is_multiple_of(size_of::<T>());
            (align_of::<W>() == align_of::<T>() && fits(words.len()) && fits(words.capacity()))
                .then(|| cast_vec(take(words)))
        }
        match self {
            Self::U8(words) => cast(words),
            Self::U16(words) => cast(words),
            Self::U32(words) => cast(words),
            Self::U64(words) => cast(words),
        }
    }

    fn into_buffer(mut self) -> Buffer {
        let (address, len) = self.bytes();
        // SAFETY: moving a vector does not move its elements, and any bytes are valid for them. No
        // other module can name the owner, and so get a reference to them.
        unsafe { Buffer::from_raw(address, len, DeviceId::CPU, true, self) }
    }
}

impl Buffer {
    /// Takes over a vector's memory.
    pub fn from_vec<T: Pod + Send + Sync>(elements: Vec<T>) -> Self {
        struct Unusual<T> {
            _elements: Vec<T>,
        }
        Words::new(elements).map(Words::into_buffer).unwrap_or_else(|mut elements| {
            let (address, len) = (elements.as_mut_ptr().cast(), elements.len() * size_of::<T>());
            // SAFETY: as in `into_buffer`.
            unsafe {
                Self::from_raw(address, len, DeviceId::CPU, true, Unusual { _elements: elements })
            }
        })
    }

    /// Zeroed memory for `len` bytes of `dtype`, which can become a vector of its elements.
    pub(crate) fn zeroed_vec(dtype: DType, len: usize) -> Result<Self> {
        let words = match (dtype, dtype.bits()) {
            (_, Some(16)) => try_zeroed_vec(len / 2).map(Words::U16),
            (DType::C64, _) | (_, Some(32)) => try_zeroed_vec(len / 4).map(Words::U32),
            (_, Some(64 | 128)) => try_zeroed_vec(len / 8).map(Words::U64),
            _ => try_zeroed_vec(len).map(Words::U8),
        };
        let buffer = words.map_err(|()| exhausted(len, "out of memory"))?.into_buffer();
        let skipped = buffer.address().addr().wrapping_neg() % HUGE_PAGE;
        let huge = buffer.len().saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
        if huge > 0 {
            // SAFETY: these are whole pages of the vector, and the advice changes no byte. A kernel
            // without huge pages refuses it, and the memory works all the same.
            unsafe {
                libc::madvise(buffer.address().add(skipped).cast(), huge, libc::MADV_HUGEPAGE)
            };
        }
        Ok(buffer)
    }

    pub(crate) fn is_vec(&self) -> bool {
        self.owner::<Words>().is_some()
    }
}

impl Tensor {
    /// The elements in row-major order. `u8` gives the bytes of any dtype.
    ///
    /// There is no copy if its memory is a vector, it views all of that in order, and no clone,
    /// view or transfer shares it. Such tensors come from [`from_vec`](Self::from_vec) and from a
    /// receive [`in_vecs`](crate::Receive::in_vecs). Any other is copied, as by
    /// [`to_vec`](Self::to_vec).
    ///
    /// # Errors
    /// Those of `to_vec`.
    pub fn into_vec<T: Scalar>(self) -> Result<Vec<T>> {
        if self.is_contiguous() && self.nbytes() == self.buffer().len() {
            self.try_into_storage().or_else(|shared| shared.to_vec())
        } else {
            self.to_vec()
        }
    }

    /// The whole vector that it is a view of, whatever its layout. It never copies.
    ///
    /// # Errors
    /// The tensor itself, unless it is of dtype `T`, its memory is a vector of that alignment, and
    /// nothing shares that.
    pub fn try_into_storage<T: Scalar>(mut self) -> Result<Vec<T>, Self> {
        if self.check_host_access::<T>().is_err() || !self.buffer().is_vec() {
            return Err(self);
        }
        let words = Arc::get_mut(&mut self.0).and_then(|view| view.buffer.sole_owner::<Words>());
        // Once the vector is out, the buffer dangles. It is dropped here, and nothing else has it.
        words.and_then(Words::take).map(T::from_raw_vec).ok_or(self)
    }
}
