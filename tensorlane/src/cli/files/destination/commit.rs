//! Making whole files durable, and giving them their names.
//!
//! A new file gets its name soon after it is whole. One that replaces another waits until all are
//! whole, so a pull that fails leaves the old version as it was.

use std::{
    collections::HashMap,
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use rustix::fs::Advice;
use tensorlane::Result;

use super::{
    super::{
        listing::{Entry, partial_of, split},
        stamp::Stamp,
    },
    Destination,
};

/// More files than this are made durable with their whole file system, which waits for the disk once.
const MAX_SYNCED_ALONE: usize = 32;

impl Destination {
    /// Gives the new files that are whole by now their names. A failure also fails the filling.
    pub(in crate::cli) fn commit_new(&self) -> Result<()> {
        let files = std::mem::take(&mut *self.new.lock());
        self.failure.check()?;
        let committed = self.sync(&files).and_then(|()| {
            let commit = |&file: &usize| {
                self.check_before(file).and_then(|()| self.rename(self.listed(file)))
            };
            files.iter().try_for_each(commit)
        });
        committed.map_err(|error| self.failure.set(error))
    }

    /// Puts all the rest in place, once every chunk has been kept. All that is likely to fail comes
    /// before the first file is replaced.
    pub(in crate::cli) fn commit_all(&self) -> Result<()> {
        self.commit_new()?;
        let old = (0..self.found.len()).filter(|&file| self.found[file].entry.is_some());
        let (replaced, kept): (Vec<_>, Vec<_>) = old.partition(|&it| self.written(it).is_some());
        self.sync(&replaced)?;
        let links = self.listing.links.iter().filter_map(|link| self.make_link(link).transpose());
        let links = links.collect::<Result<Vec<_>>>()?;
        replaced.iter().chain(&kept).try_for_each(|&file| self.check_before(file))?;

        let names = replaced.iter().map(|&file| self.listed(file));
        names.chain(links).try_for_each(|listed| self.rename(listed))?;
        for &file in kept.iter().filter(|&&file| self.found[file].partial.is_some()) {
            let _ = self.folder.remove(&partial_of(self.listed(file)));
        }
        self.sync_folders();
        replaced.iter().chain(&kept).try_for_each(|&file| self.check_after(file))
    }

    fn written(&self, file: usize) -> Option<Stamp> {
        self.filling[file].lock().written
    }

    fn stamp(&self, listed: &Path) -> Option<Stamp> {
        fs::symlink_metadata(self.folder.path(listed)).ok().map(|it| Stamp::of(&it))
    }

    /// Fails unless the partial file is ours, and its name is still as the pull found it.
    fn check_before(&self, file: usize) -> Result<()> {
        let listed = self.listed(file);
        let is_ours = |written: Stamp| {
            self.stamp(&partial_of(listed)).is_some_and(|now| written.is_renamed_as(&now))
        };
        let is_as_found = self.stamp(listed) == self.found[file].entry;
        let is_right = is_as_found && self.written(file).is_none_or(is_ours);
        is_right.then_some(()).ok_or_else(|| self.disturbed(listed))
    }

    /// It finds two names that this file system takes for one.
    fn check_after(&self, file: usize) -> Result<()> {
        match (self.written(file).or(self.found[file].old), self.stamp(self.listed(file))) {
            (Some(expected), Some(now)) if expected.is_renamed_as(&now) => Ok(()),
            _ => Err(self.disturbed(self.listed(file))),
        }
    }

    fn rename(&self, listed: &Path) -> Result<()> {
        self.folder.rename_partial(listed).map_err(|cause| self.folder.cannot_write(listed, cause))
    }

    /// Makes the link under its hidden name, and returns its own, unless it is there already.
    fn make_link<'a>(&self, link: &'a Entry<usize>) -> Result<Option<&'a Path>> {
        let (listed, file) = (link.path(), self.listed(link.value));
        let folder = split(listed).0;
        let common = folder.iter().zip(split(file).0).take_while(|(ours, its)| ours == its).count();
        let up = folder.iter().skip(common).map(|_| "..".as_ref());
        let target = PathBuf::from_iter(up.chain(file.iter().skip(common)));
        if fs::read_link(self.folder.path(listed)).is_ok_and(|it| it == target) {
            return Ok(None);
        }
        let made = self.folder.make_partial_link(listed, &target);
        made.map(|()| Some(listed)).map_err(|cause| self.folder.cannot_write(listed, cause))
    }

    /// Returns once these partial files are on the disk.
    fn sync(&self, files: &[usize]) -> Result<()> {
        let paths = files.iter().map(|&file| self.folder.path(&partial_of(self.listed(file))));
        if files.len() > MAX_SYNCED_ALONE && sync_file_systems(&Vec::from_iter(paths)).is_ok() {
            return Ok(());
        }
        let sync = |&file: &usize| {
            let listed = self.listed(file);
            let partial =
                self.folder.open_partial(listed, None).map_err(|cause| match cause.kind() {
                    io::ErrorKind::NotFound => self.disturbed(listed),
                    _ => self.folder.cannot_write(listed, cause),
                })?;
            partial.sync_all().map_err(|cause| {
                // What the disk has refused would be read from memory, and pass for right next time.
                let _ = rustix::fs::fadvise(&partial, 0, None, Advice::DontNeed);
                self.folder.cannot_write(listed, cause)
            })
        };
        files.iter().map(sync).fold(Ok(()), Result::and)
    }

    /// The files are in place; not every folder can be opened and synced.
    fn sync_folders(&self) {
        let root = self.folder.path(Path::new(""));
        let below = self.listing.folders.iter().map(|it| root.join(it.path()));
        let folders = Vec::from_iter(root.ancestors().take(2).map(Path::to_owned).chain(below));
        if folders.len() <= MAX_SYNCED_ALONE || sync_file_systems(&folders).is_err() {
            folders.iter().for_each(|it| _ = File::open(it).and_then(|it| it.sync_all()));
        }
    }
}

fn sync_file_systems(paths: &[PathBuf]) -> io::Result<()> {
    let mut systems = HashMap::new();
    for run in paths.chunk_by(|a, b| a.parent() == b.parent()) {
        systems.insert(fs::metadata(&run[0])?.dev(), &run[0]);
    }
    systems.into_values().try_for_each(|path| Ok(rustix::fs::syncfs(File::open(path)?)?))
}
