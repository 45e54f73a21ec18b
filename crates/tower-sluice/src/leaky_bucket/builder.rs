//! The builder.

use std::{fmt::Display, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    Handle, LeakyBucketLayer, Rate,
    gate::{Blueprint, Shape},
    source::SlotSource,
    telemetry::Telemetry,
};
#[cfg(feature = "grpc")]
use crate::grpc::{GrpcClassifier, GrpcRequest, with_timeout};
use crate::{
    AnyRequest, Backpressure, DefaultClassifier, Inspect, InvalidSetting, Queue,
    clock::{Clock, LONGEST_SPAN},
    error::require,
    keyed::{KeySettings, key_methods},
    macros::debug_fields,
    request::Inspector,
    telemetry::{Identity, identity_methods},
    wait::{DEFAULT_GRACE, Limiters, validate_grace},
};

/// Builds a [`LeakyBucketLayer`].
#[derive(Clone)]
#[must_use]
pub struct Builder<M = Queue, C = DefaultClassifier> {
    settings: Settings,
    mode: M,
    classifier: C,
}

debug_fields!(Builder < M, C > {});

#[derive(Clone)]
struct Settings {
    identity: Identity,
    keys: KeySettings,
    shape: Shape,
    source: Option<Arc<dyn SlotSource>>,
    allowance: Duration,
    grace: Duration,
    max_pause: Duration,
    has_classifier: bool,
}

impl Builder {
    pub(super) fn new() -> Self {
        let settings = Settings {
            identity: Identity::default(),
            keys: KeySettings::default(),
            shape: Shape::default(),
            source: None,
            allowance: Duration::from_millis(3),
            grace: DEFAULT_GRACE,
            max_pause: Duration::from_secs(60),
            has_classifier: false,
        };
        Self { settings, mode: Queue(AnyRequest), classifier: DefaultClassifier }
    }
}

impl<M, C> Builder<M, C> {
    identity_methods!();
    key_methods!();

    /// Allows `quota` requests, or units of cost, per `period`, evenly spaced.
    ///
    /// It replaces any earlier rate, and may be up to 1,000,000,000 a second.
    pub fn rate(mut self, quota: u64, period: Duration) -> Self {
        self.settings.shape.rates = vec![Rate::new(quota, period)];
        self
    }

    /// Adds a rate. A request leaves when all rates allow it, and is charged to all of them.
    pub fn and_rate(mut self, rate: Rate) -> Self {
        self.settings.shape.rates.push(rate);
        self
    }

    /// How late a release may be without restarting the schedule. Up to 1 s; default: 3 ms.
    ///
    /// Timers tick at 1 ms, so rates above 1,000 a second need it. Any span `W` holds at most
    /// `rate * (W + allowance) + 1` releases, and zero makes the rate a hard ceiling.
    pub fn allowance(mut self, allowance: Duration) -> Self {
        self.settings.allowance = allowance;
        self
    }

    /// How long a turn that is offered and not used may keep others waiting. Default: 50 ms.
    ///
    /// Its holder is sure of at least half of that.
    pub fn grace(mut self, grace: Duration) -> Self {
        self.settings.grace = grace;
        self
    }

    /// Takes slots from `source`, in place of the in-process pacer.
    pub fn slot_source(mut self, source: impl SlotSource) -> Self {
        self.settings.source = Some(Arc::new(source));
        self
    }

    /// Lets the backend pause the bucket, by a retry delay that `classifier` finds in a result.
    /// Afterwards the bucket resumes evenly. By default, results are not looked at.
    pub fn classifier<C2>(mut self, classifier: C2) -> Builder<M, C2> {
        self.settings.has_classifier = true;
        Builder { settings: self.settings, mode: self.mode, classifier }
    }

    /// Lets the `Retry-After` header of an overloaded backend pause the bucket.
    #[cfg(feature = "http")]
    pub fn http(self) -> Builder<M, crate::http::HttpClassifier> {
        self.classifier(crate::http::HttpClassifier)
    }

    /// The longest pause that one response can cause. Default: 60 s.
    pub fn max_pause(mut self, max_pause: Duration) -> Self {
        self.settings.max_pause = max_pause;
        self
    }

    #[cfg(feature = "serde")]
    pub(crate) fn shape_mut(&mut self) -> &mut Shape {
        &mut self.settings.shape
    }

    fn map_mode<M2>(self, map: impl FnOnce(M) -> M2) -> Builder<M2, C> {
        Builder { settings: self.settings, mode: map(self.mode), classifier: self.classifier }
    }

    /// Checks the settings and makes the layer's state.
    pub fn build(self) -> Result<LeakyBucketLayer<M, C>, InvalidSetting> {
        let Settings { identity, keys, shape, source, allowance, grace, max_pause, has_classifier } =
            self.settings;
        identity.validate()?;
        keys.validate()?;
        shape.validate()?;
        source.as_ref().map_or(Ok(()), |source| source.validate())?;
        validate_grace(grace)?;
        require(allowance <= Duration::from_secs(1), "allowance", allowance, "at most 1 s")?;
        let blueprint = Blueprint {
            clock: Clock::start(),
            shape,
            source,
            allowance,
            grace,
            max_pause: if has_classifier { max_pause.min(LONGEST_SPAN) } else { Duration::ZERO },
            telemetry: Arc::new(Telemetry::new(identity)),
            label_keys: keys.label,
        };
        let handle = Handle { limiters: Limiters::new(blueprint, keys) };
        Ok(LeakyBucketLayer { handle, mode: self.mode, classifier: self.classifier })
    }
}

impl<C> Builder<Queue, C> {
    /// Switches to [back-pressure](Backpressure): callers wait in `poll_ready`, and none is refused.
    ///
    /// There is then no queue to bound, so a `capacity` or `max_wait` is an error.
    pub fn backpressure(mut self) -> Builder<Backpressure, C> {
        self.settings.shape.backpressure = true;
        self.map_mode(|_| Backpressure)
    }
}

/// The settings of queue mode.
impl<I, C> Builder<Queue<I>, C> {
    /// How many requests the bucket holds: the one whose slot is running, and those that wait.
    ///
    /// Default: as many as leave within `max_wait`, and at least 1.
    pub fn capacity(mut self, capacity: usize) -> Self {
        self.settings.shape.capacity = Some(capacity);
        self
    }

    /// The longest that a request waits. One that is known to need longer is refused at once.
    ///
    /// Default: the time that a full bucket can take to drain, or, with no `capacity` either,
    /// 10 s or one period, whichever is longer.
    pub fn max_wait(mut self, max_wait: Duration) -> Self {
        self.settings.shape.max_wait = Some(max_wait);
        self
    }

    /// Sets up for a tonic `Channel`: counts time in the queue against `grpc-timeout`, and lets
    /// `grpc-retry-pushback-ms` in a response's headers pause the bucket.
    #[cfg(feature = "grpc")]
    pub fn grpc(self) -> Builder<Queue<Inspect<GrpcRequest>>, GrpcClassifier>
    where
        I: Inspector<GrpcRequest>,
    {
        self.map_mode(|mode| Queue(with_timeout(mode.0.to_inspect()))).classifier(GrpcClassifier)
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
        self.settings.shape.has_costs = true;
        self.map_mode(|mode| Queue(mode.0.to_inspect().and_cost(cost)))
    }

    /// Gives each key, such as a host or a tenant, its own bucket.
    ///
    /// Keys are compared by the first 256 bytes of their text. Past [`max_keys`](Self::max_keys),
    /// keys whose bucket is idle are evicted, and if there are none, new keys share 16 buckets.
    pub fn key<Req, K: Display>(
        self,
        key: impl Fn(&Req) -> K + Send + Sync + 'static,
    ) -> Builder<Queue<Inspect<Req>>, C>
    where
        I: Inspector<Req>,
    {
        self.map_mode(|mode| Queue(mode.0.to_inspect().and_key(key)))
    }

    /// Reads a deadline from each request, after which it is refused and never sent. If there
    /// are several, as with `.grpc()`, the earliest counts.
    pub fn deadline<Req: 'static>(
        self,
        deadline: impl Fn(&Req) -> Option<Instant> + Send + Sync + 'static,
    ) -> Builder<Queue<Inspect<Req>>, C>
    where
        I: Inspector<Req>,
    {
        self.map_mode(|mode| Queue(mode.0.to_inspect().and_deadline(deadline)))
    }
}
