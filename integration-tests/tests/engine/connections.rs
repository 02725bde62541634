//! The handshake, addresses, encryption, and links that break under a live peer.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    time::Duration,
};

use integration_tests::{
    data::{assert_pattern, await_unclaimed, bytes, eventually},
    relay::Relay,
};
use tensorlane::{Builder, Bundle, Code, Error, Result, Tensor, Value, Worker, block_on, worker};

const SECRET: &str = "sixteen or more bytes";

/// Sends one value from a new worker `a` to `b`.
fn deliver(a: Builder, b: &Worker, address: &str) -> Result<()> {
    let a = a.start()?;
    a.add_peer(b.name(), address)?;
    let receive = b.recv_any("k").start()?;
    a.send(b.name(), "k", bytes(200_000, 1))?.wait()?;
    receive.wait().map(|(_, value)| assert_pattern(value, 200_000, 1))
}

#[track_caller]
fn assert_error(error: &Error, code: Code, cause: &str) {
    assert!(error.code() == code && error.to_string().contains(cause), "{error}");
}

fn free_address() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}

#[test]
fn only_a_worker_with_the_same_secret_gets_in_and_the_secret_is_never_sent() {
    let b = worker("b").secret(SECRET).start().unwrap();
    let relay = Relay::start(b.address());
    let wrong = deliver(worker("a").secret("another long secret"), &b, &relay.address());
    assert_error(&wrong.unwrap_err(), Code::Unauthenticated, "different secrets");
    assert_error(
        &deliver(worker("a"), &b, &relay.address()).unwrap_err(),
        Code::Unauthenticated,
        "has none",
    );
    assert!(b.peers().is_empty());
    deliver(worker("a").secret(SECRET).transports(["tcp"]), &b, &relay.address()).unwrap();
    assert!(relay.bytes() > 200_000 && !relay.saw(SECRET.as_bytes()));

    // The proof is mutual: a listener without the secret gets nothing from a dialler that has one.
    let open = worker("b").start().unwrap();
    assert_error(
        &deliver(worker("a").secret(SECRET), &open, open.address()).unwrap_err(),
        Code::Unauthenticated,
        "has none",
    );
}

#[test]
fn listening_beyond_loopback_needs_a_secret() {
    assert!(worker("a").start().unwrap().address().starts_with("127.0.0.1:"));
    for address in ["0.0.0.0:0", "[::]:0"] {
        assert_error(
            &worker("a").listen(address).start().unwrap_err(),
            Code::InvalidArgument,
            "secret",
        );
    }
    assert_error(
        &worker("a").secret("fifteen bytes..").start().unwrap_err(),
        Code::InvalidArgument,
        "16",
    );
}

#[test]
fn a_port_in_use_and_a_malformed_address_are_named() {
    let a = worker("a").start().unwrap();
    assert_error(
        &worker("b").listen(a.address()).start().unwrap_err(),
        Code::AlreadyExists,
        a.address(),
    );
    assert_error(&a.add_peer("b", "::1:80").unwrap_err(), Code::InvalidArgument, "brackets");
    block_on(a.close(None)).unwrap();
    worker("b").listen(a.address()).start().unwrap();
}

#[test]
fn host_names_and_an_advertised_address_work() {
    for transport in ["tcp", "quic"] {
        let b = worker("b").listen("localhost:0").start().unwrap();
        let by_name = format!("localhost:{}", b.address().rsplit(':').next().unwrap());
        deliver(worker("a").transports([transport]), &b, &by_name).unwrap();
    }
    assert_eq!(worker("b").advertise("b.example:7").start().unwrap().address(), "b.example:7");
}

#[test]
fn an_older_or_newer_protocol_is_refused_with_both_versions() {
    const OURS: &[u8; 16] = b"tensorlane\x06\0\x06\0\0\0";
    for version in [1, 2, 3, 4, 5, 7] {
        let theirs = [&b"tensorlane"[..], &[version, 0, version, 0, 0, 0]].concat();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (a, address) = (worker("a").start().unwrap(), listener.local_addr().unwrap());
        a.add_peer("b", &address.to_string()).unwrap();
        let delivery = a.send("b", "k", Value::Dead).unwrap();
        let (mut stream, mut preamble) = (listener.accept().unwrap().0, [0; 16]);
        stream.read_exact(&mut preamble).unwrap();
        assert_eq!(&preamble, OURS);
        stream.write_all(&theirs).unwrap();
        let both = format!("wire protocol {version}, and this worker speaks wire protocol 6");
        assert_error(&delivery.wait().unwrap_err(), Code::FailedPrecondition, &both);

        // One that dials in is told our version, and nothing more.
        let (mut stream, mut answer) = (TcpStream::connect(a.address()).unwrap(), Vec::new());
        stream.write_all(&theirs).unwrap();
        stream.read_to_end(&mut answer).unwrap();
        assert_eq!(answer, OURS);
    }
}

#[test]
fn strangers_on_the_port_get_nothing_and_disturb_nobody() {
    let b = worker("b").secret(SECRET).start().unwrap();
    let _silent = TcpStream::connect(b.address()).unwrap();
    let forged_join = [&b"tensorlane\x01\0\x01\0\x01\0"[..], &[7; 32]].concat();
    for nonsense in [&b"GET / HTTP/1.1\r\n"[..], &forged_join] {
        let (mut stream, mut answer) = (TcpStream::connect(b.address()).unwrap(), Vec::new());
        stream.write_all(nonsense).unwrap();
        stream.read_to_end(&mut answer).unwrap();
        assert_eq!(answer, b"");
    }
    deliver(worker("a").secret(SECRET), &b, b.address()).unwrap();
}

#[test]
fn a_crowd_of_silent_strangers_keeps_no_peer_out() {
    // Each stranger would get a minute to prove itself.
    let b = worker("b").settings(|it| it.silence_limit = Duration::from_secs(120)).start().unwrap();
    let _crowd = [(); 300].map(|()| TcpStream::connect(b.address()).unwrap());
    deliver(worker("a"), &b, b.address()).unwrap();
}

#[test]
fn a_worker_with_another_name_is_not_taken_for_the_peer() {
    let (a, c) = (worker("a").start().unwrap(), worker("c").start().unwrap());
    a.add_peer("b", c.address()).unwrap();
    assert_error(
        &a.send("b", "k", Value::Dead).unwrap().wait().unwrap_err(),
        Code::FailedPrecondition,
        "is c, not b",
    );
}

#[test]
fn a_peer_that_is_not_up_yet_is_awaited_for_the_connect_limit() {
    let (a, address) = (worker("a").start().unwrap(), free_address());
    a.add_peer("b", &address).unwrap();
    let mut delivery = a.send("b", "k", bytes(8, 1)).unwrap();
    // Longer than a peer that had been up would get.
    assert!(delivery.wait_for(Duration::from_millis(1200)).is_none());
    assert_pattern(
        worker("b").listen(&address).start().unwrap().recv("a", "k").wait().unwrap(),
        8,
        1,
    );

    let a =
        worker("a").settings(|it| it.connect_limit = Duration::from_millis(200)).start().unwrap();
    a.add_peer("b", &free_address()).unwrap();
    assert_error(&a.recv("b", "k").wait().unwrap_err(), Code::Unavailable, "refused");
    assert_error(&a.recv("nobody", "k").wait().unwrap_err(), Code::Unavailable, "add_peer");
}

#[test]
fn a_lost_peer_is_awaited_again_once_it_has_been_added_again() {
    let [a, b] = ["a", "b"].map(|name| worker(name).start().unwrap());
    let address = b.address().to_owned();
    a.add_peer("b", &address).unwrap();
    a.send("b", "k", bytes(8, 1)).unwrap();
    b.recv("a", "k").wait().unwrap();
    block_on(b.close(None)).unwrap();
    assert_eq!(a.recv("b", "k").wait().unwrap_err().code(), Code::Unavailable);

    a.add_peer("b", &address).unwrap();
    let mut delivery = a.send("b", "k", bytes(8, 2)).unwrap();
    assert!(delivery.wait_for(Duration::from_millis(1200)).is_none());
    let b = worker("b").listen(&address).start().unwrap();
    assert_pattern(b.recv("a", "k").wait().unwrap(), 8, 2);
}

#[test]
fn workers_that_dial_each_other_at_once_agree_on_one_session() {
    for _ in 0..20 {
        let pair = ["a", "b"].map(|name| worker(name).start().unwrap());
        let ends = [(&pair[0], &pair[1]), (&pair[1], &pair[0])];
        let deliveries =
            ends.map(|(from, to)| from.send(to.name(), "k", bytes(100_000, 1)).unwrap());
        ends.iter().for_each(|(from, to)| from.add_peer(to.name(), to.address()).unwrap());
        ends.iter().for_each(|(to, from)| {
            assert_pattern(to.recv(from.name(), "k").wait().unwrap(), 100_000, 1)
        });
        deliveries.into_iter().for_each(|delivery| delivery.wait().unwrap());
    }
}

#[test]
fn peers_can_be_listed_replaced_and_removed() {
    let [a, old, new] = ["a", "b", "b"].map(|name| worker(name).start().unwrap());
    assert_eq!(block_on(a.connect(old.address())).unwrap(), *old.name());
    eventually(|| old.peers() == [a.name().clone()]);
    a.add_peer("b", new.address()).unwrap();
    a.send("b", "k", bytes(8, 1)).unwrap();
    assert_pattern(new.recv("a", "k").wait().unwrap(), 8, 1);

    let (waiting, theirs) =
        (a.recv("b", "k").start().unwrap(), new.send("a", "unclaimed", Value::Dead).unwrap());
    await_unclaimed(&a, 1);
    block_on(old.close(None)).unwrap();
    a.remove_peer("b").unwrap();
    assert_error(&waiting.wait().unwrap_err(), Code::Unavailable, "removed");
    assert_error(&theirs.wait().unwrap_err(), Code::Unavailable, "removed");
    assert!(a.peers().is_empty() && a.pending().is_empty());
    assert_eq!(a.remove_peer("b").unwrap_err().code(), Code::NotFound);
}

#[test]
fn with_encrypt_no_name_or_tensor_byte_crosses_in_the_clear() {
    const MARKERS: [&str; 5] =
        ["edge-MARKER", "member-MARKER", "metadata-MARKER", "small-MARKER", "large-MARKER"];
    for (transport, encrypt) in [("tcp", false), ("tcp", true), ("quic", true)] {
        // One side asking is enough.
        let b = worker("receiver-MARKER").secret(SECRET).encrypt(encrypt).start().unwrap();
        let (a, relay) = (
            worker("a").secret(SECRET).transports([transport]).start().unwrap(),
            Relay::start(b.address()),
        );
        a.add_peer(b.name(), &relay.address()).unwrap();
        for content in [MARKERS[3].repeat(2), MARKERS[4].repeat(100_000)] {
            let tensor = Tensor::from_vec(&[content.len()], content.into_bytes()).unwrap();
            let value =
                Bundle::map([(MARKERS[1], tensor)]).unwrap().with_metadata([("key", MARKERS[2])]);
            a.send(b.name(), MARKERS[0], value.clone()).unwrap();
            integration_tests::data::assert_same(b.recv("a", MARKERS[0]).wait().unwrap(), value);
        }
        assert!(relay.bytes() > 1_200_000, "{transport} went around the relay");
        assert_eq!(
            MARKERS.map(|marker| relay.saw(marker.as_bytes())),
            [!encrypt; 5],
            "{transport}"
        );
        assert!(!relay.saw(b"receiver-MARKER"));
    }
}

#[test]
fn values_arrive_once_and_in_order_while_connections_are_cut() {
    let len = |number: u64| if number.is_multiple_of(4) { 1 << 20 } else { 100 };
    // The handshake's connection, the frames', a lane, and all of them.
    for victim in [Some(0), Some(1), Some(2), None] {
        let [a, b] = ["a", "b"].map(|name| worker(name).transports(["tcp"]).start().unwrap());
        let relays = [Relay::start(b.address()), Relay::start(a.address())];
        a.add_peer("b", &relays[0].address()).unwrap();
        let deliveries: Vec<_> =
            (0..64).map(|number| a.send("b", "k", bytes(len(number), number)).unwrap()).collect();
        await_unclaimed(&b, 64);
        b.add_peer("a", &relays[1].address()).unwrap();
        for number in 0..64 {
            let before = relays[0].bytes() + relays[1].bytes();
            let receive = b.recv("a", "k").start().unwrap();
            if number % 8 == 0 {
                eventually(|| relays[0].bytes() + relays[1].bytes() > before + 1000);
                relays.iter().for_each(|relay| {
                    relay.cut(|connection| victim.is_none_or(|it| it == connection))
                });
            }
            assert_pattern(receive.wait().unwrap(), len(number), number);
        }
        deliveries.into_iter().for_each(|delivery| delivery.wait().unwrap());
        assert!(b.pending().is_empty());
    }
}
