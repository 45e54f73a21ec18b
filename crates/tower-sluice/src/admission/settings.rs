//! What each kind of limiter supplies, and the settings that all keys of a layer share.

use std::{sync::Arc, task::Waker, time::Duration};

use slab::Slab;

use super::{
    classes::Classes,
    observe::{Forecast, Observation},
    policy::Policy,
    rules::{Options, QueueLimits, Request, Rules},
    telemetry::{LayerMetrics, Telemetry},
};
use crate::{
    clock::Clock,
    error::{InvalidSetting, require},
    sync::{
        AtomicU64, Mutex,
        Ordering::{Acquire, Release},
    },
};

/// A policy that a layer can make for each key, and change while it runs.
pub(crate) trait Limit: Policy + Send + Sized + 'static {
    type Settings: Clone + Send + Sync;
    type Metrics: LayerMetrics;

    fn new(settings: &Self::Settings, setup: Setup<'_, Self::Metrics>) -> Self;

    /// `None` in back-pressure mode.
    fn queue_limits(settings: &Self::Settings) -> Option<QueueLimits>;

    /// The highest cost that one request may have.
    fn max_cost(_settings: &Self::Settings) -> u64 {
        u64::MAX
    }

    fn reconfigure(&mut self, now: Duration, old: &Self::Settings, new: &Self::Settings);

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

/// One version of a layer's settings.
#[derive(Debug)]
pub(crate) struct Versioned<S> {
    pub(crate) settings: S,
    pub(crate) rules: Rules,
    pub(super) version: u64,
    pub(super) changed_at: Duration,
}

/// What the limiters of one layer share.
///
/// A change only publishes a new version, which each limiter adopts when it is next locked. So it
/// takes no longer with a million keys than with one.
pub(super) struct Shared<L: Limit> {
    pub(super) clock: Clock,
    pub(super) classes: Classes,
    version: AtomicU64,
    latest: Mutex<Arc<Versioned<L::Settings>>>,
    /// The limiters of keys that have waiters, which must hear of a change at once.
    pub(super) subscribers: Mutex<Slab<Waker>>,
}

impl<L: Limit> Shared<L> {
    pub(super) fn new(
        settings: L::Settings,
        options: Options,
        classes: Classes,
    ) -> Result<Self, InvalidSetting> {
        let rules = Self::rules(&settings, options)?;
        let first = Versioned { settings, rules, version: 0, changed_at: Duration::ZERO };
        Ok(Self {
            clock: Clock::start(),
            classes,
            version: AtomicU64::new(0),
            latest: Mutex::new(Arc::new(first)),
            subscribers: Mutex::default(),
        })
    }

    fn rules(settings: &L::Settings, options: Options) -> Result<Rules, InvalidSetting> {
        let (limits, allowed) = (L::queue_limits(settings), "off in back-pressure mode");
        require(limits.is_some() || !options.adaptive_lifo, "adaptive_lifo", true, allowed)?;
        Ok(Rules { limits, max_cost: L::max_cost(settings), options })
    }

    #[inline]
    pub(super) fn version(&self) -> u64 {
        self.version.load(Acquire)
    }

    pub(super) fn latest(&self) -> Arc<Versioned<L::Settings>> {
        self.latest.lock().clone()
    }

    /// Publishes changed settings, or on an error nothing.
    pub(super) fn change(
        &self,
        change: impl FnOnce(&mut L::Settings, &mut Options) -> Result<(), InvalidSetting>,
    ) -> Result<(), InvalidSetting> {
        let mut latest = self.latest.lock();
        let (mut settings, mut options) = (latest.settings.clone(), latest.rules.options);
        change(&mut settings, &mut options)?;
        let (rules, version) = (Self::rules(&settings, options)?, latest.version + 1);
        *latest = Arc::new(Versioned { settings, rules, version, changed_at: self.clock.now() });
        self.version.store(version, Release);
        drop(latest);
        let subscribers: Vec<_> = self.subscribers.lock().iter().map(|it| it.1.clone()).collect();
        subscribers.into_iter().for_each(Waker::wake);
        Ok(())
    }
}
