//! Where a warm-up stands, and how time moves it. Times count from the Unix epoch.
//!
//! This is all that a store keeps. What traffic and operators do to it is in `change`.

use std::time::Duration;

use super::{
    Advance, Cap, Plan, Windows,
    health::{Rest, Signals},
    window::{Window, whole},
};

/// The latest time at which the dedicated backend was in use, from which idle spells count.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct LastUse {
    pub(super) at: Duration,
    pub(super) stage: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Progress {
    pub(super) started_at: Duration,
    /// The time up to which everything else has been brought.
    pub(super) now: Duration,
    /// The number of stages, once the plan has ended.
    pub(super) stage: usize,
    pub(super) stage_since: Duration,
    pub(super) met: bool,
    /// Shortest first, and none if nothing is capped.
    pub(super) windows: Vec<Window>,
    pub(super) paused: bool,
    pub(super) rest: Option<Rest>,
    pub(super) signals: Signals,
    pub(super) last_use: LastUse,
    /// The stage is held until the next send: it stepped back for being idle, or it is a key's and
    /// the whole layer was paused.
    pub(super) dormant: bool,
    /// The days of this stage that had traffic, and when the latest of them ends.
    pub(super) active_days: u32,
    pub(super) active_day_ends: Duration,
}

impl Progress {
    pub(super) fn new(plan: &Plan, now: Duration) -> Self {
        let mut progress = Self {
            started_at: now,
            now,
            stage: 0,
            stage_since: now,
            met: false,
            windows: Vec::new(),
            paused: false,
            rest: None,
            signals: Signals::default(),
            last_use: LastUse { at: now, stage: plan.first_stage },
            dormant: false,
            active_days: 0,
            active_day_ends: now,
        };
        progress.enter(plan.first_stage, plan);
        progress
    }

    /// Moves to `now`. An earlier time changes nothing, so a clock that steps back earns nothing.
    pub(super) fn advance_to(&mut self, now: Duration, plan: &Plan) {
        if now <= self.now {
            return;
        }
        let (idle_spells, idle_span) = whole(now.saturating_sub(self.last_use.at), plan.idle_spell);
        if idle_spells > 0 && plan.idle_stages > 0 {
            self.pass_time(self.last_use.at + idle_span);
            let stages =
                plan.idle_stages.saturating_mul(idle_spells.try_into().unwrap_or(usize::MAX));
            self.jump_to(self.last_use.stage.saturating_sub(stages).min(self.stage), plan);
            self.dormant = true;
        }
        while let Some(boundary) = self.next_stage_at(plan).filter(|&boundary| boundary <= now) {
            self.pass_time(boundary);
            self.enter(self.stage + 1, plan);
            self.signals.start_next_stage();
            for window in &mut self.windows {
                (window.start, window.used) = (boundary, 0);
            }
        }
        self.pass_time(now);
    }

    /// When the next stage starts, unless something has to happen first.
    pub(super) fn next_stage_at(&self, plan: &Plan) -> Option<Duration> {
        if self.is_held() || (plan.advance == Advance::Volume && !self.met) {
            return None;
        }
        let longest = self.windows.last()?;
        let earliest = self.stage_since.checked_add(plan.min_length(self.stage)?)?;
        let missing = earliest.saturating_sub(longest.end());
        let (_, span) = whole(missing, longest.cap.window);
        let extra = if span < missing { longest.cap.window } else { Duration::ZERO };
        longest.end().checked_add(span)?.checked_add(extra)
    }

    /// When a charge stops belonging to the windows and slices of the present.
    pub(super) fn next_boundary(&self) -> Duration {
        self.windows
            .iter()
            .map(|window| window.next_boundary(self.now))
            .min()
            .unwrap_or(Duration::MAX)
    }

    /// How many more units the caps allow.
    #[inline]
    pub(super) fn remaining(&self) -> u64 {
        self.windows.iter().map(Window::remaining).min().unwrap_or(u64::MAX)
    }

    #[inline]
    pub(super) fn charge(&mut self, units: u64) {
        self.windows.iter_mut().for_each(|window| window.charge(units));
    }

    /// Whether nothing may be sent now, whatever the caps say.
    #[inline]
    pub(super) fn is_stopped(&self) -> bool {
        self.paused || self.rest.is_some_and(|rest| self.now < rest.until)
    }

    /// Carries on under `plan`, after a plan that had `old_stages` stages.
    pub(super) fn adopt(&mut self, plan: &Plan, old_stages: usize) {
        let caps: Vec<Cap> = self.windows.iter().map(|window| window.cap).collect();
        let stage = if self.stage >= old_stages {
            plan.stages().len()
        } else {
            plan.stage_matching(Cap::pace(&caps), self.stage)
        };
        let is_sliding = plan.windows == Windows::Sliding;
        let same_kind = self.windows.iter().all(|window| window.slices.is_some() == is_sliding);
        if plan.caps(stage) != caps || !same_kind {
            self.enter(stage, plan);
        }
        if stage != self.stage || old_stages != plan.stages().len() {
            self.last_use.stage = stage;
        }
        self.stage = stage;
        self.last_use.stage = self.last_use.stage.min(stage);
    }

    /// Goes to `stage` out of turn. What the current windows have used still counts.
    pub(super) fn jump_to(&mut self, stage: usize, plan: &Plan) {
        self.enter(stage.min(plan.stages().len()), plan);
        self.last_use = LastUse { at: self.now, stage: self.stage };
    }

    /// Makes the stage start over, with its volume and its length still to earn.
    pub(super) fn enter(&mut self, stage: usize, plan: &Plan) {
        let window = |&cap: &Cap| Window::after(&self.windows, cap, plan.windows, self.now);
        self.windows = plan.caps(stage).iter().map(window).collect();
        (self.stage, self.stage_since, self.met) = (stage, self.now, false);
        (self.active_days, self.active_day_ends) = (0, self.now);
        if self.windows.is_empty() {
            self.rest = None;
        }
    }

    fn is_held(&self) -> bool {
        self.paused || self.dormant || self.rest.is_some()
    }

    fn pass_time(&mut self, to: Duration) {
        let to = to.max(self.now);
        // A window that ends during a hold doesn't count toward the stage's length.
        if let Some(longest) = self.windows.last().filter(|_| self.is_held()) {
            self.stage_since += whole(to.saturating_sub(longest.start), longest.cap.window).1;
        }
        self.windows.iter_mut().for_each(|window| window.pass_time(self.now, to));
        self.now = to;
    }
}
