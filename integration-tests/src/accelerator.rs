//! What the cases with device memory need of a device, so that they run on any.

use std::{any::Any, sync::Arc};

use tensorlane::{Builder, DeviceId, Stream, Tensor};

use crate::Backend;

/// A device as a framework uses it, apart from tensorlane. Streams have the numbers 1 and 2.
pub trait Accelerator: Send + Sync {
    /// The device.
    fn id(&self) -> DeviceId;

    /// Another of its type, or else itself.
    fn neighbour(&self) -> DeviceId;

    /// Gives a worker the devices and their copy functions.
    fn add_to(&self, builder: Builder) -> Builder;

    /// `len` zero bytes of the framework's memory.
    fn blank(&self, len: usize) -> Tensor;

    /// Queues on a stream slow work that overwrites the whole buffer of `tensor` with `host`, and
    /// gives the tensor that stream.
    fn upload_later(&self, tensor: Tensor, host: &Tensor, stream: u64) -> Tensor;

    /// Waits for what is queued on a stream.
    fn synchronize(&self, stream: u64);

    /// What the whole buffer of `tensor` holds right now, whatever is queued.
    fn download(&self, tensor: &Tensor) -> Tensor;

    /// Puts other memory at the addresses of a tensor from [`blank`](Self::blank), if its allocator can.
    #[doc(hidden)]
    fn remap(&self, tensor: &Tensor) {
        let _ = tensor;
    }

    /// For a device whose streams run by themselves, and may be done before a transfer starts.
    #[doc(hidden)]
    fn gates(&self) -> Option<&dyn Gates> {
        None
    }
}

/// Holding a stream for as long as a case likes.
#[doc(hidden)]
pub trait Gates {
    /// Like [`Accelerator::upload_later`], but the work starts only once the gate, which comes
    /// with the tensor, is dropped.
    fn upload_held(&self, tensor: Tensor, host: &Tensor, stream: u64) -> (Tensor, Box<dyn Any>);

    /// The stream that has a transfer wait for nothing.
    fn no_stream(&self) -> Stream;
}

/// What a case says if it has passed, but would have passed without waiting for a stream too.
#[doc(hidden)]
pub const CONTROL_SAW_NOTHING: &str = "the control saw no stale bytes";

/// How values must travel from one process's device to the other's.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum DeviceRoute {
    /// As the route says.
    Any,
    /// With no staging copy.
    Direct,
    /// Staged, for a reason that holds these words.
    Staged(&'static str),
}

impl Backend {
    /// Runs only the cases with device memory, on a device from `create` in place of the simulated
    /// one. That is told whether it is in the second process of its case.
    pub fn on_accelerator<A: Accelerator + 'static>(
        self,
        create: impl Fn(bool) -> A + Send + Sync + 'static,
        route: DeviceRoute,
    ) -> Self {
        let create = Arc::new(move |second| Arc::new(create(second)) as _);
        Self { accelerator: Some(create), device_route: route, ..self }
    }
}
