//! UCX behind owning types. Every call into the library is in these modules.

mod callbacks;
mod context;
mod library;
mod log;
mod memory;
mod ptrace;
mod registration;
mod resource;
mod worker;

use std::ffi::CStr;

use transport_core::{Code, Error, Result};
use ucx_sys as sys;

pub(crate) use self::{
    callbacks::Offer,
    context::Context,
    library::{Library, at_exit},
    memory::Memory,
    ptrace::without_attach,
    registration::Registrar,
    resource::{Lane, Resource},
    worker::{Role, Worker},
};

impl Library {
    /// `Unavailable` if `status` tells of the connection, so that the engine makes a new one.
    fn error(&self, doing: &str, status: sys::ucs_status_t) -> Error {
        let code = match status {
            sys::UCS_ERR_NO_MEMORY | sys::UCS_ERR_EXCEEDS_LIMIT => Code::ResourceExhausted,
            sys::UCS_ERR_CANCELED
            | sys::UCS_ERR_CONNECTION_RESET
            | sys::UCS_ERR_NOT_CONNECTED
            | sys::UCS_ERR_TIMED_OUT
            | sys::UCS_ERR_UNREACHABLE
            | ..=sys::UCS_ERR_FIRST_LINK_FAILURE => Code::Unavailable,
            _ => Code::FailedPrecondition,
        };
        // SAFETY: it returns a static string for any status.
        let text = unsafe { CStr::from_ptr(self.ucp.ucs_status_string(status)) };
        Error::new(code, format!("UCX cannot {doing}: {}", text.to_string_lossy()))
    }

    /// Runs a slow call. A status alone says little, so its error also quotes what UCX logged.
    fn call(&self, doing: &str, call: impl FnOnce() -> sys::ucs_status_t) -> Result<()> {
        let (status, logged) = library::unless_exiting(|| log::collect(call))
            .ok_or_else(|| Error::unavailable("the process is exiting"))?;
        if status == sys::UCS_OK {
            logged.iter().for_each(|line| tracing::warn!(target: "tensorlane", "UCX: {line}"));
            return Ok(());
        }
        let error = self.error(doing, status);
        Err(match logged.is_empty() {
            true => error,
            false => {
                Error::new(error.code(), format!("{} ({})", error.message(), logged.join("; ")))
            }
        })
    }
}

/// What `print` writes to a C stream. UCX 1.13 has no other way of telling what it has chosen.
fn printed(print: impl FnOnce(*mut libc::FILE)) -> Result<String> {
    let (mut start, mut len) = (std::ptr::null_mut(), 0);
    // SAFETY: both variables outlive the stream. Closing it sets them to a buffer from `malloc`.
    unsafe {
        let stream = libc::open_memstream(&mut start, &mut len);
        if stream.is_null() {
            return Err(Error::io("cannot query UCX", std::io::Error::last_os_error()));
        }
        print(stream);
        if libc::fclose(stream) != 0 || start.is_null() {
            return Err(Error::new(Code::ResourceExhausted, "no memory to query UCX"));
        }
        let text = String::from_utf8_lossy(std::slice::from_raw_parts(start.cast(), len)).into();
        libc::free(start.cast());
        Ok(text)
    }
}
