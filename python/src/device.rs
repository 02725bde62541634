//! Devices, under the names that Python's frameworks give them.

use std::sync::OnceLock;

use pyo3::prelude::*;
use tensorlane::{Attributes, Buffer, Cuda, DeviceId, Error, LazyCuda, Result};

use crate::{error::invalid, exit, fork::PerProcess, imported};

/// The GPUs, whose pools `empty` and all workers share. This does not start their driver.
pub(crate) fn gpus() -> Result<LazyCuda> {
    static GPUS: PerProcess<OnceLock<Result<LazyCuda>>> = PerProcess::new();
    GPUS.get().get_or_init(LazyCuda::new).clone()
}

/// What `Worker::empty` allocates, for a caller that has no worker. Transports register it when
/// they first move it.
pub(crate) fn allocate(len: usize, device: &DeviceId) -> Result<Buffer> {
    let buffer = match device.is_host() {
        true if len > Buffer::SMALL => Buffer::shareable(len)?,
        true => Buffer::zeroed(len)?,
        false => {
            let gpu = gpus()?.get()?.devices().into_iter().find(|gpu| gpu.id() == *device);
            let gpu = gpu.ok_or_else(|| Error::invalid(format!("there is no {}", name(device))))?;
            let mut attributes = Attributes::default();
            (attributes.shareable, attributes.nic_compatible) = (true, true);
            gpu.allocate(len, attributes)?
        }
    };
    buffer.set_nic_compatible(true);
    buffer.mark_registered();
    Ok(buffer)
}

fn is_cuda(device: &DeviceId) -> bool {
    *device.device_type() == Cuda::TYPE
}

pub(crate) fn name(device: &DeviceId) -> String {
    match device {
        _ if device.is_host() => "cpu".into(),
        _ if is_cuda(device) => format!("cuda:{}", device.ordinal()),
        _ => device.to_string(),
    }
}

/// `"cpu"`, `"cuda"`, `"cuda:N"`, or anything that prints so.
pub(crate) struct Device(pub(crate) DeviceId);

impl FromPyObject<'_, '_> for Device {
    type Error = PyErr;

    fn extract(device: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        exit::guard_thread();
        let text = device.str()?.to_str()?.to_ascii_lowercase();
        let (kind, ordinal) = match text.split_once(':') {
            Some((kind, ordinal)) => (kind, Some(ordinal.parse())),
            None => (&*text, None),
        };
        Ok(Self(match (kind, ordinal) {
            ("cpu", None | Some(Ok(_))) => DeviceId::CPU,
            ("cuda" | "gpu", Some(Ok(ordinal))) => Cuda::device(ordinal),
            ("cuda" | "gpu", None) => {
                let current = imported!(device.py(), "_frameworks", "current_device")?;
                Cuda::device(current.call0()?.extract()?)
            }
            _ => invalid(format!("{device:?} is not a device: write cpu, cuda or cuda:N"))?,
        }))
    }
}
