//! What traffic and operators do to a warm-up's progress.
//!
//! Each is a value, so that a process can apply it at once and again later to the stored progress.

use std::time::Duration;

use super::{
    comparison::Evidence,
    health::{Health, Rest, Setbacks, Signal},
    plan::Plan,
    progress::{LastUse, Progress},
    stage::{Allowance, DAY},
    window::whole,
};

const EVIDENCE_GOES_STALE: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Change {
    /// Units were offered to the router, wherever they went.
    Arrived(u64),
    /// Requests to the dedicated backend have ended.
    Sent {
        charged_at: Duration,
        units: u64,
        succeeded: u64,
        /// In requests, where the other two are in units.
        successes: u64,
    },
    /// Units that were charged will not be sent.
    Refund {
        charged_at: Duration,
        units: u64,
    },
    Signal(Signal, u64),
    /// Outcomes of both backends, from the same moments.
    Compared(Evidence),
    Failing,
    Recovered,
    Pause(bool),
    /// Holds the stage until the backend is in use again, or ends that hold.
    Dormant(bool),
    /// The allowance finds the right stage if the plan has been replaced by the time this applies.
    SetStage {
        stage: usize,
        allowance: Allowance,
    },
    Finish,
    /// Starts the plan again, if it was rolled back.
    Restart,
}

impl Change {
    /// Folds `other` into this change, if they are of one kind.
    pub(crate) fn absorb(&mut self, other: Self) -> bool {
        match (self, other) {
            (Self::Arrived(total), Self::Arrived(more)) => *total = total.saturating_add(more),
            (Self::Signal(kind, total), Self::Signal(other, more)) if *kind == other => {
                *total = total.saturating_add(more);
            }
            (
                Self::Sent { charged_at, units, succeeded, successes },
                Self::Sent {
                    charged_at: at,
                    units: more,
                    succeeded: more_succeeded,
                    successes: more_successes,
                },
            ) if *charged_at == at => {
                *units = units.saturating_add(more);
                *succeeded = succeeded.saturating_add(more_succeeded);
                *successes = successes.saturating_add(more_successes);
            }
            (Self::Compared(total), Self::Compared(more)) => total.add(&more),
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
    pub(crate) fn is_credit(self) -> bool {
        matches!(self, Self::Refund { .. } | Self::Sent { .. })
    }

    /// Whether other processes, or the next one, should learn of it without delay.
    pub(crate) fn is_urgent(self) -> bool {
        !self.is_credit() && !matches!(self, Self::Arrived(_) | Self::Compared(_))
    }

    /// Whether an operator gave it.
    pub(crate) fn is_command(self) -> bool {
        matches!(self, Self::Pause(_) | Self::SetStage { .. } | Self::Finish | Self::Restart)
    }
}

impl Progress {
    #[inline(always)]
    pub(crate) fn apply(&mut self, change: Change, plan: &Plan, health: &Health) {
        match change {
            Change::Arrived(units) => self.note_arrivals(units, health),
            Change::Sent { charged_at, units, succeeded, successes } => {
                for window in &mut self.windows {
                    self.met |= succeeded > 0 && window.succeed(succeeded, charged_at);
                }
                if self.percent.is_some() {
                    self.successes = self.successes.saturating_add(successes);
                    self.met |= self.successes >= plan.min_successes;
                }
                // If shared gets no traffic any more, no evidence can come that would end a doubt.
                if let Some((evidence, updated_at)) = self.evidence.as_deref_mut()
                    && self.now > *updated_at + EVIDENCE_GOES_STALE
                {
                    evidence.fade(successes);
                }
                self.signals.sent = self.signals.sent.saturating_add(units);
                self.last_use = LastUse { at: self.now, stage: self.stage };
            }
            Change::Refund { charged_at, units } => {
                self.windows
                    .iter_mut()
                    .for_each(|window| window.refund(units, charged_at, self.now));
            }
            Change::Signal(..) | Change::Failing | Change::Compared(_)
                if !self.is_watched(health) => {}
            Change::Signal(signal, count) => self.note_signal(signal, count, plan, health),
            Change::Compared(evidence) => self.note_evidence(&evidence, plan, health),
            Change::Failing => self.note_failing(plan, health),
            Change::Recovered => self.note_recovery(plan),
            Change::Pause(paused) => self.paused = paused,
            Change::Dormant(dormant) => self.dormant = dormant,
            Change::SetStage { stage, allowance } => {
                self.jump_to(plan.stage_matching(allowance, stage), plan)
            }
            Change::Finish => self.jump_to(plan.stages().len(), plan),
            Change::Restart if self.rolled_back => {
                (self.rolled_back, self.setbacks) = (false, Setbacks::default());
                (self.rest, self.signals) = Default::default();
                self.jump_to(plan.first_stage, plan);
            }
            Change::Restart => {}
        }
    }

    fn is_watched(&self, health: &Health) -> bool {
        !self.rolled_back && (!self.is_unlimited() || health.watches_after_end)
    }

    fn note_arrivals(&mut self, units: u64, health: &Health) {
        self.windows.iter_mut().for_each(|window| window.note_arrivals(units));
        if let Some(shortest) = self.windows.first() {
            self.campaigns.note_arrivals(units, self.now, shortest.cap);
        }
        if self.now >= self.active_day_ends && !self.paused {
            self.active_day_ends += whole(self.now - self.active_day_ends, DAY).1 + DAY;
            self.active_days = self.active_days.saturating_add(1);
        }
        // Stored doubt must not hold a warm-up that no longer compares.
        if !health.judges_against_shared {
            self.evidence = None;
        }
    }

    fn note_evidence(&mut self, more: &Evidence, plan: &Plan, health: &Health) {
        // What comes in during a rest is about the trouble that began it. And where shared gets
        // nothing, no later evidence could end a doubt.
        if self.is_resting() || self.is_unlimited() || self.percent == Some(100.0) {
            return;
        }
        let (evidence, updated_at) = &mut **self.evidence.get_or_insert_default();
        evidence.add(more);
        *updated_at = self.now;
        if evidence.is_damning() {
            self.start_rest(health);
            self.step_back(plan);
        }
    }

    fn note_failing(&mut self, plan: &Plan, health: &Health) {
        let mut rest = self.start_rest(health);
        if self.now.saturating_sub(rest.since) >= health.step_back_after {
            self.step_back(plan);
            rest.since = self.now;
            self.rest = Some(rest);
        }
    }

    fn start_rest(&mut self, health: &Health) -> Rest {
        // Each process of a fleet reports the same trouble, which is one setback.
        if let Some(limit) = health.roll_back_after.filter(|_| !self.is_resting()) {
            self.setbacks.count = self.setbacks.count.saturating_add(1);
            self.setbacks.stage = self.setbacks.stage.max(self.stage as u32);
            self.rolled_back = self.setbacks.count >= limit;
        }
        if self.percent.is_some() {
            (self.successes, self.met) = (0, false);
        }
        let since = self.rest.map_or(self.now, |rest| rest.since);
        let until = self.now + health.rest_after(self.now.saturating_sub(since));
        *self.rest.insert(Rest { since, until })
    }

    fn note_recovery(&mut self, plan: &Plan) {
        let has_recovered = self.rest.take_if(|rest| rest.until <= self.now).is_some();
        // After the end there is no further stage to get past.
        if has_recovered && self.stage >= plan.stages().len() && !self.rolled_back {
            self.setbacks = Setbacks::default();
        }
    }

    fn note_signal(&mut self, signal: Signal, count: u64, plan: &Plan, health: &Health) {
        if !self.signals.add(signal, count, health) {
            return;
        }
        // After the end no next stage comes to forget old trouble, so time does.
        let is_old =
            |since: &mut Duration| self.now.saturating_sub(*since) / 2 > health.step_back_after;
        if self.is_unlimited() {
            self.signals.bad_since.take_if(is_old);
        }
        let since = *self.signals.bad_since.get_or_insert(self.now);
        if self.now.saturating_sub(since) >= health.step_back_after {
            self.step_back(plan);
            self.signals.bad_since = Some(self.now);
        } else if !self.is_unlimited() {
            // Probes can't see bounces, so the stage is held by having to be earned again.
            self.enter(self.stage, plan);
        }
        self.note_failing(plan, health);
    }

    fn step_back(&mut self, plan: &Plan) {
        // Under `KeepLastCap`, the end allows what the last stage does.
        let stage =
            if self.is_unlimited() { self.stage } else { self.stage.min(plan.stages().len() - 1) };
        self.jump_to(stage.saturating_sub(1), plan);
    }
}
