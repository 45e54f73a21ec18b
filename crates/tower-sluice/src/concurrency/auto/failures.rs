//! Telling overload from the errors that a backend has at any load.

use std::{mem, ops::Add};

/// Up to this share of failures is taken for background when it is seen. More has to be shown not
/// to depend on load.
pub(super) const USUAL_BACKGROUND: f64 = 0.06;
/// A false alarm builds a backlog, so up to this share is believed while nothing speaks for overload.
/// With no bound, overload that raised no alarm would be learnt, and raise the bar further.
const RELAXED_BACKGROUND: f64 = 0.09;
/// A backend that fails more than this has some other trouble.
const MAX_BACKGROUND: f64 = 0.5;
/// A share that was shown so counts for this many requests, at least and at most.
const ACCEPTED_WEIGHT: (f64, f64) = (30.0, 200.0);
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
/// A first alarm needs more than `MAX_EXCESS`: this many percent for each percent of background.
const RUN_GROWTH: f64 = 4.0;

/// How readily failures are taken for overload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Wariness {
    /// Nothing speaks for overload, so it takes a run that chance can't explain.
    Relaxed,
    /// There has been overload of late.
    Wary,
    /// The same, and requests are so few that each refusal is a noticeable share.
    Frugal,
    /// Each failure counts, as nothing succeeds, or as the next would cost another pause.
    Certain,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Tally {
    pub(super) requests: f64,
    pub(super) failures: f64,
}

impl Add for Tally {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { requests: self.requests + other.requests, failures: self.failures + other.failures }
    }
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
    /// A share above the usual that a faster pace has not raised.
    proven: f64,
    /// Each failure adds one, and each success takes off a little. At zero, the run was chance.
    excess: f64,
    run: Run,
}

impl Failures {
    /// Takes the failures `seen` to be the background, as a faster pace has not raised their share.
    pub(super) fn accept(&mut self, seen: Tally) {
        let share = (seen.failures / seen.requests).min(MAX_BACKGROUND);
        let requests = seen.requests.clamp(ACCEPTED_WEIGHT.0, ACCEPTED_WEIGHT.1);
        *self = Self { requests, background: share * requests, proven: share, ..Self::default() };
    }

    /// The share that has failed with no alarm.
    fn seen(&self) -> f64 {
        self.background / (self.requests + 20.0)
    }

    fn share(&self) -> f64 {
        self.seen().min(self.proven.max(USUAL_BACKGROUND))
    }

    fn relaxed_share(&self) -> f64 {
        self.seen().min(RELAXED_BACKGROUND)
    }

    fn tolerated_share(&self, wariness: Wariness) -> f64 {
        let tolerated = |share: f64| (TOLERANCE * share).clamp(TOLERATED.0, TOLERATED.1);
        if wariness != Wariness::Relaxed {
            return tolerated(self.share()).min(self.share() + WARY_MARGIN);
        }
        // The first requests can't tell the background yet.
        tolerated(self.relaxed_share().max(self.share()))
            .max(USUAL_BACKGROUND)
            .max(6.0 / (self.requests + 30.0))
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
            Wariness::Relaxed => most.max(MAX_EXCESS * (1.0 + RUN_GROWTH * self.relaxed_share())),
            Wariness::Wary => most.min(2.0 + by_chance),
            Wariness::Frugal => most.min(1.0 + by_chance),
            Wariness::Certain => 0.0,
        };
        // A backend that has hardly answered yet gets less benefit of the doubt.
        if self.excess.round() < allowed.min(3.0 + self.requests / 4.0).round() {
            return None;
        }
        self.excess = 0.0;
        Some(Run { others_in_flight: fewest, ..mem::take(&mut self.run) })
    }
}
