//! Running an external benchmark that comes as a server and a client, both on this host.

use std::{
    net::TcpListener,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use transport_core::{Error, Result};

use crate::process::ChildGuard;

/// How long the server may take to listen.
const START: Duration = Duration::from_secs(30);

/// A program that takes its port as `-p PORT`, and is the client when it is given a host.
pub(super) struct Perftest<'a> {
    pub(super) program: &'a str,
    /// The Debian package that has it.
    pub(super) package: &'a str,
    /// Set for both sides, over this process's own.
    pub(super) environment: &'a [(&'a str, &'a str)],
    pub(super) server: &'a [&'a str],
    pub(super) client: &'a [&'a str],
}

impl Perftest<'_> {
    /// Runs the two once, and returns what `read` finds in the client's output.
    pub(super) fn run<T>(&self, read: impl FnOnce(&str) -> Option<T>) -> Result<T> {
        let Self { program, package, .. } = self;
        let failed = |cause| {
            Error::io(format_args!("cannot run {program}"), cause)
                .with_remedy(format!("install Debian's {package}"))
        };
        let free = TcpListener::bind("127.0.0.1:0").and_then(|free| free.local_addr());
        let port = free.map_err(failed)?.port();
        let command = |arguments| {
            let mut command = Command::new(program);
            command.envs(self.environment.iter().copied()).stdin(Stdio::null());
            command.args(["-p", &port.to_string()]).args(arguments);
            command
        };
        let server = command(self.server).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        let (mut server, started) = (ChildGuard(server.map_err(failed)?), Instant::now());
        // It takes the first connection for its client, so it cannot be probed with one.
        while !is_listening(port) {
            if server.0.try_wait().map_err(failed)?.is_some() || started.elapsed() > START {
                return Err(Error::unavailable(format!("the server of {program} did not start")));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        let output = command(self.client).arg("127.0.0.1").output().map_err(failed)?;
        let [report, errors] =
            [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
        read(&report).filter(|_| output.status.success()).ok_or_else(|| {
            let last = report.lines().chain(errors.lines()).next_back().unwrap_or_default();
            Error::unavailable(format!("{program} gave no result ({}): {last}", output.status))
        })
    }
}

fn is_listening(port: u16) -> bool {
    const LISTEN: &str = "0A";
    let (port, tables) = (format!(":{port:04X}"), ["/proc/net/tcp", "/proc/net/tcp6"]);
    tables.iter().flat_map(std::fs::read_to_string).any(|table| {
        let mut rows = table.lines().map(|row| Vec::from_iter(row.split_whitespace()));
        rows.any(|row| matches!(row[..], [_, local, _, LISTEN, ..] if local.ends_with(&port)))
    })
}
