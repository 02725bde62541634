//! Tensors to and from ndarray.

use ndarray::{
    ArcArray, Array, Array1, ArrayView, ArrayViewMut, Axis, Dimension, ErrorKind, ShapeBuilder,
    ShapeError, StrideShape,
};

use crate::{DeviceId, Error, RawView, ReadGuard, Result, Scalar, Tensor, WriteGuard};

/// Converts a [`Tensor`] to and from the arrays of ndarray, in any layout.
///
/// ```
/// use ndarray::{Array2, Ix2, array};
/// use tensorlane::{NdarrayExt, Tensor};
///
/// let tensor = Tensor::from_ndarray(array![[1, 2], [3, 4]].reversed_axes())?;
/// assert_eq!(tensor.to_vec::<i32>()?, [1, 3, 2, 4]);
/// tensor.write_ndarray::<i32, Ix2>()?.view_mut().row_mut(0).fill(0);
/// let array: Array2<i32> = tensor.into_ndarray()?;
/// assert_eq!(array, array![[0, 0], [2, 4]]);
/// # Ok::<(), tensorlane::Error>(())
/// ```
pub trait NdarrayExt: Sized {
    /// A tensor that takes over the array's memory, to send or to receive into.
    ///
    /// # Errors
    /// `InvalidArgument` if `T` is an [`Element`](crate::Element) that is not as wide as its dtype.
    fn from_ndarray<T: Scalar, D: Dimension>(array: Array<T, D>) -> Result<Self>;

    /// A read-only tensor that shares the array's memory. As between any two shared arrays, a write
    /// to another one goes to a copy while this lives.
    ///
    /// # Errors
    /// As [`from_ndarray`](Self::from_ndarray).
    fn from_shared_ndarray<T: Scalar, D: Dimension + 'static>(
        array: ArcArray<T, D>,
    ) -> Result<Self>;

    /// An owned array. It takes over the memory if that is a `Vec` which nothing else shares, as after
    /// `from_ndarray` or a receive [`in_vecs`](crate::Receive::in_vecs), and the tensor is either
    /// contiguous or has the vector's first element and no element twice. Otherwise it is a copy.
    ///
    /// # Errors
    /// `InvalidArgument` for another dtype or rank, and those of [`Tensor::to_vec`].
    fn into_ndarray<T: Scalar, D: Dimension>(self) -> Result<Array<T, D>>;

    /// Borrows the elements in place, under the rules of [`Tensor::read`].
    ///
    /// # Errors
    /// `InvalidArgument` for another dtype or rank and for pages, and those of [`Tensor::read_span`].
    fn read_ndarray<T: Scalar, D: Dimension>(&self) -> Result<ArrayReadGuard<'_, T, D>>;

    /// Borrows the elements in place, mutably, under the rules of [`Tensor::write`].
    ///
    /// # Errors
    /// As [`read_ndarray`](Self::read_ndarray), and `InvalidArgument` if the tensor is read-only or
    /// may have an element twice.
    fn write_ndarray<T: Scalar, D: Dimension>(&self) -> Result<ArrayWriteGuard<'_, T, D>>;
}

/// A tensor's elements, borrowed by [`NdarrayExt::read_ndarray`].
pub struct ArrayReadGuard<'a, T, D> {
    span: ReadGuard<'a, T>,
    shape: StrideShape<D>,
}

/// A tensor's elements, borrowed by [`NdarrayExt::write_ndarray`].
pub struct ArrayWriteGuard<'a, T, D> {
    span: WriteGuard<'a, T>,
    shape: StrideShape<D>,
}

const CHECKED: &str = "the shape was checked when the guard was made";

impl<T, D: Dimension> ArrayReadGuard<'_, T, D> {
    /// The array.
    pub fn view(&self) -> ArrayView<'_, T, D> {
        ArrayView::from_shape(self.shape.clone(), &self.span).expect(CHECKED)
    }
}

impl<T, D: Dimension> ArrayWriteGuard<'_, T, D> {
    /// The array.
    pub fn view(&self) -> ArrayView<'_, T, D> {
        ArrayView::from_shape(self.shape.clone(), &self.span).expect(CHECKED)
    }

    /// The array, mutably.
    pub fn view_mut(&mut self) -> ArrayViewMut<'_, T, D> {
        ArrayViewMut::from_shape(self.shape.clone(), &mut self.span).expect(CHECKED)
    }
}

impl NdarrayExt for Tensor {
    fn from_ndarray<T: Scalar, D: Dimension>(array: Array<T, D>) -> Result<Self> {
        let (shape, strides) = (array.raw_dim(), array.strides().to_vec());
        let (elements, first) = array.into_raw_vec_and_offset();
        let buffer = Self::from_vec(&[elements.len()], elements)?.buffer().clone();
        let offset = first.unwrap_or(0) * size_of::<T>();
        Self::strided(buffer, T::TYPE, shape.slice(), Some(&strides), offset)
    }

    fn from_shared_ndarray<T: Scalar, D: Dimension + 'static>(
        array: ArcArray<T, D>,
    ) -> Result<Self> {
        /// Hides the array from `Buffer::owner`.
        struct Shared<T, D> {
            _array: ArcArray<T, D>,
        }
        check_width::<T>()?;
        let view = RawView {
            first: array.as_ptr().cast_mut().cast(),
            device: DeviceId::CPU,
            dtype: T::TYPE,
            shape: array.shape().into(),
            strides: Some(array.strides().into()),
            writable: false,
        };
        // SAFETY: the elements and what lies between them are part of one vector, and have no
        // padding. While this array shares that, ndarray neither writes nor frees it.
        unsafe { view.into_tensor(Shared { _array: array }) }
    }

    fn into_ndarray<T: Scalar, D: Dimension>(self) -> Result<Array<T, D>> {
        let dim = dim_of::<T, D>(&self)?;
        let offset = self.address().addr() - self.buffer().address().addr();
        let (count, is_dense) = (self.element_count(), self.is_contiguous());
        let fail = refusal(&self);
        let strides = self.strides().filter(|_| count > 0 && offset.is_multiple_of(size_of::<T>()));
        let taken = match strides {
            Some(strides) => self.try_into_storage::<T>().map(|storage| (storage, strides)),
            None => Err(self),
        };
        let (mut storage, strides) = match taken {
            Ok(taken) => taken,
            Err(tensor) => return Array::from_shape_vec(dim, tensor.to_vec()?).map_err(fail),
        };
        let below = dim.slice().iter().zip(&strides).filter(|(_, stride)| **stride < 0);
        let below: usize = below.map(|(len, stride)| (len - 1) * stride.unsigned_abs()).sum();
        let lowest = offset / size_of::<T>() - below;
        if is_dense {
            let flat =
                Array1::from(storage).slice_axis_move(Axis(0), (lowest..lowest + count).into());
            return flat.into_shape_with_order(dim).map_err(fail);
        }
        let shape = with_strides(dim, &strides);
        if lowest == 0 && ArrayViewMut::from_shape(shape.clone(), &mut storage).is_ok() {
            return Array::from_shape_vec(shape, storage).map_err(fail);
        }
        // A copy by `to_owned` might keep the strides, and with them an element twice.
        let view = ArrayView::from_shape(shape, &storage[lowest..]).map_err(&fail)?;
        Array::from_shape_vec(view.raw_dim(), view.iter().copied().collect()).map_err(fail)
    }

    fn read_ndarray<T: Scalar, D: Dimension>(&self) -> Result<ArrayReadGuard<'_, T, D>> {
        let (shape, span) = (shape_of::<T, D>(self)?, self.read_span()?);
        ArrayView::from_shape(shape.clone(), &span).map_err(|cause| refusal(self)(cause))?;
        Ok(ArrayReadGuard { span, shape })
    }

    fn write_ndarray<T: Scalar, D: Dimension>(&self) -> Result<ArrayWriteGuard<'_, T, D>> {
        let (shape, mut span) = (shape_of::<T, D>(self)?, self.write_span()?);
        ArrayViewMut::from_shape(shape.clone(), &mut span).map_err(|cause| refusal(self)(cause))?;
        Ok(ArrayWriteGuard { span, shape })
    }
}

/// Anyone may implement `Element`, and for a type of any size.
fn check_width<T: Scalar>() -> Result<()> {
    if T::TYPE.bits() != Some(8 * size_of::<T>()) {
        let name = std::any::type_name::<T>();
        return Err(Error::invalid(format!("{name} is not as wide as {}", T::TYPE)));
    }
    Ok(())
}

fn dim_of<T: Scalar, D: Dimension>(tensor: &Tensor) -> Result<D> {
    check_width::<T>()?;
    if tensor.dtype() != T::TYPE {
        return Err(Error::invalid(format!("{tensor:?} does not hold {}", T::TYPE)));
    }
    if let Some(rank) = D::NDIM.filter(|&rank| rank != tensor.rank()) {
        return Err(Error::invalid(format!("{tensor:?} does not have rank {rank}")));
    }
    let mut dim = D::zeros(tensor.rank());
    dim.slice_mut().copy_from_slice(tensor.shape());
    Ok(dim)
}

fn shape_of<T: Scalar, D: Dimension>(tensor: &Tensor) -> Result<StrideShape<D>> {
    let dim = dim_of::<T, D>(tensor)?;
    if tensor.is_contiguous() {
        return Ok(dim.into());
    }
    let strides = tensor.strides().ok_or_else(|| {
        Error::invalid(format!("{tensor:?} is pages, which no strides describe"))
            .with_remedy("copy it with `into_ndarray` or `contiguous`")
    })?;
    Ok(with_strides(dim, &strides))
}

fn with_strides<D: Dimension>(dim: D, strides: &[isize]) -> StrideShape<D> {
    // ndarray keeps a negative stride in a `usize`. That of a single row may be anything, and even
    // one whose magnitude ndarray cannot take.
    let mut cast = dim.clone();
    for (len, &stride) in cast.slice_mut().iter_mut().zip(strides) {
        *len = if *len == 1 { 0 } else { stride as usize };
    }
    dim.strides(cast)
}

fn refusal(tensor: &Tensor) -> impl Fn(ShapeError) -> Error + use<> {
    let (dtype, shape) = (tensor.dtype(), tensor.shape().to_vec());
    move |cause| {
        let cause = match cause.kind() {
            ErrorKind::Unsupported => "its strides may give an element twice".to_owned(),
            _ => cause.to_string(),
        };
        Error::invalid(format!("ndarray cannot take this view of {dtype}{shape:?}: {cause}"))
    }
}
