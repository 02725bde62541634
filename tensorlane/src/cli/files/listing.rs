//! What a server tells a pull first: the names and sizes of what it serves.

use std::{
    collections::HashSet,
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tensorlane::{Code, Error, Result, weights::broadcast::digest_of};

const MAX_ENTRIES: usize = 1 << 20;
const MAX_BYTES: u64 = 64 << 40;
/// Linux's limits.
const MAX_NAME: usize = 255;
const MAX_PATH: usize = 4095;

const PARTIAL: (&str, &str) = (".tensorlane-", ".part");

#[derive(Debug, Default)]
pub(in crate::cli) struct Listing {
    /// The mode of the folder that is served. With none, this is one file.
    pub(super) root: Option<u32>,
    /// Its [identity](super::stamp::identity).
    pub(super) identity: u128,
    /// Each comes after the one that it is in.
    pub(super) folders: Vec<Entry<()>>,
    /// With their lengths.
    pub(super) files: Vec<Entry<u64>>,
    /// Each with the number of the file that it leads to, so that none can lead elsewhere.
    pub(super) links: Vec<Entry<usize>>,
    /// Whether the server asks for encryption, which then binds the relays too.
    pub(in crate::cli) encrypts: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Entry<T> {
    /// Below the root.
    pub(super) path: OsString,
    pub(super) mode: u32,
    pub(super) value: T,
}

impl<T> Entry<T> {
    pub(super) fn path(&self) -> &Path {
        self.path.as_ref()
    }
}

impl Listing {
    /// The most that it takes, encoded.
    pub(in crate::cli) const MAX_ENCODED: usize = 256 << 20;

    pub(in crate::cli) fn file_count(&self) -> usize {
        self.files.len() + self.links.len()
    }

    pub(in crate::cli) fn bytes(&self) -> u64 {
        self.files.iter().fold(0, |sum, file| sum.saturating_add(file.value))
    }

    fn entry_count(&self) -> usize {
        self.folders.len() + self.file_count()
    }

    pub(in crate::cli) fn encode(&self) -> Result<Vec<u8>> {
        let Self { root, identity, folders, files, links, encrypts } = self;
        let bytes = postcard::to_stdvec(&(root, identity, encrypts, folders, files, links));
        let bytes = bytes.expect("a vector takes any bytes");
        match bytes.len() > Self::MAX_ENCODED {
            true => Err(over_limit("its names take more than 256 MiB")),
            false => Ok(bytes),
        }
    }

    /// Takes only a tree whose every path stays below its root.
    pub(in crate::cli) fn decode(mut bytes: &[u8]) -> Result<Self> {
        let (root, identity, encrypts) = take(&mut bytes)?;
        let (folders, files) = (take_entries(&mut bytes)?, take_entries(&mut bytes)?);
        let listing =
            Self { root, identity, folders, files, links: take_entries(&mut bytes)?, encrypts };
        listing.check_limits()?;
        listing.check_tree().map_err(Error::protocol)?;
        Ok(listing)
    }

    pub(super) fn check_limits(&self) -> Result<()> {
        check_count(self.entry_count())?;
        (self.bytes() <= MAX_BYTES)
            .then_some(())
            .ok_or_else(|| over_limit("it has more than 64 TiB"))
    }

    fn check_tree(&self) -> Result<(), String> {
        if self.root.is_none() && (self.files.len(), self.entry_count()) != (1, 1) {
            return Err("it listed other than one file, and no folder".into());
        }
        if let Some(link) = self.links.iter().find(|it| it.value >= self.files.len()) {
            return Err(format!("its link {:?} leads to no file", link.path));
        }
        let (mut folders, mut seen) = (HashSet::from([Path::new("")]), HashSet::new());
        let paths = self.folders.iter().map(Entry::path);
        let paths = paths.chain(self.files.iter().map(Entry::path));
        for (number, path) in paths.chain(self.links.iter().map(Entry::path)).enumerate() {
            let bytes = path.as_os_str().as_bytes();
            if bytes.len() > MAX_PATH || !bytes.split(|&it| it == b'/').all(is_name) {
                let shown = OsStr::from_bytes(&bytes[..bytes.len().min(MAX_NAME)]);
                return Err(format!("it listed {shown:?}, which is no name within a folder"));
            }
            if !folders.contains(split(path).0) || !seen.insert(path) {
                return Err(format!("it listed {path:?} twice, or without its folder"));
            }
            if number < self.folders.len() {
                folders.insert(path);
            }
        }
        Ok(())
    }
}

fn take<T: DeserializeOwned>(bytes: &mut &[u8]) -> Result<T> {
    let (value, rest) = postcard::take_from_bytes(bytes).map_err(Error::protocol)?;
    *bytes = rest;
    Ok(value)
}

/// Looks at their number before it takes memory for them.
fn take_entries<T: DeserializeOwned>(bytes: &mut &[u8]) -> Result<Vec<Entry<T>>> {
    let count = take(bytes)?;
    check_count(count)?;
    (0..count).map(|_| take(bytes)).collect()
}

pub(super) fn check_count(entries: usize) -> Result<()> {
    let too_many = || over_limit("it has more than 2^20 files and folders");
    (entries <= MAX_ENTRIES).then_some(()).ok_or_else(too_many)
}

fn over_limit(how: &str) -> Error {
    Error::new(Code::ResourceExhausted, how).with_remedy("serve it in parts")
}

fn is_name(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..")
        && name.len() <= MAX_NAME
        && !name.contains(&0)
        && !is_partial(OsStr::from_bytes(name))
}

/// The folder and the name of a listed path.
pub(super) fn split(path: &Path) -> (&Path, &OsStr) {
    (path.parent().unwrap_or(path), path.file_name().unwrap_or_default())
}

/// Where a file is until it is whole: beside its place, under a name that is never too long.
pub(super) fn partial_of(path: &Path) -> PathBuf {
    let digest = digest_of(split(path).1.as_bytes()) as u64;
    path.with_file_name(format!("{}{digest:016x}{}", PARTIAL.0, PARTIAL.1))
}

pub(super) fn is_partial(name: &OsStr) -> bool {
    let digest = name.to_str().and_then(|it| it.strip_prefix(PARTIAL.0)?.strip_suffix(PARTIAL.1));
    digest.is_some_and(|it| it.len() == 16)
}
