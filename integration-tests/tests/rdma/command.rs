//! The `tensorlane` command, which `TENSORLANE_TEST_COMMAND` names.

use std::{
    env, fs,
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use integration_tests::data::bytes;
use libtest_mimic::Trial;
use serde_json::{Value, json};
use tensorlane::transport::Direction;

use crate::{
    both_ways, guest_trial,
    memory::lock_at_most,
    pair::{MIB, run},
    trial,
};

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![
        trial("doctor_shows_the_ports_or_the_variable_that_is_wrong", || {
            let found = run(tensorlane().args(["doctor", "--transport", "rdma"]));
            assert!(crate::devices().iter().all(|device| found.contains(device)), "{found}");
            let wrong = tensorlane().arg("doctor").env("RDMA_QP_TIMEOUT", "soon").output().unwrap();
            assert!(String::from_utf8_lossy(&wrong.stdout).contains("RDMA_QP_TIMEOUT is wrong"));
        }),
        trial("doctor_says_that_too_little_locked_memory_makes_it_unusable", || {
            let found = run(lock_at_most(64 << 10).arg(tensorlane().get_program()).arg("doctor"));
            let row = found.lines().find(|line| line.contains(" rdma ")).unwrap();
            assert!(row.contains("unusable") && row.contains("limited to 65536"), "{found}");
        }),
        guest_trial("without_the_library_the_command_starts_and_says_so", || {
            let hide = "mount --bind /dev/null /usr/lib/x86_64-linux-gnu/libibverbs.so.1 && exec \"$0\" doctor";
            let mut command = Command::new("unshare");
            command.env_remove("LD_PRELOAD");
            let found =
                run(command.args(["--mount", "sh", "-c", hide]).arg(tensorlane().get_program()));
            assert!(found.contains("cannot load libibverbs"), "{found}");
        }),
    ];
    trials.extend(both_ways("send_and_recv_move_a_safetensors_file", file));
    trials
}

pub fn tensorlane() -> Command {
    Command::new(
        env::var_os("TENSORLANE_TEST_COMMAND").expect("run this through scripts/test-rdma"),
    )
}

fn file(mode: Direction) {
    let folder = tempfile::tempdir().unwrap();
    let (input, output) =
        (folder.path().join("in.safetensors"), folder.path().join("out.safetensors"));
    let header = json!({
        "__metadata__": { "format": "pt" },
        "weight": { "dtype": "F32", "shape": [768, 1024], "data_offsets": [0, 3 * MIB] },
        "bias": { "dtype": "BF16", "shape": [1024], "data_offsets": [3 * MIB, 3 * MIB + 2048] },
    });
    let (header, data) = (header.to_string(), bytes(3 * MIB + 2048, 1).to_vec::<u8>().unwrap());
    let model = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat();
    fs::write(&input, &model).unwrap();

    let [first, second] = crate::devices();
    let mut recv = tensorlane();
    recv.args(["recv", "--transport", "rdma", "-o"]).arg(&output).env("RDMA_DEVICE", second);
    let mut receiver = recv.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(receiver.stdout.take().unwrap()).lines();
    let address = lines.next().unwrap().unwrap().replace("listening on ", "");
    let mut send = tensorlane();
    send.args(["send", "--json", "--transport", "rdma", "--to", &address]).arg(&input);
    send.env("TENSORLANE_RDMA_MODE", format!("{mode:?}")).env("RDMA_DEVICE", first);
    let sent = send.output().unwrap();
    if !sent.status.success() {
        receiver.kill().unwrap();
    }
    assert!(receiver.wait().unwrap().success(), "{}", String::from_utf8_lossy(&sent.stderr));
    assert_eq!(serde_json::from_slice::<Value>(&sent.stdout).unwrap()["transport"], "rdma");
    assert!(fs::read(output).unwrap() == model);
}
