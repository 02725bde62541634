//! What arrives, and what need not move.

use std::{
    ffi::OsStr,
    fs::{self, File, Permissions},
    os::unix::{
        ffi::OsStrExt,
        fs::{FileExt, MetadataExt, PermissionsExt, symlink},
    },
    path::Path,
};

use super::{Folders, MIB, moved, noise, pull, serve, tree, write};
use crate::{
    USABLE,
    command::{Listener, assert_fails, json_lines, run, tensorlane},
};

fn change(path: &Path, offset: usize) {
    File::options()
        .write(true)
        .open(path)
        .unwrap()
        .write_all_at(b"changed", offset as u64)
        .unwrap();
}

fn inode(path: &Path) -> u64 {
    fs::symlink_metadata(path).unwrap().ino()
}

#[test]
fn a_folder_of_any_sizes_and_names_arrives_over_every_transport() {
    let folders = Folders::new();
    for edge in [1, 64 << 10, 256 << 10, 4 * MIB] {
        for len in [edge - 1, edge, edge + 1] {
            write(folders.from.join(format!("sizes/{len}")), noise(len, len as u64));
        }
    }
    (0..600).for_each(|it| write(folders.from.join(format!("a/b/{it}")), noise(it * 7, 0)));
    let long = "n".repeat(255);
    for name in [".hidden", "-", "a b\n\x1b[2J", "é\\", "..x", &long].map(str::as_bytes) {
        write(folders.from.join(OsStr::from_bytes(name)), name);
    }
    write(folders.from.join(OsStr::from_bytes(b"\xff/\xfe")), "not UTF-8");
    fs::create_dir_all(folders.from.join("empty/too")).unwrap();
    for transport in USABLE {
        let choice = ["--transport", transport];
        let server = Listener::start(tensorlane(&["serve"]).arg(&folders.from).args(choice));
        let report = &json_lines(&run(pull(&server.address, &folders.to).args(choice)))[0];
        assert_eq!((&report["transport"], &report["files"]), (&(*transport).into(), &619.into()));
        assert_eq!(report["moved"], report["bytes"]);
        folders.assert_copied();
        fs::remove_dir_all(&folders.to).unwrap();
    }
}

#[test]
fn an_empty_folder_arrives_and_so_does_one_of_empty_files() {
    let folders = Folders::new();
    assert_eq!((folders.copy(), folders.to.is_dir()), (0, true));
    write(folders.from.join("empty"), "");
    folders.copy();
    write(folders.to.join("empty"), "no longer");
    folders.copy();
}

#[test]
fn one_file_goes_to_the_path_or_into_the_folder_that_is_named() {
    let (folders, bytes) = (Folders::new(), noise(MIB + 1, 0));
    write(folders.from.join("blob"), &bytes);
    symlink("blob", folders.from.join("model.gguf")).unwrap();
    let server = serve(&folders.from.join("model.gguf"));
    fs::create_dir(&folders.to).unwrap();
    let cases = [(".", "model.gguf"), ("a.gguf", "a.gguf"), ("b/", "b/model.gguf"), ("c/d", "c/d")];
    for (named, lands) in cases {
        moved(pull(&server.address, named.as_ref()).current_dir(&folders.to));
        assert!(fs::read(folders.to.join(lands)).unwrap() == bytes, "{named}");
    }
    assert_eq!(tree(&folders.to).len(), 6);
}

#[test]
fn a_snapshot_in_a_hugging_face_cache_arrives_as_files_and_a_whole_cache_as_a_cache() {
    let folders = Folders::new();
    let snapshot = folders.from.join("snapshots/abc");
    write(folders.from.join("blobs/1"), noise(MIB, 0));
    write(folders.from.join("blobs/2"), "{}");
    write(folders.from.join("refs/main"), "abc");
    fs::create_dir_all(snapshot.join("onnx")).unwrap();
    symlink("../../blobs/1", snapshot.join("model.safetensors")).unwrap();
    symlink("../../../blobs/2", snapshot.join("onnx/config.json")).unwrap();
    symlink(folders.from.join("blobs/2"), snapshot.join("absolute.json")).unwrap();

    let plain = folders.root.path().join("plain");
    moved(&mut pull(&serve(&snapshot).address, &plain));
    assert_eq!(tree(&plain), tree(&snapshot));
    assert!(tree(&plain).keys().all(|it| !plain.join(it).is_symlink()));

    assert_eq!([folders.copy(), folders.copy()], [MIB + 5, 0]);
    let target = |name| fs::read_link(folders.to.join("snapshots/abc").join(name)).unwrap();
    assert_eq!(target("absolute.json"), Path::new("../../blobs/2"));
    assert_eq!(target("onnx/config.json"), Path::new("../../../blobs/2"));
}

#[test]
fn a_link_that_becomes_a_file_keeps_its_bytes_though_its_target_changes() {
    let folders = Folders::new();
    write(folders.from.join("latest"), noise(MIB, 0));
    symlink("latest", folders.from.join("best")).unwrap();
    folders.copy();
    fs::rename(folders.from.join("latest"), folders.from.join("best")).unwrap();
    write(folders.from.join("latest"), noise(MIB, 1));
    assert_eq!(folders.copy(), MIB);
}

#[test]
fn links_in_the_destination_give_their_bytes_to_files() {
    let folders = Folders::new();
    write(folders.root.path().join("outside"), noise(MIB, 0));
    write(folders.from.join("a"), noise(MIB, 0));
    write(folders.from.join("b"), noise(MIB, 1));
    fs::create_dir(&folders.to).unwrap();
    symlink("b", folders.to.join("a")).unwrap();
    symlink("../outside", folders.to.join("b")).unwrap();
    assert_eq!(folders.copy(), MIB);
    assert!(!folders.to.join("a").is_symlink());
}

#[test]
fn what_is_the_same_neither_moves_nor_is_written() {
    let folders = Folders::with_model(8 * MIB);
    write(folders.from.join("added_tokens.json"), "[]");
    folders.copy();
    let inodes = || tree(&folders.to).into_keys().map(|it| inode(&folders.to.join(it)));
    let before = Vec::from_iter(inodes());
    assert_eq!(folders.copy(), 0);

    change(&folders.from.join("config.json"), 0);
    change(&folders.from.join("model-2.safetensors"), 5 * MIB);
    assert!(folders.copy() < MIB / 2);
    assert!(inodes().zip(before).map(|(now, was)| now == was).eq([true, false, true, false]));
}

#[test]
fn a_copy_that_differs_is_mended_whatever_its_length_and_time_say() {
    let folders = Folders::with_model(4 * MIB);
    let shard = folders.to.join("model-2.safetensors");
    folders.copy();
    for damage in [0, MIB, 3 * MIB - 7, 3 * MIB] {
        let time = fs::metadata(&shard).unwrap().modified().unwrap();
        change(&shard, damage);
        File::open(&shard).unwrap().set_modified(time).unwrap();
        assert!(folders.copy() <= MIB / 4, "{damage}");
    }
    File::options().write(true).open(&shard).unwrap().set_len(2 * MIB as u64).unwrap();
    assert_eq!(folders.copy(), MIB);
}

#[test]
fn other_files_stay_and_permissions_are_the_servers_or_else_the_old_files() {
    let folders = Folders::new();
    let set = |path: &Path, mode| fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    let mode = |name| fs::metadata(folders.to.join(name)).unwrap().mode() & 0o7777;
    for (name, mode) in [("script", 0o4700), ("private", 0o400), ("replaced", 0o644)] {
        write(folders.from.join(name), name);
        set(&folders.from.join(name), mode);
    }
    write(folders.to.join("notes"), "ours");
    write(folders.to.join("replaced"), "old");
    set(&folders.to.join("replaced"), 0o640);
    let server = serve(&folders.from);
    set(&folders.to.join("replaced"), 0o440);
    assert_fails(&run(&mut pull(&server.address, &folders.to)), 1, &["replaced", "read-only"]);
    set(&folders.to.join("replaced"), 0o640);
    moved(&mut pull(&server.address, &folders.to));
    assert_eq!(["script", "private", "replaced"].map(mode), [0o700, 0o600, 0o640]);
    assert_eq!(fs::read(folders.to.join("notes")).unwrap(), b"ours");
}

#[test]
fn pulls_that_run_together_each_get_everything() {
    let folders = Folders::with_model(16 * MIB);
    (0..300).for_each(|it| write(folders.from.join(format!("small/{it}")), noise(it, 0)));
    let (server, expected) = (serve(&folders.from), tree(&folders.from));
    let start =
        |it: usize| pull(&server.address, &folders.to.join(it.to_string())).spawn().unwrap();
    for (number, pull) in Vec::from_iter((0..6).map(start)).into_iter().enumerate() {
        json_lines(&pull.wait_with_output().unwrap());
        assert_eq!(tree(&folders.to.join(number.to_string())), expected);
    }
}

#[test]
fn what_cannot_be_served_is_named() {
    let folders = Folders::new();
    let refused = |path: &Path, causes: &[&str]| {
        assert_fails(&run(tensorlane(&["serve"]).arg(path)), 1, causes);
    };
    refused(&folders.to, &["/to", "No such file"]);
    refused("/dev/null".as_ref(), &["no file or folder"]);
    let link = folders.from.join("model.safetensors");
    for (target, cause) in [("../blobs/gone", "../blobs/gone"), (".", "a folder that it is in")] {
        symlink(target, &link).unwrap();
        refused(&folders.from, &["model.safetensors", cause]);
        fs::remove_file(&link).unwrap();
    }

    rustix::fs::mkfifoat(rustix::fs::CWD, folders.from.join("pipe"), 0o600.into()).unwrap();
    let mut server = serve(&folders.from);
    moved(&mut pull(&server.address, &folders.to));
    server.kill();
    assert!(String::from_utf8(server.finish().stderr).unwrap().contains("pipe\" is left out"));
}

#[test]
fn send_and_recv_point_to_serve_and_pull_and_neither_pair_takes_the_other() {
    let folders = Folders::new();
    let index = folders.from.join("model.safetensors.index.json");
    let send = |path| run(tensorlane(&["send", "--to", "127.0.0.1:1"]).arg(path));
    assert_fails(&send(&folders.from), 1, &["is a folder", "tensorlane serve", "tensorlane pull"]);
    for start in ["", "\u{feff}"] {
        write(&index, format!("{start}{{\r\n  \"weight_map\": {{}}\r\n}}"));
        assert_fails(&send(&index), 1, &["index", "tensorlane serve"]);
    }
    assert_fails(&run(tensorlane(&["recv", "-o"]).arg(&folders.from)), 1, &["tensorlane pull"]);
    let receiver = Listener::start(tensorlane(&["recv", "-o"]).arg(&folders.to));
    assert_fails(&run(&mut pull(&receiver.address, &folders.to)), 1, &["not a `tensorlane serve`"]);
    assert!(!folders.to.exists());
}

#[test]
fn a_pull_without_the_secret_gets_nothing() {
    let (folders, secret) = (Folders::with_model(100), "sixteen or more bytes");
    let server =
        Listener::start(tensorlane(&["serve"]).arg(&folders.from).env("TENSORLANE_SECRET", secret));
    assert_fails(&run(&mut pull(&server.address, &folders.to)), 1, &["secret"]);
    assert!(!folders.to.exists());
    moved(pull(&server.address, &folders.to).env("TENSORLANE_SECRET", secret));
    assert_fails(
        &run(tensorlane(&["serve", "--listen", "0.0.0.0:0"]).arg(&folders.from)),
        2,
        &["--insecure"],
    );
}
