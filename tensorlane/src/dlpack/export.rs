//! A tensor as a managed tensor.

use std::{ffi::c_void, ptr::NonNull};

use super::{
    Dlpack, Managed,
    abi::{self, DLDevice, DLManagedTensor, DLTensor},
    numbers,
};
use crate::{DType, Error, Result, Tensor};

/// Its address is the context of every export, by which an import knows one.
static OURS: u8 = 0;

fn our_context() -> *mut c_void {
    (&raw const OURS).cast_mut().cast()
}

/// What a consumer holds. The managed tensor comes first, so that one pointer is to both.
#[repr(C)]
struct Exported<M> {
    managed: M,
    _numbers: [Vec<i64>; 2],
    tensor: Tensor,
    _guard: Box<dyn Send>,
}

/// A consumer may call it on any thread at any time.
unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: `export` made the box, and DLPack has the deleter called once.
    drop(unsafe { Box::from_raw(managed.cast::<Exported<M>>()) });
}

impl Dlpack {
    /// Exports the memory of `tensor`, and keeps it alive until the deleter is called. It is flagged
    /// read-only if the tensor is, as a [mapped](crate::Receive::mapped) one.
    ///
    /// The consumer may use the memory at any time, so until then [`Tensor::write`] fails on it, and
    /// [`Tensor::read`] too unless it is read-only. No stream is waited for.
    ///
    /// # Errors
    /// `InvalidArgument` for pages, and for a dtype or a device that DLPack lacks.
    /// `FailedPrecondition` while the memory is borrowed.
    pub fn new(tensor: &Tensor) -> Result<Self> {
        Self::export(tensor.clone(), false, tensor.buffer().raw_access()?)
    }
}

impl Dlpack<DLManagedTensor> {
    /// Like [`Dlpack::new`], for a consumer from before DLPack 1.0.
    ///
    /// # Errors
    /// Those of `new`, and `InvalidArgument` for a tensor that would need a flag: one that is
    /// read-only, or has a byte for each element of fewer bits.
    pub fn legacy(tensor: &Tensor) -> Result<Self> {
        Self::export(tensor.clone(), false, tensor.buffer().raw_access()?)
    }
}

impl<M: Managed> Dlpack<M> {
    /// For the Python module: an export that excludes no borrow. The deleter drops `guard` last.
    #[doc(hidden)]
    pub fn export(tensor: Tensor, is_copy: bool, guard: impl Send + 'static) -> Result<Self> {
        let refuse = |why: &str| Error::invalid(format!("{tensor:?} {why}"));
        let device = DLDevice::try_from(tensor.device())?;
        let (mut dtype, is_padded) = numbers::dl_dtype(tensor.dtype())
            .ok_or_else(|| refuse("has a type that DLPack lacks"))?;
        let ndim = i32::try_from(tensor.rank()).map_err(|_| refuse("has too many axes"))?;
        let strides =
            tensor.strides().ok_or_else(|| refuse("is pages, which no strides describe"))?;
        let mut shape = Vec::from_iter(tensor.shape().iter().map(|&len| len as i64));
        let mut strides = Vec::from_iter(strides.into_iter().map(|stride| stride as i64));
        // PyTorch counts packed 4-bit floats in pairs.
        if let (DType::PackedF4E2M1, Some(len), [outer @ .., 1]) =
            (tensor.dtype(), shape.last_mut(), &mut strides[..])
            && *len % 2 == 0
            && outer.iter().all(|stride| stride % 2 == 0)
        {
            (dtype.lanes, *len) = (2, *len / 2);
            outer.iter_mut().for_each(|stride| *stride /= 2);
        }
        let view = DLTensor {
            data: tensor.address().cast(),
            device,
            ndim,
            dtype,
            shape: shape.as_mut_ptr(),
            strides: strides.as_mut_ptr(),
            byte_offset: 0,
        };
        let flags = [
            (!tensor.buffer().is_writable(), abi::READ_ONLY),
            (is_copy, abi::IS_COPIED),
            (is_padded, abi::IS_PADDED),
        ];
        let flags = flags.iter().filter(|(is_set, _)| *is_set).map(|(_, flag)| flag).sum();
        let managed = M::new(view, flags, (our_context(), delete::<M>)).ok_or_else(|| {
            refuse("is read-only or padded, which only DLPack 1.0 and later can say")
        })?;
        let exported =
            Exported { managed, _numbers: [shape, strides], tensor, _guard: Box::new(guard) };
        Ok(Self(NonNull::from(Box::leak(Box::new(exported))).cast()))
    }

    /// The tensor that it was exported from, if it was.
    pub(super) fn exported(&self) -> Option<&Tensor> {
        // SAFETY: it is live, and only `export` gives a managed tensor that context.
        unsafe {
            (M::owner(self.0).0 == our_context())
                .then(|| &self.0.cast::<Exported<M>>().as_ref().tensor)
        }
    }
}
