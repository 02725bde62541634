//! The pools, and a framework's memory.

use std::sync::Arc;

use integration_tests::{
    Accelerator,
    cuda::Gpu,
    data::{assert_pattern, blank, bytes, eventually},
};
use tensorlane::{
    Code, Copier, CopyOptions, Cuda, DType, DeviceId, DeviceType, Registry, Tensor, block_on,
};

use crate::{
    Driver, GPU, MIB, copy,
    framework::{capture, pinned},
    hold, start,
};

#[test]
fn a_freed_block_is_reused_but_not_while_a_kernel_may_be_using_it() {
    let driver = Driver::new();
    let (gpu, worker) = (Gpu::new(0), start("a"));
    // Large enough that the pool sees to it at once.
    let allocate = || worker.empty(DType::U8, &[256 * MIB], &GPU).unwrap();
    let (first, busy) = (allocate(), hold(&gpu, gpu.stream(1)));
    let address = first.address();
    drop(first);
    eventually(|| driver.live("waiting") > 0);
    let mut held = vec![allocate()];
    assert_ne!(held[0].address(), address);

    drop(busy);
    while held.last().unwrap().address() != address {
        assert!(held.len() < 12, "the block never came back");
        std::thread::sleep(std::time::Duration::from_millis(200));
        let before = driver.live("allocations");
        held.push(allocate());
        // The same address may also be a new allocation.
        assert!(held.last().unwrap().address() != address || driver.live("allocations") <= before);
    }
}

#[test]
fn a_driver_whose_frees_do_not_wait_is_found_out_and_no_block_is_reused_early() {
    let driver = Driver::new();
    driver.set("hasty_frees", 1);
    let (gpu, worker) = (Gpu::new(0), start("a"));
    let allocate = || worker.empty(DType::U8, &[256 * MIB], &GPU).unwrap();
    let (first, _busy) = (allocate(), hold(&gpu, gpu.stream(1)));
    let (address, waits) = (first.address(), || driver.stand_in.get("calls:cuCtxSynchronize"));
    let before = waits();
    drop(first);
    eventually(|| waits() > before);
    assert_ne!(allocate().address(), address);
}

#[test]
fn dropped_tensors_are_reused_and_freed_without_breaking_a_graph_capture() {
    let driver = Driver::new();
    let (gpu, worker) = (Gpu::new(0), start("a"));
    let allocate = |len| worker.empty(DType::U8, &[len], &GPU).unwrap();
    let tensors = [8, MIB, 256 * MIB].map(allocate);
    let frees = || driver.stand_in.get("calls:cuMemFree_v2");
    capture(&gpu, || {
        let before = frees();
        drop((tensors, pinned(MIB)));
        eventually(|| frees() > before);
        copy(&worker, &bytes(MIB, 1), &allocate(MIB)).unwrap();
        eventually(|| driver.live("allocations") == 0);
    });
}

#[test]
fn the_pool_gives_its_blocks_back_when_memory_is_short_and_when_they_are_idle() {
    let driver = Driver::new();
    driver.set("memory", 64 * MIB as i64);
    let worker = start("a");
    let allocate = |len| worker.empty(DType::U8, &[len], &GPU);
    let first = allocate(40 * MIB).unwrap();
    let error = allocate(50 * MIB).unwrap_err();
    assert!(
        error.code() == Code::ResourceExhausted && error.message().contains("on GPU:0"),
        "{error}"
    );
    assert_eq!(allocate(usize::MAX / 16).unwrap_err().code(), Code::ResourceExhausted);
    drop(first);
    drop(allocate(50 * MIB).unwrap());
    assert_eq!(driver.live("allocations"), 1);
    eventually(|| driver.live("allocations") == 0);
}

#[test]
fn the_engines_own_buffers_are_given_back_without_breaking_a_graph_capture() {
    let driver = Driver::new();
    let (gpu, a, b) = (Gpu::new(0), start("a"), start("b"));
    let [first, second] = [(); 2].map(|()| gpu.blank(MIB).with_stream(Cuda::NO_STREAM));
    let frameworks = driver.live("pinned");
    a.add_peer("b", b.address()).unwrap();
    capture(&gpu, || {
        // A staging slot that fails, one that does not, and a lane's buffer for pageable memory.
        a.send("b", "k", bytes(MIB, 1)).unwrap();
        driver.set("fail:cuMemcpyAsync", 999);
        b.recv("a", "k").out(&first).wait().unwrap_err();
        driver.set("fail:cuMemcpyAsync", 0);
        b.recv("a", "k").out(&first).wait().unwrap();
        copy(&b, &bytes(MIB, 2), &first).unwrap();

        // With no function from a GPU to a GPU, a copy goes through the host.
        let (cuda, mut registry) = (Cuda::load().unwrap(), Registry::new());
        for (src, dst) in [(DeviceType::CPU, Cuda::TYPE), (Cuda::TYPE, DeviceType::CPU)] {
            registry.register(src, dst, Arc::new(cuda.clone())).unwrap();
        }
        let copier = Copier::new(Arc::new(registry), cuda.devices());
        block_on(copier.copy_into(&(&first).into(), &(&second).into(), CopyOptions::default()))
            .unwrap();
        assert!(driver.live("pinned") > frameworks);
        [&a, &b].iter().for_each(|worker| block_on(worker.close(None)).unwrap());
        drop((a, b, copier, cuda));
        eventually(|| driver.live("pinned") == frameworks);
    });
    assert_pattern(gpu.download(&second), MIB, 2);
}

#[test]
fn a_tensor_outlives_its_worker() {
    let _driver = Driver::new();
    let (first, out) = (start("a"), blank(MIB));
    let tensor = first.empty(DType::U8, &[MIB], &GPU).unwrap();
    copy(&first, &bytes(MIB, 1), &tensor).unwrap();
    tensorlane::block_on(first.close(None)).unwrap();
    drop(first);
    copy(&start("b"), &tensor, &out).unwrap();
    assert_pattern(out, MIB, 1);
}

#[test]
fn an_import_is_checked_and_keeps_its_owner_until_the_transfer_is_over() {
    let _driver = Driver::new();
    let (gpu, worker, host) = (Gpu::new(1), start("a"), blank(MIB));
    let memory = Arc::new(gpu.upload_later(gpu.blank(MIB), &bytes(MIB, 1), 1));
    // SAFETY: the owner holds the device memory, and the other imports are refused or empty.
    let import =
        |address, len, device| unsafe { Cuda::import(address, len, device, false, memory.clone()) };
    for (address, len, device, words) in [
        (host.address(), MIB, gpu.id(), "not in GPU memory"),
        (memory.address(), MIB, GPU, "on GPU:1, not GPU:0"),
        (memory.address(), MIB, DeviceId::CPU, "on GPU:1, not CPU:0"),
        (memory.address(), MIB + 1, gpu.id(), "outside their allocation"),
        (std::ptr::null_mut(), 0, DeviceId::CPU, "not a CUDA device"),
    ] {
        let error = import(address, len, device).unwrap_err();
        assert!(
            error.code() == Code::InvalidArgument && error.message().contains(words),
            "{error}"
        );
    }
    let nothing =
        Tensor::from_buffer(import(std::ptr::null_mut(), 0, gpu.id()).unwrap(), DType::U8, &[0]);
    copy(&worker, &nothing.unwrap(), &blank(0)).unwrap();

    let view =
        Tensor::from_buffer(import(memory.address(), MIB, gpu.id()).unwrap(), DType::U8, &[MIB]);
    worker.send("a", "k", view.unwrap().with_stream(gpu.stream(1))).unwrap();
    assert_eq!(Arc::strong_count(&memory), 2);
    assert_pattern(worker.recv("a", "k").out(host).wait().unwrap(), MIB, 1);
    eventually(|| Arc::strong_count(&memory) == 1);
}

#[test]
fn the_kits_gpu_frees_nothing_while_late_work_is_meant_to_be_pending() {
    let driver = Driver::new();
    let (gpu, frees) = (Gpu::new(0), ["cuMemFree_v2", "cuMemFreeHost"]);
    assert_eq!(driver.calls(frees, || drop(gpu.download(&gpu.blank(8)))), [0, 0]);
    assert_eq!(driver.calls(frees, || gpu.synchronize(1)), [1, 2]);
}
