//! Contexts, and the order against a framework's streams.

use std::{sync::Arc, time::Duration};

use futures::FutureExt;
use integration_tests::{
    Accelerator,
    cuda::Gpu,
    data::{assert_pattern, assert_same, blank, bytes, eventually},
};
use tensorlane::{
    Attributes, Bundle, Code, Copier, CopyFunction, CopyOptions, Cuda, DType, DeviceId, DeviceType,
    Region, Registry, Stream, Value, block_on, worker,
};

use crate::{
    Driver, GPU, MIB, copy,
    framework::{capture, pinned, write_later},
    hold, start,
};

/// How long something that must not happen is given to happen.
const A_WHILE: Duration = Duration::from_millis(100);

#[test]
fn a_worker_finds_its_gpus_and_makes_no_context_before_it_uses_one() {
    let driver = Driver::new();
    let (a, b) = (start("a"), start("b"));
    a.add_peer("b", b.address()).unwrap();
    a.send("b", "k", bytes(MIB, 1)).unwrap();
    assert_pattern(b.recv("a", "k").wait().unwrap(), MIB, 1);
    assert!(!block_on(a.route("b", &Cuda::device(1), &GPU)).unwrap().staged);
    assert!(Cuda::load().unwrap().describe(&GPU).unwrap().starts_with("stand-in 0, 4 GiB"));
    assert_eq!(driver.live("contexts"), 0);

    // Nor does receiving a GPU's bytes on the host make one, there or on any other GPU.
    let source = a.empty(DType::U8, &[MIB], &Cuda::device(1)).unwrap();
    let retained = driver.calls(["cuDevicePrimaryCtxRetain"], || {
        copy(&a, &bytes(MIB, 2), &source).unwrap();
        a.send("b", "k", &source).unwrap();
        assert_pattern(b.recv("a", "k").wait().unwrap(), MIB, 2);
    });
    assert_eq!((retained, driver.live("contexts")), ([0], 1));
}

#[test]
fn a_driver_that_is_old_broken_or_without_gpus_is_unavailable_and_workers_start_all_the_same() {
    for (name, value, words) in [
        ("version", 11_040, "the driver is for CUDA 11.4"),
        ("devices", 0, "cuInit failed"),
        ("fail:cuInit", 803, "CUDA error 803"),
        ("fail:cuDeviceGetCount", 4242, "an unknown error (CUDA error 4242)"),
    ] {
        let driver = Driver::new();
        driver.set(name, value);
        let error = Cuda::load().unwrap_err();
        assert!(error.code() == Code::Unavailable && error.message().contains(words), "{error}");
        assert_eq!(
            start("a").empty(DType::U8, &[8], &GPU).unwrap_err().code(),
            Code::InvalidArgument
        );
    }
    let _driver = Driver::new();
    assert!(worker("a").cuda(None).start().unwrap().empty(DType::U8, &[8], &GPU).is_err());
}

#[test]
fn calls_leave_the_callers_context_current() {
    let _driver = Driver::new();
    let (worker, other) = (start("a"), Gpu::new(1));
    other.within(|| {
        let (tensor, out) = (worker.empty(DType::U8, &[MIB], &GPU).unwrap(), blank(MIB));
        copy(&worker, &bytes(MIB, 1), &tensor).and(copy(&worker, &tensor, &out)).unwrap();
        assert_pattern(out, MIB, 1);
    });
}

#[test]
fn a_send_waits_for_the_work_before_it_and_no_later_work_and_blocks_no_thread() {
    let _driver = Driver::new();
    let one_thread = |name| worker(name).settings(|it| it.bulk_threads = 1).start().unwrap();
    let (gpu, a, b) = (Gpu::new(0), one_thread("a"), one_thread("b"));
    a.add_peer("b", b.address()).unwrap();
    let [early, late] = [(); 2].map(|()| gpu.blank(MIB));
    let before = hold(&gpu, gpu.stream(1));
    a.send("b", "early", gpu.upload_later(early, &bytes(MIB, 1), 1)).unwrap();
    let _after = hold(&gpu, gpu.stream(1));
    let mut receive = b.recv("a", "early").start().unwrap();

    // Meanwhile the only bulk thread moves other memory of the same device.
    a.send("b", "late", gpu.upload_later(late, &bytes(MIB, 2), 2)).unwrap();
    assert_pattern(b.recv("a", "late").wait().unwrap(), MIB, 2);
    assert!(receive.wait_for(A_WHILE).is_none());
    drop(before);
    assert_pattern(receive.wait().unwrap(), MIB, 1);
}

#[test]
fn a_tensor_that_names_no_stream_waits_for_the_default_one() {
    let _driver = Driver::new();
    let (gpu, worker) = (Gpu::new(0), start("a"));
    let (tensor, busy) = (gpu.blank(MIB), hold(&gpu, Cuda::LEGACY_STREAM));
    copy(&worker, &bytes(MIB, 1), &tensor.clone().with_stream(Cuda::NO_STREAM)).unwrap();
    worker.send("a", "k", tensor).unwrap();
    let mut receive = worker.recv("a", "k").device(DeviceId::CPU).start().unwrap();
    assert!(receive.wait_for(A_WHILE).is_none());
    drop(busy);
    assert_pattern(receive.wait().unwrap(), MIB, 1);
}

#[test]
fn a_receive_that_waits_for_its_destination_can_be_cancelled_and_has_written_nothing() {
    let _driver = Driver::new();
    let (gpu, worker) = (Gpu::new(0), start("a"));
    let (out, _busy) = (gpu.blank(MIB).with_stream(gpu.stream(2)), hold(&gpu, gpu.stream(2)));
    worker.send("a", "k", bytes(MIB, 1)).unwrap();
    let error = worker.recv("a", "k").out(&out).timeout(A_WHILE).wait().unwrap_err();
    assert_eq!(error.code(), Code::DeadlineExceeded);
    assert_same(gpu.download(&out), blank(MIB));
    assert_pattern(worker.recv("a", "k").wait().unwrap(), MIB, 1);
}

#[test]
fn a_cancelled_receive_ends_only_once_its_queued_copies_have_run() {
    let driver = Driver::new();
    let (gpu, worker, len) = (Gpu::new(0), start("a"), 32 * MIB);
    let (out, queued) = (gpu.blank(len), || driver.stand_in.get("calls:cuMemcpyAsync"));
    let before = queued();
    driver.set("delay_us", 500_000);
    worker.send("a", "k", bytes(len, 1)).unwrap();
    let receive = worker.recv("a", "k").out(&out).start().unwrap();
    eventually(|| queued() > before);
    receive.cancel();
    assert_eq!(receive.wait().unwrap_err().code(), Code::Cancelled);

    // The windows that were queued have landed, and no more were started.
    driver.set("delay_us", 0);
    let landed = gpu.download(&out).to_vec::<u8>().unwrap();
    assert!(landed[0] != 0 && landed[len - 1] == 0);
    worker.recv("a", "k").wait().unwrap();
}

#[test]
fn neither_a_small_copy_nor_a_deadline_waits_for_a_large_copy_on_the_same_stream() {
    let driver = Driver::new();
    let (gpu, worker, len) = (Gpu::new(0), start("a"), 64 * MIB);
    let [large, small, stopped] = [len, MIB, len].map(|len| gpu.blank(len));
    let (source, queued) = (bytes(len, 1), || driver.stand_in.get("calls:cuMemcpyAsync"));
    let before = queued();
    // Each of the large copy's 32 windows takes this long.
    driver.set("copy_us", 300_000);
    ["large", "stopped"].iter().for_each(|name| _ = worker.send("a", name, &source).unwrap());
    let receive = worker.recv("a", "large").out(&large).start().unwrap();
    eventually(|| queued() > before);

    let error = worker.recv("a", "stopped").out(&stopped).timeout(A_WHILE).wait().unwrap_err();
    assert!(error.code() == Code::DeadlineExceeded && queued() - before < 32, "{error}");
    copy(&worker, &bytes(MIB, 2), &small).unwrap();
    assert!(queued() - before < 32);
    driver.set("copy_us", 0);
    receive.wait().unwrap();
    assert_pattern(gpu.download(&large), len, 1);
    assert_pattern(gpu.download(&small), MIB, 2);
    worker.recv("a", "stopped").wait().unwrap();
}

#[test]
fn a_copy_by_hand_waits_for_its_source_and_if_told_so_for_its_destination() {
    let _driver = Driver::new();
    let (gpu, cuda) = (Gpu::new(0), Cuda::load().unwrap());
    for sync in [true, false] {
        let (source, out) = (gpu.blank(MIB), gpu.blank(MIB));
        let busy = (!sync).then(|| hold(&gpu, gpu.stream(2)));
        let source = gpu.upload_later(source, &bytes(MIB, 1), 1);
        // The destination's stream is by far the slower.
        gpu.launch(gpu.stream(2), || std::thread::sleep(A_WHILE));
        let out = gpu.upload_later(out, &bytes(MIB, 9), 2);
        let mut options = CopyOptions::default();
        options.sync_dst_compute = sync;
        let (src, dst) = (Region::source(source).unwrap(), Region::destination(&out).unwrap());
        block_on(cuda.copy(src, dst, options)).unwrap();
        assert_pattern(gpu.download(&out), MIB, 1);
        drop(busy);
        gpu.synchronize(2);
        assert_pattern(gpu.download(&out), MIB, if sync { 1 } else { 9 });
    }
}

#[test]
fn a_copier_waits_for_the_default_stream_of_the_thread_that_starts_it() {
    let _driver = Driver::new();
    let (gpu, cuda, mut registry) = (Gpu::new(0), Cuda::load().unwrap(), Registry::new());
    registry.register(Cuda::TYPE, DeviceType::CPU, Arc::new(cuda.clone())).unwrap();
    let copier = Copier::new(Arc::new(registry), cuda.devices());
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    // The second member's turn comes only after a wait for the first.
    let members = [gpu.stream(1), Cuda::PER_THREAD_STREAM].map(|it| gpu.blank(8).with_stream(it));
    let (src, dst) =
        (Value::from(Bundle::list(members)), Value::from(Bundle::list([8, 8].map(blank))));
    let options = CopyOptions::default();
    for mut copy in [
        copier.copy_into(&src, &dst, options).boxed(),
        copier
            .copy_to(&src, &DeviceId::CPU, Attributes::default(), options)
            .map(|it| it.map(drop))
            .boxed(),
    ] {
        let [first, second] = [gpu.stream(1), Cuda::PER_THREAD_STREAM].map(|it| hold(&gpu, it));
        assert!(runtime.block_on(async { futures::poll!(&mut copy) }).is_pending());
        drop(first);
        std::thread::scope(|scope| {
            let elsewhere = scope.spawn(|| runtime.block_on(copy));
            std::thread::sleep(5 * A_WHILE);
            assert!(!elsewhere.is_finished());
            drop(second);
            elsewhere.join().unwrap().unwrap();
        });
    }
}

#[test]
fn a_stream_of_another_gpu_or_in_a_capture_is_refused_at_the_call() {
    let _driver = Driver::new();
    let (gpu, other, worker) = (Gpu::new(0), Gpu::new(1), start("a"));
    let send =
        |stream: Stream| worker.send("a", "k", gpu.blank(8).with_stream(stream)).unwrap_err();
    let error = send(other.stream(1));
    assert!(
        error.code() == Code::InvalidArgument && error.message().contains("of GPU:0"),
        "{error}"
    );
    let (tensor, pinned) = (gpu.blank(8), pinned(8));
    let errors = capture(&gpu, || {
        [tensor, pinned].map(|it| worker.send("a", "k", it.with_stream(gpu.stream(1))).unwrap_err())
    });
    assert!(errors.iter().all(|error| error.code() == Code::FailedPrecondition));
}

#[test]
fn a_pinned_tensor_is_read_and_written_after_the_stream_that_it_names() {
    let _driver = Driver::new();
    let gpu = Gpu::new(1);
    for transport in ["shm", "tcp"] {
        let [a, b] = ["a", "b"].map(|it| worker(it).transports([transport]).start().unwrap());
        a.add_peer("b", b.address()).unwrap();
        // Inline, streamed and in bulk; to a peer and to itself; on both kinds of stream.
        for (len, to) in [8, 100_000, 3 * MIB].into_iter().flat_map(|it| [(it, &b), (it, &a)]) {
            for stream in [gpu.stream(1), Cuda::LEGACY_STREAM] {
                let (source, out) =
                    (pinned(len).with_stream(stream), pinned(len).with_stream(stream));
                let busy = write_later(&gpu, &source, 1);
                let delivery = a.send(to.name(), "k", &source).unwrap();
                let mut receive = to.recv("a", "k").start().unwrap();
                assert!(receive.wait_for(A_WHILE / 5).is_none());
                drop(busy);
                assert_pattern(receive.wait().unwrap(), len, 1);
                delivery.wait().unwrap();

                let busy = write_later(&gpu, &out, 9);
                a.send(to.name(), "k", bytes(len, 2)).unwrap();
                let mut receive = to.recv("a", "k").out(&out).start().unwrap();
                assert!(receive.wait_for(A_WHILE / 5).is_none());
                drop(busy);
                receive.wait().unwrap();
                assert_pattern(out, len, 2);
            }
        }
    }
}

#[test]
fn a_pinned_tensor_whose_stream_was_idle_is_marked_anew_each_time() {
    let driver = Driver::new();
    let (gpu, worker) = (Gpu::new(0), start("a"));
    worker.send("a", "k", bytes(8, 1)).unwrap();
    let (out, mut returned) = (pinned(8).with_stream(gpu.stream(1)), None);
    let receive = || returned = worker.recv("a", "k").out(&out).wait().unwrap().into_tensor().ok();
    assert_eq!(driver.calls(["cuEventRecord"], receive), [0]);

    let (source, copy) = (returned.unwrap(), gpu.blank(8));
    let busy = write_later(&gpu, &source, 2);
    worker.send("a", "k", &source).unwrap();
    let mut receive = worker.recv("a", "k").start().unwrap();
    let (src, dst) = (Region::source(&source).unwrap(), Region::destination(&copy).unwrap());
    let mut copying = Box::pin(worker.copy(src, dst));
    assert!((&mut copying).now_or_never().is_none() && receive.wait_for(A_WHILE).is_none());
    drop(busy);
    assert_pattern(receive.wait().unwrap(), 8, 2);
    block_on(copying).unwrap();
    assert_pattern(gpu.download(&copy), 8, 2);
}
