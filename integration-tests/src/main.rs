//! `tensorlane-conformance`: the kit as a command.

use std::{path::PathBuf, process::ExitCode};

use clap::Parser;
use integration_tests::{Backend, Suite, Verdict, serve, tiers::Group};

/// Checks that a transport keeps every promise of tensorlane.
#[derive(Parser)]
#[command(
    name = "tensorlane-conformance",
    version,
    after_help = "Exit status: 0 passed, 1 failed, 2 wrong usage."
)]
struct Arguments {
    /// The transport to check
    #[arg(long, value_name = "NAME")]
    transport: String,
    /// Load this plugin; repeatable
    #[arg(long = "plugin", value_name = "LIB")]
    plugins: Vec<PathBuf>,
    /// Print one JSON object for each case
    #[arg(long)]
    json: bool,
    /// Which cases to run
    #[arg(long, default_value = "standard")]
    suite: Suite,
    /// Run only the cases whose names contain this
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    only: String,
    /// Divide large sizes and counts by this, for a slow machine
    #[arg(long, value_name = "FACTOR", default_value = "1")]
    shrink: usize,
    /// For `scripts/test`: skip the cases of other groups; repeatable
    #[arg(long = "group", hide = true)]
    groups: Vec<Group>,
}

fn main() -> ExitCode {
    let Arguments { transport, plugins, json, suite, only, shrink, groups } = Arguments::parse();
    let configure = move |builder| {
        // SAFETY: the user has asked for these libraries to be run.
        plugins.iter().fold(builder, |it: tensorlane::Builder, path| unsafe { it.plugin(path) })
    };
    let backend = Backend::new("backend", &transport, configure.clone());
    let backend = backend.suite(suite).only(&only).shrink(shrink);
    let backend = if groups.is_empty() { backend } else { backend.groups(&groups) };
    serve(std::slice::from_ref(&backend));

    let names: Vec<_> = backend.case_names().collect();
    if names.is_empty() {
        eprintln!("tensorlane-conformance: no case's name contains {only:?}");
        return ExitCode::from(2);
    }
    if let Err(error) = configure(tensorlane::worker("probe")).transports([&transport]).start() {
        eprintln!("tensorlane-conformance: {error}");
        return ExitCode::FAILURE;
    }
    let (mut passed, mut failed, mut skipped) = (0, 0, 0);
    for name in names {
        let (count, result, reason) = match backend.check(name) {
            Verdict::Passed => (&mut passed, "passed", None),
            Verdict::Failed(why) => (&mut failed, "failed", Some(why)),
            Verdict::Skipped(why) => (&mut skipped, "skipped", Some(why)),
        };
        *count += 1;
        if json {
            println!(
                "{}",
                serde_json::json!({ "case": name, "transport": transport, "result": result, "reason": reason })
            );
        } else {
            println!("{result:<8} {name}");
            reason.iter().flat_map(|why| why.lines()).for_each(|line| println!("         {line}"));
        }
    }
    if !json {
        println!("{passed} passed, {failed} failed, {skipped} skipped");
    }
    if failed == 0 && passed > 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
