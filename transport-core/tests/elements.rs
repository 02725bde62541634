//! Reshaping, element types, and taking a tensor's vector.

#![forbid(unsafe_code)]

use std::sync::Arc;

use proptest::{collection::vec, prelude::*};
use transport_core::{Buffer, Code, DType, F8E4M3, F8E5M2, Index, Region, Tensor};

fn counting(shape: &[usize]) -> Tensor {
    Tensor::from_vec(shape, (0..shape.iter().product::<usize>() as u32).collect()).unwrap()
}

fn every(step: i64) -> Index {
    Index::Slice { start: None, stop: None, step }
}

/// Whether some strides give `shape` the elements of `view`, which are their own positions.
fn has_strides_for(view: &Tensor, shape: &[usize]) -> bool {
    let at = Vec::from_iter(view.to_vec::<u32>().unwrap().into_iter().map(i64::from));
    (0..at.len()).all(|number| {
        let (mut inner, mut expected) = (1, at[0]);
        for &len in shape.iter().rev().filter(|&&len| len > 1) {
            expected += (number / inner % len) as i64 * (at[inner] - at[0]);
            inner *= len;
        }
        at[number] == expected
    })
}

proptest! {
    #[test]
    fn a_reshape_is_a_view_whenever_strides_allow_one(
        shape in vec(1..5usize, 3),
        steps in vec(prop_oneof![4 => Just(1i64), 1 => Just(-1), 1 => Just(2)], 3),
        order in Just(vec![0, 1, 2]).prop_shuffle(),
        divisors in vec(1..5usize, 0..4),
    ) {
        let steps = Vec::from_iter(steps.into_iter().map(every));
        let view = counting(&shape).select(&steps).unwrap().permute(&order).unwrap();
        let (mut left, mut wanted) = (view.element_count(), Vec::new());
        for divisor in divisors {
            if left.is_multiple_of(divisor) {
                left /= divisor;
                wanted.push(divisor);
            }
        }
        wanted.push(left);
        let reshaped = view.reshape(&wanted);
        prop_assert_eq!(reshaped.is_ok(), has_strides_for(&view, &wanted));
        if let Ok(reshaped) = reshaped {
            prop_assert_eq!((reshaped.shape(), reshaped.address()), (&wanted[..], view.address()));
            prop_assert_eq!(reshaped.to_vec::<u32>().unwrap(), view.to_vec::<u32>().unwrap());
        }
    }
}

#[test]
fn a_reshape_that_cannot_be_says_why() {
    let error = counting(&[2, 3]).reshape(&[4, 2]).unwrap_err();
    assert_eq!(error.code(), Code::InvalidArgument);
    assert!(error.message().contains("has 6 elements"), "{error}");
    assert!(counting(&[2]).reshape(&[2, 1 << 63, 2]).is_err());
    let error = counting(&[2, 3]).transpose(0, 1).unwrap().reshape(&[6]).unwrap_err();
    assert!(error.remedy().unwrap().contains("contiguous"), "{error}");
    assert!(counting(&[2, 3]).transpose(0, 2).is_err());
}

#[test]
fn a_reshape_keeps_an_axis_of_pages_and_changes_the_others() {
    let pages = counting(&[5, 2, 2]).pages(0, [4, 0, 3, 1]).unwrap();
    let rows = pages.reshape(&[1, 4, 4]).unwrap();
    assert_eq!(rows.to_vec::<u32>().unwrap(), pages.to_vec::<u32>().unwrap());
    assert!(pages.reshape(&[2, 2, 4]).is_err() && pages.reshape(&[16]).is_err());
    let one = counting(&[3, 2, 2]).pages(0, [2]).unwrap().transpose(1, 2).unwrap();
    assert_eq!(one.reshape(&[2, 2]).unwrap().to_vec::<u32>().unwrap(), [8, 10, 9, 11]);
}

#[test]
fn empty_tensors_scalars_strings_and_packed_elements_reshape() {
    assert_eq!(counting(&[0, 3]).reshape(&[7, 0]).unwrap().shape(), [7, 0]);
    let scalar = counting(&[4]).select(&[(3..4).into()]).unwrap().reshape(&[]).unwrap();
    assert_eq!((scalar.rank(), scalar.to_scalar::<u32>().unwrap()), (0, 3));
    let strings = Tensor::from_strings(&[4], &["a", "bc", "", "d"]).unwrap();
    let last = strings.reshape(&[2, 2]).unwrap().select(&[1.into()]).unwrap();
    assert_eq!(last.to_strings().unwrap(), [&b""[..], b"d"]);
    let buffer = Buffer::from_vec(vec![1u8, 2, 3, 4]);
    let packed = Tensor::from_buffer(buffer, DType::PackedF4E2M1, &[2, 4]).unwrap();
    let row = packed.select(&[1.into()]).unwrap().reshape(&[2, 2]).unwrap();
    assert_eq!(row.to_vec::<u8>().unwrap(), [3, 4]);
}

#[test]
fn a_tensor_that_alone_owns_a_vector_gives_it_back() {
    let mut elements = Vec::with_capacity(9);
    elements.extend([1.0f32, 2.0, 3.0, 4.0]);
    let address = elements.as_ptr();
    let tensor = Tensor::from_vec(&[4], elements).unwrap().reshape(&[2, 2]).unwrap();
    let as_bits = tensor.bitcast(DType::U32).unwrap();
    drop(tensor);
    let bits = as_bits.into_vec::<u32>().unwrap();
    assert_eq!((bits.as_ptr().cast(), bits.capacity(), bits[1]), (address, 9, 2f32.to_bits()));
}

#[test]
fn a_vector_that_is_shared_or_does_not_fit_is_copied() {
    let copied = |tensor: Tensor| {
        let (address, elements) = (tensor.address(), tensor.into_vec::<u32>().unwrap());
        assert_ne!(elements.as_ptr().cast(), address);
        elements
    };
    let tensor = counting(&[2, 2]);
    assert_eq!(copied(tensor.clone()), [0, 1, 2, 3]);
    assert_eq!(copied(tensor.reshape(&[4]).unwrap()), [0, 1, 2, 3]);
    let in_transfer = Region::source(&tensor).unwrap();
    assert_eq!(copied(tensor), [0, 1, 2, 3]);
    drop(in_transfer);

    let tensor = counting(&[2]);
    let _kept = tensor.buffer().keep_allocated();
    assert_eq!(copied(tensor), [0, 1]);

    let transposed = counting(&[2, 2]).transpose(0, 1).unwrap();
    assert_eq!(copied(transposed), [0, 2, 1, 3]);
    let first_row = counting(&[2, 2]).select(&[0.into()]).unwrap();
    assert_eq!(copied(first_row), [0, 1]);
    assert_eq!(copied(Tensor::zeros(DType::U32, &[2]).unwrap()), [0, 0]);
    // It would be freed with another alignment.
    let bytes = Buffer::from_vec(vec![1u8, 0, 0, 0]);
    assert_eq!(copied(Tensor::from_buffer(bytes, DType::U32, &[1]).unwrap()), [1]);
    assert_eq!(counting(&[2]).into_vec::<u8>().unwrap(), [0, 0, 0, 0, 1, 0, 0, 0]);
    assert_eq!(counting(&[2]).into_vec::<f32>().unwrap_err().code(), Code::InvalidArgument);
}

#[test]
fn a_registration_ends_before_its_vector_is_given_back() {
    let tensor = counting(&[2]);
    let registration = Arc::downgrade(&tensor.buffer().attachment(1, || Ok(7)).unwrap());
    let (address, elements) = (tensor.address(), tensor.into_vec::<u32>().unwrap());
    assert_eq!((elements.as_ptr().cast(), registration.strong_count()), (address.cast_const(), 0));
}

#[test]
fn bools_move_in_and_out_with_no_copy() {
    let mask = vec![true, false, true];
    let address = mask.as_ptr();
    let tensor = Tensor::from_vec(&[3], mask).unwrap();
    assert_eq!((tensor.dtype(), tensor.read::<bool>().unwrap().as_ptr()), (DType::Bool, address));
    tensor.copy_from(&[false, false, true]).unwrap();
    tensor.write::<bool>().unwrap()[1] = true;
    let mask = tensor.into_vec::<bool>().unwrap();
    assert_eq!((mask.as_ptr(), &mask[..]), (address, &[false, true, true][..]));
    assert!(Tensor::from_vec(&[1], vec![1u8]).unwrap().to_vec::<bool>().is_err());
}

#[test]
fn no_byte_becomes_an_invalid_bool() {
    let odd = || Tensor::from_vec(&[4], vec![0u8, 1, 2, 255]).unwrap().bitcast(DType::Bool);
    // Comparing `bool`s could hide an invalid one.
    let bytes = |bools: &[bool]| bytemuck::cast_slice::<_, u8>(bools).to_vec();
    let tensor = odd().unwrap();
    assert_eq!(bytes(&tensor.to_vec().unwrap()), [0, 1, 1, 1]);
    assert_eq!(bytes(&tensor.read().unwrap()), [0, 1, 1, 1]);
    let ends = tensor.select(&[every(3)]).unwrap();
    assert_eq!(bytes(&ends.read_span().unwrap()), [0, 1, 1, 1]);
    assert_eq!(tensor.to_vec::<u8>().unwrap(), [0, 1, 2, 255]);
    let odd_ones = tensor.pages(0, [3, 1, 2]).unwrap();
    assert_eq!(bytes(&odd_ones.write_span().unwrap()), [1, 1, 1]);
    assert_eq!(bytes(&odd().unwrap().write().unwrap()), [0, 1, 1, 1]);
    let alone = odd().unwrap();
    assert_eq!(bytes(&alone.into_vec().unwrap()), [0, 1, 1, 1]);
}

#[test]
fn borrowing_a_column_of_bools_never_changes_the_other_columns() {
    let rows = Tensor::from_vec(&[2, 2], vec![1u8, 200, 0, 7]).unwrap();
    let flags = rows.select(&[(..).into(), 0.into()]).unwrap().bitcast(DType::Bool).unwrap();
    assert_eq!(flags.write_span::<bool>().err().unwrap().code(), Code::InvalidArgument);
    assert_eq!(rows.to_vec::<u8>().unwrap(), [1, 200, 0, 7]);
    rows.copy_from(&[9u8, 1, 0, 7]).unwrap();
    assert_eq!(*flags.write_span::<bool>().unwrap(), [true, true, false]);
}

#[test]
fn the_8_bit_floats_have_the_bits_of_their_dtypes() {
    // The largest finite number of each tells it from its namesakes.
    let e4m3 = Tensor::scalar(F8E4M3::from_f32(448.0)).unwrap();
    assert_eq!((e4m3.dtype(), e4m3.to_scalar::<u8>().unwrap()), (DType::F8E4M3Fn, 0x7e));
    let e5m2 = Tensor::scalar(0x7bu8).unwrap().bitcast(DType::F8E5M2).unwrap();
    assert_eq!(e5m2.to_scalar::<F8E5M2>().unwrap().to_f32(), 57344.0);
    assert!(e5m2.to_vec::<F8E4M3>().is_err() && e5m2.bitcast(DType::F16).is_err());
    assert!(counting(&[2]).to_scalar::<u32>().is_err());
}

#[test]
fn only_a_tensor_that_is_not_contiguous_is_copied_to_make_it_so() {
    let tensor = counting(&[2, 2]);
    assert_eq!(tensor.contiguous().unwrap().address(), tensor.address());
    let copy = tensor.pages(1, [1, 0]).unwrap().contiguous().unwrap();
    assert_eq!(*copy.read::<u32>().unwrap(), [1, 0, 3, 2]);
}

#[test]
fn a_span_reaches_from_the_lowest_element_to_the_highest_and_is_a_borrow() {
    let tensor = counting(&[3, 3]);
    let column = tensor.select(&[every(-1), 1.into()]).unwrap();
    let span = column.read_span::<u32>().unwrap();
    assert_eq!(*span, [1, 2, 3, 4, 5, 6, 7]);
    assert_eq!(tensor.copy_from(&[0u32; 9]).unwrap_err().code(), Code::FailedPrecondition);
    drop(span);
    let _span = column.write_span::<u32>().unwrap();
    assert_eq!(tensor.to_vec::<u32>().unwrap_err().code(), Code::FailedPrecondition);
}
