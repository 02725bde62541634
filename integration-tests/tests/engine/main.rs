//! Whole workers in one process: the engine's behaviour, whatever transport is under it.
//!
//! These share a binary to keep the build short. A test that measures or changes its whole process
//! runs through [`integration_tests::subprocess::alone`].

mod aliasing;
mod busy_cores;
mod capabilities;
mod checksums;
mod connections;
mod copies;
mod custom_transports;
mod failover;
mod limits;
mod many_runs;
mod memory_cap;
mod mock_peer;
mod monitoring;
mod ordering;
mod process_wide;
#[cfg(feature = "rdma")]
mod rdma_absent;
mod refused_calls;
mod rendezvous;
mod requests;
mod routing;
mod servers;
mod staging;
mod streams;
mod weights;
mod wire;
