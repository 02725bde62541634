//! Running one step in a process group of its own, and telling how it ended.

use std::{
    io::{self, Read, Seek},
    os::unix::process::{CommandExt, ExitStatusExt},
    process::{Child, Command, ExitStatus, Stdio},
    time::{Duration, Instant},
};

use integration_tests::CONTROL_SAW_NOTHING;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};

/// The exit status of a step that cannot run on this machine. Its last line says why.
pub(crate) const CANNOT_RUN: i32 = 77;
/// For a step to say where it hangs, and then to die. One that is stuck in the driver never does.
const GRACE: Duration = Duration::from_millis(500);
const MOST_OUTPUT: u64 = 256 << 10;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Outcome {
    Passed,
    Failed,
    Crashed,
    Hung,
    /// It found no fault, and its control shows that it could not have.
    ShowedNothing,
    CannotRun(String),
}

pub(crate) struct Ended {
    pub(crate) outcome: Outcome,
    /// The end of what it printed, on either stream.
    pub(crate) output: String,
    pub(crate) took: Duration,
}

impl Ended {
    /// What follows "`tag`: " on the lines that begin so.
    pub(crate) fn lines<'a>(&'a self, tag: &'a str) -> impl Iterator<Item = &'a str> {
        self.output.lines().filter_map(move |it| it.strip_prefix(tag)?.strip_prefix(": "))
    }
}

/// This program again, with the same arguments.
pub(crate) fn this_program() -> Command {
    let mut command = Command::new(std::env::current_exe().expect("the program has a path"));
    command.args(std::env::args_os().skip(1));
    command
}

/// Has the process be killed if this one is.
pub(crate) fn bound_to_this(command: &mut Command) -> &mut Command {
    let bind = || Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?);
    // SAFETY: it makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(bind) }
}

pub(crate) fn run(command: &mut Command, limit: Duration) -> Ended {
    let started = Instant::now();
    let (outcome, output) = match supervise(command, limit) {
        Ok((None, output)) => (Outcome::Hung, output),
        Ok((Some(status), output)) if status.success() => (Outcome::Passed, output),
        Ok((Some(status), output)) => (failure(status, &output), format!("{output}{status}")),
        Err(cause) => {
            let why = format!("cannot run {}: {cause}", command.get_program().display());
            let is_missing = cause.kind() == io::ErrorKind::NotFound;
            (if is_missing { Outcome::CannotRun(why.clone()) } else { Outcome::Failed }, why)
        }
    };
    Ended { outcome, output, took: started.elapsed() }
}

fn failure(status: ExitStatus, output: &str) -> Outcome {
    let blind =
        |line: &str| line.trim_start_matches("AssertionError: ").starts_with(CONTROL_SAW_NOTHING);
    if status.signal().is_some() {
        Outcome::Crashed
    } else if status.code() == Some(CANNOT_RUN) {
        Outcome::CannotRun(output.lines().last().unwrap_or_default().to_owned())
    } else if output.lines().any(blind) {
        Outcome::ShowedNothing
    } else {
        Outcome::Failed
    }
}

/// The exit status, unless the time ran out, and the output.
fn supervise(command: &mut Command, limit: Duration) -> io::Result<(Option<ExitStatus>, String)> {
    // A file, since a pipe would stay open in whatever the step leaves behind.
    let mut log = tempfile::tempfile()?;
    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?);
    let mut child = bound_to_this(command).process_group(0).spawn()?;
    // The group keeps its number until the child is reaped.
    let signal = |signal| _ = rustix::process::kill_process_group(Pid::from_child(&child), signal);
    let in_time = ends_within(&child, limit);
    if !in_time {
        signal(Signal::TERM);
        ends_within(&child, GRACE);
    }
    signal(Signal::KILL);
    ends_within(&child, GRACE);
    let status = child.try_wait()?.filter(|_| in_time);

    let (len, mut output) = (log.metadata()?.len(), Vec::new());
    log.seek(io::SeekFrom::Start(len.saturating_sub(MOST_OUTPUT)))?;
    log.take(MOST_OUTPUT).read_to_end(&mut output)?;
    Ok((status, String::from_utf8_lossy(&output).into_owned()))
}

fn ends_within(child: &Child, limit: Duration) -> bool {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let (id, started) = (|| WaitId::Pid(Pid::from_child(child)), Instant::now());
    while matches!(rustix::process::waitid(id(), options), Ok(None)) {
        if started.elapsed() >= limit {
            return false;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    true
}
