//! Where a pull puts its files.
//!
//! A file that is there already is never written. Each chunk is taken from it, from a partial file
//! that an earlier pull has left, or from the network, and a file whose every chunk is right stays.

mod commit;
mod folder;
mod page_cache;
mod partial;
mod survey;

use std::{
    collections::{BTreeMap, HashSet},
    fs::File,
    io,
    num::NonZero,
    os::unix::fs::FileExt,
    path::Path,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use parking_lot::Mutex;
use rustix::fs::Advice;
use tensorlane::{
    Code, Error, Result,
    transport::FirstError,
    weights::broadcast::{Chunks, Replica},
};

use self::{
    folder::Folder,
    page_cache::{PageCache, processor_time},
    partial::{Partial, WRITE_BACK},
    survey::Found,
};
use super::{
    Listing,
    chunking::{Chunking, Piece},
    listing::{partial_of, split},
    stamp::Stamp,
};

pub(in crate::cli) struct Destination {
    folder: Folder,
    listing: Listing,
    chunking: Chunking,
    /// These two are in the order of the listing's files.
    found: Vec<Found>,
    filling: Vec<Mutex<Filling>>,
    /// The files that are whole under their hidden names, and have nothing to replace.
    new: Mutex<Vec<usize>>,
    pages: Mutex<PageCache>,
    latest: AtomicUsize,
    failure: FirstError,
}

/// How far one file has come.
struct Filling {
    missing: usize,
    /// It is open from the first piece that shows that the old file cannot stay, to the last piece.
    partial: Option<Partial>,
    /// The lengths of the pieces that were right in the old file before that, by offset.
    in_old: BTreeMap<u64, usize>,
    /// The partial file, once that is whole.
    written: Option<Stamp>,
}

/// Where a piece may be already.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Partial,
    Old,
}

impl Destination {
    /// Makes the folders, and fails if it is plain that the files cannot follow.
    pub(in crate::cli) fn prepare(path: &Path, mut listing: Listing) -> Result<Self> {
        let (folder, mut empty) = (survey::open_root(path, &mut listing)?, HashSet::new());
        for entry in &listing.folders {
            if folder.make_folder(entry.path(), survey::folder_mode(entry.mode))? {
                empty.insert(entry.path());
            }
        }
        survey::remove_strays(&folder, &listing);
        let find = |listed: &Path, len| match empty.contains(split(listed).0) {
            true => Ok(Found::default()),
            false => Found::at(&folder, listed, len),
        };
        listing.links.iter().try_for_each(|link| find(link.path(), None).map(drop))?;
        let found = listing.files.iter().map(|file| find(file.path(), Some(file.value)));
        let found = found.collect::<Result<Vec<_>>>()?;
        survey::check_room(&folder, &listing, &found)?;
        let chunking = Chunking::new(&listing);
        let filling = (0..found.len()).map(|file| {
            let (missing, in_old) = (chunking.pieces_in(file), BTreeMap::new());
            Mutex::new(Filling { missing, partial: None, in_old, written: None })
        });
        let (filling, (new, pages, latest, failure)) = (filling.collect(), Default::default());
        Ok(Self { folder, listing, chunking, found, filling, new, pages, latest, failure })
    }

    /// The file that the latest chunk was in.
    pub(in crate::cli) fn latest(&self) -> Option<&Path> {
        self.listing.files.get(self.latest.load(Relaxed)).map(|it| it.path())
    }

    fn listed(&self, file: usize) -> &Path {
        self.listing.files[file].path()
    }

    /// The first guess prefers partial files, and the second has only old ones.
    fn place(&self, piece: &Piece, guess: usize) -> Option<Place> {
        let Found { partial, old, .. } = &self.found[piece.file];
        let has_it = |file: &Option<Stamp>| file.is_some_and(|it| it.len >= piece.end());
        (guess == 0 && has_it(partial))
            .then_some(Place::Partial)
            .or(has_it(old).then_some(Place::Old))
    }

    fn open(&self, file: usize, place: Place) -> io::Result<File> {
        let path = self.folder.path(self.listed(file));
        File::open(if place == Place::Partial { partial_of(&path) } else { path })
    }

    fn read_piece(&self, piece: &Piece, place: Place, into: &mut [u8]) -> io::Result<()> {
        self.open(piece.file, place)?.read_exact_at(into, piece.offset)
    }

    /// Whether a small file has come only because another in its chunk differs.
    fn is_unchanged(&self, piece: &Piece, bytes: &[u8]) -> bool {
        let is_all = self.listing.files[piece.file].value == bytes.len() as u64;
        is_all && self.found[piece.file].may_stay && {
            let mut old = vec![0; bytes.len()];
            self.read_piece(piece, Place::Old, &mut old).is_ok() && old == bytes
        }
    }

    fn keep_piece(&self, piece: &Piece, bytes: &[u8], place: Option<Place>) -> Result<()> {
        let (entry, found) = (&self.listing.files[piece.file], &self.found[piece.file]);
        let filling = &mut *self.filling[piece.file].lock();
        if place == Some(Place::Old) && found.may_stay && filling.partial.is_none() {
            filling.in_old.insert(piece.offset, bytes.len());
        } else {
            let partial = match &mut filling.partial {
                Some(open) => open,
                closed => closed.insert(Partial::open(&self.folder, entry, found)?),
            };
            if place != Some(Place::Partial) {
                let written = self.write(partial, piece, bytes);
                written.map_err(|cause| self.folder.cannot_write(entry.path(), cause))?;
            }
        }
        filling.missing -= 1;
        if filling.missing == 0
            && let Some(partial) = filling.partial.take()
        {
            self.copy_from_old(piece.file, &filling.in_old, &partial)?;
            let closed =
                partial.close().map_err(|cause| self.folder.cannot_write(entry.path(), cause));
            filling.written = Some(closed?);
            self.new.lock().extend(found.entry.is_none().then_some(piece.file));
        }
        Ok(())
    }

    fn write(&self, partial: &Partial, piece: &Piece, bytes: &[u8]) -> io::Result<()> {
        if bytes.len() < WRITE_BACK {
            return partial.write(bytes, piece.offset);
        }
        let began = processor_time();
        partial.write(bytes, piece.offset)?;
        let unwanted = self.pages.lock().note(piece, processor_time() - began);
        for Piece { file, offset, within } in unwanted {
            // It drops only what is on the disk by now.
            let open = self.open(file, Place::Partial).or_else(|_| self.open(file, Place::Old));
            let len = NonZero::new(within.len() as u64);
            let _ = open.map(|it| rustix::fs::fadvise(it, offset, len, Advice::DontNeed));
        }
        Ok(())
    }

    fn copy_from_old(
        &self,
        file: usize,
        pieces: &BTreeMap<u64, usize>,
        to: &Partial,
    ) -> Result<()> {
        let Some(&longest) = pieces.values().max() else { return Ok(()) };
        let (listed, mut buffer) = (self.listed(file), vec![0; longest]);
        let old = self.open(file, Place::Old).map_err(|_| self.disturbed(listed))?;
        let copied = pieces.iter().try_for_each(|(&offset, &len)| {
            old.read_exact_at(&mut buffer[..len], offset)?;
            to.write(&buffer[..len], offset)
        });
        if old.metadata().ok().map(|it| Stamp::of(&it)) != self.found[file].old {
            return Err(self.disturbed(listed));
        }
        copied.map_err(|cause| self.folder.cannot_write(listed, cause))
    }

    fn disturbed(&self, listed: &Path) -> Error {
        let path = self.folder.path(listed);
        let message = format!("something else has changed {} during the pull", path.display());
        Error::new(Code::DataLoss, message).with_remedy("pull again, which resumes")
    }
}

impl Chunks for Destination {
    fn count(&self) -> usize {
        self.chunking.count()
    }

    fn size(&self, index: usize) -> usize {
        self.chunking.size_of(index)
    }

    fn read(&self, index: usize, into: &mut [u8]) -> Result<()> {
        self.chunking.pieces(index).try_for_each(|piece| {
            let into = &mut into[piece.within.clone()];
            // A partial file that has gone has been put in its place.
            let is_partial = !self.filling[piece.file].lock().in_old.contains_key(&piece.offset);
            match is_partial && self.read_piece(&piece, Place::Partial, into).is_ok() {
                true => Ok(()),
                false => self.read_piece(&piece, Place::Old, into),
            }
            .map_err(|cause| Error::io("cannot read its copy", cause))
        })
    }
}

impl Replica for Destination {
    fn guesses(&self, index: usize) -> usize {
        let places = |guess| {
            self.chunking.pieces(index).map(|it| self.place(&it, guess)).collect::<Option<Vec<_>>>()
        };
        match (places(0), places(1)) {
            (None, _) => 0,
            (Some(first), Some(second)) if first != second => 2,
            _ => 1,
        }
    }

    fn guess(&self, index: usize, guess: usize, into: &mut [u8]) -> Result<()> {
        self.chunking.pieces(index).try_for_each(|piece| {
            let place = self.place(&piece, guess).expect("it has this guess");
            let read = self.read_piece(&piece, place, &mut into[piece.within.clone()]);
            read.map_err(|cause| Error::io("cannot read its copy", cause))
        })
    }

    fn keep(&self, index: usize, bytes: &[u8], guess: Option<usize>) -> Result<()> {
        self.failure.check()?;
        let keep = |piece: Piece| {
            let bytes = &bytes[piece.within.clone()];
            let place = match guess {
                Some(guess) => self.place(&piece, guess),
                None => self.is_unchanged(&piece, bytes).then_some(Place::Old),
            };
            self.latest.store(piece.file, Relaxed);
            self.keep_piece(&piece, bytes, place)
        };
        self.chunking.pieces(index).try_for_each(keep).map_err(|error| self.failure.set(error))
    }
}
