//! A file that appears whole or not at all.
//!
//! Only the one name changes. A link at that name is replaced and never written through, because
//! other names may share its file, as the revisions in a Hugging Face cache do.

mod replaced;

use std::{
    fs::{self, File},
    io::{self, Write},
    os::{fd::AsRawFd, unix::fs::PermissionsExt},
    path::{Path, PathBuf},
};

use rustix::fs::{AtFlags, CWD, FallocateFlags, Mode, OFlags};
use tempfile::TempPath;
use tensorlane::{Error, Result};

pub(super) use self::replaced::Replaced;
use super::model::USE_SERVE;

const PREFIX: &str = ".tensorlane-";

pub(super) struct Output {
    file: File,
    /// Where the file system allows it, the file has no name until it is whole, so that not even
    /// `SIGKILL` leaves anything behind.
    temporary: Option<TempPath>,
    path: PathBuf,
    folder: PathBuf,
}

impl Output {
    pub(super) fn create(path: &Path) -> Result<Self> {
        let bytes = path.as_os_str().as_encoded_bytes();
        let name = path.file_name().filter(|name| bytes.ends_with(name.as_encoded_bytes()));
        let name = name.ok_or_else(|| not_a_file(path))?;
        let folder = path.parent().filter(|it| !it.as_os_str().is_empty());
        let folder = fs::canonicalize(folder.unwrap_or(Path::new(".")))
            .map_err(|cause| cannot_write(path, cause))?;
        let path = folder.join(name);
        let replaced = Replaced::at(&path)?;
        // For a new name, the umask or the folder's default ACL decides, as for any file.
        let mode = if replaced.is_some() { 0o600 } else { 0o666 };
        let (file, temporary) = match open_unnamed(&folder, mode) {
            Some(file) => (file, None),
            None => {
                let mut named = tempfile::Builder::new();
                let named = named.prefix(PREFIX).permissions(PermissionsExt::from_mode(mode));
                let named =
                    named.tempfile_in(&folder).map_err(|cause| cannot_write(&path, cause))?;
                let (file, temporary) = named.into_parts();
                (file, Some(temporary))
            }
        };
        replaced.map_or(Ok(()), |replaced| replaced.copy_access_to(&file, &path))?;
        Ok(Self { file, temporary, path, folder })
    }

    /// Finds out now, where the file system can tell, that there is no room.
    pub(super) fn reserve(&self, len: u64) -> Result<()> {
        match rustix::fs::fallocate(&self.file, FallocateFlags::KEEP_SIZE, 0, len) {
            Err(
                cause @ (rustix::io::Errno::NOSPC
                | rustix::io::Errno::DQUOT
                | rustix::io::Errno::FBIG),
            ) => Err(cannot_write(&self.path, cause.into())),
            _ => Ok(()),
        }
    }

    pub(super) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(|cause| cannot_write(&self.path, cause))
    }

    /// Makes the file durable, and puts it in place.
    pub(super) fn commit(self) -> Result<()> {
        let Self { file, temporary, path, folder } = self;
        let link = |name: &Path| {
            Ok(rustix::fs::linkat(CWD, proc_path(&file), CWD, name, AtFlags::SYMLINK_FOLLOW)?)
        };
        // The wait for a sender may have been long.
        Replaced::at(&path)?.map_or(Ok(()), |replaced| replaced.copy_access_to(&file, &path))?;
        let commit = || {
            file.sync_all()?;
            let temporary = match temporary {
                Some(temporary) => temporary,
                None => {
                    tempfile::Builder::new().prefix(PREFIX).make_in(&folder, link)?.into_temp_path()
                }
            };
            temporary.persist(&path)?;
            // The file is in place; not every folder can be opened and synced.
            let _ = File::open(&folder).and_then(|folder| folder.sync_all());
            Ok(())
        };
        commit().map_err(|cause| cannot_write(&path, cause))
    }
}

fn open_unnamed(folder: &Path, mode: u32) -> Option<File> {
    let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(folder, flags, Mode::from_raw_mode(mode)).ok()?);
    proc_path(&file).exists().then_some(file)
}

fn proc_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn not_a_file(path: &Path) -> Error {
    let error = Error::invalid(format!("{} is not a regular file", path.display()));
    if path.is_dir() { error.with_remedy(USE_SERVE) } else { error }
}

fn cannot_write(path: &Path, cause: io::Error) -> Error {
    Error::io(format_args!("cannot write {}", path.display()), cause)
}
