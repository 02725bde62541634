//! A network card: where it sits in the machine, and what it has done.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use parking_lot::Mutex;

use crate::{topology::Location, verbs::Nic};

/// What this side has done with one card. The peer's READs and WRITEs count at the peer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CardStats {
    /// Its name, such as `mlx5_0`.
    pub device: String,
    /// Bytes of frames sent, which hold the values that go inline.
    pub frame_bytes: u64,
    /// Bytes pulled by RDMA READ.
    pub bytes_read: u64,
    /// Bytes pushed by RDMA WRITE.
    pub bytes_written: u64,
    /// The work requests that moved those.
    pub work_requests: u64,
    /// How often memory of a transfer had to be registered.
    pub registrations: u64,
    /// The bytes that are registered for transfers now.
    pub registered_bytes: u64,
}

pub(crate) struct Card {
    pub(crate) nic: Arc<Nic>,
    /// Its domain in the registration cache.
    pub(crate) id: u64,
    pub(crate) location: Location,
    pub(crate) stats: Mutex<CardStats>,
}

impl Card {
    pub(crate) fn new(nic: Nic) -> Self {
        static IDS: AtomicU64 = AtomicU64::new(0);
        let location = Location::of_card(&nic.name);
        let stats = Mutex::new(CardStats { device: nic.name.clone(), ..CardStats::default() });
        Self { nic: Arc::new(nic), id: IDS.fetch_add(1, Relaxed), location, stats }
    }
}
