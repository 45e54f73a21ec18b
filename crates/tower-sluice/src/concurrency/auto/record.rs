//! The rate that a backend has taken without failing, as a mean over a rate limiter's longest window
//! or more.
//!
//! A backend that suddenly serves a small part of that is more likely half broken than limited. Its
//! failures bring the pace down all the same, but it may heal at any moment.

use super::{
    Seconds,
    ceiling::{LONGEST_WINDOW, Start},
};

/// A rate this many times below the record is far below it.
const FAR: f64 = 10.0;
/// The record fades to about a third in this time, so that a new limit is believed in the end.
const MEMORY: Seconds = 600.0;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Record {
    /// In requests a second.
    best: f64,
    /// Where the current period began, and its failures.
    since: Start,
    failures: f64,
}

impl Record {
    /// `next` is the request that would start now. Only failures need the record, so requests that
    /// succeed do no work for it.
    pub(super) fn on_failure(&mut self, next: Start) {
        self.failures += 1.0;
        let span = next.time - self.since.time;
        let served = next.sequence.saturating_sub(self.since.sequence) as f64 - self.failures;
        if span > LONGEST_WINDOW {
            let best = self.best * (-span / MEMORY).exp();
            *self = Self { best, since: next, failures: 0.0 };
        }
        // What it served in less time may have been all of a window's quota.
        self.best = self.best.max(served / span.max(LONGEST_WINDOW));
    }

    pub(super) fn forget(&mut self, next: Start) {
        *self = Self { since: next, ..Self::default() };
    }

    pub(super) fn is_far_above(&self, rate: f64) -> bool {
        self.best > FAR * rate
    }
}

#[cfg(test)]
mod tests {
    use super::{Record, Start};

    /// After 100 successes a second for so long, and then a failure.
    fn after(seconds: u32) -> Record {
        let mut record = Record::default();
        record.on_failure(Start { sequence: 100 * u64::from(seconds) + 1, time: seconds.into() });
        record
    }

    #[test]
    fn a_short_burst_counts_as_if_spread_over_a_window() {
        assert!(after(7).is_far_above(0.9) && !after(7).is_far_above(1.1));
        assert!(after(80).is_far_above(9.0) && !after(80).is_far_above(11.0));
    }

    #[test]
    fn a_lower_rate_that_lasts_takes_its_place() {
        let mut record = after(80);
        let mut is_far_after = |seconds: u32| {
            record.on_failure(Start { sequence: 8_000 + u64::from(seconds), time: seconds.into() });
            record.is_far_above(1.0)
        };
        assert!(is_far_after(600) && !is_far_after(1_800));
    }
}
