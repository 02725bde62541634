//! Starting UCX without letting it loosen the process's ptrace policy.
//!
//! Where Yama restricts `ptrace`, UCX's `cma` module lets every process of the user attach, each
//! time that a context is made and whatever `UCX_TLS` says. The old policy cannot be read, and so
//! cannot be put back. Leaving the module out with `UCX_MODULES` would hold for every user of UCX
//! in the process, for good. But the module first tries `process_vm_writev`, and stands down for
//! that one context if the call is denied.

use std::thread;

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};
use transport_core::{Code, Error, Result};

/// Runs `start` on a thread of its own, which may neither attach to memory nor name a tracer.
pub(crate) fn without_attach<T: Send>(start: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let filtered = || {
        deny_attach().map_err(|cause| {
            let why = format!("UCX cannot be kept from loosening the ptrace policy: {cause}");
            Error::new(Code::FailedPrecondition, why)
        })?;
        start()
    };
    thread::scope(|scope| {
        let thread = thread::Builder::new().name("tensorlane-ucx".into());
        let thread = thread.spawn_scoped(scope, filtered);
        let thread = thread.map_err(|cause| Error::io("start UCX", cause))?;
        thread.join().unwrap_or_else(|_| Err(Error::new(Code::Internal, "starting UCX panicked")))
    })
}

/// The filter binds this thread, and those that it starts.
fn deny_attach() -> Result<(), seccompiler::Error> {
    let option = libc::PR_SET_PTRACER as u64;
    let names_tracer = SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, option)?;
    let denied = [
        (libc::SYS_process_vm_writev, Vec::new()),
        (libc::SYS_prctl, vec![SeccompRule::new(vec![names_tracer])?]),
    ];
    let (refuse, processor) = (SeccompAction::Errno(libc::EPERM as u32), std::env::consts::ARCH);
    let filter =
        SeccompFilter::new(denied.into(), SeccompAction::Allow, refuse, processor.try_into()?)?;
    seccompiler::apply_filter(&BpfProgram::try_from(filter)?)
}

#[cfg(test)]
mod tests {
    use rustix::{
        io::Errno,
        process::{PTracer, set_ptracer},
    };

    use super::*;

    #[test]
    fn only_the_thread_that_starts_ucx_may_not_name_a_tracer() {
        let is_denied = || set_ptracer(PTracer::None) == Err(Errno::PERM);
        assert!(without_attach(|| Ok(is_denied())).unwrap());
        assert!(!is_denied());
    }
}
