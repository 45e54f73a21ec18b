//! What traffic and operators do to a warm-up's progress.
//!
//! Each is a value, so that a process can apply it at once and again later to the stored progress.

use std::time::Duration;

use super::{
    Health, Plan, Signal,
    health::Rest,
    progress::{LastUse, Progress},
    stage::DAY,
    window::whole,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Change {
    /// Units were offered to the router, wherever they went.
    Arrived(u64),
    /// Requests to the dedicated backend have ended.
    Sent {
        charged_at: Duration,
        units: u64,
        succeeded: u64,
    },
    /// Units that were charged will not be sent.
    Refund {
        charged_at: Duration,
        units: u64,
    },
    Signal(Signal, u64),
    Failing,
    Recovered,
    Pause(bool),
    StandStill,
    /// The pace finds the right stage if the plan has been replaced by the time this applies.
    SetStage {
        stage: usize,
        pace: f64,
    },
    Finish,
}

impl Change {
    /// Folds `other` into this change, if they are of one kind.
    pub(super) fn absorb(&mut self, other: Self) -> bool {
        match (self, other) {
            (Self::Arrived(total), Self::Arrived(more)) => *total = total.saturating_add(more),
            (Self::Signal(kind, total), Self::Signal(other, more)) if *kind == other => {
                *total = total.saturating_add(more);
            }
            (
                Self::Sent { charged_at, units, succeeded },
                Self::Sent { charged_at: at, units: more, succeeded: more_succeeded },
            ) if *charged_at == at => {
                *units = units.saturating_add(more);
                *succeeded = succeeded.saturating_add(more_succeeded);
            }
            (Self::Refund { charged_at, units }, Self::Refund { charged_at: at, units: more })
                if *charged_at == at =>
            {
                *units = units.saturating_add(more);
            }
            _ => return false,
        }
        true
    }

    /// Whether applying it twice could let more traffic through than applying it once.
    pub(super) fn is_credit(self) -> bool {
        matches!(self, Self::Refund { .. } | Self::Sent { .. })
    }

    /// Whether other processes, or the next one, should learn of it without delay.
    pub(super) fn is_urgent(self) -> bool {
        !matches!(self, Self::Arrived(_) | Self::Sent { .. } | Self::Refund { .. })
    }
}

impl Progress {
    #[inline(always)]
    pub(super) fn apply(&mut self, change: Change, plan: &Plan, health: &Health) {
        match change {
            Change::Arrived(units) => self.note_arrivals(units),
            Change::Sent { charged_at, units, succeeded } => {
                for window in &mut self.windows {
                    self.met |= succeeded > 0 && window.succeed(succeeded, charged_at);
                }
                self.signals.sent = self.signals.sent.saturating_add(units);
                (self.last_use, self.dormant) =
                    (LastUse { at: self.now, stage: self.stage }, false);
            }
            Change::Refund { charged_at, units } => {
                self.windows
                    .iter_mut()
                    .for_each(|window| window.refund(units, charged_at, self.now));
            }
            // With no cap left there is no warm-up to protect.
            Change::Signal(..) | Change::Failing if self.windows.is_empty() => {}
            Change::Signal(signal, count) => self.note_signal(signal, count, plan, health),
            Change::Failing => self.note_failing(plan, health),
            Change::Recovered => drop(self.rest.take_if(|rest| rest.until <= self.now)),
            Change::Pause(paused) => self.paused = paused,
            Change::StandStill => self.dormant = true,
            Change::SetStage { stage, pace } => {
                self.jump_to(plan.stage_matching(pace, stage), plan)
            }
            Change::Finish => self.jump_to(plan.stages().len(), plan),
        }
    }

    fn note_arrivals(&mut self, units: u64) {
        self.windows.iter_mut().for_each(|window| window.note_arrivals(units));
        if self.now >= self.active_day_ends && !self.paused {
            self.active_day_ends += whole(self.now - self.active_day_ends, DAY).1 + DAY;
            self.active_days = self.active_days.saturating_add(1);
        }
    }

    fn note_failing(&mut self, plan: &Plan, health: &Health) {
        let mut since = self.rest.map_or(self.now, |rest| rest.since);
        let until = self.now + health.rest_after(self.now.saturating_sub(since));
        if self.now.saturating_sub(since) >= health.step_back_after {
            self.step_back(plan);
            since = self.now;
        }
        self.rest = Some(Rest { since, until });
    }

    fn note_signal(&mut self, signal: Signal, count: u64, plan: &Plan, health: &Health) {
        if !self.signals.add(signal, count, health) {
            return;
        }
        let since = *self.signals.bad_since.get_or_insert(self.now);
        if self.now.saturating_sub(since) >= health.step_back_after {
            self.step_back(plan);
            self.signals.bad_since = Some(self.now);
        } else {
            // Probes can't see bounces, so the stage is held by having to be earned again.
            self.enter(self.stage, plan);
        }
        self.note_failing(plan, health);
    }

    fn step_back(&mut self, plan: &Plan) {
        self.jump_to(self.stage.min(plan.stages().len() - 1).saturating_sub(1), plan);
    }
}
