//! What each kind of limiter supplies, and the settings that all keys of a layer share.

use std::{
    hash::Hash,
    sync::{Arc, Once},
    task::Waker,
    time::Duration,
};

use slab::Slab;

use super::{
    classes::Classes,
    observe::{Forecast, Observation},
    overrides::{Choose, OverrideTable},
    policy::{Demand, Policy},
    rules::{MaxCost, Options, QueueLimits, Request, Rules},
    telemetry::{LayerMetrics, Telemetry},
};
use crate::{
    clock::Clock,
    cost::Cost,
    error::{InvalidSetting, require},
    sync::{
        AtomicU64, Mutex,
        Ordering::{Acquire, Release},
    },
};

/// A policy that a layer can make for each key, and change while it runs.
pub(crate) trait Limit: Policy + Send + Sized + 'static {
    type Settings: Clone + Send + Sync;
    /// What one key can have in place of the layer's settings.
    type Override: Clone + Eq + Hash + Send + Sync;
    type Metrics: LayerMetrics;

    fn new(settings: &Self::Settings, setup: Setup<'_, Self::Metrics>) -> Self;

    /// The settings of a key that has `value`.
    fn with_override(
        settings: &Self::Settings,
        value: &Self::Override,
    ) -> Result<Self::Settings, InvalidSetting>;

    /// `None` in back-pressure mode.
    fn queue_limits(settings: &Self::Settings) -> Option<QueueLimits>;

    fn max_cost(_settings: &Self::Settings) -> MaxCost {
        MaxCost::ANY
    }

    fn reconfigure(&mut self, now: Duration, old: &Self::Settings, new: &Self::Settings);

    /// What `overflow` has let through may have been this new key's, so it counts here too.
    fn inherit(&mut self, now: Duration, overflow: &mut Self) {
        if let Some(time) = overflow.next_slot(now, Demand::NONE, Cost::ONE).time() {
            self.hold_until(time);
        }
    }

    /// From now on every request goes, and is shown to [`observe`](Self::observe) before its charge.
    fn start_observing(&mut self, settings: &Self::Settings);

    fn stop_observing(&mut self, now: Duration, settings: &Self::Settings);

    /// Works out and counts what would have become of a request.
    fn observe(&mut self, now: Duration, request: Request, rules: &Rules) -> Forecast;

    /// `None` unless it is observing.
    fn observation(&self) -> Option<Observation>;

    /// Whether a key with no waiters may learn of a change only when it is next used.
    fn may_reconfigure_late(_settings: &Self::Settings) -> bool {
        true
    }
}

/// What a new policy is told of its limiter.
pub(crate) struct Setup<'a, M> {
    pub(crate) key: Option<&'a str>,
    pub(crate) clock: Clock,
    pub(crate) telemetry: &'a Arc<Telemetry<M>>,
    /// Makes a waker that has the limiter ask its policy again.
    pub(crate) new_waker: &'a dyn Fn() -> Waker,
}

/// One version of a layer's settings, or of one key's.
pub(crate) struct Versioned<L: Limit> {
    pub(crate) settings: L::Settings,
    pub(crate) rules: Rules,
    /// What the user's function said of the key. It is asked only once.
    pub(super) chosen: Option<L::Override>,
    pub(super) version: u64,
    pub(super) changed_at: Duration,
}

/// A change in the making.
pub(crate) struct Draft<L: Limit> {
    pub(crate) settings: L::Settings,
    pub(crate) options: Options,
    /// Replaces all overrides that were set by name.
    pub(crate) overrides: Option<OverrideTable<L::Override>>,
}

struct Latest<L: Limit> {
    defaults: Arc<Versioned<L>>,
    overrides: OverrideTable<L::Override>,
}

/// What the limiters of one layer share.
///
/// A change only publishes a new version, which each limiter adopts when it is next locked. So it
/// takes no longer with a million keys than with one.
pub(super) struct Shared<L: Limit> {
    pub(super) clock: Clock,
    pub(super) classes: Classes,
    choose: Option<Choose<L::Override>>,
    bad_choice: Once,
    version: AtomicU64,
    latest: Mutex<Latest<L>>,
    /// The limiters of keys that have waiters, which must hear of a change at once.
    pub(super) subscribers: Mutex<Slab<Waker>>,
}

impl<L: Limit> Versioned<L> {
    fn new(draft: &Draft<L>, version: u64, changed_at: Duration) -> Result<Self, InvalidSetting> {
        let Draft { settings, options, overrides } = draft;
        for value in overrides.iter().flat_map(OverrideTable::values) {
            L::with_override(settings, value)?;
        }
        let rules = rules::<L>(settings, *options);
        let valid = rules.limits.is_some() || !options.adaptive_lifo;
        require(valid, "adaptive_lifo", true, "off in back-pressure mode")?;
        Ok(Self { settings: settings.clone(), rules, chosen: None, version, changed_at })
    }
}

fn rules<L: Limit>(settings: &L::Settings, options: Options) -> Rules {
    Rules { limits: L::queue_limits(settings), max_cost: L::max_cost(settings), options }
}

impl<L: Limit> Shared<L> {
    pub(super) fn new(
        draft: Draft<L>,
        choose: Option<Choose<L::Override>>,
        classes: Classes,
    ) -> Result<Self, InvalidSetting> {
        let defaults = Arc::new(Versioned::new(&draft, 0, Duration::ZERO)?);
        Ok(Self {
            clock: Clock::start(),
            classes,
            choose,
            bad_choice: Once::new(),
            version: AtomicU64::new(0),
            latest: Mutex::new(Latest { defaults, overrides: draft.overrides.unwrap_or_default() }),
            subscribers: Mutex::default(),
        })
    }

    #[inline]
    pub(super) fn version(&self) -> u64 {
        self.version.load(Acquire)
    }

    pub(super) fn defaults(&self) -> Arc<Versioned<L>> {
        self.latest.lock().defaults.clone()
    }

    /// Asks the user's function. No lock may be held.
    pub(super) fn choose(&self, key: &str) -> Option<L::Override> {
        let chosen = self.choose.as_ref()?(key)?;
        let Err(error) = L::with_override(&self.defaults().settings, &chosen) else {
            return Some(chosen);
        };
        // The key is left out, since it may be a secret.
        self.bad_choice.call_once(|| {
            let name = self.classes.identity().name.as_str();
            tracing::warn!(name, "a key's own setting is invalid, so it has the layer's: {error}");
        });
        None
    }

    /// The override that is in force for `key`.
    pub(super) fn override_of(
        &self,
        key: &str,
        chosen: Option<&L::Override>,
    ) -> Option<L::Override> {
        self.latest.lock().overrides.get(key.as_bytes()).or(chosen).cloned()
    }

    /// The latest settings of a key, or with `None` of the layer.
    pub(super) fn latest(
        &self,
        key: Option<&[u8]>,
        chosen: Option<L::Override>,
    ) -> Arc<Versioned<L>> {
        let Latest { defaults, overrides } = &*self.latest.lock();
        let Some(value) = key.and_then(|key| overrides.get(key)).or(chosen.as_ref()) else {
            return defaults.clone();
        };
        // It was valid when it was set, and only far-fetched defaults could change that.
        let settings = L::with_override(&defaults.settings, value)
            .unwrap_or_else(|_| defaults.settings.clone());
        let rules = rules::<L>(&settings, defaults.rules.options);
        Arc::new(Versioned { settings, rules, chosen, ..**defaults })
    }

    /// Publishes changed settings, or on an error nothing.
    pub(super) fn change(
        &self,
        change: impl FnOnce(&mut Draft<L>) -> Result<(), InvalidSetting>,
    ) -> Result<(), InvalidSetting> {
        self.publish(&mut self.latest.lock(), change)?;
        let subscribers: Vec<_> = self.subscribers.lock().iter().map(|it| it.1.clone()).collect();
        subscribers.into_iter().for_each(Waker::wake);
        Ok(())
    }

    /// Sets or clears one key's override. The caller must then lock that key's limiter.
    pub(super) fn set_override(
        &self,
        key: &str,
        value: Option<L::Override>,
    ) -> Result<(), InvalidSetting> {
        let latest = &mut *self.latest.lock();
        self.publish(latest, |draft| {
            value.iter().try_for_each(|value| L::with_override(&draft.settings, value).map(drop))
        })?;
        latest.overrides.set(key, value);
        Ok(())
    }

    fn publish(
        &self,
        Latest { defaults, overrides }: &mut Latest<L>,
        change: impl FnOnce(&mut Draft<L>) -> Result<(), InvalidSetting>,
    ) -> Result<(), InvalidSetting> {
        let (settings, options) = (defaults.settings.clone(), defaults.rules.options);
        let mut draft = Draft { settings, options, overrides: None };
        change(&mut draft)?;
        *defaults = Arc::new(Versioned::new(&draft, defaults.version + 1, self.clock.now())?);
        if let Some(table) = draft.overrides {
            *overrides = table;
        }
        self.version.store(defaults.version, Release);
        Ok(())
    }
}
