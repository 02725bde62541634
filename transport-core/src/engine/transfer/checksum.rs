//! The checksum of a value where it lies: in the sender's tensors, and again in the receiver's.
//!
//! Device memory is read through the staging ring by copies of its own, so those of the transfer
//! are checked too.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use crate::{Region, Result, engine::Engine};

/// Small enough to stay in the cache between the copy and the sum.
const SCRATCH: usize = 64 << 10;

impl Engine {
    /// The CRC-32 of the bytes of `source`.
    pub(super) async fn checksum(
        self: &Arc<Self>,
        source: Region,
        stopped: &CancellationToken,
    ) -> Result<u32> {
        let (mut sum, share) = (crc32fast::Hasher::new(), self.staging.share());
        let mut scratch = vec![0; SCRATCH.min(source.len())];
        let mut add = |host: Region| {
            for (_, piece) in host.chunks(SCRATCH) {
                piece.copy_to(&mut scratch[..piece.len()]);
                sum.update(&scratch[..piece.len()]);
            }
        };
        for (_, piece) in source.chunks(self.staging.slot()) {
            if piece.is_host() {
                add(piece);
                tokio::task::yield_now().await;
            } else {
                let staged = self.stage(piece, (&share, false), stopped).await?;
                add(staged.host()?);
                self.unstage(staged).await?;
            }
        }
        Ok(sum.finalize())
    }
}
