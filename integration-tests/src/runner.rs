//! Running one case in processes of its own, so that a crash or a hang fails only that case.

use std::{
    io::Read,
    process::{Command, Stdio},
    sync::mpsc,
};

use rustix::process::Signal;

use crate::{
    Backend,
    cases::{self, Case},
    side::Side,
    veth,
};

const CASE: &str = "TENSORLANE_CONFORMANCE_CASE";

/// How a case ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Every assertion held.
    Passed,
    /// With what went wrong. A transport that is unavailable, a crash and a hang all fail.
    Failed(String),
    /// With why it cannot run here.
    Skipped(String),
}

/// This program again, with the same arguments and environment.
pub(crate) fn this_program(case: &Case, second: bool) -> Command {
    let mut command = Command::new(std::env::current_exe().expect("the program has a path"));
    command.args(std::env::args_os().skip(1));
    if case.two_hosts { veth::on_new_host(&command, second) } else { command }
}

/// A case runs in copies of this program. In one of those, this plays its part and exits; otherwise
/// it returns. Call it first thing in `main`, with every backend that will be checked.
pub fn serve(backends: &[Backend]) {
    let Ok(wanted) = std::env::var(CASE) else { return };
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))
        .expect("Linux can do that");
    let (label, name) = wanted.rsplit_once("::").expect("the variable names a case");
    let backend = backends
        .iter()
        .find(|backend| backend.label == label)
        .expect("`serve` was given the backend");
    Side::play(backend.clone(), cases::find(name).expect("the case exists"));
    std::process::exit(0)
}

impl Backend {
    /// What starts a case, for a caller that watches it by itself.
    #[doc(hidden)]
    pub fn command(&self, name: &str) -> Command {
        let mut command = this_program(&cases::find(name).expect("the case exists"), false);
        command.env(CASE, format!("{}::{name}", self.label)).env("RUST_BACKTRACE", "0");
        command
    }

    /// Runs the case with this [name](crate::case_names). `main` must have called [`serve`].
    pub fn check(&self, name: &str) -> Verdict {
        let Some(case) = cases::find(name) else {
            return Verdict::Failed(format!("there is no case {name}"));
        };
        if !self.selects(name) {
            return Verdict::Skipped("not in this tier".into());
        }
        if let Some(why) = case.skip_reason(self) {
            return Verdict::Skipped(why);
        }
        let mut command = self.command(name);
        let mut first =
            match command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()
            {
                Ok(first) => first,
                Err(cause) => return Verdict::Failed(format!("cannot start a process: {cause}")),
            };
        // Both processes hold this pipe, so it closes once both have ended.
        let (mut stderr, (ended, output)) =
            (first.stderr.take().expect("it was piped"), mpsc::channel());
        std::thread::spawn(move || {
            let mut bytes = Vec::new();
            let _ = stderr.read_to_end(&mut bytes);
            ended.send(String::from_utf8_lossy(&bytes).into_owned())
        });
        let output = output.recv_timeout(self.hang_limit);
        if output.is_err() {
            let _ = first.kill();
        }
        match (first.wait(), output) {
            (Ok(status), Ok(_)) if status.success() => Verdict::Passed,
            (_, Err(_)) => Verdict::Failed(format!("it hung for {:?}", self.hang_limit)),
            (status, Ok(output)) => {
                let lines = output
                    .lines()
                    .filter(|line| !line.is_empty() && !line.starts_with("note: run with"));
                let status =
                    status.map_or_else(|cause| cause.to_string(), |status| status.to_string());
                Verdict::Failed(Vec::from_iter(lines.take(60).chain([status.as_str()])).join("\n"))
            }
        }
    }
}
