//! The entries of a registration cache, their order of use, and their ties to their buffers.
//!
//! Deregistering is slow, so methods return the entries that they remove. Drop those outside the lock.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    ops::Range,
    sync::{
        Arc, Weak,
        mpsc::{self, Receiver, Sender},
    },
};

use parking_lot::Mutex;

use super::Registered;

/// The id of a buffer's [`Tag`], and a domain.
pub(super) type Key = (u64, u64);

pub(super) struct Table<R> {
    entries: BTreeMap<Key, Entry<R>>,
    /// The entries that may be evicted, by when they were last used, and the sum of their lengths.
    by_last_use: BTreeMap<u64, Key>,
    evictable_bytes: usize,
    clock: u64,
}

pub(super) struct Entry<R> {
    registered: Arc<Registered<R>>,
    /// `None` for a pool, which is never evicted.
    last_use: Option<u64>,
    // Declared last, so that the tag waits until the registration has dropped.
    _alive: Option<Sender<Infallible>>,
}

/// A buffer's attachment for one cache. It drops just before the memory is freed.
pub(super) struct Tag<R> {
    id: u64,
    table: Weak<Mutex<Table<R>>>,
    registering: Mutex<()>,
    /// Each of the buffer's entries has a clone, so `all_dropped` disconnects when they are gone.
    alive: Option<Sender<Infallible>>,
    all_dropped: Mutex<Receiver<Infallible>>,
}

impl<R> Tag<R> {
    pub(super) fn new(table: &Arc<Mutex<Table<R>>>) -> Self {
        let (id, (alive, all_dropped)) = (table.lock().tick(), mpsc::channel());
        Self {
            id,
            table: Arc::downgrade(table),
            registering: Mutex::new(()),
            alive: Some(alive),
            all_dropped: Mutex::new(all_dropped),
        }
    }

    pub(super) fn key(&self, domain: u64) -> Key {
        (self.id, domain)
    }

    pub(super) fn has_outlived_its_cache(&self) -> bool {
        self.table.strong_count() == 0
    }

    /// Held while registering the buffer.
    pub(super) fn lock(&self) -> impl Sized {
        self.registering.lock()
    }
}

impl<R> Drop for Tag<R> {
    fn drop(&mut self) {
        if let Some(table) = self.table.upgrade() {
            let removed = table.lock().remove_buffer(self.id);
            drop(removed);
        }
        // Another thread may still be deregistering an entry that it evicted, or the whole cache.
        self.alive = None;
        let Err(_) = self.all_dropped.get_mut().recv();
    }
}

impl<R> Table<R> {
    pub(super) fn new() -> Self {
        Self {
            entries: BTreeMap::new(),
            by_last_use: BTreeMap::new(),
            evictable_bytes: 0,
            clock: 0,
        }
    }

    pub(super) fn evictable_bytes(&self) -> usize {
        self.evictable_bytes
    }

    pub(super) fn evictable_entries(&self) -> usize {
        self.by_last_use.len()
    }

    pub(super) fn addresses(&self, key: Key) -> Option<Range<usize>> {
        self.entries.get(&key).map(|entry| entry.registered.addresses())
    }

    /// The entry for `key` if it `matches`, which makes it the most recently used, or a pool's.
    pub(super) fn touch(
        &mut self,
        key: Key,
        is_pool: bool,
        matches: impl FnOnce(&Registered<R>) -> bool,
    ) -> Option<Arc<Registered<R>>> {
        let now = self.tick();
        let entry = self.entries.get_mut(&key).filter(|entry| matches(&entry.registered))?;
        if let Some(last_use) = entry.last_use.take() {
            self.by_last_use.remove(&last_use);
            if is_pool {
                self.evictable_bytes -= entry.registered.addresses.len();
            } else {
                entry.last_use = Some(now);
                self.by_last_use.insert(now, key);
            }
        }
        Some(entry.registered.clone())
    }

    /// Returns the entry that it replaces.
    pub(super) fn insert(
        &mut self,
        tag: &Tag<R>,
        domain: u64,
        registered: Arc<Registered<R>>,
        is_pool: bool,
    ) -> Option<Entry<R>> {
        let key = tag.key(domain);
        let (replaced, last_use) = (self.remove(key), (!is_pool).then(|| self.tick()));
        if let Some(last_use) = last_use {
            self.by_last_use.insert(last_use, key);
            self.evictable_bytes += registered.addresses.len();
        }
        self.entries.insert(key, Entry { registered, last_use, _alive: tag.alive.clone() });
        replaced
    }

    /// Removes the entries that no caller holds, least recently used first, until that is `enough`.
    /// `enough` is also told the locked bytes of those that have been removed so far.
    pub(super) fn evict_until(&mut self, enough: impl Fn(&Self, usize) -> bool) -> Vec<Entry<R>> {
        let (mut evicted, mut from, mut unlocking) = (Vec::new(), 0, 0);
        while !enough(self, unlocking)
            && let Some((&last_use, &key)) = self.by_last_use.range(from..).next()
        {
            from = last_use + 1;
            let registered = &self.entries[&key].registered;
            if Arc::strong_count(registered) == 1 {
                unlocking += registered.locked.bytes();
                evicted.extend(self.remove(key));
            }
        }
        evicted
    }

    /// Removes the `chosen` entries, even those of pools and those that callers hold.
    pub(super) fn remove_where(&mut self, chosen: impl Fn(&R) -> bool) -> Vec<Entry<R>> {
        let entries = self.entries.iter().filter(|(_, entry)| chosen(&entry.registered));
        let keys = Vec::from_iter(entries.map(|(key, _)| *key));
        keys.into_iter().filter_map(|key| self.remove(key)).collect()
    }

    fn remove_buffer(&mut self, id: u64) -> Vec<Entry<R>> {
        let keys =
            Vec::from_iter(self.entries.range((id, 0)..=(id, u64::MAX)).map(|(key, _)| *key));
        keys.into_iter().filter_map(|key| self.remove(key)).collect()
    }

    fn remove(&mut self, key: Key) -> Option<Entry<R>> {
        let entry = self.entries.remove(&key)?;
        if let Some(last_use) = entry.last_use {
            self.by_last_use.remove(&last_use);
            self.evictable_bytes -= entry.registered.addresses.len();
        }
        Some(entry)
    }

    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }
}
