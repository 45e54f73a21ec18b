//! Settings that one key has in place of the layer's.

use std::{collections::HashMap, fmt::Display, sync::Arc};

use crate::key_text::with_key;

/// The user's function from a key to its override.
pub(crate) type Choose<O> = Arc<dyn Fn(&str) -> Option<O> + Send + Sync>;

/// Overrides that were set for keys by name. They go before what a [`Choose`] says.
#[derive(Clone, Debug)]
pub(crate) struct OverrideTable<O>(HashMap<Box<[u8]>, O>);

impl<O> Default for OverrideTable<O> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<O> OverrideTable<O> {
    pub(super) fn get(&self, key: &[u8]) -> Option<&O> {
        self.0.get(key)
    }

    pub(super) fn set(&mut self, key: &str, value: Option<O>) {
        match value {
            Some(value) => self.0.insert(key.as_bytes().into(), value),
            None => self.0.remove(key.as_bytes()),
        };
    }

    pub(super) fn values(&self) -> impl Iterator<Item = &O> {
        self.0.values()
    }
}

impl<K: Display, O> FromIterator<(K, O)> for OverrideTable<O> {
    fn from_iter<I: IntoIterator<Item = (K, O)>>(entries: I) -> Self {
        let mut table = Self::default();
        entries
            .into_iter()
            .for_each(|(key, value)| with_key(key, |key| table.set(key, Some(value))));
        table
    }
}
