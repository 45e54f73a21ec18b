//! All the limiters of one layer: the main one, one for each key, and those of the overflow.

use std::{
    collections::HashMap,
    fmt::Display,
    hash::Hash,
    iter,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use super::{
    classes::Classes,
    limiter::{Limiter, LimiterRef},
    settings::{Draft, Limit, Shared},
    telemetry::Telemetry,
};
use crate::{
    error::InvalidSetting,
    key_text::with_key,
    keyed::{KeySettings, KeyTable, is_unused},
    sync::Mutex,
    telemetry::Identity,
};

/// Keys that find the table full share this many limiters, by hash. Each override has as many more.
const OVERFLOW_LIMITERS: usize = 16;
/// With this many in all, keys with further overrides have to do without.
const MAX_OVERFLOW_LIMITERS: usize = 1_024;
const OVERFLOW_KEY: &str = "(overflow)";

pub(crate) struct Limiters<L: Limit> {
    main: Arc<Limiter<L>>,
    shared: Arc<Shared<L>>,
    /// Made for the first key, since most layers have none.
    keys: OnceLock<Keys<L>>,
    pub(super) key_settings: KeySettings,
    /// Rises with each layer that is built. It gives layers an order that is the same everywhere.
    pub(crate) serial: u64,
}

/// What a new key does when the table has no room.
#[derive(Clone, Copy, PartialEq, Eq)]
enum IfFull {
    /// It uses a limiter of the overflow.
    Share,
    /// It gets its own all the same.
    Exceed,
}

struct Keys<L: Limit> {
    table: KeyTable<Limiter<L>>,
    /// Held while a key that is not in the table is given a limiter.
    overflow: Mutex<Overflow<L>>,
}

/// Only keys with the same override share a limiter.
type OverflowPlace<L> = (usize, Option<<L as Limit>::Override>);

struct Overflow<L: Limit> {
    limiters: HashMap<OverflowPlace<L>, Arc<Limiter<L>>>,
    /// By hash, the keys that have sent requests to these. Such a request holds the `Arc`.
    guests: HashMap<u64, Weak<()>>,
}

impl<L: Limit> Limiters<L> {
    pub(super) fn new(shared: Shared<L>, identity: Identity, keys: KeySettings) -> Arc<Self> {
        static NEXT_SERIAL: AtomicU64 = AtomicU64::new(0);
        let shared = Arc::new(shared);
        Arc::new(Self {
            main: Limiter::new(shared.clone(), None, None, Arc::new(Telemetry::new(identity))),
            shared,
            keys: OnceLock::new(),
            key_settings: keys,
            serial: NEXT_SERIAL.fetch_add(1, Relaxed),
        })
    }

    /// The layer's name. It takes no lock.
    pub(crate) fn name(&self) -> &str {
        &self.main.telemetry.identity.name
    }

    /// The limiter of requests that have no key.
    #[inline]
    pub(crate) fn main(&self) -> &Arc<Limiter<L>> {
        &self.main
    }

    #[inline]
    pub(crate) fn main_ref(&self) -> LimiterRef<L> {
        LimiterRef::own(self.main.clone())
    }

    #[inline]
    pub(crate) fn classes(&self) -> &Classes {
        &self.shared.classes
    }

    /// The limiter of `key`, which is made if it has none.
    pub(crate) fn for_key(&self, key: impl Display) -> LimiterRef<L> {
        with_key(key, |key| self.for_key_at(key, self.main.clock().now()))
    }

    #[inline]
    pub(crate) fn for_key_at(&self, key: &str, now: Duration) -> LimiterRef<L> {
        let keys = self.keys();
        match keys.table.touch(key, now) {
            Some(limiter) => LimiterRef::own(limiter),
            None => self.for_new_key(keys, key, now, IfFull::Share),
        }
    }

    /// A limiter that `key` shares with no other, even if the table is full.
    pub(crate) fn own_limiter(&self, key: impl Display) -> LimiterRef<L> {
        with_key(key, |key| {
            self.for_new_key(self.keys(), key, self.main.clock().now(), IfFull::Exceed)
        })
    }

    #[inline]
    fn keys(&self) -> &Keys<L> {
        self.keys.get_or_init(|| Keys {
            table: KeyTable::new(self.key_settings),
            overflow: Mutex::new(Overflow { limiters: HashMap::new(), guests: HashMap::new() }),
        })
    }

    /// The limiter that `key` would use now, if there is one.
    pub(crate) fn find(&self, key: impl Display) -> Option<Arc<Limiter<L>>> {
        let Keys { table, overflow } = self.keys.get()?;
        with_key(key, |key| {
            table.get(key).or_else(|| {
                let place =
                    self.overflow_place(key, table.hash(key), self.shared.choose(key).as_ref());
                overflow.lock().limiters.get(&place).cloned()
            })
        })
    }

    pub(crate) fn key_count(&self) -> usize {
        self.keys.get().map_or(0, |keys| keys.table.len())
    }

    /// The main limiter, and those of all keys.
    pub(crate) fn all(&self) -> impl Iterator<Item = Arc<Limiter<L>>> {
        let of_keys = self.keys.get().into_iter().flat_map(|keys| {
            let overflow: Vec<_> = keys.overflow.lock().limiters.values().cloned().collect();
            keys.table.values().chain(overflow)
        });
        iter::once(self.main.clone()).chain(of_keys)
    }

    /// Changes the settings of every limiter, present and future, or on an error of none.
    pub(crate) fn reconfigure(
        &self,
        change: impl FnOnce(&mut Draft<L>) -> Result<(), InvalidSetting>,
    ) -> Result<(), InvalidSetting> {
        self.shared.change(change)?;
        // Taking a limiter's lock makes it adopt the change.
        match L::may_reconfigure_late(&self.shared.defaults().settings) {
            true => drop(self.main.lock()),
            false => self.all().for_each(|limiter| drop(limiter.lock())),
        }
        Ok(())
    }

    /// Gives a key settings of its own, or with `None` takes them away.
    pub(crate) fn set_override(
        &self,
        key: impl Display,
        value: Option<L::Override>,
    ) -> Result<(), InvalidSetting> {
        let limiter = with_key(key, |key| {
            self.shared.set_override(key, value)?;
            Ok(self.keys.get().and_then(|keys| keys.table.get(key)))
        })?;
        limiter.iter().for_each(|limiter| drop(limiter.lock()));
        Ok(())
    }

    fn overflow_place(
        &self,
        key: &str,
        hash: u64,
        chosen: Option<&L::Override>,
    ) -> OverflowPlace<L> {
        (hash as usize % OVERFLOW_LIMITERS, self.shared.override_of(key, chosen))
    }

    #[cold]
    fn for_new_key(
        &self,
        keys: &Keys<L>,
        key: &str,
        now: Duration,
        if_full: IfFull,
    ) -> LimiterRef<L> {
        let (hash, chosen) = (keys.table.hash(key), self.shared.choose(key));
        let mut place = self.overflow_place(key, hash, chosen.as_ref());
        let Overflow { limiters, guests } = &mut *keys.overflow.lock();
        if place.1.is_some()
            && !limiters.contains_key(&place)
            && limiters.len() >= MAX_OVERFLOW_LIMITERS
        {
            // A few at a time, since all may be in use for long.
            let unused = limiters.iter().take(OVERFLOW_LIMITERS).find(|it| is_unused(it.1));
            match unused.map(|it| it.0.clone()) {
                Some(unused) => _ = limiters.remove(&unused),
                None => place.1 = None,
            }
        }
        if limiters.get(&place).is_some_and(is_unused) {
            limiters.remove(&place);
        }
        let shared = limiters.get(&place);
        // While the key has requests in the overflow, a limiter of its own would double its limit.
        if let (Some(shared), Some(guest)) = (shared, guests.get(&hash).and_then(Weak::upgrade))
            && if_full == IfFull::Share
        {
            return LimiterRef::guest(shared.clone(), guest);
        }
        let max_keys = match if_full {
            IfFull::Share => self.key_settings.max_keys,
            IfFull::Exceed => usize::MAX,
        };
        let own = keys
            .table
            .get_or_insert_within(max_keys, key, now, || self.new_limiter(key, chosen, shared));
        if let Some(own) = own {
            return LimiterRef::own(own);
        }
        make_room(guests, |guest| guest.strong_count() == 0);
        make_room(limiters, is_unused);
        let guest = Arc::new(());
        guests.insert(hash, Arc::downgrade(&guest));
        let new = |(_, value): &(_, Option<_>)| self.new_limiter(OVERFLOW_KEY, value.clone(), None);
        LimiterRef::guest(limiters.entry(place).or_insert_with_key(new).clone(), guest)
    }

    fn new_limiter(
        &self,
        key: &str,
        chosen: Option<L::Override>,
        overflow: Option<&Arc<Limiter<L>>>,
    ) -> Arc<Limiter<L>> {
        let telemetry = match self.key_settings.label {
            true => Arc::new(Telemetry::new(self.main.telemetry.identity.with("key", key))),
            false => self.main.telemetry.clone(),
        };
        let limiter = Limiter::new(self.shared.clone(), Some(key), chosen, telemetry);
        if let Some(overflow) = overflow {
            // Nobody else can reach the new limiter yet, so both locks may be held.
            let shared = &mut overflow.lock_unsettled(overflow.clock().now()).queue;
            let now = shared.now();
            limiter.lock_unsettled(now).queue.policy().inherit(now, shared.policy());
        }
        limiter
    }
}

/// Before a map would grow, drops the entries that are no longer needed.
fn make_room<K: Eq + Hash, V>(map: &mut HashMap<K, V>, is_over: impl Fn(&V) -> bool) {
    if map.len() == map.capacity() {
        map.retain(|_, value| !is_over(value));
        // Room to spare, or the next key would have to look through them all again.
        map.reserve(map.len());
    }
}
