//! What `serve` and `pull` do with files. `weight_sync::broadcast` moves their chunks.

mod chunking;
mod destination;
mod listing;
mod source;
mod stamp;

pub(super) use self::{destination::Destination, listing::Listing, source::Source};
