//! Tests on the verbs stand-in, which `transport-rdma/stand-in/README.md` describes.

use std::{
    env,
    ffi::{CStr, CString, OsString, c_char, c_long, c_void},
    os::unix::process::CommandExt,
    process::Command,
};

use libtest_mimic::Trial;

use crate::{guest_trial, in_copy};

fn library() -> OsString {
    env::var_os("TENSORLANE_TEST_VERBS").expect("run this through scripts/test-rdma")
}

/// With `VERBS_STAND_IN` set, starts this program again with the stand-in loaded.
pub fn preload_if_asked() {
    if env::var_os("VERBS_STAND_IN").is_some() && env::var_os("LD_PRELOAD") != Some(library()) {
        let mut again = Command::new(env::current_exe().unwrap());
        panic!("{}", again.args(env::args_os().skip(1)).env("LD_PRELOAD", library()).exec());
    }
}

/// A test in a process of its own, with `VERBS_STAND_IN` set to `card`.
pub fn on_card(card: &'static str, name: &str, test: impl FnOnce() + Send + 'static) -> Trial {
    on_card_under(|| Command::new("env"), card, name, test)
}

/// The same, in a process that `launcher` starts.
pub fn on_card_under(
    launcher: impl FnOnce() -> Command + Send + 'static,
    card: &'static str,
    name: &str,
    test: impl FnOnce() + Send + 'static,
) -> Trial {
    let name = format!("{}::{name}", card.split(',').next().unwrap());
    let launcher = move || {
        let mut command = launcher();
        command.env("VERBS_STAND_IN", card).env("LD_PRELOAD", library());
        command
    };
    guest_trial(&name, in_copy(&name, launcher, test))
}

fn function(name: &CStr) -> *mut c_void {
    // SAFETY: it only looks the name up.
    let found = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    assert!(!found.is_null(), "the verbs stand-in is not loaded");
    found
}

/// Calls `ibv_fork_init`, as NCCL and UCX do.
pub fn fork_init() {
    type Init = unsafe extern "C" fn() -> libc::c_int;
    let init = function(c"ibv_fork_init");
    // SAFETY: the function has this type.
    assert_eq!(unsafe { std::mem::transmute::<*mut c_void, Init>(init)() }, 0);
}

pub fn set(name: &str, value: impl Into<i64>) {
    type Set = unsafe extern "C" fn(*const c_char, c_long);
    let (set, name) = (function(c"verbs_stand_in_set"), CString::new(name).unwrap());
    // SAFETY: the function has this type.
    unsafe { std::mem::transmute::<*mut c_void, Set>(set)(name.as_ptr(), value.into()) }
}

pub fn get(name: &str) -> i64 {
    type Get = unsafe extern "C" fn(*const c_char) -> c_long;
    let (get, name) = (function(c"verbs_stand_in_get"), CString::new(name).unwrap());
    // SAFETY: the function has this type.
    unsafe { std::mem::transmute::<*mut c_void, Get>(get)(name.as_ptr()) }
}
