//! Telling overload from errors that happen at any load, and remembering where it began.

use super::SIGNIFICANT;

/// Until more is known, the background is taken to be one failure in this many requests.
const PRIOR_REQUESTS: f64 = 20.0;
const MEMORY_IN_REQUESTS: f64 = 5_000.0;

/// Up to this share is believed when it is seen. More has to survive a probe that lowers the load.
const USUAL_BACKGROUND: f64 = 0.06;
/// One request too many gets at least one refusal per RTT, so far fewer are not from overload.
const TOLERATED_FAILURES: f64 = 0.2;
/// A backend that fails more than this is in trouble, whatever the cause.
const MAX_BACKGROUND: f64 = 0.5;

/// Cuts to this part of what was succeeding should leave no overload.
const FRUITLESS_CUTS: f64 = 0.85;

/// After an overload, the limit that caused it is tried again only when there have been this many
/// successes for each failure. That bounds the share of requests that probing gets refused.
const SUCCESSES_PER_FAILURE: u64 = 100;
/// But it is tried after this many RTTs at the latest, and this many at the earliest.
const HOLD_IN_RTTS: (f64, f64) = (30.0, 300.0);

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tally {
    pub(super) requests: u64,
    pub(super) failures: u64,
}

impl Tally {
    fn plus(self, other: Self) -> Self {
        Self { requests: self.requests + other.requests, failures: self.failures + other.failures }
    }

    fn share(self) -> f64 {
        self.failures as f64 / self.requests.max(1) as f64
    }

    /// Whether chance can't explain this many failures, at a rate of `share`.
    fn exceeds(self, share: f64) -> bool {
        let expected = share * self.requests as f64;
        self.failures as f64 > expected + SIGNIFICANT * (expected * (1.0 - share)).sqrt() + 1.5
    }
}

/// The failures seen while the backend was known not to be overloaded.
#[derive(Clone, Debug, Default)]
pub(super) struct Background {
    requests: f64,
    failures: f64,
    /// A share above the usual that a probe has shown not to depend on load.
    proven: f64,
    /// The rounds in a row that failed too often, but were each too small to be sure.
    suspect: Tally,
}

impl Background {
    pub(super) fn learn(&mut self, tally: Tally) {
        let expected = self.failures / self.requests.max(1.0) * tally.requests as f64;
        if (tally.failures as f64) < expected - SIGNIFICANT * expected.sqrt() {
            *self = Self::default();
        }
        let kept = (MEMORY_IN_REQUESTS / self.requests).min(1.0);
        self.requests = kept * self.requests + tally.requests as f64;
        self.failures = kept * self.failures + tally.failures as f64;
    }

    /// A probe is there to measure the background, and only an extreme share ends it.
    pub(super) fn is_exceeded(&self, tally: Tally, window: f64, is_probing: bool) -> bool {
        if is_probing {
            return tally.exceeds(MAX_BACKGROUND);
        }
        let tolerated = if window < 1.0 { 0.0 } else { TOLERATED_FAILURES / window };
        let share = self.upper_bound().max(tolerated.min(USUAL_BACKGROUND));
        tally.exceeds(share) || tally.plus(self.suspect).exceeds(share)
    }

    /// Carries a round's evidence over to the next, unless it was acted on.
    pub(super) fn end_round(&mut self, tally: Tally, was_acted_on: bool) {
        let total = tally.plus(self.suspect);
        let is_suspect = !was_acted_on && total.share() > 1.5 * self.upper_bound();
        self.suspect = if is_suspect { total } else { Tally::default() };
    }

    /// Whether failures were as frequent in a probe as `before` it, and so aren't caused by load.
    /// If so, what was known is dropped.
    pub(super) fn explains(&mut self, before: Tally, probe: Tally) -> bool {
        let is_same = probe.exceeds(self.upper_bound() / 2.0)
            && probe.share() <= MAX_BACKGROUND
            && probe.share() >= 0.4 * before.share();
        if is_same {
            *self = Self { proven: probe.share(), ..Self::default() };
        }
        is_same
    }

    fn upper_bound(&self) -> f64 {
        let failures = self.failures + self.failures.sqrt() + 1.0;
        (failures / (self.requests + PRIOR_REQUESTS)).min(USUAL_BACKGROUND.max(1.2 * self.proven))
    }
}

/// A run of overloaded rounds, with no free growth between them.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Streak {
    /// The window at its start.
    pub(super) from: f64,
    pub(super) tally: Tally,
}

impl Streak {
    pub(super) fn add(&mut self, window: f64, tally: Tally) {
        *self = Self { from: self.from.max(window), tally: self.tally.plus(tally) };
    }

    /// Whether the cuts down to `window` should have ended these failures, had load caused them.
    pub(super) fn looks_like_background(&self, window: f64) -> bool {
        let share = self.tally.share();
        share < MAX_BACKGROUND && window < FRUITLESS_CUTS * (1.0 - share) * self.from
    }
}

/// The window at which overload last began.
#[derive(Clone, Debug, Default)]
pub(super) struct Ceiling {
    /// The highest window below it.
    safe: f64,
    /// The successes still to come before the window may pass it.
    hold: u64,
}

impl Ceiling {
    pub(super) fn hit(&mut self, window: f64, failures: u64) {
        self.safe =
            if window >= 1.5 { (window.round() - 1.0).min(0.99 * window) } else { 0.93 * window };
        let [least, most] =
            [HOLD_IN_RTTS.0, HOLD_IN_RTTS.1].map(|rtts| (rtts * window.max(1.0)) as u64);
        self.hold = (self.hold + failures * SUCCESSES_PER_FAILURE).clamp(least, most);
    }

    pub(super) fn scale(&mut self, factor: f64) {
        self.safe *= factor;
    }

    pub(super) fn note_success(&mut self) {
        self.hold = self.hold.saturating_sub(1);
    }

    /// Where a window may go that would grow from `now` to `wanted`.
    pub(super) fn restrain(&self, now: f64, wanted: f64) -> f64 {
        if self.hold > 0 { wanted.min(self.safe).max(now) } else { wanted }
    }
}
