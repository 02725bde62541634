//! A worker that outlives many clients: what they leave behind, and what one can do to the others.

use std::time::Duration;

use integration_tests::data::{assert_pattern, await_unclaimed, blank, bytes, eventually};
use tensorlane::{Bundle, Code, Error, Result, Settings, Value, Worker, block_on, worker};

const LARGE: usize = 1 << 20;

fn server(settings: fn(&mut Settings)) -> Worker {
    worker("server").settings(settings).start().unwrap()
}

fn client(name: &str, server: &Worker) -> Worker {
    let client = worker(name).settings(|it| it.bulk_threads = 1).start().unwrap();
    client.add_peer("server", server.address()).unwrap();
    client
}

/// Returns once the server has seen all that `client` has sent so far.
fn sync(client: &Worker, server: &Worker) {
    let receive = server.recv(client.name(), "sync").start().unwrap();
    client.send("server", "sync", Value::Dead).unwrap().wait().unwrap();
    receive.wait().unwrap();
}

/// Has a new client send values of these sizes on `k`, and close with no linger.
fn visit(name: &str, server: &Worker, lens: &[usize]) {
    let client = client(name, server);
    (0..)
        .zip(lens)
        .for_each(|(seed, len)| drop(client.send("server", "k", bytes(*len, seed)).unwrap()));
    sync(&client, server);
    let _ = block_on(client.close(Some(Duration::ZERO)));
    eventually(|| !server.peers().contains(client.name()));
}

#[track_caller]
fn assert_lost<T: std::fmt::Debug>(result: Result<T>, peer: &str) {
    let error = result.unwrap_err();
    assert!(
        error.code() == Code::Unavailable && error.peer().unwrap().to_string() == peer,
        "{error}"
    );
}

#[test]
fn the_receive_for_each_lost_value_fails_and_those_that_arrived_keep_their_places() {
    // The window has room for one value of 60,000 bytes, so the second waits at its sender.
    let server = server(|it| it.eager_window = 100_000);
    let lens = [60_000, LARGE, 8, 60_000, LARGE, 8, LARGE];
    for any in [false, true] {
        visit("c", &server, &lens);
        let start = || match any {
            true => server.recv_any("k").wait().map(|(_, value)| value),
            false => server.recv("c", "k").wait(),
        };
        for (seed, len) in (0..).zip(&lens[..6]) {
            // A receive that is dropped does not use up the news.
            drop(server.recv("c", "k").start().unwrap());
            match seed {
                0 | 2 | 5 => assert_pattern(start().unwrap(), *len, seed),
                _ => assert_lost(start(), "c"),
            }
        }
        // Nothing follows the last, so it is no news to a receive from any peer.
        let waited = server.recv_any("k").timeout(Duration::from_millis(50)).wait();
        assert_eq!(waited.unwrap_err().code(), Code::DeadlineExceeded);
        assert_lost(server.recv("c", "k").timeout(Duration::ZERO).wait(), "c");
        assert!(server.pending().is_empty());
    }
}

#[test]
fn a_value_that_its_sender_takes_back_leaves_no_gap() {
    let server = server(|_| {});
    let client = client("c", &server);
    let cancelled = client.send("server", "k", bytes(LARGE, 1)).unwrap();
    await_unclaimed(&server, 1);
    cancelled.cancel();
    client.send("server", "k", bytes(8, 2)).unwrap();
    sync(&client, &server);
    assert_pattern(server.recv("c", "k").wait().unwrap(), 8, 2);
}

#[test]
fn a_peer_that_has_gone_can_be_removed_with_its_values_its_gaps_and_its_row() {
    let server = server(|_| {});
    visit("c", &server, &[LARGE, 8]);
    assert_eq!((server.stats().len(), server.pending().len()), (1, 1));
    server.remove_peer("c").unwrap();
    assert!(server.stats().is_empty() && server.pending().is_empty());
    assert_eq!(server.remove_peer("c").unwrap_err().code(), Code::NotFound);
    visit("c", &server, &[16]);
    assert_pattern(server.recv("c", "k").wait().unwrap(), 16, 0);
}

#[test]
fn the_values_of_peers_that_have_gone_make_way_for_new_ones_and_not_in_silence() {
    let server = server(|it| it.max_unclaimed_bytes = 200_000);
    (1..=5).for_each(|number| visit(&format!("c:{number}"), &server, &[60_000]));
    assert_eq!(server.pending().len(), 3);
    for number in 1..=5 {
        let name = format!("c:{number}");
        match server.recv(&name, "k").timeout(Duration::ZERO).wait() {
            Ok(value) if number > 2 => assert_pattern(value, 60_000, 0),
            lost => assert!(
                number <= 2 && lost.unwrap_err().to_string().contains("max_unclaimed_bytes")
            ),
        }
    }
}

#[test]
fn a_value_that_does_not_fit_fails_one_receive_from_any_peer_and_holds_up_no_other() {
    for with_out in [false, true] {
        let server = server(|it| it.max_receive_bytes = 1000);
        let (big, small) = (client("big", &server), client("small", &server));
        let start = || {
            let receive = server.recv_any("k");
            if with_out { receive.out(blank(8)) } else { receive }.start().unwrap()
        };
        drop([(); 2].map(|()| big.send("server", "k", bytes(LARGE, 1)).unwrap()));
        assert_eq!(start().wait().unwrap_err().peer(), Some(big.name()));
        for seed in 0..3 {
            let receive = start();
            small.send("server", "k", bytes(8, seed)).unwrap();
            assert_pattern(receive.wait().unwrap().1, 8, seed);
        }
        // Both are still there for a receive that they fit, even behind one that they do not.
        let _waiting = start();
        assert_pattern(server.recv_any("k").out(blank(LARGE)).wait().unwrap().1, LARGE, 1);
        assert_pattern(server.recv("big", "k").out(blank(LARGE)).wait().unwrap(), LARGE, 1);
    }
}

#[test]
fn metadata_names_and_dimensions_take_credit_and_count_as_unclaimed_memory() {
    let text = |number: usize| format!("{number:0100}");
    let values: [Value; 3] = [
        Bundle::list([Value::Dead; 0])
            .with_metadata((0..1000).map(|at| (at.to_string(), "1")))
            .into(),
        Bundle::list([Value::Dead; 0]).with_metadata([("k", "v".repeat(150_000))]).into(),
        Bundle::map((0..600).map(|at| (text(at), Value::Dead))).unwrap().into(),
    ];
    for value in values {
        // Each takes over 150 KB as it is held, so no more than six of them fit.
        let server = server(|it| it.max_unclaimed_bytes = 1_000_000);
        let client = client("c", &server);
        let deliveries = [(); 7].map(|()| client.send("server", "k", &value).unwrap());
        let [.., last] = deliveries;
        assert!(last.wait().unwrap_err().to_string().contains("max_unclaimed_bytes"));
        assert_eq!(server.recv("c", "k").wait().unwrap().spec(), value.spec());
        block_on(client.close(Some(Duration::ZERO))).unwrap_err();
    }
    let (server, entries) = (server(|_| {}), (0..11).map(|at| (at.to_string(), "")));
    let strict = worker("c").settings(|it| it.max_members = 10).start().unwrap();
    let refused =
        strict.send(server.name(), "k", Bundle::list([Value::Dead]).with_metadata(entries));
    assert!(refused.unwrap_err().to_string().contains("metadata"));
}

#[test]
fn a_step_that_was_just_aborted_is_remembered_however_many_came_before() {
    let server = server(|_| {});
    (0..70_000).for_each(|number| server.end_step(u64::MAX - 2 * number).unwrap());
    let client = client("c", &server);
    server.abort(5, Error::new(Code::Internal, "the request failed")).unwrap();
    server.end_step(1 << 40).unwrap();
    let error = client.in_step(5).recv("server", "k").wait().unwrap_err();
    assert_eq!((error.code(), error.message()), (Code::Internal, "the request failed"));
    assert!(server.in_step(5).recv("c", "k").start().is_err());
}

#[test]
fn a_peer_that_has_closed_and_comes_back_without_our_address_is_dialled() {
    let server = server(|_| {});
    let mut address = "127.0.0.1:0".to_owned();
    for life in 0..3 {
        let peer = worker("c").listen(&address).start().unwrap();
        if life == 0 {
            address = peer.address().to_owned();
            server.add_peer("c", &address).unwrap();
        }
        // The work is the server's in one life, and only the peer's in the next.
        let delivery = match life {
            1 => server.send("c", "k", Value::Dead),
            _ => peer.send("server", "k", Value::Dead),
        };
        let receiver = if life == 1 { &peer } else { &server };
        receiver.recv_any("k").wait().unwrap();
        delivery.unwrap().wait().unwrap();
        block_on(peer.close(None)).unwrap();
        eventually(|| server.recv("c", "k").wait().is_err());
    }
}

#[test]
fn a_readers_own_steps_do_not_touch_the_latest_version() {
    let trainer = server(|_| {});
    let reader = client("reader", &trainer);
    reader.end_step(7).unwrap();
    reader.abort(8, Error::new(Code::Internal, "")).unwrap();
    sync(&reader, &trainer);
    for (version, len) in [(7, 8), (8, LARGE)] {
        trainer.in_step(version).publish("w", bytes(len, version)).unwrap();
        let (latest, value) = reader.fetch_latest("server", "w").wait().unwrap();
        assert_eq!(latest, version);
        assert_pattern(value, len, version);
    }
}

#[test]
fn a_process_that_exits_without_closing_waits_out_its_deliveries() {
    const ADDRESS: &str = "TENSORLANE_TEST_SERVER";
    if let Ok(address) = std::env::var(ADDRESS) {
        let client = worker("c").start().unwrap();
        client.add_peer("server", &address).unwrap();
        client.recv("server", "go").wait().unwrap();
        client.send("server", "k", bytes(LARGE, 1)).unwrap();
        std::process::exit(0);
    }
    let server = server(|_| {});
    let mut child = std::process::Command::new(std::env::current_exe().unwrap());
    child.arg("exits_without_closing").env(ADDRESS, server.address());
    let mut child = child.stdout(std::process::Stdio::null()).spawn().unwrap();
    server.send("c", "go", Value::Dead).unwrap().wait().unwrap();
    await_unclaimed(&server, 1);
    assert_pattern(server.recv("c", "k").wait().unwrap(), LARGE, 1);
    assert!(child.wait().unwrap().success());
}
