//! Variables that decide what a process loads, or whom it trusts.

use std::{env, ffi::OsString};

/// Whether the program has privileges that its user does not, as when it is set-user-ID.
#[doc(hidden)]
pub fn is_privileged() -> bool {
    // SAFETY: this only reads a number.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

/// The variable, unless it is empty or the program [is privileged](is_privileged).
#[doc(hidden)]
pub fn trusted_variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty() && !is_privileged())
}
