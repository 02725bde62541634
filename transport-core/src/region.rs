//! The memory of one transfer, as backends see it.

use std::{
    any::Any,
    fmt,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use crate::{
    Buffer, DeviceId, Result, Stream, Tensor, Value,
    value::{Claimed, Landing, Reservation},
};

/// A sequence of bytes scattered over any number of buffers, lent to a backend for one transfer.
///
/// **Holding a region is the permission to touch its memory, and dropping it is the fence.** The
/// memory stays valid while any clone or slice lives, and a receive does not end before all of
/// them are gone. So keep one wherever a thread, the kernel or a device may still write, and once
/// the transfer is [cancelled](Self::cancelled), stop that and drop it, without waiting for the peer.
#[derive(Clone)]
pub struct Region {
    whole: Arc<Whole>,
    start: usize,
    end: usize,
    /// Whether the streams of its tensors have been waited for.
    settled: bool,
}

struct Whole {
    /// The tensors that have bytes, each with the position at which it ends.
    tensors: Vec<(usize, Tensor)>,
    claimed: Claimed,
    cancel: CancellationToken,
    _held: Option<Arc<dyn Any + Send + Sync>>,
    // Declared last, so that the fence is signalled after the claim has ended.
    reach: Reach,
}

/// Ends when the last clone of its [`Region`] is gone. It yields how far from its start a
/// destination may have been written.
pub(crate) type Fence = oneshot::Receiver<usize>;

struct Reach {
    end: AtomicUsize,
    fence: Option<oneshot::Sender<usize>>,
}

impl Drop for Reach {
    fn drop(&mut self) {
        self.fence.take().map(|fence| fence.send(*self.end.get_mut()));
    }
}

/// One contiguous stretch of a [`Region`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Run<'a> {
    /// The allocation that it lies in.
    pub buffer: &'a Buffer,
    /// Where it starts in that allocation.
    pub offset: usize,
    /// Its length; never zero.
    pub len: usize,
}

impl Run<'_> {
    /// Its first byte. Only host memory may be dereferenced.
    pub fn address(&self) -> *mut u8 {
        self.buffer.address().wrapping_add(self.offset)
    }
}

impl Region {
    /// The bytes of `value`, for reading.
    ///
    /// # Errors
    /// `FailedPrecondition` while a tensor is mutably borrowed, or a copy is writing it.
    pub fn source(value: impl Into<Value>) -> Result<Self> {
        Self::unsettled(Claimed::source(value.into())?)
    }

    /// The bytes of `value`, for writing.
    ///
    /// # Errors
    /// `InvalidArgument` if a tensor is read-only, and `FailedPrecondition` while one is borrowed
    /// or a copy is writing it.
    pub fn destination(value: impl Into<Value>) -> Result<Self> {
        let region = Self::unsettled(Claimed::destination(value.into())?)?;
        Landing::save_all_in(|| region.whole.claimed.value().clone());
        Ok(region)
    }

    fn unsettled(claimed: Claimed) -> Result<Self> {
        let reserved = Arc::new(Reservation::for_region(claimed.value())?);
        let (region, _) = Self::holding(claimed, CancellationToken::new(), Some(reserved));
        Ok(Self { settled: false, ..region })
    }

    /// For the plugin ABI: a region, and a future that cancels it and waits for its fence.
    ///
    /// # Safety
    /// Until that fence, the bytes of `value` must be valid and claimed for a transfer: for reading,
    /// and if `writable` for writing.
    #[doc(hidden)]
    pub unsafe fn lend(value: Value, writable: bool) -> (Self, impl Future<Output = ()> + Send) {
        let cancel = CancellationToken::new();
        let (region, fence) = Self::fenced(Claimed::lent(value, writable), cancel.clone());
        (region, async move {
            cancel.cancel();
            let _ = fence.await;
        })
    }

    /// The region of a value whose streams have been waited for.
    pub(crate) fn fenced(claimed: Claimed, cancel: CancellationToken) -> (Self, Fence) {
        Self::holding(claimed, cancel, None)
    }

    /// Like [`fenced`](Self::fenced), and drops `_held` just before the fence is signalled.
    pub(crate) fn holding(
        claimed: Claimed,
        cancel: CancellationToken,
        _held: Option<Arc<dyn Any + Send + Sync>>,
    ) -> (Self, Fence) {
        let mut end = 0;
        let tensors = claimed.value().tensors().filter(|tensor| tensor.nbytes() > 0);
        let tensors = tensors.map(|tensor| {
            end += tensor.nbytes();
            (end, tensor.clone())
        });
        let (tensors, (signal, fence)) = (tensors.collect(), oneshot::channel());
        let reach = Reach { end: AtomicUsize::new(0), fence: Some(signal) };
        let whole = Arc::new(Whole { tensors, claimed, cancel, _held, reach });
        (Self { whole, start: 0, end, settled: true }, fence)
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.end - self.start
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.start == self.end
    }

    /// The length of the region that this is a slice of, which says how large the whole job is.
    pub fn whole_len(&self) -> usize {
        self.whole.claimed.nbytes()
    }

    /// Whether it is a destination. A source must never be written.
    pub fn is_writable(&self) -> bool {
        self.whole.claimed.is_destination()
    }

    /// Whether all of it is in host memory.
    pub fn is_host(&self) -> bool {
        self.whole.claimed.on_host() || self.parts().all(|(tensor, _)| tensor.buffer().on_host())
    }

    /// Some of its bytes.
    ///
    /// # Panics
    /// If `range` is not within the region.
    pub fn slice(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len(), "{range:?} of {self:?}");
        let (start, end) = (self.start + range.start, self.start + range.end);
        Self { whole: self.whole.clone(), start, end, settled: self.settled }
    }

    /// Its slices of `len` bytes, the last perhaps shorter, each with its offset.
    pub fn chunks(&self, len: usize) -> impl Iterator<Item = (usize, Self)> + Send + use<> {
        let all = self.clone();
        let slice = move |at: usize| (at, all.slice(at..all.len().min(at.saturating_add(len))));
        (0..self.len()).step_by(len).map(slice)
    }

    /// Like [`chunks`](Self::chunks), but each slice is as long as it can be with `runs` runs.
    pub(crate) fn chunks_of_runs(
        &self,
        runs: usize,
    ) -> impl Iterator<Item = (usize, Self)> + Send + use<> {
        let (all, mut at) = (self.clone(), 0);
        let few = self.most_runs() <= runs;
        std::iter::from_fn(move || {
            let rest = Some(all.slice(at..all.len())).filter(|rest| !rest.is_empty())?;
            let len = if few {
                rest.len()
            } else {
                rest.list_runs().take(runs.max(1)).map(|run| run.len).sum()
            };
            at += len;
            Some((at - len, rest.slice(0..len)))
        })
    }

    /// Its scatter-gather list, in order. Neighbouring pages of a tensor come merged.
    pub fn runs(&self) -> impl Iterator<Item = Run<'_>> + Send {
        self.note_reached();
        self.list_runs()
    }

    fn note_reached(&self) {
        if self.is_writable() {
            self.whole.reach.end.fetch_max(self.end, Relaxed);
        }
    }

    /// Like [`runs`](Self::runs), for a caller that touches none of them.
    pub(crate) fn list_runs(&self) -> impl Iterator<Item = Run<'_>> + Send {
        self.parts().flat_map(|(tensor, range)| {
            let buffer = tensor.buffer();
            tensor.runs(range).map(move |run| Run { buffer, offset: run.start, len: run.len() })
        })
    }

    /// A cheap lower bound on the mean length of its [runs](Self::runs). When that is tiny, packing
    /// the bytes with [`copy_to`](Self::copy_to) beats handing the list to the kernel or a device.
    pub fn mean_run_len(&self) -> usize {
        self.len() / self.most_runs().max(1)
    }

    fn most_runs(&self) -> usize {
        self.parts().map(|(tensor, range)| tensor.run_count(range.len())).sum()
    }

    /// The device that it starts on, and how many bytes follow on that device.
    pub fn first_device(&self) -> Option<(&DeviceId, usize)> {
        let device = self.parts().next()?.0.device();
        let same = self.parts().take_while(|(tensor, _)| tensor.device() == device);
        Some((device, same.map(|(_, range)| range.len()).sum()))
    }

    /// The streams whose queued work comes before a copy, each once, as for
    /// [`Device::mark`](crate::Device::mark). A region that the engine lends has none left.
    pub fn streams(&self) -> Vec<(&DeviceId, Option<Stream>)> {
        let tensors = self.parts().map(|(tensor, _)| tensor).take_while(|_| !self.settled);
        let on_devices = tensors.filter(|tensor| !tensor.buffer().on_host());
        let streams = on_devices.map(|tensor| (tensor.device(), tensor.stream()));
        streams.collect::<indexmap::IndexSet<_>>().into_iter().collect()
    }

    /// This region with no [streams](Self::streams), for a caller that has waited for them.
    pub fn settled(self) -> Self {
        Self { settled: true, ..self }
    }

    /// Packs its bytes into `bytes`.
    ///
    /// # Panics
    /// If the lengths differ, or the region is not in host memory.
    pub fn copy_to(&self, mut bytes: &mut [u8]) {
        assert!(bytes.len() == self.len() && self.is_host());
        for (tensor, range) in self.parts() {
            let (part, rest) = bytes.split_at_mut(range.len());
            // SAFETY: the tensor is on the host, and claimed.
            unsafe { tensor.gather(range.start, part) };
            bytes = rest;
        }
    }

    /// Packs its bytes, which are in host memory, onto the end of `bytes`.
    pub(crate) fn append_to(&self, bytes: &mut Vec<u8>) {
        let start = bytes.len();
        bytes.resize(start + self.len(), 0);
        self.copy_to(&mut bytes[start..]);
    }

    /// Overwrites its bytes with `bytes`.
    ///
    /// # Panics
    /// If the lengths differ, or the region is not a destination in host memory.
    pub fn copy_from(&self, mut bytes: &[u8]) {
        assert!(bytes.len() == self.len() && self.is_host() && self.is_writable());
        self.note_reached();
        for (tensor, range) in self.parts() {
            let (part, rest) = bytes.split_at(range.len());
            // SAFETY: the tensor is on the host, and claimed for writing.
            unsafe { tensor.scatter(range.start, part) };
            bytes = rest;
        }
    }

    /// Whether the engine wants the memory back.
    pub fn is_cancelled(&self) -> bool {
        self.whole.cancel.is_cancelled()
    }

    /// Ends when the engine wants the memory back. The future does not hold the region.
    pub fn cancelled(&self) -> impl Future<Output = ()> + Send + use<> {
        self.whole.cancel.clone().cancelled_owned()
    }

    /// The tensors that it covers, each with the bytes covered.
    pub(crate) fn parts(&self) -> impl Iterator<Item = (&Tensor, Range<usize>)> + Send {
        let first = self.whole.tensors.partition_point(|(end, _)| *end <= self.start);
        self.whole.tensors[first..].iter().map_while(|(end, tensor)| {
            let begin = end - tensor.nbytes();
            let (from, to) = (self.start.max(begin), self.end.min(*end));
            (from < to).then(|| (tensor, from - begin..to - begin))
        })
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({} bytes)", self.len())
    }
}
