//! Loading UCX without disturbing the host program, and stopping it before the process ends.

use std::{env, ffi::OsString, mem::MaybeUninit, sync::OnceLock};

use libloading::os::unix;
use parking_lot::{Mutex, RwLock};
use transport_core::{Code, Error, Result, transport::trusted_variable};
use ucx_sys as sys;

use super::log;

const PATH_VARIABLE: &str = "TENSORLANE_UCX_LIBRARY";
pub(super) const OLDEST: [u32; 2] = [1, 13];

/// The signals that UCX takes as it loads, and the variables by which a user asks it to.
const SIGNALS: [(i32, &[&str]); 5] = {
    const ON_ERRORS: &[&str] = &["UCX_HANDLE_ERRORS", "UCX_ERROR_SIGNALS"];
    [
        (libc::SIGILL, ON_ERRORS),
        (libc::SIGSEGV, ON_ERRORS),
        (libc::SIGBUS, ON_ERRORS),
        (libc::SIGFPE, ON_ERRORS),
        (libc::SIGHUP, &["UCX_DEBUG_SIGNO"]),
    ]
};

pub(crate) struct Library {
    pub(super) ucp: sys::Ucp,
    pub(crate) version: [u32; 3],
}

impl Library {
    /// Loads it the first time. It is never unloaded.
    pub(crate) fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Result<Library>> = OnceLock::new();
        let load = || {
            // UCX also replaces the signal stack of the thread that loads it.
            let thread = std::thread::Builder::new().name("tensorlane-ucx".into());
            let thread = thread.spawn(Self::load).map_err(|cause| Error::io("load UCX", cause))?;
            thread
                .join()
                .unwrap_or_else(|_| Err(Error::new(Code::Internal, "loading UCX panicked")))
        };
        LOADED.get_or_init(load).as_ref().map_err(Clone::clone)
    }

    fn load() -> Result<Self> {
        let unusable = |why: String| {
            Error::new(Code::FailedPrecondition, why).with_remedy(format!(
                "install UCX 1.13 or later (Debian: libucx0), or set {PATH_VARIABLE} to its libucp.so.0"
            ))
        };
        let path = trusted_variable(PATH_VARIABLE).unwrap_or_else(|| OsString::from("libucp.so.0"));
        let before = SIGNALS.map(|(signal, _)| action(signal));
        let flags = libc::RTLD_NOW | libc::RTLD_LOCAL | libc::RTLD_NODELETE;
        // SAFETY: the user has chosen this library, and its functions are those of UCX's headers.
        let ucp = unsafe { unix::Library::open(Some(path), flags) }
            .and_then(|library| unsafe { sys::Ucp::from_library(library) });
        for ((signal, variables), before) in SIGNALS.into_iter().zip(before) {
            let asked_for = variables.iter().any(|name| env::var_os(name).is_some());
            if action(signal).sa_sigaction == before.sa_sigaction || (asked_for && ucp.is_ok()) {
                continue;
            }
            // SAFETY: either call puts back the handler that was there a moment ago. UCX's own
            // also keeps it from doing so again at exit, when the program may have another.
            unsafe {
                match &ucp {
                    Ok(ucp) => ucp.ucs_debug_disable_signal(signal),
                    Err(_) => _ = libc::sigaction(signal, &before, std::ptr::null_mut()),
                }
            }
        }
        let ucp = ucp.map_err(|cause| unusable(format!("cannot load UCX: {cause}")))?;
        let [mut major, mut minor, mut patch] = [0; 3];
        // SAFETY: it writes three numbers.
        unsafe { ucp.ucp_get_version(&mut major, &mut minor, &mut patch) };
        if [major, minor] < OLDEST {
            return Err(unusable(format!("UCX {major}.{minor}.{patch} is too old")));
        }
        log::install(&ucp);
        Ok(Self { ucp, version: [major, minor, patch] })
    }
}

fn action(signal: i32) -> libc::sigaction {
    let mut action = MaybeUninit::zeroed();
    // SAFETY: this only reads the action, and zero is a valid one.
    unsafe {
        libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr());
        action.assume_init()
    }
}

/// Whether UCX's destructors are about to run.
static EXITING: RwLock<bool> = RwLock::new(false);
/// What to call before that, and the process in which to.
type LastCall = (fn(), u32);
static LAST_CALL: Mutex<Option<LastCall>> = Mutex::new(None);

/// Runs a call that creates or destroys something, and holds up `exit` meanwhile.
pub(super) fn unless_exiting<T>(call: impl FnOnce() -> T) -> Option<T> {
    let exiting = EXITING.read_recursive();
    (!*exiting).then(call)
}

/// Has `exit` call `stop` before UCX's destructors, which free what running workers still use.
pub(crate) fn at_exit(stop: fn()) {
    extern "C" fn exiting() {
        let last_call = LAST_CALL.try_lock().and_then(|last_call| *last_call);
        // A forked child shares its parent's connections, and must leave them alone.
        if let Some((stop, _)) = last_call.filter(|&(_, process)| process == std::process::id()) {
            stop();
            if let Some(mut exiting) = EXITING.try_write_for(std::time::Duration::from_secs(5)) {
                *exiting = true;
            }
        }
    }
    if LAST_CALL.lock().replace((stop, std::process::id())).is_none() {
        // SAFETY: the C library runs it before this code can be unloaded.
        unsafe { libc::atexit(exiting) };
    }
}
