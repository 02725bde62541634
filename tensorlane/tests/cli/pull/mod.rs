//! `serve` and `pull`, on one host. `hosts::pull` has those between hosts.

mod confinement;
mod contents;
mod faults;
mod gate;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use crate::command::{Listener, json_lines, run, tensorlane};

pub const MIB: usize = 1 << 20;

/// No two stretches of it are the same.
pub fn noise(len: usize, seed: u64) -> Vec<u8> {
    let word = |at: u64| (at + (seed << 40)).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes();
    let mut bytes = Vec::from_iter((1..=len.div_ceil(8) as u64).map(word)).into_flattened();
    bytes.truncate(len);
    bytes
}

pub fn write(path: impl AsRef<Path>, bytes: impl AsRef<[u8]>) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

/// Everything below a folder, with a digest of each file. It follows links.
pub fn tree(root: &Path) -> BTreeMap<PathBuf, Option<u128>> {
    let entries = walkdir::WalkDir::new(root).min_depth(1).follow_links(true).into_iter();
    let entry = |it: walkdir::DirEntry| {
        let digest = || tensorlane::weights::broadcast::digest_of(&fs::read(it.path()).unwrap());
        (it.path().strip_prefix(root).unwrap().into(), it.file_type().is_file().then(digest))
    };
    entries.map(Result::unwrap).map(entry).collect()
}

/// The files that a pull has yet to finish.
pub fn partials(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|it| it.unwrap().path());
    paths.filter(|it| it.extension().is_some_and(|it| it == "part")).collect()
}

pub fn serve(path: &Path) -> Listener {
    Listener::start(tensorlane(&["serve"]).arg(path))
}

pub fn pull(address: &str, to: &Path) -> Command {
    let mut pull = tensorlane(&["pull", "--json", address]);
    pull.arg(to);
    pull
}

/// Returns the bytes that it moved.
#[track_caller]
pub fn moved(pull: &mut Command) -> usize {
    json_lines(&run(pull))[0]["moved"].as_u64().unwrap() as usize
}

/// A folder to serve, and a path to pull it to.
pub struct Folders {
    pub root: tempfile::TempDir,
    pub from: PathBuf,
    pub to: PathBuf,
}

impl Folders {
    pub fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        let (from, to) = (root.path().join("from"), root.path().join("to"));
        fs::create_dir(&from).unwrap();
        Self { root, from, to }
    }

    /// A config, and two shards that have `len` bytes together.
    pub fn with_model(len: usize) -> Self {
        let folders = Self::new();
        folders.write_model(len, 0);
        folders
    }

    pub fn write_model(&self, len: usize, version: u64) {
        write(self.from.join("config.json"), format!("{{\"version\": {version}}}"));
        write(self.from.join("model-1.safetensors"), noise(len / 4, 2 * version));
        write(self.from.join("model-2.safetensors"), noise(len - len / 4, 2 * version + 1));
    }

    /// Serves and pulls, checks the copy, and returns the bytes that moved.
    #[track_caller]
    pub fn copy(&self) -> usize {
        let moved = moved(&mut pull(&serve(&self.from).address, &self.to));
        self.assert_copied();
        moved
    }

    #[track_caller]
    pub fn assert_copied(&self) {
        assert_eq!(tree(&self.to), tree(&self.from));
    }
}
