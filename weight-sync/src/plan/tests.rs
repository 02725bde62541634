use std::sync::Arc;

use proptest::prelude::*;
use transport_core::{Bundle, Index, Region, Tensor};

use super::*;
use crate::{
    State,
    boxes::{PiecesWriter, area_at},
};

const SHAPE: [usize; 3] = [3, 190, 230];

fn numbered() -> Tensor {
    Tensor::from_vec(&SHAPE, (0..SHAPE.iter().product::<usize>() as u32).collect()).unwrap()
}

fn part(tensor: &Tensor, area: &[Span]) -> Tensor {
    let slice = |it: &Span| Index::from(it.start as i64..it.end as i64);
    tensor.select(&Vec::from_iter(area.iter().map(slice))).unwrap()
}

fn layout(shape: &[usize], ranks: &[Vec<Area>]) -> Layout {
    let of_rank = |(rank, areas): (u32, &Vec<Area>)| {
        let mut pieces = PiecesWriter::default();
        areas.iter().enumerate().for_each(|(slot, area)| pieces.push(slot, area));
        let (name, shape, holders) = ("w".into(), shape.into(), vec![(rank, pieces.finish())]);
        Arc::new(Layout(vec![GlobalTensor {
            name,
            shape,
            dtype: DType::U32,
            stored: DType::U32,
            holders,
        }]))
    };
    Layout::merge(&Vec::from_iter((0..).zip(ranks).map(of_rank))).unwrap()
}

fn wanted(areas: &[Area]) -> Wanted {
    let shard = |area: &Area| {
        let (offset, shape): (Vec<_>, Vec<_>) = area.iter().map(|it| (it.start, it.len())).unzip();
        ("w", Shard::new(Tensor::zeros(DType::U32, &shape).unwrap(), &offset))
    };
    Wanted::new(State::from_iter(areas.iter().map(shard))).unwrap()
}

fn area() -> impl Strategy<Value = Area> {
    let span = |len: usize| {
        (0..len, 0..len).prop_map(|(a, b)| Span { start: a.min(b), end: a.max(b) + 1 })
    };
    SHAPE.map(span).prop_map(|it| Area::from_slice(&it))
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(100))]
    #[test]
    fn the_chunks_of_any_layouts_carry_each_wanted_element_once_to_its_place(
        mut ranks in prop::collection::vec(prop::collection::vec(area(), 0..4), 1..4),
        areas in prop::collection::vec(area(), 1..4),
    ) {
        ranks.push(vec![area_at(&[0; 3], &SHAPE)]);
        let (whole, wanted) = (numbered(), wanted(&areas));
        let plan = Plan::new((0, &layout(&SHAPE, &ranks)), &wanted, false).unwrap();
        for chunk in &plan.chunks {
            let slots = Vec::from_iter(ranks[chunk.owner as usize].iter().map(|it| part(&whole, it)));
            let src = Region::source(Bundle::list(chunk.remote.views(&slots).unwrap())).unwrap();
            let dst = Bundle::list(chunk.local.views(wanted.tensors()).unwrap());
            assert!(src.len() == chunk.wire_bytes && src.len() <= 128 << 10);
            src.copy_into(&Region::destination(dst).unwrap());
        }
        let moved: usize = plan.chunks.iter().map(|it| it.wire_bytes).sum();
        assert_eq!(moved, wanted.tensors().iter().map(Tensor::nbytes).sum());
        for (area, tensor) in areas.iter().zip(wanted.tensors().iter()) {
            assert!(tensor.to_vec::<u32>().unwrap() == part(&whole, area).to_vec::<u32>().unwrap());
        }
    }
}

#[test]
fn a_replicated_tensor_comes_in_equal_parts_from_its_holders_in_turn() {
    let (shape, whole) = ([4096, 256], vec![area_at(&[0, 0], &[4096, 256])]);
    let plan = Plan::new((0, &layout(&shape, &vec![whole.clone(); 4])), &wanted(&whole), false);
    let owners = Vec::from_iter(plan.unwrap().chunks.iter().map(|it| (it.owner, it.wire_bytes)));
    assert_eq!(owners, Vec::from_iter((0..32).map(|at| (at % 4, 128 << 10))));
}

#[test]
fn the_order_of_a_readers_boxes_does_not_change_its_plan() {
    let rows = Vec::from_iter((0..3).map(|row| area_at(&[row, 0, 0], &[1, 190, 230])));
    let layout = layout(&SHAPE, std::slice::from_ref(&rows));
    let id = |order: &[usize]| {
        let areas = Vec::from_iter(order.iter().map(|&at| rows[at].clone()));
        Plan::new((0, &layout), &wanted(&areas), false).unwrap().id
    };
    assert_eq!(id(&[0, 1, 2]), id(&[2, 0, 1]));
    assert_ne!(id(&[0, 1]), id(&[0, 2]));
}

/// Any step that compared each box with each other would take hours.
#[test]
fn a_grid_of_many_boxes_on_each_side_is_planned_and_a_hole_in_it_is_found() {
    const SIDE: usize = 400;
    let mut grid =
        Vec::from_iter((0..SIDE * SIDE).map(|at| area_at(&[at % SIDE, at / SIDE], &[1, 1])));
    let plan = |held: &[Area], areas: &[Area]| {
        Plan::new((0, &layout(&[SIDE; 2], &[held.to_vec()])), &wanted(areas), false)
    };
    let moved: usize = plan(&grid, &grid).unwrap().chunks.iter().map(|it| it.wire_bytes).sum();
    assert_eq!(moved, 4 * SIDE * SIDE);
    grid.swap_remove(377 * SIDE + 391);
    let error = plan(&grid, &[area_at(&[0, 0], &[SIDE; 2])]).err().unwrap();
    assert_eq!(error.message(), "tensor \"w\": no rank holds the box [391:392, 377:378]");
}
