//! Variables that decide what a process loads, or whom it trusts.

use std::{env, ffi::OsString};

/// Whether the program has privileges that its user does not, as when it is set-user-ID.
/// Such a program must not let its environment choose code to load or files to write.
pub fn is_privileged() -> bool {
    // SAFETY: `getauxval` takes no pointer, and any argument is valid.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

/// The environment variable, unless it is empty or the program [is privileged](is_privileged).
/// Use this for a variable that names a library to load.
pub fn trusted_variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty() && !is_privileged())
}
