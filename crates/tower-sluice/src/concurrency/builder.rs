//! The builder.

use std::{
    ops::RangeInclusive,
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::{
    AdaptiveConcurrencyLimitLayer, Algorithm, Handle, UntilResponse, control::Bounds,
    settings::Given,
};
use crate::{
    Backpressure, DefaultClassifier, Inspect, Inspector, InvalidSetting, Mode, Queue,
    admission::{BuilderSettings, QueueLimits, limiter_methods, queue_methods},
    macros::debug_fields,
};

/// Builds an [`AdaptiveConcurrencyLimitLayer`].
#[derive(Clone)]
#[must_use]
pub struct Builder<M = Backpressure, C = DefaultClassifier, H = UntilResponse> {
    pub(crate) settings: BuilderSettings<Given, Bounds>,
    mode: M,
    classifier: C,
    hold: H,
}

debug_fields!(Builder < M, C, H > { name: |it| &it.settings.identity.name });

impl AdaptiveConcurrencyLimitLayer {
    /// Starts a builder. Every setting has a default.
    pub fn builder() -> Builder {
        Builder::new()
    }
}

impl Builder {
    fn new() -> Self {
        let settings = BuilderSettings::new(Given::default());
        Self { settings, mode: Backpressure, classifier: DefaultClassifier, hold: UntilResponse }
    }
}

impl<M, C, H> Builder<M, C, H> {
    limiter_methods!();

    /// What decides the limit. Each key gets a clone. Default: [`Auto`](super::Auto).
    pub fn algorithm(mut self, algorithm: impl Algorithm + Clone) -> Self {
        self.settings.own.set_algorithm(algorithm);
        self
    }

    /// The limit to start at, from the minimum to the maximum. Default: the minimum, or the
    /// algorithm's own choice, such as `n` for `Fixed::new(n)`.
    pub fn initial_concurrency(mut self, initial: usize) -> Self {
        self.settings.own.initial = Some(initial);
        self
    }

    /// The lowest limit, from 1 to the maximum. Default: 1.
    pub fn min_concurrency(mut self, min: usize) -> Self {
        self.settings.own.min = Some(min);
        self
    }

    /// The highest limit, up to 1,000,000. Default: 1,000, or 200 for [`Aimd`](super::Aimd), or `n`
    /// for `Fixed::new(n)`.
    pub fn max_concurrency_limit(mut self, max: usize) -> Self {
        self.settings.own.max = Some(max);
        self
    }

    /// Gives some keys their own lowest and highest limit, such as `Some(2..=8)`. `None` leaves a key
    /// with the builder's. Under [`Fixed`](super::Fixed), make both the key's limit.
    ///
    /// It is asked when a key gets its limit, and again if the key comes back after eviction. Bounds
    /// that are invalid count as `None`, with a warning. A config's `key_bounds` and the handle's
    /// [`set_bounds_for`](Handle::set_bounds_for) go before it.
    pub fn bounds_for(
        mut self,
        bounds: impl Fn(&str) -> Option<RangeInclusive<usize>> + Send + Sync + 'static,
    ) -> Self {
        let choose =
            move |key: &str| bounds(key).map(|it| Bounds { min: *it.start(), max: *it.end() });
        self.settings.choose = Some(Arc::new(choose));
        self
    }

    /// The wall time at `build()`, in place of the system's. It moves on with tokio's clock.
    ///
    /// [`Auto`](super::Auto) times its experiments by it, so a test that must repeat exactly should set it.
    pub fn wall_time(mut self, time: SystemTime) -> Self {
        self.settings.own.wall_time = Some(time);
        self
    }

    /// What tells success from overload: see [`Classify`](crate::Classify).
    pub fn classifier<C2>(mut self, classifier: C2) -> Builder<M, C2, H> {
        self.settings.replace_classifier::<C>();
        Builder { settings: self.settings, mode: self.mode, classifier, hold: self.hold }
    }

    /// How long a request keeps its slot: see [`Hold`](super::Hold). Default: [`UntilResponse`].
    pub fn hold<H2>(self, hold: H2) -> Builder<M, C, H2> {
        Builder { settings: self.settings, mode: self.mode, classifier: self.classifier, hold }
    }

    /// Switches to [queue mode](Queue): up to `capacity` requests wait, each for up to `max_wait`,
    /// and others are refused. A pipeline that must lose nothing should keep back-pressure.
    ///
    /// With a capacity of 0, what is over the limit is refused at once.
    pub fn queue(
        mut self,
        capacity: usize,
        max_wait: Duration,
    ) -> Builder<Queue<M::Inspector>, C, H>
    where
        M: Mode,
    {
        self.settings.own.queue = Some(QueueLimits { capacity, max_wait });
        self.map_mode(Mode::into_queue)
    }

    #[cfg(feature = "http")]
    pub(crate) fn with_server_defaults(mut self) -> Builder<Queue<M::Inspector>, C, H>
    where
        M: Mode,
    {
        let Given { queue, is_server, .. } = &mut self.settings.own;
        queue.get_or_insert(QueueLimits { capacity: 10_000, max_wait: Duration::from_secs(1) });
        *is_server = true;
        self.map_mode(Mode::into_queue)
    }

    #[cfg(feature = "grpc")]
    pub(crate) fn queue_mut(&mut self) -> &mut Option<QueueLimits> {
        &mut self.settings.own.queue
    }

    #[cfg(feature = "grpc")]
    pub(crate) fn map_hold<H2>(self, map: impl FnOnce(H) -> H2) -> Builder<M, C, H2> {
        let Self { settings, mode, classifier, hold } = self;
        Builder { settings, mode, classifier, hold: map(hold) }
    }

    pub(crate) fn map_mode<M2>(self, map: impl FnOnce(M) -> M2) -> Builder<M2, C, H> {
        let Self { settings, mode, classifier, hold } = self;
        Builder { settings, mode: map(mode), classifier, hold }
    }

    /// Checks the settings and makes the layer's state.
    ///
    /// # Errors
    ///
    /// If a setting of the builder or of the algorithm is out of its range. The error names it.
    pub fn build(self) -> Result<AdaptiveConcurrencyLimitLayer<M, C, H>, InvalidSetting> {
        let Self { settings, mode, classifier, hold } = self;
        let handle = Handle { limiters: settings.build(Given::check)? };
        Ok(AdaptiveConcurrencyLimitLayer { handle, mode, classifier, hold })
    }
}

/// Only queue mode sees a request before it waits, so call [`queue`](Self::queue) first.
impl<I, C, H> Builder<Queue<I>, C, H> {
    queue_methods!(C, H);

    /// Reads each request's cost, for the shares of [`fair_by`](Self::fair_by). A request takes one
    /// slot whatever it costs.
    pub fn cost<Req>(
        self,
        cost: impl Fn(&Req) -> u64 + Send + Sync + 'static,
    ) -> Builder<Queue<Inspect<Req>>, C, H>
    where
        I: Inspector<Req>,
    {
        self.map_mode(|mode| Queue(mode.0.to_inspect().and_cost(move |it| cost(it).into())))
    }
}
