//! The worker's devices: finding one, allocating on it, and marking its streams.

use std::sync::Arc;

use futures::{FutureExt, future::try_join_all};
use hashbrown::{HashMap, HashSet, hash_map::Entry};

use super::Engine;
use crate::{
    Attributes, Buffer, Completion, Device, DeviceId, Error, Result, Stream, TensorSpec, Value,
    device::mark_for_host, protocol::Placement, transport::blocking, value::Claimed,
};

impl Engine {
    pub(super) fn device(&self, id: &DeviceId) -> Result<&Arc<dyn Device>> {
        let found = self.config.devices.iter().find(|device| device.id() == *id);
        let why = match found.map(|device| device.start().map(|()| device)) {
            Some(Ok(device)) => return Ok(device),
            Some(Err(why)) => format!(": {}", why.message()),
            None => String::new(),
        };
        let known = self.config.devices.iter().filter(|it| it.is_started() && it.start().is_ok());
        let known: String = known.map(|device| format!(", {}", device.id())).collect();
        let error = Error::invalid(format!("{} has no device {id}{why}", self.config.name));
        Err(error.with_remedy(format!("it has CPU:0{known}")))
    }

    pub(super) fn check_device(&self, id: Option<&DeviceId>) -> Result<()> {
        id.filter(|id| !id.is_host()).map_or(Ok(()), |id| self.device(id).map(drop))
    }

    /// Claims a value that the user hands over, and marks what is queued on its streams by now.
    #[inline(always)]
    pub(super) fn claim(
        &self,
        value: Value,
        claim: impl Fn(Value) -> Result<Claimed>,
    ) -> Result<Claimed> {
        let claimed = claim(value)?;
        if claimed.has_streams() { claim(self.mark(claimed.value())?) } else { Ok(claimed) }
    }

    fn mark(&self, value: &Value) -> Result<Value> {
        let mut marks = HashMap::new();
        value.map_tensors(&mut |tensor| {
            if !tensor.follows_stream() {
                return Ok(tensor.clone());
            }
            let mark = match marks.entry((tensor.device().clone(), tensor.stream())) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    let mark = self.mark_stream(tensor.device(), tensor.stream())?;
                    new.insert(mark.map(FutureExt::shared))
                }
            };
            Ok(tensor.clone().with_mark(mark.clone()))
        })
    }

    /// Marks the stream of a tensor on `device`. `None` if there is nothing to wait for.
    pub(super) fn mark_stream(
        &self,
        device: &DeviceId,
        stream: Option<Stream>,
    ) -> Result<Option<Completion>> {
        let Some(stream) = stream.filter(|_| device.is_host()) else {
            return self.device(device)?.mark(stream).map(Some);
        };
        let marks = mark_for_host(&self.config.devices, stream)?;
        Ok((!marks.is_empty()).then(|| try_join_all(marks).map(|done| done.map(drop)).boxed()))
    }

    /// Has transports forget each of `buffers` at whose addresses other memory has been mapped.
    pub(super) fn check_backing<'a>(
        &self,
        buffers: impl IntoIterator<Item = &'a Buffer>,
    ) -> Result<()> {
        let (buffers, mut seen) = (buffers.into_iter(), HashSet::new());
        let on_devices = buffers.filter(|buffer| !buffer.on_host() && !buffer.is_empty());
        for buffer in on_devices.filter(|buffer| seen.insert(buffer.identity())) {
            buffer.note_backing(self.device(buffer.device())?.backing(buffer)?);
        }
        Ok(())
    }

    /// Runs `work`, which may block on a device, on a thread where that holds nothing up.
    pub(super) async fn off_runtime<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let engine = self.clone();
        blocking(&self.bulk, move || work(&engine)).await
    }

    /// Like [`allocate`](Self::allocate), for a tensor of a receive that has no `out`.
    pub(super) fn allocate_result(
        &self,
        device: Option<&DeviceId>,
        tensor: &TensorSpec,
        placement: &Placement,
    ) -> Result<Buffer> {
        match placement.in_vecs {
            true => Buffer::zeroed_vec(tensor.dtype(), tensor.nbytes()),
            false => self.allocate(device, tensor.nbytes(), placement.attributes),
        }
    }

    /// Memory whose contents are unspecified: on the host, it may hold a value that this worker
    /// received before. For the host, this never blocks.
    pub(super) fn allocate(
        &self,
        device: Option<&DeviceId>,
        len: usize,
        attributes: Attributes,
    ) -> Result<Buffer> {
        let buffer = match device.filter(|device| !device.is_host()) {
            Some(device) => self.device(device)?.allocate(len, attributes),
            // A file descriptor for each small tensor would cost more than copying it does.
            None if attributes.shareable && len > Buffer::SMALL => Buffer::shareable(len),
            // Users and the staging pool keep such memory for long, and reuse it themselves.
            None if attributes.shareable || attributes.staging => Buffer::zeroed(len),
            None => self.recycler.allocate(len, &self.bulk),
        };
        buffer.inspect(|buffer| buffer.set_nic_compatible(attributes.nic_compatible))
    }
}
