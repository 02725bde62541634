//! The engine's logs, queued for Python's `logging`.

use std::{
    fmt::{self, Write},
    mem,
};

use parking_lot::Mutex;
use pyo3::prelude::*;
use tensorlane::monitor::Escaped;
use tracing::{
    Event, Level, Metadata, Subscriber,
    field::{Field, Visit},
    span,
};

use crate::{deferred, fork::PerProcess};

/// Records kept while the interpreter is busy. Later ones are only counted.
const MAX_RECORDS: usize = 4096;
const WARNING: u8 = 30;

#[derive(Default)]
struct Queue {
    records: Vec<(u8, String)>,
    dropped: usize,
}

static QUEUE: PerProcess<Mutex<Queue>> = PerProcess::new();

/// Starts to collect. The subscriber is global only within this library.
pub(crate) fn collect() {
    if !tracing::dispatcher::has_been_set() {
        let _ = tracing::subscriber::set_global_default(Collector);
    }
}

pub(crate) fn any_records() -> bool {
    !QUEUE.get().lock().records.is_empty()
}

/// The records so far, each with its `logging` level.
#[pyfunction]
pub(crate) fn take_records() -> Vec<(u8, String)> {
    let Queue { mut records, dropped } = mem::take(&mut *QUEUE.get().lock());
    if dropped > 0 {
        records.push((WARNING, format!("{dropped} more records came too fast to be logged")));
    }
    records
}

/// Takes events and no spans, which would cost every transfer an allocation.
struct Collector;

impl Subscriber for Collector {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && metadata.target() == "tensorlane"
    }

    fn event(&self, event: &Event<'_>) {
        let level = match *event.metadata().level() {
            Level::ERROR => 40,
            Level::WARN => WARNING,
            Level::INFO => 20,
            _ => 10,
        };
        let mut line = Line::default();
        event.record(&mut line);
        // It may hold a peer's words, and most handlers write to a terminal.
        let line = Escaped(line.message + &line.fields).to_string();
        let mut queue = QUEUE.get().lock();
        // Half of the room is kept for warnings, which are shown by default.
        if queue.records.len() < if level < WARNING { MAX_RECORDS / 2 } else { MAX_RECORDS } {
            queue.records.push((level, line));
        } else if level >= WARNING {
            queue.dropped += 1;
        }
        drop(queue);
        deferred::wake_daemon();
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}

#[derive(Default)]
struct Line {
    message: String,
    fields: String,
}

impl Visit for Line {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        let _ = match field.name() {
            "message" => write!(self.message, "{value:?}"),
            name => write!(self.fields, " {name}={value:?}"),
        };
    }
}
