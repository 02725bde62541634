//! `tensorlane-gpu-check`: the kit's device cases and a benchmark, on this machine's GPUs.

mod bench;

use std::process::ExitCode;

use clap::Parser;
use integration_tests::{
    Backend, DeviceRoute, Verdict,
    cuda::{Allocator, Gpu},
};
use tensorlane::{Cuda, HandleKind};

/// Runs tensorlane's tests of device memory on CUDA, over every transport that works here, and
/// measures its copies beside the bare driver's.
///
/// Exit status: 0 all passed, 1 a test failed, 2 wrong usage, 3 no GPU, 4 a speed goal was missed.
#[derive(Parser)]
#[command(name = "tensorlane-gpu-check", version)]
struct Arguments {
    /// Run only the tests whose names hold this
    #[arg(long, value_name = "TEXT", default_value = "")]
    only: String,
    /// The size of each copy in the benchmark
    #[arg(long, value_name = "MIB", default_value_t = 2048, value_parser = clap::value_parser!(u32).range(1..))]
    mib: u32,
}

/// Another way in which a framework uses its GPU.
type Variant = fn(Gpu) -> Gpu;

const VARIANTS: [(&str, Variant); 4] = [
    ("async_memory", |gpu| gpu.with_allocator(Allocator::Async)),
    ("mapped_memory", |gpu| gpu.with_allocator(Allocator::Mapped)),
    ("legacy_stream", |gpu| gpu.with_default_stream(Cuda::LEGACY_STREAM)),
    ("per_thread_stream", |gpu| gpu.with_default_stream(Cuda::PER_THREAD_STREAM)),
];

/// A backend for each transport that is usable here, and why each other one is not.
fn backends(cuda: &Cuda) -> (Vec<(String, Backend)>, Vec<String>) {
    let (gpus, builder) = (cuda.devices(), tensorlane::worker("check"));
    let (mut backends, mut left_out) = (Vec::new(), Vec::new());
    for transport in builder.known_transports().expect("the name is valid") {
        let name = transport.name();
        if let Err(why) = transport.probe() {
            left_out.push(format!("{name}: {}", why.message()));
            continue;
        }
        let direct = match name {
            "shm" => gpus[0].exports(HandleKind::Ipc).is_ok(),
            _ => transport.reaches(&*gpus[0]).is_ok(),
        };
        let mut add = |label: String, other: i32, route, variant: Variant| {
            let backend = Backend::new(&label, name, |builder| builder);
            let gpu = move |second| variant(Gpu::new(if second { other } else { 0 }));
            backends.push((label, backend.on_accelerator(gpu, route)));
        };
        add(
            name.to_owned(),
            0,
            if direct { DeviceRoute::Direct } else { DeviceRoute::Any },
            |gpu| gpu,
        );
        if direct && gpus.len() > 1 {
            add(format!("{name}_two_gpus"), 1, DeviceRoute::Any, |gpu| gpu);
        }
        // TCP stands for all the transports that stage.
        for (label, variant) in VARIANTS.into_iter().filter(|_| direct || name == "tcp") {
            add(format!("{name}_{label}"), 0, DeviceRoute::Any, variant);
        }
        if let Err(why) = transport.reaches(&*gpus[0]) {
            left_out.push(format!("{name} without staging: {}", why.message()));
        }
    }
    if gpus.len() == 1 {
        left_out.push("copies between two GPUs: there is only one".to_owned());
    }
    (backends, left_out)
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let cuda = match Cuda::load() {
        Ok(cuda) => cuda,
        Err(why) => {
            eprintln!("There is no GPU here, so nothing was checked. {}.", why.message());
            return ExitCode::from(3);
        }
    };
    let (backends, left_out) = backends(&cuda);
    integration_tests::serve(&Vec::from_iter(backends.iter().map(|(_, it)| it.clone())));
    let len = (arguments.mib as usize) << 20;
    bench::serve(len);

    for id in cuda.devices().iter().map(|gpu| gpu.id()) {
        println!("{id}: {}", cuda.describe(&id).unwrap_or_else(|why| why.to_string()));
    }
    let (mut passed, mut failed) = (0, 0);
    for (label, backend) in &backends {
        for case in backend.case_names() {
            let name = format!("{label}::{case}");
            match name.contains(&arguments.only).then(|| backend.check(case)) {
                None => {}
                Some(Verdict::Passed) => {
                    passed += 1;
                    println!("ok      {name}");
                }
                Some(Verdict::Failed(why) | Verdict::Skipped(why)) => {
                    failed += 1;
                    println!("FAILED  {name}\n{why}");
                }
            }
        }
    }
    left_out.iter().for_each(|what| println!("not checked: {what}"));
    println!("{passed} passed, {failed} failed\n");
    if failed > 0 || passed == 0 {
        return ExitCode::FAILURE;
    }
    match bench::run(&cuda, len) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::from(4),
        Err(error) => {
            eprintln!("the benchmark failed: {error}");
            ExitCode::FAILURE
        }
    }
}
