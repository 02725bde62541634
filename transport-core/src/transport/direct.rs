//! Moving a value's bytes straight between its memory and a link.

use std::task::{Context, Poll};

use crate::{Region, Result};

/// What [`DirectLink::send`] is to send, in this order.
#[non_exhaustive]
pub struct Outgoing<'a> {
    /// Frames and headers.
    pub head: &'a [u8],
    /// Part of a source, in host memory.
    pub body: Option<&'a Region>,
    /// Whether the link may take references to the body's pages in place of its bytes.
    pub lend: bool,
    /// What follows the body, if there is one.
    pub tail: &'a [u8],
}

impl<'a> Outgoing<'a> {
    pub(crate) fn frames(head: &'a [u8]) -> Self {
        Self { head, body: None, lend: false, tail: &[] }
    }
}

/// A [`Link`](super::Link) that reads and writes a value's own memory, which saves the engine a copy
/// on each side. The bytes are part of the same stream as the frames, and the link's rules hold.
///
/// # Errors
/// `InvalidArgument` means that the region's memory is bad, and that the call has moved nothing. It
/// fails only that operation. Any other error breaks the link.
pub trait DirectLink: Send + Sync {
    /// Takes some bytes from the front of `outgoing`, and says how many. If it can take none, it
    /// wakes `cx` once it can. Without a `cx`, the caller will ask again in a moment.
    fn send(&self, cx: Option<&mut Context<'_>>, outgoing: Outgoing<'_>) -> Poll<Result<usize>>;

    /// Writes bytes that have arrived to `body`, a destination in host memory, and once that is
    /// full, to `rest`. Says how many, or zero if the peer has closed the link. It arranges no wake-up.
    fn recv(&self, body: &Region, rest: &mut [u8]) -> Poll<Result<usize>>;

    /// How many bytes at the front of `source` are worth lending. The engine confirms that they were
    /// intact once the peer has read them, but cannot call them back. So lend only to a peer that is
    /// trusted with whatever those pages hold later. `is_followed` says that another value waits behind it.
    fn worth_lending(&self, source: &Region, is_followed: bool) -> usize {
        let _ = (source, is_followed);
        0
    }
}
