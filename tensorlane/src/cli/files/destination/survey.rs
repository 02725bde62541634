//! What the destination has before a pull, and whether the pull can go there.

use std::{
    collections::HashSet,
    fs::{self, DirBuilder, Metadata, TryLockError},
    io::ErrorKind,
    os::unix::{
        ffi::OsStrExt,
        fs::{DirBuilderExt, MetadataExt},
    },
    path::Path,
};

use indicatif::DecimalBytes;
use rustix::process::geteuid;
use tensorlane::{Code, Error, Result};

use super::{
    super::{Listing, listing::partial_of, stamp::Stamp},
    folder::{Folder, MAKE_ROOM},
};

/// What is at a file's name, and at the name of its partial file.
#[derive(Clone, Copy, Default)]
pub(super) struct Found {
    /// The file that the name leads to.
    pub(super) old: Option<Stamp>,
    /// Whether that may stay, if its bytes turn out to be right.
    pub(super) may_stay: bool,
    /// Whether anything has the name, if only a dangling link.
    pub(super) is_taken: bool,
    pub(super) partial: Option<Stamp>,
    /// The room that the partial file has on the disk.
    allocated: u64,
}

/// Makes and locks the folder that `listing` goes in. One file is renamed in it as `cp` would.
pub(super) fn open_root(path: &Path, listing: &mut Listing) -> Result<Folder> {
    let make = |path: &Path, mode| {
        let made = path.parent().map_or(Ok(()), fs::create_dir_all);
        made.and_then(|()| DirBuilder::new().recursive(true).mode(mode).create(path)).map_err(
            |cause| match path.is_file() {
                true => Error::invalid(format!("{} is a file, and not a folder", path.display())),
                false => Error::io(format_args!("cannot make {}", path.display()), cause),
            },
        )
    };
    let name = path.file_name().filter(|it| path.as_os_str().as_bytes().ends_with(it.as_bytes()));
    let root = match (listing.root, name) {
        (None, Some(name)) if !path.is_dir() => {
            listing.files[0].path = name.into();
            path.parent().filter(|it| *it != Path::new("")).unwrap_or(Path::new("."))
        }
        _ => path,
    };
    make(root, listing.root.map_or(0o777, folder_mode))?;
    let folder = Folder::open(root)?;
    // Where folders cannot be locked, the lock on each partial file still keeps pulls apart.
    if listing.root.is_some() && matches!(folder.root().try_lock(), Err(TryLockError::WouldBlock)) {
        return Err(another_pull(path));
    }
    Ok(folder)
}

/// The server's permissions, and all of the owner's.
pub(super) fn folder_mode(served: u32) -> u32 {
    served & 0o777 | 0o700
}

pub(super) fn another_pull(path: &Path) -> Error {
    Error::new(Code::AlreadyExists, format!("another pull is writing {}", path.display()))
}

impl Found {
    /// For a file of `len` bytes.
    pub(super) fn at(folder: &Folder, listed: &Path, len: u64) -> Result<Self> {
        let (path, partial) = (folder.path(listed), partial_of(listed));
        let found = |about| match about {
            Err::<Metadata, std::io::Error>(cause) if cause.kind() == ErrorKind::NotFound => {
                Ok(None)
            }
            about => about.map(Some).map_err(|cause| folder.cannot_write(listed, cause)),
        };
        let entry = found(fs::symlink_metadata(&path))?;
        let is_link = entry.as_ref().is_some_and(Metadata::is_symlink);
        let old = if is_link { found(fs::metadata(&path))? } else { entry.clone() };
        if old.as_ref().is_some_and(|it| !it.is_file()) {
            return Err(folder.in_the_way(listed, "a file"));
        }
        // This pull may change what such a link leads to.
        let root = folder.path(Path::new(""));
        let leads_inside = is_link && fs::canonicalize(&path).is_ok_and(|it| it.starts_with(root));

        let mut left = found(fs::symlink_metadata(folder.path(&partial)))?;
        if left.take_if(|it| !may_be_resumed(it, entry.as_ref())).is_some() {
            folder.remove(&partial).map_err(|cause| folder.cannot_write(&partial, cause))?;
        }
        Ok(Self {
            old: old.as_ref().map(Stamp::of),
            may_stay: old.is_some_and(|it| it.len() == len) && !leads_inside,
            is_taken: entry.is_some(),
            partial: left.as_ref().map(Stamp::of),
            allocated: left.map_or(0, |it| it.blocks() * 512),
        })
    }
}

/// A write to a link could reach a file elsewhere, and one to a stranger's file would show them the
/// bytes. A partial file has the owner of the file that it is to replace.
fn may_be_resumed(partial: &Metadata, replaced: Option<&Metadata>) -> bool {
    let owners = [Some(geteuid().as_raw()), replaced.map(Metadata::uid)];
    let is_ours = owners.contains(&Some(partial.uid())) && !partial.permissions().readonly();
    partial.is_file() && partial.nlink() == 1 && is_ours
}

/// Fails if the files that are certain to be written do not fit.
pub(super) fn check_room(folder: &Folder, listing: &Listing, found: &[Found]) -> Result<()> {
    let root = folder.path(Path::new(""));
    // Some file systems do not say.
    let disk = rustix::fs::fstatvfs(folder.root()).ok().filter(|it| it.f_blocks > 0);
    let Some(disk) = disk else { return Ok(()) };
    let blocks = if geteuid().is_root() { disk.f_bfree } else { disk.f_bavail };
    let free = blocks.saturating_mul(disk.f_frsize);
    let device = |path: &Path| fs::metadata(path).ok().map(|it| it.dev());
    let ours = device(&root);
    let elsewhere = listing.folders.iter().filter(|it| device(&root.join(it.path())) != ours);
    let elsewhere = HashSet::<_>::from_iter(elsewhere.map(|it| Some(it.path())));
    let written = listing.files.iter().zip(found);
    let written = written.filter(|it| !it.1.may_stay && !elsewhere.contains(&it.0.path().parent()));
    let needed = written.map(|(file, found)| file.value.saturating_sub(found.allocated)).sum();
    if needed <= free {
        return Ok(());
    }
    let (needed, free) = (DecimalBytes(needed), DecimalBytes(free));
    let message = format!(
        "cannot write {}: No space left on device: it takes {needed} more, with {free} free",
        root.display()
    );
    Err(Error::new(Code::ResourceExhausted, message).with_remedy(MAKE_ROOM))
}
