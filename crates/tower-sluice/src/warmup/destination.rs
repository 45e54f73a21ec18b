//! The warm-ups of one dedicated backend: its own, one for each key, and the cap over those.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use fastrand::Rng;

use super::{
    context::Context, driver::Warmup, model::Plan, state::Offer, telemetry::Subject, ticket::Ticket,
};
use crate::{
    BoxError,
    key_text::start_of,
    keyed::{KeySettings, KeyTable},
    sync::Mutex,
};

/// How long the dedicated backend is left alone after its `poll_ready` has failed.
const BROKEN_BACKEND_REST: Duration = Duration::from_secs(1);

pub(super) struct Destination {
    pub(super) context: Arc<Context>,
    /// If requests have keys, or this stands for a whole pool, it carries no traffic. Its pause
    /// still stops all that are below it.
    pub(super) main: Arc<Warmup>,
    pub(super) overall: Option<Arc<Warmup>>,
    pub(super) keys: Mutex<Keys>,
    broken_until_ms: AtomicU64,
}

/// The keys' warm-ups, and what new ones are made from.
pub(super) struct Keys {
    pub(super) plan: Arc<Plan>,
    pub(super) shut_down: bool,
    pub(super) rng: Rng,
    pub(super) settings: KeySettings,
    /// Made for the first key, since most layers have none.
    pub(super) table: Option<Box<KeyTable<Warmup>>>,
}

/// Whether a warm-up lets requests through to those below it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Gate {
    Open,
    Paused,
    /// It has not been loaded yet, or has been shut down.
    Closed,
}

impl Destination {
    pub(super) fn new(
        context: Context,
        plan: Arc<Plan>,
        overall: Option<Arc<Plan>>,
        settings: KeySettings,
        mut rng: Rng,
    ) -> Arc<Self> {
        let context = Arc::new(context);
        let mut warmup = |subject, plan| Warmup::new(context.clone(), subject, plan, rng.fork());
        let main = warmup(Subject::Backend, plan.clone());
        let overall = overall.map(|plan| warmup(Subject::Overall, plan));
        let keys = Mutex::new(Keys { plan, shut_down: false, rng, settings, table: None });
        Arc::new(Self { context, main, overall, keys, broken_until_ms: AtomicU64::new(0) })
    }

    /// Does what is due at the first request.
    #[inline]
    pub(super) fn start(&self) {
        if self.context.telemetry.start() {
            // A snapshot may have made this tick already, before there were metrics to set.
            self.main.with(|state, rules| state.update(self.context.elapsed(), rules, |_| ()));
        }
    }

    pub(super) fn gate(&self, elapsed: Duration) -> Gate {
        self.main.with(|state, rules| {
            state.tick(elapsed, rules);
            match (state.is_live(), state.progress.paused) {
                (false, _) => Gate::Closed,
                (true, true) => Gate::Paused,
                (true, false) => Gate::Open,
            }
        })
    }

    /// Charges a request if it is to go to this backend, and `is_ready` says that it can. Otherwise
    /// it may get a ticket for shared.
    #[inline(always)]
    pub(super) fn offer(
        &self,
        key: Option<&str>,
        offer: Offer,
        elapsed: Duration,
        is_ready: &mut impl FnMut(&Self) -> bool,
    ) -> Option<Ticket> {
        let of_key;
        let warmup = match key {
            None => &self.main,
            Some(key) => {
                of_key = self.admit_key(key, elapsed)?;
                &of_key
            }
        };
        if let Some(ticket) = charge(warmup, offer, elapsed) {
            let is_allowed = match &self.overall {
                None => is_ready(self),
                Some(overall) => within(overall, offer, elapsed, || is_ready(self)),
            };
            if is_allowed {
                self.context.telemetry.routed(ticket.backend());
                return Some(ticket);
            }
            ticket.refund();
        }
        Ticket::baseline(warmup, elapsed)
    }

    /// Holds the stage of the warm-up that a request would have gone to.
    pub(super) fn hold(&self, key: Option<&str>, elapsed: Duration) {
        let warmup = key.map_or_else(|| Some(self.main.clone()), |key| self.get_or_insert(key));
        warmup.inspect(|warmup| warmup.with(|state, rules| state.hold(elapsed, rules)));
    }

    fn admit_key(&self, key: &str, elapsed: Duration) -> Option<Arc<Warmup>> {
        let warmup = self.get_or_insert(key);
        match (self.gate(elapsed), &warmup) {
            (Gate::Open, _) => return warmup,
            (Gate::Paused, Some(warmup)) => warmup.with(|state, rules| state.hold(elapsed, rules)),
            _ => {}
        }
        None
    }

    /// Whether it takes every request with this key.
    pub(super) fn is_warm(&self, key: Option<&str>) -> bool {
        match key {
            None => self.main.is_warm(),
            Some(key) => self.main.is_running() && self.get(key).is_some_and(|it| it.is_warm()),
        }
    }

    /// The key as this backend's warm-ups are named.
    pub(super) fn name_of<'a>(&self, key: &'a str) -> &'a str {
        if self.context.storage.is_some() { start_of(key) } else { key }
    }

    pub(super) fn get(&self, key: &str) -> Option<Arc<Warmup>> {
        self.keys.lock().table.as_ref()?.get(self.name_of(key))
    }

    /// `None` if there is no room for another key.
    pub(super) fn get_or_insert(&self, key: &str) -> Option<Arc<Warmup>> {
        let (context, key) = (&self.context, self.name_of(key));
        let Keys { plan, shut_down, rng, settings, table } = &mut *self.keys.lock();
        let table = table.get_or_insert_with(|| Box::new(KeyTable::new(*settings)));
        if *shut_down {
            return table.get(key);
        }
        let warmup = table.get_or_insert(key, context.clock.now(), || {
            Warmup::new(context.clone(), Subject::Key(key.into()), plan.clone(), rng.fork())
        });
        if warmup.is_none() {
            context.telemetry.out_of_keys(settings.max_keys);
        }
        warmup
    }

    /// The warm-ups of the keys that are in memory.
    pub(super) fn keyed(&self) -> Vec<Arc<Warmup>> {
        self.keys.lock().table.iter().flat_map(|table| table.values()).collect()
    }

    #[inline]
    pub(super) fn is_broken(&self) -> bool {
        let until = self.broken_until_ms.load(Relaxed);
        until != 0 && (self.context.clock.now().as_millis() as u64) < until
    }

    pub(super) fn note_broken(&self, error: &BoxError) {
        let until = self.context.clock.now() + BROKEN_BACKEND_REST;
        if self.broken_until_ms.swap(until.as_millis() as u64, Relaxed) == 0 {
            self.context.telemetry.dedicated_broke(error);
        }
    }

    #[inline]
    pub(super) fn note_ready(&self) {
        if self.broken_until_ms.load(Relaxed) != 0 && self.broken_until_ms.swap(0, Relaxed) != 0 {
            self.context.telemetry.dedicated_mended();
        }
    }
}

#[inline(always)]
fn charge(warmup: &Arc<Warmup>, offer: Offer, elapsed: Duration) -> Option<Ticket> {
    let charge = warmup.with(
        #[inline(always)]
        |state, rules| state.route(offer, elapsed, rules),
    )?;
    Some(Ticket::new(warmup.clone(), charge))
}

/// Charges the overall cap. It has no stage and no health, so it needn't hear of the outcome.
fn within(
    overall: &Arc<Warmup>,
    offer: Offer,
    elapsed: Duration,
    is_ready: impl FnOnce() -> bool,
) -> bool {
    let offer = Offer { fraction: None, ..offer };
    let Some(charge) = overall.with(|state, rules| state.route(offer, elapsed, rules)) else {
        return false;
    };
    let is_ready = is_ready();
    if !is_ready {
        overall.with(|state, rules| state.refund(charge, rules));
    }
    is_ready
}
