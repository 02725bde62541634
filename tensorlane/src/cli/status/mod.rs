//! `status`.

mod json;
mod rates;
mod screen;
mod text;

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use clap::Args;
use tensorlane::{Code, Error, Result};
use transport_core::{
    Secret,
    monitor::{self, Observer, Query},
};

use self::{rates::Sample, screen::Screen};
use super::{
    Failure,
    options::{Options, classify, seconds},
};

/// The time over which the first rates are taken.
const FIRST_INTERVAL: Duration = Duration::from_millis(500);
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
const WATCH_EVERY: &str = "2";

#[derive(Args)]
#[command(override_usage = "tensorlane status <ADDR> [--watch [SECONDS]] [OPTIONS]")]
pub(super) struct Status {
    /// The worker's address
    #[arg(value_name = "ADDR", required_unless_present = "watch")]
    address: Option<String>,
    /// Look again every 2 seconds, or as often as this says, until interrupted
    #[arg(long, value_name = "SECONDS", num_args = 0..=1, default_missing_value = WATCH_EVERY)]
    watch: Option<String>,
}

impl Status {
    pub(super) fn run(self, options: &Options) -> Result<(), Failure> {
        let (address, period) = self.address_and_period().map_err(Failure::Usage)?;
        let secret = match &options.secret {
            Some(bytes) => Secret::new(bytes).map(Some),
            None => Secret::from_environment(),
        };
        let observer = Observer::new(address, secret.map_err(Failure::Usage)?);
        let observer = observer.map_err(classify)?;
        let limit = options.connect_limit.unwrap_or(HANDSHAKE_LIMIT);
        let lines = |sample: &Sample| match options.json {
            true => vec![json::status(sample).to_string()],
            false => text::status(sample, options.verbose > 0),
        };
        let Some(period) = period else {
            let first = match options.connect_limit {
                Some(limit) => await_worker(&observer, limit)?,
                None => observer.ask(Query::Counters, limit)?,
            };
            sleep(FIRST_INTERVAL);
            let sample = Sample::new(first, observer.ask(Query::Everything, limit)?);
            return Ok(Screen::once().show(&lines(&sample))?);
        };

        let (mut screen, mut last) = (Screen::for_watching(options.json), None);
        loop {
            let shown = match look(&observer, last.take(), (period, limit)) {
                Ok(sample) => {
                    let shown = lines(&sample);
                    last = Some(sample.into_status());
                    shown
                }
                Err(error) if error.code() != Code::Unavailable => return Err(error.into()),
                Err(error) if options.json => vec![json::unreachable(address, &error).to_string()],
                Err(error) => vec![text::unreachable(address, &error)],
            };
            screen.show(&shown)?;
            if !screen.has_reader_after(period) {
                return Ok(());
            }
        }
    }

    fn address_and_period(&self) -> Result<(&str, Option<Duration>)> {
        let (address, period) = match (self.address.as_deref(), self.watch.as_deref()) {
            (Some(address), period) => (address, period),
            // In `--watch ADDR`, the option has taken the address for its value.
            (None, Some(address)) if address.contains(':') => (address, Some(WATCH_EVERY)),
            (None, _) => return Err(Error::invalid("the worker's address is missing")),
        };
        let period = period.map(seconds).transpose();
        Ok((address, period.map_err(|why| Error::invalid(why).context("--watch"))?))
    }
}

/// The counters of a worker that may not be up yet.
fn await_worker(observer: &Observer, limit: Duration) -> Result<monitor::Status> {
    let (began, mut left) = (Instant::now(), limit);
    loop {
        let outcome = observer.ask(Query::Counters, left);
        left = limit.saturating_sub(began.elapsed() + RETRY_PAUSE);
        match outcome {
            Err(error) if error.code() == Code::Unavailable && left > RETRY_PAUSE => {
                sleep(RETRY_PAUSE)
            }
            outcome => return outcome,
        }
    }
}

/// The next sample of a watch, with its rates since `last`.
fn look(
    observer: &Observer,
    last: Option<monitor::Status>,
    (period, limit): (Duration, Duration),
) -> Result<Sample> {
    let first =
        || observer.ask(Query::Counters, limit).inspect(|_| sleep(FIRST_INTERVAL.min(period)));
    Ok(Sample::new(last.map_or_else(first, Ok)?, observer.ask(Query::Everything, limit)?))
}
