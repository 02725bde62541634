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

use tensorlane::Result;

use super::{
    super::{
        listing::{Entry, is_partial, partial_of, split},
        stamp::Stamp,
    },
    Destination,
};
use crate::cli::output::Replaced;

/// More files than this are made durable with their whole file system, which waits for the disk once.
const MAX_SYNCED_ALONE: usize = 32;

impl Destination {
    /// Gives the new files that are whole by now their names. A failure also fails the filling.
    pub(in crate::cli) fn commit_new(&self) -> Result<()> {
        let files = std::mem::take(&mut *self.new.lock());
        self.failure.check()?;
        self.commit(&files).map_err(|error| self.failure.set(error))
    }

    /// Puts all the rest in place, once every chunk has been kept.
    pub(in crate::cli) fn commit_all(&self) -> Result<()> {
        self.commit_new()?;
        let is_replaced = |&file: &usize| self.found[file].is_taken && self.written(file).is_some();
        self.commit(&Vec::from_iter((0..self.found.len()).filter(is_replaced)))?;
        let folders = self.listing.folders.iter().map(Entry::path).chain([Path::new("")]);
        self.remove_partials(folders.clone());
        self.listing.links.iter().try_for_each(|link| self.link(link))?;
        // The files are in place; not every folder can be opened and synced.
        let root = self.folder.path(Path::new(""));
        let folders =
            folders.map(|it| self.folder.path(it)).chain(root.parent().map(Path::to_owned));
        let _ = sync(&Vec::from_iter(folders));
        // It also finds two names that this file system takes for one.
        (0..self.found.len()).try_for_each(|file| {
            let expected = self.written(file).or(self.found[file].old);
            self.check(file, self.listed(file), expected)
        })
    }

    fn written(&self, file: usize) -> Option<Stamp> {
        self.filling[file].lock().written
    }

    fn check(&self, file: usize, at: &Path, expected: Option<Stamp>) -> Result<()> {
        match (fs::metadata(self.folder.path(at)), expected) {
            (Ok(now), Some(expected)) if expected.is_renamed_as(&Stamp::of(&now)) => Ok(()),
            _ => Err(self.disturbed(self.listed(file))),
        }
    }

    fn commit(&self, files: &[usize]) -> Result<()> {
        let partials = files.iter().map(|&file| self.folder.path(&partial_of(self.listed(file))));
        let synced = sync(&Vec::from_iter(partials));
        for &file in files {
            self.check(file, &partial_of(self.listed(file)), self.written(file))?;
        }
        if let Err(cause) = synced {
            // What the disk has refused may still be read from memory, and pass for right next time.
            files.iter().for_each(|&file| _ = self.folder.remove(&partial_of(self.listed(file))));
            return Err(self.folder.cannot_write(self.listed(files[0]), cause));
        }
        files.iter().map(|&file| self.listed(file)).try_for_each(|listed| {
            self.folder
                .rename_partial(listed)
                .map_err(|cause| self.folder.cannot_write(listed, cause))
        })
    }

    fn link(&self, link: &Entry<usize>) -> Result<()> {
        let (listed, file) = (link.path(), self.listed(link.value));
        let folder = split(listed).0;
        let common = folder.iter().zip(split(file).0).take_while(|(ours, its)| ours == its).count();
        let up = folder.iter().skip(common).map(|_| "..".as_ref());
        let target = PathBuf::from_iter(up.chain(file.iter().skip(common)));
        let path = self.folder.path(listed);
        if fs::read_link(&path).is_ok_and(|it| it == target) {
            return Ok(());
        }
        Replaced::at(&path)?;
        let made = self.folder.make_partial_link(listed, &target);
        made.and_then(|()| self.folder.rename_partial(listed))
            .map_err(|cause| self.folder.cannot_write(listed, cause))
    }

    /// Removes what pulls of other versions have left.
    fn remove_partials<'a>(&self, folders: impl Iterator<Item = &'a Path>) {
        let in_folder = |folder: &'a Path| {
            let entries = fs::read_dir(self.folder.path(folder)).into_iter().flatten().flatten();
            entries.map(|it| it.file_name()).filter(|it| is_partial(it)).map(|it| folder.join(it))
        };
        let left = match self.listing.root {
            Some(_) => folders.flat_map(in_folder).collect(),
            None => vec![partial_of(self.listed(0))],
        };
        left.iter().for_each(|partial| _ = self.folder.remove(partial));
    }
}

/// Returns once these files or folders are on the disk.
fn sync(paths: &[PathBuf]) -> io::Result<()> {
    if paths.len() <= MAX_SYNCED_ALONE {
        return paths.iter().try_for_each(|path| File::open(path)?.sync_all());
    }
    let mut systems = HashMap::new();
    for run in paths.chunk_by(|a, b| a.parent() == b.parent()) {
        systems.insert(fs::metadata(&run[0])?.dev(), &run[0]);
    }
    systems.into_values().try_for_each(|path| Ok(rustix::fs::syncfs(File::open(path)?)?))
}
