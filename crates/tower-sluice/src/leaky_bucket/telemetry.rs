//! The bucket's own metrics and logs.

use std::time::Duration;

use metrics::Counter;

use crate::{
    admission::{LayerMetrics, MetricNames, metric_names},
    telemetry::Identity,
};

pub(crate) struct Metrics {
    pauses: Counter,
}

impl LayerMetrics for Metrics {
    const NAMES: MetricNames = metric_names!("leaky_bucket");

    fn register(identity: &Identity) -> Self {
        let help = "Pauses that the backend asked for";
        Self { pauses: identity.counter("leaky_bucket_pauses_total", help) }
    }
}

impl Metrics {
    pub(super) fn paused(&self, identity: &Identity, delay: Duration) {
        self.pauses.increment(1);
        tracing::info!(name = identity.name.as_str(), ?delay, "the backend paused the bucket");
    }
}
