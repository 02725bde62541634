//! The scale workloads of `bench`. Each checks what it moves. Of their figures, only those that are
//! not times are held to anything here.

use crate::command::{json_lines, run, tensorlane};

/// Runs the workloads, and returns a function from a figure's name to its value for each variant.
fn bench(transport: &str, workloads: &[&str]) -> impl Fn(&str) -> Vec<f64> + use<> {
    let mut bench = tensorlane(&["bench", "--json", "--seconds", "0.02", "--transport", transport]);
    let lines = json_lines(&run(bench.args(workloads.iter().flat_map(|it| ["--workload", it]))));
    move |figure| {
        let rows = lines.iter().filter(|line| line["workload"] == figure);
        let values = Vec::from_iter(rows.map(|row| row["value"].as_f64().unwrap()));
        assert!(!values.is_empty(), "there is no {figure}");
        values
    }
}

#[track_caller]
fn assert_all(values: Vec<f64>, range: std::ops::Range<f64>) {
    assert!(values.iter().all(|value| range.contains(value)), "{values:?} are not in {range:?}");
}

#[test]
#[ignore = "slow; scripts/test --long runs it"]
fn ten_times_the_keys_or_members_take_at_most_twelve_times_the_memory() {
    let figures = bench("shm", &["keys", "members"]);
    assert_all(figures("keys_memory"), 2.0..12.0);
    assert_all(figures("members_memory"), 2.0..12.0);
}

#[test]
#[ignore = "slow; scripts/test --long runs it"]
fn among_64_workers_an_idle_peer_takes_no_thread_and_under_a_mebibyte() {
    let figures = bench("shm", &["mesh"]);
    assert_eq!(figures("mesh_threads"), [0.0, 0.0]);
    assert_all(figures("mesh_peer"), 1.0..1024.0);
}

#[test]
#[ignore = "slow; scripts/test --long runs it"]
fn a_publisher_holds_no_copy_for_its_readers() {
    assert_all(bench("tcp", &["readers"])("readers_memory"), 0.0..16.0);
}

#[test]
#[ignore = "slow; scripts/test --long runs it"]
fn many_pages_and_round_trips_under_load_are_timed() {
    let figures = bench("tcp", &["pages", "mixed", "busy"]);
    for figure in ["pages_share", "sparse_share", "mixed_p99", "mixed_bulk", "busy_p50"] {
        assert_all(figures(figure), f64::MIN_POSITIVE..f64::INFINITY);
    }
}
