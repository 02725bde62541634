//! Every kind of value arrives as it was sent.

use tensorlane::{Bundle, Code, DType, DeviceId, Index, Tensor, Value};

use super::{Case, assert_fails, case, mutual};
use crate::{
    data::{assert_pattern, assert_same, blank, bytes, fill, tensor},
    side::Side,
};

pub(super) fn cases() -> Vec<Case> {
    vec![
        mutual("every_dtype_arrives_bit_for_bit", dtypes),
        mutual("scalars_empty_tensors_and_dead_values_keep_their_form", |side| {
            let shapes: [&[usize]; 5] = [&[], &[0], &[3, 0, 2], &[1; 254], &[0, 1 << 62]];
            shapes.into_iter().for_each(|shape| swap(side, tensor(DType::F32, shape, 1).into()));
            swap(side, Value::Dead);
        }),
        mutual("byte_strings_arrive_whole", |side| {
            let long = bytes(side.large(), 2).to_vec::<u8>().unwrap();
            swap(side, Tensor::from_strings(&[0], &[""; 0]).unwrap().into());
            swap(side, Tensor::from_strings(&[], &["scalar"]).unwrap().into());
            let strings = [b"".to_vec(), b"\0\xff".to_vec(), long, b"last".to_vec()];
            side.worker
                .send(side.peer, "s", Tensor::from_strings(&[2, 2], &strings).unwrap())
                .unwrap();
            let received = side.worker.recv(side.peer, "s").wait().unwrap().into_tensor().unwrap();
            assert!(received.shape() == [2, 2] && received.to_strings().unwrap() == strings);
        }),
        mutual("sizes_around_every_threshold_arrive", |side| {
            for power in (0..=23).filter(|power| 1 << power <= side.large()) {
                (0..3).for_each(|more| swap(side, bytes((1 << power) - 1 + more, power).into()));
            }
        }),
        Case {
            needs_gib: 10,
            ..case(
                "a_tensor_over_4_gib_arrives",
                |side| assert_pattern(side.worker.recv(side.peer, "huge").wait().unwrap(), HUGE, 3),
                |side| side.worker.send(side.peer, "huge", bytes(HUGE, 3)).unwrap().wait().unwrap(),
            )
        },
        mutual("bundles_keep_their_order_nesting_and_metadata", bundles),
        mutual("strided_views_work_on_either_side", strided),
        Case {
            settings: |settings| settings.checksum = true,
            ..mutual("with_checksums_bundles_and_views_arrive", |side| {
                bundles(side);
                strided(side);
                swap(side, bytes(side.large(), 1).into());
            })
        },
        mutual("pages_go_from_one_list_to_another_and_touch_nothing_else", pages),
        mutual("a_wrong_out_is_refused_unwritten_and_the_value_stays", wrong_out),
    ]
}

const HUGE: usize = (1 << 32) + 1;

/// Both sides send `value`, and receive it into new memory.
fn swap(side: &Side, value: Value) {
    let delivery = side.worker.send(side.peer, "swap", &value).unwrap();
    assert_same(side.worker.recv(side.peer, "swap").wait().unwrap(), value);
    delivery.wait().unwrap();
}

/// Both sides send `value`, and receive it into `out`.
pub(super) fn swap_into(side: &Side, value: impl Into<Value>, out: impl Into<Value>) -> Value {
    let delivery = side.worker.send(side.peer, "swap", value).unwrap();
    let received = side.worker.recv(side.peer, "swap").out(out).wait().unwrap();
    delivery.wait().map(|()| received).unwrap()
}

fn dtypes(side: &mut Side) {
    for &dtype in DType::ALL.iter().filter(|dtype| dtype.bits().is_some()) {
        // Eager, streamed and bulk. A row has 8 bytes for each bit of an element.
        let rows_for = |len: usize| len / 8 / dtype.bits().unwrap() + 1;
        for rows in [3, rows_for(70_400), rows_for(side.bulk(256 << 10))] {
            swap(side, tensor(dtype, &[rows, 64], dtype as u64).into());
        }
    }
}

fn bundles(side: &mut Side) {
    for len in [16, side.large()] {
        let inner = Bundle::list([Value::from(bytes(len, 1)), Value::Dead, bytes(0, 0).into()]);
        let members: [(_, Value); 4] = [
            ("z", tensor(DType::BF16, &[3, 5], 2).into()),
            ("a;b/é\n", inner.with_metadata([("inner", "yes")]).into()),
            ("", Bundle::list([Value::Dead; 0]).into()),
            ("m", bytes(len + 1, 3).into()),
        ];
        let bundle = Bundle::map(members).unwrap().with_metadata([("format", "pt")]);
        swap(side, bundle.clone().into());

        // `out` has another order, and memory where the value is dead.
        let (m, spare) = (blank(len + 1), blank(4));
        let out: [(_, Value); 4] = [
            ("m", (&m).into()),
            ("", Bundle::list([Value::Dead; 0]).into()),
            ("z", Tensor::zeros(DType::BF16, &[3, 5]).unwrap().into()),
            ("a;b/é\n", Bundle::list([blank(len), spare.clone(), blank(0)]).into()),
        ];
        assert_same(swap_into(side, bundle.clone(), Bundle::map(out).unwrap()), bundle);
        assert_pattern(m, len + 1, 3);
        assert_same(spare, blank(4));
    }
    let members = (0..side.scaled(20_000, 500))
        .map(|at| (format!("member {at}"), bytes(at % 300, at as u64)));
    swap(side, Bundle::map(members).unwrap().into());
}

fn strided(side: &mut Side) {
    // Each makes a view of `rows` by `columns` elements in a new buffer.
    let views: [fn(usize, usize, u64) -> Tensor; 4] = [
        |rows, columns, seed| tensor(DType::F32, &[rows, columns], seed),
        |rows, columns, seed| tensor(DType::F32, &[columns, rows], seed).permute(&[1, 0]).unwrap(),
        |rows, columns, seed| {
            tensor(DType::F32, &[rows, columns + 9], seed)
                .select(&[(..).into(), (4..4 + columns as i64).into()])
                .unwrap()
        },
        |rows, columns, seed| {
            let backwards = Index::Slice { start: None, stop: None, step: -2 };
            tensor(DType::F32, &[2 * rows, columns], seed).select(&[backwards]).unwrap()
        },
    ];
    for (rows, columns) in [(3, 5), (side.bulk(2560 << 10) / 4 / 1500 + 12, 1500)] {
        let repeated = Tensor::strided(
            bytes(4 * columns, 5).buffer().clone(),
            DType::F32,
            &[rows, columns],
            Some(&[0, 1]),
            0,
        );
        for source in views.iter().map(|view| view(rows, columns, 1)).chain([repeated.unwrap()]) {
            swap(side, (&source).into());
            for view in views {
                let (out, expected) = (view(rows, columns, 2), view(rows, columns, 2));
                swap_into(side, &source, &out);
                expected.copy_from(&source.to_vec::<u8>().unwrap()).unwrap();
                assert_same(whole_buffer(&out), whole_buffer(&expected));
            }
        }
    }
}

fn whole_buffer(view: &Tensor) -> Tensor {
    Tensor::from_buffer(view.buffer().clone(), DType::U8, &[view.buffer().len()]).unwrap()
}

fn pages(side: &mut Side) {
    for (page, shareable) in [(8 << 10, false), (8 << 10, true), (100, false), (100, true)] {
        let count = (side.large() / page).min(5000);
        let (shape, from, to) =
            ([2 * count + 1, page], (0..count).map(|at| at * 7 % count), (0..count).rev());
        let pool = match shareable {
            true => side.worker.empty(DType::U8, &shape, &DeviceId::CPU).unwrap(),
            false => Tensor::zeros(DType::U8, &shape).unwrap(),
        };
        fill(&pool, 1);
        side.worker.register(&pool).unwrap();
        let (target, mut expected) =
            (Tensor::zeros(DType::U8, &shape).unwrap(), vec![0; pool.nbytes()]);
        // Some neighbours, for merging, and some gaps.
        let to = to.map(|at| if at % 8 < 4 { at } else { at + count });
        swap_into(side, pool.pages(0, from.clone()).unwrap(), target.pages(0, to.clone()).unwrap());
        let source = pool.read::<u8>().unwrap();
        from.zip(to).for_each(|(from, to)| {
            expected[to * page..][..page].copy_from_slice(&source[from * page..][..page])
        });
        assert!(target.to_vec::<u8>().unwrap() == expected, "pages of {page} bytes");
    }
    // Keys and values of one layer, with the pages on the second axis.
    swap(
        side,
        tensor(DType::F16, &[2, 64, 2048], 4)
            .pages(1, (0..40).map(|at| at * 5 % 64))
            .unwrap()
            .into(),
    );
}

fn wrong_out(side: &mut Side) {
    for count in [4, side.large() / 4] {
        let delivery = side.worker.send(side.peer, "x", tensor(DType::F32, &[count], 1)).unwrap();
        let wrong = [
            (DType::F32, vec![count - 1]),
            (DType::F32, vec![count + 1]),
            (DType::I32, vec![count]),
            (DType::F32, vec![1, count]),
        ];
        for (dtype, shape) in wrong {
            let out = Tensor::zeros(dtype, &shape).unwrap();
            let error = assert_fails(
                side.worker.recv(side.peer, "x").out(&out).wait(),
                Code::InvalidArgument,
            );
            assert!(error.message().contains(&format!("float32[{count}]")), "{error}");
            assert_same(out, Tensor::zeros(dtype, &shape).unwrap());
        }
        assert_fails(
            side.worker.recv(side.peer, "x").out(Bundle::list([blank(4)])).wait(),
            Code::InvalidArgument,
        );
        assert_pattern(side.worker.recv(side.peer, "x").wait().unwrap(), 4 * count, 1);
        delivery.wait().unwrap();
    }
}
