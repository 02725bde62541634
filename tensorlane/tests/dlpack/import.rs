//! Tensors that another library has produced.

#![forbid(unsafe_code)]

use std::sync::mpsc::{self, TryRecvError};

use tensorlane::{Code, DType, Tensor, dlpack::abi};

use crate::{
    COUNTS, TIMEOUT,
    library::{Array, Produced},
    workers,
};

impl Produced {
    #[track_caller]
    fn assert_alive(&self) {
        assert_eq!(self.deleted.try_recv(), Err(TryRecvError::Empty));
    }

    /// Waits for the one call of the deleter, and gives the numbers as they were then.
    #[track_caller]
    fn last_contents(&self) -> Vec<i32> {
        let numbers = self.deleted.recv_timeout(TIMEOUT).unwrap();
        assert!(self.deleted.recv().is_err());
        numbers
    }
}

fn flat(count: usize) -> Array {
    Array::new(count, &[count as i64])
}

#[test]
fn any_strides_and_offset_are_viewed_in_place_from_either_structure() {
    /// The shape, the strides, the byte offset and the elements.
    type Case<'a> = (&'a [i64], Option<&'a [i64]>, u64, &'a [i32]);
    let cases: [Case; 7] = [
        (&[2, 3], None, 0, &[0, 1, 2, 3, 4, 5]),
        (&[2, 2], None, 8, &[2, 3, 4, 5]),
        (&[3, 2], Some(&[1, 3]), 0, &[0, 3, 1, 4, 2, 5]),
        (&[2, 2], Some(&[-3, -1]), 20, &[5, 4, 2, 1]),
        (&[2, 2], Some(&[0, 2]), 4, &[1, 3, 1, 3]),
        (&[1, 2], Some(&[i64::MIN, 1]), 0, &[0, 1]),
        (&[], None, 12, &[3]),
    ];
    for (shape, strides, byte_offset, expected) in cases {
        let array =
            || Array { strides: strides.map(Vec::from), byte_offset, ..Array::new(6, shape) };
        let ((versioned, first), (legacy, second)) = (array().versioned(), array().legacy());
        for (tensor, produced) in [(versioned.into_tensor(), first), (legacy.into_tensor(), second)]
        {
            let tensor = tensor.unwrap();
            assert_eq!(tensor.address(), produced.data.wrapping_add(byte_offset as usize));
            assert_eq!(
                (tensor.rank(), &tensor.to_vec::<i32>().unwrap()[..]),
                (shape.len(), expected)
            );
            let view = tensor.select(&[]).unwrap();
            drop(tensor);
            produced.assert_alive();
            drop(view);
            assert!(produced.deleted.try_recv().is_ok());
        }
    }
}

#[test]
fn null_serves_for_no_elements_no_axes_and_no_deleter() {
    let empty = Array { strides: Some(vec![7, 1]), byte_offset: 4, ..Array::new(0, &[0, 3]) };
    let empty = empty.versioned().0.into_tensor().unwrap();
    assert_eq!((empty.shape(), empty.read::<i32>().unwrap().len()), (&[0, 3][..], 0));
    let scalar = Array { shape: None, byte_offset: 4, ..Array::new(2, &[]) };
    assert_eq!(scalar.without_deleter().into_tensor().unwrap().to_scalar::<i32>().unwrap(), 1);
}

#[test]
fn what_no_tensor_can_be_is_refused_and_deleted_once() {
    let cases = [
        (Array { major: 2, ..flat(2) }, "DLPack 2"),
        (Array { ndim: -1, ..flat(2) }, "rank is negative"),
        (Array { shape: None, ..flat(2) }, "no shape"),
        (Array::new(2, &[-2]), "negative size"),
        (Array::new(2, &[1 << 40, 1 << 40]), "too large"),
        (Array::new(0, &[2]), "no memory"),
        (Array { strides: Some(vec![i64::MIN]), ..flat(2) }, "address space"),
        (Array { dtype: (2, 32, 4), ..flat(2) }, "no dtype"),
        (Array { dtype: (3, 64, 1), ..flat(2) }, "no dtype"),
        (Array { device: (8, 0), ..flat(2) }, "device type 8"),
        (Array { device: (abi::CUDA, -1), ..flat(2) }, "device -1"),
    ];
    for (array, why) in cases {
        let (managed, produced) = array.versioned();
        let error = managed.into_tensor().unwrap_err();
        assert!(error.code() == Code::InvalidArgument && error.message().contains(why), "{error}");
        produced.last_contents();
    }
}

#[test]
fn pinned_memory_is_the_hosts_and_host_memory_is_not_taken_for_a_gpus() {
    let pinned = Array { device: (abi::CUDA_HOST, 3), ..flat(2) }.versioned().0;
    assert_eq!(pinned.into_tensor().unwrap().to_vec::<i32>().unwrap(), [0, 1]);
    let (managed, produced) = Array { device: (abi::CUDA, 0), ..flat(2) }.versioned();
    assert!(managed.into_tensor().is_err());
    produced.last_contents();
}

#[test]
fn a_read_only_tensor_is_sent_but_never_written() {
    let [a, b] = workers();
    let tensor = Array { flags: abi::READ_ONLY, ..flat(2) }.versioned().0.into_tensor().unwrap();
    assert!(tensor.write::<i32>().is_err() && tensor.copy_from(&[7, 7]).is_err());
    assert!(b.recv("a", "x").out(&tensor).start().unwrap_err().message().contains("read-only"));
    a.send("b", "x", tensor).unwrap();
    let received = b.recv("a", "x").timeout(TIMEOUT).wait().unwrap().into_tensor().unwrap();
    assert_eq!(received.to_vec::<i32>().unwrap(), [0, 1]);
}

#[test]
fn the_padding_flag_and_pairs_tell_the_4_bit_floats_apart() {
    let import = |flags, lanes| {
        let array = Array { dtype: (17, 4, lanes), flags, ..Array::new(1, &[4]) };
        let tensor = array.versioned().0.into_tensor().unwrap();
        (tensor.dtype(), tensor.shape()[0])
    };
    assert_eq!(import(0, 1), (DType::PackedF4E2M1, 4));
    assert_eq!(import(0, 2), (DType::PackedF4E2M1, 8));
    assert_eq!(import(abi::IS_PADDED, 1), (DType::F4E2M1Fn, 4));
}

#[test]
fn the_deleter_waits_for_a_send_and_for_a_receive_that_nobody_holds() {
    let [a, b] = workers();
    for count in COUNTS {
        let (source, sent) = flat(count).versioned();
        let backwards =
            Array { strides: Some(vec![-1]), byte_offset: 4 * (count as u64 - 1), ..flat(count) };
        let (out, filled) = backwards.legacy();
        b.recv("a", "x").out(out.into_tensor().unwrap()).start().unwrap().detach();
        filled.assert_alive();
        drop(a.send("b", "x", source.into_tensor().unwrap()).unwrap());
        assert!(filled.last_contents().into_iter().eq((0..count as i32).rev()));
        sent.last_contents();
    }
}

#[test]
fn a_source_lives_until_it_is_taken_and_a_destination_until_its_receive_is_dropped() {
    let [a, b] = workers();
    let (source, sent) = flat(COUNTS[2]).versioned();
    drop(a.send("b", "x", source.into_tensor().unwrap()).unwrap());
    let (out, unfilled) = flat(2).versioned();
    let receive = b.recv("a", "other").out(out.into_tensor().unwrap()).start().unwrap();
    a.send("b", "after", Tensor::scalar(1).unwrap()).unwrap();
    b.recv("a", "after").timeout(TIMEOUT).wait().unwrap();
    sent.assert_alive();
    unfilled.assert_alive();
    drop(receive);
    assert_eq!(unfilled.last_contents(), [0, 1]);
    b.recv("a", "x").timeout(TIMEOUT).wait().unwrap();
    sent.last_contents();
}

#[test]
fn a_deleter_that_blocks_does_not_stop_its_worker() {
    let [a, b] = workers();
    for count in COUNTS {
        let (open, gate) = mpsc::channel();
        let (source, sent) = Array { gate: Some(gate), ..flat(count) }.versioned();
        // An eager send may let go of its source on the caller's thread.
        let sender = a.clone();
        let thread =
            std::thread::spawn(move || drop(sender.send("b", "x", source.into_tensor().unwrap())));
        b.recv("a", "x").timeout(TIMEOUT).wait().unwrap();
        // Nobody calls `a`, so its own threads have to see the first delivery end, and answer this.
        std::thread::sleep(std::time::Duration::from_millis(100));
        let error = b.fetch("a", "nothing").without_waiting().timeout(TIMEOUT).wait().unwrap_err();
        assert_eq!(error.code(), Code::NotFound, "{error}");
        sent.assert_alive();
        open.send(()).unwrap();
        sent.last_contents();
        thread.join().unwrap();
    }
}

#[test]
fn a_deleter_that_blocks_does_not_stop_a_caller_that_polls_the_link() {
    // So that the waiting caller is the one to see its delivery end.
    let spin = std::time::Duration::from_millis(300);
    let [a, b] = ["a", "b"]
        .map(|name| tensorlane::worker(name).settings(|it| it.spin = spin).start().unwrap());
    a.add_peer("b", b.address()).unwrap();
    for count in COUNTS.repeat(2) {
        let ((open, gate), (done, delivered)) = (mpsc::channel(), mpsc::channel());
        let (source, sent) = Array { gate: Some(gate), ..flat(count) }.versioned();
        let sender = a.clone();
        std::thread::spawn(move || {
            done.send(sender.send("b", "x", source.into_tensor().unwrap()).unwrap().wait())
        });
        b.recv("a", "x").timeout(TIMEOUT).wait().unwrap();
        delivered.recv_timeout(TIMEOUT).expect("the deleter holds up the caller").unwrap();
        sent.assert_alive();
        open.send(()).unwrap();
        sent.last_contents();
    }
}

#[test]
fn the_deleter_has_run_when_the_callers_own_drop_returns() {
    let (managed, produced) = flat(2).versioned();
    drop(managed.into_tensor().unwrap());
    assert_eq!(produced.deleted.try_recv(), Ok(vec![0, 1]));
}
