//! The options that every command takes, and the worker that they describe.

use std::{path::PathBuf, time::Duration};

use clap::{ArgAction, Args};
use tensorlane::{Builder, Code, Error, Result, Worker, WorkerName, block_on};
use transport_core::Secret;

use super::Failure;

#[derive(Args)]
#[command(next_help_heading = "Options for every command")]
pub(super) struct Options {
    /// Use only this transport; repeat it to give an order
    #[arg(long = "transport", value_name = "NAME", global = true)]
    pub(super) transports: Vec<String>,
    /// Load this plugin; repeatable [also: $TENSORLANE_PLUGINS]
    #[arg(long = "plugin", value_name = "LIB", global = true)]
    pub(super) plugins: Vec<PathBuf>,
    /// Print one JSON object for each result
    #[arg(long, global = true)]
    pub(super) json: bool,
    /// Read the shared secret from this file [default: $TENSORLANE_SECRET]
    #[arg(long, value_name = "FILE", global = true)]
    secret_file: Option<PathBuf>,
    /// Let no name or tensor byte cross a network in the clear
    #[arg(long, global = true)]
    pub(super) encrypt: bool,
    /// Check each value against a checksum of its source
    #[arg(long, global = true)]
    pub(super) checksum: bool,
    /// Listen beyond loopback with no secret, so that anyone may connect
    #[arg(long, global = true)]
    pub(super) insecure: bool,
    /// How long to wait for a peer that is not up yet [default: 30; doctor: 3; status: 0]
    #[arg(long, value_name = "SECONDS", global = true, value_parser = seconds)]
    pub(super) connect_limit: Option<Duration>,
    /// Log more: connections, and with -vv every attempt
    #[arg(short, long, global = true, action = ArgAction::Count)]
    pub(super) verbose: u8,
    #[arg(skip)]
    pub(super) secret: Option<Vec<u8>>,
}

pub(super) fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|&seconds: &f64| seconds > 0.0);
    seconds
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or("expected a positive number")
}

impl Options {
    /// Reads the secret's file, which may be a pipe, once for all workers.
    pub(super) fn load_secret(&mut self) -> Result<()> {
        let Some(path) = &self.secret_file else { return Ok(()) };
        let bytes = std::fs::read(path).map_err(|cause| Error::io(path.display(), cause))?;
        Secret::new(&bytes).map_err(|error| error.context(path.display()))?;
        self.secret = Some(bytes);
        Ok(())
    }

    /// A worker with these options, except for the choice of transports.
    pub(super) fn builder(&self, name: &str) -> Builder {
        let builder = tensorlane::worker(name).encrypt(self.encrypt).insecure(self.insecure);
        // `bench` names each transport in turn, which is not the user asking for it.
        let builder = builder
            .fix_named_transports(&self.transports)
            .checksum(self.checksum)
            .settings(|it| it.connect_limit = self.connect_limit.unwrap_or(it.connect_limit));
        // SAFETY: the user has asked for these libraries to be run.
        let builder = self.plugins.iter().fold(builder, |it, path| unsafe { it.plugin(path) });
        self.secret.iter().fold(builder, Builder::secret)
    }

    pub(super) fn start(&self, builder: Builder) -> Result<Worker, Failure> {
        let builder =
            if self.transports.is_empty() { builder } else { builder.transports(&self.transports) };
        builder.start().map_err(|error| match error.remedy() {
            Some(remedy) if remedy.contains("`insecure`") => classify(error.with_remedy(
                "set TENSORLANE_SECRET or --secret-file on both sides, or pass --insecure",
            )),
            _ => classify(error),
        })
    }
}

/// A name that no other run of the command has.
pub(super) fn unique(role: &str) -> Result<String> {
    Ok(format!("{role}-{:08x}", u32::from_le_bytes(transport_core::random()?)))
}

/// Connects to the worker at `address`, and returns its name.
pub(super) fn connect(worker: &Worker, address: &str) -> Result<WorkerName, Failure> {
    block_on(worker.connect(address)).map_err(classify)
}

/// While setting up, a bad argument can only have come from the command line.
pub(super) fn classify(error: Error) -> Failure {
    if error.code() == Code::InvalidArgument {
        Failure::Usage(error)
    } else {
        Failure::Failed(error)
    }
}
