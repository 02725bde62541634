//! Finds who holds each part of a box, among the boxes of one tensor.

use std::ops::Range;

use transport_core::{Error, Result};

use super::{
    Area, Pieces, Span,
    area::{intersection, meet, subtract},
    pieces::holds,
    split_off, volume,
};

/// The boxes in a leaf of the tree.
const LEAF: usize = 8;

/// A rank, and which of its shards a box is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Holder {
    pub rank: u32,
    pub slot: u32,
}

/// The distinct boxes in sorted order, under a binary tree of their bounds.
pub struct BoxIndex {
    axes: usize,
    /// All boxes as they were listed, and the place there of each distinct one.
    listed: Vec<Span>,
    distinct: Vec<u32>,
    /// Where the holders of each box begin, and at the last where they end.
    starts: Vec<u32>,
    holders: Vec<Holder>,
    /// Node `n` has the children `2n` and `2n + 1`.
    bounds: Vec<Span>,
    may_overlap: bool,
}

impl BoxIndex {
    pub fn new(shape: &[usize], ranks: &[(u32, Pieces)]) -> Result<Self> {
        let (axes, mut listed, mut holders) = (shape.len(), Vec::new(), Vec::new());
        for (rank, pieces) in ranks {
            for piece in pieces.iter() {
                let (slot, area) = piece?;
                if !holds(shape, &area) {
                    return Err(Error::protocol("it listed a box outside its tensor"));
                }
                listed.extend_from_slice(&area);
                holders.push(Holder { rank: *rank, slot: slot as u32 });
            }
        }
        let area = |at: u32| &listed[at as usize * axes..][..axes];
        let mut order = Vec::from_iter(0..holders.len() as u32);
        order.sort_by(|a, b| area(*a).cmp(area(*b)));

        let (mut distinct, mut starts) = (Vec::new(), vec![0]);
        for replicas in order.chunk_by(|a, b| area(*a) == area(*b)) {
            distinct.push(replicas[0]);
            starts.push(starts[starts.len() - 1] + replicas.len() as u32);
        }
        let holders = order.iter().map(|&at| holders[at as usize]).collect();
        let mut index = Self {
            axes,
            listed,
            distinct,
            starts,
            holders,
            bounds: Vec::new(),
            may_overlap: false,
        };
        // If neighbours are apart on the first axis in which they differ, so are all the others.
        index.may_overlap = (1..index.len()).any(|at| {
            index
                .area(at - 1)
                .iter()
                .zip(index.area(at))
                .find(|(a, b)| a != b)
                .is_some_and(|(before, after)| after.start < before.end)
        });
        let nodes = 2 * index.len().div_ceil(LEAF).next_power_of_two();
        index.bounds = vec![Span { start: usize::MAX, end: 0 }; nodes * axes];
        index.bound(1, 0..index.len());
        Ok(index)
    }

    fn len(&self) -> usize {
        self.distinct.len()
    }

    fn area(&self, at: usize) -> &[Span] {
        &self.listed[self.distinct[at] as usize * self.axes..][..self.axes]
    }

    fn bounds(&self, node: usize) -> &[Span] {
        &self.bounds[node * self.axes..][..self.axes]
    }

    fn bound(&mut self, node: usize, boxes: Range<usize>) {
        let mut bounds = Area::from_slice(self.bounds(node));
        let mut include = |area: &[Span]| {
            for (bound, span) in bounds.iter_mut().zip(area) {
                *bound = Span { start: bound.start.min(span.start), end: bound.end.max(span.end) };
            }
        };
        match children(node, &boxes) {
            None => boxes.for_each(|at| include(self.area(at))),
            Some(children) => children.into_iter().for_each(|(child, boxes)| {
                self.bound(child, boxes);
                include(self.bounds(child));
            }),
        }
        self.bounds[node * self.axes..][..self.axes].copy_from_slice(&bounds);
    }

    fn search(&self, area: &[Span], (node, boxes): Node, found: &mut impl FnMut(usize)) {
        if meet(self.bounds(node), area) {
            match children(node, &boxes) {
                None => boxes.filter(|&at| meet(self.area(at), area)).for_each(found),
                Some(children) => children.into_iter().for_each(|it| self.search(area, it, found)),
            }
        }
    }

    /// Calls `found` with disjoint parts of `wanted`, each with the box that has it and the holders
    /// of that box. Returns whether they make up all of it.
    pub fn cover(&self, wanted: &[Span], mut found: impl FnMut(Area, &[Span], &[Holder])) -> bool {
        let mut covered = 0;
        self.search(wanted, (1, 0..self.len()), &mut |at| {
            let holders = &self.holders[self.starts[at] as usize..self.starts[at + 1] as usize];
            let mut report = |part: Area| {
                covered += volume(&part);
                found(part, self.area(at), holders);
            };
            let common = intersection(self.area(at), wanted);
            match self.may_overlap {
                true => self.without_earlier(common, at).into_iter().for_each(report),
                false => report(common),
            }
        });
        covered == volume(wanted)
    }

    /// The parts of `area` that no box before `at` has.
    fn without_earlier(&self, area: Area, at: usize) -> Vec<Area> {
        let mut parts = vec![area.clone()];
        self.search(&area, (1, 0..self.len()), &mut |other| {
            if other < at {
                for part in std::mem::take(&mut parts) {
                    subtract(part, self.area(other), &mut parts);
                }
            }
        });
        parts
    }

    /// A part of `wanted` that nobody holds, where [`cover`](Self::cover) has failed.
    pub fn gap(&self, mut wanted: Area) -> Area {
        loop {
            let mut held = None;
            self.search(&wanted, (1, 0..self.len()), &mut |at| _ = held.get_or_insert(at));
            let Some(held) = held.map(|at| self.area(at)) else { return wanted };
            // Cut at an edge of that box, and go on with a side that is not covered.
            let edge = |axis: usize| {
                let inside = |at: &usize| wanted[axis].start < *at && *at < wanted[axis].end;
                [held[axis].start, held[axis].end].into_iter().find(inside).map(|at| (axis, at))
            };
            let middle = |axis: usize| (axis, wanted[axis].start + wanted[axis].len() / 2);
            let Some((axis, at)) = (0..self.axes).find_map(edge) else { return wanted };
            // Many thin boxes would take a round each, so halve while that is far from the edge.
            let is_thin = held[axis].len() * 16 < wanted[axis].len();
            let (axis, at) = if is_thin { middle(axis) } else { (axis, at) };
            let rest = split_off(&mut wanted, axis, at);
            if self.cover(&wanted, |_, _, _| {}) {
                wanted = rest;
            }
        }
    }
}

/// A node of the tree, and the boxes under it.
type Node = (usize, Range<usize>);

fn children(node: usize, boxes: &Range<usize>) -> Option<[Node; 2]> {
    let middle = boxes.start + boxes.len() / 2;
    (boxes.len() > LEAF)
        .then_some([(2 * node, boxes.start..middle), (2 * node + 1, middle..boxes.end)])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::boxes::PiecesWriter;

    const SIDE: usize = 7;

    fn area() -> impl Strategy<Value = Area> {
        let span =
            (0..SIDE, 0..SIDE).prop_map(|(a, b)| Span { start: a.min(b), end: a.max(b) + 1 });
        prop::collection::vec(span, 3).prop_map(Area::from_vec)
    }

    fn cells(area: &[Span]) -> Vec<usize> {
        area.iter().fold(vec![0], |cells, span| {
            cells
                .iter()
                .flat_map(|it| (span.start..span.end).map(move |at| it * SIDE + at))
                .collect()
        })
    }

    proptest! {
        #[test]
        fn each_held_element_is_found_once_and_a_gap_is_held_by_nobody(
            held in prop::collection::vec(area(), 0..40),
            wanted in area(),
        ) {
            let mut writer = PiecesWriter::default();
            held.iter().enumerate().for_each(|(slot, area)| writer.push(slot, area));
            let index = BoxIndex::new(&[SIDE; 3], &[(0, writer.finish())]).unwrap();
            let mut found = Vec::new();
            let is_covered = index.cover(&wanted, |part, outer, holders| {
                assert!(holders.iter().all(|it| held[it.slot as usize][..] == *outer));
                assert_eq!(intersection(&part, outer), part);
                found.extend(cells(&part));
            });
            found.sort();
            let all_held = Vec::from_iter(held.iter().flat_map(|it| cells(it)));
            let mut expected = cells(&wanted);
            expected.retain(|it| all_held.contains(it));
            assert_eq!((is_covered, &found), (expected == cells(&wanted), &expected));
            if !is_covered {
                let gap = cells(&index.gap(wanted.clone()));
                let is_missing = |it| cells(&wanted).contains(it) && !all_held.contains(it);
                assert!(!gap.is_empty() && gap.iter().all(is_missing));
            }
        }
    }
}
