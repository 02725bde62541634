//! The handles for other processes and for network cards.

use std::{
    io::{BufRead, BufReader, Read, Write},
    os::unix::{fs::FileExt, process::ExitStatusExt},
    process::{Command, Stdio},
};

use futures::FutureExt;
use integration_tests::{
    Accelerator,
    cuda::Gpu,
    data::{assert_pattern, blank, bytes, eventually},
};
use tensorlane::{Code, Cuda, DType, HandleKind, MemoryHandle, Tensor, block_on};

use crate::{Driver, GPU, MIB, hold, start};

const IS_CHILD: &str = "TENSORLANE_TEST_CHILD";

/// This test again, in a process of its own.
fn child(test: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", &format!("handles::{test}"), "--nocapture"]).env(IS_CHILD, "1");
    command
}

fn is_child() -> bool {
    std::env::var_os(IS_CHILD).is_some()
}

fn filled(gpu: &Gpu, len: usize) -> Tensor {
    let tensor = gpu.upload_later(gpu.blank(len), &bytes(len, 1), 1);
    gpu.synchronize(1);
    tensor
}

#[test]
fn an_ipc_handle_is_opened_once_checked_and_closed_with_its_last_buffer() {
    let driver = Driver::new();
    let (gpu, device) = (Gpu::new(0), Cuda::load().unwrap().devices().remove(0));
    if is_child() {
        let tensor = filled(&gpu, MIB);
        let Ok(MemoryHandle::Ipc(handle)) = device.export(tensor.buffer(), HandleKind::Ipc) else {
            panic!()
        };
        writeln!(std::io::stderr(), "{}", serde_json::json!(handle)).unwrap();
        return drop(std::io::stdin().read_to_end(&mut Vec::new()));
    }
    let mut exporter =
        child("an_ipc_handle_is_opened_once_checked_and_closed_with_its_last_buffer");
    let exporter = exporter.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut exporter = exporter.spawn().unwrap();
    let line = BufReader::new(exporter.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
    let handle: Vec<u8> = serde_json::from_str(&line).unwrap();
    let import = |handle: &[u8]| device.import(MemoryHandle::Ipc(handle.to_vec()));

    let mut buffers = Vec::new();
    let opened = driver.calls(["cuIpcOpenMemHandle_v2"], || {
        buffers.extend([(); 3].map(|()| import(&handle).unwrap()))
    });
    assert!(opened == [1] && !buffers[2].is_writable());
    assert_pattern(
        gpu.download(&Tensor::from_buffer(buffers[2].clone(), DType::U8, &[MIB]).unwrap()),
        MIB,
        1,
    );

    // It ends with the buffer's offset and length, here of two and three bytes.
    let ending = |numbers: &[u8]| [&handle[..handle.len() - 5], numbers].concat();
    assert_eq!(ending(&[0x80, 4, 0x80, 0x80, 0x40]), handle);
    let (too_long, too_far) =
        (ending(&[0x80, 4, 0x81, 0x80, 0x40]), [&[0xff; 9][..], &[1, 9]].concat());
    for bad in [too_long, ending(&too_far), handle[..40].to_vec(), vec![]] {
        assert!(import(&bad).unwrap_err().message().contains("broke the protocol"));
    }
    assert_eq!(driver.live("mappings"), 1);

    // Closing it waits for a kernel, and holds up neither the drop nor another import.
    let (busy, mut closed) = (hold(&gpu, gpu.stream(1)), device.closed(&buffers[2]));
    drop(buffers);
    eventually(|| driver.live("waiting") == 1);
    let again = import(&handle).unwrap();
    assert!((&mut closed).now_or_never().is_none());
    drop(busy);
    block_on(closed).unwrap();
    let closed = device.closed(&again);
    drop(again);
    block_on(closed).unwrap();
    assert_eq!(driver.live("mappings"), 0);
    drop(exporter.stdin.take());
    assert!(exporter.wait().unwrap().success());
}

#[test]
fn two_workers_of_one_process_stage_and_say_why() {
    let _driver = Driver::new();
    let (gpu, a, b) = (Gpu::new(0), start("a"), start("b"));
    a.add_peer("b", b.address()).unwrap();
    let delivery = a.send("b", "k", filled(&gpu, MIB)).unwrap();
    let received = b.recv("a", "k").device(GPU).wait().unwrap().into_tensor().unwrap();
    assert_pattern(gpu.download(&received), MIB, 1);
    delivery.wait().unwrap();
    let route = block_on(a.route("b", &GPU, &GPU)).unwrap();
    assert!(route.staging_reason.unwrap().message().contains("two workers of one process"));
}

#[test]
fn a_dma_buf_covers_whole_pages_and_says_where_the_buffer_starts() {
    let driver = Driver::new();
    let (gpu, device) = (Gpu::new(1), Cuda::load().unwrap().devices().remove(1));
    assert_eq!(device.pci_address().unwrap(), "0000:3c:00.0");
    let (tensor, len) = (filled(&gpu, 10_001), 10_001);
    let error = device.export(tensor.buffer(), HandleKind::DmaBuf).unwrap_err();
    assert!(error.message().contains("no dma-buf") && error.remedy().is_some(), "{error}");

    driver.set("dma_buf", 1);
    let Ok(MemoryHandle::DmaBuf(file, offset)) = device.export(tensor.buffer(), HandleKind::DmaBuf)
    else {
        panic!()
    };
    let seen = blank(len);
    std::fs::File::from(file).read_exact_at(&mut seen.write().unwrap(), offset).unwrap();
    assert_pattern(seen, len, 1);
    assert!(offset > 0 && offset == tensor.address() as u64 % 4096);
    assert_eq!(
        device.export(blank(8).buffer(), HandleKind::DmaBuf).unwrap_err().code(),
        Code::InvalidArgument
    );
}

#[test]
fn an_address_is_offered_to_a_card_only_with_peer_memory() {
    if !is_child() {
        for said in ["0", "1", "yes"] {
            let mut child = child("an_address_is_offered_to_a_card_only_with_peer_memory");
            let output = child.env("TENSORLANE_CUDA_PEER_MEMORY", said).output().unwrap();
            let ran = String::from_utf8_lossy(&output.stdout).contains("1 passed");
            assert!(output.status.success() && ran, "{output:?}");
        }
        return;
    }
    let driver = Driver::new();
    let (gpu, device) = (Gpu::new(0), Cuda::load().unwrap().devices().remove(0));
    let (tensor, mut handle) = (gpu.blank(MIB), None);
    let export = || handle = Some(device.export(tensor.buffer(), HandleKind::Address));
    match (driver.calls(["cuPointerSetAttribute"], export), handle.unwrap()) {
        ([1], Ok(MemoryHandle::Address(address))) => {
            assert_eq!(std::env::var("TENSORLANE_CUDA_PEER_MEMORY").unwrap(), "1");
            assert_eq!(address, tensor.address() as u64);
        }
        ([0], Err(why)) => {
            assert!(why.message().contains("TENSORLANE_CUDA_PEER_MEMORY is"), "{why}")
        }
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_cards_writes_are_flushed_only_where_the_gpu_does_not_order_them() {
    for (ordering, flushes) in [(0, 1), (100, 0)] {
        let driver = Driver::new();
        driver.set("writes_ordering", ordering);
        let device = Cuda::load().unwrap().devices().remove(0);
        let flush = || block_on(device.flush()).unwrap();
        assert_eq!(driver.calls(["cuFlushGPUDirectRDMAWrites"], flush), [flushes]);
        driver.set("fail:cuFlushGPUDirectRDMAWrites", 999);
        assert_eq!(block_on(device.flush()).is_err(), flushes > 0);
    }
}

#[test]
fn the_stand_in_stops_a_process_that_misuses_it() {
    if is_child() {
        let _driver = Driver::new();
        let gpu = Gpu::new(0);
        let no_core = rustix::process::Rlimit { current: Some(0), maximum: Some(0) };
        rustix::process::setrlimit(rustix::process::Resource::Core, no_core).unwrap();
        return gpu.copy(&blank(8), &gpu.blank(8));
    }
    let output = child("the_stand_in_stops_a_process_that_misuses_it").output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr).contains("cuMemcpyAsync: pageable");
    assert!(output.status.signal().is_some() && said, "{output:?}");
}
