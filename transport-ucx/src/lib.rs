//! The UCX transport of tensorlane: whatever fabric the system's UCX supports.
//!
//! Frames are active messages, and large values go by UCX's rendezvous protocols. The library is
//! loaded when it is first needed, so a program that is built with this crate also runs without UCX.
//! The user's `UCX_*` variables apply.
//!
//! ```
//! use transport_core::transport::Transport;
//!
//! let ucx = transport_ucx::Ucx::default().transports("tcp");
//! assert!(ucx.probe()?.contains("tcp/lo"));
//! # Ok::<(), transport_core::Error>(())
//! ```

mod bulk;
mod confine;
mod connect;
mod frames;
#[cfg(feature = "fuzzing")]
mod fuzzing;
mod installation;
mod reorder;
mod restriction;
mod settings;
mod shared_worker;
mod ucp;

#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub use self::fuzzing::fuzz;

use std::{fmt, sync::Arc};

use transport_core::{
    DeviceType, Error, Result, async_trait,
    transport::{Link, Pairing, Transport},
};

use self::installation::Installation;

/// The transport named `ucx`. Workers that are given the same one share its UCX contexts.
///
/// Unless it is [restricted](Self::restricted), it uses all that UCX has. UCX's TCP trusts whoever
/// connects while a link is being made, and its `cma` loosens the process's ptrace policy.
#[derive(Clone, Default)]
pub struct Ucx(Arc<Installation>);

impl Ucx {
    /// What a worker has where its user has not asked for UCX: RDMA fabrics, GPUs and POSIX shared
    /// memory. It opens no TCP socket, and leaves the ptrace policy alone.
    pub fn restricted() -> Self {
        Self(Arc::new(Installation::with(Vec::new(), true)))
    }

    /// Uses these transports of UCX's, in place of `UCX_TLS` and written as that is.
    pub fn transports(self, transports: impl Into<String>) -> Self {
        self.set(&["TLS"], transports.into())
    }

    /// Uses these network devices, in place of `UCX_NET_DEVICES` and written as that is. TCP is
    /// still confined to the interface of the handshake.
    pub fn devices(self, devices: impl Into<String>) -> Self {
        self.set(&["NET_DEVICES"], devices.into())
    }

    fn set(self, name: &'static [&'static str], value: String) -> Self {
        let chosen = [&self.0.chosen[..], &[(name, value)]].concat();
        Self(Arc::new(Installation::with(chosen, self.0.is_restricted)))
    }
}

impl fmt::Debug for Ucx {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Installation { chosen, is_restricted, .. } = &*self.0;
        f.debug_struct("Ucx").field("chosen", chosen).field("restricted", is_restricted).finish()
    }
}

#[async_trait]
impl Transport for Ucx {
    fn name(&self) -> &str {
        "ucx"
    }

    fn probe(&self) -> Result<String> {
        self.0.inventory().map(|inventory| inventory.describe())
    }

    fn is_costly_to_probe(&self) -> bool {
        true
    }

    fn device_types(&self) -> Vec<DeviceType> {
        let accelerators = self.0.inventory().map_or(&[][..], |inventory| &inventory.device_types);
        [&[DeviceType::CPU], accelerators].concat()
    }

    async fn connect(&self, pairing: &mut Pairing<'_>) -> Result<Arc<dyn Link>> {
        connect::connect(self.0.clone(), pairing).await
    }
}

fn broken(cause: impl fmt::Display) -> Error {
    Error::unavailable(format!("the UCX link broke: {cause}"))
}
