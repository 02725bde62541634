//! Numbered chunks of bytes, from one [`Origin`] to any number of [`Download`]s that relay them to each
//! other. The `tensorlane` command moves files with it. No part of the API.
//!
//! Every chunk is checked against a digest that the origin has made. Neither side holds more than a
//! few chunks in memory: the traits here say where the rest is kept. Their methods may block.

mod download;
mod filling;
mod origin;
mod store;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use transport_core::{Error, Result};

pub use self::{download::Download, origin::Origin};
pub use crate::bytes::digest_of;
use crate::wire::{Contact, PREFIX};

/// What the root and the counters go by.
const NAME: &str = "tensorlane.broadcast";
/// The origin's topic for chunks, which is also their version, and its topic for [`Original::check`].
const CHUNKS: u64 = 0;
const CHECK: u64 = 1;

/// What an origin publishes under this name.
#[derive(Serialize, Deserialize)]
struct Announcement {
    server: Contact,
    description: Bytes,
}

impl Announcement {
    fn name() -> String {
        format!("{PREFIX}broadcast")
    }
}

/// Chunks that can be read.
pub trait Chunks: Send + Sync + 'static {
    /// How many there are.
    fn count(&self) -> usize;

    /// The bytes in one.
    fn size(&self, index: usize) -> usize;

    /// Fills `into`, which has its size.
    fn read(&self, index: usize, into: &mut [u8]) -> Result<()>;
}

/// What an origin serves.
pub trait Original: Chunks {
    /// Fails unless it is still what was described.
    fn check(&self) -> Result<()>;

    /// The error for a chunk that differs from one read to the next.
    fn changed(&self, index: usize) -> Error;
}

/// What a download fills. Only chunks that it has kept are read.
pub trait Replica: Chunks {
    /// How many guesses it has at a chunk, from what an earlier download or version has left.
    fn guesses(&self, index: usize) -> usize;

    /// Fills `into` with one of those.
    fn guess(&self, index: usize, guess: usize, into: &mut [u8]) -> Result<()>;

    /// Takes the right bytes of a chunk, once. They are its own `guess`, or else have been fetched.
    fn keep(&self, index: usize, bytes: &[u8], guess: Option<usize>) -> Result<()>;
}
