//! A PID controller with a bias term.

use std::time::Duration;

/// The weights of a [`Pid`]'s terms. Time is in milliseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Gains {
    /// The weight of the error.
    pub proportional: f64,
    /// The weight of the error's sum over time.
    pub integral: f64,
    /// The weight of the error's rate of change.
    pub derivative: f64,
    /// A constant added to the output.
    pub bias: f64,
}

impl Gains {
    /// The gains that Mailgun published. They suit a cap of 350 filled in about a second.
    pub const CLASSIC: Self = Self::new(0.42, 0.000_001, 1.2, 0.1);

    /// Gains of your own.
    pub const fn new(proportional: f64, integral: f64, derivative: f64, bias: f64) -> Self {
        Self { proportional, integral, derivative, bias }
    }
}

/// Turns an error into `Kp * error + Ki * integral + Kd * derivative + bias`.
///
/// ```
/// use std::time::Duration;
/// use tower_sluice::warmup::{Gains, Pid};
///
/// let mut pid = Pid::new(Gains::new(2.0, 0.0, 0.0, 1.0));
/// assert_eq!(pid.update(10.0, Duration::from_millis(50)), 21.0);
/// ```
#[derive(Clone, Debug)]
pub struct Pid {
    gains: Gains,
    max_output: Option<f64>,
    max_integral_term: f64,
    integral: f64,
    previous_error: Option<f64>,
}

impl Pid {
    /// A controller with no history and no bounds.
    pub fn new(gains: Gains) -> Self {
        Self {
            gains,
            max_output: None,
            max_integral_term: f64::MAX,
            integral: 0.0,
            previous_error: None,
        }
    }

    /// Keeps the output between 0 and `max_output`, and the integral from winding up: it is frozen
    /// while the output is saturated, and its term is bounded.
    pub(crate) fn bounded(self, max_output: f64, max_integral_term: f64) -> Self {
        Self { max_output: Some(max_output), max_integral_term, ..self }
    }

    /// The output for `error`, measured `elapsed` after the one before.
    ///
    /// The derivative is 0 on the first update, and when no time has passed.
    pub fn update(&mut self, error: f64, elapsed: Duration) -> f64 {
        let Gains { proportional, integral: integral_gain, derivative, bias } = self.gains;
        let millis = elapsed.as_secs_f64() * 1e3;
        let previous = self.previous_error.replace(error).filter(|_| millis > 0.0);
        let slope = previous.map_or(0.0, |previous| (error - previous) / millis);
        let bound = (self.max_integral_term / integral_gain).abs();
        let integral = (self.integral + error * millis).min(bound).max(-bound);

        let output = proportional * error + integral_gain * integral + derivative * slope + bias;
        let bounded = self.max_output.map_or(output, |max| output.min(max).max(0.0));
        if bounded == output {
            self.integral = integral;
        }
        bounded
    }
}
