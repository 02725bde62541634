//! Child processes.

use std::{
    fmt::Display,
    io::{BufRead, BufReader, Write},
    process::{Child, ChildStdout},
};

use transport_core::{Error, Result};

use crate::{Context, Role};

/// A process that we started, and kill on drop.
pub(crate) struct ChildGuard(pub(crate) Child);

impl Drop for ChildGuard {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Another `bench`, which exits when its standard input closes.
pub(crate) struct Subprocess {
    process: ChildGuard,
    output: BufReader<ChildStdout>,
}

fn failed(cause: impl Display) -> Error {
    Error::unavailable(format!("another process of the benchmark failed: {cause}"))
}

impl Subprocess {
    pub(crate) fn start(context: &Context<'_>, role: Role) -> Result<Self> {
        let mut process = ChildGuard(context.environment.spawn(role).map_err(failed)?);
        let output = BufReader::new(process.0.stdout.take().expect("it is piped"));
        Ok(Self { process, output })
    }

    pub(crate) fn write_line(&mut self, line: &str) -> Result<()> {
        let input = self.process.0.stdin.as_mut().expect("it is piped");
        input.write_all(format!("{line}\n").as_bytes()).map_err(failed)
    }

    pub(crate) fn read_line(&mut self) -> Result<String> {
        let mut line = String::new();
        match self.output.read_line(&mut line).map_err(failed)? {
            0 => Err(failed("it has exited")),
            _ => Ok(line.trim_end().to_owned()),
        }
    }
}
