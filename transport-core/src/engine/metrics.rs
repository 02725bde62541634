//! Reporting a worker's counters to the process's metrics.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{task::yield_now, time::sleep};

use super::Engine;
use crate::{
    monitor::{Backlog, Contribution},
    protocol::Machine,
};

const REPORT_EVERY: Duration = Duration::from_secs(1);

/// Held for a whole report, so that an older count of pending operations cannot replace a newer.
#[derive(Default)]
pub(super) struct Reporter(Mutex<Contribution>);

impl Engine {
    pub(super) async fn keep_reporting(self: &Arc<Self>) {
        let mut reported = Default::default();
        loop {
            sleep(REPORT_EVERY).await;
            let activity = self.state.read(|machine| machine.view().activity());
            if activity != std::mem::replace(&mut reported, activity) {
                let mut backlog = self.report_metrics();
                while backlog.record_some() {
                    yield_now().await;
                }
            }
        }
    }

    pub(super) fn report_metrics(self: &Arc<Self>) -> Backlog {
        let mut contribution = self.reporter.0.lock();
        contribution.add(&self.config.name, self.with(Machine::take_usage))
    }
}
