//! When to probe.
//!
//! Clients of one backend must dip together, or each takes the others' queue for the baseline.
//! So probes fall on multiples of a period of wall time, and the period is a power of two, on
//! which clients agree. Those whose clocks disagree join the dips that they notice.

use std::time::Duration;

use super::{
    baseline::Baseline,
    probe::{Cause, Finding, Probe, Trust},
};

/// The period is from this many RTTs to twice as many, and a dip lasts for this part of it.
const PERIOD_IN_RTTS: f64 = 128.0;
const LENGTH_PER_PERIOD: f64 = 1.0 / 40.0;

/// A client that doubts its baseline probes this many times a period.
const DOUBTFUL_PROBES: u64 = 4;

/// After a good probe, a client joins no other for this part of a period. If that probe was with
/// its neighbours, it also trusts it over its own next one, for which they may not dip.
const REST: f64 = 0.6;

/// A baseline is settled after this many agreeing probes. Even then, every so many go deep.
const SETTLED: u32 = 2;
const AUDIT_EVERY: u64 = 4;

/// With no backlog to be seen, the first probe comes after this many rounds at the limit.
const FIRST_PROBE_ROUNDS: u32 = 32;

#[derive(Clone, Debug, Default)]
pub(super) struct Schedule {
    checked_at: Duration,
    last_good_probe: Option<(Duration, Cause)>,
    /// Whether the latest probe agreed with the baseline, and nothing has spoken against it since.
    is_confirmed: bool,
    /// How many scheduled probes in a row have agreed with it.
    agreements: u32,
    /// The latest rounds in a row in which the limit held requests back.
    full_rounds: u32,
    saw_backlog: bool,
}

impl Schedule {
    pub(super) fn note_round(&mut self, was_full: bool, saw_backlog: bool) {
        self.full_rounds = if was_full { self.full_rounds.saturating_add(1) } else { 0 };
        self.saw_backlog |= saw_backlog;
    }

    /// Whether a probe has ever agreed with the baseline.
    pub(super) fn has_checked(&self) -> bool {
        self.last_good_probe.is_some()
    }

    pub(super) fn doubt(&mut self) {
        self.is_confirmed = false;
    }

    pub(super) fn due(&mut self, wall_time: Duration, baseline: &Baseline) -> Option<Cause> {
        let step = period(baseline) / DOUBTFUL_PROBES as f64;
        let index = |time: Duration| (time.as_secs_f64() / step) as u64;
        let (before, now) =
            (index(std::mem::replace(&mut self.checked_at, wall_time)), index(wall_time));
        // A client that the limit doesn't hold back has no use for a better baseline.
        let is_needed = self.saw_backlog && self.full_rounds >= 2
            || !self.is_confirmed && self.full_rounds >= FIRST_PROBE_ROUNDS;
        if before == now || !is_needed {
            None
        } else if before / DOUBTFUL_PROBES != now / DOUBTFUL_PROBES {
            let has_joined =
                self.last_good_probe.is_some_and(|(_, cause)| cause == Cause::Neighbour);
            let is_fresh = has_joined && !self.may_join(wall_time, baseline);
            Some(if is_fresh { Cause::Doubt } else { Cause::Schedule })
        } else {
            (!self.is_confirmed).then_some(Cause::Doubt)
        }
    }

    pub(super) fn may_join(&self, wall_time: Duration, baseline: &Baseline) -> bool {
        let rested =
            |(last, _)| wall_time.saturating_sub(last).as_secs_f64() >= REST * period(baseline);
        self.last_good_probe.is_none_or(rested)
    }

    pub(super) fn trust(&self, wall_time: Duration, baseline: &Baseline) -> Trust {
        let index = (wall_time.as_secs_f64() / period(baseline)) as u64;
        let was_settled = self.agreements >= SETTLED;
        Trust { is_audit_time: index.is_multiple_of(AUDIT_EVERY), was_settled }
    }

    pub(super) fn ended(&mut self, probe: &Probe, wall_time: Duration) {
        self.saw_backlog = false;
        match probe.finding {
            Finding::Unsure => {}
            Finding::Same => {
                self.is_confirmed |= probe.cause == Cause::Schedule;
                self.agreements += u32::from(probe.cause == Cause::Schedule);
                self.last_good_probe = Some((wall_time, probe.cause));
            }
            Finding::Lower | Finding::Higher => (self.is_confirmed, self.agreements) = (false, 0),
        }
    }

    pub(super) fn length_in_rtts(baseline: &Baseline) -> f64 {
        LENGTH_PER_PERIOD * period(baseline) / baseline.turnover()
    }
}

/// In seconds.
fn period(baseline: &Baseline) -> f64 {
    // Clearing the mantissa rounds down to a power of two, far faster than a logarithm.
    const MANTISSA: u64 = (1 << 52) - 1;
    f64::from_bits((2.0 * PERIOD_IN_RTTS * baseline.turnover()).to_bits() & !MANTISSA)
}
