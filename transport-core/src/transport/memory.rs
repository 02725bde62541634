//! The bulk path.

use async_trait::async_trait;

use crate::{Buffer, Code, Error, Region, Result};

/// Which side moves the bytes. Both ends of a link must say the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// The sender exposes the source, and the receiver [pulls](MemoryManager::pull).
    Pull,
    /// The receiver exposes the destination, and the sender [pushes](MemoryManager::push).
    Push,
}

/// What a finished [push](MemoryManager::push) has done with its source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pushed {
    /// The source will not be read again.
    Copied,
    /// The kernel may read the live pages until the bytes have arrived, as after `vmsplice`. The
    /// engine spends one more message on confirming that they were intact.
    Lent,
}

/// Moves large values over one link: one side exposes memory as an opaque descriptor, the engine
/// carries that over, and the other side moves bytes between it and its own memory.
///
/// Methods run on the worker's bulk runtime, where `tokio::spawn` reaches more cores and a task may
/// work for about a millisecond between yields. A descriptor comes from the peer, so check it.
///
/// The handshake compares [`direction`](Self::direction), [`exposes_ahead`](Self::exposes_ahead) and
/// [`mixes_types`](Self::mixes_types) between the two ends, so they must not change while the link
/// lives. If one differs, the transport loses the route, which says why.
///
/// # Errors
/// `Unavailable` means that the link is broken: the engine connects again and repeats the
/// transfer. Any other code fails just the one operation.
///
/// # Cancel safety
/// Any future may be dropped at any point. See [`Region`] for how memory is fenced.
#[async_trait]
pub trait MemoryManager: Send + Sync + 'static {
    /// Which side moves the bytes.
    fn direction(&self) -> Direction;

    /// The most [runs](Region::runs) that a region may have. The engine cuts others into parts.
    fn max_runs(&self) -> usize {
        usize::MAX
    }

    /// The most bytes that the engine stages at a time, where little memory can be registered.
    fn max_staged(&self) -> usize {
        usize::MAX
    }

    /// For [`Direction::Push`]: whether a receive on a key that has carried a large value before
    /// should expose its destination at once. That saves the next such value a round trip, but an
    /// exposure may then stay open for any time. Both ends of a link must say the same.
    fn exposes_ahead(&self) -> bool {
        false
    }

    /// Ends when the bulk path has broken, so that the engine replaces the link. Implement it if
    /// that can happen unseen by the calls that are running, as after a push has returned.
    async fn failure(&self) -> Error {
        std::future::pending().await
    }

    /// A transfer that may have [lent](Pushed::Lent) its source has failed, and the caller is about
    /// to get that memory back. Ends once nothing that is lent can still be sent: wait for it to
    /// leave, and if it does not within a moment, break the link.
    async fn recall(&self) {}

    /// Prepares memory that will be used again and again. Keep the result as an
    /// [attachment](Buffer::attachment). Other methods must cope with memory that never came here.
    fn register(&self, buffer: &Buffer) -> Result<()> {
        let _ = buffer;
        Ok(())
    }

    /// Whether the two ends of a transfer may be memory of different types. If not, as with IPC
    /// handles, the engine stages each end that is on a device unless the other is of its type.
    /// Both ends of a link must say the same.
    fn mixes_types(&self) -> bool {
        true
    }

    /// Whether it takes this memory as it is. The engine asks before it exposes, pulls or pushes
    /// all or part of `region`, which lies on the host or on one device that the transport
    /// [reaches](super::Transport::reaches). Staging slots are not asked about.
    ///
    /// # Errors
    /// Any error is a refusal: the engine stages the region, and both sides' routes say why.
    async fn admit(&self, region: &Region) -> Result<()> {
        let _ = region;
        Ok(())
    }

    /// Whether it can move bytes between `local` and device memory that the peer has exposed.
    ///
    /// # Errors
    /// Any error is a refusal: the peer stages its memory, and both sides' routes say why.
    async fn admit_exposed(&self, descriptor: &[u8], local: &Region) -> Result<()> {
        let _ = (descriptor, local);
        Ok(())
    }

    /// Lets the peer read `region` if it is a source, or write it if it is a destination.
    async fn expose(&self, region: Region) -> Result<Box<dyn Exposure>>;

    /// Fills `dst` from the exposed source, starting `offset` bytes into it.
    async fn pull(&self, descriptor: &[u8], offset: usize, dst: Region) -> Result<()> {
        let _ = (descriptor, offset, dst);
        Err(Error::new(Code::Unimplemented, "this transport does not pull"))
    }

    /// Writes `src` to the exposed destination, starting `offset` bytes into it. It may answer
    /// [`Pushed::Lent`] only if `may_lend` is set.
    async fn push(
        &self,
        descriptor: &[u8],
        offset: usize,
        src: Region,
        may_lend: bool,
    ) -> Result<Pushed> {
        let _ = (descriptor, offset, src, may_lend);
        Err(Error::new(Code::Unimplemented, "this transport does not push"))
    }

    /// Maps the exposed source read-only, without copying it: one new buffer for each of `lens`,
    /// which add up to its length.
    async fn map(&self, descriptor: &[u8], lens: &[usize]) -> Result<Vec<Buffer>> {
        let _ = (descriptor, lens);
        Err(cannot_map())
    }
}

pub(crate) fn cannot_map() -> Error {
    Error::new(Code::FailedPrecondition, "this route cannot map the sender's memory")
        .with_remedy("receive without `mapped`, or use a same-host transport")
}

/// Memory that the peer can reach. Dropping this releases it.
#[async_trait]
pub trait Exposure: Send {
    /// What the peer needs in order to reach the memory.
    fn descriptor(&self) -> &[u8];

    /// For a source: the peer says that it has read every byte.
    ///
    /// # Errors
    /// If the memory was not reachable throughout, so that the peer may be mistaken.
    fn pulled(&mut self) -> Result<()> {
        Ok(())
    }

    /// For a source on a device that has been [pulled](Self::pulled), just before it is dropped: gives the peer
    /// a moment to let go of the memory. It must end soon, whatever the peer does.
    async fn release(&mut self) {}

    /// For a destination: ends once the peer has pushed every byte, and all are visible.
    async fn filled(&mut self) -> Result<()> {
        Err(Error::new(Code::Unimplemented, "this transport does not push"))
    }
}
