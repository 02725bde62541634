//! Which driver calls a copy becomes.

use integration_tests::{
    Accelerator,
    cuda::Gpu,
    data::{assert_pattern, assert_same, blank, bytes, tensor},
};
use tensorlane::{Code, CopyFunction, CopyOptions, Cuda, DType, Region, Tensor, Worker, block_on};

use crate::{Driver, GPU, MIB, copy, start};

const COPIES: [&str; 4] =
    ["cuMemcpyAsync", "cuMemcpy2DAsync_v2", "cuMemcpyBatchAsync", "cuEventSynchronize"];
const POOL: [usize; 2] = [2000, 1024];

fn pool(worker: &Worker, seed: u64) -> Tensor {
    let pool = worker.empty(DType::U8, &POOL, &GPU).unwrap();
    copy(worker, &tensor(DType::U8, &POOL, seed), &pool).map(|()| pool).unwrap()
}

fn pages(pool: &Tensor) -> Tensor {
    pool.pages(0, (0..1000).rev().map(|at| at * 2)).unwrap()
}

fn columns(pool: &Tensor) -> Tensor {
    pool.select(&[(..).into(), (8..520).into()]).unwrap()
}

/// The calls that gathering this view to the host takes, which must be those of scattering it.
fn calls_for(driver: &Driver, view: fn(&Tensor) -> Tensor) -> [i64; 4] {
    let worker = start("a");
    let (source, out) = (pool(&worker, 1), pool(&worker, 2));
    let packed = Tensor::zeros(DType::U8, view(&source).shape()).unwrap();
    let gather = driver.calls(COPIES, || copy(&worker, &view(&source), &packed).unwrap());
    let scatter = driver.calls(COPIES, || copy(&worker, &packed, &view(&out)).unwrap());
    assert_same(&packed, view(&tensor(DType::U8, &POOL, 1)));
    let (expected, whole) = (tensor(DType::U8, &POOL, 2), tensor(DType::U8, &POOL, 3));
    view(&expected).copy_from(&packed.to_vec::<u8>().unwrap()).unwrap();
    copy(&worker, &out, &whole).unwrap();
    assert_same(whole, expected);
    assert_eq!(gather, scatter);
    gather
}

#[test]
fn without_the_kernel_a_thousand_pages_are_one_batch_and_strided_rows_one_2d_copy() {
    let driver = Driver::new();
    driver.set("no_jit", 1);
    assert_eq!(calls_for(&driver, pages), [0, 0, 1, 1]);
    assert_eq!(calls_for(&driver, columns), [0, 1, 0, 1]);
}

#[test]
fn without_batches_or_2d_copies_the_pieces_are_queued_and_waited_for_once() {
    let driver = Driver::new();
    driver.set("no_jit", 1);
    driver.set("fail:cuMemcpy2DAsync_v2", 1);
    assert_eq!(calls_for(&driver, columns), [0, 1, 1, 1]);
    driver.set("fail:cuMemcpyBatchAsync", 801);
    assert_eq!(calls_for(&driver, pages), [1000, 0, 1, 1]);
    driver.set("version", 12_060);
    assert_eq!(calls_for(&driver, pages), [1000, 0, 0, 1]);
}

#[test]
fn pinned_memory_is_copied_in_one_call_and_pageable_memory_through_4_mib() {
    let driver = Driver::new();
    let (worker, len) = (start("a"), 20 * MIB);
    let on_gpu = worker.empty(DType::U8, &[len], &GPU).unwrap();
    assert_eq!(
        driver.calls(COPIES, || copy(&worker, &bytes(len, 1), &on_gpu).unwrap()),
        [10, 0, 0, 10]
    );
    assert_eq!(driver.live("pinned"), 4 * MIB as i64);

    let mut attributes = tensorlane::Attributes::default();
    (attributes.on_host, attributes.pinned) = (true, true);
    worker.send("a", "k", on_gpu).unwrap();
    let receive = worker.recv("a", "k").device(GPU).attributes(attributes);
    assert_eq!(
        driver.calls(COPIES, || assert_pattern(receive.wait().unwrap(), len, 1)),
        [1, 0, 0, 1]
    );
}

#[test]
fn each_direction_has_streams_of_its_own_chosen_by_the_index_modulo_their_number() {
    let driver = Driver::new();
    let (gpu, cuda) = (Gpu::new(0), Cuda::load().unwrap());
    let (host, first, second) = (blank(64), gpu.blank(64), gpu.blank(64));
    for (src, dst) in [(&host, &first), (&first, &host), (&first, &second)] {
        let created = [0, 0, 1, 2, 3, usize::MAX].map(|stream_index| {
            let mut options = CopyOptions::default();
            options.stream_index = stream_index;
            let (src, dst) = (Region::source(src).unwrap(), Region::destination(dst).unwrap());
            driver.calls(["cuStreamCreate"], || block_on(cuda.copy(src, dst, options)).unwrap())[0]
        });
        assert_eq!(created, [1, 0, 1, 1, 0, 0]);
    }
}

#[test]
fn two_gpus_copy_by_peer_access_where_they_and_the_memory_have_it() {
    let functions = ["cuCtxEnablePeerAccess", "cuLaunchKernel", "cuMemcpyPeerAsync"];
    // Short runs would go through the host where there is no peer access.
    let pages = |pool: &Tensor| {
        let pool = Tensor::strided(pool.buffer().clone(), DType::U8, &[20, 100 << 10], None, 0);
        pool.unwrap().pages(0, (0..20).rev()).unwrap()
    };
    for (peer_access, pooled, expected) in
        [(1, 0, [1, 1, 0]), (1, 1, [1, 0, 20]), (0, 0, [0, 0, 20])]
    {
        let driver = Driver::new();
        driver.set("peer_access", peer_access);
        driver.set("pooled", pooled);
        let worker = start("a");
        let source = pages(&pool(&worker, 1));
        let there = worker.empty(DType::U8, source.shape(), &Cuda::device(1)).unwrap();
        // The second time, access is on already.
        for _ in 0..2 {
            assert_eq!(
                driver.calls(functions, || copy(&worker, &source, &there).unwrap()),
                expected
            );
        }
        let out = Tensor::zeros(DType::U8, source.shape()).unwrap();
        copy(&worker, &there, &out).unwrap();
        assert_same(out, pages(&tensor(DType::U8, &POOL, 1)));
    }
}

#[test]
fn a_failed_copy_fails_its_operation_and_leaves_the_workers_usable() {
    for (failing, status, code) in [
        ("fail:cuStreamCreate", 2, Code::ResourceExhausted),
        ("fail:cuMemHostAlloc", 2, Code::ResourceExhausted),
        ("fail:cuMemcpyAsync", 999, Code::Internal),
        ("fail:cuEventRecord", 999, Code::Internal),
        ("fault", 700, Code::Internal),
    ] {
        let driver = Driver::new();
        let (a, b, len) = (start("a"), start("b"), 5 * MIB);
        a.add_peer("b", b.address()).unwrap();
        let out = b.empty(DType::U8, &[len], &GPU).unwrap().with_stream(Cuda::NO_STREAM);
        let delivery = a.send("b", "k", bytes(len, status as u64)).unwrap();
        driver.set(failing, status);
        let error = b.recv("a", "k").out(&out).wait().unwrap_err();
        assert!(
            error.code() == code && error.message().contains(&format!("error {status}")),
            "{error}"
        );
        driver.set(failing, 0);

        let back = blank(len);
        b.recv("a", "k").out(&out).wait().and(delivery.wait()).and(copy(&b, &out, &back)).unwrap();
        assert_pattern(back, len, status as u64);
    }
}
