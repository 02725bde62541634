//! The kit's device cases on the real CUDA code, over the stand-in driver.

use integration_tests::{
    Backend,
    DeviceRoute::{self, Direct, Staged},
    cuda::{Allocator, Gpu},
    tiers::Group::{DataPath, Engine, Transport},
};

/// The second process uses GPU `other`, and both have these values set in the stand-in. A label that
/// ends with `mapped` takes its memory from `cuMemMap`.
fn backend(
    label: &str,
    (transport, other): (&str, i32),
    values: &'static [(&str, i64)],
    route: DeviceRoute,
) -> Backend {
    let is_mapped = label.ends_with("mapped");
    let gpu = move |second| {
        let driver = cuda_stand_in::install();
        values.iter().for_each(|(name, value)| driver.set(name, *value));
        let allocator = if is_mapped { Allocator::Mapped } else { Allocator::Plain };
        Gpu::new(if second { other } else { 0 }).with_allocator(allocator)
    };
    Backend::new(&format!("cuda::{label}"), transport, |builder| builder).on_accelerator(gpu, route)
}

pub fn backends() -> Vec<Backend> {
    let cannot_reach = Staged("it cannot reach GPU memory");
    let main = [
        backend("tcp", ("tcp", 0), &[], cannot_reach),
        backend("ipc", ("shm", 0), &[("host_backed", 1)], Direct),
    ];
    let variants = [
        backend("quic_old_driver", ("quic", 1), &[("version", 11_070)], cannot_reach),
        backend("ipc_mapped", ("shm", 0), &[], Direct),
        backend("ipc_two_gpus", ("shm", 1), &[], Direct),
        backend("ipc_not_exported", ("shm", 0), &[("pooled", 1)], Staged("has no IPC handle")),
        backend("ipc_not_opened", ("shm", 1), &[("peer_access", 0)], Staged("cannot be opened")),
    ];
    let main = main.map(|it| it.by_tier(&[], &[DataPath, Transport, Engine]));
    main.into_iter().chain(variants.map(|it| it.by_tier(&[], &[DataPath]))).collect()
}
