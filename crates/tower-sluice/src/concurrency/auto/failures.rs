//! Telling overload from the errors that a backend has at any load.

use std::mem;

/// Up to this share of failures is taken for background when it is seen. More has to be shown not
/// to depend on load.
const USUAL_BACKGROUND: f64 = 0.06;
/// Up to this background, any failure tells how many in flight are too many.
const NEGLIGIBLE: f64 = 0.01;
const MEMORY_IN_REQUESTS: f64 = 2_000.0;
/// Failures add up to an alarm only while they are this many times the background, within bounds.
const TOLERANCE: f64 = 2.5;
const TOLERATED: (f64, f64) = (0.03, 0.65);
/// After overload, they are tolerated only this far above it. Clients that share a backend all see
/// the share that the most tolerant of them allows, and would take that for background in turn.
const WARY_MARGIN: f64 = 0.05;
/// The most excess failures that chance is allowed, while the tolerance is within its bounds.
const MAX_EXCESS: f64 = 8.0;
/// A pace above this share of another is about the same.
const ABOUT: f64 = 0.8;
/// Quick refusals allow many cuts within one RTT, while the pace is still far above a rate limit.
/// So a lower pace is judged only after this many RTTs.
const TRIAL_IN_RTTS: f64 = 3.0;

/// How readily failures are taken for overload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Wariness {
    /// Nothing speaks for overload, so it takes a run that chance can't explain.
    Relaxed,
    /// There has been overload of late.
    Wary,
    /// The same, and requests are so few that each refusal is a noticeable share.
    Frugal,
    /// Nothing succeeds, so each failure counts.
    Certain,
}

/// Failures that come close together, and the successes between them.
#[derive(Clone, Copy, Debug)]
pub(super) struct Run {
    requests: f64,
    pub(super) failures: f64,
    /// The fewest others that were in flight when one of the failures started.
    pub(super) others_in_flight: usize,
}

impl Default for Run {
    fn default() -> Self {
        Self { requests: 0.0, failures: 0.0, others_in_flight: usize::MAX }
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Failures {
    /// Recent requests outside runs of overload, and the failures among them.
    requests: f64,
    background: f64,
    /// A share above the usual that cuts have failed to lower.
    proven: f64,
    /// Each failure adds one, and each success takes off a little. At zero, the run was chance.
    excess: f64,
    run: Run,
}

impl Failures {
    /// Takes `share` to be the background, as cuts have not lowered it.
    pub(super) fn accept(&mut self, share: f64) {
        let requests = MEMORY_IN_REQUESTS / 10.0;
        *self = Self { requests, background: share * requests, proven: share, ..Self::default() };
    }

    fn share(&self) -> f64 {
        (self.background / (self.requests + 20.0)).min(self.proven.max(USUAL_BACKGROUND))
    }

    fn tolerated_share(&self, wariness: Wariness) -> f64 {
        let share = (TOLERANCE * self.share()).clamp(TOLERATED.0, TOLERATED.1);
        if wariness != Wariness::Relaxed {
            return share.min(self.share() + WARY_MARGIN);
        }
        // The first requests can't tell the background yet.
        share.max(USUAL_BACKGROUND).max(6.0 / (self.requests + 30.0))
    }

    pub(super) fn on_success(&mut self, wariness: Wariness) {
        if self.excess > 0.0 {
            let tolerated = self.tolerated_share(wariness);
            self.excess = (self.excess - tolerated / (1.0 - tolerated)).max(0.0);
        }
        self.run.requests += 1.0;
        if self.excess == 0.0 {
            let run = mem::take(&mut self.run);
            let kept = (MEMORY_IN_REQUESTS / self.requests).min(1.0);
            self.requests = kept * self.requests + run.requests;
            self.background = kept * self.background + run.failures;
        }
    }

    /// Returns the run that this failure belongs to, if that now counts as overload.
    /// `is_above_served` says that it had more in flight than successes do.
    pub(super) fn on_failure(
        &mut self,
        others_in_flight: usize,
        is_above_served: bool,
        wariness: Wariness,
    ) -> Option<Run> {
        let fewest = self.run.others_in_flight.min(others_in_flight);
        // Background failures come with any number in flight, and would hide where overload begins.
        if is_above_served || self.share() <= NEGLIGIBLE {
            self.run.others_in_flight = fewest;
        }
        self.run.requests += 1.0;
        self.run.failures += 1.0;
        self.excess += 1.0;

        let by_chance = MAX_EXCESS * self.share() / USUAL_BACKGROUND;
        // Once the tolerance can rise no further, more background makes for longer runs by chance.
        let most = MAX_EXCESS * (TOLERANCE * self.share() / TOLERATED.1).max(1.0).powi(2);
        let allowed = match wariness {
            Wariness::Relaxed => most,
            Wariness::Wary => 2.0 + by_chance,
            Wariness::Frugal => 1.0 + by_chance,
            Wariness::Certain => 0.0,
        };
        // A backend that has hardly answered yet gets less benefit of the doubt.
        if self.excess.round() < allowed.min(most).min(3.0 + self.requests / 4.0).round() {
            return None;
        }
        self.excess = 0.0;
        Some(Run { others_in_flight: fewest, ..mem::take(&mut self.run) })
    }
}

/// A series of cuts that have not ended the failures.
#[derive(Clone, Copy, Debug)]
pub(super) struct Streak {
    first_rate: f64,
    /// The requests and failures at about that rate, and those well below it.
    early: (f64, f64),
    late: (f64, f64),
    /// How long the pace has been well below it.
    late_rtts: f64,
}

impl Streak {
    pub(super) fn from(first_rate: f64) -> Self {
        Self { first_rate, early: (0.0, 0.0), late: (0.0, 0.0), late_rtts: 0.0 }
    }

    /// Whether `rate` is still below the one at which the cuts began.
    pub(super) fn covers(&self, rate: f64) -> bool {
        rate < self.first_rate
    }

    /// Takes the requests and failures of `rtts` at `rate`. Returns the share that fails whatever
    /// the load, once a third less load has not halved it. A backend that fails half has some other
    /// trouble.
    pub(super) fn add(
        &mut self,
        rate: f64,
        rtts: f64,
        requests: f64,
        failures: f64,
    ) -> Option<f64> {
        let tally = if rate > ABOUT * self.first_rate {
            &mut self.early
        } else {
            self.late_rtts += rtts;
            &mut self.late
        };
        *tally = (tally.0 + requests, tally.1 + failures);
        let [early, late] = [self.early, self.late].map(|(requests, failures)| failures / requests);
        // The further the pace has fallen, the longer each failure takes to come, and the more it says.
        let depth = rate / self.first_rate;
        let enough = (2.0 * MAX_EXCESS * depth).clamp(MAX_EXCESS / 2.0, MAX_EXCESS);
        if depth >= 2.0 / 3.0 || self.late.1 < enough || self.late_rtts < TRIAL_IN_RTTS {
            return None;
        }
        if (early / 2.0..0.5).contains(&late) {
            return Some(late);
        }
        // The first share may have been high by chance, which must not justify cuts without end.
        *self = Self { early: self.late, ..Self::from(rate / ABOUT) };
        None
    }
}

#[cfg(test)]
mod tests {
    use super::Streak;

    /// The background that cuts from `first_rate` down to 1,000 a second find, at an RTT of 20 ms.
    fn background(first_rate: f64, failing_share: impl Fn(f64) -> f64) -> Option<f64> {
        let mut streak = Streak::from(first_rate);
        let mut rates = std::iter::successors(Some(first_rate), |rate| Some(0.93 * rate))
            .take_while(|&rate| rate > 1_000.0);
        // Two failures call for the next cut.
        rates.find_map(|rate| {
            let requests = 2.0 / failing_share(rate);
            streak.add(rate, requests / rate / 0.02, requests, 2.0)
        })
    }

    #[test]
    fn a_share_that_fails_at_any_pace_is_background() {
        assert_eq!(background(4_000.0, |_| 0.25), Some(0.25));
    }

    #[test]
    fn a_quick_descent_to_a_rate_limit_from_up_to_seven_times_its_rate_is_not() {
        for first_rate in (1_100..=7_000).step_by(100).map(f64::from) {
            assert_eq!(background(first_rate, |rate| 1.0 - 1_000.0 / rate), None, "{first_rate}");
        }
    }
}
