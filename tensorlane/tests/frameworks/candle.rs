//! The feature `candle`.

use std::{
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    thread,
    time::Duration,
};

use candle_core::{CpuStorage, DType as Theirs, Device::Cpu, InplaceOp1, Layout, Storage, Var};
use tensorlane::{
    CANDLE_DTYPES, CandleExt, Code, DType, Receive, Tensor,
    weights::{Publisher, State, Subscriber},
};

use crate::{COLUMNS, Edge, ROWS, TIMEOUT, numbers};

type Candle = candle_core::Tensor;

fn matrix(rows: usize, columns: usize) -> Candle {
    Candle::from_vec(numbers(rows * columns), (rows, columns), &Cpu).unwrap()
}

/// Tensors of one shape: row-major, transposed, and narrowed along each axis.
fn layouts(rows: usize) -> [Candle; 4] {
    [
        matrix(rows, COLUMNS),
        matrix(COLUMNS, rows).t().unwrap(),
        matrix(rows + 3, COLUMNS).narrow(0, 2, rows).unwrap(),
        matrix(rows, COLUMNS + 5).narrow(1, 3, COLUMNS).unwrap(),
    ]
}

fn first_of(tensor: &Candle) -> *mut u8 {
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else { unreachable!() };
    storage
        .as_slice::<f32>()
        .unwrap()
        .as_ptr()
        .wrapping_add(layout.start_offset())
        .cast_mut()
        .cast()
}

fn rows_of(tensor: &Candle) -> Vec<Vec<f32>> {
    if tensor.elem_count() == 0 { Vec::new() } else { tensor.to_vec2().unwrap() }
}

/// Starts `work` on another thread, and checks that it waits. The result tells when it has ended.
fn blocked<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Receiver<T> {
    let (done, result) = mpsc::channel();
    thread::spawn(move || done.send(work()));
    let early = result.recv_timeout(Duration::from_millis(200));
    assert!(matches!(early, Err(RecvTimeoutError::Timeout)), "it did not wait");
    result
}

#[test]
fn a_tensor_of_any_layout_leaves_and_arrives_with_no_copy() {
    for edge in Edge::all() {
        for rows in ROWS.into_iter().take(6) {
            let broadcast = matrix(1, COLUMNS).broadcast_as((rows, COLUMNS)).unwrap();
            for sent in layouts(rows).into_iter().chain([broadcast]) {
                let tensor = Tensor::from_candle(&sent).unwrap();
                assert!(rows == 0 || tensor.address() == first_of(&sent));
                let received = edge.pass(tensor, Receive::in_vecs);
                let (address, received) = (received.address(), received.into_candle().unwrap());
                assert!(rows == 0 || first_of(&received) == address);
                assert!(received.dims() == sent.dims() && rows_of(&received) == rows_of(&sent));
            }
        }
    }
}

#[test]
fn every_dtype_of_candle_keeps_its_bytes() {
    let dtypes = [
        (Theirs::U8, "uint8"),
        (Theirs::U32, "uint32"),
        (Theirs::I16, "int16"),
        (Theirs::I32, "int32"),
        (Theirs::I64, "int64"),
        (Theirs::BF16, "bfloat16"),
        (Theirs::F16, "float16"),
        (Theirs::F32, "float32"),
        (Theirs::F64, "float64"),
        (Theirs::F8E4M3, "float8_e4m3fn"),
        (Theirs::F8E8M0, "float8_e8m0fnu"),
        (Theirs::F6E2M3, "packed_float6_e2m3fn"),
        (Theirs::F6E3M2, "packed_float6_e3m2fn"),
        (Theirs::F4, "packed_float4_e2m1fn"),
    ];
    assert_eq!(CANDLE_DTYPES.len(), dtypes.len());
    let edge = Edge::over("tcp");
    for (theirs, name) in dtypes {
        let ours: DType = name.parse().unwrap();
        let bytes = Vec::from_iter(1..=ours.size_of(&[3, 4]).unwrap() as u8);
        let sent = Candle::from_raw_buffer(&bytes, theirs, &[3, 4], &Cpu).unwrap();
        let tensor = Tensor::from_candle(&sent.narrow(0, 1, 2).unwrap()).unwrap();
        let received = edge.pass(tensor, |it| it.in_vecs().only(CANDLE_DTYPES, 2));
        assert_eq!(received.dtype(), ours);
        let (address, received) = (received.address(), received.into_candle().unwrap());
        assert_eq!((received.dtype(), received.dims()), (theirs, &[2, 4][..]));
        let again = Tensor::from_candle(&received).unwrap();
        assert_eq!(again.address(), address, "{name}");
        assert_eq!(again.to_vec::<u8>().unwrap(), bytes[bytes.len() / 3..], "{name}");
    }
}

#[test]
fn a_receive_fills_a_tensor_of_any_layout_in_place() {
    for edge in Edge::all() {
        for rows in ROWS.into_iter().take(6) {
            let sent = matrix(rows, COLUMNS).affine(-1.0, -1.0).unwrap();
            for out in layouts(rows) {
                let tensor = Tensor::from_candle(&sent).unwrap();
                edge.pass(tensor, |it| it.out(Tensor::from_candle_mut(&out).unwrap()));
                assert!(rows_of(&out) == rows_of(&sent));
            }
        }
    }
}

#[test]
fn a_receive_into_part_of_a_variable_leaves_the_rest() {
    let cache = Var::from_tensor(&matrix(2, 3)).unwrap();
    let out = Tensor::from_candle_mut(&cache.narrow(1, 1, 1).unwrap()).unwrap();
    Edge::over("shm").pass(Tensor::from_vec(&[2, 1], vec![8f32, 9.0]).unwrap(), |it| it.out(out));
    assert_eq!(rows_of(&cache), [[0.0, 8.0, 2.0], [3.0, 9.0, 5.0]]);
}

/// Frees the storage's vector, which safe code may do.
struct Replace;

impl InplaceOp1 for Replace {
    fn name(&self) -> &'static str {
        "replace"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> candle_core::Result<()> {
        *storage = CpuStorage::F32(vec![0.0; layout.shape().elem_count()]);
        Ok(())
    }
}

#[test]
fn an_op_in_place_waits_for_a_pending_send_and_an_op_that_reads_does_not() {
    let writes: [fn(&Var) -> candle_core::Result<()>; 3] = [
        |var| var.set(&var.zeros_like()?),
        |var| var.slice_set(&var.zeros_like()?, 0, 0),
        |var| var.inplace_op1(&Replace),
    ];
    let edge = Edge::over("shm");
    for write in writes {
        let var = Var::from_tensor(&matrix(2000, COLUMNS)).unwrap();
        drop(edge.send(Tensor::from_candle(&var).unwrap()));
        assert_eq!(var.get(0).unwrap().sum_all().unwrap().to_scalar::<f32>().unwrap(), 2016.0);
        let written = blocked(move || write(&var).and_then(|()| var.max_all()?.to_scalar::<f32>()));
        let received = edge.recv().wait().unwrap().into_tensor().unwrap();
        assert!(received.to_vec::<f32>().unwrap() == numbers(2000 * COLUMNS));
        assert_eq!(written.recv_timeout(TIMEOUT).unwrap().unwrap(), 0.0);
    }
}

#[test]
fn any_op_waits_for_a_receive_until_that_has_ended_or_is_dropped() {
    let (edge, out) = (Edge::over("tcp"), matrix(1, 2));
    let post = || edge.recv().out(Tensor::from_candle_mut(&out).unwrap()).start().unwrap();
    let read = |out: Candle| blocked(move || out.flatten_all()?.to_vec1::<f32>());

    let (receive, before) = (post(), read(out.clone()));
    drop(receive);
    assert_eq!(before.recv_timeout(TIMEOUT).unwrap().unwrap(), [0.0, 1.0]);

    let (receive, after) = (post(), read(out.clone()));
    edge.send(Tensor::from_vec(&[1, 2], vec![8f32, 9.0]).unwrap());
    receive.wait().unwrap();
    assert_eq!(after.recv_timeout(TIMEOUT).unwrap().unwrap(), [8.0, 9.0]);
}

#[test]
fn a_tensor_that_is_lent_for_reading_is_never_written() {
    let theirs = matrix(2, 2);
    let lent = Tensor::from_candle(&theirs).unwrap();
    assert_eq!(lent.copy_from(&[0f32; 4]).unwrap_err().code(), Code::InvalidArgument);
    assert_eq!(Tensor::from_candle_mut(&theirs).unwrap_err().code(), Code::FailedPrecondition);
    let copy = lent.into_candle().unwrap();
    assert!(first_of(&copy) != first_of(&theirs) && rows_of(&copy) == rows_of(&theirs));
    Tensor::from_candle_mut(&theirs).unwrap();
}

#[test]
fn converting_a_storage_that_is_lent_for_writing_fails_and_does_not_hang() {
    let cache = matrix(2, 2);
    let keys = Tensor::from_candle_mut(&cache.get(0).unwrap()).unwrap();
    let values = cache.get(1).unwrap();
    for converted in [Tensor::from_candle_mut(&values), Tensor::from_candle(&values)] {
        assert_eq!(converted.unwrap_err().code(), Code::FailedPrecondition);
    }
    Tensor::from_candle_mut(&matrix(2, 2)).unwrap();
    drop(keys);
    Tensor::from_candle_mut(&values).unwrap();
}

#[test]
fn weights_go_from_variables_to_variables_and_both_are_then_unlocked() {
    let Edge { sender, receiver } = Edge::over("shm");
    receiver.add_peer("sender", sender.address()).unwrap();
    let publisher = Publisher::new(&sender, "policy", "sender", Default::default()).unwrap();
    let reader = Subscriber::new(&receiver, "policy", "sender", Default::default()).unwrap();
    let trained = Var::from_tensor(&matrix(300, COLUMNS)).unwrap();
    let served = Var::zeros((300, COLUMNS), Theirs::F32, &Cpu).unwrap();
    let tied = |tensor: Tensor| State::from_iter([("embedding", &tensor), ("head", &tensor)]);

    publisher.publish(tied(Tensor::from_candle(&trained).unwrap()), 1).wait().unwrap();
    Tensor::from_candle_mut(&trained).unwrap().write::<f32>().unwrap().fill(0.0);
    let out = tied(Tensor::from_candle_mut(&served).unwrap());
    reader.update(out, Some(1), Some(TIMEOUT)).wait().unwrap();
    reader.release(None).wait().unwrap();
    let served = Tensor::from_candle(&served).unwrap();
    assert!(served.to_vec::<f32>().unwrap() == numbers(300 * COLUMNS));
}

#[test]
fn what_either_side_cannot_hold_is_an_error() {
    let mask = Tensor::from_vec(&[2], vec![true, false]).unwrap();
    assert!(mask.clone().into_candle().unwrap_err().message().contains("candle has no bool"));
    assert_eq!(
        mask.bitcast(DType::U8).unwrap().into_candle().unwrap().to_vec1::<u8>().unwrap(),
        [1, 0]
    );
    assert!(Tensor::zeros(DType::F32, &[0, 1 << 62, 1 << 62]).unwrap().into_candle().is_err());

    let short = Candle::from_raw_buffer(&[0; 3], Theirs::F8E8M0, &[4], &Cpu).unwrap();
    for error in
        [Tensor::from_candle(&short).unwrap_err(), Tensor::from_candle_mut(&short).unwrap_err()]
    {
        assert!(error.message().contains("outside its storage"), "{error}");
    }
    let packed = Candle::from_raw_buffer(&[0; 2], Theirs::F4, &[4], &Cpu).unwrap();
    assert!(Tensor::from_candle(&packed.narrow(0, 1, 2).unwrap()).is_err());
}
