//! The metrics that every line has. Each layer names them.

use std::time::Duration;

use metrics::{Counter, Gauge, Histogram, Unit};

use crate::{error::RejectReason, telemetry::Identity};

pub(crate) struct LineMetricNames {
    pub(crate) depth: &'static str,
    pub(crate) wait: &'static str,
    pub(crate) released: &'static str,
    pub(crate) rejected: &'static str,
}

#[derive(Debug)]
pub(crate) struct LineMetrics {
    depth: Gauge,
    wait: Histogram,
    released: Counter,
    rejected: [Counter; RejectReason::ALL.len()],
}

impl LineMetrics {
    pub(crate) fn register(identity: &Identity, names: &LineMetricNames) -> Self {
        Self {
            depth: identity.gauge(names.depth, Unit::Count, "Requests waiting for their turn"),
            wait: identity.histogram(names.wait, Unit::Seconds, "Time that sent requests waited"),
            released: identity.counter(names.released, "Requests sent to the inner service"),
            rejected: RejectReason::ALL.map(|reason| {
                let identity = identity.with("reason", reason.as_str());
                identity.counter(names.rejected, "Requests refused, by reason")
            }),
        }
    }

    /// Gauges move by differences, so that the limiters of many keys add up in one series.
    pub(super) fn depth_changed(&self, from: usize, to: usize) {
        self.depth.increment(to as f64 - from as f64);
    }

    #[inline]
    pub(super) fn released(&self, waited: Duration) {
        self.released.increment(1);
        self.wait.record(waited);
    }

    pub(super) fn rejected(&self, reason: RejectReason) {
        self.rejected[reason as usize].increment(1);
    }
}
