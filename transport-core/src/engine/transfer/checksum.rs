//! The checksum of a value where it lies: in the sender's tensors, and again in the receiver's.
//!
//! Device memory is read through the staging ring by copies of its own, so those of the transfer
//! are checked too.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use crate::{Region, Result, engine::Engine};

/// Small enough to stay in the cache between the copy and the sum.
const SCRATCH: usize = 64 << 10;

/// The CRC-32 of host memory, piece by piece.
#[derive(Default)]
pub struct HostSum {
    sum: crc32fast::Hasher,
    scratch: Vec<u8>,
}

impl HostSum {
    pub fn add(&mut self, host: &Region) {
        for (_, piece) in host.chunks(SCRATCH) {
            self.scratch.clear();
            piece.append_to(&mut self.scratch);
            self.sum.update(&self.scratch);
        }
    }

    pub fn value(&self) -> u32 {
        self.sum.clone().finalize()
    }
}

impl Engine {
    /// The CRC-32 of the bytes of `source`.
    pub(super) async fn checksum(
        self: &Arc<Self>,
        source: Region,
        stopped: &CancellationToken,
    ) -> Result<u32> {
        let (mut sum, share) = (HostSum::default(), self.staging.share());
        for (_, piece) in source.chunks(self.staging.slot()) {
            if piece.is_host() {
                sum.add(&piece);
                tokio::task::yield_now().await;
            } else {
                let staged = self.stage(piece, (&share, false), stopped).await?;
                sum.add(&staged.host()?);
                self.unstage(staged).await?;
            }
        }
        Ok(sum.value())
    }
}
