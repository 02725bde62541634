//! What goes to standard output.

use std::{fmt::Display, io::Write};

use tensorlane::{Error, Result};

/// Prints a line, and flushes it for whoever is waiting at the other end of a pipe.
pub(super) fn print_line(line: impl Display) -> Result<()> {
    let mut stdout = std::io::stdout().lock();
    match writeln!(stdout, "{line}").and_then(|()| stdout.flush()) {
        // A reader that only wanted the first line does not undo the work.
        Err(cause) if cause.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(Error::io("standard output", cause))
        }
        _ => Ok(()),
    }
}
