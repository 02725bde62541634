//! One memory with two users: an `out` that is used again or overlaps a source, tied tensors, and
//! safe Rust beside transfers.

use std::time::Duration;

use integration_tests::{
    data::{assert_pattern, assert_same, await_unclaimed, blank, bytes, eventually, fill, tensor},
    device::{self, SIM},
};
use tensorlane::{
    Buffer, Bundle, Code, DType, DeviceId, Handle, Result, Select, Tensor, Value, Worker, worker,
};

/// In a frame, copied on the spot, and in a task.
const SIZES: [usize; 3] = [64, 100_000, 3 << 20];

/// Calls `test` with a sender, a receiver and a size: within a worker, and over `shm` and `tcp`,
/// with and without streams.
fn on_every_edge(test: impl Fn(&Worker, &Worker, usize)) {
    let remote = ["shm", "tcp"].into_iter().flat_map(|it| [(Some(it), None), (Some(it), Some(0))]);
    for (transport, stream_bytes) in [(None, None)].into_iter().chain(remote) {
        let start = |name| {
            let builder = worker(name).settings(|it| it.stream_bytes = stream_bytes);
            device::add_to(builder.transports([transport.unwrap_or("tcp")]))
        };
        let a = start("a").start().unwrap();
        let b = transport.map_or(a.clone(), |_| start("b").start().unwrap());
        a.add_peer(b.name(), b.address()).unwrap();
        for len in SIZES {
            println!("{transport:?}, streaming up to {stream_bytes:?}, {len} bytes");
            test(&a, &b, len);
            eventually(|| a.pending().is_empty() && b.pending().is_empty());
        }
    }
}

/// A receive on `name` into `out` that has ended, with its result untaken.
fn unseen(a: &Worker, b: &Worker, name: &str, out: &Tensor, seed: u64) -> Handle<Value> {
    let receive = b.recv(a.name(), name).out(out).start().unwrap();
    a.send(b.name(), name, bytes(out.nbytes(), seed)).unwrap().wait().unwrap();
    eventually(|| receive.is_done());
    receive
}

/// The memory of `tensor` through another buffer, as a framework's binding gives it for each call.
fn wrapped_anew(tensor: &Tensor) -> Tensor {
    let (address, len) = (tensor.address(), tensor.nbytes());
    // SAFETY: the owner keeps the memory, and these tests borrow neither while the other is used.
    let buffer = unsafe { Buffer::from_raw(address, len, DeviceId::CPU, true, tensor.clone()) };
    Tensor::from_buffer(buffer, tensor.dtype(), tensor.shape()).unwrap()
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, code: Code, cause: &str) {
    let error = result.unwrap_err();
    assert!(error.code() == code && error.to_string().contains(cause), "{error}");
}

#[test]
fn asking_whether_a_receive_is_done_consumes_nothing() {
    on_every_edge(|a, b, len| {
        let receive = b.recv(a.name(), "k").start().unwrap();
        a.send(b.name(), "k", bytes(len, 1)).unwrap();
        eventually(|| receive.is_done());
        drop(receive);
        assert_pattern(b.recv(a.name(), "k").wait().unwrap(), len, 1);
        drop(unseen(a, b, "k", &blank(len), 2));
        assert_pattern(b.recv(a.name(), "k").wait().unwrap(), len, 2);
    });
}

#[test]
fn a_dropped_receive_gives_back_its_own_value_whatever_has_been_written_to_its_out() {
    type Overwrite = fn(&Worker, &Worker, &Tensor);
    let ways: [Overwrite; 5] = [
        |_, _, out| fill(out, 9),
        |_, _, out| {
            out.select(&[777.min(out.nbytes() as i64 - 1).into()])
                .unwrap()
                .copy_from(&[0u8])
                .unwrap()
        },
        |a, b, out| assert_pattern(unseen(a, b, "k", out, 9).wait().unwrap(), out.nbytes(), 9),
        |a, b, out| drop(unseen(a, b, "other", &wrapped_anew(out), 9).wait().unwrap()),
        |a, b, out| {
            drop(unseen(a, b, "other", &out.select(&[(33..41).into()]).unwrap(), 9).wait().unwrap())
        },
    ];
    on_every_edge(|a, b, len| {
        for overwrite in ways {
            let out = blank(len);
            let receive = unseen(a, b, "k", &out, 1);
            overwrite(a, b, &out);
            drop(receive);
            assert_pattern(b.recv(a.name(), "k").wait().unwrap(), len, 1);
        }
    });
}

#[test]
fn a_dropped_receive_gives_back_its_own_value_from_a_device() {
    on_every_edge(|a, b, len| {
        let out = device::blank(len);
        let first = unseen(a, b, "k", &out, 1);
        unseen(a, b, "k", &out, 2).wait().unwrap();
        drop(first);
        assert_pattern(device::download(&out), len, 2);
        let again = b.recv(a.name(), "k").device(SIM).start().unwrap();
        eventually(|| again.is_done());
        drop(again);
        assert_pattern(b.recv(a.name(), "k").wait().unwrap(), len, 1);
    });
}

#[test]
fn a_value_that_foreign_code_overwrites_before_the_drop_is_reported_lost() {
    on_every_edge(|a, b, len| {
        let out = blank(len);
        let receive = unseen(a, b, "k", &out, 1);
        a.send(b.name(), "k", bytes(len, 2)).unwrap();
        // SAFETY: nothing else touches these bytes now.
        unsafe { out.address().write_bytes(0, len) };
        drop(receive);
        // That the next receive is dropped too does not hide it.
        let next = b.recv(a.name(), "k").start().unwrap();
        eventually(|| next.is_done());
        drop(next);
        match b.recv(a.name(), "k").wait() {
            Ok(value) => assert_pattern(value, len, 1),
            Err(error) => assert!(error.code() == Code::DataLoss && len > 64, "{error}"),
        }
        assert_pattern(b.recv(a.name(), "k").wait().unwrap(), len, 2);
    });
}

#[test]
fn receives_into_one_out_at_once_take_turns() {
    on_every_edge(|a, b, len| {
        let (out, names) = (blank(len), ["0", "1", "2", "3"]);
        let receives = names.map(|name| b.recv(a.name(), name).out(&out).start().unwrap());
        let send = |(seed, name)| a.send(b.name(), name, bytes(len, seed)).unwrap();
        Vec::from_iter((0..).zip(names).map(send)).into_iter().for_each(|it| it.wait().unwrap());
        drop(receives);
        let held = out.to_vec::<u8>().unwrap();
        assert!((0..4).any(|seed| bytes(len, seed).to_vec::<u8>().unwrap() == held), "a mixture");
        for (seed, name) in (0..).zip(names) {
            assert_pattern(b.recv(a.name(), name).wait().unwrap(), len, seed);
        }
    });
}

#[test]
fn an_out_that_overlaps_a_pending_source_is_right_or_refused_unwritten() {
    on_every_edge(|a, b, len| {
        let pool = tensor(DType::U8, &[3, len / 2], 1);
        let (source, other) = (pool.pages(0, [1, 0]).unwrap(), wrapped_anew(&pool));
        let (before, swapped) = (pool.to_vec::<u8>().unwrap(), source.to_vec::<u8>().unwrap());
        for rows in [[0, 1], [2, 0]] {
            let (delivery, out) =
                (a.send(b.name(), "k", &source).unwrap(), other.pages(0, rows).unwrap());
            let received = b.recv(a.name(), "k").out(&out).wait().unwrap_or_else(|error| {
                assert_refused(Err::<(), _>(error), Code::InvalidArgument, "overlaps the source");
                assert!(pool.to_vec::<u8>().unwrap() == before);
                b.recv(a.name(), "k").wait().unwrap()
            });
            assert!(received.into_tensor().unwrap().to_vec::<u8>().unwrap() == swapped);
            delivery.wait().unwrap();
            pool.copy_from(&before).unwrap();
        }
        // The very same view is no trouble, and nor are other pages of the pool.
        for (rows, into) in [([1, 0], [1, 0]), ([0, 0], [2, 1])] {
            let source = pool.pages(0, rows).unwrap();
            let (expected, out) = (source.to_vec::<u8>().unwrap(), other.pages(0, into).unwrap());
            let delivery = a.send(b.name(), "k", source).unwrap();
            b.recv(a.name(), "k").out(&out).wait().unwrap();
            delivery.wait().unwrap();
            assert!(out.to_vec::<u8>().unwrap() == expected);
        }
    });
}

#[test]
fn a_receive_changes_neither_a_publication_nor_a_send_that_is_yet_to_be_read() {
    on_every_edge(|a, b, len| {
        let (name, memory) = (len.to_string(), bytes(len, 1));
        let receive = || b.recv(a.name(), "k").out(wrapped_anew(&memory)).wait();
        a.send(b.name(), "k", bytes(len, 2)).unwrap();
        // The sender's own, which is the very same view but another value.
        let publication = a.publish(&name, &memory).unwrap();
        assert_refused(receive(), Code::InvalidArgument, "overlaps the source");
        publication.withdraw(None).wait().unwrap();
        for (from, to) in [(a, a.name().to_string()), (b, "not-up".into())] {
            let delivery = from.send(&*to, "other", &memory).unwrap();
            assert_refused(receive(), Code::InvalidArgument, "overlaps the source");
            delivery.cancel();
            delivery.wait().unwrap_err();
        }
        assert_pattern(&memory, len, 1);
        assert_pattern(receive().unwrap(), len, 2);
    });
}

#[test]
fn a_reply_may_go_where_its_request_was() {
    on_every_edge(|a, b, len| {
        let memory = blank(2 * len).select(&[(..len as i64).into()]).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for seed in 0..50 {
                    b.recv(a.name(), "request").wait().unwrap();
                    b.send(a.name(), "reply", bytes(len, seed)).unwrap();
                }
            });
            for seed in 0..50 {
                a.send(b.name(), "request", &memory).unwrap();
                let reply = a.recv(b.name(), "reply").out(&memory).wait().unwrap();
                assert_same(reply, bytes(len, seed));
            }
        });
    });
}

#[test]
fn a_source_that_is_changed_after_its_delivery_reaches_no_receiver() {
    on_every_edge(|a, b, len| {
        let source = bytes(len, 1);
        let delivery = a.send(b.name(), "k", Bundle::list([&source])).unwrap();
        let received = b.recv(a.name(), "k").wait().unwrap().into_bundle().unwrap();
        delivery.wait().unwrap();
        fill(&source, 2);
        assert_pattern(&received.members()[0], len, 1);
    });
}

#[test]
fn a_copy_is_refused_on_just_the_bytes_that_a_transfer_uses() {
    on_every_edge(|a, b, len| {
        let (pool, ones) = (tensor(DType::U8, &[4, len], 1), vec![1u8; len]);
        let page = |row| pool.pages(0, [row]).unwrap();
        let receive = b.recv(a.name(), "k").out(pool.pages(0, [3, 0]).unwrap()).start().unwrap();
        let publication = a.in_step(len as u64).publish("w", page(1)).unwrap();
        assert_refused(page(0).copy_from(&ones), Code::FailedPrecondition, "a receive");
        assert_refused(pool.to_vec::<u8>(), Code::FailedPrecondition, "a receive");
        assert_refused(page(1).copy_from(&ones), Code::FailedPrecondition, "a publication");
        page(1).to_vec::<u8>().unwrap();
        page(2).copy_from(&ones).unwrap();
        drop(receive);
        publication.withdraw(None).wait().unwrap();
        pool.copy_from(&ones.repeat(4)).unwrap();

        let whole = blank(len);
        let _receive = b.recv(a.name(), "k").out(&whole).start().unwrap();
        assert_refused(
            whole.select(&[0.into()]).unwrap().to_vec::<u8>(),
            Code::FailedPrecondition,
            "a receive",
        );
    });
}

#[test]
fn copies_on_two_threads_never_see_each_other_half_done() {
    let shared = blank(1 << 20);
    std::thread::scope(|scope| {
        for byte in [1u8, 2] {
            let (shared, bytes) = (&shared, vec![byte; 1 << 20]);
            scope.spawn(move || {
                let mut seen = 0;
                while seen < 100 {
                    let _ = shared.copy_from(&bytes);
                    let Ok(all) = shared.to_vec::<u8>() else { continue };
                    assert!(all.chunks(4096).all(|page| page[0] == all[0]), "a torn copy");
                    seen += 1;
                }
            });
        }
    });
}

#[test]
fn a_borrow_of_a_mapped_value_stays_as_it_was_and_no_owner_gives_the_memory_away() {
    const LEN: usize = 1 << 20;
    let [a, b] = ["a", "b"].map(|name| worker(name).transports(["shm"]).start().unwrap());
    a.add_peer("b", b.address()).unwrap();
    for receiver in [&a, &b] {
        let source = a.empty(DType::U8, &[LEN], &DeviceId::CPU).unwrap();
        fill(&source, 1);
        let mut delivery = a.send(receiver.name(), "k", &source).unwrap();
        let view = receiver.recv("a", "k").mapped().wait().unwrap().into_tensor().unwrap();
        let borrowed = view.read::<u8>().unwrap();
        // SAFETY: no reference to the source exists. This is what a sender in Python can do.
        unsafe { source.address().write_bytes(7, LEN) };
        assert!(*borrowed == *bytes(LEN, 1).read::<u8>().unwrap());
        assert!(view.to_vec::<u8>().unwrap() == [7; LEN] && view.write::<u8>().is_err());
        assert!(view.buffer().owner::<Buffer>().is_none());
        assert!(delivery.wait_for(Duration::from_millis(20)).is_none(), "it is no lease");
        drop(borrowed);
        drop(view);
        delivery.wait().unwrap();
    }
    assert!(Buffer::from_vec(vec![1u32]).owner::<Vec<u32>>().is_none());
    assert!(Buffer::zeroed(8).unwrap().owner::<Vec<u8>>().is_none());
}

fn model(embed: &Tensor, head: &Tensor) -> Value {
    let members = [("embed", embed.into()), ("bias", bytes(8, 2).into())];
    let nested = ("head", Value::from(Bundle::list([head])));
    Bundle::map(members.into_iter().chain([nested])).unwrap().into()
}

fn received_bytes(worker: &Worker) -> usize {
    worker.stats().iter().map(|row| row.counters.received_bytes as usize).sum()
}

#[test]
fn a_tied_tensor_moves_once_into_an_out_that_is_tied_or_not() {
    on_every_edge(|a, b, len| {
        let weight = bytes(len, 1);
        let (tied, (a, b)) = (
            model(&weight, &wrapped_anew(&weight)),
            (a.in_step(len as u64), b.in_step(len as u64)),
        );
        let publication = a.publish("m", &tied).unwrap();
        let (one, on_device) = (blank(len), device::blank(len));
        for out in [None, Some(model(&one, &one)), Some(model(&blank(len), &blank(len)))] {
            let (before, fetch) = (received_bytes(&b), b.fetch(a.name(), "m"));
            let fetched = if let Some(out) = &out { fetch.out(out) } else { fetch }.wait().unwrap();
            assert_same(&fetched, &tied);
            assert_eq!(received_bytes(&b) - before, len + 8);
            let addresses = Vec::from_iter(fetched.tensors().map(Tensor::address));
            assert!(out.is_some() || addresses[0] == addresses[2], "it arrived untied");
        }
        b.fetch(a.name(), "m").out(model(&blank(len), &on_device)).wait().unwrap();
        assert_pattern(device::download(&on_device), len, 1);
        let head = Select::members([("head", Select::All)]);
        assert_pattern(
            b.fetch(a.name(), "m").select(head).wait().unwrap().tensors().next().unwrap(),
            len,
            1,
        );
        publication.withdraw(None).wait().unwrap();

        a.send(b.name(), "m", &tied).unwrap();
        let dropped = b.recv(a.name(), "m").out(model(&blank(len), &blank(len))).start().unwrap();
        eventually(|| dropped.is_done());
        drop(dropped);
        fill(&one, 9);
        assert_same(b.recv(a.name(), "m").out(model(&one, &one)).wait().unwrap(), &tied);
    });
}

#[test]
fn a_tied_out_takes_equal_tensors_and_refuses_different_ones_by_name() {
    on_every_edge(|a, b, len| {
        let one = blank(len);
        let (equal, different) =
            (model(&bytes(len, 1), &bytes(len, 1)), model(&bytes(len, 3), &bytes(len, 4)));
        drop([&equal, &different].map(|value| a.send(b.name(), "m", value).unwrap()));
        await_unclaimed(b, 2);
        let receive = || b.recv(a.name(), "m").out(model(&one, &one)).wait();
        assert_same(receive().unwrap(), equal);
        assert_refused(
            receive(),
            Code::InvalidArgument,
            r#"["embed"] and ["head"][0] are one tensor"#,
        );
        assert_pattern(&one, len, 1);
        let (bias, out) = (blank(8), model(&one, &one));
        let out = out.map_tensors(&mut |it| Ok(if it.nbytes() == 8 { &bias } else { it }.clone()));
        b.recv(a.name(), "m").out(out.unwrap()).wait().unwrap_err();
        assert_same(bias, blank(8));
        assert_same(b.recv(a.name(), "m").wait().unwrap(), different);
    });
}

#[test]
fn buffers_of_a_device_that_gives_them_all_one_address_are_neither_tied_nor_overlapping() {
    on_every_edge(|a, b, len| {
        let upload =
            |seed| device::upload_later(device::blank(len), &bytes(len, seed), device::stream(1));
        let (sources, outs) = ([1, 2].map(upload), [(); 2].map(|()| device::blank(len)));
        assert_eq!(sources[0].address(), sources[1].address());
        a.send(b.name(), "k", Bundle::list(&sources)).unwrap();
        b.recv(a.name(), "k").out(Bundle::list(&outs)).wait().unwrap();
        (1..).zip(&outs).for_each(|(seed, out)| assert_pattern(device::download(out), len, seed));
    });
}

#[test]
fn a_source_that_is_overwritten_after_a_receive_gave_it_back_is_not_sent_again() {
    overwrite_after_a_cancel(None);
    overwrite_after_a_cancel(Some(0));
}

fn overwrite_after_a_cancel(stream_bytes: Option<usize>) {
    const LEN: usize = 200_000;
    let [a, b] = ["a", "b"].map(|name| {
        let builder = worker(name).settings(|it| it.stream_bytes = stream_bytes);
        builder.transports(["tcp"]).start().unwrap()
    });
    a.add_peer("b", b.address()).unwrap();
    let (source, other) = (blank(LEN), bytes(LEN, 2).to_vec::<u8>().unwrap());
    // The cancel has to come after the sender is done, and before the receiver knows that.
    let caught = (0..100_000u64).any(|attempt| {
        eventually(|| source.write::<u8>().is_ok());
        fill(&source, 1);
        let delivery = a.send("b", "k", &source).unwrap();
        let mut receive = b.recv("a", "k").start().unwrap();
        let early = receive.wait_for(Duration::from_micros(attempt % 100 * 10));
        receive.cancel();
        if early.unwrap_or_else(|| receive.wait()).is_ok() {
            return delivery.wait().is_err();
        }
        let overwritten = source.copy_from(&other).is_ok();
        // A stream that was written whole before the source changed may still reach this receive.
        let second = b.recv("a", "k").wait();
        let is_lost = second.is_err();
        match second {
            Ok(value) => assert_pattern(value, LEN, 1),
            lost => assert_refused(lost, Code::DataLoss, "overwritten"),
        }
        assert_eq!(delivery.wait().is_err(), is_lost);
        assert!(overwritten || !is_lost);
        is_lost
    });
    assert!(caught, "no cancel came at that moment");
}

#[test]
fn a_receive_into_its_own_source_is_dropped_like_any_other() {
    on_every_edge(|a, b, len| {
        let memory = bytes(len, 1);
        let receive = b.recv(a.name(), "k").out(&memory).start().unwrap();
        a.send(b.name(), "k", &memory).unwrap().wait().unwrap();
        eventually(|| receive.is_done() && memory.write::<u8>().is_ok());
        fill(&memory, 9);
        drop(receive);
        assert_pattern(b.recv(a.name(), "k").wait().unwrap(), len, 1);
    });
}

#[test]
fn views_that_interleave_are_apart_however_many_runs_they_have() {
    let (a, pool) =
        (worker("a").start().unwrap(), Tensor::zeros(DType::U8, &[1 << 25, 3]).unwrap());
    let column = |at: i64| pool.select(&[(..).into(), at.into()]).unwrap();
    let _publication = a.publish("w", column(1)).unwrap();
    a.send("a", "k", bytes(4, 1)).unwrap();
    let into = |at| a.recv("a", "k").out(column(at).select(&[(5..9).into()]).unwrap()).wait();
    assert_refused(into(1), Code::InvalidArgument, "overlaps the source");
    assert_same(into(2).unwrap(), bytes(4, 1));
    let _whole_column = a.recv("a", "k").out(column(0)).start().unwrap();
    column(2).select(&[(..100).into()]).unwrap().to_vec::<u8>().unwrap();
}

#[test]
fn one_byte_that_foreign_code_changes_in_an_unseen_value_is_found() {
    const LEN: usize = 4 << 20;
    let a = worker("a").start().unwrap();
    // The value is summed a while after it has landed, and no event tells when.
    let found = (0..8).any(|doublings| {
        let out = blank(LEN);
        let receive = unseen(&a, &a, "k", &out, 1);
        std::thread::sleep(Duration::from_millis(50 << doublings));
        // SAFETY: the byte lies in the tensor, and only raw copies read it.
        unsafe { out.address().add(1000).write_volatile(0) };
        drop(receive);
        a.recv("a", "k").wait().is_err_and(|error| error.code() == Code::DataLoss)
    });
    assert!(found);
    let receive = unseen(&a, &a, "k", &blank(LEN + 7), 2);
    std::thread::sleep(Duration::from_millis(200));
    drop(receive);
    assert_pattern(a.recv("a", "k").wait().unwrap(), LEN + 7, 2);
}
