//! The builder.

use std::{sync::Arc, time::Duration};

use super::{Handle, LeakyBucketLayer, Rate, settings::Settings, source::SlotSource};
use crate::{
    AnyRequest, Backpressure, DefaultClassifier, Inspect, Inspector, InvalidSetting, Queue,
    admission::{BuilderSettings, limiter_methods, queue_methods},
    classify::is_default,
    macros::debug_fields,
};

/// Builds a [`LeakyBucketLayer`].
#[derive(Clone)]
#[must_use]
pub struct Builder<M = Queue, C = DefaultClassifier> {
    settings: BuilderSettings<Settings>,
    mode: M,
    classifier: C,
}

debug_fields!(Builder < M, C > {});

impl LeakyBucketLayer {
    /// Starts a builder. Only the rate is required.
    pub fn builder() -> Builder {
        Builder::new()
    }
}

impl Builder {
    fn new() -> Self {
        let settings = BuilderSettings::new(Settings::default());
        Self { settings, mode: Queue(AnyRequest), classifier: DefaultClassifier }
    }
}

impl<M, C> Builder<M, C> {
    limiter_methods!();

    /// Allows `quota` requests, or units of cost, per `period`, evenly spaced.
    ///
    /// It replaces any earlier rate, with a warning. It may be up to 1,000,000,000 a second.
    pub fn rate(mut self, quota: u64, period: Duration) -> Self {
        let warning = "`rate` has replaced the rates that were set before it; add more with \
                       `and_rate`, after it";
        self.settings.warn_if(!self.settings.own.rates.is_empty(), warning);
        self.settings.own.rates = vec![Rate::new(quota, period)];
        self
    }

    /// Adds a rate. A request leaves when all rates allow it, and is charged to all of them.
    pub fn and_rate(mut self, rate: Rate) -> Self {
        self.settings.own.rates.push(rate);
        self
    }

    /// How late a release may be without restarting the schedule. Up to 1 s; default: 3 ms.
    ///
    /// Timers tick at 1 ms, so rates above 1,000 a second need it. Any span `W` holds at most
    /// `rate * (W + allowance) + 1` releases, and zero makes the rate a hard ceiling.
    pub fn allowance(mut self, allowance: Duration) -> Self {
        self.settings.own.allowance = allowance;
        self
    }

    /// Takes slots from `source`, in place of the in-process pacer.
    pub fn slot_source(mut self, source: impl SlotSource) -> Self {
        self.settings.own.source = Some(Arc::new(source));
        self
    }

    /// Lets the backend pause the bucket, by a retry delay that `classifier` finds in a result.
    /// Afterwards the bucket resumes evenly. By default, results are not looked at.
    pub fn classifier<C2>(mut self, classifier: C2) -> Builder<M, C2> {
        self.settings.replace_classifier::<C>();
        Builder { settings: self.settings, mode: self.mode, classifier }
    }

    /// The longest pause that one response can cause. Default: 60 s.
    pub fn max_pause(mut self, max_pause: Duration) -> Self {
        self.settings.own.max_pause = max_pause;
        self
    }

    #[cfg(feature = "serde")]
    pub(crate) fn settings_mut(&mut self) -> &mut Settings {
        &mut self.settings.own
    }

    pub(crate) fn map_mode<M2>(self, map: impl FnOnce(M) -> M2) -> Builder<M2, C> {
        Builder { settings: self.settings, mode: map(self.mode), classifier: self.classifier }
    }

    /// Checks the settings and makes the layer's state.
    pub fn build(mut self) -> Result<LeakyBucketLayer<M, C>, InvalidSetting> {
        let is_unused = self.settings.own.max_pause != Settings::default().max_pause;
        self.settings.warn_if(
            is_unused && is_default::<C>(),
            "`max_pause` is set, but with no classifier no response can pause the bucket; add \
             `.http()`, `.grpc()` or `.classifier()`",
        );
        let limiters = self.settings.build(|settings| {
            settings.validate()?;
            settings.source.as_ref().map_or(Ok(()), |source| source.validate())?;
            Ok(settings)
        })?;
        let handle = Handle { limiters };
        Ok(LeakyBucketLayer { handle, mode: self.mode, classifier: self.classifier })
    }
}

impl<C> Builder<Queue, C> {
    /// Switches to [back-pressure](Backpressure): callers wait in `poll_ready`, and none is refused.
    ///
    /// There is then no queue to bound, so a `capacity` or `max_wait` is an error.
    pub fn backpressure(mut self) -> Builder<Backpressure, C> {
        self.settings.own.backpressure = true;
        self.map_mode(|_| Backpressure)
    }
}

/// The settings of queue mode.
impl<I, C> Builder<Queue<I>, C> {
    /// How many requests the bucket holds: the one whose slot is running, and those that wait.
    ///
    /// Default: as many as leave within `max_wait`, and at least 1.
    pub fn capacity(mut self, capacity: usize) -> Self {
        self.settings.own.capacity = Some(capacity);
        self
    }

    /// The longest that a request waits. One that is known to need longer is refused at once.
    ///
    /// Default: the time that a full bucket can take to drain, or, with no `capacity` either,
    /// 10 s or one period, whichever is longer.
    pub fn max_wait(mut self, max_wait: Duration) -> Self {
        self.settings.own.max_wait = Some(max_wait);
        self
    }

    /// Reads each request's cost, such as tokens or bytes. It occupies that many slots.
    ///
    /// An idle bucket admits any cost up to one period's quota; a higher one is always refused.
    /// [`Handle::settle`] corrects an estimate afterwards.
    pub fn cost<Req>(
        mut self,
        cost: impl Fn(&Req) -> u64 + Send + Sync + 'static,
    ) -> Builder<Queue<Inspect<Req>>, C>
    where
        I: Inspector<Req>,
    {
        self.settings.own.has_costs = true;
        self.map_mode(|mode| Queue(mode.0.to_inspect().and_cost(cost)))
    }

    queue_methods!(C);
}
