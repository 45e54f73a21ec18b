//! Scenario files. docs/simulator.md describes each key.

mod backend;
pub mod builtin;
mod load;
mod trace;
mod traffic;
pub mod values;

use serde::Deserialize;
use tower_sluice::config::{LeakyBucketConfig, WarmupRoutingConfig};

use self::values::{Bound, Count, Span, Time, Whole, words};
pub use self::{
    backend::*,
    load::{MAX_CALLERS, MAX_REQUESTS},
    trace::Arrival,
    traffic::*,
};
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
    pub shared: Option<Backend>,
    #[serde(default)]
    pub traffic: Traffic,
    pub warmup: Option<WarmupRoutingConfig>,
    pub store: Option<Store>,
    pub bucket: Option<LeakyBucketConfig>,
    pub limit: Option<Limit>,
    #[serde(default)]
    pub targets: Vec<Target>,
}

impl Scenario {
    pub fn with_algorithm(&self, algorithm: Algorithm) -> Self {
        Self { limit: Some(Limit { algorithm, ..self.limit.unwrap_or_default() }), ..self.clone() }
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Limit {
    pub algorithm: Algorithm,
    pub initial: Option<Count>,
    pub min: Option<Count>,
    pub max: Option<Count>,
    pub queue: Option<Queue>,
    pub target_rtt: Option<Span>,
}

impl Limit {
    pub const DEFAULT_MAX: usize = 2_000;
}

words!(
    #[derive(Default)]
    Algorithm { #[default] Auto = "auto", Aimd = "aimd", Vegas = "vegas", Gradient2 = "gradient2", Fixed = "fixed", Unlimited = "unlimited" }
);

impl Algorithm {
    /// The scoreboard's columns.
    pub const COMPARED: [Self; 5] =
        [Self::Auto, Self::Unlimited, Self::Aimd, Self::Vegas, Self::Gradient2];
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Queue {
    pub capacity: Whole,
    pub max_wait: Time,
    #[serde(default)]
    pub adaptive_lifo: bool,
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
