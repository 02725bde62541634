//! The conformance kit: what every tensorlane transport must pass. It covers each kind of value and
//! each promise, with two real processes, of which some cases kill, stop and restart the second.
//!
//! In your crate, make a test target with `harness = false`, holding one line:
//!
//! ```no_run
//! integration_tests::conformance!(tensorlane::Tcp::default());
//! ```
//!
//! For a plugin, run `tensorlane-conformance --transport NAME --plugin LIB`.

mod accelerator;
mod cases;
#[cfg(feature = "cuda")]
#[doc(hidden)]
pub mod cuda;
#[cfg(feature = "cuda")]
mod cuda_driver;
#[doc(hidden)]
pub mod data;
#[doc(hidden)]
pub mod device;
#[doc(hidden)]
pub mod relay;
mod runner;
mod side;
#[doc(hidden)]
pub mod subprocess;
#[doc(hidden)]
pub mod tiers;
#[doc(hidden)]
pub mod usage;
mod veth;

use std::{iter::repeat, process::ExitCode, sync::Arc, time::Duration};

use libtest_mimic::{Arguments, Trial};
use tensorlane::{Builder, transport::Transport};

pub use self::{
    accelerator::{Accelerator, DeviceRoute},
    runner::{Verdict, serve},
};
#[doc(hidden)]
pub use self::{
    accelerator::{CONTROL_SAW_NOTHING, Gates},
    side::is_second_process,
};

/// Defines a `main` that runs every case on a transport. The expression makes one for each worker.
#[macro_export]
macro_rules! conformance {
    ($transport:expr) => {
        fn main() -> ::std::process::ExitCode {
            $crate::run(&[$crate::Backend::of(|| $transport)])
        }
    };
}

/// A set of cases.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum Suite {
    /// Every promise and every kind of value
    Standard,
    /// Large sizes and counts, long waits, and what a busy host does to a worker
    Host,
    /// Dead, slow and lossy links between network namespaces
    Network,
}

/// A transport, set up in one way.
#[derive(Clone)]
pub struct Backend {
    label: String,
    transport: String,
    configure: Arc<dyn Fn(Builder) -> Builder + Send + Sync>,
    suite: Suite,
    only: String,
    groups: Option<Vec<tiers::Group>>,
    shrink: usize,
    hang_limit: Duration,
    accelerator: Option<Arc<CreateAccelerator>>,
    device_route: DeviceRoute,
}

type CreateAccelerator = dyn Fn(bool) -> Arc<dyn Accelerator> + Send + Sync;

impl Backend {
    /// Workers that `configure` sets up, and that may use only `transport`. `label` goes before the
    /// names of the cases.
    pub fn new(
        label: &str,
        transport: &str,
        configure: impl Fn(Builder) -> Builder + Send + Sync + 'static,
    ) -> Self {
        let (label, transport, configure) =
            (label.to_owned(), transport.to_owned(), Arc::new(configure));
        Self {
            label,
            transport,
            configure,
            suite: Suite::Standard,
            only: String::new(),
            groups: None,
            shrink: 1,
            hang_limit: Duration::from_secs(180),
            accelerator: None,
            device_route: DeviceRoute::Any,
        }
    }

    /// Workers with a transport from `create`.
    pub fn of<T: Transport>(create: impl Fn() -> T + Send + Sync + 'static) -> Self {
        let name = create().name().to_owned();
        Self::new(&name, &name, move |builder| builder.transport(Arc::new(create())))
    }

    /// Runs this suite in place of the standard one.
    pub fn suite(self, suite: Suite) -> Self {
        Self { suite, ..self }
    }

    /// Runs only the cases whose names contain `text`.
    pub fn only(self, text: &str) -> Self {
        Self { only: text.to_owned(), ..self }
    }

    /// Divides large sizes and counts by `factor`, for a slow machine. Cases that prove nothing
    /// at a smaller size are then skipped.
    pub fn shrink(self, factor: usize) -> Self {
        Self { shrink: factor.max(1), ..self }
    }

    /// Fails a case that takes longer than this. The default is three minutes.
    pub fn hang_limit(self, hang_limit: Duration) -> Self {
        Self { hang_limit, ..self }
    }

    /// The names of the cases that run on it.
    pub fn case_names(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.cases().into_iter().map(|case| case.name)
    }
}

/// The names of the standard cases.
pub fn case_names() -> impl Iterator<Item = &'static str> {
    cases::of(Suite::Standard).into_iter().map(|case| case.name)
}

/// Runs every case on each backend, one at a time, taking the usual arguments of `cargo test`. It
/// calls [`serve`], so call it first thing in `main`.
pub fn run(backends: &[Backend]) -> ExitCode {
    run_with(backends, Vec::new())
}

/// Like [`run`], with `more` tests of your own after the cases.
#[doc(hidden)]
pub fn run_with(backends: &[Backend], more: Vec<Trial>) -> ExitCode {
    serve(backends);
    let mut arguments = Arguments::from_args();
    let (mut trials, mut last) = (Vec::new(), Vec::new());
    for (backend, case) in backends.iter().flat_map(|it| repeat(it.clone()).zip(it.cases())) {
        let name = format!("{}::{}", backend.label, case.name);
        if !backend.selects(case.name) {
            trials.push(tiers::left_out(&name));
            continue;
        }
        let skip_reason = case.skip_reason(&backend);
        let name =
            skip_reason.as_ref().map_or(name.clone(), |why| format!("{name} (skipped: {why})"));
        let mut check: Box<dyn FnOnce() -> _ + Send> = Box::new(move || backend.check(case.name));
        let wanted = !arguments.list && !arguments.is_filtered_out(&Trial::test(&name, || Ok(())));
        if case.only_waits && wanted {
            let running = std::thread::spawn(check);
            check = Box::new(move || running.join().expect("checking does not panic"));
        }
        let trial = Trial::test(name, move || match check() {
            Verdict::Passed => Ok(()),
            Verdict::Failed(why) | Verdict::Skipped(why) => Err(why.into()),
        });
        let list = if case.only_waits { &mut last } else { &mut trials };
        list.push(trial.with_ignored_flag(skip_reason.is_some()));
    }
    // Some promises are about time, and some cases need both cores and much memory.
    arguments.test_threads.get_or_insert(1);
    libtest_mimic::run(&arguments, [trials, last, more].into_iter().flatten().collect()).exit_code()
}
