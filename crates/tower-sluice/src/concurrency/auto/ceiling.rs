//! A bound that overload has called for, and the meter that finds a backend's rate limit.

use super::{
    Seconds,
    hold::{Bound, HoldTime, Record},
};
use crate::concurrency::Sample;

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
/// A ceiling's rate counts for at most this many times the measure. That of a cap is only computed.
const MOST_TRIED: f64 = 3.0;

#[derive(Clone, Copy, Debug)]
pub(super) struct Ceiling {
    /// If set, it bounds the requests in flight during the hold, and `rate` applies only after.
    pub(super) in_flight: Option<usize>,
    /// Requests a second.
    pub(super) rate: f64,
    /// A pause moves this on, and `span_at_pause` then keeps the age from falling.
    since: Seconds,
    span_at_pause: Seconds,
    pub(super) successes: f64,
    pub(super) hold: HoldTime,
}

impl Ceiling {
    pub(super) fn new(bound: Bound, hold: HoldTime, since: Seconds) -> Self {
        let (in_flight, rate) = match bound {
            Bound::InFlight { most, rate } => (Some(most), rate),
            Bound::Pace { rate, .. } => (None, rate),
        };
        Self { in_flight, rate, since, span_at_pause: 0.0, successes: 0.0, hold }
    }

    /// In holds. Requests that go well age it too, which tells once it has risen.
    pub(super) fn age(&self, now: Seconds) -> f64 {
        let span = (now - self.since).max(self.span_at_pause).max(self.successes / self.rate);
        (STEPS_PER_HOLD * span / self.hold.span).floor() / STEPS_PER_HOLD
    }

    /// Whether it is still about where it was set, which was thought to be safe.
    pub(super) fn is_young(&self, now: Seconds) -> bool {
        self.age(now) < 0.7
    }

    pub(super) fn record(&self, now: Seconds) -> Record {
        let unserved = self.hold.span * (1.0 - self.age(now).min(1.0));
        Record { hold: self.hold.span, unserved, successes: self.successes }
    }

    pub(super) fn has_expired(&self, now: Seconds) -> bool {
        self.age(now) >= LIFE_IN_HOLDS
    }

    pub(super) fn renew(&mut self, now: Seconds) {
        (self.since, self.span_at_pause, self.successes) = (now, 0.0, 0.0);
    }

    /// It doesn't age while nothing is sent. If it expired then, all who had waited out the pause
    /// would go at once, and cause the next.
    pub(super) fn pause(&mut self, from: Seconds, span: Seconds) {
        (self.span_at_pause, self.since) = (from - self.since, self.since + span);
    }

    pub(super) fn limit(&self, now: Seconds) -> Option<usize> {
        self.in_flight.filter(|_| self.age(now) < 1.0)
    }

    pub(super) fn rate(&self, now: Seconds) -> Option<f64> {
        let rise = RISE_PER_HOLD * self.age(now).min(LIFE_IN_HOLDS).powi(3);
        self.limit(now).is_none().then(|| self.rate * rise.exp())
    }

    /// The pace about a request before `time`. A short hold rises so steeply that the pace at
    /// `time` itself is far above any that was kept up.
    pub(super) fn rate_before(&self, time: Seconds) -> Option<f64> {
        self.rate(time - self.rate.recip()).or(self.rate(time))
    }
}

/// A request's place among all that started, and when it did.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Start {
    pub(super) sequence: u64,
    pub(super) time: Seconds,
}

impl Start {
    pub(super) fn of(sample: &Sample) -> Self {
        Self { sequence: sample.sequence, time: sample.started_at.as_secs_f64() }
    }
}

/// Counts the successes between refusals. A rate limiter has nothing left at either end of such a
/// stretch, so what it accepted in between is its rate.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Meter {
    /// The refusals at either end of the last stretch.
    opened: Start,
    pub(super) ended: Start,
    /// The failures of requests that started since, and the last of those to start.
    failures: f64,
    last_failure: Start,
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
    pub(super) fn starting_at(refused: Start) -> Self {
        Self { opened: refused, ended: refused, ..Self::default() }
    }

    /// Refusals come back in any order, so each is charged to the stretch in which it was sent.
    /// Stretches before the last have faded from the totals, and are left as they are.
    pub(super) fn on_failure(&mut self, request: Start) {
        if request.sequence > self.ended.sequence {
            self.failures += 1.0;
        } else if request.sequence > self.opened.sequence {
            self.accepted = (self.accepted - 1.0).max(0.0);
        }
        if request.sequence > self.last_failure.sequence {
            self.last_failure = request;
        }
    }

    /// Ends a stretch at the request `refused`, or at a later one that has failed.
    ///
    /// Any request of the stretch that has not failed counts as accepted, even if its answer is
    /// still to come.
    pub(super) fn end_stretch(&mut self, refused: Start) -> Stretch {
        let has_later = self.last_failure.sequence > refused.sequence;
        let end = if has_later { self.last_failure } else { refused };
        let sent = end.sequence.saturating_sub(self.ended.sequence) as f64;
        let accepted = (sent - self.failures).max(0.0);
        let seconds = (end.time - self.ended.time).max(0.0);
        // The past gives way as far as the new stretch has the successes to replace it.
        let replaced = 4.0 * accepted / self.accepted.max(4.0 * MIN_SUCCESSES);
        let kept = (-replaced).exp().max(MIN_SUCCESSES / self.accepted).min(1.0);
        self.accepted = kept * self.accepted + accepted;
        self.seconds = kept * self.seconds + seconds;
        (self.opened, self.ended, self.failures) = (self.ended, end, 0.0);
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

    /// The rate to try after a `silence`, into which a ceiling at the rate `tried` has run.
    ///
    /// While the backend was not refusing, it may have had more to give than we asked for. If that
    /// was most of the time, the measure is only a lower bound, and would creep up over many holds.
    pub(super) fn rate_after(&self, silence: Seconds, tried: f64) -> f64 {
        let measured = self.rate();
        if silence < self.seconds / 2.0 {
            (measured * tried.min(MOST_TRIED * measured)).sqrt().max(measured)
        } else {
            measured
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Bound, Ceiling, Meter, Start};
    use crate::concurrency::auto::{hold::Account, moment::Moment};

    #[test]
    fn a_ceiling_keeps_its_age_through_a_pause() {
        let bound = Bound::Pace { rate: 10.0, least_hold: 0.0 };
        let moment = Moment { duration: 1.0, ..Moment::default() };
        let mut ceiling =
            Ceiling::new(bound, Account::default().hold(bound, Default::default(), &moment), 0.0);
        let hold = ceiling.hold.span;
        ceiling.pause(hold, 100.0);
        let ages = [hold, hold + 50.0, hold + 100.0, 2.0 * hold + 100.0].map(|it| ceiling.age(it));
        assert_eq!(ages, [1.0, 1.0, 1.0, 2.0]);
    }

    /// One of a thousand requests a second.
    fn request(sequence: u64) -> Start {
        Start { sequence, time: sequence as f64 / 1_000.0 }
    }

    fn fail(meter: &mut Meter, sequences: impl Iterator<Item = u64>) {
        sequences.for_each(|sequence| meter.on_failure(request(sequence)));
    }

    #[test]
    fn the_rate_is_the_successes_between_refusals_and_a_short_stretch_hardly_moves_it() {
        let mut meter = Meter::starting_at(request(1_000));
        fail(&mut meter, 1_601..=3_000);
        assert_eq!((meter.end_stretch(request(3_000)).accepted, meter.rate()), (600.0, 300.0));
        fail(&mut meter, 3_002..=3_100);
        meter.end_stretch(request(3_100));
        assert!((280.0..300.0).contains(&meter.rate()));
    }

    #[test]
    fn the_rate_to_try_is_above_the_measure_only_if_the_silence_was_short() {
        let mut meter = Meter::starting_at(request(1_000));
        fail(&mut meter, 1_101..=2_000);
        meter.end_stretch(request(2_000));
        let rates = [(0.1, 225.0), (0.9, 225.0), (0.1, 25.0), (0.1, 1e6)];
        let rates = rates.map(|(silence, tried)| meter.rate_after(silence, tried));
        assert_eq!(rates.map(f64::round), [150.0, 100.0, 100.0, 173.0]);
    }

    #[test]
    fn refusals_of_requests_from_before_the_first_stretch_do_not_count() {
        let mut meter = Meter::starting_at(request(1_000));
        fail(&mut meter, (900..1_000).chain(1_501..=2_000));
        assert_eq!((meter.end_stretch(request(2_000)).accepted, meter.rate()), (500.0, 500.0));
    }

    #[test]
    fn a_stretch_runs_to_the_last_request_refused_whichever_refusal_ends_it() {
        let mut meter = Meter::starting_at(request(1_000));
        fail(&mut meter, (1_501..=2_000).rev());
        assert_eq!((meter.end_stretch(request(1_501)).accepted, meter.rate()), (500.0, 500.0));
    }

    #[test]
    fn a_stretch_can_include_the_wait_after_its_last_refusal() {
        let mut meter = Meter::starting_at(request(1_000));
        fail(&mut meter, 1_501..=2_000);
        meter.end_stretch(Start { time: 3.0, ..request(2_000) });
        assert_eq!(meter.rate(), 250.0);
    }

    #[test]
    fn a_late_refusal_corrects_its_own_stretch_and_not_the_next() {
        let mut meter = Meter::starting_at(request(1_000));
        fail(&mut meter, 1_601..=2_000);
        meter.end_stretch(request(2_000));
        fail(&mut meter, 1_501..=1_600);
        assert_eq!(meter.rate(), 500.0);
        fail(&mut meter, 2_501..=3_000);
        assert_eq!(meter.end_stretch(request(3_000)).accepted, 500.0);
    }
}
