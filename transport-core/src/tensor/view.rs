//! A tensor's bytes by strides and page lists, for a backend that should not list its runs.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    Order,
    layout::{Axis, Layout},
};
use crate::{Buffer, DType, Error, Result, Tensor};

/// One tensor's part of a [`Region`](crate::Region).
///
/// The tensor is a row-major array of equally long runs. Each run starts at `origin` in the buffer,
/// plus, for each of the [axes](Self::axes), its row there times that axis's stride.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StridedView<'a> {
    /// The allocation that it lies in.
    pub buffer: &'a Buffer,
    /// The bytes of the tensor that the region covers; never none.
    pub range: Range<usize>,
    /// Where the run is whose rows are all zero. With pages, that may be outside the buffer.
    pub origin: isize,
    /// The bytes of each run. Neighbouring pages are not merged.
    pub run_len: usize,
    axes: &'a [Axis],
}

/// An axis along which the runs of a [`StridedView`] lie.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct StridedAxis<'a> {
    /// Its number of positions; at least two.
    pub len: usize,
    /// The bytes from one row to the next.
    pub stride: isize,
    /// The row at each position, if that is not the position itself.
    pub pages: Option<&'a [usize]>,
}

/// Where all bytes of a [`StridedView`]'s tensor lie in its buffer, in a form to send to a peer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StridedLayout {
    origin: isize,
    run_len: usize,
    /// Each with its length, stride and pages.
    axes: Vec<(usize, isize, Option<Rows>)>,
}

/// Little-endian numbers of one width, which are far quicker to code than a list of varints.
#[derive(Clone, Debug, Serialize, Deserialize)]
enum Rows {
    U32(Bytes),
    U64(Bytes),
}

impl Tensor {
    /// Bytes `range` of it, of which there is at least one.
    pub(crate) fn view_of(&self, range: Range<usize>) -> StridedView<'_> {
        let plan = &self.0.plan;
        let (origin, run_len, axes) = (plan.start(), plan.run_len(), plan.axes());
        StridedView { buffer: self.buffer(), range, origin, run_len, axes }
    }
}

impl<'a> StridedView<'a> {
    /// From the outermost. A contiguous tensor has none.
    pub fn axes(
        &self,
    ) -> impl DoubleEndedIterator<Item = StridedAxis<'a>> + ExactSizeIterator + use<'a> {
        self.axes.iter().map(|it| StridedAxis {
            len: it.len,
            stride: it.stride,
            pages: it.pages.as_deref(),
        })
    }

    /// That of the whole tensor, whatever the range.
    pub fn layout(&self) -> StridedLayout {
        let axes = self.axes().map(|it| (it.len, it.stride, it.pages.map(Rows::of)));
        StridedLayout { origin: self.origin, run_len: self.run_len, axes: axes.collect() }
    }
}

impl StridedLayout {
    /// The same bytes of `buffer`, as a tensor of `u8`.
    ///
    /// # Errors
    /// `InvalidArgument` if they leave the buffer, or the layout is not that of any tensor.
    pub fn tensor_in(&self, buffer: &Buffer) -> Result<Tensor> {
        let malformed = || Error::invalid("the layout is not that of any tensor");
        // Each axis at least doubles the size.
        if self.axes.len() >= usize::BITS as usize {
            return Err(malformed());
        }
        let axis = |&(len, stride, ref rows): &(usize, isize, Option<Rows>)| {
            let pages = rows.as_ref().map(Rows::to_pages);
            let fits = pages.as_ref().is_none_or(|pages| pages.len() == len);
            fits.then_some(Axis { len, stride, pages })
        };
        let run = Axis { len: self.run_len, stride: 1, pages: None };
        let axes = self.axes.iter().map(axis).chain([Some(run)]).collect::<Option<_>>();
        let layout = Layout { base: 0, origin: self.origin, axes: axes.ok_or_else(malformed)? };
        Tensor::assemble(buffer.clone(), DType::U8, layout, Order::default())
    }
}

impl Rows {
    fn of(pages: &[usize]) -> Self {
        fn code<const N: usize>(pages: &[usize], each: impl Fn(usize) -> [u8; N]) -> Bytes {
            Vec::from_iter(pages.iter().map(|&row| each(row))).into_flattened().into()
        }
        match u32::try_from(pages.iter().fold(0, |bits, row| bits | row)) {
            Ok(_) => Self::U32(code(pages, |row| (row as u32).to_le_bytes())),
            Err(_) => Self::U64(code(pages, |row| (row as u64).to_le_bytes())),
        }
    }

    fn to_pages(&self) -> Arc<[usize]> {
        match self {
            Self::U32(rows) => {
                rows.as_chunks().0.iter().map(|&row| u32::from_le_bytes(row) as usize).collect()
            }
            Self::U64(rows) => {
                rows.as_chunks().0.iter().map(|&row| u64::from_le_bytes(row) as usize).collect()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{DeviceId, DeviceType, Index, Region};

    fn unreadable(len: usize) -> Buffer {
        let device = DeviceId::new(DeviceType::new("NONE"), 0);
        // SAFETY: it is on no real device, and never read.
        unsafe { Buffer::from_raw(std::ptr::dangling_mut(), len, device, false, ()) }
    }

    fn runs(tensor: &Tensor) -> Vec<Range<usize>> {
        tensor.runs(0..tensor.nbytes()).collect()
    }

    #[test]
    fn a_layout_gives_a_peer_the_same_runs() {
        let buffer = unreadable(1 << 36);
        let strided = |shape: &[usize], strides: &[isize]| {
            Tensor::strided(buffer.clone(), DType::U16, shape, Some(strides), 4096).unwrap()
        };
        let backwards = Index::Slice { start: None, stop: None, step: -2 };
        for tensor in [
            strided(&[5, 7], &[7, 1]),
            strided(&[5, 7], &[1, 5]),
            strided(&[5, 7], &[0, 1]),
            strided(&[5, 7], &[7, 1]).select(&[backwards, vec![6, 0, 3].into()]).unwrap(),
            strided(&[1 << 34, 2], &[1, 1]).pages(0, [3 << 32, 9]).unwrap(),
        ] {
            let region = Region::source(&tensor).unwrap();
            let layout = region.views().next().unwrap().layout();
            assert_eq!(runs(&layout.tensor_in(&buffer).unwrap()), runs(&tensor));
            assert!(layout.tensor_in(&unreadable(4100)).is_err());
        }
    }

    fn number() -> impl Strategy<Value = usize> {
        prop_oneof![4 => 0..5usize, 1 => usize::MAX - 4.., 1 => (0..64).prop_map(|it| 1usize << it)]
    }

    proptest! {
        #[test]
        fn no_layout_reaches_outside_its_buffer(
            (origin, run_len) in (number(), number()),
            axes in prop::collection::vec(
                (number(), number(), prop::option::of(prop::collection::vec(number(), 0..4))),
                0..4,
            ),
        ) {
            let axis = |(len, stride, pages): (_, usize, Option<Vec<_>>)| {
                (len, stride as isize, pages.as_deref().map(Rows::of))
            };
            let axes = axes.into_iter().map(axis).collect();
            let layout = StridedLayout { origin: origin as isize, run_len, axes };
            if let Ok(tensor) = layout.tensor_in(&unreadable(40)) {
                prop_assert!(tensor.runs(0..tensor.nbytes().min(999)).all(|run| run.end <= 40));
            }
        }
    }
}
