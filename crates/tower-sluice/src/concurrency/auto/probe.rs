//! Dips that show the backend unloaded: how deep they go, and what is believed of them.

use super::baseline::Baseline;

/// A dip goes to this share of what the backend seems to serve with no queue.
const DEPTH: f64 = 0.72;
/// A baseline that may include a long queue needs a dip that would drain one.
const DEEP: f64 = 0.3;
/// Each further dip of one probe goes to this share of the one before.
const DEEPER: f64 = 0.6;
const MAX_DIPS: u32 = 5;

/// A dip has reached the bottom if it is faster than the one before by less than this delay.
const BOTTOM: f64 = 0.03;

/// A probe that others may not have shared can raise the baseline only by more than this delay,
/// which their standing queue can't explain.
const BEYOND_ANY_QUEUE: f64 = 0.45;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cause {
    /// A time at which all clients probe.
    Schedule,
    /// A time at which those clients probe that doubt their baseline.
    Doubt,
    /// RTTs fell, as they do when another client of the backend dips.
    Neighbour,
    /// Failures go on despite cuts.
    Failures,
}

/// Where a probe found the unloaded RTT, compared with the baseline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Finding {
    Same,
    Lower,
    Higher,
    /// Higher, but perhaps only for the queue of others.
    Unsure,
}

/// How far the baseline is trusted when a probe begins.
#[derive(Clone, Copy, Debug)]
pub(super) struct Trust {
    /// It is one of the times at which all clients dip deeply, even those with a longer period.
    pub(super) is_audit_time: bool,
    /// It was right until now, so a large jump is more likely the path's doing than a crowd's.
    pub(super) was_settled: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Probe {
    trust: Trust,
    pub(super) cause: Cause,
    pub(super) finding: Finding,
    /// The window before the probe, and the level of its RTTs.
    pub(super) window: f64,
    pub(super) level_before: f64,
    dips: u32,
    previous_level: f64,
}

impl Probe {
    pub(super) fn new(cause: Cause, window: f64, trust: Trust, baseline: &Baseline) -> Self {
        let level = baseline.recent().min(baseline.latest());
        Self {
            trust,
            cause,
            finding: Finding::Same,
            window,
            level_before: baseline.recent(),
            dips: 1,
            previous_level: level,
        }
    }

    pub(super) fn depth(&self, baseline: &Baseline) -> f64 {
        let unqueued = self.window / (1.0 + baseline.delay_at(self.previous_level).max(0.0));
        match self.cause {
            Cause::Failures => DEPTH * unqueued,
            // One request at a time has no queue of its own making.
            _ if self.trust.is_audit_time || !self.trust.was_settled => {
                (DEEP * self.window).min(DEPTH * unqueued).max(self.window.min(1.0))
            }
            _ => (DEPTH * unqueued).max(self.window.min(1.0)),
        }
    }

    /// Whether the dip that has just ended was the first. Its failures may be left over from before,
    /// as when a rate limiter's tokens have yet to come back.
    pub(super) fn was_first(&mut self) -> bool {
        self.dips += 1;
        self.dips == 2
    }

    /// Takes in the dip that has just ended at `window`. Returns that of another, if one is needed.
    pub(super) fn go_on(&mut self, window: f64, baseline: &mut Baseline) -> Option<f64> {
        let (delay, _) = baseline.delay();
        let fall = baseline.delay_at(self.previous_level) - delay;
        let is_falling = fall > BOTTOM + 2.0 * baseline.latest_error();
        let is_believed = match self.cause {
            Cause::Schedule => {
                self.trust.was_settled || self.trust.is_audit_time || !baseline.is_clearly_too_low()
            }
            _ => self.trust.was_settled && delay > BEYOND_ANY_QUEUE,
        };
        let may_go_on = self.dips < MAX_DIPS;

        let goes_on = if baseline.is_clearly_too_high() {
            self.finding = Finding::Lower;
            baseline.learn();
            may_go_on
        } else if !baseline.is_clearly_too_low() {
            if is_believed || delay < 0.0 || baseline.error() > baseline.latest_error() {
                baseline.learn();
            }
            false
        } else if !is_believed {
            self.finding = Finding::Unsure;
            false
        } else if may_go_on && (self.dips == 1 || is_falling) {
            // A higher baseline lets more queue build, so it takes two dips that agree.
            true
        } else {
            self.finding = Finding::Higher;
            baseline.learn();
            false
        };
        (self.dips, self.previous_level) = (self.dips + 1, baseline.latest());
        goes_on.then(|| (DEEPER * window).max(window.min(1.0)))
    }
}
