//! State per key, in bounded memory.

use std::{
    collections::{HashMap, VecDeque},
    hash::BuildHasher,
    sync::Arc,
    time::Duration,
};

use crate::error::{InvalidSetting, require};

/// How many entries each new key looks at for eviction. More than one, so that the table shrinks.
const EVICTION_PROBES: usize = 4;

/// Keys that find the table full share this many entries, by hash.
const OVERFLOW_ENTRIES: usize = 16;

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

pub(crate) trait Evict {
    /// Whether forgetting this state gives its key nothing that it doesn't have already.
    fn may_evict(self: &Arc<Self>) -> bool;
}

struct Entry<T> {
    value: Arc<T>,
    last_used: Duration,
}

pub(crate) struct Keyed<T> {
    settings: KeySettings,
    entries: HashMap<Arc<str>, Entry<T>>,
    /// The keys, in the order in which eviction looks at them.
    rotation: VecDeque<Arc<str>>,
    overflow: [Option<Arc<T>>; OVERFLOW_ENTRIES],
}

/// Whoever has a request waiting or in flight holds a reference.
fn is_unused<T: Evict>(value: &Arc<T>) -> bool {
    Arc::strong_count(value) == 1 && value.may_evict()
}

impl<T: Evict> Keyed<T> {
    pub(crate) fn new(settings: KeySettings) -> Self {
        Self {
            settings,
            entries: HashMap::new(),
            rotation: VecDeque::new(),
            overflow: Default::default(),
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn get(&self, key: &str) -> Option<Arc<T>> {
        self.entries.get(key).map(|entry| entry.value.clone())
    }

    /// The entry that `key` uses now, its own or a shared one.
    pub(crate) fn get_or_shared(&self, key: &str) -> Option<Arc<T>> {
        self.get(key).or_else(|| self.overflow[self.overflow_index(key)].clone())
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = &Arc<T>> {
        self.entries.values().map(|entry| &entry.value).chain(self.overflow.iter().flatten())
    }

    /// The key's own entry, made if there is room for it.
    pub(crate) fn get_or_insert(
        &mut self,
        key: &str,
        now: Duration,
        make: impl FnOnce(&Arc<str>) -> Arc<T>,
    ) -> Option<Arc<T>> {
        if let Some(entry) = self.entries.get_mut(key) {
            entry.last_used = now;
            return Some(entry.value.clone());
        }
        self.evict(now);
        (self.len() < self.settings.max_keys).then(|| {
            let key = Arc::from(key);
            let value = make(&key);
            self.rotation.push_back(key.clone());
            self.entries.insert(key, Entry { value: value.clone(), last_used: now });
            value
        })
    }

    /// The key's own entry, or else one that it shares, for which `make` gets no key.
    pub(crate) fn get_or_share(
        &mut self,
        key: &str,
        now: Duration,
        make: impl Fn(Option<&str>) -> Arc<T>,
    ) -> Arc<T> {
        if !self.entries.contains_key(key) {
            // While the shared entry is busy, perhaps with this key, a new one would double its limit.
            let shared = &mut self.overflow[self.overflow_index(key)];
            shared.take_if(|shared| is_unused(shared));
            if let Some(shared) = shared {
                return shared.clone();
            }
        }
        self.get_or_insert(key, now, |key| make(Some(key)))
            .unwrap_or_else(|| self.overflow[self.overflow_index(key)].insert(make(None)).clone())
    }

    fn overflow_index(&self, key: &str) -> usize {
        self.entries.hasher().hash_one(key) as usize % OVERFLOW_ENTRIES
    }

    fn evict(&mut self, now: Duration) {
        for _ in 0..EVICTION_PROBES.min(self.len()) {
            let Some(key) = self.rotation.pop_front() else { break };
            let entry = &self.entries[&key];
            let is_idle = now.saturating_sub(entry.last_used) >= self.settings.idle_timeout;
            if (is_idle || self.len() >= self.settings.max_keys) && is_unused(&entry.value) {
                self.entries.remove(&key);
            } else {
                self.rotation.push_back(key);
            }
        }
    }
}
