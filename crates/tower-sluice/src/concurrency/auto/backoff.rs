//! Sending one request at a time while nothing succeeds, and speeding up once something does.

use super::Seconds;

/// Each failure multiplies the gap between requests by this, and then each success divides it.
const FACTOR: f64 = 4.0;
pub(super) const FIRST_GAP: Seconds = 0.01;
/// The gap is at most two thirds of the silence expected, within these bounds. That is how late the
/// backend's return may be noticed.
pub(super) const LONGEST_GAP: (Seconds, Seconds) = (1.0, 8.0);
/// A silence with this many steps is too long for chance.
const SURE_STEPS: u32 = 3;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Backoff {
    pub(super) limit: usize,
    pub(super) gap: Seconds,
    /// `None` once a request has succeeded, and the backoff is being undone.
    pub(super) silent_since: Option<Seconds>,
    /// How many times it has backed off in this silence.
    steps: u32,
}

impl Backoff {
    /// One step further, from requests that were `spacing` apart. The silence has lasted `since`
    /// then, and may last for `expected`.
    pub(super) fn step(self, since: Seconds, spacing: Seconds, expected: Seconds) -> Self {
        let longest = (expected / 1.5).clamp(LONGEST_GAP.0, LONGEST_GAP.1).max(self.gap);
        let gap = (FACTOR * spacing).clamp(FIRST_GAP, longest);
        Self { limit: 1, gap, silent_since: Some(since), steps: self.steps.saturating_add(1) }
    }

    /// `duration` is the mean time for which a success has its slot.
    pub(super) fn on_success(&mut self, duration: Seconds) {
        (self.gap, self.silent_since, self.steps) = (self.gap / FACTOR, None, 0);
        if self.gap < duration {
            (self.gap, self.limit) = (0.0, self.limit + 1);
        }
    }

    /// Whether requests are still a second or more apart.
    pub(super) fn is_deep(&self) -> bool {
        self.gap >= LONGEST_GAP.0
    }

    pub(super) fn is_beyond_chance(&self) -> bool {
        self.steps >= SURE_STEPS
    }
}
