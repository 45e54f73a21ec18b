//! How long a ceiling is held before it rises: long enough to make up for the failures that it cost.

use super::{Seconds, credit::Credit, moment::Moment};

/// A ceiling is held for this many requests for each failure, which bounds the share refused.
const REQUESTS_PER_FAILURE: f64 = 50.0;
/// But no longer than this, unless it has the credit for more, or that is under so many durations.
const LONGEST: Seconds = 15.0;
const LONGEST_IN_DURATIONS: f64 = 20.0;
/// A ceiling that may be from a passing fault is held for only this, unless requests are slow or few:
/// the first one, and a pace with no credit.
const SHORT: Seconds = 1.0;
/// No hold is shorter than this, or it would be over before its results were in.
const SHORTEST_IN_DURATIONS: f64 = 4.0;
/// A hold keeps this share of the one before, as one lucky overshoot says little about the next.
const KEPT: f64 = 0.7;

/// A failure that came with a pause is made up for by this many times that pause, within the bound.
const HOLD_IN_PAUSES: f64 = 20.0;
const LONGEST_FOR_PAUSE: Seconds = 300.0;
/// Such a hold needs no credit, but has to grow: to this many times the requests that the ceiling
/// before it served. So a backend that keeps failing gets short ones.
const GROWTH: f64 = 3.0;

#[derive(Clone, Copy, Debug)]
pub(super) struct HoldTime {
    pub(super) span: Seconds,
    /// Failures that come back late may prolong it up to this.
    longest: Seconds,
}

impl HoldTime {
    /// Makes up for one more failure, at `rate`.
    pub(super) fn prolong(&mut self, rate: f64) {
        self.span = (self.span + REQUESTS_PER_FAILURE / rate).min(self.longest);
    }

    /// Makes it that of a first ceiling, for requests that take `duration`.
    pub(super) fn shorten(&mut self, duration: Seconds) {
        self.longest = SHORT.max(LONGEST_IN_DURATIONS * duration);
        self.span = self.span.min(self.longest);
    }
}

/// What a ceiling bounds.
#[derive(Clone, Copy, Debug)]
pub(super) enum Bound {
    /// The requests in flight, which comes to about this `rate`.
    InFlight { most: usize, rate: f64 },
    /// The `rate`, for at least so long.
    Pace { rate: f64, least_hold: Seconds },
}

/// How a ceiling has fared by the time that it is replaced.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Record {
    pub(super) hold: Seconds,
    /// What was left of that.
    pub(super) unserved: Seconds,
    pub(super) successes: f64,
}

/// What the next hold owes, and what it has earned.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Account {
    /// The failures that it has to make up for.
    pub(super) unpaid: f64,
    pub(super) credit: Credit,
}

impl Account {
    pub(super) fn on_first_pace(&mut self, rate: f64) {
        self.credit.on_first_pace();
        // Requests that came in clumps may have been refused far below the limit.
        self.unpaid = self.unpaid.min(SHORT * rate / REQUESTS_PER_FAILURE).max(0.04);
    }

    /// The hold of a ceiling that replaces the `earlier` one.
    pub(super) fn hold(&self, bound: Bound, earlier: Record, moment: &Moment) -> HoldTime {
        let (rate, least) = match bound {
            Bound::InFlight { rate, .. } => (rate, 0.0),
            Bound::Pace { rate, least_hold } => (rate, least_hold),
        };
        let Record { hold: before, unserved, successes } = earlier;
        let owed = REQUESTS_PER_FAILURE * self.unpaid / rate + unserved;
        let least = least.max(KEPT * before).min(LONGEST);
        let shortest = SHORTEST_IN_DURATIONS * moment.duration;
        let longest = match (self.credit.requests(), bound) {
            // It must last for a request, or all who wait would go at once after each.
            (None, Bound::Pace { .. }) => SHORT.max(rate.recip()).max(shortest),
            (earned, _) => (earned.unwrap_or(0.0).min(REQUESTS_PER_FAILURE) / rate)
                .max(LONGEST)
                .max(LONGEST_IN_DURATIONS * moment.duration),
        };
        let for_pause = (HOLD_IN_PAUSES * moment.pause)
            .min(LONGEST_FOR_PAUSE)
            .min((GROWTH * successes / rate).max(KEPT * before));
        let span = owed.max(least).max(shortest).min(longest).max(for_pause);
        HoldTime { span, longest: longest.max(span) }
    }
}

#[cfg(test)]
mod tests {
    use super::{Account, Bound, Moment, Record};

    /// The hold after a refusal with `pause`, under a pace of 10 a second that had `successes`,
    /// and was held for `span`.
    fn after(pause: f64, successes: f64, span: f64) -> f64 {
        let bound = Bound::Pace { rate: 10.0, least_hold: 0.0 };
        let earlier = Record { hold: span, unserved: 0.0, successes };
        let moment = Moment { now: 1.0, duration: 0.01, pause, ..Moment::default() };
        Account::default().hold(bound, earlier, &moment).span
    }

    #[test]
    fn a_hold_makes_up_for_a_pause_only_as_far_as_the_last_ceiling_worked() {
        assert_eq!(
            [0.0, 50.0, 1e6].map(|successes| after(5.0, successes, 1.0)),
            [0.7, 15.0, 100.0]
        );
        assert_eq!([0.0, 60.0].map(|pause| after(pause, 1e6, 1.0)), [0.7, 300.0]);
        assert_eq!(after(5.0, 0.0, 100.0), 70.0);
    }
}
