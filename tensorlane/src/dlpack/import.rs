//! A managed tensor as a tensor.

use std::{io, slice, sync::LazyLock};

use tokio::runtime::{Builder, Runtime};
use transport_core::is_moving_traffic;

use super::{Dlpack, Managed, abi, numbers};
use crate::{Error, RawView, Result, Tensor};

impl<M: Managed> Dlpack<M> {
    /// The tensor over the same memory, which is read-only if it is flagged so.
    ///
    /// The deleter is called once the last clone and view have dropped, and the last transfer has
    /// stopped touching the memory. It may block, since it never runs on a thread that moves a
    /// worker's traffic. On an error it is called at once.
    ///
    /// A tensor on a GPU follows the default stream, unless it is given
    /// [another](Tensor::with_stream).
    ///
    /// # Errors
    /// `InvalidArgument` for an unknown version, dtype or device, and for a shape or strides that no
    /// tensor has. For GPU memory also those of `Cuda::import`.
    pub fn into_tensor(self) -> Result<Tensor> {
        // A second buffer over the same memory would not know what the first has lent.
        if let Some(tensor) = self.exported() {
            // Its owners meanwhile were free to change the description.
            let view = self.describe()?.tensor_in(tensor.buffer().clone())?;
            return Ok(tensor.stream().into_iter().fold(view, Tensor::with_stream));
        }
        let (view, owner) = (self.describe()?, Imported(Some(self)));
        #[cfg(feature = "cuda")]
        if !view.device.is_host() {
            let mut view = view;
            let (addresses, device) = (view.addresses()?, view.device.clone());
            let (start, len) = (view.first.with_addr(addresses.start), addresses.len());
            // SAFETY: by the promise to `from_raw`, the memory stays until `owner` drops.
            return view.tensor_in(unsafe {
                crate::Cuda::import(start, len, device, view.writable, owner)?
            });
        }
        // SAFETY: the promise to `from_raw`, which lasts until `owner` drops. No other module can
        // name that.
        unsafe { view.into_tensor(owner) }
    }

    /// For the Python module, which keeps the memory alive in ways of its own.
    #[doc(hidden)]
    #[inline]
    pub fn describe(&self) -> Result<RawView> {
        let (tensor, flags) = self.view()?;
        let device = numbers::device_of(tensor.device)?;
        let dtype =
            numbers::dtype_of(tensor.dtype, flags & abi::IS_PADDED != 0).ok_or_else(|| {
                Error::invalid(format!("there is no dtype for DLPack's {:?}", tensor.dtype))
            })?;
        let rank =
            usize::try_from(tensor.ndim).map_err(|_| Error::invalid("the rank is negative"))?;
        let list = |start: *mut i64| match rank {
            0 => Some(&[][..]),
            // SAFETY: the shape and the strides are null, or have an entry for each axis.
            _ => (!start.is_null()).then(|| unsafe { slice::from_raw_parts(start, rank) }),
        };
        let shape =
            list(tensor.shape).ok_or_else(|| Error::invalid("the tensor gives no shape"))?;
        if shape.iter().any(|&len| len < 0) {
            return Err(Error::invalid(format!("the shape {shape:?} has a negative size")));
        }
        let data = tensor.data.cast::<u8>();
        let mut view = RawView {
            first: data.wrapping_add(if data.is_null() { 0 } else { tensor.byte_offset as usize }),
            device,
            dtype,
            shape: shape.iter().map(|&len| len as usize).collect(),
            strides: list(tensor.strides).map(|all| all.iter().map(|&it| it as isize).collect()),
            writable: flags & abi::READ_ONLY == 0,
        };
        // PyTorch counts packed 4-bit floats in pairs.
        if tensor.dtype.lanes == 2 {
            let (Some(len), None | Some([.., 1])) =
                (view.shape.last_mut(), view.strides.as_deref())
            else {
                return Err(Error::invalid(
                    "pairs of 4-bit floats must be contiguous along a last axis",
                ));
            };
            *len = len.saturating_mul(2);
            let outer = view.strides.iter_mut().flat_map(|strides| &mut strides[..rank - 1]);
            outer.for_each(|stride| *stride = stride.saturating_mul(2));
        }
        Ok(view)
    }
}

/// The owner of an imported buffer.
struct Imported<M: Managed>(Option<Dlpack<M>>);

impl<M: Managed> Drop for Imported<M> {
    /// A deleter may wait, as those of Python's libraries do for the interpreter's lock. On a thread
    /// that moves traffic, that would hold up heartbeats and other transfers.
    fn drop(&mut self) {
        /// Only for its blocking threads, which start on demand and end when idle.
        static DELETERS: LazyLock<io::Result<Runtime>> =
            LazyLock::new(|| Builder::new_current_thread().thread_name("dlpack-deleter").build());
        if is_moving_traffic()
            && let Ok(runtime) = &*DELETERS
        {
            let managed = self.0.take();
            runtime.spawn_blocking(move || drop(managed));
        }
    }
}
