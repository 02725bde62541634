//! Tensors: typed, shaped views of a buffer.

mod borrow;
mod buffer;
mod dtype;
mod index;
mod layout;
mod packing;
mod racy;
mod raw;
mod recycler;
mod reshape;
mod scalar;
mod strided;
mod strings;
mod vecs;
mod view;

use std::{fmt, ops::Range, sync::Arc};

use bytemuck::Zeroable;
use futures::future::Shared;

use self::{
    borrow::InUse,
    layout::{Axis, Layout, Plan},
};
pub(crate) use self::{
    borrow::Use,
    layout::Shape,
    recycler::LazyRecycler,
    strided::prefetch,
    strings::{REPEAT_BUDGET, table_len},
};
pub use self::{
    borrow::{RawAccess, ReadGuard, WriteGuard},
    buffer::Buffer,
    dtype::{DType, Element},
    index::Index,
    racy::copy_racy,
    raw::RawView,
    scalar::Scalar,
    view::{StridedAxis, StridedLayout, StridedView},
};
use crate::{
    Completion, DeviceId, Error, Result, Stream,
    value::{Landing, Purpose, Reservation},
};

/// A dtype, a shape and a view of a [`Buffer`]: dense, strided, or pages chosen by index.
///
/// Clones and views share the memory. Leave a tensor unchanged until its delivery has resolved,
/// and unread until its receive has: [`read`](Self::read) and [`write`](Self::write) enforce that
/// for the whole buffer. [`to_vec`](Self::to_vec) and [`copy_from`](Self::copy_from) enforce it for
/// just their own bytes, so they work beside transfers on other parts of a pool.
///
/// ```
/// use transport_core::Tensor;
///
/// let pool = Tensor::from_vec(&[4, 2], vec![0, 1, 10, 11, 20, 21, 30, 31])?;
/// assert_eq!(pool.pages(0, [3, 1])?.to_vec::<i32>()?, [30, 31, 10, 11]);
/// assert_eq!(pool.select(&[(1..3).into(), 1.into()])?.to_vec::<i32>()?, [11, 21]);
/// # Ok::<(), transport_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor(Arc<View>);

#[derive(Clone)]
struct View {
    buffer: Buffer,
    dtype: DType,
    shape: Shape,
    nbytes: usize,
    layout: Layout,
    plan: Plan,
    order: Order,
}

/// What a use of a tensor has to wait for.
#[derive(Clone, Default)]
struct Order {
    stream: Option<Stream>,
    mark: Option<Mark>,
    is_settled: bool,
    /// Whether the stream of a host tensor had no work queued when it was last marked.
    was_idle: bool,
}

/// The work that was queued on a tensor's stream when it was handed to a worker.
pub(crate) type Mark = Shared<Completion>;

impl Tensor {
    /// A dense tensor that takes over `elements`.
    ///
    /// # Errors
    /// `InvalidArgument` if their number does not fit `shape`.
    pub fn from_vec<T: Scalar>(shape: &[usize], elements: Vec<T>) -> Result<Self> {
        Self::from_buffer(Buffer::from_vec(T::into_raw_vec(elements)), T::TYPE, shape)
    }

    /// A tensor of rank 0.
    ///
    /// # Errors
    /// `InvalidArgument` if `T` is an [`Element`] that is not as wide as its dtype.
    pub fn scalar<T: Scalar>(element: T) -> Result<Self> {
        Self::from_vec(&[], vec![element])
    }

    /// A dense, zeroed host tensor.
    ///
    /// # Errors
    /// Those of [`DType::size_of`] and [`Buffer::zeroed`].
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        Self::from_buffer(Buffer::zeroed(dtype.size_of(shape)?)?, dtype, shape)
    }

    /// A dense, row-major view of all of `buffer`.
    ///
    /// # Errors
    /// `InvalidArgument` if the sizes differ.
    pub fn from_buffer(buffer: Buffer, dtype: DType, shape: &[usize]) -> Result<Self> {
        let (needed, len) = (dtype.size_of(shape)?, buffer.len());
        if needed != len {
            return Err(Error::invalid(format!(
                "{dtype}{shape:?} takes {needed} bytes, not {len}"
            )));
        }
        Ok(Self::whole(buffer, dtype, shape))
    }

    /// Any strided view of `buffer`. `strides` count elements and may be negative or zero; `None`
    /// means row-major. `offset` counts the bytes before the element whose indices are all zero.
    ///
    /// # Errors
    /// `InvalidArgument` if the view leaves the buffer, or splits a byte of packed elements.
    pub fn strided(
        buffer: Buffer,
        dtype: DType,
        shape: &[usize],
        strides: Option<&[isize]>,
        offset: usize,
    ) -> Result<Self> {
        let mut layout = Layout { base: offset, ..Layout::dense(shape) };
        if let Some(strides) = strides {
            if strides.len() != shape.len() {
                return Err(Error::invalid(format!("strides {strides:?} for shape {shape:?}")));
            }
            layout.axes.iter_mut().zip(strides).for_each(|(axis, &stride)| axis.stride = stride);
        }
        Self::assemble(buffer, dtype, layout, Order::default())
    }

    pub(crate) fn packed_strings(buffer: Buffer, shape: &[usize]) -> Self {
        Self::whole(buffer, DType::Bytes, shape)
    }

    fn whole(buffer: Buffer, dtype: DType, shape: &[usize]) -> Self {
        let (nbytes, layout) = (buffer.len(), Layout::dense(shape));
        let (shape, plan) = (shape.into(), Plan::whole(nbytes));
        Self(Arc::new(View { buffer, dtype, shape, nbytes, layout, plan, order: Order::default() }))
    }

    fn assemble(buffer: Buffer, dtype: DType, layout: Layout, order: Order) -> Result<Self> {
        let shape = layout.shape();
        let nbytes = dtype.size_of(&shape)?;
        let plan = match dtype.bits() {
            Some(bits) if nbytes > 0 => Plan::new(&layout, bits, buffer.len())?,
            _ => Plan::whole(0),
        };
        Ok(Self(Arc::new(View { buffer, dtype, shape, nbytes, layout, plan, order })))
    }

    fn view(&self, layout: Layout) -> Result<Self> {
        Self::assemble(self.buffer().clone(), self.dtype(), layout, self.0.order.clone())
    }

    /// The view that an index expression chooses. For byte strings it is a copy.
    ///
    /// # Errors
    /// `InvalidArgument` for an index out of range, or more indices than axes.
    pub fn select(&self, indices: &[Index]) -> Result<Self> {
        match self.dtype() {
            DType::Bytes => self.select_strings(indices, &mut (self.nbytes() + REPEAT_BUDGET)),
            _ => self.view(self.0.layout.select(indices)?),
        }
    }

    /// The view of these rows along `axis`, in this order.
    ///
    /// # Errors
    /// `InvalidArgument` for an axis or a row out of range.
    pub fn pages(&self, axis: usize, rows: impl IntoIterator<Item = usize>) -> Result<Self> {
        if axis >= self.shape().len() {
            return Err(Error::invalid(format!("{self:?} has no axis {axis}")));
        }
        let mut indices = vec![Index::from(..); axis];
        let rows = rows.into_iter().map(|row| i64::try_from(row).unwrap_or(i64::MAX));
        indices.push(Index::Pages(rows.collect()));
        self.select(&indices)
    }

    /// The view whose axis `i` is this tensor's axis `order[i]`.
    ///
    /// # Errors
    /// `InvalidArgument` unless `order` holds each axis once, and for byte strings.
    pub fn permute(&self, order: &[usize]) -> Result<Self> {
        let Layout { base, origin, axes } = &self.0.layout;
        if order.len() != axes.len() || !(0..axes.len()).all(|axis| order.contains(&axis)) {
            return Err(Error::invalid(format!(
                "{order:?} is not an order of the axes of {self:?}"
            )));
        }
        let axes = order.iter().map(|&axis| axes[axis].clone()).collect();
        self.view(Layout { base: *base, origin: *origin, axes })
    }

    /// This tensor, to be read or written only after the work that is queued on its device's
    /// `stream` when it is handed to a worker. Without this, the device's default stream counts.
    ///
    /// A host tensor waits for no stream unless it names one. Name it for pinned memory that a
    /// device may still be copying to or from.
    pub fn with_stream(mut self, stream: Stream) -> Self {
        Arc::make_mut(&mut self.0).order = Order { stream: Some(stream), ..Order::default() };
        self
    }

    /// This tensor, and its views, to be read or written without waiting for any stream. It is for a
    /// caller that has [waited](crate::Worker::mark_streams) already.
    pub fn settled(mut self) -> Self {
        if self.follows_stream() {
            Arc::make_mut(&mut self.0).order = Order { is_settled: true, ..Order::default() };
        }
        self
    }

    /// Whether a use of it has to wait for a stream.
    #[inline]
    pub(crate) fn follows_stream(&self) -> bool {
        match self.buffer().on_host() {
            true => self.0.order.stream.is_some(),
            false => !self.0.order.is_settled,
        }
    }

    /// Whether the host can read and write it right now.
    #[inline]
    pub(crate) fn is_ready_on_host(&self) -> bool {
        self.buffer().on_host() && (self.0.order.stream.is_none() || self.0.order.was_idle)
    }

    /// The stream given to [`with_stream`](Self::with_stream).
    pub fn stream(&self) -> Option<Stream> {
        self.0.order.stream
    }

    /// `None` if there is nothing to wait for.
    pub(crate) fn with_mark(mut self, mark: Option<Mark>) -> Self {
        let order = &mut Arc::make_mut(&mut self.0).order;
        (order.was_idle, order.mark) = (mark.is_none(), mark);
        self
    }

    pub(crate) fn mark(&self) -> Option<&Mark> {
        self.0.order.mark.as_ref()
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// The size along each axis; empty for a scalar.
    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.0.shape.len()
    }

    /// The number of elements.
    pub fn element_count(&self) -> usize {
        // Every constructor has refused a shape that overflows.
        dtype::element_count(self.shape()).unwrap_or(usize::MAX)
    }

    /// The strides in elements, unless the view has pages.
    pub fn strides(&self) -> Option<Vec<isize>> {
        let stride = |axis: &Axis| axis.pages.is_none().then_some(axis.stride);
        self.0.layout.axes.iter().map(stride).collect()
    }

    /// The bytes that a transfer of it moves.
    pub fn nbytes(&self) -> usize {
        self.0.nbytes
    }

    /// Where the memory lives.
    pub fn device(&self) -> &DeviceId {
        self.buffer().device()
    }

    /// The allocation that this is a view of.
    pub fn buffer(&self) -> &Buffer {
        &self.0.buffer
    }

    /// The first element. Only host memory may be dereferenced.
    pub fn address(&self) -> *mut u8 {
        let first = self.runs(0..self.nbytes().min(1)).next();
        self.buffer().address().wrapping_add(first.map_or(0, |run| run.start))
    }

    /// Whether the elements lie back to back in row-major order.
    pub fn is_contiguous(&self) -> bool {
        self.0.plan.is_contiguous()
    }

    /// Copies out the elements in row-major order. `u8` gives the bytes of any dtype.
    ///
    /// # Errors
    /// `InvalidArgument` unless the tensor is on the host and of dtype `T`, and
    /// `FailedPrecondition` while it is mutably borrowed, or a receive or a copy may write its bytes.
    pub fn to_vec<T: Scalar>(&self) -> Result<Vec<T>> {
        self.check_host_access::<T>()?;
        let mut elements = vec![T::Raw::zeroed(); self.nbytes() / size_of::<T>()];
        self.copy_to(bytemuck::cast_slice_mut(&mut elements))?;
        Ok(T::from_raw_vec(elements))
    }

    /// The element of a tensor that has just one, whatever its rank.
    ///
    /// # Errors
    /// `InvalidArgument` if it has another number, and those of [`to_vec`](Self::to_vec).
    pub fn to_scalar<T: Scalar>(&self) -> Result<T> {
        if self.nbytes() != size_of::<T>() {
            return Err(Error::invalid(format!("{self:?} is not one {}", T::TYPE)));
        }
        Ok(self.to_vec()?[0])
    }

    /// Fills `bytes` with the first bytes of a host tensor.
    fn copy_to(&self, bytes: &mut [u8]) -> Result<()> {
        assert!(self.buffer().on_host());
        let _in_use = InUse::begin(self.buffer(), Use::RawRead)?;
        let _reserved = Reservation::for_copy(self, Purpose::CopyOut)?;
        // SAFETY: the tensor is on the host and in use for reading.
        unsafe { self.gather(0, bytes) };
        Ok(())
    }

    /// Overwrites the elements in row-major order. `u8` sets the bytes of any dtype.
    ///
    /// # Errors
    /// `InvalidArgument` unless the tensor is writable, on the host, of dtype `T` and of this
    /// size, and `FailedPrecondition` while it is borrowed, or a transfer or a copy uses its bytes.
    pub fn copy_from<T: Scalar>(&self, elements: &[T]) -> Result<()> {
        self.check_host_access::<T>()?;
        if size_of_val(elements) != self.nbytes() {
            return Err(Error::invalid(format!("{} elements for {self:?}", elements.len())));
        }
        let _in_use = InUse::begin(self.buffer(), Use::RawWrite)?;
        let _reserved = Reservation::for_copy(self, Purpose::CopyIn)?;
        Landing::save_all_in(|| self.into());
        // SAFETY: the tensor is on the host and in use for writing.
        unsafe { self.scatter(0, bytemuck::cast_slice(elements)) };
        Ok(())
    }

    fn check_host_access<T: Scalar>(&self) -> Result<()> {
        if !self.buffer().on_host() {
            return Err(Error::invalid(format!("{self:?} is not in host memory")));
        }
        if T::TYPE != self.dtype() && T::TYPE != DType::U8 {
            return Err(Error::invalid(format!("{self:?} does not hold {}", T::TYPE)));
        }
        Ok(())
    }

    /// The ranges of the buffer that hold bytes `range` of the view.
    #[inline]
    pub(crate) fn runs(&self, range: Range<usize>) -> layout::Runs<'_> {
        self.check_range(&range);
        self.0.plan.runs(range)
    }

    #[inline]
    fn check_range(&self, range: &Range<usize>) {
        assert!(range.start <= range.end && range.end <= self.nbytes());
    }

    /// Whether `test` holds for any of some ranges of the buffer that cover each byte as often as
    /// the view does. They come in no particular order, and so can be far fewer than its runs.
    pub(crate) fn any_stretch(&self, test: impl FnMut(Range<usize>) -> bool) -> bool {
        self.0.plan.in_address_order().runs(0..self.nbytes()).any(test)
    }

    pub(crate) fn page_count(&self) -> usize {
        self.0.layout.axes.iter().filter(|axis| axis.pages.is_some()).map(|axis| axis.len).sum()
    }

    /// An upper bound on the runs that `len` bytes of the view take.
    pub(crate) fn run_count(&self, len: usize) -> usize {
        if self.is_contiguous() { 1 } else { len.div_ceil(self.0.plan.run_len()) + 1 }
    }

    /// The lowest and highest byte of the buffer that the view touches.
    pub(crate) fn extent(&self) -> Range<usize> {
        self.0.plan.extent.clone()
    }

    /// Whether both are the same elements of the same memory, through whichever buffers.
    pub(crate) fn is_same_view(&self, other: &Self) -> bool {
        let [ours, theirs] = [self, other].map(|it| it.buffer().position());
        (self.dtype(), self.shape(), self.device())
            == (other.dtype(), other.shape(), other.device())
            && self.0.plan.is_same(ours, &other.0.plan, theirs)
    }

    /// See [`Plan::fold`].
    pub(crate) fn fold(&self) -> (usize, impl Iterator<Item = Range<usize>>) {
        self.0.plan.fold(self.buffer().position())
    }

    /// Whether the strides alone show that the two have no byte in common.
    pub(crate) fn interleaves(&self, other: &Self) -> bool {
        self.0.plan.interleaves(self.buffer().position(), &other.0.plan, other.buffer().position())
    }

    #[inline]
    pub(crate) fn is_small_and_whole(&self) -> bool {
        self.nbytes() <= Buffer::SMALL
            && self.nbytes() == self.buffer().len()
            && self.is_contiguous()
    }

    /// The same view of another buffer, which is as long as its own.
    pub(crate) fn with_buffer(&self, buffer: Buffer) -> Self {
        assert_eq!(buffer.len(), self.buffer().len());
        Self(Arc::new(View { buffer, ..View::clone(&self.0) }))
    }

    /// Whether the strides alone show that no byte is covered twice.
    pub(crate) fn is_plainly_disjoint(&self) -> bool {
        self.is_contiguous() || self.0.plan.is_plainly_disjoint()
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?} on {}", self.dtype(), self.shape(), self.device())
    }
}
