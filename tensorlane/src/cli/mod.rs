//! Arguments, logging and exit status.

mod bench;
mod doctor;
mod files;
mod model;
mod options;
mod output;
mod progress;
mod pull;
mod report;
mod serve;
mod status;
mod transfer;

use std::ffi::OsString;

use clap::{Parser, Subcommand};
use tensorlane::Error;
use tracing::level_filters::LevelFilter;

use self::options::Options;

/// Moves tensors between processes and hosts, over the fastest transport that works.
#[derive(Parser)]
#[command(version, after_help = "Exit status: 0 done, 1 failed, 2 wrong usage.")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    options: Options,
}

#[derive(Subcommand)]
enum Command {
    /// Offer a file or a folder to any number of pulls, until stopped
    Serve(serve::Serve),
    /// Copy what a `serve` offers. It resumes, and skips what is here already
    Pull(pull::Pull),
    /// Send a safetensors file to a waiting `recv`
    Send(transfer::Send),
    /// Wait for one safetensors file, and save it whole or not at all
    Recv(transfer::Recv),
    /// Show what a running worker is doing, and what it waits for
    Status(status::Status),
    /// Time real workloads between two processes, beside plain baselines
    Bench(bench::Bench),
    /// Show what works here, what does not, and the fix
    Doctor(doctor::Doctor),
}

/// Why a command did not succeed.
enum Failure {
    Usage(Error),
    Failed(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// Runs the command, and returns its exit status. `arguments` begin with its name. `launcher` is
/// the program and arguments that run it again, if this executable alone does not.
pub fn main(launcher: Vec<OsString>, arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let Arguments { command, mut options } = Arguments::parse_from(arguments);
    let level = [LevelFilter::WARN, LevelFilter::INFO, LevelFilter::DEBUG]
        [usize::from(options.verbose).min(2)];
    let filter = tracing_subscriber::filter::Targets::new().with_target("tensorlane", level);
    let logs = tracing_subscriber::fmt()
        .with_writer(|| report::Log)
        .with_max_level(level)
        .with_ansi(false)
        .with_target(false);
    {
        use tracing_subscriber::prelude::*;
        logs.finish().with(filter).init();
    }
    let ready = options.load_secret().map_err(Failure::Usage);
    let outcome = ready.and_then(|()| match command {
        Command::Serve(serve) => serve.run(&options),
        Command::Pull(pull) => pull.run(&options),
        Command::Send(send) => send.run(&options),
        Command::Recv(recv) => recv.run(&options),
        Command::Status(status) => status.run(&options),
        Command::Bench(bench) => bench.run(&options, &launcher),
        Command::Doctor(doctor) => doctor.run(&options),
    });
    let (status, error) = match outcome {
        Ok(()) => return 0,
        Err(Failure::Failed(error)) => (1, error),
        Err(Failure::Usage(error)) => (2, error),
    };
    report::print_error(&error);
    status
}
