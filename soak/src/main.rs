//! `tensorlane-soak`: workers that all send to each other while some are killed, paused and
//! restarted, and a ledger that accounts for every value.

mod ledger;
mod member;
mod messages;
mod supervisor;
mod traffic;

use std::process::ExitCode;

use clap::Parser;

/// Runs worker processes on loopback under random kills, pauses and cancels, and checks that no
/// value is wrong, repeated or lost unseen, that nothing hangs, and that nothing leaks.
#[derive(Parser)]
#[command(
    name = "tensorlane-soak",
    version,
    after_help = "Exit status: 0 passed, 1 failed, 2 wrong usage."
)]
struct Arguments {
    /// How long the traffic lasts
    #[arg(long, default_value = "600", value_parser = clap::value_parser!(u64).range(1..=86_400))]
    seconds: u64,
    /// How many workers. The first half are never killed
    #[arg(long, default_value = "8", value_parser = clap::value_parser!(u8).range(2..=32))]
    workers: u8,
    /// The pairs of workers take turns at these; repeatable
    #[arg(long = "transport", value_name = "NAME", default_values = ["shm", "tcp", "quic"])]
    transports: Vec<String>,
    /// The most bytes in a value
    #[arg(long, default_value = "8388608", value_parser = clap::value_parser!(u32).range(1 << 20..))]
    largest: u32,
    /// Have the workers compare checksums as well
    #[arg(long)]
    checksum: bool,
    /// Decides the kills and pauses [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// Be this life of a worker
    #[arg(long, hide = true, num_args = 3, value_names = ["WORKER", "LIFE", "PORT"])]
    member: Option<Vec<u64>>,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let outcome = match arguments.member.as_deref() {
        Some(&[index, life, port]) => member::run(&arguments, index as usize, life, port),
        _ => supervisor::run(&arguments),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(why) => {
            eprintln!("tensorlane-soak: {why}");
            ExitCode::FAILURE
        }
    }
}
