//! Copying bytes that another thread, process or device may be using.

use std::ffi::c_void;

type Memmove = unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void;

/// Like [`std::ptr::copy`], but a race gives a mixture of bytes and nothing worse. Clones of a region
/// can race in safe code, and so can a mapped value with its sender. The compiler cannot see what is
/// called here, so it can assume no more than that each byte is moved atomically.
///
/// # Safety
/// `from` must be valid for reads of `len` bytes and `to` for writes, and no reference may alias
/// the bytes that change.
#[inline]
pub unsafe fn copy_racy(from: *const u8, to: *mut u8, len: usize) {
    static MEMMOVE: Memmove = libc::memmove;
    // SAFETY: the static is a valid function, and the rest is the caller's promise.
    unsafe { std::ptr::read_volatile(&raw const MEMMOVE)(to.cast(), from.cast(), len) };
}
