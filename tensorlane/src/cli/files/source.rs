//! The file or folder that is served, as it was when `serve` began.

use std::{
    collections::HashMap,
    fs::{self, File, Metadata},
    io,
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use rustix::fs::{Access, Mode, OFlags};
use tensorlane::{
    Code, Error, Result,
    weights::broadcast::{Chunks, Original},
};
use walkdir::{DirEntry, WalkDir};

use super::{
    Listing,
    chunking::{Chunking, Piece},
    listing::{Entry, check_count, is_partial},
    stamp::{Stamp, identity},
};

/// The kernel's clock for files moves at least so often. Two writes within it may leave one time.
const CLOCK_TICK: Duration = Duration::from_millis(20);

pub(in crate::cli) struct Source {
    path: PathBuf,
    scan: Scan,
    chunking: Chunking,
}

#[derive(Default)]
struct Scan {
    listing: Listing,
    /// In the order of the listing's files.
    stamps: Vec<Stamp>,
    /// Everything that the walk came to.
    known: HashMap<PathBuf, Option<Stamp>>,
}

impl Source {
    pub(in crate::cli) fn open(path: &Path, encrypts: bool) -> Result<Self> {
        let mut scan = Scan::of(path)?;
        scan.listing.encrypts = encrypts;
        let source = Self { path: path.into(), chunking: Chunking::new(&scan.listing), scan };
        for path in (0..source.scan.stamps.len()).map(|file| source.path_of(file)) {
            rustix::fs::access(&path, Access::READ_OK)
                .map_err(|it| cannot_read(&path, it.into()))?;
        }
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        if source.scan.stamps.iter().any(|it| it.changed_at().abs_diff(now) < CLOCK_TICK) {
            std::thread::sleep(CLOCK_TICK);
        }
        Ok(source)
    }

    pub(in crate::cli) fn listing(&self) -> &Listing {
        &self.scan.listing
    }

    fn path_of(&self, file: usize) -> PathBuf {
        let Listing { root, files, .. } = self.listing();
        root.map_or(self.path.clone(), |_| self.path.join(files[file].path()))
    }

    fn read_piece(&self, piece: &Piece, into: &mut [u8]) -> Result<()> {
        let path = self.path_of(piece.file);
        // It may have become a pipe.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let opened = rustix::fs::open(&path, flags, Mode::empty()).map(File::from);
        let read = opened.map_err(io::Error::from).and_then(|file| {
            // The stamp comes second, because a write sets the times before the bytes.
            Ok((file.read_exact_at(into, piece.offset), Stamp::of(&file.metadata()?)))
        });
        match read {
            Ok((_, stamp)) if stamp != self.scan.stamps[piece.file] => {
                Err(changed(&path, "changed"))
            }
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                Err(changed(&path, "was removed"))
            }
            Ok((Err(cause), _)) | Err(cause) => Err(logged(cannot_read(&path, cause))),
            Ok((Ok(()), _)) => Ok(()),
        }
    }
}

impl Chunks for Source {
    fn count(&self) -> usize {
        self.chunking.count()
    }

    fn size(&self, index: usize) -> usize {
        self.chunking.size_of(index)
    }

    fn read(&self, index: usize, into: &mut [u8]) -> Result<()> {
        let read = |piece: Piece| self.read_piece(&piece, &mut into[piece.within.clone()]);
        self.chunking.pieces(index).try_for_each(read)
    }
}

impl Original for Source {
    /// Many pulls may ask at once, so it keeps nothing of what it walks.
    fn check(&self) -> Result<()> {
        let (known, mut count) = (&self.scan.known, 0);
        let walked = walk(&self.path, |found, about| {
            count += 1;
            match known.get(found.path()) {
                Some(was) if *was == stamp_of(about) => Ok(()),
                Some(_) => Err(changed(found.path(), "changed")),
                None => Err(changed(found.path(), "was added")),
            }
        });
        if walked.as_ref().map_or_else(|it| it.code() == Code::NotFound, |()| count < known.len())
            && let Some(gone) = known.keys().filter(|it| !it.exists()).min()
        {
            return Err(changed(gone, "was removed"));
        }
        walked
    }

    fn changed(&self, index: usize) -> Error {
        let files = Vec::from_iter(self.chunking.pieces(index).map(|it| it.file));
        let how = if files.len() == 1 { "changed" } else { "or a small file after it changed" };
        changed(&self.path_of(files[0]), how)
    }
}

fn changed(path: &Path, how: &str) -> Error {
    let message = format!("the source has changed: {} {how} after `serve` began", path.display());
    let remedy = "start `serve` again once nothing writes there, and pull again, which resumes";
    logged(Error::new(Code::DataLoss, message).with_remedy(remedy))
}

/// It goes to a pull, but whoever runs the server has to mend it.
fn logged(error: Error) -> Error {
    tracing::warn!(target: "tensorlane", "{}", error.message());
    error
}

fn cannot_read(path: &Path, cause: io::Error) -> Error {
    Error::io(format_args!("cannot read {}", path.display()), cause)
}

/// Visits `root` and all below it, through every link.
fn walk(root: &Path, mut visit: impl FnMut(&DirEntry, &Metadata) -> Result<()>) -> Result<()> {
    WalkDir::new(root).follow_links(true).sort_by_file_name().into_iter().try_for_each(|found| {
        let found = found.map_err(|cause| cannot_walk(root, cause))?;
        visit(&found, &fs::metadata(found.path()).map_err(|it| cannot_read(found.path(), it))?)
    })
}

/// Only a file has one.
fn stamp_of(about: &Metadata) -> Option<Stamp> {
    about.is_file().then(|| Stamp::of(about))
}

impl Scan {
    /// Keeps as links only those that lead to one of the folder's own files.
    fn of(root: &Path) -> Result<Self> {
        let (mut scan, mut links, mut own) = (Self::default(), Vec::new(), HashMap::new());
        walk(root, |found, about| {
            let (path, is_root) = (found.path(), found.depth() == 0);
            let listed = match is_root {
                true => path.file_name().unwrap_or_default().as_ref(),
                false => path.strip_prefix(root).expect("the walk began there"),
            };
            if is_partial(found.file_name()) {
                let message = format!("{} is from a pull that has not finished", path.display());
                let error = Error::new(Code::FailedPrecondition, message);
                return Err(error.with_remedy("finish that pull, or remove the file"));
            }
            match (about.is_dir(), about.is_file(), is_root) {
                (true, _, true) => scan.listing.root = Some(about.mode()),
                (true, _, false) => scan.listing.folders.push(entry(listed, about, ())),
                (_, true, false) if found.path_is_symlink() => {
                    links.push((listed.to_owned(), about.clone()))
                }
                (_, true, _) => {
                    own.insert((about.dev(), about.ino()), scan.stamps.len());
                    scan.add_file(listed, about);
                }
                (_, _, false) => {
                    tracing::warn!(target: "tensorlane", "{path:?} is left out: it is no file or folder")
                }
                _ => {
                    return Err(Error::invalid(format!("{} is no file or folder", path.display())));
                }
            }
            scan.known.insert(path.into(), stamp_of(about));
            check_count(scan.known.len() - 1).map_err(|error| error.context(root.display()))
        })?;
        for (listed, about) in links {
            match own.get(&(about.dev(), about.ino())) {
                Some(&file) => scan.listing.links.push(entry(&listed, &about, file)),
                None => scan.add_file(&listed, &about),
            }
        }
        scan.listing.identity = identity(root).unwrap_or_default();
        scan.listing.check_limits().map_err(|error| error.context(root.display()))?;
        Ok(scan)
    }

    fn add_file(&mut self, listed: &Path, about: &Metadata) {
        self.listing.files.push(entry(listed, about, about.len()));
        self.stamps.push(Stamp::of(about));
    }
}

fn entry<T>(listed: &Path, about: &Metadata, value: T) -> Entry<T> {
    Entry { path: listed.into(), mode: about.mode(), value }
}

fn cannot_walk(root: &Path, cause: walkdir::Error) -> Error {
    let path = cause.path().unwrap_or(root).to_owned();
    match (cause.into_io_error(), fs::read_link(&path)) {
        (None, _) => Error::invalid(format!("{} leads to a folder that it is in", path.display())),
        (Some(cause), Ok(target)) => {
            let link = format_args!("cannot follow {} to {}", path.display(), target.display());
            Error::io(link, cause)
        }
        (Some(cause), Err(_)) => cannot_read(&path, cause),
    }
}
