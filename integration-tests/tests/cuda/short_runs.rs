//! Views with short runs reach the kernel on every path, and the driver copies where it cannot.

use std::{
    io::{BufRead, BufReader, Read, Write},
    process::{Command, Stdio},
    sync::{Arc, Mutex},
};

use integration_tests::{
    cuda::Gpu,
    data::{assert_same, blank, bytes, eventually},
    subprocess::alone,
};
use tensorlane::{Cuda, DType, Index, Tensor, Worker, worker};

use crate::{
    Driver, GPU, MIB,
    framework::{Segment, UNSHARED, capture},
    gather::{Place, allocate, copy, get, put, shuffled, strided},
    hold,
};

const CALLS: [&str; 4] =
    ["cuLaunchKernel", "cuMemcpyAsync", "cuMemcpy2DAsync_v2", "cuMemcpyBatchAsync"];
const POOL: usize = 2 * MIB;

/// Each is of half of `all`. The first repeats, and so is only a source.
fn views(all: &Tensor) -> [Tensor; 6] {
    let every = |step| Index::Slice { start: None, stop: None, step };
    let flat = strided(all, DType::U32, &[POOL / 4], &[1], 0);
    [
        strided(all, DType::U32, &[POOL / 8], &[0], 64),
        flat.select(&[every(2)]).unwrap(),
        flat.select(&[every(-2)]).unwrap(),
        strided(all, DType::U16, &[512, 1024], &[1, 512], 0),
        strided(all, DType::U8, &[2048, 512], &[1024, 1], 8),
        shuffled(all, 256, 1),
    ]
}

fn dense_like(view: &Tensor, all: &Tensor) -> Tensor {
    Tensor::strided(all.buffer().clone(), view.dtype(), view.shape(), None, 0).unwrap()
}

fn packed(view: &Tensor) -> Tensor {
    Tensor::from_vec(&[view.nbytes()], view.to_vec::<u8>().unwrap()).unwrap()
}

#[test]
fn a_local_copy_of_a_view_is_one_launch_beside_one_copy_of_its_table_and_one_over_the_bus() {
    let driver = Driver::new();
    let (cuda, host) = (Cuda::load().unwrap(), bytes(POOL, 1));
    let pool = put(&cuda, Place::Gpu(0), &host);
    for (place, copies) in [(Place::Gpu(0), 1), (Place::Pinned, 2), (Place::Pageable, 2)] {
        for (at, (view, expected)) in views(&pool).iter().zip(views(&host)).enumerate() {
            let out = allocate(&cuda, place, MIB);
            assert_eq!(driver.calls(CALLS, || copy(&cuda, view, &out)), [1, copies, 0, 0]);
            assert_same(get(&cuda, &out), packed(&expected));
            if at > 0 {
                assert_eq!(driver.calls(CALLS, || copy(&cuda, &out, view)), [1, copies, 0, 0]);
            }
        }
    }
    assert_eq!(driver.stand_in.get("last_priority").signum(), -1);
}

#[test]
fn the_kernel_crosses_the_bus_only_for_small_mapped_pages_and_then_in_few_blocks() {
    // The calls, and whether the kernel touches the host's memory.
    for (page, unmapped, expected) in [
        (4096, 0, ([1, 1, 0, 0], true)),
        (4096, 1, ([1, 2, 0, 0], false)),
        (64, 0, ([1, 2, 0, 0], false)),
        (64 << 10, 0, ([0, 0, 0, 1], false)),
    ] {
        let (driver, count) = (Driver::new(), 2 * MIB / page);
        driver.set("unmapped", unmapped);
        let (cuda, host) = (Cuda::load().unwrap(), bytes(4 * MIB, 1));
        let pinned = shuffled(&put(&cuda, Place::Pinned, &host), count, 1);
        let pool = shuffled(&allocate(&cuda, Place::Gpu(0), 4 * MIB), count, 2);
        let back = shuffled(&allocate(&cuda, Place::Pinned, 4 * MIB), count, 3);
        for (src, dst) in [(&pinned, &pool), (&pool, &back)] {
            let before = driver.stand_in.get("kernel_host_spans");
            let calls = driver.calls(CALLS, || copy(&cuda, src, dst));
            assert_eq!((calls, driver.stand_in.get("kernel_host_spans") > before), expected);
            assert!(!expected.1 || driver.stand_in.get("last_blocks") <= 16);
        }
        assert_same(back, shuffled(&host, count, 1));
    }
}

#[test]
fn a_view_reaches_a_gpu_without_peer_access_through_both_kernels() {
    let driver = Driver::new();
    driver.set("peer_access", 0);
    let (cuda, host) = (Cuda::load().unwrap(), bytes(POOL, 1));
    let (pool, out) = (put(&cuda, Place::Gpu(0), &host), allocate(&cuda, Place::Gpu(1), POOL));
    for (view, expected) in views(&pool).iter().zip(views(&host)) {
        let out = &views(&out)[3];
        let calls =
            driver.calls(["cuLaunchKernel", "cuMemcpyPeerAsync"], || copy(&cuda, view, out));
        assert_eq!(calls, [2, 0]);
        assert_same(get(&cuda, out), packed(&expected));
    }
}

fn start_with(name: &str, transport: &str) -> Worker {
    worker(name).transports([transport]).start().unwrap()
}

/// Receives each of the views of a pool from `a`, and returns the calls that each took.
fn receive_views(driver: &Driver, b: &Worker, send: impl Fn(usize)) -> [[i64; 4]; 6] {
    let (cuda, expected) = (Cuda::load().unwrap(), views(&bytes(POOL, 1)));
    let pool = allocate(&cuda, Place::Gpu(0), POOL);
    std::array::from_fn(|at| {
        let out = if at == 0 { dense_like(&expected[0], &pool) } else { views(&pool)[at].clone() };
        let calls = driver.calls(CALLS, || {
            send(at);
            b.recv("a", "k").out(&out).wait().unwrap();
        });
        assert_same(get(&cuda, &out), packed(&expected[at]));
        calls
    })
}

#[test]
fn staging_packs_and_unpacks_each_slot_with_one_launch() {
    let driver = Driver::new();
    let (cuda, a, b) = (Cuda::load().unwrap(), start_with("a", "tcp"), start_with("b", "tcp"));
    a.add_peer("b", b.address()).unwrap();
    let sent = views(&put(&cuda, Place::Gpu(0), &bytes(POOL, 1)));
    let calls = receive_views(&driver, &b, |at| drop(a.send("b", "k", &sent[at]).unwrap()));
    assert_eq!(calls[0], [1, 3, 0, 0]);
    assert_eq!(calls[1..], [[2, 4, 0, 0]; 5]);
}

#[test]
fn any_view_goes_by_ipc_in_one_launch() {
    const PEER: &str = "TENSORLANE_TEST_PEER";
    let driver = Driver::new();
    if let Ok(address) = std::env::var(PEER) {
        let (cuda, a) = (Cuda::load().unwrap(), start_with("a", "shm"));
        a.add_peer("b", &address).unwrap();
        let sent = views(&put(&cuda, Place::Gpu(0), &bytes(POOL, 1)));
        for at in BufReader::new(std::io::stdin().by_ref()).lines() {
            a.send("b", "k", &sent[at.unwrap().parse::<usize>().unwrap()]).unwrap().wait().unwrap();
        }
        return assert_eq!(driver.stand_in.get("calls:cuLaunchKernel"), 0);
    }
    let (b, mut sender) = (start_with("b", "shm"), Command::new(std::env::current_exe().unwrap()));
    sender.args(["--exact", "short_runs::any_view_goes_by_ipc_in_one_launch"]);
    sender.env(PEER, b.address()).stdin(Stdio::piped()).stdout(Stdio::null());
    let mut sender = sender.spawn().unwrap();
    let orders = sender.stdin.take().unwrap();
    let calls = receive_views(&driver, &b, |at| writeln!(&orders, "{at}").unwrap());
    assert_eq!(
        (calls, b.stats().iter().map(|it| it.counters.staged_bytes).sum::<u64>()),
        ([[1, 1, 0, 0]; 6], 0)
    );
    drop((orders, b));
    assert!(sender.wait().unwrap().success());
}

/// Runs `test` in a process of its own, with a way to count the log's lines that hold some words.
fn with_log(test: fn(&Driver, fn(&str) -> usize)) {
    static LOG: Mutex<String> = Mutex::new(String::new());
    struct Log;
    impl Write for Log {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            LOG.lock().unwrap().push_str(&String::from_utf8_lossy(bytes));
            Ok(bytes.len())
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    alone(&[], move || {
        tracing_subscriber::fmt().with_writer(|| Log).with_max_level(tracing::Level::WARN).init();
        test(&Driver::new(), |words| LOG.lock().unwrap().matches(words).count())
    });
}

/// The calls with which `count` pages come to the host.
fn gather_pages(driver: &Driver, cuda: &Cuda, count: usize) -> [i64; 4] {
    let host = bytes(count * 64, 1);
    let (pages, out) = (shuffled(&put(cuda, Place::Gpu(0), &host), count, 1), blank(count * 32));
    let calls = driver.calls(CALLS, || copy(cuda, &pages, &out));
    assert_same(out, packed(&shuffled(&host, count, 1)));
    calls
}

#[test]
fn a_kernel_that_does_not_load_is_logged_and_tried_once_and_batches_stay_short() {
    with_log(|driver, logged| {
        driver.set("no_jit", 1);
        let cuda = Cuda::load().unwrap();
        for _ in 0..2 {
            assert_eq!(gather_pages(driver, &cuda, 60_000), [0, 0, 0, 15]);
        }
        assert_eq!(driver.stand_in.get("calls:cuModuleLoadDataEx"), 1);
        assert_eq!([logged("does not load"), logged("the stand-in has no compiler")], [1, 1]);
    })
}

#[test]
fn a_refused_batch_is_logged_once() {
    with_log(|driver, logged| {
        driver.set("no_jit", 1);
        driver.set("fail:cuMemcpyBatchAsync", 801);
        let cuda = Cuda::load().unwrap();
        for _ in 0..2 {
            assert!(matches!(gather_pages(driver, &cuda, 100), [0, 90..=100, 0, 1]));
        }
        assert_eq!([logged("refused a batch"), logged("CUDA error 801")], [1, 1]);
    })
}

#[test]
fn on_a_full_gpu_the_driver_copies_and_the_log_says_why() {
    with_log(|driver, logged| {
        driver.set("memory", MIB as i64);
        let cuda = Cuda::load().unwrap();
        for _ in 0..2 {
            assert_eq!(gather_pages(driver, &cuda, 1000), [0, 0, 0, 1]);
        }
        assert_eq!(logged("has no room"), 1);
    })
}

#[test]
fn on_a_full_and_busy_gpu_no_copy_waits_for_room_for_the_kernel() {
    let driver = Driver::new();
    let (gpu, cuda) = (Gpu::new(0), Cuda::load().unwrap());
    let (host, pool) = (bytes(MIB, 1), allocate(&cuda, Place::Gpu(0), POOL));
    assert_eq!(gather_pages(&driver, &cuda, 1000), [1, 2, 0, 0]);
    let (pinned, pages) = (put(&cuda, Place::Pinned, &host), shuffled(&pool, 256, 1));
    driver.set("memory", MIB as i64);
    // Making room would free the idle block of `gather_pages`, and that waits for the stream.
    let _busy = hold(&gpu, gpu.stream(1));
    assert_eq!(driver.calls(CALLS, || copy(&cuda, &pinned, &pages)), [0, 0, 0, 1]);
    assert_same(get(&cuda, &pages), host);
}

#[test]
fn the_kernel_loads_during_a_graph_capture_and_reads_across_mapped_pieces() {
    let driver = Driver::new();
    let (gpu, cuda, host) = (Arc::new(Gpu::new(0)), Cuda::load().unwrap(), bytes(4 * MIB, 1));
    let pool = Segment::new(&gpu, &[2, 2], UNSHARED).tensor(0, 4 * MIB);
    let (pages, out) = (shuffled(&pool, 512, 1).with_stream(Cuda::NO_STREAM), blank(POOL));
    copy(&cuda, &host, &pool);
    let calls = capture(&gpu, || driver.calls(CALLS, || copy(&cuda, &pages, &out)));
    assert_eq!(calls, [1, 2, 0, 0]);
    assert_same(out, packed(&shuffled(&host, 512, 1)));
}

#[test]
fn contiguous_tensors_load_no_kernel_and_the_oldest_driver_loads_it_once() {
    let driver = Driver::new();
    driver.set("version", 11_070);
    let cuda = Cuda::load().unwrap();
    get(&cuda, &put(&cuda, Place::Gpu(0), &bytes(POOL, 1)));
    assert_eq!(driver.live("modules"), 0);
    let twice =
        || (0..2).for_each(|_| assert_eq!(gather_pages(&driver, &cuda, 1000), [1, 2, 0, 0]));
    assert_eq!(driver.calls(["cuModuleLoadDataEx"], twice), [1]);
}

#[test]
fn copies_go_on_while_the_load_waits_for_a_frameworks_kernel() {
    let driver = Driver::new();
    let (gpu, cuda) = (Gpu::new(0), Cuda::load().unwrap());
    let busy = hold(&gpu, gpu.stream(1));
    assert_eq!(gather_pages(&driver, &cuda, 1000), [0, 0, 0, 1]);
    drop(busy);
    eventually(|| gather_pages(&driver, &cuda, 1000) == [1, 2, 0, 0]);
}

#[test]
fn a_failed_launch_fails_its_copy_and_the_next_one_works() {
    for failing in ["fail:cuLaunchKernel", "fail:cuEventRecord", "fault"] {
        let (driver, worker) = (Driver::new(), crate::start("a"));
        let all = worker.empty(DType::U8, &[POOL], &GPU).unwrap().with_stream(Cuda::NO_STREAM);
        let (pages, out) = (shuffled(&all, 256, 1).with_stream(Cuda::NO_STREAM), blank(MIB));
        let (sent, out) = (dense_like(&pages, &bytes(MIB, 1)), dense_like(&pages, &out));
        driver.set(failing, 700);
        let error = crate::copy(&worker, &sent, &pages).unwrap_err();
        assert!(error.message().contains("error 700"), "{error}");
        driver.set(failing, 0);
        crate::copy(&worker, &sent, &pages).and(crate::copy(&worker, &pages, &out)).unwrap();
        assert_same(out, sent);
    }
}
