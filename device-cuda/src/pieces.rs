//! Memory that is mapped piece by piece, with `cuMemCreate` and `cuMemMap`: PyTorch's expandable
//! segments, and vLLM's allocator.
//!
//! Each piece has a handle of its own, which is a file descriptor or, where NVIDIA's IMEX service
//! runs, a fabric handle. Its allocator chose that. It may also put other pieces at the same addresses.

use std::{
    fmt,
    hash::{DefaultHasher, Hash, Hasher},
    ops::Range,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
    sync::Arc,
};

use cudarc::driver::sys::{
    CUmemAllocationHandleType, CUmemGenericAllocationHandle,
    CUpointer_attribute::{self, *},
};
use transport_core::{Buffer, Code, Error, PieceHandle, Pieces, Region, Result};

use crate::{
    context::Context,
    driver::{self, Failure, clean_up, output},
    pointer::{address, attribute, attributes, pointer},
};

const AS_FILE: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
const AS_FABRIC: CUmemAllocationHandleType = CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_FABRIC;
const FABRIC_HANDLE_LEN: usize = 64;
/// No piece is smaller, and all are aligned to it.
const GRANULE: u64 = 2 << 20;

#[derive(Clone, Copy, PartialEq, Hash)]
struct Piece {
    base: u64,
    len: u64,
    /// Of the mapping, and of the memory behind it. Neither is used twice in a process.
    ids: [u64; 2],
}

impl Piece {
    /// The one that `address` lies in, if any. Memory of any other kind counts as one piece.
    fn at(address: u64) -> Result<Option<Self>, Failure> {
        const NAMES: [CUpointer_attribute; 5] = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_BUFFER_ID,
            CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID,
            CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR,
            CU_POINTER_ATTRIBUTE_MAPPING_SIZE,
        ];
        // The call for several attributes is not documented to know the last three.
        let [memory_type, id, block, base, len] = match attributes(address, NAMES) {
            Ok(all @ [memory_type, .., len]) if memory_type == 0 || len > 0 => all,
            _ => attributes(address, [NAMES[0]]).map(|_| NAMES.map(|it| attribute(address, it)))?,
        };
        let is_inside = address.checked_sub(base).is_some_and(|offset| offset < len);
        let (base, len) = if is_inside { (base, len) } else { (address, u64::MAX - address) };
        Ok((memory_type != 0).then_some(Self { base, len, ids: [id, block] }))
    }

    /// Where the piece or the unmapped granule at `address` ends.
    fn end(piece: Option<Self>, address: u64) -> u64 {
        piece.map_or((address + 1).next_multiple_of(GRANULE), |it| it.base.saturating_add(it.len))
    }

    /// Those that `buffer` lies in, with `None` for each granule of it that is not mapped.
    fn all_of(buffer: &Buffer) -> Result<Vec<Option<Self>>, Failure> {
        let (mut at, mut all) = (address(buffer), Vec::new());
        while at < address(buffer) + buffer.len() as u64 {
            let piece = Self::at(at)?;
            at = Self::end(piece, at);
            all.push(piece);
        }
        Ok(all)
    }
}

fn fingerprint(pieces: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    pieces.hash(&mut hasher);
    hasher.finish()
}

/// Stands for what is mapped at the addresses of `buffer` now.
pub(crate) fn backing(buffer: &Buffer) -> Result<u64> {
    let pieces = Piece::all_of(buffer)?;
    if pieces.iter().all(Option::is_none) {
        return Err(unmapped(buffer));
    }
    Ok(fingerprint(pieces))
}

fn unmapped(buffer: &Buffer) -> Error {
    let why =
        format!("the memory in {buffer:?} is freed or unmapped, as by a model that is asleep");
    Error::new(Code::FailedPrecondition, why)
}

/// The addresses in a buffer at which nothing is mapped, in order.
struct Gaps(Vec<Range<u64>>);

impl Gaps {
    fn of(buffer: &Buffer) -> Result<Self> {
        let (mut at, mut gaps) = (address(buffer), Vec::new());
        for piece in Piece::all_of(buffer)? {
            let end = Piece::end(piece, at);
            gaps.extend(piece.is_none().then_some(at..end));
            at = end;
        }
        Ok(Self(gaps))
    }

    fn meet(&self, region: &Region) -> bool {
        !self.0.is_empty()
            && region.runs().any(|run| {
                let start = run.address().addr() as u64;
                let next = self.0.get(self.0.partition_point(|gap| gap.end <= start));
                next.is_some_and(|gap| gap.start < start + run.len as u64)
            })
    }
}

/// Refuses a region on a GPU that reaches into a gap. A kernel that did would end the context.
pub(crate) fn check_mapped(region: &Region) -> Result<()> {
    let mut at = 0;
    for view in region.views() {
        let (buffer, part) = (view.buffer, region.slice(at..at + view.range.len()));
        // The engine drops what is attached when the mappings change, but a copy by hand does not.
        let known = buffer.attachment(0, || Gaps::of(buffer))?;
        if known.meet(&part) && Gaps::of(buffer)?.meet(&part) {
            return Err(unmapped(buffer));
        }
        at += part.len();
    }
    Ok(())
}

/// The driver leaves the descriptors that it makes open in programs that this one runs, where they
/// would keep the memory from being freed.
pub(crate) fn close_on_exec(file: &OwnedFd) {
    // SAFETY: it sets a flag of an open descriptor, which cannot fail.
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETFD, libc::FD_CLOEXEC) };
}

/// A reference to a piece. A mapping or a shareable handle keeps the piece without it.
pub(crate) struct Retained(pub(crate) CUmemGenericAllocationHandle);

impl Retained {
    fn at(address: u64) -> Result<Self, Failure> {
        // SAFETY: it writes one handle, and only looks the address up.
        output(|it| unsafe { driver::cuMemRetainAllocationHandle(it, pointer(address).cast()) })
            .map(Self)
    }

    fn export(&self, kind: CUmemAllocationHandleType) -> Result<PieceHandle, Failure> {
        let mut shared = [0u64; FABRIC_HANDLE_LEN / 8];
        // SAFETY: there is room for either kind.
        unsafe {
            driver::cuMemExportToShareableHandle(shared.as_mut_ptr().cast(), self.0, kind, 0)
        }?;
        if kind == AS_FABRIC {
            return Ok(PieceHandle::Bytes(shared.into_iter().flat_map(u64::to_le_bytes).collect()));
        }
        // SAFETY: the driver has written a new descriptor there, which is ours.
        let file = unsafe { OwnedFd::from_raw_fd(shared[0] as i32) };
        close_on_exec(&file);
        Ok(PieceHandle::File(file))
    }

    pub(crate) fn import(handle: &mut PieceHandle) -> Result<Self> {
        let (shared, kind) = match handle {
            PieceHandle::File(file) => (pointer(file.as_raw_fd() as u64), AS_FILE),
            PieceHandle::Bytes(it) if it.len() == FABRIC_HANDLE_LEN => (it.as_mut_ptr(), AS_FABRIC),
            PieceHandle::Bytes(_) => return Err(Error::protocol("a malformed fabric handle")),
        };
        // SAFETY: it takes a descriptor as the pointer, or reads a fabric handle there, and checks it.
        Ok(Self(output(|it| unsafe {
            driver::cuMemImportFromShareableHandle(it, shared.cast(), kind)
        })?))
    }
}

impl Drop for Retained {
    fn drop(&mut self) {
        // SAFETY: this gives back the one reference that it stands for.
        clean_up(|| unsafe { driver::cuMemRelease(self.0) });
    }
}

/// The pieces of a buffer of this process. It does not keep them from being unmapped or freed.
pub(crate) struct Exported {
    context: Arc<Context>,
    pieces: Vec<Piece>,
    kind: CUmemAllocationHandleType,
}

impl Exported {
    /// The context must be current.
    pub(crate) fn of(context: &Arc<Context>, buffer: &Buffer) -> Result<Self> {
        let refuse = |why, remedy| Error::new(Code::FailedPrecondition, why).with_remedy(remedy);
        let other_memory = "allocate it with `empty`, or with PyTorch's native allocator";
        if Retained::at(address(buffer)).is_err() {
            let why = "CUDA IPC takes only memory from cudaMalloc or cuMemCreate, and this is pooled or managed";
            return Err(refuse(why, other_memory));
        }
        let pieces = Option::from_iter(Piece::all_of(buffer)?);
        let pieces: Vec<_> =
            pieces.ok_or_else(|| refuse("part of it is not mapped", other_memory))?;
        let mut allowed = u64::MAX;
        for piece in &pieces {
            allowed &= attributes(piece.base, [CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES])?[0];
        }
        let kind = [AS_FILE, AS_FABRIC].into_iter().find(|kind| allowed & u64::from(kind.0) != 0);
        let kind = kind.ok_or_else(|| {
            let remedy = "for PyTorch, set TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC=1";
            refuse("its allocator did not ask cuMemCreate for a shareable handle", remedy)
        })?;
        Ok(Self { context: context.clone(), pieces, kind })
    }

    pub(crate) fn id(&self) -> u64 {
        fingerprint(&self.pieces)
    }

    pub(crate) fn base(&self) -> u64 {
        self.pieces[0].base
    }

    /// Their lengths, each with how often it repeats.
    pub(crate) fn lens(&self) -> Vec<(u64, u32)> {
        let alike = self.pieces.chunk_by(|a, b| a.len == b.len);
        alike.map(|alike| (alike[0].len, alike.len() as u32)).collect()
    }
}

impl Pieces for Exported {
    fn handles(&self, first: usize) -> Result<Vec<PieceHandle>> {
        let rest = self.pieces.get(first..).filter(|rest| !rest.is_empty());
        let rest = rest.ok_or_else(|| Error::protocol("it asked for a piece past the last"))?;
        let _current = self.context.enter()?;
        let export = |piece: &Piece| {
            let retained = Retained::at(piece.base)?;
            if Piece::at(piece.base)? != Some(*piece) {
                return Err(Error::new(Code::FailedPrecondition, "the memory has been unmapped"));
            }
            Ok(retained.export(self.kind)?)
        };
        rest.iter().take(PieceHandle::BATCH).map(export).collect()
    }

    fn are_stale(&self) -> bool {
        let mut is_stale = false;
        clean_up(|| {
            for piece in &self.pieces {
                is_stale |= Piece::at(piece.base)? != Some(*piece);
            }
            Ok(())
        });
        is_stale
    }
}

impl fmt::Debug for Exported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} pieces", self.pieces.len())
    }
}
