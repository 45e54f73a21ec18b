//! Additive increase, multiplicative decrease.

use std::{mem, time::Duration};

use super::{Algorithm, Control, Reason, Round, Sample};
use crate::{InvalidSetting, Outcome, error::require};

/// Lets a steady RTT compare as equal despite rounding, so that it grows and is never cut.
const TOLERANCE: f64 = 1.0 + 1e-9;

/// The rule of Vector's adaptive request concurrency.
///
/// Once per mean RTT, the limit grows by one if it was reached and round trips are no slower than
/// their moving mean. It shrinks by `decrease_ratio` on any overload, or when round trips are
/// `rtt_deviation_scale` standard deviations slower. The default maximum is 200.
#[derive(Clone, Debug)]
#[must_use]
pub struct Aimd {
    decrease_ratio: f64,
    ewma_alpha: f64,
    rtt_deviation_scale: f64,
    windows: Windows,
}

impl Default for Aimd {
    fn default() -> Self {
        Self {
            decrease_ratio: 0.9,
            ewma_alpha: 0.4,
            rtt_deviation_scale: 2.5,
            windows: Windows::default(),
        }
    }
}

impl Aimd {
    /// The share of the limit that a cut keeps. Between 0 and 1, exclusive. Default: 0.9.
    pub fn decrease_ratio(self, decrease_ratio: f64) -> Self {
        Self { decrease_ratio, ..self }
    }

    /// The weight of the newest window in the moving mean. Between 0 and 1, exclusive. Default: 0.4.
    pub fn ewma_alpha(self, ewma_alpha: f64) -> Self {
        Self { ewma_alpha, ..self }
    }

    /// How many standard deviations slower a window must be to cause a cut. 0 or more.
    /// Default: 2.5.
    pub fn rtt_deviation_scale(self, rtt_deviation_scale: f64) -> Self {
        Self { rtt_deviation_scale, ..self }
    }

    fn cut(&self, reason: Reason, control: &mut Control) {
        control.set_limit((control.limit() as f64 * self.decrease_ratio) as usize, reason);
    }
}

impl Algorithm for Aimd {
    fn on_start(&mut self, control: &mut Control) {
        self.windows.on_start(control);
    }

    fn on_finish(&mut self, sample: &Sample, control: &mut Control) {
        if !self.windows.has_begun() && matches!(sample.outcome, Some(Outcome::Overload { .. })) {
            // With no RTT there is no window to wait for.
            self.cut(Reason::Overload, control);
            control.end_round(Round { overloaded: true, ..Round::default() });
            return;
        }
        let Some((window, past)) = self.windows.on_finish(sample, self.ewma_alpha, control) else {
            return;
        };
        let threshold = past.mean + self.rtt_deviation_scale * past.variance.sqrt();
        let kept_up = window.mean_rtt().is_some_and(|rtt| rtt <= past.mean * TOLERANCE);
        if window.overloaded {
            self.cut(Reason::Overload, control);
        } else if window.reached_limit && kept_up {
            control.set_limit(control.limit() + 1, Reason::Growth);
        } else if window.mean_rtt().is_some_and(|rtt| rtt > threshold * TOLERANCE) {
            self.cut(Reason::Latency, control);
        }
    }

    fn validate(&self) -> Result<(), InvalidSetting> {
        for (name, value) in
            [("decrease_ratio", self.decrease_ratio), ("ewma_alpha", self.ewma_alpha)]
        {
            require(value > 0.0 && value < 1.0, name, value, "between 0 and 1, exclusive")?;
        }
        let scale = self.rtt_deviation_scale;
        require(
            scale >= 0.0 && scale.is_finite(),
            "rtt_deviation_scale",
            scale,
            "0 or more, and finite",
        )
    }

    fn default_max_limit(&self) -> usize {
        200
    }
}

/// Cuts time into windows of one mean RTT, and reports each as a round.
#[derive(Clone, Debug, Default)]
pub(super) struct Windows {
    current: Window,
    past: Option<MovingRtt>,
    ends_at: Duration,
}

impl Windows {
    fn has_begun(&self) -> bool {
        self.past.is_some()
    }

    pub(super) fn on_start(&mut self, control: &Control) {
        self.current.reached_limit |= control.in_flight() >= control.limit();
    }

    /// Returns the window that this sample ends, if any, and the moving RTT before it.
    pub(super) fn on_finish(
        &mut self,
        sample: &Sample,
        alpha: f64,
        control: &mut Control,
    ) -> Option<(Window, MovingRtt)> {
        match sample.outcome? {
            Outcome::Success => {
                self.current.rtt_sum += sample.rtt.as_secs_f64();
                self.current.successes += 1;
            }
            Outcome::Overload { .. } => self.current.overloaded = true,
            Outcome::Ignore => {}
        }
        let Some(past) = self.past else {
            self.begin(MovingRtt { mean: self.current.mean_rtt()?, variance: 0.0 }, control);
            return None;
        };
        if control.now() < self.ends_at {
            return None;
        }
        let window = mem::take(&mut self.current);
        self.begin(window.mean_rtt().map_or(past, |rtt| past.updated(rtt, alpha)), control);
        control.end_round(Round {
            mean_rtt: window.mean_rtt().map(Duration::from_secs_f64),
            baseline_rtt: Some(Duration::from_secs_f64(past.mean)),
            reached_limit: window.reached_limit,
            overloaded: window.overloaded,
        });
        Some((window, past))
    }

    fn begin(&mut self, past: MovingRtt, control: &Control) {
        self.past = Some(past);
        self.ends_at = control.now() + Duration::from_secs_f64(past.mean);
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Window {
    rtt_sum: f64,
    successes: u64,
    reached_limit: bool,
    overloaded: bool,
}

impl Window {
    fn mean_rtt(&self) -> Option<f64> {
        (self.successes > 0).then(|| self.rtt_sum / self.successes as f64)
    }
}

/// The moving mean and variance of the windows' mean RTTs, in seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct MovingRtt {
    mean: f64,
    variance: f64,
}

impl MovingRtt {
    fn updated(self, rtt: f64, alpha: f64) -> Self {
        let delta = rtt - self.mean;
        Self {
            mean: self.mean + alpha * delta,
            variance: (1.0 - alpha) * (self.variance + alpha * delta * delta),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::MovingRtt;

    #[test]
    fn moving_mean_and_variance_follow_the_worked_example() {
        let mut rtt = MovingRtt { mean: 2.0, variance: 0.0 };
        for (x, mean, variance) in [(2.0, 2.0, 0.0), (1.0, 1.5, 0.25), (2.0, 1.75, 0.1875)] {
            rtt = rtt.updated(x, 0.5);
            assert_eq!(rtt, MovingRtt { mean, variance });
        }
    }
}
