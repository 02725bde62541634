//! Kernels for x86-64 with AVX, which move runs of 1, 2, 4 or 8 bytes a vector at a time.
//!
//! A store only ever covers neighbouring runs. Where a row is no multiple of a vector, its last
//! vector overlaps the one before.

use std::arch::x86_64::{
    __m128i, _mm_or_si128, _mm_shuffle_epi8, _mm_unpackhi_epi8, _mm_unpackhi_epi16,
    _mm_unpackhi_epi32, _mm_unpackhi_epi64, _mm_unpacklo_epi8, _mm_unpacklo_epi16,
    _mm_unpacklo_epi32, _mm_unpacklo_epi64,
};

use super::{
    Ends, Grid, Line,
    loops::{for_steps, min, unrolled},
    moves::{CACHE_LINE, load, prefetch_line, store},
    scalar,
};

const VECTOR: usize = 16;
/// The most vectors that are shuffled into one.
const MAX_SOURCES: usize = 4;

/// For each byte of a result, which byte of a source it is.
type Mask = [u8; VECTOR];
/// Takes nothing from its source.
const NONE: Mask = [0x80; VECTOR];

const ZERO: __m128i = vector([0; VECTOR]);

#[inline(always)]
const fn vector(bytes: [u8; VECTOR]) -> __m128i {
    // SAFETY: the two have one size, and a vector may hold any bits.
    unsafe { std::mem::transmute(bytes) }
}

/// A [`Kernel`](super::Kernel).
///
/// # Safety
/// As for any kernel, and the processor must have AVX.
#[target_feature(enable = "avx")]
pub(super) unsafe fn copy(ends: Ends, grid: &Grid) {
    let Grid { run, inner, outer } = *grid;
    if !matches!(run, 1 | 2 | 4 | 8) || inner.to != run as isize {
        // SAFETY: the caller's promise.
        return unsafe { scalar::copy(ends, grid) };
    }
    let lanes = VECTOR >> run.trailing_zeros();
    let (is_wide, is_tall) = (inner.len >= lanes, outer.len >= lanes);
    let is_crossed = outer.from == run as isize;
    let is_dense = |stride: isize, len: usize| stride == (len * run) as isize;
    // How many bytes of the source hold one vector's runs.
    let span = inner.from.unsigned_abs().saturating_mul(lanes - 1).saturating_add(run);
    let sources = span.div_ceil(VECTOR);
    // SAFETY: the caller's promise, and each arm checks what its kernel asks for.
    unsafe {
        match (inner.len, outer.len) {
            (2, _) if is_crossed && is_tall && is_dense(outer.to, 2) => interleave::<2>(ends, grid),
            (3, _) if is_crossed && is_tall && is_dense(outer.to, 3) => interleave::<3>(ends, grid),
            (4, _) if is_crossed && is_tall && is_dense(outer.to, 4) => interleave::<4>(ends, grid),
            (_, 2) if is_crossed && is_wide && is_dense(inner.from, 2) => separate::<2>(ends, grid),
            (_, 3) if is_crossed && is_wide && is_dense(inner.from, 3) => separate::<3>(ends, grid),
            (_, 4) if is_crossed && is_wide && is_dense(inner.from, 4) => separate::<4>(ends, grid),
            _ if is_crossed
                && (is_wide || is_tall)
                && min(inner.len, outer.len) >= 2.max(lanes / 4) =>
            {
                match run {
                    1 => transpose::<16>(ends, inner, outer),
                    2 => transpose::<8>(ends, inner, outer),
                    4 => transpose::<4>(ends, inner, outer),
                    _ => transpose::<2>(ends, inner, outer),
                }
            }
            _ if is_wide && span >= VECTOR && sources <= MAX_SOURCES && sources < lanes => {
                match sources {
                    1 => pick::<1>(ends, grid, span),
                    2 => pick::<2>(ends, grid, span),
                    3 => pick::<3>(ends, grid, span),
                    _ => pick::<4>(ends, grid, span),
                }
            }
            _ => scalar::copy(ends, grid),
        }
    }
}

/// Runs `$body` at the starts of groups of `lanes` that cover `start..end`, none past `end`.
/// `end` must be at least `lanes`.
macro_rules! for_groups {
    ($at:ident in $start:expr, $end:expr, $lanes:expr, $body:block) => {{
        for_steps!(next in $start, $end, $lanes, {
            let $at = min(next, $end - $lanes);
            $body
        })
    }};
}

/// Transposes with the widest loads and stores that fit. A piece of a view with long rows has only
/// a few of them.
///
/// # Safety
/// As for [`copy`]. A vector must hold `LANES` runs, and the destination must be dense along
/// `inner` and the source along `outer`. One axis must be at least a vector long, and the other at
/// least two runs and four bytes.
#[target_feature(enable = "avx")]
unsafe fn transpose<const LANES: usize>(ends: Ends, inner: Line, outer: Line) {
    let run = VECTOR / LANES;
    // SAFETY: the caller's promise, and no load or store is longer than its axis.
    unsafe {
        match (outer.len * run, inner.len * run) {
            (..8, _) if LANES >= 8 => transpose_tiles::<LANES, 4, 16>(ends, inner, outer),
            (_, ..8) if LANES >= 8 => transpose_tiles::<LANES, 16, 4>(ends, inner, outer),
            (..16, _) if LANES >= 4 => transpose_tiles::<LANES, 8, 16>(ends, inner, outer),
            (_, ..16) if LANES >= 4 => transpose_tiles::<LANES, 16, 8>(ends, inner, outer),
            _ => transpose_tiles::<LANES, 16, 16>(ends, inner, outer),
        }
    }
}

/// Transposes in tiles of a cache line each way, and fetches each tile during the one before.
///
/// # Safety
/// As for [`transpose`]. `outer` must be at least `LOAD` bytes long, and `inner` `STORE`.
#[target_feature(enable = "avx")]
unsafe fn transpose_tiles<const LANES: usize, const LOAD: usize, const STORE: usize>(
    ends: Ends,
    inner: Line,
    outer: Line,
) {
    let run = VECTOR / LANES;
    let side = CACHE_LINE / run;
    // The side with the longer pitch is the one that is not in the cache. Follow its rows.
    let follows_source = inner.from.unsigned_abs() > outer.to.unsigned_abs();
    let after = |(top, left): (usize, usize)| match follows_source {
        true if top + side < outer.len => (top + side, left),
        true => (0, left + side),
        false if left + side < inner.len => (top, left + side),
        false => (top + side, 0),
    };
    let ends_of = |(top, left)| (min(outer.len, top + side), min(inner.len, left + side));
    let mut tile = (0, 0);
    while tile.0 < outer.len && tile.1 < inner.len {
        let next = after(tile);
        let (bottom, right) = ends_of(next);
        // A row of a tile lies in two lines, but the tile before it has loaded the first.
        for_steps!(column in next.1, right, 1, {
            let from = ends.along(inner, column).from;
            prefetch_line(from.wrapping_add(bottom * run - 1));
            if next.0 == 0 {
                prefetch_line(from);
            }
        });
        for_steps!(row in next.0, bottom, 1, {
            let to = ends.along(outer, row).to;
            prefetch_line(to.wrapping_add(right * run - 1));
            if next.1 == 0 {
                prefetch_line(to);
            }
        });
        let (bottom, right) = ends_of(tile);
        // A long pitch can map all rows to one set of the cache, so finish those lines at once.
        let (height, width) = (LOAD / run, STORE / run);
        if follows_source {
            for_groups!(column in tile.1, right, width, {
                for_groups!(row in tile.0, bottom, height, {
                    let corner = ends.along(outer, row).along(inner, column);
                    // SAFETY: the block lies within the grid.
                    unsafe { transpose_block::<LANES, LOAD, STORE>(corner, inner.from, outer.to) };
                });
            });
        } else {
            for_groups!(row in tile.0, bottom, height, {
                for_groups!(column in tile.1, right, width, {
                    let corner = ends.along(outer, row).along(inner, column);
                    // SAFETY: the block lies within the grid.
                    unsafe { transpose_block::<LANES, LOAD, STORE>(corner, inner.from, outer.to) };
                });
            });
        }
        tile = next;
    }
}

/// # Safety
/// The source must be valid for a row of `LOAD` bytes for each run in `STORE` bytes, at its pitch,
/// and the destination the other way round. The processor must have AVX.
#[inline(always)]
unsafe fn transpose_block<const LANES: usize, const LOAD: usize, const STORE: usize>(
    Ends { from, to }: Ends,
    from_pitch: isize,
    to_pitch: isize,
) {
    let mut rows = [ZERO; LANES];
    unrolled!(at in STORE * LANES / VECTOR, {
        // SAFETY: the caller's promise.
        rows[at] = unsafe { load::<LOAD>(row(from, at, from_pitch)) };
    });
    // Each round rotates the bits of an element's index by one, so these swap its row and column.
    unrolled!(_round in LANES.ilog2(), {
        rows = zip_halves(rows);
    });
    unrolled!(at in LOAD * LANES / VECTOR, {
        // SAFETY: the caller's promise.
        unsafe { store::<STORE>(row(to, at, to_pitch).cast_mut(), rows[at]) };
    });
}

#[inline(always)]
fn row(first: *const u8, at: usize, pitch: isize) -> *const u8 {
    first.wrapping_offset(pitch.wrapping_mul(at as isize))
}

/// The elements of the first and the second half of `rows`, in turns.
#[inline(always)]
fn zip_halves<const LANES: usize>(rows: [__m128i; LANES]) -> [__m128i; LANES] {
    let mut zipped = rows;
    unrolled!(at in LANES / 2, {
        let (a, b) = (rows[at], rows[at + LANES / 2]);
        // SAFETY: every x86-64 processor has these instructions.
        let (low, high) = unsafe {
            match LANES {
                16 => (_mm_unpacklo_epi8(a, b), _mm_unpackhi_epi8(a, b)),
                8 => (_mm_unpacklo_epi16(a, b), _mm_unpackhi_epi16(a, b)),
                4 => (_mm_unpacklo_epi32(a, b), _mm_unpackhi_epi32(a, b)),
                _ => (_mm_unpacklo_epi64(a, b), _mm_unpackhi_epi64(a, b)),
            }
        };
        (zipped[2 * at], zipped[2 * at + 1]) = (low, high);
    });
    zipped
}

/// Merges `N` planes into pixels of `N` runs, as from CHW to HWC.
///
/// # Safety
/// As for [`copy`]. `inner` must be `N` long and `outer` at least a vector, the destination dense
/// along both, and the source along `outer`.
#[target_feature(enable = "avx")]
unsafe fn interleave<const N: usize>(ends: Ends, &Grid { run, inner, outer }: &Grid) {
    let masks = &const { plane_masks::<N>(true) }[run.ilog2() as usize];
    let lanes = VECTOR / run;
    for_groups!(at in 0, outer.len, lanes, {
        // SAFETY: those are `lanes` runs of each plane, and as many whole pixels.
        unsafe { shuffle(ends.along(outer, at), (inner.from, VECTOR as isize), masks) };
    });
}

/// Splits pixels of `N` runs into `N` planes, as from HWC to CHW.
///
/// # Safety
/// As for [`copy`]. `outer` must be `N` long and `inner` at least a vector, the source dense along
/// both, and the destination along `inner`.
#[target_feature(enable = "avx")]
unsafe fn separate<const N: usize>(ends: Ends, &Grid { run, inner, outer }: &Grid) {
    let masks = &const { plane_masks::<N>(false) }[run.ilog2() as usize];
    let lanes = VECTOR / run;
    for_groups!(at in 0, inner.len, lanes, {
        // SAFETY: those are `lanes` whole pixels, and as many runs of each plane.
        unsafe { shuffle(ends.along(inner, at), (VECTOR as isize, outer.to), masks) };
    });
}

/// The masks between `N` planes and their pixels: by the run's logarithm, the result and the
/// source.
const fn plane_masks<const N: usize>(to_pixels: bool) -> [[[Mask; N]; N]; 4] {
    let mut masks = [[[NONE; N]; N]; 4];
    let mut index = 0;
    while index < 4 * N * VECTOR {
        let (log, byte) = (index / (N * VECTOR), index % (N * VECTOR));
        let (vector, in_vector) = (byte / VECTOR, byte % VECTOR);
        let (plane, in_plane) =
            ((byte >> log) % N, (((byte >> log) / N) << log) + byte % (1 << log));
        match to_pixels {
            true => masks[log][vector][plane][in_vector] = in_plane as u8,
            false => masks[log][plane][vector][in_plane] = in_vector as u8,
        }
        index += 1;
    }
    masks
}

/// Makes `N` vectors out of `N`.
///
/// # Safety
/// Each side must be valid for `N` vectors at its pitch, and the processor must have AVX.
#[inline(always)]
unsafe fn shuffle<const N: usize>(
    Ends { from, to }: Ends,
    (from_pitch, to_pitch): (isize, isize),
    masks: &[[Mask; N]; N],
) {
    let mut sources = [ZERO; N];
    unrolled!(at in N, {
        // SAFETY: the caller's promise.
        sources[at] = unsafe { load::<VECTOR>(row(from, at, from_pitch)) };
    });
    unrolled!(at in N, {
        // SAFETY: the caller's promise.
        unsafe { store::<VECTOR>(row(to, at, to_pitch).cast_mut(), combine(&sources, &masks[at])) };
    });
}

/// # Safety
/// The processor must have AVX.
#[inline(always)]
unsafe fn combine<const N: usize>(sources: &[__m128i; N], masks: &[Mask; N]) -> __m128i {
    let mut result = ZERO;
    unrolled!(at in N, {
        // SAFETY: the caller's promise.
        result = unsafe { _mm_or_si128(result, _mm_shuffle_epi8(sources[at], vector(masks[at]))) };
    });
    result
}

/// Packs runs that lie a few bytes apart, forwards or backwards, as in `[::2]` and `[::-1]`.
///
/// # Safety
/// As for [`copy`]. `inner` must be at least a vector long, and the destination dense along it. One
/// vector's runs must take `span` bytes of the source: at least one vector, and `N` when rounded
/// up.
#[target_feature(enable = "avx")]
unsafe fn pick<const N: usize>(ends: Ends, &Grid { run, inner, outer }: &Grid, span: usize) {
    let lanes = VECTOR / run;
    let lowest = inner.from.min(0) * (lanes as isize - 1);
    // The last load ends with the last run, so that nothing beyond that is read.
    let mut starts: [usize; N] = std::array::from_fn(|source| source * VECTOR);
    starts[N - 1] = span - VECTOR;
    let mut masks = [NONE; N];
    for_steps!(byte in 0, VECTOR, 1, {
        let at =
            ((byte >> run.ilog2()) as isize * inner.from - lowest) as usize + (byte & (run - 1));
        masks[at / VECTOR][byte] = (at - starts[at / VECTOR]) as u8;
    });
    for_steps!(row in 0, outer.len, 1, {
        let ends = ends.along(outer, row).offset(lowest, 0);
        for_groups!(at in 0, inner.len, lanes, {
            let Ends { from, to } = ends.along(inner, at);
            let mut sources = [ZERO; N];
            unrolled!(source in N, {
                // SAFETY: that lies between the lowest and the highest byte of these `lanes` runs.
                sources[source] = unsafe { load::<VECTOR>(from.wrapping_add(starts[source])) };
            });
            // SAFETY: the destination has those runs back to back.
            unsafe { store::<VECTOR>(to, combine(&sources, &masks)) };
        });
    });
}
