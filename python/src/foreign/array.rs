//! An array as its library describes it, and the tensor over the same memory.

use std::ops::Range;

use smallvec::SmallVec;
use tensorlane::{Buffer, Cuda, DType, DeviceId, Error, Tensor};

use super::{Hold, Owner, Role};
use crate::{
    error::{Result, invalid},
    pool,
};

pub(super) struct Array {
    /// The element whose indices are all zero.
    pub(super) first: *mut u8,
    pub(super) device: DeviceId,
    pub(super) dtype: DType,
    pub(super) shape: SmallVec<[usize; 4]>,
    /// In elements. `None` is row-major.
    pub(super) strides: Option<SmallVec<[isize; 4]>>,
    pub(super) writable: bool,
    pub(super) owner: Owner,
}

impl Array {
    /// An array whose strides count bytes.
    #[inline]
    pub(super) fn on_host(
        first: *mut u8,
        dtype: DType,
        (shape, strides): (&[isize], Option<&[isize]>),
        writable: bool,
        owner: Owner,
    ) -> Result<Self> {
        let itemsize = dtype.bits().map_or(1, |bits| bits as isize / 8);
        // Sizes are powers of two, and the stride of an axis with one element means nothing.
        let splits = |(&len, &stride): (&isize, &isize)| len > 1 && stride & (itemsize - 1) != 0;
        if strides.is_some_and(|strides| shape.iter().zip(strides).any(splits)) {
            let error = Error::invalid("the array's strides are not whole elements");
            return Err(error.with_remedy("make it contiguous").into());
        }
        let in_elements = |stride: &isize| stride >> itemsize.trailing_zeros();
        let shape = shape.iter().map(|&len| len as usize).collect();
        let strides = strides.map(|strides| strides.iter().map(in_elements).collect());
        Ok(Self { first, device: DeviceId::CPU, dtype, shape, strides, writable, owner })
    }

    /// From its lowest byte to its highest.
    #[inline]
    pub(super) fn addresses(&mut self) -> Result<Range<usize>> {
        let nbytes = self.dtype.size_of(&self.shape)?;
        if nbytes > 0 && self.first.is_null() {
            return invalid("the tensor has no memory");
        }
        self.strides.take_if(|strides| nbytes == 0 || is_row_major(&self.shape, strides));
        let reach = if self.strides.is_some() { self.reach() } else { Some((0, nbytes)) };
        let first = self.first.addr();
        Ok(reach
            .and_then(|(below, above)| Some(first.checked_sub(below)?..first.checked_add(above)?))
            .ok_or_else(|| Error::invalid("the tensor's strides leave the address space"))?)
    }

    /// `addresses` is from [`addresses`](Self::addresses).
    #[inline]
    pub(super) fn into_tensor(mut self, mut addresses: Range<usize>, role: Role) -> Result<Tensor> {
        if role == Role::Destination && !self.writable {
            return invalid("the tensor is read-only");
        }
        if let Some(Hold::Storage(hold)) = &self.owner.0.hold {
            let below = self.first.addr() - addresses.start;
            self.first = hold.kept_at(self.first);
            let start = self.first.addr() - below;
            addresses = start..start + addresses.len();
        }
        let first = self.first.addr();
        let Self { device, dtype, shape, strides, writable, owner, .. } = self;
        let fits = |pool: &Buffer| role == Role::Source || pool.is_writable() == writable;
        let (start, len) = (self.first.with_addr(addresses.start), addresses.len());
        let buffer = match pool::containing(&addresses, &device).filter(fits) {
            Some(pool) => pool,
            // SAFETY: the library says that this is its array's memory, and `owner` keeps it so.
            // The binding makes no references into it.
            None if device.is_host() => unsafe {
                Buffer::from_raw(start, len, device, writable, owner)
            },
            // SAFETY: as above.
            None => unsafe { Cuda::import(start, len, device, writable, owner)? },
        };
        buffer.mark_single_use();
        if strides.is_none() && buffer.len() == len {
            return Ok(Tensor::from_buffer(buffer, dtype, &shape)?);
        }
        let offset = first - buffer.address().addr();
        Ok(Tensor::strided(buffer, dtype, &shape, strides.as_deref(), offset)?)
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

/// # Safety
/// Unless it is null or `len` is zero, `start` must point to `len` elements that outlive `'a`.
#[inline]
pub(super) unsafe fn numbers<'a, T>(start: *const T, len: usize) -> Option<&'a [T]> {
    match len {
        0 => Some(&[]),
        // SAFETY: the caller's promise.
        _ => (!start.is_null()).then(|| unsafe { std::slice::from_raw_parts(start, len) }),
    }
}
