//! What the two kinds of managed tensor have in common.

use std::{ffi::c_void, ptr::NonNull};

use super::abi::{self, DLManagedTensor, DLManagedTensorVersioned, DLTensor};
use crate::{Error, Result};

/// [`DLManagedTensorVersioned`] or [`DLManagedTensor`].
pub trait Managed: Fields {}

impl Managed for DLManagedTensorVersioned {}
impl Managed for DLManagedTensor {}

type Deleter<M> = unsafe extern "C" fn(*mut M);

/// No other crate can name this, and so none can implement [`Managed`].
pub trait Fields: Sized + 'static {
    /// `None` if it cannot carry these flags.
    fn new(view: DLTensor, flags: u64, owner: (*mut c_void, Deleter<Self>)) -> Option<Self>;

    /// The context and the deleter.
    ///
    /// # Safety
    /// `this` must be a live managed tensor, of any version.
    unsafe fn owner(this: NonNull<Self>) -> (*mut c_void, Option<Deleter<Self>>);

    /// The view and the flags, unless the version is unknown.
    ///
    /// # Safety
    /// As for `owner`, and it must stay unchanged for `'a`.
    unsafe fn view<'a>(this: NonNull<Self>) -> Result<(&'a DLTensor, u64)>;
}

impl Fields for DLManagedTensorVersioned {
    fn new(dl_tensor: DLTensor, flags: u64, owner: (*mut c_void, Deleter<Self>)) -> Option<Self> {
        let (manager_ctx, deleter) = (owner.0, Some(owner.1));
        Some(Self { version: abi::VERSION, manager_ctx, deleter, flags, dl_tensor })
    }

    unsafe fn owner(this: NonNull<Self>) -> (*mut c_void, Option<Deleter<Self>>) {
        // SAFETY: the caller's promise. Every version has these fields here, and no reference is
        // made to the whole, which may have another size.
        unsafe { ((*this.as_ptr()).manager_ctx, (*this.as_ptr()).deleter) }
    }

    #[inline]
    unsafe fn view<'a>(this: NonNull<Self>) -> Result<(&'a DLTensor, u64)> {
        // SAFETY: the caller's promise. Nothing but the version is read unless it is known.
        unsafe {
            match (*this.as_ptr()).version.major {
                1 => Ok((&this.as_ref().dl_tensor, this.as_ref().flags)),
                major => Err(Error::invalid(format!("DLPack {major} is not supported"))),
            }
        }
    }
}

impl Fields for DLManagedTensor {
    fn new(dl_tensor: DLTensor, flags: u64, owner: (*mut c_void, Deleter<Self>)) -> Option<Self> {
        // That it is a copy need not be said.
        let (manager_ctx, deleter) = (owner.0, Some(owner.1));
        (flags & !abi::IS_COPIED == 0).then_some(Self { dl_tensor, manager_ctx, deleter })
    }

    unsafe fn owner(this: NonNull<Self>) -> (*mut c_void, Option<Deleter<Self>>) {
        // SAFETY: the caller's promise.
        unsafe { (this.as_ref().manager_ctx, this.as_ref().deleter) }
    }

    unsafe fn view<'a>(this: NonNull<Self>) -> Result<(&'a DLTensor, u64)> {
        // SAFETY: the caller's promise.
        Ok((unsafe { &this.as_ref().dl_tensor }, 0))
    }
}
