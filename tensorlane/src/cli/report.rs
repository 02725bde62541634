//! What goes to standard output and standard error. Any of it may hold a peer's words, so nothing
//! that a terminal would act on gets through.

use std::{
    fmt::Display,
    io::{self, Write},
};

use tensorlane::{Error, Result};
use transport_core::monitor::Escaped;

/// Prints a line, and flushes it for whoever is waiting at the other end of a pipe. Line feeds are
/// kept, so a peer's words have to be [`Escaped`] already. JSON keeps its meaning.
pub(super) fn print_line(line: impl Display) -> Result<()> {
    let text = line.to_string();
    let lines = text.split('\n').map(|line| format!("{}\n", Escaped(line)));
    // A reader that only wanted the first line does not undo the work.
    print_raw(&String::from_iter(lines)).map(drop)
}

/// Writes and flushes text whose peers' words are escaped, and returns whether it has a reader.
pub(super) fn print_raw(text: &str) -> Result<bool> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Ok(()) => Ok(true),
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(cause) => Err(Error::io("standard output", cause)),
    }
}

/// Says why a command failed.
pub(super) fn print_error(error: &Error) {
    let peer = error.peer().map(|peer| format!(" (peer {peer})")).unwrap_or_default();
    let _ =
        print_to_stderr(format_args!("tensorlane: {:?}: {}{peer}", error.code(), error.message()));
    let _ = error.remedy().map(|remedy| print_to_stderr(format_args!("  fix: {remedy}")));
}

fn print_to_stderr(line: impl Display) -> io::Result<()> {
    io::stderr().write_all(format!("{}\n", Escaped(line)).as_bytes())
}

/// Standard error, for logs. Each write is one record, and becomes one line.
pub(super) struct Log;

impl Write for Log {
    fn write(&mut self, record: &[u8]) -> io::Result<usize> {
        let line = String::from_utf8_lossy(record.strip_suffix(b"\n").unwrap_or(record));
        print_to_stderr(line).map(|()| record.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
