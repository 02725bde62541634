//! One peer's counters, by transport.

use std::{sync::Arc, time::Duration};

use crate::{
    Counters, WorkerName,
    monitor::{Samples, Usage},
};

/// The transport of a peer that never had one.
const NONE: &str = "none";

/// The transport that carries the frames comes last.
#[derive(Default)]
pub struct PeerCounters(Vec<Row>);

#[derive(Default)]
struct Row {
    transport: Arc<str>,
    counters: Counters,
    /// What they were at the last report.
    reported: Counters,
    /// The sends and the receives since then.
    samples: [Option<Box<Samples>>; 2],
}

impl Row {
    fn new(transport: Arc<str>) -> Self {
        Self { transport, ..Self::default() }
    }
}

impl PeerCounters {
    #[inline]
    fn row(&mut self, transport: Option<&Arc<str>>) -> &mut Row {
        if self.0.is_empty() {
            self.set_current(NONE.into());
        }
        let at = transport.map_or(self.0.len() - 1, |transport| {
            self.0.iter().position(|row| row.transport == *transport).unwrap_or_else(|| {
                self.0.insert(0, Row::new(transport.clone()));
                0
            })
        });
        &mut self.0[at]
    }

    /// The counters of `transport`, or else of the one that carries the frames.
    #[inline]
    pub fn of(&mut self, transport: Option<&Arc<str>>) -> &mut Counters {
        &mut self.row(transport).counters
    }

    /// A delivery has succeeded.
    #[inline]
    pub fn record_sent(
        &mut self,
        transport: Option<&Arc<str>>,
        (nbytes, is_dead): (usize, bool),
        took: Duration,
    ) {
        let Row { counters, samples: [sends, _], .. } = self.row(transport);
        counters.sent += 1;
        counters.sent_bytes += nbytes as u64;
        counters.dead_sent += u64::from(is_dead);
        sends.get_or_insert_default().record(took, nbytes);
    }

    /// A receive or a fetch has succeeded.
    #[inline]
    pub fn record_received(&mut self, transport: Option<&Arc<str>>, nbytes: usize, took: Duration) {
        let Row { counters, samples: [_, receives], .. } = self.row(transport);
        counters.received += 1;
        counters.received_bytes += nbytes as u64;
        receives.get_or_insert_default().record(took, nbytes);
    }

    /// This transport carries the frames from now on.
    pub fn set_current(&mut self, transport: Arc<str>) {
        let known = self.0.iter().position(|row| row.transport == transport);
        let row = known.map_or(Row::new(transport), |at| self.0.remove(at));
        self.0.push(row);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The current transport first. A peer that never had one has the row `none`.
    pub fn rows(&self) -> impl Iterator<Item = (&str, Counters)> {
        let none = self.0.is_empty().then(|| (NONE, Counters::default()));
        self.0.iter().rev().map(|row| (&*row.transport, row.counters)).chain(none)
    }

    /// Over all transports.
    pub fn total(&self) -> Counters {
        self.0.iter().fold(Counters::default(), |total, row| total.plus(row.counters))
    }

    /// Adds to `report` what has changed since the last one. What is `pending` counts for the
    /// current transport.
    pub fn report(&mut self, peer: &WorkerName, mut pending: usize, report: &mut Vec<Usage>) {
        let mut none = (self.0.is_empty() && pending > 0).then(|| Row::new(NONE.into()));
        for row in self.0.iter_mut().rev().chain(&mut none) {
            if pending > 0 || row.counters != row.reported {
                report.push(Usage {
                    peer: peer.clone(),
                    transport: row.transport.clone(),
                    counters: row
                        .counters
                        .minus(std::mem::replace(&mut row.reported, row.counters)),
                    samples: std::mem::take(&mut row.samples),
                    pending: std::mem::take(&mut pending),
                });
            }
        }
    }
}
