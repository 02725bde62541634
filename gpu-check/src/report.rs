//! What is printed as the steps end, the report, and the exit status.

use std::{
    fmt::Write as _,
    io::{self, Write as _},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use crate::{
    bench::Row,
    plan::Step,
    process::{Ended, Outcome},
};

/// How much of a step's output is shown.
const LINES: usize = 60;
/// The outcomes that decide the exit status, worst first.
const FAULTS: [(Outcome, &str, u8); 4] = [
    (Outcome::Failed, "failed", 1),
    (Outcome::Crashed, "crashed", 5),
    (Outcome::Hung, "hung", 6),
    (Outcome::ShowedNothing, "showed nothing", 7),
];
const INCOMPLETE: u8 = 8;
const GOAL_MISSED: u8 = 4;

pub(crate) struct Report {
    path: PathBuf,
    started: Instant,
    steps: Vec<(String, Ended)>,
    /// Those that the budget has stopped, and that have not run again since.
    cut_short: Vec<(String, Ended)>,
}

/// Prints it. A reader that has gone away does not end the run.
fn say(text: &str) {
    let _ = io::stdout().write_all(text.as_bytes());
}

fn word(outcome: &Outcome) -> String {
    match FAULTS.iter().find(|it| it.0 == *outcome) {
        Some((_, word, _)) => word.to_uppercase(),
        None if *outcome == Outcome::Passed => "ok".to_owned(),
        None => "NOT RUN".to_owned(),
    }
}

/// A line for the step, and its notes.
fn summary(word: &str, name: &str, ended: &Ended) -> String {
    let mut text = format!("{word:<7} {:5.1} s  {name}\n", ended.took.as_secs_f64());
    let why = if let Outcome::CannotRun(why) = &ended.outcome { Some(&**why) } else { None };
    for note in ended.lines("note").filter(|it| !it.starts_with("run with")).chain(why) {
        let _ = writeln!(text, "{:17}{note}", "");
    }
    text
}

fn tail(ended: &Ended) -> String {
    let lines = Vec::from_iter(ended.output.lines().filter(|it| !it.is_empty()));
    lines[lines.len().saturating_sub(LINES)..].iter().map(|it| format!("    {it}\n")).collect()
}

fn is_fault(ended: &Ended) -> bool {
    FAULTS.iter().any(|it| it.0 == ended.outcome)
}

impl Report {
    pub(crate) fn new(path: &Path) -> Self {
        let (path, started) = (path.to_owned(), Instant::now());
        Self { path, started, steps: Vec::new(), cut_short: Vec::new() }
    }

    pub(crate) fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    pub(crate) fn add(&mut self, name: &str, ended: Ended) {
        say(&summary(&word(&ended.outcome), name, &ended));
        if is_fault(&ended) {
            say(&tail(&ended));
        }
        self.cut_short.retain(|it| it.0 != name);
        self.steps.push((name.to_owned(), ended));
    }

    pub(crate) fn cut_short(&mut self, name: &str, ended: Ended) {
        say(&summary("STOPPED", name, &ended));
        self.cut_short.retain(|it| it.0 != name);
        self.cut_short.push((name.to_owned(), ended));
    }

    fn rows(&self) -> Vec<Row> {
        let lines = self.steps.iter().chain(&self.cut_short).flat_map(|it| it.1.lines("row"));
        lines.filter_map(|it| serde_json::from_str(it).ok()).collect()
    }

    /// The steps after the survey that have ended so.
    fn count(&self, has: impl Fn(&Outcome) -> bool) -> usize {
        self.steps.iter().skip(1).filter(|it| has(&it.1.outcome)).count()
    }

    /// The counts, the steps that did not pass, and the benchmark's table.
    fn results(&self, waiting: &[Step]) -> String {
        let mut text = format!("{} passed", self.count(|it| *it == Outcome::Passed));
        for (outcome, word, _) in &FAULTS {
            let count = self.steps.iter().filter(|it| it.1.outcome == *outcome).count();
            let _ = write!(text, ", {count} {word}");
        }
        let (rows, not_run) = (self.rows(), self.count(|it| matches!(it, Outcome::CannotRun(_))));
        let goals = |met| rows.iter().filter(|it| it.meets_goal() == Some(met)).count();
        let _ = writeln!(text, ", {not_run} cannot run here, {} not reached.", waiting.len());
        let _ = writeln!(text, "Goals: {} met, {} missed.\n", goals(true), goals(false));
        for (name, ended) in self.steps.iter().filter(|it| it.1.outcome != Outcome::Passed) {
            let _ = writeln!(text, "- {}: `{name}`", word(&ended.outcome));
        }
        text + &Row::table(&rows)
    }

    /// Replaces the report, so that a run that is killed leaves a whole one.
    pub(crate) fn save(&self, running: Option<&str>, waiting: &[Step]) -> io::Result<()> {
        let seconds = self.elapsed().as_secs();
        let state = match running {
            Some(name) => format!("UNFINISHED: after {seconds} s it was running `{name}`."),
            None => format!("It ended after {seconds} s, with status {}.", self.status(waiting)),
        };
        let mut text = format!("# GPU check\n\n{state}\n\n{}", self.results(waiting));
        text += "\n## Steps\n\n```text\n";
        text.extend(self.steps.iter().map(|(name, it)| summary(&word(&it.outcome), name, it)));
        text += "```\n";
        for (name, ended) in self.steps.iter().filter(|it| is_fault(&it.1)) {
            let _ = write!(text, "\n## {}: {name}\n\n{}", word(&ended.outcome), tail(ended));
        }
        for (name, ended) in &self.cut_short {
            let _ = write!(text, "\n## Stopped by the budget: {name}\n\n{}", tail(ended));
        }
        if !waiting.is_empty() {
            text += "\n## Not reached\n\n";
            text.extend(waiting.iter().map(|it| format!("- `{}`\n", it.name)));
        }
        // A rename would replace a link or a device.
        if self.path.symlink_metadata().is_ok_and(|it| !it.is_file()) {
            return std::fs::write(&self.path, text);
        }
        let mut draft = self.path.clone().into_os_string();
        draft.push(".new");
        std::fs::write(&draft, text)?;
        std::fs::rename(draft, &self.path)
    }

    fn status(&self, waiting: &[Step]) -> u8 {
        let worst =
            FAULTS.iter().find(|(it, ..)| self.steps.iter().any(|step| step.1.outcome == *it));
        let passed = self.count(|it| *it == Outcome::Passed);
        match worst {
            Some((.., status)) => *status,
            None if !waiting.is_empty() || passed == 0 || passed < self.count(|_| true) => {
                INCOMPLETE
            }
            None if self.rows().iter().any(|it| it.meets_goal() == Some(false)) => GOAL_MISSED,
            None => 0,
        }
    }

    /// Returns the exit status.
    pub(crate) fn finish(&self, waiting: &[Step]) -> io::Result<u8> {
        say(&format!("\n{}\n", self.results(waiting)));
        for group in waiting.chunk_by(|a, b| a.part == b.part) {
            say(&format!("Not reached: {} steps, from {}\n", group.len(), group[0].name));
        }
        say(&format!("The report is {}.\n", self.path.display()));
        self.save(None, waiting).map(|()| self.status(waiting))
    }
}
