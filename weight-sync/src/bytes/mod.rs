//! Work on the bytes of a chunk: casts, digests and deltas.

mod cast;
pub(crate) mod delta;
mod elements;

pub use self::elements::digest_of;
pub(crate) use self::{
    cast::{is_castable, width},
    elements::{Digest, Elements},
};
