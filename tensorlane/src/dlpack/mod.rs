//! Tensors to and from any library that speaks [DLPack](https://dmlc.github.io/dlpack/latest/), with
//! no copy.
//!
//! A [`Dlpack`] owns one managed tensor. The binding of a C library makes one with
//! [`Dlpack::from_raw`], which is the only unsafe step, and takes one apart with
//! [`Dlpack::into_raw`].
//!
//! ```
//! use tensorlane::{Tensor, dlpack::Dlpack};
//!
//! let tensor = Tensor::from_vec(&[2], vec![1.0f32, 2.0])?;
//! let exported = Dlpack::new(&tensor)?;
//! assert_eq!(exported.into_tensor()?.address(), tensor.address());
//! # Ok::<(), tensorlane::Error>(())
//! ```

pub mod abi;
mod export;
mod import;
mod managed;
mod numbers;

use std::{fmt, mem::ManuallyDrop, ptr::NonNull};

use self::abi::{DLManagedTensorVersioned, DLTensor};
pub use self::managed::Managed;
use crate::Result;

/// A managed tensor, whose deleter is called when this drops.
///
/// It has the layout of a pointer, so an `extern "C"` function may take or return it where C has a
/// `DLManagedTensorVersioned *` that changes hands. `Option<Dlpack>` allows for null.
#[repr(transparent)]
pub struct Dlpack<M: Managed = DLManagedTensorVersioned>(NonNull<M>);

// SAFETY: `from_raw` has the deleter callable on any thread, and an export holds only what is `Send`.
unsafe impl<M: Managed> Send for Dlpack<M> {}
// SAFETY: a shared one only reads the structure, which nothing changes.
unsafe impl<M: Managed> Sync for Dlpack<M> {}

impl<M: Managed> Dlpack<M> {
    /// Takes over a managed tensor. What it describes is checked by [`into_tensor`](Self::into_tensor).
    ///
    /// # Safety
    /// - `managed` must be a managed tensor, of any version, that the caller owns. Its deleter, if it
    ///   has one, must be callable on any thread.
    /// - Until that call, the structure, its shape and its strides must stay valid and unchanged.
    /// - So long, all bytes from its lowest element to its highest must be initialised and valid for
    ///   reads, and for writes unless it is flagged read-only.
    /// - Other code must not write those bytes while [`Tensor::read`](crate::Tensor::read) lends
    ///   them, nor touch them while [`Tensor::write`](crate::Tensor::write) does or a receive fills
    ///   them. A second import of the same memory counts as other code.
    ///
    /// A pointer from [`into_raw`](Self::into_raw) meets all of that.
    pub unsafe fn from_raw(managed: NonNull<M>) -> Self {
        Self(managed)
    }

    /// Hands the managed tensor over. Whoever gets it must call its deleter, once.
    #[must_use = "the tensor leaks unless its deleter is called"]
    pub fn into_raw(self) -> NonNull<M> {
        ManuallyDrop::new(self).0
    }

    /// The view, for a function that only borrows a `DLTensor`.
    ///
    /// # Errors
    /// `InvalidArgument` if its major version is not 1.
    pub fn dl_tensor(&self) -> Result<&DLTensor> {
        self.view().map(|(view, _)| view)
    }

    /// [`abi::READ_ONLY`] and the other flags. A legacy tensor has none.
    ///
    /// # Errors
    /// `InvalidArgument` if its major version is not 1.
    pub fn flags(&self) -> Result<u64> {
        self.view().map(|(_, flags)| flags)
    }

    #[inline]
    fn view(&self) -> Result<(&DLTensor, u64)> {
        // SAFETY: it is live and unchanged until this drops.
        unsafe { M::view(self.0) }
    }
}

impl<M: Managed> Drop for Dlpack<M> {
    fn drop(&mut self) {
        // SAFETY: this owns the managed tensor, and never uses it again.
        unsafe {
            if let (_, Some(delete)) = M::owner(self.0) {
                delete(self.0.as_ptr());
            }
        }
    }
}

impl<M: Managed> fmt::Debug for Dlpack<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.describe() {
            Ok(it) => write!(f, "Dlpack({}{:?} on {})", it.dtype, &it.shape[..], it.device),
            Err(why) => write!(f, "Dlpack({})", why.message()),
        }
    }
}
