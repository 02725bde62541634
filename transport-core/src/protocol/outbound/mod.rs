//! Values on their way out: announced, perhaps served in bulk, and then taken or dropped.

mod announce;
mod delivery;
mod sends;

pub use self::sends::Outbound;
