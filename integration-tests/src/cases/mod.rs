//! The cases. Each is a script for the first process and one for the second.

mod cancelling;
mod conduct;
mod delivery;
mod devices;
mod fetching;
mod held_streams;
mod host;
mod load;
mod losing_peers;
mod network;
mod values;

use std::time::{Duration, Instant};

use tensorlane::{Code, Error, Result, Settings};

use crate::{Backend, Suite, side::Side, veth};

#[derive(Clone, Copy)]
pub(crate) struct Case {
    pub(crate) name: &'static str,
    pub(crate) first: fn(&mut Side),
    pub(crate) second: fn(&mut Side),
    settings: fn(&mut Settings),
    /// Memory that it needs at full size, if it cannot be scaled down.
    needs_gib: usize,
    /// Whether a link has to be made again within its silence limit.
    relinks: bool,
    /// Whether its processes are on two hosts, with a [veth] pair between them.
    pub(crate) two_hosts: bool,
    /// Whether it does so little that it can run beside the others.
    pub(crate) only_waits: bool,
    /// Why it does not apply to a backend.
    skip_reason: fn(&Backend) -> Option<String>,
}

fn case(name: &'static str, first: fn(&mut Side), second: fn(&mut Side)) -> Case {
    Case {
        name,
        first,
        second,
        settings: |_| {},
        needs_gib: 0,
        relinks: false,
        two_hosts: false,
        only_waits: false,
        skip_reason: |_| None,
    }
}

/// A case in which both sides do the same, so that it covers the dialler and the dialled.
fn mutual(name: &'static str, both: fn(&mut Side)) -> Case {
    case(name, both, both)
}

impl Case {
    /// Applies its settings. A slow machine takes longer to connect, as it does to move bytes.
    pub(crate) fn tune(&self, backend: &Backend, settings: &mut Settings) {
        // So that the cases' smaller sizes are streamed, and their larger ones take the bulk path.
        settings.stream_bytes = Some(192 << 10);
        (self.settings)(settings);
        if self.relinks && backend.shrink > 1 {
            settings.silence_limit *= 3;
        }
    }

    /// Why it cannot run here.
    pub(crate) fn skip_reason(&self, backend: &Backend) -> Option<String> {
        let available_gib = || {
            let meminfo = std::fs::read_to_string("/proc/meminfo").ok()?;
            let kib = meminfo.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
            Some(kib.split_whitespace().next()?.parse::<usize>().ok()? >> 20)
        };
        match self.needs_gib {
            0 => (self.skip_reason)(backend).or_else(|| self.two_hosts.then(veth::skip_reason)?),
            _ if backend.shrink > 1 => Some("sizes are scaled down".into()),
            needed => {
                (available_gib()? < needed).then(|| format!("it needs {needed} GiB of free memory"))
            }
        }
    }
}

pub(crate) fn of(suite: Suite) -> Vec<Case> {
    let modules: &[fn() -> Vec<Case>] = match suite {
        Suite::Standard => &[
            values::cases,
            devices::cases,
            fetching::cases,
            delivery::cases,
            cancelling::cases,
            losing_peers::cases,
            conduct::cases,
        ],
        Suite::Host => &[load::cases, host::cases],
        Suite::Network => &[network::cases],
    };
    modules.iter().flat_map(|cases| cases()).collect()
}

pub(crate) fn find(name: &str) -> Option<Case> {
    let mut all = [Suite::Standard, Suite::Host, Suite::Network].into_iter().flat_map(of);
    all.find(|case| case.name == name)
}

impl Backend {
    pub(crate) fn cases(&self) -> Vec<Case> {
        let mut cases = if self.accelerator.is_some() { devices::cases() } else { of(self.suite) };
        cases.retain(|case| case.name.contains(&self.only));
        cases
    }
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T>, code: Code) -> Error {
    let error = result.unwrap_err();
    assert_eq!(error.code(), code, "{error}");
    error
}

/// Asserts a promise that has a time limit.
#[track_caller]
fn within<T>(limit: Duration, work: impl FnOnce() -> T) -> T {
    let (started, result) = (Instant::now(), work());
    assert!(
        started.elapsed() < limit,
        "it took {:?}, and {limit:?} is promised",
        started.elapsed()
    );
    result
}
