//! Telling failures that are old news from those that say something about the load now.
//!
//! If a backend hangs for a moment, the timeouts come long after it has recovered. They come close
//! together, as overload's do, and a ceiling would then hold back a backend that is healthy.

use super::Seconds;

/// Runs count again if their requests start within this many times the age of the one let off.
const PROBATION_IN_AGES: f64 = 4.0;
/// Each success leaves this share of the slowest time before it. Behind a cache, slow ones are rare.
const SLOWEST_KEPT: f64 = 0.999;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Stale {
    /// The latest start of a request that has succeeded.
    served: Seconds,
    /// The longest that a recent success took.
    slowest: Seconds,
    probation_until: Seconds,
}

impl Stale {
    pub(super) fn on_success(&mut self, started: Seconds, now: Seconds) {
        self.served = self.served.max(started);
        self.slowest = (now - started).max(SLOWEST_KEPT * self.slowest);
    }

    /// Whether to let off a run of failures, which ends `now` with a request that `started` then.
    /// `duration` is the mean time that a request takes.
    pub(super) fn excuses(&mut self, started: Seconds, now: Seconds, duration: Seconds) -> bool {
        let age = now - started;
        let is_late = age > self.slowest.max(2.0 * duration);
        // Behind a queue that causes timeouts, a request that came much later would still be waiting.
        let is_overtaken = self.served > started + age / 2.0;
        // A cache or one bad replica lets requests overtake in overload too, hence the probation.
        let is_excused = is_late && is_overtaken && started >= self.probation_until;
        if is_excused {
            self.probation_until = now + PROBATION_IN_AGES * age;
        }
        is_excused
    }
}

#[cfg(test)]
mod tests {
    use super::Stale;

    fn after_a_success_from(started: f64) -> Stale {
        let mut stale = Stale::default();
        stale.on_success(started, started + 1.0);
        stale
    }

    #[test]
    fn a_slow_failure_is_let_off_only_if_a_much_later_request_has_succeeded() {
        let excuses = |served| after_a_success_from(served).excuses(100.0, 130.0, 1.0);
        assert_eq!([99.0, 102.0, 128.0].map(excuses), [false, false, true]);
    }

    #[test]
    fn a_failure_that_takes_as_long_as_any_request_is_news() {
        assert!(!after_a_success_from(128.0).excuses(100.0, 130.0, 20.0));
    }

    #[test]
    fn a_failure_that_is_quicker_than_a_miss_of_the_cache_is_news() {
        let mut stale = Stale::default();
        stale.on_success(0.0, 40.0);
        (100..129).map(f64::from).for_each(|hit| stale.on_success(hit, hit));
        assert!(!stale.excuses(100.0, 130.0, 1.0));
    }

    #[test]
    fn failures_that_go_on_are_believed_and_a_separate_spell_is_let_off_again() {
        let mut stale = Stale::default();
        let excuses = |started: f64| {
            stale.on_success(started + 28.0, started + 29.0);
            stale.excuses(started, started + 30.0, 1.0)
        };
        assert_eq!([100.0, 131.0, 200.0, 1_000.0].map(excuses), [true, false, false, true]);
    }
}
