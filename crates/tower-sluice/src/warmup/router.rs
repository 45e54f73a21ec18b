//! The state that a layer's clones and services share.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use fastrand::Rng;

use super::{
    Controller, Health, Plan, store::Store, telemetry::Telemetry, ticket::Ticket, track::Track,
};
use crate::{
    BoxError, Inspect,
    clock::Clock,
    key_text::start_of,
    keyed::{KeySettings, KeyTable},
    sync::Mutex,
};

/// How long the dedicated backend is left alone after its `poll_ready` has failed.
const BROKEN_BACKEND_REST: Duration = Duration::from_secs(1);

/// What all the tracks of a layer have in common.
pub(super) struct Context {
    pub(super) clock: Clock,
    /// The wall time at `build()`, from the Unix epoch.
    pub(super) origin: Duration,
    pub(super) controller: Controller,
    pub(super) health: Health,
    pub(super) telemetry: Telemetry,
    /// `None` with no store.
    pub(super) store_is_multi_process: Option<bool>,
    /// Let go of at shutdown, so that a file's lock is released.
    pub(super) store: Mutex<Option<Arc<dyn Store>>>,
    pub(super) store_is_failing: AtomicBool,
}

pub(super) struct Router {
    pub(super) context: Arc<Context>,
    pub(super) main: Arc<Track>,
    pub(super) table: Mutex<Table>,
    broken_until_ms: AtomicU64,
}

/// The keys' tracks, and what new ones are made from.
pub(super) struct Table {
    pub(super) plan: Arc<Plan>,
    pub(super) shut_down: bool,
    rng: Rng,
    settings: KeySettings,
    /// Made for the first key, since most layers have none.
    keyed: Option<Box<KeyTable<Track>>>,
}

impl Table {
    pub(super) fn keyed(&self) -> Option<&KeyTable<Track>> {
        self.keyed.as_deref()
    }
}

impl Router {
    pub(super) fn new(context: Context, plan: Plan, keys: KeySettings, mut rng: Rng) -> Arc<Self> {
        let (context, plan) = (Arc::new(context), Arc::new(plan));
        let main = Track::new(context.clone(), None, plan.clone(), rng.fork());
        let table = Table { plan, shut_down: false, rng, settings: keys, keyed: None };
        Arc::new(Self {
            context,
            main,
            table: Mutex::new(table),
            broken_until_ms: AtomicU64::new(0),
        })
    }

    /// Does what is due at the first request, whose response `T` is judged by `C`.
    #[inline]
    pub(super) fn start<C, T>(&self) {
        let telemetry = &self.context.telemetry;
        if telemetry.start() {
            // A snapshot may have made this tick already, before there were metrics to set.
            self.main.update(|_| ());
        }
        telemetry.misuse.check::<C, T>(&telemetry.identity.name);
    }

    /// Charges the request's warm-up, and gives it a ticket, if it is to go dedicated.
    #[inline(always)]
    pub(super) fn route<Req>(
        &self,
        request: &Req,
        inspect: Option<&Inspect<Req>>,
    ) -> Option<Ticket> {
        if inspect.is_some_and(|it| it.keeps_shared(request)) {
            return None;
        }
        let cost = inspect.map_or(1, |it| it.cost(request).total());
        let now = self.context.clock.now();
        let Some(track) = inspect.and_then(|it| it.with_key(request, |key| self.track_for(key)))
        else {
            return self.main.route(cost, now);
        };
        match (self.main.is_paused(now), track) {
            (Some(false), Some(track)) => return track.route(cost, now),
            (Some(true), Some(track)) => track.stand_still(),
            _ => {}
        }
        None
    }

    /// `None` if there is no room for another key.
    pub(super) fn track_for(&self, key: &str) -> Option<Arc<Track>> {
        let context = &self.context;
        let key = if context.store_is_multi_process.is_some() { start_of(key) } else { key };
        let Table { plan, shut_down, rng, settings, keyed } = &mut *self.table.lock();
        let keyed = keyed.get_or_insert_with(|| Box::new(KeyTable::new(*settings)));
        if *shut_down {
            return keyed.get(key);
        }
        let track = keyed.get_or_insert(key, context.clock.now(), || {
            Track::new(context.clone(), Some(key.into()), plan.clone(), rng.fork())
        });
        if track.is_none() {
            context.telemetry.out_of_keys(settings.max_keys);
        }
        track
    }

    #[inline]
    pub(super) fn is_dedicated_broken(&self) -> bool {
        let until = self.broken_until_ms.load(Relaxed);
        if until == 0 {
            return false;
        }
        (self.context.clock.now().as_millis() as u64) < until
    }

    pub(super) fn dedicated_broke(&self, error: &BoxError) {
        let until = self.context.clock.now() + BROKEN_BACKEND_REST;
        if self.broken_until_ms.swap(until.as_millis() as u64, Relaxed) == 0 {
            self.context.telemetry.dedicated_broke(error);
        }
    }

    #[inline]
    pub(super) fn dedicated_is_ready(&self) {
        if self.broken_until_ms.load(Relaxed) != 0 && self.broken_until_ms.swap(0, Relaxed) != 0 {
            self.context.telemetry.dedicated_mended();
        }
    }
}
