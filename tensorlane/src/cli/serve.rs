//! `serve`.

use std::{collections::HashSet, path::PathBuf, sync::Arc, time::Duration};

use clap::Args;
use indicatif::DecimalBytes;
use tensorlane::{Worker, WorkerName, weights::broadcast::Origin};

use super::{Failure, files::Source, options::Options, progress, report::print_line};

/// The name of its worker, by which a pull knows it.
pub(super) const SERVER: &str = "serve";
/// For those who give `send` or `recv` what they cannot take.
pub(super) const USE_SERVE: &str =
    "`tensorlane serve PATH` and `tensorlane pull ADDR DEST` move a whole folder, or any file";
const REDRAW: Duration = Duration::from_millis(500);

#[derive(Args)]
pub(super) struct Serve {
    /// A file, or a folder such as a model's snapshot in the Hugging Face cache
    path: PathBuf,
    /// HOST:PORT; beyond loopback it needs a secret
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:0")]
    listen: String,
}

impl Serve {
    pub(super) fn run(self, options: &Options) -> Result<(), Failure> {
        let source = Arc::new(Source::open(&self.path)?);
        let mut listing = source.listing().clone();
        listing.encrypts = options.encrypt;
        let description = listing.encode().map_err(|error| error.context(self.path.display()))?;
        let served = format!("{} files, {}", listing.file_count(), DecimalBytes(listing.bytes()));
        drop(listing);

        let worker = options.start(options.builder(SERVER).listen(&self.listen))?;
        let origin = Origin::start(&worker, description, source)?;
        print_line(format_args!("listening on {}", worker.address()))?;
        let (line, mut gone) = (progress::counter(), HashSet::new());
        loop {
            line.set_position(origin.counters().sent);
            line.set_message(format!("serving {served}, to {} now", worker.peers().len()));
            std::thread::sleep(REDRAW);
            gone = forget(&worker, &gone);
        }
    }
}

/// Frees what the worker keeps of the pulls that have gone and were `gone` last time. Returns the rest.
fn forget(worker: &Worker, gone: &HashSet<WorkerName>) -> HashSet<WorkerName> {
    let rows = worker.stats();
    let busy = rows.iter().filter(|it| it.pending > 0).map(|it| it.peer.clone());
    let here = HashSet::<_>::from_iter(worker.peers().into_iter().chain(busy));
    let now = rows.iter().map(|it| it.peer.clone());
    let mut now = HashSet::from_iter(now.filter(|it| !here.contains(it) && it != worker.name()));
    now.extract_if(|it| gone.contains(it)).for_each(|it| _ = worker.remove_peer(it));
    now
}
