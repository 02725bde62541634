//! Copying whole values between any two places in a process.

use std::{fmt, sync::Arc};

use futures::future::try_join_all;
use tokio::runtime::Handle;
use transport_core::{
    Attributes, Buffer, Bundle, Completion, CopyFunction, CopyOptions, CopyRegistry, DType, Device,
    DeviceId, DeviceType, Error, Region, Result, Tensor, Value, async_trait, mark_for_host,
};

use crate::through_host::ThroughHost;

/// Copy functions together with the devices that they work on: TensorFlow's `CopyTensor::ViaDMA`.
///
/// | From | To | What copies |
/// |---|---|---|
/// | Host | Host | Nothing, where the buffer can be shared |
/// | Host | Device | The function from `CPU` to its type |
/// | Device | Host | The function from its type to `CPU` |
/// | Device | Device | The function for the pair, or else those two, in overlapping chunks |
///
/// Memory that a device allocated [`on_host`](Attributes::on_host) counts as the host's. A worker
/// with devices copies through one of these.
///
/// A copy marks all its streams when it is first polled, on that thread.
#[derive(Clone)]
pub struct Copier(Routes);

/// Finds the functions, and so copies regions whose streams have been waited for.
#[derive(Clone)]
struct Routes {
    functions: Arc<dyn CopyRegistry>,
    devices: Devices,
}

#[derive(Clone)]
pub(crate) struct Devices(Arc<[Arc<dyn Device>]>);

impl Devices {
    pub(crate) fn get(&self, id: &DeviceId) -> Result<&Arc<dyn Device>> {
        let device = self.0.iter().find(|device| device.id() == *id);
        device.ok_or_else(|| Error::invalid(format!("there is no device {id}")))
    }

    fn mark(&self, region: &Region) -> Result<Vec<Completion>> {
        let marks = region.streams().into_iter().map(|(id, stream)| self.get(id)?.mark(stream));
        let mut marks = marks.collect::<Result<Vec<_>>>()?;
        for stream in region.host_streams() {
            marks.extend(mark_for_host(&self.0, stream)?);
        }
        Ok(marks)
    }

    /// Marks every stream that a copy comes after, all at once, and then waits for them. A later
    /// mark would take in newer work, and on another thread it could mean another stream.
    pub(crate) async fn settle(
        &self,
        src: Region,
        dst: Region,
        options: CopyOptions,
    ) -> Result<[Region; 2]> {
        let mut marks = self.mark(&src)?;
        if options.sync_dst_compute {
            marks.extend(self.mark(&dst)?);
        }
        try_join_all(marks).await?;
        Ok([src.settled(), dst.settled()])
    }
}

impl Copier {
    /// Copies with `functions`, and allocates and waits on `devices`.
    pub fn new(functions: Arc<dyn CopyRegistry>, devices: Vec<Arc<dyn Device>>) -> Self {
        Self(Routes { functions, devices: Devices(devices.into()) })
    }

    /// `value` on `device`, in new memory with these attributes. A host tensor that is to stay on
    /// the host, with no further demands, is shared. Bundles keep their structure and metadata.
    ///
    /// # Errors
    /// `InvalidArgument` for an unknown device or for byte strings that would have to be copied,
    /// `ResourceExhausted` when memory is short, and those of [`CopyRegistry::copy`].
    pub async fn copy_to(
        &self,
        value: &Value,
        device: &DeviceId,
        attributes: Attributes,
        options: CopyOptions,
    ) -> Result<Value> {
        let allocator =
            if device.is_host() { None } else { Some(self.0.devices.get(device)?.clone()) };
        let mut demands = attributes;
        demands.on_host = false;
        let shares = (device.is_host() || attributes.on_host) && demands == Attributes::default();
        let place = move |tensor: &Tensor| {
            let (len, dtype) = (tensor.nbytes(), tensor.dtype());
            let buffer = match &allocator {
                _ if shares && tensor.device().is_host() => return Ok(tensor.clone()),
                _ if dtype == DType::Bytes => Err(Error::invalid("byte strings stay on the host")),
                Some(device) => device.allocate(len, attributes),
                None if attributes.shareable && len > Buffer::SMALL => Buffer::shareable(len),
                None => Buffer::zeroed(len),
            };
            Tensor::from_buffer(buffer?, dtype, tensor.shape())
        };
        let on_streams =
            value.tensors().filter(|it| !it.device().is_host() || it.stream().is_some());
        let marks = self.0.devices.mark(&Region::source(Bundle::list(on_streams))?)?;
        let outline = value.clone();
        let placed = off_runtime(move || outline.map_tensors(&mut |it| place(it))).await?;
        let pairs = value.tensors().zip(placed.tensors());
        let (src, dst): (Vec<_>, Vec<_>) =
            pairs.filter(|(from, to)| !from.buffer().ptr_eq(to.buffer())).unzip();
        let [src, dst] = [src, dst].map(Bundle::list);
        let (src, dst) = (Region::source(src)?, Region::destination(dst)?);
        try_join_all(marks).await?;
        // New memory has no earlier users.
        self.0.copy(src.settled(), dst.settled(), options).await?;
        Ok(placed)
    }

    /// Copies each tensor of `src` to its place in `dst`, wherever the two lie. After an error, no
    /// more members are started.
    ///
    /// # Errors
    /// `InvalidArgument` unless both have the same [`spec`](Value::spec), and those of
    /// [`Region::destination`] and [`CopyRegistry::copy`].
    pub async fn copy_into(&self, src: &Value, dst: &Value, options: CopyOptions) -> Result<()> {
        let (from, to) = (src.spec(), dst.spec());
        if from != to {
            return Err(Error::invalid(format!("cannot copy {from} to {to} of another form")));
        }
        self.copy(Region::source(src)?, Region::destination(dst)?, options).await
    }
}

#[async_trait]
impl CopyRegistry for Copier {
    fn find(&self, src: &DeviceType, dst: &DeviceType) -> Option<Arc<dyn CopyFunction>> {
        self.0.find(src, dst)
    }

    async fn copy(&self, src: Region, dst: Region, options: CopyOptions) -> Result<()> {
        let [src, dst] = self.0.devices.settle(src, dst, options).await?;
        self.0.copy(src, dst, options).await
    }
}

impl CopyRegistry for Routes {
    fn find(&self, src: &DeviceType, dst: &DeviceType) -> Option<Arc<dyn CopyFunction>> {
        self.functions.find(src, dst).or_else(|| {
            // A pair with the host in it finds nothing here either.
            let host = &DeviceType::CPU;
            let (down, up) = (self.functions.find(src, host)?, self.functions.find(host, dst)?);
            Some(Arc::new(ThroughHost { down, up, devices: self.devices.clone() }))
        })
    }
}

impl fmt::Debug for Copier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.devices.0.iter().map(|device| device.id())).finish()
    }
}

/// Runs `work`, which may block on a device, where that holds up no task of the caller's runtime.
pub(crate) async fn off_runtime<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let Ok(runtime) = Handle::try_current() else { return work() };
    transport_core::transport::blocking(&runtime, work).await
}
