//! What the kernel reads: the strides and page lists of both sides, as `gather.cu` declares them.
//!
//! The host does nothing for a run, and for a page it only copies its number.

use transport_core::{Region, Result, transport::StridedView};

use super::{Cast, cannot_cast};
use crate::pointer::address;

/// The units that a warp moves at a time, and the most bytes in one.
const TILE: usize = 128;
const WIDEST: usize = 16;

type Divisor = [u64; 3];
type Axis = [u64; 6];
type Side = [u64; 8];
type Segment = [u64; 18];

/// Host memory that is being filled, and will then be copied to the device.
pub(super) struct Table<'a> {
    bytes: &'a mut [u8],
    len: usize,
    on_device: u64,
}

/// The kernel's arguments for some part of a table.
pub(super) struct Launch {
    pub(super) segments: u64,
    pub(super) count: u32,
    pub(super) tiles: u64,
    /// How many elements it moves.
    pub(super) elements: usize,
}

impl<'a> Table<'a> {
    pub(super) fn new(bytes: &'a mut [u8], on_device: u64) -> Self {
        Self { bytes, len: 0, on_device }
    }

    /// The bytes that are filled.
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Describes a copy of as many of the first elements as there is room for, which may be none.
    ///
    /// # Errors
    /// `Unimplemented` if the elements of a cast are not aligned.
    pub(super) fn push(&mut self, regions: [&Region; 2], cast: Option<Cast>) -> Result<Launch> {
        let (widths, mut segments) = (Cast::widths(cast), Vec::<Segment>::new());
        let [mut sources, mut targets] = regions.map(Region::views);
        let (mut src, mut dst) = (sources.next(), targets.next());
        let (mut tiles, mut elements, mut is_full) = (0, 0, false);
        while let (Some(from), Some(to), false) = (&mut src, &mut dst, is_full) {
            let mut count = (from.range.len() / widths[0]).min(to.range.len() / widths[1]);
            let alignments = [alignment(from), alignment(to)];
            if count == 0 || alignments[0] < widths[0] || alignments[1] < widths[1] {
                return Err(cannot_cast("elements that are not aligned"));
            }
            let room = self.bytes.len() - self.len - size_of_val(&segments[..]);
            let needs = |count| {
                size_of::<Segment>() + size(from, count * widths[0]) + size(to, count * widths[1])
            };
            while count > 0 && needs(count) > room {
                // The next launch should start as well aligned as this one.
                (count, is_full) = (count / 2 / WIDEST * WIDEST, true);
            }
            if count == 0 {
                break;
            }
            // An odd end becomes a segment of its own.
            let per_unit = match cast {
                Some(_) => 1,
                None => alignments[0].min(alignments[1]).min(1 << count.ilog2()),
            };
            let (units, mut segment) = (count / per_unit, Segment::default());
            segment[..2].copy_from_slice(&[tiles, units as u64]);
            segment[2..10].copy_from_slice(&self.take(from, units, per_unit * widths[0]));
            segment[10..].copy_from_slice(&self.take(to, units, per_unit * widths[1]));
            segments.push(segment);
            (tiles, elements) = (tiles + units.div_ceil(TILE) as u64, elements + units * per_unit);
            src = src.filter(|it| !it.range.is_empty()).or_else(|| sources.next());
            dst = dst.filter(|it| !it.range.is_empty()).or_else(|| targets.next());
        }
        let count = segments.len() as u32;
        Ok(Launch { segments: self.append(segments.as_flattened()), count, tiles, elements })
    }

    /// Describes the first `units` of a view, and leaves it the rest.
    fn take(&mut self, view: &mut StridedView<'_>, units: usize, width: usize) -> Side {
        let (len, start) = (units * width, view.range.start);
        let mut axes = Vec::<Axis>::new();
        for (axis, (first, count)) in view.axes().rev().zip(positions(view, len)) {
            let pages = axis.pages.map_or(0, |pages| {
                let to_end = &pages[first..pages.len().min(first + count)];
                let address = self.append(to_end);
                self.append(&pages[..count - to_end.len()]);
                address
            });
            let [value, reciprocal, shift] = divisor(axis.len);
            axes.push([value, reciprocal, shift, axis.stride as u64, pages, first as u64]);
        }
        view.range.start += len;
        let ([run, reciprocal, shift], count) = (divisor(view.run_len), axes.len() as u64);
        let axes = self.append(axes.as_flattened());
        [origin(view), start as u64, width as u64, run, reciprocal, shift, axes, count]
    }

    /// Returns where the words will be on the device. On CUDA's hosts, a `usize` is a `u64`.
    fn append<T: bytemuck::Pod>(&mut self, words: &[T]) -> u64 {
        let start = self.len;
        self.len += size_of_val(words);
        self.bytes[start..self.len].copy_from_slice(bytemuck::cast_slice(words));
        self.on_device + start as u64
    }
}

fn origin(view: &StridedView<'_>) -> u64 {
    address(view.buffer).wrapping_add_signed(view.origin as i64)
}

/// The widest unit that is aligned, and within one run, at each multiple of it from the view's start.
fn alignment(view: &StridedView<'_>) -> usize {
    let (origin, start) = (origin(view) as usize, view.range.start);
    let strides = view.axes().map(|axis| axis.stride as usize).reduce(|a, b| a | b);
    let bits = strides.map_or(origin.wrapping_add(start), |it| it | origin | start | view.run_len);
    1 << (bits | WIDEST).trailing_zeros()
}

/// For each axis from the innermost: the first position that `len` bytes of the view have there,
/// and how many they have, going round from the last to the first.
fn positions(view: &StridedView<'_>, len: usize) -> impl Iterator<Item = (usize, usize)> {
    let runs = [view.range.start, view.range.start + len - 1].map(|at| at / view.run_len);
    view.axes().rev().scan(runs, |runs, axis| {
        let [first, last] = std::mem::replace(runs, runs.map(|run| run / axis.len));
        Some((first % axis.len, axis.len.min(last - first + 1)))
    })
}

/// The bytes of a table that `len` bytes of the view take.
fn size(view: &StridedView<'_>, len: usize) -> usize {
    let axes = view.axes().rev().zip(positions(view, len));
    let rows = axes.map(|(axis, (_, count))| axis.pages.map_or(0, |_| count));
    rows.map(|rows| size_of::<Axis>() + rows * size_of::<u64>()).sum()
}

/// For any `n` below 2^63, `n / value` is `(n + (n * reciprocal >> 64)) >> shift`.
fn divisor(value: usize) -> Divisor {
    let power = value.next_power_of_two();
    let reciprocal = (((power - value) as u128) << 64) / value as u128 + 1;
    [value as u64, reciprocal as u64, power.ilog2().into()]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reciprocal_divides_exactly_at_every_size() {
        let near_powers = || (0..62).flat_map(|bit| [1u64 << bit, (1 << bit) + 1, (2 << bit) - 1]);
        for value in near_powers().chain([7, 641, 4608, 6_700_417]) {
            let [_, reciprocal, shift] = divisor(value as usize);
            let multiples = near_powers().map(|it| it / value * value);
            for n in multiples.flat_map(|it| [it.saturating_sub(1), it, it + value - 1]) {
                let high = ((u128::from(n) * u128::from(reciprocal)) >> 64) as u64;
                assert_eq!((n + high) >> shift, n / value, "{n} / {value}");
            }
        }
    }
}
