//! Testing whether a pace is needed, by going faster.
//!
//! Background errors go on at any pace, so each run of them cuts it again, until the backend is
//! starved. A real limit differs in two ways. It serves the same rate whenever it refuses, and it
//! refuses a larger share of a faster pace. `Suspicion` watches the first, and `Trial` tries the second.

use super::{
    Seconds,
    ceiling::{Start, Stretch},
    failures::{Tally, USUAL_BACKGROUND},
};

/// A real limit keeps goodput within these ratios of what it served before.
const STEADY: (f64, f64) = (0.85, 1.3);
/// A trial waits for this many failures, at least and at most. It costs refusals, so each one that
/// is called for makes the next wait for this many more.
const FAILURES: (f64, f64) = (4.0, 36.0);
const MORE_FAILURES: f64 = 2.0;
/// A smaller share of failures than the first can't keep a pace down, unless they come with pauses.
/// One above the second is taken for a limit's work with no trial.
const SUSPECT: (f64, f64) = (0.03, 0.7);

/// A trial is at least this many times as fast as the pace that was refused.
const MIN_SPEEDUP: f64 = 1.3;
/// It expects no more background than this, which keeps it to 14 times as fast.
const MAX_EXPECTED: f64 = 0.55;
/// A limit is expected to refuse at least this share of it, beyond the background.
const REFUSED: f64 = 0.25;
/// The logarithms of the likelihood ratios that decide it. A false `Limit` is the worse error, as it
/// holds back a healthy backend, so it needs the more.
const SURE_OF_LIMIT: f64 = 4.0;
const SURE_OF_BACKGROUND: f64 = 2.5;
/// One that is still in doubt gives up, after this many requests and twice its shortest time.
const MAX_REQUESTS: f64 = 300.0;

/// Notices when goodput goes up and down with the pace.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Suspicion {
    /// In requests a second, as `seen` began.
    goodput: Option<f64>,
    seen: Tally,
    /// How many trials it has called for.
    trials: f64,
}

impl Suspicion {
    /// A limit has shown itself, and serves `goodput`.
    pub(super) fn start_over(&mut self, goodput: f64) {
        (self.goodput, self.seen) = (Some(goodput), Tally::default());
    }

    /// Takes a stretch that ended in overload. Returns the requests that call for a trial, if any.
    /// `is_urgent` says that the pace is building a backlog.
    pub(super) fn add(
        &mut self,
        stretch: Stretch,
        goodput: f64,
        pause: Seconds,
        is_urgent: bool,
    ) -> Option<Tally> {
        let latest = Tally { requests: stretch.sent, failures: stretch.sent - stretch.accepted };
        // Half a failure is let off, as short stretches are often mostly failures by chance.
        let is_refusing = latest.failures - 0.5 > SUSPECT.1 * latest.requests;
        let Some(before) = self.goodput.filter(|_| !is_refusing) else {
            self.start_over(goodput);
            return None;
        };
        self.seen = self.seen + latest;
        let needed = (FAILURES.0 + MORE_FAILURES * self.trials).min(FAILURES.1);
        let has_moved = !(STEADY.0..STEADY.1).contains(&(goodput / before));
        // Cuts and rises can balance, and look steady. But holds keep a real limit's refusals rare.
        let is_costly = is_urgent && self.seen.failures > USUAL_BACKGROUND * self.seen.requests;
        if !(has_moved || is_costly) || self.seen.failures < needed {
            return None;
        }
        let is_kept_down = pause > 0.0 && goodput < before;
        let seen =
            Some(self.seen).filter(|it| is_kept_down || it.failures > SUSPECT.0 * it.requests);
        self.start_over(goodput);
        self.trials += f64::from(seen.is_some());
        seen
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Verdict {
    /// The faster pace failed more, or may have.
    Limit,
    /// It didn't. These are the requests at both paces.
    Background(Tally),
}

/// A sequential probability ratio test of the share that fails at a faster pace.
#[derive(Clone, Copy, Debug)]
pub(super) struct Trial {
    /// In requests a second.
    pub(super) rate: f64,
    refused: f64,
    first: Start,
    shortest: Seconds,
    before: Tally,
    /// The share that fails if the pace doesn't matter.
    background: f64,
    answered: Tally,
}

impl Trial {
    /// Begins with the request `first`, after the failures `before` at a pace of up to `refused`.
    /// A limit may take `lag` to show.
    pub(super) fn new(refused: f64, before: Tally, first: Start, lag: Seconds) -> Self {
        // This errs high, or a few lucky requests would make the usual failures look like a limit.
        let failures = before.failures + 0.7 * before.failures.sqrt();
        let background = (failures / before.requests).min(MAX_EXPECTED);
        // The larger the share, the steeper the test. On a shared quota, a small client's pace hardly
        // changes the share refused, and a gentle test would take those refusals for background.
        let rate = refused * MIN_SPEEDUP / (1.0 - background).powi(3);
        let answered = Tally::default();
        Self { rate, refused, first, shortest: 2.0 * lag, before, background, answered }
    }

    /// The time in which nothing may be sent doesn't count against its pace.
    pub(super) fn pause(&mut self, span: Seconds) {
        self.first.time += span;
    }

    /// Takes the `result` of one of its requests.
    pub(super) fn add(&mut self, request: Start, result: Tally) -> Option<Verdict> {
        self.answered = self.answered + result;
        let Tally { requests, failures } = self.answered;
        let sent = (request.sequence.saturating_sub(self.first.sequence) + 1) as f64;
        let seconds = request.time - self.first.time;
        // Refusals may come back first, so earlier requests with no answer yet count against a limit.
        if self.evidence_of_limit(sent.max(requests) - failures, failures) >= SURE_OF_LIMIT {
            return Some(Verdict::Limit);
        }
        let is_sure = self.evidence_of_limit(requests - failures, failures) <= -SURE_OF_BACKGROUND;
        if is_sure && seconds >= self.shortest {
            // Low demand may have kept it from going faster, and then it has shown nothing.
            let was_faster = sent > MIN_SPEEDUP.sqrt() * self.refused * seconds;
            let seen = self.before + self.answered;
            return Some(if was_faster { Verdict::Background(seen) } else { Verdict::Limit });
        }
        (sent >= MAX_REQUESTS && seconds >= 2.0 * self.shortest).then_some(Verdict::Limit)
    }

    /// The logarithm of how much likelier these results are with a limit than without.
    fn evidence_of_limit(&self, successes: f64, failures: f64) -> f64 {
        let with_limit = self.background + REFUSED * (1.0 - self.background);
        failures * (with_limit / self.background).ln() + successes * (1.0 - REFUSED).ln()
    }
}

#[cfg(test)]
mod tests {
    use super::{Start, Stretch, Suspicion, Tally, Trial, Verdict};

    /// The number of the first of 20 stretches that calls for a trial. Each ends in two failures.
    fn first_trial(sent: f64, goodput: impl Fn(i32) -> f64) -> Option<i32> {
        first_trial_if(false, sent, goodput)
    }

    fn first_trial_if(is_urgent: bool, sent: f64, goodput: impl Fn(i32) -> f64) -> Option<i32> {
        let mut suspicion = Suspicion::default();
        let stretch = Stretch { sent, accepted: sent - 2.0, seconds: 1.0 };
        (0..20).find(|&number| suspicion.add(stretch, goodput(number), 0.0, is_urgent).is_some())
    }

    #[test]
    fn goodput_that_follows_the_pace_calls_for_a_trial_and_steady_goodput_does_not() {
        assert_eq!(first_trial(20.0, |cuts| 100.0 * 0.93f64.powi(cuts)), Some(3));
        assert_eq!(first_trial(20.0, |rises| 100.0 * 1.2f64.powi(rises)), Some(2));
        assert_eq!(first_trial(20.0, |number| 100.0 + f64::from(number % 2 * 10)), None);
    }

    #[test]
    fn with_a_backlog_frequent_failures_call_for_one_even_if_goodput_is_steady() {
        let trials = [20.0, 50.0].map(|sent| first_trial_if(true, sent, |_| 100.0));
        assert_eq!(trials, [Some(2), None]);
    }

    #[test]
    fn failures_that_are_rare_or_nearly_all_call_for_none() {
        for sent in [200.0, 2.0] {
            assert_eq!(first_trial(sent, |cuts| 100.0 * 0.93f64.powi(cuts)), None, "{sent}");
        }
    }

    /// A trial after a tenth of 100 requests a second failed.
    fn trial(lag: f64) -> Trial {
        Trial::new(100.0, Tally { requests: 100.0, failures: 10.0 }, Start::default(), lag)
    }

    /// Gives it the results of these requests, in this order, until it decides.
    fn verdict(
        mut trial: Trial,
        mut order: impl Iterator<Item = u64>,
        fails: impl Fn(Start) -> bool,
    ) -> Option<Verdict> {
        order.find_map(|sequence| {
            let request = Start { sequence, time: sequence as f64 / trial.rate };
            trial.add(request, Tally { requests: 1.0, failures: f64::from(fails(request)) })
        })
    }

    #[test]
    fn the_same_share_of_a_faster_pace_is_background_and_a_larger_one_is_a_limit() {
        let Some(Verdict::Background(seen)) =
            verdict(trial(0.02), 0..50, |it| it.sequence % 10 == 0)
        else {
            panic!("a tenth is the background");
        };
        assert!(seen.requests > 100.0 && (0.09..0.12).contains(&(seen.failures / seen.requests)));
        assert_eq!(verdict(trial(0.02), 0..20, |it| it.sequence % 2 == 0), Some(Verdict::Limit));
    }

    #[test]
    fn failures_that_come_back_before_the_successes_are_no_limit() {
        assert_eq!(verdict(trial(1.0), (0..200).step_by(10), |_| true), None);
    }

    #[test]
    fn requests_that_came_no_faster_show_no_background() {
        let as_before = Trial { rate: 100.0, ..trial(0.02) };
        assert_eq!(verdict(as_before, 0..50, |_| false), Some(Verdict::Limit));
    }

    /// Half of the results are ignored, so the share that fails is low of all, and high of the rest.
    #[test]
    fn one_that_stays_in_doubt_ends() {
        let fails = |it: Start| it.sequence.is_multiple_of(6);
        assert_eq!(verdict(trial(0.02), (0..290).step_by(2), fails), None);
        assert_eq!(verdict(trial(0.02), (0..310).step_by(2), fails), Some(Verdict::Limit));
    }

    #[test]
    fn it_lasts_until_a_window_is_used_up() {
        let is_used_up = |it: Start| it.time > 0.5;
        assert_eq!(verdict(trial(1.0), 0..200, is_used_up), Some(Verdict::Limit));
        assert!(matches!(verdict(trial(0.02), 0..200, is_used_up), Some(Verdict::Background(_))));
    }
}
