//! The metrics of all workers in this process, under a bounded set of labels.
//!
//! Workers add what has changed, so a total outlives its peer and its worker, and never goes back.
//! The `metrics` crate cannot remove a series. So a name keeps the label that it first got, and
//! those that come too late share one.

use std::{
    collections::BTreeMap,
    sync::{Arc, LazyLock, OnceLock},
};

use hashbrown::{HashMap, HashSet};
use metrics::{Histogram, Label};
use parking_lot::Mutex;

use super::Samples;
use crate::{Counters, WorkerName};

const MAX_WORKERS: usize = 32;
/// For each of those, and for the rest together.
const MAX_PEERS: usize = 100;
/// No worker can have this name.
const OTHER: &str = "_other";
/// The samples that a recorder is given at a time. Most take them one by one.
const SAMPLES_AT_A_TIME: u64 = 1024;

const BY_PEER: [&str; 3] = ["worker", "peer", "transport"];
const BY_DIRECTION: [&str; 3] = ["worker", "transport", "direction"];
type Labels = [String; 3];
type Reading = fn(&Counters) -> u64;

const COUNTERS: [(&str, &str, Reading); 7] = [
    ("tensorlane_sent_total", "Values delivered, answers to fetches included.", |it| it.sent),
    ("tensorlane_sent_bytes_total", "Bytes of the values delivered.", |it| it.sent_bytes),
    ("tensorlane_received_total", "Values received or fetched.", |it| it.received),
    ("tensorlane_received_bytes_total", "Bytes of the values received.", |it| it.received_bytes),
    ("tensorlane_staging_copies_total", "Copies to or from staging.", |it| it.staging_copies),
    ("tensorlane_staged_bytes_total", "Bytes copied to or from staging.", |it| it.staged_bytes),
    ("tensorlane_errors_total", "Operations that failed or were cancelled.", |it| it.errors),
];
const PENDING: (&str, &str) = ("tensorlane_pending", "Operations that have not ended.");
/// In the order of [`Samples::buckets`].
const HISTOGRAMS: [(&str, &str); 2] = [
    ("tensorlane_transfer_seconds", "Time from the start of a send or a receive to its success."),
    ("tensorlane_transfer_bytes", "Sizes of the values delivered or received."),
];

/// What one peer has done over one transport since the last report, and what is pending now.
pub struct Usage {
    pub peer: WorkerName,
    pub transport: Arc<str>,
    pub counters: Counters,
    /// Of sends, and of receives.
    pub samples: [Option<Box<Samples>>; 2],
    pub pending: usize,
}

#[derive(Default)]
struct Ledger {
    /// The peers that have labels of their own, by the label of their worker.
    names: HashMap<String, HashSet<WorkerName>>,
    /// The totals and the pending operations, by [`BY_PEER`].
    rows: BTreeMap<Labels, (Counters, usize)>,
    /// By [`BY_DIRECTION`].
    samples: BTreeMap<Labels, Samples>,
}

/// A forked child starts a ledger of its own: its parent's has other totals, and may be locked.
struct OfProcess {
    process: u32,
    ledger: Mutex<Ledger>,
    child: OnceLock<Box<Self>>,
}

fn ledger() -> &'static Mutex<Ledger> {
    fn new() -> Box<OfProcess> {
        let (ledger, child) = Default::default();
        Box::new(OfProcess { process: std::process::id(), ledger, child })
    }
    static FIRST: LazyLock<Box<OfProcess>> = LazyLock::new(new);
    let mut current = &*FIRST;
    while current.process != std::process::id() {
        current = current.child.get_or_init(new);
    }
    &current.ledger
}

fn labelled(keys: [&'static str; 3], values: &Labels) -> Vec<Label> {
    keys.into_iter().zip(values).map(|(key, value)| Label::new(key, value.clone())).collect()
}

impl Ledger {
    fn worker_label(&mut self, worker: &WorkerName) -> String {
        let name = worker.to_string();
        let has_own = self.names.len() < MAX_WORKERS || self.names.contains_key(&name);
        let label = if has_own { name } else { OTHER.to_owned() };
        self.names.entry_ref(&label).or_default();
        label
    }

    fn peer_label(&mut self, worker: &str, peer: &WorkerName) -> String {
        let peers = self.names.entry_ref(worker).or_default();
        if peers.len() < MAX_PEERS {
            peers.insert(peer.clone());
        }
        if peers.contains(peer) { peer.to_string() } else { OTHER.to_owned() }
    }

    /// Hands all of a worker's totals to the `metrics` crate's recorder, which may be new.
    fn record_totals(&self, worker: &str) {
        let rows = self.rows.range([worker.to_owned(), String::new(), String::new()]..);
        for (labels, (counters, pending)) in rows.take_while(|(labels, _)| labels[0] == worker) {
            let labels = labelled(BY_PEER, labels);
            for (name, _, read) in COUNTERS {
                metrics::counter!(name, labels.clone()).absolute(read(counters));
            }
            metrics::gauge!(PENDING.0, labels).set(*pending as f64);
        }
    }
}

/// One worker's part in the ledger.
#[derive(Default)]
pub struct Contribution {
    /// `None` until it has had something to report.
    label: Option<String>,
    /// What it has added to the gauges.
    pending: Vec<(Labels, usize)>,
}

impl Contribution {
    /// Adds a worker's report to the ledger, and passes that on to the `metrics` crate.
    pub fn add(&mut self, worker: &WorkerName, report: Vec<Usage>) -> Backlog {
        if report.is_empty() && self.pending.is_empty() {
            return Backlog(Vec::new());
        }
        let (mut ledger, mut fresh) = (ledger().lock(), BTreeMap::<Labels, Samples>::new());
        let worker = self.label.get_or_insert_with(|| {
            describe();
            ledger.worker_label(worker)
        });
        for (labels, pending) in self.pending.drain(..) {
            ledger.rows.entry(labels).or_default().1 -= pending;
        }
        for Usage { peer, transport, counters, samples, pending } in report {
            let labels = [worker.clone(), ledger.peer_label(worker, &peer), transport.to_string()];
            self.pending.extend((pending > 0).then(|| (labels.clone(), pending)));
            let row = ledger.rows.entry(labels).or_default();
            *row = (row.0.plus(counters), row.1 + pending);
            for (direction, samples) in ["send", "receive"].into_iter().zip(samples) {
                let labels = || [worker.as_str(), &transport, direction].map(str::to_owned);
                samples.iter().for_each(|it| fresh.entry(labels()).or_default().add(it));
            }
        }
        ledger.record_totals(worker);
        let mut backlog = Vec::new();
        for (labels, samples) in fresh {
            for ((name, _), buckets) in HISTOGRAMS.into_iter().zip(samples.buckets()) {
                let histogram = metrics::histogram!(name, labelled(BY_DIRECTION, &labels));
                let filled = buckets.filter(|it| it.count > 0);
                backlog.extend(
                    filled.map(|it| (histogram.clone(), it.sum / it.count as f64, it.count)),
                );
            }
            ledger.samples.entry(labels).or_default().add(&samples);
        }
        Backlog(backlog)
    }
}

fn describe() {
    for (name, help, _) in COUNTERS {
        metrics::describe_counter!(name, help);
    }
    metrics::describe_gauge!(PENDING.0, PENDING.1);
    for (name, help) in HISTOGRAMS {
        metrics::describe_histogram!(name, help);
    }
}

/// The samples that the recorder has yet to get: each bucket's mean, and its count. Dropping this
/// records the rest.
pub struct Backlog(Vec<(Histogram, f64, u64)>);

impl Backlog {
    /// Says whether there were any.
    pub fn record_some(&mut self) -> bool {
        let Some((histogram, mean, left)) = self.0.last_mut() else { return false };
        let count = SAMPLES_AT_A_TIME.min(*left);
        histogram.record_many(*mean, count as usize);
        *left -= count;
        if *left == 0 {
            self.0.pop();
        }
        true
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        while self.record_some() {}
    }
}

/// One metric, with all its series.
pub struct Family {
    /// Its name.
    pub name: &'static str,
    /// What it measures.
    pub help: &'static str,
    /// Its type.
    pub kind: MetricKind,
    /// The names of its labels.
    pub labels: [&'static str; 3],
    /// Its series.
    pub series: Vec<Series>,
}

/// The type of a metric.
#[derive(Clone, Copy, Debug)]
pub enum MetricKind {
    /// It only grows.
    Counter,
    /// It goes up and down.
    Gauge,
    /// It has buckets.
    Histogram,
}

/// One series of a [`Family`].
pub struct Series {
    /// The values of its labels.
    pub labels: [String; 3],
    /// Its value, or a histogram's sum.
    pub value: f64,
    /// A histogram's upper bounds, each with the count of samples up to it.
    pub buckets: Vec<(f64, u64)>,
}

/// What the workers of this process have reported so far, closed ones included.
pub fn metrics() -> Vec<Family> {
    let ledger = ledger().lock();
    let by_peer = |(name, help), kind, read: &dyn Fn(&(Counters, usize)) -> f64| {
        let series = ledger.rows.iter().map(|(labels, row)| Series {
            labels: labels.clone(),
            value: read(row),
            buckets: Vec::new(),
        });
        Family { name, help, kind, labels: BY_PEER, series: series.collect() }
    };
    let mut families = Vec::from(COUNTERS.map(|(name, help, read)| {
        by_peer((name, help), MetricKind::Counter, &|row| read(&row.0) as f64)
    }));
    families.push(by_peer(PENDING, MetricKind::Gauge, &|row| row.1 as f64));
    let mut histograms = HISTOGRAMS.map(|(name, help)| Family {
        name,
        help,
        kind: MetricKind::Histogram,
        labels: BY_DIRECTION,
        series: Vec::new(),
    });
    for (labels, samples) in &ledger.samples {
        for (family, buckets) in histograms.iter_mut().zip(samples.buckets()) {
            let mut series = Series { labels: labels.clone(), value: 0.0, buckets: Vec::new() };
            for bucket in buckets {
                let below = series.buckets.last().map_or(0, |(_, count)| *count);
                series.buckets.push((bucket.bound, below + bucket.count));
                series.value += bucket.sum;
            }
            family.series.push(series);
        }
    }
    families.extend(histograms);
    families
}
