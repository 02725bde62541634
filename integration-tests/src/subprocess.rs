//! Running a `#[test]` in a process of its own.

use std::{
    env,
    process::{Command, Output},
};

/// Runs `body` in a copy of this program that runs only the calling test, with these variables.
/// Returns the output of that copy, or `None` in it.
pub fn alone(variables: &[(&str, &str)], body: impl FnOnce()) -> Option<Output> {
    alone_under(&[], variables, body)
}

/// As [`alone`], with the copy started by the command `wrapper`.
pub fn alone_under(
    wrapper: &[&str],
    variables: &[(&str, &str)],
    body: impl FnOnce(),
) -> Option<Output> {
    const ALONE: &str = "TENSORLANE_TEST_ALONE";
    if env::var_os(ALONE).is_some() {
        body();
        eprintln!("ran alone");
        return None;
    }
    let mut command = Command::new("env");
    command.args(wrapper).arg(env::current_exe().unwrap());
    command.args(["--exact", "--include-ignored", "--nocapture"]);
    command.arg(std::thread::current().name().unwrap());
    let output = command.env(ALONE, "1").envs(variables.iter().copied()).output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && stderr.contains("ran alone"), "{}\n{stderr}", output.status);
    Some(output)
}
