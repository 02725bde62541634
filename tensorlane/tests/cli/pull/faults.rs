//! Interruptions, and files that change under a pull.

use std::{
    fs::{self, File},
    os::unix::fs::{FileExt, PermissionsExt},
    path::Path,
    process::{Child, Command},
    time::{Duration, Instant},
};

use super::{Folders, MIB, gate::Gate, moved, noise, partials, pull, serve, tree, write};
use crate::command::{assert_fails, json_lines, run, tensorlane};

const LEN: usize = 32 * MIB;

fn kill(mut child: Child) {
    child.kill().and_then(|()| child.wait()).unwrap();
}

/// Kills a pull once so many bytes have gone to it.
fn interrupt(folders: &Folders, after: usize) {
    kill(Gate::new(&serve(&folders.from), after).hold(&folders.to));
}

#[track_caller]
fn eventually(condition: impl Fn() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < Duration::from_secs(60));
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn a_pull_that_is_killed_at_80_percent_moves_under_30_again_even_from_a_new_server() {
    let (shards, small) = (Folders::with_model(LEN), Folders::new());
    (0..1024).for_each(|it| write(small.from.join(it.to_string()), noise(LEN / 1024, it)));
    for folders in [shards, small] {
        interrupt(&folders, LEN * 8 / 10);
        let (source, left) = (tree(&folders.from), tree(&folders.to));
        assert!(left.iter().all(|(name, digest)| source.get(name).is_none_or(|it| it == digest)));
        assert!(source.keys().any(|name| !left.contains_key(name)));

        let server = serve(&folders.from);
        let gate = Gate::new(&server, usize::MAX);
        moved(&mut gate.pull(&folders.to));
        assert!((LEN / 10..LEN * 3 / 10).contains(&gate.passed()), "{}", gate.passed());
        folders.assert_copied();
    }
}

#[test]
fn what_an_interrupted_pull_has_left_is_checked_before_it_is_used() {
    let folders = Folders::with_model(LEN);
    interrupt(&folders, LEN * 3 / 4);
    let partial = partials(&folders.to).into_iter().max_by_key(|it| it.metadata().unwrap().len());
    let partial = File::options().write(true).open(partial.unwrap()).unwrap();
    partial.write_all_at(&[0; 4096], MIB as u64).unwrap();
    partial.write_all_at(b"past the end", LEN as u64).unwrap();
    assert!(folders.copy() < LEN / 2);
}

#[test]
fn a_pull_of_another_version_takes_nothing_wrong_from_the_first_and_clears_it_away() {
    let folders = Folders::with_model(LEN);
    fs::rename(folders.from.join("model-2.safetensors"), folders.from.join("dropped")).unwrap();
    interrupt(&folders, LEN / 2);
    assert_fails(&run(tensorlane(&["serve"]).arg(&folders.to)), 1, &["has not finished"]);
    fs::remove_file(folders.from.join("dropped")).unwrap();
    folders.write_model(LEN / 2, 1);
    folders.copy();
}

#[test]
fn the_old_version_stays_whole_until_all_of_the_new_one_is_there() {
    let folders = Folders::with_model(LEN);
    folders.copy();
    let old = tree(&folders.to);
    folders.write_model(LEN, 1);
    let mut server = serve(&folders.from);
    let gate = Gate::new(&server, LEN * 3 / 4);
    let held = gate.hold(&folders.to);
    server.kill();
    gate.open();
    assert_fails(&held.wait_with_output().unwrap(), 1, &["peer serve", "resumes"]);
    let left = tree(&folders.to);
    assert!(old.iter().all(|(name, digest)| left[name] == *digest));
    assert!(folders.copy() < LEN / 2);
}

#[test]
fn a_new_file_appears_once_it_is_whole() {
    let folders = Folders::with_model(LEN);
    let server = serve(&folders.from);
    let held = Gate::new(&server, LEN / 2).hold(&folders.to);
    eventually(|| folders.to.join("model-1.safetensors").exists());
    assert!(!folders.to.join("model-2.safetensors").exists());
    kill(held);
}

#[test]
fn a_source_that_changes_fails_the_pull_by_name_and_costs_no_old_file() {
    fn overwrite(path: &Path, offset: usize) {
        let file = File::options().write(true).open(path).unwrap();
        let time = file.metadata().unwrap().modified().unwrap();
        file.write_all_at(b"changed", offset as u64).unwrap();
        file.set_modified(time).unwrap();
    }
    type Change = fn(&Path);
    let changes: [(&str, Change); 7] = [
        ("model-2.safetensors", |it| overwrite(it, 0)),
        ("model-2.safetensors", |it| overwrite(it, 6 * MIB - 7)),
        ("model-2.safetensors", |it| write(it, "short")),
        ("model-2.safetensors", |it| fs::remove_file(it).unwrap()),
        ("model-2.safetensors", |it| fs::rename(it.with_file_name("../other"), it).unwrap()),
        // These two are not read again.
        ("config.json", |it| overwrite(it, 0)),
        ("model-3.safetensors", |it| write(it, "late")),
    ];
    for (name, change) in changes {
        let folders = Folders::with_model(8 * MIB);
        write(folders.root.path().join("other"), noise(6 * MIB, 9));
        folders.copy();
        let old = tree(&folders.to);
        folders.write_model(8 * MIB, 1);
        let server = serve(&folders.from);
        let gate = Gate::new(&server, 3 * MIB);
        let held = gate.hold(&folders.to);
        change(&folders.from.join(name));
        gate.open();
        let causes = ["the source has changed", name, "start `serve` again"];
        assert_fails(&held.wait_with_output().unwrap(), 1, &causes);
        assert_fails(&run(&mut pull(&server.address, &folders.to)), 1, &causes);
        let left = tree(&folders.to);
        assert!(old.iter().all(|(name, digest)| left[name] == *digest));
    }
}

#[test]
fn a_name_in_the_servers_error_stays_text() {
    let folders = Folders::new();
    let server = serve(&folders.from);
    write(folders.from.join("a\x1b[2J\nb"), "");
    assert_fails(&run(&mut pull(&server.address, &folders.to)), 1, &["a\\u001b[2J\\nb was added"]);
}

#[test]
fn a_second_pull_to_the_same_place_is_refused_and_spoils_nothing() {
    let folders = Folders::with_model(LEN);
    let shard = folders.from.join("model-2.safetensors");
    for (from, to) in [(&folders.from, &folders.to), (&shard, &folders.root.path().join("one"))] {
        let server = serve(from);
        let gate = Gate::new(&server, LEN / 2);
        let held = gate.hold(to);
        assert_fails(&run(&mut pull(&server.address, to)), 1, &["another pull is writing"]);
        gate.open();
        json_lines(&held.wait_with_output().unwrap());
        assert_eq!(moved(&mut pull(&server.address, to)), 0);
    }
}

#[test]
fn a_partial_file_that_is_removed_in_mid_pull_never_appears() {
    let folders = Folders::with_model(LEN);
    let server = serve(&folders.from);
    let gate = Gate::new(&server, LEN / 2);
    let held = gate.hold(&folders.to);
    partials(&folders.to).into_iter().for_each(|it| _ = fs::remove_file(it));
    gate.open();
    assert_fails(&held.wait_with_output().unwrap(), 1, &["something else has changed"]);
    assert!(!folders.to.join("model-2.safetensors").exists());
    folders.copy();
}

#[test]
fn what_the_user_saves_in_mid_pull_is_not_replaced() {
    for has_old_version in [false, true] {
        let folders = Folders::with_model(8 * MIB);
        if has_old_version {
            folders.copy();
            folders.write_model(8 * MIB, 1);
        }
        let (server, ours) = (serve(&folders.from), folders.to.join("model-2.safetensors"));
        let gate = Gate::new(&server, 6 * MIB);
        let held = gate.hold(&folders.to);
        write(&ours, "ours");
        gate.open();
        assert_fails(&held.wait_with_output().unwrap(), 1, &["something else", "model-2"]);
        assert_eq!(fs::read(ours).unwrap(), b"ours");
        let config = fs::read_to_string(folders.to.join("config.json"));
        assert!(!has_old_version || config.unwrap().contains('0'));
    }
}

#[test]
fn a_resumed_file_is_no_more_open_than_its_source_is_now() {
    let (folders, name) = (Folders::with_model(8 * MIB), "model-2.safetensors");
    interrupt(&folders, 6 * MIB);
    fs::set_permissions(folders.from.join(name), PermissionsExt::from_mode(0o700)).unwrap();
    assert!(folders.copy() < 4 * MIB);
    assert_eq!(folders.to.join(name).metadata().unwrap().permissions().mode() & 0o777, 0o700);
}

#[test]
fn a_file_over_the_limit_of_the_process_fails_by_name() {
    let folders = Folders::with_model(32 * MIB);
    let server = serve(&folders.from);
    let (pull, mut limited) = (pull(&server.address, &folders.to), Command::new("prlimit"));
    limited.arg(format!("--fsize={}", 16 * MIB)).arg(pull.get_program()).args(pull.get_args());
    assert_fails(&run(limited.env_remove("TENSORLANE_SECRET")), 1, &["model-2", "too large"]);
}

#[test]
fn a_relay_that_is_killed_or_whose_copy_is_damaged_spoils_no_other_pull() {
    for is_killed in [false, true] {
        let folders = Folders::with_model(LEN);
        let (server, relayed) = (serve(&folders.from), folders.root.path().join("relayed"));
        let gate = Gate::new(&server, LEN / 2);
        let mut relay = gate.hold(&relayed);
        eventually(|| relayed.join("model-1.safetensors").exists());
        if !is_killed {
            write(relayed.join("model-1.safetensors"), noise(LEN / 4, 9));
        }
        let second = pull(&server.address, &folders.to).spawn().unwrap();
        if is_killed {
            eventually(|| folders.to.join("config.json").exists());
            relay.kill().unwrap();
        }
        let report = &json_lines(&second.wait_with_output().unwrap())[0];
        assert!(report["relayed"].as_u64().unwrap() > 0, "{report}");
        folders.assert_copied();
        kill(relay);
    }
}

#[test]
fn memory_does_not_grow_with_the_model() {
    let peak = |process: u32| {
        let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
        let line = status.split("VmHWM:").nth(1).unwrap();
        line.split_whitespace().next().unwrap().parse::<usize>().unwrap() << 10
    };
    let folders = Folders::new();
    File::create(folders.from.join("sparse")).unwrap().set_len(2 << 30).unwrap();
    let server = serve(&folders.from);
    let held = Gate::new(&server, 256 * MIB).hold(&folders.to);
    let peaks = [held.id(), server.id()].map(peak);
    kill(held);
    assert!(peaks.iter().all(|it| *it < 100 * MIB), "{peaks:?}");
}
