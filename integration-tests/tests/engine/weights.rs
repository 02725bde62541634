//! Weight sync from Rust: devices, cancelling, and what it leaves on a worker. Python's tests have
//! the layouts, versions, relays and deltas.

use std::time::Duration;

use integration_tests::{
    data::{assert_pattern, blank, bytes, eventually, eventually_within, fill},
    device,
};
use tensorlane::{
    Builder, Code, DType, Tensor, Worker,
    weights::{Publisher, PublisherOptions, Shard, State, Subscriber, is_mixed},
    worker,
};

/// Several chunks.
const LEN: usize = 20 << 20;

/// A trainer, and two readers.
fn workers(set_up: impl Fn(Builder) -> Builder) -> [Worker; 3] {
    let all = ["trainer", "reader:1", "reader:2"].map(|name| set_up(worker(name)).start().unwrap());
    all.iter().for_each(|it| it.add_peer("trainer", all[0].address()).unwrap());
    all
}

fn publisher(worker: &Worker, options: PublisherOptions) -> Publisher {
    Publisher::new(worker, "policy", "trainer", options).unwrap()
}

fn subscriber(worker: &Worker) -> Subscriber {
    Subscriber::new(worker, "policy", "trainer", Default::default()).unwrap()
}

fn state(shard: impl Into<Shard>) -> State {
    State::from_iter([("w", shard)])
}

/// Small whole numbers, which every floating-point type holds exactly. A version changes a few.
fn numbers(count: usize, version: usize) -> Tensor {
    let number = |at: usize| (if at.is_multiple_of(97) { version } else { at % 127 }) as f32;
    Tensor::from_vec(&[count], (0..count).map(number).collect()).unwrap()
}

#[test]
fn tensors_on_devices_follow_their_streams_through_casts_relays_and_deltas() {
    const COUNT: usize = 3 << 20;
    let on_device = |contents: &Tensor, stream| {
        let bytes = device::blank(contents.nbytes());
        let floats = Tensor::from_buffer(bytes.buffer().clone(), DType::F32, &[COUNT]).unwrap();
        device::upload_later(floats, contents, device::stream(stream))
    };
    let all = [PublisherOptions::default(), PublisherOptions::default().dtype(DType::BF16)];
    for (options, copy) in all.into_iter().flat_map(|it| [(it, true), (it, false)]) {
        let [trainer, first, second] = workers(device::add_to);
        let (trainer, readers) =
            (publisher(&trainer, options.delta(true)), [&first, &second].map(subscriber));
        // If an update did not wait for this work, that would overwrite it.
        let outs = [72, 73].map(|stream| on_device(&numbers(COUNT, 0), stream));
        for version in 1..=2 {
            let (values, publish) = (
                numbers(COUNT, version),
                if copy { Publisher::publish } else { Publisher::publish_in_place },
            );
            publish(&trainer, state(on_device(&values, 71)), version as u64).wait().unwrap();
            for (reader, out) in readers.iter().zip(&outs) {
                reader.update(state(out), None, None).wait().unwrap();
                device::synchronize(out.stream().unwrap());
                assert!(
                    device::download(out).to_vec::<u8>().unwrap() == values.to_vec::<u8>().unwrap()
                );
            }
        }
        let [first, second] = readers.map(|it| it.counters());
        assert_eq!((second.from_trainers, second.from_relays), (0, first.from_trainers));
        assert!(first.saved > 3 * COUNT as u64);
    }
}

#[test]
fn a_failed_copy_from_a_device_publishes_nothing_and_the_version_may_be_tried_again() {
    let [trainer, reader, _] = workers(device::add_to);
    let (trainer, reader) = (publisher(&trainer, Default::default()), subscriber(&reader));
    trainer.publish(state(device::broken(LEN)), 1).wait().unwrap_err();
    let absent = reader.wait(None, Some(Duration::from_millis(100))).wait().unwrap_err();
    assert_eq!(absent.code(), Code::DeadlineExceeded);
    trainer.publish(state(bytes(LEN, 1)), 1).wait().unwrap();
    reader.update(state(device::broken(LEN)), None, None).wait().unwrap_err();
    let out = blank(LEN);
    reader.update(state(&out), None, None).wait().unwrap();
    assert_pattern(out, LEN, 1);
}

#[test]
fn a_cancelled_update_writes_no_more_says_whether_it_has_and_is_mended_by_the_next() {
    for (transport, threads) in [("shm", 1), ("tcp", 2)] {
        let set_up =
            |it: Builder| it.transports([transport]).settings(|it| it.bulk_threads = threads);
        let [trainer, reader, _] = workers(set_up);
        let (trainer, reader) = (publisher(&trainer, Default::default()), subscriber(&reader));
        trainer.publish(state(bytes(2 * LEN, 1)), 1).wait().unwrap();
        let (out, mut mixed) = (blank(2 * LEN), 0);
        for attempt in 0.. {
            reader.release(None).wait().unwrap();
            out.write::<u8>().expect("nothing uses it").fill(0);
            let update = reader.update(state(&out), None, None);
            std::thread::sleep(Duration::from_micros(attempt % 20 * 300));
            if attempt % 3 == 0 {
                drop(update);
                continue;
            }
            update.cancel();
            match update.wait() {
                Ok(_) => assert_pattern(&out, 2 * LEN, 1),
                Err(error) if is_mixed(&error) => mixed += 1,
                Err(error) => {
                    assert_eq!(error.code(), Code::Cancelled);
                    assert!(out.read::<u8>().unwrap().chunks(4096).all(|it| it == [0; 4096]));
                }
            }
            if mixed == 8 {
                break;
            }
            assert!(attempt < 2000, "no cancel came in mid-update");
        }
        reader.update(state(&out), None, None).wait().unwrap();
        assert_pattern(out, 2 * LEN, 1);
    }
}

#[test]
fn memory_that_was_published_in_place_may_change_once_it_is_retired() {
    let [trainer, reader, _] = workers(|it| it.settings(|it| it.linger = Duration::ZERO));
    let (trainer, reader) = (publisher(&trainer, Default::default()), subscriber(&reader));
    let (live, out) = (blank(LEN), blank(LEN));
    for version in 0..20 {
        fill(&live, version);
        trainer.publish_in_place(state(&live), version).wait().unwrap();
        let update = reader.update(state(&out), Some(version), None);
        std::thread::sleep(Duration::from_micros(version * 500));
        trainer.retire(None).wait().unwrap();
        live.write::<u8>().expect("nothing uses it").fill(0);
        match update.wait() {
            Ok(_) => assert_pattern(&out, LEN, version),
            Err(error) => assert_eq!(error.code(), Code::NotFound, "{error}"),
        }
    }
}

#[test]
fn it_leaves_nothing_on_its_workers() {
    let all @ [trainer, first, second] = &workers(|it| it);
    let (trainer, readers) =
        (publisher(trainer, Default::default()), [first, second].map(subscriber));
    let pending = || all.iter().map(|it| it.pending().len()).sum::<usize>();
    for version in 0..30 {
        trainer.publish(state(bytes(100, version)), version).wait().unwrap();
        drop(readers[0].wait(Some(version), None));
        let updates = readers.each_ref().map(|it| it.update(state(blank(100)), None, None));
        assert!(updates.into_iter().all(|it| it.wait().unwrap() == version));
    }
    // The root's publication, four listeners, and two receives at each end of three channels to it.
    let is_at_rest = eventually_within(Duration::from_secs(20), || pending() == 1 + 4 + 12);
    assert!(is_at_rest, "{:#?}", all.each_ref().map(Worker::pending));
    drop((trainer, readers));
    eventually(|| pending() == 0);
}

#[test]
fn closing_a_worker_fails_its_calls() {
    let [_trainer, worker, _] = workers(|it| it);
    let reader = subscriber(&worker);
    let waiting = reader.update(state(blank(1)), None, None);
    tensorlane::block_on(worker.close(None)).unwrap();
    for call in [waiting, reader.wait(None, None)] {
        let error = call.wait().unwrap_err();
        assert!(matches!(error.code(), Code::FailedPrecondition | Code::Cancelled), "{error}");
    }
}

#[test]
fn packed_elements_are_resharded_unless_a_box_splits_a_byte() {
    let [trainer, reader, _] = workers(|it| it);
    let packed = |bytes: Vec<u8>, shape: &[usize]| {
        Tensor::from_buffer(tensorlane::Buffer::from_vec(bytes), DType::PackedF4E2M1, shape)
            .unwrap()
    };
    let (trainer, reader) = (publisher(&trainer, Default::default()), subscriber(&reader));
    trainer.publish(state(packed((0..8).collect(), &[2, 8])), 1).wait().unwrap();
    let out = packed(vec![0; 4], &[2, 4]);
    let at =
        |column| reader.update(state(Shard::new(out.clone(), &[0, column])), None, None).wait();
    assert!(at(1).unwrap_err().message().contains("splits a byte"));
    at(2).unwrap();
    assert_eq!(out.to_vec::<u8>().unwrap(), [1, 2, 5, 6]);
}
