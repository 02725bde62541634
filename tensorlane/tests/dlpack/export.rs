//! Tensors for another library to consume.

#![forbid(unsafe_code)]

use std::sync::Arc;

use tensorlane::{
    Buffer, Code, DType, Index, Tensor,
    dlpack::{Dlpack, abi},
};

use crate::{
    COUNTS, TIMEOUT,
    library::{self, Array},
    workers,
};

fn counting(rows: usize) -> Tensor {
    Tensor::from_vec(&[rows, 2], (0..2 * rows as i32).collect()).unwrap()
}

#[test]
fn a_consumer_reads_any_view_in_place() {
    let (tensor, backwards) = (counting(3), Index::Slice { start: None, stop: None, step: -2 });
    for view in [
        tensor.clone(),
        tensor.transpose(0, 1).unwrap(),
        tensor.select(&[backwards, (1..).into()]).unwrap(),
        Tensor::strided(tensor.buffer().clone(), DType::I32, &[4, 2], Some(&[0, 1]), 8).unwrap(),
        counting(0),
    ] {
        let exported = Dlpack::new(&view).unwrap();
        let described = exported.dl_tensor().unwrap();
        assert_eq!(described.data.cast(), view.address());
        assert_eq!((described.dtype.code, described.dtype.bits, described.dtype.lanes), (0, 32, 1));
        assert_eq!((described.device.device_type, exported.flags().unwrap()), (abi::CPU, 0));
        assert_eq!(library::layout(&Dlpack::legacy(&view).unwrap()), library::layout(&exported));
        assert_eq!(library::consume(exported), view.to_vec::<i32>().unwrap());
    }
    assert_eq!(Dlpack::new(&Tensor::scalar(1).unwrap()).unwrap().dl_tensor().unwrap().ndim, 0);
}

#[test]
fn a_received_tensor_lives_until_its_consumer_calls_the_deleter() {
    let [a, b] = workers();
    for count in COUNTS {
        a.send("b", "x", counting(count / 2)).unwrap();
        let received = b.recv("a", "x").timeout(TIMEOUT).wait().unwrap().into_tensor().unwrap();
        let memory = Arc::downgrade(&received.buffer().attachment(0, || Ok("alive")).unwrap());
        let exported = Dlpack::new(&received).unwrap();
        drop(received);
        assert_eq!(memory.strong_count(), 1);
        assert!(library::consume(exported).into_iter().eq(0..count as i32));
        assert_eq!(memory.strong_count(), 0);
    }
}

#[test]
fn an_export_and_a_borrow_exclude_each_other() {
    let tensor = counting(2);
    let guard = tensor.read::<i32>().unwrap();
    assert_eq!(Dlpack::new(&tensor).unwrap_err().code(), Code::FailedPrecondition);
    drop(guard);
    let exported = Dlpack::legacy(&tensor).unwrap();
    assert!(tensor.read::<i32>().err().unwrap().message().contains("DLPack"));
    assert!(tensor.write::<i32>().is_err() && tensor.to_vec::<i32>().is_ok());
    drop(exported);
    assert!(tensor.write::<i32>().is_ok());
}

#[test]
fn an_export_that_comes_back_shares_its_borrows_with_the_original() {
    let tensor = counting(2);
    let back = library::pass_through(Dlpack::new(&tensor).unwrap()).into_tensor().unwrap();
    let _guard = back.write::<i32>().unwrap();
    assert_eq!(tensor.to_vec::<i32>().unwrap_err().code(), Code::FailedPrecondition);
}

#[test]
fn an_export_that_comes_back_is_the_view_that_it_then_describes() {
    let tensor = counting(4);
    let back = library::edit_in_place(Dlpack::new(&tensor).unwrap()).into_tensor().unwrap();
    assert_eq!((back.shape(), back.to_vec().unwrap()), (&[2, 3][..], vec![2, 4, 6, 3, 5, 7]));
    assert!(back.buffer().ptr_eq(tensor.buffer()));
}

#[test]
fn a_read_only_tensor_is_flagged_and_has_no_legacy_form() {
    let array = Array { flags: abi::READ_ONLY, ..Array::new(2, &[2]) };
    let tensor = array.versioned().0.into_tensor().unwrap();
    let exported = Dlpack::new(&tensor).unwrap();
    assert_eq!(exported.flags().unwrap(), abi::READ_ONLY);
    assert_eq!(*tensor.read::<i32>().unwrap(), [0, 1]);
    assert!(Dlpack::legacy(&tensor).unwrap_err().message().contains("DLPack 1.0"));
}

#[cfg(feature = "shm")]
#[test]
fn an_export_of_a_mapped_tensor_is_in_place_and_keeps_the_lease() {
    let [a, b] = workers();
    let source = a.empty(DType::I32, &[COUNTS[2], 2], &tensorlane::DeviceId::CPU).unwrap();
    source.write::<i32>().unwrap().fill(7);
    let delivery = a.send("b", "x", source).unwrap().timeout(TIMEOUT);
    let mapped = b.recv("a", "x").mapped().wait().unwrap().into_tensor().unwrap();
    let exported = Dlpack::new(&mapped).unwrap();
    assert_eq!(exported.dl_tensor().unwrap().data.cast(), mapped.address());
    assert_eq!(exported.flags().unwrap(), abi::READ_ONLY);
    drop(mapped);
    b.send("a", "after", Tensor::scalar(1).unwrap()).unwrap();
    a.recv("b", "after").timeout(TIMEOUT).wait().unwrap();
    assert!(!delivery.is_done());
    assert!(library::consume(exported).iter().all(|&it| it == 7));
    delivery.wait().unwrap();
}

#[test]
fn every_dtype_that_is_exported_is_imported_as_itself() {
    let mut lacking = Vec::new();
    for &dtype in DType::ALL.iter().filter(|it| it.bits().is_some()) {
        let Ok(exported) = Dlpack::new(&Tensor::zeros(dtype, &[4]).unwrap()) else {
            lacking.push(dtype.name());
            continue;
        };
        let ([shape, _], it) = (library::layout(&exported), exported.dl_tensor().unwrap().dtype);
        let (numbers, flags) = ((it.code, it.bits, it.lanes), exported.flags().unwrap());
        let theirs = Array { dtype: numbers, flags, ..Array::new(16, &shape) };
        let back = theirs.versioned().0.into_tensor().unwrap();
        assert_eq!((back.dtype(), back.shape()), (dtype, &[4][..]));
    }
    assert_eq!(lacking, ["qint8", "quint8", "qint32", "qint16", "quint16"]);
}

#[test]
fn what_dlpack_cannot_say_is_an_error() {
    let padded = Tensor::from_buffer(Buffer::from_vec(vec![1u8]), DType::I4, &[1]).unwrap();
    assert!(Dlpack::legacy(&padded).unwrap_err().message().contains("padded"));
    for (tensor, why) in [
        (counting(3).pages(0, [2, 0]).unwrap(), "pages"),
        (Tensor::from_strings(&[1], &["a"]).unwrap(), "type that DLPack lacks"),
        (library::on_device("TPU:0"), "no number for TPU:0"),
    ] {
        let error = Dlpack::new(&tensor).unwrap_err();
        assert!(error.code() == Code::InvalidArgument && error.message().contains(why), "{error}");
    }
}

#[cfg(all(feature = "candle", feature = "cuda", feature = "ndarray"))]
#[test]
fn a_tensor_on_a_gpu_is_exported_but_goes_to_no_framework_of_the_host() {
    use tensorlane::{CandleExt, NdarrayExt};

    let tensor = library::on_device("GPU:1");
    let device = Dlpack::new(&tensor).unwrap().dl_tensor().unwrap().device;
    assert_eq!((device.device_type, device.device_id), (abi::CUDA, 1));
    for error in [
        tensor.clone().into_candle().unwrap_err(),
        tensor.clone().into_ndarray::<i32, ndarray::Ix1>().unwrap_err(),
        tensor.read_ndarray::<i32, ndarray::Ix1>().err().unwrap(),
    ] {
        assert!(error.message().contains("not in host memory"), "{error}");
    }
}
