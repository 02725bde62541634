//! Views of the same elements in another shape, or as another dtype.

use smallvec::SmallVec;

use super::{
    Buffer, DType, Tensor,
    dtype::element_count,
    layout::{Axis, Layout},
};
use crate::{Error, Result};

impl Tensor {
    /// The view with this shape and the same elements in row-major order. It never copies.
    ///
    /// A strided view may have any axis split, and those axes merged that follow each other in
    /// memory. An axis of pages must stay as it is.
    ///
    /// ```
    /// # use transport_core::Tensor;
    /// let matrix = Tensor::from_vec(&[6], vec![0, 1, 2, 3, 4, 5])?.reshape(&[2, 3])?;
    /// let columns = matrix.transpose(0, 1)?;
    /// assert!(columns.reshape(&[6]).is_err());
    /// assert_eq!(columns.contiguous()?.reshape(&[6])?.into_vec::<i32>()?, [0, 3, 1, 4, 2, 5]);
    /// # Ok::<(), transport_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidArgument` if the number of elements differs, or no strides give that shape.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let count = self.element_count();
        if element_count(shape) != Some(count) {
            return Err(Error::invalid(format!(
                "{self:?} has {count} elements, which do not make the shape {shape:?}"
            )));
        }
        if self.dtype() == DType::Bytes {
            return Ok(Self::packed_strings(self.buffer().clone(), shape));
        }
        if self.is_contiguous() {
            return self.view(Layout { base: self.extent().start, ..Layout::dense(shape) });
        }
        let layout = self.0.layout.reshape(shape).ok_or_else(|| {
            Error::invalid(format!("no view of {self:?} has the shape {shape:?}, for its strides"))
                .with_remedy("copy it with `contiguous` first")
        })?;
        self.view(layout)
    }

    /// The view with two axes swapped.
    ///
    /// # Errors
    /// `InvalidArgument` for an axis out of range, and for byte strings.
    pub fn transpose(&self, first: usize, second: usize) -> Result<Self> {
        let mut order = Vec::from_iter(0..self.rank());
        if first.max(second) >= order.len() {
            return Err(Error::invalid(format!("{self:?} has no axis {}", first.max(second))));
        }
        order.swap(first, second);
        self.permute(&order)
    }

    /// The view of the same bits as another dtype of the same width. It is the way to a dtype that
    /// has no Rust type.
    ///
    /// # Errors
    /// `InvalidArgument` if the widths differ, and for byte strings.
    pub fn bitcast(&self, dtype: DType) -> Result<Self> {
        if dtype.bits() != self.dtype().bits() {
            return Err(Error::invalid(format!("{dtype} is not as wide as the type of {self:?}")));
        }
        Self::assemble(self.buffer().clone(), dtype, self.0.layout.clone(), self.0.order.clone())
    }

    /// This tensor if it [is contiguous](Self::is_contiguous), and otherwise a copy that is.
    ///
    /// # Errors
    /// Those of [`to_vec`](Self::to_vec), if it has to copy.
    pub fn contiguous(&self) -> Result<Self> {
        if self.is_contiguous() {
            return Ok(self.clone());
        }
        self.check_host_access::<u8>()?;
        let buffer = Buffer::zeroed_vec(self.dtype(), self.nbytes())?;
        let copy = Self::from_buffer(buffer, self.dtype(), self.shape())?;
        self.copy_to(&mut copy.write::<u8>()?)?;
        Ok(copy)
    }
}

impl Layout {
    /// For a layout that has a plan, and as many elements as `shape`, but not none.
    fn reshape(&self, shape: &[usize]) -> Option<Self> {
        let (mut origin, mut merged) = (self.origin, SmallVec::<[Axis; 4]>::new());
        for axis in &self.axes {
            let span = axis.stride.checked_mul(axis.len as isize).filter(|_| axis.pages.is_none());
            match merged.last_mut() {
                _ if axis.len == 1 => origin = origin.wrapping_add(axis.offset(0)),
                Some(outer) if outer.pages.is_none() && Some(outer.stride) == span => {
                    (outer.len, outer.stride) = (outer.len * axis.len, axis.stride);
                }
                _ => merged.push(axis.clone()),
            }
        }
        let mut axes = SmallVec::<[Axis; 2]>::new();
        for &len in shape.iter().rev() {
            axes.push(match merged.last_mut() {
                _ if len == 1 => Axis { len, stride: 1, pages: None },
                Some(inner) if inner.len == len => merged.pop()?,
                Some(inner) if inner.pages.is_none() && inner.len.is_multiple_of(len) => {
                    let stride = inner.stride;
                    (inner.len, inner.stride) = (inner.len / len, stride * len as isize);
                    Axis { len, stride, pages: None }
                }
                _ => return None,
            });
        }
        axes.reverse();
        Some(Self { base: self.base, origin, axes })
    }
}
