//! Where a warm-up stands, and how time moves it. Times count from the Unix epoch.
//!
//! This is all that a store keeps. What traffic and operators do to it is in `change`.

use std::time::Duration;

use super::{
    campaigns::Campaigns,
    comparison::Evidence,
    health::{Rest, Setbacks, Signals},
    plan::{Advance, Plan, Windows},
    stage::{Allowance, Cap, DAY, HOUR},
    window::{Window, whole},
};

/// Evidence that nothing has added to for this long is dropped. It outlasts a daily campaign's gap.
const EVIDENCE_LIFE: Duration = DAY.saturating_mul(2);

/// The latest time at which the dedicated backend was in use, from which idle spells count.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LastUse {
    pub(crate) at: Duration,
    pub(crate) stage: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Progress {
    pub(crate) started_at: Duration,
    /// The time up to which everything else has been brought.
    pub(crate) now: Duration,
    /// The number of stages, once the plan has ended.
    pub(crate) stage: usize,
    pub(crate) stage_since: Duration,
    /// Whether the stage has had the volume, or the successes, that it needs.
    pub(crate) met: bool,
    /// The stage's percentage of the requests, if it has one, and how many of those have succeeded.
    pub(crate) percent: Option<f64>,
    pub(crate) successes: u64,
    /// Shortest first, and none if nothing is capped.
    pub(crate) windows: Vec<Window>,
    pub(crate) paused: bool,
    pub(crate) rest: Option<Rest>,
    pub(crate) signals: Signals,
    /// How dedicated compares with shared, and when that was last added to.
    pub(crate) evidence: Option<Box<(Evidence, Duration)>>,
    pub(crate) setbacks: Setbacks,
    pub(crate) rolled_back: bool,
    pub(crate) campaigns: Campaigns,
    pub(crate) last_use: LastUse,
    /// The stage is held until the next send: it stepped back for being idle, or it is a key's or a
    /// member's and the whole layer was paused.
    pub(crate) dormant: bool,
    /// The days of this stage that had traffic, and when the latest of them ends.
    pub(crate) active_days: u32,
    pub(crate) active_day_ends: Duration,
}

impl Progress {
    pub(crate) fn new(plan: &Plan, now: Duration) -> Self {
        let mut progress = Self {
            started_at: now,
            now,
            stage: 0,
            stage_since: now,
            met: false,
            percent: None,
            successes: 0,
            windows: Vec::new(),
            paused: false,
            rest: None,
            signals: Signals::default(),
            evidence: None,
            setbacks: Setbacks::default(),
            rolled_back: false,
            campaigns: Campaigns::default(),
            last_use: LastUse { at: now, stage: plan.first_stage },
            dormant: false,
            active_days: 0,
            active_day_ends: now,
        };
        progress.enter(plan.first_stage, plan);
        progress
    }

    /// Moves to `now`. An earlier time changes nothing, so a clock that steps back earns nothing.
    pub(crate) fn advance_to(&mut self, now: Duration, plan: &Plan) {
        if now <= self.now {
            return;
        }
        self.evidence.take_if(|evidence| now.saturating_sub(evidence.1) > EVIDENCE_LIFE);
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
            // A stage with a percentage can end in the middle of its windows, which then go on.
            let ends_with_its_windows = self.percent.is_none();
            self.enter(self.stage + 1, plan);
            self.signals.start_next_stage();
            self.evidence.iter_mut().for_each(|evidence| evidence.0.start_next_stage());
            if self.stage > self.setbacks.stage as usize {
                self.setbacks = Setbacks::default();
            }
            for window in self.windows.iter_mut().filter(|_| ends_with_its_windows) {
                (window.start, window.used) = (boundary, 0);
            }
        }
        self.pass_time(now);
    }

    /// When the next stage starts, unless something has to happen first.
    pub(crate) fn next_stage_at(&self, plan: &Plan) -> Option<Duration> {
        if self.is_held() || self.is_doubtful() || (plan.advance == Advance::Volume && !self.met) {
            return None;
        }
        let earliest = self.stage_since.checked_add(plan.min_length(self.stage)?)?;
        if self.percent.is_some() {
            return Some(earliest.max(self.now));
        }
        let longest = self.windows.last()?;
        let missing = earliest.saturating_sub(longest.end());
        let (_, span) = whole(missing, longest.cap.window);
        let extra = if span < missing { longest.cap.window } else { Duration::ZERO };
        longest.end().checked_add(span)?.checked_add(extra)
    }

    /// When a charge stops belonging to the windows and slices of the present.
    pub(crate) fn next_boundary(&self) -> Duration {
        self.windows
            .iter()
            .map(|window| window.next_boundary(self.now))
            .min()
            .unwrap_or(Duration::MAX)
    }

    /// How many more units the caps allow.
    #[inline]
    pub(crate) fn remaining(&self) -> u64 {
        self.windows.iter().map(Window::remaining).min().unwrap_or(u64::MAX)
    }

    #[inline]
    pub(crate) fn charge(&mut self, units: u64) {
        self.windows.iter_mut().for_each(|window| window.charge(units));
    }

    /// Whether nothing may be sent now, whatever the caps say.
    #[inline]
    pub(crate) fn is_stopped(&self) -> bool {
        self.paused || self.rolled_back || self.is_resting()
    }

    /// Whether the backend is unhealthy, and it is too early to probe it.
    #[inline]
    pub(crate) fn is_resting(&self) -> bool {
        self.rest.is_some_and(|rest| self.now < rest.until)
    }

    /// Whether the plan has ended, and has left no cap and no percentage.
    #[inline]
    pub(crate) fn is_unlimited(&self) -> bool {
        self.windows.is_empty() && self.percent.is_none()
    }

    pub(crate) fn is_doubtful(&self) -> bool {
        self.evidence.as_ref().is_some_and(|evidence| evidence.0.is_doubtful())
    }

    /// Whether nothing was ever sent, charged or ordered, so that forgetting it loses nothing.
    pub(crate) fn is_blank(&self, plan: &Plan) -> bool {
        self.last_use == LastUse { at: self.started_at, stage: plan.first_stage }
            && self.signals == Signals::default()
            && self.windows.iter().all(|window| window.counted() == 0)
            && !(self.met || self.paused || self.rolled_back || self.rest.is_some())
    }

    pub(crate) fn shortest_window(&self) -> Duration {
        self.windows.first().map_or(HOUR, |window| window.cap.window)
    }

    /// Carries on under `plan`, after a plan that had `old_stages` stages.
    pub(crate) fn adopt(&mut self, plan: &Plan, old_stages: usize) {
        let caps: Vec<Cap> = self.windows.iter().map(|window| window.cap).collect();
        let stage = if self.stage >= old_stages {
            plan.stages().len()
        } else {
            plan.stage_matching(Allowance::new(self.percent, &caps), self.stage)
        };
        let is_sliding = plan.windows == Windows::Sliding;
        let same_kind = self.windows.iter().all(|window| window.slices.is_some() == is_sliding);
        if plan.caps(stage) != caps || plan.percent(stage) != self.percent || !same_kind {
            self.enter(stage, plan);
        }
        if stage != self.stage || old_stages != plan.stages().len() {
            self.last_use.stage = stage;
        }
        self.stage = stage;
        self.last_use.stage = self.last_use.stage.min(stage);
    }

    /// Goes to `stage` out of turn. What the current windows have used still counts.
    pub(crate) fn jump_to(&mut self, stage: usize, plan: &Plan) {
        self.enter(stage.min(plan.stages().len()), plan);
        self.last_use = LastUse { at: self.now, stage: self.stage };
        self.evidence = None;
    }

    /// Makes the stage start over, with its volume and its length still to earn.
    pub(crate) fn enter(&mut self, stage: usize, plan: &Plan) {
        let window = |&cap: &Cap| Window::after(&self.windows, cap, plan.windows, self.now);
        self.windows = plan.caps(stage).iter().map(window).collect();
        (self.stage, self.stage_since, self.met) = (stage, self.now, false);
        (self.active_days, self.active_day_ends) = (0, self.now);
        (self.percent, self.successes) = (plan.percent(stage), 0);
        if self.is_unlimited() {
            (self.rest, self.evidence) = (None, None);
        }
    }

    fn is_held(&self) -> bool {
        self.paused || self.rolled_back || self.dormant || self.rest.is_some()
    }

    fn pass_time(&mut self, to: Duration) {
        let to = to.max(self.now);
        // A hold doesn't count toward the stage's length. With no percentage, that goes by whole windows.
        if self.is_held() {
            let held = match self.windows.last().filter(|_| self.percent.is_none()) {
                Some(longest) => whole(to.saturating_sub(longest.start), longest.cap.window).1,
                None => to - self.now,
            };
            self.stage_since = (self.stage_since + held).min(to);
        }
        if let Some(shortest) = self.windows.first() {
            self.campaigns.pass_time(to, shortest.cap);
        }
        self.windows.iter_mut().for_each(|window| window.pass_time(self.now, to));
        self.now = to;
    }
}
