//! What can only be seen of a whole process: its logs, its metrics and its resources.

use std::{
    collections::HashMap,
    io::Write,
    sync::{
        Arc, LazyLock, Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use integration_tests::{
    data::{assert_pattern, bytes, eventually, fill},
    subprocess::alone,
};
use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use tensorlane::{
    DType, DeviceId, Error, Result, async_trait, block_on,
    transport::{Link, Pairing, Transport},
    worker,
};
use tracing_subscriber::fmt::format::FmtSpan;

static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());
static COUNTERS: LazyLock<Mutex<HashMap<String, Arc<AtomicU64>>>> = LazyLock::new(Mutex::default);

struct Capture;

impl Write for Capture {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        LOG.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Recorder for Capture {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        let name =
            key.labels().fold(key.name().to_owned(), |name, label| name + " " + label.value());
        Counter::from_arc(COUNTERS.lock().unwrap().entry(name).or_default().clone())
    }

    fn register_gauge(&self, _: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::noop()
    }

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}

struct Unplugged;

#[async_trait]
impl Transport for Unplugged {
    fn name(&self) -> &str {
        "unplugged"
    }

    fn probe(&self) -> Result<String> {
        Ok(String::new())
    }

    async fn connect(&self, _: &mut Pairing<'_>) -> Result<Arc<dyn Link>> {
        Err(Error::unavailable("no cable"))
    }
}

/// Open descriptors, threads, and mappings of shared memory.
fn resources() -> [usize; 3] {
    let count = |folder| std::fs::read_dir(folder).unwrap().count();
    [
        count("/proc/self/fd"),
        count("/proc/self/task"),
        std::fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:tensorlane").count(),
    ]
}

#[test]
fn transfers_are_traced_and_counted_a_fallback_is_logged_once_and_nothing_leaks() {
    alone(&[], || {
        let logs =
            tracing_subscriber::fmt().with_writer(|| Capture).with_span_events(FmtSpan::CLOSE);
        logs.with_ansi(false).with_max_level(tracing::Level::DEBUG).init();
        metrics::set_global_recorder(Capture).unwrap();
        let before = resources();

        let [a, b] =
            ["a", "b"].map(|name| worker(name).transport(Arc::new(Unplugged)).start().unwrap());
        for transport in ["tcp", "quic", "shm"] {
            a.set_transports("b", ["unplugged", transport]).unwrap();
            a.add_peer("b", b.address()).unwrap();
            let delivery = a.in_step(4).send("b", "layer", bytes(1 << 20, 1)).unwrap();
            assert_pattern(b.in_step(4).recv("a", "layer").wait().unwrap(), 1 << 20, 1);
            delivery.wait().unwrap();
            let name = format!("tensorlane_sent_bytes_total a b {transport}");
            eventually(|| {
                COUNTERS
                    .lock()
                    .unwrap()
                    .get(&name)
                    .is_some_and(|it| it.load(Ordering::Relaxed) == 1 << 20)
            });
        }

        // This is too large to be streamed. A peer keeps a shareable buffer mapped for just as long
        // as its owner keeps it.
        let (mapped, shared) =
            (resources()[2], a.empty(DType::U8, &[17 << 20], &DeviceId::CPU).unwrap());
        fill(&shared, 2);
        a.send("b", "shared", shared.clone()).unwrap();
        assert_pattern(b.recv("a", "shared").wait().unwrap(), 17 << 20, 2);
        assert_eq!(resources()[2], mapped + 2);
        drop(shared);
        eventually(|| resources()[2] == mapped);

        block_on(a.close(None)).unwrap();
        drop((a, b));
        eventually(|| resources() == before);

        let log = String::from_utf8(LOG.lock().unwrap().clone()).unwrap();
        let lines_with = |parts: &[&str]| {
            log.lines().filter(|line| parts.iter().all(|part| line.contains(part))).count()
        };
        assert_eq!(lines_with(&["WARN", "falling back", "peer=b", "no cable"]), 1, "{log}");
        for kind in ["kind=\"send\"", "kind=\"recv\""] {
            assert_eq!(
                lines_with(&["transfer{", kind, "src=a dst=b name=\"layer\" step=4", "close"]),
                3,
                "{log}"
            );
        }
    });
}
