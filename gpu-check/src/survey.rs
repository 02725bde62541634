//! What this machine has, and the kit's backends for that.

use std::process::Command;

use integration_tests::{
    Backend, DeviceRoute,
    cuda::{Allocator, Gpu},
};
use serde::{Deserialize, Serialize};
use tensorlane::{Cuda, HandleKind};

use crate::process::{self, Ended};

/// Makes a process one of a case of the kit, or if it is empty the one that takes the survey.
const VARIABLE: &str = "TENSORLANE_GPU_CHECK_SURVEY";

/// Another way in which a framework uses its GPU.
type Variant = fn(Gpu) -> Gpu;

const VARIANTS: [(&str, Variant); 4] = [
    ("mapped_memory", |gpu| gpu.with_allocator(Allocator::Mapped)),
    ("legacy_stream", |gpu| gpu.with_default_stream(Cuda::LEGACY_STREAM)),
    ("async_memory", |gpu| gpu.with_allocator(Allocator::Async)),
    ("per_thread_stream", |gpu| gpu.with_default_stream(Cuda::PER_THREAD_STREAM)),
];

#[derive(Serialize, Deserialize)]
pub(crate) struct Survey {
    gpus: usize,
    /// Those that are usable, each with whether it reaches a GPU without staging.
    transports: Vec<(String, bool)>,
}

/// A transport, set up in one way.
pub(crate) struct Setup {
    pub(crate) label: String,
    pub(crate) backend: Backend,
    /// Whether it takes a path through the code that no earlier one does.
    pub(crate) is_core: bool,
}

/// In the survey's process and in those of the kit, this plays that part and exits.
pub(crate) fn serve() {
    let Ok(text) = std::env::var(VARIABLE) else { return };
    if !text.is_empty() {
        let survey: Survey = serde_json::from_str(&text).expect("this program wrote it");
        let backends = survey.setups().into_iter().map(|it| it.backend);
        return integration_tests::serve(&Vec::from_iter(backends));
    }
    let cuda = Cuda::load().unwrap_or_else(|why| {
        println!("{}", why.message());
        std::process::exit(process::CANNOT_RUN)
    });
    let survey = serde_json::to_string(&Survey::take(&cuda)).expect("it is plain data");
    println!("survey: {survey}");
    std::process::exit(0)
}

impl Survey {
    pub(crate) fn command() -> Command {
        let mut command = process::this_program();
        command.env(VARIABLE, "");
        command
    }

    /// What that found, or if it did not get so far, what any machine with a GPU has.
    pub(crate) fn read(ended: &Ended) -> Self {
        let found = ended.lines("survey").find_map(|it| serde_json::from_str(it).ok());
        let transports = vec![("shm".to_owned(), true), ("tcp".to_owned(), false)];
        found.unwrap_or(Self { gpus: 1, transports })
    }

    fn take(cuda: &Cuda) -> Self {
        let (gpus, mut transports) = (cuda.devices(), Vec::new());
        for id in gpus.iter().map(|gpu| gpu.id()) {
            println!("note: {id}: {}", cuda.describe(&id).unwrap_or_else(|why| why.to_string()));
        }
        if gpus.len() == 1 {
            println!("note: not checked: copies between two GPUs: there is only one");
        }
        for transport in tensorlane::worker("check").known_transports().expect("the name is valid")
        {
            let name = transport.name();
            if let Err(why) = transport.probe() {
                println!("note: not checked: {name}: {}", why.message());
                continue;
            }
            let direct = match name {
                "shm" => gpus[0].exports(HandleKind::Ipc),
                _ => transport.reaches(&*gpus[0]),
            };
            if let (Err(why), false) = (&direct, matches!(name, "tcp" | "quic")) {
                println!("note: not checked: {name} without staging: {}", why.message());
            }
            transports.push((name.to_owned(), direct.is_ok()));
        }
        Self { gpus: gpus.len(), transports }
    }

    /// The most telling come first.
    pub(crate) fn setups(&self) -> Vec<Setup> {
        let mut setups = Vec::new();
        let mut add = |transport: &str, label: String, other, route, variant: Variant, is_core| {
            let gpu = move |second| variant(Gpu::new(if second { other } else { 0 }));
            let backend = Backend::new(&label, transport, |it| it).on_accelerator(gpu, route);
            setups.push(Setup { label, backend, is_core });
        };
        // TCP stands for all the transports that stage.
        let (core, rest): (Vec<_>, Vec<_>) =
            self.transports.iter().partition(|(name, direct)| *direct || name == "tcp");
        for (name, direct) in &core {
            let route = if *direct { DeviceRoute::Direct } else { DeviceRoute::Any };
            add(name, name.clone(), 0, route, |gpu| gpu, true);
            if *direct && self.gpus > 1 {
                add(name, format!("{name}_two_gpus"), 1, DeviceRoute::Any, |gpu| gpu, false);
            }
        }
        for (label, variant) in VARIANTS {
            for (name, _) in &core {
                add(name, format!("{name}_{label}"), 0, DeviceRoute::Any, variant, false);
            }
        }
        for (name, _) in rest {
            add(name, name.clone(), 0, DeviceRoute::Any, |gpu| gpu, false);
        }
        setups
    }

    pub(crate) fn case_command(&self, backend: &Backend, case: &str) -> Command {
        let mut command = backend.command(case);
        command.env(VARIABLE, serde_json::to_string(self).expect("it is plain data"));
        command
    }
}
