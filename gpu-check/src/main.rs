//! `tensorlane-gpu-check`: tests and a benchmark on this machine's GPUs, within a time budget.
//!
//! This process never loads the driver. It runs each step in another, and reads what that prints.

mod bench;
mod plan;
mod process;
mod report;
mod schedule;
mod survey;

use std::{io, path::PathBuf, process::ExitCode, time::Duration};

use clap::{Parser, value_parser};

use self::{plan::Plan, report::Report, survey::Survey};

const STATUSES: &str = "\
Exit status, of which the first that applies is given:
  2  wrong usage, or the report cannot be written
  3  there is no GPU
  1  a step failed
  5  a step crashed
  6  a step hung
  7  a control saw no stale bytes, so a test of stream order has shown nothing
  8  a step was not reached, or cannot run here
  4  a goal of the benchmark was missed
  0  none of these";

/// Tests tensorlane on this machine's GPUs, from Rust and under PyTorch, and measures its copies
/// beside the bare driver's.
///
/// The parts are core, torch, bench and variants, and a step's name begins with its part's.
#[derive(Parser)]
#[command(name = "tensorlane-gpu-check", version, after_help = STATUSES)]
struct Arguments {
    /// Run only the steps whose names hold this; for those under PyTorch, begin with "torch"
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
    /// Leave out the steps whose names hold this
    #[arg(long, value_name = "TEXT")]
    skip: Vec<String>,
    /// The time for the whole run
    #[arg(long, value_name = "SECONDS", default_value = "560", value_parser = seconds)]
    budget: Duration,
    /// The time after which a step has hung [default: 30 to 120, by its kind]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    limit: Option<Duration>,
    /// Where the report is written, anew before each step
    #[arg(long, value_name = "FILE", default_value = "gpu-check-report.md")]
    report: PathBuf,
    /// The size of each contiguous copy in the benchmark
    #[arg(long, value_name = "MIB", default_value_t = 2048, value_parser = value_parser!(u32).range(1..))]
    mib: u32,
    /// The number of pages in each paged copy in the benchmark
    #[arg(long, value_name = "COUNT", default_value_t = 100_000, value_parser = value_parser!(u32).range(1..))]
    pages: u32,
    /// A Python that has PyTorch
    #[arg(long, value_name = "PROGRAM", default_value = "python3")]
    python: PathBuf,
    /// The folder with the wheel and the PyTorch script [default: this program's]
    #[arg(long, value_name = "FOLDER")]
    files: Option<PathBuf>,
}

fn seconds(text: &str) -> Result<Duration, String> {
    let time = text.parse().ok().and_then(|it| Duration::try_from_secs_f32(it).ok());
    time.filter(|it| !it.is_zero() && it.as_secs() < 1_000_000)
        .ok_or_else(|| "it must be a number above 0 and below a million".to_owned())
}

fn check(arguments: &Arguments) -> io::Result<u8> {
    let (scratch, mut report) = (tempfile::tempdir()?, Report::new(&arguments.report));
    let plan = Plan { arguments, scratch: scratch.path() };
    let mut step = plan.survey();
    report.save(Some(&step.name), &[])?;
    let ended = process::run(&mut step.command, step.limit.min(arguments.budget));
    if let process::Outcome::CannotRun(why) = &ended.outcome {
        let verdict = format!("There is no GPU here, so nothing was checked. {why}.");
        eprintln!("{verdict}");
        return std::fs::write(&arguments.report, verdict + "\n").map(|()| 3);
    }
    let survey = Survey::read(&ended);
    report.add(&step.name, ended);
    schedule::run(&plan, plan.steps(&survey), &mut report)
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    survey::serve();
    bench::serve(&arguments);
    ExitCode::from(check(&arguments).unwrap_or_else(|cause| {
        eprintln!("cannot write {} or a temporary file: {cause}", arguments.report.display());
        2
    }))
}
