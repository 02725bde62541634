//! Nothing outside the destination is written, whatever a server lists or the destination holds.

use std::{ffi::OsString, fs, os::unix::fs::symlink, path::Path, process::Output, sync::Arc};

use tensorlane::{
    Error, Result,
    weights::broadcast::{Chunks, Origin, Original},
};

use super::{Folders, MIB, gate::Gate, moved, partials, pull, serve, tree, write};
use crate::command::{assert_fails, run};

/// One chunk of one byte.
struct Byte;

impl Chunks for Byte {
    fn count(&self) -> usize {
        1
    }

    fn size(&self, _: usize) -> usize {
        1
    }

    fn read(&self, _: usize, into: &mut [u8]) -> Result<()> {
        into.fill(b'x');
        Ok(())
    }
}

impl Original for Byte {
    fn check(&self) -> Result<()> {
        Ok(())
    }

    fn changed(&self, _: usize) -> Error {
        unreachable!()
    }
}

/// Pulls from a server of our own, which lists what it is told to.
fn pull_listed(
    to: &Path,
    is_folder: bool,
    folders: &[&str],
    files: &[(&str, u64)],
    links: &[(&str, u64)],
) -> Output {
    let entries = |list: &[(&str, u64)]| {
        Vec::from_iter(list.iter().map(|it| (OsString::from(it.0), 0o644u32, it.1)))
    };
    let folders = Vec::from_iter(folders.iter().map(|it| (OsString::from(it), 0o755u32)));
    let listing =
        (is_folder.then_some(0o755u32), 0u128, false, folders, entries(files), entries(links));
    let worker = tensorlane::worker("serve").start().unwrap();
    let _origin =
        Origin::start(&worker, postcard::to_stdvec(&listing).unwrap(), Arc::new(Byte)).unwrap();
    run(&mut pull(worker.address(), to))
}

#[test]
fn a_listing_that_could_lead_outside_is_refused_before_anything_is_made() {
    let folders = Folders::new();
    let (to, absolute) = (&folders.to, folders.root.path().join("outside"));
    let (long, partial) = ("n".repeat(256), format!(".tensorlane-{}.part", "0".repeat(16)));
    let refused = |output: Output, cause| {
        assert_fails(&output, 1, &[cause]);
        assert!(!output.stderr.contains(&0x1b));
        assert_eq!(Vec::from_iter(tree(folders.root.path()).into_keys()), [Path::new("from")]);
    };
    let names = ["../outside", "a/../../outside", absolute.to_str().unwrap(), "", ".", "..", "./a"];
    for name in names.into_iter().chain(["a/", "a//b", "a\0b", "../\x1b[2J", &long, &partial]) {
        refused(pull_listed(to, true, &["a"], &[(name, 1)], &[]), "no name within a folder");
        refused(pull_listed(to, true, &[name], &[], &[]), "no name within a folder");
        refused(pull_listed(to, true, &[], &[("f", 1)], &[(name, 0)]), "no name within a folder");
        refused(pull_listed(to, false, &[], &[(name, 1)], &[]), "no name within a folder");
    }
    refused(pull_listed(to, true, &[], &[("f", 1)], &[("l", 1)]), "leads to no file");
    refused(pull_listed(to, true, &[], &[("f", 1), ("l/x", 0)], &[("l", 0)]), "without its folder");
    refused(pull_listed(to, true, &["l"], &[("f", 1)], &[("l", 0)]), "twice");
    refused(pull_listed(to, false, &[], &[("a", 1), ("b", 0)], &[]), "other than one file");
    refused(pull_listed(to, true, &[], &[("a", u64::MAX), ("b", 2)], &[]), "64 TiB");

    assert!(pull_listed(to, true, &["a"], &[("a/f", 1)], &[("l", 0)]).status.success());
    assert_eq!(fs::read(to.join("l")).unwrap(), b"x");
}

#[test]
fn a_chunk_of_another_size_than_was_listed_makes_no_file() {
    let folders = Folders::new();
    for len in [0, 2] {
        assert_fails(&pull_listed(&folders.to, true, &[], &[("f", len)], &[]), 1, &["uint8[1]"]);
        assert_eq!(tree(&folders.to).len(), 0);
    }
}

#[test]
fn links_in_the_destination_are_never_written_through() {
    let folders = Folders::with_model(8 * MIB);
    let outside = folders.root.path().join("outside");
    ["soft", "hard", "partial"].iter().for_each(|name| write(outside.join(name), name));
    write(folders.from.join("sub/file"), "new");
    write(folders.from.join("tokenizer.json"), "new");
    let (server, before) = (serve(&folders.from), tree(&outside));

    fs::create_dir(&folders.to).unwrap();
    symlink(&outside, folders.to.join("sub")).unwrap();
    assert_fails(&run(&mut pull(&server.address, &folders.to)), 1, &["to/sub is a link"]);
    fs::remove_file(folders.to.join("sub")).unwrap();

    type Link = fn(&Path, &Path) -> std::io::Result<()>;
    let links: [Link; 2] = [|to, at| symlink(to, at), |to, at| fs::hard_link(to, at)];
    for link in links {
        fs::remove_dir_all(&folders.to).unwrap();
        fs::create_dir(&folders.to).unwrap();
        symlink(outside.join("soft"), folders.to.join("config.json")).unwrap();
        symlink(outside.join("absent"), folders.to.join("tokenizer.json")).unwrap();
        fs::hard_link(outside.join("hard"), folders.to.join("model-1.safetensors")).unwrap();
        let mut held = Gate::new(&server, 6 * MIB).hold(&folders.to);
        held.kill().and_then(|()| held.wait()).unwrap();
        assert!(!partials(&folders.to).is_empty());
        for partial in partials(&folders.to) {
            fs::remove_file(&partial).unwrap();
            link(&outside.join("partial"), &partial).unwrap();
        }
        folders.copy();
        assert_eq!(tree(&outside), before);
    }
}

#[test]
fn a_folder_that_becomes_a_link_in_mid_pull_is_not_followed() {
    let folders = Folders::with_model(8 * MIB);
    let outside = folders.root.path().join("outside");
    write(folders.from.join("sub/file"), "new");
    fs::create_dir(&outside).unwrap();
    let server = serve(&folders.from);
    let gate = Gate::new(&server, MIB);
    let held = gate.hold(&folders.to);
    fs::remove_dir(folders.to.join("sub")).unwrap();
    symlink(&outside, folders.to.join("sub")).unwrap();
    gate.open();
    assert_fails(&held.wait_with_output().unwrap(), 1, &["sub/file"]);
    assert_eq!(tree(&outside).len(), 0);
}

#[test]
fn a_pull_into_the_served_folder_is_refused_and_spoils_no_other() {
    let folders = Folders::with_model(100);
    let server = serve(&folders.from);
    for within in ["copy", "a/b", "../from/copy"] {
        let output = run(&mut pull(&server.address, &folders.from.join(within)));
        assert_fails(&output, 1, &["is being served"]);
    }
    assert_eq!(moved(&mut pull(&server.address, &folders.from)), 0);
}

#[test]
fn a_file_and_a_folder_never_replace_each_other() {
    let folders = Folders::new();
    write(folders.from.join("a/file"), "new");
    let server = serve(&folders.from);
    let cases = [
        ("to", "to is not a folder"),
        ("to/a", "to/a is a file"),
        ("to/a/file/b", "file is a folder"),
    ];
    for (ours, cause) in cases {
        let ours = folders.root.path().join(ours);
        write(&ours, "ours");
        assert_fails(&run(&mut pull(&server.address, &folders.to)), 1, &[cause]);
        assert_eq!(fs::read(&ours).unwrap(), b"ours");
        fs::remove_file(ours).unwrap();
    }
}
