//! The same-host transport of tensorlane.
//!
//! Frames and streamed values go through rings in shared memory. Larger values are pulled by the
//! receiver, in the first of these ways that applies:
//!
//! 1. From shareable memory: it maps the sender's file, and copies once or not at all.
//! 2. From ordinary memory: one copy with cross-memory attach, if the kernel allows that.
//! 3. Otherwise: two copies through a ring of shared slots, both sides working at once.
//!
//! Between two devices of one type, the receiver opens the sender's IPC handles, and copies once.
//!
//! Every segment is a sealed `memfd`, and each side maps the other's read-only. It has no name,
//! does not count against `/dev/shm`, and goes away with the last process that maps it.
//!
//! ```
//! use transport_core::transport::Transport;
//!
//! let shm = transport_shm::Shm::default().cross_memory_attach(false);
//! assert_eq!(shm.name(), "shm");
//! ```

mod bulk;
mod cma;
mod connect;
mod devices;
mod exports;
mod files;
mod frames;
mod imports;
mod message;
mod pages;
mod segment;
mod slots;
mod socket;
mod stores;

#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub use self::message::fuzz;

use std::{os::fd::AsFd, sync::Arc};

use rustix::event::{EventfdFlags, eventfd};
use transport_core::{
    Buffer, Device, Error, HandleKind, Result, async_trait, random,
    transport::{Link, Pairing, Transport},
};

use self::{bulk::Bulk, cma::Process, frames::FrameRings};

/// The transport named `shm`.
#[derive(Debug)]
pub struct Shm {
    attach: bool,
}

impl Default for Shm {
    fn default() -> Self {
        Self { attach: true }
    }
}

impl Shm {
    /// Whether to read peers' ordinary memory directly, and let them read ours, where the kernel
    /// allows it. On by default. The process's ptrace policy is never changed either way.
    pub fn cross_memory_attach(self, attach: bool) -> Self {
        Self { attach }
    }
}

#[async_trait]
impl Transport for Shm {
    fn name(&self) -> &str {
        "shm"
    }

    fn probe(&self) -> Result<String> {
        Buffer::sealed(frames::SEGMENT.max(slots::SEGMENT))
            .map_err(|error| error.context("no sealed memory files"))?;
        Ok(if self.attach {
            cma::describe_support()
        } else {
            "cross-memory attach is turned off".into()
        })
    }

    fn reaches(&self, device: &dyn Device) -> Result<()> {
        let cannot = format!("it cannot reach {} memory", device.id().device_type());
        device.exports(HandleKind::Ipc).map_err(|why| why.context(cannot))
    }

    fn is_confidential(&self) -> bool {
        true
    }

    async fn connect(&self, pairing: &mut Pairing<'_>) -> Result<Arc<dyn Link>> {
        let socket = connect::connect(pairing).await?;
        let (our_ring, (our_slots, slots_file)) =
            (Buffer::sealed(frames::SEGMENT)?, segment::scratch(slots::SEGMENT)?);
        let our_notifier =
            eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(broken)?;
        let files =
            our_ring.shared_file().into_iter().chain([slots_file.as_fd(), our_notifier.as_fd()]);
        socket::send(&socket, &[0], &Vec::from_iter(files)).map_err(broken)?;

        // Each side tries to read a number from the other's memory, and says how that went.
        let nonce = Box::new(random::<16>()?);
        let challenge = [&nonce[..], &(nonce.as_ptr().addr() as u64).to_le_bytes()].concat();
        let challenge = pairing.exchange(if self.attach { &challenge } else { &[] }).await?;
        let peer = match self.attach {
            true => Process::probe(&socket, &challenge),
            false => Err("it is turned off".to_owned()),
        };
        let their_reason =
            pairing.exchange(peer.as_ref().err().map_or(&[], |why| why.as_bytes())).await?;
        let path = |fallback_reason: Option<&str>| match fallback_reason {
            None => "one copy by cross-memory attach".to_owned(),
            Some(why) => {
                format!("two copies through a shared ring (no cross-memory attach: {why})")
            }
        };
        let their_reason =
            Some(String::from_utf8_lossy(&their_reason)).filter(|why| !why.is_empty());
        let detail =
            match (path(their_reason.as_deref()), path(peer.as_ref().err().map(String::as_str))) {
                (sending, receiving) if sending == receiving => sending,
                (sending, receiving) => format!("sending: {sending}; receiving: {receiving}"),
            };

        let (_, files) = socket::recv(&socket, &mut [0]).map_err(broken)?;
        let [their_ring, their_slots, their_notifier] = files
            .try_into()
            .map_err(|_| broken("its files did not arrive; are descriptors short?"))?;
        let slots =
            slots::Slots::new(our_slots, segment::map(their_slots)?, pairing.settings().spin)?;
        let bulk = {
            let _context = pairing.bulk_runtime().enter();
            Bulk::start(
                socket,
                slots,
                peer.ok(),
                their_reason.is_none(),
                pairing.copies().clone(),
                pairing.devices(),
            )?
        };
        let rings = FrameRings::new(
            [our_ring, segment::map(their_ring)?],
            [our_notifier, their_notifier],
            bulk,
            detail,
        )?;
        Ok(Arc::new(rings))
    }
}

fn broken(cause: impl std::fmt::Display) -> Error {
    Error::unavailable(format!("the shared-memory link broke: {cause}"))
}
