//! The arithmetic of boxes. `Area` stands for "box", which Rust has taken.

use std::fmt;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// The positions that a box takes along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Span {
    pub start: usize,
    pub end: usize,
}

impl Span {
    pub fn len(self) -> usize {
        self.end.saturating_sub(self.start)
    }
}

/// A span for each axis.
pub type Area = SmallVec<[Span; 4]>;

/// The box of this shape that begins at `offset`.
pub fn area_at(offset: &[usize], shape: &[usize]) -> Area {
    let span = |(&start, &len): (&usize, &usize)| Span { start, end: start.saturating_add(len) };
    offset.iter().zip(shape).map(span).collect()
}

pub fn volume(area: &[Span]) -> usize {
    area.iter().fold(1, |volume, span| volume.saturating_mul(span.len()))
}

pub fn meet(a: &[Span], b: &[Span]) -> bool {
    a.iter().zip(b).all(|(a, b)| a.start < b.end && b.start < a.end)
}

/// What two boxes that meet have in common.
pub fn intersection(a: &[Span], b: &[Span]) -> Area {
    let span = |(a, b): (&Span, &Span)| Span { start: a.start.max(b.start), end: a.end.min(b.end) };
    a.iter().zip(b).map(span).collect()
}

/// `area`, counted from the corner of `outer`, which contains it.
pub fn relative(area: &[Span], outer: &[Span]) -> Area {
    let span = |(it, outer): (&Span, &Span)| Span {
        start: it.start - outer.start,
        end: it.end - outer.start,
    };
    area.iter().zip(outer).map(span).collect()
}

/// Ends `area` at `at` along `axis`, and returns the rest.
pub fn split_off(area: &mut Area, axis: usize, at: usize) -> Area {
    let mut rest = area.clone();
    (area[axis].end, rest[axis].start) = (at, at);
    rest
}

/// Adds to `rest` the boxes that make up `area` without `hole`.
pub fn subtract(mut area: Area, hole: &[Span], rest: &mut Vec<Area>) {
    if !meet(&area, hole) {
        return rest.push(area);
    }
    for (axis, hole) in hole.iter().enumerate() {
        if area[axis].start < hole.start {
            let inner = split_off(&mut area, axis, hole.start);
            rest.push(std::mem::replace(&mut area, inner));
        }
        if hole.end < area[axis].end {
            rest.push(split_off(&mut area, axis, hole.end));
        }
    }
}

/// Prints a box as an index expression.
pub struct Show<'a>(pub &'a [Span]);

impl fmt::Display for Show<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let spans = Vec::from_iter(self.0.iter().map(|it| format!("{}:{}", it.start, it.end)));
        write!(f, "[{}]", spans.join(", "))
    }
}
