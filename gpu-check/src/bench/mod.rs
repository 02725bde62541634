//! Whole transfers, from the send to the end of the receive, beside the bare driver's copies.

mod host;
mod peer;
mod pool;

use std::{
    fmt::Write,
    process::Command,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use tensorlane::Result;

use self::pool::Shape;
use crate::{Arguments, process};

/// Makes a process a step of the benchmark. It holds the step's name.
const STEP: &str = "TENSORLANE_GPU_CHECK_BENCH";
/// After one to warm up. A slow transfer gets fewer, but at least three.
const ROUNDS: usize = 9;
const ENOUGH: Duration = Duration::from_secs(2);
/// The most telling first.
const SIZES: [&str; 6] = ["4k", "64k", "whole", "16k", "8k", "32k"];

/// One measurement. The rates are in GB/s.
#[derive(Serialize, Deserialize)]
pub(crate) struct Row {
    way: String,
    /// The number of pages, and the bytes of each.
    shape: (usize, usize),
    ours: f64,
    bare: f64,
    /// The percentage of `bare` that it should reach.
    goal: Option<u32>,
}

impl Row {
    fn print(way: &str, shape: Shape, ours: f64, bare: f64, goal: Option<u32>) {
        let row = Self { way: way.to_owned(), shape: (shape.count, shape.page), ours, bare, goal };
        println!("row: {}", serde_json::to_string(&row).expect("it is plain data"));
    }

    fn percent(&self) -> f64 {
        100.0 * self.ours / self.bare
    }

    pub(crate) fn meets_goal(&self) -> Option<bool> {
        self.goal.map(|goal| self.percent() >= f64::from(goal))
    }

    pub(crate) fn table(rows: &[Self]) -> String {
        if rows.is_empty() {
            return String::new();
        }
        let mut text = "\n| Transfer | Memory | GB/s | Bare GB/s | Share | Goal |\n".to_owned();
        text += "|---|---|---|---|---|---|\n";
        let mut rows = Vec::from_iter(rows);
        rows.sort_by_key(|it| (&it.way, it.shape.1));
        for row @ Self { way, ours, bare, .. } in rows {
            let memory = match row.shape {
                (1, len) if len >= 1 << 20 => format!("{} MiB in one piece", len >> 20),
                (count, page) => format!("{count} pages of {} KiB", page >> 10),
            };
            let verdict = if row.meets_goal() == Some(true) { "met" } else { "MISSED" };
            let goal = row.goal.map(|goal| format!("{goal}%: {verdict}")).unwrap_or_default();
            let share = row.percent().floor();
            let _ =
                writeln!(text, "| {way} | {memory} | {ours:.1} | {bare:.1} | {share}% | {goal} |");
        }
        text
    }
}

/// The name and the command of each step.
pub(crate) fn steps() -> impl Iterator<Item = (String, Command)> {
    let names = SIZES.iter().flat_map(|size| ["host", "ipc"].map(|way| format!("{way}::{size}")));
    names.chain(["tcp::whole".to_owned()]).map(|name| {
        let mut command = process::this_program();
        command.env(STEP, &name);
        (name, command)
    })
}

/// In a process of the benchmark, this plays that part and exits.
pub(crate) fn serve(arguments: &Arguments) {
    let Ok(name) = std::env::var(STEP) else { return };
    let (way, size) = name.split_once("::").expect("this program wrote it");
    let shape = match size.strip_suffix('k').and_then(|kib| kib.parse::<usize>().ok()) {
        Some(kib) => Shape { count: arguments.pages as usize, page: kib << 10 },
        None => Shape { count: 1, page: (arguments.mib as usize) << 20 },
    };
    let measured = match way {
        "host" => host::measure(shape),
        "ipc" => peer::measure("shm", shape),
        _ => peer::measure(way, shape),
    };
    std::process::exit(measured.inspect_err(|error| eprintln!("{error}")).is_err().into())
}

/// The median rate, in GB/s. A round returns how long it took.
fn rate(len: usize, mut round: impl FnMut() -> Result<Duration>) -> Result<f64> {
    round()?;
    let (mut times, started) = (Vec::new(), Instant::now());
    while times.len() < 3 || times.len() < ROUNDS && started.elapsed() < ENOUGH {
        times.push(round()?);
    }
    times.sort();
    Ok(len as f64 / 1e9 / times[times.len() / 2].as_secs_f64())
}

fn timed(work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let started = Instant::now();
    work().map(|()| started.elapsed())
}
