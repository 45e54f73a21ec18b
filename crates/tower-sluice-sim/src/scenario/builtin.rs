//! The built-in scenarios, embedded so that an installed binary has them.

use anyhow::{Context, Result};

use super::Scenario;

pub const LONG_RUN: &str = "long-run";

macro_rules! files {
    ($($name:literal,)*) => {
        &[$(($name, include_str!(concat!("../../scenarios/", $name, ".toml"))),)*]
    };
}

const FILES: &[(&str, &str)] = files![
    "steady",
    "noisy",
    "bimodal",
    "tiny",
    "wide",
    "capacity-dip",
    "slower-path",
    "rate-429",
    "shed-503",
    "flaky-1pct",
    "thrash",
    "eight-clients",
    "skewed-clients",
    "slow-429",
    "half-load",
    "outage",
    "creeping",
    "drift",
    "changing-mix",
    "busy",
    "replicas",
    "replicas-busy",
    "slow-replica",
    "batching",
    "pauses",
    "autoscaler",
    "fan-out",
    "surges",
    "slow-requests",
    "drift-full",
    "changing-mix-full",
    "replicas-full",
    "cache-full",
    "batching-full",
    "pauses-full",
    "autoscaler-full",
    "demand-jump",
    "capacity-fall",
    "streams",
    "token-bucket",
    "fixed-window",
    "very-slow-429",
    "dead",
    "long-run",
    "greedy-neighbour",
    "tenants",
    "warmup-350-x2",
    "warmup-350-x10",
    "warmup-350-x1000",
    "warmup-10k-x30",
    "warmup-1m-x2",
    "warmup-1m-x1000",
    "warmup-20-x10",
    "warmup-20-x1000",
    "warmup-light",
    "warmup-campaigns",
    "warmup-campaign-10s",
    "warmup-campaign-60s",
    "warmup-office-hours",
    "warmup-two-caps",
    "warmup-default-weekdays",
    "warmup-sparkpost-weekdays",
    "warmup-fleet-350",
    "warmup-fleet-10k",
    "warmup-fleet-20",
    "warmup-fleet-outage",
    "warmup-rollout-equal",
    "warmup-rollout-incident",
    "warmup-rollout-errors",
    "warmup-rollout-latency",
    "warmup-rollout-fleet",
    "warmup-preview",
];

pub fn text(name: &str) -> Result<&'static str> {
    let text = FILES.iter().find(|(it, _)| *it == name).map(|(_, text)| *text);
    text.with_context(|| format!("there is no scenario `{name}`; `sluice-sim list` shows them"))
}

pub fn all() -> Result<Vec<Scenario>> {
    FILES.iter().map(|(name, text)| Scenario::parse(name, text)).collect()
}
