//! How files are cut into chunks. Both sides work it out from the listing.

use std::ops::Range;

use super::Listing;

/// A chunk is about this part of the whole, within the bounds below. An interruption loses the few
/// that are under way, and each relay of a chain lags by one.
const FRACTION: u64 = 256;
const MIN_CHUNK: u64 = 128 << 10;
const MAX_CHUNK: u64 = 4 << 20;
/// Files share a chunk where they fit, since each chunk costs several messages. At most so many do.
const MAX_SHARING: usize = 256;

/// The part of a chunk that is in one file.
#[derive(Clone, Debug)]
pub(super) struct Piece {
    pub(super) file: usize,
    pub(super) offset: u64,
    /// Where it is in the chunk.
    pub(super) within: Range<usize>,
}

impl Piece {
    pub(super) fn end(&self) -> u64 {
        self.offset + self.within.len() as u64
    }
}

pub(super) struct Chunking {
    size: u64,
    lens: Vec<u64>,
    /// Small files that share one chunk, or a file with chunks of its own. Each has its first chunk.
    groups: Vec<(usize, Range<usize>)>,
    count: usize,
}

impl Chunking {
    pub(super) fn new(listing: &Listing) -> Self {
        let size = (listing.bytes() / FRACTION).clamp(MIN_CHUNK, MAX_CHUNK).next_power_of_two();
        let lens = Vec::from_iter(listing.files.iter().map(|it| it.value));
        let mut chunking = Self { size, lens, groups: Vec::new(), count: 0 };
        let mut shared = None;
        for (file, entry) in listing.files.iter().enumerate() {
            let len = entry.value;
            match (chunking.groups.last_mut(), &mut shared) {
                (Some((_, files)), Some(bytes))
                    if *bytes + len <= size && files.len() < MAX_SHARING =>
                {
                    (files.end, *bytes) = (file + 1, *bytes + len);
                }
                _ => {
                    chunking.groups.push((chunking.count, file..file + 1));
                    chunking.count += chunking.pieces_in(file);
                    shared = (len <= size).then_some(len);
                }
            }
        }
        chunking
    }

    pub(super) fn count(&self) -> usize {
        self.count
    }

    /// Even an empty file has one.
    pub(super) fn pieces_in(&self, file: usize) -> usize {
        self.lens[file].div_ceil(self.size).max(1) as usize
    }

    pub(super) fn pieces(&self, chunk: usize) -> impl Iterator<Item = Piece> {
        let (first, files) = &self.groups[self.groups.partition_point(|it| it.0 <= chunk) - 1];
        let offset = (chunk - first) as u64 * self.size;
        files.clone().scan(0, move |end, file| {
            let start = *end;
            *end += (self.lens[file] - offset).min(self.size) as usize;
            Some(Piece { file, offset, within: start..*end })
        })
    }

    pub(super) fn size_of(&self, chunk: usize) -> usize {
        self.pieces(chunk).map(|it| it.within.len()).sum()
    }
}
