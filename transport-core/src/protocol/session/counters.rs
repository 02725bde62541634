//! One peer's counters, by transport.

use std::sync::Arc;

use crate::Counters;

/// The transport that carries the frames comes last.
#[derive(Default)]
pub struct PeerCounters(Vec<(Arc<str>, Counters)>);

impl PeerCounters {
    /// The counters of `transport`, or else of the one that carries the frames.
    #[inline]
    pub fn of(&mut self, transport: Option<&Arc<str>>) -> &mut Counters {
        if self.0.is_empty() {
            self.set_current("none".into());
        }
        let at = transport.map_or(self.0.len() - 1, |transport| {
            self.0.iter().position(|(name, _)| name == transport).unwrap_or_else(|| {
                self.0.insert(0, (transport.clone(), Counters::default()));
                0
            })
        });
        &mut self.0[at].1
    }

    /// This transport carries the frames from now on.
    pub fn set_current(&mut self, transport: Arc<str>) {
        let known = self.0.iter().position(|(name, _)| *name == transport);
        let entry = known.map_or((transport, Counters::default()), |at| self.0.remove(at));
        self.0.push(entry);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The current transport first. A peer that never had one has the row `none`.
    pub fn rows(&self) -> impl Iterator<Item = (&str, Counters)> {
        let none = self.0.is_empty().then(|| ("none", Counters::default()));
        self.0.iter().rev().map(|(name, counters)| (&**name, *counters)).chain(none)
    }
}
