//! The two ways to turn a window's state into the coin's bias.

use std::time::Duration;

use super::{
    pid::{Gains, Pid},
    stage::{Cap, HOUR},
    window::Window,
};
use crate::{InvalidSetting, clock::LONGEST_SPAN, error::require};

/// The cap is planned to be spent by this point of the window, which leaves time to catch up.
const FINISH_AT: f64 = 0.98;

/// In caps per window, or per hour if the window is longer.
pub(super) const DEFAULT_CATCH_UP: f64 = 15.0;

/// The cap is planned to be spent by this point of a short campaign.
const FINISH_CAMPAIGN_AT: f64 = 0.8;

/// Time scales, as shares of the window or of an hour if that is shorter.
const TICKS_PER_SPAN: u32 = 3_600;
const RESPONSE_TIMES_PER_SPAN: u32 = 120;

/// The proportional term and the bias do the work. These two only trim, so they are kept small.
const INTEGRAL_RESPONSE_TIMES: f64 = 20.0;
const DERIVATIVE_RESPONSE_TIMES: f64 = 0.01;
const MAX_INTEGRAL_SHARE_OF_PACE: f64 = 0.1;

/// How far sending may run ahead of the setpoint, as a share of the cap, and at least one unit.
const AHEAD_MARGIN: f64 = 0.005;

/// Sets the probability that a request goes to the dedicated backend.
///
/// Whichever is used, no cap is ever exceeded.
#[derive(Clone, Debug, PartialEq)]
pub struct Controller(Kind);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    /// With no limit of the user's, it follows short campaigns.
    Paced {
        max_catch_up: Option<f64>,
    },
    Classic {
        gains: Gains,
        tick: Duration,
    },
}

/// The paced controller, which needs no tuning.
///
/// It spreads steady traffic evenly over the window, and learns to let campaigns run ahead so that
/// they still fill the cap. It catches up at 15 caps per window, or per hour if the window is
/// longer. Once it has seen a campaign that is too short for that, it goes as fast as that needed.
impl Default for Controller {
    fn default() -> Self {
        Self(Kind::Paced { max_catch_up: None })
    }
}

impl Controller {
    /// The [default](Self::default) controller with a firm limit: however short a campaign is, it
    /// sends at most `max_catch_up` caps per window, or per hour if the window is longer. That must
    /// be more than 1.
    pub fn paced(max_catch_up: f64) -> Self {
        Self(Kind::Paced { max_catch_up: Some(max_catch_up) })
    }

    /// Mailgun's controller: each `tick`, the probability in percent is the PID's output for the
    /// error `cap - sent`. It spends the cap as fast as its gains allow.
    pub fn classic(gains: Gains, tick: Duration) -> Self {
        Self(Kind::Classic { gains, tick })
    }

    pub(crate) fn validate(&self) -> Result<(), InvalidSetting> {
        match self.0 {
            Kind::Paced { max_catch_up: None } => Ok(()),
            Kind::Paced { max_catch_up: Some(value) } => require(
                value > 1.0 && value.is_finite(),
                "max_catch_up",
                value,
                "above 1, and finite",
            ),
            Kind::Classic { gains, tick } => {
                let all = [gains.proportional, gains.integral, gains.derivative, gains.bias];
                require(all.iter().all(|gain| gain.is_finite()), "gains", gains, "finite")?;
                let valid = !tick.is_zero() && tick <= LONGEST_SPAN;
                require(valid, "tick", tick, "longer than 0, and at most 100 years")
            }
        }
    }

    /// How often the probability is set, under a stage whose shortest window is `window`.
    pub(crate) fn tick(&self, window: Duration) -> Duration {
        match self.0 {
            Kind::Paced { .. } => window.min(HOUR) / TICKS_PER_SPAN,
            Kind::Classic { tick, .. } => tick,
        }
    }

    /// A PID for one window of `cap`.
    pub(crate) fn pid(&self, cap: Cap) -> Pid {
        match self.0 {
            Kind::Classic { gains, .. } => Pid::new(gains),
            Kind::Paced { max_catch_up } => {
                let seconds = response_time(cap.window).as_secs_f64();
                let (gain, millis) = (1.0 / seconds, seconds * 1e3);
                let integral = gain / (INTEGRAL_RESPONSE_TIMES * millis);
                let derivative = gain * DERIVATIVE_RESPONSE_TIMES * millis;
                let max_rate = catch_up_rate(cap, max_catch_up.unwrap_or(DEFAULT_CATCH_UP));
                Pid::new(Gains::new(gain, integral, derivative, pace(cap)))
                    .bounded(max_rate, MAX_INTEGRAL_SHARE_OF_PACE * pace(cap))
            }
        }
    }

    /// The units a second that fill `cap` in a campaign of `length`, if catching up is too slow.
    pub(crate) fn campaign_rate(&self, cap: Cap, length: Duration) -> Option<f64> {
        let fill_rate = cap.limit as f64 / length.max(self.tick(cap.window)).as_secs_f64();
        let follows = self.0 == Kind::Paced { max_catch_up: None };
        (follows && fill_rate > catch_up_rate(cap, DEFAULT_CATCH_UP))
            .then_some(fill_rate / FINISH_CAMPAIGN_AT)
    }

    /// How much should have been sent in `window` by `now`.
    pub(crate) fn setpoint(&self, window: &Window, now: Duration) -> f64 {
        let limit = window.cap.limit as f64;
        match self.0 {
            Kind::Classic { .. } => limit,
            Kind::Paced { .. } => {
                let elapsed = now.saturating_sub(window.start).as_secs_f64();
                limit.min(window.lull.lead() * limit + pace(window.cap) * elapsed)
            }
        }
    }

    /// Nothing more is sent while a window's use is above this.
    pub(crate) fn ceiling(&self, window: &Window, now: Duration) -> u64 {
        (self.setpoint(window, now) + (AHEAD_MARGIN * window.cap.limit as f64).max(1.0)) as u64
    }

    /// The probability for a PID's `output`, when `arrival_rate` units a second are offered.
    pub(crate) fn probability(&self, output: f64, arrival_rate: f64) -> f64 {
        let probability = match self.0 {
            Kind::Classic { .. } => output / 100.0,
            Kind::Paced { .. } => output / arrival_rate,
        };
        if probability > 0.0 { probability.min(1.0) } else { 0.0 }
    }
}

/// The time in which an error is corrected, and over which the arrival rate is averaged.
pub(crate) fn response_time(window: Duration) -> Duration {
    window.min(HOUR) / RESPONSE_TIMES_PER_SPAN
}

/// `caps` per window, or per hour if the window is longer, in units a second.
pub(super) fn catch_up_rate(cap: Cap, caps: f64) -> f64 {
    caps * cap.limit as f64 / cap.window.min(HOUR).as_secs_f64()
}

fn pace(cap: Cap) -> f64 {
    cap.per_second() / FINISH_AT
}
