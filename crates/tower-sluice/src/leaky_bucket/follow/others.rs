//! How fast other programs use a quota.

/// A rate that is a mean over the recent past. Single samples are noisy, since requests reach the
/// server out of order, but their errors cancel in the sums.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Others {
    units: f64,
    seconds: f64,
}

impl Others {
    /// `units` went in `seconds`, and we didn't send them. `memory` is in seconds too.
    pub(super) fn add(&mut self, units: f64, seconds: f64, memory: f64) {
        let kept = memory / (memory + seconds).max(f64::MIN_POSITIVE);
        (self.units, self.seconds) = (self.units * kept + units, self.seconds * kept + seconds);
    }

    /// In units a second.
    pub(super) fn rate(self) -> f64 {
        if self.seconds > 0.0 { (self.units / self.seconds).max(0.0) } else { 0.0 }
    }
}
