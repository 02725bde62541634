//! An index of values by the addresses that they cover.
//!
//! Listing every run would cost as much as moving it. But most views repeat: the pages of a request
//! lie at the same places in every layer of a pool. So a tensor is filed under its period, by what it
//! covers of one period, and two tensors with one period can meet only where those parts do.

use std::{collections::BTreeMap, ops::Range};

use hashbrown::HashMap;

use super::overlap::meet;
use crate::{Tensor, Value};

#[derive(Default)]
pub(super) struct AddressIndex(HashMap<usize, Group>);

/// The tensors of one period. Those that do not repeat have the period 0.
#[derive(Default)]
struct Group {
    pieces: Intervals,
    /// For tensors of other periods, unless the pieces are addresses themselves.
    spans: Intervals,
}

impl AddressIndex {
    pub(super) fn insert(&mut self, value: &Value, id: u64) {
        for tensor in value.tensors_with_bytes() {
            let ((period, pieces), span) = (tensor.fold(), tensor.span());
            let group = self.0.entry(period).or_default();
            pieces.for_each(|piece| group.pieces.insert(&piece, id, &span));
            if period > 0 {
                group.spans.insert(&span, id, &span);
            }
        }
    }

    pub(super) fn remove(&mut self, value: &Value, id: u64) {
        for tensor in value.tensors_with_bytes() {
            let (period, pieces) = tensor.fold();
            let Some(group) = self.0.get_mut(&period) else { continue };
            pieces.for_each(|piece| group.pieces.remove(&piece, id));
            if period > 0 {
                group.spans.remove(&tensor.span(), id);
            }
            if period > 0 && group.pieces.0.is_empty() && group.spans.0.is_empty() {
                self.0.remove(&period);
            }
        }
    }

    /// Shows `found` the id of each value that may have a byte in common with `value`, perhaps more
    /// than once, until it returns true.
    pub(super) fn any(&self, value: &Value, mut found: impl FnMut(u64) -> bool) -> bool {
        let mut search = |tensor: &Tensor, (&period, group): (&usize, &Group)| {
            let (span, spans) =
                (tensor.span(), if period > 0 { &group.spans } else { &group.pieces });
            let mut near = spans.meeting(span.clone(), &span).peekable();
            if near.peek().is_none() {
                return false;
            }
            match tensor.fold() {
                (ours, mut pieces) if ours == period => {
                    pieces.any(|piece| group.pieces.meeting(piece, &span).any(&mut found))
                }
                _ => near.any(&mut found),
            }
        };
        let whole = value.span();
        let is_near = |(period, group): &(&usize, &Group)| {
            let spans = if **period > 0 { &group.spans } else { &group.pieces };
            spans.meeting(whole.clone(), &whole).next().is_some()
        };
        let mut groups = self.0.iter().filter(is_near);
        groups.any(|group| value.tensors_with_bytes().any(|tensor| search(tensor, group)))
    }
}

/// Ranges with ids, ordered by the power of two below their length and then by their start. Within
/// one power, those that meet a range start close to it. Each has its end, and the span of its tensor.
#[derive(Default)]
pub(super) struct Intervals(BTreeMap<(u32, usize, u64), (usize, Range<usize>)>);

impl Intervals {
    pub(super) fn insert(&mut self, range: &Range<usize>, id: u64, span: &Range<usize>) {
        let (end, spans) =
            self.0.entry((range.len().ilog2(), range.start, id)).or_insert((0, span.clone()));
        (*end, *spans) =
            (range.end.max(*end), span.start.min(spans.start)..span.end.max(spans.end));
    }

    pub(super) fn remove(&mut self, range: &Range<usize>, id: u64) {
        self.0.remove(&(range.len().ilog2(), range.start, id));
    }

    /// The ids of those that meet `range`, and whose tensors meet `span`.
    pub(super) fn meeting(
        &self,
        range: Range<usize>,
        span: &Range<usize>,
    ) -> impl Iterator<Item = u64> {
        let next_power = |from: u32| self.0.range((from, 0, 0)..).next().map(|(key, _)| key.0);
        let powers = std::iter::successors(next_power(0), move |power| next_power(power + 1));
        powers.flat_map(move |power| {
            let earliest = range.start.saturating_sub(usize::MAX >> (usize::BITS - 1 - power));
            let near = self.0.range((power, earliest, 0)..(power, range.end, 0));
            near.filter(move |(_, (end, theirs))| *end > range.start && meet(theirs, span))
                .map(|(key, _)| key.2)
        })
    }
}
