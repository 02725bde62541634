//! The part of UCX's UCP API that tensorlane uses. `scripts/generate-bindings` writes it from the
//! headers of UCX 1.13, and `scripts/test-bindings` compares it with the installed ones.
//!
//! Nothing is linked: [`Ucp`] is a table of functions, filled when the library is loaded. UCX's
//! parameter structures carry field masks, so bindings from one release work with another.
//!
//! ```
//! // SAFETY: this is UCX, whose constructors may run here.
//! let ucp = unsafe { ucx_sys::Ucp::new("libucp.so.0") }?;
//! let [mut major, mut minor, mut patch] = [0; 3];
//! // SAFETY: it writes three numbers.
//! unsafe { ucp.ucp_get_version(&mut major, &mut minor, &mut patch) };
//! assert!((major, minor) >= (1, 13));
//! # Ok::<(), libloading::Error>(())
//! ```

#![allow(missing_docs, nonstandard_style, reason = "generated; see UCX's own headers")]
#![allow(clippy::all, clippy::undocumented_unsafe_blocks, reason = "generated")]

use std::ffi::{c_char, c_uint, c_void};

use libc::{FILE, sockaddr};

/// A `va_list` as an argument. Its type differs, but x86-64, AArch64 and POWER all pass one pointer.
pub type va_list = *mut c_void;

pub type ucs_log_func_t = Option<
    unsafe extern "C" fn(
        file: *const c_char,
        line: c_uint,
        function: *const c_char,
        level: ucs_log_level_t,
        component: *const c_void,
        format: *const c_char,
        arguments: va_list,
    ) -> ucs_log_func_rc_t,
>;

include!("generated.rs");
