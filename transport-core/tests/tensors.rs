//! Views, their runs, and borrowing.

use proptest::{collection::vec, option, prelude::*};
use transport_core::{Buffer, Bundle, Code, DType, Index, Region, Tensor, Value};

fn counting(shape: &[usize]) -> Tensor {
    Tensor::from_vec(shape, (0..shape.iter().product::<usize>() as u32).collect()).unwrap()
}

/// The positions that an index chooses on an axis, worked out the slow way.
fn positions(index: &Index, len: i64) -> Option<Vec<i64>> {
    let checked = |at: &i64| (-len..len).contains(at).then(|| at.rem_euclid(len));
    match *index {
        Index::At(at) => Some(vec![checked(&at)?]),
        Index::Pages(ref pages) => pages.iter().map(checked).collect(),
        Index::Slice { start, stop, step } => {
            let [start, stop] =
                [start, stop].map(|end| end.map(|at| if at < 0 { at + len } else { at }));
            let all: Vec<_> = match step > 0 {
                true => (0..len)
                    .filter(|&at| at >= start.unwrap_or(0) && at < stop.unwrap_or(len))
                    .collect(),
                false => (0..len)
                    .rev()
                    .filter(|&at| at <= start.unwrap_or(len) && at > stop.unwrap_or(-1))
                    .collect(),
            };
            Some(all.into_iter().step_by(step.unsigned_abs() as usize).collect())
        }
        _ => unreachable!(),
    }
}

fn index() -> impl Strategy<Value = Index> {
    let slice = (option::of(-7..7i64), option::of(-7..7i64), prop_oneof![-3..0i64, 1..4i64]);
    prop_oneof![
        1 => (-4..4i64).prop_map(Index::At),
        2 => vec(-3..3i64, 0..5).prop_map(Index::Pages),
        4 => slice.prop_map(|(start, stop, step)| Index::Slice { start, stop, step }),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(4000))]

    #[test]
    fn views_of_views_hold_what_indexing_by_hand_gives(
        shape in vec(2..6usize, 1..4),
        selections in vec(vec(index(), 0..3), 1..3),
        cut in (0..400usize, 0..400usize),
    ) {
        let (mut view, mut shape) = (counting(&shape), shape);
        let mut expected = view.to_vec::<u32>()?;
        for indices in selections {
            let all = Index::from(..);
            let chosen = shape.iter().enumerate().map(|(axis, &len)| positions(indices.get(axis).unwrap_or(&all), len as i64));
            let Some(chosen) = chosen.collect::<Option<Vec<_>>>().filter(|_| indices.len() <= shape.len()) else {
                prop_assert_eq!(view.select(&indices).unwrap_err().code(), Code::InvalidArgument);
                return Ok(());
            };
            let flat = chosen.iter().zip(&shape).fold(vec![0], |flat, (positions, len)| {
                flat.iter().flat_map(|outer| positions.iter().map(move |&at| outer * len + at as usize)).collect()
            });
            expected = flat.into_iter().map(|at| expected[at]).collect();
            let kept = chosen.iter().enumerate().filter(|(axis, _)| !matches!(indices.get(*axis), Some(Index::At(_))));
            shape = kept.map(|(_, positions)| positions.len()).collect();
            view = view.select(&indices)?;
            prop_assert_eq!((view.shape(), &view.to_vec::<u32>()?), (&shape[..], &expected));
        }

        let (bytes, pool) = (view.to_vec::<u8>()?, counting(&[view.buffer().len() / 4]).to_vec::<u8>()?);
        let [a, b] = [cut.0, cut.1].map(|at| at % (bytes.len() + 1));
        let region = Region::source(&view)?.slice(a.min(b)..a.max(b));
        let gathered: Vec<_> = region.runs().flat_map(|run| &pool[run.offset..][..run.len]).copied().collect();
        prop_assert_eq!(&gathered, &bytes[a.min(b)..a.max(b)]);
    }

    #[test]
    fn no_strides_reach_outside_the_buffer(
        axes in vec((prop_oneof![0..4usize, any::<usize>()], prop_oneof![-9..9isize, any::<isize>()]), 0..4),
        offset in prop_oneof![0..80usize, any::<usize>()],
    ) {
        let (shape, strides): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
        if let Ok(view) = Tensor::strided(Buffer::zeroed(64)?, DType::U16, &shape, Some(&strides), offset) {
            let region = Region::source(view)?;
            prop_assert!(region.slice(0..region.len().min(4096)).runs().all(|run| run.offset + run.len <= 64));
        }
    }
}

#[test]
fn bad_views_name_their_cause() {
    let pool = counting(&[4, 2]);
    let packed = Tensor::zeros(DType::PackedF4E2M1, &[2, 4]).unwrap();
    for (result, cause) in [
        (pool.pages(0, [1, 4]), "index 4 is out of range for axis 0 of size 4"),
        (pool.pages(2, [0]), "no axis 2"),
        (pool.permute(&[0, 0]), "not an order"),
        (pool.select(&[Index::Slice { start: None, stop: None, step: 0 }]), "step"),
        (Tensor::from_vec(&[3], vec![0u8; 4]), "takes 3 bytes, not 4"),
        (Tensor::zeros(DType::F64, &[1 << 40, 1 << 40]), "too large"),
        (Tensor::zeros(DType::PackedF6E2M3, &[3]), "whole bytes"),
        (packed.select(&[(..).into(), (1..3).into()]), "split a byte"),
    ] {
        let error = result.unwrap_err();
        assert!(
            error.code() == Code::InvalidArgument && error.message().contains(cause),
            "{error}"
        );
    }
    assert_eq!(packed.select(&[Index::Ellipsis, (2..).into()]).unwrap().nbytes(), 2);
    assert_eq!(Tensor::zeros(DType::U8, &[1 << 55]).unwrap_err().code(), Code::ResourceExhausted);
}

#[test]
fn references_and_transfers_exclude_each_other() {
    let tensor = counting(&[4]);
    let reading = Region::source(&tensor).unwrap();
    assert!(tensor.read::<u32>().is_ok() && tensor.write::<u32>().is_err());
    let writing = Region::destination(tensor.pages(0, [1]).unwrap()).unwrap();
    assert!(tensor.read::<u32>().is_err() && tensor.to_vec::<u32>().is_ok());
    assert!(tensor.pages(0, [2]).unwrap().copy_from(&[7u32]).is_err());
    drop((reading, writing));

    let guard = tensor.read::<u32>().unwrap();
    assert_eq!(Region::destination(&tensor).unwrap_err().code(), Code::FailedPrecondition);
    drop(guard);
    let _guard = tensor.write::<u32>().unwrap();
    assert!(Region::source(&tensor).is_err() && tensor.to_vec::<u32>().is_err());
}

#[test]
fn a_corrupt_table_of_strings_is_an_error() {
    let strings = Tensor::from_strings(&[2], &["ab", "c"]).unwrap();
    strings.write::<u8>().unwrap()[0] = 200;
    assert_eq!(strings.to_strings().unwrap_err().code(), Code::DataLoss);
}

#[test]
fn maps_with_their_members_in_another_order_have_another_spec() {
    let spec = |names: [&str; 2]| {
        let members = names.map(|name| (name, counting(&[2])));
        Value::from(Bundle::map(members).unwrap()).spec()
    };
    assert_eq!(spec(["k", "v"]), spec(["k", "v"]));
    assert_ne!(spec(["k", "v"]), spec(["v", "k"]));
}
