//! Publishing and fetching, and receiving from any peer.

use std::time::Duration;

use tensorlane::{Bundle, Code, DType, Index, Select, Tensor, Value};

use super::{Case, assert_fails, case, within};
use crate::{
    data::{assert_pattern, assert_same, await_unclaimed, bytes, eventually, tensor},
    side::Side,
};

fn model(side: &Side) -> Bundle {
    let members = [
        ("weight", tensor(DType::F32, &[side.large() / 4096, 1024], 1)),
        ("bias", tensor(DType::F16, &[7], 2)),
        ("words", Tensor::from_strings(&[3], &["a", "bb", "ccc"]).unwrap()),
    ];
    Bundle::map(members).unwrap().with_metadata([("epoch", "3")])
}

/// Has `reader` take its own parts of the model.
fn read_parts(side: &Side, reader: &tensorlane::Worker, publisher: &str, rank: i64) {
    let model = model(side);
    let weight = model.get("weight").unwrap().clone().into_tensor().unwrap();
    let fetch = |select| reader.fetch(publisher, "model").select(select);
    assert_same(fetch(Select::All).wait().unwrap(), model.clone());
    let parts: [Vec<Index>; 3] = [
        vec![(..).into(), (rank * 256..rank * 256 + 256).into()],
        vec![vec![5, rank, -1, 6, 7].into()],
        vec![(rank..-1).into(), Index::Ellipsis],
    ];
    for part in parts {
        let expected = weight.select(&part).unwrap();
        let out = Bundle::map([("weight", Tensor::zeros(DType::F32, expected.shape()).unwrap())])
            .unwrap();
        fetch(Select::members([("weight", Select::Index(part))])).out(out.clone()).wait().unwrap();
        assert_same(out.get("weight").unwrap(), expected);
    }
    let some =
        fetch(Select::members([("words", Select::index([(1..).into()])), ("bias", Select::All)]));
    let words = Value::from(Tensor::from_strings(&[2], &["bb", "ccc"]).unwrap());
    let expected = Bundle::map([("words", &words), ("bias", model.get("bias").unwrap())]).unwrap();
    assert_same(some.wait().unwrap(), expected.with_metadata([("epoch", "3")]));

    assert_eq!(reader.describe(publisher, "model").wait().unwrap(), Value::from(model).spec());
    assert_fails(fetch(Select::members([("missing", Select::All)])).wait(), Code::NotFound);
    let error = assert_fails(
        fetch(Select::members([("bias", Select::index([vec![7].into()]))])).wait(),
        Code::InvalidArgument,
    );
    assert!(error.message().contains("index 7 is out of range"), "{error}");
}

pub(super) fn cases() -> Vec<Case> {
    vec![
        case(
            "many_readers_each_fetch_members_slices_and_pages",
            |side| {
                let publication = side.worker.publish("model", model(side)).unwrap();
                (1..3).for_each(|rank| {
                    read_parts(side, &side.extra_worker(&format!("reader:{rank}")), "first", rank)
                });
                side.barrier("read");
                publication.withdraw(None).wait().unwrap();
            },
            |side| {
                read_parts(side, &side.worker, side.peer, 0);
                side.barrier("read");
            },
        ),
        case(
            "versions_are_awaited_found_as_latest_and_withdrawn",
            |side| {
                side.barrier("waiting");
                let publish = |version| {
                    side.worker.in_step(version).publish("w", bytes(side.large(), version))
                };
                let (old, _new) = (publish(7).unwrap(), publish(9).unwrap());
                assert_fails(publish(7), Code::AlreadyExists);
                side.barrier("published");
                side.barrier("fetched");
                old.withdraw(None).wait().unwrap();
                assert_fails(side.worker.in_step(7).publish("w", Value::Dead), Code::AlreadyExists);
                side.barrier("withdrawn");
            },
            |side| {
                let early = side.worker.in_step(9).fetch(side.peer, "w").start().unwrap();
                let never =
                    side.worker.in_step(8).fetch(side.peer, "w").timeout(Duration::from_millis(50));
                assert_fails(never.wait(), Code::DeadlineExceeded);
                side.barrier("waiting");
                side.barrier("published");
                assert_pattern(early.wait().unwrap(), side.large(), 9);
                assert_pattern(
                    side.worker.in_step(7).fetch(side.peer, "w").wait().unwrap(),
                    side.large(),
                    7,
                );
                let (version, latest) = side.worker.fetch_latest(side.peer, "w").wait().unwrap();
                assert_eq!(
                    side.worker.describe_latest(side.peer, "w").wait().unwrap(),
                    (9, latest.spec())
                );
                assert_pattern(latest, side.large(), version);
                side.barrier("fetched");
                side.barrier("withdrawn");
                assert_fails(side.worker.in_step(7).fetch(side.peer, "w").wait(), Code::NotFound);
            },
        ),
        case(
            "withdrawing_fences_a_stopped_reader_at_its_deadline",
            |side| {
                side.barrier("asked");
                // Frames keep their order, so the fetch has come by now.
                side.worker.recv(side.peer, "after the fetch").wait().unwrap();
                side.stop();
                let source = bytes(side.long(), 1);
                let withdrawal = side
                    .worker
                    .publish("w", &source)
                    .unwrap()
                    .withdraw(Some(Duration::from_millis(100)));
                assert!(!withdrawal.is_done(), "it did not wait for its reader");
                within(Duration::from_secs(2), || withdrawal.wait()).unwrap();
                source.write::<u8>().unwrap().fill(0xee);
                side.resume();
            },
            |side| {
                let fetch = side.worker.fetch(side.peer, "w").start().unwrap();
                side.worker.send(side.peer, "after the fetch", Value::Dead).unwrap();
                side.barrier("asked");
                assert_fails(fetch.wait(), Code::NotFound);
            },
        ),
        case(
            "withdrawing_lets_an_active_reader_finish",
            |side| {
                side.worker.recv(side.peer, "after the fetch").wait().unwrap();
                let source = bytes(side.large(), 1);
                side.worker.publish("w", &source).unwrap().withdraw(None).wait().unwrap();
                source.write::<u8>().unwrap().fill(0xee);
            },
            |side| {
                let fetch = side.worker.fetch(side.peer, "w").start().unwrap();
                side.worker.send(side.peer, "after the fetch", Value::Dead).unwrap();
                assert_pattern(fetch.wait().unwrap(), side.large(), 1);
            },
        ),
        case(
            "a_receive_from_any_peer_takes_the_oldest_and_names_its_sender",
            |side| {
                let third = side.extra_worker("third");
                let early = side.worker.recv_any("g").start().unwrap();
                third.send("first", "g", bytes(8, 1)).unwrap();
                assert_eq!(early.wait().unwrap().0, *third.name());
                side.barrier("go");
                await_unclaimed(&side.worker, 1);
                third.send("first", "g", bytes(8, 3)).unwrap();
                await_unclaimed(&side.worker, 2);
                for (name, len, seed) in [("second", side.large(), 2), ("third", 8, 3)] {
                    let (sender, value) = side.worker.recv_any("g").wait().unwrap();
                    assert_eq!(sender.job(), name);
                    assert_pattern(value, len, seed);
                }
                eventually(|| side.worker.pending().is_empty());
            },
            |side| {
                side.barrier("go");
                side.worker.send(side.peer, "g", bytes(side.large(), 2)).unwrap().wait().unwrap();
            },
        ),
    ]
}
