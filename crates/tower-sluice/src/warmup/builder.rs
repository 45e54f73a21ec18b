//! The builder.

use std::{fmt::Display, sync::Arc, time::SystemTime};

use fastrand::Rng;

use super::{
    Controller, Health, NoHook, Plan, WarmupRoutingLayer,
    router::{Context, Router},
    store::Store,
    telemetry::Telemetry,
};
use crate::{
    AnyRequest, DefaultClassifier, Inspect, InvalidSetting,
    classify::{LOST_CLASSIFIER, is_custom},
    clock::{Clock, wall_origin},
    error::require,
    keyed::{KeySettings, key_methods},
    macros::debug_fields,
    request::Inspector,
    sync::Mutex,
    telemetry::{Identity, identity_methods},
};

/// Stands for the dedicated backend until [`Builder::dedicated`] is called, which `build` needs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NoBackend;

/// Builds a [`WarmupRoutingLayer`].
#[derive(Clone)]
#[must_use]
pub struct Builder<D = NoBackend, I = AnyRequest, C = DefaultClassifier, H = NoHook> {
    pub(crate) settings: Settings,
    dedicated: D,
    inspector: I,
    classifier: C,
    hook: H,
}

debug_fields!(Builder < D, I, C, H > {});

#[derive(Clone, Default)]
pub(crate) struct Settings {
    pub(crate) identity: Identity,
    pub(crate) keys: KeySettings,
    plan: Plan,
    controller: Controller,
    health: Health,
    has_dedicated: bool,
    has_lost_classifier: bool,
    store: Option<Arc<dyn Store>>,
    seed: Option<u64>,
    wall_time: Option<SystemTime>,
}

impl Builder {
    pub(super) fn new() -> Self {
        Self {
            settings: Settings::default(),
            dedicated: NoBackend,
            inspector: AnyRequest,
            classifier: DefaultClassifier,
            hook: NoHook,
        }
    }
}

impl<D, I, C, H> Builder<D, I, C, H> {
    identity_methods!();

    /// The backend to warm up. It may be of another type than shared, with the same response.
    pub fn dedicated<D2: Clone>(mut self, dedicated: D2) -> Builder<D2, I, C, H> {
        self.settings.has_dedicated = true;
        let Self { settings, inspector, classifier, hook, .. } = self;
        Builder { settings, dedicated, inspector, classifier, hook }
    }

    /// The stages and their rules. Default: [`Plan::default`].
    pub fn plan(mut self, plan: Plan) -> Self {
        self.settings.plan = plan;
        self
    }

    /// What sets the coin's bias. Default: the paced controller.
    pub fn controller(mut self, controller: Controller) -> Self {
        self.settings.controller = controller;
        self
    }

    /// When the dedicated backend is rested.
    pub fn health(mut self, health: Health) -> Self {
        self.settings.health = health;
        self
    }

    /// Keeps progress in `store`, under the layer's [`name`](Self::name). Default: in memory, so
    /// that a restart starts the plan again.
    ///
    /// Warm-ups in one store need different names, and a renamed one starts again.
    pub fn store(mut self, store: impl Store) -> Self {
        self.settings.store = Some(Arc::new(store));
        self
    }

    /// Makes the coin repeatable.
    pub fn seed(mut self, seed: u64) -> Self {
        self.settings.seed = Some(seed);
        self
    }

    /// The wall time at `build()`, in place of the system's. It moves on with tokio's clock.
    pub fn wall_time(mut self, time: SystemTime) -> Self {
        self.settings.wall_time = Some(time);
        self
    }

    /// What tells success from overload in the dedicated backend's results. Only successes count
    /// toward a stage, and too much overload rests the backend.
    pub fn classifier<C2>(mut self, classifier: C2) -> Builder<D, I, C2, H> {
        self.settings.has_lost_classifier |= is_custom::<C>();
        let Self { settings, dedicated, inspector, hook, .. } = self;
        Builder { settings, dedicated, inspector, classifier, hook }
    }

    /// Shows each result, and the backend that it came from, to a [`Hook`](super::Hook).
    ///
    /// A closure needs its types: `|backend: Backend, result: &mut Result<T, BoxError>|`.
    pub fn on_result<H2>(self, hook: H2) -> Builder<D, I, C, H2> {
        let Self { settings, dedicated, inspector, classifier, .. } = self;
        Builder { settings, dedicated, inspector, classifier, hook }
    }

    /// Reads each request's cost, such as its number of recipients. Caps count these units.
    ///
    /// A request that costs more than what remains goes to shared, uncharged.
    pub fn cost<Req>(
        self,
        cost: impl Fn(&Req) -> u64 + Send + Sync + 'static,
    ) -> Builder<D, Inspect<Req>, C, H>
    where
        I: Inspector<Req>,
    {
        self.inspect(|inspect| inspect.and_cost(move |it| cost(it).into()))
    }

    /// Keeps the requests that `predicate` picks on shared, even after the plan has ended.
    pub fn keep_shared<Req>(
        self,
        predicate: impl Fn(&Req) -> bool + Send + Sync + 'static,
    ) -> Builder<D, Inspect<Req>, C, H>
    where
        I: Inspector<Req>,
    {
        self.inspect(|inspect| inspect.and_keep_shared(predicate))
    }

    /// Gives each key, such as a mailbox provider, its own progress, from its first request on.
    ///
    /// Keys are compared by their text, or with a store by its first 256 bytes. A key is evicted
    /// only if the store has its progress, or it has none. Keys past [`max_keys`](Self::max_keys)
    /// go to shared.
    pub fn key<Req, K: Display>(
        self,
        key: impl Fn(&Req) -> K + Send + Sync + 'static,
    ) -> Builder<D, Inspect<Req>, C, H>
    where
        I: Inspector<Req>,
    {
        self.inspect(|inspect| inspect.and_key(key))
    }

    key_methods!();

    fn inspect<Req>(
        self,
        add: impl FnOnce(Inspect<Req>) -> Inspect<Req>,
    ) -> Builder<D, Inspect<Req>, C, H>
    where
        I: Inspector<Req>,
    {
        let Self { settings, dedicated, inspector, classifier, hook } = self;
        Builder { settings, dedicated, inspector: add(inspector.to_inspect()), classifier, hook }
    }

    /// Checks the settings and makes the layer's state. A new plan starts now.
    pub fn build(self) -> Result<WarmupRoutingLayer<D, I, C, H>, InvalidSetting> {
        let Self { settings, dedicated, inspector, classifier, hook } = self;
        let Settings {
            identity,
            keys,
            plan,
            controller,
            health,
            has_dedicated,
            has_lost_classifier,
            store,
            seed,
            wall_time,
        } = settings;
        require(has_dedicated, "dedicated", format_args!("missing"), "set")?;
        identity.validate()?;
        keys.validate()?;
        plan.validate()?;
        controller.validate()?;
        health.validate()?;
        if has_lost_classifier {
            tracing::warn!(name = identity.name.as_str(), "{LOST_CLASSIFIER}");
        }
        let context = Context {
            clock: Clock::start(),
            origin: wall_origin(wall_time)?,
            controller,
            health,
            telemetry: Telemetry::new(identity, keys.label),
            store_is_multi_process: store.as_ref().map(|store| store.is_multi_process()),
            store: Mutex::new(store),
            store_is_failing: false.into(),
        };
        let router = Router::new(context, plan, keys, seed.map_or_else(Rng::new, Rng::with_seed));
        let dedicated = Arc::new(Mutex::new(dedicated));
        Ok(WarmupRoutingLayer { dedicated, router, inspector, classifier, hook })
    }
}
