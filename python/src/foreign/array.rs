//! An array as its library describes it, and the tensor over the same memory.

use std::ops::Range;

use tensorlane::{Buffer, Cuda, DType, DeviceId, Error, RawView, Tensor};

use super::{Hold, Owner, Role};
use crate::{
    error::{Result, invalid},
    pool,
};

pub(super) struct Array {
    pub(super) view: RawView,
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
        let view = RawView { first, device: DeviceId::CPU, dtype, shape, strides, writable };
        Ok(Self { view, owner })
    }

    /// From its lowest byte to its highest.
    #[inline]
    pub(super) fn addresses(&mut self) -> Result<Range<usize>> {
        Ok(self.view.addresses()?)
    }

    /// `addresses` is from [`addresses`](Self::addresses).
    #[inline]
    pub(super) fn into_tensor(self, mut addresses: Range<usize>, role: Role) -> Result<Tensor> {
        let Self { mut view, owner } = self;
        if role == Role::Destination && !view.writable {
            return invalid("the tensor is read-only");
        }
        if let Some(Hold::Storage(hold)) = &owner.0.hold {
            let below = view.first.addr() - addresses.start;
            view.first = hold.kept_at(view.first);
            let start = view.first.addr() - below;
            addresses = start..start + addresses.len();
        }
        let (device, writable) = (view.device.clone(), view.writable);
        let fits = |pool: &Buffer| role == Role::Source || pool.is_writable() == writable;
        let (start, len) = (view.first.with_addr(addresses.start), addresses.len());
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
        Ok(view.tensor_in(buffer)?)
    }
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
