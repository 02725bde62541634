use std::{io::Read, net::TcpStream};

use transport_core::{DType, Region, Tensor};

use super::*;
use crate::{settings, ucp::Library};

/// Two workers that have found each other, and have nothing left to say.
fn pair(transport: &str, role: Role) -> [Worker; 2] {
    let mut options = settings::essentials();
    options.extend([(&["TLS"][..], transport.into()), (&["NET_DEVICES"][..], "lo".into())]);
    // With segments of this size, which is UCX's own, it would send large frames without a copy.
    options.push((&["TX_SEG_SIZE", "TCP_TX_SEG_SIZE"], "8K".into()));
    let context = Context::new(Library::get().unwrap(), [&settings::defaults(), &options]);
    let context = Arc::new(context.unwrap());
    let [(mut a, at_a), (mut b, at_b)] =
        [(); 2].map(|()| Worker::new(context.clone(), role).unwrap());
    a.connect(&at_b).and_then(|_| b.connect(&at_a)).unwrap();
    let mut pair = [a, b];
    for worker in &mut pair {
        send_a_little(worker, role);
    }
    until(|| {
        let worked = pair.each_mut().map(Worker::progress);
        for worker in &mut pair {
            worker.next_offer().into_iter().for_each(|offer| worker.decline(offer));
            worker.received().read(&mut [0; 8]);
            worker.reap(|_, outcome| outcome.unwrap());
        }
        worked == [false; 2] && pair.iter_mut().all(|it| it.events().has_received && !it.is_busy())
    });
    pair
}

fn send_a_little(worker: &mut Worker, role: Role) {
    match role {
        Role::Frames => _ = worker.send_frames(0, b"frames").unwrap(),
        Role::Bulk => worker.send_piece(0, vec![0], Memory::packed(&zeros(64)).unwrap()).unwrap(),
    }
}

fn zeros(len: usize) -> Region {
    Region::destination(Tensor::zeros(DType::U8, &[len]).unwrap()).unwrap()
}

fn until(mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(20));
    }
}

/// Fills the socket of `worker`, whose peer does not read, and then has its next write fail.
fn break_connection(mut worker: Worker) {
    while worker.progress() {}
    worker.reap(|_, outcome| outcome.unwrap());
    assert!(worker.is_busy());
    sockets::stop_sending(worker.epoll().unwrap());
    until(|| !worker.progress() && worker.check().is_err());
}

#[test]
fn a_message_for_the_other_role_breaks_a_worker_and_is_not_kept() {
    for (role, other) in [(Role::Frames, Role::Bulk), (Role::Bulk, Role::Frames)] {
        let [mut a, mut b] = pair("posix", role);
        send_a_little(&mut a, other);
        until(|| !(a.progress() | b.progress()) && b.check().is_err());
        assert!(b.check().unwrap_err().message().contains("the wrong worker"));
        assert!(b.next_offer().is_none() && b.received().len() == 0);
    }
}

#[test]
fn closing_ends_a_tcp_connection_without_a_last_packet_and_leaves_others_alone() {
    let ([a, mut b], [mut c, mut d]) = (pair("tcp", Role::Frames), pair("tcp", Role::Frames));
    let [socket] = Vec::from_iter(sockets::connections(b.epoll().unwrap()))[..] else { panic!() };
    // SAFETY: `b` keeps it open.
    let socket = unsafe { BorrowedFd::borrow_raw(socket) }.try_clone_to_owned().unwrap();
    let (mut socket, mut last) = (TcpStream::from(socket), Vec::new());
    drop(a);
    until(|| socket.read_to_end(&mut last).is_ok());
    assert_eq!(last, []);
    until(|| !b.progress() && b.check().is_err());

    c.send_frames(1, b"more").unwrap();
    until(|| !(c.progress() | d.progress()) && d.received().len() == b"more".len());
}

#[test]
fn a_tcp_connection_that_breaks_under_frames_fails_the_worker() {
    let [mut a, _b] = pair("tcp", Role::Frames);
    for number in 1..=1024 {
        a.send_frames(number, &[0; 60 << 10]).unwrap();
    }
    break_connection(a);
}

#[test]
fn a_tcp_connection_that_breaks_under_a_piece_fails_the_worker() {
    let ([mut a, mut b], region) = (pair("tcp", Role::Bulk), zeros(64 << 20));
    let direct = Memory::source(&region, None, true).unwrap().unwrap();
    let packed = || Memory::packed(&region).unwrap();
    a.send_piece(1, vec![0], direct).or_else(|_| a.send_piece(1, vec![0], packed())).unwrap();
    until(|| !(a.progress() | b.progress()) && !b.events().offers.is_empty());
    let offer = b.next_offer().unwrap();
    b.accept(offer, 1, Memory::packed(&zeros(region.len())).unwrap()).unwrap();
    until(|| a.progress());
    break_connection(a);
}
