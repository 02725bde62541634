//! `tensorlane.Tensor`, and the functions that make one.

use std::{ffi::c_int, sync::Arc};

use pyo3::{
    exceptions::PyTypeError,
    ffi,
    prelude::*,
    types::{PyBytes, PyCapsule, PyTuple},
};
use tensorlane::{DType, DeviceId, Tensor};

use crate::{
    arguments::CudaStream,
    deferred::ReleaseOnDrop,
    device::{self, Device},
    error::{Result, in_argument, invalid, type_name},
    exit, export,
    foreign::{self, Borrowed, Origin, Role},
    fork::Owned,
    imported,
    limits::{self, Limits},
    pool::Listing,
    rows, select, strings,
};

/// A tensor, and what keeps its memory known as a pool.
#[derive(Clone)]
pub(crate) struct View {
    pub(crate) tensor: Tensor,
    listing: Option<Arc<Listing>>,
}

/// A dtype, a shape and a view of memory, which it keeps alive.
///
/// `numpy.from_dlpack`, `torch.from_dlpack`, `jax.numpy.from_dlpack` and `memoryview` take it with
/// no copy. So does `numpy.asarray`, which also knows the types of `ml_dtypes`. Indexing gives a
/// view.
#[pyclass(frozen, weakref, name = "Tensor", module = "tensorlane")]
pub(crate) struct PyTensor {
    view: Owned<View>,
    /// Whose device memory this is, to be asked for its stream at each transfer.
    producer: Option<Py<PyAny>>,
    /// Whose memory this is, if that can move on to other memory.
    origin: Option<Origin>,
    _release: ReleaseOnDrop,
}

impl PyTensor {
    pub(crate) fn new(tensor: Tensor) -> Self {
        let view = Owned::new(View { tensor, listing: None });
        Self { view, producer: None, origin: None, _release: ReleaseOnDrop }
    }

    /// A view of all of any array.
    pub(crate) fn over(array: &Bound<'_, PyAny>) -> Result<Self> {
        if let Ok(ours) = array.cast_exact::<Self>() {
            return Ok(ours.get().with(array.py(), ours.get().tensor().clone()));
        }
        let Some(Borrowed { tensor, origin }) = foreign::borrow(array, Role::Either, None)? else {
            return invalid(format!("a {} has no DLPack or buffer protocol", type_name(array)));
        };
        let producer = (!tensor.device().is_host()).then(|| array.clone().unbind());
        Ok(Self { producer, origin, ..Self::new(tensor) })
    }

    /// Another view of the same memory.
    fn with(&self, py: Python<'_>, tensor: Tensor) -> Self {
        let view = Owned::new(View { tensor, listing: self.view.peek().listing.clone() });
        let producer = self.producer.as_ref().map(|it| it.clone_ref(py));
        Self {
            view,
            producer,
            origin: self.origin().map(|it| it.clone_ref(py)),
            _release: ReleaseOnDrop,
        }
    }

    /// Has other frameworks' views of its memory be recognised, for as long as it lives.
    pub(crate) fn listed(self) -> Self {
        let tensor = self.tensor().clone();
        let listing = Some(Arc::new(Listing::new(tensor.buffer())));
        Self { view: Owned::new(View { tensor, listing }), ..self }
    }

    #[inline]
    pub(crate) fn tensor(&self) -> &Tensor {
        &self.view.peek().tensor
    }

    #[inline]
    pub(crate) fn origin(&self) -> Option<&Origin> {
        self.origin.as_ref()
    }

    /// Whether it is a view of a PyTorch tensor, whose indices mean what they do there.
    fn is_torch(&self) -> bool {
        self.origin().is_some_and(|it| it.tensor().is_some())
    }

    /// The tensor for a transfer that is to follow `stream`, or else the current one.
    #[inline]
    pub(crate) fn ordered(&self, py: Python<'_>, stream: Option<CudaStream>) -> Result<Tensor> {
        let tensor = self.tensor().clone();
        self.origin().map_or(Ok(()), |origin| origin.check(py))?;
        if tensor.device().is_host() {
            return Ok(tensor);
        }
        let borrowed =
            self.producer.as_ref().map(|it| foreign::borrow(it.bind(py), Role::Source, stream));
        let stream =
            match (borrowed.transpose()?.flatten().and_then(|it| it.tensor.stream()), stream) {
                (Some(stream), _) | (None, Some(CudaStream(stream))) => stream,
                (None, None) => {
                    let current = imported!(py, "_frameworks", "current_stream")?;
                    CudaStream::new(current.call1((tensor.device().ordinal(),))?.extract()?).0
                }
            };
        Ok(tensor.with_stream(stream))
    }
}

#[pymethods]
impl PyTensor {
    /// The element type, as NumPy and `ml_dtypes` name it.
    #[getter]
    fn dtype(&self) -> &'static str {
        self.tensor().dtype().name()
    }

    /// The size along each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.tensor().shape())
    }

    /// The number of axes.
    #[getter]
    fn ndim(&self) -> usize {
        self.tensor().shape().len()
    }

    /// The bytes that a transfer of it moves.
    #[getter]
    fn nbytes(&self) -> usize {
        self.tensor().nbytes()
    }

    /// `"cpu"` or `"cuda:N"`.
    #[getter]
    fn device(&self) -> String {
        device::name(self.tensor().device())
    }

    /// Whether its memory must not be written, as that of a mapped receive.
    #[getter]
    fn readonly(&self) -> bool {
        !self.tensor().buffer().is_writable()
    }

    /// A copy of the elements of a host tensor, in row-major order.
    fn tobytes<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyBytes>> {
        limits::room_for::<u8>(self.tensor().nbytes())?;
        let bytes = py.detach(|| self.tensor().to_vec::<u8>())?;
        let fill = |room: &mut [u8]| {
            room.copy_from_slice(&bytes);
            Ok(())
        };
        Ok(PyBytes::new_with(py, bytes.len(), fill)?)
    }

    /// A one-dimensional tensor of byte strings, whose lengths may differ.
    #[staticmethod]
    fn from_strings(strings: &Bound<'_, PyAny>) -> Result<Self> {
        exit::guard_thread();
        strings::to_tensor(strings).map(Self::new)
    }

    /// A copy of the elements of a tensor of byte strings, in row-major order.
    fn to_strings(&self) -> Result<Vec<Vec<u8>>> {
        Ok(self.tensor().to_strings()?)
    }

    fn __getitem__(&self, index: &Bound<'_, PyAny>) -> Result<Self> {
        let (_release, tensor) = (ReleaseOnDrop, self.tensor());
        let indices = select::expression(index, &Limits::of_process(), self.is_torch())?;
        Ok(self.with(index.py(), tensor.select(&indices)?))
    }

    fn __len__(&self) -> PyResult<usize> {
        let len = self.tensor().shape().first().copied();
        len.ok_or_else(|| PyTypeError::new_err("a scalar has no length"))
    }

    /// Without this, Python would iterate until an `IndexError`.
    fn __iter__<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let builtins = slf.py().import("builtins")?;
        let rows = builtins.call_method1("range", (slf.get().__len__()?,))?;
        builtins.call_method1("map", (slf.getattr("__getitem__")?, rows))
    }

    /// A tensor is never false, so that `if value:` tells it from a dead one.
    fn __bool__(&self) -> bool {
        true
    }

    fn __bytes__<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyBytes>> {
        self.tobytes(py)
    }

    fn __repr__(&self) -> String {
        let tensor = self.tensor();
        let paged = if tensor.strides().is_none() { ", pages" } else { "" };
        let readonly = if self.readonly() { ", read-only" } else { "" };
        let (dtype, shape, device) = (self.dtype(), tensor.shape(), self.device());
        format!("<tensorlane.Tensor {dtype}{shape:?} on {device}{paged}{readonly}>")
    }

    /// A received tensor is complete when it is returned, so no `stream` has anything to wait for.
    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<&Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> Result<Bound<'py, PyCapsule>> {
        let _ = stream;
        let view = match copy {
            Some(true) => View { tensor: export::copy(py, self.tensor())?, listing: None },
            _ => self.view.peek().clone(),
        };
        let versioned = max_version.is_some_and(|(major, _)| major >= 1);
        Ok(export::capsule(py, view, versioned, dl_device, copy == Some(true))?)
    }

    fn __dlpack_device__(&self) -> PyResult<(i32, i32)> {
        export::dl_device(self.tensor().device())
    }

    unsafe fn __getbuffer__(
        slf: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        // SAFETY: Python gives a view to fill in.
        unsafe { export::fill_view(slf, view, flags) }
    }

    unsafe fn __releasebuffer__(&self, view: *mut ffi::Py_buffer) {
        // SAFETY: Python gives back a view that `__getbuffer__` filled in.
        unsafe { export::release_view(view) }
    }

    /// NumPy comes here only for what the buffer protocol cannot describe.
    #[pyo3(signature = (dtype=None, copy=None))]
    fn __array__<'py>(
        slf: &Bound<'py, Self>,
        dtype: Option<&Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> Result<Bound<'py, PyAny>> {
        let (py, this) = (slf.py(), slf.get());
        let (tensor, copy) = match this.tensor().strides() {
            Some(_) => (this.tensor().clone(), copy),
            None if copy == Some(false) => return invalid("pages become an array only by a copy"),
            None => (export::copy(py, this.tensor())?, None),
        };
        let bits = this.with(py, export::as_bits(&tensor)?);
        Ok(imported!(py, "_frameworks", "to_numpy")?.call1((bits, this.dtype(), dtype, copy))?)
    }
}

/// The rows of `pool` that `indices` chooses along `axis`, in that order, as a value or an `out`.
///
/// It copies nothing. `indices` is a sequence or a host array of integers. A negative one is
/// refused, because block tables use those for padding.
#[pyfunction]
#[pyo3(signature = (pool, indices, axis=0))]
pub(crate) fn pages(
    pool: &Bound<'_, PyAny>,
    indices: &Bound<'_, PyAny>,
    axis: isize,
) -> Result<PyTensor> {
    exit::guard_thread();
    let (_release, py, is_ours) =
        (ReleaseOnDrop, pool.py(), pool.is_exact_instance_of::<PyTensor>());
    let pool = PyTensor::over(pool)?;
    let rows = rows::Reader::new(&Limits::of_process(), pool.is_torch()).pages(indices)?;
    if let Some(row) = rows.iter().find(|&&row| row < 0) {
        return invalid(format!("page {row} is negative"));
    }
    let from_start = if axis < 0 { axis + pool.ndim() as isize } else { axis };
    let Ok(axis) = usize::try_from(from_start) else {
        return invalid(format!("{:?} has no axis {axis}", pool.tensor()));
    };
    if !is_ours && pool.tensor().dtype() == DType::PackedF4E2M1 && axis + 1 == pool.ndim() {
        return invalid("PyTorch counts 4-bit floats in pairs, so their last axis has no pages");
    }
    Ok(pool.with(py, pool.tensor().pages(axis, rows.into_iter().map(|row| row as usize))?))
}

/// A tensor in the fastest kind of memory: shareable with peers on this host, and registered.
///
/// Its contents are unspecified. `dtype` is a name, or a type of NumPy, PyTorch or JAX. Those
/// frameworks' views of it are as fast as it is. A host tensor over 64 KiB holds a file descriptor.
#[pyfunction]
#[pyo3(signature = (shape, dtype, device=Device(DeviceId::CPU)))]
#[pyo3(text_signature = "(shape, dtype, device='cpu')")]
pub(crate) fn empty(
    shape: &Bound<'_, PyAny>,
    dtype: &Bound<'_, PyAny>,
    device: Device,
) -> Result<PyTensor> {
    exit::guard_thread();
    let py = shape.py();
    Limits::of_process().rank.check(limits::length(shape).unwrap_or(1))?;
    let sizes = shape.extract::<Vec<usize>>().or_else(|_| shape.extract().map(|len| vec![len]));
    let Ok(shape) = sizes else { return invalid(format!("{shape:?} is not a shape")) };
    let name = imported!(py, "_frameworks", "dtype_name")?.call1((dtype,));
    let dtype: DType =
        name.map_err(|cause| in_argument(py, "`dtype`", cause))?.to_string().parse()?;
    let len = dtype.size_of(&shape)?;
    let buffer = py.detach(|| device::allocate(len, &device.0))?;
    Ok(PyTensor::new(Tensor::from_buffer(buffer, dtype, &shape)?).listed())
}
