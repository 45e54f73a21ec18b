//! The builder.

use std::{
    fmt::Display,
    sync::Arc,
    time::{Duration, SystemTime},
};

use tokio::time::Instant;

use super::{
    AdaptiveConcurrencyLimitLayer, Algorithm, Auto, Handle, UntilResponse,
    control::Bounds,
    gate::{Blueprint, MakeAlgorithm},
    telemetry::Telemetry,
};
#[cfg(feature = "grpc")]
use crate::grpc::{GrpcClassifier, GrpcRequest, with_timeout};
use crate::{
    Backpressure, DefaultClassifier, Inspect, InvalidSetting, Queue,
    clock::{Clock, wall_origin},
    error::require,
    keyed::{KeySettings, key_methods},
    macros::debug_fields,
    request::Inspector,
    sync::Mutex,
    telemetry::{Identity, identity_methods},
    wait::{DEFAULT_GRACE, Limiters, Mode, QueueLimits, validate_grace},
};

/// Builds an [`AdaptiveConcurrencyLimitLayer`].
#[derive(Clone)]
#[must_use]
pub struct Builder<M = Backpressure, C = DefaultClassifier, H = UntilResponse> {
    settings: Settings,
    mode: M,
    classifier: C,
    hold: H,
}

debug_fields!(Builder < M, C, H > {});

#[derive(Clone)]
struct Settings {
    identity: Identity,
    keys: KeySettings,
    algorithm: MakeAlgorithm,
    initial: Option<usize>,
    min: usize,
    max: Option<usize>,
    queue: Option<QueueLimits>,
    grace: Duration,
    wall_time: Option<SystemTime>,
}

fn copies_of(algorithm: impl Algorithm + Clone) -> MakeAlgorithm {
    let prototype = Mutex::new(algorithm);
    Arc::new(move || Box::new(prototype.lock().clone()))
}

impl Builder {
    pub(super) fn new() -> Self {
        let settings = Settings {
            identity: Identity::default(),
            keys: KeySettings::default(),
            algorithm: copies_of(Auto::default()),
            initial: None,
            min: 1,
            max: None,
            queue: None,
            grace: DEFAULT_GRACE,
            wall_time: None,
        };
        Self { settings, mode: Backpressure, classifier: DefaultClassifier, hold: UntilResponse }
    }
}

impl<M, C, H> Builder<M, C, H> {
    identity_methods!();
    key_methods!();

    /// What decides the limit. Each key gets a clone. Default: [`Auto`].
    pub fn algorithm(mut self, algorithm: impl Algorithm + Clone) -> Self {
        self.settings.algorithm = copies_of(algorithm);
        self
    }

    /// The limit to start at, from the minimum to the maximum. Default: the minimum, or the
    /// algorithm's own choice.
    pub fn initial_concurrency(mut self, initial: usize) -> Self {
        self.settings.initial = Some(initial);
        self
    }

    /// The lowest limit. Default: 1.
    pub fn min_concurrency(mut self, min: usize) -> Self {
        self.settings.min = min;
        self
    }

    /// The highest limit, up to 1,000,000. Default: 1,000, or 200 for [`Aimd`](super::Aimd).
    pub fn max_concurrency_limit(mut self, max: usize) -> Self {
        self.settings.max = Some(max);
        self
    }

    /// How long a slot that is offered and not used may keep others waiting. Default: 50 ms.
    ///
    /// Its holder is sure of at least half of that.
    pub fn grace(mut self, grace: Duration) -> Self {
        self.settings.grace = grace;
        self
    }

    /// The wall time at `build()`, in place of the system's. It moves on with tokio's clock.
    ///
    /// [`Auto`] times its experiments by it, so a test that must repeat exactly should set it.
    pub fn wall_time(mut self, time: SystemTime) -> Self {
        self.settings.wall_time = Some(time);
        self
    }

    /// What tells success from overload: see [`Classify`](crate::Classify).
    pub fn classifier<C2>(self, classifier: C2) -> Builder<M, C2, H> {
        Builder { settings: self.settings, mode: self.mode, classifier, hold: self.hold }
    }

    /// Classifies HTTP responses and errors, with an [`HttpClassifier`](crate::http::HttpClassifier).
    #[cfg(feature = "http")]
    pub fn http(self) -> Builder<M, crate::http::HttpClassifier, H> {
        self.classifier(crate::http::HttpClassifier)
    }

    /// Sets up for a tonic `Channel`: classifies by the [gRPC status](GrpcClassifier) in headers or
    /// trailers, and counts time in the queue against `grpc-timeout`.
    ///
    /// It switches to queue mode, with room for 10,000 requests for 10 s each unless
    /// [`queue`](Self::queue) says otherwise.
    #[cfg(feature = "grpc")]
    pub fn grpc(
        mut self,
    ) -> Builder<Queue<Inspect<GrpcRequest>>, GrpcClassifier, crate::http::BodyHold>
    where
        M: Mode<Inspector: Inspector<GrpcRequest>>,
        H: Into<crate::http::BodyHold>,
    {
        self.settings
            .queue
            .get_or_insert(QueueLimits { capacity: 10_000, max_wait: Duration::from_secs(10) });
        let mode = Queue(with_timeout(self.mode.into_queue().0.to_inspect()));
        Builder {
            settings: self.settings,
            mode,
            classifier: GrpcClassifier,
            hold: self.hold.into(),
        }
    }

    /// How long a request keeps its slot: see [`Hold`](super::Hold). Default: [`UntilResponse`].
    pub fn hold<H2>(self, hold: H2) -> Builder<M, C, H2> {
        Builder { settings: self.settings, mode: self.mode, classifier: self.classifier, hold }
    }

    /// Switches to [queue mode](Queue): up to `capacity` requests wait, each for up to `max_wait`,
    /// and others are refused. A pipeline that must lose nothing should keep back-pressure.
    pub fn queue(
        mut self,
        capacity: usize,
        max_wait: Duration,
    ) -> Builder<Queue<M::Inspector>, C, H>
    where
        M: Mode,
    {
        self.settings.queue = Some(QueueLimits { capacity, max_wait });
        self.map_mode(Mode::into_queue)
    }

    #[cfg(feature = "serde")]
    pub(crate) fn queue_mut(&mut self) -> Option<&mut QueueLimits> {
        self.settings.queue.as_mut()
    }

    fn map_mode<M2>(self, map: impl FnOnce(M) -> M2) -> Builder<M2, C, H> {
        let Self { settings, mode, classifier, hold } = self;
        Builder { settings, mode: map(mode), classifier, hold }
    }

    /// Checks the settings and makes the layer's state.
    pub fn build(self) -> Result<AdaptiveConcurrencyLimitLayer<M, C, H>, InvalidSetting> {
        let Self { settings, mode, classifier, hold } = self;
        let Settings { identity, keys, algorithm, initial, min, max, queue, grace, wall_time } =
            settings;
        identity.validate()?;
        keys.validate()?;
        validate_grace(grace)?;
        let prototype = algorithm();
        prototype.validate()?;
        let bounds = Bounds::new(min, max.unwrap_or_else(|| prototype.default_max_limit()))?;
        if let Some(initial) = initial {
            let range = format_args!("from the minimum, {min}, to the maximum, {}", bounds.max);
            require((min..=bounds.max).contains(&initial), "initial_concurrency", initial, range)?;
        }
        let blueprint = Blueprint {
            clock: Clock::start(),
            wall_origin: wall_origin(wall_time)?,
            initial: initial.unwrap_or_else(|| prototype.default_initial_limit()),
            algorithm,
            bounds,
            queue,
            grace,
            telemetry: Arc::new(Telemetry::new(identity)),
            label_keys: keys.label,
        };
        let handle = Handle { limiters: Limiters::new(blueprint, keys) };
        Ok(AdaptiveConcurrencyLimitLayer { handle, mode, classifier, hold })
    }
}

/// Only queue mode sees a request before it waits, so call [`queue`](Self::queue) first.
impl<I, C, H> Builder<Queue<I>, C, H> {
    /// Gives each key, such as a host or a tenant, its own limit and queue.
    ///
    /// Keys are compared by the first 256 bytes of their text. Past [`max_keys`](Self::max_keys),
    /// keys with nothing in flight are evicted, and if there are none, new keys share 16 limits.
    pub fn key<Req, K: Display>(
        self,
        key: impl Fn(&Req) -> K + Send + Sync + 'static,
    ) -> Builder<Queue<Inspect<Req>>, C, H>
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
    ) -> Builder<Queue<Inspect<Req>>, C, H>
    where
        I: Inspector<Req>,
    {
        self.map_mode(|mode| Queue(mode.0.to_inspect().and_deadline(deadline)))
    }
}
