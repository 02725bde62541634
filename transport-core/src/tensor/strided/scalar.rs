//! Kernels for any processor and any run length, which move one run at a time.

use super::{
    Dim, Ends, Grid, Line,
    loops::{for_steps, min, unrolled},
    moves::{CACHE_LINE, move_bytes, prefetch},
};
use crate::tensor::copy_racy;

/// A longer run is worth a call of `memmove`.
const MAX_INLINE: usize = 256;
/// The processor finds the rest of a longer run by itself.
const MAX_PREFETCH: usize = 256;
/// How far prefetching runs ahead, in bytes and in runs.
const AHEAD_BYTES: usize = 8192;
const MAX_AHEAD: usize = 16;
/// The side of a tile, in runs. Its lines on both sides fit the first-level cache.
const TILE: usize = 32;
/// An inner loop over fewer runs costs more than its work.
const MIN_INNER: usize = 8;

/// Calls `$kernel` with the `WORD` and `EXACT` of [`move_run`] that suit `$run`.
macro_rules! for_run {
    ($run:expr, $kernel:ident $arguments:tt) => {
        match $run {
            1 => $kernel::<1, true> $arguments,
            2 => $kernel::<2, true> $arguments,
            3 => $kernel::<2, false> $arguments,
            4 => $kernel::<4, true> $arguments,
            5..8 => $kernel::<4, false> $arguments,
            8 => $kernel::<8, true> $arguments,
            9..16 => $kernel::<8, false> $arguments,
            16 => $kernel::<16, true> $arguments,
            _ => $kernel::<16, false> $arguments,
        }
    };
}

/// Copies a run of `WORD` bytes if `EXACT`. Otherwise it is longer, and under two words unless
/// `WORD` is 16. The last word then overlaps the one before, and so stays inside the run.
///
/// # Safety
/// `ends` must be valid for `run` bytes, and `run` as described.
#[inline(always)]
unsafe fn move_run<const WORD: usize, const EXACT: bool>(Ends { from, to }: Ends, run: usize) {
    // SAFETY: every word starts at or before `run - WORD`.
    unsafe {
        if !EXACT && WORD == 16 && run > MAX_INLINE {
            return copy_racy(from, to, run);
        }
        move_bytes::<WORD>(from, to);
        if !EXACT {
            let (mut at, last) = (WORD, run - WORD);
            while WORD == 16 && at < last {
                move_bytes::<WORD>(from.add(at), to.add(at));
                at += WORD;
            }
            move_bytes::<WORD>(from.add(last), to.add(last));
        }
    }
}

fn runs_ahead(run: usize) -> usize {
    (AHEAD_BYTES / run).clamp(1, MAX_AHEAD)
}

/// A [`Kernel`](super::Kernel).
///
/// # Safety
/// As for any kernel.
pub(super) unsafe fn copy(ends: Ends, grid: &Grid) {
    // SAFETY: the caller's promise, and the macro picks the word.
    unsafe {
        if grid.run >= CACHE_LINE {
            return copy_long_runs(ends, grid);
        }
        for_run!(grid.run, copy_tiles(ends, grid))
    }
}

/// # Safety
/// As for [`copy`] and [`move_run`].
unsafe fn copy_tiles<const WORD: usize, const EXACT: bool>(ends: Ends, grid: &Grid) {
    let Grid { run, mut inner, mut outer } = *grid;
    let is_crossed = outer.from != 0 && outer.from.unsigned_abs() < inner.from.unsigned_abs();
    let (width, height) = if inner.len < MIN_INNER && inner.len < outer.len {
        (inner, outer) = (outer, inner);
        (TILE * TILE / MIN_INNER, outer.len)
    } else if is_crossed {
        (TILE, TILE)
    } else {
        (inner.len, outer.len)
    };
    for_steps!(top in 0, outer.len, height, {
        for_steps!(left in 0, inner.len, width, {
            let line = Line { len: min(width, inner.len - left), ..inner };
            for_steps!(row in top, min(outer.len, top + height), 1, {
                let start = ends.along(outer, row).along(inner, left);
                // SAFETY: the line is part of a row of the grid.
                unsafe { copy_line::<WORD, EXACT>(start, line, run) };
            });
        });
    });
}

/// # Safety
/// As for [`move_run`], at each position of `line`.
#[inline(always)]
unsafe fn copy_line<const WORD: usize, const EXACT: bool>(mut ends: Ends, line: Line, run: usize) {
    let mut left = line.len;
    while left >= 4 {
        unrolled!(_at in 4, {
            // SAFETY: the two loops take `line.len` steps in all.
            unsafe { move_run::<WORD, EXACT>(ends, run) };
            ends = ends.offset(line.from, line.to);
        });
        left -= 4;
    }
    while left > 0 {
        // SAFETY: as above.
        unsafe { move_run::<WORD, EXACT>(ends, run) };
        (ends, left) = (ends.offset(line.from, line.to), left - 1);
    }
}

/// Runs of whole cache lines gain nothing from tiles, but the processor cannot guess the next one.
///
/// # Safety
/// As for [`copy`], with runs of over 16 bytes.
unsafe fn copy_long_runs(ends: Ends, &Grid { run, inner, outer }: &Grid) {
    let (ahead, len) = (runs_ahead(run), min(run, MAX_PREFETCH));
    let (mut next_row, mut next) = (ahead / inner.len, ahead % inner.len);
    for_steps!(row in 0, outer.len, 1, {
        for_steps!(at in 0, inner.len, 1, {
            let coming = ends.along(outer, next_row).along(inner, next);
            if inner.from != run as isize {
                prefetch(coming.from, len);
            }
            if inner.to != run as isize {
                prefetch(coming.to, len);
            }
            (next_row, next) =
                if next + 1 < inner.len { (next_row, next + 1) } else { (next_row + 1, 0) };
            // SAFETY: that is a run of the grid.
            unsafe { move_run::<16, false>(ends.along(outer, row).along(inner, at), run) };
        });
    });
}

/// Copies the run at each position of an axis that has pages.
///
/// # Safety
/// As for a [`Kernel`](super::Kernel), for those runs.
pub(super) unsafe fn copy_pages(ends: Ends, dim: &Dim, run: usize) {
    // SAFETY: the caller's promise, and the macro picks the word.
    unsafe { for_run!(run, copy_listed(ends, dim, run)) }
}

/// # Safety
/// As for [`copy_pages`] and [`move_run`].
unsafe fn copy_listed<const WORD: usize, const EXACT: bool>(ends: Ends, &dim: &Dim, run: usize) {
    let (ahead, len) = (runs_ahead(run), min(run, MAX_PREFETCH));
    for_steps!(at in 0, dim.len, 1, {
        // With single words, the processor has many loads under way by itself.
        if WORD == 16 && at + ahead < dim.len {
            let coming = ends.at(&dim, at + ahead);
            if dim.from.bytes != run as isize || dim.from.pages.is_some() {
                prefetch(coming.from, len);
            }
            if dim.to.bytes != run as isize || dim.to.pages.is_some() {
                prefetch(coming.to, len);
            }
        }
        // SAFETY: that is a position of the axis.
        unsafe { move_run::<WORD, EXACT>(ends.at(&dim, at), run) };
    });
}
