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
    Controller, Health, Plan,
    store::Store,
    telemetry::Telemetry,
    track::{Charge, Track},
};
use crate::{
    BoxError, Inspect, Outcome,
    clock::Clock,
    keyed::{KeySettings, Keyed},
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
    pub(super) store_is_shared: Option<bool>,
    /// Let go of at shutdown, so that a file's lock is released.
    pub(super) store: Mutex<Option<Arc<dyn Store>>>,
    pub(super) store_is_failing: AtomicBool,
}

pub(super) struct Router {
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
    keyed: Option<Box<Keyed<Track>>>,
}

impl Table {
    pub(super) fn keyed(&self) -> Option<&Keyed<Track>> {
        self.keyed.as_deref()
    }
}

impl Router {
    pub(super) fn new(context: Context, plan: Plan, keys: KeySettings, mut rng: Rng) -> Arc<Self> {
        let plan = Arc::new(plan);
        let main = Track::new(Arc::new(context), None, plan.clone(), rng.fork());
        let table = Table { plan, shut_down: false, rng, settings: keys, keyed: None };
        Arc::new(Self { main, table: Mutex::new(table), broken_until_ms: AtomicU64::new(0) })
    }

    #[inline]
    pub(super) fn context(&self) -> &Context {
        &self.main.context
    }

    /// Charges the request to its warm-up, if it is to go to the dedicated backend.
    #[inline]
    pub(super) fn route<Req>(
        &self,
        request: &Req,
        inspect: Option<&Inspect<Req>>,
    ) -> Option<Ticket> {
        if inspect.is_some_and(|it| it.keeps_shared(request)) {
            return None;
        }
        let cost = inspect.map_or(1, |it| it.cost(request));
        let now = self.context().clock.now();
        match inspect.and_then(|it| it.with_key(request, |key| self.track_for(key))) {
            None => self.main.route(cost, now).map(|charge| Ticket::new(self.main.clone(), charge)),
            Some(track) => {
                let is_paused = self.main.is_paused(now);
                let track = track?;
                if is_paused? {
                    track.stand_still();
                    return None;
                }
                track.route(cost, now).map(|charge| Ticket::new(track, charge))
            }
        }
    }

    /// `None` if there is no room for another key.
    pub(super) fn track_for(&self, key: &str) -> Option<Arc<Track>> {
        let Table { plan, shut_down, rng, settings, keyed } = &mut *self.table.lock();
        let keyed = keyed.get_or_insert_with(|| Box::new(Keyed::new(*settings)));
        if *shut_down {
            return keyed.get(key);
        }
        let context = &self.main.context;
        let track = keyed.get_or_insert(key, context.clock.now(), |key| {
            Track::new(context.clone(), Some(key.clone()), plan.clone(), rng.fork())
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
        (self.context().clock.now().as_millis() as u64) < until
    }

    pub(super) fn dedicated_broke(&self, error: &BoxError) {
        let until = self.context().clock.now() + BROKEN_BACKEND_REST;
        if self.broken_until_ms.swap(until.as_millis() as u64, Relaxed) == 0 {
            self.context().telemetry.dedicated_broke(error);
        }
    }

    #[inline]
    pub(super) fn dedicated_is_ready(&self) {
        if self.broken_until_ms.load(Relaxed) != 0 && self.broken_until_ms.swap(0, Relaxed) != 0 {
            self.context().telemetry.dedicated_mended();
        }
    }
}

/// A request's right to go to the dedicated backend. Dropping it reports a cancellation.
pub(super) struct Ticket {
    track: Arc<Track>,
    charge: Option<Charge>,
}

impl Ticket {
    #[inline]
    fn new(track: Arc<Track>, charge: Charge) -> Self {
        Self { track, charge: Some(charge) }
    }

    pub(super) fn refund(mut self) {
        if let Some(charge) = self.charge.take() {
            self.track.refund(charge);
        }
    }

    #[inline]
    pub(super) fn finish(&mut self, outcome: Option<Outcome>) {
        if let Some(charge) = self.charge.take() {
            self.track.finish(charge, outcome);
        }
    }
}

impl Drop for Ticket {
    #[inline]
    fn drop(&mut self) {
        self.finish(None);
    }
}
