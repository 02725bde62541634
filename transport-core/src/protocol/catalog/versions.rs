//! The versions of each name: those that are published, and those that once were.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use hashbrown::{HashMap, HashSet};

use crate::protocol::PublicationId;

/// Withdrawn versions that are remembered. A fetch of an older one waits, as for a future one.
const MAX_WITHDRAWN: usize = 1 << 16;

#[derive(Default)]
pub struct Versions {
    published: HashMap<Box<str>, BTreeMap<u64, PublicationId>>,
    withdrawn: HashSet<(Arc<str>, u64)>,
    withdrawn_order: VecDeque<(Arc<str>, u64)>,
}

impl Versions {
    /// No version means the latest.
    pub fn find(&self, name: &str, version: Option<u64>) -> Option<(PublicationId, u64)> {
        let versions = self.published.get(name)?;
        let found = version.map_or(versions.last_key_value(), |it| versions.get_key_value(&it));
        found.map(|(version, id)| (*id, *version))
    }

    pub fn is_withdrawn(&self, name: &str, version: u64) -> bool {
        self.withdrawn.contains(&(name.into(), version))
    }

    pub fn publish(&mut self, name: &str, version: u64, id: PublicationId) {
        self.published.entry_ref(name).or_default().insert(version, id);
    }

    pub fn withdraw(&mut self, name: &str, version: u64) {
        if let Some(versions) = self.published.get_mut(name) {
            versions.remove(&version);
            if versions.is_empty() {
                self.published.remove(name);
            }
        }
        let entry: (Arc<str>, _) = (name.into(), version);
        self.withdrawn.insert(entry.clone());
        self.withdrawn_order.push_back(entry);
        if self.withdrawn_order.len() > MAX_WITHDRAWN {
            self.withdrawn_order.pop_front().map(|oldest| self.withdrawn.remove(&oldest));
        }
    }
}
