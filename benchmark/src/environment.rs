//! What the benchmark needs from the program that runs it.

use std::{fmt::Display, io, process::Child};

use transport_core::{Result, Worker};

use crate::table::Label;

/// The program that runs the benchmark. It knows the backends, the plugins and the secret.
pub trait Environment: Sync {
    /// The names of the transports that work on this host, best first. With `encrypt`, only those
    /// that send nothing over a network in the clear.
    ///
    /// # Errors
    /// A mistake in the program's own options.
    fn usable_transports(&self, encrypt: bool) -> Result<Vec<String>>;

    /// Starts a worker from the calling thread, whose network namespace it must inherit.
    ///
    /// # Errors
    /// Why the worker did not start.
    fn start_worker(&self, options: WorkerOptions) -> Result<Worker>;

    /// Starts this program again in `role`, with its standard input and output piped. The child
    /// must exit when its input closes.
    ///
    /// # Errors
    /// Why the process did not start.
    fn spawn(&self, role: Role) -> io::Result<Child>;

    /// Prints a line on standard output, and flushes it.
    ///
    /// # Errors
    /// Why it could not be written.
    fn print_line(&self, line: &dyn Display) -> Result<()>;
}

/// The environment, and the user's choices that apply to each process of a run.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    /// The program.
    pub environment: &'a dyn Environment,
    /// The transports that the user has named. If it is empty, every usable one is measured.
    pub transports: &'a [String],
    /// Whether this side asks for encryption. One side asking is enough.
    pub encrypt: bool,
    /// Whether results are printed as JSON, and not as a table.
    pub json: bool,
}

/// What a child process is started for.
#[derive(Clone, Copy, Debug)]
pub enum Role {
    /// It calls [`run_receiver`](crate::run_receiver), on a free port of loopback.
    Receiver,
    /// It calls [`run_rank`](crate::run_rank).
    Rank,
}

/// A worker to be measured. Whatever this leaves open, the program's own options decide.
#[derive(Debug)]
pub struct WorkerOptions {
    /// Its name.
    pub name: String,
    /// The only transport that it may use.
    pub transport: String,
    /// How that transport is set up, if not with its defaults.
    pub variant: Option<Variant>,
    /// Whether it must encrypt.
    pub encrypt: bool,
    /// Where it listens, if not on a free port of loopback.
    pub listen: Option<String>,
    /// Whether it may listen there with no secret.
    pub insecure: bool,
}

/// A second configuration of a transport, which gets a row of its own in the results.
#[derive(Clone, Copy, Debug)]
pub enum Variant {
    /// `shm` without cross-memory attach.
    ShmWithoutAttach,
    /// `rdma` where the receiver reads.
    RdmaPull,
}

impl WorkerOptions {
    pub(crate) fn new(name: &str, label: &Label, encrypt: bool) -> Self {
        let variant = match (label.transport.as_str(), &label.variant) {
            ("shm", Some(_)) => Some(Variant::ShmWithoutAttach),
            ("rdma", Some(_)) => Some(Variant::RdmaPull),
            _ => None,
        };
        let (name, transport) = (name.to_owned(), label.transport.clone());
        Self { name, transport, variant, encrypt, listen: None, insecure: false }
    }
}
