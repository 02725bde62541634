//! Where a view's elements lie in its buffer.

use std::{ops::Range, sync::Arc};

use smallvec::SmallVec;

use crate::{Error, Result};

pub(crate) type Shape = SmallVec<[usize; 4]>;

/// One dimension of a view.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Axis {
    pub(crate) len: usize,
    /// In elements in a [`Layout`], and in bytes in a [`Plan`].
    pub(crate) stride: isize,
    /// The `len` rows chosen, if they are not simply `0..len`.
    pub(crate) pages: Option<Arc<[usize]>>,
}

impl Axis {
    /// How far position `at` lies from the origin. It cannot wrap in a view that has a [`Plan`]
    /// and any elements.
    #[inline]
    pub(crate) fn offset(&self, at: usize) -> isize {
        let row = self.pages.as_ref().map_or(at, |pages| pages[at]);
        (row as isize).wrapping_mul(self.stride)
    }

    /// The lowest and highest row.
    fn rows(&self) -> (usize, usize) {
        match &self.pages {
            Some(pages) => pages.iter().fold((usize::MAX, 0), |(a, b), &at| (a.min(at), b.max(at))),
            None => (0, self.len - 1),
        }
    }
}

/// A view in elements, as users describe it.
#[derive(Clone, Debug)]
pub(crate) struct Layout {
    /// Bytes from the start of the buffer, and then elements, to the view's origin.
    pub(crate) base: usize,
    pub(crate) origin: isize,
    pub(crate) axes: SmallVec<[Axis; 2]>,
}

impl Layout {
    pub(crate) fn dense(shape: &[usize]) -> Self {
        let mut axes: SmallVec<[_; 2]> =
            shape.iter().map(|&len| Axis { len, stride: 0, pages: None }).collect();
        let mut stride = 1isize;
        for axis in axes.iter_mut().rev() {
            axis.stride = stride;
            stride = stride.wrapping_mul(axis.len.max(1) as isize);
        }
        Self { base: 0, origin: 0, axes }
    }

    pub(crate) fn shape(&self) -> Shape {
        self.axes.iter().map(|axis| axis.len).collect()
    }
}

/// A view in bytes: equally long runs at the positions of the outer axes.
///
/// Every run lies inside the buffer that it was [made](Self::new) for. All raw access to tensors
/// rests on that.
#[derive(Clone, Debug)]
pub(crate) struct Plan {
    start: isize,
    run: usize,
    outer: Vec<Axis>,
    /// The lowest and highest byte touched.
    pub(crate) extent: Range<usize>,
}

impl Plan {
    pub(crate) fn whole(len: usize) -> Self {
        Self { start: 0, run: len, outer: Vec::new(), extent: 0..len }
    }

    /// Plans `layout`, which has at least one element and whose size fits a `usize`.
    pub(crate) fn new(layout: &Layout, bits: usize, buffer_len: usize) -> Result<Self> {
        let outside =
            || Error::invalid(format!("the view reaches outside its buffer of {buffer_len} bytes"));
        let bytes = |elements: i128| match elements.checked_mul(bits as i128) {
            Some(bits) if bits % 8 == 0 => isize::try_from(bits / 8).map_err(|_| outside()),
            Some(_) => Err(Error::invalid("a view of packed elements must not split a byte")),
            None => Err(outside()),
        };
        let (mut origin, mut run, mut outer) = (layout.origin as i128, 1, Vec::new());
        for axis in layout.axes.iter().rev() {
            if axis.len == 1 {
                let offset = axis.rows().0 as i128 * axis.stride as i128;
                origin = origin.checked_add(offset).ok_or_else(outside)?;
            } else if outer.is_empty() && axis.pages.is_none() && axis.stride as i128 == run {
                run *= axis.len as i128;
            } else {
                outer.push(Axis { stride: bytes(axis.stride as i128)?, ..axis.clone() });
            }
        }
        outer.reverse();
        let (start, run) = (layout.base as i128 + bytes(origin)? as i128, bytes(run)? as i128);
        let (mut low, mut high) = (start, start + run);
        for axis in &outer {
            let (first, last) = axis.rows();
            let [a, b] = [first, last].map(|row| row as i128 * axis.stride as i128);
            low = low.checked_add(a.min(b)).ok_or_else(outside)?;
            high = high.checked_add(a.max(b)).ok_or_else(outside)?;
        }
        if low < 0 || high > buffer_len as i128 {
            return Err(outside());
        }
        Ok(Self { start: start as isize, run: run as usize, outer, extent: low as _..high as _ })
    }

    pub(crate) fn is_contiguous(&self) -> bool {
        self.outer.is_empty()
    }

    /// Whether both have the same runs, when each buffer is at its address.
    pub(crate) fn is_same(&self, address: usize, other: &Self, other_address: usize) -> bool {
        address.wrapping_add_signed(self.start) == other_address.wrapping_add_signed(other.start)
            && (self.run, &self.outer) == (other.run, &other.outer)
    }

    /// Whether all runs of both repeat with one period, and take different parts of it, as two columns
    /// of a matrix do.
    pub(crate) fn interleaves(&self, address: usize, other: &Self, other_address: usize) -> bool {
        let strides = self.outer.iter().chain(&other.outer).map(|axis| axis.stride.unsigned_abs());
        let period = strides.fold(0, gcd);
        let distance =
            (other_address as i128 + other.start as i128) - (address as i128 + self.start as i128);
        distance.checked_rem_euclid(period as i128).is_some_and(|distance| {
            self.run as i128 <= distance && distance + other.run as i128 <= period as i128
        })
    }

    /// A period with which it repeats, or 0, and ranges that hold its addresses modulo that: about one for
    /// each page. The buffer is at `address`.
    pub(crate) fn fold(&self, address: usize) -> (usize, impl Iterator<Item = Range<usize>>) {
        let mut axes: SmallVec<[&Axis; 4]> =
            self.outer.iter().filter(|axis| axis.stride != 0).collect();
        axes.sort_unstable_by_key(|axis| std::cmp::Reverse(axis.stride.unsigned_abs()));
        let offsets = |axis: &Axis| {
            let (first, last) = axis.rows();
            let [a, b] = [first, last].map(|row| row as isize * axis.stride);
            (a.min(b), a.abs_diff(b))
        };
        let width =
            |axes: &[&Axis]| self.run + axes.iter().map(|axis| offsets(axis).1).sum::<usize>();
        let period =
            |axes: &[&Axis]| axes.iter().map(|axis| axis.stride.unsigned_abs()).fold(0, gcd);
        // The widest axes are folded: those above the pages, or as many as leave the least covered.
        let paged = axes.iter().position(|axis| axis.pages.is_some());
        let share = |&count: &usize| {
            ((width(&axes[count..]) as u128) << 32) / period(&axes[..count]) as u128
        };
        let sparsest = || (1..=axes.len()).min_by_key(share).filter(|count| share(count) < 1 << 32);
        let (folded, rest) = axes.split_at(paged.or_else(sparsest).unwrap_or(0));
        let (pages, rest) = rest.split_at(usize::from(paged.is_some()));
        let (period, width, pages) = (period(folded), width(rest), pages.first().copied());
        let lowest = self.start + rest.iter().map(|axis| offsets(axis).0).sum::<isize>();
        let pieces = (0..pages.map_or(1, |axis| axis.len)).flat_map(move |page| {
            let start =
                address.wrapping_add_signed(lowest + pages.map_or(0, |axis| axis.offset(page)));
            let (start, end) = match period {
                0 => return [start..start + width, 0..0],
                _ => (start % period, start % period + width.min(period)),
            };
            [start..end.min(period), 0..end.saturating_sub(period)]
        });
        (period, pieces.filter(|piece| !piece.is_empty()))
    }

    /// Where the run is whose row is zero on every axis. With pages, that may be outside the buffer.
    #[inline]
    pub(crate) fn start(&self) -> isize {
        self.start
    }

    /// The axes along which the runs lie, from the outermost. Each has at least two rows.
    pub(crate) fn axes(&self) -> &[Axis] {
        &self.outer
    }

    /// The length of each run, before neighbours are merged.
    pub(crate) fn run_len(&self) -> usize {
        self.run
    }

    /// Whether the strides alone show that no byte is covered twice.
    pub(crate) fn is_plainly_disjoint(&self) -> bool {
        let mut axes: SmallVec<[&Axis; 4]> = self.outer.iter().collect();
        axes.sort_unstable_by_key(|axis| axis.stride.unsigned_abs());
        let mut span = self.run;
        axes.into_iter().all(|axis| {
            let (stride, (first, last)) = (axis.stride.unsigned_abs(), axis.rows());
            let clear =
                stride >= span && axis.pages.as_deref().is_none_or(|it| are_distinct(it, last));
            span += stride * (last - first);
            clear
        })
    }

    /// The same bytes with the widest axis first, so that a transpose has long runs again.
    pub(crate) fn in_address_order(&self) -> Self {
        let mut plan = self.clone();
        for axis in plan.outer.iter_mut().filter(|it| it.stride < 0 && it.pages.is_none()) {
            plan.start += axis.offset(axis.len - 1);
            axis.stride = -axis.stride;
        }
        plan.outer.sort_by_key(|axis| std::cmp::Reverse(axis.stride.unsigned_abs()));
        while let Some(axis) =
            plan.outer.pop_if(|it| it.pages.is_none() && it.stride == plan.run as isize)
        {
            plan.run *= axis.len;
        }
        plan
    }

    /// The buffer ranges that hold bytes `range` of the view, in row-major order.
    #[inline]
    pub(crate) fn runs(&self, range: Range<usize>) -> Runs<'_> {
        let mut runs = Runs {
            plan: self,
            at: SmallVec::new(),
            offset: self.start,
            skip: 0,
            left: range.len(),
        };
        if self.outer.is_empty() || range.is_empty() {
            runs.skip = range.start;
            return runs;
        }
        runs.skip = range.start % self.run;
        runs.at.resize(self.outer.len(), 0);
        let mut number = range.start / self.run;
        for (at, axis) in runs.at.iter_mut().zip(&self.outer).rev() {
            (*at, number) = (number % axis.len, number / axis.len);
            runs.offset = runs.offset.wrapping_add(axis.offset(*at));
        }
        runs
    }
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

fn are_distinct(pages: &[usize], highest: usize) -> bool {
    let words = highest / 64 + 1;
    // A bit for each row is quicker than sorting, unless the pages are very sparse.
    if words <= 4 * pages.len() {
        let mut seen = vec![0u64; words];
        return pages.iter().all(|page| {
            let (word, bit) = (&mut seen[page / 64], 1 << (page % 64));
            std::mem::replace(word, *word | bit) & bit == 0
        });
    }
    let mut sorted = pages.to_vec();
    sorted.sort_unstable();
    sorted.windows(2).all(|pair| pair[0] != pair[1])
}

/// See [`Plan::runs`]. Neighbouring runs come merged.
pub(crate) struct Runs<'a> {
    plan: &'a Plan,
    at: Shape,
    offset: isize,
    skip: usize,
    left: usize,
}

impl Runs<'_> {
    #[inline]
    fn advance(&mut self) {
        for (at, axis) in self.at.iter_mut().zip(&self.plan.outer).rev() {
            let before = axis.offset(*at);
            *at = if *at + 1 == axis.len { 0 } else { *at + 1 };
            self.offset = self.offset.wrapping_sub(before).wrapping_add(axis.offset(*at));
            if *at != 0 {
                return;
            }
        }
    }
}

impl Iterator for Runs<'_> {
    type Item = Range<usize>;

    #[inline]
    fn next(&mut self) -> Option<Range<usize>> {
        if self.left == 0 {
            return None;
        }
        let start = self.offset as usize + self.skip;
        if self.at.is_empty() {
            return Some(start..start + std::mem::take(&mut self.left));
        }
        let mut end = start;
        loop {
            let len = self.left.min(self.plan.run - std::mem::take(&mut self.skip));
            (end, self.left) = (end + len, self.left - len);
            self.advance();
            if self.left == 0 || self.offset as usize != end {
                return Some(start..end);
            }
        }
    }
}
