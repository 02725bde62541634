//! Tensors to and from candle.

use candle_core::{CpuStorage, DType as CandleDType, Storage, op::BackpropOp};

use super::candle_lock;
use crate::{DType, Error, Result, Tensor};

macro_rules! dtypes {
    ($($theirs:ident = $ours:ident,)*) => {
        /// The dtypes that candle has. A receive that takes [`only`](crate::Receive::only) these
        /// leaves any other value receivable.
        pub const CANDLE_DTYPES: &[DType] = &[$(DType::$ours,)*];

        fn dtype_of(dtype: CandleDType) -> Option<DType> {
            match dtype {
                $(CandleDType::$theirs => Some(DType::$ours),)*
                _ => None,
            }
        }

        fn into_storage(tensor: Tensor) -> Result<CpuStorage> {
            match tensor.dtype() {
                $(DType::$ours => tensor.into_vec().map(CpuStorage::$theirs),)*
                dtype => Err(Error::invalid(format!("candle has no {dtype}"))
                    .with_remedy("`bitcast` it to a type of the same width that candle has")),
            }
        }
    };
}

dtypes! {
    U8 = U8,
    U32 = U32,
    I16 = I16,
    I32 = I32,
    I64 = I64,
    BF16 = BF16,
    F16 = F16,
    F32 = F32,
    F64 = F64,
    F8E4M3 = F8E4M3Fn,
    F8E8M0 = F8E8M0Fnu,
    F6E2M3 = PackedF6E2M3,
    F6E3M2 = PackedF6E3M2,
    F4 = PackedF4E2M1,
}

/// Converts a [`Tensor`] to and from a candle tensor on the CPU.
///
/// ```
/// use candle_core::Device;
/// use tensorlane::{CandleExt, Tensor};
///
/// let worker = tensorlane::worker("a").start()?;
/// let sent = candle_core::Tensor::new(&[[1f32, 2.0], [3.0, 4.0]], &Device::Cpu)?;
/// worker.send("a", "x", Tensor::from_candle(&sent.t()?)?)?;
/// let received = worker.recv("a", "x").in_vecs().wait()?.into_tensor()?.into_candle()?;
/// assert_eq!(received.to_vec2::<f32>()?, [[1.0, 3.0], [2.0, 4.0]]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub trait CandleExt: Sized {
    /// A read-only tensor over the same memory, in any layout, to send or publish.
    ///
    /// It holds the lock of candle's storage for reading, until it and its clones, views and
    /// transfers have gone. Ops that read go on meanwhile. **Ops that write in place wait**, such as
    /// `Var::set` and `slice_set`: a thread that keeps the result and calls one waits for ever.
    ///
    /// This call queues behind an op in place that is running or waiting.
    ///
    /// # Errors
    /// `InvalidArgument` for a tensor on a GPU, and for a view that splits a byte of packed elements.
    /// `FailedPrecondition` if a result of [`from_candle_mut`](Self::from_candle_mut) still holds the
    /// storage after a second.
    fn from_candle(tensor: &candle_core::Tensor) -> Result<Self>;

    /// A writable tensor over the same memory, in any layout, to receive into.
    ///
    /// It holds the lock of candle's storage for writing, until it and its clones, views and
    /// transfers have gone. The result of the receive is such a clone. **Every op on that storage
    /// waits**, and another conversion fails: for two parts of one storage, convert the whole once
    /// and take [views](Tensor::select).
    ///
    /// # Errors
    /// Those of [`from_candle`](Self::from_candle), and `FailedPrecondition` if the storage is still
    /// being read after a second.
    fn from_candle_mut(tensor: &candle_core::Tensor) -> Result<Self>;

    /// A contiguous candle tensor on the CPU. Candle keeps its elements in a `Vec`, so this copies
    /// when [`Tensor::into_vec`] does: not for the result of a receive
    /// [`in_vecs`](crate::Receive::in_vecs).
    ///
    /// # Errors
    /// `InvalidArgument` for a dtype that candle lacks, and those of `into_vec`.
    fn into_candle(self) -> Result<candle_core::Tensor>;
}

impl CandleExt for Tensor {
    fn from_candle(tensor: &candle_core::Tensor) -> Result<Self> {
        candle_lock::shared(tensor, host_dtype(tensor)?)
    }

    fn from_candle_mut(tensor: &candle_core::Tensor) -> Result<Self> {
        candle_lock::exclusive(tensor, host_dtype(tensor)?)
    }

    fn into_candle(self) -> Result<candle_core::Tensor> {
        // An empty tensor from a peer may have other axes whose product overflows candle's strides.
        let shape = self.shape().to_vec();
        if shape.iter().try_fold(1usize, |all, &len| all.checked_mul(len.max(1))).is_none() {
            return Err(Error::invalid(format!("candle cannot hold the shape of {self:?}")));
        }
        let storage = Storage::Cpu(into_storage(self)?);
        Ok(candle_core::Tensor::from_storage(storage, shape, BackpropOp::none(), false))
    }
}

fn host_dtype(tensor: &candle_core::Tensor) -> Result<DType> {
    if !tensor.device().is_cpu() {
        let device = tensor.device().location();
        return Err(Error::invalid(format!("the candle tensor is on {device:?}, not the CPU"))
            .with_remedy("move it with `to_device(&Device::Cpu)`"));
    }
    dtype_of(tensor.dtype()).ok_or_else(|| {
        Error::invalid(format!("there is no dtype for candle's {:?}", tensor.dtype()))
    })
}
