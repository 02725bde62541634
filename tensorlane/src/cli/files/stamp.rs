//! Telling whether a file has changed, without reading it.

use std::{
    fs::{self, Metadata},
    os::unix::fs::MetadataExt,
    path::Path,
    time::Duration,
};

use tensorlane::weights::broadcast::digest_of;

/// The same for two paths just if they lead to one file or folder of one machine.
pub(super) fn identity(path: &Path) -> Option<u128> {
    let (boot, about) =
        (fs::read("/proc/sys/kernel/random/boot_id").ok()?, fs::metadata(path).ok()?);
    Some(digest_of(&[&boot[..], &about.dev().to_le_bytes(), &about.ino().to_le_bytes()].concat()))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stamp {
    pub(super) len: u64,
    inode: u64,
    modified: (i64, i64),
    /// A program can set the time above, but not this one.
    changed: (i64, i64),
}

impl Stamp {
    pub(super) fn of(file: &Metadata) -> Self {
        Self {
            len: file.len(),
            inode: file.ino(),
            modified: (file.mtime(), file.mtime_nsec()),
            changed: (file.ctime(), file.ctime_nsec()),
        }
    }

    /// The time of its last change, since the epoch.
    pub(super) fn changed_at(&self) -> Duration {
        Duration::new(self.changed.0.max(0) as u64, self.changed.1 as u32)
    }

    /// Whether `other` is this file still, under any name.
    pub(super) fn is_renamed_as(&self, other: &Self) -> bool {
        *self == Self { changed: self.changed, ..*other }
    }
}
