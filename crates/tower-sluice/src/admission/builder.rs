//! What the builders and handles of both limiters have in common.

use std::{sync::Arc, time::Duration};

use super::{
    classes::{ClassSettings, Classes},
    keys::Limiters,
    overrides::{Choose, OverrideTable},
    rules::Options,
    settings::{Draft, Limit, Shared},
    telemetry::LayerMetrics,
};
use crate::{
    classify::{LOST_CLASSIFIER, is_custom},
    clock::LONGEST_SPAN,
    error::{InvalidSetting, require},
    keyed::KeySettings,
    telemetry::Identity,
};

/// Long enough for a busy runtime to poll a task that it woke, short beside most round trips.
const DEFAULT_GRACE: Duration = Duration::from_millis(50);

/// A builder's settings: the common ones, and the limiter's `own`. `O` is one key's override.
#[derive(Clone)]
pub(crate) struct BuilderSettings<T, O> {
    pub(crate) identity: Identity,
    pub(crate) keys: KeySettings,
    pub(crate) classes: ClassSettings,
    pub(crate) options: Options,
    pub(crate) overrides: Option<OverrideTable<O>>,
    pub(crate) choose: Option<Choose<O>>,
    /// Warnings about settings that will have no effect.
    lost: Vec<&'static str>,
    pub(crate) own: T,
}

impl<T, O> BuilderSettings<T, O> {
    pub(crate) fn new(own: T) -> Self {
        let (identity, keys, classes) = Default::default();
        let options = Options { grace: DEFAULT_GRACE, adaptive_lifo: false, observe_only: false };
        Self {
            identity,
            keys,
            classes,
            options,
            overrides: None,
            choose: None,
            lost: Vec::new(),
            own,
        }
    }

    pub(crate) fn warn_if(&mut self, is_lost: bool, warning: &'static str) {
        self.lost.extend(is_lost.then_some(warning));
    }

    pub(crate) fn replace_classifier<Old>(&mut self) {
        self.warn_if(is_custom::<Old>(), LOST_CLASSIFIER);
    }

    /// Checks the common settings, has `finish` check the others, and makes the layer's state.
    pub(crate) fn build<L: Limit<Override = O>>(
        self,
        finish: impl FnOnce(T) -> Result<L::Settings, InvalidSetting>,
    ) -> Result<Arc<Limiters<L>>, InvalidSetting> {
        let Self { identity, keys, classes, options, overrides, choose, lost, own } = self;
        let grace = options.grace;
        identity.validate()?;
        keys.validate()?;
        // Each half of the grace needs a tick of the timer.
        let allowed = Duration::from_millis(2)..=LONGEST_SPAN;
        require(allowed.contains(&grace), "grace", grace, "from 2 ms to 100 years")?;
        let classes = Classes::new(&classes, &identity, L::Metrics::NAMES)?;
        let shared =
            Shared::new(Draft { settings: finish(own)?, options, overrides }, choose, classes)?;
        for warning in lost {
            tracing::warn!(name = identity.name.as_str(), "{warning}");
        }
        Ok(Limiters::new(shared, identity, keys))
    }
}

/// The builder methods of either mode that fill in the common settings.
macro_rules! limiter_methods {
    () => {
        crate::telemetry::identity_methods!();
        crate::keyed::key_methods!();

        /// How long a turn that is offered and not used may keep others waiting. Default: 50 ms.
        ///
        /// A service that is ready is sure of its turn for at least half of that.
        pub fn grace(mut self, grace: std::time::Duration) -> Self {
            self.settings.options.grace = grace;
            self
        }

        /// Delays and refuses nothing, and shows in the metrics and the snapshot what the limit
        /// would have done. The handle's `set_observe_only` turns that off and on again.
        pub fn observe_only(mut self) -> Self {
            self.settings.options.observe_only = true;
            self
        }

        /// Gives `tenant` a share of `weight`, from 0.001 to 1,000, where others have 1. See
        /// `fair_by`.
        pub fn tenant_weight(mut self, tenant: impl std::fmt::Display, weight: f64) -> Self {
            self.settings.classes.weights.insert(tenant.to_string(), weight);
            self
        }

        /// Puts the tenant in a `sluice_tenant` label on the metrics by class. Default: off.
        ///
        /// The first 1,000 tenants get their own series, which recorders keep for good. Never use
        /// this for secrets such as API keys.
        pub fn label_tenants(mut self, label: bool) -> Self {
            self.settings.classes.label_tenants = label;
            self
        }
    };
}
pub(crate) use limiter_methods;

/// The builder methods of queue mode that read requests. `$rest` are the builder's type parameters
/// after the mode.
macro_rules! queue_methods {
    ($($rest:ident),*) => {
        /// Gives each key, such as a host or a tenant, its own limit and queue.
        ///
        /// Keys are compared by their text. Past [`max_keys`](Self::max_keys), a new key looks at
        /// four others, and takes the place of one that is idle. If none of those is, it shares one
        /// of 16 overflow limits.
        pub fn key<Req, K: std::fmt::Display>(
            self,
            key: impl Fn(&Req) -> K + Send + Sync + 'static,
        ) -> Builder<Queue<crate::Inspect<Req>>, $($rest),*>
        where
            I: crate::Inspector<Req>,
        {
            self.map_mode(|mode| Queue(mode.0.to_inspect().and_key(key)))
        }

        /// Reads a deadline from each request, after which it is refused and never sent. If there
        /// are several, as with `.grpc()`, the earliest counts.
        pub fn deadline<Req: 'static>(
            self,
            deadline: impl Fn(&Req) -> Option<tokio::time::Instant> + Send + Sync + 'static,
        ) -> Builder<Queue<crate::Inspect<Req>>, $($rest),*>
        where
            I: crate::Inspector<Req>,
        {
            self.map_mode(|mode| Queue(mode.0.to_inspect().and_deadline(deadline)))
        }

        /// Shares the limit fairly between tenants, which are compared by their text.
        ///
        /// While several wait, each gets an equal share of the cost, or one by its
        /// [weight](Self::tenant_weight). A tenant that is alone gets all of it. A full queue
        /// [drops](crate::RejectReason::Displaced) the newest request of the tenant with the most
        /// in it, to let in one of a tenant with fewer.
        pub fn fair_by<Req, T: std::fmt::Display>(
            self,
            tenant: impl Fn(&Req) -> T + Send + Sync + 'static,
        ) -> Builder<Queue<crate::Inspect<Req>>, $($rest),*>
        where
            I: crate::Inspector<Req>,
        {
            self.map_mode(|mode| Queue(mode.0.to_inspect().and_tenant(tenant)))
        }

        /// Reads each request's priority. A higher one always goes first, and in a full queue
        /// [takes the place](crate::RejectReason::Displaced) of a lower one.
        pub fn priority<Req>(
            self,
            priority: impl Fn(&Req) -> crate::Priority + Send + Sync + 'static,
        ) -> Builder<Queue<crate::Inspect<Req>>, $($rest),*>
        where
            I: crate::Inspector<Req>,
        {
            self.map_mode(|mode| Queue(mode.0.to_inspect().and_priority(priority)))
        }

        /// Lets requests for which `predicate` holds, such as health checks, go round this limit.
        /// They don't wait for it, don't count against it, and teach it nothing.
        pub fn exempt<Req>(
            self,
            predicate: impl Fn(&Req) -> bool + Send + Sync + 'static,
        ) -> Builder<Queue<crate::Inspect<Req>>, $($rest),*>
        where
            I: crate::Inspector<Req>,
        {
            self.map_mode(|mode| Queue(mode.0.to_inspect().and_exempt(predicate)))
        }

        /// Keeps waits short under lasting overload, at the price of the order.
        ///
        /// Once the queue has not been empty for `max_wait`, it serves the newest request first,
        /// and [drops](crate::RejectReason::Displaced) those that have waited a tenth of `max_wait`.
        /// When it empties, it is first come, first served again. Each tenant and priority is
        /// judged apart.
        pub fn adaptive_lifo(mut self) -> Self {
            self.settings.options.adaptive_lifo = true;
            self
        }
    };
}
pub(crate) use queue_methods;

/// The methods of a handle to `self.limiters`, with the function that makes a `Snapshot`.
macro_rules! handle_methods {
    ($snapshot:ident) => {
        /// The present state. If requests have keys, use [`snapshot_for`](Self::snapshot_for).
        pub fn snapshot(&self) -> Snapshot {
            $snapshot(self.limiters.main())
        }

        /// The state of one key's limit, or `None` if the key is new or was evicted.
        pub fn snapshot_for(&self, key: impl std::fmt::Display) -> Option<Snapshot> {
            self.limiters.find(key).as_deref().map($snapshot)
        }

        /// How many keys have a limit of their own.
        pub fn key_count(&self) -> usize {
            self.limiters.key_count()
        }

        /// Turns enforcement off, or with `false` on. When it goes off, all who wait are let through.
        pub fn set_observe_only(&self, observe_only: bool) {
            let result = self.limiters.reconfigure(|draft| {
                draft.options.observe_only = observe_only;
                Ok(())
            });
            debug_assert!(result.is_ok(), "either value goes with any other settings");
        }

        /// Turns the builder's `adaptive_lifo` on or off.
        ///
        /// # Errors
        ///
        /// If it is turned on in back-pressure mode.
        pub fn set_adaptive_lifo(&self, adaptive_lifo: bool) -> Result<(), InvalidSetting> {
            self.limiters.reconfigure(|draft| {
                draft.options.adaptive_lifo = adaptive_lifo;
                Ok(())
            })
        }

        /// A tenant's weight: 1 unless it was given another.
        pub fn tenant_weight(&self, tenant: impl std::fmt::Display) -> f64 {
            crate::key_text::with_key(tenant, |tenant| self.limiters.classes().weight(tenant))
        }

        /// Changes a tenant's weight, from its next request on. A weight of 1 takes no memory.
        ///
        /// # Errors
        ///
        /// Unless `weight` is from 0.001 to 1,000.
        pub fn set_tenant_weight(
            &self,
            tenant: impl std::fmt::Display,
            weight: f64,
        ) -> Result<(), InvalidSetting> {
            let classes = self.limiters.classes();
            crate::key_text::with_key(tenant, |tenant| classes.set_weight(tenant, weight))
        }
    };
}
pub(crate) use handle_methods;
