//! What one connected transport can do.

use serde::{Deserialize, Serialize};

use crate::{Code, Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BulkPath {
    /// Large values travel in frames.
    None,
    /// The sender exposes, and the receiver reads.
    Pull,
    /// The receiver exposes, and the sender writes.
    Push,
}

/// What both ends of a link must agree on. The handshake compares them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capabilities {
    pub bulk_path: BulkPath,
    /// Whether a receive on a warm edge exposes its destination before its value is sent.
    pub exposes_ahead: bool,
    /// Whether the two ends of a transfer may be memory of different types.
    pub mixes_types: bool,
}

impl Capabilities {
    /// Those of a link that has no bulk path.
    pub const FRAMES_ONLY: Self =
        Self { bulk_path: BulkPath::None, exposes_ahead: false, mixes_types: true };

    /// # Errors
    /// `FailedPrecondition`, with the first thing in which the peer's end differs.
    pub fn check_same(self, theirs: Self) -> Result<()> {
        let properties = |it: Self| {
            let direction = match it.bulk_path {
                BulkPath::None => "no bulk path",
                BulkPath::Pull => "the direction Pull",
                BulkPath::Push => "the direction Push",
            };
            [
                direction.to_owned(),
                format!("exposes_ahead = {}", it.exposes_ahead),
                format!("mixes_types = {}", it.mixes_types),
            ]
        };
        match properties(self).into_iter().zip(properties(theirs)).find(|(a, b)| a != b) {
            None => Ok(()),
            Some((here, there)) => Err(Error::new(
                Code::FailedPrecondition,
                format!("its two ends differ: this one has {here}, and the peer's has {there}"),
            )
            .with_remedy("use the same version and options of the transport on both sides")),
        }
    }
}
