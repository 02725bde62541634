//! Whether views cover the same bytes. Addresses decide, since several buffers may wrap one memory.

use std::ops::Range;

use crate::{DeviceId, Error, Result, Tensor, Value};

/// Runs that an exact test will sort. Views with more are told apart only by their extents.
const MAX_RUNS_TO_COMPARE: usize = 1 << 24;

fn meet(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

impl Tensor {
    fn absolute(&self, range: Range<usize>) -> Range<usize> {
        let base = self.buffer().position();
        base + range.start..base + range.end
    }

    /// The addresses from its lowest byte to its highest.
    pub(super) fn span(&self) -> Range<usize> {
        self.absolute(self.extent())
    }

    /// The addresses of each run.
    pub(super) fn spans(&self) -> impl Iterator<Item = Range<usize>> {
        self.runs(0..self.nbytes()).map(|run| self.absolute(run))
    }
}

/// All host memory is one address space, whichever `CPU` it is said to be on.
fn address_space(device: &DeviceId) -> Option<(&str, u32)> {
    (!device.is_host()).then(|| (device.device_type().as_str(), device.ordinal()))
}

/// Calls `visit` with each set of tensors whose spans meet, until it fails.
fn for_each_cluster<T, E>(
    mut tensors: Vec<(&Tensor, T)>,
    visit: impl FnMut(&[(&Tensor, T)]) -> Result<(), E>,
) -> Result<(), E> {
    tensors.sort_unstable_by_key(|(it, _)| (address_space(it.device()), it.span().start));
    let mut reach = 0;
    let mut clusters = tensors.chunk_by(|(a, _), (b, _)| {
        reach = reach.max(a.span().end);
        let meets =
            address_space(a.device()) == address_space(b.device()) && b.span().start < reach;
        reach = if meets { reach } else { 0 };
        meets
    });
    clusters.try_for_each(visit)
}

/// The runs of `tensors` by address, unless there are too many.
fn sorted_runs<T: Copy>(tensors: &[(&Tensor, T)]) -> Option<Vec<(Range<usize>, T)>> {
    let runs = tensors.iter().flat_map(|(tensor, tag)| tensor.spans().map(|run| (run, *tag)));
    let mut runs = Vec::from_iter(runs.take(MAX_RUNS_TO_COMPARE + 1));
    (runs.len() <= MAX_RUNS_TO_COMPARE).then(|| {
        runs.sort_unstable_by_key(|(run, _)| run.start);
        runs
    })
}

impl Value {
    pub(super) fn tensors_with_bytes(&self) -> impl Iterator<Item = &Tensor> {
        self.tensors().filter(|tensor| tensor.nbytes() > 0)
    }

    /// The addresses from its lowest byte to its highest, on whatever devices.
    pub(super) fn span(&self) -> Range<usize> {
        let spans = self.tensors_with_bytes().map(Tensor::span);
        spans.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default()
    }

    /// Whether the two have a byte in common, or interleave too finely to tell.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.span(), other.span());
        if !meet(&ours, &theirs) {
            return false;
        }
        let near = [(self, theirs), (other, ours)].into_iter().enumerate();
        let near = near.flat_map(|(side, (value, span))| {
            value
                .tensors_with_bytes()
                .filter(move |it| meet(&it.span(), &span))
                .map(move |it| (it, side))
        });
        let apart = for_each_cluster(near.collect(), |cluster| {
            if cluster.iter().all(|(_, side)| *side == cluster[0].1) {
                return Ok(());
            }
            let mut reach = [0; 2];
            sorted_runs(cluster).ok_or(())?.into_iter().try_for_each(|(run, side)| {
                reach[side] = run.end.max(reach[side]);
                if run.start < reach[1 - side] { Err(()) } else { Ok(()) }
            })
        });
        apart.is_err()
    }

    /// Whether copying one to the other would put every byte where it is.
    pub(crate) fn is_same_view(&self, other: &Self) -> bool {
        let mut theirs = other.tensors_with_bytes();
        self.tensors_with_bytes().all(|ours| theirs.next().is_some_and(|it| ours.is_same_view(it)))
            && theirs.next().is_none()
    }

    /// Refuses a destination that covers a byte twice: it could not hold what is sent.
    #[inline]
    pub(crate) fn check_disjoint(&self) -> Result<()> {
        match self {
            Self::Tensor(tensor) if tensor.is_plainly_disjoint() => Ok(()),
            _ => self.check_all_disjoint(),
        }
    }

    fn check_all_disjoint(&self) -> Result<()> {
        for_each_cluster(self.tensors_with_bytes().map(|it| (it, ())).collect(), |cluster| {
            if matches!(cluster, [(only, ())] if only.is_plainly_disjoint()) {
                return Ok(());
            }
            let runs = sorted_runs(cluster).ok_or_else(|| {
                Error::invalid("`out` interleaves too finely to be checked for overlap")
                    .with_remedy("receive its members one at a time")
            })?;
            match runs.windows(2).any(|pair| pair[1].0.start < pair[0].0.end) {
                true => Err(Error::invalid("`out` overlaps itself: a page, row or member repeats")),
                false => Ok(()),
            }
        })
    }
}
