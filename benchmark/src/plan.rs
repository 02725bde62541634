//! What to measure.

use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use transport_core::{Error, Result};

/// The transports that need nothing but an IP link.
pub(crate) const IP_TRANSPORTS: [&str; 2] = ["tcp", "quic"];

/// Something to measure. Each variant's comment is its line in `tensorlane bench --help`.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
pub enum Workload {
    /// 64 bytes there and back
    Pingpong,
    /// CPU of both processes while connected and waiting
    Idle,
    /// 64 tensors of 1 MiB, then 2 of 64 MiB, per acknowledgement
    Stream,
    /// A GPT-2 state dict
    Weights,
    /// 2048 scattered 32 KiB pages between two 256 MiB pools
    Kvcache,
    /// Resident memory added by receiving 1 GiB into an existing buffer
    Memory,
    /// A mapped receive of 1 GiB, over shm
    Mapped,
    /// Round trips of each size from 64 bytes to 64 MiB, and the most that a doubling costs
    Sizes,
    /// 120,000 scattered 8 KiB pages, against as many contiguous bytes
    Pages,
    /// The cost of 100,000 pending keys, against that of 10,000
    Keys,
    /// The cost of a bundle with 100,000 members, against that of 10,000
    Members,
    /// What each peer takes of a worker, among 64 processes that are connected all to all
    Mesh,
    /// Eight readers of one publication, against one
    Readers,
    /// Round trips beside a bulk transfer
    Mixed,
    /// Round trips beside more busy processes than there are cores
    Busy,
    /// tcp and quic over 1 Gbit/s with 20 ms of delay each way. Needs the rights to make namespaces
    Far,
}

impl Workload {
    /// Those that run when none is named.
    pub(crate) const STANDARD: [Self; 7] = [
        Self::Pingpong,
        Self::Idle,
        Self::Stream,
        Self::Weights,
        Self::Kvcache,
        Self::Memory,
        Self::Mapped,
    ];

    /// Checks that `workloads` can run when the user has named `transports`, or none.
    ///
    /// # Errors
    /// `InvalidArgument`, naming the transport that a workload needs.
    pub fn check(workloads: &[Self], transports: &[String]) -> Result<()> {
        let lacks = |names: &[&str]| {
            !transports.is_empty() && !transports.iter().any(|it| names.contains(&it.as_str()))
        };
        if workloads.contains(&Self::Mapped) && lacks(&["shm"]) {
            return Err(Error::invalid("the `mapped` workload needs the shm transport"));
        }
        if workloads.contains(&Self::Far) && lacks(&IP_TRANSPORTS) {
            return Err(Error::invalid("the `far` workload needs tcp or quic"));
        }
        Ok(())
    }
}

/// What the sender asks the receiver to take part in.
#[derive(Serialize, Deserialize)]
pub(crate) struct Plan {
    pub(crate) workloads: Vec<Workload>,
    /// `None` for every one that works between the two.
    pub(crate) transports: Option<Vec<String>>,
    pub(crate) encrypt: bool,
    pub(crate) seconds: Duration,
    pub(crate) model_sizes: Option<Vec<usize>>,
}

/// What the user has asked the sender to measure.
pub struct Job {
    /// In this order. If it is empty, the standard workloads run.
    pub workloads: Vec<Workload>,
    /// The timed part of each workload, for each transport and baseline.
    pub seconds: Duration,
    /// The tensors for [`Workload::Weights`], in place of random ones with GPT-2's shapes.
    pub model: Option<Model>,
    /// Whether to time `ucx_perftest` too.
    pub ucx_perftest: bool,
    /// Whether to time `ib_read_bw` too.
    pub ib_read_bw: bool,
}

/// A model's tensors, which are read once and in order.
pub struct Model {
    /// The size of each in bytes.
    pub sizes: Vec<usize>,
    /// Fills a buffer with the next bytes.
    pub read: ReadBytes,
}

type ReadBytes = Box<dyn FnMut(&mut [u8]) -> Result<()>>;
