//! Standard output, for one status or for one after another.

use std::{
    io::{IsTerminal, stdout},
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tensorlane::Result;
use transport_core::monitor::Escaped;

use crate::cli::report::print_raw;

const HOME: &str = "\x1b[H";
const ERASE_SCREEN: &str = "\x1b[2J";
const ERASE_LINE: &str = "\x1b[2K";
const ERASE_BELOW: &str = "\x1b[J";
/// With wrapping off, a line takes one row, however wide its characters are.
const WRAP_OFF: &str = "\x1b[?7l";
const WRAP_ON: &str = "\x1b[?7h";

pub(super) struct Screen {
    mode: Mode,
    is_first: bool,
    has_reader: bool,
}

enum Mode {
    /// Each status follows the last, after this.
    Append(&'static str),
    Redraw,
}

impl Screen {
    pub(super) fn once() -> Self {
        Self { mode: Mode::Append(""), is_first: true, has_reader: true }
    }

    pub(super) fn for_watching(is_json: bool) -> Self {
        let is_dumb = std::env::var_os("TERM").is_some_and(|it| it == "dumb");
        let mode = match is_json {
            true => Mode::Append(""),
            false if stdout().is_terminal() && !is_dumb => Mode::Redraw,
            false => Mode::Append("\n"),
        };
        Self { mode, ..Self::once() }
    }

    /// Whatever the lines hold, each stays one line of text.
    pub(super) fn show(&mut self, lines: &[String]) -> Result<()> {
        let is_first = std::mem::take(&mut self.is_first);
        let text = match self.mode {
            Mode::Append(separator) => {
                let lines = String::from_iter(lines.iter().map(|it| format!("{}\n", Escaped(it))));
                format!("{}{lines}", if is_first { "" } else { separator })
            }
            Mode::Redraw => format!("{}{}", if is_first { ERASE_SCREEN } else { "" }, frame(lines)),
        };
        self.has_reader &= print_raw(&text)?;
        Ok(())
    }

    /// Waits for `period`, or until the reader has closed its pipe or its terminal.
    pub(super) fn has_reader_after(&mut self, period: Duration) -> bool {
        let (began, stdout) = (Instant::now(), stdout());
        while let Some(left) = period.checked_sub(began.elapsed()).filter(|_| self.has_reader) {
            // Errors and hang-ups are reported without being asked for.
            let mut output = [PollFd::new(&stdout, PollFlags::empty())];
            let ready = poll(&mut output, Timespec::try_from(left).ok().as_ref());
            self.has_reader = !ready.is_ok_and(|count| count > 0);
        }
        self.has_reader
    }
}

/// Draws over the last frame, and never scrolls.
fn frame(lines: &[String]) -> String {
    let size = console::Term::stdout().size_checked();
    // The cursor rests on a row of its own.
    let rows = size.map_or(usize::MAX, |(rows, _)| usize::from(rows).max(3) - 1);
    let shown = if lines.len() > rows { rows - 1 } else { lines.len() };
    let more = (shown < lines.len()).then(|| format!("({} more lines)", lines.len() - shown));
    let lines = lines[..shown].iter().chain(&more);
    let lines = String::from_iter(lines.map(|it| format!("{ERASE_LINE}{}\n", Escaped(it))));
    format!("{HOME}{WRAP_OFF}{lines}{WRAP_ON}{ERASE_BELOW}")
}
