//! `recv -o` changes one name, and not who may use the file that it leads to.

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt, chown, lchown, symlink},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use rustix::{
    fs::{CWD, Mode, XattrFlags},
    process::geteuid,
};

use crate::command::{Listener, Scratch, assert_fails, model, run, tensorlane};

const OLD: &[u8] = b"an older file";
const ACL: &str = "system.posix_acl_access";
/// A user and a group that the tests do not run as.
const OTHER: u32 = 4321;

fn older_file(scratch: &Scratch, name: &str, mode: u32) -> PathBuf {
    let path = scratch.output.with_file_name(name);
    fs::write(&path, OLD).unwrap();
    set_mode(&path, mode);
    path
}

fn older_output(mode: u32) -> Scratch {
    let scratch = Scratch::new(&model(8));
    older_file(&scratch, "out.safetensors", mode);
    scratch
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

fn mode(path: &Path) -> u32 {
    fs::symlink_metadata(path).unwrap().mode() & 0o7777
}

/// `recv`, started by the command `wrapper`.
fn recv_under(wrapper: &[&str], scratch: &Scratch) -> Command {
    let (recv, mut command) = (scratch.recv(), Command::new(wrapper[0]));
    command.args(&wrapper[1..]).arg(recv.get_program()).args(recv.get_args());
    command.env_remove("TENSORLANE_SECRET").stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

#[track_caller]
fn finish(scratch: &Scratch, receiver: Listener) {
    assert!(run(&mut scratch.send(&receiver)).status.success());
    assert!(receiver.finish().status.success() && !scratch.output.is_symlink());
    assert_eq!(fs::read(&scratch.output).unwrap(), fs::read(&scratch.input).unwrap());
}

#[track_caller]
fn copy(scratch: &Scratch) {
    finish(scratch, Listener::start(&mut scratch.recv()));
}

/// The kernel's form of `user::rw-,user:OTHER:r--,group::---,mask::r--,other::---`.
fn acl_with_a_reader() -> Vec<u8> {
    let entries: [(u16, u16, u32); 5] =
        [(1, 6, !0), (2, 4, OTHER), (4, 0, !0), (0x10, 4, !0), (0x20, 0, !0)];
    let entries = entries.map(|(tag, rights, id)| {
        [&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat()
    });
    [2u32.to_le_bytes().to_vec(), entries.concat()].concat()
}

fn set_acl(path: &Path, name: &str) {
    rustix::fs::setxattr(path, name, &acl_with_a_reader(), XattrFlags::empty()).unwrap();
}

fn acl(path: &Path) -> Option<Vec<u8>> {
    let mut value = [0; 256];
    let len = rustix::fs::getxattr(path, ACL, &mut value[..]).ok()?;
    Some(value[..len].to_vec())
}

#[test]
fn a_link_is_replaced_and_the_file_that_others_share_stays() {
    for link in ["direct", "chained", "hard", "dangling"] {
        let scratch = Scratch::new(&model(8));
        // Only a file that is itself replaced has to be writable.
        let kept = if link == "hard" { 0o640 } else { 0o440 };
        let (blob, between) =
            (older_file(&scratch, "blob", kept), scratch.output.with_file_name("between"));
        symlink("blob", &between).unwrap();
        match link {
            "direct" => symlink("blob", &scratch.output),
            "chained" => symlink("between", &scratch.output),
            "hard" => fs::hard_link(&blob, &scratch.output),
            _ => symlink("missing", &scratch.output),
        }
        .unwrap();
        copy(&scratch);
        assert!(fs::read(&blob).unwrap() == OLD && between.is_symlink() && scratch.files() == 4);
        assert!(mode(&blob) == kept && (link == "dangling" || mode(&scratch.output) == kept));
    }
}

#[test]
fn a_device_a_pipe_a_folder_or_a_descriptor_is_refused_and_its_link_stays() {
    let scratch = Scratch::new(&model(8));
    let (log, pipe) = (older_file(&scratch, "log", 0o600), scratch.output.with_file_name("pipe"));
    rustix::fs::mkfifoat(CWD, &pipe, Mode::RWXU).unwrap();
    for target in ["/dev/null", "pipe", ".", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/999"] {
        symlink(target, &scratch.output).unwrap();
        let redirected = File::options().append(true).open(&log).unwrap();
        assert_fails(&run(scratch.recv().stdout(redirected)), 1, &["not a regular file"]);
        assert!(scratch.output.is_symlink() && fs::read(&log).unwrap() == OLD);
        fs::remove_file(&scratch.output).unwrap();
    }
    for name in [pipe, log.join("."), log.join("")] {
        assert_fails(&run(tensorlane(&["recv", "-o"]).arg(name)), 1, &["not a regular file"]);
    }
}

#[test]
fn a_read_only_file_is_refused_even_if_it_became_so_during_the_wait() {
    let scratch = older_output(0o644);
    let receiver = Listener::start(&mut scratch.recv());
    set_mode(&scratch.output, 0o444);
    for output in [run(&mut scratch.send(&receiver)), receiver.finish(), run(&mut scratch.recv())] {
        assert_fails(&output, 1, &["out.safetensors", "read-only"]);
    }
    assert!(fs::read(&scratch.output).unwrap() == OLD && scratch.files() == 2);
}

#[test]
fn a_file_keeps_its_latest_mode_and_a_new_one_obeys_the_umask() {
    let with_umask = ["sh", "-c", r#"umask 027; exec "$@""#, "sh"];
    for (before, meanwhile, after) in [
        (None, None, 0o640),
        (Some(0o600), None, 0o600),
        (Some(0o6775), None, 0o775),
        (Some(0o644), Some(0o600), 0o600),
        (None, Some(0o600), 0o600),
    ] {
        let scratch = before.map_or_else(|| Scratch::new(&model(8)), older_output);
        let receiver = Listener::start(&mut recv_under(&with_umask, &scratch));
        meanwhile.map(|mode| older_file(&scratch, "out.safetensors", mode));
        finish(&scratch, receiver);
        assert_eq!(mode(&scratch.output), after);
    }
}

#[test]
fn a_file_keeps_its_acl_and_only_a_new_one_gets_the_folders() {
    let scratch = older_output(0o600);
    set_acl(&scratch.output, ACL);
    copy(&scratch);
    assert_eq!((acl(&scratch.output), mode(&scratch.output)), (Some(acl_with_a_reader()), 0o640));

    let scratch = older_output(0o640);
    set_acl(scratch.output.parent().unwrap(), "system.posix_acl_default");
    copy(&scratch);
    assert_eq!((acl(&scratch.output), mode(&scratch.output)), (None, 0o640));
    fs::remove_file(&scratch.output).unwrap();
    copy(&scratch);
    assert_eq!(acl(&scratch.output), Some(acl_with_a_reader()));
}

#[test]
fn a_file_keeps_its_owner_and_group_or_is_not_replaced() {
    if !geteuid().is_root() {
        return eprintln!("skipped: only root can give a file to another user");
    }
    let without_chown = ["setpriv", "--bounding-set=-chown", "--inh-caps=-chown"];
    for (owner, group, lost) in [(OTHER, 0, "its owner"), (0, OTHER, "its group")] {
        let scratch = older_output(0o660);
        chown(&scratch.output, Some(owner), Some(group)).unwrap();
        assert_fails(&run(&mut recv_under(&without_chown, &scratch)), 1, &[lost]);
        assert_eq!(fs::read(&scratch.output).unwrap(), OLD);
        copy(&scratch);
        let file = fs::metadata(&scratch.output).unwrap();
        assert_eq!((file.uid(), file.gid(), mode(&scratch.output)), (owner, group, 0o660));
    }

    let scratch = older_output(0o666);
    set_mode(scratch.output.parent().unwrap(), 0o1777);
    lchown(&scratch.output, Some(OTHER), None).unwrap();
    assert_fails(&run(&mut scratch.recv()), 1, &["another user made it"]);
}
