//! The conformance kit on every built-in transport that needs no fabric, and the kit's own tests.
//!
//! `TENSORLANE_TEST_TIER` chooses how much runs: `quick`, `default` or `long`.

mod broken_devices;
mod broken_transports;
#[cfg(feature = "cuda")]
mod cuda;

use std::{process::ExitCode, sync::Arc};

use integration_tests::{
    Backend, Suite,
    tiers::{
        Group::{DataPath, Engine, Stress, Transport},
        Tier,
    },
};
use tensorlane::{Quic, Shm, Tcp, transport};

fn plain(label: &str, transport: &str) -> Backend {
    Backend::new(label, transport, |builder| builder)
}

fn with<T: transport::Transport>(label: &str, create: fn() -> T) -> Backend {
    Backend::new(label, create().name(), move |builder| builder.transport(Arc::new(create())))
}

/// A variant that streams all but the huge values, so that a case can interfere with a stream.
fn streamed(label: &str, transport: &str, encrypt: bool) -> Backend {
    Backend::new(label, transport, move |builder| {
        builder.encrypt(encrypt).settings(|it| it.stream_bytes = Some(1 << 30))
    })
}

#[cfg(feature = "ucx")]
fn ucx(label: &str, tls: &'static str) -> Backend {
    Backend::new(label, "ucx", move |builder| {
        builder.transport(Arc::new(tensorlane::Ucx::default().transports(tls)))
    })
}

fn standard() -> Vec<Backend> {
    let variant = &[DataPath];
    vec![
        plain("tcp", "tcp").by_tier(&[DataPath, Engine], &[DataPath, Transport, Engine]),
        with("tcp_copied", || Tcp::default().splice(false).lanes(3)).by_tier(&[], variant),
        Backend::new("tls", "tcp", |builder| builder.encrypt(true)).by_tier(&[], variant),
        plain("shm", "shm").by_tier(&[DataPath], &[DataPath, Transport, Stress]),
        with("shm_ring", || Shm::default().cross_memory_attach(false)).by_tier(&[], variant),
        streamed("tcp_streamed", "tcp", false).by_tier(variant, &[DataPath, Transport]),
        streamed("shm_streamed", "shm", false).by_tier(&[], &[DataPath, Transport, Stress]),
        streamed("tls_streamed", "tcp", true).by_tier(&[], variant),
        plain("quic", "quic").by_tier(&[], &[DataPath, Transport]),
        #[cfg(feature = "ucx")]
        ucx("ucx_shm", "sm").by_tier(&[], &[DataPath, Transport]),
        #[cfg(feature = "ucx")]
        ucx("ucx_shm_copied", "posix").by_tier(&[], variant),
        #[cfg(feature = "ucx")]
        ucx("ucx_tcp", "tcp").by_tier(&[], variant),
    ]
}

/// The longer suites, on one variant of each transport.
fn faults() -> Vec<Backend> {
    let backends = [
        plain("host::tcp", "tcp").suite(Suite::Host),
        plain("host::shm", "shm").suite(Suite::Host),
        streamed("host::shm_streamed", "shm", false).suite(Suite::Host),
        plain("host::quic", "quic").suite(Suite::Host),
        with("host::quic_narrow", || Quic::default().window(512 << 10))
            .suite(Suite::Host)
            .only("pausing"),
        #[cfg(feature = "ucx")]
        ucx("host::ucx_shm", "sm").suite(Suite::Host),
        plain("network::tcp", "tcp").suite(Suite::Network),
        streamed("network::tcp_streamed", "tcp", false).suite(Suite::Network),
        plain("network::quic", "quic").suite(Suite::Network),
        #[cfg(feature = "ucx")]
        ucx("network::ucx_tcp", "tcp").suite(Suite::Network),
    ];
    backends.map(|backend| backend.by_tier(&[], &[])).into()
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
    let more = more.into_iter().flatten().map(|trial| Tier::Long.require(trial));
    let in_bulk = broken_transports::bulk_trials().into_iter().map(|it| Tier::Default.require(it));
    integration_tests::run_with(&backends, more.chain(in_bulk).collect())
}
