//! The `[backend]` table.

use std::time::Duration;

use serde::Deserialize;

use super::values::{Count, Factor, PerSecond, Share, Sigma, Span, Time, words};

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Backend {
    pub workers: Count,
    pub latency: Span,
    pub distribution: Distribution,
    pub sigma: Sigma,
    pub slow: Option<SlowRequests>,
    pub drift: Option<Drift>,
    pub path_delay: Time,
    pub when_busy: WhenBusy,
    pub replicas: Count,
    pub slow_replica: Option<Factor>,
    pub cache: Option<Cache>,
    pub batching: Option<Batching>,
    pub stream: Option<Stream>,
    pub pauses: Option<Pauses>,
    pub autoscale: Option<Autoscale>,
    pub rate_limit: Option<RateLimit>,
    pub refusal_time: Share,
    pub errors: Share,
    /// The delay that comes with every failure, except a rate limit's refusals.
    pub retry_after: Option<Time>,
    pub changes: Vec<Change>,
    /// Each run sets it, to give the drift a course of its own.
    #[serde(skip)]
    pub seed: u64,
}

impl Default for Backend {
    fn default() -> Self {
        Self {
            workers: Count(50),
            latency: Span(Duration::from_millis(20)),
            distribution: Distribution::LogNormal,
            sigma: Sigma(0.1),
            slow: None,
            drift: None,
            path_delay: Time::default(),
            when_busy: WhenBusy::Queue,
            replicas: Count(1),
            slow_replica: None,
            cache: None,
            batching: None,
            stream: None,
            pauses: None,
            autoscale: None,
            rate_limit: None,
            refusal_time: Share(0.1),
            errors: Share(0.0),
            retry_after: None,
            changes: Vec::new(),
            seed: 0,
        }
    }
}

words!(Distribution { LogNormal = "log_normal", Exponential = "exponential", Uniform = "uniform" });
words!(WhenBusy { Queue = "queue", Shed = "shed", Thrash = "thrash", Share = "share", Ignore = "ignore" });
words!(Headers { BeforeQueue = "before_queue", AfterQueue = "after_queue" });

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SlowRequests {
    pub share: Share,
    pub latency: Span,
    pub flips: Option<Flips>,
}

/// The share of slow requests changes to `to` and back, once `every` so long.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Flips {
    pub to: Share,
    pub every: Span,
}

/// Service times glide to a new random multiple, within `factor` either way, `every` so long.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Drift {
    pub factor: Factor,
    pub every: Span,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cache {
    pub hits: Share,
    pub latency: Span,
}

/// A step of a batch takes `step + per_request * size`.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Batching {
    pub step: Span,
    pub per_request: Time,
}

impl Batching {
    pub fn step_time(self, size: f64) -> f64 {
        self.step.0.as_secs_f64() + size * self.per_request.0.as_secs_f64()
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Stream {
    pub headers: Headers,
    /// How far into the mean service time the first data comes.
    #[serde(default)]
    pub first_data: Share,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pauses {
    pub every: Span,
    pub length: Span,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Autoscale {
    pub busy: Share,
    pub after: Span,
    pub factor: Factor,
    pub max_workers: Count,
}

impl Default for Autoscale {
    fn default() -> Self {
        Self {
            busy: Share(0.8),
            after: Span(Duration::from_secs(60)),
            factor: Factor(1.5),
            max_workers: Count(1_000),
        }
    }
}

/// A token bucket if it has a `burst`, and fixed windows if it has a `window`.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RateLimit {
    pub rate: PerSecond,
    pub burst: Option<Count>,
    pub window: Option<Span>,
    pub retry_after: Option<Time>,
    /// Refusals ask for a delay until there is room again, and for `retry_after` at least.
    #[serde(default)]
    pub tells_wait: bool,
}

impl RateLimit {
    /// How many requests may come at once.
    pub fn size(self) -> f64 {
        let per_window = self.window.map_or(0.0, |it| (self.rate.0 * it.0.as_secs_f64()).round());
        self.burst.map_or(per_window, |it| it.0 as f64)
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Change {
    pub at: Time,
    #[serde(default)]
    pub over: Time,
    pub workers: Option<Count>,
    pub latency: Option<Span>,
    pub errors: Option<Share>,
    pub hangs: Option<bool>,
    pub down: Option<bool>,
}
