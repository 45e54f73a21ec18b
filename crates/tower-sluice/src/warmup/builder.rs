//! The builder.

use std::{collections::HashMap, fmt::Display, sync::Arc, time::SystemTime};

use fastrand::Rng;

use super::{
    context::{Context, Storage},
    dedicated::Originals,
    destination::Destination,
    hook::{MemberName, NoHook, OnMember},
    layer::{Member, WarmupRoutingLayer},
    model::{Controller, DAY, Ending, Health, Plan, Rules, Stage},
    pool::Pool,
    router::Router,
    store::Store,
    telemetry::Telemetry,
};
use crate::{
    AnyRequest, BoxError, DefaultClassifier, Inspect, InvalidSetting,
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
    dedicated: Backends<D>,
    inspector: I,
    classifier: C,
    hook: H,
}

debug_fields!(Builder < D, I, C, H > { name: |it| &it.settings.identity.name });

#[derive(Clone)]
enum Backends<D> {
    Missing,
    One(D),
    Pool(Vec<Member<D>>),
}

#[derive(Clone, Default)]
pub(crate) struct Settings {
    pub(crate) identity: Identity,
    pub(crate) keys: KeySettings,
    plan: Plan,
    controller: Controller,
    health: Health,
    overall_cap: Option<Stage>,
    has_keys: bool,
    is_sticky: bool,
    has_lost_classifier: bool,
    has_on_member: bool,
    has_lost_on_member: bool,
    store: Option<Arc<dyn Store>>,
    seed: Option<u64>,
    wall_time: Option<SystemTime>,
}

impl WarmupRoutingLayer<NoBackend> {
    /// Starts a builder. Only the dedicated backend, or a pool of them, is required.
    pub fn builder() -> Builder {
        Builder {
            settings: Settings::default(),
            dedicated: Backends::Missing,
            inspector: AnyRequest,
            classifier: DefaultClassifier,
            hook: NoHook,
        }
    }
}

impl<D, I, C, H> Builder<D, I, C, H> {
    identity_methods!();

    /// The backend to warm up. It may be of another type than shared, with the same response.
    pub fn dedicated<D2: Clone>(self, dedicated: D2) -> Builder<D2, I, C, H> {
        let Self { settings, inspector, classifier, hook, .. } = self;
        Builder { settings, dedicated: Backends::One(dedicated), inspector, classifier, hook }
    }

    /// Several backends of one type to warm up, in place of [`dedicated`](Self::dedicated). Each has
    /// its own progress and health. What they don't take goes to those whose plans have ended, and
    /// only then to shared.
    ///
    /// The pool may start empty; see [`add_member`](WarmupRoutingLayer::add_member). A member's
    /// service is cloned for each request, and is used if that clone is ready at once.
    ///
    /// ```
    /// use tower::{BoxError, service_fn};
    /// use tower_sluice::{WarmupRoutingLayer, warmup::{Member, Plan}};
    ///
    /// let relay = |ip: &'static str| service_fn(move |()| async move { Ok::<_, BoxError>(ip) });
    /// let layer = WarmupRoutingLayer::builder()
    ///     .pool([Member::new("ip-1", relay("192.0.2.1"))])
    ///     .build()?;
    /// layer.add_member(Member::new("ip-2", relay("192.0.2.2")).plan(Plan::sendgrid()))?;
    /// assert_eq!(layer.handle().members().len(), 2);
    /// # Ok::<(), BoxError>(())
    /// ```
    pub fn pool<D2: Clone>(
        self,
        members: impl IntoIterator<Item = Member<D2>>,
    ) -> Builder<D2, I, C, H> {
        let Self { settings, inspector, classifier, hook, .. } = self;
        let dedicated = Backends::Pool(members.into_iter().collect());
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
    ///
    /// [`Store`] shows how to write your own.
    pub fn store(mut self, store: impl Store) -> Self {
        self.settings.store = Some(Arc::new(store));
        self
    }

    /// Makes the coin repeatable.
    pub fn seed(mut self, seed: u64) -> Self {
        self.settings.seed = Some(seed);
        self
    }

    /// The wall time at `build()`, in place of the system's. It moves on with tokio's clock alone.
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
    ///
    /// ```
    /// use tower::{BoxError, Layer, ServiceExt, service_fn};
    /// use tower_sluice::{WarmupRoutingLayer, warmup::Backend};
    ///
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), BoxError> {
    /// let relay = service_fn(|()| async { Ok::<_, BoxError>(String::from("sent by ")) });
    /// let layer = WarmupRoutingLayer::builder()
    ///     .on_result(|backend: Backend, result: &mut Result<String, BoxError>| {
    ///         if let Ok(receipt) = result {
    ///             receipt.push_str(backend.as_str());
    ///         }
    ///     })
    ///     .dedicated(relay)
    ///     .build()?;
    ///
    /// layer.handle().pause();
    /// assert_eq!(layer.layer(relay).oneshot(()).await?, "sent by shared");
    /// # Ok(()) }
    /// ```
    pub fn on_result<H2>(mut self, hook: H2) -> Builder<D, I, C, H2> {
        self.settings.has_lost_on_member = self.settings.has_on_member;
        let Self { settings, dedicated, inspector, classifier, .. } = self;
        Builder { settings, dedicated, inspector, classifier, hook }
    }

    /// Shows each result from a [pool](Self::pool), and the member that it came from, to a closure.
    ///
    /// [`on_result`](Self::on_result) replaces the whole hook, so call that first. The other order
    /// is an error at `build()`.
    pub fn on_member<T, F>(mut self, on_member: F) -> Builder<D, I, C, OnMember<H, F>>
    where
        F: Fn(&MemberName, &mut Result<T, BoxError>) + Clone,
    {
        self.settings.has_on_member = true;
        let Self { settings, dedicated, inspector, classifier, hook } = self;
        Builder { settings, dedicated, inspector, classifier, hook: OnMember { hook, on_member } }
    }

    /// Keeps each user on one side: a hash of the user's text takes the place of the coin.
    ///
    /// The hash is the same in every process and release, and those who have moved stay moved as the
    /// percentage grows. It includes the layer's [`name`](Self::name), so rollouts with different names
    /// pick different users. A cap, a rest or an unready backend still sends a moved user to shared.
    pub fn sticky_by<Req, U: Display>(
        mut self,
        user: impl Fn(&Req) -> U + Send + Sync + 'static,
    ) -> Builder<D, Inspect<Req>, C, H>
    where
        I: Inspector<Req>,
    {
        self.settings.is_sticky = true;
        self.inspect(|inspect| inspect.and_tenant(user))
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
        mut self,
        key: impl Fn(&Req) -> K + Send + Sync + 'static,
    ) -> Builder<D, Inspect<Req>, C, H>
    where
        I: Inspector<Req>,
    {
        self.settings.has_keys = true;
        self.inspect(|inspect| inspect.and_key(key))
    }

    /// Caps what all the [keys](Self::key) send together, also after their plans have ended. In a
    /// pool, each member has this cap. It is spread over its windows like any other.
    pub fn overall_cap(mut self, caps: Stage) -> Self {
        self.settings.overall_cap = Some(caps);
        self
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
    ///
    /// # Errors
    ///
    /// If there is no dedicated backend or pool, a setting or the plan is invalid, a member can't be
    /// [added](WarmupRoutingLayer::add_member), or `on_result` came after `on_member`.
    pub fn build(self) -> Result<WarmupRoutingLayer<D, I, C, H>, InvalidSetting> {
        let Self { settings, dedicated, inspector, classifier, hook } = self;
        let (originals, members) = match dedicated {
            Backends::Missing => {
                return Err(InvalidSetting::new("dedicated", format_args!("missing"), "set"));
            }
            Backends::One(service) => (Originals::One(service), None),
            Backends::Pool(members) => (Originals::Pool(HashMap::new()), Some(members)),
        };
        let router = Arc::new(settings.into_router(members.is_some())?);
        let dedicated = Arc::new(Mutex::new(originals));
        let layer = WarmupRoutingLayer { dedicated, router, inspector, classifier, hook };
        members.into_iter().flatten().try_for_each(|member| layer.add_member(member).map(drop))?;
        Ok(layer)
    }
}

impl Settings {
    fn into_router(self, has_pool: bool) -> Result<Router, InvalidSetting> {
        self.identity.validate()?;
        self.keys.validate()?;
        self.plan.validate()?;
        self.controller.validate()?;
        self.health.validate()?;
        let order = format_args!("set before `on_result`, which replaces it");
        require(!self.has_lost_on_member, "on_member", order, "set after that")?;
        let overall = self.overall_plan()?.map(Arc::new);
        let name = self.identity.name.as_str();
        if self.has_lost_classifier {
            tracing::warn!(name, "{LOST_CLASSIFIER}");
        }
        let origin = wall_origin(self.wall_time)?;
        let storage =
            self.store.map(|it| Box::new(Storage::new(it, name, self.wall_time.is_none())));
        let context = Context {
            clock: Clock::start(),
            origin,
            rules: Rules { controller: self.controller, health: self.health },
            telemetry: Telemetry::new(self.identity, self.keys.label),
            storage,
            membership: None,
            no_longer_warm: Arc::default(),
        };
        let rng = self.seed.map_or_else(Rng::new, Rng::with_seed);
        let own_overall = overall.clone().filter(|_| !has_pool);
        Ok(Router {
            root: Destination::new(context, Arc::new(self.plan), own_overall, self.keys, rng),
            pool: has_pool.then(|| Box::new(Pool::new(self.keys, self.is_sticky))),
            overall,
            has_keys: self.has_keys,
            is_sticky: self.is_sticky,
        })
    }

    /// The overall cap is a warm-up of one stage, which it never leaves.
    fn overall_plan(&self) -> Result<Option<Plan>, InvalidSetting> {
        let Some(caps) = self.overall_cap.clone() else { return Ok(None) };
        require(self.has_keys, "overall_cap", format_args!("set"), "used together with `key`")?;
        require(
            caps.as_percent().is_none(),
            "overall_cap",
            format_args!("a percentage"),
            "caps alone",
        )?;
        caps.validate("overall_cap")?;
        let plan = Plan::unchecked([caps]).ending(Ending::KeepLastCap).step_back_when_idle(DAY, 0);
        Ok(Some(plan.windows(self.plan.windows).revision(self.plan.revision)))
    }
}
