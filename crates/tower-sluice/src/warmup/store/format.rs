//! A stored record. It is kept apart from the working types, so that they can change while it does
//! not. Times are nanoseconds, from the Unix epoch where they are instants.
//!
//! Version 2 adds fields that a reader must not ignore. A record that has none of them is written as
//! version 1, so that older releases can read it.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

use super::Record;
use crate::{
    clock::Stamp,
    warmup::model::{
        Advance, Campaigns, DEFAULT_MIN_SUCCESSES, Ending, Evidence, LastUse, Lull, Plan, Progress,
        Rest, SLICES, Setbacks, Signals, Slices, Stage, Window, Windows,
    },
};

const NEWEST_VERSION: u32 = 2;

/// No count can come near this, and sums of counts below it can't overflow.
const MAX_COUNT: u64 = 1 << 56;

#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(transparent)]
struct Nanos(u64);

/// The highest value stands for "never".
impl From<Duration> for Nanos {
    fn from(time: Duration) -> Self {
        Self(time.as_nanos().try_into().unwrap_or(u64::MAX))
    }
}

impl From<Nanos> for Duration {
    fn from(Nanos(nanos): Nanos) -> Self {
        if nanos == u64::MAX { Self::MAX } else { Self::from_nanos(nanos) }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct StoredPlan {
    revision: u64,
    stages: Vec<StoredStage>,
    min_stage_length: Nanos,
    by_calendar: bool,
    sliding: bool,
    keep_last_cap: bool,
    start_at: usize,
    idle_spell: Nanos,
    idle_step_back: u64,
    /// Version 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    min_successes: Option<u64>,
}

#[derive(Serialize, Deserialize)]
struct StoredStage {
    /// Each is a limit and its window.
    caps: Vec<(u64, Nanos)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    min_length: Option<Nanos>,
    /// Version 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    percent: Option<f64>,
}

impl StoredPlan {
    pub(super) fn of(plan: &Plan) -> Self {
        let stage = |stage: &Stage| StoredStage {
            caps: stage.caps().iter().map(|cap| (cap.limit, cap.window.into())).collect(),
            min_length: stage.min_length.map(Into::into),
            percent: stage.as_percent(),
        };
        Self {
            revision: plan.revision,
            stages: plan.stages().iter().map(stage).collect(),
            min_stage_length: plan.min_stage_length.into(),
            by_calendar: plan.advance == Advance::Calendar,
            sliding: plan.windows == Windows::Sliding,
            keep_last_cap: plan.ending == Ending::KeepLastCap,
            start_at: plan.first_stage,
            idle_spell: plan.idle_spell.into(),
            idle_step_back: plan.idle_stages as u64,
            min_successes: Some(plan.min_successes).filter(|&it| it != DEFAULT_MIN_SUCCESSES),
        }
    }

    pub(super) fn into_plan(self) -> Result<Arc<Plan>, String> {
        let stage = |StoredStage { caps, min_length, percent }| {
            let mut stage =
                Stage::of(percent, caps.into_iter().map(|(limit, window)| (limit, window.into())))?;
            stage.min_length = min_length.map(Into::into);
            Some(stage)
        };
        let stages: Option<Vec<_>> = self.stages.into_iter().map(stage).collect();
        let plan = Plan::new(stages.ok_or("a stage has no cap and no percentage")?)
            .map_err(|error| error.to_string())?
            .revision(self.revision)
            .min_successes(self.min_successes.unwrap_or(DEFAULT_MIN_SUCCESSES))
            .min_stage_length(self.min_stage_length.into())
            .advance(if self.by_calendar { Advance::Calendar } else { Advance::Volume })
            .windows(if self.sliding { Windows::Sliding } else { Windows::Fixed })
            .ending(if self.keep_last_cap { Ending::KeepLastCap } else { Ending::AllDedicated })
            .start_at(self.start_at)
            .step_back_when_idle(
                self.idle_spell.into(),
                self.idle_step_back.try_into().unwrap_or(usize::MAX),
            );
        plan.validate().map_err(|error| error.to_string())?;
        Ok(Arc::new(plan))
    }
}

/// A record without its plan.
#[derive(Serialize, Deserialize)]
pub(super) struct StoredState {
    id: u64,
    writes: u64,
    started_at: Nanos,
    updated_at: Nanos,
    stage: usize,
    stage_since: Nanos,
    met: bool,
    paused: bool,
    dormant: bool,
    /// One for each cap of the stage.
    windows: Vec<StoredWindow>,
    /// Since, and until.
    rest: Option<(Nanos, Nanos)>,
    last_used_at: Nanos,
    last_used_stage: usize,
    active_days: u32,
    active_day_ends: Nanos,
    recent_sent: u64,
    bounces: u64,
    complaints: u64,
    bad_signals_since: Option<Nanos>,
    arrival_rate: f64,
    /// A hint for pacing, which an older release may drop.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    campaigns: Option<StoredCampaigns>,
    /// Version 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    rollout: Option<StoredRollout>,
}

#[derive(Serialize, Deserialize)]
struct StoredCampaigns {
    start: u64,
    latest: u64,
    units: u64,
    last_length: Option<u64>,
}

impl StoredCampaigns {
    fn of(campaigns: Campaigns) -> Option<Self> {
        (campaigns != Campaigns::default()).then(|| Self {
            start: campaigns.start.nanos(),
            latest: campaigns.latest.nanos(),
            units: campaigns.units,
            last_length: campaigns.last_length.map(Stamp::nanos),
        })
    }

    fn into_campaigns(self) -> Campaigns {
        Campaigns {
            start: Stamp::from_nanos(self.start),
            latest: Stamp::from_nanos(self.latest),
            units: self.units,
            last_length: self.last_length.map(Stamp::from_nanos),
        }
    }
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct StoredRollout {
    successes: u64,
    setbacks: u32,
    setback_stage: u32,
    rolled_back: bool,
    evidence: Option<StoredEvidence>,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct StoredEvidence {
    updated_at: Nanos,
    outcomes: f64,
    failures: f64,
    all_failures: f64,
    tolerated_failures: f64,
    pairs: f64,
    slower_pairs: f64,
}

impl StoredRollout {
    fn of(progress: &Progress) -> Option<Self> {
        let evidence = progress.evidence.as_deref().map(|&(evidence, updated_at)| StoredEvidence {
            updated_at: updated_at.into(),
            outcomes: evidence.outcomes,
            failures: evidence.failures,
            all_failures: evidence.all_failures,
            tolerated_failures: evidence.tolerated_failures,
            pairs: evidence.pairs,
            slower_pairs: evidence.slower_pairs,
        });
        let rollout = Self {
            successes: progress.successes,
            setbacks: progress.setbacks.count,
            setback_stage: progress.setbacks.stage,
            rolled_back: progress.rolled_back,
            evidence,
        };
        Some(rollout).filter(|rollout| *rollout != Self::default())
    }
}

impl StoredEvidence {
    fn into_evidence(self) -> Box<(Evidence, Duration)> {
        let evidence = Evidence {
            outcomes: self.outcomes,
            failures: self.failures,
            all_failures: self.all_failures,
            tolerated_failures: self.tolerated_failures,
            pairs: self.pairs,
            slower_pairs: self.slower_pairs,
        };
        Box::new((evidence, self.updated_at.into()))
    }
}

#[derive(Serialize, Deserialize)]
struct StoredWindow {
    start: Nanos,
    used: u64,
    succeeded: u64,
    previous_succeeded: Option<u64>,
    /// Now, its peak in this window, its peak in the last, and what has ended in this one.
    lull: [f64; 4],
    #[serde(default, skip_serializing_if = "Option::is_none")]
    slices: Option<Vec<u64>>,
}

impl StoredState {
    pub(super) fn of(Record { id, writes, progress, arrival_rate, .. }: &Record) -> Self {
        let window = |window: &Window| StoredWindow {
            start: window.start.into(),
            used: window.used,
            succeeded: window.succeeded,
            previous_succeeded: window.previous_succeeded,
            lull: [window.lull.now, window.lull.peak, window.lull.previous_peak, window.lull.ended],
            slices: window.slices.as_ref().map(|slices| slices.used.iter().copied().collect()),
        };
        Self {
            id: *id,
            writes: *writes,
            started_at: progress.started_at.into(),
            updated_at: progress.now.into(),
            stage: progress.stage,
            stage_since: progress.stage_since.into(),
            met: progress.met,
            paused: progress.paused,
            dormant: progress.dormant,
            windows: progress.windows.iter().map(window).collect(),
            rest: progress.rest.map(|rest| (rest.since.into(), rest.until.into())),
            last_used_at: progress.last_use.at.into(),
            last_used_stage: progress.last_use.stage,
            active_days: progress.active_days,
            active_day_ends: progress.active_day_ends.into(),
            recent_sent: progress.signals.sent,
            bounces: progress.signals.bounces,
            complaints: progress.signals.complaints,
            bad_signals_since: progress.signals.bad_since.map(Into::into),
            arrival_rate: *arrival_rate,
            campaigns: StoredCampaigns::of(progress.campaigns),
            rollout: StoredRollout::of(progress),
        }
    }

    pub(super) fn into_record(self, plan: Arc<Plan>) -> Result<Record, String> {
        if !self.fits(&plan) {
            return Err("a warm-up's progress doesn't fit its plan".into());
        }
        let windows =
            self.windows.into_iter().zip(plan.caps(self.stage)).map(|(window, &cap)| Window {
                cap,
                start: window.start.into(),
                used: window.used,
                succeeded: window.succeeded,
                previous_succeeded: window.previous_succeeded,
                lull: Lull {
                    now: window.lull[0],
                    peak: window.lull[1],
                    previous_peak: window.lull[2],
                    ended: window.lull[3],
                },
                slices: window.slices.map(|used| Box::new(Slices::new(used))),
            });
        let rollout = self.rollout.unwrap_or_default();
        let progress = Progress {
            started_at: self.started_at.into(),
            now: self.updated_at.into(),
            stage: self.stage,
            // Older releases could write a later time, after a hold.
            stage_since: Duration::from(self.stage_since).min(self.updated_at.into()),
            met: self.met,
            percent: plan.percent(self.stage),
            successes: rollout.successes,
            evidence: rollout.evidence.map(StoredEvidence::into_evidence),
            setbacks: Setbacks { count: rollout.setbacks, stage: rollout.setback_stage },
            rolled_back: rollout.rolled_back,
            campaigns: self.campaigns.map(StoredCampaigns::into_campaigns).unwrap_or_default(),
            windows: windows.collect(),
            paused: self.paused,
            rest: self.rest.map(|(since, until)| Rest { since: since.into(), until: until.into() }),
            signals: Signals {
                sent: self.recent_sent,
                bounces: self.bounces,
                complaints: self.complaints,
                bad_since: self.bad_signals_since.map(Into::into),
            },
            last_use: LastUse { at: self.last_used_at.into(), stage: self.last_used_stage },
            dormant: self.dormant,
            active_days: self.active_days,
            active_day_ends: self.active_day_ends.into(),
        };
        Ok(Record {
            id: self.id,
            writes: self.writes,
            plan,
            progress,
            arrival_rate: self.arrival_rate,
        })
    }

    fn fits(&self, plan: &Plan) -> bool {
        let window_fits = |window: &StoredWindow| {
            let slices = window.slices.as_deref();
            window.start <= self.updated_at
                && slices.map(<[u64]>::len)
                    == (plan.windows == Windows::Sliding).then_some(SLICES as usize + 1)
                && slices
                    .unwrap_or_default()
                    .iter()
                    .chain([&window.used])
                    .all(|&used| used < MAX_COUNT)
                && window.lull.iter().all(|share| (0.0..=1.0).contains(share))
        };
        self.stage <= plan.stages().len()
            && self.windows.len() == plan.caps(self.stage).len()
            && self.windows.iter().all(window_fits)
            && [self.started_at, self.last_used_at].iter().all(|&time| time <= self.updated_at)
            && self.updated_at.0 < u64::MAX
            && self.writes < MAX_COUNT
    }
}

/// The oldest version that can hold these plans and states.
pub(super) fn version_for<'a>(
    plans: &[StoredPlan],
    mut states: impl Iterator<Item = &'a StoredState>,
) -> u32 {
    let is_new = |plan: &StoredPlan| {
        plan.min_successes.is_some() || plan.stages.iter().any(|stage| stage.percent.is_some())
    };
    if plans.iter().any(is_new) || states.any(|state| state.rollout.is_some()) { 2 } else { 1 }
}

pub(super) fn check_version(version: u32) -> Result<(), String> {
    match version {
        1..=NEWEST_VERSION => Ok(()),
        _ => Err(format!(
            "it has format version {version}, and this release of tower-sluice reads up to {NEWEST_VERSION}"
        )),
    }
}

#[derive(Serialize, Deserialize)]
struct StoredRecord {
    // First, so that a newer format is reported as that, and not by a field that it has changed.
    #[serde(deserialize_with = "known_version")]
    version: u32,
    plan: StoredPlan,
    state: StoredState,
}

fn known_version<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    let version = u32::deserialize(deserializer)?;
    check_version(version).map(|()| version).map_err(Error::custom)
}

impl Serialize for Record {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (plan, state) = (StoredPlan::of(&self.plan), StoredState::of(self));
        let version = version_for(std::slice::from_ref(&plan), [&state].into_iter());
        StoredRecord { version, plan, state }.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Record {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let StoredRecord { plan, state, .. } = StoredRecord::deserialize(deserializer)?;
        plan.into_plan().and_then(|plan| state.into_record(plan)).map_err(Error::custom)
    }
}
