//! The builder.

use std::{sync::Arc, time::Duration};

use super::{
    Handle, LeakyBucketLayer, Rate,
    settings::Settings,
    source::{Feature, SlotSource},
};
use crate::{
    AnyRequest, Backpressure, Cost, DefaultClassifier, Inspect, Inspector, InvalidSetting, Queue,
    admission::{BuilderSettings, limiter_methods, queue_methods},
    classify::is_default,
    macros::debug_fields,
};

/// Builds a [`LeakyBucketLayer`].
#[derive(Clone)]
#[must_use]
pub struct Builder<M = Queue, C = DefaultClassifier> {
    pub(crate) settings: BuilderSettings<Settings, Vec<Rate>>,
    mode: M,
    classifier: C,
}

debug_fields!(Builder < M, C > {
    name: |it| &it.settings.identity.name,
    rates: |it| &it.settings.own.rates,
});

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
    /// It replaces any earlier rate, with a warning. It may be from 1 in 100 years to
    /// 1,000,000,000 a second.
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

    /// Lets idle time earn up to `burst` units, which leave at once. After those, the even pace and
    /// the queue take over. A new bucket starts with all of them. Default: 1, which is no burst.
    ///
    /// It applies to each rate that has [none of its own](Rate::with_burst), in that rate's unit.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tower_sluice::LeakyBucketLayer;
    /// let bucket = LeakyBucketLayer::builder().rate(20, Duration::from_secs(60)).burst(4).build()?;
    /// assert_eq!((0..10).filter(|_| bucket.acquire().now().is_ok()).count(), 4);
    /// # Ok::<(), tower_sluice::InvalidSetting>(())
    /// ```
    pub fn burst(mut self, burst: u64) -> Self {
        self.settings.own.burst = Some(burst);
        self
    }

    /// Makes sure that no span of one period holds more than the quota, for each rate.
    ///
    /// Without it, a span can hold the quota, the burst and one more request. It suits a backend
    /// that counts in a window, and costs some of the quota when requests are large.
    pub fn strict_windows(mut self) -> Self {
        self.settings.own.strict_windows = true;
        self
    }

    /// Gives some keys their own rates, in place of all the builder's. `None` leaves a key with those.
    ///
    /// It is asked when a key gets its bucket, and again if the key comes back after eviction. Rates
    /// that are invalid count as `None`, with a warning. A config's `key_rates` and the handle's
    /// [`set_rates_for`](Handle::set_rates_for) go before it.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tower_sluice::{LeakyBucketLayer, leaky_bucket::Rate};
    /// const SECOND: Duration = Duration::from_secs(1);
    ///
    /// let bucket = LeakyBucketLayer::builder()
    ///     .rate(1, SECOND)
    ///     .key(|host: &String| host.clone())
    ///     .rates_for(|host| host.ends_with(".internal").then(|| vec![Rate::new(500, SECOND)]))
    ///     .build()?;
    /// # Ok::<(), tower_sluice::InvalidSetting>(())
    /// ```
    pub fn rates_for(
        mut self,
        rates: impl Fn(&str) -> Option<Vec<Rate>> + Send + Sync + 'static,
    ) -> Self {
        self.settings.choose = Some(Arc::new(rates));
        self
    }

    /// The longest that costs which are [settled](Handle::settle) above their estimate can hold up
    /// the next request. The rest is forgiven. Default: two of the longest period, and 60 s at least.
    pub fn max_debt(mut self, max_debt: Duration) -> Self {
        self.settings.own.max_debt = Some(max_debt);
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

    /// Takes slots from `source`, in place of the in-process pacer. See [`SlotSource`].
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

    /// The longest pause that one response can cause. Default: 60 s, except that a quota which the
    /// bucket follows is waited out if it resets within the bucket's own period.
    pub fn max_pause(mut self, max_pause: Duration) -> Self {
        self.settings.own.max_pause = Some(max_pause);
        self
    }

    #[cfg(feature = "http")]
    pub(crate) fn map_classifier<C2>(self, map: impl FnOnce(C) -> C2) -> Builder<M, C2> {
        Builder { settings: self.settings, mode: self.mode, classifier: map(self.classifier) }
    }

    pub(crate) fn map_mode<M2>(self, map: impl FnOnce(M) -> M2) -> Builder<M2, C> {
        Builder { settings: self.settings, mode: map(self.mode), classifier: self.classifier }
    }

    /// Checks the settings and makes the layer's state.
    ///
    /// # Errors
    ///
    /// If there is no rate, a setting is out of its range or needs queue mode, or the
    /// [slot source](Self::slot_source) is invalid or doesn't support a setting.
    pub fn build(mut self) -> Result<LeakyBucketLayer<M, C>, InvalidSetting> {
        let is_unused = self.settings.own.max_pause.is_some();
        self.settings.warn_if(
            is_unused && is_default::<C>(),
            "`max_pause` is set, but with no classifier no response can pause the bucket; add \
             `.http()`, `.grpc()` or `.classifier()`",
        );
        let has_rates_for = self.settings.choose.is_some();
        let limiters = self.settings.build(|settings| {
            settings.validate()?;
            settings.require_support(Feature::RatesPerKey, has_rates_for)?;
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
    /// It is 1 or more.
    ///
    /// Default: as many as leave within `max_wait`, the burst included, and at least 1.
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
    /// An idle bucket admits any cost up to one period's quota, or the burst if that is more. A higher
    /// one is always refused.
    /// [`Handle::settle`] corrects an estimate afterwards.
    pub fn cost<Req>(
        self,
        cost: impl Fn(&Req) -> u64 + Send + Sync + 'static,
    ) -> Builder<Queue<Inspect<Req>>, C>
    where
        I: Inspector<Req>,
    {
        self.costs(move |request| cost(request).into())
    }

    /// [`cost`](Self::cost), with input and output apart, for [`Rate::input`] and [`Rate::output`].
    pub fn costs<Req>(
        mut self,
        cost: impl Fn(&Req) -> Cost + Send + Sync + 'static,
    ) -> Builder<Queue<Inspect<Req>>, C>
    where
        I: Inspector<Req>,
    {
        self.settings.own.has_costs = true;
        self.map_mode(|mode| Queue(mode.0.to_inspect().and_cost(cost)))
    }

    queue_methods!(C);
}
