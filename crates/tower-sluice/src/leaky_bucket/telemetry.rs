//! The bucket's metrics and logs.

use std::{sync::OnceLock, time::Duration};

use metrics::Counter;

use crate::{
    telemetry::Identity,
    wait::{LineMetricNames, LineMetrics},
};

const LINE_METRICS: LineMetricNames = LineMetricNames {
    depth: "leaky_bucket_queue_depth",
    wait: "leaky_bucket_wait_seconds",
    released: "leaky_bucket_released_total",
    rejected: "leaky_bucket_rejected_total",
};

pub(super) struct Metrics {
    pub(super) line: LineMetrics,
    pauses: Counter,
}

pub(super) struct Telemetry {
    pub(super) identity: Identity,
    /// Registered at the first request, so that a recorder may be installed after `build()`.
    metrics: OnceLock<Metrics>,
}

impl Telemetry {
    pub(super) fn new(identity: Identity) -> Self {
        Self { identity, metrics: OnceLock::new() }
    }

    #[inline]
    pub(super) fn metrics(&self) -> &Metrics {
        self.metrics.get_or_init(|| Metrics {
            line: LineMetrics::register(&self.identity, &LINE_METRICS),
            pauses: self
                .identity
                .counter("leaky_bucket_pauses_total", "Pauses that the backend asked for"),
        })
    }

    pub(super) fn paused(&self, delay: Duration) {
        self.metrics().pauses.increment(1);
        tracing::info!(name = self.identity.name.as_str(), ?delay, "the backend paused the bucket");
    }
}
