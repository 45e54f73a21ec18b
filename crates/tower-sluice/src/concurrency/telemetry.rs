//! The adaptive limit's metrics and logs. The seven histograms are named as Vector names them.

use std::{sync::Arc, time::Duration};

use metrics::Unit;

use super::{Control, Reason, Round, Sample};
use crate::{
    Outcome,
    admission::{LayerMetrics, MetricNames, Telemetry, metric_names},
    sync::Mutex,
    telemetry::{Counter, Gauge, Histogram, Identity},
};

pub(crate) struct Metrics {
    current_limit: Gauge,
    current_in_flight: Gauge,
    spacing: Gauge,
    observed_rtt: Histogram,
    in_flight: Histogram,
    averaged_rtt: Histogram,
    past_rtt_mean: Histogram,
    limit: Histogram,
    reached_limit: Histogram,
    back_pressure: Histogram,
    changes: Mutex<Vec<(Reason, Counter)>>,
}

impl LayerMetrics for Metrics {
    const NAMES: MetricNames = metric_names!("adaptive_concurrency");

    fn register(id: &Identity) -> Self {
        let seconds = |name, help| id.histogram(name, Unit::Seconds, help);
        let count = |name, help| id.histogram(name, Unit::Count, help);
        let gauge = |name, help| id.gauge(name, Unit::Count, help);
        Self {
            current_limit: gauge("adaptive_concurrency_current_limit", "The limit now"),
            current_in_flight: gauge(
                "adaptive_concurrency_current_in_flight",
                "Requests in flight now",
            ),
            spacing: id.gauge(
                "adaptive_concurrency_spacing_seconds",
                Unit::Seconds,
                "The least time between two starts",
            ),
            observed_rtt: seconds(
                "adaptive_concurrency_observed_rtt",
                "The RTT of each timed success",
            ),
            in_flight: count(
                "adaptive_concurrency_in_flight",
                "Requests in flight, at each timed start and finish",
            ),
            averaged_rtt: seconds("adaptive_concurrency_averaged_rtt", "Each round's mean RTT"),
            past_rtt_mean: seconds(
                "adaptive_concurrency_past_rtt_mean",
                "The RTT that each round was compared with",
            ),
            limit: count("adaptive_concurrency_limit", "The limit after each round"),
            reached_limit: count(
                "adaptive_concurrency_reached_limit",
                "1 for a round that reached the limit, else 0",
            ),
            back_pressure: count(
                "adaptive_concurrency_back_pressure",
                "1 for a round that saw overload, else 0",
            ),
            changes: Mutex::new(
                Reason::BUILT_IN.map(|reason| (reason, change_counter(id, reason))).into(),
            ),
        }
    }
}

impl Metrics {
    #[inline]
    pub(super) fn in_flight_changed(&self, change: f64) {
        self.current_in_flight.increment(change);
    }

    #[inline]
    pub(super) fn started(&self, in_flight: usize) {
        self.in_flight.record(in_flight as f64);
    }

    #[inline]
    pub(super) fn finished(&self, sample: &Sample, others_in_flight: usize) {
        self.in_flight.record(others_in_flight as f64);
        if sample.outcome == Some(Outcome::Success) {
            self.observed_rtt.record(sample.rtt);
        }
    }

    fn count_change(&self, id: &Identity, reason: Reason) {
        let mut counters = self.changes.lock();
        let index = counters.iter().position(|(known, _)| *known == reason).unwrap_or_else(|| {
            counters.push((reason, change_counter(id, reason)));
            counters.len() - 1
        });
        counters[index].1.increment(1);
    }

    fn round_ended(&self, round: Round, limit: usize) {
        if let Some(rtt) = round.mean_rtt {
            self.averaged_rtt.record(rtt);
        }
        if let Some(rtt) = round.baseline_rtt {
            self.past_rtt_mean.record(rtt);
        }
        self.limit.record(limit as f64);
        self.reached_limit.record(u8::from(round.reached_limit));
        self.back_pressure.record(u8::from(round.overloaded));
    }
}

fn change_counter(id: &Identity, reason: Reason) -> Counter {
    let help = "Changes of the limit or the spacing, and pauses, by reason";
    id.with("reason", reason.as_str()).counter("adaptive_concurrency_limit_changes_total", help)
}

/// What one limiter has told its telemetry so far.
pub(super) struct Reported {
    telemetry: Arc<Telemetry<Metrics>>,
    /// Its share of the limit gauge, which is the sum over all keys. Zero before the first request.
    limit: usize,
    spacing: Duration,
    paused_until: Duration,
}

impl Reported {
    pub(super) fn new(telemetry: Arc<Telemetry<Metrics>>) -> Self {
        Self { telemetry, limit: 0, spacing: Duration::ZERO, paused_until: Duration::ZERO }
    }

    #[inline]
    pub(super) fn metrics(&self) -> &Metrics {
        self.telemetry.layer()
    }

    #[inline]
    pub(super) fn catch_up(&mut self, control: &mut Control) {
        let is_as_reported = control.round.is_none()
            && (control.limit(), control.spacing(), control.paused_until)
                == (self.limit, self.spacing, self.paused_until);
        if !is_as_reported {
            self.report_changes(control);
        }
    }

    #[cold]
    fn report_changes(&mut self, control: &mut Control) {
        if let Some(round) = control.round.take() {
            self.telemetry.layer().round_ended(round, control.limit());
        }
        let (limit, spacing) = (control.limit(), control.spacing());
        let paused = control.paused_until > self.paused_until && self.paused_until <= control.now;
        self.paused_until = control.paused_until;
        if control.started == 0 || (limit == self.limit && spacing == self.spacing && !paused) {
            return;
        }
        let (identity, metrics) = (&self.telemetry.identity, self.telemetry.layer());
        metrics.current_limit.increment(limit as f64 - self.limit as f64);
        if spacing != self.spacing {
            metrics.spacing.set(spacing);
        }
        let reason = control.reason.as_str();
        metrics.count_change(identity, control.reason);
        let name = identity.name.as_str();
        tracing::debug!(
            name,
            from = self.limit,
            to = limit,
            ?spacing,
            paused,
            reason,
            "limit changed"
        );
        (self.limit, self.spacing) = (limit, spacing);
    }
}

impl Drop for Reported {
    fn drop(&mut self) {
        if let Some(metrics) = self.telemetry.layer_if_registered() {
            metrics.current_limit.decrement(self.limit as f64);
        }
    }
}
