//! The default controller. The manual's page on it walks through these phases.

mod baseline;
mod cohort;
mod descent;
mod failures;
mod probe;
mod sampling;
mod schedule;

use std::time::Duration;

use self::{
    baseline::Baseline,
    cohort::{Cohort, Reading, Verdict},
    descent::Descent,
    failures::{Background, Ceiling, Streak},
    probe::{Cause, Finding, Probe},
    sampling::Sampling,
    schedule::Schedule,
};
use super::{Algorithm, Control, Reason, Round, Sample};
use crate::Outcome;

/// The standing queue to aim for, as a share of the limit. It keeps the backend busy through noise.
const QUEUE_SHARE: f64 = 0.07;
/// Small limits aim for this times their square root. That gives a client with a small part of a
/// backend more room than one with a large part, which evens them out.
const QUEUE_PER_ROOT: f64 = 0.4;
/// However small the limit or unsure the baseline, the queue is no larger a share than this.
const MAX_QUEUE_SHARE: f64 = 0.175;

/// Each round closes this much of the gap to the target. More would amplify noise.
const GAIN: f64 = 0.5;
/// After this many rounds with next to no queue, each further one doubles the step.
const QUIET_ROUNDS: i32 = 3;

/// A difference of this many standard errors is taken to be real.
const SIGNIFICANT: f64 = 3.0;
/// The ramp needs only to see a doubling's delay, so its rounds can be short and rough.
const RAMP_PRECISION: f64 = 0.12;
const RAMP_ENDS_AT_DELAY: f64 = 0.1;
const RAMP_SIGNIFICANT: f64 = 2.0;
/// Later rounds measure the delay to within this part of the target.
const PRECISION_PER_TARGET: f64 = 0.5;

/// The fewest requests that tell a level, and a share of failures.
const MIN_ROUND: f64 = 6.0;
const FAILURE_PROBE_ROUND: f64 = 48.0;

/// A queue of this many targets is acted on even if the limit wasn't reached.
const SWAMPED_TARGETS: f64 = 3.0;

/// What an overloaded round leaves of the window, and one in which nothing succeeded.
const OVERLOAD_CUT: f64 = 0.9;
const OUTAGE_CUT: f64 = 0.3;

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
        } else if let Some(cause) = self.probes.due(control.wall_time(), &self.baseline)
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

    fn ramp(&mut self, reading: &Reading, control: &mut Control) {
        let (delay, error) = self.baseline.delay();
        if delay > RAMP_ENDS_AT_DELAY + RAMP_SIGNIFICANT * error {
            self.phase = Phase::Track;
            self.descent = Descent::from(self.window.min(reading.peak), delay);
            return self.set_window(self.fitted(reading.peak, delay), Reason::Latency, control);
        }
        if delay < error {
            self.baseline.learn();
        }
        self.background.learn(reading.tally);
        self.probes.note_round(reading.reached_limit, false);
        if reading.reached_limit {
            self.grow(2.0 * self.window, control);
        }
    }

    fn track(&mut self, reading: &Reading, control: &mut Control) {
        let (delay, error) = self.baseline.delay();
        let (queue, target) = (queue_share(delay), self.target());
        let is_swamped = queue_share(delay - SIGNIFICANT * error) > SWAMPED_TARGETS * target;
        let is_steering = reading.reached_limit || is_swamped;
        self.probes.note_round(is_steering, queue > target / 2.0 || reading.tally.failures > 0);
        if self.baseline.is_clearly_too_high() {
            self.baseline.learn();
            self.probes.doubt();
        }
        if !is_steering {
            return;
        }
        let is_own_doing = self.descent.has_begun();
        if !is_own_doing
            && self.baseline.has_dropped()
            && self.probes.may_join(control.wall_time(), &self.baseline)
        {
            return self.probe(Cause::Neighbour, control);
        }

        self.quiet_rounds = match queue / target {
            ..0.5 => self.quiet_rounds.saturating_add(1),
            ..1.0 => self.quiet_rounds / 2,
            _ => 0,
        };
        let used = self.window.min(reading.peak.max(1.0) + 0.5);
        if queue <= target {
            self.step_up(target - queue, control);
        } else if self.descent.may_go_on(used, delay) {
            let window = used * (1.0 - GAIN * (queue - target));
            self.set_window(window.max(used.min(1.0)), Reason::Latency, control);
        } else {
            // The path got slower, or others take whatever we give up. Only a probe can tell.
            self.probes.doubt();
        }
    }

    /// Spaced requests have no queue to steer by, and are too few to be sure of overload.
    fn unspace(&mut self, reading: &Reading, old_time_scale: f64, control: &mut Control) {
        self.baseline.learn();
        // It is the spacing that the backend cares about, so that stays when the RTT is revised.
        let revision = self.baseline.time_scale() / old_time_scale;
        self.window = (self.window * revision).min(1.0);
        self.ceiling.scale(revision);
        self.quiet_rounds =
            if reading.tally.failures == 0 { self.quiet_rounds.saturating_add(1) } else { 0 };
        if reading.tally.failures == 0 {
            self.background.learn(reading.tally);
            self.step_up(QUEUE_SHARE, control);
        }
    }

    fn step_up(&mut self, headroom: f64, control: &mut Control) {
        let boost = 2f64.powi((self.quiet_rounds - QUIET_ROUNDS).clamp(0, 8));
        self.grow(self.window * (1.0 + (GAIN * headroom * boost).min(1.0)), control);
    }

    fn grow(&mut self, wanted: f64, control: &mut Control) {
        let window = self.ceiling.restrain(self.window, wanted);
        if window < wanted {
            self.quiet_rounds = 0;
        } else {
            self.streak = Streak::default();
        }
        self.descent = Descent::default();
        self.set_window(window, Reason::Growth, control);
    }

    fn back_off(&mut self, reading: &Reading, control: &mut Control) {
        let reason =
            if reading.is_mostly_cancelled { Reason::Cancellations } else { Reason::Overload };
        let used = self.window.min(reading.peak);
        (self.phase, self.quiet_rounds) = (Phase::Track, 0);
        let is_outage = self.last_success <= std::mem::replace(&mut self.last_cut, control.now());
        self.probes.note_round(!is_outage, true);
        self.streak.add(used, reading.tally);

        let window = if is_outage {
            self.ceiling = Ceiling::default();
            if control.now() - self.last_success > MAX_SPACING {
                self.phase = Phase::Ramp;
            }
            OUTAGE_CUT * used
        } else if self.streak.looks_like_background(used) {
            return self.probe(Cause::Failures, control);
        } else {
            self.ceiling.hit(used, reading.tally.failures);
            (OVERLOAD_CUT * used).min((used - 1.0).max(1.0))
        };
        // Slow failures space themselves out.
        let floor = if self.baseline.is_slow(reading.failure_rtt) { 1.0 } else { 0.0 };
        self.set_window(window.max(floor), reason, control);
    }

    fn probe(&mut self, cause: Cause, control: &mut Control) {
        let window = match self.phase {
            Phase::Probe(earlier) => earlier.window,
            _ => self.window,
        };
        let probe = Probe::new(
            cause,
            window,
            self.probes.trust(control.wall_time(), &self.baseline),
            &self.baseline,
        );
        self.phase = Phase::Probe(probe);
        self.set_window(probe.depth(&self.baseline), Reason::Probe, control);
    }

    fn end_probe(&mut self, mut probe: Probe, reading: &Reading, control: &mut Control) {
        (self.phase, self.quiet_rounds) = (Phase::Track, 0);
        if probe.cause == Cause::Failures {
            if probe.was_first() {
                self.phase = Phase::Probe(probe);
                return;
            }
            let streak = std::mem::take(&mut self.streak);
            let is_background = self.background.explains(streak.tally, reading.tally);
            if is_background {
                self.ceiling = Ceiling::default();
            }
            self.background.learn(reading.tally);
            let (window, reason) = if is_background {
                (streak.from, Reason::Probe)
            } else {
                (OVERLOAD_CUT * probe.window, Reason::Overload)
            };
            return self.set_window(window, reason, control);
        }

        self.background.learn(reading.tally);
        if let Some(window) = probe.go_on(self.window, &mut self.baseline) {
            self.phase = Phase::Probe(probe);
            return self.set_window(window, Reason::Probe, control);
        }
        self.probes.ended(&probe, control.wall_time());
        let delay = self.baseline.delay_at(probe.level_before);
        self.baseline.resume_from(probe.level_before);
        let (window, reason) = match probe.finding {
            Finding::Lower => (self.fitted(probe.window, delay).min(probe.window), Reason::Latency),
            // The cuts that led here were for a queue that wasn't there.
            Finding::Higher if queue_share(delay) < self.target() => {
                (probe.window.max(std::mem::take(&mut self.descent).window()), Reason::Probe)
            }
            _ => (probe.window, Reason::Probe),
        };
        self.set_window(window, reason, control);
    }

    /// The window that has the target queue, if `used` requests in flight have this `delay`.
    fn fitted(&self, used: f64, delay: f64) -> f64 {
        let served = used * (1.0 - queue_share(delay));
        (served / (1.0 - self.target_at(served))).clamp(self.window.min(1.0), used.max(1.0))
    }

    fn target(&self) -> f64 {
        self.target_at(self.window)
    }

    /// The share of `window` that should be queueing. An unsure baseline needs a margin.
    fn target_at(&self, window: f64) -> f64 {
        // A newcomer's baseline includes the queue of those before it, so it adds little of its own.
        let per_root = if self.probes.has_checked() { QUEUE_PER_ROOT } else { 0.0 };
        let share = QUEUE_SHARE.max(per_root / window.sqrt());
        share.max(1.5 * self.baseline.error()).min(MAX_QUEUE_SHARE)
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
                FAILURE_PROBE_ROUND.max(3.0 * per_rtt)
            }
            Phase::Probe(_) => {
                let planned = per_rtt * Schedule::length_in_rtts(&self.baseline);
                self.baseline
                    .samples_for(RAMP_PRECISION)
                    .clamp(planned, 2.0 * planned)
                    .max(MIN_ROUND)
            }
        };
        self.cohort.begin(first, size, per_rtt, control.limit());
    }
}

/// The share of requests in flight that are queueing, when each waits `delay` unloaded RTTs.
fn queue_share(delay: f64) -> f64 {
    delay.max(0.0) / (1.0 + delay.max(0.0))
}
