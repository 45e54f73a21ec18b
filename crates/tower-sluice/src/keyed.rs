//! State per key, in bounded memory.

use std::{
    collections::VecDeque,
    hash::{BuildHasher, Hasher, RandomState},
    sync::Arc,
    time::Duration,
};

use hashbrown::HashTable;

use crate::{
    clock::Stamp,
    error::{InvalidSetting, require},
    sync::{Mutex, MutexGuard},
};

/// How many entries each new key looks at for eviction. More than one, so that the table shrinks.
const EVICTION_PROBES: usize = 4;

const KEYS_PER_SHARD: usize = 512;
const MAX_SHARDS: usize = 1024;

#[derive(Clone, Copy, Debug)]
pub(crate) struct KeySettings {
    pub(crate) max_keys: usize,
    pub(crate) idle_timeout: Duration,
    pub(crate) label: bool,
}

impl Default for KeySettings {
    fn default() -> Self {
        Self { max_keys: 10_000, idle_timeout: Duration::from_secs(600), label: false }
    }
}

impl KeySettings {
    pub(crate) fn validate(&self) -> Result<(), InvalidSetting> {
        require(self.max_keys >= 1, "max_keys", self.max_keys, "at least 1")
    }
}

/// The builder methods that fill in `self.settings.keys`.
macro_rules! key_methods {
    () => {
        /// The most keys that have state of their own. Default: 10,000. See `key`.
        pub fn max_keys(mut self, max_keys: usize) -> Self {
            self.settings.keys.max_keys = max_keys;
            self
        }

        /// How long an unused key is kept while there is room. Default: 10 minutes.
        pub fn key_idle_timeout(mut self, timeout: std::time::Duration) -> Self {
            self.settings.keys.idle_timeout = timeout;
            self
        }

        /// Puts the key in a `key` label on the metrics. Default: off.
        ///
        /// Recorders keep a series after its key is evicted, so use this only for a small, known
        /// set of keys, and never for secrets such as API keys.
        pub fn label_keys(mut self, label: bool) -> Self {
            self.settings.keys.label = label;
            self
        }
    };
}
pub(crate) use key_methods;

/// The state of one key.
pub(crate) trait Keyed {
    fn key(&self) -> &[u8];

    /// Whether forgetting this state gives its key nothing that it doesn't have already.
    fn may_evict(self: &Arc<Self>) -> bool;
}

/// Whoever has a request waiting or in flight holds a reference.
pub(crate) fn is_unused<T: Keyed>(value: &Arc<T>) -> bool {
    Arc::strong_count(value) == 1 && value.may_evict()
}

struct Entry<T> {
    value: Arc<T>,
    last_used: Stamp,
}

#[repr(align(64))] // A cache line each, so that threads on different shards don't slow each other.
struct Shard<T>(Mutex<HashTable<Entry<T>>>);

/// A map from keys to their state. It is in shards, so that growing it never moves many entries at
/// once, and threads seldom want the same lock.
pub(crate) struct KeyTable<T> {
    settings: KeySettings,
    hasher: RandomState,
    shards: Box<[Shard<T>]>,
    /// The keys' hashes, in the order in which eviction looks at them. Inserts hold this lock.
    rotation: Mutex<VecDeque<u64>>,
}

impl<T: Keyed> KeyTable<T> {
    pub(crate) fn new(settings: KeySettings) -> Self {
        let count = (settings.max_keys / KEYS_PER_SHARD).clamp(1, MAX_SHARDS).next_power_of_two();
        Self {
            settings,
            hasher: RandomState::new(),
            shards: (0..count).map(|_| Shard(Mutex::default())).collect(),
            rotation: Mutex::default(),
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.rotation.lock().len()
    }

    #[inline]
    pub(crate) fn hash(&self, key: impl AsRef<[u8]>) -> u64 {
        let mut hasher = self.hasher.build_hasher();
        hasher.write(key.as_ref());
        hasher.finish()
    }

    pub(crate) fn get(&self, key: &str) -> Option<Arc<T>> {
        self.touch(key, Duration::ZERO)
    }

    /// Looks a key up, and notes that it was used.
    #[inline]
    pub(crate) fn touch(&self, key: &str, now: Duration) -> Option<Arc<T>> {
        let hash = self.hash(key);
        let mut shard = self.shard(hash);
        let entry = shard.find_mut(hash, |entry| entry.value.key() == key.as_bytes())?;
        entry.last_used = entry.last_used.max(Stamp::of(now));
        Some(entry.value.clone())
    }

    /// Each shard is locked only while it is copied.
    pub(crate) fn values(&self) -> impl Iterator<Item = Arc<T>> {
        self.shards.iter().flat_map(|shard| {
            shard.0.lock().iter().map(|entry| entry.value.clone()).collect::<Vec<_>>()
        })
    }

    /// The key's state, which is made if there is room for it.
    pub(crate) fn get_or_insert(
        &self,
        key: &str,
        now: Duration,
        make: impl FnOnce() -> Arc<T>,
    ) -> Option<Arc<T>> {
        self.get_or_insert_within(self.settings.max_keys, key, now, make)
    }

    pub(crate) fn get_or_insert_within(
        &self,
        max_keys: usize,
        key: &str,
        now: Duration,
        make: impl FnOnce() -> Arc<T>,
    ) -> Option<Arc<T>> {
        let rotation = &mut *self.rotation.lock();
        if let Some(value) = self.touch(key, now) {
            return Some(value);
        }
        self.evict(rotation, now);
        (rotation.len() < max_keys).then(|| {
            let (hash, value) = (self.hash(key), make());
            let entry = Entry { value: value.clone(), last_used: Stamp::of(now) };
            self.shard(hash).insert_unique(hash, entry, |entry| self.hash(entry.value.key()));
            rotation.push_back(hash);
            value
        })
    }

    /// Removes `value`, if it is still its key's state.
    pub(crate) fn remove(&self, value: &Arc<T>) {
        let (rotation, hash) = (&mut *self.rotation.lock(), self.hash(value.key()));
        if let Ok(found) = self.shard(hash).find_entry(hash, |it| Arc::ptr_eq(&it.value, value)) {
            found.remove();
            let position = rotation.iter().position(|&other| other == hash);
            position.and_then(|position| rotation.remove(position));
        }
    }

    #[inline]
    fn shard(&self, hash: u64) -> MutexGuard<'_, HashTable<Entry<T>>> {
        // A shard's table uses the lowest and the highest bits.
        self.shards[(hash >> 32) as usize & (self.shards.len() - 1)].0.lock()
    }

    fn evict(&self, rotation: &mut VecDeque<u64>, now: Duration) {
        for _ in 0..EVICTION_PROBES.min(rotation.len()) {
            let is_full = rotation.len() >= self.settings.max_keys;
            let Some(hash) = rotation.pop_front() else { break };
            let mut shard = self.shard(hash);
            let Ok(found) = shard.find_entry(hash, |entry| self.hash(entry.value.key()) == hash)
            else {
                unreachable!("the rotation has a hash for each entry");
            };
            let Entry { value, last_used, .. } = found.get();
            let is_idle = now.saturating_sub(last_used.time()) >= self.settings.idle_timeout;
            if (is_idle || is_full) && is_unused(value) {
                found.remove();
            } else {
                rotation.push_back(hash);
            }
        }
    }
}
