//! The worker's devices: finding one, allocating on it, and marking its streams.

use std::sync::Arc;

use futures::FutureExt;
use hashbrown::{HashMap, hash_map::Entry};

use super::Engine;
use crate::{
    Attributes, Buffer, Device, DeviceId, Error, Result, Value, transport::blocking, value::Claimed,
};

impl Engine {
    pub(super) fn device(&self, id: &DeviceId) -> Result<&Arc<dyn Device>> {
        self.config.devices.iter().find(|device| device.id() == *id).ok_or_else(|| {
            let known = self.config.devices.iter().map(|device| format!(", {}", device.id()));
            Error::invalid(format!("{} has no device {id}", self.config.name))
                .with_remedy(format!("it has CPU:0{}", known.collect::<String>()))
        })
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
        if claimed.on_host() { Ok(claimed) } else { claim(self.mark(claimed.value())?) }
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
                    new.insert(self.device(tensor.device())?.mark(tensor.stream())?.shared())
                }
            };
            Ok(tensor.clone().with_mark(mark.clone()))
        })
    }

    /// Runs `work`, which may block on a device, on a thread where that holds nothing up.
    pub(super) async fn off_runtime<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let engine = self.clone();
        blocking(&self.bulk, move || work(&engine)).await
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
