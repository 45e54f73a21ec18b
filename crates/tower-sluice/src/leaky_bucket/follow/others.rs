//! How the provider's count differs from ours: mostly, by what other programs use.

/// However little the provider has counted of our estimates, we expect this share to count.
const LEAST_COUNTED: f64 = 0.01;

/// Sums over the recent past. Single samples are noisy, since requests reach the server out of
/// order, but their errors cancel in the sums.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Others {
    surplus: f64,
    ours: f64,
    seconds: f64,
}

impl Others {
    /// In `seconds`, we sent `ours`, and the provider counted `surplus` more. `memory` is in seconds.
    pub(super) fn add(&mut self, surplus: f64, ours: f64, seconds: f64, memory: f64) {
        let kept = memory / (memory + seconds).max(f64::MIN_POSITIVE);
        self.surplus = self.surplus * kept + surplus;
        self.ours = self.ours * kept + ours;
        self.seconds = self.seconds * kept + seconds;
    }

    /// What others use, in units a second.
    pub(super) fn rate(self) -> f64 {
        if self.seconds > 0.0 { (self.surplus / self.seconds).max(0.0) } else { 0.0 }
    }

    /// Below 1 if the provider counts real costs, and we count higher estimates.
    pub(super) fn counted_share(self) -> f64 {
        if self.ours > 0.0 {
            (1.0 + self.surplus / self.ours).clamp(LEAST_COUNTED, 1.0)
        } else {
            1.0
        }
    }
}
