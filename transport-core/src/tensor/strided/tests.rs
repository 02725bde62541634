use std::ops::Range;

use memmap2::MmapMut;
use proptest::{prelude::*, sample::select};

use super::{Kernel, StridedCopy, best_kernel, scalar};
use crate::tensor::layout::{Axis, Layout, Plan};

const PAGE: usize = 64 << 10;

/// Bytes next to a page that faults, so that an access beyond that end is found.
struct Fenced {
    map: MmapMut,
    range: Range<usize>,
}

impl Fenced {
    fn new(bytes: &[u8], at_end: bool) -> Self {
        let room = bytes.len().next_multiple_of(PAGE);
        let mut map = MmapMut::map_anon(room + 2 * PAGE).unwrap();
        for guard in [0, PAGE + room] {
            // SAFETY: the page is part of the mapping, and nothing below touches it.
            let status = unsafe { libc::mprotect(map.as_mut_ptr().add(guard).cast(), PAGE, 0) };
            assert_eq!(status, 0);
        }
        let start = PAGE + if at_end { room - bytes.len() } else { 0 };
        map[start..start + bytes.len()].copy_from_slice(bytes);
        Self { map, range: start..start + bytes.len() }
    }

    fn address(&mut self) -> *mut u8 {
        self.map[self.range.clone()].as_mut_ptr()
    }

    fn bytes(&self) -> &[u8] {
        &self.map[self.range.clone()]
    }
}

/// How one axis is cut from a dense array.
#[derive(Clone, Debug)]
struct Cut {
    rank: u8,
    step: isize,
    padding: usize,
    paged: bool,
}

fn cuts() -> impl Strategy<Value = Vec<Cut>> {
    let step = prop_oneof![8 => Just(1isize), 2 => Just(-1isize), 4 => -4..=5isize];
    let padding = prop_oneof![3 => Just(0usize), 1 => 1..4usize];
    let cut = (any::<u8>(), step, padding, prop::bool::weighted(0.1));
    let cut = cut.prop_map(|(rank, step, padding, paged)| Cut { rank, step, padding, paged });
    prop::collection::vec(cut, 4)
}

fn shapes() -> impl Strategy<Value = (Vec<usize>, usize)> {
    let len = || prop_oneof![1..=5usize, 1..=40usize];
    let shape = prop_oneof![
        1 => prop::collection::vec(1..700usize, 1),
        4 => prop::collection::vec(prop_oneof![2..=4usize, 1..150usize], 2),
        2 => prop::collection::vec(len(), 3),
        1 => prop::collection::vec(1..7usize, 4),
    ];
    let run = prop_oneof![5 => select(&[1usize, 2, 4, 8][..]), 2 => 1..70usize, 1 => 250..300usize];
    let is_small =
        |(shape, run): &(Vec<usize>, usize)| shape.iter().product::<usize>() * run < 1 << 17;
    (shape, run).prop_filter("too large", is_small)
}

/// A view that touches both ends of its buffer, with the place of each of its bytes.
struct View {
    plan: Plan,
    places: Vec<usize>,
    len: usize,
}

impl View {
    fn new(shape: &[usize], run: usize, cuts: &[Cut]) -> Self {
        let mut axes =
            Vec::from_iter(shape.iter().map(|&len| Axis { len, stride: 0, pages: None }));
        let mut order = Vec::from_iter(0..shape.len());
        order.sort_by_key(|&at| cuts[at].rank);
        let mut size = run;
        for at in order {
            let (axis, Cut { step, padding, paged, .. }) = (&mut axes[at], &cuts[at]);
            axis.stride = size as isize * step;
            // 701 is a prime above every length, so the pages are distinct.
            axis.pages =
                paged.then(|| (0..axis.len).map(|row| (row * 701 + 1) % axis.len).collect());
            size *= axis.len * step.unsigned_abs().max(1) + padding;
        }
        axes.push(Axis { len: run, stride: 1, pages: None });
        let offsets = axes.iter().fold(vec![0], |outer, axis| {
            outer.iter().flat_map(|it| (0..axis.len).map(move |at| it + axis.offset(at))).collect()
        });
        let base = offsets.iter().min().unwrap().unsigned_abs();
        let places = Vec::from_iter(offsets.iter().map(|&it| base.wrapping_add_signed(it)));
        let len = places.iter().max().unwrap() + 1;
        let plan = Plan::new(&Layout { base, origin: 0, axes: axes.into() }, 8, len).unwrap();
        Self { plan, places, len }
    }
}

fn noise(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

/// The fractions of a view at which a piece starts and ends.
fn pieces() -> impl Strategy<Value = (f64, f64)> {
    prop_oneof![Just((0.0, 1.0)), (0.0..1.0, 0.0..1.0)]
}

fn piece(view: &View, (a, b): (f64, f64)) -> Range<usize> {
    let at = |share: f64| (view.places.len() as f64 * share) as usize;
    at(a.min(b))..at(a.max(b))
}

fn without_repeats(mut cuts: Vec<Cut>) -> Vec<Cut> {
    cuts.iter_mut().filter(|cut| cut.step == 0).for_each(|cut| cut.step = 1);
    cuts
}

/// Checks that each kernel moves the bytes at `moves`, and changes no other.
fn check<'a>(
    (from_len, to_len): (usize, usize),
    moves: impl Iterator<Item = (usize, usize)>,
    range: Range<usize>,
    copy: impl Fn(*const u8, *mut u8) -> StridedCopy<'a>,
) {
    let (source, before) = (noise(from_len, 1), noise(to_len, 2));
    let mut expected = before.clone();
    moves.for_each(|(from, to)| expected[to] = source[from]);
    for (name, kernel) in [("scalar", scalar::copy as Kernel), ("best", best_kernel())] {
        for at_end in [false, true] {
            let (mut from, mut to) = (Fenced::new(&source, at_end), Fenced::new(&before, at_end));
            let copy = StridedCopy { kernel, ..copy(from.address(), to.address()) };
            // SAFETY: both sides are as long as the views were planned for.
            unsafe { copy.copy(range.clone()) };
            assert!(to.bytes() == expected, "the {name} kernel wrote other bytes");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(1000))]

    #[test]
    fn any_piece_of_any_view_is_packed((shape, run) in shapes(), cuts in cuts(), at in pieces()) {
        let view = View::new(&shape, run, &cuts);
        let range = piece(&view, at);
        let moves = view.places[range.clone()].iter().copied().zip(0..);
        check((view.len, range.len()), moves, range.clone(), |from, to| {
            StridedCopy::pack(&view.plan, from, to, range.start)
        });
    }

    #[test]
    fn unpacking_writes_only_its_piece((shape, run) in shapes(), cuts in cuts(), at in pieces()) {
        let view = View::new(&shape, run, &without_repeats(cuts));
        let range = piece(&view, at);
        let moves = view.places[range.clone()].iter().copied().enumerate();
        check((range.len(), view.len), moves, range.clone(), |from, to| {
            StridedCopy::unpack(&view.plan, to, from, range.start)
        });
    }

    #[test]
    fn views_with_like_axes_are_copied_directly(
        (shape, run) in shapes(), ours in cuts(), theirs in cuts(), at in pieces(),
    ) {
        let (a, b) = (View::new(&shape, run, &ours), View::new(&shape, run, &without_repeats(theirs)));
        let between = |from, to| StridedCopy::between((&a.plan, from), (&b.plan, to));
        if between(std::ptr::null(), std::ptr::null_mut()).is_some() {
            let range = piece(&a, at);
            let moves = range.clone().map(|at| (a.places[at], b.places[at]));
            check((a.len, b.len), moves, range, |from, to| between(from, to).unwrap());
        }
    }

    #[test]
    fn a_plan_in_address_order_covers_each_byte_as_often((shape, run) in shapes(), cuts in cuts()) {
        let View { plan, mut places, .. } = View::new(&shape, run, &cuts);
        let mut covered = Vec::from_iter(plan.in_address_order().runs(0..places.len()).flatten());
        covered.sort_unstable();
        places.sort_unstable();
        prop_assert!(covered == places);
    }
}

#[test]
fn planes_and_pixels_of_every_width_are_exchanged() {
    let cuts = [0, 1].map(|rank| Cut { rank, step: 1, padding: 0, paged: false });
    for (run, planes) in [1, 2, 4, 8].into_iter().flat_map(|run| (2..=17).map(move |it| (run, it)))
    {
        for shape in [[planes, 67], [67, planes]] {
            let view = View::new(&shape, run, &cuts);
            let (lens, places) = ((view.len, view.len), view.places.iter().copied());
            check(lens, places.clone().zip(0..), 0..view.len, |from, to| {
                StridedCopy::pack(&view.plan, from, to, 0)
            });
            check(lens, places.enumerate(), 0..view.len, |from, to| {
                StridedCopy::unpack(&view.plan, to, from, 0)
            });
        }
    }
}
