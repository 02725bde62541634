//! The check for real hardware, itself checked on the stand-in.
//!
//! A shell script takes Python's place, with cases that end in each way.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    process::{Command, Stdio},
    time::Instant,
};

use integration_tests::data::eventually;
use tempfile::TempDir;

const PYTHON: &str = r#"#!/bin/sh
row() { echo "row: {\"way\":\"$1\",\"shape\":[9,4096],\"ours\":$2,\"bare\":50,\"goal\":$3}"; }
case $2 in
--*) for name in $CASES; do echo "case: $name"; done ;;
passes*) echo "note: all is well" ;;
fails) echo "a wrong byte" >&2; exit 1 ;;
crashes) kill -KILL $$ ;;
hangs*) trap '' TERM; sleep 100 & echo $$ $! >hanging; echo "it waits here"; wait ;;
is_blind) echo "AssertionError: the control saw no stale bytes: x"; exit 1 ;;
is_fast) row up 45 90; row across 40 80; row staged 1 null ;;
is_too_slow) row down 44.9 90 ;;
esac
"#;
const ROUTES: &str = "device_memory_is_staged_only_where";
const FETCH: &str = "core::tcp::device_pages_are_fetched";

struct Check {
    folder: TempDir,
    command: Command,
}

struct Run {
    status: i32,
    printed: String,
    report: String,
}

/// `cases` are those that "PyTorch" has.
fn check(stand_in: &str, cases: &str, arguments: &str) -> Check {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    fs::create_dir(path("pytorch")).unwrap();
    // The shell writes it: a file that this process had open could be busy in another test's child.
    let mut write = Command::new("sh");
    write.args(["-c", r#"printf %s "$0" >python; touch a.whl pytorch/check.py"#, PYTHON]);
    assert!(write.current_dir(&folder).status().unwrap().success());
    fs::set_permissions(path("python"), fs::Permissions::from_mode(0o755)).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_tensorlane-gpu-check"));
    // In the place of the toolkit's stub: a driver that nothing has started.
    fs::copy(format!("{}/libcuda.so.1", cuda_stand_in::DIRECTORY), path("libcuda.so")).unwrap();
    let libraries = format!("{}:{}", folder.path().display(), cuda_stand_in::DIRECTORY);
    command.env("LD_LIBRARY_PATH", libraries).env("CASES", cases);
    command.env("CUDA_STAND_IN", format!("devices=1,{stand_in}")).env("TMPDIR", folder.path());
    command.args("--mib 4 --pages 24 --files .".split(' ')).args(arguments.split_whitespace());
    if !arguments.contains("--python") {
        command.args(["--python", "./python"]);
    }
    command.current_dir(&folder);
    Check { folder, command }
}

impl Check {
    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.folder.path().join(name)).unwrap_or_default()
    }

    fn run(&mut self) -> Run {
        let output = self.command.output().unwrap();
        let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        Run {
            status: output.status.code().unwrap(),
            printed,
            report: self.read("gpu-check-report.md"),
        }
    }
}

impl Run {
    #[track_caller]
    fn says(&self, statuses: &[i32], texts: &[&str]) {
        assert!(statuses.contains(&self.status), "{}\n{}", self.status, self.printed);
        for text in texts {
            assert!(self.report.contains(text), "{text:?} is not in:\n{}", self.report);
        }
    }
}

/// The stand-in's speeds mean nothing, so it may miss the goals.
const MEASURED: &[i32] = &[0, 4];

fn has_ended(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).map_or(true, |it| it.contains(") Z "))
}

#[test]
fn the_benchmark_has_each_page_size_each_way_and_by_ipc() {
    let run = check("", "", "--only bench").run();
    run.says(
        MEASURED,
        &["13 passed", "there is only one", "| Staged over TCP | 4 MiB in one piece"],
    );
    let pages = [4, 8, 16, 32, 64].map(|kib| format!("24 pages of {kib} KiB"));
    for memory in pages.iter().map(|it| &**it).chain(["4 MiB in one piece"]) {
        let ways = ["Host to GPU", "GPU to host", "IPC", "IPC, source not registered"];
        for (way, goal) in ways.into_iter().zip(["90%: ", "90%: ", "80%: ", " |"]) {
            let row =
                run.printed.lines().find(|it| it.starts_with(&format!("| {way} | {memory} |")));
            assert!(row.is_some_and(|it| it.contains(&format!("% | {goal}"))), "{}", run.printed);
        }
    }
    for (way, memory) in ["Host to GPU", "GPU to host"].iter().cycle().zip(&pages) {
        run.says(MEASURED, &[&format!("| {way}, contiguous on the host | {memory} |")]);
    }
    assert_eq!(run.status == 4, run.report.contains("MISSED"));
}

#[test]
fn it_also_uses_other_allocators_and_the_default_streams() {
    let run = check("", "", &format!("--only {ROUTES}")).run();
    run.says(&[0], &["core::shm::", "core::tcp::", "variants::quic::"]);
    for variant in ["async_memory", "mapped_memory", "legacy_stream", "per_thread_stream"] {
        let names = ["shm", "tcp"].map(|it| format!("variants::{it}_{variant}::{ROUTES}"));
        run.says(&[0], &[&names[0], &names[1]]);
    }
}

#[test]
fn it_fails_where_ipc_does_not_work_and_still_measures_the_rest() {
    let only = format!("--only core::shm::{ROUTES} --only ::4k");
    let run = check("fail:cuIpcOpenMemHandle_v2=201", "", &only).run();
    run.says(&[1], &["1 passed, 2 failed", "did not go by IPC", "| GPU to host |"]);
    assert!(!run.report.contains("| IPC"));
}

#[test]
fn it_goes_on_after_a_failure_a_crash_and_a_hang() {
    let mut check =
        check("", "fails crashes hangs passes", "--only torch --only host::4k --limit 5");
    let run = check.run();
    let steps = ["FAILED: `torch::fails`", "CRASHED: `torch::crashes`", "HUNG: `torch::hangs`"];
    run.says(&[1], &steps);
    run.says(&[1], &["3 passed, 1 failed, 1 crashed, 1 hung", "0 not reached", "| Host to GPU |"]);
    run.says(&[1], &["a wrong byte", "SIGKILL", "it waits here", "all is well"]);
    let hanging = check.read("hanging");
    assert_eq!(hanging.split_whitespace().count(), 2);
    eventually(|| hanging.split_whitespace().all(has_ended));
}

#[test]
fn the_exit_status_is_that_of_the_worst_that_happened() {
    let worst_first = ["fails", "crashes", "hangs", "is_blind", "is_too_slow", "is_fast"];
    for (at, status) in [1, 5, 6, 7, 4, 0].into_iter().enumerate() {
        // Only one of them waits for a hang.
        let cases = worst_first[at..].iter().filter(|it| status == 6 || **it != "hangs");
        let cases = Vec::from_iter(cases.rev().copied()).join(" ");
        let run = check("", &cases, "--only torch --limit 3").run();
        run.says(&[status], &[&format!("with status {status}.")]);
    }
}

#[test]
fn a_goal_is_met_from_its_percentage_on() {
    let run = check("", "is_fast is_too_slow", "--only torch").run();
    let rows = [
        "| up | 9 pages of 4 KiB | 45.0 | 50.0 | 90% | 90%: met |",
        "| down | 9 pages of 4 KiB | 44.9 | 50.0 | 89% | 90%: MISSED |",
        "| across | 9 pages of 4 KiB | 40.0 | 50.0 | 80% | 80%: met |",
        "| staged | 9 pages of 4 KiB | 1.0 | 50.0 | 2% |  |",
        "Goals: 2 met, 1 missed.",
    ];
    run.says(&[4], &rows);
}

#[test]
fn hangs_take_neither_the_benchmarks_time_nor_more_than_the_budget() {
    let (started, arguments) = (Instant::now(), "--only torch --only host::4k --budget 7");
    let run = check("", "hangs hangs_too hangs_as_well", arguments).run();
    assert!(started.elapsed().as_secs() < 7 + 3);
    let left =
        "## Not reached\n\n- `torch::hangs_as_well`\n- `torch::hangs`\n- `torch::hangs_too`\n";
    run.says(&[8], &["0 hung", "| GPU to host |", "Stopped by the budget: torch::hangs\n", left]);
    assert!(run.printed.contains("Not reached: 3 steps"), "{}", run.printed);
}

#[test]
fn time_that_is_left_at_the_end_goes_to_the_steps_that_had_no_turn() {
    let arguments = "--only torch --only host::4k --budget 9";
    let run = check("", "hangs passes", arguments).run();
    run.says(&[8], &["3 passed", "1 not reached"]);
    let at = |name| run.printed.find(name).unwrap();
    assert!(at("bench::host::4k") < at("torch::passes"), "{}", run.printed);
}

#[test]
fn a_run_that_is_killed_leaves_its_report_and_ends_its_step() {
    let mut check = check("", "fails hangs passes", "--only torch --only host::4k");
    let mut process = check.command.stdout(Stdio::null()).spawn().unwrap();
    eventually(|| check.read("hanging").ends_with('\n'));
    process.kill().unwrap();
    process.wait().unwrap();
    let hanging = check.read("hanging");
    let (step, its_child) = hanging.trim().split_once(' ').unwrap();
    eventually(|| has_ended(step));
    let its_child = rustix::process::Pid::from_raw(its_child.parse().unwrap()).unwrap();
    rustix::process::kill_process(its_child, rustix::process::Signal::KILL).unwrap();
    let run = Run { status: 0, printed: String::new(), report: check.read("gpu-check-report.md") };
    let left = "## Not reached\n\n- `torch::passes`\n- `bench::host::4k`\n";
    run.says(&[0], &["UNFINISHED", "running `torch::hangs`", "a wrong byte", left]);
}

#[test]
fn a_test_of_stream_order_counts_only_if_its_control_sees_stale_bytes() {
    let only = format!("--only {FETCH}");
    check("", "", &only).run().says(&[0], &["the control saw stale bytes in 1 of 1"]);
    // Where all streams share one queue, a copy that waits for nothing still comes last.
    let run = check("one_queue=1", "", &only).run();
    run.says(&[7], &["0 passed, 0 failed", &format!("SHOWED NOTHING: `{FETCH}")]);
}

#[test]
fn a_run_that_checks_less_than_it_was_asked_to_does_not_pass() {
    check("", "", "--only no_such_step").run().says(&[8], &["0 passed"]);
    let run = check("", "", "--only torch --only host::4k --python ./none").run();
    run.says(&[8], &["1 passed", "NOT RUN: `torch::setup`", "cannot run ./none"]);
    let mut alone = check("", "passes", "--only torch");
    fs::remove_file(alone.folder.path().join("a.whl")).unwrap();
    alone.run().says(&[8], &["the wheel or the PyTorch script is not in ."]);
}

#[test]
fn only_and_skip_choose_among_the_cases_under_pytorch() {
    let run = check("", "fails passes passes_too", "--only torch::pass --skip _too").run();
    run.says(&[0], &["2 passed", "torch::passes\n"]);
}

#[test]
fn it_says_so_where_there_is_no_gpu_or_no_place_for_the_report() {
    let run = check("devices=0", "", "").run();
    run.says(&[3], &["There is no GPU here"]);
    assert!(run.printed.starts_with("There is no GPU here"), "{}", run.printed);
    let run = check("", "", "--report no/such/folder").run();
    assert!(run.status == 2 && run.printed.contains("cannot write no/such/folder"));
}
