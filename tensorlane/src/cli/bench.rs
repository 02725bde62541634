//! `bench`: its flags, and the workers and processes that [`tensorlane_benchmark`] asks for.

use std::{
    ffi::OsString,
    fmt::Display,
    fs::File,
    io::{self, Read, Write},
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::Duration,
};

use clap::Args;
use rustix::fs::{MemfdFlags, memfd_create};
use tensorlane::{Builder, Error, Result, Worker};
use tensorlane_benchmark::{
    self as benchmark, Context, Environment, Job, LocalReceiver, Role, Variant, WorkerOptions,
    Workload,
};

use super::{
    Failure,
    model::Model,
    options::{self, Options},
    report::print_line,
};

#[derive(Args)]
pub(super) struct Bench {
    /// Run only this workload; repeatable [default: pingpong to mapped]
    #[arg(long = "workload", value_name = "W")]
    workloads: Vec<Workload>,
    /// Use this safetensors file for `weights`, in place of random tensors with GPT-2's shapes
    #[arg(long, value_name = "FILE")]
    model: Option<PathBuf>,
    /// The timed part of each workload, for each transport and baseline
    #[arg(long, default_value = "1.5", value_parser = options::seconds)]
    seconds: Duration,
    /// Also time `ucx_perftest` beside shm and ucx. It listens on every interface while it runs
    #[arg(long, conflicts_with = "to")]
    ucx_perftest: bool,
    /// Also time `ib_read_bw` beside rdma. It listens on every interface while it runs
    #[arg(long, conflicts_with = "to")]
    ib_read_bw: bool,
    /// Be the receiver, for one `bench --to` from elsewhere
    #[arg(long, value_name = "ADDR", conflicts_with_all = ["to", "workloads", "model", "seconds", "ucx_perftest", "ib_read_bw"])]
    listen: Option<String>,
    /// Be the sender, to a `bench --listen`
    #[arg(long, value_name = "ADDR")]
    to: Option<String>,
    /// Exit when standard input closes
    #[arg(long, hide = true)]
    tethered: bool,
    /// Be one rank of a group, which takes requests on standard input
    #[arg(long, hide = true)]
    member: bool,
}

impl Bench {
    /// `launcher` is the program and arguments that run the command again, or empty for this
    /// executable.
    pub(super) fn run(self, options: &Options, launcher: &[OsString]) -> Result<(), Failure> {
        let context = Context {
            environment: &Program { options, launcher },
            transports: &options.transports,
            encrypt: options.encrypt,
            json: options.json,
        };
        if self.member {
            return Ok(benchmark::run_rank(&context)?);
        }
        // The control channel must not take a core from what is timed.
        let control = |name| options.builder(name).settings(|it| it.spin = Duration::ZERO);
        if let Some(listen) = &self.listen {
            let worker = options.start(control(benchmark::RECEIVER).listen(listen))?;
            if self.tethered {
                std::thread::spawn(|| {
                    let _ = io::stdin().read(&mut [0]);
                    std::process::exit(1);
                });
            }
            return Ok(benchmark::run_receiver(&context, worker, listen)?);
        }

        let worker = options.start(control(benchmark::SENDER))?;
        let Self { workloads, model, seconds, ucx_perftest, ib_read_bw, to, .. } = self;
        if model.is_some() && !workloads.is_empty() && !workloads.contains(&Workload::Weights) {
            return Err(Failure::Usage(Error::invalid("--model is for the `weights` workload")));
        }
        Workload::check(&workloads, &options.transports).map_err(Failure::Usage)?;
        let model = model.as_deref().map(open_model).transpose()?;
        let (_receiver, address) = match to {
            Some(address) => (None, address),
            None => LocalReceiver::start(&context).map(|(it, address)| (Some(it), address))?,
        };
        options::connect(&worker, &address)?;
        let job = Job { workloads, seconds, model, ucx_perftest, ib_read_bw };
        Ok(benchmark::run_sender(&context, worker, &address, job)?)
    }
}

fn open_model(path: &Path) -> Result<benchmark::Model> {
    let mut model = Model::open(path)?;
    let sizes = model.header.tensors.clone();
    Ok(benchmark::Model { sizes, read: Box::new(move |bytes| model.read(bytes)) })
}

/// This run of the command, as the benchmark's environment.
struct Program<'a> {
    options: &'a Options,
    launcher: &'a [OsString],
}

impl Environment for Program<'_> {
    fn usable_transports(&self, encrypt: bool) -> Result<Vec<String>> {
        let builder = self.options.builder(benchmark::SENDER);
        let usable = builder.known_transports()?.iter().filter(|it| it.probe().is_ok());
        let usable = usable.filter(|it| !encrypt || it.is_confidential());
        Ok(usable.map(|it| it.name().to_owned()).collect())
    }

    fn start_worker(&self, worker: WorkerOptions) -> Result<Worker> {
        let WorkerOptions { name, transport, variant, encrypt, listen, insecure } = worker;
        let builder = self.options.builder(&name).transports([transport]);
        let builder = builder.encrypt(encrypt || self.options.encrypt);
        let builder = builder.insecure(insecure || self.options.insecure);
        let builder = variant.into_iter().fold(builder, with_variant);
        listen.into_iter().fold(builder, Builder::listen).start()
    }

    fn spawn(&self, role: Role) -> io::Result<Child> {
        let Self { options, launcher } = self;
        let mut command = match launcher.first() {
            Some(program) => Command::new(program),
            None => Command::new(std::env::current_exe()?),
        };
        command.args(launcher.iter().skip(1));
        // Each process decides for itself whether UCX was asked for by name.
        if options.transports.iter().any(|name| name == "ucx") {
            command.args(options.transports.iter().map(|name| format!("--transport={name}")));
        }
        match role {
            Role::Receiver => command.args(["bench", "--tethered", "--listen", "127.0.0.1:0"]),
            Role::Rank => command.args(["bench", "--member"]),
        };
        // The user's file may have been a pipe, which can be read only once.
        let secret = options.secret.as_deref().map(inheritable_file).transpose()?;
        command.args(
            secret.iter().map(|it| format!("--secret-file=/proc/self/fd/{}", it.as_raw_fd())),
        );
        options.plugins.iter().for_each(|path| _ = command.arg("--plugin").arg(path));
        command.args(options.checksum.then_some("--checksum"));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()
    }

    fn print_line(&self, line: &dyn Display) -> Result<()> {
        print_line(line)
    }
}

/// A transport that was not compiled in is left as it is, and says so when the worker starts.
fn with_variant(builder: Builder, variant: Variant) -> Builder {
    match variant {
        #[cfg(feature = "shm")]
        Variant::ShmWithoutAttach => {
            builder.transport(std::sync::Arc::new(crate::Shm::default().cross_memory_attach(false)))
        }
        #[cfg(feature = "rdma")]
        Variant::RdmaPull => {
            let pull = crate::transport::Direction::Pull;
            builder.transport(std::sync::Arc::new(crate::Rdma::default().mode(pull)))
        }
        #[cfg(not(all(feature = "shm", feature = "rdma")))]
        _ => builder,
    }
}

/// A file in memory with these contents. A child that starts while it is open inherits it.
fn inheritable_file(contents: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create("tensorlane-secret", MemfdFlags::empty())?);
    file.write_all(contents).map(|()| file)
}
