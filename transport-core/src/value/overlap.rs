//! Whether views cover the same bytes. Addresses decide, since several buffers may wrap one memory.

use std::ops::Range;

use crate::{DeviceId, Error, Result, Tensor, Value};

/// Runs that an exact test will sort. Views with more are told apart only by their extents.
const MAX_RUNS_TO_COMPARE: usize = 1 << 24;

/// Pairs of tensors whose strides are compared, before their runs are.
const MAX_PAIRS: usize = 64;

pub(super) fn meet(a: &Range<usize>, b: &Range<usize>) -> bool {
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
    #[cfg(test)]
    pub(super) fn spans(&self) -> impl Iterator<Item = Range<usize>> {
        self.runs(0..self.nbytes()).map(|run| self.absolute(run))
    }

    /// Whether `test` holds for the addresses of any [stretch](Self::any_stretch).
    fn any_span(&self, mut test: impl FnMut(Range<usize>) -> bool) -> bool {
        self.any_stretch(|stretch| test(self.absolute(stretch)))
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
fn sorted_runs(tensors: &[(&Tensor, ())]) -> Option<Vec<Range<usize>>> {
    let mut runs = Vec::new();
    let mut overflows = |run| {
        runs.push(run);
        runs.len() > MAX_RUNS_TO_COMPARE
    };
    (!tensors.iter().any(|(tensor, ())| tensor.any_span(&mut overflows))).then(|| {
        runs.sort_unstable_by_key(|run| run.start);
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

    /// Whether `test` holds for any tensors of the two, the fewer runs first, that might share a byte.
    fn any_clash(
        &self,
        other: &Self,
        mut test: impl FnMut(&[(&Tensor, ())], &[(&Tensor, ())]) -> bool,
    ) -> bool {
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
            let of = |side| {
                Vec::from_iter(cluster.iter().filter(|it| it.1 == side).map(|it| (it.0, ())))
            };
            let mut sides = [of(0), of(1)];
            sides.sort_by_key(|side| {
                side.iter().map(|(it, ())| it.run_count(it.nbytes())).sum::<usize>()
            });
            let [few, many] = &sides;
            let interleave = few.len() * many.len() <= MAX_PAIRS
                && few.iter().all(|(a, ())| many.iter().all(|(b, ())| a.interleaves(b)));
            if !interleave && test(few, many) { Err(()) } else { Ok(()) }
        });
        apart.is_err()
    }

    /// Like [`overlaps`](Self::overlaps), but true wherever runs would have to be compared.
    pub(crate) fn may_overlap(&self, other: &Self) -> bool {
        self.any_clash(other, |_, _| true)
    }

    /// Whether the two have a byte in common, or interleave too finely to tell.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.any_clash(other, |few, many| {
            let Some(mut runs) = sorted_runs(few) else { return true };
            let mut reach = 0;
            for run in &mut runs {
                reach = run.end.max(reach);
                run.end = reach;
            }
            let is_covered = |run: Range<usize>| {
                let before = runs.partition_point(|it| it.start < run.end);
                before > 0 && runs[before - 1].end > run.start
            };
            many.iter().any(|(tensor, ())| tensor.any_span(is_covered))
        })
    }

    /// Whether copying one to the other would put every byte where it is.
    pub(crate) fn is_same_view(&self, other: &Self) -> bool {
        let mut theirs = other.tensors_with_bytes();
        self.tensors_with_bytes().all(|ours| theirs.next().is_some_and(|it| ours.is_same_view(it)))
            && theirs.next().is_none()
    }

    /// Refuses a destination that covers a byte twice: it could not hold what is sent.
    ///
    /// # Errors
    /// `InvalidArgument` if it does, or if it interleaves too finely to tell.
    #[inline]
    pub fn check_disjoint(&self) -> Result<()> {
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
            match runs.windows(2).any(|pair| pair[1].start < pair[0].end) {
                true => Err(Error::invalid("`out` overlaps itself: a page, row or member repeats")),
                false => Ok(()),
            }
        })
    }
}
