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
use walkdir::WalkDir;

use super::{
    Listing,
    chunking::{Chunking, Piece},
    listing::{Entry, MAX_ENTRIES, is_partial},
    stamp::Stamp,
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
    /// Pipes, sockets and devices.
    skipped: Vec<PathBuf>,
}

impl Source {
    pub(in crate::cli) fn open(path: &Path) -> Result<Self> {
        let scan = Scan::of(path)?;
        let source = Self { path: path.into(), chunking: Chunking::new(&scan.listing), scan };
        for path in &source.scan.skipped {
            tracing::warn!(target: "tensorlane", "{path:?} is left out: it is no file or folder");
        }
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
        self.below(self.listing().files[file].path())
    }

    fn below(&self, listed: &Path) -> PathBuf {
        self.listing().root.map_or(self.path.clone(), |_| self.path.join(listed))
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
    fn check(&self) -> Result<()> {
        let now = Scan::of(&self.path)
            .map_err(|error| changed(&self.path, &format!("changed ({})", error.message())))?;
        let (before, now) = (self.scan.by_path(), now.by_path());
        let difference = |(path, was): (&&Path, _)| match now.get(path) {
            None => Some((self.below(path), "was removed")),
            Some(is) => (is != was).then(|| (self.below(path), "changed")),
        };
        let added = now.keys().filter(|it| !before.contains_key(*it));
        let added = added.map(|path| (self.below(path), "was added"));
        let first = before.iter().filter_map(difference).chain(added).min();
        first.map_or(Ok(()), |(path, how)| Err(changed(&path, how)))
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

impl Scan {
    /// Follows every link, but keeps as links those that lead to one of the folder's own files.
    fn of(root: &Path) -> Result<Self> {
        let (mut scan, mut links, mut own) = (Self::default(), Vec::new(), HashMap::new());
        for found in WalkDir::new(root).follow_links(true).sort_by_file_name() {
            let found = found.map_err(|cause| cannot_walk(root, cause))?;
            let (path, is_root) = (found.path(), found.depth() == 0);
            let about = fs::metadata(path).map_err(|cause| cannot_read(path, cause))?;
            let listed = match is_root {
                true => found.file_name().as_ref(),
                false => path.strip_prefix(root).expect("the walk began there"),
            };
            if is_partial(found.file_name()) {
                let message = format!("{} is from a pull that has not finished", path.display());
                let error = Error::new(Code::FailedPrecondition, message);
                return Err(error.with_remedy("finish that pull, or remove the file"));
            }
            match (about.is_dir(), about.is_file(), is_root) {
                (true, _, true) => scan.listing.root = Some(about.mode()),
                (true, _, false) => scan.listing.folders.push(entry(listed, &about, ())),
                (_, true, false) if found.path_is_symlink() => {
                    links.push((listed.to_owned(), about))
                }
                (_, true, _) => {
                    own.insert((about.dev(), about.ino()), scan.stamps.len());
                    scan.add_file(listed, &about);
                }
                (_, _, false) => scan.skipped.push(path.into()),
                _ => {
                    return Err(Error::invalid(format!("{} is no file or folder", path.display())));
                }
            }
            if scan.listing.entry_count() + links.len() > MAX_ENTRIES {
                break;
            }
        }
        for (listed, about) in links {
            match own.get(&(about.dev(), about.ino())) {
                Some(&file) => scan.listing.links.push(entry(&listed, &about, file)),
                None => scan.add_file(&listed, &about),
            }
        }
        scan.listing.check_limits().map_err(|error| error.context(root.display()))?;
        Ok(scan)
    }

    fn add_file(&mut self, listed: &Path, about: &Metadata) {
        self.listing.files.push(entry(listed, about, about.len()));
        self.stamps.push(Stamp::of(about));
    }

    /// A folder has no stamp.
    fn by_path(&self) -> HashMap<&Path, Option<Stamp>> {
        let Listing { folders, files, links, .. } = &self.listing;
        let files = files.iter().zip(&self.stamps).map(|(it, stamp)| (it.path(), Some(*stamp)));
        let links = links.iter().map(|it| (it.path(), Some(self.stamps[it.value])));
        folders.iter().map(|it| (it.path(), None)).chain(files).chain(links).collect()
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
