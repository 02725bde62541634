//! A worker's threads, allocators and copies, for libraries that are built on it.

use futures::{FutureExt, future::try_join_all};
use hashbrown::HashSet;
use tokio::runtime;

use super::Worker;
use crate::{Attributes, Buffer, Code, Completion, DType, DeviceId, Error, Region, Result, Tensor};

impl Worker {
    /// The runtime of the bulk threads. A task on it must not block, and is dropped when the worker
    /// closes, before [`close`](Self::close) ends.
    pub fn runtime(&self) -> &runtime::Handle {
        &self.engine().bulk
    }

    /// `len` bytes whose contents are unspecified. Host memory with no attributes is recycled, so it
    /// is cheap to ask for again. For a device, this may block.
    ///
    /// # Errors
    /// `InvalidArgument` for an unknown device, and `ResourceExhausted` when memory is short.
    pub fn allocate(
        &self,
        device: &DeviceId,
        len: usize,
        attributes: Attributes,
    ) -> Result<Buffer> {
        self.engine().allocate(Some(device), len, attributes)
    }

    /// Marks the work that is queued on the streams of `tensors` now. Once the result has ended,
    /// any thread may use them as [`settled`](Tensor::settled), however many times.
    ///
    /// # Errors
    /// `InvalidArgument` for an unknown device, and those of [`Device::mark`](crate::Device::mark).
    pub fn mark_streams<'a>(
        &self,
        tensors: impl IntoIterator<Item = &'a Tensor>,
    ) -> Result<Completion> {
        let on_streams = tensors.into_iter().filter(|tensor| tensor.follows_stream());
        let streams: HashSet<_> = on_streams.map(|it| (it.device(), it.stream())).collect();
        let marks = streams.into_iter().map(|(id, stream)| self.engine().mark_stream(id, stream));
        let marks = marks.filter_map(Result::transpose).collect::<Result<Vec<_>>>()?;
        Ok(Box::pin(try_join_all(marks).map(|done| done.map(drop))))
    }

    /// Copies `src` to `dst`, on whichever of the worker's devices they lie. Await it on the
    /// [`runtime`](Self::runtime), to have all bulk threads share a large copy.
    ///
    /// # Errors
    /// Those of [`CopyRegistry::copy`](crate::CopyRegistry::copy).
    ///
    /// # Cancel safety
    /// After a drop, `dst` may be written for a moment longer, and stays alive until then.
    pub async fn copy(&self, src: Region, dst: Region) -> Result<()> {
        self.engine().config.copies.copy(src, dst, Default::default()).await
    }

    /// Like [`copy`](Self::copy), and has a device convert each number to the destination's type.
    ///
    /// # Errors
    /// `Unimplemented` unless each region lies on one device and their copy function
    /// [casts](crate::CopyFunction::cast) these types.
    pub async fn cast(&self, src: (Region, DType), dst: (Region, DType)) -> Result<()> {
        let [from, to] = [&src.0, &dst.0].map(|region| {
            let only = region.first_device().filter(|(_, len)| *len == region.len());
            only.map(|(device, _)| device.device_type())
        });
        match from.zip(to).and_then(|(from, to)| self.engine().config.copies.find(from, to)) {
            Some(function) => function.cast(src, dst, Default::default()).await,
            None => Err(Error::new(Code::Unimplemented, "no one copy function serves them")),
        }
    }
}
