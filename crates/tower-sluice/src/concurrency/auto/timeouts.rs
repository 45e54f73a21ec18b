//! What timeouts say about the load, which is not what refusals say.
//!
//! They can be old news. If a backend hangs for a moment, they come long after it has recovered, and
//! as close together as overload's do. And where they do show overload, it is a queue and no quota,
//! so the successes between them understate what the backend can serve.

use super::Seconds;

/// Each success leaves this share of the slowest time before it. Behind a cache, slow ones are rare.
const SLOWEST_KEPT: f64 = 0.999;
/// No success outlasts a timeout, but timers are late. So one takes at least this share of the slowest.
const OF_SLOWEST: f64 = 0.9;
/// It also takes this many times the mean, which matters if all requests take the same time.
const OF_MEAN: f64 = 1.05;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Timeouts {
    /// The latest start of a request that has succeeded.
    served: Seconds,
    /// The longest that a recent success took.
    slowest: Seconds,
    /// After a run has been let off, those of requests that start before this count.
    probation_until: Seconds,
    /// In requests a second. `None` unless the latest overload showed in timeouts.
    drain_rate: Option<f64>,
}

impl Timeouts {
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
            self.probation_until = now + age;
        }
        is_excused
    }

    /// Takes a failure that counts as overload. It had `others` ahead of it, and took `rtt`.
    pub(super) fn on_overload(&mut self, others: usize, rtt: Seconds, duration: Seconds) {
        let is_timeout = rtt > (OF_SLOWEST * self.slowest).max(OF_MEAN * duration);
        // Little's law: the first requests to time out only just missed the end of the queue.
        // This errs low by what chance can add, which for a small client is nearly all of it.
        let ahead = others as f64 - (others as f64).sqrt();
        self.drain_rate = is_timeout.then(|| ahead / rtt);
    }

    /// Whether the latest overload showed in timeouts.
    pub(super) fn are_latest(&self) -> bool {
        self.drain_rate.is_some()
    }

    /// The slowest pace that the latest overload can justify, in requests a second.
    pub(super) fn least_rate(&self) -> f64 {
        self.drain_rate.unwrap_or(0.0)
    }
}

#[cfg(test)]
mod tests {
    use super::Timeouts;

    fn after_a_success_from(started: f64) -> Timeouts {
        let mut timeouts = Timeouts::default();
        timeouts.on_success(started, started + 1.0);
        timeouts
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
        let mut timeouts = Timeouts::default();
        timeouts.on_success(0.0, 40.0);
        (100..129).map(f64::from).for_each(|hit| timeouts.on_success(hit, hit));
        assert!(!timeouts.excuses(100.0, 130.0, 1.0));
    }

    #[test]
    fn timeouts_put_a_floor_under_the_pace_until_there_are_refusals() {
        let mut timeouts = after_a_success_from(0.0);
        let after = |rtt| {
            timeouts.on_overload(100, rtt, 0.5);
            (timeouts.are_latest(), timeouts.least_rate())
        };
        assert_eq!([1.0, 0.7].map(after), [(true, 90.0), (false, 0.0)]);
    }

    #[test]
    fn failures_that_go_on_are_believed_and_a_separate_spell_is_let_off_again() {
        let mut timeouts = Timeouts::default();
        let excuses = |started: f64| {
            timeouts.on_success(started + 28.0, started + 29.0);
            timeouts.excuses(started, started + 30.0, 1.0)
        };
        assert_eq!([100.0, 131.0, 200.0].map(excuses), [true, false, true]);
    }
}
