//! What publishers and subscribers report.

use std::time::Duration;

use parking_lot::Mutex;
use transport_core::Worker;

/// Totals since a publisher or a subscriber was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Bytes of tensors and deltas that have come from trainer ranks.
    pub from_trainers: u64,
    /// Those that have come from other readers.
    pub from_relays: u64,
    /// Bytes of `out` that did not have to travel, thanks to deltas, casts and ties.
    pub saved: u64,
    /// Bytes of tensors and deltas that readers have taken from here.
    pub sent: u64,
    /// Relays that were replaced because they failed, stalled, were slow or had changed their tensors.
    pub relays_replaced: u64,
    /// Plans that were made. An update with the same boxes as the last needs none.
    pub plans: u64,
    /// The time that they took.
    pub planning: Duration,
    /// The memory that a publisher has for snapshots now.
    pub snapshot_bytes: u64,
}

/// How far the latest update has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The version that it fetches.
    pub version: u64,
    /// The bytes of `out` that are filled.
    pub done: u64,
    /// The bytes of `out`, with tied tensors counted once.
    pub total: u64,
}

/// Keeps the counters, and hands them to the `metrics` crate's recorder.
pub(crate) struct Meter {
    counters: Mutex<Counters>,
    labels: [(&'static str, String); 2],
}

impl Meter {
    pub(crate) fn new(worker: &Worker, name: &str) -> Self {
        let labels = [("worker", worker.name().to_string()), ("name", name.into())];
        Self { counters: Mutex::default(), labels }
    }

    pub(crate) fn read(&self) -> Counters {
        *self.counters.lock()
    }

    pub(crate) fn count(&self, change: impl FnOnce(&mut Counters)) {
        let mut counters = self.counters.lock();
        let old = *counters;
        change(&mut counters);
        let new = *counters;
        drop(counters);
        for (name, added) in [
            ("tensorlane_weights_from_trainers_bytes_total", new.from_trainers - old.from_trainers),
            ("tensorlane_weights_from_relays_bytes_total", new.from_relays - old.from_relays),
            ("tensorlane_weights_saved_bytes_total", new.saved - old.saved),
            ("tensorlane_weights_sent_bytes_total", new.sent - old.sent),
        ] {
            if added > 0 {
                metrics::counter!(name, &self.labels).increment(added);
            }
        }
    }
}
