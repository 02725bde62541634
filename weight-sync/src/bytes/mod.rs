//! Work on the bytes of a chunk: casts, digests and deltas.

mod cast;
pub(crate) mod delta;
mod elements;

pub(crate) use self::{
    cast::{is_castable, width},
    elements::{Digest, Elements, digest_of},
};
