//! What is different for a limit in front of a server's own handlers.

use std::time::Duration;

use super::{Algorithm, Control, Sample, control::Bounds};
use crate::Outcome;

/// A fresh server has room for ordinary traffic, and its floor is enough that a few slow requests
/// can't shut out the rest. A floor above 1 also keeps `Auto` from spacing requests.
pub(super) const INITIAL_LIMIT: usize = 128;
pub(super) const BOUNDS: Bounds = Bounds { min: 16, max: 10_000 };

/// The means are over about this many requests.
const MEMORY_IN_REQUESTS: f64 = 32.0;
/// Above this share, failures are not those of one route.
const MOST: f64 = 0.9;
/// Requests are close to a timeout when their mean time is this share of it.
const CLOSE: f64 = 0.6;

/// Shows an algorithm the timeouts and cancellations that are one route's own as slow successes.
///
/// A route that hangs fails at any load: it needs room, and a cut would only starve the other
/// routes. When the whole server is too slow, nearly all requests fail, or succeed only just.
pub(super) struct ServerAlgorithm {
    inner: Box<dyn Algorithm>,
    failure_share: f64,
    success_seconds: f64,
}

impl ServerAlgorithm {
    pub(super) fn new(inner: Box<dyn Algorithm>) -> Self {
        Self { inner, failure_share: 0.0, success_seconds: 0.0 }
    }
}

impl Algorithm for ServerAlgorithm {
    fn on_finish(&mut self, sample: &Sample, control: &mut Control) {
        let has_failed = matches!(sample.outcome, None | Some(Outcome::Overload { .. }));
        let seconds = sample.rtt.as_secs_f64();
        self.failure_share += (f64::from(has_failed) - self.failure_share) / MEMORY_IN_REQUESTS;
        if sample.outcome == Some(Outcome::Success) {
            self.success_seconds += (seconds - self.success_seconds) / MEMORY_IN_REQUESTS;
        }
        let is_general = self.failure_share > MOST || self.success_seconds > CLOSE * seconds;
        let outcome =
            if has_failed && !is_general { Some(Outcome::Success) } else { sample.outcome };
        self.inner.on_finish(&Sample { outcome, ..*sample }, control);
    }

    fn on_start(&mut self, control: &mut Control) {
        self.inner.on_start(control);
    }

    fn on_first_data(&mut self, sample: &Sample, control: &mut Control) {
        self.inner.on_first_data(sample, control);
    }

    fn on_timer(&mut self, control: &mut Control) {
        self.inner.on_timer(control);
    }

    fn on_untimed_overload(&mut self, retry_after: Option<Duration>, control: &mut Control) {
        if self.failure_share > MOST {
            self.inner.on_untimed_overload(retry_after, control);
        }
    }
}
