//! A bound that overload has called for, and the meter that finds a backend's rate limit.

use super::Seconds;

/// By the end of its hold, a ceiling's rate has risen by about this share. The rise goes with the
/// cube of its age, so it lingers near what was safe and then soon finds a limit that has gone up.
const RISE_PER_HOLD: f64 = 0.07;
/// After this many holds with no overload, it is gone.
const LIFE_IN_HOLDS: f64 = 4.0;
/// It rises in steps, or each request would count as a change in the metrics.
const STEPS_PER_HOLD: f64 = 16.0;

/// A longer silence is an outage, and not the rest of a rate limiter's window. After only a few
/// successes, it is more likely a server that keeps crashing, and less is believed.
pub(super) const LONGEST_WINDOW: Seconds = 70.0;
const LONGEST_SPARSE_WINDOW: Seconds = 40.0;

/// The meter keeps at least this many successes in its estimate, which is good to one of them.
const MIN_SUCCESSES: f64 = 8.0;

#[derive(Clone, Copy, Debug)]
pub(super) struct Ceiling {
    /// If set, it bounds the requests in flight during the hold, and `rate` applies only after.
    pub(super) in_flight: Option<usize>,
    /// Requests a second.
    pub(super) rate: f64,
    pub(super) since: Seconds,
    pub(super) successes: f64,
    pub(super) hold: Seconds,
    pub(super) longest_hold: Seconds,
}

impl Ceiling {
    /// In holds. Requests that go well age it too, which tells once it has risen.
    pub(super) fn age(&self, now: Seconds) -> f64 {
        let span = (now - self.since).max(self.successes / self.rate);
        (STEPS_PER_HOLD * span / self.hold).floor() / STEPS_PER_HOLD
    }

    /// Whether it is still about where it was set, which was thought to be safe.
    pub(super) fn is_young(&self, now: Seconds) -> bool {
        self.age(now) < 0.7
    }

    pub(super) fn has_expired(&self, now: Seconds) -> bool {
        self.age(now) >= LIFE_IN_HOLDS
    }

    pub(super) fn prolong(&mut self, span: Seconds) {
        self.hold = (self.hold + span).min(self.longest_hold);
    }

    pub(super) fn limit(&self, now: Seconds) -> Option<usize> {
        self.in_flight.filter(|_| self.age(now) < 1.0)
    }

    pub(super) fn rate(&self, now: Seconds) -> Option<f64> {
        let rise = RISE_PER_HOLD * self.age(now).min(LIFE_IN_HOLDS).powi(3);
        self.limit(now).is_none().then(|| self.rate * rise.exp())
    }
}

/// Counts the successes between refusals. A rate limiter has nothing left at either end of such a
/// stretch, so what it accepted in between is its rate.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Meter {
    pub(super) began: Seconds,
    /// The request at which the last stretch ended, and when that started.
    sequence: u64,
    pub(super) time: Seconds,
    /// The failures since.
    pub(super) failures: f64,
    /// The totals of recent stretches.
    accepted: f64,
    seconds: Seconds,
    /// Whether a success has been seen. The count alone may be of failures that have yet to return.
    pub(super) has_success: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Stretch {
    pub(super) sent: f64,
    pub(super) accepted: f64,
    pub(super) seconds: Seconds,
}

impl Meter {
    pub(super) fn starting_at(sequence: u64, time: Seconds) -> Self {
        Self { began: time, sequence, time, ..Self::default() }
    }

    /// Ends a stretch at the request `sequence`, which started at `time`.
    ///
    /// Refusals take about equally long, so the earlier ones are in by now. Any other request of
    /// the stretch was accepted, even if its answer is still to come.
    pub(super) fn end_stretch(&mut self, sequence: u64, time: Seconds) -> Stretch {
        let sent = sequence.saturating_sub(self.sequence) as f64;
        let (accepted, seconds) = ((sent - self.failures).max(0.0), (time - self.time).max(0.0));
        // The past gives way as far as the new stretch has the successes to replace it.
        let replaced = 4.0 * accepted / self.accepted.max(4.0 * MIN_SUCCESSES);
        let kept = (-replaced).exp().max(MIN_SUCCESSES / self.accepted).min(1.0);
        self.accepted = kept * self.accepted + accepted;
        self.seconds = kept * self.seconds + seconds;
        (self.sequence, self.time, self.failures) = (sequence, time, 0.0);
        Stretch { sent, accepted, seconds }
    }

    /// The longest silence that may be a rate limiter's doing.
    pub(super) fn longest_spell(&self) -> Seconds {
        if self.accepted >= MIN_SUCCESSES { LONGEST_WINDOW } else { LONGEST_SPARSE_WINDOW }
    }

    /// In requests a second.
    pub(super) fn rate(&self) -> f64 {
        self.accepted / self.seconds.max(1e-6)
    }
}

#[cfg(test)]
mod tests {
    use super::Meter;

    #[test]
    fn the_rate_is_the_successes_between_refusals_and_a_short_stretch_hardly_moves_it() {
        let mut meter = Meter::starting_at(100, 5.0);
        meter.failures = 200.0;
        assert_eq!((meter.end_stretch(900, 7.0).accepted, meter.rate()), (600.0, 300.0));
        meter.failures = 9.0;
        meter.end_stretch(910, 7.1);
        assert!((280.0..300.0).contains(&meter.rate()));
    }
}
