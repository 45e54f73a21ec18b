//! What is different for a limit in front of a server's own handlers.

use std::time::Duration;

use super::{Algorithm, Control, Sample, control::Bounds, stragglers::Stragglers};
use crate::Outcome;

/// A fresh server has room for ordinary traffic, and its floor is enough that a few slow requests
/// can't shut out the rest. A floor above 1 also keeps `Auto` from spacing requests.
pub(super) const INITIAL_LIMIT: usize = 128;
pub(super) const BOUNDS: Bounds = Bounds { min: 16, max: 10_000 };

/// The means are over about this many requests.
const MEMORY_IN_REQUESTS: f64 = 32.0;
/// Above this share, failures are not those of one route.
const MOST: f64 = 0.9;
/// Requests are close to a timeout when their mean time is this share of it, and has risen so much.
const CLOSE: f64 = 0.6;
const RISEN: f64 = 1.5;
/// With each success, the lowest mean is forgotten by this factor.
const FORGETTING: f64 = 1.0001;

/// Keeps the troubles of one route from an algorithm.
///
/// A route that hangs fails at any load: it needs room, and a cut would only starve the other
/// routes. So its requests stop counting against the limit, and its timeouts and cancellations are
/// shown as slow successes. When the whole server is too slow, nearly all requests fail, or succeed
/// only just.
pub(super) struct ServerAlgorithm {
    inner: Box<dyn Algorithm>,
    stragglers: Stragglers,
    failure_share: f64,
    successes: f64,
    success_seconds: f64,
    lowest_seconds: f64,
}

impl ServerAlgorithm {
    pub(super) fn new(inner: Box<dyn Algorithm>) -> Self {
        Self {
            inner,
            stragglers: Stragglers::default(),
            failure_share: 0.0,
            successes: 0.0,
            success_seconds: 0.0,
            lowest_seconds: f64::INFINITY,
        }
    }

    /// The outcome that the algorithm is to see.
    fn judge(&mut self, sample: &Sample) -> Option<Outcome> {
        let has_failed = matches!(sample.outcome, None | Some(Outcome::Overload { .. }));
        let seconds = sample.rtt.as_secs_f64();
        self.failure_share += (f64::from(has_failed) - self.failure_share) / MEMORY_IN_REQUESTS;
        if sample.outcome == Some(Outcome::Success) {
            self.successes = (self.successes + 1.0).min(MEMORY_IN_REQUESTS);
            self.success_seconds += (seconds - self.success_seconds) / self.successes;
            self.lowest_seconds = (self.lowest_seconds * FORGETTING).min(self.success_seconds);
        }
        let is_close = (CLOSE * seconds..=seconds).contains(&self.success_seconds)
            && self.success_seconds > RISEN * self.lowest_seconds;
        let is_general = self.failure_share > MOST || is_close;
        if has_failed && !is_general { Some(Outcome::Success) } else { sample.outcome }
    }

    /// To the algorithm, a straggler has ended.
    fn excuse_stragglers(&mut self, control: &mut Control) {
        while let Some(sample) = self.stragglers.take(control.now(), control.excused) {
            self.inner.on_finish(&sample, control);
            (control.excused, control.in_flight) =
                (control.excused + 1, control.in_flight.saturating_sub(1));
        }
    }
}

impl Algorithm for ServerAlgorithm {
    fn on_finish(&mut self, sample: &Sample, control: &mut Control) {
        if self.stragglers.on_finish(sample) {
            let outcome = self.judge(sample);
            self.inner.on_finish(&Sample { outcome, ..*sample }, control);
        } else {
            control.excused = control.excused.saturating_sub(1);
        }
        self.excuse_stragglers(control);
    }

    fn on_start(&mut self, control: &mut Control) {
        self.stragglers.on_start(control.started() - 1, control.now(), control.in_flight());
        self.inner.on_start(control);
    }

    fn on_first_data(&mut self, sample: &Sample, control: &mut Control) {
        if self.stragglers.on_first_data(sample) {
            self.inner.on_first_data(sample, control);
        }
    }

    fn on_timer(&mut self, control: &mut Control) {
        self.excuse_stragglers(control);
        self.inner.on_timer(control);
    }

    fn on_untimed_overload(&mut self, retry_after: Option<Duration>, control: &mut Control) {
        if self.failure_share > MOST {
            self.inner.on_untimed_overload(retry_after, control);
        }
    }
}
