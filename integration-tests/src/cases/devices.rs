//! Device memory moves as host memory does, in order with its streams.

use std::time::Duration;

use tensorlane::{Attributes, Bundle, Code, DType, DeviceId, Index, Select, Tensor, block_on};

use super::{Case, assert_fails, held_streams, mutual, values::swap_into};
use crate::{
    DeviceRoute,
    data::{assert_pattern, assert_same, blank, bytes},
    side::Side,
};

pub(super) fn cases() -> Vec<Case> {
    vec![
        mutual("device_memory_moves_in_order_with_its_streams", streams),
        mutual("device_memory_is_staged_only_where_the_route_says_so", routes),
        mutual("device_views_and_pages_work_on_either_side", views),
        mutual("device_bundles_may_span_two_devices", two_devices),
        mutual("device_memory_is_copied_within_a_worker", within_a_worker),
        mutual("device_pages_are_fetched_after_their_producer", fetched),
        mutual("device_pools_are_sent_and_filled_as_they_are_mapped_now", remapped),
        mutual("device_memory_is_not_written_after_a_cancel", cancelled),
        Case {
            settings: |settings| settings.max_receive_bytes = usize::MAX,
            ..mutual("device_errors_leave_the_worker_usable", errors)
        },
    ]
}

/// Device memory that will hold the pattern for `seed`, once its stream gets to it.
fn produced(side: &Side, len: usize, seed: u64) -> Tensor {
    side.device.upload_later(side.device.blank(len), &bytes(len, seed), 1)
}

/// Device memory that earlier work has yet to write to.
fn in_use(side: &Side, len: usize) -> Tensor {
    side.device.upload_later(side.device.blank(len), &bytes(len, 9), 2)
}

/// What `out` holds, which must be the same before and after its earlier users have finished.
fn landed(side: &Side, out: &Tensor) -> Tensor {
    let at_once = side.device.download(out);
    side.device.synchronize(2);
    assert_same(side.device.download(out), &at_once);
    at_once
}

/// A peer's mapping or a card's registration of the old memory would move the first round's bytes.
fn remapped(side: &mut Side) {
    let len = side.large();
    let pools @ [source, out] = &[(); 2].map(|()| side.device.blank(len));
    pools.iter().for_each(|pool| _ = side.worker.register(pool));
    for seed in 1..3 {
        let produced = side.device.upload_later(source.clone(), &bytes(len, seed), 1);
        swap_into(side, produced, out);
        assert_pattern(side.device.download(out), len, seed);
        pools.iter().for_each(|pool| side.device.remap(pool));
    }
}

fn streams(side: &mut Side) {
    for len in [100, side.large() + 3] {
        assert_pattern(swap_into(side, produced(side, len, 1), blank(len)), len, 1);
        for seed in [2, 3] {
            let source = if seed == 2 { bytes(len, seed) } else { produced(side, len, seed) };
            let out = in_use(side, len);
            swap_into(side, source, &out);
            assert_pattern(landed(side, &out), len, seed);
        }
        let mixed = Bundle::list([bytes(len, 4), produced(side, len, 5), bytes(0, 6), bytes(7, 7)]);
        side.worker.send(side.peer, "mixed", mixed.clone()).unwrap();
        let received =
            side.worker.recv(side.peer, "mixed").device(side.device.id()).wait().unwrap();
        for ((tensor, sent), seed) in received.tensors().zip(mixed.members()).zip(4..) {
            assert_eq!(*tensor.device(), side.device.id());
            assert_pattern(side.device.download(tensor), sent.nbytes(), seed);
        }
    }
    // More transfers in both directions than there are staging slots.
    let (len, names) = (side.large() / 4, || (0..12).map(|at: u64| (at, at.to_string())));
    let receive = |name: &str| side.worker.recv(side.peer, name).device(side.device.id()).start();
    let receives = Vec::from_iter(names().map(|(_, name)| receive(&name).unwrap()));
    for (at, name) in names() {
        side.worker.send(side.peer, &name, produced(side, len, at)).unwrap();
    }
    for (receive, at) in receives.into_iter().zip(0..) {
        let received = receive.wait().unwrap().into_tensor().unwrap();
        assert_pattern(side.device.download(&received), len, at);
    }
    held_streams::sends(side);
}

fn routes(side: &mut Side) {
    let (device, host, len) = (side.device.id(), DeviceId::CPU, side.large() / 2);
    let copies = |side: &Side| -> u64 {
        side.worker.stats().iter().map(|row| row.counters.staging_copies).sum()
    };
    let route = |side: &Side, src, dst| block_on(side.worker.route(side.peer, src, dst)).unwrap();
    let ours = side.worker.empty(DType::U8, &[len], &device).unwrap();
    for (source, seed) in [(ours, 1), (side.device.blank(len), 2)] {
        let (before, out) = (copies(side), in_use(side, len));
        swap_into(side, side.device.upload_later(source, &bytes(len, seed), 1), &out);
        assert_pattern(landed(side, &out), len, seed);
        let route = route(side, &device, &device);
        assert_eq!(route.staged, copies(side) > before, "{route:?}");
        assert_eq!(route.staged, route.staging_reason.is_some());
        match side.device_route() {
            DeviceRoute::Any => {}
            DeviceRoute::Direct => assert!(!route.staged, "{route:?}"),
            DeviceRoute::Staged(why) => {
                let says =
                    route.staging_reason.as_ref().is_some_and(|it| it.message().contains(why));
                assert!(says, "{route:?}");
            }
        }
        side.barrier("counted");
    }
    let before = copies(side);
    assert_pattern(swap_into(side, produced(side, len, 3), blank(len)), len, 3);
    assert_eq!(route(side, &device, &host).staged, copies(side) > before);
    assert!(!route(side, &host, &host).staged);
}

const COLUMNS: usize = 1500;

/// Each makes `rows` by [`COLUMNS`] bytes out of a buffer of twice as many.
const VIEWS: [fn(&Tensor, usize) -> Tensor; 6] = [
    |all, rows| matrix(all, [rows, COLUMNS]),
    |all, rows| matrix(all, [COLUMNS, rows]).permute(&[1, 0]).unwrap(),
    |all, rows| {
        let columns = (4..4 + COLUMNS as i64).into();
        matrix(all, [rows, COLUMNS + 9]).select(&[(..).into(), columns]).unwrap()
    },
    |all, rows| {
        let backwards = Index::Slice { start: None, stop: None, step: -2 };
        matrix(all, [2 * rows, COLUMNS]).select(&[backwards]).unwrap()
    },
    |all, rows| matrix(all, [2 * rows, COLUMNS]).pages(0, pages(rows, 3)).unwrap(),
    |all, rows| matrix(all, [2 * rows, COLUMNS]).pages(0, pages(rows, 5)).unwrap(),
];

/// Some neighbours, some gaps, and some out of order.
fn pages(count: usize, period: usize) -> impl Iterator<Item = usize> {
    (0..count).map(move |at| if at % period == 0 { 2 * count - 1 - at } else { at })
}

fn matrix(all: &Tensor, shape: [usize; 2]) -> Tensor {
    let view = Tensor::strided(all.buffer().clone(), DType::U8, &shape, None, 0).unwrap();
    all.stream().into_iter().fold(view, Tensor::with_stream)
}

fn views(side: &mut Side) {
    let many = side.large() / 4 / COLUMNS;
    // A transpose moves byte by byte, so it gets few rows.
    for (from, to, rows) in
        [(2, 3, many), (4, 5, many), (3, 0, many), (0, 2, many), (1, 4, 20), (5, 1, 20)]
    {
        let (len, from, to) = (2 * rows * COLUMNS, VIEWS[from], VIEWS[to]);
        let expected = bytes(len, 9);
        to(&expected, rows).copy_from(&from(&bytes(len, 1), rows).to_vec::<u8>().unwrap()).unwrap();

        let (source, out) = (from(&produced(side, len, 1), rows), bytes(len, 9));
        swap_into(side, &source, to(&out, rows));
        assert_same(out, &expected);
        for source in [source, from(&bytes(len, 1), rows)] {
            let out = in_use(side, len);
            swap_into(side, source, to(&out, rows));
            assert_same(landed(side, &out), &expected);
        }
    }
}

fn two_devices(side: &mut Side) {
    let (worker, len) = (&side.worker, side.large() / 16);
    let devices = [side.device.id(), side.device.neighbour()];
    let spread =
        || Bundle::list(devices.iter().map(|it| worker.empty(DType::U8, &[len], it).unwrap()));
    let (first, second) = (spread(), spread());
    swap_into(side, Bundle::list([1, 2].map(|seed| produced(side, len, seed))), first.clone());
    swap_into(side, first, second.clone());
    let back = swap_into(side, second, Bundle::list([len; 2].map(blank)));
    assert_same(back, Bundle::list([1, 2].map(|seed| bytes(len, seed))));
}

fn within_a_worker(side: &mut Side) {
    let (worker, rows) = (&side.worker, side.large() / 2 / COLUMNS);
    let again = |value: &Tensor| {
        worker.send(worker.name(), "here", value).unwrap();
        worker.recv(worker.name(), "here")
    };
    let mut pinned = Attributes::default();
    (pinned.on_host, pinned.pinned) = (true, true);
    let len = 2 * rows * COLUMNS;
    for view in [VIEWS[0], VIEWS[2], VIEWS[4]] {
        let (source, expected) = (view(&produced(side, len, 1), rows), view(&bytes(len, 1), rows));
        let moved =
            again(&source).device(side.device.neighbour()).wait().unwrap().into_tensor().unwrap();
        assert_eq!(*moved.device(), side.device.neighbour());
        assert_same(again(&moved).device(DeviceId::CPU).wait().unwrap(), &expected);

        let on_host = again(&source).device(side.device.id()).attributes(pinned).wait().unwrap();
        assert_same(&on_host, &expected);
        for source in [on_host.into_tensor().unwrap(), expected.clone(), moved] {
            let (out, whole) = (in_use(side, len), bytes(len, 9));
            again(&source).out(view(&out, rows)).wait().unwrap();
            view(&whole, rows).copy_from(&expected.to_vec::<u8>().unwrap()).unwrap();
            assert_same(landed(side, &out), whole);
        }
    }
}

fn fetched(side: &mut Side) {
    let rows = side.large() / 4 / COLUMNS;
    let (len, wanted) = (rows * COLUMNS, Vec::from_iter(pages(rows / 2, 4)));
    let pool = matrix(&produced(side, len, 1), [rows, COLUMNS]);
    let publication = side.worker.publish("pool", pool).unwrap();
    let select = Select::Index(vec![Index::Pages(wanted.iter().map(|&it| it as i64).collect())]);
    let fetch = side.worker.fetch(side.peer, "pool").select(select).device(side.device.id());
    let fetched = side.device.download(&fetch.wait().unwrap().into_tensor().unwrap());
    let expected = matrix(&bytes(len, 1), [rows, COLUMNS]).pages(0, wanted).unwrap();
    assert!(fetched.to_vec::<u8>().unwrap() == expected.to_vec::<u8>().unwrap());
    side.barrier("fetched");
    publication.withdraw(None).wait().unwrap();
    held_streams::fetches(side);
}

fn cancelled(side: &mut Side) {
    let len = side.large() * 2;
    let (source, out) = (produced(side, len, 1), side.device.blank(len));
    side.device.synchronize(1);
    for delay_us in [0, 500, 2_000, 8_000] {
        let delivery = side.worker.send(side.peer, "k", &source).unwrap();
        let mut receive = side.worker.recv(side.peer, "k").out(&out).start().unwrap();
        let outcome = receive.wait_for(Duration::from_micros(delay_us)).unwrap_or_else(|| {
            receive.cancel();
            receive.wait()
        });
        let at_once = side.device.download(&out);
        // A cancel may lose the race. Otherwise the value is still there for the next receive.
        if outcome.is_err() {
            assert_fails(outcome, Code::Cancelled);
            let next = side.worker.recv(side.peer, "k").device(side.device.id()).wait().unwrap();
            assert_pattern(side.device.download(&next.into_tensor().unwrap()), len, 1);
            assert_same(side.device.download(&out), at_once);
        } else {
            assert_pattern(at_once, len, 1);
        }
        delivery.wait().unwrap();
        side.device.upload_later(out.clone(), &blank(len), 2);
        side.device.synchronize(2);
    }
}

fn errors(side: &mut Side) {
    let (worker, device) = (&side.worker, side.device.id());
    let unknown = DeviceId::new(device.device_type().clone(), 999);
    assert_fails(worker.empty(DType::U8, &[8], &unknown), Code::InvalidArgument);
    let error =
        assert_fails(worker.recv(side.peer, "k").device(unknown).wait(), Code::InvalidArgument);
    assert!(error.to_string().contains(&device.to_string()), "{error}");

    // One row over and over: 1 TiB, which takes the sender no memory.
    let (row, shape) = (blank(4 << 20), [side.scaled(1 << 18, 1 << 11), 4 << 20]);
    assert_fails(worker.empty(DType::U8, &shape, &device), Code::ResourceExhausted);
    let huge = Tensor::strided(row.buffer().clone(), DType::U8, &shape, Some(&[0, 1]), 0).unwrap();
    let delivery = worker.send(side.peer, "huge", huge).unwrap();
    assert_fails(worker.recv(side.peer, "huge").device(device).wait(), Code::ResourceExhausted);
    side.barrier("refused");
    delivery.cancel();
    assert_fails(delivery.wait(), Code::Cancelled);

    let (len, out) = (side.large() / 4, in_use(side, side.large() / 4));
    swap_into(side, produced(side, len, 2), &out);
    assert_pattern(landed(side, &out), len, 2);
}
