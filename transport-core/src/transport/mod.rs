//! What a backend implements: a [`Transport`] that connects [`Link`]s, and optionally a
//! [`MemoryManager`] for bulk data.
//!
//! A backend knows nothing of keys, steps or dtypes, and needs no retries, heartbeats or
//! acknowledgements of its own: when anything goes wrong it returns an error, and the engine
//! connects again and replays what was lost.
//!
//! The built-in backends are made of these parts, and use nothing that a plugin cannot:
//!
//! | Job | Use |
//! |---|---|
//! | Make a link of a byte stream | [`StreamLink`] |
//! | Receive pushed chunks into their destinations | [`Inbound`] |
//! | Report why a link broke | [`FirstError`] |
//! | Keep memory registered between transfers | [`RegistrationCache`] |
//! | Stay within the limit on locked memory | [`LockedMemory`] |
//! | Block, or copy on several cores | [`blocking()`], [`spread()`], [`offer_core()`] |
//! | Make a region of a peer's list of runs | [`views_of_runs`] |
//! | Describe a region by strides and page lists | [`StridedView`], [`StridedLayout`] |
//! | Copy memory that something else may be writing | [`copy_racy`], [`copy_streaming`] |
//! | Decide what to trust | [`Counterpart`], [`trusted_variable`], [`is_privileged`] |

mod blocking;
mod direct;
mod environment;
mod first_error;
mod inbound;
mod locked_memory;
mod memory;
mod pairing;
mod registration;
mod runs;
mod scheduler;
mod spread;
mod stream;
mod streaming;

use std::{
    os::fd::BorrowedFd,
    sync::Arc,
    task::{Context, Poll},
};

use async_trait::async_trait;

pub use self::{
    blocking::blocking,
    direct::{DirectLink, Outgoing},
    environment::{is_privileged, trusted_variable},
    first_error::FirstError,
    inbound::{Chunk, Inbound, Landing},
    locked_memory::LockedMemory,
    memory::{Direction, Exposure, MemoryManager, Pushed},
    pairing::{Handshake, Pairing, Terms},
    registration::{Registered, RegistrationCache, RegistrationRequest},
    runs::views_of_runs,
    scheduler::offer_core,
    spread::spread,
    stream::StreamLink,
    streaming::{copy_streaming, finish_streaming},
};
pub(crate) use self::{memory::cannot_map, scheduler::request_slice};
use crate::{Code, Device, DeviceType, Error, Result};
pub use crate::{
    net::Counterpart,
    tensor::{StridedAxis, StridedLayout, StridedView, copy_racy},
};

/// A way of reaching other workers.
#[async_trait]
pub trait Transport: Send + Sync + 'static {
    /// The name that users choose it by, such as `tcp`.
    fn name(&self) -> &str;

    /// Whether it can work on this host. Success describes what was found, for `doctor`.
    ///
    /// # Errors
    /// Why it cannot, with a [remedy](crate::Error::with_remedy).
    fn probe(&self) -> Result<String>;

    /// Whether probing loads a large library or opens devices. A worker then probes it only if the
    /// user names it, or to learn whether it reaches an accelerator that has [started](Device::is_started). So
    /// [`connect`](Self::connect) may come first, and must fail with the probe's reason. It gets
    /// more time with a new peer.
    fn is_costly_to_probe(&self) -> bool {
        false
    }

    /// The device types whose memory its [`MemoryManager`] takes. The engine stages all others
    /// through host memory.
    fn device_types(&self) -> Vec<DeviceType> {
        vec![DeviceType::CPU]
    }

    /// Whether its [`MemoryManager`] takes the memory of one of the worker's devices. By default,
    /// [`device_types`](Self::device_types) decides. A transport that works through handles names
    /// no type, and asks [`Device::exports`] here. It must not block.
    ///
    /// # Errors
    /// Why not. The route shows it.
    fn reaches(&self, device: &dyn Device) -> Result<()> {
        let id = device.id();
        let listed = self.device_types().contains(id.device_type());
        if listed { Ok(()) } else { Err(cannot_reach(id.device_type())) }
    }

    /// Whether, when [`Pairing::encrypt`] is set, nothing that it carries crosses a network in the
    /// clear. If not, it is not used then.
    fn is_confidential(&self) -> bool {
        false
    }

    /// Makes a link to the peer, which is calling this at the same time.
    ///
    /// It runs on the worker's control runtime, which has one thread and must not be blocked.
    ///
    /// # Errors
    /// Why these two workers cannot use this transport. Both then try the next one, and the route
    /// shows the reason.
    ///
    /// # Cancel safety
    /// The future is dropped if it takes too long.
    async fn connect(&self, pairing: &mut Pairing<'_>) -> Result<Arc<dyn Link>>;
}

pub(crate) fn cannot_reach(device_type: &DeviceType) -> Error {
    Error::new(Code::FailedPrecondition, format!("it cannot reach {device_type} memory"))
}

/// Carries the engine's frames to one peer, in order, without loss or repeats, until it fails.
///
/// Frames delimit themselves, so a link may cut and join them as it likes. Methods are called from
/// any thread, inside a runtime or not, and must not block. At most one sending and one receiving
/// method run at a time. Dropping the link closes it.
pub trait Link: Send + Sync + 'static {
    /// Takes some bytes from the front of `frames`, and says how many. If it can take none, it
    /// wakes `cx` once it can.
    fn poll_send(&self, cx: &mut Context<'_>, frames: &[u8]) -> Poll<Result<usize>>;

    /// Passes on whatever [`poll_send`](Self::poll_send) has kept back.
    fn poll_flush(&self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let _ = cx;
        Poll::Ready(Ok(()))
    }

    /// Writes bytes that have arrived to `buffer`, and says how many; zero if the peer has closed
    /// the link. If there are none yet, it wakes `cx` once there are.
    fn poll_recv(&self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>>;

    /// Like [`poll_recv`](Self::poll_recv), for a caller that will ask again in a moment. It
    /// should look at the wire itself, and need not arrange a wake-up.
    fn spin_recv(&self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>> {
        self.poll_recv(cx, buffer)
    }

    /// A descriptor that is readable whenever [`spin_recv`](Self::spin_recv) has something to
    /// return. On busy cores a caller sleeps on it, which saves waking a second thread.
    fn readable(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Says that callers are spinning, so that no thread need be woken for arriving frames until
    /// the next [`poll_recv`](Self::poll_recv).
    fn disarm(&self) {}

    /// Whether [`poll_send`](Self::poll_send) works on each byte for longer than a copy does. The
    /// engine then never calls it under the worker's lock.
    fn encrypts(&self) -> bool {
        false
    }

    /// The largest value that is better streamed, between the frames, than moved by the bulk path. A
    /// stream takes no message to set up and wakes no thread, but has one core on each side.
    fn max_streamed(&self) -> usize {
        1 << 20
    }

    /// How to stream values with no copy by the engine, if that can be done. It must not change.
    fn direct(&self) -> Option<&dyn DirectLink> {
        None
    }

    /// The bulk path. Without one, large values travel in frames, which costs two copies.
    fn memory(&self) -> Option<Arc<dyn MemoryManager>> {
        None
    }

    /// How this link works, in a few words for [`Route::detail`](crate::Route::detail).
    fn detail(&self) -> String {
        String::new()
    }
}
