//! An array as another library describes it, and the tensor over the same memory.

use std::{any::Any, ops::Range};

use smallvec::SmallVec;

use super::{Buffer, DType, Tensor};
use crate::{DeviceId, Error, Result};

/// For the facade's conversions and the Python module.
#[doc(hidden)]
pub struct RawView {
    /// The element whose indices are all zero.
    pub first: *mut u8,
    pub device: DeviceId,
    pub dtype: DType,
    pub shape: SmallVec<[usize; 4]>,
    /// In elements, one for each axis. `None` is row-major.
    pub strides: Option<SmallVec<[isize; 4]>>,
    pub writable: bool,
}

impl RawView {
    /// From its lowest byte to its highest.
    #[inline]
    pub fn addresses(&mut self) -> Result<Range<usize>> {
        let nbytes = self.dtype.size_of(&self.shape)?;
        if nbytes > 0 && self.first.is_null() {
            return Err(Error::invalid("the tensor has no memory"));
        }
        self.strides.take_if(|strides| nbytes == 0 || is_row_major(&self.shape, strides));
        let reach = if self.strides.is_some() { self.reach() } else { Some((0, nbytes)) };
        let first = self.first.addr();
        reach
            .and_then(|(below, above)| Some(first.checked_sub(below)?..first.checked_add(above)?))
            .ok_or_else(|| Error::invalid("the tensor's strides leave the address space"))
    }

    /// This view of `buffer`, which holds its [addresses](Self::addresses).
    #[inline]
    pub fn tensor_in(&self, buffer: Buffer) -> Result<Tensor> {
        if self.strides.is_none() && self.dtype.size_of(&self.shape)? == buffer.len() {
            return Tensor::from_buffer(buffer, self.dtype, &self.shape);
        }
        let offset = self.first.addr().wrapping_sub(buffer.address().addr());
        Tensor::strided(buffer, self.dtype, &self.shape, self.strides.as_deref(), offset)
    }

    /// The tensor over a new buffer of just its addresses.
    ///
    /// # Safety
    /// As for [`Buffer::from_raw`], of all those addresses.
    pub unsafe fn into_tensor(mut self, owner: impl Any + Send + Sync) -> Result<Tensor> {
        let addresses = self.addresses()?;
        let (start, len) = (self.first.with_addr(addresses.start), addresses.len());
        // SAFETY: the caller's promise.
        self.tensor_in(unsafe {
            Buffer::from_raw(start, len, self.device.clone(), self.writable, owner)
        })
    }

    /// The bytes below the first element, and those from it on, for an array that is not empty.
    fn reach(&self) -> Option<(usize, usize)> {
        let (mut below, mut above) = (0usize, 1usize);
        for (&len, &stride) in self.shape.iter().zip(self.strides.as_ref()?) {
            let side = if stride < 0 { &mut below } else { &mut above };
            *side = side.checked_add(stride.unsigned_abs().checked_mul(len - 1)?)?;
        }
        let bytes = |elements: usize| Some(elements.checked_mul(self.dtype.bits()?)?.div_ceil(8));
        bytes(below).zip(bytes(above))
    }
}

#[inline]
fn is_row_major(shape: &[usize], strides: &[isize]) -> bool {
    let mut run = 1;
    shape.iter().zip(strides).rev().all(|(&len, &stride)| {
        let follows = len == 1 || stride == run;
        run = run.wrapping_mul(len as isize);
        follows
    })
}
