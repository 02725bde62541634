//! How a caller waits and is woken. `tests/loom.rs` checks these files under every interleaving,
//! with a `sync` module of its own, so they take each primitive from there.

mod block;
mod poll_mode;
mod slot;
mod sync;

pub use self::block::block_on;
pub(crate) use self::{block::block_until, poll_mode::PollMode, slot::Slot};
