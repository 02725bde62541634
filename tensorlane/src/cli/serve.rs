//! `serve`.

use std::{path::PathBuf, sync::Arc, time::Duration};

use clap::Args;
use indicatif::DecimalBytes;
use tensorlane::weights::broadcast::Origin;

use super::{Failure, files::Source, options::Options, progress, report::print_line};

/// The name of its worker, by which a pull knows it.
pub(super) const SERVER: &str = "serve";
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
        let source = Arc::new(Source::open(&self.path, options.encrypt)?);
        let listing = source.listing();
        let description = listing.encode().map_err(|error| error.context(self.path.display()))?;
        let served = format!("{}, {}", files(listing.file_count()), DecimalBytes(listing.bytes()));

        let worker = options.start(options.builder(SERVER).listen(&self.listen))?;
        let origin = Origin::start(&worker, description, source)?;
        print_line(format_args!("listening on {}", worker.address()))?;
        let line = progress::counter();
        loop {
            line.set_message(format!("serving {served}, to {} now", worker.peers().len()));
            line.set_position(origin.counters().sent);
            std::thread::sleep(REDRAW);
        }
    }
}

/// So many files, in words.
pub(super) fn files(count: usize) -> String {
    format!("{count} file{}", if count == 1 { "" } else { "s" })
}
