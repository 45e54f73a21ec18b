//! All the limiters of one layer: the main one, and one for each key.

use std::{fmt::Display, sync::Arc};

use super::{Gate, Limiter};
use crate::{
    error::InvalidSetting,
    keyed::{KeySettings, Keyed},
    request::with_key,
    sync::Mutex,
};

/// Whose requests a limiter is for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Scope<'a> {
    /// All of them, in a layer with no keys.
    Main,
    Key(&'a str),
    /// Some of the keys for which there was no room.
    Overflow,
}

impl<'a> Scope<'a> {
    pub(crate) fn key(self) -> Option<&'a str> {
        match self {
            Self::Main => None,
            Self::Key(key) => Some(key),
            Self::Overflow => Some("(overflow)"),
        }
    }
}

pub(crate) struct Limiters<G: Gate> {
    main: Arc<Limiter<G>>,
    table: Mutex<Table<G>>,
}

struct Table<G: Gate> {
    blueprint: G::Blueprint,
    keyed: Keyed<Limiter<G>>,
}

impl<G: Gate> Limiters<G> {
    pub(crate) fn new(blueprint: G::Blueprint, keys: KeySettings) -> Arc<Self> {
        let main = G::build(&blueprint, Scope::Main);
        Arc::new(Self { main, table: Mutex::new(Table { blueprint, keyed: Keyed::new(keys) }) })
    }

    #[inline]
    pub(crate) fn main(&self) -> &Arc<Limiter<G>> {
        &self.main
    }

    pub(crate) fn for_key(&self, key: &str) -> Arc<Limiter<G>> {
        let now = self.main.now();
        let Table { blueprint, keyed } = &mut *self.table.lock();
        keyed.get_or_share(key, now, |key| {
            G::build(blueprint, key.map_or(Scope::Overflow, Scope::Key))
        })
    }

    /// The limiter that `key` uses, if it has one.
    pub(crate) fn find(&self, key: impl Display) -> Option<Arc<Limiter<G>>> {
        with_key(key, |key| self.table.lock().keyed.get_or_shared(key))
    }

    pub(crate) fn key_count(&self) -> usize {
        self.table.lock().keyed.len()
    }

    /// Changes the settings of every limiter, present and future, or on an error of none.
    pub(crate) fn reconfigure(
        &self,
        change: impl FnOnce(&mut G::Blueprint) -> Result<(), InvalidSetting>,
    ) -> Result<(), InvalidSetting> {
        let table = &mut *self.table.lock();
        let mut blueprint = table.blueprint.clone();
        change(&mut blueprint)?;
        for limiter in table.keyed.values().chain([&self.main]) {
            limiter.update(|line| G::reconfigure(line, &blueprint));
        }
        table.blueprint = blueprint;
        Ok(())
    }
}
