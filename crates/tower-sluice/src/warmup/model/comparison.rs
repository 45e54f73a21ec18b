//! Judging the dedicated backend against shared.
//!
//! Only outcomes from the same moment are compared, so an incident that hits both backends, or a
//! percentage that changes, says nothing against either.

use std::{mem, time::Duration};

use super::health::Health;

/// Evidence is measured as the logarithm of a likelihood ratio. These are about 1.4 and 4 standard
/// deviations beyond what [`Health`] tolerates.
const DOUBT: f64 = 1.0;
const CERTAINTY: f64 = 8.0;

/// A run of failures that is bad enough for a rest needs less to be dedicated's own fault.
const BLAME: f64 = 6.0;
/// The run's counts are halved at this many outcomes, so that they stay recent.
const MAX_RUN: f64 = 200.0;

/// Less than this is not judged: one reset connection can fail a few requests, and the first
/// requests on new connections are slow.
const MIN_FAILURES: f64 = 5.0;
const MIN_PAIRS: f64 = 100.0;

/// Failures that are this rare are tolerated even if shared has none.
const NEGLIGIBLE_FAILURE_SHARE: f64 = 0.000_5;

/// One sample weighs no more than this, so that a hiccup under heavy traffic proves nothing.
const MAX_FAILURES_PER_SAMPLE: f64 = 3.0;
const MAX_PAIRS_PER_SAMPLE: f64 = 10.0;

/// Evidence is halved at this size, which is ample, so that a good past can't hide a bad present.
const AMPLE_FAILURES: f64 = 300.0;
const AMPLE_PAIRS: f64 = 4_000.0;

/// Outcomes that are further apart than this are not from the same moment.
const MAX_SAMPLE_SPAN: Duration = Duration::from_secs(60);

/// How a request ended, by a rule that is the same for both backends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Observed {
    Success { latency: Duration },
    Failure,
}

/// Weighted counts, which can be added up over time and over processes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Evidence {
    /// The dedicated backend's outcomes, and the failures among them.
    pub(crate) outcomes: f64,
    pub(crate) failures: f64,
    /// The failures of both backends, and how many of them may be the dedicated one's.
    pub(crate) all_failures: f64,
    pub(crate) tolerated_failures: f64,
    /// Pairs of a success from each backend, and those in which dedicated was too much slower.
    pub(crate) pairs: f64,
    pub(crate) slower_pairs: f64,
}

impl Evidence {
    pub(crate) fn add(&mut self, more: &Self) {
        self.outcomes += more.outcomes;
        self.failures += more.failures;
        self.all_failures += more.all_failures;
        self.tolerated_failures += more.tolerated_failures;
        self.pairs += more.pairs;
        self.slower_pairs += more.slower_pairs;
        let weight = |is_ample| if is_ample { 0.5 } else { 1.0 };
        self.scale(weight(self.tolerated() > AMPLE_FAILURES), weight(self.pairs > AMPLE_PAIRS));
    }

    /// Good results under a lighter load must not hide bad ones under the next, so only what speaks
    /// against dedicated is kept.
    pub(super) fn start_next_stage(&mut self) {
        let weight = |speaks_against| if speaks_against { 1.0 } else { 0.0 };
        self.scale(
            weight(self.failures > self.tolerated()),
            weight(self.slower_pairs > self.pairs / 2.0),
        );
    }

    /// Each success that could not be compared takes a hundredth off.
    pub(super) fn fade(&mut self, successes: u64) {
        let weight = 0.99f64.powf(successes as f64);
        self.scale(weight, weight);
    }

    /// Whether dedicated looks worse, so that the stage should wait for more evidence.
    pub(crate) fn is_doubtful(&self) -> bool {
        self.strength() >= DOUBT
    }

    pub(super) fn is_damning(&self) -> bool {
        self.strength() >= CERTAINTY
    }

    pub(crate) fn tolerated(&self) -> f64 {
        self.tolerated_failures.max(NEGLIGIBLE_FAILURE_SHARE * self.outcomes)
    }

    fn strength(&self) -> f64 {
        let of_failures = (self.failures >= MIN_FAILURES)
            .then(|| surprise(self.failures, self.tolerated(), self.all_failures));
        let of_latency = (self.pairs >= MIN_PAIRS)
            .then(|| surprise(self.slower_pairs, self.pairs / 2.0, self.pairs));
        of_failures.into_iter().chain(of_latency).fold(0.0, f64::max)
    }

    fn scale(&mut self, failures: f64, pairs: f64) {
        self.outcomes *= failures;
        self.failures *= failures;
        self.all_failures *= failures;
        self.tolerated_failures *= failures;
        self.pairs *= pairs;
        self.slower_pairs *= pairs;
    }
}

/// The log likelihood ratio for `seen` hits in `trials`, where no more than `expected` should be.
fn surprise(seen: f64, expected: f64, trials: f64) -> f64 {
    let term =
        |seen: f64, expected: f64| if seen > 0.0 { seen * (seen / expected).ln() } else { 0.0 };
    if seen > expected {
        term(seen, expected) + term(trials - seen, trials - expected)
    } else {
        0.0
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Side {
    outcomes: f64,
    failures: f64,
    /// Its latest success, until that has been paired with one of the other side.
    unpaired: Option<Duration>,
}

#[derive(Debug, Default)]
struct Sample {
    since: Duration,
    dedicated: Side,
    shared: Side,
    pairs: f64,
    slower_pairs: f64,
}

/// Gathers one process's outcomes into samples of the same moment.
#[derive(Debug, Default)]
pub(crate) struct Sampler {
    sample: Sample,
    /// Dedicated's and shared's outcomes, since dedicated's present run of failures began.
    run: [Side; 2],
    /// One bit for each of shared's last 8 outcomes, set for a failure.
    shared_failures: u8,
    shared_seen_at: Option<Duration>,
}

impl Sampler {
    pub(crate) fn note_dedicated(&mut self, observed: Observed, health: &Health) {
        self.run[0].note(observed);
        if self.run[0].outcomes > MAX_RUN {
            for side in &mut self.run {
                (side.outcomes, side.failures) = (side.outcomes / 2.0, side.failures / 2.0);
            }
        }
        self.sample.dedicated.note(observed);
        self.sample.pair(health);
    }

    pub(crate) fn note_shared(&mut self, observed: Observed, now: Duration, health: &Health) {
        let failed = observed == Observed::Failure;
        self.shared_failures = self.shared_failures << 1 | u8::from(failed);
        self.shared_seen_at = Some(now);
        self.run[1].note(observed);
        self.sample.shared.note(observed);
        self.sample.pair(health);
    }

    /// Dedicated has just failed, after a while in which it didn't.
    pub(crate) fn start_run(&mut self) {
        self.run = [Side { outcomes: 1.0, failures: 1.0, unpaired: None }, Side::default()];
    }

    /// Whether shared's outcomes leave it open that the run of failures has hit both backends.
    pub(crate) fn may_excuse_run(&self, now: Duration) -> bool {
        let [dedicated, shared] = self.run;
        let failures = dedicated.failures + shared.failures;
        let expected = failures * dedicated.outcomes / (dedicated.outcomes + shared.outcomes);
        let is_shared_too_quiet =
            dedicated.outcomes >= MAX_RUN / 2.0 && shared.outcomes < MIN_FAILURES;
        self.is_shared_in_use(now)
            && !is_shared_too_quiet
            && surprise(dedicated.failures, expected, failures) < BLAME
    }

    /// Whether shared is so badly off that a failed probe says nothing.
    pub(crate) fn may_excuse_probe(&self, now: Duration) -> bool {
        self.is_shared_in_use(now) && self.shared_failures.count_ones() > u8::BITS / 2
    }

    fn is_shared_in_use(&self, now: Duration) -> bool {
        self.shared_seen_at.is_some_and(|seen_at| now <= seen_at + MAX_SAMPLE_SPAN)
    }

    /// Ends the sample, if it has outcomes from both backends.
    pub(crate) fn take(&mut self, now: Duration, health: &Health) -> Option<Evidence> {
        let is_complete = self.sample.dedicated.outcomes > 0.0 && self.sample.shared.outcomes > 0.0;
        if !is_complete && now <= self.sample.since + MAX_SAMPLE_SPAN {
            return None;
        }
        let sample = mem::replace(&mut self.sample, Sample { since: now, ..Sample::default() });
        is_complete.then(|| sample.evidence(health))
    }
}

impl Side {
    fn note(&mut self, observed: Observed) {
        self.outcomes += 1.0;
        match observed {
            Observed::Success { latency } => self.unpaired = Some(latency),
            Observed::Failure => self.failures += 1.0,
        }
    }
}

impl Sample {
    fn pair(&mut self, health: &Health) {
        if let (Some(dedicated), Some(shared)) = (self.dedicated.unpaired, self.shared.unpaired) {
            (self.dedicated.unpaired, self.shared.unpaired) = (None, None);
            self.pairs += 1.0;
            if dedicated.as_secs_f64() > health.max_latency_ratio * shared.as_secs_f64() {
                self.slower_pairs += 1.0;
            }
        }
    }

    fn evidence(&self, health: &Health) -> Evidence {
        let Self { dedicated, shared, pairs, slower_pairs, .. } = *self;
        let all_failures = dedicated.failures + shared.failures;
        let odds_of_shared = shared.outcomes / (health.max_failure_ratio * dedicated.outcomes);
        let mut evidence = Evidence {
            outcomes: dedicated.outcomes,
            failures: dedicated.failures,
            all_failures,
            tolerated_failures: all_failures / (1.0 + odds_of_shared),
            pairs,
            slower_pairs,
        };
        let failures = evidence.failures.max(evidence.tolerated());
        evidence.scale(
            (MAX_FAILURES_PER_SAMPLE / failures).min(1.0),
            (MAX_PAIRS_PER_SAMPLE / pairs).min(1.0),
        );
        evidence
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each second has this many outcomes and failures on dedicated and on shared.
    fn after(seconds: impl IntoIterator<Item = [(u32, u32); 2]>) -> Evidence {
        let (health, mut sampler) = (Health::default(), Sampler::default());
        let mut evidence = Evidence::default();
        let outcomes = |(outcomes, failures)| {
            let success = Observed::Success { latency: Duration::ZERO };
            (0..outcomes)
                .map(move |index| if index < failures { Observed::Failure } else { success })
        };
        for [dedicated, shared] in seconds {
            outcomes(dedicated).for_each(|it| sampler.note_dedicated(it, &health));
            outcomes(shared).for_each(|it| sampler.note_shared(it, Duration::ZERO, &health));
            evidence.add(&sampler.take(Duration::ZERO, &health).unwrap());
        }
        evidence
    }

    #[test]
    fn an_incident_on_both_sides_just_as_the_share_grows_is_not_held_against_dedicated() {
        let (calm, incident) = ([(1, 0), (99, 0)], [(50, 25), (50, 25)]);
        assert!(!after([calm; 600].into_iter().chain([incident; 60])).is_doubtful());
    }

    #[test]
    fn twice_the_failures_raise_doubt_first_and_are_certain_later() {
        let twice = [(100, 2), (300, 3)];
        assert!(after([twice; 10]).is_doubtful() && !after([twice; 10]).is_damning());
        assert!(after([twice; 100]).is_damning());
    }

    #[test]
    fn one_bad_second_under_heavy_traffic_proves_nothing() {
        assert!(!after([[(5_000, 2_000), (5_000, 0)]]).is_doubtful());
    }
}
