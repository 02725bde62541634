//! The feature `ndarray`.

use ndarray::{Array2, ArrayD, Axis, Ix0, Ix1, Ix2, IxDyn, Slice, arr0, array};
use tensorlane::{Code, DType, NdarrayExt, Receive, Tensor};

use crate::{COLUMNS, Edge, ROWS, numbers};

fn matrix(rows: usize, columns: usize) -> Array2<f32> {
    Array2::from_shape_vec((rows, columns), numbers(rows * columns)).unwrap()
}

/// Arrays of one shape: row-major, transposed, with an offset, backwards, and with gaps.
fn layouts(rows: usize) -> [Array2<f32>; 5] {
    [
        matrix(rows, COLUMNS),
        matrix(COLUMNS, rows).reversed_axes(),
        matrix(rows + 2, COLUMNS).slice_axis_move(Axis(0), (2..).into()),
        matrix(rows, COLUMNS).slice_axis_move(Axis(0), Slice::new(0, None, -1)),
        matrix(rows + 1, 2 * COLUMNS)
            .slice_axis_move(Axis(0), (1..).into())
            .slice_axis_move(Axis(1), Slice::new(1, None, 2)),
    ]
}

#[track_caller]
fn assert_at(tensor: &Tensor, first: *const f32) {
    assert!(tensor.nbytes() == 0 || tensor.address().cast_const().cast() == first);
}

#[test]
fn an_array_of_any_layout_leaves_and_arrives_with_no_copy() {
    for edge in Edge::all() {
        for array in ROWS.into_iter().take(6).flat_map(layouts) {
            let (expected, first) = (array.clone(), array.as_ptr());
            let tensor = Tensor::from_ndarray(array).unwrap();
            assert_at(&tensor, first);
            let received = edge.pass(tensor, Receive::in_vecs);
            let address = received.address().cast_const().cast();
            let array: Array2<f32> = received.into_ndarray().unwrap();
            assert!(array == expected && (array.is_empty() || array.as_ptr() == address));
        }
    }
}

#[test]
fn a_receive_fills_an_array_of_any_layout_in_place() {
    let edge = Edge::over("shm");
    for rows in ROWS.into_iter().take(6) {
        for (number, out) in layouts(rows).into_iter().enumerate() {
            let (sent, first) = (-matrix(rows, COLUMNS) - 1.0, out.as_ptr());
            let out = Tensor::from_ndarray(out).unwrap();
            let received = edge.pass(Tensor::from_ndarray(sent.clone()).unwrap(), |it| it.out(out));
            let guard = received.read_ndarray::<f32, Ix2>().unwrap();
            assert!(guard.view() == sent && (rows == 0 || guard.view().as_ptr() == first));
            drop(guard);
            // The last has both gaps and an offset, which no safe constructor of an array takes.
            let array: Array2<f32> = received.into_ndarray().unwrap();
            assert!(array == sent && (rows == 0 || (array.as_ptr() == first) == (number != 4)));
        }
    }
}

#[test]
fn a_write_to_a_shared_array_does_not_reach_a_pending_send() {
    let edge = Edge::over("shm");
    for array in ROWS.into_iter().take(6).flat_map(layouts) {
        let (expected, mut shared) = (array.clone(), array.into_shared());
        let tensor = Tensor::from_shared_ndarray(shared.clone()).unwrap();
        assert_at(&tensor, shared.as_ptr());
        assert!(edge.recv().out(&tensor).start().is_err() && tensor.write_span::<f32>().is_err());
        let delivery = edge.send(tensor);
        shared.fill(-1.0);
        drop(shared);
        let received = edge.recv().wait().unwrap().into_tensor().unwrap();
        assert!(received.read_ndarray::<f32, Ix2>().unwrap().view() == expected);
        delivery.wait().unwrap();
    }
}

#[test]
fn a_view_and_a_receive_exclude_each_other_even_if_forgotten() {
    let edge = Edge::over("shm");
    let out = Tensor::from_ndarray(matrix(2, 2).reversed_axes()).unwrap();
    let receive = edge.recv().out(&out).start().unwrap();
    assert_eq!(out.read_ndarray::<f32, Ix2>().err().unwrap().code(), Code::FailedPrecondition);
    assert_eq!(
        out.clone().into_ndarray::<f32, Ix2>().unwrap_err().code(),
        Code::FailedPrecondition
    );
    drop(receive);
    std::mem::forget(out.read_ndarray::<f32, Ix2>().unwrap());
    assert_eq!(edge.recv().out(&out).start().unwrap_err().code(), Code::FailedPrecondition);
    assert_eq!(out.write_ndarray::<f32, Ix2>().err().unwrap().code(), Code::FailedPrecondition);

    let out = Tensor::from_ndarray(matrix(2, 2)).unwrap();
    std::mem::forget(edge.recv().out(&out).start().unwrap());
    assert_eq!(out.into_ndarray::<f32, Ix2>().unwrap_err().code(), Code::FailedPrecondition);
}

#[test]
fn a_view_of_a_mapped_tensor_does_not_change_with_its_sender() {
    let edge = Edge::over("shm");
    let source =
        edge.sender.empty(DType::F32, &[1000, COLUMNS], &tensorlane::DeviceId::CPU).unwrap();
    source.copy_from(&numbers(1000 * COLUMNS)).unwrap();
    let _delivery = edge.send(&source);
    let mapped = edge.recv().mapped().wait().unwrap().into_tensor().unwrap();
    let columns = mapped.transpose(0, 1).unwrap();
    let guard = columns.read_ndarray::<f32, Ix2>().unwrap();
    assert_ne!(guard.view().as_ptr().cast(), mapped.address().cast_const());
    assert!(guard.view() == matrix(1000, COLUMNS).t());
    assert!(columns.write_ndarray::<f32, Ix2>().is_err());
}

#[test]
fn a_mutable_view_writes_only_the_elements_of_its_tensor() {
    let whole = Tensor::from_ndarray(matrix(2, 3)).unwrap();
    let column = whole.select(&[(..).into(), 1.into()]).unwrap();
    column.write_ndarray::<f32, Ix1>().unwrap().view_mut().fill(9.0);
    assert_eq!(whole.to_vec::<f32>().unwrap(), [0.0, 9.0, 2.0, 3.0, 9.0, 5.0]);
}

#[test]
fn a_broadcast_is_read_and_copied_but_never_lent_mutably() {
    let buffer = tensorlane::Buffer::from_vec(vec![1, 2]);
    let rows = Tensor::strided(buffer, DType::I32, &[2, 2], Some(&[0, 1]), 0).unwrap();
    assert_eq!(rows.read_ndarray::<i32, Ix2>().unwrap().view(), array![[1, 2], [1, 2]]);
    let error = rows.write_ndarray::<i32, Ix2>().err().unwrap();
    assert!(error.code() == Code::InvalidArgument && error.message().contains("twice"), "{error}");
    let mut owned: Array2<i32> = rows.into_ndarray().unwrap();
    owned[[0, 0]] = 7;
    assert_eq!(owned, array![[7, 2], [1, 2]]);
}

#[test]
fn the_stride_of_a_single_row_does_not_matter() {
    let buffer = tensorlane::Buffer::from_vec(vec![1, 2, 3]);
    let row = Tensor::strided(buffer, DType::I32, &[1, 2], Some(&[isize::MIN, 2]), 0).unwrap();
    assert_eq!(row.write_ndarray::<i32, Ix2>().unwrap().view_mut(), array![[1, 3]]);
    assert_eq!(row.into_ndarray::<i32, Ix2>().unwrap(), array![[1, 3]]);
}

#[test]
fn pages_become_an_array_only_by_a_copy() {
    let pages = Tensor::from_ndarray(array![[1, 2], [3, 4]]).unwrap().pages(0, [1, 0]).unwrap();
    assert!(pages.read_ndarray::<i32, Ix2>().err().unwrap().message().contains("pages"));
    assert_eq!(pages.into_ndarray::<i32, Ix2>().unwrap(), array![[3, 4], [1, 2]]);
}

#[test]
fn bools_scalars_and_any_rank_convert() {
    let mask = Tensor::from_ndarray(array![[true, false], [true, true]].reversed_axes()).unwrap();
    let mask: ArrayD<bool> = mask.into_ndarray().unwrap();
    assert_eq!(mask, array![[true, true], [false, true]].into_dyn());
    let scalar = Tensor::from_shared_ndarray(arr0(5u16).into_shared()).unwrap();
    assert_eq!(scalar.read_ndarray::<u16, Ix0>().unwrap().view()[()], 5);
}

#[test]
fn another_dtype_or_rank_and_an_absurd_empty_shape_are_errors() {
    let tensor = Tensor::from_ndarray(matrix(2, 2)).unwrap();
    let error = tensor.clone().into_ndarray::<u8, Ix2>().unwrap_err();
    assert!(error.message().contains("does not hold uint8"), "{error}");
    assert!(tensor.into_ndarray::<f32, Ix1>().unwrap_err().message().contains("rank 1"));
    let absurd = Tensor::zeros(DType::F32, &[0, 1 << 62, 1 << 62]).unwrap();
    assert!(absurd.read_ndarray::<f32, IxDyn>().is_err());
    assert!(absurd.into_ndarray::<f32, IxDyn>().is_err());
}
