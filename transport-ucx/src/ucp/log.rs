//! UCX logs to standard output, which belongs to the host program. What it logs during our calls
//! goes to `tracing` or into an error. Other users of UCX in the process see no change.

use std::{
    cell::{Cell, RefCell},
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    sync::LazyLock,
};

use ucx_sys as sys;

thread_local! {
    static IN_OUR_CALL: Cell<bool> = const { Cell::new(false) };
    static COLLECTED: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
}

/// Whether the user wants UCX's own log as well.
static WANTED: LazyLock<bool> = LazyLock::new(|| {
    ["UCX_LOG_LEVEL", "UCX_LOG_FILE"].iter().any(|name| std::env::var_os(name).is_some())
});

unsafe extern "C" {
    fn vsnprintf(
        to: *mut c_char,
        len: usize,
        format: *const c_char,
        arguments: sys::va_list,
    ) -> c_int;
}

pub(super) fn install(ucp: &sys::Ucp) {
    // SAFETY: `handle` may be called on any thread, for as long as the process lives.
    unsafe { ucp.ucs_log_push_handler(Some(handle)) };
}

/// Runs `call`, and passes what UCX logs to `tracing` at the debug level. Failures are also
/// reported by status, and a lost peer is routine.
#[inline]
pub(super) fn quietly<T>(call: impl FnOnce() -> T) -> T {
    let (before, result) = (IN_OUR_CALL.replace(true), call());
    IN_OUR_CALL.set(before);
    result
}

/// Runs `call`, and returns UCX's warnings and errors.
pub(super) fn collect<T>(call: impl FnOnce() -> T) -> (T, Vec<String>) {
    let _ = COLLECTED.try_with(|lines| lines.replace(Some(Vec::new())));
    let result = quietly(call);
    (result, COLLECTED.try_with(RefCell::take).ok().flatten().unwrap_or_default())
}

unsafe extern "C" fn handle(
    _file: *const c_char,
    _line: c_uint,
    _function: *const c_char,
    level: sys::ucs_log_level_t,
    _component: *const c_void,
    format: *const c_char,
    arguments: sys::va_list,
) -> sys::ucs_log_func_rc_t {
    if !IN_OUR_CALL.get() || !(sys::UCS_LOG_LEVEL_ERROR..=sys::UCS_LOG_LEVEL_WARN).contains(&level)
    {
        return sys::UCS_LOG_FUNC_RC_CONTINUE;
    }
    let mut line = [0u8; 1024];
    // SAFETY: UCX passes a format with its arguments, and starts them afresh for each handler.
    unsafe { vsnprintf(line.as_mut_ptr().cast(), line.len(), format, arguments) };
    let line = CStr::from_bytes_until_nul(&line).unwrap_or_default().to_string_lossy();
    // It says this of our defaults for transports that are not in use.
    if line.starts_with("invalid configuration") {
        return sys::UCS_LOG_FUNC_RC_STOP;
    }
    let collected = COLLECTED.try_with(|lines| {
        lines.borrow_mut().as_mut().map(|lines| lines.push(line.trim().to_owned()))
    });
    if !matches!(collected, Ok(Some(()))) {
        tracing::debug!(target: "tensorlane", "UCX: {line}");
    }
    if *WANTED { sys::UCS_LOG_FUNC_RC_CONTINUE } else { sys::UCS_LOG_FUNC_RC_STOP }
}
