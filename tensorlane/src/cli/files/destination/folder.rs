//! The folder that a pull writes in, and cannot leave.
//!
//! Every change goes through its descriptor, one name at a time, and follows no link. So neither a
//! server's names nor links that are there already can lead a write elsewhere.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{AtFlags, Mode, OFlags},
    io::Errno,
};
use tensorlane::{Code, Error, Result};

use super::super::listing::{partial_of, split};

const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

pub(super) struct Folder {
    root: File,
    /// Absolute, and with no links.
    path: PathBuf,
}

impl Folder {
    /// The user has named it, so it may be a link.
    pub(super) fn open(path: &Path) -> Result<Self> {
        let open = || {
            let path = fs::canonicalize(path)?;
            io::Result::Ok(Self {
                root: rustix::fs::open(&path, FOLDER, Mode::empty())?.into(),
                path,
            })
        };
        open().map_err(|cause| Error::io(format_args!("cannot write in {}", path.display()), cause))
    }

    /// For messages, and for reading.
    pub(super) fn path(&self, listed: &Path) -> PathBuf {
        self.path.iter().chain(listed).collect()
    }

    pub(super) fn root(&self) -> &File {
        &self.root
    }

    pub(super) fn cannot_write(&self, listed: &Path, cause: impl Into<io::Error>) -> Error {
        let error = Error::io(format_args!("cannot write {}", self.path(listed).display()), cause);
        match error.code() {
            Code::ResourceExhausted => error.with_remedy(MAKE_ROOM),
            _ => error,
        }
    }

    /// Does something to a name, in the folder that has it.
    fn at<T>(
        &self,
        listed: &Path,
        change: impl FnOnce(BorrowedFd<'_>, &OsStr) -> rustix::io::Result<T>,
    ) -> io::Result<T> {
        let (folder, name) = split(listed);
        let mut inner = None::<OwnedFd>;
        for step in folder {
            let outer = inner.as_ref().map_or(self.root.as_fd(), AsFd::as_fd);
            inner = Some(enter(outer, step)?);
        }
        Ok(change(inner.as_ref().map_or(self.root.as_fd(), AsFd::as_fd), name)?)
    }

    /// Returns whether it is new.
    pub(super) fn make_folder(&self, listed: &Path, mode: u32) -> Result<bool> {
        let make = |at: BorrowedFd<'_>, name: &OsStr| match rustix::fs::mkdirat(
            at,
            name,
            Mode::from_raw_mode(mode),
        ) {
            Err(Errno::EXIST) => enter(at, name).map(|_| false),
            made => made.map(|()| true),
        };
        self.at(listed, make).map_err(|cause| match cause.kind() {
            io::ErrorKind::NotADirectory => self.in_the_way(listed, "a folder"),
            _ => self.cannot_write(listed, cause),
        })
    }

    pub(super) fn in_the_way(&self, listed: &Path, served: &str) -> Error {
        let path = self.path(listed);
        let here = match fs::symlink_metadata(&path) {
            Ok(it) if it.is_symlink() => "a link",
            Ok(it) if it.is_dir() => "a folder",
            Ok(it) if it.is_file() => "a file",
            _ => "something else",
        };
        let message = format!("{} is {here}, where the server has {served}", path.display());
        Error::new(Code::AlreadyExists, message)
            .with_remedy("move it away, or pull to another folder")
    }

    /// Opens the partial file of `listed`, which is new if it has a mode.
    pub(super) fn open_partial(&self, listed: &Path, mode: Option<u32>) -> io::Result<File> {
        let create = mode.map_or(OFlags::empty(), |_| OFlags::CREATE | OFlags::EXCL);
        let flags = OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC | create;
        let mode = Mode::from_raw_mode(mode.unwrap_or(0));
        self.at(&partial_of(listed), |at, name| {
            rustix::fs::openat(at, name, flags, mode).map(File::from)
        })
    }

    pub(super) fn make_partial_link(&self, listed: &Path, target: &Path) -> io::Result<()> {
        self.at(&partial_of(listed), |at, name| rustix::fs::symlinkat(target, at, name))
    }

    /// Puts the partial file of `listed` in its place.
    pub(super) fn rename_partial(&self, listed: &Path) -> io::Result<()> {
        self.at(&partial_of(listed), |at, name| rustix::fs::renameat(at, name, at, split(listed).1))
    }

    pub(super) fn remove(&self, listed: &Path) -> io::Result<()> {
        self.at(listed, |at, name| match rustix::fs::unlinkat(at, name, AtFlags::empty()) {
            Err(Errno::NOENT) => Ok(()),
            removed => removed,
        })
    }
}

/// Opens a folder within another. It fails on a link.
fn enter(outer: BorrowedFd<'_>, name: &OsStr) -> rustix::io::Result<OwnedFd> {
    rustix::fs::openat(outer, name, FOLDER | OFlags::NOFOLLOW | OFlags::PATH, Mode::empty())
}

pub(super) const MAKE_ROOM: &str = "make room, and pull again, which resumes";
