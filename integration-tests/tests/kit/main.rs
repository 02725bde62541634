//! The conformance kit on every built-in transport that needs no fabric, and the kit's own tests.

mod broken_devices;
mod broken_transports;
#[cfg(feature = "cuda")]
mod cuda;

use std::{process::ExitCode, sync::Arc};

use integration_tests::{Backend, Suite};
use tensorlane::{Quic, Shm, Tcp, transport::Transport};

fn plain(label: &str, transport: &str) -> Backend {
    Backend::new(label, transport, |builder| builder)
}

fn with<T: Transport>(label: &str, create: fn() -> T) -> Backend {
    Backend::new(label, create().name(), move |builder| builder.transport(Arc::new(create())))
}

#[cfg(feature = "ucx")]
fn ucx(label: &str, tls: &'static str) -> Backend {
    Backend::new(label, "ucx", move |builder| {
        builder.transport(Arc::new(tensorlane::Ucx::default().transports(tls)))
    })
}

fn standard() -> Vec<Backend> {
    vec![
        plain("tcp", "tcp"),
        with("tcp_copied", || Tcp::default().splice(false).lanes(3)),
        Backend::new("tls", "tcp", |builder| builder.encrypt(true)),
        plain("shm", "shm"),
        with("shm_ring", || Shm::default().cross_memory_attach(false)),
        plain("quic", "quic"),
        #[cfg(feature = "ucx")]
        ucx("ucx_shm", "sm"),
        #[cfg(feature = "ucx")]
        ucx("ucx_shm_copied", "posix"),
        #[cfg(feature = "ucx")]
        ucx("ucx_tcp", "tcp"),
    ]
}

/// The longer suites, on one variant of each transport.
fn faults() -> Vec<Backend> {
    vec![
        plain("host::tcp", "tcp").suite(Suite::Host),
        plain("host::shm", "shm").suite(Suite::Host),
        plain("host::quic", "quic").suite(Suite::Host),
        with("host::quic_narrow", || Quic::default().window(512 << 10))
            .suite(Suite::Host)
            .only("pausing"),
        #[cfg(feature = "ucx")]
        ucx("host::ucx_shm", "sm").suite(Suite::Host),
        plain("network::tcp", "tcp").suite(Suite::Network),
        plain("network::quic", "quic").suite(Suite::Network),
        #[cfg(feature = "ucx")]
        ucx("network::ucx_tcp", "tcp").suite(Suite::Network),
    ]
}

fn main() -> ExitCode {
    let backends = [
        standard(),
        #[cfg(feature = "cuda")]
        cuda::backends(),
        faults(),
    ]
    .concat();
    let broken = [broken_devices::backends(), broken_transports::backends()].concat();
    integration_tests::serve(&[backends.clone(), broken].concat());
    let more = [broken_devices::trials(), broken_transports::trials()];
    integration_tests::run_with(&backends, more.into_iter().flatten().collect())
}
