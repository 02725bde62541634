//! GPUDirect, with the real CUDA code over the stand-in driver. Its device memory is then host
//! memory, which a card can register by address, as it would through a peer-memory module.

use integration_tests::{
    Accelerator, Backend,
    DeviceRoute::{Direct, Staged},
    cuda::{Allocator, Gpu},
    data::{assert_pattern, bytes},
};
use libtest_mimic::Trial;
use tensorlane::{DType, Tensor, transport::Direction};

use crate::{
    both_ways,
    pair::{MIB, Pair, moved},
};

pub fn gpu(registrable: bool) -> Gpu {
    cuda_stand_in::install().set("host_backed", registrable.into());
    Gpu::new(0)
}

/// The kit's cases with device memory.
pub fn backends() -> [Backend; 4] {
    let refused = Staged("by address (Bad address");
    [
        crate::backend("gpudirect_pull", Direction::Pull).on_accelerator(|_| gpu(true), Direct),
        crate::backend("gpudirect_push", Direction::Push).on_accelerator(|_| gpu(true), Direct),
        crate::backend("gpudirect_mapped", Direction::Pull)
            .on_accelerator(|_| gpu(true).with_allocator(Allocator::Mapped), Direct)
            .only("as_they_are_mapped_now"),
        crate::backend("gpudirect_refused", Direction::Pull)
            .on_accelerator(|_| gpu(false), refused),
    ]
}

pub fn trials() -> Vec<Trial> {
    let direct = both_ways("device_memory_goes_through_the_card_and_is_flushed", |mode| {
        let driver = cuda_stand_in::install();
        let counts = || {
            ["cuMemGetHandleForAddressRange", "cuFlushGPUDirectRDMAWrites", "cuMemcpyAsync"]
                .map(|function| driver.get(&format!("calls:{function}")))
        };
        let (gpu, pair) = (gpu(true), Pair::new(mode));
        let (source, out) = (gpu.upload_later(gpu.blank(MIB), &bytes(MIB, 1), 1), gpu.blank(MIB));
        let before = counts();
        pair.transfer(source, &out);
        let added =
            Vec::from_iter(counts().iter().zip(before).map(|(after, before)| after - before));
        // Neither side asks for a dma-buf, which could have no windows.
        assert_eq!(added, [0, 1, 0]);
        assert_eq!(
            (moved(&pair.mover()), pair.counters().map(|it| it.staged_bytes)),
            (MIB, [0, 0])
        );
        assert_pattern(gpu.download(&out), MIB, 1);
    });
    let packed = both_ways("short_runs_on_a_device_are_packed_by_its_kernel", |mode| {
        let driver = cuda_stand_in::install();
        let counts = || {
            ["cuLaunchKernel", "cuMemcpyBatchAsync", "cuMemcpy2DAsync_v2"]
                .map(|function| driver.get(&format!("calls:{function}")))
        };
        let (gpu, pair, len) = (gpu(true), Pair::new(mode), MIB / 4);
        let transposed = |all: &Tensor| {
            Tensor::strided(all.buffer().clone(), DType::U32, &[256; 2], Some(&[1, 256]), 0)
                .unwrap()
        };
        let (source, out) = (gpu.upload_later(gpu.blank(len), &bytes(len, 1), 1), gpu.blank(len));
        gpu.synchronize(1);
        let [launches, batches, rows] = counts();
        pair.transfer(transposed(&source), transposed(&out));
        let slots = pair.counters().map(|it| it.staging_copies as i64);
        assert!(slots.iter().all(|count| *count > 0), "{slots:?}");
        assert_eq!(counts(), [launches + slots[0] + slots[1], batches, rows]);
        assert_pattern(gpu.download(&out), len, 1);
    });
    direct.into_iter().chain(packed).collect()
}
