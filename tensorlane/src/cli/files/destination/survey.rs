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

use crate::cli::output::Replaced;

use super::{
    super::{
        Listing,
        listing::{Entry, is_partial, partial_of},
        stamp::{Stamp, identity},
    },
    folder::{Folder, MAKE_ROOM},
};

/// What is at a file's name, and at the name of its partial file.
#[derive(Clone, Copy, Default)]
pub(super) struct Found {
    /// The file that the name leads to.
    pub(super) old: Option<Stamp>,
    /// Whether that may stay, if its bytes turn out to be right.
    pub(super) may_stay: bool,
    /// What has the name, which may be a link.
    pub(super) entry: Option<Stamp>,
    pub(super) partial: Option<Stamp>,
    /// The room that the partial file has on the disk.
    allocated: u64,
}

/// Makes and locks the folder that `listing` goes in. One file is renamed in it as `cp` would.
pub(super) fn open_root(path: &Path, listing: &mut Listing) -> Result<Folder> {
    let make = |path: &Path, mode| {
        let made = path.parent().map_or(Ok(()), fs::create_dir_all);
        made.and_then(|()| DirBuilder::new().recursive(true).mode(mode).create(path)).map_err(
            |cause| match path
                .ancestors()
                .find(|it| it.is_symlink() || it.exists())
                .filter(|it| !it.is_dir())
            {
                Some(other) => Error::invalid(format!("{} is not a folder", other.display())),
                None => Error::io(format_args!("cannot make {}", path.display()), cause),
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
    refuse_within_source(root, listing)?;
    make(root, listing.root.map_or(0o777, folder_mode))?;
    let folder = Folder::open(root)?;
    // Where folders cannot be locked, the lock on each partial file still keeps pulls apart.
    if listing.root.is_some() && matches!(folder.root().try_lock(), Err(TryLockError::WouldBlock)) {
        return Err(another_pull(path));
    }
    Ok(folder)
}

/// Such a pull would change its own source, and so fail, and all others with it.
fn refuse_within_source(root: &Path, listing: &Listing) -> Result<()> {
    let root = std::path::absolute(root).unwrap_or_default();
    let nearest = root.ancestors().find_map(|it| fs::canonicalize(it).ok()).unwrap_or_default();
    let mut above = nearest.ancestors().skip(root.exists().into());
    match above.find(|it| listing.root.is_some() && identity(it) == Some(listing.identity)) {
        Some(served) => Err(Error::invalid(format!(
            "{} is within {}, which is being served",
            root.display(),
            served.display()
        ))),
        None => Ok(()),
    }
}

/// Removes what pulls of other versions have left in a folder, since it may take the room.
pub(super) fn remove_strays(folder: &Folder, listing: &Listing) {
    let in_folder = |listed: &Path| {
        let entries = fs::read_dir(folder.path(listed)).into_iter().flatten().flatten();
        Vec::from_iter(
            entries.map(|it| it.file_name()).filter(|it| is_partial(it)).map(|it| listed.join(it)),
        )
    };
    let folders =
        listing.folders.iter().map(Entry::path).chain(listing.root.map(|_| Path::new("")));
    let mut strays = HashSet::<_>::from_iter(folders.flat_map(in_folder));
    if !strays.is_empty() {
        listing.files.iter().for_each(|file| _ = strays.remove(&partial_of(file.path())));
        strays.iter().for_each(|stray| _ = folder.remove(stray));
    }
}

/// The server's permissions, and all of the owner's.
pub(super) fn folder_mode(served: u32) -> u32 {
    served & 0o777 | 0o700
}

pub(super) fn another_pull(path: &Path) -> Error {
    Error::new(Code::AlreadyExists, format!("another pull is writing {}", path.display()))
}

impl Found {
    /// For a file of `len` bytes, or with none for a link.
    pub(super) fn at(folder: &Folder, listed: &Path, len: Option<u64>) -> Result<Self> {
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
        // A link gives its bytes to a file, since what it leads to may change or go.
        let may_stay = entry.as_ref().is_some_and(|it| it.is_file() && Some(it.len()) == len);
        if entry.is_some() && !may_stay {
            Replaced::at(&path)?;
        }

        let mut left = found(fs::symlink_metadata(folder.path(&partial)))?;
        if left.take_if(|it| !may_be_resumed(it, entry.as_ref())).is_some() {
            folder.remove(&partial).map_err(|cause| folder.cannot_write(&partial, cause))?;
        }
        Ok(Self {
            old: old.as_ref().map(Stamp::of),
            may_stay,
            entry: entry.as_ref().map(Stamp::of),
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
