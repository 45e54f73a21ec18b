//! Scenario files. docs/simulator.md describes each key.

pub mod builtin;
mod load;
pub mod values;

use std::time::Duration;

use serde::Deserialize;
use tower_sluice::config::{LeakyBucketConfig, WarmupRoutingConfig};

pub use self::load::{MAX_CALLERS, MAX_REQUESTS};
use self::values::{Bound, Count, PerSecond, Share, Sigma, Span, Time, Whole, words};
use crate::measure::Measure;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scenario {
    #[serde(skip)]
    pub name: String,
    #[serde(default)]
    pub description: String,
    pub duration: Span,
    pub backend: Option<Backend>,
    #[serde(default)]
    pub traffic: Traffic,
    pub warmup: Option<WarmupRoutingConfig>,
    pub store: Option<Store>,
    pub bucket: Option<LeakyBucketConfig>,
    pub limit: Option<Limit>,
    #[serde(default)]
    pub targets: Vec<Target>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Backend {
    pub workers: Count,
    pub latency: Span,
    pub distribution: Distribution,
    pub sigma: Sigma,
    pub slow: Option<SlowRequests>,
    pub path_delay: Time,
    pub when_busy: WhenBusy,
    pub rate_limit: Option<RateLimit>,
    pub refusal_time: Share,
    pub errors: Share,
    pub changes: Vec<Change>,
}

impl Default for Backend {
    fn default() -> Self {
        Self {
            workers: Count(50),
            latency: Span(Duration::from_millis(20)),
            distribution: Distribution::LogNormal,
            sigma: Sigma(0.1),
            slow: None,
            path_delay: Time::default(),
            when_busy: WhenBusy::Queue,
            rate_limit: None,
            refusal_time: Share(0.1),
            errors: Share(0.0),
            changes: Vec::new(),
        }
    }
}

words!(Distribution { LogNormal = "log_normal", Exponential = "exponential", Uniform = "uniform" });
words!(WhenBusy { Queue = "queue", Shed = "shed", Thrash = "thrash", Share = "share", Ignore = "ignore" });

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SlowRequests {
    pub share: Share,
    pub latency: Span,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RateLimit {
    pub rate: PerSecond,
    pub burst: Count,
    pub retry_after: Option<Time>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Change {
    pub at: Time,
    #[serde(default)]
    pub over: Time,
    pub workers: Option<Count>,
    pub latency: Option<Span>,
    pub errors: Option<Share>,
    pub hangs: Option<bool>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Traffic {
    pub pattern: Pattern,
    pub callers: Count,
    pub rate: Option<PerSecond>,
    pub bursts: Option<Bursts>,
    pub cost: Count,
    pub clients: Count,
    pub join_every: Time,
    pub clock_skew: Time,
    pub skewed: bool,
    pub greedy_neighbour: Whole,
    pub timeout: Option<Span>,
    pub outer_timeout: Option<Span>,
}

impl Default for Traffic {
    fn default() -> Self {
        Self {
            pattern: Pattern::Saturating,
            callers: Count(2_500),
            rate: None,
            bursts: None,
            cost: Count(1),
            clients: Count(1),
            join_every: Time::default(),
            clock_skew: Time::default(),
            skewed: false,
            greedy_neighbour: Whole(0),
            timeout: None,
            outer_timeout: None,
        }
    }
}

words!(Pattern { Saturating = "saturating", Poisson = "poisson", Bursts = "bursts" });

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Bursts {
    pub every: Span,
    pub length: Span,
    /// Left out, each burst comes at a random time in its period.
    pub at: Option<Time>,
    #[serde(default)]
    pub weekdays_only: bool,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Limit {
    pub algorithm: Algorithm,
    pub initial: Option<Count>,
    pub min: Option<Count>,
    pub max: Option<Count>,
    pub queue: Option<Queue>,
}

words!(
    #[derive(Default)]
    Algorithm { #[default] Auto = "auto", Aimd = "aimd", Vegas = "vegas", Gradient2 = "gradient2", Fixed = "fixed" }
);

impl Algorithm {
    pub const ADAPTIVE: [Self; 4] = [Self::Auto, Self::Aimd, Self::Vegas, Self::Gradient2];
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Queue {
    pub capacity: Whole,
    pub max_wait: Time,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Store {
    pub latency: Time,
    pub outage: Option<Outage>,
    pub restart_every: Option<Span>,
    pub crash_every: Option<Span>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Outage {
    pub at: Time,
    pub length: Span,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Target {
    pub measure: Measure,
    #[serde(default)]
    pub from: Time,
    pub to: Option<Time>,
    pub at_least: Option<Bound>,
    pub at_most: Option<Bound>,
}
