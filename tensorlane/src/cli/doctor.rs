//! `doctor`.

use std::time::Duration;

use clap::Args;
use rustix::process::{Resource, getrlimit};
use serde_json::json;
use tensorlane::{DeviceId, Error, Result, block_on};
use transport_core::monitor::Escaped;

use super::{
    Failure,
    options::{self, Options},
    report::print_line,
};

#[derive(Args)]
pub(super) struct Doctor {
    /// Also show the route to the worker at this address, and why each other transport lost
    #[arg(long, value_name = "ADDR")]
    to: Option<String>,
}

impl Doctor {
    pub(super) fn run(self, options: &Options) -> Result<(), Failure> {
        let builder = options.builder(&options::unique("doctor")?);
        let known = builder.known_transports().map(<[_]>::to_vec);
        let limit = options.connect_limit.unwrap_or(Duration::from_secs(3));
        let worker = options.start(builder.settings(|settings| settings.connect_limit = limit));
        // A transport that is named but unavailable is just what the report is for.
        if let Err(Failure::Usage(error)) = worker {
            return Err(Failure::Usage(error));
        }
        let mut has_rdma = false;
        for transport in known? {
            if options.transports.is_empty()
                || options.transports.iter().any(|name| name == transport.name())
            {
                let found = transport.probe().and_then(|found| {
                    #[cfg(feature = "rdma")]
                    if transport.name() == "rdma" {
                        tensorlane::Rdma::default().check_locked_memory()?;
                    }
                    match options.encrypt && !transport.is_confidential() {
                        true => Err(Error::unavailable("it cannot encrypt")
                            .with_remedy("build with the `tls` feature")),
                        false => Ok(found),
                    }
                });
                has_rdma |= transport.name() == "rdma" && found.is_ok();
                print_probe(options, "transport", transport.name(), &found)?;
            }
        }
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        print_probe(options, "device", "CPU:0", &Ok(format!("host memory, {cpus} CPUs")))?;
        let gpus = gpus();
        gpus.iter().try_for_each(|(name, found)| print_probe(options, "device", name, found))?;
        if has_rdma {
            print_cards(options)?;
        }
        print_probe(options, "limit", "locked memory", &Ok(locked_memory()))?;
        print_probe(options, "limit", "open files", &Ok(open_files()))?;

        let (worker, Some(address)) = (worker?, self.to) else { return Ok(()) };
        let peer = options::connect(&worker, &address)?;
        let route = block_on(worker.route(&peer, &DeviceId::CPU, &DeviceId::CPU))?;
        if options.json {
            let rejected =
                route.rejected.iter().map(|(name, why)| (name.clone(), json!(reason(why))));
            print_line(json!({
                "kind": "route", "transport": route.transport, "peer": peer.to_string(), "address": address,
                "detail": route.detail, "staged": route.staged, "rejected": serde_json::Map::from_iter(rejected),
            }))?;
        } else {
            print_line(format_args!(
                "\nroute to {peer} at {address}: {} ({})",
                route.transport,
                Escaped(&route.detail)
            ))?;
            route.rejected.iter().try_for_each(|(name, why)| {
                print_line(format_args!("  not {}: {}", Escaped(name), Escaped(reason(why))))
            })?;
        }
        if let Some(gpu) = gpus.first().and_then(|(name, _)| name.parse::<DeviceId>().ok()) {
            let route = block_on(worker.route(&peer, &gpu, &gpu))?;
            let (transport, why) = (route.transport, route.staging_reason.as_ref().map(reason));
            match (options.json, why) {
                (true, why) => print_line(json!({
                    "kind": "device route", "transport": transport, "device": gpu.to_string(),
                    "staged": route.staged, "staging_reason": why,
                })),
                (false, None) => print_line(format_args!("{gpu} to {gpu}: {transport}, direct")),
                (false, Some(why)) => print_line(format_args!(
                    "{gpu} to {gpu}: {transport}, staged: {}",
                    Escaped(why)
                )),
            }?;
        }
        Ok(block_on(worker.close(None))?)
    }
}

/// Each GPU by name, or why there are none.
fn gpus() -> Vec<(String, Result<String>)> {
    #[cfg(feature = "cuda")]
    let found = tensorlane::Cuda::load().map(|cuda| {
        let ids = cuda.devices().into_iter().map(|gpu| gpu.id());
        ids.map(|id| (id.to_string(), cuda.describe(&id))).collect()
    });
    #[cfg(not(feature = "cuda"))]
    let found = Err(Error::unavailable("CUDA is unavailable: it was not compiled in")
        .with_remedy("build tensorlane with the `cuda` feature"));
    Result::unwrap_or_else(found, |why| vec![("CUDA".to_owned(), Err(why))])
}

/// Which RDMA cards serve each GPU.
#[cfg(all(feature = "cuda", feature = "rdma"))]
fn print_cards(options: &Options) -> Result<()> {
    let (Ok(cuda), rdma) = (tensorlane::Cuda::load(), tensorlane::Rdma::default()) else {
        return Ok(());
    };
    for gpu in cuda.devices() {
        let (name, cards) = (gpu.id().to_string(), rdma.cards_for(&*gpu));
        match (options.json, cards) {
            (true, Ok(cards)) => print_line(json!({
                "kind": "cards", "name": name, "transport": null, "usable": true,
                "detail": cards.join(", "), "fix": null, "cards": cards,
            })),
            (_, cards) => print_probe(options, "cards", &name, &cards.map(|it| it.join(", "))),
        }?;
    }
    Ok(())
}

#[cfg(not(all(feature = "cuda", feature = "rdma")))]
fn print_cards(_: &Options) -> Result<()> {
    Ok(())
}

fn reason(why: &Error) -> String {
    why.remedy()
        .map_or(why.message().to_owned(), |remedy| format!("{}; fix: {remedy}", why.message()))
}

fn print_probe(options: &Options, kind: &str, name: &str, found: &Result<String>) -> Result<()> {
    if options.json {
        let (detail, fix) =
            found.as_ref().map_or_else(|why| (why.message(), why.remedy()), |found| (found, None));
        let transport = Some(name).filter(|_| kind == "transport");
        return print_line(json!({
            "kind": kind, "name": name, "transport": transport, "usable": found.is_ok(), "detail": detail, "fix": fix,
        }));
    }
    let (verdict, detail) =
        found.as_ref().map_or_else(|why| ("unusable", reason(why)), |found| ("ok", found.clone()));
    print_line(format_args!("{kind:<10} {name:<14} {verdict:<9} {detail}"))
}

fn locked_memory() -> String {
    match getrlimit(Resource::Memlock).current {
        None => "unlimited".into(),
        Some(bytes) => format!(
            "{}; shm, tcp and quic lock none. For a transport that registers memory, run `ulimit -l unlimited`",
            indicatif::HumanBytes(bytes)
        ),
    }
}

fn open_files() -> String {
    match getrlimit(Resource::Nofile).current {
        None => "unlimited".into(),
        Some(count) => format!(
            "{count}; a peer takes up to 16, and a shareable tensor 1. `ulimit -n` raises it"
        ),
    }
}
