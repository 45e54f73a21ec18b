//! What each phase does with a round's reading. The manual's page on the controller walks through them.

use super::{
    Auto, MAX_SPACING, Phase, SIGNIFICANT,
    baseline::MIN_SHIFT,
    cohort::Reading,
    descent::Descent,
    failures::{Ceiling, Streak},
    probe::{Cause, Finding, Probe},
};
use crate::concurrency::{Control, Reason};

/// The standing queue to aim for, as a share of the limit. It keeps the backend busy through noise.
const QUEUE_SHARE: f64 = 0.07;
/// Small limits aim for this times their square root. That gives a client with a small part of a
/// backend more room than one with a large part, which evens them out.
const QUEUE_PER_ROOT: f64 = 0.4;
/// However small the limit or unsure the baseline, the queue is no larger a share than this.
const MAX_QUEUE_SHARE: f64 = 0.175;
/// With one or two requests in flight, one more is a large step, so the bar for it is higher.
const TINY_WINDOW: f64 = 2.5;
const TINY_QUEUE_SHARE: f64 = 0.1;

/// Each round closes this much of the gap to the target. More would amplify noise.
const GAIN: f64 = 0.5;
/// After this many rounds with next to no queue, each further one doubles the step.
const QUIET_ROUNDS: i32 = 3;

/// The ramp ends at this delay plus this many standard errors: early, as a doubling overshoots.
const RAMP_ENDS_AT_DELAY: f64 = 0.1;
const RAMP_SIGNIFICANT: f64 = 2.0;

/// A queue of this many targets is acted on even if the limit wasn't reached.
const SWAMPED_TARGETS: f64 = 3.0;

/// What an overloaded round leaves of the window, and one in which nothing succeeded.
const OVERLOAD_CUT: f64 = 0.9;
const OUTAGE_CUT: f64 = 0.3;

/// The target queue is at least this many of the baseline's standard errors.
const BASELINE_MARGIN: f64 = 1.5;

impl Auto {
    pub(super) fn ramp(&mut self, reading: &Reading, control: &mut Control) {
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

    pub(super) fn track(&mut self, reading: &Reading, control: &mut Control) {
        let (delay, error) = self.baseline.delay();
        let (queue, target) = (queue_share(delay), self.target());
        let is_swamped = queue_share(delay - SIGNIFICANT * error) > SWAMPED_TARGETS * target;
        let is_steering = reading.reached_limit || is_swamped;
        self.probes.note_round(is_steering, queue > target / 2.0 || reading.tally.failures > 0);
        // No queue makes a round faster than the unloaded backend, so this needs little proof.
        if delay < -error - MIN_SHIFT {
            self.baseline.learn();
            self.probes.doubt();
        }
        if !is_steering {
            return;
        }
        let is_own_doing = self.descent.has_begun();
        if !is_own_doing
            && self.baseline.has_dropped()
            && self.probes.may_join(control.unix_time(), &self.baseline)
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
    pub(super) fn unspace(
        &mut self,
        reading: &Reading,
        old_time_scale: f64,
        control: &mut Control,
    ) {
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

    pub(super) fn back_off(&mut self, reading: &Reading, control: &mut Control) {
        let reason =
            if reading.is_mostly_cancelled { Reason::Cancellations } else { Reason::Overload };
        let used = self.window.min(reading.peak);
        (self.phase, self.quiet_rounds) = (Phase::Track, 0);
        // Refusals can come so fast that several cuts fall between two successes.
        let silence = (control.now() - self.last_success).as_secs_f64();
        let is_outage = self.last_success <= std::mem::replace(&mut self.last_cut, control.now())
            && (self.baseline.mean().is_none() || silence > self.baseline.time_scale());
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

    pub(super) fn probe(&mut self, cause: Cause, control: &mut Control) {
        let window = match self.phase {
            Phase::Probe(earlier) => earlier.window,
            _ => self.window,
        };
        let probe = Probe::new(
            cause,
            window,
            self.probes.trust(control.unix_time(), &self.baseline),
            &self.baseline,
        );
        self.phase = Phase::Probe(probe);
        self.set_window(probe.depth(&self.baseline), Reason::Probe, control);
    }

    pub(super) fn end_probe(&mut self, mut probe: Probe, reading: &Reading, control: &mut Control) {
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
        self.probes.ended(&probe, control.unix_time());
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

    pub(super) fn target(&self) -> f64 {
        self.target_at(self.window)
    }

    /// The share of `window` that should be queueing. An unsure baseline needs a margin.
    fn target_at(&self, window: f64) -> f64 {
        // A newcomer's baseline includes the queue of those before it, so it adds little of its own.
        let per_root = if self.probes.has_checked() { QUEUE_PER_ROOT } else { 0.0 };
        let share = QUEUE_SHARE.max(per_root / window.sqrt());
        share.max(BASELINE_MARGIN * self.baseline.error()).min(if window < TINY_WINDOW {
            TINY_QUEUE_SHARE
        } else {
            MAX_QUEUE_SHARE
        })
    }
}

/// The share of requests in flight that are queueing, when each waits `delay` unloaded RTTs.
fn queue_share(delay: f64) -> f64 {
    delay.max(0.0) / (1.0 + delay.max(0.0))
}
