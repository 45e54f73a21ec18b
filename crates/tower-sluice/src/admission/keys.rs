//! All the limiters of one layer: the main one, one for each key, and those of the overflow.

use std::{
    collections::HashMap,
    fmt::Display,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use super::{
    classes::Classes,
    limiter::{Limiter, LimiterRef},
    policy::Demand,
    rules::Options,
    settings::{Limit, Shared},
    telemetry::Telemetry,
};
use crate::{
    error::InvalidSetting,
    key_text::with_key,
    keyed::{KeySettings, KeyTable, is_unused},
    sync::Mutex,
    telemetry::Identity,
};

/// Keys that find the table full share this many limiters, by hash.
const OVERFLOW_LIMITERS: usize = 16;
const OVERFLOW_KEY: &str = "(overflow)";

pub(crate) struct Limiters<L: Limit> {
    main: Arc<Limiter<L>>,
    shared: Arc<Shared<L>>,
    /// Made for the first key, since most layers have none.
    keys: OnceLock<Keys<L>>,
    key_settings: KeySettings,
    /// Rises with each layer that is built. It gives layers an order that is the same everywhere.
    pub(crate) serial: u64,
}

struct Keys<L: Limit> {
    table: KeyTable<Limiter<L>>,
    /// Held while a key that is not in the table is given a limiter.
    overflow: Mutex<Overflow<L>>,
}

struct Overflow<L: Limit> {
    limiters: [Option<Arc<Limiter<L>>>; OVERFLOW_LIMITERS],
    /// By hash, the keys that have sent requests to these. Such a request holds the `Arc`.
    guests: HashMap<u64, Weak<()>>,
}

impl<L: Limit> Limiters<L> {
    pub(super) fn new(shared: Shared<L>, identity: Identity, keys: KeySettings) -> Arc<Self> {
        static NEXT_SERIAL: AtomicU64 = AtomicU64::new(0);
        let shared = Arc::new(shared);
        Arc::new(Self {
            main: Limiter::new(shared.clone(), None, Arc::new(Telemetry::new(identity))),
            shared,
            keys: OnceLock::new(),
            key_settings: keys,
            serial: NEXT_SERIAL.fetch_add(1, Relaxed),
        })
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
        let keys = self.keys.get_or_init(|| Keys {
            table: KeyTable::new(self.key_settings),
            overflow: Mutex::new(Overflow { limiters: Default::default(), guests: HashMap::new() }),
        });
        match keys.table.touch(key, now) {
            Some(limiter) => LimiterRef::own(limiter),
            None => self.for_new_key(keys, key, now),
        }
    }

    /// The limiter that `key` would use now, if there is one.
    pub(crate) fn find(&self, key: impl Display) -> Option<Arc<Limiter<L>>> {
        let Keys { table, overflow } = self.keys.get()?;
        with_key(key, |key| {
            let index = table.hash(key) as usize % OVERFLOW_LIMITERS;
            table.get(key).or_else(|| overflow.lock().limiters[index].clone())
        })
    }

    pub(crate) fn key_count(&self) -> usize {
        self.keys.get().map_or(0, |keys| keys.table.len())
    }

    /// Changes the settings of every limiter, present and future, or on an error of none.
    pub(crate) fn reconfigure(
        &self,
        change: impl FnOnce(&mut L::Settings, &mut Options) -> Result<(), InvalidSetting>,
    ) -> Result<(), InvalidSetting> {
        self.shared.change(change)?;
        // Taking a limiter's lock makes it adopt the change.
        drop(self.main.lock());
        if let Some(keys) = self.keys.get()
            && !L::may_reconfigure_late(&self.shared.latest().settings)
        {
            let overflow = keys.overflow.lock().limiters.clone();
            keys.table
                .values()
                .chain(overflow.into_iter().flatten())
                .for_each(|it| drop(it.lock()));
        }
        Ok(())
    }

    #[cold]
    fn for_new_key(&self, keys: &Keys<L>, key: &str, now: Duration) -> LimiterRef<L> {
        let Overflow { limiters, guests } = &mut *keys.overflow.lock();
        let hash = keys.table.hash(key);
        let shared = &mut limiters[hash as usize % OVERFLOW_LIMITERS];
        shared.take_if(|shared| is_unused(shared));
        // While the key has requests in the overflow, a limiter of its own would double its limit.
        if let (Some(shared), Some(guest)) = (&shared, guests.get(&hash).and_then(Weak::upgrade)) {
            return LimiterRef::guest(shared.clone(), guest);
        }
        let own = keys.table.get_or_insert(key, now, || self.new_limiter(key, shared.as_deref()));
        if let Some(own) = own {
            return LimiterRef::own(own);
        }
        if guests.len() == guests.capacity() {
            guests.retain(|_, guest| guest.strong_count() > 0);
            // Room to spare, or the next key would have to look through them all again.
            guests.reserve(guests.len());
        }
        let guest = Arc::new(());
        guests.insert(hash, Arc::downgrade(&guest));
        let shared = shared.get_or_insert_with(|| self.new_limiter(OVERFLOW_KEY, None));
        LimiterRef::guest(shared.clone(), guest)
    }

    /// The running slot or pause of `overflow` may be this key's, so the new limiter waits it out.
    fn new_limiter(&self, key: &str, overflow: Option<&Limiter<L>>) -> Arc<Limiter<L>> {
        let telemetry = match self.key_settings.label {
            true => Arc::new(Telemetry::new(self.main.telemetry.identity.with("key", key))),
            false => self.main.telemetry.clone(),
        };
        let limiter = Limiter::new(self.shared.clone(), Some(key), telemetry);
        let busy_until = overflow.and_then(|overflow| {
            let queue = &mut overflow.lock_unsettled(overflow.clock().now()).queue;
            let now = queue.now();
            queue.policy().next_slot(now, Demand::NONE).time()
        });
        if let Some(time) = busy_until {
            limiter.lock().queue.policy().hold_until(time);
        }
        limiter
    }
}
