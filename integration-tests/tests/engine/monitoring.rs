//! What an observer does to a worker, and what the `metrics` crate is given.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use integration_tests::{
    data::{assert_pattern, await_unclaimed, bytes, eventually},
    relay::Relay,
    subprocess::alone,
};
use metrics::{
    Counter, Gauge, Histogram, HistogramFn, Key, KeyName, Metadata, Recorder, SharedString, Unit,
};
use tensorlane::{
    PendingKind, Secret, Worker, block_on,
    monitor::{Kind, Observer, Query, Stage, Status},
    worker,
};

const PATIENCE: Duration = Duration::from_secs(60);

/// A metric's name, and then the values of its labels.
type Series = Vec<String>;

static NUMBERS: Mutex<BTreeMap<Series, Arc<AtomicU64>>> = Mutex::new(BTreeMap::new());
static SAMPLES: Mutex<BTreeMap<Series, Vec<f64>>> = Mutex::new(BTreeMap::new());

struct Capture;
struct Samples(Series);

fn series(key: &Key) -> Series {
    [key.name()].into_iter().chain(key.labels().map(|it| it.value())).map(str::to_owned).collect()
}

impl HistogramFn for Samples {
    fn record(&self, value: f64) {
        SAMPLES.lock().unwrap().entry(self.0.clone()).or_default().push(value);
    }
}

impl Recorder for Capture {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(NUMBERS.lock().unwrap().entry(series(key)).or_default().clone())
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(NUMBERS.lock().unwrap().entry(series(key)).or_default().clone())
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::from_arc(Arc::new(Samples(series(key))))
    }
}

/// Runs `body` in a process of its own, with the recorder.
fn recording(body: impl FnOnce()) {
    alone(&[], || {
        metrics::set_global_recorder(Capture).unwrap();
        body();
    });
}

/// The numbers of the series that begin with these words.
fn numbers(start: &str) -> Vec<u64> {
    let (all, start) =
        (NUMBERS.lock().unwrap(), Vec::from_iter(start.split(' ').map(String::from)));
    all.iter().filter(|it| it.0.starts_with(&start)).map(|it| it.1.load(Relaxed)).collect()
}

fn total(start: &str) -> u64 {
    numbers(start).into_iter().sum()
}

fn pending(labels: &str) -> f64 {
    numbers(&format!("tensorlane_pending {labels}")).into_iter().map(f64::from_bits).sum()
}

fn samples(series: &str) -> Vec<f64> {
    let series = Vec::from_iter(series.split(' ').map(String::from));
    SAMPLES.lock().unwrap().get(&series).cloned().unwrap_or_default()
}

fn pair() -> [Worker; 2] {
    let [a, b] = ["a", "b"].map(|name| worker(name).transports(["tcp"]).start().unwrap());
    block_on(a.connect(b.address())).unwrap();
    [a, b]
}

fn close(workers: impl IntoIterator<Item = Worker>) {
    workers.into_iter().for_each(|it| block_on(it.close(None)).unwrap());
}

fn observe(address: &str, secret: Option<Secret>) -> Status {
    Observer::new(address, secret).unwrap().ask(Query::Everything, PATIENCE).unwrap()
}

#[test]
fn an_observer_leaves_no_peer_row_label_offer_log_or_thread_and_takes_no_value() {
    let output = alone(&[], || {
        metrics::set_global_recorder(Capture).unwrap();
        let [a, b] = pair();
        let delivery = a.send("b", "x", bytes(100, 1)).unwrap();
        await_unclaimed(&b, 1);
        let inbox = b.incoming("other/").start().unwrap();
        let count = |folder| std::fs::read_dir(folder).unwrap().count();
        let tables = || (b.peers(), b.stats(), b.pending().len());
        let (before, threads, files) = (tables(), count("/proc/self/task"), count("/proc/self/fd"));
        let logs = tracing_subscriber::fmt().with_writer(std::io::stderr).with_ansi(false);
        logs.with_max_level(tracing::Level::INFO).init();

        eprintln!("looking");
        for _ in 0..20 {
            assert_eq!(observe(b.address(), None).counts, [(Kind::Unclaimed, 1), (Kind::Inbox, 1)]);
        }
        assert_eq!(tables(), before);
        eventually(|| count("/proc/self/task") <= threads && count("/proc/self/fd") <= files);
        eprintln!("looked");
        assert!(!inbox.is_done() && !delivery.is_done());
        assert_pattern(b.recv("a", "x").wait().unwrap(), 100, 1);
        close([a, b]);
        let labels = NUMBERS.lock().unwrap().keys().flat_map(|it| it[1..3].to_vec()).collect();
        assert_eq!(BTreeSet::from(["a", "b"].map(String::from)), labels);
    });
    let log = output.map(|it| String::from_utf8(it.stderr).unwrap());
    log.iter().for_each(|log| assert!(log.contains("looking\nlooked\n"), "{log}"));
}

#[test]
fn a_status_of_many_messages_arrives_whole_and_no_name_is_in_the_clear() {
    const SECRET: &str = "sixteen or more bytes";
    let watched = worker("watched").secret(SECRET).start().unwrap();
    let names = Vec::from_iter((0..100).map(|it| format!("{it}/{}", "confidential".repeat(300))));
    let _receives =
        Vec::from_iter(names.iter().map(|name| watched.recv_any(name).start().unwrap()));
    let relay = Relay::start(watched.address());
    let status = observe(&relay.address(), Some(Secret::new(SECRET).unwrap()));
    assert!(status.waiting.iter().map(|it| &it.name).eq(&names));
    eventually(|| relay.bytes() > 300_000);
    assert!(!relay.saw(b"confidential") && !relay.saw(b"watched"));
}

#[test]
fn a_worker_that_lingers_shows_what_keeps_it_from_closing() {
    let [a, b] = pair();
    a.send("b", "last", bytes(1, 1)).unwrap();
    let closed = a.close(Some(PATIENCE));
    let status = observe(a.address(), None);
    let rows = status.waiting.iter().map(|it| (it.kind, it.stage, it.name.as_str()));
    assert!(status.is_closing && rows.eq([(Kind::Send, Stage::Waiting, "last")]), "{status:?}");
    b.recv("a", "last").wait().unwrap();
    block_on(closed).unwrap();
}

#[test]
fn each_pending_key_has_the_age_of_its_own_call_or_arrival() {
    let [a, b] = pair();
    let mut times = vec![Instant::now()];
    let _receive = b.recv("a", "x").start().unwrap();
    times.push(Instant::now());
    b.send("a", "y", bytes(1, 1)).unwrap();
    times.push(Instant::now());
    let _published = b.publish("z", bytes(1, 1)).unwrap();
    times.push(Instant::now());
    a.send("b", "w", bytes(1, 1)).unwrap();
    await_unclaimed(&b, 1);
    times.push(Instant::now());

    let (before, pending, after) = (Instant::now(), b.pending(), Instant::now());
    assert_eq!((pending.len(), pending[3].kind), (4, PendingKind::Unclaimed));
    for (key, began) in pending.iter().zip(times.windows(2)) {
        assert!((before - began[1]..=after - began[0]).contains(&key.age), "{key:?}");
    }
    [a, b].into_iter().for_each(|it| _ = block_on(it.close(Some(Duration::ZERO))));
}

#[test]
fn histograms_have_the_time_and_the_size_of_each_transfer_that_succeeds() {
    recording(|| {
        let ([a, b], began) = (pair(), Instant::now());
        let slow = b.recv("a", "slow").start().unwrap();
        let posted = Instant::now();
        for _ in 0..1500 {
            a.send("b", "small", bytes(100, 1)).unwrap();
            b.recv("a", "small").wait().unwrap();
        }
        drop(b.recv("a", "cancelled").start().unwrap());
        let least = posted.elapsed().as_secs_f64();
        a.send("b", "slow", bytes(1 << 20, 1)).unwrap().wait().unwrap();
        slow.wait().unwrap();
        let most = began.elapsed().as_secs_f64();

        // They come by themselves, while the workers run.
        for labels in ["a tcp send", "b tcp receive"] {
            let of = |metric| samples(&format!("tensorlane_transfer_{metric} {labels}"));
            eventually(|| of("bytes").len() >= 1501 && of("seconds").len() >= 1501);
            let mut sizes = of("bytes");
            sizes.sort_by(f64::total_cmp);
            assert_eq!(sizes, [vec![100.0; 1500], vec![1048576.0]].concat());
        }
        // Each sample is the mean of its bucket, and so within a factor of two.
        let times = samples("tensorlane_transfer_seconds b tcp receive");
        let longest = times.iter().copied().fold(0.0, f64::max);
        assert!(times.len() == 1501 && (least / 2.0..=most).contains(&longest), "{longest}");
    });
}

#[test]
fn totals_outlive_a_removed_peer_and_a_closed_worker_and_the_gauge_does_not() {
    recording(|| {
        for round in 1..=2 {
            let [a, b] = pair();
            for _ in 0..2 {
                a.add_peer("b", b.address()).unwrap();
                let delivery = a.send("b", "x", bytes(10, 1)).unwrap();
                b.recv("a", "x").wait().unwrap();
                delivery.wait().unwrap();
                a.remove_peer("b").unwrap();
                eventually(|| b.peers().is_empty());
            }
            let _waiting = a.recv("absent", "x").start().unwrap();
            eventually(|| pending("a absent") == 1.0);
            close([a, b]);
            assert_eq!(total("tensorlane_sent_bytes_total a b tcp"), 20 * round);
            assert_eq!(total("tensorlane_received_total b a tcp"), 2 * round);
            assert_eq!(pending("a"), 0.0);
        }
    });
}

#[test]
fn labels_stay_bounded_and_nothing_is_lost_as_peers_and_workers_come_and_go() {
    recording(|| {
        let server = worker("server").start().unwrap();
        for number in 0..6000 {
            let peer = format!("client-{number}");
            drop(server.recv(&peer, "x").start().unwrap());
            // The others stay until the worker forgets them by itself.
            if number % 10 == 0 {
                server.remove_peer(&peer).unwrap();
            }
        }
        eventually(|| server.stats().len() <= 4096);
        close([server]);
        let errors = numbers("tensorlane_errors_total server");
        assert_eq!((errors.len(), errors.iter().sum()), (101, 6000));
        assert_eq!(total("tensorlane_errors_total server _other"), 5900);

        for number in 0..50 {
            let name = format!("job-{number}");
            let job = worker(&name).start().unwrap();
            job.send(&name, "x", bytes(1, 1)).unwrap();
            job.recv(&name, "x").wait().unwrap();
            close([job]);
        }
        let workers = BTreeSet::from_iter(NUMBERS.lock().unwrap().keys().map(|it| it[1].clone()));
        assert_eq!((workers.len(), total("tensorlane_sent_total")), (33, 50));
        assert_eq!(samples("tensorlane_transfer_bytes _other local send").len(), 19);
    });
}
