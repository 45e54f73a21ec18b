//! The default controller. This file cuts traffic into rounds, and `phases` acts on each.

mod baseline;
mod cohort;
mod descent;
mod failures;
mod phases;
mod probe;
mod sampling;
mod schedule;

use std::time::Duration;

use self::{
    baseline::Baseline,
    cohort::{Cohort, Verdict},
    descent::Descent,
    failures::{Background, Ceiling, Streak},
    probe::{Cause, Probe},
    sampling::Sampling,
    schedule::Schedule,
};
use super::{Algorithm, Control, Reason, Round, Sample};
use crate::Outcome;

/// A difference of this many standard errors is taken to be real.
const SIGNIFICANT: f64 = 3.0;
/// The ramp needs only to see a doubling's delay, so its rounds can be short and rough.
const RAMP_PRECISION: f64 = 0.12;
/// Later rounds measure the delay to within this part of the target.
const PRECISION_PER_TARGET: f64 = 0.5;

/// The fewest requests that tell a level, and a share of failures.
const MIN_ROUND: f64 = 6.0;
const FAILURE_PROBE_ROUND: f64 = 48.0;
/// A rate limiter needs a few RTTs at a lower limit to stop refusing.
const FAILURE_PROBE_RTTS: f64 = 3.0;

/// Spacing stops here, so that a backend which comes back is noticed soon.
const MAX_SPACING: Duration = Duration::from_secs(1);
const MAX_SPACING_RTTS: f64 = 8.0;

#[derive(Clone, Copy, Debug)]
enum Phase {
    /// Doubling, until the first clear delay or overload.
    Ramp,
    /// Steering toward a small standing queue.
    Track,
    /// Dipping, to see the backend unloaded.
    Probe(Probe),
}

/// The default algorithm: it finds a backend's capacity with no tuning.
///
/// It doubles the limit until requests begin to queue, and then holds that queue small. Now and
/// then it dips, to measure the backend's unloaded RTT and its background rate of errors; clients
/// that share a backend dip together. It backs off from failures above that rate, spaces requests
/// when even one at a time is too fast, and honours retry delays.
#[derive(Clone, Debug)]
pub struct Auto {
    max_pause: Duration,
    phase: Phase,
    /// The limit as a real number. Below 1, it is the share of time that a request is in flight.
    window: f64,
    descent: Descent,
    streak: Streak,
    quiet_rounds: i32,
    last_success: Duration,
    last_cut: Duration,
    cohort: Cohort,
    baseline: Baseline,
    background: Background,
    ceiling: Ceiling,
    probes: Schedule,
    sampling: Sampling,
}

impl Default for Auto {
    fn default() -> Self {
        Self {
            max_pause: Duration::from_secs(60),
            phase: Phase::Ramp,
            window: 1.0,
            descent: Descent::default(),
            streak: Streak::default(),
            quiet_rounds: 0,
            last_success: Duration::ZERO,
            last_cut: Duration::ZERO,
            cohort: Cohort::default(),
            baseline: Baseline::default(),
            background: Background::default(),
            ceiling: Ceiling::default(),
            probes: Schedule::default(),
            sampling: Sampling::default(),
        }
    }
}

impl Algorithm for Auto {
    fn on_start(&mut self, control: &mut Control) {
        if self.cohort.limit() != control.limit() {
            // This is the first request, or the bounds have changed.
            self.window = control.limit() as f64;
            if let Phase::Probe(_) = self.phase {
                self.phase = Phase::Track;
            }
            self.begin_round(control.started() - 1, control);
        }
        self.cohort.on_start(control);
        self.sampling.on_start(control);
    }

    fn on_finish(&mut self, sample: &Sample, control: &mut Control) {
        let verdict = match sample.outcome {
            Some(Outcome::Success) => Verdict::Success,
            Some(Outcome::Overload { retry_after }) => {
                self.on_untimed_overload(retry_after, control);
                Verdict::Failure
            }
            None if self.baseline.is_overdue(sample.rtt) => Verdict::TimedOut,
            None => Verdict::Dropped,
            Some(Outcome::Ignore) => Verdict::Ignored,
        };
        if verdict == Verdict::Success {
            self.baseline.note_rtt(sample.rtt, control.now() - sample.started_at);
            self.ceiling.note_success();
            self.last_success = control.now();
        }
        self.cohort.on_finish(sample, verdict);

        let is_probing = matches!(self.phase, Phase::Probe(_));
        let is_overloaded =
            self.background.is_exceeded(self.cohort.tally(), self.window, is_probing);
        if is_overloaded || self.cohort.is_complete(control.now(), self.baseline.mean()) {
            self.end_round(is_overloaded, control);
        } else if let Some(cause) = self.probes.due(control.unix_time(), &self.baseline)
            && verdict == Verdict::Success
            && !matches!(self.phase, Phase::Probe(probe) if probe.cause == cause || cause == Cause::Doubt)
            && self.window >= 1.0
        {
            self.probe(cause, control);
            self.begin_round(control.started(), control);
        }
    }

    fn on_untimed_overload(&mut self, retry_after: Option<Duration>, control: &mut Control) {
        self.sampling.time_everything(control);
        control.pause(retry_after.unwrap_or_default().min(self.max_pause), Reason::RetryAfter);
    }
}

impl Auto {
    /// The longest pause that a retry delay from the classifier can cause. Default: 60 s.
    pub fn max_pause(self, max_pause: Duration) -> Self {
        Self { max_pause, ..self }
    }

    fn end_round(&mut self, is_overloaded: bool, control: &mut Control) {
        let reading = self.cohort.read();
        let time_scale = self.baseline.time_scale();
        control.end_round(Round {
            mean_rtt: reading.mean_rtt,
            baseline_rtt: self.baseline.mean().map(Duration::from_secs_f64),
            reached_limit: reading.reached_limit,
            overloaded: reading.tally.failures > 0,
        });
        self.sampling.end_round(control);
        self.background.end_round(reading.tally, is_overloaded);

        if is_overloaded || reading.is_abandoned {
            self.back_off(&reading, control);
        } else if let Some(level) = reading.level {
            self.baseline.note_round(level);
            match self.phase {
                Phase::Ramp => self.ramp(&reading, control),
                Phase::Track if self.window < 1.0 => self.unspace(&reading, time_scale, control),
                Phase::Track => self.track(&reading, control),
                Phase::Probe(probe) => self.end_probe(probe, &reading, control),
            }
        } else if let Phase::Probe(probe) = self.phase {
            self.phase = Phase::Track;
            self.set_window(probe.window, Reason::Probe, control);
        }
        self.begin_round(control.started(), control);
    }

    fn set_window(&mut self, window: f64, reason: Reason, control: &mut Control) {
        let rtt = self.baseline.time_scale();
        let longest = MAX_SPACING.as_secs_f64().max(MAX_SPACING_RTTS * rtt);
        let lowest =
            if control.min_limit() > 1 { control.min_limit() as f64 } else { rtt / longest };
        self.window = window.min(control.max_limit() as f64).max(lowest);
        control.set_limit(self.window.round() as usize, reason);
        let spacing = if self.window < 1.0 { rtt / self.window } else { 0.0 };
        control.set_spacing(Duration::from_secs_f64(spacing), reason);
    }

    fn begin_round(&mut self, first: u64, control: &Control) {
        let per_rtt = self.window / self.sampling.stride();
        let size = match self.phase {
            // Spaced requests are few, and after an outage each of them delays the recovery.
            Phase::Ramp if self.window < 1.0 => 1.0,
            Phase::Track if self.window < 1.0 => MIN_ROUND,
            Phase::Ramp => self.baseline.samples_for(RAMP_PRECISION).max(MIN_ROUND),
            Phase::Track => {
                self.baseline.samples_for(PRECISION_PER_TARGET * self.target()).max(MIN_ROUND)
            }
            Phase::Probe(probe) if probe.cause == Cause::Failures => {
                FAILURE_PROBE_ROUND.max(FAILURE_PROBE_RTTS * per_rtt)
            }
            Phase::Probe(_) => {
                let planned = per_rtt * Schedule::length_in_rtts(&self.baseline);
                // Noise may stretch a dip, and more so one that has only a request at a time to go by.
                let stretch = if self.window < 1.5 { 3.0 } else { 2.0 };
                self.baseline
                    .samples_for(RAMP_PRECISION)
                    .clamp(planned, stretch * planned)
                    .max(MIN_ROUND)
            }
        };
        self.cohort.begin(first, size, per_rtt, control.limit());
    }
}
