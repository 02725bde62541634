//! Copying between views whose runs are short: steps, transposes, columns and pages.
//!
//! A range of a view's bytes is cut into at most two partial runs and a few boxes, in which every
//! axis is whole. A box may be copied in any order, so its two best axes go to a kernel, and the
//! others are loops around that.
//!
//! Other threads may be using the memory, so no reference to it is made: see [`moves`]. Only the
//! destination's runs are written. A kernel may read the gap between two runs of the source that
//! are less than a cache line apart.

mod loops;
mod moves;
mod scalar;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod vector;

use std::ops::Range;

use smallvec::SmallVec;

pub(crate) use self::moves::prefetch;
use super::{
    copy_racy,
    layout::{Axis, Plan},
};

/// A kernel's call costs as much as moving about this many short runs.
const FEW_RUNS: usize = 32;

/// Where a run is read, and where it is written.
#[derive(Clone, Copy)]
struct Ends {
    from: *const u8,
    to: *mut u8,
}

impl Ends {
    /// It wraps, because the origin of a view with pages, or of a packed piece, may be outside it.
    #[inline(always)]
    fn offset(self, from: isize, to: isize) -> Self {
        Self { from: self.from.wrapping_offset(from), to: self.to.wrapping_offset(to) }
    }

    #[inline(always)]
    fn along(self, line: Line, at: usize) -> Self {
        self.offset(line.from.wrapping_mul(at as isize), line.to.wrapping_mul(at as isize))
    }

    #[inline(always)]
    fn at(self, dim: &Dim, at: usize) -> Self {
        self.offset(dim.from.offset(at), dim.to.offset(at))
    }
}

/// How one side moves along an axis.
#[derive(Clone, Copy)]
struct Stride<'a> {
    bytes: isize,
    pages: Option<&'a [usize]>,
}

impl<'a> Stride<'a> {
    fn of(axis: &'a Axis) -> Self {
        Self { bytes: axis.stride, pages: axis.pages.as_deref() }
    }

    #[inline(always)]
    fn offset(&self, at: usize) -> isize {
        (self.pages.map_or(at, |pages| pages[at]) as isize).wrapping_mul(self.bytes)
    }

    /// Drops the first `count` rows, and returns how far that moves the origin.
    fn skip(&mut self, count: usize) -> isize {
        let Some(pages) = &mut self.pages else { return self.offset(count) };
        *pages = &pages[count..];
        0
    }
}

/// An axis of both sides.
#[derive(Clone, Copy)]
struct Dim<'a> {
    len: usize,
    from: Stride<'a>,
    to: Stride<'a>,
}

type Dims<'a> = SmallVec<[Dim<'a>; 4]>;

impl Dim<'_> {
    fn has_pages(&self) -> bool {
        self.from.pages.is_some() || self.to.pages.is_some()
    }

    fn line(&self) -> Line {
        Line { len: self.len, from: self.from.bytes, to: self.to.bytes }
    }

    /// Whether each of its steps is one whole pass over `inner`, on both sides.
    fn continues(&self, inner: Line) -> bool {
        let pass = |stride: isize| stride.checked_mul(inner.len.try_into().ok()?);
        !self.has_pages()
            && pass(inner.from) == Some(self.from.bytes)
            && pass(inner.to) == Some(self.to.bytes)
    }
}

/// An axis without pages: its length, and each side's stride in bytes.
#[derive(Clone, Copy)]
struct Line {
    len: usize,
    from: isize,
    to: isize,
}

impl Line {
    const POINT: Self = Self { len: 1, from: 0, to: 0 };

    /// The same runs from the last to the first. It moves `ends` to that run.
    fn reversed(self, ends: &mut Ends) -> Self {
        *ends = ends.along(self, self.len - 1);
        Self { len: self.len, from: -self.from, to: -self.to }
    }
}

/// The runs of `run` bytes at every position of two axes.
#[derive(Clone, Copy)]
struct Grid {
    run: usize,
    inner: Line,
    outer: Line,
}

/// Copies a grid. Its source runs must be valid for reads, and lie in one allocation, and its
/// destination runs valid for writes. No reference may alias the bytes that change.
type Kernel = unsafe fn(Ends, &Grid);

/// The fastest kernel that this processor can run.
fn best_kernel() -> Kernel {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx") {
        return vector::copy;
    }
    scalar::copy
}

/// A copy between two arrangements of the same sequence of bytes.
pub(super) struct StridedCopy<'a> {
    origin: Ends,
    run: usize,
    dims: Dims<'a>,
    kernel: Kernel,
}

impl<'a> StridedCopy<'a> {
    /// From a view of `buffer` to dense memory, in which the view's byte `offset` is at `packed`.
    pub(super) fn pack(plan: &'a Plan, buffer: *const u8, packed: *mut u8, offset: usize) -> Self {
        let origin =
            Ends { from: buffer.wrapping_offset(plan.start()), to: packed.wrapping_sub(offset) };
        Self::new(origin, plan, with_dense(plan))
    }

    /// The opposite of [`pack`](Self::pack).
    pub(super) fn unpack(
        plan: &'a Plan,
        buffer: *mut u8,
        packed: *const u8,
        offset: usize,
    ) -> Self {
        let origin =
            Ends { from: packed.wrapping_sub(offset), to: buffer.wrapping_offset(plan.start()) };
        Self::new(origin, plan, with_dense(plan).map(|(view, dense)| (dense, view)))
    }

    /// From one view to another, if their runs and axes are equally long.
    pub(super) fn between(
        (from, from_buffer): (&'a Plan, *const u8),
        (to, to_buffer): (&'a Plan, *mut u8),
    ) -> Option<Self> {
        let lens = |plan: &'a Plan| plan.axes().iter().map(|axis| axis.len);
        (from.run_len() == to.run_len() && lens(from).eq(lens(to))).then(|| {
            let origin = Ends { from: from_buffer, to: to_buffer }.offset(from.start(), to.start());
            let axes = from.axes().iter().zip(to.axes()).rev();
            Self::new(origin, from, axes.map(|(from, to)| (Stride::of(from), Stride::of(to))))
        })
    }

    /// `strides` are those of the axes of `plan`, from the innermost outwards.
    fn new(
        origin: Ends,
        plan: &Plan,
        strides: impl Iterator<Item = (Stride<'a>, Stride<'a>)>,
    ) -> Self {
        let mut dims = Dims::new();
        for (axis, (from, to)) in plan.axes().iter().rev().zip(strides) {
            let dim = Dim { len: axis.len, from, to };
            match dims.last_mut() {
                Some(last) if !last.has_pages() && dim.continues(last.line()) => {
                    last.len *= dim.len
                }
                _ => dims.push(dim),
            }
        }
        dims.reverse();
        Self { origin, run: plan.run_len(), dims, kernel: best_kernel() }
    }

    /// Copies bytes `range` of the sequence.
    ///
    /// # Safety
    /// `range` must lie within the view. The source's buffer, or its packed piece, must be valid
    /// for reads, and those bytes of the destination for writes. No reference may alias what
    /// changes.
    pub(super) unsafe fn copy(&self, range: Range<usize>) {
        if !range.is_empty() {
            let size = self.dims.iter().fold(self.run, |size, dim| size * dim.len);
            // SAFETY: the caller's promise.
            unsafe { self.copy_part(self.origin, &self.dims, size, range) }
        }
    }

    /// Copies `range`, which is not empty, of the `size` bytes that `dims` span at `ends`.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy).
    unsafe fn copy_part(&self, ends: Ends, dims: &[Dim<'a>], size: usize, range: Range<usize>) {
        let Some((dim, inner)) = dims.split_first() else {
            let Ends { from, to } = ends.offset(range.start as isize, range.start as isize);
            // SAFETY: with no axis left, `range` is part of the one run at `ends`.
            return unsafe { copy_racy(from, to, range.len()) };
        };
        let row = size / dim.len;
        let part_of = |at: usize| {
            let part = range.start.saturating_sub(at * row)..row.min(range.end - at * row);
            // SAFETY: that is what `range` has of row `at`.
            unsafe { self.copy_part(ends.at(dim, at), inner, row, part) }
        };
        let (first, end) = (range.start.div_ceil(row), range.end / row);
        if range.start < first * row {
            part_of(first - 1);
        }
        if first < end {
            let mut dims = Dims::from_slice(dims);
            dims[0].len = end - first;
            let ends = ends.offset(dims[0].from.skip(first), dims[0].to.skip(first));
            // SAFETY: rows `first..end` lie wholly in `range`.
            unsafe { self.copy_box(ends, dims) };
        }
        if first <= end && end * row < range.end {
            part_of(end);
        }
    }

    /// Copies the run at every position of `dims`.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy), for those runs.
    unsafe fn copy_box(&self, mut ends: Ends, mut dims: Dims<'a>) {
        // Both sides may be dense along an axis that is not the last, as two transposes are.
        let mut run = self.run;
        while let Some(at) =
            dims.iter().position(|it| it.continues(Line { len: run, from: 1, to: 1 }))
        {
            run *= dims.remove(at).len;
        }
        let plain = dims.iter().filter(|it| !it.has_pages()).map(|it| it.len).product::<usize>();
        if let Some(at) = dims.iter().rposition(Dim::has_pages)
            && (at + 1 == dims.len() || plain < FEW_RUNS)
        {
            let pages = dims.remove(at);
            // SAFETY: `dims` and `pages` together make up the box.
            return for_each(ends, &dims, &|ends| unsafe { scalar::copy_pages(ends, &pages, run) });
        }
        let grid = take_grid(&mut ends, &mut dims, run);
        // SAFETY: `dims` and `grid` together make up the box, and the kernel suits this processor.
        for_each(ends, &dims, &|ends| unsafe { (self.kernel)(ends, &grid) });
    }
}

/// The stride of each axis from the innermost outwards, with the one that it has when packed.
fn with_dense(plan: &Plan) -> impl Iterator<Item = (Stride<'_>, Stride<'_>)> {
    plan.axes().iter().rev().scan(plan.run_len(), |size, axis| {
        let dense = Stride { bytes: *size as isize, pages: None };
        *size *= axis.len;
        Some((Stride::of(axis), dense))
    })
}

/// Takes the two axes for a kernel out of `dims`: the destination's densest as the inner one, and
/// the source's densest as the outer, so that each side's cache lines are used up while they are
/// loaded.
fn take_grid(ends: &mut Ends, dims: &mut Dims, run: usize) -> Grid {
    let mut take = |key: &dyn Fn(Line) -> (bool, usize)| {
        let plain = dims.iter().enumerate().filter(|(_, dim)| !dim.has_pages() && dim.len > 1);
        let best = plain.min_by_key(|(_, dim)| key(dim.line())).map(|(at, _)| at);
        best.map_or(Line::POINT, |at| dims.remove(at).line())
    };
    let inner = take(&|it| (false, it.to.unsigned_abs()));
    // An axis that would leave the kernel only a few runs comes last.
    let outer = take(&|it| (it.len * inner.len < FEW_RUNS, it.from.unsigned_abs()));
    Grid {
        run,
        inner: if inner.to < 0 { inner.reversed(ends) } else { inner },
        outer: if outer.from < 0 { outer.reversed(ends) } else { outer },
    }
}

fn for_each(ends: Ends, dims: &[Dim], visit: &impl Fn(Ends)) {
    let Some((dim, inner)) = dims.split_first() else { return visit(ends) };
    (0..dim.len).for_each(|at| for_each(ends.at(dim, at), inner, visit));
}
