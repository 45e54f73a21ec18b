//! A plan: its stages, and the rules for moving between them.

use std::{sync::Arc, time::Duration};

use super::stage::{Allowance, Cap, DAY, Stage};
use crate::{InvalidSetting, error::require};

const MAX_STAGES: usize = 10_000;
pub(crate) const DEFAULT_MIN_SUCCESSES: u64 = 100;

/// What moves a plan to its next stage, once the minimum length has passed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Advance {
    /// Successful sends have used 90% of one of the stage's caps, in one window. For a stage with
    /// a percentage, [`Plan::min_successes`] successes are enough too.
    #[default]
    Volume,
    /// Time alone.
    Calendar,
}

/// Which spans of time a cap holds for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Windows {
    /// Back-to-back windows, counted from the start of the plan. A span that straddles two of
    /// them can see up to twice the cap.
    #[default]
    Fixed,
    /// Every span of the window's length. Steady traffic then fills about 98% of the cap.
    Sliding,
}

/// What happens after the last stage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// All traffic goes to the dedicated backend.
    #[default]
    AllDedicated,
    /// The last stage's caps and percentage stay.
    KeepLastCap,
}

/// The stages of a warm-up. Cheap to clone.
///
/// The default has 14: 1,000 a day and 200 an hour at first, and then 1.5 times more in each.
/// Stages are numbered from 0. One with no percentage ends at a boundary of its longest window.
///
/// ```
/// use tower_sluice::warmup::{Ending, Plan, Stage};
///
/// let plan = Plan::exponential(Stage::per_day(500), 2.0, 8)?.ending(Ending::KeepLastCap);
/// assert_eq!(plan.stages()[7], Stage::per_day(64_000));
/// # Ok::<(), tower_sluice::InvalidSetting>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Plan {
    stages: Arc<[Stage]>,
    pub(crate) min_stage_length: Duration,
    pub(crate) min_successes: u64,
    pub(crate) advance: Advance,
    pub(crate) windows: Windows,
    pub(crate) ending: Ending,
    pub(crate) first_stage: usize,
    pub(crate) idle_spell: Duration,
    pub(crate) idle_stages: usize,
    pub(crate) revision: u64,
}

impl Plan {
    /// A plan of 1 to 10,000 stages.
    ///
    /// # Errors
    ///
    /// There are too few or too many stages, or a cap or a percentage is out of range.
    pub fn new(stages: impl IntoIterator<Item = Stage>) -> Result<Self, InvalidSetting> {
        let plan = Self::unchecked(stages.into_iter().take(MAX_STAGES + 1));
        check_count(plan.stages.len())?;
        for (index, stage) in plan.stages.iter().enumerate() {
            stage.validate(format_args!("stages[{index}]"))?;
        }
        Ok(plan)
    }

    /// A plan of `stages` stages, each with `factor` times the caps and percentage of the one before.
    ///
    /// # Errors
    ///
    /// `factor` is below 1, or [`new`](Self::new) refuses the stages.
    pub fn exponential(first: Stage, factor: f64, stages: usize) -> Result<Self, InvalidSetting> {
        require(factor >= 1.0 && factor.is_finite(), "factor", factor, "1 or more, and finite")?;
        check_count(stages)?;
        Self::new((0..stages).map(|index| first.scaled(factor.powi(index as i32))))
    }

    pub(crate) fn unchecked(stages: impl IntoIterator<Item = Stage>) -> Self {
        Self {
            stages: stages.into_iter().collect(),
            min_stage_length: DAY,
            min_successes: DEFAULT_MIN_SUCCESSES,
            advance: Advance::default(),
            windows: Windows::default(),
            ending: Ending::default(),
            first_stage: 0,
            idle_spell: 30 * DAY,
            idle_stages: 1,
            revision: 0,
        }
    }

    /// How long each stage lasts at least. Default: a day, whatever the windows.
    pub fn min_stage_length(self, min_stage_length: Duration) -> Self {
        Self { min_stage_length, ..self }
    }

    /// How many requests must succeed in a stage with a percentage before it can end. They are counted
    /// afresh after a rest. Default: 100.
    pub fn min_successes(self, min_successes: u64) -> Self {
        Self { min_successes, ..self }
    }

    /// What moves the plan on. Default: volume.
    pub fn advance(self, advance: Advance) -> Self {
        Self { advance, ..self }
    }

    /// Which spans the caps hold for. Default: fixed windows.
    pub fn windows(self, windows: Windows) -> Self {
        Self { windows, ..self }
    }

    /// What follows the last stage. Default: all traffic goes dedicated.
    pub fn ending(self, ending: Ending) -> Self {
        Self { ending, ..self }
    }

    /// The stage at which a new warm-up starts. Stored progress takes precedence. Default: 0.
    pub fn start_at(self, stage: usize) -> Self {
        Self { first_stage: stage, ..self }
    }

    /// Steps back by `stages` for each `idle_spell` in which nothing was sent to the dedicated backend,
    /// even after the plan has ended. Zero stages turn that off. Default: 1 stage per 30 days.
    pub fn step_back_when_idle(self, idle_spell: Duration, stages: usize) -> Self {
        Self { idle_spell, idle_stages: stages, ..self }
    }

    /// Numbers this version of the plan. Where stored progress was made under another, the higher
    /// revision wins. Default: 0.
    pub fn revision(self, revision: u64) -> Self {
        Self { revision, ..self }
    }

    /// The stages.
    pub fn stages(&self) -> &[Stage] {
        &self.stages
    }

    /// Whether a running warm-up would behave the same under both plans.
    pub(crate) fn has_same_rules(&self, other: &Self) -> bool {
        *self == Self { first_stage: self.first_stage, revision: self.revision, ..other.clone() }
    }

    pub(crate) fn validate(&self) -> Result<(), InvalidSetting> {
        self.check_stage("start_at", self.first_stage)?;
        require(self.min_successes >= 1, "min_successes", self.min_successes, "at least 1")?;
        require(!self.idle_spell.is_zero(), "idle_spell", self.idle_spell, "longer than 0")
    }

    pub(crate) fn check_stage(&self, setting: &str, stage: usize) -> Result<(), InvalidSetting> {
        let last = self.stages.len() - 1;
        require(stage <= last, setting, stage, format_args!("a stage from 0 to {last}"))
    }

    /// The limits in force at `stage`, which is past the last one when the plan has ended.
    pub(crate) fn in_force(&self, stage: usize) -> Option<&Stage> {
        let kept = self.stages.last().filter(|_| self.ending == Ending::KeepLastCap);
        self.stages.get(stage).or(kept)
    }

    pub(crate) fn caps(&self, stage: usize) -> &[Cap] {
        self.in_force(stage).map_or(&[], Stage::caps)
    }

    pub(crate) fn percent(&self, stage: usize) -> Option<f64> {
        self.in_force(stage)?.as_percent()
    }

    /// `None` when the plan has ended.
    pub(crate) fn min_length(&self, stage: usize) -> Option<Duration> {
        Some(self.stages.get(stage)?.min_length.unwrap_or(self.min_stage_length))
    }

    /// The stage that best matches one that had the number `stage`, and `allowance`, in some plan.
    pub(crate) fn stage_matching(&self, allowance: Allowance, stage: usize) -> usize {
        if self.stages.get(stage).is_some_and(|same| same.allowance() == allowance) {
            return stage;
        }
        let is_within = |other: &&Stage| other.allowance().is_within(allowance);
        self.stages.iter().take_while(is_within).count().saturating_sub(1)
    }
}

fn check_count(stages: usize) -> Result<(), InvalidSetting> {
    let allowed = format_args!("from 1 to {MAX_STAGES} in number");
    require((1..=MAX_STAGES).contains(&stages), "stages", stages, allowed)
}
