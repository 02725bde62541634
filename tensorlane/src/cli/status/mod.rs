//! `status`.

use clap::Args;

use super::{
    Failure,
    options::{self, Options},
    report::print_line,
};

#[derive(Args)]
pub(super) struct Status {
    /// The worker's address
    address: String,
}

impl Status {
    pub(super) fn run(self, options: &Options) -> Result<(), Failure> {
        let worker = options.start(options.builder(&options::unique("status")?))?;
        Ok(print_line(options::connect(&worker, &self.address)?)?)
    }
}
