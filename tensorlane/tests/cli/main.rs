//! The command, as a user runs it.

#![cfg(all(feature = "cli", feature = "shm", feature = "tls", feature = "quic"))]

mod command;
mod hosts;
mod output;
mod pull;
mod scale;

use std::{
    ffi::OsStr,
    fs,
    io::Write,
    os::unix::ffi::OsStrExt,
    process::{Command, Stdio},
};

use self::command::{Listener, Scratch, assert_fails, json_lines, model, run, tensorlane};

/// The transports that work on a host with no RDMA device, best first.
const USABLE: &[&str] =
    if cfg!(feature = "ucx") { &["shm", "ucx", "tcp", "quic"] } else { &["shm", "tcp", "quic"] };

#[test]
fn a_model_arrives_the_same_to_the_byte_over_every_transport() {
    let scratch = Scratch::new(&model(20 << 20));
    let choices: [(&[&str], _); 5] = [
        (&[], "shm"),
        (&["--transport", "tcp"], "tcp"),
        (&["--transport", "tcp", "--encrypt"], "tcp"),
        (&["--transport", "quic", "--transport", "tcp"], "quic"),
        (&["--transport", "shm", "--encrypt"], "shm"),
    ];
    for (options, transport) in choices {
        fs::write(&scratch.output, "an older file").unwrap();
        let receiver = Listener::start(scratch.recv().arg("--json"));
        let sent = run(scratch.send(&receiver).arg("--json").args(options));
        for result in [json_lines(&sent), json_lines(&receiver.finish())] {
            assert_eq!(
                (&result[0]["transport"], &result[0]["tensors"]),
                (&transport.into(), &5.into())
            );
        }
        scratch.assert_copied();
    }
}

#[test]
fn a_file_with_no_tensors_and_a_pipe_work() {
    for bytes in [[&2u64.to_le_bytes()[..], b"{}"].concat(), model(100)] {
        let scratch = Scratch::new(&bytes);
        let receiver = Listener::start(&mut scratch.recv());
        let mut send = tensorlane(&["send", "/dev/stdin", "--to", &receiver.address]);
        let mut sender = send.stdin(Stdio::piped()).spawn().unwrap();
        sender.stdin.take().unwrap().write_all(&bytes).unwrap();
        assert!(sender.wait().unwrap().success() && receiver.finish().status.success());
        scratch.assert_copied();
    }
}

#[test]
fn a_bad_file_is_refused_by_name_and_the_receiver_still_takes_a_good_one() {
    let (good, scratch) = (model(1000), Scratch::new(b""));
    let receiver = Listener::start(&mut scratch.recv());
    let with_header =
        |json: &str| [&(json.len() as u64).to_le_bytes()[..], json.as_bytes(), &[0; 4]].concat();
    let entry = |dtype, start, end| {
        format!(r#"{{"dtype":"{dtype}","shape":[4],"data_offsets":[{start},{end}]}}"#)
    };
    for (bytes, cause) in [
        (Vec::new(), "truncated"),
        (good[..40].to_vec(), "truncated"),
        (good[..good.len() - 1].to_vec(), "truncated"),
        ([&good[..], b"\n"].concat(), "follow its last tensor"),
        (b"version https://git-lfs".to_vec(), "Git LFS"),
        (b"\x93NUMPY\x01\0v\0{'descr'".to_vec(), "NumPy"),
        (
            with_header(&format!(r#"{{"a":{},"b":{}}}"#, entry("U8", 0, 4), entry("U8", 2, 6))),
            "invalid offset",
        ),
        (with_header(&format!(r#"{{"a":{}}}"#, entry("F32", 0, 4))), "header is invalid"),
        (with_header(&format!(r#"{{"a":{}}}"#, entry("F7", 0, 4))), "F7"),
    ] {
        fs::write(&scratch.input, bytes).unwrap();
        assert_fails(&run(&mut scratch.send(&receiver)), 1, &["in.safetensors", cause]);
    }
    fs::write(&scratch.input, good).unwrap();
    assert!(
        run(&mut scratch.send(&receiver)).status.success() && receiver.finish().status.success()
    );
    scratch.assert_copied();
}

#[test]
fn a_wrong_secret_is_refused_and_the_right_one_still_works() {
    let scratch = Scratch::new(&model(1000));
    let receiver =
        Listener::start(scratch.recv().env("TENSORLANE_SECRET", "sixteen or more bytes"));
    assert_fails(
        &run(scratch.send(&receiver).env("TENSORLANE_SECRET", "another long secret")),
        1,
        &["different secrets"],
    );
    assert_fails(&run(&mut scratch.send(&receiver)), 1, &["Unauthenticated", "has none"]);
    // As Notepad saves it.
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "\u{feff}sixteen or more bytes\r\n").unwrap();
    assert!(run(scratch.send(&receiver).arg("--secret-file").arg(file.path())).status.success());
    assert!(receiver.finish().status.success());
    scratch.assert_copied();
}

#[test]
fn a_secret_is_the_same_in_a_file_in_the_variable_and_in_a_program() {
    const SECRET: &str = "sixteen or more bytes";
    let as_powershell_saves_it = format!("\u{feff}{SECRET}\r\n");
    let utf16 = Vec::from_iter(as_powershell_saves_it.encode_utf16().flat_map(u16::to_le_bytes));
    let binary = b" \x80 sixteen bytes or more\n";
    let file = tempfile::NamedTempFile::new().unwrap();
    for (given, saved) in [(format!("{SECRET}\n").as_bytes(), &utf16[..]), (binary, binary)] {
        let worker = tensorlane::worker("w").secret(given).start().unwrap();
        let doctor = || tensorlane(&["doctor", "--transport", "tcp", "--to", worker.address()]);
        assert!(run(doctor().env("TENSORLANE_SECRET", OsStr::from_bytes(given))).status.success());
        fs::write(&file, saved).unwrap();
        // The file goes before the variable, which is then not even checked.
        let mut with_file = doctor();
        with_file.arg("--secret-file").arg(file.path()).env("TENSORLANE_SECRET", "short");
        assert!(run(&mut with_file).status.success());
        assert_fails(&run(doctor().env("TENSORLANE_SECRET", "")), 1, &["has none"]);
    }
}

#[test]
fn a_bad_secret_is_refused_with_where_it_came_from_even_if_insecure() {
    let scratch = Scratch::new(b"fifteen bytes..\n");
    let mut recv = scratch.recv();
    recv.arg("--insecure").env("TENSORLANE_SECRET", " \n");
    assert_fails(&run(&mut recv), 2, &["TENSORLANE_SECRET", "0 bytes"]);
    assert_fails(&run(recv.arg("--secret-file").arg(&scratch.input)), 2, &["in.safe", "15 bytes"]);
}

#[test]
fn a_set_user_id_program_takes_no_secret_and_no_library_from_its_environment() {
    let folder = tempfile::tempdir().unwrap();
    let source =
        concat!(env!("CARGO_MANIFEST_DIR"), "/../integration-tests/tests/plugins/privileged.c");
    let (library, mut cc) = (folder.path().join("privileged.so"), Command::new("cc"));
    assert!(cc.args(["-shared", "-fPIC", source, "-o"]).arg(&library).status().unwrap().success());
    let doctor = |options: &[&str]| {
        let mut doctor = tensorlane(&[&["doctor", "--json"], options].concat());
        doctor.env("TENSORLANE_SECRET", "short").env("TENSORLANE_UCX_LIBRARY", "/missing.so");
        let lines = json_lines(&run(doctor.env("LD_PRELOAD", &library)));
        lines.into_iter().find(|line| line["transport"] == "ucx").unwrap()
    };
    let unasked = doctor(&[]);
    if cfg!(feature = "ucx") {
        assert!(unasked["detail"].as_str().unwrap().contains("set-user-ID"), "{unasked}");
        assert_eq!(doctor(&["--transport", "ucx"])["usable"], true);
    }
}

#[test]
fn bench_shares_its_secret_and_its_choice_of_ucx_with_its_second_process() {
    let scratch = Scratch::new(b"sixteen or more bytes\n");
    let transport = if cfg!(feature = "ucx") { "ucx" } else { "tcp" };
    for from_file in [false, true] {
        let mut bench =
            tensorlane(&["bench", "--json", "--seconds", "0.01", "--workload", "pingpong"]);
        bench.args(["--transport", transport]).env("UCX_TLS", "tcp");
        bench.env("TENSORLANE_SECRET", "another long secret");
        if from_file {
            bench.arg("--secret-file").arg(&scratch.input);
        }
        let row = json_lines(&run(&mut bench)).remove(0);
        assert!(row["transport"] == transport && row["value"].is_f64(), "{row}");
    }
}

#[test]
fn when_either_side_fails_midway_the_other_does_too_and_the_old_file_stays() {
    for ending in ["kill the sender", "kill the receiver", "cut the input short"] {
        let (bytes, scratch) = (model(64 << 20), Scratch::new(b""));
        fs::write(&scratch.output, "an older file").unwrap();
        let mut receiver = Listener::start(&mut scratch.recv());
        let mut send = tensorlane(&["send", "/dev/stdin", "--to", &receiver.address]);
        let mut sender = send.stdin(Stdio::piped()).spawn().unwrap();
        // More than the sender buffers, so the receiver is writing by the time this returns.
        let mut input = sender.stdin.take().unwrap();
        input.write_all(&bytes[..50 << 20]).unwrap();
        match ending {
            "kill the sender" => sender.kill().unwrap(),
            "kill the receiver" => {
                receiver.kill();
                let _ = input.write_all(&bytes[50 << 20..]);
            }
            _ => {}
        }
        drop(input);
        let (sent, received) = (sender.wait_with_output().unwrap(), receiver.finish());
        match ending {
            "kill the sender" => assert_fails(&received, 1, &["Unavailable", "peer send-"]),
            "kill the receiver" => assert_fails(&sent, 1, &["Unavailable", "peer recv"]),
            _ => [sent, received].iter().for_each(|side| assert_fails(side, 1, &["truncated"])),
        }
        assert_eq!(fs::read(&scratch.output).unwrap(), b"an older file");
        assert_eq!(scratch.files(), 2);
    }
}

#[test]
fn wrong_usage_exits_with_2_and_other_failures_with_1() {
    let scratch = Scratch::new(&model(8));
    let receiver = Listener::start(&mut scratch.recv());
    let free =
        std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let (input, output) = (scratch.input.to_str().unwrap(), scratch.output.to_str().unwrap());
    let cases: [(&[&str], _, &[&str]); 12] = [
        (&["send", input], 2, &["--to"]),
        (&["send", input, "--to", "nowhere"], 2, &["HOST:PORT"]),
        (
            &["send", input, "--to", &free, "--transport", "pigeon"],
            2,
            &["pigeon", &USABLE.join(", ")],
        ),
        (&["recv", "-o", output, "--listen", "0.0.0.0:0"], 2, &["TENSORLANE_SECRET", "--insecure"]),
        (&["bench", "--workload", "nothing"], 2, &["pingpong"]),
        (&["bench", "--workload", "mapped", "--transport", "tcp"], 2, &["needs the shm"]),
        (
            &["send", "missing.safetensors", "--to", &free],
            1,
            &["missing.safetensors", "No such file"],
        ),
        (&["send", input, "--to", &free, "--connect-limit", "0.2"], 1, &[&free, "refused"]),
        (&["recv", "-o", output, "--listen", &receiver.address], 1, &[&receiver.address, "in use"]),
        (&["recv", "-o", "/no/such/folder/out"], 1, &["/no/such/folder/out"]),
        (&["doctor", "--plugin", "missing.so"], 1, &["plugin missing.so", "No such file"]),
        (&["recv", "-o", "."], 1, &["not a regular file"]),
    ];
    cases.iter().for_each(|(arguments, status, causes)| {
        assert_fails(&run(&mut tensorlane(arguments)), *status, causes)
    });
}

#[test]
fn doctor_lists_what_works_and_explains_a_route() {
    let scratch = Scratch::new(&model(8));
    let receiver =
        Listener::start(scratch.recv().args(["--transport", "tcp", "--transport", "quic"]));
    let lines = json_lines(&run(&mut tensorlane(&["doctor", "--json", "--to", &receiver.address])));
    let usable = lines.iter().filter(|line| line["kind"] == "transport" && line["usable"] == true);
    assert!(usable.map(|line| line["transport"].as_str().unwrap()).eq(USABLE.iter().copied()));
    let route = lines.last().unwrap();
    assert_eq!(
        (&route["transport"], &route["rejected"]["quic"]),
        (&"tcp".into(), &"tcp comes before it".into())
    );
    assert!(route["rejected"]["shm"].as_str().unwrap().contains("not among the chosen"));
    // Its visit does not use up the receiver.
    assert!(run(&mut scratch.send(&receiver)).status.success());
}

#[test]
fn bench_prints_each_transport_beside_its_baselines() {
    let scratch = Scratch::new(&model(1 << 20));
    let mut bench = tensorlane(&[
        "bench",
        "--json",
        "--seconds",
        "0.01",
        "--model",
        scratch.input.to_str().unwrap(),
    ]);
    let lines = json_lines(&run(
        bench.args(["pingpong", "weights", "kvcache"].iter().flat_map(|it| ["--workload", it]))
    ));
    for workload in ["pingpong_p50", "pingpong_p99", "weights", "kvcache"] {
        let rows: Vec<_> = lines.iter().filter(|line| line["workload"] == workload).collect();
        assert!(
            rows.iter().map(|row| row["transport"].as_str().unwrap()).eq([
                &["shm"],
                USABLE,
                &["socket", "quinn"]
            ]
            .concat())
        );
        assert!(
            rows[..=USABLE.len()]
                .iter()
                .all(|row| row["speed_against"]["socket"].as_f64().unwrap() > 0.0)
        );
    }
}

#[test]
#[cfg(feature = "ucx")]
fn a_model_moves_over_the_ucx_transports_that_the_user_allows() {
    let scratch = Scratch::new(&model(20 << 20));
    for (tls, picked) in [("posix,cma", "cma/memory"), ("tcp", "tcp/lo")] {
        let options = ["--json", "--transport", "ucx"];
        let receiver = Listener::start(scratch.recv().args(options).env("UCX_TLS", tls));
        let mut doctor = tensorlane(&["doctor", "--to", &receiver.address]);
        let route = json_lines(&run(doctor.args(options).env("UCX_TLS", tls))).pop().unwrap();
        assert!(route["detail"].as_str().unwrap().contains(picked), "{route}");
        let sent = json_lines(&run(scratch.send(&receiver).args(options).env("UCX_TLS", tls)));
        assert!(sent[0]["transport"] == "ucx" && receiver.finish().status.success());
        scratch.assert_copied();
        fs::remove_file(&scratch.output).unwrap();
    }
}

#[test]
#[cfg(feature = "ucx")]
fn only_the_user_of_a_command_can_ask_for_the_tcp_of_ucx() {
    let scratch = Scratch::new(&model(8));
    let receiver = Listener::start(scratch.recv().env("UCX_TLS", "tcp"));
    let sent = run(scratch.send(&receiver).args(["--transport", "ucx"]));
    assert_fails(&sent, 1, &["at the peer", "only where `ucx` is named"]);

    let mut bench = tensorlane(&["bench", "--json", "--seconds", "0.01", "--workload", "pingpong"]);
    let rows = json_lines(&run(bench.env("UCX_TLS", "tcp")));
    assert!(!rows.is_empty() && rows.iter().all(|row| row["transport"] != "ucx"), "{rows:?}");

    for (options, has_tcp) in [(&[][..], false), (&["--transport", "ucx"], true)] {
        let lines = json_lines(&run(tensorlane(&["doctor", "--json"]).args(options)));
        let found = lines.iter().find(|line| line["transport"] == "ucx").unwrap();
        assert_eq!(found["detail"].as_str().unwrap().contains("tcp/lo"), has_tcp, "{found}");
    }
}

#[test]
#[cfg(feature = "ucx")]
fn an_unusable_ucx_has_a_reason_and_a_fix_and_the_next_transport_takes_over() {
    for (variable, value, cause, fix) in [
        ("TENSORLANE_UCX_LIBRARY", "/missing/libucp.so.0", "No such file", "install UCX"),
        ("TENSORLANE_UCX_LIBRARY", "libm.so.6", "undefined symbol", "install UCX"),
        ("UCX_TLS", "pigeon", "'pigeon' is not available", "UCX_TLS"),
        ("UCX_TLS", "self,cma", "cannot send messages", "UCX_TLS"),
        ("UCX_MAX_RNDV_RAILS", "many", "MAX_RNDV_RAILS", "UCX_"),
    ] {
        let lines = json_lines(&run(tensorlane(&["doctor", "--json"]).env(variable, value)));
        let found = lines.iter().find(|line| line["transport"] == "ucx").unwrap();
        let has = |field: &str, text| found[field].as_str().unwrap().contains(text);
        assert!(found["usable"] == false && has("detail", cause) && has("fix", fix), "{found}");

        let scratch = Scratch::new(&model(1000));
        let receiver = Listener::start(scratch.recv().env(variable, value));
        let mut send = scratch.send(&receiver);
        send.args(["--json", "--transport", "ucx"]);
        assert_fails(&run(&mut send), 1, &["at the peer", cause]);
        assert_eq!(json_lines(&run(send.args(["--transport", "tcp"])))[0]["transport"], "tcp");
        assert_fails(&run(send.env(variable, value)), 1, &["is unavailable", cause]);
    }
}
