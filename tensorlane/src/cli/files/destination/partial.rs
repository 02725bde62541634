//! A file that is being filled, under its hidden name.
//!
//! It is all that an interrupted pull leaves. The next one compares its bytes with the server's
//! digests, so there is no record that a crash could spoil.

use std::{
    fs::{File, Permissions, TryLockError},
    io,
    os::{
        fd::{AsRawFd, IntoRawFd},
        unix::fs::{FileExt, MetadataExt, PermissionsExt},
    },
};

use tensorlane::Result;

use super::{
    super::{listing::Entry, stamp::Stamp},
    folder::Folder,
    survey::{Found, another_pull},
};
use crate::cli::output::Replaced;

/// A write of this size is sent on to the disk at once, so that the disk works while the network does.
pub(super) const WRITE_BACK: usize = 64 << 10;

/// It is locked while it is open.
pub(super) struct Partial(File);

impl Partial {
    pub(super) fn open(folder: &Folder, entry: &Entry<u64>, found: &Found) -> Result<Self> {
        let (listed, path) = (entry.path(), folder.path(entry.path()));
        let replaced = if found.entry.is_some() { Replaced::at(&path)? } else { None };
        // The umask applies, and the set-ID bits stay behind.
        let mode = if replaced.is_some() { 0o600 } else { entry.mode & 0o777 | 0o600 };
        let file = folder.open_partial(listed, found.partial.is_none().then_some(mode));
        let file = file.map_err(|cause| match cause.kind() {
            io::ErrorKind::AlreadyExists => another_pull(&path),
            _ => folder.cannot_write(listed, cause),
        })?;
        let is_as_found = |was| file.metadata().is_ok_and(|it| Stamp::of(&it) == was);
        if matches!(file.try_lock(), Err(TryLockError::WouldBlock))
            || !found.partial.is_none_or(is_as_found)
        {
            return Err(another_pull(&path));
        }
        match replaced {
            Some(replaced) => replaced.copy_access_to(&file, &path)?,
            // It may have been made for a file that more users could read.
            None if found.partial.is_some() => narrow(&file, mode),
            None => {}
        }
        if found.partial.is_some_and(|it| it.len > entry.value) {
            file.set_len(entry.value).map_err(|cause| folder.cannot_write(listed, cause))?;
        }
        Ok(Self(file))
    }

    pub(super) fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.0.write_all_at(bytes, offset)?;
        if bytes.len() >= WRITE_BACK {
            let (fd, len) = (self.0.as_raw_fd(), bytes.len());
            // SAFETY: it takes no memory. It only starts the writes, and `fsync` reports on them.
            unsafe {
                libc::sync_file_range(fd, offset as _, len as _, libc::SYNC_FILE_RANGE_WRITE)
            };
        }
        Ok(())
    }

    /// A network file system may write only now, and report a full disk, which a drop would hide.
    pub(super) fn close(self) -> io::Result<Stamp> {
        let twin = self.0.try_clone()?.into_raw_fd();
        // SAFETY: the descriptor is ours, and is not used again.
        match unsafe { libc::close(twin) } {
            0 => self.0.metadata().map(|it| Stamp::of(&it)),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// Gives the owner the rights in `mode`, and others no more than those.
fn narrow(file: &File, mode: u32) {
    let now = file.metadata().map_or(0, |it| it.mode());
    // Some file systems have one mode for all files.
    let _ = file.set_permissions(Permissions::from_mode((now | 0o700) & mode));
}
