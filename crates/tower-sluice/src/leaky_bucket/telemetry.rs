//! The bucket's own metrics and logs.

use std::time::Duration;

use metrics::Unit;

use crate::{
    admission::{LayerMetrics, MetricNames, metric_names},
    quota::Quota,
    telemetry::{Counter, Histogram, Identity},
};

pub(crate) struct Metrics {
    pauses: Counter,
    pub(super) debts_capped: Counter,
    quota_left: Histogram,
}

impl LayerMetrics for Metrics {
    const NAMES: MetricNames = metric_names!("leaky_bucket");

    fn register(identity: &Identity) -> Self {
        Self {
            pauses: identity
                .counter("leaky_bucket_pauses_total", "Pauses that the backend asked for"),
            debts_capped: identity.counter(
                "leaky_bucket_debts_capped_total",
                "Settled costs that were cut to max_debt",
            ),
            quota_left: identity.histogram(
                "leaky_bucket_quota_left",
                Unit::Percent,
                "What responses say is left of their scarcest quota",
            ),
        }
    }
}

impl Metrics {
    pub(super) fn quotas_announced(&self, quotas: impl Iterator<Item = Quota>) {
        let consistent = quotas.filter(|quota| quota.is_consistent());
        let shares =
            consistent.filter_map(|quota| Some(quota.remaining as f64 / quota.limit? as f64));
        shares.reduce(f64::min).into_iter().for_each(|share| self.quota_left.record(100.0 * share));
    }

    pub(super) fn paused(&self, identity: &Identity, delay: Duration) {
        self.pauses.increment(1);
        tracing::info!(name = identity.name.as_str(), ?delay, "the backend paused the bucket");
    }
}
