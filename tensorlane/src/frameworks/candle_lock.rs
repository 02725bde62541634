//! Tensors over the storage of a candle tensor, which hold its lock.
//!
//! Any clone of a candle tensor can write its storage, and a custom op can even replace the vector.
//! So holding a clone keeps the memory neither unchanged nor allocated. Holding the lock does.

use std::{
    any::Any,
    ptr,
    sync::{
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::Duration,
};

use candle_core::{CpuStorage, Storage, StorageRef};
use parking_lot::RwLock;

use crate::{Code, DType, DeviceId, Error, RawView, Result, Tensor};

/// How long to wait for a lock. The caller itself may hold it, and then would wait for ever.
const LOCK_LIMIT: Duration = Duration::from_secs(1);

/// How many storages are locked for writing here.
static WRITE_LOCKS: AtomicUsize = AtomicUsize::new(0);

/// One of [`WRITE_LOCKS`].
struct WriteLock;

impl WriteLock {
    fn count() -> Self {
        WRITE_LOCKS.fetch_add(1, Relaxed);
        Self
    }
}

impl Drop for WriteLock {
    fn drop(&mut self) {
        WRITE_LOCKS.fetch_sub(1, Relaxed);
    }
}

/// The owner of such a tensor's buffer.
struct Locked<Guard> {
    // Declared first, since the lock lies in what `_tensor` keeps alive.
    _guard: Guard,
    _tensor: candle_core::Tensor,
}

/// The address and size of the vector in `$storage`, by one of its two methods that give a pointer.
macro_rules! bytes_of {
    ($storage:expr, $as_ptr:ident) => {
        bytes_of!($storage, $as_ptr, U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3 F6E2M3 F6E3M2 F4 F8E8M0)
    };
    ($storage:expr, $as_ptr:ident, $($variant:ident)*) => {
        match $storage {
            $(Storage::Cpu(CpuStorage::$variant(elements)) => {
                let len = size_of_val(elements.as_slice());
                (elements.$as_ptr() as *mut u8, len)
            })*
            _ => return Err(Error::invalid("the candle tensor's storage is not in host memory")),
        }
    };
}

/// A read-only tensor that holds the lock for reading.
pub(super) fn shared(tensor: &candle_core::Tensor, dtype: DType) -> Result<Tensor> {
    // SAFETY: the guard is kept beside a tensor that shares the storage, and is dropped before it.
    let lock = unsafe { lock_of(tensor)? };
    let guard = lock.try_read_recursive_for(LOCK_LIMIT).ok_or_else(in_use)?;
    let storage = bytes_of!(&*guard, as_ptr);
    let owner = Locked { _guard: guard, _tensor: tensor.detach() };
    // SAFETY: while `owner` holds the lock, candle neither writes nor frees the storage.
    unsafe { view(tensor, dtype, storage, false, owner) }
}

/// A writable tensor that holds the lock for writing.
pub(super) fn exclusive(tensor: &candle_core::Tensor, dtype: DType) -> Result<Tensor> {
    // SAFETY: as in `shared`.
    let lock = unsafe { lock_of(tensor)? };
    let mut guard = lock.try_write_for(LOCK_LIMIT).ok_or_else(in_use)?;
    let storage = bytes_of!(&mut *guard, as_mut_ptr);
    let owner = Locked { _guard: (guard, WriteLock::count()), _tensor: tensor.detach() };
    // SAFETY: while `owner` holds the lock, nothing else touches the storage. Any bytes are valid
    // for each of candle's element types.
    unsafe { view(tensor, dtype, storage, true, owner) }
}

fn in_use() -> Error {
    Error::new(Code::FailedPrecondition, "the candle tensor's storage is in use").with_remedy(
        "wait for its transfers, and drop what was converted from it; or convert it once, and take views",
    )
}

/// # Safety
/// The result must be used only while a tensor with that storage lives.
unsafe fn lock_of(tensor: &candle_core::Tensor) -> Result<&'static RwLock<Storage>> {
    let find = |tensor: &candle_core::Tensor| -> &'static _ {
        // SAFETY: the lock is in an `Arc` that all such tensors hold.
        unsafe { &*ptr::from_ref(StorageRef::rwlock(&tensor.storage_and_layout().0)) }
    };
    if WRITE_LOCKS.load(Relaxed) == 0 {
        return Ok(find(tensor));
    }
    // Candle shows its lock only by taking it, with no time limit, and the caller may hold this very
    // one, as for tied weights. So another thread does the waiting.
    let (tensor, (found, lock)) = (tensor.detach(), mpsc::channel());
    thread::Builder::new()
        .spawn(move || _ = found.send(find(&tensor)))
        .map_err(|cause| Error::io("cannot start a thread", cause))?;
    lock.recv_timeout(LOCK_LIMIT).map_err(|_| in_use())
}

/// # Safety
/// As for [`Buffer::from_raw`](crate::Buffer::from_raw), of the `len` bytes at `start`.
unsafe fn view(
    tensor: &candle_core::Tensor,
    dtype: DType,
    (start, len): (*mut u8, usize),
    writable: bool,
    owner: impl Any + Send + Sync,
) -> Result<Tensor> {
    let mut view = RawView {
        first: start.wrapping_add(dtype.size_of(&[tensor.layout().start_offset()])?),
        device: DeviceId::CPU,
        dtype,
        shape: tensor.dims().into(),
        strides: Some(tensor.stride().iter().map(|&stride| stride as isize).collect()),
        writable,
    };
    // Some of candle's safe constructors do not check a shape against its storage.
    let used = view.addresses()?;
    if !used.is_empty() && (used.start < start.addr() || used.end > start.addr() + len) {
        return Err(Error::invalid(format!(
            "the candle tensor {dtype}{:?} reaches outside its storage of {len} bytes",
            tensor.dims()
        )));
    }
    // SAFETY: the caller's promise, and the view lies within those bytes.
    unsafe { view.into_tensor(owner) }
}
