//! The metrics and logs that both limiters have. Each layer names them, and adds its own.

use std::{
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use metrics::Unit;

use super::observe::Forecast;
use crate::{
    classify::MisuseWarning,
    error::RejectReason,
    telemetry::{Counter, Gauge, Histogram, Identity},
};

const WARNING_INTERVAL: Duration = Duration::from_secs(5);

pub(crate) struct MetricNames {
    pub(crate) depth: &'static str,
    pub(crate) wait: &'static str,
    pub(crate) released: &'static str,
    pub(crate) rejected: &'static str,
    pub(crate) over_limit: &'static str,
    pub(crate) exempt: &'static str,
    pub(crate) class_depth: &'static str,
    pub(crate) class_wait: &'static str,
    pub(crate) class_released: &'static str,
    pub(crate) class_rejected: &'static str,
    pub(crate) observed: &'static str,
    pub(crate) observed_wait: &'static str,
}

/// The [`MetricNames`] that start with `$prefix`.
macro_rules! metric_names {
    ($prefix:literal) => {
        crate::admission::MetricNames {
            depth: concat!($prefix, "_queue_depth"),
            wait: concat!($prefix, "_wait_seconds"),
            released: concat!($prefix, "_released_total"),
            rejected: concat!($prefix, "_rejected_total"),
            over_limit: concat!($prefix, "_over_limit_total"),
            exempt: concat!($prefix, "_exempt_total"),
            class_depth: concat!($prefix, "_class_queue_depth"),
            class_wait: concat!($prefix, "_class_wait_seconds"),
            class_released: concat!($prefix, "_class_released_total"),
            class_rejected: concat!($prefix, "_class_rejected_total"),
            observed: concat!($prefix, "_observe_only_total"),
            observed_wait: concat!($prefix, "_observe_only_wait_seconds"),
        }
    };
}
pub(crate) use metric_names;

/// The metrics that only one kind of limiter has.
pub(crate) trait LayerMetrics: Send + Sync {
    const NAMES: MetricNames;

    fn register(identity: &Identity) -> Self;
}

struct Metrics<M> {
    depth: Gauge,
    wait: Histogram,
    released: Counter,
    rejected: [Counter; RejectReason::ALL.len()],
    over_limit: Counter,
    layer: M,
}

impl<M: LayerMetrics> Metrics<M> {
    fn register(identity: &Identity) -> Self {
        let names = M::NAMES;
        Self {
            depth: identity.gauge(names.depth, Unit::Count, "Requests waiting for their turn"),
            wait: identity.histogram(names.wait, Unit::Seconds, "Time that sent requests waited"),
            released: identity.counter(names.released, "Requests sent to the inner service"),
            rejected: RejectReason::ALL.map(|reason| {
                let identity = identity.with("reason", reason.as_str());
                identity.counter(names.rejected, "Requests refused, by reason")
            }),
            over_limit: identity.counter(
                names.over_limit,
                "Requests sent over the limit, by services that had lost their turn",
            ),
            layer: M::register(identity),
        }
    }
}

/// What a limit that only observes would have done.
struct Observed {
    sent: Counter,
    delayed: Counter,
    refused: [Counter; RejectReason::ALL.len()],
    wait: Histogram,
}

impl Observed {
    fn register(identity: &Identity, names: &MetricNames) -> Self {
        let counter = |verdict: &str, reason: &str| {
            let identity = identity.with("sluice_verdict", verdict).with("reason", reason);
            identity.counter(names.observed, "Requests only observed, by what would have happened")
        };
        let help = "Time that observed requests would have waited, where that is known";
        Self {
            sent: counter("sent", "none"),
            delayed: counter("delayed", "none"),
            refused: RejectReason::ALL.map(|reason| counter("refused", reason.as_str())),
            wait: identity.histogram(names.observed_wait, Unit::Seconds, help),
        }
    }
}

pub(crate) struct Telemetry<M> {
    pub(crate) identity: Identity,
    misuse: MisuseWarning,
    /// Registered at the first request, so that a recorder may be installed after `build()`.
    metrics: OnceLock<Metrics<M>>,
    observed: OnceLock<Box<Observed>>,
    exempt: OnceLock<Counter>,
    next_warning_ms: AtomicU64,
    has_been_over_limit: AtomicBool,
}

impl<M: LayerMetrics> Telemetry<M> {
    pub(super) fn new(identity: Identity) -> Self {
        Self {
            identity,
            misuse: MisuseWarning::default(),
            metrics: OnceLock::new(),
            observed: OnceLock::new(),
            exempt: OnceLock::new(),
            next_warning_ms: AtomicU64::new(0),
            has_been_over_limit: AtomicBool::new(false),
        }
    }

    #[inline]
    fn metrics(&self) -> &Metrics<M> {
        self.metrics.get_or_init(|| Metrics::register(&self.identity))
    }

    #[inline]
    pub(crate) fn layer(&self) -> &M {
        &self.metrics().layer
    }

    pub(crate) fn layer_if_registered(&self) -> Option<&M> {
        self.metrics.get().map(|metrics| &metrics.layer)
    }

    #[inline]
    pub(crate) fn check_classifier<C, T>(&self) {
        self.misuse.check::<C, T>(&self.identity.name);
    }

    /// Gauges move by differences, so that the limiters of many keys add up in one series.
    pub(super) fn depth_changed(&self, from: usize, to: usize) {
        self.metrics().depth.increment(to as f64 - from as f64);
    }

    #[inline]
    pub(super) fn released(&self, waited: Duration) {
        let metrics = self.metrics();
        metrics.released.increment(1);
        metrics.wait.record(waited);
    }

    pub(super) fn rejected(&self, reason: RejectReason) {
        self.metrics().rejected[reason as usize].increment(1);
    }

    pub(super) fn exempted(&self) {
        let register = || self.identity.counter(M::NAMES.exempt, "Requests exempt from the limit");
        self.exempt.get_or_init(register).increment(1);
    }

    pub(super) fn observed(&self, forecast: Forecast) {
        let metrics =
            self.observed.get_or_init(|| Box::new(Observed::register(&self.identity, &M::NAMES)));
        let (counter, wait) = match forecast {
            Forecast::Send => (&metrics.sent, Some(Duration::ZERO)),
            Forecast::Delay(wait) => (&metrics.delayed, wait),
            Forecast::Refuse(reason) => (&metrics.refused[reason as usize], None),
        };
        counter.increment(1);
        wait.into_iter().for_each(|wait| metrics.wait.record(wait));
    }

    #[cold]
    pub(super) fn sent_over_limit(&self) {
        self.metrics().over_limit.increment(1);
        if !self.has_been_over_limit.swap(true, Relaxed) {
            tracing::warn!(
                name = self.identity.name.as_str(),
                "a request went over the limit, as its service was called long after it had got \
                 ready; take the work before `ready()`, raise `grace`, or use queue mode"
            );
        }
    }

    pub(super) fn held_back_by_concurrency(&self, now: Duration, waiting: usize) {
        let postpone = |next| {
            (now.as_millis() as u64 >= next).then(|| (now + WARNING_INTERVAL).as_millis() as u64)
        };
        if self.next_warning_ms.fetch_update(Relaxed, Relaxed, postpone).is_ok() {
            let name = self.identity.name.as_str();
            tracing::warn!(name, waiting, "requests are held back by the concurrency limit");
        }
    }
}
