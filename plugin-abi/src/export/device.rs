//! One of the host's devices, of which a plugin knows only the id.

use transport_core::{
    Attributes, Buffer, Code, Completion, Device, DeviceId, Error, HandleKind, Result, Stream,
};

pub(super) struct HostDevice(pub(super) DeviceId);

impl HostDevice {
    fn out_of_reach(&self) -> Error {
        Error::new(Code::Unimplemented, format!("a plugin cannot call on the worker's {}", self.0))
    }
}

impl Device for HostDevice {
    fn id(&self) -> DeviceId {
        self.0.clone()
    }

    fn allocate(&self, _: usize, _: Attributes) -> Result<Buffer> {
        Err(self.out_of_reach())
    }

    fn mark(&self, _: Option<Stream>) -> Result<Completion> {
        Err(self.out_of_reach())
    }

    fn exports(&self, _: HandleKind) -> Result<()> {
        Err(self.out_of_reach())
    }
}
