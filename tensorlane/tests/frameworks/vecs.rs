//! Receiving into vectors.

use tensorlane::{Bundle, Code, DType, Key, Receive, RecvOptions, Scalar, Tensor, bf16, block_on};

use crate::{COLUMNS, Edge, ROWS, TIMEOUT, numbers};

fn matrix(rows: usize) -> Tensor {
    Tensor::from_vec(&[rows, COLUMNS], numbers(rows * COLUMNS)).unwrap()
}

#[track_caller]
fn without_copy<T: Scalar>(tensor: Tensor) -> Vec<T> {
    let (name, address) = (format!("{tensor:?}"), tensor.address().cast_const());
    let elements = tensor.into_vec::<T>().unwrap();
    assert!(elements.is_empty() || elements.as_ptr().cast() == address, "{name} was copied");
    elements
}

#[test]
fn a_received_tensor_becomes_a_vector_with_no_copy_whichever_side_comes_first() {
    for edge in Edge::all() {
        for rows in ROWS {
            let received = edge.pass(matrix(rows), Receive::in_vecs);
            assert!(without_copy::<f32>(received) == numbers(rows * COLUMNS));

            let delivery = edge.send(matrix(rows));
            edge.flush();
            let received = edge.recv().in_vecs().wait().unwrap().into_tensor().unwrap();
            assert!(without_copy::<f32>(received) == numbers(rows * COLUMNS));
            delivery.wait().unwrap();
        }
    }
}

#[test]
fn a_worker_holds_nothing_of_a_tensor_once_its_transfer_has_ended() {
    for edge in Edge::all() {
        for rows in [3, 257, 1025] {
            let (mut source, mut out) = (matrix(rows), matrix(rows));
            for round in 0..200 {
                let receive =
                    if round % 2 == 0 { edge.recv().out(out) } else { edge.recv().in_vecs() };
                let (receive, delivery) = (receive.start().unwrap(), edge.send(&source));
                let received = without_copy::<f32>(receive.wait().unwrap().into_tensor().unwrap());
                delivery.wait().unwrap();
                out = Tensor::from_vec(&[rows, COLUMNS], received).unwrap();
                source = Tensor::from_vec(&[rows, COLUMNS], without_copy::<f32>(source)).unwrap();
            }
        }
    }
}

#[test]
fn the_value_of_a_dropped_receive_still_arrives_in_a_vector() {
    let edge = Edge::over("shm");
    for rows in ROWS {
        let (receive, delivery) = (edge.recv().start().unwrap(), edge.send(matrix(rows)));
        delivery.wait().unwrap();
        drop(receive);
        let received = edge.recv().in_vecs().wait().unwrap().into_tensor().unwrap();
        assert!(without_copy::<f32>(received) == numbers(rows * COLUMNS));
    }
}

#[test]
fn each_member_of_a_fetched_bundle_is_a_vector_of_its_own_type() {
    let edge = Edge::over("tcp");
    edge.flush();
    for count in [5, 100_000] {
        let members = [
            Tensor::from_vec(&[count], vec![7i64; count]).unwrap(),
            Tensor::from_vec(&[count], vec![bf16::ONE; count]).unwrap(),
            Tensor::from_vec(&[count], vec![9u8; count]).unwrap().bitcast(DType::Bool).unwrap(),
        ];
        let name = format!("state of {count}");
        let _publication = edge.sender.publish(&name, Bundle::list(members)).unwrap();
        let fetch = edge.receiver.fetch("sender", &name).in_vecs().timeout(TIMEOUT);
        let members = fetch.wait().unwrap().into_bundle().unwrap().into_members();
        let mut tensors = members.into_iter().map(|it| it.into_tensor().unwrap());
        assert!(without_copy::<i64>(tensors.next().unwrap()) == vec![7; count]);
        assert!(without_copy::<bf16>(tensors.next().unwrap()) == vec![bf16::ONE; count]);
        let mask = Tensor::from_vec(&[count], without_copy::<bool>(tensors.next().unwrap()));
        assert!(mask.unwrap().to_vec::<u8>().unwrap() == vec![1; count]);
    }
}

#[test]
fn a_rendezvous_receives_in_vectors_too() {
    let edge = Edge::over("shm");
    edge.send(matrix(300));
    let (key, options) = (Key::between("sender", "receiver", "x").unwrap(), RecvOptions::new());
    let received = edge.receiver.rendezvous(0).recv_with(&key, options.in_vecs().timeout(TIMEOUT));
    let received = block_on(received).unwrap().into_tensor().unwrap();
    assert!(without_copy::<f32>(received) == numbers(300 * COLUMNS));
}

#[test]
fn vectors_exclude_every_other_place_for_the_result() {
    let edge = Edge::over("shm");
    for receive in [edge.recv().mapped(), edge.recv().out(matrix(1))] {
        let error = receive.in_vecs().start().unwrap_err();
        assert_eq!(error.code(), Code::InvalidArgument);
        assert!(error.message().contains("in_vecs"), "{error}");
    }
}
