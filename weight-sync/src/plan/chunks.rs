//! Packs the parts of a reader's boxes into chunks: the unit of a request, a digest and a relay.

use indexmap::IndexMap;
use transport_core::DType;

use crate::{
    boxes::{Area, Holder, Pieces, PiecesWriter, Span, relative, split_off, volume},
    bytes::width,
};

pub const MAX_CHUNK_BYTES: usize = 4 << 20;
const MIN_CHUNK_BYTES: usize = 128 << 10;
/// Each relay in a chain adds the time of a chunk, so a plan has at least about so many.
const CHUNKS: usize = 256;
const MAX_PIECES: usize = 8192;
/// Smaller pieces cost more to describe one by one than to copy twice.
const MIN_PIECE_BYTES: usize = 4096;

/// Boxes from one rank, all of one type.
pub struct Chunk {
    pub owner: u32,
    /// The boxes within the owner's shards, and the same ones within the reader's.
    pub remote: Pieces,
    pub local: Pieces,
    pub wire: DType,
    pub local_dtype: DType,
    /// Whether it travels as one array of bytes, and not straight into the reader's tensors.
    pub is_flat: bool,
    pub wire_bytes: usize,
}

impl Chunk {
    pub fn local_bytes(&self) -> usize {
        self.wire_bytes / width(self.wire) * width(self.local_dtype)
    }
}

/// The type of some elements at the trainer, on the way, and at the reader.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Types {
    pub stored: DType,
    pub wire: DType,
    pub local: DType,
}

#[derive(Default)]
struct Open {
    remote: PiecesWriter,
    local: PiecesWriter,
    pieces: usize,
    elements: usize,
}

#[derive(Clone, Copy, Default)]
struct Load {
    bits: usize,
    chunks: usize,
}

pub struct Chunker {
    chunk_bytes: usize,
    open: IndexMap<(u32, Types), Open, hashbrown::DefaultHashBuilder>,
    loads: hashbrown::HashMap<u32, Load>,
    /// Each with its number among those of its owner.
    done: Vec<(usize, Chunk)>,
}

impl Chunker {
    pub fn for_total(bytes: usize) -> Self {
        let chunk_bytes = (bytes / CHUNKS).clamp(MIN_CHUNK_BYTES, MAX_CHUNK_BYTES);
        let (open, loads, done) = Default::default();
        Self { chunk_bytes, open, loads, done }
    }

    /// Adds `part`, which lies in the box `held` of these holders, and in the reader's box `wanted`.
    pub fn add(
        &mut self,
        mut part: Area,
        types: Types,
        (held, holders): (&[Span], &[Holder]),
        (wanted, target): (&[Span], usize),
    ) {
        let (bits, mut later) = (types.wire.bits().unwrap_or(8), Vec::new());
        loop {
            let load = |it: &&Holder| self.loads.get(&it.rank).map_or(0, |load| load.bits);
            let Some(&Holder { rank, slot }) = holders.iter().min_by_key(load) else { return };
            let open = self.open.entry((rank, types)).or_default();
            let (room, count) = (self.chunk_bytes * 8 / bits - open.elements, volume(&part));
            if count <= room && open.pieces < MAX_PIECES {
                open.remote.push(slot as usize, &relative(&part, held));
                open.local.push(target, &relative(&part, wanted));
                (open.pieces, open.elements) = (open.pieces + 1, open.elements + count);
                self.loads.entry(rank).or_default().bits += count * bits;
                let Some(next) = later.pop() else { return };
                part = next;
                continue;
            }
            let axis = part.iter().position(|span| span.len() > 1).filter(|_| count > room);
            let rows = axis.map_or(0, |axis| match count / part[axis].len() {
                // So that no byte of packed elements is split.
                1 => room / 8 * 8,
                row => room / row,
            });
            match axis.filter(|_| rows > 0 || open.pieces == 0) {
                Some(axis) => {
                    let at = part[axis].start + rows.max(1);
                    later.push(split_off(&mut part, axis, at));
                }
                None => {
                    let open = std::mem::take(open);
                    self.close((rank, types), open);
                }
            }
        }
    }

    fn close(&mut self, (owner, types): (u32, Types), open: Open) {
        let wire_bytes = open.elements * types.wire.bits().unwrap_or(8) / 8;
        let chunk = Chunk {
            owner,
            remote: open.remote.finish(),
            local: open.local.finish(),
            wire: types.wire,
            local_dtype: types.local,
            is_flat: types.wire != types.local || wire_bytes < open.pieces * MIN_PIECE_BYTES,
            wire_bytes,
        };
        let load = self.loads.entry(owner).or_default();
        load.chunks += 1;
        self.done.push((load.chunks, chunk));
    }

    /// The chunks, with their owners taking turns.
    pub fn finish(mut self) -> Vec<Chunk> {
        let open = std::mem::take(&mut self.open).into_iter().filter(|it| it.1.pieces > 0);
        open.for_each(|(key, open)| self.close(key, open));
        self.done.sort_by_key(|(number, chunk)| (*number, chunk.owner));
        self.done.into_iter().map(|it| it.1).collect()
    }
}
