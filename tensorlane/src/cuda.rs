//! Giving a worker its GPUs.

use std::sync::Arc;

use transport_core::{Config, CopyFunction, CopyRegistry, Device, DeviceType};

use crate::{Builder, Cuda, LazyCuda};

/// A worker's GPUs, and what copies to and from them.
pub(crate) type Gpus = (Vec<Arc<dyn Device>>, Arc<dyn CopyFunction>);

impl Builder {
    /// Uses these GPUs, whose pools it then shares with other users of them, or none. By default a
    /// worker calls [`Cuda::load`] when a tensor or a call first names a GPU, and has none if that fails.
    pub fn cuda(self, cuda: Option<Cuda>) -> Self {
        Self { cuda: Some(cuda.map(|cuda| (cuda.devices(), Arc::new(cuda) as _))), ..self }
    }

    /// The default, but with pools that several workers share.
    #[doc(hidden)]
    pub fn lazy_cuda(self, cuda: LazyCuda) -> Self {
        Self { cuda: Some(Some(lazily(cuda))), ..self }
    }
}

fn lazily(cuda: LazyCuda) -> Gpus {
    (cuda.devices(), Arc::new(cuda))
}

/// Adds the GPUs, unless the user has added devices of that type, and their copies, for the pairs
/// that have none.
pub(crate) fn add_to(config: &mut Config, chosen: Option<Option<Gpus>>) {
    if config.devices.iter().any(|device| *device.id().device_type() == Cuda::TYPE) {
        return;
    }
    if let Some((devices, cuda)) = chosen.unwrap_or_else(|| LazyCuda::new().ok().map(lazily)) {
        config.devices.extend(devices);
        config.copies = Arc::new(WithCuda { base: config.copies.clone(), cuda });
    }
}

struct WithCuda {
    base: Arc<dyn CopyRegistry>,
    cuda: Arc<dyn CopyFunction>,
}

impl CopyRegistry for WithCuda {
    fn find(&self, src: &DeviceType, dst: &DeviceType) -> Option<Arc<dyn CopyFunction>> {
        let known = [src, dst].iter().all(|it| [Cuda::TYPE, DeviceType::CPU].contains(it));
        let ours = known && [src, dst].contains(&&Cuda::TYPE);
        self.base.find(src, dst).or_else(|| ours.then(|| self.cuda.clone()))
    }
}
