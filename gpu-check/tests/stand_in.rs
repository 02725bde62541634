//! The check for real hardware, itself checked on the stand-in.

use std::process::Command;

fn gpu_check(stand_in: &str, only: &str) -> (Option<i32>, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tensorlane-gpu-check"));
    command.env("LD_LIBRARY_PATH", cuda_stand_in::DIRECTORY).env("CUDA_STAND_IN", stand_in);
    let output = command.args(["--only", only, "--mib", "4"]).output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

const ROUTES: &str = "shm::device_memory_is_staged_only_where";

#[test]
fn it_runs_the_tests_and_then_the_benchmark() {
    let (status, printed) = gpu_check("devices=1", ROUTES);
    // The stand-in's speeds mean nothing, so it may miss the goals.
    assert_eq!(status, Some(if printed.contains("BELOW the goal") { 4 } else { 0 }), "{printed}");
    for line in
        ["1 passed, 0 failed", "there is only one", "GPU to pinned host", "by IPC", "over TCP"]
    {
        assert!(printed.contains(line), "{printed}");
    }
}

#[test]
fn it_also_uses_other_allocators_and_the_default_streams() {
    let case = "::device_memory_is_staged_only_where";
    let (_, printed) = gpu_check("devices=1", case);
    for variant in ["async_memory", "mapped_memory", "legacy_stream", "per_thread_stream"] {
        for transport in ["shm", "tcp"] {
            assert!(printed.contains(&format!("ok      {transport}_{variant}{case}")), "{printed}");
        }
    }
}

#[test]
fn it_fails_where_ipc_does_not_work_and_where_no_test_ran() {
    for (stand_in, only, words) in [
        ("fail:cuIpcOpenMemHandle_v2=201", ROUTES, "0 passed, 1 failed"),
        ("", "no such test", "0 passed"),
    ] {
        let (status, printed) = gpu_check(stand_in, only);
        assert!(status == Some(1) && printed.contains(words), "{printed}");
    }
}

#[test]
fn it_says_so_where_there_is_no_gpu() {
    let (status, printed) = gpu_check("devices=0", "");
    assert!(status == Some(3) && printed.starts_with("There is no GPU here"), "{printed}");
}
