//! What retry delays do to the search for a limit.
//!
//! A refusal that comes with one stops every request for that long, so it costs far more than the
//! request that was refused. The pause also hides the backend's rate, since some of it is waiting
//! for the quota and some may be wasted.

use super::{Seconds, backoff::FIRST_GAP, ceiling::Stretch};

/// A new pace lies this far from the upper bound on the rate toward the lower, in logarithms. One
/// that is too high costs a pause, and one that is too low a whole hold.
const CAUTION: f64 = 0.3;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Pauses {
    /// The start and the end of the latest one.
    since: Seconds,
    until: Seconds,
}

impl Pauses {
    /// The earliest that a request can start.
    pub(super) fn next_start(self, now: Seconds) -> Seconds {
        self.until.max(now)
    }

    /// Returns the time that this adds to any pause that is under way.
    pub(super) fn add(&mut self, now: Seconds, pause: Seconds) -> Seconds {
        let from = self.next_start(now);
        if now > self.until {
            self.since = now;
        }
        self.until = self.until.max(now + pause);
        self.until - from
    }

    /// How much of the time from `start` to `end` went by in the latest one.
    pub(super) fn between(self, start: Seconds, end: Seconds) -> Seconds {
        (self.until.min(end) - self.since.max(start)).max(0.0)
    }
}

/// Estimates a backend's rate from a `stretch` that was `paused` for some of its time.
///
/// The rate is at least the `mean` that was served, with the pauses counted. It is at most the pace
/// that was `refused`, if that had risen from a safe one, or else the pace after the pause.
pub(super) fn rate_between(
    mean: f64,
    refused: Option<f64>,
    stretch: Stretch,
    paused: Seconds,
) -> f64 {
    let after_pause = stretch.accepted / (stretch.seconds - paused).max(FIRST_GAP);
    refused.unwrap_or(after_pause).max(mean).powf(1.0 - CAUTION) * mean.powf(CAUTION)
}

#[cfg(test)]
mod tests {
    use super::{Pauses, Stretch, rate_between};

    #[test]
    fn pauses_that_overlap_count_once() {
        let mut pauses = Pauses::default();
        let added = [(10.0, 5.0), (11.0, 5.0), (12.0, 1.0), (20.0, 2.0)];
        assert_eq!(added.map(|(now, pause)| pauses.add(now, pause)), [5.0, 1.0, 0.0, 2.0]);
    }

    #[test]
    fn only_the_part_of_a_span_that_was_paused_counts() {
        let mut pauses = Pauses::default();
        assert_eq!(pauses.between(-1.0, 1.0), 0.0);
        pauses.add(10.0, 3.0);
        pauses.add(12.0, 3.0);
        let spans = [(0.0, 20.0), (11.0, 20.0), (0.0, 12.0), (16.0, 20.0)];
        assert_eq!(spans.map(|(start, end)| pauses.between(start, end)), [5.0, 4.0, 2.0, 0.0]);
    }

    #[test]
    fn the_rate_lies_between_those_with_the_pause_and_without() {
        let stretch = Stretch { sent: 61.0, accepted: 60.0, seconds: 6.0 };
        // That is 10 a second with it, and 120 without.
        assert!((40.0..80.0).contains(&rate_between(10.0, None, stretch, 5.5)));
        assert!((15.0..20.0).contains(&rate_between(10.0, Some(20.0), stretch, 5.5)));
    }
}
