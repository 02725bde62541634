//! The memory of one transfer, as backends see it.

use std::{
    any::Any,
    fmt,
    num::NonZeroUsize,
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
    tensor::{StridedView, copy_racy, prefetch},
    value::{Claimed, Landing, Reservation},
};

/// While one tensor is copied, so many bytes of the one so far ahead are fetched.
const PREFETCH_BYTES: usize = 256;
const PREFETCH_AHEAD: usize = 4;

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
    /// The tensors that have bytes.
    members: Vec<Member>,
    claimed: Claimed,
    cancel: CancellationToken,
    _held: Option<Arc<dyn Any + Send + Sync>>,
    // Declared last, so that the fence is signalled after the claim has ended.
    reach: Reach,
}

/// A tensor, with all that a copy needs of a dense one. To look that up would miss the cache twice.
struct Member {
    /// Its positions in the region.
    start: usize,
    end: usize,
    /// The exposed address of its first byte, if it is contiguous.
    dense: Option<NonZeroUsize>,
    tensor: Tensor,
}

impl Member {
    fn dense_address(&self) -> Option<*mut u8> {
        self.dense.map(|address| std::ptr::with_exposed_provenance_mut(address.get()))
    }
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
        let members = tensors.map(|tensor| {
            let start = end;
            end += tensor.nbytes();
            let dense =
                tensor.dense_address().and_then(|it| NonZeroUsize::new(it.expose_provenance()));
            Member { start, end, dense, tensor: tensor.clone() }
        });
        let (members, (signal, fence)) = (members.collect(), oneshot::channel());
        let reach = Reach { end: AtomicUsize::new(0), fence: Some(signal) };
        let whole = Arc::new(Whole { members, claimed, cancel, _held, reach });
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

    /// The same bytes as its [runs](Self::runs), with one item for each tensor.
    pub fn views(&self) -> impl Iterator<Item = StridedView<'_>> + Send {
        self.note_reached();
        self.parts().map(|(tensor, range)| tensor.view_of(range))
    }

    /// The buffers that it lies in, in order. One may repeat, but not right after itself.
    pub fn buffers(&self) -> impl Iterator<Item = &Buffer> + Send {
        let mut last = None::<&Buffer>;
        let buffers = self.views().map(|view| view.buffer);
        buffers.filter(move |buffer| last.replace(buffer).is_none_or(|last| !last.ptr_eq(buffer)))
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
        let count = |(member, range): (&Member, Range<usize>)| match member.dense {
            Some(_) => 1,
            None => member.tensor.run_count(range.len()),
        };
        self.members(false).map(count).sum()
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
        let on_devices = self.on_streams().filter(|tensor| !tensor.buffer().on_host());
        let streams = on_devices.map(|tensor| (tensor.device(), tensor.stream()));
        streams.collect::<indexmap::IndexSet<_>>().into_iter().collect()
    }

    /// Like [`streams`](Self::streams), but those that its host tensors name, as for
    /// [`Device::mark_for_host`](crate::Device::mark_for_host).
    pub fn host_streams(&self) -> Vec<Stream> {
        let on_host = self.on_streams().filter(|tensor| tensor.buffer().on_host());
        on_host.filter_map(Tensor::stream).collect::<indexmap::IndexSet<_>>().into_iter().collect()
    }

    fn on_streams(&self) -> impl Iterator<Item = &Tensor> {
        let tensors = self.parts().map(|(tensor, _)| tensor).take_while(|_| !self.settled);
        tensors.filter(|tensor| tensor.follows_stream())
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
        for (member, range) in self.members(true) {
            let (part, rest) = bytes.split_at_mut(range.len());
            // SAFETY: the tensor is on the host and claimed, and `range` lies within it.
            unsafe {
                match member.dense_address() {
                    Some(from) => copy_racy(from.add(range.start), part.as_mut_ptr(), part.len()),
                    None => member.tensor.gather(range.start, part),
                }
            }
            bytes = rest;
        }
    }

    /// Packs its bytes, which are in host memory, onto the end of `bytes`.
    pub(crate) fn append_to(&self, bytes: &mut Vec<u8>) {
        assert!(self.is_host());
        bytes.reserve(self.len());
        for (member, range) in self.members(true) {
            // SAFETY: the tensor is on the host and claimed, and `range` lies within it.
            unsafe { member.tensor.append_to(range, bytes) };
        }
    }

    /// Overwrites its bytes with `bytes`.
    ///
    /// # Panics
    /// If the lengths differ, or the region is not a destination in host memory.
    pub fn copy_from(&self, mut bytes: &[u8]) {
        assert!(bytes.len() == self.len() && self.is_host() && self.is_writable());
        self.note_reached();
        for (member, range) in self.members(true) {
            let (part, rest) = bytes.split_at(range.len());
            // SAFETY: the tensor is on the host and claimed for writing, and `range` lies within it.
            unsafe {
                match member.dense_address() {
                    Some(to) => copy_racy(part.as_ptr(), to.add(range.start), part.len()),
                    None => member.tensor.scatter(range.start, part),
                }
            }
            bytes = rest;
        }
    }

    /// Overwrites the bytes of `dst` with its own. With short runs, that is much quicker than a walk
    /// over both lists.
    ///
    /// # Panics
    /// If the lengths differ, either is not in host memory, or `dst` is not a destination.
    pub fn copy_into(&self, dst: &Self) {
        assert!(self.len() == dst.len() && self.is_host() && dst.is_host() && dst.is_writable());
        dst.note_reached();
        let (mut targets, mut bounce) = (dst.members(true), Vec::new());
        let mut target = targets.next();
        for (source, mut left) in self.members(true) {
            while let Some((member, room)) = target.as_mut().filter(|_| !left.is_empty()) {
                let len = left.len().min(room.len());
                // SAFETY: both tensors are on the host and claimed, the second for writing, and
                // `len` bytes of each range lie within them.
                unsafe {
                    match source.dense_address().zip(member.dense_address()) {
                        Some((from, to)) => {
                            copy_racy(from.add(left.start), to.add(room.start), len)
                        }
                        None => source.tensor.copy_into(
                            left.start..left.start + len,
                            (&member.tensor, room.start),
                            &mut bounce,
                        ),
                    }
                }
                (left.start, room.start) = (left.start + len, room.start + len);
                if room.start == room.end {
                    target = targets.next();
                }
            }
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
        self.members(false).map(|(member, range)| (&member.tensor, range))
    }

    /// Like [`parts`](Self::parts). If `fetch_ahead`, it starts to load those that come next.
    #[inline]
    fn members(&self, fetch_ahead: bool) -> impl Iterator<Item = (&Member, Range<usize>)> + Send {
        let all = &self.whole.members;
        let rest = &all[all.partition_point(|member| member.end <= self.start)..];
        rest.iter().enumerate().map_while(move |(at, member)| {
            if fetch_ahead
                && let Some(coming) = rest.get(at + PREFETCH_AHEAD)
                && let Some(address) = coming.dense_address()
            {
                prefetch(address, PREFETCH_BYTES.min(coming.end - coming.start));
            }
            let (from, to) = (self.start.max(member.start), self.end.min(member.end));
            (from < to).then(|| (member, from - member.start..to - member.start))
        })
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({} bytes)", self.len())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{Bundle, DType, Index};

    /// A view of `rows` by `columns` elements of a new pool.
    fn view(kind: u8, rows: usize, columns: usize) -> Tensor {
        let zeros = |shape: [usize; 2]| Tensor::zeros(DType::U16, &shape).unwrap();
        let every = |step| Index::Slice { start: None, stop: None, step };
        match kind {
            0 => Ok(zeros([rows, columns])),
            1 => zeros([columns, rows]).permute(&[1, 0]),
            2 => zeros([rows, 2 * columns]).select(&[every(-1), every(2)]),
            _ => zeros([2 * rows, columns]).pages(0, (0..rows).rev().map(|row| 2 * row)),
        }
        .unwrap()
    }

    /// Its bytes, read run by run.
    fn bytes_of(region: &Region) -> Vec<u8> {
        // SAFETY: the region holds its runs, and nothing writes to them meanwhile.
        let bytes = |run: Run<'_>| unsafe { std::slice::from_raw_parts(run.address(), run.len) };
        region.runs().flat_map(bytes).copied().collect()
    }

    /// Copies what both have, from these bytes on, and checks all bytes of the destination.
    fn check_copy(sides: [Vec<Tensor>; 2], skips: [usize; 2]) {
        let [src, dst] = sides.map(|it| Region::destination(Bundle::list(it)).unwrap());
        let sent = Vec::from_iter((0..src.len()).map(|at| (at % 251) as u8 + 1));
        src.copy_from(&sent);
        assert!(bytes_of(&src) == sent);
        let (from, to) = (skips[0].min(src.len()), skips[1].min(dst.len()));
        let len = (src.len() - from).min(dst.len() - to);
        src.slice(from..from + len).copy_into(&dst.slice(to..to + len));
        let (mut expected, mut packed) = (vec![0; dst.len()], vec![0; dst.len()]);
        expected[to..to + len].copy_from_slice(&sent[from..from + len]);
        dst.copy_to(&mut packed);
        assert!(bytes_of(&dst) == expected && packed == expected);
    }

    proptest! {
        #[test]
        fn regions_of_any_views_are_copied_in_order(
            sides in prop::array::uniform2(prop::collection::vec((0..4u8, 0..24usize, 1..24usize), 0..6)),
            skips in prop::array::uniform2(0..99usize),
        ) {
            let views = |side: Vec<_>| side.into_iter().map(|(kind, a, b)| view(kind, a, b)).collect();
            check_copy(sides.map(views), skips);
        }
    }

    #[test]
    fn large_views_of_one_shape_are_copied_whatever_their_strides() {
        for (ours, theirs) in (0..4).flat_map(|ours| (0..4).map(move |theirs| (ours, theirs))) {
            check_copy([ours, theirs].map(|kind| vec![view(kind, 601, 503)]), [3, 3]);
        }
    }
}
