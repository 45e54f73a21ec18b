//! The bucket's own metrics and logs.

use std::time::Duration;

use metrics::Counter;

use crate::{
    admission::{LayerMetrics, MetricNames},
    telemetry::Identity,
};

pub(crate) struct Metrics {
    pauses: Counter,
}

impl LayerMetrics for Metrics {
    const NAMES: MetricNames = MetricNames {
        depth: "leaky_bucket_queue_depth",
        wait: "leaky_bucket_wait_seconds",
        released: "leaky_bucket_released_total",
        rejected: "leaky_bucket_rejected_total",
        over_limit: "leaky_bucket_over_limit_total",
    };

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
